"""Turn a trained classifier into the initial model of another run, which may have other classes."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch

from ticrl.errors import InputError
from ticrl.models.factory import create_model
from ticrl.models.head import get_classifier_head
from ticrl.models.spec import Architecture, ModelSpec
from ticrl.training.classifier import Classifier, create_blank_page
from ticrl.training.config import TrainingConfig
from ticrl.training.evaluation import compute_logits


def create_warm_start_spec(
    classifier: Classifier, classes: Sequence[str], config: TrainingConfig
) -> ModelSpec:
    """Return the weights of `classifier`, with one head row for each of `classes`.

    Rows are matched by class name. A new class gets the mean row, so it starts with the mean logit.
    Raises `InputError` if the model cannot run at `config.image_size`.
    """
    if config.image_size != classifier.image_size:
        _validate_image_size(classifier, config.image_size)
    weights = {
        key: tensor.numpy(force=True) for key, tensor in classifier.model.state_dict().items()
    }
    old_count = len(classifier.classes)
    old_indices = {name: index for index, name in enumerate(classifier.classes)}
    indices = [old_indices.get(name, old_count) for name in classes]
    for key in _find_head_keys(classifier):
        array = weights[key]
        old_rows = array[-old_count:]
        rows = np.concatenate([old_rows, old_rows.mean(axis=0, keepdims=True)])[indices]
        is_vocabulary = len(array) > old_count
        weights[key] = np.concatenate([array[: -len(rows)], rows]) if is_vocabulary else rows
    architecture = _set_class_count(classifier.architecture, len(classes))
    if classifier.ocr_language:
        architecture["ocr_language"] = config.ocr_language
    return ModelSpec(architecture, weights)


def _find_head_keys(classifier: Classifier) -> list[str]:
    """Return the state dict keys of the tensors whose last rows belong to the classes."""
    state = classifier.model.state_dict()
    architecture = _set_class_count(classifier.architecture, len(classifier.classes) + 1)
    with torch.random.fork_rng([]):
        resized_state = create_model(ModelSpec(architecture)).state_dict()
    # A distilled transformer has two heads.
    if keys := [key for key in state if state[key].shape != resized_state[key].shape]:
        return keys
    # UDOP's classes are the last tokens of its vocabulary, whose embeddings are tied.
    pointers = {tensor.data_ptr() for tensor in get_classifier_head(classifier.model).parameters()}
    return [key for key in state if state[key].data_ptr() in pointers]


def _set_class_count(architecture: Architecture, class_count: int) -> Architecture:
    """Return a copy of `architecture` with `class_count` outputs."""
    architecture = deepcopy(architecture)
    match architecture["library"]:
        case "timm":
            architecture["arguments"]["num_classes"] = class_count
        case "transformers":
            labels = {str(index): str(index) for index in range(class_count)}
            architecture["config"] |= {"id2label": labels, "label2id": None}
        case _:
            architecture["classes"] = class_count
    return architecture


def _validate_image_size(classifier: Classifier, image_size: int) -> None:
    tokens = classifier.create_dummy_tokens()
    try:
        compute_logits(classifier.model, create_blank_page(image_size), tokens, exact=True)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"The model of --init cannot run at image_size={image_size}. It was trained with "
            f"image_size={classifier.image_size}."
        ) from error
