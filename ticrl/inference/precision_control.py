"""Choose a confidence threshold with a finite-sample bound on the precision of the answers.

This is Learn then Test (Angelopoulos et al., 2021). Each threshold has an exact binomial test, and
a fixed-sequence procedure with several starting points controls the family-wise error rate.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from ticrl.errors import InputError
from ticrl.models.spec import ModelSpec

CONFIDENCE_DECIMALS = 4
# The probability, over validation splits, that the precision is below the target.
_FAILURE_PROBABILITY = 0.05
# One early error ends a sequence of tests, so others start at these fractions of the pages.
_START_FRACTIONS = np.array([0, 0.25, 0.5])
_SAMPLE_SIZE_FACTORS = (1.25, 1.5, 2, 3, 5, 10, 20, 50, 100)


@dataclass(frozen=True)
class HeldOutPredictions:
    """The confidence and the outcome of predictions for pages that the model did not train on."""

    confidences: NDArray[np.float64]
    is_correct: NDArray[np.bool_]

    @classmethod
    def from_probabilities(
        cls, probabilities: NDArray[np.floating], labels: NDArray[np.int64]
    ) -> "HeldOutPredictions":
        """Compare the class `probabilities` with `labels`."""
        return cls(round_confidences(probabilities.max(1)), probabilities.argmax(1) == labels)

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> "HeldOutPredictions":
        """Restore the result of `to_spec`."""
        return cls(spec.weights["confidences"], spec.weights["is_correct"])

    def to_spec(self) -> ModelSpec:
        """Return the arrays under their keys in model files."""
        return ModelSpec({}, {"confidences": self.confidences, "is_correct": self.is_correct})

    def choose_min_confidence(self, target_precision: float) -> float:
        """Return the lowest threshold that is shown to give `target_precision` on new pages.

        If there is none, raises `InputError` with the number of validation pages that it needs.
        """
        negated, groups, sizes = np.unique(
            -self.confidences, return_inverse=True, return_counts=True
        )
        counts, error_counts = sizes.cumsum(), np.bincount(groups, ~self.is_correct).cumsum()
        if (index := _find_last_valid_index(counts, error_counts, target_precision)) is not None:
            return float(-negated[index])
        page_count = len(self.confidences)
        prefix = f"target_precision={target_precision:g} cannot be shown"
        min_count = _get_min_page_count(target_precision, _FAILURE_PROBABILITY)
        if page_count < min_count:
            raise InputError(
                f"{prefix} with {page_count:,} validation pages. It needs at least {min_count:,}, "
                "and more if any prediction is wrong. Lower it, or fit with more pages."
            )
        for factor in _SAMPLE_SIZE_FACTORS:
            scaled_counts = np.floor(counts * factor), np.ceil(error_counts * factor)
            if _find_last_valid_index(*scaled_counts, target_precision) is not None:
                raise InputError(
                    f"{prefix} with {page_count:,} validation pages. At their error rates, it "
                    f"needs about {math.ceil(page_count * factor):,}. Lower it, or fit with more "
                    "pages."
                )
        raise InputError(
            f"{prefix}: even the most confident of the {page_count:,} validation predictions "
            "differ from their labels too often. Lower it, or review the labels with `ticrl audit`."
        )


def round_confidences(probabilities: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return `probabilities` as tables show them, which is also what thresholds apply to."""
    return probabilities.astype(np.float64).round(CONFIDENCE_DECIMALS)


def _get_min_page_count(precision: float, failure_probability: float) -> int:
    """Return how many correct predictions, without an error, pass one test."""
    return math.ceil(math.log(failure_probability) / math.log(precision))


def _find_last_valid_index(
    counts: NDArray[np.number], error_counts: NDArray[np.number], precision: float
) -> int | None:
    """Return the last threshold that passes, given the cumulative page and error counts at each."""
    if not len(counts):
        return None
    start_level = _FAILURE_PROBABILITY / len(_START_FRACTIONS)
    start_counts = np.maximum(
        _START_FRACTIONS * counts[-1], _get_min_page_count(precision, start_level)
    )
    starts = np.searchsorted(counts, np.minimum(start_counts, counts[-1]))
    added_levels = start_level * np.bincount(starts, minlength=len(counts))
    p_values = bdtr(error_counts, counts.astype(np.int64), 1 - precision)
    last_index, level = None, 0.0
    for index, (p_value, added_level) in enumerate(zip(p_values, added_levels, strict=True)):
        # A test that passes hands its significance level on to the next one.
        level += added_level
        if level and p_value <= level:
            last_index = index
        else:
            level = 0.0
    return last_index
