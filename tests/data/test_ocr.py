import re
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest

from ticrl.data import ocr, page_cache
from ticrl.data.dataset import load_dataset
from ticrl.errors import InputError
from ticrl.parallel import map_threads

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("tesseract"), reason="needs Tesseract"),
]


def draw_word(word):
    page = np.full((100, 400), 255, np.uint8)
    return cv2.putText(page, word, (20, 60), cv2.FONT_HERSHEY_SIMPLEX, 1.5, 0, 2)


@pytest.fixture
def tessdata_directory(tmp_path, monkeypatch):
    """A TESSDATA_PREFIX with English and no config files."""
    listing = subprocess.check_output(["tesseract", "--list-langs"], text=True)
    source = Path(re.search('"(.*)"', listing)[1], "eng.traineddata")
    (tmp_path / source.name).symlink_to(source)
    monkeypatch.setenv("TESSDATA_PREFIX", str(tmp_path))
    ocr.require_tesseract.cache_clear()
    yield tmp_path
    ocr.require_tesseract.cache_clear()


def test_words_are_recognized_without_config_files(tessdata_directory):
    assert ocr.decode_words(ocr.recognize_words(draw_word("Invoice"), "eng"))[0] == ["Invoice"]


@pytest.mark.parametrize("language", ["deu", "eng+deu"])
def test_corrupt_language_file_raises(tessdata_directory, language):
    (tessdata_directory / "deu.traineddata").write_text("<html>Not found</html>")
    with pytest.raises(InputError, match=r"cannot load deu\.traineddata"):
        ocr.recognize_words(draw_word("Invoice"), language)


def test_remote_file_is_downloaded_once(tmp_path, save_pages, monkeypatch):
    words = ["Invoice", "Total", "Amount"]
    save_pages("data/a/0.tif", *map(draw_word, words))
    for index, word in enumerate(["Letter", "Dear", "Regards"]):
        save_pages(f"data/b/{index}.png", draw_word(word))
    dataset = load_dataset((tmp_path / "data").as_uri())
    downloads = []
    open_local_copy = page_cache.open_local_copy

    def record_download(location):
        downloads.append(location)
        return open_local_copy(location)

    monkeypatch.setattr(page_cache, "open_local_copy", record_download)
    monkeypatch.setattr(ocr, "_PAGES_PER_BATCH", 2)
    encoded = ocr.load_or_extract_words(dataset, "eng", map_threads)[:3]
    assert [ocr.decode_words(page)[0] for page in encoded] == [[word] for word in words]
    assert len(downloads) == len(set(downloads)) == 4
