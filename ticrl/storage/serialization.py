"""Versioned, checksummed safetensors files, checkpoints and YAML. Nothing here uses pickle."""

import hashlib
import io
import json
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.nodes import MappingNode, ScalarNode
from safetensors import SafetensorError, safe_open

from ticrl.errors import InputError
from ticrl.storage.checksums import compute_checksum
from ticrl.storage.directory import Directory, download_to_cache
from ticrl.storage.uri import redact_uri

_METADATA_KEY, _CHECKSUM_KEY = "ticrl", "checksum_xxh3"

_MAX_YAML_BYTES, _MAX_YAML_DEPTH, _MAX_YAML_VALUES, _MAX_SCALAR_LENGTH = 2**17, 20, 20_000, 2048
_MAX_ERROR_LENGTH = 300


class CorruptFileError(InputError):
    """A tensor file is truncated or malformed, or does not match its checksum."""


@dataclass(frozen=True)
class TensorFormat:
    """The file type and format version that a safetensors header declares."""

    kind: str
    version: int


CHECKPOINT_FORMAT = TensorFormat("checkpoint", version=1)


def dump_tensors(
    arrays: Mapping[str, NDArray[Any]], file_format: TensorFormat, header: Mapping[str, Any]
) -> bytes:
    """Serialize `arrays`, the JSON `header` and their checksum. Equal inputs give equal bytes."""
    full_header = _build_header(file_format, header)
    full_header[_CHECKSUM_KEY] = _compute_content_checksum(arrays, full_header)
    return _serialize_tensors(arrays, full_header)


def hash_tensors(
    arrays: Mapping[str, NDArray[Any]], file_format: TensorFormat, header: Mapping[str, Any]
) -> str:
    """Return the SHA-256 hex digest of the file without its checksum, which `run.json` records."""
    content = _serialize_tensors(arrays, _build_header(file_format, header))
    return hashlib.sha256(content).hexdigest()


def load_tensors(
    location: str | os.PathLike[str], file_format: TensorFormat
) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """Return (arrays, header). Raise `InputError` unless the file is an intact `file_format`."""
    path, location = download_to_cache(location), redact_uri(location)
    if not path.is_file():
        raise InputError(f"There is no {file_format.kind} file at {location}.")
    return _read_tensors(path, location, file_format)


def is_valid_tensor_file(path: Path) -> bool:
    """Return whether `path` is a complete TiCRL tensor file that matches its checksum, if any."""
    try:
        return path.is_file() and "kind" in _read_tensors(path, str(path))[1]
    except CorruptFileError:
        return False


def _read_tensors(
    path: Path, name: str, file_format: TensorFormat | None = None
) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    try:
        # safetensors reports every failure to open a file as a missing file.
        path.open("rb").close()
        with safe_open(path, framework="numpy") as file:
            header = dict(json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}")))
            if file_format:
                _validate_format(header, name, file_format)
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or error}.") from error
    except (SafetensorError, ValueError, TypeError, KeyError) as error:
        raise CorruptFileError(f"{name} is not a valid safetensors file: {error}.") from error
    checksum = header.pop(_CHECKSUM_KEY, None)
    if checksum is not None and checksum != _compute_content_checksum(arrays, header):
        raise CorruptFileError(f"{name} is corrupt: its content does not match its checksum.")
    return arrays, header


def _validate_format(header: Mapping[str, Any], name: str, file_format: TensorFormat) -> None:
    if header.get("kind") != file_format.kind:
        raise InputError(f"{name} is not a TiCRL {file_format.kind}.")
    if (version := header["format_version"]) > file_format.version:
        raise InputError(
            f"{name} comes from a newer TiCRL (format_version {version}, expected at "
            f"most {file_format.version}). Upgrade to open it."
        )


def _build_header(file_format: TensorFormat, header: Mapping[str, Any]) -> dict[str, Any]:
    return {"kind": file_format.kind, "format_version": file_format.version, **header}


def _serialize_tensors(arrays: Mapping[str, NDArray[Any]], header: Mapping[str, Any]) -> bytes:
    # A single entry, because safetensors writes several in nondeterministic order.
    metadata = {_METADATA_KEY: json.dumps(header, sort_keys=True)}
    contiguous = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    return safetensors.numpy.save(contiguous, metadata)


def _compute_content_checksum(arrays: Mapping[str, NDArray[Any]], header: Mapping[str, Any]) -> str:
    """Cover the header, and each array's name, dtype, shape and values. This is a file format."""
    layout = {
        name: [values.dtype.name, values.shape, compute_checksum(values.ravel().view(np.uint8))]
        for name, values in arrays.items()
    }
    # The round trip converts integer keys to strings, which sort as they do after loading.
    description = json.loads(json.dumps([header, layout]))
    return compute_checksum(json.dumps(description, sort_keys=True).encode())


def save_checkpoint(directory: Directory, name: str, state: Any) -> None:
    """Write `state`, nested dicts and lists of arrays and JSON values, as one safetensors file."""
    arrays: dict[str, NDArray[Any]] = {}

    def encode_node(node: Any) -> Any:
        match node:
            case np.ndarray() | np.generic():
                arrays[key := str(len(arrays))] = np.asarray(node)
                return {"array": key}
            case dict():
                # Pairs, because JSON would convert an optimizer's integer keys to strings.
                return {"pairs": [[key, encode_node(value)] for key, value in node.items()]}
            case list() | tuple():
                return [encode_node(value) for value in node]
        return node

    header = {"state": encode_node(state)}
    directory.write_bytes(name, dump_tensors(arrays, CHECKPOINT_FORMAT, header))


def load_checkpoint(directory: Directory, name: str) -> Any | None:
    """Return the saved state, with tuples as lists, or None if the file does not exist."""
    if not directory.has_file(name):
        return None
    try:
        arrays, header = load_tensors(directory.local / name, CHECKPOINT_FORMAT)
    except CorruptFileError as error:
        raise CorruptFileError(f"{error} Delete {directory / name} to restart the step.") from error

    def decode_node(node: Any) -> Any:
        match node:
            case {"array": key}:
                return arrays[key]
            case {"pairs": pairs}:
                return {key: decode_node(value) for key, value in pairs}
            case list():
                return [decode_node(value) for value in node]
        return node

    return decode_node(header["state"])


def read_yaml(location: str | os.PathLike[str]) -> dict[Any, Any]:
    """Return the mapping in a YAML file. An empty file gives an empty dict."""
    name = redact_uri(location)
    try:
        with download_to_cache(location).open("rb") as stream:
            source = stream.read(_MAX_YAML_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    try:
        content = _load_yaml(source)
    except ValueError as error:
        raise InputError(f"{name} is not valid YAML: {error}") from None
    if not isinstance(content, dict | None):
        raise InputError(
            f"{name} must be a mapping of `name: value` lines, with a space after the colon."
        )
    return content or {}


def parse_yaml_value(text: str) -> Any:
    try:
        return _load_yaml(os.fsencode(text))
    except ValueError as error:
        value = reprlib.repr(text)
        raise InputError(f"{value} is not a valid YAML number, string or list: {error}") from None


def format_yaml(content: dict[str, Any]) -> str:
    stream = io.StringIO()
    _create_yaml().dump(content, stream)
    return stream.getvalue()


def _load_yaml(source: bytes) -> Any:
    """Parse `source` in bounded time and memory. Raise `ValueError` with a one-line reason."""
    if len(source) > _MAX_YAML_BYTES:
        raise ValueError(f"it is larger than {_MAX_YAML_BYTES:,} bytes.")
    yaml = _create_yaml()
    yaml.max_depth = _MAX_YAML_DEPTH
    yaml.composer.warn_double_anchors = False
    try:
        if (root := yaml.compose(source)) is None:
            return None
        _validate_expanded_size(root)
        return yaml.constructor.construct_document(root)
    except MaxDepthExceededError:
        raise ValueError(f"it is nested more than {_MAX_YAML_DEPTH} levels deep.") from None
    # For a malformed scalar, ruamel.yaml raises the built-in error of the failed conversion.
    except Exception as error:
        raise ValueError(" ".join(str(error).split())[:_MAX_ERROR_LENGTH]) from None


def _validate_expanded_size(root: Any) -> None:
    """Apply the limits to the node graph `root`, as if each alias were replaced by its target."""
    stack, value_count = [(root, 1)], 1
    while stack:
        node, depth = stack.pop()
        if depth > _MAX_YAML_DEPTH:
            raise ValueError(f"its aliases are nested more than {_MAX_YAML_DEPTH} levels deep.")
        if isinstance(node, ScalarNode):
            if len(node.value) > _MAX_SCALAR_LENGTH:
                raise ValueError(
                    f"the value on line {node.start_mark.line + 1} is longer than "
                    f"{_MAX_SCALAR_LENGTH:,} characters."
                )
            continue
        children = list(chain(*node.value)) if isinstance(node, MappingNode) else node.value
        if (value_count := value_count + len(children)) > _MAX_YAML_VALUES:
            raise ValueError(f"with aliases expanded, it has over {_MAX_YAML_VALUES:,} values.")
        stack += [(child, depth + 1) for child in children]


def _create_yaml() -> YAML:
    """YAML 1.2, in which `3e-4` is a float and `no` is a string."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    return yaml
