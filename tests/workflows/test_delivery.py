"""Workflows with the teacher, from files to predictions."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest

import ticrl
from tests.clusters import run_ticrl
from tests.models.tiny_models import save_dit, write_bar_dataset
from tests.samples import create_bar_images
from ticrl.curriculum.policy import Policy
from ticrl.curriculum.state import PolicyConfig
from ticrl.data.synthetic import generate_pages
from ticrl.inference.cascade import Cascade
from ticrl.inference.model_file import load_model
from ticrl.models.hub import DEFAULT_ENCODER, hash_model_files
from ticrl.workflows import fit_loop
from ticrl.workflows.context import RunContext, load_policy

pytestmark = pytest.mark.slow

FAST = {"measurer": {"quality": "fast", "image_size": 64}}
SHORT = FAST | {"epochs": 4, "image_size": 48, "classifier": {"rounds": 3, "batch_size": 16}}


def write_images(directory, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / f"class-{label}").mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(directory / f"class-{label}" / f"{index}.png"), image)
    return directory


@pytest.fixture(scope="module")
def tinted_pages(tmp_path_factory):
    """Class directories with 90 pages, whose classes differ only in tint."""
    rng = np.random.default_rng(0)
    gray = np.kron(rng.integers(60, 200, (90, 8, 8)), np.ones((8, 8)))
    labels = np.arange(90) % 3
    # BGR offsets that leave the luminance unchanged.
    tints = np.array([[0, -20, 39], [50, -10, 0], [0, 20, -39]])
    images = (gray[..., None] + tints[labels, None, None]).astype(np.uint8)
    return write_images(tmp_path_factory.mktemp("tinted"), images, labels)


def write_unlabeled_pages(directory):
    """Write 20 random pages, which duplicate no other test input."""
    blocks = np.random.default_rng(1).integers(0, 256, (20, 8, 8))
    return write_images(directory, np.kron(blocks, np.ones((8, 8))).astype(np.uint8), [0] * 20)


def assert_predictions_match_run(run, data):
    pages = pd.read_csv(run / "pages.csv").query("split == 'test'")
    predictions = ticrl.predict(run, *(data / path for path in pages["path"]))
    assert predictions["top_label"].tolist() == pages["predicted_label"].tolist()


def test_default_quality_delivers_a_cascade_with_the_default_encoder(tmp_path):
    data = generate_pages(tmp_path / "data", page_count=30, num_classes=3, seed=3)
    assert run_ticrl("fit", data, "--out", tmp_path / "run", "--epochs", 1) == 0

    steps = json.loads((tmp_path / "run" / "run.json").read_text())["steps"]
    assert hash_model_files(DEFAULT_ENCODER) in steps["score"]["backbone_weights"]
    assert isinstance(load_model(tmp_path / "run" / "model.safetensors"), Cascade)
    assert_predictions_match_run(tmp_path / "run", data)


def test_default_model_is_a_cascade(scans, tmp_path):
    result = ticrl.fit(scans, tmp_path, **SHORT)
    model = load_model(tmp_path / "model.safetensors")
    assert isinstance(model, Cascade)
    assert model.student.architecture["name"] == "resnet18"
    assert result.test_accuracy >= result.teacher_test_accuracy - 0.06 > 0.7
    assert 0 <= result.teacher_fraction <= 1
    assert_predictions_match_run(tmp_path, scans)


def test_probe_is_saved_without_training(scans, tmp_path, capsys):
    result = ticrl.fit(scans, tmp_path, model="probe", **FAST)
    assert (result.page_views, result.student_test_accuracy) == (0, None)
    assert result.test_accuracy > 0.8
    assert_predictions_match_run(tmp_path, scans)
    summary = json.loads((tmp_path / "scoring.json").read_text())
    issue_count = pd.read_csv(tmp_path / "scores.csv")["suggested_label"].count()
    assert summary["label_issue_count"] == issue_count
    assert f"Pages to check: {issue_count}." in capsys.readouterr().err


@pytest.mark.parametrize("settings", [{"model": "cnn-small"}, {"schedule": "standard"}])
def test_named_model_or_standard_schedule_gives_the_student_alone(scans, tmp_path, settings):
    ticrl.fit(scans, tmp_path, **SHORT | {"epochs": 1} | settings)
    assert not isinstance(load_model(tmp_path / "model.safetensors"), Cascade)


@pytest.mark.parametrize("settings", [{"model": "probe", **FAST}, SHORT | {"deliver": "student"}])
def test_classes_that_differ_only_in_tint_are_learned(tinted_pages, tmp_path, settings):
    assert ticrl.fit(tinted_pages, tmp_path, **settings).test_accuracy > 0.85
    assert_predictions_match_run(tmp_path, tinted_pages)


def test_color_cascade_predicts_the_same_on_ray(ray_cluster, tinted_pages, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    assert ticrl.fit(tinted_pages, run, **SHORT).test_accuracy > 0.85
    assert isinstance(load_model(run / "model.safetensors"), Cascade)

    assert run_ticrl("predict", run, tinted_pages, "--out", out) == 0

    actual, expected = pd.read_csv(out / "predictions.csv"), ticrl.predict(run, tinted_pages)
    pd.testing.assert_frame_equal(actual, expected, atol=2e-4, check_dtype=False)


def test_compare_trains_on_color_pages_on_ray(ray_cluster, tinted_pages, tmp_path):
    results = ticrl.compare(
        tinted_pages,
        tmp_path,
        schedules=["standard", "agent"],
        seeds=1,
        workers=1,
        **SHORT | {"epochs": 12},
    )
    assert results["schedule"].tolist() == ["standard", "agent"]
    assert results["page_views"].nunique() == 1
    assert (results["test_accuracy"] > 0.85).all()


def test_unlabeled_pages_exclude_duplicates_of_labeled_pages(scans, tmp_path, capsys):
    unlabeled = write_unlabeled_pages(shutil.copytree(scans, tmp_path / "unlabeled"))
    settings = SHORT | {"model": "cnn-small", "schedule": "hold"}
    result = ticrl.fit(scans, tmp_path / "run", unlabeled=unlabeled, **settings)
    train_count = (pd.read_csv(tmp_path / "run" / "pages.csv")["split"] == "train").sum()
    assert (result.pages_used, result.page_views) == (train_count + 20, 4 * train_count)
    with pytest.raises(ticrl.InputError, match="unlabeled was"):
        ticrl.fit(scans, tmp_path / "run", **settings)


def test_resumed_fit_with_unlabeled_pages_equals_uninterrupted_fit(
    scans, tmp_path, monkeypatch, capsys
):
    unlabeled = write_unlabeled_pages(tmp_path / "unlabeled")
    settings = SHORT | {"model": "cnn-small", "unlabeled": unlabeled}
    settings["classifier"] = SHORT["classifier"] | {"augmentation": 0.5}
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    ticrl.fit(scans, uninterrupted, **settings)
    save_checkpoint = fit_loop.save_checkpoint

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fit_loop, "save_checkpoint", save_and_interrupt)
        ticrl.fit(scans, resumed, **settings)
    ticrl.fit(scans, resumed, **settings)

    assert "Resuming the classifier after round 1." in capsys.readouterr().err
    for name in ("history.csv", "pages.csv", "model.safetensors"):
        assert (resumed / name).read_bytes() == (uninterrupted / name).read_bytes(), name


def test_two_workers_distill_the_same_student_as_one_process(ray_cluster, tmp_path):
    # Without dropout, augmentation and batch norm, sharding a batch must not change the result.
    data, model = write_bar_dataset(tmp_path / "data"), str(save_dit(tmp_path / "model"))
    unlabeled = write_unlabeled_pages(tmp_path / "unlabeled")
    config = {"shift": 0, "augmentation": 0, "batch_size": 15, "learning_rate": 3e-4, "rounds": 4}
    settings = FAST | {"model": model, "unlabeled": unlabeled, "schedule": "hold"}

    def fit_and_read_losses(name, distillation_weight, workers=None):
        classifier = config | {"distillation_weight": distillation_weight}
        ticrl.fit(data, tmp_path / name, classifier=classifier, workers=workers, **settings)
        return pd.read_csv(tmp_path / name / "history.csv")[["train_loss", "val_loss"]].to_numpy()

    expected = fit_and_read_losses("single", 12)
    np.testing.assert_allclose(fit_and_read_losses("parallel", 12, workers=2), expected, atol=0.01)
    assert np.abs(fit_and_read_losses("undistilled", 0) - expected).max() > 0.03


def test_test_accuracy_excludes_duplicates_of_training_pages(tmp_path, capsys):
    _, labels = create_bar_images(60)
    rng = np.random.default_rng(2)
    images = np.kron(rng.integers(0, 256, (60, 8, 8)), np.ones((8, 8))).astype(np.uint8)
    write_images(tmp_path / "data" / "train", images[:48], labels[:48])
    write_images(tmp_path / "data" / "test", images[30:], labels[30:])
    result = ticrl.fit(tmp_path / "data", tmp_path / "run", model="probe", **FAST)
    pages = pd.read_csv(tmp_path / "run" / "pages.csv").query("split == 'test'")
    is_correct = pages["label"] == pages["predicted_label"]
    assert 0 < pages["leaked"].sum() <= 18
    assert result.test_accuracy == pytest.approx(is_correct[~pages["leaked"]].mean())
    assert result.test_accuracy_with_duplicates == pytest.approx(is_correct.mean())
    assert "Classes: 'class-0', 'class-1', 'class-2'" in capsys.readouterr().err


def test_audit_refreshes_the_report_and_keeps_its_thumbnails_option(scans, tmp_path):
    ticrl.score(scans, tmp_path, thumbnails=False, **FAST)
    findings = ticrl.audit(scans, tmp_path, **FAST)
    html = (tmp_path / "report.html").read_text("utf-8")
    assert f"{findings['suggested_label'].count()} label" in html
    assert "audit.csv has the complete list" in html
    assert "image/jpeg" not in html


def test_quality_flag_keeps_the_measurer_of_a_policy(tmp_path):
    measurer = {"name": "teacher", "quality": "fast", "mix": 0.6, "weights": [1, 2, 3, 4, 5]}
    policy = replace(Policy.create_hold(PolicyConfig(), 4), origin={"measurer": measurer})
    (path := tmp_path / "policy.safetensors").write_bytes(policy.to_bytes())
    context, _ = load_policy(RunContext.create("pages", quality="fast"), path, ["agent"])
    assert (context.config.measurer.mix, context.config.measurer.weights) == (0.6, (1, 2, 3, 4, 5))
