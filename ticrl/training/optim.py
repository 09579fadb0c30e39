"""The optimizers, AdamW and Muon, and their parameter groups."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ticrl.models.device import create_autocast, is_cpu_float32
from ticrl.models.head import get_classifier_head
from ticrl.training.config import TrainingConfig

# The parameter group's key for its factor on the learning rate. Checkpoints contain it.
_LR_FACTOR_KEY = "factor"
# Muon's learning rate and weight decay, relative to those of the `TrainingConfig`.
_MUON_LR_FACTOR, _MUON_WEIGHT_DECAY_FACTOR = 1.5, 10
_MUON_MOMENTUM = 0.95
# The RMS of AdamW's updates. Muon's are scaled to it, so that both take the same learning rates.
_ADAMW_UPDATE_RMS = 0.2
# A quintic that drives the singular values toward 1 in five steps (Jordan et al., 2024).
_LINEAR_COEFFICIENT, _CUBIC_COEFFICIENT, _QUINTIC_COEFFICIENT = 3.4445, -4.775, 2.0315
_NEWTON_SCHULZ_STEPS = 5


class ModelOptimizer:
    """The optimizers that `config` specifies for `model`, with gradient clipping.

    AdamW also updates `extra_parameters`, such as those of the distillation projection.
    """

    def __init__(
        self, model: nn.Module, config: TrainingConfig, extra_parameters: Sequence[Tensor] = ()
    ) -> None:
        self._parameters = [*model.parameters(), *extra_parameters]
        self._max_gradient_norm = config.max_gradient_norm
        kernels = _get_hidden_kernels(model) if config.optimizer == "muon" else []
        groups = _create_parameter_groups(model, config, excluded=set(kernels))
        if extra_parameters:
            extra_group = {"weight_decay": config.weight_decay, _LR_FACTOR_KEY: config.head_factor}
            groups.append({"params": list(extra_parameters), **extra_group})
        self._optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, fused=True)]
        if kernels:
            weight_decay = _MUON_WEIGHT_DECAY_FACTOR * config.weight_decay
            self._optimizers.append(Muon(kernels, _MUON_LR_FACTOR, weight_decay))

    def step(self, learning_rate: Tensor) -> None:
        """Update the parameters, and clear their gradients.

        `learning_rate` is a scalar tensor, so that it can vary between replays of a CUDA graph.
        """
        is_capturing = learning_rate.is_cuda and torch.cuda.is_current_stream_capturing()
        if self._max_gradient_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._max_gradient_norm)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group.update(lr=learning_rate * group[_LR_FACTOR_KEY], capturable=is_capturing)
            optimizer.step()
            optimizer.zero_grad()

    def state_dict(self) -> list[dict[str, Any]]:
        """Return the state dict of AdamW, followed by that of Muon if it is used."""
        return [optimizer.state_dict() for optimizer in self._optimizers]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        """Restore the result of `state_dict`."""
        for optimizer, state in zip(self._optimizers, states, strict=True):
            optimizer.load_state_dict(state)
            for parameter, moments in optimizer.state.items():
                # Fused AdamW requires each moment to have the strides of its parameter.
                for name in moments.keys() - {"step"}:
                    moments[name] = torch.empty_like(parameter).copy_(moments[name])


def _create_parameter_groups(
    model: nn.Module, config: TrainingConfig, excluded: set[Tensor]
) -> list[dict[str, Any]]:
    """Group the parameters by weight decay and learning-rate factor, in order of appearance.

    A checkpoint identifies a parameter by its index in these groups, so the order is persisted.
    `timm.optim` orders its groups differently, and has no factor for the head alone.
    """
    head = set(get_classifier_head(model).parameters()) if config.head_factor != 1 else set()
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for parameter in model.parameters():
        if parameter in excluded:
            continue
        weight_decay = config.weight_decay if parameter.ndim > 1 else 0.0
        lr_factor = config.head_factor if parameter in head else 1.0
        group = {"params": [], "weight_decay": weight_decay, _LR_FACTOR_KEY: lr_factor}
        groups.setdefault((weight_decay, lr_factor), group)["params"].append(parameter)
    return list(groups.values())


def _get_hidden_kernels(model: nn.Module) -> list[Tensor]:
    """Return the kernels of the ungrouped convolutions, except the stem and the head."""
    head = get_classifier_head(model)
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)][1:]
    return [layer.weight for layer in layers if layer.groups == 1 and layer is not head]


class Muon(torch.optim.Optimizer):
    """Muon for convolution kernels: Nesterov momentum, with each update orthogonalized.

    `timm.optim.Muon` always iterates in bfloat16, which an AVX2 CPU emulates: it makes a training
    step of `cnn-small` about 30% slower. It also uses other state keys than the checkpoints do.
    `torch.optim.Muon` has the same dtype, and accepts only matrices.
    """

    def __init__(self, kernels: Iterable[Tensor], lr_factor: float, weight_decay: float) -> None:
        defaults = {"lr": 0.0, _LR_FACTOR_KEY: lr_factor, "weight_decay": weight_decay}
        super().__init__(kernels, defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        learning_rate = torch.as_tensor(group["lr"])
        decay_factor = 1 - learning_rate * group["weight_decay"]
        for kernel in group["params"]:
            if kernel.grad is None:
                continue
            state = self.state[kernel]
            if not state:
                state["exp_avg"] = torch.zeros_like(kernel)
            momentum = state["exp_avg"].lerp_(kernel.grad, 1 - _MUON_MOMENTUM)
            # Kernels are stored channels-last, so this permutation flattens without a copy.
            nesterov = kernel.grad.lerp(momentum, _MUON_MOMENTUM).permute(0, 2, 3, 1)
            matrix = nesterov.flatten(1)
            update = orthogonalize_matrix(matrix).view(nesterov.shape).permute(0, 3, 1, 2)
            scale = _ADAMW_UPDATE_RMS * max(matrix.shape) ** 0.5
            kernel.mul_(decay_factor).addcmul_(update, learning_rate, value=-scale)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` close to 1, by Newton-Schulz iteration."""
    matrix = matrix / (matrix.norm() + 1e-7)
    with create_autocast(matrix.device):
        if is_cpu_float32(matrix) and 2 * len(matrix) < matrix.shape[1]:
            return _compose_newton_schulz_steps(matrix @ matrix.T) @ matrix
        for _ in range(_NEWTON_SCHULZ_STEPS):
            higher_terms = _compute_higher_terms(matrix @ matrix.T)
            matrix = torch.addmm(matrix, higher_terms, matrix, beta=_LINEAR_COEFFICIENT)
    return matrix


def _compose_newton_schulz_steps(gram: Tensor) -> Tensor:
    """Return the product of all steps as one square matrix, from the Gram matrix alone.

    This takes fewer operations for a wide matrix, but is numerically unstable in bfloat16.
    """
    linear_term = _LINEAR_COEFFICIENT * torch.eye(len(gram))
    product = polynomial = _compute_higher_terms(gram) + linear_term
    for _ in range(_NEWTON_SCHULZ_STEPS - 1):
        gram = polynomial @ gram @ polynomial
        polynomial = _compute_higher_terms(gram) + linear_term
        product = polynomial @ product
    return product


def _compute_higher_terms(gram: Tensor) -> Tensor:
    return torch.addmm(gram, gram, gram, beta=_CUBIC_COEFFICIENT, alpha=_QUINTIC_COEFFICIENT)
