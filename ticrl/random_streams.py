"""Named random streams. Every random number generator of the package is seeded here."""

import zlib
from typing import Literal

import numpy as np

Stream = Literal[
    "split",
    "duplicate_search",
    "label_noise",
    "synthetic_labels",
    "synthetic_page",
    "feature_weights",
    "random_head",
    "tie_breaking",
    "random_subset",
    "random_order",
    "infobatch",
    "epoch_shuffle",
    "format_1_epoch_shuffle",
    "format_1_base_shuffle",
    "validation_subset",
    "training_round",
    "proxy_tasks",
    "proxy_randomization",
    "exploration",
    "replay",
    "diagnostics",
    "teacher_subsample",
    "orientation",
]

# Run directories and checkpoints depend on the values of these streams, so their entropy is part of
# the file format: `(seed, *indices, *suffix)`, without a spawn key. Never add a stream here. NumPy
# pads entropy with zeros, so such tuples collide easily: `(seed, 0)` is the same as `(seed,)`.
_FORMAT_1_SUFFIXES: dict[Stream, tuple[int, ...]] = {
    "split": (),
    "duplicate_search": (),
    "label_noise": (6,),
    "synthetic_labels": (),
    "synthetic_page": (),
    "feature_weights": (),
    "random_head": (),
    "tie_breaking": (),
    "random_subset": (1,),
    "random_order": (2,),
    "infobatch": (3,),
    "format_1_epoch_shuffle": (),
    "format_1_base_shuffle": (0, 1),
    "validation_subset": (),
    "training_round": (),
    "proxy_tasks": (5,),
    "proxy_randomization": (7,),
    "exploration": (4,),
    "replay": (),
}


def create_rng(stream: Stream, seed: int, *indices: int) -> np.random.Generator:
    """Create the generator of `stream` for `seed`.

    `indices` select a substream, such as that of one epoch or one round.
    """
    return np.random.default_rng(_create_seed_sequence(stream, seed, indices))


def create_torch_seed(stream: Stream, seed: int, *indices: int) -> int:
    """Derive a 32-bit seed for `torch.manual_seed`. The parameters are those of `create_rng`."""
    return int(_create_seed_sequence(stream, seed, indices).generate_state(1)[0])


def _create_seed_sequence(
    stream: Stream, seed: int, indices: tuple[int, ...]
) -> np.random.SeedSequence:
    if stream in _FORMAT_1_SUFFIXES:
        return np.random.SeedSequence((seed, *indices, *_FORMAT_1_SUFFIXES[stream]))
    # The spawn key is derived from the name, so renaming a stream changes its values.
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(stream.encode()), *indices))
