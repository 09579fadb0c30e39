"""The teacher as a torch module: frozen encoders, followed by the kernel probe."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ticrl.models.encoder_network import EncoderNetwork
from ticrl.models.encoders import EncoderConfig
from ticrl.models.inputs import resize_in_graph
from ticrl.models.spec import ModelSpec, add_key_prefix, select_key_prefix
from ticrl.scoring.kernel_probe import KernelProbe

_PROBE_PREFIX, _ENCODER_PREFIX = "probe.", "encoder.{}."


class TeacherModel(nn.Module):
    """Maps grayscale or RGB pages of any size to the logits of `KernelProbe.compute_logits`."""

    mean: Tensor
    scale: Tensor
    landmarks: Tensor
    coefficients: Tensor
    bias: Tensor

    def __init__(self, encoders: Sequence[EncoderNetwork], probe: KernelProbe) -> None:
        super().__init__()
        self.encoders: Any = nn.ModuleList(encoders)
        self._embedding_names = probe.embedding_names
        for name, array in probe.to_arrays().items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32))

    @classmethod
    def create(cls, encoder_configs: Sequence[EncoderConfig], probe: KernelProbe) -> "TeacherModel":
        """Load those encoders of `encoder_configs` that have an input of `probe`."""
        encoders = [
            EncoderNetwork.load(config)
            for config in encoder_configs
            if any(output.name in probe.embedding_names for output in config.outputs)
        ]
        return cls(encoders, probe)

    @classmethod
    def from_spec(cls, spec: ModelSpec) -> "TeacherModel":
        """Restore the result of `to_spec`, without network access or model files."""
        encoders = [
            EncoderNetwork.from_spec(
                ModelSpec(architecture, select_key_prefix(spec.weights, _ENCODER_PREFIX.format(i)))
            )
            for i, architecture in enumerate(spec.architecture["encoders"])
        ]
        arrays = select_key_prefix(spec.weights, _PROBE_PREFIX)
        return cls(encoders, KernelProbe.from_arrays(spec.architecture["embedding_names"], arrays))

    def to_spec(self) -> ModelSpec:
        """Return the architectures and the weights of the encoders and the probe."""
        specs = [encoder.to_spec() for encoder in self.encoders]
        arrays: Mapping[str, NDArray[Any]] = {
            name: tensor.numpy(force=True) for name, tensor in self.named_buffers(recurse=False)
        }
        weights = add_key_prefix(arrays, _PROBE_PREFIX)
        for index, spec in enumerate(specs):
            weights |= add_key_prefix(spec.weights, _ENCODER_PREFIX.format(index))
        architecture = {
            "encoders": [spec.architecture for spec in specs],
            "embedding_names": list(self._embedding_names),
        }
        return ModelSpec(architecture, weights)

    @property
    def novelty_embedding_names(self) -> list[str]:
        """The inputs of `NoveltyDetector`: a token model's pooler and mean, or a CNN's output."""
        names = [name for name in self._embedding_names if name.endswith(("_pooler", "_mean"))]
        return names or [self._embedding_names[0]]

    def forward(self, pages: Tensor, *, with_features: bool = False) -> Tensor:
        """Return the logits. `with_features` appends those of `novelty_embedding_names`."""
        embeddings: dict[str, Tensor] = {}
        for encoder in self.encoders:
            embeddings |= encoder(resize_in_graph(pages, encoder.image_size))
        inputs = torch.cat([embeddings[name] for name in self._embedding_names], 1)
        normalized = nn.functional.normalize((inputs - self.mean) * self.scale, dim=1)
        logits = torch.exp(normalized @ self.landmarks.T - 1) @ self.coefficients + self.bias
        if with_features:
            return torch.cat([logits, *(embeddings[n] for n in self.novelty_embedding_names)], 1)
        return logits
