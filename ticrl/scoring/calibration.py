"""Temperature scaling that tolerates label noise, and estimates the noise rate."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

_MAX_SAMPLES = 20_000
# The penalty in nats at a noise rate of 1. With uninformative scores, label noise and a high
# temperature explain the labels equally well. The penalty then selects rate 0, which drops no page.
_NOISE_PENALTY = 10.0


def compute_cross_entropy(
    logits: NDArray[np.floating], labels: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return the cross-entropy of each row of `logits`, in nats."""
    return -np.asarray(log_softmax(logits, axis=1)[np.arange(len(labels)), labels], np.float64)


def fit_calibration(
    scores: NDArray[np.floating], labels: NDArray[np.int64], *, max_noise: float = 0.8
) -> tuple[float, float]:
    """Return the MAP estimate of (inverse temperature, label noise rate), by grid search.

    The true class follows softmax(inverse temperature · `scores`). With a probability of the noise
    rate, at most `max_noise`, the label is another class, chosen uniformly. Confident errors
    therefore raise the noise rate, and unconfident ones do not.
    """
    stride = math.ceil(len(labels) / _MAX_SAMPLES)
    scores, labels = scores[::stride], labels[::stride]
    num_classes = scores.shape[1]
    noise_rates = np.arange(0, min(max_noise, 0.9 - 1 / num_classes) + 1e-9, 0.005)[:, None]
    inverse_temperatures = np.geomspace(0.05, 20, 121) / max(float(scores.std()), 1e-6)

    def compute_losses(inverse_temperature: float) -> NDArray[np.float64]:
        """Return the negative log posterior at each of `noise_rates`."""
        p_label = np.exp(-compute_cross_entropy(scores * inverse_temperature, labels))
        likelihood = (1 - noise_rates) * p_label + noise_rates * (1 - p_label) / (num_classes - 1)
        log_likelihood = np.log(likelihood + 1e-12).sum(axis=1)
        return np.asarray(_NOISE_PENALTY * noise_rates[:, 0] - log_likelihood)

    losses = np.array([compute_losses(float(value)) for value in inverse_temperatures])
    row, column = np.unravel_index(losses.argmin(), losses.shape)
    return float(inverse_temperatures[row]), round(float(noise_rates[column, 0]), 3)
