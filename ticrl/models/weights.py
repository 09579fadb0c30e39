"""Validate the weight files of a pretrained model."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError

from safetensors import SafetensorError

from ticrl.console import log_message
from ticrl.errors import InputError
from ticrl.models.hub import WEIGHT_FILES, list_weight_files, resolve_model_directory

_WEIGHT_FILE_PATTERN = re.compile(
    r"\.(safetensors|bin|pth?|ckpt|h5|keras|msgpack|npz|onnx|gguf|pkl)(\.|$)", re.IGNORECASE
)
# A checkpoint of the same backbone under another head may lack these.
_OPTIONAL_KEY_PATTERN = re.compile(r"(^|\.)(pooler|fc_norm|mask_token|num_batches_tracked)(\.|$)")
_MAX_MISSING_FRACTION = 0.1


def has_weight_files(name: str) -> bool:
    """Return whether model `name` has weights. Raises `InputError` if they are misnamed."""
    directory = resolve_model_directory(name)
    if list_weight_files(directory):
        return True
    files = (file for file in directory.rglob("*") if file.name != "training_args.bin")
    if candidates := sorted(file for file in files if _WEIGHT_FILE_PATTERN.search(file.name)):
        raise InputError(
            f"Model directory {name} has {candidates[0].relative_to(directory)}, but the weights "
            f"must be in {' or '.join(WEIGHT_FILES)}, or in a complete set of shards with their "
            "index. Rename or convert the file, or add the missing shards."
        )
    return False


def require_weight_files(name: str) -> Path:
    """Return the directory of model `name`. Raises `InputError` if it has no weights."""
    if not has_weight_files(name):
        raise InputError(f"Model directory {name} has no {WEIGHT_FILES[0]}.")
    return resolve_model_directory(name)


def validate_loaded_weights(
    name: str, tensor_count: int, unloaded_keys: Collection[str], *, frozen: bool
) -> None:
    """Raise `InputError` if the checkpoint of model `name` left too many tensors uninitialized.

    Training can learn up to 10% of the backbone's `tensor_count` tensors, which is logged. A
    `frozen` model needs all of them.
    """
    missing_keys = sorted(key for key in unloaded_keys if not _OPTIONAL_KEY_PATTERN.search(key))
    if not missing_keys:
        return
    summary = (
        f"The weight files of {name} lack {len(missing_keys)} of the model's {tensor_count} "
        f"tensors, such as {missing_keys[0]}."
    )
    if frozen or len(missing_keys) > _MAX_MISSING_FRACTION * tensor_count:
        raise InputError(f"{summary} The checkpoint does not match its config.json.")
    log_message(f"{summary} Missing tensors are randomly initialized.")


@contextmanager
def wrap_weight_errors(name: str) -> Iterator[None]:
    """Convert a failure to deserialize the weights of model `name` to an `InputError`."""
    try:
        yield
    except Exception as error:
        # timm wraps the original error.
        if not isinstance(error.__cause__ or error, SafetensorError | UnpicklingError | EOFError):
            raise
        raise InputError(
            f"The weight files of {name} are corrupt or contain objects other than tensors. A git "
            "clone without git-lfs contains only pointer files."
        ) from None
