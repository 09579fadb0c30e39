"""Move as few groups of pages as needed for every split to be usable."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ticrl.data.readers.base import SPLIT_NAMES

_TRAIN = SPLIT_NAMES.index("train")
# A class with at least this many groups has pages in every split.
_MIN_GROUPS_FOR_ALL_SPLITS = 5
# A class with fewer groups trains on at least half of its pages, and any other class on a third.
_SMALL_CLASS_GROUP_COUNT = 10


class SplitRepairer:
    """Corrects the split IDs `group_splits` in place.

    `subgroups` has a (group ID, label, page count) for the movable pages of each class in each
    group. `counts[label, split]` counts all pages, and `group_counts[label]` the groups of a class.
    Among equally suitable groups, the one with the lowest `distances[group, split]` is moved.
    """

    def __init__(
        self,
        group_splits: NDArray[np.intp],
        distances: NDArray[np.float64],
        subgroups: Iterable[Sequence[int]],
        counts: NDArray[np.intp],
        group_counts: NDArray[np.intp],
    ) -> None:
        self._group_splits = group_splits
        self._distances = distances
        self._counts = counts
        self._sizes: dict[int, dict[int, int]] = defaultdict(dict)
        self._class_groups: dict[int, list[int]] = defaultdict(list)
        for group, label, size in subgroups:
            self._sizes[group][label] = size
            self._class_groups[label].append(group)
        self._min_counts = np.zeros_like(counts)
        self._min_counts[group_counts >= _MIN_GROUPS_FOR_ALL_SPLITS] = 1
        divisors = np.where(group_counts < _SMALL_CLASS_GROUP_COUNT, 2, 3)
        self._min_counts[:, _TRAIN] = np.ceil(counts.sum(axis=1) / divisors)

    def repair_splits(self) -> None:
        for label in np.flatnonzero(self._counts[:, _TRAIN] < self._min_counts[:, _TRAIN]).tolist():
            self._fill_training_split(label)
        holdout_splits = range(_TRAIN + 1, self._counts.shape[1])
        for split in holdout_splits:
            is_missing = self._counts[:, split] < self._min_counts[:, split]
            for label in np.flatnonzero(is_missing).tolist():
                if not self._counts[label, split]:
                    self._move_nearest_group(self._class_groups[label], split, self._min_counts)
        # An empty split is worse than a class with few training pages.
        weak_min_counts = np.zeros_like(self._min_counts)
        weak_min_counts[:, _TRAIN] = 1
        for split in holdout_splits:
            for min_counts in (self._min_counts, weak_min_counts):
                if not self._counts[:, split].any():
                    self._move_nearest_group(self._sizes, split, min_counts)

    def _fill_training_split(self, label: int) -> None:
        groups = sorted(
            self._class_groups[label],
            key=lambda group: (-self._sizes[group][label], self._distances[group, _TRAIN]),
        )
        for group in groups:
            if self._counts[label, _TRAIN] < self._min_counts[label, _TRAIN]:
                self._move_group(group, _TRAIN)

    def _move_nearest_group(
        self, groups: Iterable[int], split: int, min_counts: NDArray[np.intp]
    ) -> None:
        """Move one of `groups` to `split`, if its current split keeps `min_counts` pages."""
        for group in sorted(groups, key=lambda group: self._distances[group, split]):
            source, sizes = self._group_splits[group], self._sizes[group]
            remaining = self._counts[list(sizes), source] - list(sizes.values())
            # Validation may take the last test group, but not the reverse.
            is_last = source < split and self._counts[:, source].sum() == sum(sizes.values())
            if not is_last and (remaining >= min_counts[list(sizes), source]).all():
                self._move_group(group, split)
                return

    def _move_group(self, group: int, split: int) -> None:
        for label, size in self._sizes[group].items():
            self._counts[label, self._group_splits[group]] -= size
            self._counts[label, split] += size
        self._group_splits[group] = split
