"""Combine the teacher and the student into the saved model, and evaluate it on the test split."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import nn

from ticrl.console import log_message
from ticrl.data.color import ColorPixels
from ticrl.inference.cascade import Cascade, TeacherModel
from ticrl.inference.gate import Gate
from ticrl.inference.orientation import OrientationModel, RotatedImages
from ticrl.inference.predictor import Predictor
from ticrl.inference.safeguards import Safeguards
from ticrl.models.spec import ArraySource
from ticrl.scoring.teacher import Teacher, fit_teacher
from ticrl.storage.shards import ShardedArray
from ticrl.training.classifier import Classifier
from ticrl.training.metrics import FitResult
from ticrl.workflows.config import RunConfig
from ticrl.workflows.safeguard_fitting import (
    fit_orientation,
    fit_safeguards,
    get_blank_mask,
    select_reference_rows,
)
from ticrl.workflows.score import ScoredDataset

# Cached embeddings may have mixed precision, and `predict` uses float32. A page is encoded again if
# its two highest logits are within this many standard deviations, so that both give the same label.
_MIN_MARGIN = 0.02
# The teacher's embeddings are cached, but the student's features cost a forward pass.
_MAX_TEACHER_REFERENCE_PAGES, _MAX_STUDENT_REFERENCE_PAGES = 2048, 1024


@dataclass(frozen=True)
class DeliveredModel:
    """The model to save, and what `predict` gives for the test split."""

    model: Classifier | Cascade
    result: FitResult
    probabilities: NDArray[np.floating]
    statuses: NDArray[np.str_]


def evaluate_teacher(scored: ScoredDataset) -> FitResult:
    """Evaluate the measurer's probe as a classifier, which costs no page views."""
    featurized = scored.featurized
    val_predictions, test_predictions = (
        scored.compute_probe_logits(indices).argmax(1)
        for indices in (featurized.val_indices, scored.dataset.get_split_indices("test"))
    )
    result = _evaluate_predictions(scored, val_predictions, test_predictions)
    return replace(result, pages_used=len(featurized.train_indices))


def deliver_model(
    scored: ScoredDataset,
    config: RunConfig,
    images: ShardedArray | ColorPixels,
    student: tuple[Classifier, FitResult] | None,
    words: ShardedArray | None = None,
) -> DeliveredModel:
    """Build the model of `config.deliver` with its safeguards, and evaluate it on the test split.

    `images` and `words` have the model's input for every page. Without `student`, the model is the
    teacher alone. The student's result supplies only the training cost.
    """
    classifier = student[0] if student else None
    # First, because the bounds of the other safeguards must include its false rotations.
    orientation = fit_orientation(scored, images, config.seed)
    log_message("Calibrating the model...")
    if classifier and config.deliver != "cascade":
        delivered = _deliver_student(scored, orientation, images, classifier, words)
    else:
        delivered = _deliver_cascade(scored, config, orientation, images, classifier)
    if student is None:
        return delivered
    cost = student[1]
    result = replace(
        delivered.result,
        page_views=cost.page_views,
        pages_used=cost.pages_used,
        seconds=cost.seconds,
    )
    return replace(delivered, result=result)


def refit_model(
    evaluated: Classifier | Cascade,
    scored: ScoredDataset,
    config: RunConfig,
    images: ShardedArray | ColorPixels,
    student_module: nn.Module | None,
) -> Classifier | Cascade:
    """Return `evaluated` with a teacher fitted on all splits, and the retrained `student_module`.

    No page is held out, so the calibration is kept, and what needs a bound is dropped: the held-out
    predictions, and a novelty detector on the student's features. The encoders are frozen.
    """
    safeguards = replace(Safeguards.from_spec(evaluated.safeguards), held_out=None)
    if isinstance(evaluated, Classifier):
        if safeguards.novelty:
            log_message("A refitted student alone cannot detect pages unlike the training data.")
        spec = replace(safeguards, novelty=None).to_spec()
        module = evaluated.model if student_module is None else student_module
        return replace(evaluated, model=module, safeguards=spec)
    teacher = _fit_teacher(scored, np.arange(len(scored.featurized.labels)))
    cascade = replace(
        evaluated,
        teacher=TeacherModel.create(config.measurer.get_encoder_configs(), teacher.probe),
        safeguards=safeguards.to_spec(),
    )
    if student_module is None or not (cascade.student and cascade.gate):
        return cascade
    student = replace(cascade.student, model=student_module)
    _, features = student.predict_with_features(images.select_rows(scored.featurized.val_indices))
    gate = Gate.from_features(cascade.gate.min_confidence, features)
    return replace(cascade, student=student, gate=gate)


def _deliver_student(
    scored: ScoredDataset,
    orientation: OrientationModel | None,
    images: ShardedArray | ColorPixels,
    classifier: Classifier,
    words: ShardedArray | None,
) -> DeliveredModel:
    def select_inputs(indices: NDArray[np.intp]) -> tuple[ArraySource, ArraySource | None]:
        return images.select_rows(indices), None if words is None else words.select_rows(indices)

    val_images, val_words = select_inputs(scored.featurized.val_indices)
    reference_inputs = select_inputs(select_reference_rows(scored, _MAX_STUDENT_REFERENCE_PAGES))
    val_probabilities, val_features = classifier.predict_with_features(
        RotatedImages.create_upright(val_images, orientation), val_words
    )
    safeguards = fit_safeguards(
        scored,
        orientation,
        reference_blocks=[classifier.predict_with_features(*reference_inputs)[1]],
        val_features=val_features,
        val_probabilities=val_probabilities,
    )
    model = replace(classifier, safeguards=safeguards.to_spec())
    test_inputs = select_inputs(scored.dataset.get_split_indices("test"))
    probabilities, statuses = Predictor(model).predict_pages(*test_inputs)
    result = _evaluate_predictions(scored, val_probabilities.argmax(1), probabilities.argmax(1))
    return DeliveredModel(model, result, probabilities, statuses)


def _deliver_cascade(
    scored: ScoredDataset,
    config: RunConfig,
    orientation: OrientationModel | None,
    images: ShardedArray | ColorPixels,
    student: Classifier | None,
) -> DeliveredModel:
    """Calibrate with the teacher of the training split, for which the validation split is held out.

    The saved teacher also learns from the validation split, which costs only one regression.
    """
    featurized = scored.featurized
    val_indices = featurized.val_indices
    fit_indices = np.union1d(featurized.train_indices, val_indices)
    teacher = _fit_teacher(scored, fit_indices)
    teacher_model = TeacherModel.create(config.measurer.get_encoder_configs(), teacher.probe)
    classes, color = scored.dataset.classes, isinstance(images, ColorPixels)
    train_teacher = scored.components.probe
    assert isinstance(train_teacher, Teacher)
    val_images = RotatedImages.create_upright(images.select_rows(val_indices), orientation)
    val_logits = scored.compute_probe_logits(val_indices)
    val_features = np.hstack(_read_novelty_blocks(scored, teacher_model, val_indices))
    if (is_rotated := val_images.rotations != 0).any():
        train_model = TeacherModel(teacher_model.encoders, train_teacher.probe)
        probe = Cascade(classes, train_model, None, color, images[:1].shape[1], teacher_weight=1)
        logits, features = probe.run_teacher(val_images, is_rotated)
        val_logits[is_rotated], val_features[is_rotated] = logits[is_rotated], features[is_rotated]
    # Each teacher has its own temperature, and the calibration must hold for the saved one.
    val_logits *= teacher.logit_scale / max(train_teacher.logit_scale, 1e-12)
    cascade = Cascade.calibrate(
        classes,
        teacher_model,
        student,
        color=color,
        val_images=val_images,
        val_teacher_logits=val_logits,
        val_labels=featurized.labels[val_indices],
    )
    val_probabilities, _ = cascade.predict_with_teacher_logits(val_images, val_logits)
    reference_rows = select_reference_rows(scored, _MAX_TEACHER_REFERENCE_PAGES)
    # Only gated pages can be `unknown`, so a threshold from all pages holds for any gate.
    safeguards = fit_safeguards(
        scored,
        orientation,
        reference_blocks=_read_novelty_blocks(scored, teacher_model, reference_rows),
        val_features=val_features,
        val_probabilities=val_probabilities,
        frozen_reference_rows=reference_rows,
    )
    cascade = replace(cascade, safeguards=safeguards.to_spec())
    delivered = _evaluate_cascade(scored, cascade, teacher, images, val_probabilities.argmax(1))
    return replace(delivered, result=replace(delivered.result, pages_used=len(fit_indices)))


def _evaluate_cascade(
    scored: ScoredDataset,
    cascade: Cascade,
    teacher: Teacher,
    images: ShardedArray | ColorPixels,
    val_predictions: NDArray[np.intp],
) -> DeliveredModel:
    """Predict the test split as `Predictor` does, but from the cached embeddings."""
    indices = scored.dataset.get_split_indices("test")
    safeguards = Safeguards.from_spec(cascade.safeguards)
    upright = RotatedImages.create_upright(images.select_rows(indices), safeguards.orientation)
    student_logits, is_gated = cascade.run_student(upright)
    logits = teacher.compute_logits(scored.featurized.features.select_rows(indices).embeddings)
    features = np.hstack(_read_novelty_blocks(scored, cascade.teacher, indices))

    mixture = np.sort(cascade.mix_logits(student_logits, logits))
    is_near_tie = mixture[:, -1] - mixture[:, -2] < _MIN_MARGIN * mixture.std(axis=1)
    is_stale = is_gated & (is_near_tie | (upright.rotations != 0))
    new_logits, new_features = cascade.run_teacher(upright, is_stale)
    logits[is_stale], features[is_stale] = new_logits[is_stale], new_features[is_stale]
    probabilities = cascade.combine_logits(student_logits, logits, is_gated)
    is_novel = is_gated & (safeguards.compute_novelty_scores(features) > 1)
    statuses = safeguards.assign_statuses(get_blank_mask(scored.dataset)[indices], is_novel)

    def evaluate_outputs(outputs: NDArray[np.floating]) -> FitResult:
        return _evaluate_predictions(scored, val_predictions, outputs.argmax(1))

    result = evaluate_outputs(probabilities)
    if cascade.student:
        result = replace(
            result,
            student_test_accuracy=evaluate_outputs(student_logits).test_accuracy,
            teacher_test_accuracy=evaluate_outputs(logits).test_accuracy,
            teacher_fraction=float(is_gated.mean()) if len(indices) else None,
        )
    return DeliveredModel(cascade, result, probabilities, statuses)


def _fit_teacher(scored: ScoredDataset, indices: NDArray[np.intp]) -> Teacher:
    featurized = scored.featurized
    return fit_teacher(
        featurized.features.select_rows(indices).embeddings,
        featurized.labels[indices],
        featurized.num_classes,
        featurized.select_trusted(indices),
    )


def _read_novelty_blocks(
    scored: ScoredDataset, teacher: TeacherModel, indices: NDArray[np.intp]
) -> list[NDArray[np.float32]]:
    embeddings, names = scored.featurized.features.embeddings, teacher.novelty_embedding_names
    return [embeddings[name][indices].astype(np.float32) for name in names]


def _evaluate_predictions(
    scored: ScoredDataset, val_predictions: NDArray[np.intp], test_predictions: NDArray[np.intp]
) -> FitResult:
    """Return the result of a model that took no page views."""
    labels, test_indices = scored.featurized.labels, scored.dataset.get_split_indices("test")
    return FitResult.from_predictions(
        test_predictions,
        labels[test_indices],
        scored.dataset.classes,
        leaked=scored.dataset.leaked[test_indices],
        view_counts=np.zeros(0, np.int64),
        seconds=0.0,
        val_accuracy=float(np.mean(val_predictions == labels[scored.featurized.val_indices])),
    )
