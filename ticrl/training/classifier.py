"""A trained, calibrated classifier, and its file format."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax
from torch import Tensor, nn

from ticrl.data.transforms import get_stored_image_size
from ticrl.errors import InputError
from ticrl.models.device import get_default_device
from ticrl.models.factory import create_model
from ticrl.models.head import compute_logits_and_features
from ticrl.models.inputs import convert_to_gray, resize_in_graph
from ticrl.models.spec import (
    Architecture,
    ArraySource,
    ModelSpec,
    add_key_prefix,
    select_key_prefix,
)
from ticrl.models.tokenizer import TOKEN_COLUMN_COUNT, TokenizedPages, Tokenizer
from ticrl.scoring.calibration import fit_calibration
from ticrl.storage.serialization import TensorFormat, dump_tensors
from ticrl.training.data import ResizedImages
from ticrl.training.evaluation import compute_logits

MODEL_FORMAT = TensorFormat("model", version=2)
# Version 2 adds color, the teacher and safeguards. A bare grayscale classifier needs none.
_GRAY_CLASSIFIER_FORMAT = replace(MODEL_FORMAT, version=1)
_NAN_ADVICE = (
    "Either its file is corrupt, or training diverged and needs a lower classifier.learning_rate."
)
_SAFEGUARDS_KEY = "safeguards"
_CHANNELS_LAST_MODELS: WeakSet[nn.Module] = WeakSet()


@dataclass(frozen=True)
class Classifier:
    """A model with the metadata that inference needs. It is saved as `model.safetensors`."""

    model: nn.Module
    architecture: Architecture
    classes: list[str]
    image_size: int
    stored_image_size: int
    """The size at which pages are decoded, before they are resized to `image_size`."""
    inverse_temperature: float
    """The factor on the logits that calibrates the probabilities."""
    color: bool = False
    """Whether the model was trained on RGB pages. Otherwise it converts them to grayscale."""
    safeguards: ModelSpec | None = None
    """The stored form of `ticrl.inference.safeguards.Safeguards`, which `Predictor` applies."""

    @classmethod
    def from_validation_logits(
        cls,
        model: nn.Module,
        architecture: Architecture,
        classes: list[str],
        image_size: int,
        val_logits: NDArray[np.float32],
        val_labels: NDArray[np.int64],
        *,
        color: bool = False,
    ) -> "Classifier":
        """Create a classifier whose temperature is fitted to the validation split."""
        validate_outputs(val_logits)
        sizes = image_size, get_stored_image_size(image_size)
        inverse_temperature = fit_inverse_temperature(val_logits, val_labels)
        return cls(model, architecture, classes, *sizes, inverse_temperature, color)

    @classmethod
    def from_tensors(cls, weights: dict[str, NDArray[Any]], header: dict[str, Any]) -> "Classifier":
        """Restore the result of `to_tensors`. Raises `InputError` if the model has NaNs."""
        validate_weights(weights)
        weights, safeguards = split_safeguards(weights, header)
        with torch.random.fork_rng([]):
            model = create_model(ModelSpec(header["architecture"], weights), strict=True)
            classifier = cls(
                model=model,
                architecture=header["architecture"],
                classes=header["classes"],
                image_size=header["image_size"],
                stored_image_size=header["page_side"],
                inverse_temperature=header["sharpness"],
                color=header.get("color", False),
                safeguards=safeguards,
            )
            classifier._validate_model()
        return classifier

    def to_tensors(self) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
        """Return the weights and the header. Raises `InputError` if the model has NaNs."""
        weights = {key: tensor.numpy(force=True) for key, tensor in self.model.state_dict().items()}
        validate_weights(weights)
        self._validate_model()
        header = {
            "architecture": self.architecture,
            "classes": self.classes,
            "image_size": self.image_size,
            "page_side": self.stored_image_size,
            "sharpness": self.inverse_temperature,
        }
        header |= {"color": True} if self.color else {}
        return add_safeguards(weights, header, self.safeguards)

    def to_bytes(self) -> bytes:
        """Return the contents of the model file."""
        weights, header = self.to_tensors()
        file_format = MODEL_FORMAT if self.color or self.safeguards else _GRAY_CLASSIFIER_FORMAT
        return dump_tensors(weights, file_format, header)

    @property
    def ocr_language(self) -> str | None:
        """The Tesseract language, or None if the model has no text input."""
        return self.architecture.get("ocr_language")

    def predict_proba(
        self, images: ArraySource, words: ArraySource | None = None
    ) -> NDArray[np.floating]:
        """Return the calibrated class probabilities of `images`, of size `stored_image_size`.

        They are grayscale or RGB. `words` contains their OCR results, and is required if
        `ocr_language` is set.
        """
        if not len(images):
            return np.empty((0, len(self.classes)))
        return np.asarray(softmax(self._run_model(CalibratedModel(self), images, words), axis=1))

    def predict_with_features(
        self, images: ArraySource, words: ArraySource | None = None
    ) -> tuple[NDArray[np.floating], NDArray[np.float32]]:
        """Return `predict_proba` of one or more `images`, and the input of the classifier head."""
        outputs = self._run_model(_LogitsAndFeatures(CalibratedModel(self)), images, words)
        logits, features = np.hsplit(outputs, [len(self.classes)])
        return softmax(logits, axis=1), features

    def create_dummy_tokens(self) -> NDArray[np.int32] | None:
        """Return the tokens of one page for a trial forward pass, or None without a text input."""
        return np.ones((1, 4, TOKEN_COLUMN_COUNT), np.int32) if self.ocr_language else None

    def _run_model(
        self, wrapper: nn.Module, images: ArraySource, words: ArraySource | None
    ) -> NDArray[np.float32]:
        move_to_default_device(self.model)
        tokens = None if words is None else TokenizedPages(words, self._tokenizer)
        inputs = ResizedImages(images, self.image_size)
        outputs = compute_logits(wrapper, inputs, tokens, exact=True)
        validate_outputs(outputs)
        return outputs

    def _validate_model(self) -> None:
        """Detect NaN outputs despite valid weights, such as from a negative running variance."""
        page, tokens = create_blank_page(self.image_size), self.create_dummy_tokens()
        validate_outputs(compute_logits(CalibratedModel(self), page, tokens, exact=True))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.architecture)


class CalibratedModel(nn.Module):
    """Maps grayscale or RGB pages of any size to the calibrated logits of `classifier`."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.model, self._classifier = classifier.model, classifier

    def forward(self, pages: Tensor, tokens: Tensor | None = None) -> Tensor:
        images = pages if self._classifier.color else convert_to_gray(pages)
        images = resize_in_graph(images, self._classifier.image_size)
        logits: Tensor = self.model(images) if tokens is None else self.model(images, tokens)
        return logits * self._classifier.inverse_temperature


class _LogitsAndFeatures(nn.Module):
    """Appends the input of the classifier head of `model` to its logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat(compute_logits_and_features(self.model, *inputs), 1)


def move_to_default_device(model: nn.Module) -> None:
    """Prepare `model` for inference. Later calls do not traverse it, which takes milliseconds."""
    device = get_default_device()
    if model not in _CHANNELS_LAST_MODELS or next(model.parameters()).device.type != device.type:
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        _CHANNELS_LAST_MODELS.add(model)


def add_safeguards(
    weights: dict[str, NDArray[Any]], header: dict[str, Any], safeguards: ModelSpec | None
) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """Return the `weights` and the `header` of a model file, with the entries of `safeguards`."""
    if safeguards is None:
        return weights, header
    validate_weights(added := add_key_prefix(safeguards.weights, f"{_SAFEGUARDS_KEY}."))
    return weights | added, header | {_SAFEGUARDS_KEY: safeguards.architecture}


def split_safeguards(
    weights: Mapping[str, NDArray[Any]], header: dict[str, Any]
) -> tuple[dict[str, NDArray[Any]], ModelSpec | None]:
    """Return the other weights and the safeguards from the result of `add_safeguards`."""
    if _SAFEGUARDS_KEY not in header:
        return dict(weights), None
    prefix = f"{_SAFEGUARDS_KEY}."
    others = {key: array for key, array in weights.items() if not key.startswith(prefix)}
    return others, ModelSpec(header[_SAFEGUARDS_KEY], select_key_prefix(weights, prefix))


def fit_inverse_temperature(logits: NDArray[np.floating], labels: NDArray[np.int64]) -> float:
    """Return the factor on the held-out `logits` that maximizes the likelihood of `labels`."""
    # At 100% accuracy the optimal temperature is 0. To prevent that, the sample with the smallest
    # margin is added again, labeled with its second most probable class.
    index = np.diff(np.sort(logits)[:, -2:]).argmin()
    labels = np.append(labels, np.argsort(logits[index])[-2])
    return fit_calibration(np.vstack([logits, logits[index]]), labels, max_noise=0)[0]


def create_blank_page(image_size: int) -> NDArray[np.uint8]:
    """Return a batch of one white grayscale page."""
    return np.full((1, image_size, image_size), 255, np.uint8)


def validate_weights(weights: Mapping[str, NDArray[Any]]) -> None:
    """Raise `InputError` if any of `weights` contains NaN."""
    for key, array in weights.items():
        if np.isnan(array).any():
            raise InputError(f"The model's weight {key} contains NaN. {_NAN_ADVICE}")


def validate_outputs(logits: NDArray[np.floating]) -> None:
    """Raise `InputError` unless all `logits` are finite."""
    if not np.isfinite(logits).all():
        raise InputError(f"The model's outputs contain NaN or infinity. {_NAN_ADVICE}")
