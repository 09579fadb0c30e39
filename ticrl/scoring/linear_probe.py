"""A linear probe with leave-one-out predictions, and the label issues that they reveal.

The probe is a ridge regression onto one-hot labels. Its leave-one-out (LOO) predictions have a
closed form, so cross-validation with one fold per page costs three passes over the embeddings.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import softmax

from ticrl.models.spec import ArraySource
from ticrl.scoring.calibration import fit_calibration
from ticrl.scoring.feature_cache import iter_chunks

# Multiples of the embedding dimension, so that one grid suits every encoder.
_RIDGE_PENALTIES = np.array([0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0], np.float32)
_MIN_NOISE_RATE = 0.01


@dataclass(frozen=True)
class RidgeProbe:
    """A calibrated linear classifier on embeddings that are standardized by `mean` and `std`."""

    mean: NDArray[np.float32]
    std: NDArray[np.float32]
    weights: NDArray[np.float32]
    bias: NDArray[np.float32]
    loo_logits: NDArray[np.float32]
    """The calibrated logits of each training page, from the probe fitted without that page."""
    label_noise: float
    """The estimated fraction of incorrect labels."""

    def describe_label_noise(self) -> str:
        """Return a sentence with the estimate."""
        return f"Estimated label noise: {self.label_noise:.0%}."

    def standardize(self, embeddings: NDArray[np.floating]) -> NDArray[np.float32]:
        """Scale `embeddings` by the training set's mean and standard deviation."""
        return (embeddings.astype(np.float32) - self.mean) / self.std

    def compute_logits(self, embeddings: ArraySource) -> NDArray[np.float32]:
        """Return the calibrated logits of `embeddings`."""
        logits = [self.standardize(chunk) @ self.weights for _, chunk in iter_chunks(embeddings)]
        return np.concatenate(logits or [self.weights[:0]]) + self.bias

    def compute_wrong_probability(self, labels: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the probability that each training page's label is incorrect."""
        p_label = softmax(self.loo_logits, axis=1)[np.arange(len(labels)), labels]
        noise_rate, num_classes = max(self.label_noise, _MIN_NOISE_RATE), len(self.bias)
        # Incorrect labels are assumed to follow the class frequencies. A uniform distribution would
        # flag every page of a rare class, for which the probe has little training data.
        class_frequencies = np.bincount(labels, minlength=num_classes) / len(labels)
        p_flipped = noise_rate * (1 - p_label) * class_frequencies[labels] / (1 - 1 / num_classes)
        return np.asarray(p_flipped / (p_flipped + (1 - noise_rate) * p_label), np.float64)

    def find_label_issues(self, labels: NDArray[np.int64], class_names: list[str]) -> pd.DataFrame:
        """Return the training pages whose label is probably incorrect, the most probable first.

        The index is the position in `labels`. The columns are `suggested_label` and
        `wrong_probability`.
        """
        wrong_probability = self.compute_wrong_probability(labels)
        predicted = self.loo_logits.argmax(1)
        table = pd.DataFrame(
            {
                "suggested_label": np.array(class_names)[predicted],
                "wrong_probability": wrong_probability.round(3),
            }
        )
        # The threshold is low, because reviewing a page costs less than keeping an incorrect label.
        is_issue = (wrong_probability >= max(0.08, 0.55 * self.label_noise)) & (predicted != labels)
        return table.iloc[np.flatnonzero(is_issue)].sort_values(
            "wrong_probability", ascending=False, kind="stable"
        )


def fit_probe(embeddings: ArraySource, labels: NDArray[np.int64], num_classes: int) -> RidgeProbe:
    """Fit a probe with the ridge penalty that minimizes the LOO squared error, and calibrate it."""
    sample_count = len(labels)
    prior = (np.bincount(labels, minlength=num_classes) / sample_count).astype(np.float32)
    class_targets = np.eye(num_classes, dtype=np.float32) - prior
    mean, std, gram, cross_moments = _compute_moments(embeddings, class_targets, labels)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    shrinkages = 1 / (np.maximum(eigenvalues, 0) + _RIDGE_PENALTIES[:, None] * len(gram))
    rotated_moments = eigenvectors.T @ cross_moments

    loo_errors = np.zeros(len(_RIDGE_PENALTIES))
    leverages = np.empty((sample_count, len(_RIDGE_PENALTIES)), np.float32)
    for rows, chunk in iter_chunks(embeddings):
        rotated = (chunk - mean) / std @ eigenvectors
        leverages[rows] = np.minimum(rotated**2 @ shrinkages.T + 1 / sample_count, 0.999)
        for index, shrinkage in enumerate(shrinkages):
            predictions = rotated @ (shrinkage[:, None] * rotated_moments)
            residuals = class_targets[labels[rows]] - predictions
            loo_errors[index] += np.sum((residuals / (1 - leverages[rows, index, None])) ** 2)

    best_index = loo_errors.argmin()
    weights = eigenvectors @ (shrinkages[best_index, :, None] * rotated_moments)
    fitted = np.concatenate(
        [(chunk - mean) / std @ weights for _, chunk in iter_chunks(embeddings)]
    )
    targets = class_targets[labels]
    loo_scores = prior + targets - (targets - fitted) / (1 - leverages[:, best_index, None])
    inverse_temperature, label_noise = fit_calibration(loo_scores, labels)
    return RidgeProbe(
        mean=mean,
        std=std,
        weights=weights * inverse_temperature,
        bias=prior * inverse_temperature,
        loo_logits=loo_scores * inverse_temperature,
        label_noise=label_noise,
    )


def _compute_moments(
    embeddings: ArraySource, class_targets: NDArray[np.float32], labels: NDArray[np.int64]
) -> tuple[NDArray[np.float32], ...]:
    """Return each column's mean and std, then XᵀX and XᵀY of the standardized embeddings X."""
    sample_count = len(labels)
    # Centering on an approximate mean avoids cancellation in the float32 sums.
    offset = embeddings[:256].astype(np.float32).mean(axis=0)
    column_sums = np.zeros(len(offset))
    gram = np.zeros((len(offset), len(offset)))
    cross_moments = np.zeros((len(offset), len(class_targets)))
    for rows, chunk in iter_chunks(embeddings):
        chunk -= offset
        column_sums += chunk.sum(axis=0)
        gram += chunk.T @ chunk
        cross_moments += chunk.T @ class_targets[labels[rows]]
    gram -= np.outer(column_sums, column_sums) / sample_count
    std = np.sqrt(np.maximum(gram.diagonal(), 0) / sample_count)
    # The lower bound prevents the amplification of columns that are almost always zero.
    std = np.maximum(std, 0.1 * std.mean() + 1e-6)
    mean = offset + column_sums / sample_count
    moments = mean, std, gram / np.outer(std, std), cross_moments / std[:, None]
    return tuple(moment.astype(np.float32) for moment in moments)
