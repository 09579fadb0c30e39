"""Batched forward passes in evaluation mode."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ticrl.models.device import create_autocast
from ticrl.models.spec import ArraySource
from ticrl.training.data import to_device

# On a CPU, a batch is small enough for its activations to stay in the CPU cache.
_INPUT_ELEMENTS_PER_BATCH = {"cpu": 1 << 20, "cuda": 1 << 23}
# A text token costs as much as an image patch of 16 x 16 pixels.
_ELEMENTS_PER_TOKEN = 256
# The size of a ResNet-50. In larger models, activations grow with the root of the parameter count.
_BASE_PARAMETER_COUNT = 26_000_000


def compute_logits(
    model: nn.Module, inputs: ArraySource, tokens: ArraySource | None = None, *, exact: bool = False
) -> NDArray[np.float32]:
    """Put `model` in evaluation mode, and return its logits, of shape [samples, num_classes].

    `exact` disables mixed precision, so that a sample's logits barely depend on its batch.
    """
    device = next(model.parameters()).device
    batch_size = compute_batch_size(model, inputs, tokens, device.type)
    sources = [inputs] if tokens is None else [inputs, tokens]
    model.eval()
    with torch.inference_mode(), create_autocast(device, enabled=not exact):
        batches = [
            model(*(to_device(source[start : start + batch_size], device) for source in sources))
            for start in range(0, len(inputs), batch_size)
        ]
    return torch.cat(batches).float().cpu().numpy()


def compute_batch_size(
    model: nn.Module, inputs: ArraySource, tokens: ArraySource | None, device_type: str
) -> int:
    """Return a batch size at which the activations of any model need about the same memory."""
    element_count = math.prod(inputs[:1].shape[1:3])
    if tokens is not None:
        element_count += _ELEMENTS_PER_TOKEN * tokens[:1].shape[1]
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    model_factor = math.sqrt(max(1, parameter_count / _BASE_PARAMETER_COUNT))
    return max(1, int(_INPUT_ELEMENTS_PER_BATCH[device_type] / (element_count * model_factor)))
