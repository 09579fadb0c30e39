"""The teacher's soft targets: their file in a run directory."""

import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ticrl.errors import InputError
from ticrl.storage.serialization import TensorFormat, dump_tensors, load_tensors

SOFT_TARGETS = "soft_targets.safetensors"
_FORMAT = TensorFormat("soft_targets", version=1)


def dump_soft_targets(probabilities: NDArray[np.floating], classes: Sequence[str]) -> bytes:
    """Serialize `probabilities`, of shape [scored rows of scores.csv, classes]."""
    arrays = {"probabilities": probabilities.astype(np.float32, copy=False)}
    return dump_tensors(arrays, _FORMAT, {"classes": list(classes)})


def load_soft_targets(location: str | os.PathLike[str]) -> tuple[NDArray[np.float32], list[str]]:
    """Return the (probabilities, classes) that `dump_soft_targets` serialized."""
    arrays, header = load_tensors(location, _FORMAT)
    probabilities, classes = arrays.get("probabilities", np.empty(0)), header.get("classes", [])
    if not (
        probabilities.shape[1:] == (len(classes),)
        and (probabilities >= 0).all()
        and np.allclose(probabilities.sum(axis=1), 1, atol=1e-3)
    ):
        raise InputError(
            f"{location} is corrupt: each row must be a distribution over {len(classes)} classes."
        )
    return probabilities, classes
