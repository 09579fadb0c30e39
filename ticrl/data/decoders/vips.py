"""Convert libvips images to upright 8-bit pages, and capture the errors of libvips."""

import logging
import mmap
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
import pyvips
from numpy.typing import NDArray

from ticrl.data.decoders.base import (
    DecodedPage,
    Pixels,
    check_pixel_count,
    create_corrupt_file_error,
    detect_color,
    repeat_gray_channel,
    resize_area,
)
from ticrl.data.files import ReadErrorCode, UnreadableFileError

# libvips buffers several times as many rows as one fetch requests.
_MAX_STRIP_ROWS = 256
_MAX_STRIP_PIXELS = 2**19
# These are libtiff's warnings. Those of the JPEG loader, "VipsJpeg", may concern another file.
_CORRUPT_ROW_WARNING = re.compile(
    "(?!.*VipsJpeg).*(Premature|Corrupt JPEG(?!.*extraneous)|Line length mismatch|Not enough data)",
    re.DOTALL,
)
# The candidates for white, by sample format. Scanners store 8 to 14 bits in 16 without scaling.
_WHITE_LEVELS = {
    "ushort": (255, 1023, 4095, 16383, 65535),
    "float": (1, 255, 4095, 65535),
    "double": (1, 255, 4095, 65535),
}
_SAMPLE_DTYPES = {"uchar": np.uint8, "ushort": np.uint16, "float": np.float32, "double": np.float64}
# Filtering can push floating-point samples above their white level.
_MAX_FLOAT_OVERSHOOT = 4
_thread_state = threading.local()


def _capture_warning(record: logging.LogRecord) -> bool:
    """Capture and suppress `record` if this thread is inside `capture_vips_warnings`."""
    warnings = getattr(_thread_state, "warnings", None)
    if warnings is not None:
        warnings.append(record.getMessage())
    return warnings is None


# The operation cache would retain every decoded file, and return stale pixels for a changed one.
pyvips.cache_set_max(0)
# libtiff reports corrupt rows only as warnings, which pyvips sends to its logger.
logging.getLogger("pyvips").setLevel(logging.WARNING)
logging.getLogger("pyvips").addFilter(_capture_warning)


@contextmanager
def capture_vips_warnings() -> Iterator[list[str]]:
    """Yield the list that receives the libvips warnings of this thread."""
    _thread_state.warnings = warnings = list[str]()
    try:
        yield warnings
    finally:
        _thread_state.warnings = None


@contextmanager
def wrap_vips_errors(file_format: str, max_corrupt_rows: int = 0) -> Iterator[list[str]]:
    """Yield the warnings. Raise `UnreadableFileError` on failure or over `max_corrupt_rows`."""
    with capture_vips_warnings() as warnings:
        try:
            yield warnings
        except pyvips.Error as error:
            # The message of `error` is omitted, because all threads share one error buffer.
            raise create_corrupt_file_error(file_format) from error
    if sum(bool(_CORRUPT_ROW_WARNING.match(text)) for text in warnings) > max_corrupt_rows:
        raise create_corrupt_file_error(file_format)


def load_tiff(data: bytes | bytearray | mmap.mmap) -> pyvips.Image:
    """Open the first page of `data`, which the caller must keep alive while it reads the image."""
    # The memory limit of libvips rejects a large image that is stored as one strip.
    return pyvips.Image.tiffload_source(
        pyvips.Source.new_from_memory(data), access="sequential", fail_on="error", unlimited=True
    )


def convert_to_page(
    open_image: Callable[[], pyvips.Image],
    image_size: int | None,
    color: bool,
    orientation: int = 1,
) -> DecodedPage:
    """Decode an image as `Decoder.decode_page` specifies.

    `open_image` is called twice for samples of over 8 bits, since a sequential image can be read
    only once. The EXIF `orientation` applies if the image has none.
    """
    image = open_image()
    check_pixel_count(image.width, image.height)
    has_color = False

    def iter_output_strips() -> Iterator[Pixels]:
        """Yield gray strips, or with `color` the channels R, G, B and gray of an RGB image."""
        nonlocal has_color
        for strip in _iter_strips(_convert_to_uint8(image, open_image)):
            samples, alpha = _split_alpha(strip)
            if samples.ndim == 2:
                yield _composite_on_white(samples, alpha)
                continue
            rgb = _composite_on_white(samples, alpha)
            has_color = has_color or detect_color(rgb)
            gray = _composite_on_white(np.asarray(cv2.cvtColor(samples, cv2.COLOR_RGB2GRAY)), alpha)
            yield np.dstack([rgb, gray]) if color else gray

    if image_size:
        pixels = resize_area(iter_output_strips(), image.height, image_size)
    else:
        pixels = _concatenate_strips(iter_output_strips(), image.height)
        pixels = _correct_aspect_ratio(pixels, image)
    if color:
        gray = np.atleast_3d(pixels)[..., -1]
        pixels = pixels[..., :3] if has_color else repeat_gray_channel(gray)
    orientation = image.get("orientation") if image.get_typeof("orientation") else orientation
    return DecodedPage(_apply_exif_orientation(pixels, orientation), has_color)


def _convert_to_uint8(image: pyvips.Image, open_image: Callable[[], pyvips.Image]) -> pyvips.Image:
    """Return grayscale or RGB samples in [0, 255], with the alpha channel if there is one."""
    if image.interpretation == "labs" and image.bands > 3:
        # The TIFF loader stores an unsigned 16-bit alpha in this signed format.
        alpha = (image[3].cast("int") & 0xFFFF) >> 8
        return image[:3].colourspace("srgb").bandjoin(alpha.cast("uchar"))
    if image.interpretation in ("cmyk", "lab", "labs", "labq"):
        return image.colourspace("srgb")
    if image.format == "uchar":
        return image
    if image.format not in _WHITE_LEVELS:
        raise UnreadableFileError(
            ReadErrorCode.UNSUPPORTED, f"unsupported sample type: {image.format}"
        )
    scales = [255 / level for level in _infer_white_levels(open_image())]
    return (image * scales + 0.5).cast("uchar")


def _infer_white_levels(image: pyvips.Image) -> list[int]:
    """Return for each band the lowest of `_WHITE_LEVELS` that covers the color, or the alpha."""
    levels = _WHITE_LEVELS[image.format]
    overshoot = 1 if image.format == "ushort" else _MAX_FLOAT_OVERSHOOT
    color_count = 3 if image.bands >= 3 else 1

    def find_level(samples: NDArray[Any]) -> int:
        maximum = np.max(samples, where=np.isfinite(samples), initial=0)
        return next((level for level in levels if maximum <= level * overshoot), levels[-1])

    color_level, alpha_level, visible_count = levels[0], levels[0], 0
    for strip in _iter_strips(image):
        alpha = strip[..., color_count : color_count + 1]
        color_level = max(color_level, find_level(strip[..., :color_count]))
        alpha_level = max(alpha_level, find_level(alpha))
        visible_count += int(np.count_nonzero(alpha))
        if color_level == levels[-1] and (alpha_level == levels[-1] or not alpha.size):
            break
    # Dark ink on a transparent background has no white samples.
    if visible_count < image.width * image.height / 2:
        color_level = max(color_level, alpha_level)
    return [color_level] * color_count + [alpha_level] * int(image.bands - color_count)


def _iter_strips(image: pyvips.Image) -> Iterator[NDArray[Any]]:
    """Yield [rows, width, channels] strips from top to bottom."""
    # A region decodes on the calling thread, which is faster here than libvips's thread pool.
    region = pyvips.Region.new(image)
    width, height, channel_count = image.width, image.height, image.bands
    dtype = _SAMPLE_DTYPES[image.format]
    row_count = min(_MAX_STRIP_ROWS, _MAX_STRIP_PIXELS // width + 1)
    for top in range(0, height, row_count):
        buffer = region.fetch(0, top, width, min(row_count, height - top))
        yield np.frombuffer(buffer, dtype).reshape(-1, width, channel_count)


def _split_alpha(strip: Pixels) -> tuple[Pixels, Pixels | None]:
    """Return the gray or RGB samples of `strip`, and its alpha channel."""
    channel_count = strip.shape[2]
    if channel_count >= 3:
        return strip[..., :3], strip[..., 3] if channel_count > 3 else None
    return strip[..., 0], strip[..., 1] if channel_count > 1 else None


def _composite_on_white(samples: Pixels, alpha: Pixels | None) -> Pixels:
    if alpha is None:
        return samples
    if samples.ndim == 3:
        alpha = repeat_gray_channel(alpha)
    return np.asarray(255 - cv2.multiply(255 - samples, alpha, scale=1 / 255), np.uint8)


def _concatenate_strips(strips: Iterable[Pixels], height: int) -> Pixels:
    # Collecting the strips in a list would fragment the heap and double the peak memory.
    top = 0
    for strip in strips:
        if top == 0:
            page = np.empty((height, *strip.shape[1:]), np.uint8)
        page[top : top + len(strip)] = strip
        top += len(strip)
    return page


def _correct_aspect_ratio(page: Pixels, image: pyvips.Image) -> Pixels:
    """Make pixels square. A standard fax has half the resolution vertically as horizontally."""
    pixel_aspect_ratio = image.xres / image.yres if image.yres else 1
    if not 1.5 < pixel_aspect_ratio < 4.5:
        return page
    size = (image.width, round(image.height * pixel_aspect_ratio))
    check_pixel_count(*size)
    return np.asarray(cv2.resize(page, size, interpolation=cv2.INTER_NEAREST), np.uint8)


def _apply_exif_orientation(page: Pixels, orientation: int) -> Pixels:
    if orientation in (5, 6, 7, 8):
        page = page.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        page = page[:, ::-1]
    if orientation in (3, 4, 7, 8):
        page = page[::-1]
    return np.ascontiguousarray(page)
