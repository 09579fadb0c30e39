import re
import shutil
from base64 import b64decode

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.report.browser import start_browser
from ticrl.data.corrections import Corrections
from ticrl.data.hashing import hash_local_file
from ticrl.data.readers.base import SourceFile
from ticrl.report import review_images
from ticrl.report.review import render_review
from ticrl.report.review_images import PageReference, encode_page_images

MARKUP = '</script><img src=x onerror="document.title=1">, {{7*7}}'
CLASSES = ["=1+1", MARKUP, "mémo", "mémo-long"]
PAGES = pd.DataFrame(
    {
        "path": ["@a.pdf", "@a.pdf", f"{MARKUP}\n.png", "c.png", "d.png", "new.png"],
        "page": [1, 2, 1, 1, 1, 1],
        "digest": ["a", "a", "b", "c", "d", "e"],
        "split": ["train"] * 5 + [""],
        "label": ["=1+1", "=1+1", MARKUP, "mémo", "mémo", ""],
        "suggested_label": [MARKUP, MARKUP, "=1+1", "=1+1", "=1+1", "mémo"],
        "probability": [0.9, 0.8, 0.7, 0.6, 0.5, 0.4],
    }
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with start_browser(tmp_path_factory.mktemp("profile")) as instance:
        yield instance


def encode_file(path, pages, has_color=False):
    digest = hash_local_file(path)
    references = [PageReference(digest, page, has_color) for page in pages]
    return encode_page_images(references, {digest: SourceFile(str(path))})


def decode_data_uri(data_uri):
    return cv2.imdecode(
        np.frombuffer(b64decode(data_uri.partition(",")[2]), np.uint8), cv2.IMREAD_COLOR_RGB
    )


@pytest.mark.slow
def test_keys_reload_and_saved_file(browser, tmp_path):
    (tmp_path / "earlier.csv").write_text(
        "path,label,action\n-old.pdf,mémo,\nx.png,,exclude\n", "utf-8"
    )
    earlier = Corrections.read(tmp_path / "earlier.csv")
    Image.new("L", (30, 40)).save(tmp_path / "page.png")
    html = render_review(PAGES, CLASSES, encode_file(tmp_path / "page.png", [1] * 6), earlier)
    (tmp_path / "review.html").write_text(html, "utf-8")
    browser.open_file(tmp_path / "review.html")
    assert browser.get_text("suggestion") == MARKUP
    assert browser.evaluate(
        "image.decode().then(() => [image.naturalWidth, groups.children.length])"
    ) == [30, 4]

    browser.press_keys("c", "A", "c", "u", "x")
    browser.press_keys("c", autoRepeat=True)
    browser.press_keys("x", modifiers=2)
    browser.reload_page()
    assert browser.get_text("status") == "3 of 6 reviewed, plus 2 earlier (not saved to a file yet)"
    assert browser.get_text("position") == "4 / 6"
    browser.press_keys("u")
    assert browser.get_text("path") == f"{MARKUP}\n.png, page 1 (train)"
    # Keys that are typed into the filter are not commands, and `c` cannot confirm a missing label.
    browser.press_keys(
        "x", "r", "a", "Enter", "Escape", "r", *"lon", "Enter", "ArrowRight", "c", "3"
    )
    assert browser.get_text("position") == "5 / 6"
    browser.download_file("s", tmp_path / "corrections.csv")

    assert browser.get_text("status") == "5 of 6 reviewed, plus 2 earlier"
    assert Corrections.read(tmp_path / "corrections.csv").table.to_numpy().tolist() == [
        ["-old.pdf", 0, "mémo", "", ""],
        ["x.png", 0, "", "exclude", ""],
        ["@a.pdf", 1, "=1+1", "confirm", "a"],
        ["@a.pdf", 2, MARKUP, "relabel", "a"],
        [f"{MARKUP}\n.png", 1, "", "exclude", "b"],
        ["c.png", 1, "mémo-long", "relabel", "c"],
        ["new.png", 1, "mémo", "label", "e"],
    ]
    assert "\n'@a.pdf,1,'=1+1,confirm,a\n" in (tmp_path / "corrections.csv").read_text("utf-8")
    assert browser.evaluate("[document.title, document.images.length]") == ["TiCRL label review", 1]
    methods = {event.get("method") for event in browser.events}
    assert methods.isdisjoint({"Runtime.exceptionThrown", "Log.entryAdded"})
    requests = [
        event["params"]["request"]
        for event in browser.events
        if event.get("method") == "Network.requestWillBeSent"
    ]
    assert {request["url"].partition(":")[0] for request in requests} <= {"file", "data", "blob"}


@pytest.mark.slow
@pytest.mark.parametrize(("page_count", "visible_id"), [(2, "no-image"), (0, "empty")])
def test_review_without_images_or_pages(browser, tmp_path, page_count, visible_id):
    html = render_review(PAGES[:page_count], CLASSES, None, None)
    (tmp_path / "review.html").write_text(html, "utf-8")
    browser.open_file(tmp_path / "review.html")
    assert browser.evaluate(f"document.getElementById('{visible_id}').checkVisibility()")
    browser.press_keys("u", "c", "x", "x")
    assert browser.get_text("status").startswith(f"{page_count} of {page_count} reviewed")


def test_progress_is_shared_only_by_reviews_of_the_same_pages():
    first, reordered, other_pages = (
        re.search(r'"id": "(\w+)"', render_review(pages, CLASSES, None, None))[1]
        for pages in (PAGES, PAGES[::-1], PAGES.assign(page=PAGES["page"] + 2))
    )
    assert first == reordered != other_pages


def test_images_keep_their_page_aspect_ratio_and_color(tmp_path):
    first, second = Image.new("RGB", (200, 100), "blue"), Image.new("RGB", (1000, 3200), "red")
    first.save(tmp_path / "pages.tif", save_all=True, append_images=[second])
    large, small = map(decode_data_uri, encode_file(tmp_path / "pages.tif", [2, 1], has_color=True))
    assert (large.shape, small.shape) == ((1600, 500, 3), (100, 200, 3))
    np.testing.assert_allclose([large[0, 0], small[0, 0]], [[255, 0, 0], [0, 0, 255]], atol=4)


def test_images_shrink_to_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(review_images, "_MAX_TOTAL_BYTES", 60_000)
    cv2.imwrite(
        str(tmp_path / "noise.png"), np.random.default_rng(0).integers(0, 256, (600, 600), np.uint8)
    )
    assert 40_000 < sum(map(len, encode_file(tmp_path / "noise.png", [1, 1]))) < 80_100
