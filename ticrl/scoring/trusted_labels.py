"""Reviewed labels, and what they imply about the labels of similar pages.

A consistent error is invisible to a probe, which learns it like any other pattern. Reviews reveal
it as a residual: the difference between a reviewed page's class and its predicted posterior. A
Gaussian process per original label spreads the residuals to similar pages with that label.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from ticrl.scoring.kernel_probe import (
    ConcatenatedEmbeddings,
    KernelProbe,
    normalize_embeddings,
)

# The prior variance of a residual logit.
_RESIDUAL_VARIANCE = 10.0
# Spread over the classes before the fit and removed after it, so that reviews can overrule a
# posterior that is certain.
_SMOOTHING = 0.1
_MAX_REVIEWS_PER_LABEL = 1024
_ROWS_PER_CHUNK = 8192


@dataclass(frozen=True)
class TrustedLabels:
    """Which labels were reviewed, with one row per page."""

    mask: NDArray[np.bool_]
    original_labels: NDArray[np.int64]
    """The labels before the review, or -1 for a page without one."""

    def select_rows(self, indices: NDArray[np.integer]) -> "TrustedLabels":
        """Return the rows at `indices`."""
        return TrustedLabels(self.mask[indices], self.original_labels[indices])

    def restore_labels(self, labels: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return `labels` with the original label of each reviewed page that had one."""
        return np.where(self.mask & (self.original_labels >= 0), self.original_labels, labels)

    def correct_posterior(
        self,
        posterior: NDArray[np.float32],
        labels: NDArray[np.int64],
        probe: KernelProbe,
        embeddings: ConcatenatedEmbeddings,
    ) -> NDArray[np.float32]:
        """Return the posterior after the reviews, given the one for `restore_labels(labels)`."""
        num_classes = posterior.shape[1]
        floor = _SMOOTHING / num_classes
        groups = np.where(self.mask, self.original_labels, labels)
        outcomes = np.where(self.mask, labels, -1)
        logits = add_residual_logits(np.log(posterior + floor), outcomes, groups, probe, embeddings)
        corrected = np.maximum(softmax(logits, axis=1) - floor / (1 + _SMOOTHING), 1e-9)
        corrected /= corrected.sum(axis=1, keepdims=True)
        corrected[self.mask] = np.eye(num_classes)[labels[self.mask]]
        return np.asarray(corrected, np.float32)


def add_residual_logits(
    logits: NDArray[np.floating],
    outcomes: NDArray[np.int64],
    groups: NDArray[np.int64],
    probe: KernelProbe,
    embeddings: ConcatenatedEmbeddings,
) -> NDArray[np.float64]:
    """Return `logits` plus a kernel logistic regression, with `probe`'s kernel, in each group.

    `outcomes` has the correct column of `logits` for each reviewed row, and -1 for the others.
    Rows in the group -1, or in a group without reviews, are unchanged.
    """
    result = logits.astype(np.float64)
    for group in np.unique(groups[(outcomes >= 0) & (groups >= 0)]):
        rows = np.flatnonzero(groups == group)
        reviewed = rows[outcomes[rows] >= 0]
        reviewed = reviewed[:: math.ceil(len(reviewed) / _MAX_REVIEWS_PER_LABEL)]
        samples = embeddings[reviewed]
        # With the identity as coefficients, a probe's logits are the kernel matrix.
        regression = replace(
            probe,
            landmarks=normalize_embeddings(samples, probe.mean, probe.scale),
            coefficients=np.eye(len(reviewed), dtype=np.float32),
            bias=np.zeros(len(reviewed), np.float32),
        )
        coefficients = _fit_coefficients(
            regression.compute_logits(samples), result[reviewed], outcomes[reviewed]
        )
        bias = np.zeros(logits.shape[1], np.float32)
        regression = replace(regression, coefficients=coefficients, bias=bias)
        for chunk in np.array_split(rows, math.ceil(len(rows) / _ROWS_PER_CHUNK)):
            result[chunk] += regression.compute_logits(embeddings[chunk])
    return result


def _fit_coefficients(
    kernel: NDArray[np.float32], offsets: NDArray[np.float64], outcomes: NDArray[np.int64]
) -> NDArray[np.float32]:
    """Return the MAP coefficients of softmax(`offsets` + `kernel` @ coefficients)."""
    eigenvalues, eigenvectors = eigh(kernel.astype(np.float64), driver="evd")
    # The weights of these features have a unit normal prior. Duplicate pages give zero eigenvalues.
    eigenvalues = np.maximum(eigenvalues, 1e-4)
    features = eigenvectors * np.sqrt(_RESIDUAL_VARIANCE * eigenvalues)
    targets = np.eye(offsets.shape[1])[outcomes]

    def compute_loss_and_gradient(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        weights = flat.reshape(offsets.shape)
        log_probabilities = log_softmax(offsets + features @ weights, axis=1)
        gradient = features.T @ (np.exp(log_probabilities) - targets) + weights
        return float(flat @ flat / 2 - np.sum(log_probabilities * targets)), gradient.ravel()

    solution = minimize(
        compute_loss_and_gradient, np.zeros(offsets.size), jac=True, method="L-BFGS-B", tol=1e-6
    )
    return np.asarray(features / eigenvalues @ solution.x.reshape(offsets.shape), np.float32)
