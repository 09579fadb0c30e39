"""Decode JPEG with libvips.

libjpeg only warns about missing pixel data, as it does about harmless deviations of phones and
scanners. It reports just the first warning, and libvips mixes the texts of all threads. So after
any warning, the decoded pixels determine whether data is missing.
"""

import re

import numpy as np
import pyvips

from ticrl.data.decoders.base import (
    DecodedPage,
    FileContent,
    check_pixel_count,
    create_corrupt_file_error,
)
from ticrl.data.decoders.vips import convert_to_page, wrap_vips_errors

END_MARKER = b"\xff\xd9"
# Entropy-coded data without a marker.
_PADDING = bytes(range(255)) * 16
# The samples of a block without data. The first applies to CMYK, which is inverted.
_FILL_VALUES = (127, 128)
_CORNER_WIDTH = 16
# The header of a scan that completes one component: it has the last bit of coefficient 63.
_FINAL_SCAN_HEADER = re.compile(rb"\xff\xda\0\x08\x01(?P<component>.)..\x3f[\0\x10]", re.DOTALL)


class JpegDecoder:
    page_count = 1

    def __init__(self, content: FileContent) -> None:
        data = content if isinstance(content, bytes) else content.read_bytes()
        self._data = data.removesuffix(END_MARKER)
        self._has_end_marker = data.endswith(END_MARKER)

    def decode_page(self, index: int, image_size: int | None, color: bool = False) -> DecodedPage:
        with wrap_vips_errors("JPEG") as warnings:
            page = convert_to_page(lambda: self._open_shrunk_image(image_size), image_size, color)
            if (warnings or not self._has_end_marker) and self._lacks_scans():
                raise create_corrupt_file_error("JPEG")
            if warnings and self._ends_within_scan():
                raise create_corrupt_file_error("JPEG")
        return page

    def close(self) -> None:
        """No handle stays open between calls."""

    def _open_image(self, shrink: int = 1, padding: bytes = b"") -> pyvips.Image:
        data = self._data + padding + END_MARKER
        # Without `unlimited`, libvips rejects a file that has over 100 warnings.
        return pyvips.Image.jpegload_buffer(
            data, access="sequential", fail_on="error", shrink=shrink, unlimited=True
        )

    def _open_shrunk_image(self, image_size: int | None) -> pyvips.Image:
        """Open with shrink-on-load for `image_size`, which is much faster than a full decode."""
        image = self._open_image()
        check_pixel_count(image.width, image.height)
        max_shrink = min(image.width, image.height) // (2 * image_size) if image_size else 1
        factors = [factor for factor in (2, 4, 8) if factor <= max_shrink]
        return self._open_image(max(factors)) if factors else image

    def _lacks_scans(self) -> bool:
        image = self._open_image()
        if not image.get("jpeg-multiscan"):
            return False
        return bool(len(set(_FINAL_SCAN_HEADER.findall(self._data))) < image.bands)

    def _ends_within_scan(self) -> bool:
        image = self._open_image()
        if image.get("jpeg-multiscan"):
            # Padding changes the pixels only if the last scan needs more data.
            return bool((image != self._open_image(padding=_PADDING)).max())
        width = min(image.width, _CORNER_WIDTH)
        corner = pyvips.Region.new(image).fetch(image.width - width, image.height - 1, width, 1)
        return bool(np.isin(np.frombuffer(corner, np.uint8), _FILL_VALUES).all())
