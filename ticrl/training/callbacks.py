"""The interface through which a fit reports its metrics to experiment trackers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pandas as pd

from ticrl.training.metrics import FitResult

STEP_COLUMN = "page_views"
"""The column of the history that trackers use as the step."""


class MetricsCallback(Protocol):
    """Receives a fit's metrics. Both methods are idempotent, because a resumed fit repeats them."""

    def log_history(self, history: pd.DataFrame) -> None:
        """Record all rounds so far. `history` has the columns of `history.csv`."""

    def log_result(self, result: FitResult, settings: Mapping[str, Any]) -> None:
        """Record the final metrics, and the nested `settings` that produced them."""


@dataclass(frozen=True)
class CallbackList:
    """A `MetricsCallback` that forwards each call to all of `callbacks`."""

    callbacks: Sequence[MetricsCallback] = ()

    def log_history(self, history: pd.DataFrame) -> None:
        for callback in self.callbacks:
            callback.log_history(history)

    def log_result(self, result: FitResult, settings: Mapping[str, Any]) -> None:
        for callback in self.callbacks:
            callback.log_result(result, settings)
