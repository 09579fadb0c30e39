"""Detect a file's format, and decode its pages to upright 8-bit grayscale or RGB images."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ticrl.data.decoders.base import Decoder, FileContent, Pixels
from ticrl.data.decoders.image import VIPS_LOADERS, ImageDecoder
from ticrl.data.decoders.jpeg import JpegDecoder
from ticrl.data.decoders.pdf import PDF_SIGNATURE, PdfDecoder
from ticrl.data.decoders.pillow import PillowDecoder
from ticrl.data.decoders.tiff import TiffDecoder
from ticrl.data.files import ReadErrorCode, UnreadableFileError, open_local_copy, wrap_read_errors
from ticrl.data.transforms import get_stored_image_size, resize_images

# Formats are detected by signature, because file extensions are often wrong or missing.
_CONTAINER_SIGNATURES = {
    "tar archive": rb".{257}ustar",
    "ZIP or Office file": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "compressed archive": rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|!<arch>",
}
# The first match applies. Containers precede PDF, since their first member may be one.
_SIGNATURES = _CONTAINER_SIGNATURES | {
    "JPEG": rb"\xff\xd8\xff",
    "APNG": rb"\x89PNG(?:(?!IDAT).)*\0\0\0\x08acTL",
    "PNG": rb"\x89PNG",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "AVIF": rb"....ftyp(?:avif|mif1.{4,24}avif)",
    "HEIC": rb"....ftyp(?:hei[cxms]|mif1)",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "PNM": rb"P[1-6]\s",
    "PDF": PDF_SIGNATURE,
}
_SUPPORTED_FORMATS = [name for name in _SIGNATURES if name not in _CONTAINER_SIGNATURES]
_HEADER_BYTES = 1024
# Mail gateways and print spoolers prepend their own headers to a PDF.
_MAX_PDF_HEADER_OFFSET = 2**20


def read_pages(
    path: str | os.PathLike[str], side: int | None = None, *, color: bool = False
) -> list[Pixels]:
    """Decode every page of the image or PDF at `path` to an upright 8-bit grayscale image.

    Pages have their full size, unless `side` is set: then they equal the inputs of a classifier
    with that image size. With `color`, pages are RGB, with the shape [height, width, 3].
    """
    if side is None:
        return list(iter_pages(os.fspath(path), None, color=color))
    pages = iter_pages(os.fspath(path), get_stored_image_size(side), color=color)
    return [resize_images(page[None], side)[0] for page in pages]


def iter_pages(location: str, image_size: int | None, *, color: bool = False) -> Iterator[Pixels]:
    """Yield each page of `location`, resized to `image_size`, or at full size for None.

    May raise `UnreadableFileError` after yielding. The caller must then discard the earlier pages.
    """
    with _open_location(location) as decoder:
        for index in range(decoder.page_count):
            yield decoder.decode_page(index, image_size, color).pixels


@contextmanager
def open_decoder(content: FileContent) -> Iterator[Decoder]:
    """Yield the decoder for the format of `content`."""
    decoder: Decoder
    match _detect_format(content):
        case "PDF":
            decoder = PdfDecoder(content)
        case "TIFF":
            decoder = TiffDecoder(content)
        case "JPEG":
            decoder = JpegDecoder(content)
        case file_format if file_format in VIPS_LOADERS:
            decoder = ImageDecoder(content, file_format)
        case file_format:
            decoder = PillowDecoder(content, file_format)
    with closing(decoder):
        yield decoder


@contextmanager
def _open_location(location: str) -> Iterator[Decoder]:
    with (
        wrap_read_errors(location),
        open_local_copy(location) as path,
        open_decoder(path) as decoder,
    ):
        yield decoder


def _detect_format(content: FileContent) -> str:
    header = _read_header(content, _HEADER_BYTES)
    if not header:
        raise UnreadableFileError(ReadErrorCode.EMPTY)
    matches = (
        name for name, pattern in _SIGNATURES.items() if re.match(pattern, header, re.DOTALL)
    )
    file_format = next(matches, "")
    if file_format in _SUPPORTED_FORMATS:
        return file_format
    if not file_format and PDF_SIGNATURE in _read_header(content, _MAX_PDF_HEADER_OFFSET):
        return "PDF"
    description = file_format or f"not one of {', '.join(_SUPPORTED_FORMATS)}"
    raise UnreadableFileError(ReadErrorCode.UNSUPPORTED, f"unsupported format: {description}")


def _read_header(content: FileContent, byte_count: int) -> bytes:
    if isinstance(content, bytes):
        return content[:byte_count]
    with content.open("rb") as file:
        return file.read(byte_count)
