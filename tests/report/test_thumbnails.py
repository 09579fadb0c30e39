import stat

import cv2
import numpy as np
import pytest

from tests.report import sample_run
from tests.report.report_parser import ParsedReport, render_report
from ticrl.cli import main


def get_thumbnail_indices(report):
    """Return the page index of each thumbnail, which `cache_pages` encodes as its gray level."""
    images = [
        cv2.imdecode(np.frombuffer(jpeg, np.uint8), 0) for jpeg in report.decode_images("jpeg")
    ]
    return [round(image.mean() / 3) for image in images]


def test_each_thumbnail_shows_its_page(directory):
    sample_run.cache_pages(sample_run.write_pages(directory, classes=["a", "b"]))
    label_issues, unused = [29, 9], [9, 29]
    easiest_and_hardest = [0, 1, 2, 7, 8, 9, 20, 21, 22, 27, 28, 29]
    assert (
        get_thumbnail_indices(render_report(directory))
        == label_issues + unused + easiest_and_hardest
    )


def test_no_thumbnails_flag_omits_all_page_images(directory):
    sample_run.cache_pages(sample_run.write_pages(directory))
    assert render_report(directory).decode_images("jpeg")
    try:
        main(["report", str(directory), "--no-thumbnails"])
    except SystemExit as system_exit:
        assert not system_exit.code
    report = ParsedReport(directory)
    assert "img" not in dict(report.tags)
    assert "007/9.png" in report.text


def test_missing_cache_entries_and_keys_file_produce_a_warning(directory):
    keys = sample_run.write_pages(directory, classes=["a", "b"])
    assert "is missing 12 of the 12 pages" in render_report(directory).text
    sample_run.cache_pages(keys[:3])
    report = render_report(directory)
    assert "is missing 9 of the 12 pages" in report.text
    assert get_thumbnail_indices(report) == [0, 1, 2]
    directory.remove_file("keys.csv")
    assert "keys.csv is missing" in render_report(directory).text


def test_thumbnails_option_persists_until_it_is_given_again(directory):
    # The first report has no gallery, like that of a comparison.
    sample_run.write_result(directory)
    render_report(directory, thumbnails=False)
    sample_run.cache_pages(sample_run.write_pages(directory))
    options = [None, True, None, False, None]
    reports = [render_report(directory, thumbnails=option) for option in options]
    has_images = [bool(report.decode_images("jpeg")) for report in reports]
    assert has_images == [False, True, True, False, False]


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ('<figure title="a.png"><figcaption>', False),
        ('<figure title="a.png"><img src="data:image/jpeg;base64,">', True),
        ('<p class="note">The cache is empty.</p><figure title="a.png"><figcaption>', True),
        ("<h1>No gallery</h1>", True),
    ],
)
def test_thumbnails_option_is_inferred_from_a_report_without_the_tag(directory, html, expected):
    sample_run.cache_pages(sample_run.write_pages(directory, classes=["a", "b"]))
    directory.write_text("report.html", html)
    assert bool(render_report(directory).decode_images("jpeg")) == expected


def test_report_is_owner_only_even_if_it_replaces_a_readable_one(directory):
    sample_run.write_result(directory)
    directory.write_text("report.html", "old")
    (directory.local / "report.html").chmod(0o644)
    render_report(directory)
    assert stat.S_IMODE((directory.local / "report.html").stat().st_mode) == 0o600
