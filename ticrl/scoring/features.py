"""The four handcrafted features that are computed from a page's pixels."""

import cv2
import numpy as np
from numpy.typing import NDArray

PIXEL_FEATURE_NAMES = ("canny", "hog", "contrast", "homogeneity")
_CANNY_THRESHOLDS = (100, 200)
_SQUARED_DIFFERENCES = np.arange(256.0) ** 2


def compute_pixel_features(images: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Return one row per image, with the columns `PIXEL_FEATURE_NAMES`. RGB counts as gray."""
    if images.ndim == 4:
        images = np.array([cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images])
    return np.array(
        [
            (_count_edge_pixels(image), _compute_mean_gradient(image), *_compute_glcm(image))
            for image in images
        ]
    )


def _count_edge_pixels(image: NDArray[np.uint8]) -> int:
    return cv2.countNonZero(cv2.Canny(image, *_CANNY_THRESHOLDS))


def _compute_mean_gradient(image: NDArray[np.uint8]) -> float:
    """Return the mean HOG gradient magnitude, which does not depend on the orientation bins."""
    gradient_x = cv2.Sobel(image, cv2.CV_32F, 1, 0, ksize=1)
    gradient_y = cv2.Sobel(image, cv2.CV_32F, 0, 1, ksize=1)
    return float(cv2.mean(cv2.magnitude(gradient_x, gradient_y))[0])


def _compute_glcm(image: NDArray[np.uint8]) -> tuple[float, float]:
    """Return the GLCM contrast and homogeneity at distance 1, averaged over four angles.

    Both depend only on the absolute difference between neighboring gray levels, so a histogram of
    the differences replaces the 256×256 co-occurrence matrix.
    """
    neighbor_pairs = (
        (image[:, 1:], image[:, :-1]),
        (image[1:], image[:-1]),
        (image[1:, 1:], image[:-1, :-1]),
        (image[1:, :-1], image[:-1, 1:]),
    )
    histogram = np.zeros(256)
    for pixels, neighbors in neighbor_pairs:
        counts = cv2.calcHist([cv2.absdiff(pixels, neighbors)], [0], None, [256], [0, 256])
        histogram += counts.ravel().astype(np.float64) / (pixels.size * len(neighbor_pairs))
    contrast = histogram @ _SQUARED_DIFFERENCES
    homogeneity = histogram @ (1 / (1 + _SQUARED_DIFFERENCES))
    return float(contrast), float(homogeneity)
