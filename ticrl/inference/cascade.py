"""A model that contains the teacher: alone, or behind a student and a gate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import softmax
from torch import Tensor, nn

from ticrl.inference.gate import Gate
from ticrl.inference.teacher_model import TeacherModel
from ticrl.models.head import compute_logits_and_features
from ticrl.models.inputs import convert_to_gray
from ticrl.models.spec import ArraySource, ModelSpec, add_key_prefix, select_key_prefix
from ticrl.scoring.calibration import compute_cross_entropy
from ticrl.storage.serialization import dump_tensors
from ticrl.training.classifier import (
    MODEL_FORMAT,
    CalibratedModel,
    Classifier,
    add_safeguards,
    create_blank_page,
    fit_inverse_temperature,
    move_to_default_device,
    split_safeguards,
    validate_outputs,
    validate_weights,
)
from ticrl.training.evaluation import compute_logits

__all__ = ["Cascade", "GatedStudent", "TeacherModel"]

# Log-normal priors on the student's and the teacher's weight, for logits of unit variance.
_PRIOR_LOG_WEIGHTS, _PRIOR_LOG_STD = np.log(2.5 * np.array([0.3, 0.7])), 0.5
_PAGES_PER_CHUNK = 256


class GatedStudent(nn.Module):
    """Maps pages to the student's calibrated logits, followed by further columns.

    With a `gate`, there is one, which is 1 for the pages that need the teacher. Without it, they
    are the input of the student's head.
    """

    def __init__(self, student: Classifier, gate: Gate | None) -> None:
        super().__init__()
        self.student, self._gate = CalibratedModel(student), gate

    def forward(self, pages: Tensor) -> Tensor:
        logits, columns = compute_logits_and_features(self.student, pages)
        if self._gate:
            columns = self._gate.select_pages(logits.softmax(1).amax(1), columns)[:, None].float()
        return torch.cat([logits, columns], 1)


class _TeacherWithFeatures(nn.Module):
    def __init__(self, teacher: TeacherModel) -> None:
        super().__init__()
        self.teacher = teacher

    def forward(self, pages: Tensor) -> Tensor:
        outputs: Tensor = self.teacher(pages, with_features=True)
        return outputs


@dataclass(frozen=True)
class Cascade:
    """Predicts with `student`, and with a mixture of both models on the pages that `gate` selects.

    Without a student, `teacher` predicts every page.
    """

    classes: list[str]
    teacher: TeacherModel
    student: Classifier | None
    color: bool
    """Whether pages are decoded as RGB."""
    stored_image_size: int
    """The size at which pages are decoded."""
    teacher_weight: float
    """The factor on the teacher's logits in the mixture."""
    student_weight: float = 0.0
    """The factor on the student's calibrated logits in the mixture."""
    gate: Gate | None = None
    safeguards: ModelSpec | None = None
    """The stored form of `Safeguards`, which `Predictor` applies."""

    @classmethod
    def calibrate(
        cls,
        classes: list[str],
        teacher: TeacherModel,
        student: Classifier | None,
        *,
        color: bool,
        val_images: ArraySource,
        val_teacher_logits: NDArray[np.floating],
        val_labels: NDArray[np.int64],
    ) -> "Cascade":
        """Fit the mixture and the gate to the validation split. No encoder runs."""
        validate_outputs(val_teacher_logits)
        common_fields = classes, teacher, student, color, val_images[:1].shape[1]
        if student is None:
            return cls(*common_fields, fit_inverse_temperature(val_teacher_logits, val_labels))
        if student.ocr_language:
            raise ValueError("The student of a cascade cannot have a text input.")
        outputs = _run_student(student, None, val_images)
        student_logits, features = np.hsplit(outputs, [len(classes)])
        logits = np.stack([student_logits, val_teacher_logits], axis=-1)
        student_weight, teacher_weight = weights = _fit_mixture_weights(logits, val_labels)
        disagrees = student_logits.argmax(1) != (logits @ weights).argmax(1)
        gate = Gate.fit(softmax(student_logits, axis=1).max(1), disagrees, features)
        return cls(*common_fields, float(teacher_weight), float(student_weight), gate)

    @classmethod
    def from_tensors(cls, weights: Mapping[str, NDArray[Any]], header: dict[str, Any]) -> "Cascade":
        """Restore a cascade from the contents of its model file."""
        validate_weights(weights)

        def get_spec(part: str) -> ModelSpec:
            return ModelSpec(header[part], select_key_prefix(weights, f"{part}."))

        student = gate = None
        if "student" in header:
            student = Classifier.from_tensors(get_spec("student").weights, header["student"])
            gate = Gate.from_spec(get_spec("gate"))
        cascade = cls(
            classes=header["classes"],
            teacher=TeacherModel.from_spec(get_spec("teacher")),
            student=student,
            color=header["color"],
            stored_image_size=header["page_side"],
            teacher_weight=header["teacher_weight"],
            student_weight=header["student_weight"],
            gate=gate,
            safeguards=split_safeguards(weights, header)[1],
        )
        cascade._validate_teacher()
        return cascade

    def to_bytes(self) -> bytes:
        """Return the contents of the model file. Raises `InputError` if the model has NaNs."""
        specs = {"teacher": self.teacher.to_spec()}
        if self.student and self.gate:
            student_weights, student_header = self.student.to_tensors()
            specs["student"] = ModelSpec(student_header, student_weights)
            specs["gate"] = self.gate.to_spec()
        weights: dict[str, NDArray[Any]] = {}
        for part, spec in specs.items():
            weights |= add_key_prefix(spec.weights, f"{part}.")
        validate_weights(weights)
        self._validate_teacher()
        header = {part: spec.architecture for part, spec in specs.items()} | {
            "classes": self.classes,
            "color": self.color,
            "page_side": self.stored_image_size,
            "teacher_weight": self.teacher_weight,
            "student_weight": self.student_weight,
        }
        weights, header = add_safeguards(weights, header, self.safeguards)
        return dump_tensors(weights, MODEL_FORMAT, header)

    @property
    def image_size(self) -> int:
        """The size of the input. Each part resizes the pages to its own size."""
        return self.stored_image_size

    @property
    def ocr_language(self) -> None:
        """A cascade has no text input."""

    def predict_proba(
        self, images: ArraySource, words: ArraySource | None = None
    ) -> NDArray[np.floating]:
        """Return the class probabilities of `images`. Only gated pages pass through an encoder."""
        if not len(images):
            return np.empty((0, len(self.classes)), np.float32)
        return self.predict_with_features(images)[0]

    def predict_with_features(
        self, images: ArraySource, words: ArraySource | None = None
    ) -> tuple[NDArray[np.floating], NDArray[np.float32]]:
        """Return `predict_proba` of one or more `images`, and the teacher's novelty features.

        The features of a page that is not gated are NaN.
        """
        student_logits, is_gated = self.run_student(images)
        teacher_logits, features = self.run_teacher(images, is_gated)
        return self.combine_logits(student_logits, teacher_logits, is_gated), features

    def predict_with_teacher_logits(
        self, images: ArraySource, teacher_logits: NDArray[np.floating]
    ) -> tuple[NDArray[np.floating], NDArray[np.bool_]]:
        """Return (probabilities, mask of gated pages), given the teacher's logits for `images`."""
        student_logits, is_gated = self.run_student(images)
        return self.combine_logits(student_logits, teacher_logits, is_gated), is_gated

    def run_student(self, images: ArraySource) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Return the student's logits, or zeros without one, and the mask of gated pages."""
        if not (self.student and len(images)):
            shape = len(images), len(self.classes)
            return np.zeros(shape, np.float32), np.ones(len(images), np.bool_)
        outputs = _run_student(self.student, self.gate, images)
        return outputs[:, :-1], outputs[:, -1] > 0

    def run_teacher(
        self, images: ArraySource, mask: NDArray[np.bool_]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the teacher's logits and novelty features, with rows of NaN outside `mask`.

        If `mask` selects no page, the features have one column.
        """
        indices, batches = np.flatnonzero(mask), []
        for start in range(0, len(indices), _PAGES_PER_CHUNK):
            pages = images[indices[start : start + _PAGES_PER_CHUNK]]
            if pages.ndim == 4 and not self.color:
                pages = convert_to_gray(torch.tensor(pages)).byte().numpy()
            move_to_default_device(self.teacher)
            batches.append(compute_logits(_TeacherWithFeatures(self.teacher), pages, exact=True))
        selected = np.concatenate(batches or [np.empty((0, len(self.classes) + 1), np.float32)])
        validate_outputs(selected)
        outputs = np.full((len(mask), selected.shape[1]), np.nan, np.float32)
        outputs[indices] = selected
        return outputs[:, : len(self.classes)], outputs[:, len(self.classes) :]

    def combine_logits(
        self,
        student_logits: NDArray[np.floating],
        teacher_logits: NDArray[np.floating],
        is_gated: NDArray[np.bool_],
    ) -> NDArray[np.floating]:
        """Return the probabilities of the mixture on gated pages, and of the student on others."""
        mixture_logits = self.mix_logits(student_logits, teacher_logits)
        logits = np.where(is_gated[:, None], mixture_logits, student_logits).astype(np.float32)
        validate_outputs(logits)
        return np.asarray(softmax(logits, axis=1))

    def mix_logits[T: (Tensor, NDArray[np.floating])](self, student: T, teacher: T) -> T:
        """Return the mixture's logits, from the logits of the `student` and the `teacher`."""
        return self.student_weight * student + self.teacher_weight * teacher

    def _validate_teacher(self) -> None:
        page = create_blank_page(self.stored_image_size)
        logits = compute_logits(self.teacher, page, exact=True)
        validate_outputs(self.mix_logits(np.zeros_like(logits), logits))


def _run_student(
    student: Classifier, gate: Gate | None, images: ArraySource
) -> NDArray[np.float32]:
    """Return the float32 outputs of `GatedStudent`, computed on the default device."""
    move_to_default_device(student.model)
    outputs = compute_logits(GatedStudent(student, gate), images, exact=True)
    validate_outputs(outputs)
    return outputs


def _fit_mixture_weights(
    logits: NDArray[np.floating], labels: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return the weights of the student and the teacher, for `logits` [pages, classes, 2].

    Their ratio is the MAP estimate under uniform label noise of an unknown rate. Their scale is
    calibrated like a `Classifier`, so that gated and other pages have comparable confidences.
    """
    scales = np.sqrt(logits.var(axis=1, dtype=np.float64).mean(axis=0)) + 1e-9

    def compute_loss(parameters: NDArray[np.float64]) -> float:
        log_weights, noise_rate = parameters[:2], parameters[2]
        p_label = np.exp(-compute_cross_entropy(logits @ (np.exp(log_weights) / scales), labels))
        likelihood = (1 - noise_rate) * p_label + noise_rate / logits.shape[1]
        penalty = np.sum(((log_weights - _PRIOR_LOG_WEIGHTS) / _PRIOR_LOG_STD) ** 2) / 2
        return float(penalty - np.log(likelihood).sum())

    bounds = [(-5, 5), (-5, 5), (1e-3, 0.8)]
    weights = (
        np.exp(minimize(compute_loss, [*_PRIOR_LOG_WEIGHTS, 0.1], bounds=bounds).x[:2]) / scales
    )
    return np.asarray(weights * fit_inverse_temperature(logits @ weights, labels))
