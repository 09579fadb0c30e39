import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ticrl.data.decoders.base import resize_area


def compute_area_weights(length, image_size):
    """Return the fraction of each output pixel that each input pixel covers."""
    edges = np.arange(image_size + 1)[:, None] * length / image_size
    return np.diff(np.clip(edges - np.arange(length), 0, 1), axis=0) * image_size / length


@pytest.mark.slow
@settings(derandomize=True, deadline=None)
@given(*[st.integers(1, 700)] * 3, st.sampled_from([1, 32, 224, 1024]), st.integers(0, 250))
def test_output_pixel_is_rounded_area_mean(height, width, strip_height, image_size, min_value):
    page = np.random.default_rng(0).integers(min_value, 256, (height, width), np.uint8)
    strips = np.split(page, range(strip_height, height, strip_height))
    row_weights = compute_area_weights(height, image_size)
    expected = row_weights @ page @ compute_area_weights(width, image_size).T
    assert np.abs(resize_area(strips, height, image_size) - expected).max() < 0.6


@pytest.mark.parametrize("shape", [(3000, 3000), (1, 9_000_000), (9_000_000, 1), (2900, 2900)])
def test_large_image_does_not_overflow(shape):
    assert (resize_area([np.full(shape, 255, np.uint8)], shape[0], 8) == 255).all()
