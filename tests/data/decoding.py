import numpy as np
import pytest

from ticrl.data.decoders.factory import iter_pages
from ticrl.data.files import UnreadableFileError


def decode_file(location, image_size):
    """Return all pages of `location` as one array."""
    return np.stack(list(iter_pages(location, image_size)))


def compute_mean_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).mean()


def capture_read_error(path):
    with pytest.raises(UnreadableFileError) as caught:
        decode_file(str(path), 32)
    assert str(path) in str(caught.value)
    return caught.value
