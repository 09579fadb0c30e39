"""Data augmentation for documents, applied to a whole batch on its device.

Images are uint8, of shape [batch, size, size] or [batch, size, size, 3].
"""

import math

import torch
from torch import Tensor, nn

# The limits at strength 1.
_MAX_LOG_SCALE, _MAX_LOG_ASPECT, _MAX_SKEW_DEGREES = 0.2, 0.07, 4.0
_MAX_LOG_GAMMA, _MAX_SPECK_DENSITY, _MAX_SPECK_DARKNESS = 0.8, 0.008, 0.6
_UNWARPED_FRACTION = 0.2


def augment_images(images: Tensor, shift: float, strength: float) -> Tensor:
    """Apply `random_translate` up to `shift`, and the other transforms at `strength`."""
    if shift:
        images = random_translate(images, shift)
    if strength:
        images = random_scanner_noise(random_affine(images, strength), strength)
    return images


def random_translate(images: Tensor, max_fraction: float) -> Tensor:
    """Translate each image by up to `max_fraction` of its size, and pad it with white.

    The offsets are whole pixels, so that training images are as sharp as those at inference.
    """
    batch_size, image_size = images.shape[:2]
    max_offset = round(max_fraction * image_size)
    padding = (0, 0) * (images.ndim - 3) + (max_offset,) * 4
    padded = nn.functional.pad(images, padding, value=255)
    top, left = torch.randint(2 * max_offset + 1, (2, batch_size), device=images.device)
    crops = padded.unfold(1, image_size, 1).unfold(2, image_size, 1)
    translated = crops[torch.arange(batch_size, device=images.device), top, left]
    # `unfold` puts the rows and columns after the channels.
    return translated if images.ndim == 3 else translated.movedim(1, -1)


def random_affine(images: Tensor, strength: float) -> Tensor:
    """Scale and skew `images` as a scanner's feed does, without crops to a part or flips."""
    ink = _to_ink(images)
    scale, aspect, angle, choice = torch.rand(4, len(ink), device=ink.device) * 2 - 1
    scale_x = torch.exp(strength * (_MAX_LOG_SCALE * scale + _MAX_LOG_ASPECT * aspect))
    scale_y = torch.exp(strength * (_MAX_LOG_SCALE * scale - _MAX_LOG_ASPECT * aspect))
    angle = angle * strength * math.radians(_MAX_SKEW_DEGREES)
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    matrices = torch.stack(
        [scale_x * cos, -scale_x * sin, zero, scale_y * sin, scale_y * cos, zero]
    )
    grid = nn.functional.affine_grid(matrices.T.reshape(-1, 2, 3), list(ink.shape), False)
    warped = nn.functional.grid_sample(ink, grid, "bicubic", align_corners=False)
    # Resampling blurs, so some images stay as sharp as those at inference.
    is_warped = choice > 2 * _UNWARPED_FRACTION - 1
    return _from_ink(torch.where(is_warped.view(-1, 1, 1, 1), warped, ink), images)


def random_scanner_noise(images: Tensor, strength: float) -> Tensor:
    """Vary the darkness of the ink in `images`, and add dark specks to half of them."""
    ink = _to_ink(images)
    gamma, density = torch.rand(2, len(ink), 1, 1, 1, device=ink.device) * 2 - 1
    ink = ink ** torch.exp(strength * _MAX_LOG_GAMMA * gamma)
    draws, darkness = torch.rand(2, len(ink), 1, *ink.shape[2:], device=ink.device)
    is_speck = draws < strength * _MAX_SPECK_DENSITY * density
    return _from_ink(ink + is_speck * darkness * _MAX_SPECK_DARKNESS, images)


def _to_ink(images: Tensor) -> Tensor:
    """Return [batch, channels, size, size] in [0, 1], where white paper is the padding value 0."""
    return 1 - images.reshape(*images.shape[:3], -1).permute(0, 3, 1, 2) / 255


def _from_ink(ink: Tensor, like: Tensor) -> Tensor:
    pixels = (255 * (1 - ink.clamp(0, 1))).round().to(torch.uint8)
    return pixels.permute(0, 2, 3, 1).reshape(like.shape)
