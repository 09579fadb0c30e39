"""Evaluate a trained model on labeled pages. `fit` writes the same files for its test split."""

import json
import os
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.console import log_message, show_progress
from ticrl.data.color import load_color_pixels
from ticrl.data.decoded_listing import build_page_keys
from ticrl.data.evaluation_pages import EvaluationPages, SplitSelection, load_evaluation_pages
from ticrl.data.files import to_printable
from ticrl.data.hashing import hash_content
from ticrl.data.ocr import load_or_extract_words
from ticrl.data.page_cache import DECODER_VERSION
from ticrl.data.transforms import DEFAULT_IMAGE_SIZE
from ticrl.inference.model_file import hash_model_file
from ticrl.inference.precision_control import round_confidences
from ticrl.inference.predictor import Predictor
from ticrl.inference.safeguards import Status
from ticrl.parallel import map_threads
from ticrl.report import write_report
from ticrl.report.artifact_reader import ArtifactReader
from ticrl.report.blocks import format_count
from ticrl.report.evaluation import Evaluation
from ticrl.scoring.accuracy_estimate import estimate_true_accuracy
from ticrl.storage import artifacts
from ticrl.storage.cache import get_cache_directory, validate_cache
from ticrl.storage.directory import Directory
from ticrl.storage.shards import ShardStore
from ticrl.storage.tables import format_table, write_table
from ticrl.workflows.run_directory import Location, RunDirectory, hash_config
from ticrl.workflows.seen_pages import find_seen_pages, read_seen_pages

# Increment this when a model file gives other probabilities or statuses for the same page.
_CACHE_VERSION = 1
_PAGES_PER_SHARD = 64
_STATUS_DTYPE = np.dtype("S16")


def evaluate(
    run: Location,
    data: Location,
    out: Location | None = None,
    *,
    split: SplitSelection | None = None,
    corrections: Location | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    thumbnails: bool | None = None,
) -> Evaluation:
    """Evaluate the model of `run` on the labeled pages of `data`.

    Writes `evaluation.json`, `predictions.csv` and `report.html`. Pages that the model learned from
    are reported separately. Predictions are cached, so an interrupted call resumes.

    Parameters
    ----------
    run
        The output directory of `run` or `fit`, or the path of a `.safetensors` model file.
    data
        A directory or table in any layout that `fit` reads, with any classes. May be a URI.
    out
        The output directory or URI. The default is under `runs/`, named by a digest of the inputs.
    split
        `train`, `val`, `test` or `all`. The default is the test split if `data` defines one.
    corrections
        A file of reviewed labels from `review.html`. They replace the labels, and are trusted.
    path_column, label_column
        A table's columns with the file paths and the labels, if they have none of the usual names.
    thumbnails
        False omits the page images from `report.html`, also in later calls with the same `out`.
    """
    validate_cache()
    RunDirectory(out or "runs").validate_writable()
    predictor, model_digest = Predictor.load(run), hash_model_file(run)
    pages = load_evaluation_pages(
        data,
        predictor.classes,
        predictor.stored_image_size,
        split=split,
        corrections=corrections,
        path_column=path_column,
        label_column=label_column,
    )
    pages_digest = hash_content(format_table(pages.table.assign(trusted=pages.trusted)).encode())
    inputs = {"evaluate": {"model_file": model_digest, "pages": pages_digest[:16]}}
    stem = PurePath(to_printable(os.fspath(data))).stem or "pages"
    location = out or f"runs/{stem}-evaluation-{hash_config(inputs)[:8]}"
    with RunDirectory(location).acquire_lock() as directory:
        directory.validate_outside_data(data)
        directory.register_steps(inputs, data)
        _write_page_tables(directory, pages)
        seen, seen_notes = _find_seen_pages(run, pages)
        notes = [*pages.notes, *seen_notes]
        for note in notes:
            log_message(note)
        probabilities, statuses = _load_or_predict(predictor, model_digest, pages)
        evaluation = write_evaluation(
            directory,
            pages.table,
            probabilities,
            predictor.classes,
            seen=seen,
            trusted=pages.trusted,
            statuses=statuses,
            notes=notes,
        )
        write_report(directory, thumbnails=thumbnails)
    log_message(
        " ".join(evaluation.describe_accuracy()),
        *describe_evaluation(directory),
        f"Wrote {directory}.",
    )
    return evaluation


def write_evaluation(
    directory: Directory,
    pages: pd.DataFrame,
    probabilities: NDArray[np.floating],
    classes: list[str],
    *,
    seen: NDArray[np.bool_],
    trusted: NDArray[np.bool_],
    statuses: NDArray[np.str_] | None = None,
    notes: Sequence[str] = (),
) -> Evaluation:
    """Write `predictions.csv` and `evaluation.json`, unless `pages` is empty.

    `pages` has the columns `path`, `page` and `label`, and the arrays have a row for each page.
    `seen` marks those that the model learned from, and `trusted` those with a reviewed label.
    """
    predictions = pages[["path", "page", "label"]].reset_index(drop=True)
    predictions["predicted_label"] = pd.array(np.array(classes)[probabilities.argmax(1)], "str")
    predictions["confidence"] = round_confidences(probabilities.max(1))
    predictions["seen"] = seen
    if statuses is not None:
        predictions["status"] = pd.array(statuses, "str")
        # A mistake on a blank or unknown page is no evidence against its label.
        trusted = trusted | (statuses != Status.OK.value)
    labels = pd.Index(classes).get_indexer(pd.Index(predictions["label"])).astype(np.int64)
    estimate = estimate_true_accuracy(probabilities[~seen], labels[~seen], trusted[~seen])
    evaluation = Evaluation(predictions, classes, estimate, tuple(notes))
    if len(pages):
        write_table(directory, artifacts.PREDICTIONS, predictions)
        content = json.dumps(evaluation.to_dict(), indent=2, allow_nan=False)
        directory.write_text(artifacts.EVALUATION, content + "\n")
    return evaluation


def describe_evaluation(directory: Directory) -> list[str]:
    """Return lines on the weakest classes and the label noise, if `directory` has an evaluation."""
    if (evaluation := Evaluation.read(ArtifactReader(directory))) is None:
        return []
    paragraphs = evaluation.describe_classes(), evaluation.describe_label_noise()
    return [" ".join(sentences) for sentences in paragraphs if sentences]


def _write_page_tables(directory: Directory, pages: EvaluationPages) -> None:
    """Write the skipped files and the cache keys of the thumbnails, and log their counts."""
    keys = build_page_keys(pages.table, DEFAULT_IMAGE_SIZE)
    write_table(directory, artifacts.KEYS, pages.table[["path", "page"]].assign(key=keys))
    write_table(directory, artifacts.SKIPPED, pages.skipped)
    skipped = f" Skipped files: {len(pages.skipped):,} (see {artifacts.SKIPPED})."
    log_message(
        f"Read {format_count(len(keys), 'page')} in "
        f"{format_count(pages.table['label'].nunique(), 'class')}."
        + (skipped if len(pages.skipped) else "")
    )


def _find_seen_pages(run: Location, pages: EvaluationPages) -> tuple[NDArray[np.bool_], list[str]]:
    if (seen_pages := read_seen_pages(run)) is not None:
        return find_seen_pages(pages.table, seen_pages)
    note = (
        f"There is no {artifacts.SEEN_PAGES} or {artifacts.SPLITS} for this model, so pages that "
        "it learned from are not detected, and may inflate the accuracy. Pass its run directory."
    )
    return np.zeros(len(pages.table), np.bool_), [note]


def _load_or_predict(
    predictor: Predictor, model_digest: str, pages: EvaluationPages
) -> tuple[NDArray[np.floating], NDArray[np.str_]]:
    """Return the probabilities and the status of each page. Only uncached pages are classified."""
    cache_name = f"predictions-{DECODER_VERSION}-{_CACHE_VERSION}"
    store = ShardStore(get_cache_directory(cache_name) / model_digest)
    if len(missing_indices := store.find_missing(pages.keys)):
        images = (load_color_pixels(pages) if predictor.color else None) or pages.pixels
        language = predictor.ocr_language
        words = load_or_extract_words(pages, language, map_threads) if language else None
        with show_progress("Classifying pages", len(missing_indices)) as advance:
            for start in range(0, len(missing_indices), _PAGES_PER_SHARD):
                indices = missing_indices[start : start + _PAGES_PER_SHARD]
                batch = images[indices]
                if predictor.color and batch.ndim == 3:
                    batch = np.stack([batch] * 3, axis=-1)
                probabilities, statuses = predictor.predict_pages(
                    batch, None if words is None else words[indices]
                )
                columns: dict[str, np.ndarray] = {
                    "probabilities": probabilities.astype(np.float32),
                    "status": statuses.astype(_STATUS_DTYPE)[:, None].view(np.uint8),
                }
                store.add(pages.keys[indices], columns)
                advance(len(indices))
    encoded_statuses = store.get_column("status", pages.keys)[:].view(_STATUS_DTYPE)
    return store.get_column("probabilities", pages.keys)[:], encoded_statuses[:, 0].astype(np.str_)
