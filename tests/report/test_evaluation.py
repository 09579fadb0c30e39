"""The files and report sections of an evaluation, from known probabilities."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics

from tests.report import sample_run
from tests.report.report_parser import render_report
from tests.report.sample_run import CLASSES, MARKUP
from tests.report.test_thumbnails import get_thumbnail_indices
from ticrl.errors import InputError
from ticrl.storage.tables import read_table
from ticrl.workflows.evaluate import describe_evaluation, write_evaluation


def write_predictions(directory, labels, probabilities, classes, *, seen=False, **options):
    """Write an evaluation of the pages `0.png`, `1.png`, ... and return `evaluation.json`."""
    paths = [f"{index}.png" for index in range(len(labels))]
    pages = pd.DataFrame({"path": paths, "page": 1, "label": labels})
    masks = {"seen": np.full(len(pages), seen), "trusted": np.zeros(len(pages), bool)}
    write_evaluation(directory, pages, np.array(probabilities), list(classes), **masks, **options)
    return json.loads((directory.local / "evaluation.json").read_text())


@pytest.mark.parametrize("seed", range(4))
def test_metrics_match_scikit_learn(directory, seed):
    rng = np.random.default_rng(seed)
    # The labels lack one class of the model, and have one that it lacks.
    labels = rng.choice([*CLASSES[1:], "new"], 60)
    probabilities, seen = rng.dirichlet(np.full(4, 0.3), 60), rng.random(60) < 0.2
    result = write_predictions(directory, labels, probabilities, CLASSES, seen=seen)

    predicted = np.array(CLASSES)[probabilities.argmax(1)]
    assert result["seen"] == {
        "page_count": seen.sum(),
        "accuracy": np.mean((predicted == labels)[seen]),
    }
    labels, predicted, confidence = labels[~seen], predicted[~seen], probabilities[~seen].max(1)
    is_correct, names = labels == predicted, list(result["classes"])
    assert result["accuracy"] == is_correct.mean()
    assert result["in_model_classes"]["accuracy"] == is_correct[labels != "new"].mean()
    assert result["macro_f1"] == pytest.approx(
        metrics.f1_score(labels, predicted, labels=np.unique(labels), average="macro")
    )
    expected = metrics.precision_recall_fscore_support(
        labels, predicted, labels=names, average=None, zero_division=np.nan
    )
    actual = pd.DataFrame(result["classes"]).loc[["precision", "recall", "page_count"]]
    np.testing.assert_allclose(actual.astype(float), np.array(expected)[[0, 1, 3]])
    matrix = pd.DataFrame(result["confusion_matrix"], names, names).fillna(0).T
    np.testing.assert_equal(
        matrix.to_numpy(), metrics.confusion_matrix(labels, predicted, labels=names)
    )
    assert result["precision_coverage"][-1]["coverage"] == 1
    for point in result["precision_coverage"]:
        is_answered = confidence.round(4) >= point["min_confidence"]
        assert point["coverage"] == pytest.approx(is_answered.mean())
        assert point["precision"] == pytest.approx(is_correct[is_answered].mean())


def test_calibration_error_is_weighted_by_page_count(directory):
    probabilities = [[1.0, 0.0]] * 3 + [[0.9, 0.1]] * 3 + [[0.6, 0.4]] * 2
    result = write_predictions(directory, list("aaaaabbb"), probabilities, "ab")
    assert [row["page_count"] for row in result["calibration"]] == [2, 6]
    assert result["calibration_error"] == pytest.approx((2 * 0.6 + 6 * (0.95 - 5 / 6)) / 8)


def test_withheld_pages_count_by_their_most_probable_class(directory):
    statuses = np.array(["ok", "ok", "blank", "unknown"])
    result = write_predictions(directory, list("aaab"), [[0.9, 0.1]] * 4, "ab", statuses=statuses)
    assert result["accuracy"] == 0.75
    assert result["answered"] == {"page_count": 2, "accuracy": 1}
    assert "withholds the label of 2 pages" in render_report(directory).text
    assert describe_evaluation(directory) == [
        "Macro F1: 42.9%. Weakest classes: 'b' (recall 0%, never predicted), "
        "'a' (recall 100%, precision 75%)."
    ]


def test_evaluation_of_only_seen_pages_has_no_accuracy(directory):
    result = write_predictions(directory, ["a", "b"], [[0.9, 0.1]] * 2, "ab", seen=True)
    assert (result["accuracy"], result["macro_f1"], result["classes"]) == (None, None, {})
    report = render_report(directory)
    assert report.headline == "The model has seen every page"
    assert "2 pages that the model learned from, with an accuracy of 50.0%" in report.text
    assert describe_evaluation(directory) == []


def test_report_shows_unseen_mistakes_by_confidence(directory):
    sample_run.cache_pages(sample_run.write_pages(directory, classes=["a", MARKUP]))
    pages = read_table(directory.local / "pages.csv").head(5)
    for name in ("pages.csv", "scores.csv"):
        directory.remove_file(name)
    confidence = np.array([0.6, 0.99, 0.1, 0.8, 0.7])
    write_evaluation(
        directory,
        pages,
        np.column_stack([1 - confidence, confidence]),
        ["a", MARKUP],
        seen=confidence == 0.99,
        trusted=np.zeros(5, bool),
        notes=[MARKUP],
    )
    report = render_report(directory)
    assert report.headline == "25.0% accuracy"
    assert get_thumbnail_indices(report) == [3, 4, 0]
    assert ["a/3.png", "a", MARKUP, "80.0%"] in report.rows
    assert len(report.decode_images("svg")) == 2
    assert "script" not in dict(report.tags)


def test_fit_report_states_how_much_wrong_labels_understate_accuracy(directory):
    true_classes = np.arange(600) % 3
    rng = np.random.default_rng(0)
    is_flipped = rng.random(600) < 0.15
    probabilities = softmax(6 * np.eye(3)[true_classes] + rng.normal(size=(600, 3)), axis=1)
    labels = np.array(list("abc"))[(true_classes + is_flipped) % 3]
    result = write_predictions(directory, labels, probabilities, "abc")
    corrected = result["noise_corrected"]
    assert corrected["accuracy"] > result["accuracy"] + 0.05
    sample_run.write_result(directory, test_accuracy=result["accuracy"])
    report = render_report(directory)
    assert report.headline == f"{result['accuracy']:.1%} test accuracy"
    assert f"the true accuracy is about {corrected['accuracy']:.1%}" in report.text
    assert describe_evaluation(directory)[1] in report.text


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format_version": 2}', "a newer TiCRL"), ('{"format_version": 1}', "noise_corrected")],
)
def test_malformed_evaluation_is_rejected(directory, content, message):
    write_predictions(directory, ["a"], [[0.9, 0.1]], "ab")
    directory.write_text("evaluation.json", content)
    with pytest.raises(InputError, match=f"Cannot read evaluation.json .*{message}"):
        render_report(directory)


def test_only_measured_validation_points_are_plotted(directory, monkeypatch):
    from matplotlib.axes import Axes

    plotted = []

    def record_line(_axes, x, _y, *, label, **_style):
        plotted.append((label, list(x)))

    monkeypatch.setattr(Axes, "plot", record_line)
    monkeypatch.setattr(Axes, "legend", lambda *_, **__: None)
    rows = ["round,train_loss,val_loss,val_accuracy", "1,3,2,0.5", "2,2,2,0.5", "3,1,1,0.5"]
    directory.write_text("history.csv", "\n".join(rows))
    render_report(directory)
    assert plotted == [("training", [1, 2, 3]), ("validation", [1, 3]), ("validation", [1, 3])]
