"""Decode the formats that libvips lacks or misreads, with Pillow."""

import io
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import pyvips

from ticrl.data.decoders.base import (
    DecodedPage,
    FileContent,
    check_page_count,
    check_pixel_count,
    create_corrupt_file_error,
)
from ticrl.data.decoders.vips import convert_to_page
from ticrl.data.files import UnreadableFileError

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

# Unlike `Image.open`, a plugin class needs no global registration and has no pixel limit.
_PLUGINS = {
    "BMP": "PIL.BmpImagePlugin:BmpImageFile",
    "GIF": "PIL.GifImagePlugin:GifImageFile",
    "HEIC": "pillow_heif:HeifImageFile",
    "JPEG 2000": "PIL.Jpeg2KImagePlugin:Jpeg2KImageFile",
    "PNM": "PIL.PpmImagePlugin:PpmImageFile",
    "APNG": "PIL.PngImagePlugin:PngImageFile",
    "TIFF": "PIL.TiffImagePlugin:TiffImageFile",
}
_TAG_ORIENTATION = 274


def load_samples(image: "Image") -> np.ndarray:
    """Return the grayscale, RGB or RGBA samples of the current frame."""
    if image.mode.startswith("I"):
        return np.asarray(image).astype(np.uint16)
    if image.has_transparency_data:
        return np.asarray(image.convert("RGBA"))
    return np.asarray(image.convert("L" if image.mode in ("1", "L") else "RGB"))


class PillowDecoder:
    def __init__(self, content: FileContent, file_format: str) -> None:
        self._file_format = file_format
        plugin = pkgutil.resolve_name(_PLUGINS[file_format])
        data = content if isinstance(content, bytes) else content.read_bytes()
        with self._wrap_errors():
            self._image: ImageFile = plugin(io.BytesIO(data))
            self.page_count: int = getattr(self._image, "n_frames", 1)
        check_page_count(self.page_count)

    def decode_page(self, index: int, image_size: int | None, color: bool = False) -> DecodedPage:
        with self._wrap_errors():
            # Seeking decodes the preceding frames.
            check_pixel_count(*self._image.size)
            self._image.seek(index)
            check_pixel_count(*self._image.size)
            image = pyvips.Image.new_from_array(load_samples(self._image))
            orientation = self._image.getexif().get(_TAG_ORIENTATION, 1)
        return convert_to_page(lambda: image, image_size, color, orientation=orientation)

    def close(self) -> None:
        self._image.close()

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except (UnreadableFileError, MemoryError):
            raise
        # Pillow's plugins raise many unrelated types for invalid data.
        except Exception as error:
            raise create_corrupt_file_error(self._file_format) from error
