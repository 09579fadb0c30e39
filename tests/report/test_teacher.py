"""The report of a run with the teacher: label noise, leaked pages, cascade and probe."""

import json
import shutil
from pathlib import Path

import pytest

from tests.report import sample_run
from tests.report.report_parser import render_report
from ticrl.errors import InputError
from ticrl.storage.tables import read_table, write_table

FORMAT_1_RUNS = Path(__file__).parents[1] / "compatibility" / "format_1" / "runs"


@pytest.fixture(autouse=True)
def scored_pages(directory):
    sample_run.write_pages(directory, classes=["a", "b"])


def assign_columns(directory, name, **columns):
    write_table(directory, name, read_table(directory.local / name).assign(**columns))


def write_noise(directory, rate, interval, name="scoring.json"):
    directory.write_text(name, json.dumps({"label_noise": rate, "label_noise_interval": interval}))


@pytest.mark.parametrize("interval", [[0.65, 0.72], [0.6, 0.8]])
def test_noise_estimate_has_its_interval(directory, interval):
    write_noise(directory, 0.7, interval)
    low, high = interval
    expected = f"70% of the training labels are wrong (interval: {low:.0%} to {high:.0%})."
    assert expected in render_report(directory).text


def test_wide_interval_is_inconclusive(directory):
    write_noise(directory, 0.0, [0.0, 0.21])
    report = render_report(directory)
    assert report.headline == "2 labels to check"
    assert "cannot tell how many of the training labels are wrong" in report.text
    assert "from 0% to 21%" in report.text
    assert "An estimated" not in report.text
    assign_columns(directory, "scores.csv", suggested_label=None)
    assert render_report(directory).headline == "The label check is inconclusive"


@pytest.mark.parametrize("interval", [0.1, [0.1], [0.3, 0.1], ["a", "b"]])
def test_malformed_interval_is_rejected(directory, interval):
    write_noise(directory, 0.1, interval)
    with pytest.raises(InputError, match=r"scoring\.json .* `label_noise_interval`"):
        render_report(directory)


@pytest.mark.parametrize("wrong_probability", [None, 0.5])
def test_issue_count_is_the_number_of_suggested_labels(directory, wrong_probability):
    assign_columns(directory, "scores.csv", wrong_probability=wrong_probability)
    report = render_report(directory)
    assert report.headline == "2 labels to check"
    assert sum(row[0].endswith(".png") for row in report.rows) == 2


def test_audit_replaces_both_the_count_and_the_estimate(directory):
    issues = read_table(directory.local / "scores.csv").head(3)
    write_table(directory, "audit.csv", issues.assign(kind="wrong-label", suggested_label="b"))
    write_noise(directory, 0.07, [0.05, 0.09], "audit.json")
    report = render_report(directory)
    assert report.headline == "3 labels to check"
    assert "7% of all labels are wrong (interval: 5% to 9%)" in report.text


def test_leaked_pages_are_excluded_from_the_headline_and_the_classes(directory):
    leaked_paths = [f"a/{index}.png" for index in (15, 16, 17)]
    assign_columns(directory, "pages.csv", leaked=lambda pages: pages["path"].isin(leaked_paths))
    sample_run.write_result(directory, test_accuracy=5 / 7, test_accuracy_with_duplicates=0.8)
    report = render_report(directory)
    assert report.headline == "71.4% test accuracy"
    for expected in ("On 7 test pages", "excludes 3 test pages", "test accuracy is 80.0%"):
        assert expected in report.text
    assert ["a", "50.0%", "50.0%", "50.0%", "2", "b (1)"] in report.rows
    assert ["1 a", "1", "1"] in report.rows


def test_test_split_of_only_leaked_pages_is_not_the_headline(directory):
    assign_columns(directory, "pages.csv", leaked=lambda pages: pages["split"] == "test")
    sample_run.write_result(directory, test_accuracy=None, test_accuracy_with_duplicates=0.8)
    report = render_report(directory)
    assert report.headline == "75.0% validation accuracy"
    assert "no unseen test pages" in report.text
    assert "Recall" not in report.text


def test_cascade_is_compared_with_its_parts(directory):
    parts = {"student_test_accuracy": 0.7, "teacher_test_accuracy": 0.78}
    sample_run.write_result(directory, teacher_fraction=0.25, **parts)
    rows = render_report(directory).rows
    assert rows[1:4] == [
        ["cascade (delivered)", "80.0%", "25.0%"],
        ["student alone", "70.0%", "0.0%"],
        ["teacher alone", "78.0%", "100.0%"],
    ]
    sample_run.write_result(directory, teacher_fraction=None, **parts)
    assert "ascade" not in render_report(directory).text


@pytest.mark.parametrize("views", [0, None])
def test_probe_run_has_no_schedule_or_unused_pages(directory, views):
    assign_columns(directory, "pages.csv", views=views)
    sample_run.write_result(directory, page_views=0, pages_used=0, teacher_fraction=1.0)
    steps = {"fit": {"classifier.model": "probe", "schedule": "agent"}}
    directory.write_text("run.json", json.dumps({"steps": steps}))
    report = render_report(directory)
    assert report.headline == "80.0% test accuracy"
    assert "The model is the teacher alone" in report.text
    for absent in ("page views", "trained on", "agent schedule", "Standard training", "ascade"):
        assert absent not in report.text


@pytest.mark.slow
@pytest.mark.parametrize("run", sorted(FORMAT_1_RUNS.iterdir()), ids=lambda path: path.name)
def test_format_1_run_renders(directory, run):
    shutil.rmtree(directory.local)
    shutil.copytree(run, directory.local)
    report = render_report(directory)
    assert "75 pages in 3 classes" in report.text
    if directory.has_file("result.json"):
        accuracy = json.loads((run / "result.json").read_text())["test_accuracy"]
        assert report.headline == f"{accuracy:.1%} test accuracy"
