"""Locate a pretrained model's files, by Hugging Face Hub name or local directory."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ticrl.errors import InputError

DEFAULT_MODEL = "timm/resnet18.tv_in1k"
DEFAULT_ENCODER = "google/siglip-base-patch16-224"
_CONFIG_FILE = "config.json"
_MAX_TIMEOUT_SECONDS = 86_400
_METADATA_PATTERNS = ["*config.json", "*token*.json", "vocab.json", "merges.txt", "spiece.model"]
_SAFETENSORS_FILE = "model.safetensors"
# The .bin file, which is DiT's only format, is loaded with `weights_only` and so runs no code.
WEIGHT_FILES = (_SAFETENSORS_FILE, "pytorch_model.bin")


def resolve_model_directory(name: str) -> Path:
    """Return the local directory of model `name`. Download it only if it is not cached."""
    directory = Path(name).expanduser()
    if directory.is_dir():
        if not (directory / _CONFIG_FILE).is_file():
            raise InputError(f"Model directory {name} has no {_CONFIG_FILE}.")
        return directory

    if "/" not in name:
        raise InputError(
            f"Model {name!r} is not a directory, cnn or cnn-small. A Hugging Face Hub name has "
            "the owner, and for timm models also a tag, as in timm/resnet34.a1_in1k."
        )

    from huggingface_hub import try_to_load_from_cache

    try:
        cached_config = try_to_load_from_cache(name, _CONFIG_FILE)
        if isinstance(cached_config, str) and _is_snapshot_complete(Path(cached_config).parent):
            return Path(cached_config).parent
        return _download_model(name)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Model {name} is not a directory and could not be downloaded from the Hugging Face "
            f"Hub ({str(error).splitlines()[0]}). For offline use, run `ticrl cache fetch` first."
        ) from error


def read_model_config(name: str) -> dict[str, Any]:
    """Return the parsed `config.json` of the timm or transformers model `name`."""
    config = _read_json(resolve_model_directory(name) / _CONFIG_FILE)
    if not {"architecture", "model_type"} & config.keys():
        raise InputError(
            f"The {_CONFIG_FILE} of {name} has neither timm's `architecture` key nor the "
            "`model_type` key of transformers."
        )
    return config


def is_timm_config(config: dict[str, Any]) -> bool:
    """Return whether the parsed `config.json` describes a timm model."""
    return "architecture" in config


def has_image_processor(directory: Path) -> bool:
    """Return whether `directory` contains a transformers processor config."""
    return any(directory.glob("*processor_config.json"))


def list_weight_files(directory: Path) -> list[Path]:
    """Return the weight file or its shards, or an empty list if any of them is missing."""
    for name in WEIGHT_FILES:
        index_file = directory / f"{name}.index.json"
        shards = _read_json(index_file)["weight_map"].values() if index_file.is_file() else [name]
        files = sorted({directory / shard for shard in shards})
        if all(file.is_file() for file in files):
            return files
    return []


def hash_model_files(name: str) -> str:
    """Return a digest of the config, tokenizer and weight files of model `name`.

    The digest is cached, so files with an unchanged size, timestamps and inode are not read.
    """
    import numpy as np

    from ticrl.data.hashing import hash_content, hash_files
    from ticrl.data.readers.base import SourceFile
    from ticrl.storage.cache import get_cache_directory
    from ticrl.storage.shards import ShardStore

    directory = resolve_model_directory(name).absolute()
    metadata_files = {file for pattern in _METADATA_PATTERNS for file in directory.glob(pattern)}
    files = [*sorted(metadata_files), *list_weight_files(directory)]
    sources = [SourceFile(str(file)) for file in files]
    # These digests are cached by file signature, but truncated, so they serve only as the key.
    file_digests = hash_files(sources)
    keys = [hash_content(" ".join(str(file_digests[source]) for source in sources).encode())]
    store = ShardStore(get_cache_directory("model-digests"))
    if len(store.find_missing(keys)):
        digest = hashlib.sha256()
        for file in files:
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        store.add(keys, {"digest": np.frombuffer(digest.digest()[:8], np.uint8).reshape(1, -1)})
    return store.get_column("digest", keys)[:].tobytes().hex()


def read_image_size(name: str) -> int | None:
    """Return the input size in the config files of model `name`, or None if they have none."""
    config = read_model_config(name)
    if is_timm_config(config):
        size: int | None = config.get("pretrained_cfg", {}).get("input_size", [None])[-1]
        return size
    processor_config: dict[str, Any] = {}
    for file in sorted(resolve_model_directory(name).glob("*processor_config.json")):
        content = _read_json(file)
        processor_config |= content.get("image_processor", content)
    is_cropped = processor_config.get("do_center_crop", True)
    sizes = [
        processor_config.get("crop_size") if is_cropped else None,
        processor_config.get("size"),
        config.get("vision_config", config).get("image_size"),
    ]
    # A processor's size is an integer, or a mapping such as {"height": 224, "width": 224}.
    values = (
        each for size in sizes for each in (size.values() if isinstance(size, dict) else [size])
    )
    return next((value for value in values if isinstance(value, int)), None)


def _is_snapshot_complete(directory: Path) -> bool:
    """Detect partial downloads by other programs, such as weights without a processor config."""
    config = _read_json(directory / _CONFIG_FILE)
    needs_tokenizer = config.get("model_type") in ("layoutlmv3", "udop")
    has_preprocessing = has_image_processor(directory) and (
        not needs_tokenizer or any(directory.glob("tokenizer*"))
    )
    return bool(list_weight_files(directory)) and (is_timm_config(config) or has_preprocessing)


def _download_model(name: str) -> Path:
    """Download model `name`. In offline mode the Hub client returns the cached files."""
    from huggingface_hub import constants, hf_hub_download, snapshot_download

    # The HTTP client raises OverflowError for a timeout above 24 days, which users set for "none".
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    config_file = Path(hf_hub_download(name, _CONFIG_FILE))
    if is_timm_config(_read_json(config_file)):
        return Path(hf_hub_download(name, _SAFETENSORS_FILE)).parent
    snapshot_download(name, allow_patterns=_METADATA_PATTERNS)
    for weight_file in WEIGHT_FILES:
        pattern = weight_file.replace(".", "*.") + "*"
        directory = Path(snapshot_download(name, allow_patterns=pattern))
        if list_weight_files(directory):
            return directory
    raise OSError(f"the repository has no {' or '.join(WEIGHT_FILES)}")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None
