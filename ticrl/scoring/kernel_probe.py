"""Kernel ridge regression on frozen embeddings, with closed-form leave-one-out predictions.

The kernel is exp(cosine - 1) between standardized embeddings. Up to `MAX_LANDMARKS` samples the
regression is exact. Beyond that it uses the Nyström approximation, at a cost that is linear in the
sample count.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from ticrl.models.spec import ArraySource
from ticrl.scoring.feature_cache import iter_chunks

MAX_LANDMARKS = 3072
_RIDGE_PENALTIES = np.geomspace(0.01, 10, 10, dtype=np.float32)
# Relative to the largest eigenvalue. Smaller ones are float32 rounding errors of duplicate pages.
_MIN_EIGENVALUE = 1e-6
_MAX_LEVERAGE = 0.999
_MAX_PCA_SAMPLES = 2048
# glibc reuses buffers below 32 MiB. Page faults in larger ones take a quarter of the kernel's time.
_ROWS_PER_CHUNK = 1024


@dataclass(frozen=True)
class ConcatenatedEmbeddings:
    """A view of several named embeddings of the same pages as one array."""

    embeddings: Mapping[str, ArraySource]

    def __len__(self) -> int:
        return len(next(iter(self.embeddings.values())))

    def __getitem__(self, indices: NDArray[np.integer] | slice) -> NDArray[Any]:
        return np.concatenate([array[indices] for array in self.embeddings.values()], axis=1)


@dataclass(frozen=True)
class KernelProbe:
    """A classifier on the concatenation of the embeddings `embedding_names`."""

    embedding_names: tuple[str, ...]
    mean: NDArray[np.float32]
    scale: NDArray[np.float32]
    landmarks: NDArray[np.float32]
    """Normalized training embeddings, [landmarks, embedding_dim]."""
    coefficients: NDArray[np.float32]
    """[landmarks, num_classes]."""
    bias: NDArray[np.float32]

    @classmethod
    def from_arrays(
        cls, embedding_names: Sequence[str], arrays: Mapping[str, NDArray[Any]]
    ) -> "KernelProbe":
        """Restore a probe from the result of `to_arrays`."""
        keys = ("mean", "scale", "landmarks", "coefficients", "bias")
        return cls(tuple(embedding_names), *(arrays[key] for key in keys))

    def to_arrays(self) -> dict[str, NDArray[np.float32]]:
        """Return the parameters under their keys in model files."""
        return {
            "mean": self.mean,
            "scale": self.scale,
            "landmarks": self.landmarks,
            "coefficients": self.coefficients,
            "bias": self.bias,
        }

    def compute_logits(self, embeddings: ArraySource) -> NDArray[np.float32]:
        """Return [samples, num_classes] for concatenated `embeddings`, in bounded memory."""
        logits = np.empty((len(embeddings), len(self.bias)), np.float32)
        for rows, chunk in iter_chunks(embeddings, _ROWS_PER_CHUNK):
            normalized = normalize_embeddings(chunk, self.mean, self.scale)
            logits[rows] = _compute_kernel(normalized, self.landmarks) @ self.coefficients
        return logits + self.bias

    def compute_principal_components(
        self, embeddings: ArraySource, max_dim: int
    ) -> NDArray[np.float16]:
        """Project the normalized `embeddings` onto the landmarks' `max_dim` principal axes."""
        sample = self.landmarks[:: math.ceil(len(self.landmarks) / _MAX_PCA_SAMPLES)]
        axes = (
            sample.T @ eigh(sample @ sample.T, driver="evd")[1][:, -min(max_dim, sample.shape[1]) :]
        )
        axes /= np.maximum(np.linalg.norm(axes, axis=0), 1e-3)
        # An eigenvector's sign depends on the LAPACK build, and a checkpoint may move between two.
        axes *= np.sign((sample @ axes)[0])
        components = [
            (normalize_embeddings(chunk, self.mean, self.scale) @ axes).astype(np.float16)
            for _, chunk in iter_chunks(embeddings, _ROWS_PER_CHUNK)
        ]
        return np.concatenate(components)


class KernelRidge:
    """The spectral decomposition of one training set, which solves for any targets cheaply.

    `embeddings` has the training samples by embedding name, and `landmark_indices` selects at most
    `MAX_LANDMARKS` of them. Memory use is 4 bytes per sample and landmark.
    """

    def __init__(
        self, embeddings: Mapping[str, ArraySource], landmark_indices: NDArray[np.intp]
    ) -> None:
        self._names = tuple(embeddings)
        blocks = [array[landmark_indices].astype(np.float32) for array in embeddings.values()]
        self._mean = np.concatenate([block.mean(axis=0) for block in blocks])
        self._scale = np.concatenate([_compute_scale(block) for block in blocks])
        self._landmarks = normalize_embeddings(np.hstack(blocks), self._mean, self._scale)
        eigenvalues, eigenvectors = eigh(
            _compute_kernel(self._landmarks, self._landmarks), driver="evd"
        )
        is_significant = eigenvalues > _MIN_EIGENVALUE * eigenvalues[-1]
        eigenvalues, eigenvectors = eigenvalues[is_significant], eigenvectors[:, is_significant]
        # `_features` = kernel(samples, landmarks) @ `_projection`. Its columns are orthogonal, and
        # their squared norms are `_eigenvalues`.
        self._eigenvalues, self._projection = eigenvalues, eigenvectors / np.sqrt(eigenvalues)
        samples = ConcatenatedEmbeddings(embeddings)
        if np.array_equal(landmark_indices, np.arange(len(samples))):
            self._features = eigenvectors * np.sqrt(eigenvalues)
        else:
            self._decompose_nystrom(samples)
        self._shrinkages = 1 / (self._eigenvalues + _RIDGE_PENALTIES[:, None])
        chunks = iter_chunks(self._features, _ROWS_PER_CHUNK)
        leverages = [chunk**2 @ self._shrinkages.T for _, chunk in chunks]
        self._leverages = np.minimum(np.concatenate(leverages), _MAX_LEVERAGE)

    def fit_targets(self, targets: NDArray[np.floating]) -> tuple[KernelProbe, NDArray[np.float32]]:
        """Regress onto `targets`, [samples, num_classes], with the penalty of least LOO error.

        Returns the probe, and each sample's prediction by the probe fitted without that sample.
        """
        bias = targets.mean(axis=0, dtype=np.float32)
        centered = targets.astype(np.float32) - bias
        moments = self._features.T @ centered

        def compute_loo_residuals(index: int) -> NDArray[np.float32]:
            fitted = self._features @ (self._shrinkages[index, :, None] * moments)
            return np.asarray((centered - fitted) / (1 - self._leverages[:, index, None]))

        errors = [np.sum(compute_loo_residuals(i) ** 2) for i in range(len(_RIDGE_PENALTIES))]
        best_index = int(np.argmin(errors))
        coefficients = self._projection @ (self._shrinkages[best_index, :, None] * moments)
        probe = KernelProbe(
            self._names, self._mean, self._scale, self._landmarks, coefficients, bias
        )
        return probe, bias + centered - compute_loo_residuals(best_index)

    def _decompose_nystrom(self, samples: ArraySource) -> None:
        """Compute the Nyström features of `samples`, and rotate them onto their principal axes."""
        features = np.empty((len(samples), len(self._eigenvalues)), np.float32)
        for rows, chunk in iter_chunks(samples, _ROWS_PER_CHUNK):
            normalized = normalize_embeddings(chunk, self._mean, self._scale)
            features[rows] = _compute_kernel(normalized, self._landmarks) @ self._projection
        # The leading eigenvalue grows with the sample count, so float32 would lose the small ones.
        gram = np.zeros((features.shape[1],) * 2)
        for _, chunk in iter_chunks(features):
            gram += chunk.T @ chunk
        eigenvalues, rotation = (part.astype(np.float32) for part in eigh(gram, driver="evd"))
        for rows, chunk in iter_chunks(features, _ROWS_PER_CHUNK):
            features[rows] = chunk @ rotation
        self._features, self._eigenvalues = features, np.maximum(eigenvalues, 0)
        self._projection = self._projection @ rotation


def normalize_embeddings(
    embeddings: NDArray[np.floating], mean: NDArray[np.float32], scale: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the rows of (`embeddings` - `mean`) * `scale`, scaled to unit length."""
    normalized = np.subtract(embeddings, mean, dtype=np.float32)
    normalized *= scale
    normalized /= np.maximum(np.sqrt(np.vecdot(normalized, normalized)), 1e-12)[:, None]
    return normalized


def compute_clipped_std(block: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return each column's standard deviation, as a divisor that standardizes `block`."""
    std = block.std(axis=0)
    # The lower bound prevents the amplification of columns that are almost constant.
    return np.asarray(np.maximum(std, 0.1 * std.mean() + 1e-6))


def _compute_scale(block: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return factors that standardize `block`, and give it the same weight at any dimension."""
    std = compute_clipped_std(block)
    return np.asarray(1 / (std * len(std) ** 0.5), np.float32)


def _compute_kernel(
    normalized: NDArray[np.float32], landmarks: NDArray[np.float32]
) -> NDArray[np.float32]:
    kernel = normalized @ landmarks.T
    kernel -= 1
    return np.asarray(np.exp(kernel, out=kernel))
