import cv2
import numpy as np
import pytest
import torch

from ticrl.data.transforms import resize_images
from ticrl.models.factory import create_model, load_model_spec
from ticrl.models.inputs import convert_to_gray, resize_in_graph

RGB_IMAGES = np.random.default_rng(0).integers(256, size=(2, 224, 224, 3), dtype=np.uint8)


@pytest.mark.parametrize("images", [RGB_IMAGES, RGB_IMAGES[..., 0].copy()], ids=["rgb", "gray"])
@pytest.mark.parametrize(("size", "tolerance"), [(32, 0), (112, 0), (128, 0), (160, 0), (384, 1)])
def test_resize_in_graph_equals_opencv(images, size, tolerance):
    actual = resize_in_graph(torch.tensor(images), size)
    np.testing.assert_allclose(actual, resize_images(images, size), atol=tolerance, rtol=0)


def test_gray_conversion_equals_opencv():
    expected = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in RGB_IMAGES]
    np.testing.assert_allclose(convert_to_gray(torch.tensor(RGB_IMAGES)), expected, atol=1, rtol=0)


def test_cnn_has_equal_logits_for_gray_pixels_in_one_or_three_channels():
    model = create_model(load_model_spec("cnn-small", 224, 3)).eval()
    images = torch.tensor(RGB_IMAGES[..., :1])
    assert torch.equal(model(images[..., 0]), model(images.expand(-1, -1, -1, 3)))
