"""Detect and undo rotations by multiples of 90°, with a self-supervised model of the user's pages.

"Upright" means oriented like the training pages, so a class of landscape pages stays as it is.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ticrl.inference.orientation_features import CHANNEL_COUNT, extract_features, rotate_features
from ticrl.models.spec import ArraySource, ModelSpec
from ticrl.random_streams import create_rng, create_torch_seed
from ticrl.scoring.calibration import fit_calibration

_ROTATIONS = range(4)
# The intermediate maps of a chunk stay in the CPU cache.
_PAGES_PER_CHUNK = 8
_MIN_PAGES, _MAX_TRAIN_PAGES, _MAX_VAL_PAGES = 16, 3000, 1000
_BATCH_SIZE, _EPOCHS, _MIN_STEPS, _LEARNING_RATE = 64, 16, 30, 1e-2
# A page is rotated only if that rotation is this many times as probable as none. The odds are high,
# because upright pages are far more common.
_MIN_ODDS = 20.0
# A network is decisive if at most this fraction of pages has lower odds than these either way.
_MAX_AMBIGUOUS_FRACTION, _AMBIGUOUS_ODDS = 0.15, 4.0
# Otherwise, this is the upper confidence bound on the fraction of upright pages that are rotated.
_MAX_FALSE_ROTATION_RATE, _SIGNIFICANCE = 0.02, 0.1
# A network that restores a smaller fraction of rotated pages is discarded.
_MIN_CORRECTION_RATE = 0.5
# Keeps the page that sets the margin below it, despite the rounding of any runtime.
_MARGIN_TOLERANCE = 1e-3


class OrientationNetwork(nn.Module):
    """Maps grayscale or RGB pages to one logit for each number of quarter turns that they need."""

    def __init__(self) -> None:
        super().__init__()
        # The layer indices are state dict keys in model files.
        layers: list[nn.Module] = [nn.BatchNorm2d(CHANNEL_COUNT, affine=False, momentum=None)]
        in_channels = CHANNEL_COUNT
        for channels, kernel_size, stride in ((32, 1, 1), (32, 3, 2), (48, 3, 2)):
            layers += (
                nn.Conv2d(in_channels, channels, kernel_size, stride, kernel_size // 2, bias=False),
                nn.BatchNorm2d(channels),
                nn.ReLU(),
            )
            in_channels = channels
        head = nn.Linear(in_channels * 4 * 4, len(_ROTATIONS))
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.3), head)

    def forward(self, pages: Tensor) -> Tensor:
        return self.compute_logits(extract_features(pages))

    def compute_logits(self, features: Tensor) -> Tensor:
        """Average over the rotations of `features`, so that rotating a page permutes its logits."""
        inputs = torch.stack([rotate_features(features, k) for k in _ROTATIONS], 1)
        logits = self.layers(inputs.flatten(0, 1)).unflatten(0, (-1, len(_ROTATIONS)))
        aligned = [logits[:, k][:, [(j - k) % 4 for j in _ROTATIONS]] for k in _ROTATIONS]
        return torch.stack(aligned).mean(0)


@dataclass(frozen=True)
class OrientationModel:
    """Rotates the pages that `network` confidently classifies as rotated."""

    network: OrientationNetwork
    min_margin: float
    """The amount by which the logit of a rotation must exceed that of no rotation."""

    @classmethod
    def fit(
        cls,
        images: ArraySource,
        val_images: ArraySource,
        seed: int,
        val_labels: NDArray[np.int64] | None = None,
    ) -> "OrientationModel | None":
        """Train on rotated copies of `images`. Return None if it is unreliable on `val_images`.

        That includes rotating most pages of one class of `val_labels`, whose orientation may be
        what distinguishes it from another class.
        """
        if min(len(images), len(val_images)) < _MIN_PAGES:
            return None
        rng = create_rng("orientation", seed)
        train_indices = np.sort(rng.permutation(len(images))[:_MAX_TRAIN_PAGES])
        val_indices = np.sort(rng.permutation(len(val_images))[:_MAX_VAL_PAGES])
        features = torch.cat(
            [extract_features(p).half() for p in _iter_pages(images, train_indices)]
        )
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.default_generator.manual_seed(create_torch_seed("orientation", seed, 1))
            network = _train_network(features)
        with torch.no_grad():
            logits = torch.cat([network(pages) for pages in _iter_pages(val_images, val_indices)])
        model = cls(network, _choose_min_margin(logits.numpy()))
        if val_labels is not None:
            labels = val_labels[val_indices]
            rotated_counts = np.bincount(labels, model.select_rotations(logits).numpy() != 0)
            if (rotated_counts > np.maximum(np.bincount(labels) / 2, 2)).any():
                return None
        is_corrected = [model.select_rotations(logits.roll(k, 1)) == k for k in _ROTATIONS[1:]]
        return model if torch.cat(is_corrected).float().mean() >= _MIN_CORRECTION_RATE else None

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> "OrientationModel":
        """Restore the result of `to_spec`. The global RNG is preserved."""
        with torch.device("meta"):
            network = OrientationNetwork()
        weights = {key: torch.tensor(array) for key, array in spec.weights.items()}
        network.load_state_dict(weights, assign=True)
        return cls(network.eval(), spec.architecture["min_margin"])

    def to_spec(self) -> ModelSpec:
        """Return the margin and the weights under their keys in model files."""
        weights = {key: value.numpy(force=True) for key, value in self.network.state_dict().items()}
        return ModelSpec({"min_margin": self.min_margin}, weights)

    def select_rotations(self, logits: Tensor) -> Tensor:
        """Return the quarter turns for the `logits` of `network`."""
        return (logits + logits.new_tensor([self.min_margin, 0, 0, 0])).argmax(1)

    @torch.inference_mode()
    def predict_rotations(self, images: ArraySource) -> NDArray[np.int64]:
        """Return for each square image the k for which `np.rot90(image, k)` is upright."""
        chunks = _iter_pages(images, np.arange(len(images)))
        rotations = [self.select_rotations(self.network(pages)).numpy() for pages in chunks]
        return np.concatenate([np.empty(0, np.int64), *rotations])

    def correct_images(self, images: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return an upright copy of the square, grayscale or RGB `images`."""
        corrected = np.empty(images.shape, np.uint8)
        for index, rotation in enumerate(self.predict_rotations(images)):
            corrected[index] = np.rot90(images[index], rotation)
        return corrected


@dataclass(frozen=True)
class RotatedImages:
    """A view of `source` that rotates each image by its number of quarter turns in `rotations`."""

    source: ArraySource
    rotations: NDArray[np.int64]

    @classmethod
    def create_upright(
        cls, source: ArraySource, orientation: OrientationModel | None
    ) -> "RotatedImages":
        """Return the lazy form of `orientation.correct_images(source)`. None rotates no image."""
        if orientation is None:
            return cls(source, np.zeros(len(source), np.int64))
        return cls(source, orientation.predict_rotations(source))

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, indices: NDArray[np.integer] | slice) -> NDArray[Any]:
        return np.array(list(map(np.rot90, self.source[indices], self.rotations[indices])))


def _iter_pages(images: ArraySource, indices: NDArray[np.intp]) -> Iterator[Tensor]:
    for start in range(0, len(indices), _PAGES_PER_CHUNK):
        yield torch.from_numpy(images[indices[start : start + _PAGES_PER_CHUNK]].copy())


def _train_network(features: Tensor) -> OrientationNetwork:
    network = OrientationNetwork()
    step_count = max(_EPOCHS * len(features) // _BATCH_SIZE, _MIN_STEPS)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.2)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, step_count)
    targets = torch.arange(len(_ROTATIONS)).repeat_interleave(_BATCH_SIZE // len(_ROTATIONS))
    for _ in range(step_count):
        groups = features[torch.randint(len(features), (_BATCH_SIZE,))].chunk(len(_ROTATIONS))
        inputs = torch.cat([rotate_features(group, -k) for k, group in enumerate(groups)])
        logits = network.layers(inputs.to(torch.float32, memory_format=torch.channels_last))
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, targets, label_smoothing=0.05).backward()
        optimizer.step()
        schedule.step()
    optimizer.zero_grad()
    return network.eval()


def _choose_min_margin(logits: NDArray[np.float32]) -> float:
    """Return the margin for the held-out `logits` of pages that are mostly upright."""
    page_count = len(logits)
    scale, _ = fit_calibration(logits, np.zeros(page_count, np.int64), max_noise=0)
    margins = np.sort(logits[:, 1:].max(1) - logits[:, 0])
    # Sideways validation pages lower `scale`, so that even a typical page may not reach the odds.
    min_margin = min(math.log(_MIN_ODDS) / scale, float(np.median(np.abs(margins))) / 2)
    if np.mean(np.abs(margins) < math.log(_AMBIGUOUS_ODDS) / scale) <= _MAX_AMBIGUOUS_FRACTION:
        # The pages that a decisive network rotates are sideways in the data, and no errors.
        return min_margin
    critical_count = scipy.stats.binom.ppf(_SIGNIFICANCE, page_count, _MAX_FALSE_ROTATION_RATE)
    allowed_count = max(int(critical_count) - 1, 0)
    return max(min_margin, float(margins[-1 - allowed_count]) + _MARGIN_TOLERANCE)
