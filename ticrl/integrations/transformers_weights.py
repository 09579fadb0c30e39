"""Load the weights that `save_pretrained` wrote into an existing model, in place.

`save_pretrained` converts the weights to the names and layout of the Hub, and `from_pretrained`
converts them back. `Trainer` loads a checkpoint without that conversion, and only logs a warning.
"""

import copy
from pathlib import Path
from typing import Any, cast

from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from ticrl.errors import InputError


def load_converted_weights(model: PreTrainedModel, checkpoint_directory: Path) -> None:
    """Copy the weights into `model`'s tensors. Raise `InputError` if any tensor gets no value."""
    saved = {
        name: tensor
        for path in checkpoint_directory.glob("model*.safetensors")
        for name, tensor in load_file(path).items()
    }
    conversions = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)
    # The conversion replaces parameters, which would detach them from the optimizer and from DDP.
    # `from_pretrained` is no alternative, because a subclass may have constructor arguments.
    converted = _copy_module_tree(model)
    loading_info, _ = convert_and_load_state_dict_in_model(
        converted, saved, LoadStateDictConfig(weight_mapping=cast(Any, conversions))
    )
    tensors = model.state_dict(keep_vars=True)
    missing = loading_info.missing_keys | {name for name, *_ in loading_info.mismatched_keys}
    missing -= set(model._keys_to_ignore_on_save or ())
    # A tied weight is saved under only one of its names.
    loaded_ids = {id(tensor) for name, tensor in tensors.items() if name not in missing}
    if unloaded := sorted(name for name in missing if id(tensors[name]) not in loaded_ids):
        raise InputError(
            f"Checkpoint {checkpoint_directory} has no matching weights for {len(unloaded)} of the "
            f"model's {len(tensors)} tensors, starting with {unloaded[0]}."
        )
    model.load_state_dict(converted.state_dict())


def _copy_module_tree[Module: nn.Module](module: Module) -> Module:
    """Return new module objects that share the tensors of `module`."""
    result = copy.copy(module)
    result._parameters, result._buffers = dict(module._parameters), dict(module._buffers)
    result._modules = {
        name: None if child is None else _copy_module_tree(child)
        for name, child in module._modules.items()
    }
    return result
