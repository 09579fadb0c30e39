"""The model factory: from a model name to a `ModelSpec`, and from there to a module.

Every model maps uint8 images to logits: grayscale, [batch, size, size], or RGB, with a last axis
of 3.
"""

from types import ModuleType
from typing import cast

import torch
from torch import nn

from ticrl.errors import InputError
from ticrl.models import cnn
from ticrl.models.hub import is_timm_config, read_model_config
from ticrl.models.spec import Architecture, ModelSpec

_PLAIN_RESNETS = ("resnet18", "resnet34", "resnet50")


def load_model_spec(
    model: str, image_size: int, num_classes: int, ocr_language: str = "eng"
) -> ModelSpec:
    """Return the architecture and the pretrained weights of `model`, without head weights.

    `model` is `cnn`, `cnn-small`, a Hugging Face Hub name or a local directory. `ocr_language`
    applies only to models with a text input. Raises `InputError` if the model cannot be loaded or
    does not support `image_size`. The global RNG state is preserved.
    """
    if model in cnn.CNN_NAMES:
        return ModelSpec({"library": "ticrl", "name": model, "classes": num_classes})
    with torch.random.fork_rng([]):
        if is_timm_config(read_model_config(model)):
            spec = _import_builder("timm").load_spec(model, image_size, num_classes)
        else:
            builder = _import_builder("transformers")
            spec = builder.load_spec(model, image_size, num_classes, ocr_language)
    return cast(ModelSpec, spec)


def create_model(spec: ModelSpec, *, strict: bool = False) -> nn.Module:
    """Build the model of `spec` without network access. `strict` requires every weight."""
    model: nn.Module = _import_builder(spec.architecture["library"]).build_model(spec.architecture)
    weights = {name: torch.tensor(array) for name, array in spec.weights.items()}
    try:
        model.load_state_dict(weights, strict=strict)
    except RuntimeError as error:
        raise InputError(f"The weights do not match the model architecture: {error}") from None
    return model


def has_static_graph(architecture: Architecture) -> bool:
    """Return whether the model is known to run the same operations for every batch.

    CUDA graphs require that. Other models may skip layers at random, as in LayerDrop.
    """
    if architecture["library"] == "timm":
        has_default_arguments = architecture["arguments"].keys() <= {"num_classes"}
        return architecture["name"] in _PLAIN_RESNETS and has_default_arguments
    return bool(architecture["library"] == "ticrl")


def _import_builder(library: str) -> ModuleType:
    """Import on demand, because timm and transformers take seconds and the CNNs need neither."""
    if library == "timm":
        from ticrl.models import timm_models

        return timm_models
    if library == "transformers":
        from ticrl.models import hf_models

        return hf_models
    if library == "ticrl":
        return cnn
    raise InputError(f"Unknown model library {library!r}. Expected ticrl, timm or transformers.")
