import numpy as np
import pytest

from ticrl.data.label_noise import inject_label_noise


@pytest.mark.parametrize(("kind", "expected_offsets"), [("uniform", {1, 2, 3}), ("pair", {1})])
def test_exact_fraction_is_flipped_by_the_offsets_of_the_kind(kind, expected_offsets):
    labels = np.arange(200) % 4
    offsets = (inject_label_noise(labels, 0.3, 4, np.random.default_rng(0), kind) - labels) % 4
    assert np.count_nonzero(offsets) == 60
    assert set(offsets) == {0, *expected_offsets}
