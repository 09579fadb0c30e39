"""A model of label noise with a class transition matrix, fitted to held-out scores.

The true class follows softmax(scores @ weights + bias), and the label follows the row of the
transition matrix T for that class. The most confident predictions give the pattern of T, and the
likelihood of all labels gives its overall noise rate.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import gammaln, softmax

Matrix = NDArray[np.floating]

_MAX_SAMPLES = 20_000
# The most confident fraction of each predicted class, whose true class is taken as known.
_ANCHOR_FRACTION = 0.4
# In a tight cluster, leaving out a wrong label raises its page's margin a little, so the most
# confident pages would be the mislabeled ones. Pages near the class's top margin are anchors too.
_MIN_RELATIVE_MARGIN = 0.6
# The Dirichlet concentrations to average over. Low ones let rows differ, as systematic errors do.
_CONCENTRATIONS = np.geomspace(1, 1000, 16)
# Regularizes the inverse of T towards the identity.
_INVERSE_PENALTY = 0.5
# The prior's penalty in nats at a noise rate of 1. It decides only if the labels say nothing.
_RATE_PENALTY = 4.0
_RATE_GRID_SIZE = 25
_MAX_CONCLUSIVE_WIDTH = 0.2
_MAX_CLASS_NOISE_RATE = 0.95
_LOG_INVERSE_TEMPERATURE_BOUNDS = (-3.0, 3.0)
# A probe underpredicts a rare class, and would reject its labels. A class's fraction of wrong
# labels is therefore limited as if it had this many more pages, at the overall noise rate or 15%.
_CLASS_PSEUDO_COUNT, _MIN_PSEUDO_RATE = 10, 0.15


@dataclass(frozen=True)
class NoiseEstimate:
    """The estimated fraction of wrong labels, and the bounds of its interval."""

    rate: float
    low: float
    high: float


@dataclass(frozen=True)
class NoiseModel:
    """The calibration of a probe's scores, and the noise of the labels."""

    weights: Matrix
    bias: Matrix
    transition: Matrix
    """P(label = column | true class = row)."""
    estimate: NoiseEstimate

    def compute_logits(self, scores: Matrix) -> NDArray[np.float32]:
        """Return the logits of the true class."""
        return np.asarray(scores @ self.weights + self.bias, np.float32)

    def compute_posterior(self, scores: Matrix, labels: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return P(true class | page, label), [samples, num_classes], for a whole training set."""
        transition = self.transition.astype(np.float32)
        posterior = softmax(self.compute_logits(scores), axis=1) * transition.T[labels] + 1e-30
        posterior /= posterior.sum(axis=1, keepdims=True)
        rows = np.arange(len(labels))
        counts = np.bincount(labels, minlength=len(transition))
        wrong_counts = np.bincount(labels, 1 - posterior[rows, labels], len(transition))
        pseudo_wrong_count = _CLASS_PSEUDO_COUNT * max(self.estimate.rate, _MIN_PSEUDO_RATE)
        limits = counts * (wrong_counts + pseudo_wrong_count) / (counts + _CLASS_PSEUDO_COUNT)
        factors = np.minimum(1, limits / np.maximum(wrong_counts, 1e-9))[labels]
        posterior *= factors[:, None]
        posterior[rows, labels] += 1 - factors
        return np.asarray(posterior, np.float32)


def is_interval_inconclusive(low: float, high: float) -> bool:
    """Return whether an interval of the label noise is too wide to report a rate."""
    return round(high - low, 6) > _MAX_CONCLUSIVE_WIDTH


def fit_noise_model(
    scores: Matrix, labels: NDArray[np.int64], *, scores_include_noise: bool
) -> NoiseModel:
    """Fit the model to `scores` that were computed without each sample's own label.

    `scores_include_noise` says that they predict the noisy label, and not the true class. They are
    then corrected by the inverse of T.
    """
    stride = math.ceil(len(labels) / _MAX_SAMPLES)
    scores, labels = scores[::stride].astype(np.float64), labels[::stride]
    num_classes = scores.shape[1]
    weights: Matrix = np.eye(num_classes)
    if scores_include_noise:
        weights = _invert_transition(_estimate_anchor_transition(scores, labels)[0])
    anchor_transition, anchor_rate = _estimate_anchor_transition(scores @ weights, labels)
    weights = weights - weights.mean(axis=1, keepdims=True)
    weights /= max(float((scores @ weights).std()), 1e-6)
    scores = scores @ weights

    # The anchors' error rate includes the probe's own errors, so the rate lies mostly below it.
    max_rate = min(0.8, 1 - 1.2 / num_classes, 1.3 * anchor_rate + 0.05)
    rates = np.linspace(max_rate / 100, max_rate, _RATE_GRID_SIZE)
    parameters, fits, losses = np.zeros(num_classes + 1), [], []
    for rate in rates:
        transition = _scale_noise(anchor_transition, rate / anchor_rate)
        parameters, loss = _fit_calibration(scores, transition.T[labels], parameters)
        fits.append((parameters, transition))
        losses.append(loss + _RATE_PENALTY * rate)
    median, low, high = np.searchsorted(softmax(-np.array(losses)).cumsum(), [0.5, 0.025, 0.975])
    parameters, transition = fits[median]
    estimate = NoiseEstimate(float(rates[median]), float(rates[low]), float(rates[high]))
    return NoiseModel(weights * np.exp(parameters[0]), parameters[1:], transition, estimate)


def _estimate_anchor_transition(scores: Matrix, labels: NDArray[np.int64]) -> tuple[Matrix, float]:
    """Return T and the overall error rate, from the labels of the most confident predictions."""
    num_classes = scores.shape[1]
    predictions, margins = scores.argmax(1), np.diff(np.sort(scores)[:, -2:])[:, 0]
    class_margins = pd.Series(margins).groupby(predictions)
    is_anchor = margins >= np.minimum(
        class_margins.transform("quantile", 1 - _ANCHOR_FRACTION),
        _MIN_RELATIVE_MARGIN * class_margins.transform("max"),
    )
    counts = np.zeros((num_classes, num_classes))
    np.add.at(counts, (predictions[is_anchor], labels[is_anchor]), 1)
    off_diagonal = 1 - np.eye(num_classes)
    errors = counts * off_diagonal
    rate = float((errors.sum() + 0.5) / (counts.sum() + 1))
    outcomes = np.column_stack([errors.sum(axis=1), counts.diagonal()])
    class_rates = _shrink_rows(outcomes, np.tile([rate, 1 - rate], (num_classes, 1)))[:, :1]
    # Without evidence, wrong labels follow the class frequencies, which protects rare classes.
    frequencies = (np.bincount(labels, minlength=num_classes) + 1e-3) / len(labels)
    destinations = (errors.sum(axis=0) + num_classes * frequencies) * off_diagonal
    destinations = _shrink_rows(errors, destinations / destinations.sum(axis=1, keepdims=True))
    return np.diagflat(1 - class_rates) + class_rates * destinations * off_diagonal, rate


def _shrink_rows(counts: Matrix, prior_mean: Matrix) -> Matrix:
    """Return each row's posterior mean under a Dirichlet prior of unknown concentration."""
    priors = _CONCENTRATIONS[:, None, None] * prior_mean + 1e-9
    posteriors = priors + counts
    log_evidence = (gammaln(posteriors) - gammaln(priors)).sum(axis=(1, 2))
    log_evidence += (gammaln(priors.sum(axis=2)) - gammaln(posteriors.sum(axis=2))).sum(axis=1)
    means = posteriors / posteriors.sum(axis=2, keepdims=True)
    return np.tensordot(softmax(log_evidence), means, 1)


def _invert_transition(transition: Matrix) -> Matrix:
    transition = transition / transition.diagonal().mean()
    penalty = _INVERSE_PENALTY * np.eye(len(transition))
    return np.linalg.solve(transition.T @ transition + penalty, transition.T + penalty)


def _scale_noise(transition: Matrix, factor: float) -> Matrix:
    """Multiply each class's noise rate by `factor`, and keep the destinations of its errors."""
    identity = np.eye(len(transition))
    class_rates = np.maximum(1 - transition.diagonal(), 1e-12)
    factors = np.minimum(factor, _MAX_CLASS_NOISE_RATE / class_rates)
    return np.asarray(identity + factors[:, None] * (transition - identity))


def _fit_calibration(
    scores: Matrix, label_likelihoods: Matrix, initial: Matrix
) -> tuple[Matrix, float]:
    """Return the MAP (log inverse temperature, *class biases), and the negative log posterior.

    `label_likelihoods` is P(a sample's label | true class). The biases have a unit normal prior.
    """

    def compute_loss_and_gradient(parameters: Matrix) -> tuple[float, Matrix]:
        scaled, bias = np.exp(parameters[0]) * scores, parameters[1:]
        probabilities = softmax(scaled + bias, axis=1)
        joint = probabilities * label_likelihoods
        evidence = joint.sum(axis=1, keepdims=True) + 1e-300
        logit_gradient = probabilities - joint / evidence
        gradient = np.append(np.sum(logit_gradient * scaled), logit_gradient.sum(axis=0) + bias)
        return float(bias @ bias / 2 - np.log(evidence).sum()), gradient

    bounds = [_LOG_INVERSE_TEMPERATURE_BOUNDS] + [(None, None)] * scores.shape[1]
    result = minimize(
        compute_loss_and_gradient, initial, jac=True, bounds=bounds, options={"ftol": 1e-6}
    )
    return result.x, float(result.fun)
