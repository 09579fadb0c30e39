"""A model's architecture and weights as plain data, and the array type of its inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Architecture = dict[str, Any]
"""JSON that suffices to rebuild a model. It is stored in model files, so its keys are fixed.

`library` (`ticrl`, `timm` or `transformers`) selects the module that builds the model.
"""


@dataclass(frozen=True)
class ModelSpec:
    """The input of `create_model`. Workers that receive one need no Hub or model directory."""

    architecture: Architecture
    weights: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Weights by state dict key. Missing ones, such as a new head's, are randomly initialized."""


def add_key_prefix(weights: Mapping[str, NDArray[Any]], prefix: str) -> dict[str, NDArray[Any]]:
    """Return `weights` with `prefix` before each key."""
    return {prefix + key: array for key, array in weights.items()}


def select_key_prefix(weights: Mapping[str, NDArray[Any]], prefix: str) -> dict[str, NDArray[Any]]:
    """Return the `weights` whose keys start with `prefix`, without that prefix."""
    return {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}


class ArraySource(Protocol):
    """An in-memory, memory-mapped or lazily computed array that is indexed along its first axis."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: NDArray[np.integer] | slice, /) -> NDArray[Any]: ...
