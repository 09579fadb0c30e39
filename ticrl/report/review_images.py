"""Decode the pages of `review.html` from their files, large enough to read."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2

from ticrl.console import show_progress
from ticrl.data.decoders.base import Pixels
from ticrl.data.decoders.factory import open_decoder
from ticrl.data.page_cache import iter_source_batches, open_verified_content
from ticrl.data.readers.base import SourceFile
from ticrl.parallel import map_threads

# The longer side. A letter-size page then has 145 dpi.
_MAX_IMAGE_SIZE = 1600
# The JPEG bytes of all pages. Base64 adds a third, which gives 64 MB.
_MAX_TOTAL_BYTES = 48_000_000
_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 60, cv2.IMWRITE_JPEG_OPTIMIZE, 1)
_SHRINK_FACTOR = 0.85


class PageReference(NamedTuple):
    digest: str
    page: int
    """1-based."""
    has_color: bool


class _EncodeTask(NamedTuple):
    source: str | bytes
    pages: list[PageReference]
    """Pages of the file `source`."""
    max_bytes: int


def encode_page_images(
    pages: Sequence[PageReference], files: Mapping[str, SourceFile]
) -> list[str]:
    """Return a JPEG data URI for each of `pages`. `files` is keyed by digest."""
    pages_by_digest = defaultdict(list)
    for page in pages:
        pages_by_digest[page.digest].append(page)
    data_uris: dict[PageReference, str] = {}
    with show_progress("Reading pages for review", len(pages)) as advance:
        for sources in iter_source_batches({digest: files[digest] for digest in pages_by_digest}):
            tasks = [
                _EncodeTask(source, pages_by_digest[digest], _MAX_TOTAL_BYTES // len(pages))
                for digest, source in sources.items()
            ]
            for results in map_threads(_encode_file_pages, tasks):
                data_uris |= results
                advance(len(results))
    return [data_uris[page] for page in pages]


def _encode_file_pages(task: _EncodeTask) -> dict[PageReference, str]:
    with (
        open_verified_content(task.pages[0].digest, task.source) as content,
        open_decoder(content) as decoder,
    ):
        return {
            page: _encode_jpeg(
                decoder.decode_page(page.page - 1, None, page.has_color).pixels, task.max_bytes
            )
            for page in task.pages
        }


def _encode_jpeg(pixels: Pixels, max_bytes: int) -> str:
    """Shrink `pixels` to `_MAX_IMAGE_SIZE`, and further until the JPEG has at most `max_bytes`."""
    height, width = pixels.shape[:2]
    scale = min(1.0, _MAX_IMAGE_SIZE / max(height, width))
    while True:
        size = max(1, round(width * scale)), max(1, round(height * scale))
        image = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
        if image.ndim == 3:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        jpeg = cv2.imencode(".jpg", image, _JPEG_OPTIONS)[1].tobytes()
        if len(jpeg) <= max_bytes or size == (1, 1):
            return f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"
        scale *= _SHRINK_FACTOR
