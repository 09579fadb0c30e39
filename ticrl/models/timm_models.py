"""timm models as page classifiers and as encoders."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import timm
import torch
from torch import Tensor, nn

from ticrl.errors import InputError
from ticrl.models.hub import read_model_config
from ticrl.models.inputs import RgbNormalize
from ticrl.models.spec import Architecture, ModelSpec
from ticrl.models.weights import require_weight_files, validate_loaded_weights, wrap_weight_errors

# The state dict prefix of the timm model in the `Sequential` of `build_model`, as in model files.
_MODEL_PREFIX = "1."


class TimmBackbone(nn.Module):
    """Returns the feature maps of `architecture["stages"]`, and the pooled output if requested."""

    def __init__(self, architecture: Architecture, network: Any) -> None:
        super().__init__()
        self.network = network
        self._stages, self._has_pooler = _sort_stages(architecture), architecture["has_pooler"]

    def forward(self, pixel_values: Tensor) -> tuple[dict[int, Tensor], Tensor | None]:
        pooled = None
        if self._has_pooler:
            features, feature_maps = self.network.forward_intermediates(
                pixel_values, indices=self._stages
            )
            pooled = self.network.forward_head(features, pre_logits=True)
        else:
            feature_maps = self.network(pixel_values)
            if getattr(self.network, "output_fmt", None) == "NHWC":
                feature_maps = [feature_map.permute(0, 3, 1, 2) for feature_map in feature_maps]
        return dict(zip(self._stages, feature_maps, strict=True)), pooled


def load_spec(name: str, image_size: int, num_classes: int) -> ModelSpec:
    """Return the architecture and the weights of the timm model `name`, without head weights."""
    try:
        # num_classes=0 drops the pretrained head, which timm keeps if the class counts match.
        model, architecture = _load_model(name, image_size, frozen=False, num_classes=0)
        model.eval()(torch.zeros(1, 3, image_size, image_size))
    except (AssertionError, RuntimeError, TypeError) as error:
        raise InputError(f"Model {name} cannot run at image_size={image_size}: {error}") from error
    architecture["arguments"]["num_classes"] = num_classes
    weights = model.state_dict(prefix=_MODEL_PREFIX)
    return ModelSpec(architecture, {key: tensor.numpy() for key, tensor in weights.items()})


def build_model(architecture: Architecture) -> nn.Module:
    """Build a randomly initialized timm classifier with its input normalization."""
    return nn.Sequential(RgbNormalize(architecture["input"]), _create_network(architecture))


def load_backbone(name: str, architecture: Architecture) -> tuple[Architecture, nn.Module]:
    """Load the pretrained model `name`, and add what `build_backbone` needs to `architecture`."""
    kwargs: dict[str, Any] = {"num_classes": 0}
    if not architecture["has_pooler"]:
        # This drops the layers after the last requested stage.
        kwargs = {"features_only": True, "out_indices": _sort_stages(architecture)}
    network, timm_architecture = _load_model(
        name, architecture["image_size"], frozen=True, **kwargs
    )
    return architecture | timm_architecture, TimmBackbone(architecture, network)


def build_backbone(architecture: Architecture, weights: dict[str, Tensor]) -> nn.Module:
    """Build the backbone of `architecture`. Raises `RuntimeError` if `weights` do not match."""
    network = _create_network(architecture)
    network.load_state_dict(weights)
    return TimmBackbone(architecture, network)


def _load_model(
    name: str, image_size: int, *, frozen: bool, **kwargs: Any
) -> tuple[Any, Architecture]:
    """Return the pretrained model and its architecture. `kwargs` go to `timm.create_model`."""
    directory, config = require_weight_files(name), read_model_config(name)
    if config.get("pretrained_cfg", {}).get("fixed_input_size"):
        kwargs["img_size"] = image_size
    with wrap_weight_errors(name), _record_missing_keys() as missing_keys:
        model: Any = timm.create_model(f"local-dir:{directory}", pretrained=True, **kwargs)
    missing_keys = [key for key in missing_keys if not _is_head_key(key, config)]
    validate_loaded_weights(name, len(model.state_dict()), missing_keys, frozen=frozen)
    return model, {
        "library": "timm",
        "name": config["architecture"],
        "arguments": config.get("model_args", {}) | kwargs,
        "input": {key: list(model.pretrained_cfg[key]) for key in ("mean", "std")},
    }


def _is_head_key(key: str, config: dict[str, Any]) -> bool:
    heads = config.get("pretrained_cfg", {}).get("classifier") or []
    return key.rpartition(".")[0] in ([heads] if isinstance(heads, str) else heads)


@contextmanager
def _record_missing_keys() -> Iterator[list[str]]:
    """Yield the keys that a checkpoint lacks. If timm drops a head, it only logs them."""
    missing_keys: list[str] = []

    def record_keys(record: logging.LogRecord) -> bool:
        if match := re.match(r"Missing keys \((.*?)\)", record.getMessage()):
            missing_keys.extend(match[1].split(", "))
        return False

    logger = logging.getLogger("timm.models._builder")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addFilter(record_keys)
    try:
        yield missing_keys
    finally:
        logger.removeFilter(record_keys)
        logger.setLevel(level)


def _create_network(architecture: Architecture) -> nn.Module:
    if not timm.is_model(name := architecture["name"]):
        raise InputError(f"The installed timm has no model {name!r}.")
    return timm.create_model(name, pretrained=False, **architecture["arguments"])


def _sort_stages(architecture: Architecture) -> list[int]:
    """timm returns feature maps in forward order, in which negative indices come last."""
    return sorted(architecture["stages"], key=lambda stage: (stage < 0, stage))
