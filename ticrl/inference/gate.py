"""The cascade's gate, which selects the pages that need the teacher."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ticrl.inference.novelty import Mahalanobis
from ticrl.models.spec import ModelSpec

_MAX_DISAGREEMENT = 0.005
_NOVELTY_QUANTILE = 0.99
# Keeps the page that sets the confidence threshold below it, despite the rounding of any runtime.
_CONFIDENCE_MARGIN = 1e-4


@dataclass(frozen=True)
class Gate:
    """Selects a page if the student's confidence is low, or its features are atypical."""

    min_confidence: float
    max_distance: float
    metric: Mahalanobis

    @classmethod
    def fit(
        cls,
        confidences: NDArray[np.floating],
        disagrees: NDArray[np.bool_],
        features: NDArray[np.floating],
    ) -> "Gate":
        """Choose the thresholds on held-out pages.

        `confidences` and `features` are the student's. `disagrees` marks the pages for which its
        label differs from that of the mixture.
        """
        return cls.from_features(_choose_min_confidence(confidences, disagrees), features)

    @classmethod
    def from_features(cls, min_confidence: float, features: NDArray[np.floating]) -> "Gate":
        """Fit only the distance and its threshold to the student's `features`."""
        metric, distances = Mahalanobis.fit(features)
        max_distance = float(np.quantile(distances, _NOVELTY_QUANTILE, method="higher"))
        return cls(min_confidence, max_distance, metric)

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> "Gate":
        """Restore the result of `to_spec`."""
        thresholds = spec.architecture["min_confidence"], spec.architecture["max_distance"]
        return cls(*thresholds, Mahalanobis.from_arrays(spec.weights))

    def to_spec(self) -> ModelSpec:
        """Return the thresholds and the arrays under their keys in model files."""
        return ModelSpec(
            {"min_confidence": self.min_confidence, "max_distance": self.max_distance},
            self.metric.to_arrays(),
        )

    def select_pages(self, confidences: Tensor, features: Tensor) -> Tensor:
        """Return a boolean mask of the pages that need the teacher."""
        distances = self.metric.compute_distances(features)
        return (confidences < self.min_confidence) | (distances > self.max_distance)


def _choose_min_confidence(
    confidences: NDArray[np.floating], disagrees: NDArray[np.bool_]
) -> float:
    """Return the lowest threshold that at most `_MAX_DISAGREEMENT` of pages pass and disagree."""
    allowed_count = _MAX_DISAGREEMENT * len(confidences)
    excess = np.sort(confidences[disagrees])[::-1][int(allowed_count) :]
    threshold = float(excess[0]) + _CONFIDENCE_MARGIN if len(excess) else 0.0
    # Fewer than 200 pages cannot show a rate of 0.5%, so the threshold moves towards 1.
    return threshold + max(0.0, 1 - threshold) * max(0.0, 1 - allowed_count)
