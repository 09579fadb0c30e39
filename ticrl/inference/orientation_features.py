"""Fixed feature maps that reveal a page's orientation, such as text direction and aligned margins.

Each feature is computed once for each side of the page. Rotating the page therefore only rotates
the maps and permutes the sides, and a page's features serve for all of its rotations.
"""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from ticrl.models.inputs import convert_to_gray, resize_in_graph

# Stored orientation models depend on every constant and operation of this module.
CHANNEL_COUNT = 4 * 12
_IMAGE_SIZE, _GRID_SIZE = 224, 14


def extract_features(pages: Tensor) -> Tensor:
    """Return maps [pages, sides, features, 14, 14] of square, grayscale or RGB `pages`.

    The sides are top, right, bottom and left.
    """
    ink = 1 - resize_in_graph(convert_to_gray(pages), _IMAGE_SIZE).float() / 255
    top, left, bottom, right = _extract_vertical_features(torch.stack([ink, ink.mT], 1)).unbind(1)
    return torch.stack([top, right.flip(-2).mT, bottom.flip(-2), left.mT], 1)


def rotate_features(features: Tensor, rotation: int) -> Tensor:
    """Return maps [pages, `CHANNEL_COUNT`, 14, 14] for `np.rot90(page, rotation)`."""
    sides = [(side + rotation) % 4 for side in range(4)]
    return features[:, sides].flatten(1, 2).rot90(rotation, (2, 3))


def _extract_vertical_features(ink: Tensor) -> Tensor:
    """Return the top side's features for each channel of `ink`, and then for each one flipped."""
    slope, curvature = _compute_derivatives(ink)
    texture = _pool(slope.abs(), 56, 112)
    strips = _append_flipped(_pool(ink, _IMAGE_SIZE, 28))
    strip_slope, strip_curvature = _compute_derivatives(strips)
    # `content` is about 1 on text and 0 on a background of any brightness.
    content = _append_flipped((8 * texture).tanh().square())
    above = content.cumsum(2) - content
    below = content.sum(2, keepdim=True) - above - content
    margin = (-above).exp()
    # Content that follows a gap of 3 rows.
    starts = content * (2 * (pad(above, (0, 0, 3, 0))[:, :, :-3] - above)).exp()
    energies = [
        strips,
        _append_flipped(texture),
        _append_flipped(_pool(curvature.abs())),
        strip_curvature.abs(),
        _append_flipped(_pool(slope * slope.abs(), 28, 28), sign=-1).relu(),
        _append_flipped(_pool(slope * curvature, 28, 28), sign=-1).relu(),
        ((strip_slope - strip_curvature) / 2).relu().square(),
        starts,
        _measure_alignment(starts),
        _measure_alignment(content * margin),
    ]
    maps = torch.stack([_pool(energy) for energy in energies], 2)
    contrast = maps[:, :, 1:2].mean((1, 3, 4), keepdim=True) + 0.003
    layout = torch.stack([_pool(margin), _pool(margin * (1 - (-below).exp()))], 2)
    return torch.cat([(maps / contrast).sqrt(), layout], 2)


def _compute_derivatives(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first and second central differences along the height."""
    differences = pad(maps[:, :, 1:] - maps[:, :, :-1], (0, 0, 1, 1))
    backward, forward = differences[:, :, :-1], differences[:, :, 1:]
    return forward + backward, forward - backward


def _measure_alignment(maps: Tensor) -> Tensor:
    """Return maps that are large where the values of `maps` line up in one row."""
    return avg_pool2d(_pool(maps, 56, 28), (1, 5), stride=1, padding=(0, 2)).square()


def _append_flipped(maps: Tensor, sign: int = 1) -> Tensor:
    return torch.cat([maps, sign * maps.flip(2)], 1)


def _pool(maps: Tensor, height: int = _GRID_SIZE, width: int = _GRID_SIZE) -> Tensor:
    """Average `maps` down to `height` x `width`."""
    # Averaging whole rows first is vectorized, and several times as fast as one `avg_pool2d`.
    rows = maps.unflatten(2, (height, -1)).mean(3) if maps.shape[2] > height else maps
    return avg_pool2d(rows, (1, maps.shape[3] // width))
