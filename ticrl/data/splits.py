"""Seeded train/val/test splits that never divide a group of pages.

A split ID is an index into `SPLIT_NAMES`, or `UNASSIGNED`. A group ID is the index of one of the
group's pages.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.data.readers.base import SPLIT_NAMES, format_names
from ticrl.data.split_repair import SplitRepairer
from ticrl.errors import InputError
from ticrl.random_streams import create_rng

TRAIN, VAL, TEST, UNASSIGNED = 0, 1, 2, -1
SPLIT_FRACTIONS = (0.64, 0.16, 0.20)
# Run directories record this. Version 1 shuffles by row index, and version 2 hashes content.
SPLIT_VERSION = 2
# Version 1 assigns a group above this fraction of a class first, so that others can compensate.
_LARGE_GROUP_FRACTION = 0.1
# A group above this fraction of the dataset is reported to the user.
_DOMINANT_GROUP_FRACTION = 0.25

IndexArray = NDArray[np.intp]


def encode_splits(names: "list[str] | pd.Series[str]") -> IndexArray:
    """Convert split `names` to split IDs. An empty name becomes `UNASSIGNED`."""
    return pd.Index(SPLIT_NAMES).get_indexer(pd.Index(names, dtype="str"))


def assign_splits(
    labels: IndexArray,
    group_ids: IndexArray,
    provided_splits: IndexArray,
    previous_splits: IndexArray,
    seed: int,
    content_keys: "pd.Series[str] | None",
) -> tuple[IndexArray, list[str]]:
    """Return the split ID of each page, and notes for the user.

    `previous_splits`, from an earlier run, override `provided_splits`, from the dataset.
    """
    notes = []
    has_holdout = bool((provided_splits > TRAIN).any())
    if not (provided_splits == VAL).any():
        if (provided_splits == TRAIN).any() and (previous_splits == UNASSIGNED).all():
            sampled_splits = "validation" if has_holdout else "validation and test"
            notes.append(f"The {sampled_splits} pages were sampled from the dataset's train split.")
        provided_splits = np.where(provided_splits == TRAIN, UNASSIGNED, provided_splits)
    fixed_splits = np.where(previous_splits == UNASSIGNED, provided_splits, previous_splits)
    max_group_size = np.bincount(group_ids[fixed_splits == UNASSIGNED], minlength=1).max()
    if max_group_size > max(_DOMINANT_GROUP_FRACTION * len(group_ids), 1):
        notes.append(
            f"{max_group_size} of {len(group_ids)} pages are connected by files, groups or "
            "duplicates and stay in one split, so the split sizes may be unbalanced."
        )
    splits = split_groups(
        labels,
        group_ids,
        fixed_splits,
        seed=seed,
        with_test=not has_holdout,
        content_keys=content_keys,
    )
    return splits, notes


def split_groups(
    labels: IndexArray,
    group_ids: IndexArray,
    fixed_splits: IndexArray,
    *,
    seed: int,
    with_test: bool,
    content_keys: "pd.Series[str] | None" = None,
) -> IndexArray:
    """Return `fixed_splits` with a split ID for each `UNASSIGNED` page.

    A seeded hash of a group's lowest value in `content_keys` selects its split, independently of
    labels and of other groups, unless `SplitRepairer` has to move it. Without `content_keys`, this
    is split version 1, which is stratified and where any change to the data reshuffles all groups.
    """
    fractions = SPLIT_FRACTIONS if with_test else SPLIT_FRACTIONS[:TEST]
    splits = _propagate_fixed_splits(group_ids, fixed_splits, len(fractions))
    is_unassigned = splits == UNASSIGNED
    if not is_unassigned.any():
        return splits
    num_classes = labels.max() + 1
    is_counted = ~is_unassigned & (splits < len(fractions))
    counts = np.zeros((num_classes, len(fractions)), np.intp)
    np.add.at(counts, (labels[is_counted], splits[is_counted]), 1)

    # A subgroup is the unassigned pages of one class in one group.
    subgroup_codes = group_ids[is_unassigned] * num_classes + labels[is_unassigned]
    subgroups, sizes = np.unique(subgroup_codes, return_counts=True)
    subgroup_groups, subgroup_labels = np.divmod(subgroups, num_classes)
    rng = create_rng("split", seed)
    if content_keys is not None:
        hashes = _hash_groups(group_ids, content_keys, rng)
        edges = np.cumsum([0, *fractions]) / sum(fractions)
        group_splits = np.searchsorted(edges[1:-1], hashes, side="right")
        np.add.at(counts, (subgroup_labels, group_splits[subgroup_groups]), sizes)
        distances = np.maximum(edges[:-1] - hashes[:, None], hashes[:, None] - edges[1:])
        all_subgroups = np.unique((group_ids * num_classes + labels)[splits < len(fractions)])
        SplitRepairer(
            group_splits,
            distances,
            np.stack([subgroup_groups, subgroup_labels, sizes], axis=1).tolist(),
            counts,
            np.bincount(all_subgroups % num_classes, minlength=num_classes),
        ).repair_splits()
        return np.where(is_unassigned, group_splits[group_ids], splits)

    class_sizes = counts.sum(axis=1) + np.bincount(labels[is_unassigned], minlength=num_classes)
    group_ranks = rng.permutation(len(group_ids))
    is_large = (sizes > 1) & (sizes > _LARGE_GROUP_FRACTION * class_sizes[subgroup_labels])
    group_ranks[subgroup_groups[is_large]] -= len(group_ids)
    order = np.lexsort((class_sizes[subgroup_labels], group_ranks[subgroup_groups]))

    assigner = GreedySplitAssigner(
        fractions, counts.tolist(), class_sizes.tolist(), np.bincount(subgroup_labels).tolist()
    )
    ordered = list(zip(subgroup_labels[order].tolist(), sizes[order].tolist(), strict=True))
    starts = np.flatnonzero(np.diff(subgroup_groups[order], prepend=-1))
    bounds = zip(starts.tolist(), [*starts[1:].tolist(), len(ordered)], strict=True)
    group_splits = np.full(len(group_ids), UNASSIGNED)
    group_splits[subgroup_groups[order][starts]] = [
        assigner.assign_group(ordered[start:stop]) for start, stop in bounds
    ]
    return np.where(is_unassigned, group_splits[group_ids], splits)


class GreedySplitAssigner:
    """Assigns each group to the split that is furthest below its target for the group's classes.

    `counts[label][split]` counts assigned pages, and `remaining_groups[label]` unassigned groups.
    """

    def __init__(
        self,
        fractions: Sequence[float],
        counts: list[list[int]],
        class_sizes: list[int],
        remaining_groups: list[int],
    ) -> None:
        self._fractions = fractions
        self._counts = counts
        self._class_sizes = class_sizes
        self._remaining_groups = remaining_groups

    def assign_group(self, subgroups: Sequence[tuple[int, int]]) -> int:
        """Return the split ID for a group, given as (label, page count) pairs."""
        # The last groups of a class go to its empty splits, in the order train, val, test.
        required_splits = [
            self._counts[label].index(0)
            for label, _ in subgroups
            if self._remaining_groups[label] <= self._counts[label].count(0)
        ]
        split = min(required_splits) if required_splits else self._select_split(subgroups)
        for label, size in subgroups:
            self._counts[label][split] += size
            self._remaining_groups[label] -= 1
        return split

    def _select_split(self, subgroups: Sequence[tuple[int, int]]) -> int:
        loads = [0.0] * len(self._fractions)
        for label, size in subgroups:
            counts, weight = self._counts[label], size / self._class_sizes[label]
            for split, fraction in enumerate(self._fractions):
                loads[split] += weight * (counts[split] + size / 2) / fraction
        return loads.index(min(loads))


def validate_splits(classes: list[str], labels: IndexArray, splits: IndexArray) -> list[str]:
    """Raise `InputError` if training is impossible. Return notes on classes that a split lacks."""
    if len(classes) < 2:
        raise InputError(
            f"Every page has the label '{classes[0]}', and a classifier needs two classes. "
            "If that directory contains the class directories, pass it as the data."
        )
    is_present = np.zeros((len(SPLIT_NAMES), len(classes)), bool)
    is_present[splits, labels] = True
    missing_classes = [[classes[label] for label in np.flatnonzero(~row)] for row in is_present]
    if not is_present[TRAIN].any():
        raise InputError("The dataset's split has no training pages.")
    if missing_classes[TRAIN]:
        raise InputError(
            f"No training page has the label {format_names(missing_classes[TRAIN])}, which occurs "
            "only in val or test. Correct its spelling, add training pages, or remove it."
        )
    if not is_present[VAL].any():
        raise InputError(
            "The validation split is empty. At least one class needs two documents that share no "
            "file, group or duplicate page."
        )
    notes = []
    for split, name in enumerate(SPLIT_NAMES):
        if not is_present[split].any():
            notes.append(f"There are no {name} pages.")
        elif missing := missing_classes[split]:
            notes.append(f"The {name} split has no pages with the label {format_names(missing)}.")
    return notes


def _hash_groups(
    group_ids: IndexArray, content_keys: "pd.Series[str]", rng: np.random.Generator
) -> NDArray[np.float64]:
    """Return uniform values from 0 to 1, to be indexed by group ID."""
    codes, unique_keys = pd.factorize(content_keys, sort=True)
    # Hashing after the minimum keeps the value of a group independent of its size.
    group_codes = codes.copy()
    np.minimum.at(group_codes, group_ids, codes)
    hashes = pd.util.hash_array(unique_keys.to_numpy(object), hash_key=rng.bytes(8).hex())
    return np.asarray(hashes[group_codes] / 2.0**64, np.float64)


def _propagate_fixed_splits(
    group_ids: IndexArray, fixed_splits: IndexArray, split_count: int
) -> IndexArray:
    """Give each unassigned page the highest split ID below `split_count` in its group.

    A page that is connected to both training and held-out pages is therefore never trained on.
    """
    group_splits = np.full(len(group_ids), UNASSIGNED)
    eligible_splits = np.where(fixed_splits < split_count, fixed_splits, UNASSIGNED)
    np.maximum.at(group_splits, group_ids, eligible_splits)
    splits = np.where(fixed_splits == UNASSIGNED, group_splits[group_ids], fixed_splits)
    return np.asarray(splits, np.intp)
