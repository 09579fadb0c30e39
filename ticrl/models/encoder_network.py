"""Pool the feature maps of a timm or transformers backbone into embeddings."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ticrl.data.transforms import resize_images
from ticrl.errors import InputError
from ticrl.models.device import create_autocast, get_default_device
from ticrl.models.encoders import EncoderConfig, EncoderOutput, is_token_model
from ticrl.models.hub import is_timm_config, read_model_config
from ticrl.models.inputs import RgbNormalize
from ticrl.models.spec import Architecture, ModelSpec

# A CPU batch is small enough for its activations to stay in the CPU cache.
_BATCH_SIZES = {"cpu": 16, "cuda": 256}
_TOKEN_MODEL_BATCH_SIZES = {"cpu": 8, "cuda": 64}


class EncoderNetwork(nn.Module):
    """Maps grayscale or RGB images of size `image_size` to float32 embeddings by name.

    `backbone` maps normalized images to (NCHW feature map by stage, pooled output or None).
    """

    def __init__(self, architecture: Architecture, backbone: nn.Module) -> None:
        super().__init__()
        self.architecture, self.backbone = architecture, backbone
        self.image_size: int = architecture["image_size"]
        self.has_tokens: bool = architecture["has_tokens"]
        self._normalize = RgbNormalize(architecture["input"])
        self._outputs = [EncoderOutput.from_json(output) for output in architecture["outputs"]]
        self.eval()

    @classmethod
    def load(cls, config: EncoderConfig) -> "EncoderNetwork":
        """Load the pretrained `config.model`. The global RNG state is preserved."""
        model_config = read_model_config(config.model)
        architecture: Architecture = {
            "library": "timm" if is_timm_config(model_config) else "transformers",
            "image_size": config.image_size,
            "has_tokens": is_token_model(model_config),
            "outputs": [output.to_json() for output in config.outputs],
            "stages": sorted({each.stage for each in config.outputs if each.pooling != "pooler"}),
            "has_pooler": any(output.pooling == "pooler" for output in config.outputs),
        }
        builder = _import_builder(architecture["library"])
        try:
            with torch.random.fork_rng([]), torch.no_grad():
                network = cls(*builder.load_backbone(config.model, architecture))
                network(torch.zeros(1, config.image_size, config.image_size))
        except InputError:
            raise
        except (
            AssertionError,
            AttributeError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise InputError(
                f"Model {config.model} cannot be used as measurer.backbone at "
                f"image_size={config.image_size}: {' '.join(str(error).splitlines()[:1])}"
            ) from error
        return network

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> "EncoderNetwork":
        """Restore the result of `to_spec`, without network access or model files."""
        weights = {name: torch.tensor(array) for name, array in spec.weights.items()}
        builder = _import_builder(spec.architecture["library"])
        try:
            with torch.random.fork_rng([]):
                return cls(spec.architecture, builder.build_backbone(spec.architecture, weights))
        except RuntimeError as error:
            raise InputError(f"The weights do not match the encoder: {error}") from None

    def to_spec(self) -> ModelSpec:
        """Return the architecture and the weights."""
        weights = self.backbone.get_submodule("network").state_dict()
        arrays = {name: tensor.numpy(force=True) for name, tensor in weights.items()}
        return ModelSpec(self.architecture, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        # The hooks with which transformers captures hidden states cannot be pickled.
        return self.from_spec, (self.to_spec(),)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        feature_maps, pooled = self.backbone(self._normalize(images))
        return {
            output.name: pooled.float().flatten(1)
            if output.pooling == "pooler"
            else self._pool_map(self._normalize_map(feature_maps[output.stage], output), output)
            for output in self._outputs
        }

    def _normalize_map(self, feature_map: Tensor, output: EncoderOutput) -> Tensor:
        """Convert to float32, and layer-normalize each token of a token model."""
        if feature_map.ndim != 4 or feature_map.shape[2] != feature_map.shape[3]:
            raise ValueError(f"expected a square feature map, got shape {tuple(feature_map.shape)}")
        if not self.has_tokens or output.pooling == "raw_mean":
            return feature_map.float()
        tokens = feature_map.permute(0, 2, 3, 1).float()
        return nn.functional.layer_norm(tokens, tokens.shape[-1:]).permute(0, 3, 1, 2)

    def _pool_map(self, feature_map: Tensor, output: EncoderOutput) -> Tensor:
        if output.pooling == "std":
            return feature_map.permute(0, 2, 3, 1).flatten(1, 2).std(1)
        grid = nn.functional.adaptive_avg_pool2d(feature_map, output.grid_shape)
        # The channel is the last axis of a token model, and the first axis of a CNN.
        return (grid.permute(0, 2, 3, 1) if self.has_tokens else grid).flatten(1)


@dataclass(frozen=True)
class TorchEncoder:
    """An `Encoder` that runs `network` on the default device."""

    config: EncoderConfig
    network: EncoderNetwork

    def encode(self, images: NDArray[np.uint8]) -> dict[str, NDArray[np.floating]]:
        """Return an array [batch, embedding_dim] for each name in `config.outputs`."""
        device = get_default_device()
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        inputs = torch.tensor(resize_images(images, self.config.image_size), device=device)
        batch_sizes = _TOKEN_MODEL_BATCH_SIZES if self.network.has_tokens else _BATCH_SIZES
        is_mixed = self.config.precision == "mixed"
        # Autocast reuses a cast weight only if it requires gradients, and not in inference mode.
        with torch.no_grad(), create_autocast(device, enabled=is_mixed or device.type == "cuda"):
            batches = list(map(self._encode_batch, inputs.split(batch_sizes[device.type])))
        dtype = torch.float16 if is_mixed else torch.float32
        return {
            name: torch.cat([batch[name] for batch in batches]).to(dtype).cpu().numpy()
            for name in batches[0]
        }

    def _encode_batch(self, images: Tensor) -> dict[str, Tensor]:
        # For a batch of one, torch uses another CPU convolution kernel, which rounds differently.
        # Duplicating the image keeps a cached embedding independent of its batch.
        inputs = torch.cat([images, images]) if len(images) == 1 else images
        return {name: rows[: len(images)] for name, rows in self.network(inputs).items()}


def _import_builder(library: str) -> ModuleType:
    """Import on demand, because each library takes seconds."""
    if library == "timm":
        from ticrl.models import timm_models

        return timm_models
    from ticrl.models import hf_backbone

    return hf_backbone
