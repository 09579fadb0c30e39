"""Detect pages unlike the training data, by the distance of their features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import bdtr
from torch import Tensor

from ticrl.models.spec import ModelSpec, add_key_prefix, select_key_prefix
from ticrl.scoring.kernel_probe import compute_clipped_std, normalize_embeddings

# Added to every eigenvalue of the features' scatter matrix, as a fraction of their mean.
_SHRINKAGE = 0.1
_MAX_COVARIANCE_SAMPLES = 2048
# The probability, over validation splits, that the false positive rate exceeds its limit.
_FAILURE_PROBABILITY = 0.1
_SMALL_SAMPLE_MARGIN = 1.5
_ROWS_PER_CHUNK = 4096
_NEIGHBORS_PREFIX = "neighbors."


@dataclass(frozen=True)
class Mahalanobis:
    """The squared Mahalanobis distance from a sample, up to a constant factor.

    For features x, it is |x - mean|² - |(x - mean) @ projection|².
    """

    mean: NDArray[np.float32]
    projection: NDArray[np.float32]
    """The principal axes, [feature_dim, rank], scaled by how much each reduces the distance."""

    @classmethod
    def fit(cls, features: NDArray[np.floating]) -> tuple["Mahalanobis", NDArray[np.float64]]:
        """Return the metric of `features`, and the leave-one-out distances of a subsample."""
        samples = features[:: math.ceil(len(features) / _MAX_COVARIANCE_SAMPLES)].astype(np.float64)
        (sample_count, feature_dim), mean = samples.shape, samples.mean(axis=0)
        left, singular_values, axes = np.linalg.svd(samples - mean, full_matrices=False)
        eigenvalues = singular_values**2
        ridge = _SHRINKAGE * eigenvalues.sum() / feature_dim + 1e-12
        axis_weights = eigenvalues / (eigenvalues + ridge)
        # Sherman-Morrison gives each sample's distance under the mean and scatter of the others.
        leverages, factor = left**2 @ axis_weights, sample_count / max(sample_count - 1, 1)
        distances = ridge * factor**2 * leverages / (1 - factor * leverages)
        projection = (axes.T * np.sqrt(axis_weights)).astype(np.float32, order="C")
        return cls(mean.astype(np.float32), projection), distances

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray[np.float32]]) -> "Mahalanobis":
        """Restore the result of `to_arrays`."""
        return cls(arrays["mean"], arrays["projection"])

    def to_arrays(self) -> dict[str, NDArray[np.float32]]:
        """Return the parameters under their keys in model files."""
        return {"mean": self.mean, "projection": self.projection}

    def compute_distances[T: (Tensor, NDArray[np.float32])](self, features: T) -> T:
        """Return the distance of each row of `features`."""
        convert = features.new_tensor if torch.is_tensor(features) else np.asarray
        centered = features - convert(self.mean)
        distances: T = (centered**2).sum(1) - ((centered @ convert(self.projection)) ** 2).sum(1)
        return distances


@dataclass(frozen=True)
class NearestNeighbor:
    """The cosine distance to the nearest of a sample, after standardization."""

    mean: NDArray[np.float32]
    scale: NDArray[np.float32]
    samples: NDArray[np.float32]

    @classmethod
    def fit(cls, features: NDArray[np.float32]) -> "NearestNeighbor":
        """Store the normalized `features`."""
        mean, scale = features.mean(axis=0), 1 / compute_clipped_std(features)
        return cls(mean, scale, normalize_embeddings(features, mean, scale))

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray[np.float32]]) -> "NearestNeighbor":
        """Restore the result of `to_arrays`."""
        return cls(arrays["mean"], arrays["scale"], arrays["samples"])

    def to_arrays(self) -> dict[str, NDArray[np.float32]]:
        """Return the parameters under their keys in model files."""
        return {"mean": self.mean, "scale": self.scale, "samples": self.samples}

    def compute_distances(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the distance of each row of `features`."""
        similarities = normalize_embeddings(features, self.mean, self.scale) @ self.samples.T
        return np.asarray(1 - similarities.max(axis=1))


@dataclass(frozen=True)
class NoveltyDetector:
    """Flags the pages whose features are farther than `max_distance` from the training pages'.

    The distance is that of `metric`, on the first columns. With `neighbors`, it is multiplied by
    their squared distance on the other columns, which finds pages between the training clusters.
    """

    metric: Mahalanobis
    neighbors: NearestNeighbor | None
    max_distance: float

    @classmethod
    def fit(
        cls,
        train_blocks: Sequence[NDArray[np.float32]],
        val_features: NDArray[np.float32],
        max_false_positive_rate: float,
        train_folds: NDArray[np.intp] | None = None,
    ) -> "NoveltyDetector":
        """Fit the distance to one or two `train_blocks` of columns, and then the threshold.

        `val_features` has the columns of all blocks, and at least `get_min_sample_count` rows.
        With `train_folds`, that many training rows are cross-validated instead, which is valid only
        if the features were not learned from them. A row with a negative fold is never held out.
        """
        detector = cls._fit_distance(train_blocks)
        distances = detector.compute_scores(val_features)
        if train_folds is None:
            max_distance = choose_max_distance(distances, max_false_positive_rate)
            return replace(detector, max_distance=max_distance)
        fold_distances = []
        for fold in np.unique(train_folds[train_folds >= 0]):
            fold_detector = cls._fit_distance([b[train_folds != fold] for b in train_blocks])
            features = np.hstack([block[train_folds == fold] for block in train_blocks])
            fold_distances.append(fold_detector.compute_scores(features))
        max_distance = choose_max_distance(np.concatenate(fold_distances), max_false_positive_rate)
        # Folds may share a source, such as a sender, that the validation split does not.
        return replace(detector, max_distance=float(distances.max(initial=max_distance)))

    @classmethod
    def _fit_distance(cls, train_blocks: Sequence[NDArray[np.float32]]) -> "NoveltyDetector":
        neighbors = NearestNeighbor.fit(train_blocks[1]) if len(train_blocks) > 1 else None
        return cls(Mahalanobis.fit(train_blocks[0])[0], neighbors, max_distance=1.0)

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> "NoveltyDetector":
        """Restore the result of `to_spec`."""
        arrays = select_key_prefix(spec.weights, _NEIGHBORS_PREFIX)
        neighbors = NearestNeighbor.from_arrays(arrays) if arrays else None
        return cls(
            Mahalanobis.from_arrays(spec.weights), neighbors, spec.architecture["max_distance"]
        )

    def to_spec(self) -> ModelSpec:
        """Return the threshold and the arrays under their keys in model files."""
        weights = self.metric.to_arrays()
        if self.neighbors:
            weights |= add_key_prefix(self.neighbors.to_arrays(), _NEIGHBORS_PREFIX)
        return ModelSpec({"max_distance": self.max_distance}, weights)

    def compute_scores(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return each distance as a multiple of `max_distance`, so that above 1 is novel.

        A row of NaN, which a cascade returns for a page that is not gated, has the score 0.
        """
        distances = np.zeros(len(features), np.float32)
        rows = np.flatnonzero(~np.isnan(features[:, 0]))
        for start in range(0, len(rows), _ROWS_PER_CHUNK):
            chunk = rows[start : start + _ROWS_PER_CHUNK]
            first, second = np.hsplit(features[chunk], [len(self.metric.mean)])
            distances[chunk] = self.metric.compute_distances(first)
            if self.neighbors:
                distances[chunk] *= self.neighbors.compute_distances(second) ** 2
        return distances / max(self.max_distance, 1e-12)


def get_min_sample_count(max_false_positive_rate: float) -> int:
    """Return how many held-out pages `choose_max_distance` needs.

    A new page exceeds the maximum of n exchangeable ones with a probability of 1 / (n + 1).
    """
    return math.ceil(1 / max_false_positive_rate) - 1


def choose_max_distance(distances: NDArray[np.floating], max_false_positive_rate: float) -> float:
    """Return an upper tolerance limit for new pages, from the `distances` of held-out ones."""
    count = len(distances)
    # The (k + 1)-th largest distance is too low with the probability P(Binomial(count, rate) <= k).
    is_valid = bdtr(np.arange(count), count, max_false_positive_rate) <= _FAILURE_PROBABILITY
    if is_valid.any():
        return float(np.sort(distances)[-is_valid.sum()])
    # The maximum has the rate only on average over validation splits, so it gets a margin.
    return _SMALL_SAMPLE_MARGIN * float(distances.max())
