"""Tokenize OCR words and bounding boxes with a model's own tokenizer."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ticrl.data.ocr import decode_words
from ticrl.models.spec import Architecture, ArraySource

TOKEN_COLUMN_COUNT = 6
"""The values per token: input id, attention mask, and four box coordinates."""
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def serialize_tokenizer(directory: Path, max_length: int) -> dict[str, str]:
    """Return the text of each tokenizer file by name, for storage in a model file's header."""
    tokenizer = _load_tokenizer(directory)
    tokenizer.model_max_length = max_length
    # If the files are missing, transformers creates a tokenizer with only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError("it has no tokenizer files")
    with tempfile.TemporaryDirectory() as temp_directory:
        tokenizer.save_pretrained(temp_directory)
        return {name: Path(temp_directory, name).read_text("utf-8") for name in _TOKENIZER_FILES}


def write_tokenizer(architecture: Architecture, directory: Path) -> None:
    """Write the tokenizer files that `architecture` contains to `directory`."""
    for name in _TOKENIZER_FILES:
        (directory / name).write_text(architecture["tokenizer"][name], "utf-8")


class Tokenizer:
    """The tokenizer that is stored in `architecture`."""

    def __init__(self, architecture: Architecture) -> None:
        self._max_length = architecture["tokens"]
        with tempfile.TemporaryDirectory() as temp_directory:
            write_tokenizer(architecture, Path(temp_directory))
            self._tokenizer = _load_tokenizer(Path(temp_directory))

    def __call__(self, words: NDArray[np.uint8]) -> NDArray[np.int32]:
        """Convert encoded OCR results to an array [batch, max_length, TOKEN_COLUMN_COUNT].

        The length is fixed, so that a page's prediction does not depend on its batch.
        """
        pages = [decode_words(page) for page in words]
        # transformers cannot distinguish a page without words from an empty batch.
        texts, boxes = zip(*(page if page[0] else ([""], [[0] * 4]) for page in pages), strict=True)
        encoded = self._tokenizer(
            list(texts),
            boxes=list(boxes),
            padding="max_length",
            truncation=True,
            max_length=self._max_length,
        )
        columns = [encoded[name] for name in ("input_ids", "attention_mask", "bbox")]
        return np.dstack(columns).astype(np.int32)


@dataclass(frozen=True)
class TokenizedPages:
    """An `ArraySource` that tokenizes the OCR results in `words` on access."""

    words: ArraySource
    tokenizer: Tokenizer

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, indices: NDArray[np.integer] | slice) -> NDArray[Any]:
        return self.tokenizer(self.words[indices])


def _load_tokenizer(directory: Path) -> Any:
    from transformers import AutoTokenizer

    # A page may contain the literal text "</s>", which must not become a special token.
    return AutoTokenizer.from_pretrained(
        directory, trust_remote_code=False, split_special_tokens=True
    )
