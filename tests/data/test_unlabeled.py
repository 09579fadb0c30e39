import shutil

import numpy as np
import pytest

from tests.data.decoding import decode_file
from tests.data.test_deduplication import simulate_rescan
from ticrl.data.dataset import load_dataset
from ticrl.data.decoders.factory import read_pages
from ticrl.data.unlabeled import load_unlabeled_pages
from ticrl.errors import InputError


def test_duplicates_and_blank_pages_are_excluded(data_directory, tmp_path, save_pages, draw_page):
    dataset = load_dataset(data_directory, image_size=64)
    rescan = simulate_rescan(read_pages(data_directory / "a/1.png")[0])
    save_pages("extra/mixed.tif", rescan, np.full((300, 200), 255, np.uint8), draw_page())
    new_page = save_pages("extra/box/new.png")
    shutil.copy(new_page, tmp_path / "extra/new copy.png")
    shutil.copy(data_directory / "b/0.png", tmp_path / "extra/copy.png")
    (tmp_path / "extra/notes.txt").write_text("not an image")
    pages = load_unlabeled_pages(tmp_path / "extra", dataset, image_size=32)
    assert pages.table.to_numpy().tolist() == [["box/new.png", 1], ["mixed.tif", 3]]
    np.testing.assert_array_equal(pages.pixels[:1], decode_file(str(new_page), 32))
    assert (len(pages.keys), len(pages.files)) == (2, 2)
    assert pages.skipped["path"].tolist() == ["notes.txt"]
    assert [note.partition("they ")[2] for note in pages.notes] == [
        "are blank: 1.",
        "duplicate a labeled page: 2.",
        "duplicate another unlabeled page: 1.",
    ]


def test_other_pages_of_a_labeled_file_are_excluded(data_directory, save_pages, draw_page):
    table = load_dataset(data_directory).table[["path", "page", "label"]]
    document = save_pages("data/two.tif", draw_page(), draw_page())
    (data_directory / "t.csv").write_text(table.to_csv(index=False) + "two.tif,1,a\n")
    with pytest.raises(InputError, match=r"no usable .* share a file with a labeled page: 1"):
        load_unlabeled_pages(document, load_dataset(data_directory / "t.csv"))
