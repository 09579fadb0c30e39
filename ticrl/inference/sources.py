"""The inputs of prediction: paths, file contents, Pillow images and arrays."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyvips
from numpy.typing import NDArray
from PIL import ExifTags, Image

from ticrl.data.decoders.base import Pixels, create_corrupt_file_error
from ticrl.data.decoders.factory import iter_pages, open_decoder
from ticrl.data.decoders.pillow import load_samples
from ticrl.data.decoders.vips import convert_to_page
from ticrl.data.files import (
    ReadErrorCode,
    UnreadableFileError,
    find_files,
    to_absolute,
    to_printable,
)
from ticrl.errors import InputError

Source = str | bytes | Image.Image | NDArray[Any]
"""An absolute path or a URI, the contents of a file, or one page."""
InputFiles = Sequence[tuple[str, Source]]
"""Each input's name in the output table, and its source."""
Inputs = Source | os.PathLike[str] | Iterable[Source | os.PathLike[str]]

_MAX_CHANNEL_COUNT = 4


def list_sources(inputs: Inputs, *, expand_directories: bool) -> InputFiles:
    """Return the name and the source of each of `inputs`, which may be nested.

    Inputs other than paths are named `<input N>`, by their index in the result.
    """
    files: list[tuple[str, Source]] = []
    for item in flatten_inputs(inputs):
        if isinstance(item, str):
            paths = find_files([item]) if expand_directories else [item]
            files += [(to_printable(path), to_absolute(path)) for path in paths]
        else:
            files.append((f"<input {len(files)}>", item))
    return files


def flatten_inputs(inputs: object) -> Iterator[Source]:
    """Yield the paths, file contents and pages in `inputs`. Raises `InputError` for other types."""
    if isinstance(inputs, str | os.PathLike):
        yield os.fsdecode(inputs)
    elif isinstance(inputs, bytes | bytearray | memoryview):
        yield bytes(inputs)
    elif isinstance(inputs, Image.Image):
        yield inputs
    elif isinstance(inputs, np.ndarray) and inputs.dtype.kind not in "OU":
        is_batch = inputs.ndim == 4 or (inputs.ndim == 3 and inputs.shape[2] > _MAX_CHANNEL_COUNT)
        yield from inputs if is_batch else [inputs]
    # Iterating over an open file, a table or a tensor would yield lines, column names or rows.
    elif isinstance(inputs, Iterable) and not (
        isinstance(inputs, Mapping) or any(hasattr(inputs, n) for n in ("read", "columns", "numpy"))
    ):
        for item in inputs:
            yield from flatten_inputs(item)
    else:
        raise InputError(
            "An input must be a path, bytes, a PIL image, a NumPy array or a list of them, "
            f"got {type(inputs).__name__}."
        )


def iter_source_pages(
    source: Source, image_size: int | None, *, color: bool = False
) -> Iterator[Pixels]:
    """Yield each page of `source`, as `iter_pages` does for a file."""
    if isinstance(source, str):
        yield from iter_pages(source, image_size, color=color)
    elif isinstance(source, bytes):
        with open_decoder(source) as decoder:
            for index in range(decoder.page_count):
                yield decoder.decode_page(index, image_size, color).pixels
    else:
        samples, orientation = (
            _read_pillow_image(source) if isinstance(source, Image.Image) else (source, 1)
        )
        image = pyvips.Image.new_from_array(_convert_samples(samples))
        yield convert_to_page(lambda: image, image_size, color, orientation).pixels


def _read_pillow_image(image: Image.Image) -> tuple[NDArray[Any], int]:
    """Return the samples of the current frame, and its EXIF orientation."""
    try:
        samples = np.asarray(image) if image.mode == "F" else load_samples(image)
        return samples, image.getexif().get(ExifTags.Base.Orientation, 1)
    except (OSError, SyntaxError, ValueError) as error:
        raise create_corrupt_file_error(image.format or "image") from error


def _convert_samples(samples: NDArray[Any]) -> NDArray[Any]:
    """Return `samples` in a dtype whose white level `convert_to_page` can infer."""
    if samples.ndim not in (2, 3) or not samples.size or samples[0, 0].size > _MAX_CHANNEL_COUNT:
        reason = f"expected the shape [height, width] or [height, width, 1-4], got {samples.shape}"
        raise UnreadableFileError(ReadErrorCode.UNSUPPORTED, reason)
    if samples.dtype == np.uint8:
        return samples
    if samples.dtype.kind not in "biuf" or not 0 <= samples.min() <= samples.max() < 2**16:
        reason = f"expected pixel values from 0 to 65535, but the {samples.dtype} array has others"
        raise UnreadableFileError(ReadErrorCode.UNSUPPORTED, reason)
    return samples.astype(np.uint16 if samples.dtype.kind in "iu" else np.float32)
