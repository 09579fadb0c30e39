import os
import shutil

import pandas as pd
import pytest

from ticrl.data.dataset import load_dataset
from ticrl.data.readers.paths import find_table_root, write_data_root
from ticrl.data.split_files import write_splits
from ticrl.errors import InputError
from ticrl.storage.directory import Directory
from ticrl.storage.tables import write_table


def get_splits_by_key(dataset):
    return dict(zip(dataset.keys, dataset.table["split"], strict=True))


def save_run(dataset, path, run_format=2):
    if run_format == 2:
        write_splits(Directory(path), dataset.table, dataset.keys, dataset.root)
    else:
        keys = dataset.table[["path", "page"]].assign(key=dataset.keys)
        write_table(Directory(path), "splits.csv", dataset.table)
        write_table(Directory(path), "keys.csv", keys)
    return path / "splits.csv"


@pytest.mark.parametrize("run_format", [1, 2])
def test_moved_files_keep_their_splits(data_directory, tmp_path, save_pages, run_format):
    before = load_dataset(data_directory, split_version=run_format)
    splits = save_run(before, tmp_path / "run", run_format)
    # Each file gets the path of another one, or a new path, and new files take the free paths.
    (data_directory / "a").rename(data_directory / "c")
    for index in range(5):
        (data_directory / f"b/{index}.png").rename(save_pages(f"data/a/{(index + 1) % 5}.png"))
        save_pages(f"data/b/{index}.png")
    after = load_dataset(data_directory, seed=5, splits=splits)
    assert get_splits_by_key(after).items() > get_splits_by_key(before).items()
    assert f"Pages that are not listed in {splits}: 5." in after.notes


def test_modified_files_are_matched_by_path(data_directory, tmp_path, save_pages):
    before = load_dataset(data_directory)
    for index in range(5):
        save_pages(f"data/a/{index}.png")
    after = load_dataset(data_directory, seed=5, splits=save_run(before, tmp_path / "run"))
    pd.testing.assert_frame_equal(after.table, before.table)


def test_moved_copy_of_a_train_and_test_file_is_held_out(data_directory, tmp_path):
    shutil.copy(data_directory / "a/0.png", data_directory / "a/copy.png")
    dataset = load_dataset(data_directory)
    dataset.table.loc[[0, 5], "split"] = ["train", "test"]
    splits = save_run(dataset, tmp_path / "run")
    shutil.copy(data_directory / "a/0.png", data_directory / "a/new.png")
    table = load_dataset(data_directory, splits=splits).table.set_index("path")
    actual = table["split"][["a/0.png", "a/copy.png", "a/new.png"]]
    assert actual.tolist() == ["train", "test", "test"]


def test_renaming_files_does_not_change_the_default_split(data_directory):
    before = load_dataset(data_directory)
    for index in range(5):
        (data_directory / f"a/{index}.png").rename(data_directory / f"a/scan{5 - index}.png")
    assert get_splits_by_key(load_dataset(data_directory)) == get_splits_by_key(before)


def test_splits_file_of_a_run_is_valid_data(data_directory, tmp_path, save_pages, draw_page):
    save_pages("data/b/two.tif", draw_page(), draw_page())
    save_pages("scan.png").rename(data_directory / "a" / os.fsdecode(b"caf\xe9.png"))
    expected = load_dataset(data_directory)
    splits = save_run(expected, tmp_path / "run")
    pd.testing.assert_frame_equal(load_dataset(splits, seed=3).table, expected.table)
    (tmp_path / "run/data_root.json").write_text("[]")
    with pytest.raises(InputError, match=r"data_root\.json must be a JSON object"):
        load_dataset(splits)


def test_data_root_keeps_only_public_uri_options(tmp_path):
    options = "endpoint_override=127.0.0.1%3A9000&scheme=http"
    write_data_root(Directory(tmp_path), f"s3://key:secret@bucket/a?sig=secret&{options}&token=x")
    assert find_table_root(str(tmp_path / "splits.csv")) == f"s3://bucket/a?{options}"
