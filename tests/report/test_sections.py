import json
from xml.etree import ElementTree

import pandas as pd
import pytest

from tests.report import sample_run
from tests.report.report_parser import ParsedReport, render_report
from tests.report.sample_run import CLASSES, FORMULA, MARKUP
from ticrl.storage.tables import write_table


@pytest.fixture(scope="module")
def report(complete_run):
    return ParsedReport(complete_run)


def get_chart_texts(report):
    charts = map(ElementTree.fromstring, report.decode_images("svg"))
    return [[text.text for text in chart.findall(".//{*}text")] for chart in charts]


def test_header_shows_accuracy_cost_and_comparison(report):
    header = report.text.partition("In each round")[0]
    assert report.headline == "80.0% test accuracy"
    for expected in ("20 test pages: 58.4% to 91.9%", "3 min", "1,234", "ahead", "+5.0 ± 2.5"):
        assert expected in header


def test_recall_and_confusion_are_by_true_class(report):
    assert ["007", "80.0%", "80.0%", "80.0%", "5", "NA (1)"] in report.rows
    # In order of their names, the classes are MARKUP, 007, the long one and NA.
    assert ["2 007", "", "4", "", "1"] in report.rows


def test_label_issues_and_unused_pages_are_listed(report):
    label_issues = [row for row in report.rows if row[0].endswith("/9.png")]
    assert [row[1] for row in label_issues] == list(CLASSES[::-1])
    assert label_issues[-1] == ["007/9.png", "007", "NA", "50.0%"]
    assert "excluded 4 of 40 training pages" in report.text


def test_selected_checkpoint_is_marked_in_each_agent_chart(report):
    assert "after 8 of 12 episodes" in report.text
    assert sum("selected" in texts for texts in get_chart_texts(report)) == 4


def test_sweep_shows_the_best_trial_and_significant_settings(report):
    assert "Trial 3 of 24 gave the best agent." in report.text
    assert "Settings with a significant effect: noise.sigma." in report.text
    assert ["learner.model", "not significant"] in [row[:2] for row in report.rows]
    assert "1 trial failed" in report.text


def test_user_data_is_escaped(report):
    assert MARKUP in report.text
    assert "script" not in dict(report.tags)
    assert any(FORMULA in " ".join(texts) for texts in get_chart_texts(report))
    for _, attributes in report.tags:
        assert attributes.get("src", attributes.get("href", "#")).startswith(("data:", "#"))


@pytest.mark.parametrize(
    ("accuracies", "headline"),
    [
        (
            {"standard": [0.5, 0.6], "agent": [0.52, 0.59], "hold": [0.8, 0.9]},
            "agent schedule is w",
        ),
        ({"standard": [0.5, 0.6], "hold": [0.3, 0.401]}, "hold schedule is behind"),
        ({"standard": [0.5], "agent": [0.9]}, "needs more than one seed"),
        ({"hold": [0.5], "agent": [0.9]}, "90.0% test accuracy under the agent"),
        ({"standard": [0.5]}, "50.0% test accuracy under the standard"),
    ],
)
def test_comparison_headline_matches_the_verdict(directory, accuracies, headline):
    sample_run.write_results(directory, **accuracies)
    report = render_report(directory)
    assert headline in report.headline
    assert "nan" not in report.text


def test_comparison_shows_the_probe_and_class_recall(directory):
    sample_run.write_results(directory, standard=[0.5, 0.6])
    probe = {"schedule": "probe", "seed": 1, "test_accuracy": 0.7, "class_recall": {}}
    directory.write_text("outcomes.json", json.dumps([probe]))
    recalls = {"schedule": "standard", "seed": [0, 1], "class": "007", "recall": [0.2, 0.4]}
    write_table(directory, "classes.csv", pd.DataFrame(recalls))
    rows = render_report(directory).rows
    assert ["probe", "70.0", "+10.0, one seed: noise unknown"] in [row[:3] for row in rows]
    assert ["007", "30.0%"] in rows


def test_audit_lists_labels_findings_and_skipped_files(directory):
    pages = pd.DataFrame({"path": ["a", "b"], "page": [1, 2], "label": "x", "split": "train"})
    write_table(directory, "splits.csv", pages)
    issues = pages.assign(kind=["blank", "wrong-label"], suggested_label=[None, "y"])
    write_table(directory, "audit.csv", issues.assign(wrong_probability=[None, 0.9]))
    findings = pages.assign(kind=["blank", "leak"], other_path=[None, "a"], other_page=[None, 3])
    write_table(directory, "findings.csv", findings)
    write_table(directory, "skipped.csv", pd.DataFrame({"path": ["c"], "reason": ["cut off"]}))
    report = render_report(directory)
    assert report.headline == "1 label to check"
    for row in (["b, page 2", "x", "y", "90.0%"], ["b, page 2", "a, page 3"], ["c", "cut off"]):
        assert row in report.rows
