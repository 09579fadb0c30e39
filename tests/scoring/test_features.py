import cv2
import numpy as np
import pytest
from skimage.feature import _hog, _hoghistogram, graycomatrix, graycoprops

from ticrl.scoring.features import compute_pixel_features


def render_text_image():
    image = np.full((224, 224), 245, np.uint8)
    for line in range(12):
        cv2.putText(image, "Invoice 20 due", (8, 18 * line + 14), cv2.FONT_HERSHEY_SIMPLEX, 0.5, 20)
    return image


@pytest.fixture(params=["text", "noise", "blank"])
def image(request):
    noise = np.random.default_rng(0).integers(0, 256, (224, 224), dtype=np.uint8)
    images = {"text": render_text_image(), "noise": noise, "blank": np.full_like(noise, 255)}
    return images[request.param]


def test_canny_equals_opencv_edge_pixel_count(image):
    assert compute_pixel_features(image[None])[0, 0] == (cv2.Canny(image, 100, 200) > 0).sum()


def test_hog_equals_mean_magnitude_of_scikit_image_cells(image):
    # The public `hog` returns only normalized cells, which have lost the magnitude.
    gradient_y, gradient_x = _hog._hog_channel_gradient(image.astype(float))
    cells = np.zeros((28, 28, 9))
    _hoghistogram.hog_histograms(gradient_x, gradient_y, 8, 8, 224, 224, 28, 28, 9, cells)
    expected = cells.sum(axis=2).mean()
    assert compute_pixel_features(image[None])[0, 1] == pytest.approx(expected, rel=1e-5)


def test_contrast_and_homogeneity_equal_scikit_image_glcm(image):
    matrix = graycomatrix(image, [1], np.arange(4) * np.pi / 4, 256, symmetric=True, normed=True)
    expected = [graycoprops(matrix, name).mean() for name in ("contrast", "homogeneity")]
    assert compute_pixel_features(image[None])[0, 2:] == pytest.approx(expected, rel=1e-9)
