"""`Predictor`: decode inputs, classify their pages, and decide which labels to withhold."""

import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.data.files import ReadErrorCode, UnreadableFileError
from ticrl.data.ocr import recognize_words
from ticrl.errors import InputError
from ticrl.inference.cascade import Cascade
from ticrl.inference.model_file import load_model, locate_model_file
from ticrl.inference.precision_control import round_confidences
from ticrl.inference.safeguards import Safeguards, Status, find_blank_pages
from ticrl.inference.sources import InputFiles, Inputs, Source, iter_source_pages, list_sources
from ticrl.models.spec import ArraySource
from ticrl.training.classifier import Classifier

_PAGES_PER_BATCH = 64
# The model uses every core, so one thread at a time runs it while the others decode.
_MODEL_LOCK = threading.Lock()
_STRING_DTYPE = pd.api.types.pandas_dtype("str")


@dataclass(frozen=True)
class PredictionBatch:
    """The result for `file_count` input files."""

    predictions: pd.DataFrame
    """The table of `Predictor.predict`."""
    skipped: pd.DataFrame
    """The columns are `path` and `reason`. The index is the file's index in the batch."""
    file_count: int
    error_codes: dict[int, ReadErrorCode]
    """The cause of each row of `skipped`, by the same index."""


class _Outputs(NamedTuple):
    """Arrays with one row per page, or per file."""

    probabilities: NDArray[np.floating]
    is_blank: NDArray[np.bool_]
    is_novel: NDArray[np.bool_]


@dataclass(frozen=True)
class Predictor:
    """Classifies files and images. It prints nothing, and threads can share it.

    An input is a file's path, URI or bytes, a PIL image, or a grayscale, RGB or RGBA array.
    """

    classifier: Classifier | Cascade
    min_confidence: float = 0.0
    per_file: bool = False
    target_precision: float | None = None
    top_k: int | None = None
    ignore_blank_pages: bool = True
    """Whether `per_file` leaves blank pages out of a file's mean."""

    def __post_init__(self) -> None:
        _validate_options(self.min_confidence, self.target_precision, self.top_k)
        self.confidence_threshold  # noqa: B018 (Raises for an unsupported `target_precision`.)

    @classmethod
    def load(
        cls,
        run: str | os.PathLike[str],
        *,
        min_confidence: float = 0.0,
        target_precision: float | None = None,
        top_k: int | None = None,
        per_file: bool = False,
    ) -> "Predictor":
        """Load the model of a run directory or a model file. The options are `ticrl.predict`'s."""
        _validate_options(min_confidence, target_precision, top_k)
        model = load_model(locate_model_file(run))
        return cls(model, min_confidence, per_file, target_precision, top_k)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the columns of `predict_proba`."""
        return self.classifier.classes

    @property
    def stored_image_size(self) -> int:
        """The size at which pages are decoded."""
        return self.classifier.stored_image_size

    @property
    def color(self) -> bool:
        """Whether pages are decoded as RGB."""
        return self.classifier.color

    @property
    def ocr_language(self) -> str | None:
        """The Tesseract language, or None if the model has no text input."""
        return self.classifier.ocr_language

    @cached_property
    def confidence_threshold(self) -> float:
        """The confidence below which the status is `uncertain`."""
        if self.target_precision is None:
            return self.min_confidence
        if (held_out := self._safeguards.held_out) is None:
            raise InputError(
                "target_precision needs held-out predictions, which this model does not record: "
                "it was trained with --refit (use RUN/evaluated instead) or by an earlier version."
            )
        return max(self.min_confidence, held_out.choose_min_confidence(self.target_precision))

    def predict(self, inputs: Inputs) -> pd.DataFrame:
        """Return the table of `ticrl.predict` for one or many inputs, or for directories.

        Raises `InputError` if any input is unreadable.
        """
        files = list_sources(inputs, expand_directories=True)
        file_indices, outputs, _ = self._compute_outputs(files, skip_unreadable=False)
        return self._build_table(files, file_indices, outputs)

    def predict_proba(self, inputs: Inputs) -> NDArray[np.floating]:
        """Return the class probabilities, with one row for each row of `predict`."""
        files = list_sources(inputs, expand_directories=True)
        return self._compute_outputs(files, skip_unreadable=False)[1].probabilities

    def predict_many(self, inputs: Inputs) -> list[pd.DataFrame | UnreadableFileError]:
        """Return each input's table or read error. The pages of all inputs share batches."""
        files = list_sources(inputs, expand_directories=False)
        file_indices, outputs, errors = self._compute_outputs(files)
        table = self._build_table(files, file_indices, outputs)
        bounds = np.searchsorted(file_indices, np.arange(len(files) + 1))
        return [
            errors.get(index) or table.iloc[start:stop].reset_index(drop=True)
            for index, (start, stop) in enumerate(pairwise(bounds))
        ]

    def predict_files(self, files: InputFiles) -> PredictionBatch:
        """Predict the labels of `files`. Unreadable files are listed in the result's `skipped`."""
        file_indices, outputs, errors = self._compute_outputs(files)
        rows = [(files[index][0], error.reason) for index, error in errors.items()]
        skipped = pd.DataFrame(rows, list(errors), ["path", "reason"], dtype="str")
        error_codes = {file_index: error.code for file_index, error in errors.items()}
        table = self._build_table(files, file_indices, outputs)
        return PredictionBatch(table, skipped, len(files), error_codes)

    def predict_pages(
        self, images: ArraySource, words: ArraySource | None = None
    ) -> tuple[NDArray[np.floating], NDArray[np.str_]]:
        """Return the probabilities and the statuses of pages decoded at `stored_image_size`.

        `words` contains their OCR results, and is required if `ocr_language` is set.
        """
        starts = range(0, len(images), _PAGES_PER_BATCH)
        outputs = self._concatenate_outputs(
            self._run_model(images[rows], None if words is None else words[rows])
            for rows in (slice(start, start + _PAGES_PER_BATCH) for start in starts)
        )
        return outputs.probabilities, self._assign_statuses(outputs)

    @cached_property
    def _safeguards(self) -> Safeguards:
        return Safeguards.from_spec(self.classifier.safeguards)

    def _compute_outputs(
        self, files: InputFiles, *, skip_unreadable: bool = True
    ) -> tuple[NDArray[np.intp], _Outputs, dict[int, UnreadableFileError]]:
        """Return each row's file index, the rows, and the read errors by file index.

        Pages are streamed, so memory use does not depend on a file's page count.
        """
        errors: dict[int, UnreadableFileError] = {}
        page_files: list[int] = []

        def iter_samples() -> Iterator[tuple[NDArray[np.uint8], ...]]:
            for file_index, (name, source) in enumerate(files):
                try:
                    for sample in self._iter_samples(source):
                        page_files.append(file_index)
                        yield sample
                except UnreadableFileError as error:
                    # A copy, because the traceback would keep the decoder's buffers alive.
                    errors[file_index] = UnreadableFileError(error.code, error.reason, name)
                    if not skip_unreadable:
                        raise errors[file_index] from None

        outputs = self._concatenate_outputs(
            self._run_model(*map(np.stack, zip(*batch, strict=True)))
            for batch in batched(iter_samples(), _PAGES_PER_BATCH)
        )
        file_indices = np.array(page_files, np.intp)
        if errors:
            # If a file fails after its first pages, those pages are discarded too.
            is_kept = ~np.isin(file_indices, list(errors))
            file_indices = file_indices[is_kept]
            outputs = _Outputs._make(array[is_kept] for array in outputs)
        if self.per_file and len(file_indices):
            file_indices, starts = np.unique(file_indices, return_index=True)
            outputs = _average_pages(outputs, starts, self.ignore_blank_pages)
        return file_indices, outputs, errors

    def _iter_samples(self, source: Source) -> Iterator[tuple[NDArray[np.uint8], ...]]:
        """Yield (image,) for each page, or (image, OCR result) if the model has a text input."""
        images = iter_source_pages(source, self.stored_image_size, color=self.color)
        if not (language := self.ocr_language):
            yield from zip(images)
            return
        orientation = self._safeguards.orientation
        for image, page in zip(images, iter_source_pages(source, None), strict=True):
            with _MODEL_LOCK:
                rotation = int(orientation.predict_rotations(image[None])[0]) if orientation else 0
            yield image, recognize_words(np.ascontiguousarray(np.rot90(page, rotation)), language)

    def _run_model(
        self, images: NDArray[np.uint8], words: NDArray[np.uint8] | None = None
    ) -> _Outputs:
        safeguards, is_blank = self._safeguards, find_blank_pages(images)
        with _MODEL_LOCK:
            upright = safeguards.correct_images(images)
            probabilities, features = self.classifier.predict_with_features(upright, words)
        return _Outputs(probabilities, is_blank, safeguards.compute_novelty_scores(features) > 1)

    def _concatenate_outputs(self, batches: Iterable[_Outputs]) -> _Outputs:
        empty = _Outputs(np.empty((0, len(self.classes))), np.empty(0, bool), np.empty(0, bool))
        return _Outputs(*map(np.concatenate, zip(empty, *batches, strict=True)))

    def _assign_statuses(self, outputs: _Outputs) -> NDArray[np.str_]:
        is_uncertain = round_confidences(outputs.probabilities.max(1)) < self.confidence_threshold
        return self._safeguards.assign_statuses(outputs.is_blank, outputs.is_novel, is_uncertain)

    def _build_table(
        self, files: InputFiles, file_indices: NDArray[np.intp], outputs: _Outputs
    ) -> pd.DataFrame:
        def to_strings(values: Any) -> Any:
            return pd.array(values, _STRING_DTYPE)

        ranking = np.argsort(-outputs.probabilities, kind="stable")[:, : self.top_k or 1]
        labels = np.array(self.classes, object)[ranking]
        confidences = round_confidences(np.take_along_axis(outputs.probabilities, ranking, 1))
        statuses = self._assign_statuses(outputs)
        page_numbers = np.arange(1, len(ranking) + 1) - np.searchsorted(file_indices, file_indices)
        columns = {
            "path": to_strings([files[index][0] for index in file_indices]),
            "page": pd.arrays.IntegerArray(page_numbers, np.full(len(ranking), self.per_file)),
            "label": to_strings(np.where(statuses == Status.OK.value, labels[:, 0], np.nan)),
            "confidence": confidences[:, 0],
        }
        for index in range(1, ranking.shape[1]):
            columns[f"top{index + 1}_label"] = to_strings(labels[:, index])
            columns[f"top{index + 1}_confidence"] = confidences[:, index]
        columns |= {"status": to_strings(statuses), "top_label": to_strings(labels[:, 0])}
        return pd.DataFrame(columns, copy=False)


def _validate_options(
    min_confidence: float, target_precision: float | None, top_k: int | None
) -> None:
    if not 0 <= min_confidence <= 1:
        raise InputError(f"min_confidence must be between 0 and 1, got {min_confidence:g}.")
    if target_precision is not None and not 0 < target_precision < 1:
        raise InputError(f"target_precision must be above 0 and below 1, got {target_precision:g}.")
    if top_k is not None and not (isinstance(top_k, Integral) and top_k >= 1):
        raise InputError(f"top_k must be an integer of 1 or more, got {top_k!r}.")


def _average_pages(pages: _Outputs, starts: NDArray[np.intp], ignore_blank: bool) -> _Outputs:
    """Return one row per file, given the index of each one's first page in `starts`.

    A file is blank if all of its pages are, and novel if most of the others are.
    """
    is_file_blank = np.logical_and.reduceat(pages.is_blank, starts)
    page_counts = np.diff(starts, append=len(pages.is_blank))
    weights = 1.0 * (~(pages.is_blank & ignore_blank) | is_file_blank.repeat(page_counts))
    weights /= np.add.reduceat(weights, starts).repeat(page_counts)
    probabilities = np.add.reduceat(pages.probabilities * weights[:, None], starts)
    is_novel = np.add.reduceat(weights * np.where(pages.is_novel, 1, -1), starts) > 1e-9
    return _Outputs(probabilities, is_file_blank, is_novel)
