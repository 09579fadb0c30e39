"""Resize cached pages to a model's input size."""

import cv2
import numpy as np
from numpy.typing import NDArray

DEFAULT_IMAGE_SIZE = 224


def get_stored_image_size(image_size: int) -> int:
    """Return the size at which pages are decoded and cached for a model with `image_size`."""
    return max(DEFAULT_IMAGE_SIZE, image_size)


def resize_images(images: NDArray[np.uint8], image_size: int) -> NDArray[np.uint8]:
    """Resize `images`, grayscale [n, size, size] or RGB [n, size, size, 3], to `image_size`."""
    if images.shape[1] == image_size:
        return images
    resized = np.empty((len(images), image_size, image_size, *images.shape[3:]), np.uint8)
    for image, output in zip(images, resized, strict=True):
        cv2.resize(image, (image_size, image_size), output, interpolation=cv2.INTER_AREA)
    return resized
