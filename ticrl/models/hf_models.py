"""Hugging Face image classifiers, LayoutLMv3 and UDOP as page classifiers."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from ticrl.console import log_message
from ticrl.data.ocr import BOX_SCALE, MAX_WORDS
from ticrl.errors import InputError
from ticrl.models.hub import has_image_processor, read_model_config, resolve_model_directory
from ticrl.models.inputs import RgbNormalize
from ticrl.models.spec import Architecture, ModelSpec
from ticrl.models.tokenizer import TOKEN_COLUMN_COUNT, serialize_tokenizer
from ticrl.models.weights import has_weight_files, validate_loaded_weights, wrap_weight_errors

# Submodule names, which prefix the state dict keys in model files and checkpoints.
_NORMALIZE_KEY, _NETWORK_KEY = "colour", "network"
_HEAD_PREFIX = "classifier."
INTERPOLATE_OPTION = "interpolate_pos_encoding"


class HfImageClassifier(nn.Module):
    """A transformers model, `network`, that takes uint8 images and returns logits."""

    model_class: Any = transformers.AutoModelForImageClassification
    network: Any

    def __init__(self, architecture: Architecture, network: Any) -> None:
        super().__init__()
        self.add_module(_NORMALIZE_KEY, RgbNormalize(architecture["input"]))
        self.add_module(_NETWORK_KEY, network)
        self._forward_options = architecture["options"]

    def normalize_images(self, images: Tensor) -> Tensor:
        """Convert uint8 `images` to the network's `pixel_values`."""
        pixel_values: Tensor = self.get_submodule(_NORMALIZE_KEY)(images)
        return pixel_values

    def forward(self, images: Tensor, tokens: Tensor | None = None) -> Tensor:
        text_inputs = {} if tokens is None else self._build_text_inputs(tokens.long())
        kwargs = self._forward_options | text_inputs
        logits: Tensor = self.network(pixel_values=self.normalize_images(images), **kwargs).logits
        return logits

    def _build_text_inputs(self, tokens: Tensor) -> dict[str, Any]:
        input_ids, attention_mask, boxes = tokens[..., 0], tokens[..., 1], tokens[..., 2:]
        return {
            "input_ids": input_ids.contiguous(),
            "attention_mask": attention_mask,
            "bbox": boxes,
        }


class LayoutLmClassifier(HfImageClassifier):
    """LayoutLMv3 with a sequence classification head."""

    model_class = transformers.AutoModelForSequenceClassification


class UdopClassifier(HfImageClassifier):
    """UDOP, which has no head. It decodes one token, and the last token ids are the classes."""

    model_class = transformers.UdopForConditionalGeneration

    def forward(self, images: Tensor, tokens: Tensor | None = None) -> Tensor:
        return super().forward(images, tokens)[:, 0, -self.network.config.num_labels :]

    def _build_text_inputs(self, tokens: Tensor) -> dict[str, Any]:
        inputs = super()._build_text_inputs(tokens)
        start_tokens = torch.full_like(tokens[:, :1, 0], self.network.config.pad_token_id)
        # The tokenizer returns boxes in [0, BOX_SCALE], but the model clips them to [0, 1].
        boxes = inputs["bbox"] / BOX_SCALE
        return inputs | {"bbox": boxes, "decoder_input_ids": start_tokens, "use_cache": False}


_OCR_MODELS: dict[str, type[HfImageClassifier]] = {
    "layoutlmv3": LayoutLmClassifier,
    "udop": UdopClassifier,
}


@dataclass(frozen=True)
class Preprocessing:
    """A model's native image size, and the per-channel statistics for pixels in [0, 1]."""

    image_size: int
    mean: list[float]
    std: list[float]


@cache
def infer_preprocessing(name: str) -> Preprocessing:
    """Infer the preprocessing of model `name` by running its image processor.

    Processors configure rescaling and normalization in many ways, but the outputs for a black and
    a white image determine the result. Crops are ignored, because the margins of a page contain
    its letterhead and signature.
    """
    directory, config = resolve_model_directory(name), read_model_config(name)
    if not has_image_processor(directory):
        if not Path(name).expanduser().is_dir():
            raise InputError(
                f"The preprocessor_config.json of {name} is not cached and could not be "
                "downloaded. Run `ticrl cache fetch` online, or save the model to a directory."
            )
        log_message(f"{name} has no preprocessor_config.json, so pixels are scaled to [-1, 1].")
        size = config.get("input_size") or config.get("vision_config", config).get("image_size")
        return Preprocessing(size if isinstance(size, int) else 224, [0.5] * 3, [0.5] * 3)
    try:
        processor: Any = transformers.AutoImageProcessor.from_pretrained(
            directory, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the image processor of {name}: {error}") from error
    processor.apply_ocr = False
    images = [np.full((256, 256, 3), gray_level, np.uint8) for gray_level in (0, 255)]
    outputs = processor(images, return_tensors="pt")["pixel_values"].double().numpy()
    black, white = outputs[:, :, outputs.shape[2] // 2, outputs.shape[3] // 2]
    std = 1 / (white - black)
    return Preprocessing(outputs.shape[3], (-black * std).round(6).tolist(), std.round(6).tolist())


def load_spec(name: str, image_size: int, num_classes: int, ocr_language: str) -> ModelSpec:
    """Return the architecture and the weights of model `name`, without head weights."""
    directory, preprocessing = resolve_model_directory(name), infer_preprocessing(name)
    with _wrap_errors(f"Model {name} cannot be a classifier"), silence_transformers():
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        config.id2label = {index: str(index) for index in range(num_classes)}
        config.label2id, config.architectures, config.problem_type = None, [], None
        architecture: Architecture = {
            "library": "transformers",
            "config": serialize_config(config),
            "input": {"mean": preprocessing.mean, "std": preprocessing.std},
            "options": {},
        }
        if config.model_type in _OCR_MODELS:
            # LayoutLMv3's position ids start at 2.
            max_length = min(MAX_WORDS, getattr(config, "max_position_embeddings", 1 << 20) - 2)
            architecture |= {
                "tokenizer": serialize_tokenizer(directory, max_length),
                "tokens": max_length,
                "ocr_language": ocr_language,
            }
        with wrap_weight_errors(name):
            network, weights = _load_pretrained_network(name, config)
    can_interpolate = INTERPOLATE_OPTION in inspect.signature(network.forward).parameters
    if image_size != preprocessing.image_size and can_interpolate:
        architecture["options"] = {INTERPOLATE_OPTION: True}
    dummy_inputs = [torch.zeros(1, image_size, image_size)]
    if config.model_type in _OCR_MODELS:
        dummy_inputs.append(torch.ones(1, 4, TOKEN_COLUMN_COUNT))
    with _wrap_errors(f"Model {name} cannot run at image_size={image_size}"), torch.no_grad():
        _get_wrapper_class(config)(architecture, network).eval()(*dummy_inputs)
    return ModelSpec(architecture, weights)


def build_model(architecture: Architecture) -> nn.Module:
    """Build a randomly initialized transformers classifier with its input normalization."""
    with silence_transformers():
        config = deserialize_config(architecture["config"])
        return _get_wrapper_class(config)(architecture, _build_network(config))


def serialize_config(config: Any) -> dict[str, Any]:
    """Return every field of the transformers `config` as JSON, without local paths."""
    return dict(json.loads(config.to_json_string(use_diff=False)), _name_or_path="")


def deserialize_config(values: dict[str, Any]) -> Any:
    """Restore the result of `serialize_config`."""
    # The name of an attention kernel could make transformers download and run code.
    safe_values = {key: value for key, value in values.items() if "_implementation" not in key}
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(safe_values)


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress progress bars and warnings, such as the expected one about an untrained head."""
    logging: Any = transformers.logging
    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()


def _get_wrapper_class(config: Any) -> type[HfImageClassifier]:
    return _OCR_MODELS.get(config.model_type, HfImageClassifier)


def _build_network(config: Any) -> Any:
    model_class = _get_wrapper_class(config).model_class
    if model_class is UdopClassifier.model_class:
        return model_class(config).to(torch.float32)
    return model_class.from_config(config, trust_remote_code=False, dtype=torch.float32)


def _load_pretrained_network(name: str, config: Any) -> tuple[Any, dict[str, Any]]:
    """Return the network, and those backbone weights that were loaded from the weight files."""
    if not has_weight_files(name):
        log_message(f"{name} has no weight files, so training starts from random weights.")
        return _build_network(config), {}
    network, loading_info = _get_wrapper_class(config).model_class.from_pretrained(
        resolve_model_directory(name),
        config=config,
        dtype=torch.float32,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    prefix = "" if network.base_model is network else f"{network.base_model_prefix}."
    backbone = {
        key: tensor
        for key, tensor in network.state_dict().items()
        if key.startswith(prefix) and not key.startswith(_HEAD_PREFIX)
    }
    if mismatched := [key for key, *_ in loading_info["mismatched_keys"] if key in backbone]:
        raise ValueError(f"the shape of weight {mismatched[0]} does not match its config.json")
    weights = {
        f"{_NETWORK_KEY}.{key}": tensor.numpy()
        for key, tensor in backbone.items()
        if key not in loading_info["missing_keys"]
    }
    missing_keys = backbone.keys() & loading_info["missing_keys"]
    validate_loaded_weights(name, len(backbone), missing_keys, frozen=False)
    return network, weights


@contextmanager
def _wrap_errors(message: str) -> Iterator[None]:
    """Convert a library error to an `InputError` of `message` and the error's first line."""
    try:
        yield
    except InputError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{message}: {str(error).strip().splitlines()[0]}") from error
