import pickle

import cv2
import numpy as np
import pytest

from ticrl.data.color import load_color_pixels
from ticrl.data.dataset import load_dataset
from ticrl.data.decoders.factory import read_pages
from ticrl.data.transforms import resize_images

FILE_NAMES = ["a.png", "a.jpg", "a.tif", "a.webp", "a.pdf"]


def apply_tint(page, tint=(255, 245, 235)):
    return (page[..., None] / 255 * tint).round().astype(np.uint8)


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("side", [None, 64, 400])
def test_tint_is_preserved_in_rgb_order(save_pages, draw_page, name, side):
    page = apply_tint(draw_page())
    path = save_pages(name, page, quality=95)
    (gray,), (rgb,) = read_pages(path, side), read_pages(path, side, color=True)
    assert rgb.shape == (*gray.shape, 3)
    np.testing.assert_allclose(rgb.mean(axis=(0, 1)), page.mean(axis=(0, 1)), atol=2)
    assert np.abs(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) - gray.astype(int)).mean() < 1


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("tint", [None, (255, 255, 255), (255, 255, 254)])
def test_page_without_color_repeats_its_gray_pixels(save_pages, draw_page, name, tint):
    path = save_pages(name, apply_tint(draw_page(), tint) if tint else draw_page())
    for side in (None, 64):
        expected = np.dstack(read_pages(path, side) * 3)
        np.testing.assert_array_equal(read_pages(path, side, color=True)[0], expected)


def test_color_under_transparent_pixels_is_ignored(save_pages):
    path = save_pages("a.png", np.full((8, 8, 4), (200, 0, 0, 0), np.uint8))
    assert (read_pages(path, color=True)[0] == 255).all()


def test_resize_images_treats_channels_independently():
    images = np.random.default_rng(0).integers(0, 256, (2, 50, 50, 3), np.uint8)
    expected = np.stack([resize_images(images[..., index], 16) for index in range(3)], axis=-1)
    np.testing.assert_array_equal(resize_images(images, 16), expected)


def test_gray_dataset_is_not_decoded_again(data_directory, recording_mapper):
    assert load_color_pixels(load_dataset(data_directory), recording_mapper) is None
    assert recording_mapper.tasks == []


@pytest.mark.parametrize("image_size", [224, 256])
def test_only_files_with_color_are_decoded_again_and_only_once(
    data_directory, save_pages, draw_page, recording_mapper, image_size
):
    path = save_pages("data/a/z.tif", draw_page(), apply_tint(draw_page()))
    dataset = load_dataset(data_directory, image_size=image_size)
    load_color_pixels(dataset, recording_mapper)
    pixels = load_color_pixels(dataset, recording_mapper)
    assert [task.source for task in recording_mapper.tasks] == [str(path)]
    expected = np.stack([dataset.pixels[:]] * 3, axis=-1)
    expected[5:7] = read_pages(path, image_size, color=True)
    assert len(pixels) == 12
    np.testing.assert_array_equal(pixels[:], expected)
    np.testing.assert_array_equal(pixels[:2], expected[:2])
    indices = np.array([11, 6, 5, 6])
    selected = pickle.loads(pickle.dumps(pixels.select_rows(indices)))
    np.testing.assert_array_equal(selected[:], expected[indices])
