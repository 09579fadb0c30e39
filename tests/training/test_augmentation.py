import pytest
import torch

from tests.samples import create_bar_images
from ticrl.training.augmentation import augment_images, random_affine, random_translate

IMAGES = torch.tensor(create_bar_images(12, image_size=64)[0])


@pytest.mark.parametrize(("shift", "strength"), [(0.1, 0), (0, 1), (0.1, 2)])
def test_rgb_channels_get_the_transform_of_the_gray_image(shift, strength):
    torch.manual_seed(0)
    gray = augment_images(IMAGES, shift, strength)
    torch.manual_seed(0)
    rgb = augment_images(torch.stack([IMAGES] * 3, -1), shift, strength)
    assert gray.dtype == torch.uint8
    assert not torch.equal(gray, IMAGES)
    assert (rgb.int() - gray.int()[..., None]).abs().max() <= 1


def test_zero_strength_draws_only_the_translation():
    torch.manual_seed(0)
    expected = random_translate(IMAGES, 0.1)
    torch.manual_seed(0)
    assert torch.equal(augment_images(IMAGES, 0.1, 0), expected)


def test_affine_transform_pads_with_white_and_keeps_the_layout():
    torch.manual_seed(0)
    images = torch.full((64, 48, 48), 255, dtype=torch.uint8)
    images[:, 8:14, 10:38] = 0
    ink = 255 - random_affine(images, 1.0).float()
    assert ink[:, 24:].sum() == 0
    assert (ink.sum((1, 2)) / (6 * 28 * 255)).min() > 0.6
