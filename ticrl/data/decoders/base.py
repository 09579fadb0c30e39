"""The decoder interface, the size limits, and resizing in constant memory."""

import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from ticrl.data.files import ReadErrorCode, UnreadableFileError

GrayImage = NDArray[np.uint8]
Pixels = NDArray[np.uint8]
"""Grayscale [height, width], or [height, width, channels]."""
FileContent = Path | bytes

# Both limits are checked from headers, before decoding. A0 at 300 dpi has 139 million pixels.
MAX_PIXELS = 300_000_000
MAX_PAGES = 10_000
_MAX_INT32_SUM_PIXELS = 2**31 // 255
# Lossy codecs shift the channels of a gray image by a few levels.
_MAX_GRAY_CHANNEL_DEVIATION = 3


class DecodedPage(NamedTuple):
    pixels: Pixels
    has_color: bool
    """Whether the source has color, even if `pixels` is grayscale."""


class Decoder(Protocol):
    """An open file of one or more pages."""

    page_count: int

    def decode_page(self, index: int, image_size: int | None, color: bool = False) -> DecodedPage:
        """Return upright page `index` at `image_size` x `image_size`, or at full size for None.

        With `color`, the pixels are RGB. Those of a page without color repeat its gray pixels.
        """

    def close(self) -> None: ...


def create_view(content: FileContent) -> mmap.mmap | bytearray:
    """Create a copy-on-write view of `content`. Dropping it releases its resident memory."""
    if isinstance(content, bytes):
        return bytearray(content)
    with content.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableFileError(
            ReadErrorCode.TOO_LARGE,
            f"too large: {width} x {height} is over the limit of {MAX_PIXELS:,} pixels a page",
        )


def check_page_count(page_count: int) -> None:
    if page_count > MAX_PAGES:
        raise UnreadableFileError(
            ReadErrorCode.TOO_MANY_PAGES,
            f"too many pages: over the limit of {MAX_PAGES:,} pages a file",
        )


def create_corrupt_file_error(file_format: str) -> UnreadableFileError:
    return UnreadableFileError(ReadErrorCode.CORRUPT, f"damaged or cut-off {file_format}")


def detect_color(rgb: Pixels) -> bool:
    gray = repeat_gray_channel(np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)))
    return cv2.norm(rgb, gray, cv2.NORM_INF) > _MAX_GRAY_CHANNEL_DEVIATION


def repeat_gray_channel(gray: GrayImage) -> Pixels:
    return np.asarray(cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB), np.uint8)


def resize_area(strips: Iterable[Pixels], height: int, image_size: int) -> Pixels:
    """Resize an image of `height` rows to a square by area averaging, one strip of rows at a time.

    This uses integral images. `cv2.INTER_AREA` takes up to four times as long, and does not
    average if either axis is upscaled.
    """
    top = 0
    for strip in strips:
        row_count, width, *channels = strip.shape
        if top == 0:
            output = np.zeros((image_size, image_size, *channels), np.float32)
        start, stop = top * image_size // height, -(-(top + row_count) * image_size // height)
        y_edges = np.clip(np.arange(start, stop + 1) * (height / image_size) - top, 0, row_count)
        x_edges = np.arange(image_size + 1) * (width / image_size)
        depth = cv2.CV_32S if row_count * width <= _MAX_INT32_SUM_PIXELS else cv2.CV_64F
        integral = cv2.integral(strip, sdepth=depth)
        if height >= image_size:
            row_sums = _sum_intervals(integral, y_edges, np.float32)
            output[start:stop] += _sum_intervals(row_sums, x_edges, np.float32, axis=1)
        else:
            # Reduce the width first, to bound the memory of the upscaled rows. A fraction of a
            # row is a small difference of large sums, which needs float64.
            column_sums = _sum_intervals(integral, x_edges, np.float64, axis=1)
            output[start:stop] += _sum_intervals(column_sums, y_edges, np.float64)
        top += row_count
    return np.asarray(cv2.convertScaleAbs(output, alpha=image_size**2 / (height * width)), np.uint8)


def _sum_intervals(
    prefix_sums: NDArray[Any], edges: NDArray[Any], dtype: type[np.floating], axis: int = 0
) -> NDArray[Any]:
    """Return the sums along `axis` between consecutive `edges`, which may be fractional."""
    prefix_sums = prefix_sums.swapaxes(0, axis)
    indices = np.minimum(edges.astype(np.intp), len(prefix_sums) - 2)
    integer_parts = prefix_sums[indices]
    fractional_parts = (prefix_sums[indices + 1] - integer_parts).astype(dtype, copy=False)
    fractional_parts *= (edges - indices).astype(dtype).reshape(-1, *[1] * (prefix_sums.ndim - 1))
    sums: NDArray[Any] = (integer_parts[1:] - integer_parts[:-1]).astype(dtype, copy=False)
    sums += fractional_parts[1:]
    sums -= fractional_parts[:-1]
    return sums.swapaxes(0, axis)
