"""`--init` continues from an earlier run, and `--refit` trains the saved model on all splits."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ticrl
from tests.clusters import run_ticrl
from tests.models.tiny_models import write_bar_dataset
from ticrl.data.synthetic import generate_pages
from ticrl.inference.cascade import Cascade
from ticrl.inference.model_file import load_model
from ticrl.scoring import embeddings
from ticrl.storage.tables import read_table
from ticrl.workflows import fit_loop
from ticrl.workflows.context import RunContext

pytestmark = pytest.mark.slow

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "compatibility/format_1"
MEASURER = {"quality": "fast", "image_size": 64}
CLASSIFIER = {"model": "cnn-small", "image_size": 32, "epochs": 10, "rounds": 3, "batch_size": 16}
SETTINGS = {"measurer": MEASURER, "classifier": CLASSIFIER, "deliver": "cascade"}
# The student keeps its initial weights.
FROZEN = {"epochs": 0.1, "classifier": {"learning_rate": 1e-9}}


@pytest.fixture(scope="module")
def all_pages(tmp_path_factory):
    """Three classes, of which `old_pages` lacks the first."""
    return generate_pages(tmp_path_factory.mktemp("all"), page_count=90, num_classes=3, seed=15)


@pytest.fixture(scope="module")
def old_pages(all_pages, tmp_path_factory):
    directory = shutil.copytree(all_pages, tmp_path_factory.mktemp("old") / "pages")
    shutil.rmtree(min(path for path in directory.iterdir() if path.is_dir()))
    return directory


@pytest.fixture(scope="module")
def old_run(old_pages, tmp_path_factory):
    """A cascade whose seed is not the default, so that a new run would split its pages anew."""
    directory = tmp_path_factory.mktemp("old-run")
    ticrl.fit(old_pages, directory, seed=5, **SETTINGS)
    return directory


@pytest.fixture(scope="module")
def refit_run(old_pages, old_run, tmp_path_factory):
    directory = shutil.copytree(old_run, tmp_path_factory.mktemp("refit") / "run")
    ticrl.fit(old_pages, directory, seed=5, refit=True, **SETTINGS)
    return directory


def read_json(path):
    return json.loads(path.read_bytes())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_init_with_a_new_class_keeps_settings_splits_and_weights(
    all_pages, old_run, tmp_path, monkeypatch, capsys
):
    extract_features, embedded_counts = embeddings.extract_features_local, []

    def count_pages(request, pixels):
        embedded_counts.append(len(pixels))
        return extract_features(request, pixels)

    monkeypatch.setattr(embeddings, "extract_features_local", count_pages)
    monkeypatch.setattr("ticrl.runtime.context.RayContext.is_ray_initialized", False)
    flags = ["--epochs", 0.1, "--set", "classifier.learning_rate=1e-9"]

    assert run_ticrl("fit", all_pages, "--out", tmp_path, "--init", old_run, *flags) == 0

    old, new = (load_model(run / "model.safetensors") for run in (old_run, tmp_path))
    assert isinstance(new, Cascade)
    assert new.classes[1:] == old.classes
    assert f"New classes: '{new.classes[0]}'" in capsys.readouterr().err
    old_head, new_head = (model.student.model[-1].weight.detach() for model in (old, new))
    np.testing.assert_allclose(new_head[1:], old_head, atol=1e-6)
    old_splits, new_splits = (read_table(run / "splits.csv") for run in (old_run, tmp_path))
    assert len(old_splits.merge(new_splits)) == len(old_splits)
    assert embedded_counts == [len(new_splits) - len(old_splits)]
    old_steps, new_steps = (read_json(run / "run.json")["steps"] for run in (old_run, tmp_path))
    assert new_steps["score"] == old_steps["score"] | {"seed": 0}
    assert not read_table(tmp_path / "pages.csv")["leaked"].any()


def test_other_splits_exclude_earlier_training_pages_from_the_test(
    old_pages, old_run, tmp_path, capsys
):
    old_splits = read_table(old_run / "splits.csv")
    moved = old_splits.query("split == 'train'").index[:3]
    new_splits = old_splits.copy()
    new_splits.loc[moved, "split"] = ["test", "test", "val"]
    new_splits.to_csv(splits := tmp_path / "splits.csv", index=False)

    result = ticrl.fit(old_pages, tmp_path / "run", init=old_run, splits=splits, **FROZEN)

    pages = read_table(tmp_path / "run/pages.csv")
    assert pages.index[pages["leaked"]].equals(moved[:2])
    assert result.test_accuracy_with_duplicates is not None
    log = capsys.readouterr().err
    assert "Test pages that the model of --init trained on: 2." in log
    assert "Validation pages that the model of --init trained on: 1." in log


def test_data_without_any_earlier_page_gets_new_splits(old_run, tmp_path):
    dataset = RunContext.create(write_bar_dataset(tmp_path), init=old_run).load_dataset()

    assert set(dataset.table["split"]) == {"train", "val", "test"}
    assert any("Training files of --init that are not in the data" in n for n in dataset.notes)


def test_excluding_corrections_of_init_are_reported_if_omitted(old_pages, tmp_path):
    path = min(old_pages.glob("*/*")).relative_to(old_pages).as_posix()
    (corrections := tmp_path / "corrections.csv").write_text(
        f"path,label,action\n{path},,exclude\n"
    )
    run = tmp_path / "run"
    ticrl.fit(old_pages, run, model="probe", measurer=MEASURER, corrections=corrections)

    notes = RunContext.create(old_pages, init=run).load_dataset().notes

    assert any("The run of --init had --corrections" in note for note in notes)


def test_pages_that_corrections_add_are_not_reported_as_missing(old_pages, old_run, tmp_path):
    page = read_table(old_run / "splits.csv").query("split == 'train'").iloc[0]
    pages = shutil.copytree(old_pages, tmp_path / "pages")
    (unlabeled := tmp_path / "unlabeled").mkdir()
    (pages / page["path"]).rename(unlabeled / "moved.jpg")
    (corrections := tmp_path / "corrections.csv").write_text(
        f"path,label\nmoved.jpg,{page['label']}\n"
    )

    context = RunContext.create(pages, init=old_run, unlabeled=unlabeled, corrections=corrections)
    notes = context.load_dataset().notes

    assert "Corrected pages: 1 added to training." in notes
    assert not any("Training files of --init" in note for note in notes)


def test_format_1_run_is_continued(tmp_path):
    earlier = shutil.copytree(GOLDEN_DIRECTORY / "runs/finished", tmp_path / "earlier")
    stored = read_files(earlier)

    ticrl.fit(GOLDEN_DIRECTORY / "pages", tmp_path / "run", init=earlier, **FROZEN)

    assert read_files(earlier) == stored
    old, new = (load_model(run / "model.safetensors") for run in (earlier, tmp_path / "run"))
    np.testing.assert_allclose(
        new.model[1].weight.detach(), old.model[1].weight.detach(), atol=1e-6
    )
    old_splits = read_table(earlier / "splits.csv")
    assert read_table(tmp_path / "run/splits.csv")[old_splits.columns].equals(old_splits)
    assert read_json(tmp_path / "run/run.json")["steps"]["score"]["measurer.name"] == "probe"


@pytest.mark.parametrize("name", ["timm", "transformers"])
def test_model_file_is_continued_without_its_pretrained_model(name, old_pages, tmp_path, capsys):
    model_file = GOLDEN_DIRECTORY / f"models/{name}.safetensors"

    ticrl.fit(old_pages, tmp_path, init=model_file, measurer=MEASURER, **FROZEN)

    old, new = load_model(model_file), load_model(tmp_path / "model.safetensors")
    old_weight, new_weight = (next(model.model.parameters()).detach() for model in (old, new))
    np.testing.assert_allclose(new_weight, old_weight, atol=1e-6)
    assert "has no record of its training pages" in capsys.readouterr().err


def test_probe_is_continued_and_refitted(all_pages, old_run, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    ticrl.fit(all_pages, first, init=old_run, model="probe")

    result = ticrl.fit(all_pages, second, init=first, refit=True)

    evaluated, refitted = (
        load_model(directory / "model.safetensors") for directory in (second / "evaluated", second)
    )
    assert refitted.student is None
    assert len(evaluated.teacher.landmarks) == result.pages_used < 90
    assert len(refitted.teacher.landmarks) == 90


def test_conflicting_arguments_are_rejected(old_pages, old_run):
    stored = read_files(old_run)
    with pytest.raises(ticrl.InputError, match=r"continues the model cnn-small, but .* is cnn"):
        ticrl.fit(old_pages, init=old_run, model="cnn")
    with pytest.raises(ticrl.InputError, match="--init and --out are both"):
        ticrl.fit(old_pages, old_run, init=old_run)
    with pytest.raises(ticrl.InputError, match="init was None"):
        ticrl.fit(old_pages, old_run, seed=5, init=old_run / "model.safetensors", **SETTINGS)
    with pytest.raises(ticrl.InputError, match=r"no model file at .*missing/model\.safetensors"):
        ticrl.fit(old_pages, init=old_run / "missing")
    assert read_files(old_run) == stored


def test_refit_trains_on_all_splits_and_keeps_the_evaluation(old_pages, old_run, refit_run):
    page_count = len(read_table(old_run / "splits.csv"))
    evaluated_bytes = (old_run / "model.safetensors").read_bytes()

    assert (refit_run / "evaluated/model.safetensors").read_bytes() == evaluated_bytes
    summary = read_json(refit_run / "refit.json")
    assert (summary["pages_used"], summary["page_views"]) == (page_count, 10 * page_count)
    assert read_json(refit_run / "result.json") == read_json(old_run / "result.json") | {
        "evaluated_model": "evaluated/model.safetensors"
    }
    assert len(read_table(refit_run / "seen_pages.csv")) == page_count
    assert "trained on all splits" in (refit_run / "report.html").read_text("utf-8")
    thresholds = [
        pd.read_csv(run / "history.csv")["threshold"] for run in (old_run, refit_run / "refit")
    ]
    np.testing.assert_allclose(*thresholds, atol=0.02)
    predictions = ticrl.predict(refit_run, old_pages)
    labels = [Path(path).parent.name for path in predictions["path"]]
    assert (predictions["top_label"] == labels).mean() > 0.85
    with pytest.raises(ticrl.InputError, match="--refit"):
        ticrl.predict(refit_run, old_pages, target_precision=0.6)


def test_interrupted_refit_resumes_and_finished_refit_changes_no_file(
    old_pages, old_run, refit_run, tmp_path, monkeypatch, capsys
):
    run = shutil.copytree(old_run, tmp_path / "run")
    save_checkpoint = fit_loop.save_checkpoint

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fit_loop, "save_checkpoint", save_and_interrupt)
        ticrl.fit(old_pages, run, seed=5, refit=True, **SETTINGS)
    assert (run / "model.safetensors").read_bytes() == (old_run / "model.safetensors").read_bytes()
    ticrl.fit(old_pages, run, seed=5, refit=True, **SETTINGS)

    assert "Resuming the classifier after round 1." in capsys.readouterr().err
    assert (run / "model.safetensors").read_bytes() == (
        refit_run / "model.safetensors"
    ).read_bytes()
    stored = read_files(run)
    ticrl.fit(old_pages, run, seed=5, **SETTINGS)
    assert read_files(run) == stored
    assert "These metrics are those of the model in" in capsys.readouterr().err


def test_init_from_a_refit_run_keeps_its_test_pages_unseen(old_pages, old_run, refit_run, tmp_path):
    context = RunContext.create(old_pages, init=refit_run)
    assert context.init.model_file.read_bytes() == (old_run / "model.safetensors").read_bytes()
    assert not context.load_dataset().leaked.any()

    shutil.rmtree(shutil.copytree(refit_run, tmp_path / "run") / "evaluated")
    dataset = RunContext.create(old_pages, init=tmp_path / "run").load_dataset()
    assert dataset.leaked.tolist() == (dataset.table["split"] == "test").tolist()


def test_init_and_refit_work_at_uris_across_machines(
    old_pages, old_run, s3_bucket, tmp_path, monkeypatch
):
    uri = f"{s3_bucket}/run"
    ticrl.fit(old_pages, uri, init=old_run, refit=True, **FROZEN)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other-machine"))

    context = RunContext.create(old_pages, init=uri)
    dataset = context.load_dataset()

    assert context.init.model_file.parent.name == "evaluated"
    assert dataset.table["split"].tolist() == read_table(old_run / "splits.csv")["split"].tolist()
    assert not dataset.leaked.any()
    assert ticrl.evaluate(uri, old_pages, tmp_path / "evaluation").predictions["seen"].all()
