"""Fit a trained model's safeguards to the training and validation splits."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.console import log_message
from ticrl.data.color import ColorPixels
from ticrl.data.dataset import Dataset
from ticrl.inference.novelty import NoveltyDetector, get_min_sample_count
from ticrl.inference.orientation import OrientationModel
from ticrl.inference.precision_control import HeldOutPredictions
from ticrl.inference.safeguards import Safeguards, has_blank_class
from ticrl.storage.shards import ShardedArray
from ticrl.workflows.score import ScoredDataset

# The limit for `unknown` and `blank` together. Blank pages use up at most half of it: beyond
# that, they are no false positives but part of the data, as in duplex scans.
_MAX_WITHHELD_RATE = 0.02
_FOLD_COUNT = 10


def select_reference_rows(scored: ScoredDataset, max_count: int) -> NDArray[np.intp]:
    """Return at most `max_count` evenly spaced training pages, which define what is not novel."""
    indices = scored.featurized.train_indices
    return indices[:: math.ceil(len(indices) / max_count)]


def fit_orientation(
    scored: ScoredDataset, images: ShardedArray | ColorPixels, seed: int
) -> OrientationModel | None:
    """Fit the orientation model. Return None if it is unreliable on the validation split."""
    log_message("Fitting the orientation model...")
    featurized = scored.featurized
    orientation = OrientationModel.fit(
        images.select_rows(featurized.train_indices),
        images.select_rows(featurized.val_indices),
        seed,
        val_labels=featurized.labels[featurized.val_indices],
    )
    if orientation is None:
        log_message("The model will not correct rotated pages: that is unreliable on this data.")
    return orientation


def fit_safeguards(
    scored: ScoredDataset,
    orientation: OrientationModel | None,
    *,
    reference_blocks: Sequence[NDArray[np.float32]],
    val_features: NDArray[np.float32],
    val_probabilities: NDArray[np.floating],
    frozen_reference_rows: NDArray[np.intp] | None = None,
) -> Safeguards:
    """Fit the safeguards to the outputs for the validation pages, as `orientation` rotates them.

    `val_probabilities` must come from a model not fitted on those pages. `frozen_reference_rows`
    are the pages of `reference_blocks`, if those come from a frozen encoder.
    """
    featurized, is_blank = scored.featurized, get_blank_mask(scored.dataset)
    train_indices, val_indices = featurized.train_indices, featurized.val_indices
    fit_indices = np.union1d(train_indices, val_indices)
    withholds_blank = not has_blank_class(is_blank[fit_indices], featurized.labels[fit_indices])
    blank_rate = float(is_blank[fit_indices].mean()) * withholds_blank
    max_unknown_rate = _MAX_WITHHELD_RATE - min(blank_rate, _MAX_WITHHELD_RATE / 2)

    ordinary_features = val_features[~is_blank[val_indices]]
    is_answered = ~(is_blank[val_indices] & withholds_blank)
    novelty, folds, min_count = None, None, get_min_sample_count(max_unknown_rate)
    if len(ordinary_features) < min_count and frozen_reference_rows is not None:
        folds = _assign_folds(scored.dataset, frozen_reference_rows, is_blank, min_count)
    if len(ordinary_features) >= min_count or folds is not None:
        novelty = NoveltyDetector.fit(reference_blocks, ordinary_features, max_unknown_rate, folds)
        is_answered &= (novelty.compute_scores(val_features) <= 1) | is_blank[val_indices]
    else:
        log_message(
            f"The model will not detect pages unlike the training data: that needs {min_count} "
            f"validation pages, and there are {len(ordinary_features)}."
        )
    held_out = HeldOutPredictions.from_probabilities(
        val_probabilities[is_answered], featurized.labels[val_indices][is_answered]
    )
    return Safeguards(orientation, novelty, held_out, withholds_blank)


def get_blank_mask(dataset: Dataset) -> NDArray[np.bool_]:
    """Return whether each page of `dataset` is blank."""
    blank_pages = dataset.findings[dataset.findings["kind"] == "blank"]
    keys, blank_keys = (
        pd.MultiIndex.from_frame(table[["path", "page"]]) for table in (dataset.table, blank_pages)
    )
    return np.asarray(keys.isin(blank_keys))


def _assign_folds(
    dataset: Dataset, rows: NDArray[np.intp], is_blank: NDArray[np.bool_], min_count: int
) -> NDArray[np.intp] | None:
    """Return the fold of each of `rows`, or -1 if it is blank. A file and its copies share one.

    Returns None for fewer than `min_count` pages that are not blank, or fewer files than folds.
    """
    duplicates = dataset.findings[dataset.findings["kind"] == "duplicate"]
    originals = dict(zip(duplicates["path"], duplicates["other_path"], strict=True))
    paths = dataset.table["path"].iloc[rows].map(lambda path: originals.get(path, path))
    file_ids, files = pd.factorize(paths.mask(is_blank[rows]))
    if len(files) < _FOLD_COUNT or np.count_nonzero(file_ids >= 0) < min_count:
        return None
    return np.where(file_ids >= 0, file_ids % _FOLD_COUNT, -1)
