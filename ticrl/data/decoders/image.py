"""Decode PNG, WebP and AVIF with libvips. Each frame of a file is a page."""

import os
from functools import partial

import pyvips

from ticrl.data.decoders.base import DecodedPage, FileContent, check_page_count
from ticrl.data.decoders.vips import convert_to_page, wrap_vips_errors

VIPS_LOADERS = {"PNG": "png", "WebP": "webp", "AVIF": "heif"}


class ImageDecoder:
    def __init__(self, content: FileContent, file_format: str) -> None:
        self._content = content
        self._file_format = file_format
        self.page_count = 1
        if file_format != "PNG":
            with wrap_vips_errors(file_format):
                image = self._open_image()
                self.page_count = image.get("n-pages") if image.get_typeof("n-pages") else 1
        check_page_count(self.page_count)

    def decode_page(self, index: int, image_size: int | None, color: bool = False) -> DecodedPage:
        options = {"page": index} if self.page_count > 1 else {}
        with wrap_vips_errors(self._file_format):
            return convert_to_page(partial(self._open_image, **options), image_size, color)

    def close(self) -> None:
        """No handle stays open between calls."""

    def _open_image(self, **options: int) -> pyvips.Image:
        if isinstance(self._content, bytes):
            source = pyvips.Source.new_from_memory(self._content)
        else:
            source = pyvips.Source.new_from_file(os.fsencode(self._content))
        loader = getattr(pyvips.Image, f"{VIPS_LOADERS[self._file_format]}load_source")
        return loader(source, access="sequential", fail_on="error", **options)
