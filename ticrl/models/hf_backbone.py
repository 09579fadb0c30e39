"""Hugging Face vision models as encoder backbones. A two-tower model loads only its image tower."""

import inspect
import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ticrl.models.hf_models import (
    INTERPOLATE_OPTION,
    deserialize_config,
    infer_preprocessing,
    serialize_config,
    silence_transformers,
)
from ticrl.models.spec import Architecture
from ticrl.models.weights import require_weight_files, validate_loaded_weights, wrap_weight_errors


class HfBackbone(nn.Module):
    """Returns the feature maps of `architecture["stages"]`, and the pooled output."""

    def __init__(self, architecture: Architecture, network: Any) -> None:
        super().__init__()
        self.network = network
        self._has_tokens, self._options = architecture["has_tokens"], architecture["options"]
        # Hidden state 0 is the output of the patch embedding or the stem.
        self._indices = {stage: stage + (stage >= 0) for stage in architecture["stages"]}

    def forward(self, pixel_values: Tensor) -> tuple[dict[int, Tensor], Tensor]:
        # With a list of indices, the other hidden states are not kept. A CNN has only a few.
        selection = list(self._indices.values()) if self._has_tokens else True
        outputs = self.network(
            pixel_values=pixel_values, output_hidden_states=selection or False, **self._options
        )
        feature_maps = {
            stage: self._reshape_to_map(outputs.hidden_states[index], pixel_values.shape[-1])
            for stage, index in self._indices.items()
        }
        pooled = outputs.get("pooler_output")
        # Without a pooler, the models' own classification heads read the class token.
        return feature_maps, outputs.last_hidden_state[:, 0] if pooled is None else pooled

    def _reshape_to_map(self, hidden_state: Tensor, image_size: int) -> Tensor:
        """Convert [batch, tokens, channels] to NCHW, without the prefix tokens."""
        if hidden_state.ndim == 4:
            return hidden_state
        if self._has_tokens:
            grid_size = image_size // self.network.config.patch_size
        else:
            grid_size = math.isqrt(hidden_state.shape[1])
        patches: Tensor = hidden_state[:, -(grid_size**2) :]
        return torch.unflatten(patches, 1, (grid_size, grid_size)).permute(0, 3, 1, 2)


def load_backbone(name: str, architecture: Architecture) -> tuple[Architecture, nn.Module]:
    """Load the pretrained model `name`, and add what `build_backbone` needs to `architecture`."""
    directory, preprocessing = require_weight_files(name), infer_preprocessing(name)
    with silence_transformers(), wrap_weight_errors(name):
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        config = getattr(config, "vision_config", config)
        network, loading_info = transformers.AutoModel.from_pretrained(
            directory,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    missing_keys = loading_info["missing_keys"]
    unloaded_keys = {*missing_keys, *(key for key, *_ in loading_info["mismatched_keys"])}
    validate_loaded_weights(name, len(network.state_dict()), unloaded_keys, frozen=True)
    # A classifier's checkpoint has no pooler, which would otherwise keep its random weights.
    has_random_pooler = "pooler.dense.weight" in missing_keys
    if has_random_pooler:
        network.pooler = None
    can_interpolate = INTERPOLATE_OPTION in inspect.signature(network.forward).parameters
    is_resized = architecture["image_size"] != preprocessing.image_size
    architecture = architecture | {
        "config": serialize_config(config),
        "without_pooler": has_random_pooler,
        "input": {"mean": preprocessing.mean, "std": preprocessing.std},
        "options": {INTERPOLATE_OPTION: True} if can_interpolate and is_resized else {},
    }
    return architecture, HfBackbone(architecture, network)


def build_backbone(architecture: Architecture, weights: dict[str, Tensor]) -> nn.Module:
    """Build the backbone of `architecture`. Raises `RuntimeError` if `weights` do not match."""
    with silence_transformers():
        config = deserialize_config(architecture["config"])
        # Unlike the constructor, this skips the random initialization, which takes seconds.
        model_class: Any = transformers.MODEL_MAPPING[type(config)]
        network, loading_info = model_class.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=torch.float32,
            output_loading_info=True,
            **({"add_pooling_layer": False} if architecture["without_pooler"] else {}),
        )
    if missing_keys := loading_info["missing_keys"]:
        raise RuntimeError(f"weight {min(missing_keys)} is missing")
    return HfBackbone(architecture, network)
