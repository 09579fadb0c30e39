"""Synthetic label noise, for agent training and experiments."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

LabelNoiseKind = Literal["uniform", "pair"]


def inject_label_noise(
    labels: NDArray[np.int64],
    fraction: float,
    num_classes: int,
    rng: np.random.Generator,
    kind: LabelNoiseKind = "uniform",
) -> NDArray[np.int64]:
    """Return a copy of `labels` with exactly `fraction` of them set to another class.

    "uniform" draws that class at random. "pair" maps class `c` to `(c + 1) % num_classes`.
    """
    indices = rng.permutation(len(labels))[: round(fraction * len(labels))]
    # Both kinds draw the offsets, so that they flip the same indices in later calls with `rng`.
    offsets = rng.integers(1, num_classes, len(indices))
    if kind == "pair":
        offsets[:] = 1
    noisy_labels = labels.copy()
    noisy_labels[indices] = (labels[indices] + offsets) % num_classes
    return noisy_labels
