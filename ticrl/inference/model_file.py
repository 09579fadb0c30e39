"""Locate, hash and load a model file of any kind."""

import hashlib
import os

from ticrl.errors import InputError
from ticrl.inference.cascade import Cascade
from ticrl.storage import artifacts
from ticrl.storage.directory import Directory
from ticrl.storage.serialization import load_tensors
from ticrl.storage.uri import redact_uri
from ticrl.training.classifier import MODEL_FORMAT, Classifier


def locate_model_file(run: str | os.PathLike[str]) -> str:
    """Return the location of the model of `run`, a run directory or a model file."""
    if os.fspath(run).endswith(".safetensors"):
        return os.fspath(run)
    return (Directory(run) / artifacts.MODEL).location


def hash_model_file(run: str | os.PathLike[str]) -> str:
    """Hash the model file of `run`. For a URI, this reads the copy that `load_model` made."""
    with Directory(locate_model_file(run)).local.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def load_model(path: str | os.PathLike[str]) -> Classifier | Cascade:
    """Load the model file at `path`, a local path or a URI. The global RNG is preserved."""
    weights, header = load_tensors(path, MODEL_FORMAT)
    model_class = Cascade if "teacher" in header else Classifier
    try:
        return model_class.from_tensors(weights, header)
    except KeyError as error:
        raise InputError(f"Model file {redact_uri(path)} has no entry {error}.") from None
    except InputError as error:
        raise InputError(f"Cannot load {redact_uri(path)}. {error}") from None
