"""`ticrl evaluate`, from files to the report. Most tests use the model of a format 1 run."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest

import ticrl
from tests.clusters import run_ticrl
from tests.data.test_deduplication import simulate_rescan
from tests.models import tiny_models
from tests.report.report_parser import ParsedReport
from tests.workflows.test_delivery import FAST, tinted_pages  # noqa: F401
from ticrl.data.dataset import load_dataset
from ticrl.data.readers.base import SPLIT_NAMES
from ticrl.inference.predictor import Predictor
from ticrl.storage.directory import Directory
from ticrl.storage.tables import read_table
from ticrl.workflows.seen_pages import read_seen_pages, write_seen_pages

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).parents[1] / "compatibility" / "format_1"
RUN, PAGES = FORMAT_1 / "runs" / "finished", FORMAT_1 / "pages"


@pytest.fixture
def splits():
    """The run's splits.csv, with absolute paths."""
    table = read_table(RUN / "splits.csv")
    return table.assign(path=[str(PAGES / path) for path in table["path"]])


@pytest.fixture
def unseen_pages(splits):
    return splits.query("split == 'test'").drop(columns="split").reset_index(drop=True)


def evaluate_table(table, directory, run=RUN, **options):
    table.to_csv(directory / "labels.csv", index=False)
    return ticrl.evaluate(run, directory / "labels.csv", directory / "out", **options)


def test_training_data_gives_the_test_accuracy_of_the_run(tmp_path, capsys):
    assert run_ticrl("evaluate", RUN, PAGES, "--out", tmp_path) == 0

    result = json.loads((tmp_path / "evaluation.json").read_text())
    expected = json.loads((RUN / "result.json").read_text())
    assert (result["accuracy"], result["page_count"]) == (expected["test_accuracy"], 15)
    recall = {name: metrics["recall"] for name, metrics in result["classes"].items()}
    assert recall == expected["class_recall"]
    predictions = read_table(tmp_path / "predictions.csv")
    assert predictions["seen"].equals(read_table(RUN / "splits.csv")["split"] != "test")
    messages = capsys.readouterr().err
    for text in ("Accuracy on 15 pages: 66.7%", "excludes 60 pages", "Weakest classes"):
        assert text in messages
    report = ParsedReport(Directory(tmp_path))
    assert report.headline == "66.7% accuracy"
    assert len(report.decode_images("jpeg")) == 5


def test_copies_and_rescans_of_training_pages_are_seen(splits, tmp_path, monkeypatch):
    monkeypatch.setenv("TICRL_CACHE", str(tmp_path / "cache"))
    data = tmp_path / "data" / "form"
    data.mkdir(parents=True)
    train, val, test = (splits["path"][splits["split"] == name].tolist() for name in SPLIT_NAMES)
    shutil.copy(val[0], data / "a-copy.jpg")
    cv2.imwrite(str(data / "b-converted.png"), cv2.imread(train[0], 0))
    cv2.imwrite(str(data / "c-rescan.png"), simulate_rescan(cv2.imread(train[1], 0)))
    shutil.copy(test[0], data / "d-unseen.jpg")

    evaluation = ticrl.evaluate(RUN, data.parent, tmp_path / "out")
    assert evaluation.predictions["seen"].tolist() == [True, False, False, False]
    assert "The page cache lacks 59 of the model's training pages" in evaluation.notes[-1]
    load_dataset(PAGES)
    evaluation = ticrl.evaluate(RUN, data.parent, tmp_path / "out")
    assert evaluation.predictions["seen"].tolist() == [True, True, True, False]


def test_recorded_seen_pages_include_those_of_the_initial_run(splits, tmp_path):
    run = Directory(tmp_path / "run")
    test_keys = read_table(RUN / "keys.csv")["key"][splits["split"] == "test"]
    write_seen_pages(run, test_keys, init=RUN)
    shutil.copy(RUN / "model.safetensors", run.local)
    assert len(read_seen_pages(run.local / "model.safetensors")) == 75
    evaluation = ticrl.evaluate(run.local, PAGES, tmp_path / "out")
    assert evaluation.accuracy is None
    assert evaluation.predictions["seen"].all()


def test_model_file_without_its_run_cannot_detect_seen_pages(tmp_path):
    model_file = shutil.copy(RUN / "model.safetensors", tmp_path)
    evaluation = ticrl.evaluate(model_file, PAGES, tmp_path / "out")
    assert len(evaluation.unseen) == 75
    assert "are not detected" in ParsedReport(Directory(tmp_path / "out")).text


@pytest.mark.parametrize(("split", "count"), [(None, 15), ("val", 12), ("all", 75)])
def test_split_of_the_data_is_selected(splits, tmp_path, split, count):
    assert len(evaluate_table(splits, tmp_path, split=split).predictions) == count


def test_labels_are_matched_to_the_classes_of_the_model(unseen_pages, tmp_path):
    labels = unseen_pages["label"].replace({"form": "FORM", "invoice": "=receipt"})
    evaluation = evaluate_table(unseen_pages.assign(label=labels), tmp_path)
    result = evaluation.to_dict()
    assert result["in_model_classes"] == {"page_count": 10, "accuracy": 0.7}
    assert result["accuracy"] == 7 / 15
    assert result["classes"]["=receipt"] == {
        "precision": None,
        "recall": 0,
        "f1": 0,
        "page_count": 5,
    }
    assert "'FORM' are evaluated as the model's classes 'form'" in evaluation.notes[0]
    assert "no class '=receipt', which causes 5 errors" in " ".join(evaluation.describe_accuracy())


def test_corrections_and_column_names_apply_to_a_single_class(unseen_pages, tmp_path):
    letters = unseen_pages.query("label == 'letter'")
    letters.rename(columns={"path": "x", "label": "y"}).to_csv(tmp_path / "data.csv", index=False)
    rows = {"path": letters["path"][:2], "label": ["Form", ""], "action": ["relabel", "exclude"]}
    pd.DataFrame(rows).to_csv(tmp_path / "corrections.csv", index=False)
    arguments = ["evaluate", RUN, tmp_path / "data.csv", "--path-column=x", "--label-column=y"]

    assert run_ticrl(*arguments, "--out", tmp_path / "first", "--no-thumbnails") == 0
    report = ParsedReport(Directory(tmp_path / "first"))
    assert (report.headline, report.decode_images("jpeg")) == ("80.0% accuracy", [])
    arguments += ["--corrections", tmp_path / "corrections.csv"]
    assert run_ticrl(*arguments, "--out", tmp_path / "first") == 2
    assert run_ticrl(*arguments, "--out", tmp_path / "second") == 0
    labels = read_table(tmp_path / "second" / "predictions.csv")["label"]
    assert labels.tolist() == ["form", "letter", "letter", "letter"]


def test_repeated_call_reuses_the_predictions_and_the_directory(
    unseen_pages, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("broken.png").write_bytes(b"not an image")
    unseen_pages.loc[len(unseen_pages)] = ["broken.png", 1, "form"]
    unseen_pages.to_csv("labels.csv", index=False)
    expected = ticrl.evaluate(RUN, "labels.csv").to_dict()
    monkeypatch.delattr(Predictor, "predict_pages")
    assert ticrl.evaluate(RUN, "labels.csv").to_dict() == expected
    (output_directory,) = Path("runs").iterdir()
    assert "broken.png" in ParsedReport(Directory(output_directory)).text


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        ("memo", {}, "The labels are 'memo', and the classes are 'form'"),
        ("form", {"split": "test"}, "defines no test split"),
        ("form", {"split": "dev"}, "split must be"),
    ],
)
def test_invalid_input_writes_nothing(unseen_pages, tmp_path, label, options, message):
    with pytest.raises(ticrl.InputError, match=message):
        evaluate_table(unseen_pages.assign(label=label), tmp_path, **options)
    assert not (tmp_path / "out").exists()


def test_run_directory_is_not_overwritten(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    with pytest.raises(ticrl.InputError, match="contains a different run"):
        ticrl.evaluate(run, PAGES, run)


def assert_evaluation_matches_predict(evaluation, run, data):
    expected = ticrl.predict(run, *(data / path for path in evaluation.predictions["path"]))
    actual = evaluation.predictions
    assert actual["predicted_label"].tolist() == expected["top_label"].tolist()
    assert actual["status"].tolist() == expected["status"].tolist()
    np.testing.assert_allclose(actual["confidence"], expected["confidence"], atol=2e-3)


def test_color_probe_matches_predict_and_fit(tinted_pages, tmp_path):  # noqa: F811
    run, data = tmp_path / "run", tmp_path / "data"
    result = ticrl.fit(tinted_pages, run, model="probe", **FAST)
    evaluation = ticrl.evaluate(run, tinted_pages, tmp_path / "color")
    fit_evaluation = json.loads((run / "evaluation.json").read_text())
    assert evaluation.accuracy == fit_evaluation["accuracy"] == result.test_accuracy > 0.85
    assert "Precision by coverage" in ParsedReport(Directory(run)).text

    shutil.copytree(FORMAT_1 / "inbox" / "invoice", data / "class_0")
    assert_evaluation_matches_predict(ticrl.evaluate(run, data, tmp_path / "gray"), run, data)


@pytest.mark.skipif(not shutil.which("tesseract"), reason="requires tesseract")
def test_model_with_text_input_matches_predict(tmp_path):
    run, data, model = tmp_path / "run", tmp_path / "data", tmp_path / "model"
    tiny_models.write_text_dataset(data, pages_per_class=4)
    tiny_models.save_layoutlmv3(model)
    ticrl.fit(data, run, model=str(model), epochs=2, **FAST)
    assert_evaluation_matches_predict(ticrl.evaluate(run, data, tmp_path / "out"), run, data)
