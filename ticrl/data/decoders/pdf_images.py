"""Check the images inside a PDF page. PDFium renders a truncated image without an error."""

import re
import struct
from contextlib import closing, suppress

import pypdfium2 as pdfium
import pyvips

from ticrl.data.decoders.base import check_pixel_count, create_corrupt_file_error
from ticrl.data.decoders.jpeg import END_MARKER, JpegDecoder
from ticrl.data.decoders.pillow import PillowDecoder
from ticrl.data.decoders.vips import capture_vips_warnings, load_tiff
from ticrl.data.files import UnreadableFileError

# A damaged icon or spacer does not make a page unusable.
_MIN_CHECKED_PIXELS = 128 * 128
_TRIAL_IMAGE_SIZE = 8
# PDFium reports the depth that it decodes to, and expands these depths.
_EXPANDED_BITS_PER_PIXEL = {8: (1, 2, 4), 24: (2, 3, 4, 6, 8, 12, 16)}
_MAX_TRAILING_BYTES = 2
_FAX_END_OF_BLOCK_BITS = "000000000001" * 2


def check_page_images(page: pdfium.PdfPage) -> None:
    """Raise `UnreadableFileError` if an image of `page` is too large or truncated."""
    for image in page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]):
        width, height = image.get_px_size()
        check_pixel_count(width, height)
        if width * height >= _MIN_CHECKED_PIXELS and _is_truncated(image, width, height):
            raise create_corrupt_file_error("image inside a PDF")


def _is_truncated(image: pdfium.PdfImage, width: int, height: int) -> bool:
    match image.get_filters(skip_simple=True):
        case []:
            return _is_bitmap_truncated(image, width, height)
        case ["DCTDecode" | "JPXDecode" as codec]:
            return _is_jpeg_truncated(bytes(image.get_data(decode_simple=True)), codec)
        case ["CCITTFaxDecode"]:
            return _is_fax_truncated(bytes(image.get_data(decode_simple=True)), width, height)
    return False


def _is_bitmap_truncated(image: pdfium.PdfImage, width: int, height: int) -> bool:
    def compute_byte_count(bits_per_pixel: int) -> int:
        return -(-width * bits_per_pixel // 8) * height

    byte_count = pdfium.raw.FPDFImageObj_GetImageDataDecoded(image, None, 0)
    decoded_bits = image.get_metadata().bits_per_pixel or 1
    return byte_count < compute_byte_count(decoded_bits) and not any(
        0 <= byte_count - compute_byte_count(bits) <= _MAX_TRAILING_BYTES
        for bits in _EXPANDED_BITS_PER_PIXEL.get(decoded_bits, ())
    )


def _is_jpeg_truncated(data: bytes, codec: str) -> bool:
    if data.rstrip(b"\0\r\n ").endswith(END_MARKER):
        return False
    try:
        decoder = JpegDecoder(data) if codec == "DCTDecode" else PillowDecoder(data, "JPEG 2000")
        with closing(decoder):
            decoder.decode_page(0, _TRIAL_IMAGE_SIZE)
    except UnreadableFileError:
        return True
    return False


def _is_fax_truncated(data: bytes, width: int, height: int) -> bool:
    """Return whether `data` is valid Group 4 that ends before row `height`.

    PDFium does not expose the fax parameters, so `data` may have another encoding.
    """
    if _FAX_END_OF_BLOCK_BITS in f"{int.from_bytes(data[-8:]):064b}":
        return False
    tags = {256: width, 257: height, 259: 4, 262: 0, 273: 8, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = struct.pack("<4sI", b"II*\0", 8 + len(data))
    tiff = header + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    with capture_vips_warnings() as warnings, suppress(pyvips.Error):
        pyvips.Region.new(load_tiff(tiff)).fetch(0, height - 1, 1, 1)
    rows = {row for text in warnings for row in re.findall(r"at line (\d+)", text)}
    return len(rows) == 1 and any("Premature EOF" in text for text in warnings)
