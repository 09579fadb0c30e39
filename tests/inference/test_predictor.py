"""Prediction with a saved ResNet, locally and into a resumable output directory."""

import hashlib
import json
import shutil
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
import torch

import ticrl
from ticrl.inference.model_file import load_model
from ticrl.models.factory import create_model, load_model_spec
from ticrl.models.hub import DEFAULT_MODEL
from ticrl.storage.tables import read_table
from ticrl.training.classifier import Classifier
from ticrl.workflows.predict import predict_distributed

pytestmark = pytest.mark.slow


class InProcessRay(nullcontext):
    """Replaces `RayContext` and the Ray Data job. The job stops after `max_parts` parts."""

    def __init__(self):
        super().__init__()
        self.max_parts, self.completed_parts = None, []

    def plan_pool(self, task_count):
        return None

    def predict_on_ray(self, predictor, parts, pool):
        for index, files in parts.items():
            if index == self.max_parts:
                raise InterruptedError
            self.completed_parts.append(index)
            yield index, predictor.predict_files(files)


@pytest.fixture
def ray_stub(monkeypatch):
    stub = InProcessRay()
    monkeypatch.setattr("ticrl.distributed.batch_jobs.predict_on_ray", stub.predict_on_ray)
    monkeypatch.setattr("ticrl.workflows.predict._FILES_PER_PART", 4)
    return stub


@pytest.fixture(scope="module")
def classifier():
    spec = load_model_spec(DEFAULT_MODEL, 48, 3)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return Classifier(create_model(spec), spec.architecture, list("abc"), 48, 224, 1.0)


@pytest.fixture(scope="module")
def model_file(classifier, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    path.write_bytes(classifier.to_bytes())
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for index, image in enumerate(np.random.default_rng(0).integers(256, size=(10, 32, 32))):
        cv2.imwrite(str(directory / f"{index}.png"), image.astype(np.uint8))
    return directory


def read_predict_step(out):
    return json.loads((out / "run.json").read_text())["steps"]["predict"]


def start_job(model_file, data, out, ray_stub, *, has_file_digest):
    """Leave a job with one finished part. Without `has_file_digest`, it is in format 1."""
    ray_stub.max_parts = 1
    with pytest.raises(InterruptedError):
        predict_distributed(model_file, [data], out, ray_stub)
    ray_stub.max_parts = None
    if not has_file_digest:
        manifest = json.loads((out / "run.json").read_text())
        del manifest["steps"]["predict"]["model_file"]
        del manifest["steps"]["predict"]["top_k"], manifest["steps"]["predict"]["target_precision"]
        (part,) = out.glob("*/predictions-0.csv")
        read_table(part).drop(columns=["status", "top_label"]).to_csv(part, index=False)
        manifest["steps"]["predict"]["model"] = "0123456789abcdef"
        (out / "run.json").write_text(json.dumps(manifest))


def test_loaded_classifier_reproduces_probabilities(classifier, model_file):
    images = np.random.default_rng(0).integers(256, size=(4, 224, 224), dtype=np.uint8)
    actual = load_model(model_file).predict_proba(images)
    np.testing.assert_allclose(actual, classifier.predict_proba(images), atol=1e-5)


def test_local_predict_does_not_import_ray(model_file, data):
    code = "import sys, ticrl; print(len(ticrl.predict(*sys.argv[1:])), 'ray' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, model_file, data / "0.png"])
    assert output.strip() == b"1 False"


@pytest.mark.parametrize("has_file_digest", [True, False])
def test_interrupted_job_resumes(model_file, data, tmp_path, ray_stub, has_file_digest):
    out = tmp_path / "out"
    start_job(model_file, data, out, ray_stub, has_file_digest=has_file_digest)

    moved_model = shutil.copy(model_file, tmp_path / "moved.safetensors")
    for _ in range(2):
        predict_distributed(moved_model, [data], out, ray_stub)

    assert ray_stub.completed_parts == [0, 1, 2]
    actual, expected = read_table(out / "predictions.csv"), ticrl.predict(model_file, data)
    pd.testing.assert_frame_equal(actual, expected, atol=2e-4, check_dtype=False)
    file_digest = hashlib.sha256(model_file.read_bytes()).hexdigest()[:16]
    assert read_predict_step(out)["model_file"] == file_digest


@pytest.mark.parametrize("has_file_digest", [True, False])
def test_interrupted_job_rejects_other_columns(
    model_file, data, tmp_path, ray_stub, has_file_digest
):
    start_job(model_file, data, tmp_path / "out", ray_stub, has_file_digest=has_file_digest)
    with pytest.raises(ticrl.InputError, match="top_k was None"):
        predict_distributed(model_file, [data], tmp_path / "out", ray_stub, top_k=2)


@pytest.mark.parametrize("has_file_digest", [True, False])
@pytest.mark.parametrize("changes", [{"inverse_temperature": 3.0}, {"classes": list("xyz")}])
def test_interrupted_job_rejects_another_model_and_keeps_its_parts(
    classifier, model_file, data, tmp_path, ray_stub, has_file_digest, changes
):
    out, other_model = tmp_path / "out", tmp_path / "other.safetensors"
    other_model.write_bytes(replace(classifier, **changes).to_bytes())
    start_job(model_file, data, out, ray_stub, has_file_digest=has_file_digest)
    step = read_predict_step(out)

    with pytest.raises(ticrl.InputError, match="model"):
        predict_distributed(other_model, [data], out, ray_stub)

    assert read_predict_step(out) == step
    predict_distributed(model_file, [data], out, ray_stub)
    assert ray_stub.completed_parts == [0, 1, 2]
