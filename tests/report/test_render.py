import shutil

import pytest

from tests.report import sample_run
from tests.report.report_parser import render_report
from ticrl.errors import InputError
from ticrl.report import write_report

RESULT_WITH_TEXT_VALUE = '{"page_views": 1, "pages_used": 1, "seconds": 1, "teacher_fraction": "a"}'


@pytest.mark.parametrize(
    ("name", "headline"),
    [
        ("result.json", "80.0% test accuracy"),
        ("history.csv", "Training has not finished: 3 rounds so far"),
        ("agent.csv", "The agent's training has not finished: 12 episodes so far"),
        ("scores.csv", "4 labels to check"),
        ("pages.csv", "80 pages in 4 classes"),
    ],
)
def test_report_needs_only_one_artifact(complete_run, directory, name, headline):
    directory.create()
    shutil.copy(complete_run.local / name, directory.local)
    assert render_report(directory).headline == headline


def test_scores_without_issue_columns_omit_the_label_section(directory):
    directory.write_text("scores.csv", "path,page,label,split,difficulty\na.png,1,a,train,1.0\n")
    report = render_report(directory)
    assert report.headline == "1 page in 1 class"
    assert "wrong" not in report.text


def test_headline_uses_validation_accuracy_without_test_pages(directory):
    sample_run.write_result(
        directory, test_accuracy=None, worst_class_accuracy=None, class_recall={}
    )
    report = render_report(directory)
    assert report.headline == "75.0% validation accuracy"
    assert "worst class" not in report.text


def test_report_size_is_bounded_for_large_datasets(directory):
    sample_run.write_pages(
        directory, classes=[f"class {number}" for number in range(500)], pages_per_class=100
    )
    report = render_report(directory)
    assert "50,000 pages in 500 classes" in report.text
    assert sum(row[1:5] == ["96.0%", "96.0%", "96.0%", "25"] for row in report.rows) == 500
    matrix = [row[1:] for row in report.rows if len(row) == 22]
    assert matrix[0][-1] == "other"
    assert [sum(int(count or 0) for count in row) for row in matrix[1:]] == [25] * 20
    assert (directory.local / "report.html").stat().st_size < 200_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", "", "contains no results"),
        ("result.json", "{", "Cannot read result.json"),
        ("result.json", "{}", "`page_views` is missing or not a number"),
        ("run.json", '{"steps": 1000}', "run.json .* `steps` is not a mapping"),
        ("result.json", "[]", "expected dict, got list"),
        ("result.json", RESULT_WITH_TEXT_VALUE, "`teacher_fraction` is missing or not a number"),
        ("history.csv", "", "Cannot read history.csv"),
        ("history.csv", "round\nfirst\n", "`round` is not numeric"),
        ("results.csv", "a,b\n1,2\n", "column `schedule` is missing"),
    ],
)
def test_malformed_artifact_raises_and_keeps_the_old_report(directory, name, content, message):
    directory.write_text("report.html", "old")
    directory.write_text(name, content)
    with pytest.raises(InputError, match=message):
        write_report(directory)
    assert (directory.local / "report.html").read_text() == "old"


def test_missing_directory_is_not_created(directory):
    with pytest.raises(InputError, match="does not exist"):
        write_report(directory)
    assert not directory.local.exists()
