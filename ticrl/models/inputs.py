"""Convert uint8 images to a network's input.

Images are grayscale, [batch, size, size], or RGB, [batch, size, size, 3].
"""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

# ITU-R BT.601, as in OpenCV and Pillow.
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# Above 0.5, so that every runtime rounds a tie upward despite float32 errors.
_ROUNDING_OFFSET = 0.501


class RgbNormalize(nn.Module):
    """Convert to channels-last RGB, normalized by the `mean` and `std` of `pretrained_config`."""

    mean: Tensor
    std: Tensor

    def __init__(self, pretrained_config: Mapping[str, Any]) -> None:
        super().__init__()
        # The buffer names are stored in model files.
        self.register_buffer("mean", torch.tensor(pretrained_config["mean"]) * 255)
        self.register_buffer("std", torch.tensor(pretrained_config["std"]) * 255)

    def forward(self, images: Tensor) -> Tensor:
        channels = images if images.ndim == 4 else images.unsqueeze(-1)
        return ((channels - self.mean) / self.std).permute(0, 3, 1, 2)


class InvertNormalize(nn.Module):
    """Convert to one inverted channel, so that a white background equals the zero padding."""

    def forward(self, images: Tensor) -> Tensor:
        return ((255 - convert_to_gray(images).float()) / 64).unsqueeze(1)


def convert_to_gray(images: Tensor) -> Tensor:
    """Return the luma of RGB `images` as whole numbers. Grayscale `images` are unchanged."""
    if images.ndim == 3:
        return images
    red, green, blue = (
        channel * weight
        for channel, weight in zip(images.float().unbind(-1), _LUMA_WEIGHTS, strict=True)
    )
    return (red + green + blue + _ROUNDING_OFFSET).floor()


def resize_in_graph(images: Tensor, image_size: int) -> Tensor:
    """Resize as `resize_images` does, with operations that can be exported to ONNX.

    The result has whole numbers. It may differ by one gray level if `images` are enlarged.
    """
    source_size = int(images.shape[1])
    if source_size == image_size:
        return images
    # Area interpolation is separable and linear, so resizing an identity matrix gives its weights.
    identity = np.eye(source_size, dtype=np.float32)
    matrix = cv2.resize(identity, (source_size, image_size), interpolation=cv2.INTER_AREA)
    weights = torch.tensor(matrix, device=images.device)
    planes = images.float().movedim((1, 2), (-2, -1))
    return (weights @ planes @ weights.T + _ROUNDING_OFFSET).floor().movedim((-2, -1), (1, 2))
