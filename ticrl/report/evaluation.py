"""`Evaluation`: a model's results on labeled pages, for `evaluation.json`, reports and the log."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import pandas as pd

from ticrl.data.readers.base import format_names
from ticrl.report.artifact_reader import ArtifactReader
from ticrl.report.blocks import format_count
from ticrl.report.statistics import compute_wilson_interval
from ticrl.scoring.accuracy_estimate import AccuracyEstimate
from ticrl.scoring.noise_model import NoiseEstimate
from ticrl.storage import artifacts
from ticrl.training.prediction_metrics import (
    compute_calibration_bins,
    compute_calibration_error,
    compute_class_metrics,
    compute_precision_coverage,
    count_confusions,
    get_correct_mask,
)

_FORMAT_VERSION = 1
_WEAKEST_CLASS_COUNT = 3
_ANSWERED_STATUS = "ok"


@dataclass(frozen=True)
class Evaluation:
    """The metrics of `predictions`. They exclude seen pages, and are None if no page remains."""

    predictions: pd.DataFrame
    """The rows of `predictions.csv`. `seen` marks the pages that the model learned from."""
    model_classes: list[str]
    estimate: AccuracyEstimate | None = None
    """The accuracy against the true classes, if wrong labels conclusively understate it."""
    notes: tuple[str, ...] = ()
    """Messages for the user about the data."""

    @classmethod
    def read(cls, reader: ArtifactReader) -> Self | None:
        """Restore the evaluation in a run directory. Return None if it has none."""
        if not reader.has_file(artifacts.EVALUATION):
            return None
        content = reader.read_json_object(artifacts.EVALUATION, ["format_version"])
        if (predictions := reader.read_table(artifacts.PREDICTIONS)) is None:
            return None
        if content["format_version"] > _FORMAT_VERSION:
            raise reader.create_error(artifacts.EVALUATION, "a newer TiCRL wrote it")
        try:
            estimate = None
            if (stored := content["noise_corrected"]) is not None:
                noise = map(float, [stored["label_noise"], *stored["label_noise_interval"]])
                accuracy, low, high = map(float, [stored["accuracy"], *stored["accuracy_interval"]])
                estimate = AccuracyEstimate(accuracy, low, high, NoiseEstimate(*noise))
            classes, notes = list(content["model_classes"]), tuple(map(str, content["notes"]))
        except (KeyError, TypeError, ValueError) as error:
            raise reader.create_error(artifacts.EVALUATION, repr(error)) from None
        is_seen = predictions["seen"].astype("str") == "True"
        return cls(predictions.assign(seen=is_seen), classes, estimate, notes)

    @cached_property
    def unseen(self) -> pd.DataFrame:
        """The rows of `predictions` that the metrics cover."""
        return self.predictions[~self.predictions["seen"]]

    @property
    def accuracy(self) -> float | None:
        """The fraction of pages whose most probable class is their label."""
        return _compute_accuracy(self.unseen)

    @property
    def accuracy_interval(self) -> tuple[float, float] | None:
        """The 95% Wilson interval of `accuracy`."""
        accuracy = self.accuracy
        return None if accuracy is None else compute_wilson_interval(accuracy, len(self.unseen))

    @cached_property
    def class_metrics(self) -> pd.DataFrame:
        """`precision`, `recall`, `f1` and `page_count`, indexed by class."""
        return compute_class_metrics(self.unseen)

    @property
    def macro_f1(self) -> float | None:
        """The mean F1 of the classes that have pages."""
        return float(self.class_metrics["f1"].mean()) if len(self.unseen) else None

    @property
    def calibration_error(self) -> float | None:
        """The expected calibration error."""
        if self.unseen.empty:
            return None
        return compute_calibration_error(compute_calibration_bins(self.unseen))

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of `evaluation.json`."""
        unseen, estimate = self.unseen, self.estimate
        classes = self.class_metrics.astype(object).where(self.class_metrics.notna(), None)
        return {
            "format_version": _FORMAT_VERSION,
            "page_count": len(unseen),
            "accuracy": self.accuracy,
            "accuracy_interval": self.accuracy_interval,
            "macro_f1": self.macro_f1,
            "calibration_error": self.calibration_error,
            "noise_corrected": estimate
            and {
                "accuracy": estimate.accuracy,
                "accuracy_interval": [estimate.low, estimate.high],
                "label_noise": estimate.noise.rate,
                "label_noise_interval": [estimate.noise.low, estimate.noise.high],
            },
            "seen": _summarize_subset(self._select_seen()),
            "in_model_classes": _summarize_subset(self._select_in_model_classes()),
            "answered": _summarize_subset(self._select_answered()) if "status" in unseen else None,
            "notes": self.notes,
            "model_classes": self.model_classes,
            "classes": classes.to_dict("index"),
            "confusion_matrix": count_confusions(unseen),
            "calibration": compute_calibration_bins(unseen).to_dict("records"),
            "precision_coverage": compute_precision_coverage(unseen).to_dict("records"),
        }

    def describe_accuracy(self) -> list[str]:
        """Return sentences on `accuracy`, and on the pages that it excludes or counts as errors."""
        unseen, seen, sentences = self.unseen, self._select_seen(), []
        if interval := self.accuracy_interval:
            sentences.append(
                f"Accuracy on {format_count(len(unseen), 'page')}: {self.accuracy:.1%} "
                f"({interval[0]:.1%} to {interval[1]:.1%}, 95% interval)."
            )
        if len(seen):
            prefix = "This excludes" if len(unseen) else "There is no unseen page to evaluate, only"
            sentences.append(
                f"{prefix} {format_count(len(seen), 'page')} that the model learned from, with an "
                f"accuracy of {_compute_accuracy(seen):.1%}."
            )
        known = self._select_in_model_classes()
        if missing := sorted(set(unseen["label"]) - set(known["label"])):
            sentences.append(
                f"The model has no class {format_names(missing)}, which causes "
                f"{format_count(len(unseen) - len(known), 'error')}."
            )
            if len(known):
                sentences.append(f"Accuracy in its own classes: {_compute_accuracy(known):.1%}.")
        if "status" in unseen and len(answered := self._select_answered()) < len(unseen):
            withheld = format_count(len(unseen) - len(answered), "page")
            sentences.append(f"Prediction withholds the label of {withheld}, as blank or unknown.")
            if len(answered):
                sentences.append(f"Accuracy on the others: {_compute_accuracy(answered):.1%}.")
        return sentences

    def describe_classes(self) -> list[str]:
        """Return sentences with the macro F1 and the classes with the lowest F1."""
        if self.unseen.empty:
            return []
        weakest = self.class_metrics.query("f1 < 1").nsmallest(_WEAKEST_CLASS_COUNT, "f1")
        descriptions = [
            f"'{name}' (recall {recall:.0%}"
            + (", never predicted)" if pd.isna(precision) else f", precision {precision:.0%})")
            for name, recall, precision in weakest[["recall", "precision"]].itertuples()
        ]
        sentences = [f"Macro F1: {self.macro_f1:.1%}."]
        if descriptions:
            sentences.append(f"Weakest classes: {', '.join(descriptions)}.")
        return sentences

    def describe_label_noise(self) -> list[str]:
        """Return sentences on how much wrong labels understate `accuracy`, if they do."""
        if (estimate := self.estimate) is None or self.accuracy is None:
            return []
        noise = estimate.noise
        return [
            f"The confident mistakes suggest that {noise.rate:.0%} of these labels are wrong "
            f"({noise.low:.0%} to {noise.high:.0%}).",
            f"If so, the true accuracy is about {estimate.accuracy:.1%} ({estimate.low:.1%} to "
            f"{estimate.high:.1%}), {(estimate.accuracy - self.accuracy) * 100:.1f} points higher.",
            "Check those pages, because the model's own systematic errors look the same.",
        ]

    def _select_seen(self) -> pd.DataFrame:
        return self.predictions[self.predictions["seen"]]

    def _select_in_model_classes(self) -> pd.DataFrame:
        return self.unseen[self.unseen["label"].isin(self.model_classes)]

    def _select_answered(self) -> pd.DataFrame:
        return self.unseen[self.unseen["status"] == _ANSWERED_STATUS]


def _compute_accuracy(predictions: pd.DataFrame) -> float | None:
    return float(get_correct_mask(predictions).mean()) if len(predictions) else None


def _summarize_subset(predictions: pd.DataFrame) -> dict[str, float | None]:
    return {"page_count": len(predictions), "accuracy": _compute_accuracy(predictions)}
