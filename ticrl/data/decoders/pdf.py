"""Render PDF files with PDFium."""

import math
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import pypdfium2 as pdfium

from ticrl.data.decoders.base import (
    MAX_PIXELS,
    DecodedPage,
    FileContent,
    Pixels,
    check_page_count,
    create_corrupt_file_error,
    create_view,
    detect_color,
    repeat_gray_channel,
    resize_area,
)
from ticrl.data.decoders.pdf_images import check_page_images
from ticrl.data.files import ReadErrorCode, UnreadableFileError

PDF_SIGNATURE = b"%PDF-"
_DPI = 200
_OVERSAMPLING = 4
_COLOR_DETECTION_IMAGE_SIZE = 32
# PDFium caches the streams of rendered pages until the document is closed.
_PAGES_PER_REOPEN = 16
# PDFium searches for the trailer only near the end of the file.
_MAX_TRAILER_BYTES = 2048
_OBJECT_OR_TRAILER = re.compile(rb"\d\s+obj\b|(?P<trailer>startxref|trailer\s*<<)")
_XFA_PLACEHOLDER_TEXT = "If this message is not eventually replaced"
# PDFium is not thread-safe, even across different documents.
_pdfium_lock = threading.Lock()


class PdfDecoder:
    def __init__(self, content: FileContent) -> None:
        self._content = _extract_document(content)
        self._rendered_count = 0
        with _lock_pdfium():
            self._open_document()
            self.page_count = len(self._document)
        try:
            check_page_count(self.page_count)
        except UnreadableFileError:
            self.close()
            raise

    def decode_page(self, index: int, image_size: int | None, color: bool = False) -> DecodedPage:
        with _lock_pdfium():
            self._rendered_count += 1
            if self._rendered_count % _PAGES_PER_REOPEN == 0:
                self._document.close()
                self._open_document()
            with closing(self._document[index]) as page:
                self._check_page(page, index)
                # The gray render is always first, so that PDFium's image cache cannot affect it.
                pixels = _render_page(page, image_size, color=False)
                has_color = _detect_page_color(page)
                if color and has_color:
                    pixels = _render_page(page, image_size, color=True)
        if image_size:
            pixels = resize_area([pixels], len(pixels), image_size)
        if color and not has_color:
            pixels = repeat_gray_channel(pixels)
        return DecodedPage(pixels, has_color)

    def close(self) -> None:
        with _pdfium_lock:
            self._document.close()

    def _open_document(self) -> None:
        self._document = pdfium.PdfDocument(self._content)
        # Field values are rendered only with a form environment. `init_forms` creates none for a
        # document without /AcroForm, which tools that merge PDFs often drop.
        config = pdfium.raw.FPDF_FORMFILLINFO(version=2)
        handle = pdfium.raw.FPDFDOC_InitFormFillEnvironment(self._document, config)
        self._document.formenv = pdfium.PdfFormEnv(handle, config)

    def _check_page(self, page: pdfium.PdfPage, index: int) -> None:
        if not min(page.get_size()) > 0:
            raise UnreadableFileError(
                ReadErrorCode.CORRUPT,
                f"damaged or cut-off PDF: page {index + 1} has an empty crop box",
            )
        if _is_xfa_placeholder(page, self._document.get_formtype()):
            raise UnreadableFileError(
                ReadErrorCode.UNSUPPORTED,
                "unsupported PDF: a dynamic XFA form. Print it to PDF from Adobe Reader",
            )
        check_page_images(page)


def _extract_document(content: FileContent) -> FileContent:
    """Return `content` without the bytes before its header and the padding after its trailer."""
    view = create_view(content)
    start = view.find(PDF_SIGNATURE, 0)
    if start > 0 and view.find(PDF_SIGNATURE, start + 1) > 0:
        raise UnreadableFileError(
            ReadErrorCode.UNSUPPORTED, "unsupported format: an archive of several PDF files"
        )
    # A trailer follows the last object, unless the file is truncated. PDFium would repair such a
    # file, and render the missing content as blank.
    matches = list(_OBJECT_OR_TRAILER.finditer(view, max(0, view.rfind(b"endobj", 0))))
    if not matches or not matches[-1]["trailer"]:
        raise create_corrupt_file_error("PDF")
    stop = matches[-1].end() + _MAX_TRAILER_BYTES
    return bytes(view[start:stop]) if start > 0 or stop < len(view) else content


def _is_xfa_placeholder(page: pdfium.PdfPage, form_type: int) -> bool:
    """Return whether `page` is the notice that a dynamic XFA form shows in other viewers."""
    if form_type != pdfium.raw.FORMTYPE_XFA_FOREGROUND:
        return bool(form_type == pdfium.raw.FORMTYPE_XFA_FULL)
    with closing(page.get_textpage()) as text_page:
        return _XFA_PLACEHOLDER_TEXT in text_page.get_text_range()


@contextmanager
def _lock_pdfium() -> Iterator[None]:
    """Hold the PDFium lock, and reraise PDFium's errors as `UnreadableFileError`."""
    with _pdfium_lock:
        try:
            yield
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise UnreadableFileError(
                    ReadErrorCode.ENCRYPTED, "encrypted PDF: it needs a password"
                ) from error
            raise create_corrupt_file_error("PDF") from error


def _detect_page_color(page: pdfium.PdfPage) -> bool:
    if not pdfium.raw.FPDFPage_GetAnnotCount(page) and all(map(_is_gray_image, page.get_objects())):
        return False
    return detect_color(_render_page(page, _COLOR_DETECTION_IMAGE_SIZE, color=True))


def _is_gray_image(page_object: pdfium.PdfObject) -> bool:
    return (
        isinstance(page_object, pdfium.PdfImage)
        # Reading the metadata of JPEG 2000 would decode the image.
        and "JPXDecode" not in page_object.get_filters()
        and page_object.get_metadata().colorspace == pdfium.raw.FPDF_COLORSPACE_DEVICEGRAY
    )


def _render_page(page: pdfium.PdfPage, image_size: int | None, color: bool) -> Pixels:
    scale = _compute_render_scale(page.get_width() * page.get_height(), image_size)
    with closing(page.render(scale, grayscale=not color, rev_byteorder=color)) as bitmap:
        pixels = np.atleast_3d(bitmap.to_numpy())
        return np.array(pixels[..., :3] if color else pixels[..., 0])


def _compute_render_scale(area: float, image_size: int | None) -> float:
    """Return pixels per point for a page of `area` square points.

    The page size does not indicate the resolution: some scanners write pages meters wide.
    """
    if image_size:
        return _OVERSAMPLING * image_size / math.sqrt(area)
    # pypdfium2 rounds sizes up, so a floating-point error would add a column and blur the scan.
    return min(_DPI / 72, math.sqrt(MAX_PIXELS / area)) * (1 - 1e-6)
