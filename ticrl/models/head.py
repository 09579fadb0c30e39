"""Locate a classifier's head, and read its input features."""

from torch import Tensor, nn


def get_classifier_head(model: nn.Module) -> nn.Module:
    """Return the last linear or convolutional layer of `model`.

    Only timm's models have `get_classifier()`. It returns this same layer for most of them, but a
    tuple or a container for others, such as LeViT and CrossViT.
    """
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]


def compute_logits_and_features(model: nn.Module, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output of `model`, and the flattened input of its classifier head."""
    head_inputs: list[Tensor] = []
    # The hook is temporary, so that the model can be pickled and exported.
    head = get_classifier_head(model)
    with head.register_forward_pre_hook(lambda _, args: head_inputs.append(args[0])):
        logits = model(*inputs)
    return logits, head_inputs[-1].flatten(1)
