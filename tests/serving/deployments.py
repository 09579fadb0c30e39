"""A small model and uploads for the deployment tests."""

import io
import json

import numpy as np
import torch
from PIL import Image

from ticrl.models.factory import create_model, load_model_spec
from ticrl.training.classifier import Classifier

TOKEN = "0123456789abcdef"


def write_model(directory):
    """Write an untrained model whose confidence differs between pages, and return its path."""
    spec = load_model_spec("cnn-small", 48, 3)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        classifier = Classifier(create_model(spec), spec.architecture, list("abc"), 48, 224, 20.0)
    (path := directory / "model.safetensors").write_bytes(classifier.to_bytes())
    return path


def encode_pages(page_count, seed=0, file_format="TIFF"):
    """Return a file of noise pages that differ in brightness."""
    rng, buffer = np.random.default_rng(seed), io.BytesIO()
    first, *others = (
        Image.fromarray(rng.integers(rng.integers(32, 256), size=(64, 64), dtype=np.uint8))
        for _ in range(page_count)
    )
    first.save(buffer, file_format, append_images=others)
    return buffer.getvalue()


def predict_rows(predictor, file):
    return json.loads(predictor.predict(file).drop(columns="path").to_json(orient="records"))
