import json
import os
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.decoding import decode_file
from ticrl.data.dataset import load_dataset
from ticrl.data.files import UnreadableFileError, find_files
from ticrl.data.split_files import write_splits
from ticrl.errors import InputError
from ticrl.storage.directory import Directory
from ticrl.storage.filesystem import upload_file
from ticrl.storage.uri import join_uri

SYSTEM_FILES = [
    "a/Thumbs.db",
    "a/._0.png",
    ".DS_Store",
    ".ipynb_checkpoints/0.png",
    "__MACOSX/a/0.png",
]


def write_files(directory, *names, content=b"not an image"):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def test_every_file_is_read_or_skipped_except_system_files(data_directory, save_pages):
    save_pages("data/Reçus 2020/mai/ÉTÉ #1 [a].TIF")
    save_pages("data/Rec\u0327us 2020/.hidden.JPEG")
    write_files(data_directory, *SYSTEM_FILES, "README.txt", "b/notes.png")
    (data_directory / "a/loop").symlink_to(data_directory)
    (data_directory / "a/dangling.png").symlink_to("missing")
    dataset = load_dataset(data_directory)
    assert dataset.classes == ["Reçus 2020", "a", "b"]
    assert dataset.skipped["path"].tolist() == ["README.txt", "a/dangling.png", "b/notes.png"]
    assert (dataset.file_count, len(dataset.table)) == (15, 12)
    assert [dataset.classes[label] for label in dataset.labels] == dataset.table["label"].tolist()
    for row, path in enumerate(dataset.table["path"]):
        np.testing.assert_array_equal(
            dataset.pixels[row : row + 1], decode_file(f"{data_directory}/{path}", 224)
        )


def test_non_utf8_file_name_is_read(data_directory, save_pages):
    save_pages("scan.png").rename(data_directory / "a" / os.fsdecode(b"caf\xe9.png"))
    assert "a/caf\\xe9.png" in load_dataset(data_directory).table["path"].tolist()


def test_file_uri_matches_local_directory(data_directory, save_pages):
    save_pages("data/a/100% é?.png")
    write_files(data_directory, *SYSTEM_FILES)
    local, remote = load_dataset(data_directory), load_dataset(data_directory.as_uri())
    pd.testing.assert_frame_equal(remote.table, local.table)
    local.table.assign(path="../" + local.table["path"]).to_csv(
        data_directory / "a/t.csv", index=False
    )
    assert load_dataset((data_directory / "a/t.csv").as_uri()).keys.tolist() == local.keys.tolist()


@pytest.mark.slow
def test_s3_uri_matches_local_directory(data_directory, save_pages, s3_bucket):
    save_pages("data/a/100% é.png")
    for file in data_directory.glob("*/*"):
        upload_file(file, join_uri(s3_bucket, f"my scans/{file.relative_to(data_directory)}"))
    remote = load_dataset(join_uri(s3_bucket, "my scans"))
    pd.testing.assert_frame_equal(remote.table, load_dataset(data_directory).table)
    table = remote.table.assign(path=remote.table["path"].str.upper())
    table.to_csv(data_directory / "t.csv", index=False)
    upload_file(data_directory / "t.csv", table_uri := join_uri(s3_bucket, "my scans/t.csv"))
    pd.testing.assert_frame_equal(load_dataset(table_uri).table, remote.table)
    with pytest.raises(UnreadableFileError, match="not found"):
        decode_file(f"{s3_bucket}/missing.png", 32)


def test_find_files_accepts_files_directories_and_uris(data_directory):
    write_files(data_directory, *SYSTEM_FILES)
    files = find_files(
        [f"{data_directory}/a", f"{data_directory}/a/0.png", (data_directory / "b").as_uri()]
    )
    assert files[:5] == [f"{data_directory}/a/{index}.png" for index in range(5)]
    assert files[5:] == [(data_directory / f"b/{index}.png").as_uri() for index in range(5)]
    for missing in (f"{data_directory}/missing", (data_directory / "missing").as_uri()):
        with pytest.raises(InputError, match="missing"):
            find_files([missing])


@pytest.mark.parametrize(
    ("directories", "sizes"),
    [
        ({"Train": 5, "valid": 1, "test": 2}, [10, 2, 4]),
        ({"train": 5, "test": 2}, [7, 3, 4]),
        ({"train": 5, "validation": 2}, [10, 4, 0]),
        ({"train": 5}, [6, 2, 2]),
    ],
)
def test_split_directories_are_preserved_and_completed(tmp_path, save_pages, directories, sizes):
    for directory, count in directories.items():
        for index in range(2 * count):
            save_pages(f"{directory}/{'ab'[index % 2]}/{index}.png")
    dataset = load_dataset(tmp_path)
    assert [len(dataset.get_split_indices(split)) for split in ("train", "val", "test")] == sizes
    assert (dataset.table["split"][dataset.table["path"].str.startswith("test/")] == "test").all()


def test_class_may_be_named_test(data_directory):
    (data_directory / "a").rename(data_directory / "test")
    assert load_dataset(data_directory).classes == ["b", "test"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/0.png", "a/1.png"], "needs two classes"),
        (["0.png"], "no class directories"),
        (["a/0.png", "b/0.png"], "The validation split is empty"),
        (["test/a/0.png", "test/b/0.png"], "no training pages"),
        (["train/a/0.png", "val/a/0.png", "test/b/0.png"], "No training page has the label 'b'"),
        (["train/a/0.png", "test/a/0.png", "extra/a/0.png"], "and also 'extra'"),
        ([], "no files"),
    ],
)
def test_untrainable_dataset_is_rejected(tmp_path, save_pages, names, message):
    for name in names:
        save_pages(name)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)


def test_small_and_unreadable_classes_are_reported(data_directory, save_pages):
    save_pages("data/rare/0.png")
    write_files(data_directory, "unreadable/0.png")
    dataset = load_dataset(data_directory)
    assert dataset.table.query("label == 'rare'")["split"].tolist() == ["train"]
    assert "The test split has no pages with the label 'rare'." in dataset.notes
    assert "No file could be read for the label 'unreadable'." in dataset.notes


def test_rvl_cdip_layout_is_read(tmp_path, save_pages):
    for split in ("train", "val", "test"):
        lines = [f"imagesa/{split}/{index}.tif {index}\n" for index in (0, 15)]
        write_files(tmp_path, f"labels/{split}.txt", content="".join(lines).encode())
        for line in lines:
            save_pages(f"images/{line.split()[0]}")
    write_files(
        tmp_path, "images/imagesa/test/0.tif", "images/stray.tif", content=b"II*\0\xff\xff\0\0"
    )
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ["letter", "memo"]
    assert dataset.table["split"].tolist() == ["test", "train", "train", "val", "val"]
    assert dataset.skipped["reason"].str[:7].tolist() == ["damaged", "no labe"]
    write_files(tmp_path, "labels/val.txt", content=b"\nimagesa/val/0.tif 16")
    with pytest.raises(InputError, match=r"val\.txt, line 2"):
        load_dataset(tmp_path)


def test_hub_export_with_inline_images_is_read(
    data_directory, tmp_path, monkeypatch, recording_mapper
):
    monkeypatch.setattr("ticrl.data.page_cache._MAX_INLINE_BYTES", 10_000)
    files = sorted(data_directory.glob("*/*"))
    images = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    features = {"label": {"names": ["memo", "form"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    write_files(tmp_path, "hub/README.md", "hub/data/.gitattributes")
    shards = {
        "train": (images[:8], [0, 1] * 4),
        "test": ([*images[8:], None, images[0]], [0, 1, 1, -1]),
    }
    for split, (cells, labels) in shards.items():
        table = pa.table({"image": cells, "label": labels}, metadata=metadata)
        pq.write_table(table, tmp_path / f"hub/data/{split}-00000-of-00001.parquet", 3)
    dataset = load_dataset(tmp_path / "hub", mapper=recording_mapper)
    assert dataset.table["label"].tolist() == ["memo", "form"] * 5
    assert dataset.skipped["reason"].tolist() == ["empty file", "no label"]
    assert (
        dataset.file_count,
        len(dataset.get_split_indices("val")),
        len(recording_mapper.tasks),
    ) == (12, 2, 11)
    expected = np.concatenate([decode_file(str(file), 224) for file in files[8:]])
    np.testing.assert_array_equal(dataset.pixels[dataset.get_split_indices("test")], expected)
    single_shard = shutil.copy(
        tmp_path / "hub/data/train-00000-of-00001.parquet", tmp_path / "all.parquet"
    )
    assert set(load_dataset(single_shard).table["split"]) == {"train", "val", "test"}
    write_splits(Directory(tmp_path / "run"), dataset.table, dataset.keys, dataset.root)
    assert load_dataset(tmp_path / "run/splits.csv").keys.tolist() == dataset.keys.tolist()


@pytest.mark.slow
def test_public_datasets_have_their_expected_labels(real_data_directory):
    cases = pd.read_csv(real_data_directory / "ingest/expected.csv").dropna(subset="labels")
    assert len(cases)
    for case in cases.itertuples():
        dataset = load_dataset(real_data_directory / "ingest" / case.input)
        counts = sorted(dataset.table["label"].value_counts().items())
        assert " ".join(f"{label}={count}" for label, count in counts) == case.labels, case.input
        assert len(dataset.table) == int(case.page_count), case.input
        if pd.notna(case.test_page_count):
            assert len(dataset.get_split_indices("test")) == case.test_page_count, case.input
