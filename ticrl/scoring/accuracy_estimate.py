"""Estimate a classifier's accuracy against the true classes, from test labels that have noise."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ticrl.scoring.calibration import fit_calibration
from ticrl.scoring.noise_model import NoiseEstimate, fit_noise_model, is_interval_inconclusive

_MIN_SAMPLE_COUNT = 100
# A model's own confident mistakes look like a label noise of up to this rate. It is subtracted from
# the lower bound.
_CONFIDENT_MISTAKE_RATE = 0.03
# At higher rates, a model that fails on this data is a likelier cause than the labels.
_MAX_NOISE_RATE = 0.5
_MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class AccuracyEstimate:
    """The accuracy against the true classes, and the bounds that follow from those of `noise`."""

    accuracy: float
    low: float
    high: float
    noise: NoiseEstimate
    """The fraction of all labels that are wrong."""


def estimate_true_accuracy(
    probabilities: NDArray[np.floating], labels: NDArray[np.int64], trusted: NDArray[np.bool_]
) -> AccuracyEstimate | None:
    """Return the estimate, or None unless `labels` conclusively understate the accuracy.

    `probabilities` must come from a model that was not trained on these samples. A label of -1 is
    a class that the model lacks. It is taken as correct, like the `trusted` labels. A label can be
    wrong only for another class that occurs in `labels`.
    """
    predictions = probabilities.argmax(1)
    classes = np.unique(labels[labels >= 0])
    rows = np.flatnonzero(~trusted & (labels >= 0) & np.isin(predictions, classes))
    if len(classes) < 2 or len(rows) < _MIN_SAMPLE_COUNT:
        return None
    scores = np.log(probabilities[np.ix_(rows, classes)].astype(np.float64) + _MIN_PROBABILITY)
    class_indices = np.searchsorted(classes, labels[rows])
    model = fit_noise_model(scores, class_indices, scores_include_noise=False)
    noise = model.estimate
    # The transition matrix takes a model's systematic errors for noise, and uniform noise misses
    # some systematic label errors. Their biases have opposite signs, so the interval spans both.
    _, uniform_rate = fit_calibration(scores, class_indices)
    low_rate = min(noise.low, uniform_rate) - _CONFIDENT_MISTAKE_RATE
    high_rate = max(noise.high, uniform_rate)
    if (
        low_rate <= 0
        or high_rate > _MAX_NOISE_RATE
        or is_interval_inconclusive(low_rate, high_rate)
    ):
        return None

    is_correct = predictions == labels
    posterior = model.compute_posterior(scores, class_indices)
    expected_correct_count = posterior[np.arange(len(rows)), scores.argmax(1)].sum(dtype=np.float64)
    gain = (expected_correct_count - is_correct[rows].sum()) / len(labels)
    if gain <= 0:
        return None
    # The expected gain is proportional to the noise rate.
    rates = np.array([(noise.rate + uniform_rate) / 2, low_rate, high_rate])
    accuracy, low, high = np.minimum(1, is_correct.mean() + gain * rates / noise.rate).tolist()
    return AccuracyEstimate(
        accuracy, low, high, NoiseEstimate(*(rates * len(rows) / len(labels)).tolist())
    )
