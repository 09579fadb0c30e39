"""The content-addressed cache of decoded pages. Workers decode, and only the driver writes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ticrl.console import show_progress
from ticrl.data.decoders.base import FileContent
from ticrl.data.decoders.factory import open_decoder
from ticrl.data.files import ReadErrorCode, UnreadableFileError, open_local_copy, wrap_read_errors
from ticrl.data.fingerprints import FINGERPRINT_IMAGE_SIZE, compute_fingerprints
from ticrl.data.hashing import hash_local_file
from ticrl.data.readers.base import SourceFile
from ticrl.data.readers.table_io import iter_inline_images
from ticrl.errors import InputError
from ticrl.parallel import Mapper
from ticrl.storage.cache import get_cache_directory
from ticrl.storage.shards import ShardedArray, ShardStore
from ticrl.storage.uri import is_uri, redact_uri

# Increment this when any file decodes to different pixels. It is part of the directory name of
# every cache that is derived from pixels.
DECODER_VERSION = 2
# Run directories store a hash of their page keys, so changing this prevents them from resuming.
_PAGE_KEY_VERSION = 1

# The first pass decodes this many pages of each file, and records its page count. The second pass
# decodes the remainder in chunks, so that the size of a result is bounded.
_FIRST_PASS_PAGES = 4
_PAGES_PER_CHUNK = 64
_FILES_PER_BATCH = 32
_MAX_REMOTE_BATCH_SIZE_FACTOR = 32
_MIN_SHARD_BYTES = 2**25
_MAX_INLINE_BYTES = 2**27


class FileTask(Protocol):
    """Work on a part of one file."""

    @property
    def digest(self) -> str: ...

    @property
    def source(self) -> str | bytes: ...


class DecodeTask(NamedTuple):
    digest: str
    source: str | bytes
    """The location of a file, or the bytes of an inline image."""
    page_indices: range
    """Indices beyond the last page are ignored."""
    image_size: int
    color: bool


class DecodeResult(NamedTuple):
    digest: str
    page_indices: range
    columns: dict[str, NDArray[Any]]
    """The cache columns, with one row per page."""


class DecodeFailure(NamedTuple):
    """The fields of an `UnreadableFileError`, whose traceback would keep pixel buffers alive."""

    digest: str
    code: ReadErrorCode
    reason: str


def build_page_key(digest: str, page_number: int, image_size: int) -> str:
    return f"{digest}-{page_number}-{image_size}-{_PAGE_KEY_VERSION}"


def get_content_key(page_key: str) -> str:
    """Return the digest of the file that the page with `page_key` belongs to."""
    return page_key.partition("-")[0]


def get_key_page_number(page_key: str) -> int:
    return int(page_key.split("-")[1])


def get_key_image_size(page_key: str) -> int:
    return int(page_key.split("-")[2])


class PageCache:
    """The decoded pages of one `image_size`, in grayscale, or in RGB with `color`.

    The columns are "pixels", "has_color" and "page_count". Grayscale pages at
    `FINGERPRINT_IMAGE_SIZE` also have their fingerprints.
    """

    def __init__(self, image_size: int, *, color: bool = False) -> None:
        self._color = color
        self._image_size = image_size
        name = f"pages-{DECODER_VERSION}-{image_size}{'-rgb' if color else ''}"
        self._store = ShardStore(get_cache_directory(name))
        self._write_buffer: list[DecodeResult] = []

    def get_column(self, name: str, keys: Sequence[str]) -> ShardedArray:
        return self._store.get_column(name, keys)

    def filter_cached(self, keys: Sequence[str]) -> list[str]:
        """Return the `keys` that are in the cache."""
        missing_keys = {keys[index] for index in self._store.find_missing(keys)}
        return [key for key in keys if key not in missing_keys]

    def add_files(
        self, files: Mapping[str, SourceFile], mapper: Mapper
    ) -> tuple[dict[str, int], dict[str, DecodeFailure]]:
        """Decode and store the uncached pages of `files`, which are keyed by digest.

        Return the page counts of the readable files and the failures of the others, by digest.
        """
        digests = list(files)
        missing_indices = self._store.find_missing(self._build_first_page_keys(digests))
        chunks = {digests[index]: [range(_FIRST_PASS_PAGES)] for index in missing_indices}
        failures = self._decode_chunks(files, chunks, _FILES_PER_BATCH, mapper, "Reading files")
        counts = self._get_page_counts([digest for digest in digests if digest not in failures])
        chunks = self._find_missing_chunks(counts)
        failures |= self._decode_chunks(files, chunks, 1, mapper, "Reading long files")
        return {digest: counts[digest] for digest in counts if digest not in failures}, failures

    def _build_first_page_keys(self, digests: list[str]) -> list[str]:
        return [build_page_key(digest, 1, self._image_size) for digest in digests]

    def _get_page_counts(self, digests: list[str]) -> dict[str, int]:
        if not digests:
            return {}
        page_counts = self.get_column("page_count", self._build_first_page_keys(digests))
        return dict(zip(digests, page_counts[:].ravel().tolist(), strict=True))

    def _find_missing_chunks(self, page_counts: Mapping[str, int]) -> dict[str, list[range]]:
        chunks = [
            (digest, range(start, min(start + _PAGES_PER_CHUNK, page_count)))
            for digest, page_count in page_counts.items()
            for start in range(_FIRST_PASS_PAGES, page_count, _PAGES_PER_CHUNK)
        ]
        # A chunk is stored atomically, so it is cached if its last page is.
        keys = [build_page_key(digest, chunk.stop, self._image_size) for digest, chunk in chunks]
        missing_chunks = defaultdict(list)
        for index in self._store.find_missing(keys):
            digest, chunk = chunks[index]
            missing_chunks[digest].append(chunk)
        return missing_chunks

    def _decode_chunks(
        self,
        files: Mapping[str, SourceFile],
        chunks: Mapping[str, list[range]],
        batch_size: int,
        mapper: Mapper,
        progress_title: str,
    ) -> dict[str, DecodeFailure]:
        failures: dict[str, DecodeFailure] = {}
        if not chunks:
            return failures
        with show_progress(progress_title, sum(map(len, chunks.values()))) as advance:
            try:
                for sources in iter_source_batches({digest: files[digest] for digest in chunks}):
                    tasks = [
                        DecodeTask(digest, source, chunk, self._image_size, self._color)
                        for digest, source in sources.items()
                        for chunk in chunks[digest]
                    ]
                    for results in mapper(decode_batch, split_file_tasks(tasks, batch_size)):
                        for result in results:
                            if isinstance(result, DecodeFailure):
                                failures[result.digest] = result
                            else:
                                self._write_buffer.append(result)
                        self._flush_buffer(min_bytes=_MIN_SHARD_BYTES)
                        advance(len(results))
            finally:
                # An interrupted load keeps the pages that it has decoded.
                self._flush_buffer(min_bytes=1)
        return failures

    def _flush_buffer(self, min_bytes: int) -> None:
        """Write the buffer as one shard, if it contains at least `min_bytes` of pixels."""
        if sum(result.columns["pixels"].nbytes for result in self._write_buffer) < min_bytes:
            return
        results, self._write_buffer = self._write_buffer, []
        keys = [
            build_page_key(result.digest, index + 1, self._image_size)
            for result in results
            for index in result.page_indices
        ]
        columns = {
            name: np.concatenate([result.columns[name] for result in results])
            for name in results[0].columns
        }
        self._store.add(keys, columns)


def iter_source_batches(files: Mapping[str, SourceFile]) -> Iterator[dict[str, str | bytes]]:
    """Yield the location or the inline bytes of each of `files`, by digest.

    The first batch has all locations. A batch ends when its bytes exceed `_MAX_INLINE_BYTES`.
    """
    sources: dict[str, str | bytes] = {}
    inline_digests: dict[str, dict[int, str]] = defaultdict(dict)
    for digest, (location, row_index) in files.items():
        if row_index is None:
            sources[digest] = location
        else:
            inline_digests[location][row_index] = digest
    byte_count = 0
    for location, digests_by_row in inline_digests.items():
        for row_index, image in enumerate(iter_inline_images(location)):
            if row_index in digests_by_row:
                sources[digests_by_row[row_index]] = image
                byte_count += len(image)
            if byte_count > _MAX_INLINE_BYTES:
                yield sources
                sources, byte_count = {}, 0
    if sources:
        yield sources


def split_file_tasks[Task: FileTask](tasks: Sequence[Task], batch_size: int) -> list[list[Task]]:
    """Split `tasks`, which are grouped by file, into batches of `batch_size`.

    Each batch downloads its files, so a batch grows to include the rest of a remote file, up to
    `_MAX_REMOTE_BATCH_SIZE_FACTOR` times its size.
    """
    batches: list[list[Task]] = []
    for task in tasks:
        is_remote = isinstance(task.source, str) and is_uri(task.source)
        continues_download = is_remote and batches and batches[-1][-1].digest == task.digest
        max_size = batch_size * (_MAX_REMOTE_BATCH_SIZE_FACTOR if continues_download else 1)
        if not batches or len(batches[-1]) >= max_size:
            batches.append([])
        batches[-1].append(task)
    return batches


def group_tasks_by_file[Task: FileTask](tasks: Sequence[Task]) -> list[list[Task]]:
    return [list(file_tasks) for _, file_tasks in groupby(tasks, attrgetter("digest"))]


@contextmanager
def open_verified_content(digest: str, source: str | bytes) -> Iterator[FileContent]:
    """Yield the content of `source`, and raise `InputError` on exit unless it hashes to `digest`.

    This prevents caching the pages of a modified file under its previous digest.
    """
    if isinstance(source, bytes):
        yield source
        return
    try:
        with wrap_read_errors(source), open_local_copy(source) as path:
            yield path
            actual_digest = hash_local_file(path)
    except UnreadableFileError as error:
        raise InputError(
            f"A worker cannot read {redact_uri(source)} ({error.reason}), although the driver "
            "could. On a cluster, store the data at a path or URI that every node can access."
        ) from error
    if actual_digest != digest:
        raise InputError(
            f"{redact_uri(source)} changed while it was read, or differs between nodes."
        )


def decode_batch(tasks: Sequence[DecodeTask]) -> list[DecodeResult | DecodeFailure]:
    """Run `tasks`. This is the function that workers execute."""
    results = []
    for file_tasks in group_tasks_by_file(tasks):
        with open_verified_content(file_tasks[0].digest, file_tasks[0].source) as content:
            results += [_decode_content(task, content) for task in file_tasks]
    return results


def _decode_content(task: DecodeTask, content: FileContent) -> DecodeResult | DecodeFailure:
    try:
        with open_decoder(content) as decoder:
            page_count = decoder.page_count
            indices = range(task.page_indices.start, min(task.page_indices.stop, page_count))
            pages = [decoder.decode_page(index, task.image_size, task.color) for index in indices]
    except UnreadableFileError as error:
        return DecodeFailure(task.digest, error.code, error.reason)
    columns = {
        "pixels": np.stack([page.pixels for page in pages]),
        "has_color": np.array([[page.has_color] for page in pages], np.uint8),
        "page_count": np.full((len(pages), 1), page_count),
    }
    if task.image_size == FINGERPRINT_IMAGE_SIZE and not task.color:
        columns |= compute_fingerprints(columns["pixels"])
    return DecodeResult(task.digest, indices, columns)
