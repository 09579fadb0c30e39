"""The `Encoder` interface: a frozen pretrained network that maps images to named embeddings."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from ticrl.data.transforms import DEFAULT_IMAGE_SIZE
from ticrl.models.hub import hash_model_files, is_timm_config, read_image_size, read_model_config

# Increment when the same config yields different embeddings, to invalidate cached ones.
_CACHE_VERSION = 1
_CNN_IMAGE_SIZE = 128
_TIMM_TOKEN_MODEL_PATTERN = re.compile(r"(flexi|naflex|test_)?vit\d?_|deit|beit|cait|eva|aimv2")
# timm's config.json has no depth, so it is inferred from the architecture's name.
_TIMM_DEPTHS = {"large": 24, "so400m": 27, "huge": 32, "giant": 40}
_BASE_DEPTH = 12


@dataclass(frozen=True)
class EncoderOutput:
    """One embedding: the pooled and flattened feature map of one stage.

    In a token model, such as a ViT, the prefix tokens are dropped, and each token is
    layer-normalized before pooling.
    """

    name: str
    stage: int = -1
    """The index of a CNN's stage, or of a token model's block. Negative values count from the
    last one. The last block's output precedes the model's final normalization."""
    grid_shape: tuple[int, int] = (1, 1)
    """The height and width after `mean` pooling. Values above 1 preserve the page's layout."""
    pooling: Literal["mean", "raw_mean", "std", "pooler"] = "mean"
    """`raw_mean` skips the tokens' normalization. `std` is the standard deviation over all
    positions. `pooler` is the model's own pooled output, which ignores `stage`."""

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "EncoderOutput":
        """Restore the result of `to_json`."""
        return cls(values["name"], values["stage"], tuple(values["grid_shape"]), values["pooling"])

    def to_json(self) -> dict[str, Any]:
        """Return the fields under their keys in model files and cache keys."""
        return {
            "name": self.name,
            "stage": self.stage,
            "grid_shape": list(self.grid_shape),
            "pooling": self.pooling,
        }


@dataclass(frozen=True)
class EncoderConfig:
    """Everything that determines an encoder's embeddings."""

    model: str
    """A Hugging Face Hub name or a local directory."""
    outputs: tuple[EncoderOutput, ...]
    image_size: int = DEFAULT_IMAGE_SIZE
    precision: Literal["float32", "mixed"] = "float32"
    """`mixed` enables autocast on a CPU and returns float16. A GPU uses autocast in both modes."""

    def compute_cache_key(self) -> str:
        """Return a digest of this config, with the model's file contents in place of its name."""
        key = {
            "version": _CACHE_VERSION,
            "weights": hash_model_files(self.model),
            "image_size": self.image_size,
            "precision": self.precision,
            "outputs": {output.name: output.to_json() for output in self.outputs},
        }
        return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]


class Encoder(Protocol):
    """A frozen network. It is picklable with its weights, so workers need no model files."""

    @property
    def config(self) -> EncoderConfig:
        """The config that the encoder was created from."""

    def encode(self, images: NDArray[np.uint8]) -> dict[str, NDArray[np.floating]]:
        """Return an array [batch, embedding_dim] for each name in `config.outputs`.

        `images` is grayscale, [batch, size, size], or RGB, [batch, size, size, 3]. It is resized
        to `config.image_size`.
        """


def create_encoder(config: EncoderConfig) -> Encoder:
    """Load the encoder of `config`. Raises `InputError` if the model cannot be an encoder."""
    # Imported on demand, so that reading cached embeddings does not need torch.
    from ticrl.models.encoder_network import EncoderNetwork, TorchEncoder

    return TorchEncoder(config, EncoderNetwork.load(config))


def get_default_encoder_config(
    model: str, image_size: int | None = None, *, prefix: str
) -> EncoderConfig:
    """Return the embeddings of `model` that classify pages best. Only its config files are read.

    A CNN has one output, named `prefix`. A token model has four, named `prefix` with the suffixes
    `_pooler`, `_mean`, `_grid` and `_std`. `image_size` defaults to 128 for a CNN, and to the
    native size for a token model or a model with a fixed input size.
    """
    config = read_model_config(model)
    has_tokens = is_token_model(config)
    if has_tokens or config.get("pretrained_cfg", {}).get("fixed_input_size"):
        image_size = image_size or read_image_size(model) or DEFAULT_IMAGE_SIZE
    outputs: tuple[EncoderOutput, ...] = (EncoderOutput(prefix, -2, (2, 2)),)
    if has_tokens:
        # Blocks 11 and 9 of 12. The last block is specialized to the pretraining objective.
        late_stage, middle_stage = (-1 - round(_get_depth(config) * i / 12) for i in (1, 3))
        outputs = (
            EncoderOutput(f"{prefix}_pooler", pooling="pooler"),
            EncoderOutput(f"{prefix}_mean", late_stage),
            EncoderOutput(f"{prefix}_grid", middle_stage, (2, 1)),
            EncoderOutput(f"{prefix}_std", middle_stage, pooling="std"),
        )
    return EncoderConfig(model, outputs, image_size or _CNN_IMAGE_SIZE, "mixed")


def is_token_model(config: dict[str, Any]) -> bool:
    """Return whether a parsed `config.json` describes equal blocks on one sequence of patches.

    Hierarchical transformers, such as Swin, have stages, and are treated as CNNs.
    """
    if is_timm_config(config):
        return bool(_TIMM_TOKEN_MODEL_PATTERN.match(config["architecture"]))
    has_stages = {"depths", "hidden_sizes"} & config.get("vision_config", config).keys()
    return not has_stages and bool({"vision_config", "num_hidden_layers"} & config.keys())


def _get_depth(config: dict[str, Any]) -> int:
    """Return the block count of a token model."""
    if not is_timm_config(config):
        return int(config.get("vision_config", config).get("num_hidden_layers", _BASE_DEPTH))
    depths = (depth for size, depth in _TIMM_DEPTHS.items() if size in config["architecture"])
    return int(config.get("model_args", {}).get("depth", next(depths, _BASE_DEPTH)))
