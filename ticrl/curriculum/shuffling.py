"""The order in which the selected samples are drawn."""

import numpy as np
from numpy.typing import NDArray

from ticrl.random_streams import create_rng

SHUFFLE_VERSION = 2
"""The version of the shuffle in new runs. A resumed run keeps the version that it started with."""
_FORMAT_1_MAX_PERMUTATION_SIZE = 1 << 16


class ShuffledIndexStream:
    """An endless sequence of shuffled epochs over `range(size)`, filtered by a mask.

    The stream continues across rounds, so an epoch yields each selected index once. With a mask
    that is all True, it is ordinary shuffling.
    """

    def __init__(
        self, size: int, seed: int, position: int = 0, version: int = SHUFFLE_VERSION
    ) -> None:
        self._size, self.seed, self.version = size, seed, version
        self.position = position
        """The number of indices consumed, including masked ones. It is the only mutable state."""
        self._cached_epoch = -1
        self._cached_permutation: NDArray[np.intp] = np.empty(0, np.intp)

    def take_indices(self, mask: NDArray[np.bool_], count: int) -> NDArray[np.intp]:
        """Return the next `count` indices at which `mask` is True."""
        if not mask.any():
            raise ValueError("mask must select at least one sample.")
        chunks: list[NDArray[np.intp]] = [np.empty(0, np.intp)]
        while count:
            epoch, offset = divmod(self.position, self._size)
            remaining = self._get_permutation(epoch)[offset:]
            offsets = np.flatnonzero(mask.take(remaining))[:count]
            chunks.append(remaining.take(offsets))
            count -= len(offsets)
            self.position += len(remaining) if count else int(offsets[-1]) + 1
        return np.concatenate(chunks)

    def _get_permutation(self, epoch: int) -> NDArray[np.intp]:
        # Shuffling dominates the cost, and a round starts in the epoch in which the last one ended.
        if self._cached_epoch != epoch:
            self._cached_epoch = epoch
            self._cached_permutation = (
                _create_format_1_permutation(self._size, self.seed, epoch)
                if self.version == 1
                else create_rng("epoch_shuffle", self.seed, epoch).permutation(self._size)
            )
        return self._cached_permutation


def _create_format_1_permutation(size: int, seed: int, epoch: int) -> NDArray[np.intp]:
    """Return the permutation of a run that is resumed from a format 1 state.

    New runs must not use it: at `epoch == 6` its entropy equals that of the `label_noise` stream.
    """
    rng = create_rng("format_1_epoch_shuffle", seed, epoch)
    if size <= _FORMAT_1_MAX_PERMUTATION_SIZE:
        return rng.permutation(size)
    base_rng = create_rng("format_1_base_shuffle", seed)
    inner, outer = base_rng.permutation(size), base_rng.permutation(size)
    return np.roll(inner, rng.integers(size)).take(outer)
