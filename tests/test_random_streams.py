import re
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import ticrl
from ticrl.random_streams import Stream, create_rng, create_torch_seed


@pytest.mark.parametrize(
    ("stream", "indices", "entropy"),
    [
        ("split", (), 9),
        ("duplicate_search", (), 9),
        ("label_noise", (), (9, 6)),
        ("synthetic_labels", (), 9),
        ("synthetic_page", (4,), (9, 4)),
        ("feature_weights", (), 9),
        ("random_head", (), 9),
        ("tie_breaking", (), 9),
        ("random_subset", (), (9, 1)),
        ("random_subset", (4,), (9, 4, 1)),
        ("random_order", (), (9, 2)),
        ("infobatch", (4,), (9, 4, 3)),
        ("validation_subset", (), 9),
        ("proxy_tasks", (), (9, 5)),
        ("proxy_randomization", (), (9, 7)),
        ("exploration", (), (9, 4)),
        ("replay", (), 9),
    ],
)
def test_persisted_streams_have_format_1_entropy(stream, indices, entropy):
    assert create_rng(stream, 9, *indices).random() == np.random.default_rng(entropy).random()


def test_torch_seed_has_format_1_entropy():
    expected = np.random.SeedSequence((9, 4, 1)).generate_state(1)[0]
    assert create_torch_seed("training_round", 9, 4, 1) == expected


@pytest.mark.parametrize("seed", [0, 1, 2**40])
def test_epoch_shuffle_collides_with_no_stream(seed):
    shuffle_values = {create_rng("epoch_shuffle", seed, epoch).random() for epoch in range(20)}
    other_values = {
        create_rng(stream, seed, *indices).random()
        for stream in set(get_args(Stream)) - {"epoch_shuffle"}
        for indices in [(), *((index,) for index in range(20))]
    }
    assert len(shuffle_values) == 20
    assert not shuffle_values & other_values


def test_no_other_module_seeds_a_numpy_generator():
    modules = [
        path.name
        for path in Path(ticrl.__file__).parent.rglob("*.py")
        if re.search(r"default_rng\(|SeedSequence\(|RandomState\(", path.read_text())
    ]
    assert modules == ["random_streams.py"]
