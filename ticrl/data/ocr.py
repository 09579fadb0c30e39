"""OCR with Tesseract, and the cache of its results, for models that have a text input."""

import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ticrl.console import show_progress
from ticrl.data.color import CachedPages
from ticrl.data.decoders.base import GrayImage
from ticrl.data.decoders.factory import open_decoder
from ticrl.data.page_cache import (
    DECODER_VERSION,
    get_content_key,
    get_key_page_number,
    group_tasks_by_file,
    iter_source_batches,
    open_verified_content,
    split_file_tasks,
)
from ticrl.errors import InputError
from ticrl.parallel import Mapper
from ticrl.storage.cache import get_cache_directory
from ticrl.storage.shards import ShardedArray, ShardStore

MAX_WORDS = 512
BOX_SCALE = 1000
# The height of A4 at 340 dpi. A higher resolution is slower, and not more accurate.
_MAX_IMAGE_SIZE = 4000
_WORD_DTYPE = np.dtype([("box", "<u2", 4), ("text", "S40")])
_PAGES_PER_BATCH = 32


class _OcrTask(NamedTuple):
    digest: str
    source: str | bytes
    page_number: int


def recognize_words(page: GrayImage, language: str) -> NDArray[np.uint8]:
    """Return the first `MAX_WORDS` words of `page` in reading order, encoded for `decode_words`."""
    require_tesseract(language)
    if (scale := _MAX_IMAGE_SIZE / max(page.shape)) < 1:
        size = [max(1, round(length * scale)) for length in page.shape[::-1]]
        page = np.asarray(cv2.resize(page, size, interpolation=cv2.INTER_AREA))
    # Pipes avoid writing the user's pages to temporary files.
    image_bytes = cv2.imencode(".pgm", page)[1].tobytes()
    # The config file "tsv" is absent from a TESSDATA_PREFIX that has only languages.
    tsv = _run_tesseract("-", "-", "-l", language, "-c", "tessedit_create_tsv=1", stdin=image_bytes)
    if not tsv.startswith(b"level\t"):
        raise RuntimeError(f"Expected a TSV header from Tesseract, but got {tsv[:80]!r}.")
    rows = [line.split(b"\t", 11) for line in tsv.splitlines()[1:]]
    word_rows = [row for row in rows if len(row) == 12 and row[11].strip()][:MAX_WORDS]
    words = np.zeros(MAX_WORDS, _WORD_DTYPE)
    for index, row in enumerate(word_rows):
        left, top, width, height = map(int, row[6:10])
        box = np.array([left, top, left + width, top + height]) / (page.shape[::-1] * 2)
        words[index] = (box.clip(0, 1) * BOX_SCALE).astype(int), row[11].strip()
    return words.view(np.uint8).reshape(MAX_WORDS, -1)


def decode_words(encoded: NDArray[np.uint8]) -> tuple[list[str], list[list[int]]]:
    """Return one page's words, and their (left, top, right, bottom) boxes in [0, `BOX_SCALE`]."""
    words = encoded.ravel().view(_WORD_DTYPE)
    words = words[words["text"] != b""]
    # A long word may have been truncated inside a UTF-8 sequence.
    return [text.decode(errors="ignore") for text in words["text"]], words["box"].tolist()


def load_or_extract_words(dataset: CachedPages, language: str, mapper: Mapper) -> ShardedArray:
    """Return the encoded words of each page of `dataset`. Uncached pages are read at full size."""
    store = ShardStore(get_cache_directory(f"words-{DECODER_VERSION}-{language}"))
    pages = [(get_content_key(key), get_key_page_number(key)) for key in dataset.keys]
    keys = [_build_cache_key(digest, page_number) for digest, page_number in pages]
    missing_pages = defaultdict(list)
    for index in store.find_missing(keys):
        digest, page_number = pages[index]
        missing_pages[digest].append(page_number)
    if missing_pages:
        files = {digest: dataset.files[digest] for digest in missing_pages}
        recognize_batch = partial(_recognize_batch, language)
        with show_progress("Running OCR", sum(map(len, missing_pages.values()))) as advance:
            for sources in iter_source_batches(files):
                tasks = [
                    _OcrTask(digest, source, page_number)
                    for digest, source in sources.items()
                    for page_number in missing_pages[digest]
                ]
                batches = split_file_tasks(tasks, _PAGES_PER_BATCH)
                for batch_keys, words in mapper(recognize_batch, batches):
                    store.add(batch_keys, {"words": words})
                    advance(len(batch_keys))
    return store.get_column("words", keys)


@cache
def require_tesseract(language: str) -> None:
    """Raise `InputError` unless Tesseract and `language`, such as "eng+deu", are installed."""
    installed = _run_tesseract("--list-langs").decode().splitlines()[1:]
    if missing := [name for name in language.split("+") if name not in installed]:
        raise InputError(
            f"Tesseract lacks the language {missing[0]}. "
            f"The installed languages are {', '.join(installed)}."
        )


def _recognize_batch(
    language: str, tasks: Sequence[_OcrTask]
) -> tuple[list[str], NDArray[np.uint8]]:
    """Return the cache keys and the encoded words of the pages in `tasks`."""
    words = []
    for file_tasks in group_tasks_by_file(tasks):
        digest, source, _ = file_tasks[0]
        with open_verified_content(digest, source) as content, open_decoder(content) as decoder:
            for task in file_tasks:
                page = decoder.decode_page(task.page_number - 1, None).pixels
                words.append(recognize_words(page, language))
    return [_build_cache_key(task.digest, task.page_number) for task in tasks], np.stack(words)


def _build_cache_key(digest: str, page_number: int) -> str:
    return f"{digest}-{page_number}"


def _run_tesseract(*arguments: str, stdin: bytes = b"") -> bytes:
    try:
        result = subprocess.run(
            ["tesseract", *arguments],
            input=stdin,
            capture_output=True,
            # Parallelizing over pages is faster than Tesseract's own multithreading.
            env=os.environ | {"OMP_THREAD_LIMIT": "1"},
        )
    except FileNotFoundError:
        raise InputError(
            "This model needs OCR, but the executable `tesseract` is not on PATH. "
            "On Debian, run: apt install tesseract-ocr"
        ) from None
    # Tesseract exits with 0 if it loads any one of several languages.
    if match := re.search(rb"Failed loading language '(.*)'", result.stderr):
        raise InputError(
            f"Tesseract cannot load {match[1].decode(errors='replace')}.traineddata. "
            "Reinstall that file, or correct TESSDATA_PREFIX."
        )
    if result.returncode:
        raise RuntimeError(f"Tesseract failed: {result.stderr.decode(errors='replace')[-500:]}")
    return result.stdout
