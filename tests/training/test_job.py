import numpy as np
import pytest

from tests.training.jobs import IMAGES, LABELS, create_inputs, create_job, run_job
from ticrl import InputError
from ticrl.inference.model_file import load_model
from ticrl.models.factory import create_model, load_model_spec
from ticrl.training.metrics import FitResult


def test_test_split_is_read_only_by_the_final_evaluation():
    job = create_job(epochs=8)
    trainer = run_job(job, page_count=120)
    _, predictions, result = job.evaluate_test_split(trainer, create_inputs(job))
    assert result.test_accuracy == (predictions == LABELS[120:]).mean() > 0.9
    assert FitResult.from_dict(result.to_dict() | {"format_version": 1}) == result


@pytest.mark.parametrize(
    "model", ["cnn-small", pytest.param("timm/resnet18.tv_in1k", marks=pytest.mark.slow)]
)
def test_saved_classifier_predicts_the_same_without_pretrained_files(model, tmp_path, monkeypatch):
    job = create_job(model=model, epochs=0.5)
    classifier = job.evaluate_test_split(run_job(job), create_inputs(job))[0]
    (tmp_path / "model").write_bytes(classifier.to_bytes())
    if job.config.pretrained:
        for module in ("hub", "weights"):
            monkeypatch.setattr(f"ticrl.models.{module}.resolve_model_directory", None)
    loaded = load_model(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(IMAGES), classifier.predict_proba(IMAGES))


def test_divergence_error_names_the_learning_rate():
    with pytest.raises(InputError, match=r"classifier\.learning_rate"):
        run_job(create_job(learning_rate=1e30))


@pytest.mark.parametrize(("model", "expected_millions"), [("cnn", 1.35), ("cnn-small", 0.1)])
def test_builtin_cnns_have_their_documented_parameter_counts(model, expected_millions):
    parameters = create_model(load_model_spec(model, 224, 16)).parameters()
    parameter_count = sum(parameter.numel() for parameter in parameters)
    assert parameter_count / 1e6 == pytest.approx(expected_millions, abs=0.015)
