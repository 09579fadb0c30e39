"""Tests of the listing of each directory layout. No file is decoded, so the files are empty."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ticrl.data.readers.columns import ColumnNames
from ticrl.data.readers.factory import read_listing
from ticrl.errors import InputError


@pytest.fixture
def list_files(tmp_path):
    """A function that creates the space-separated `paths` and `texts`, and lists the directory."""

    def list_files(paths, texts=None, **names):
        for path, text in (dict.fromkeys(paths.split(" "), "") | (texts or {})).items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        return read_listing(str(tmp_path), ColumnNames(**names))

    return list_files


def format_entries(listing):
    return " ".join(f"{entry.label}:{entry.split}" for entry in listing.entries)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("test_set/a/0 training_set/b/0", "a:test b:train"),
        ("testing/a/0 train_data/b/0 val2017/c/0", "a:test b:train c:val"),
        ("eval/a/0 train/b/0", "a:test b:train"),
        ("01-Train/a/0 02.DEV/b/0 TestSet/c/0", "a:train b:val c:test"),
        ("seg_test/a/0 seg_train/a/2020/0", "a:test a:train"),
        ("test/a/0 train_val/b/0", "a:test b:train"),
        ("README.md data/README.md data/test/a/0 data/train/b/0", "a:test b:train"),
        ("train_test_split/test/a/0 train_test_split/train/b/0", "a:test b:train"),
        ("README.md data/a/0 data/b/0", "a: b:"),
        ("a/test/0 a/train/0 b/train/0", "a:test a:train b:train"),
        ("a/test_1.png a/train_1.png b/train-2.jpg", "a:test a:train b:train"),
        ("a/a_test_1.png a/a_train_1.png b/b_train_1.png", "a:test a:train b:train"),
        ("a/test_result_0.png a/training_plan_1.png b/training_plan_1.png", "a: a: b:"),
        ("a/test_1.png b/train_1.png", "a: b:"),
        ("eye_test/eye_test_1.png training_plan/training_plan_1.png", "eye_test: training_plan:"),
        ("test_report/0 training_report/0", "test_report: training_report:"),
        ("evaluation/0 training/0", "evaluation: training:"),
        ("data/evaluation/0 data/training/0", "evaluation: training:"),
        ("a/test_1.png a/train_1.png b/1.png", "a: a: b:"),
        ("a/0 a/test/0 b/0", "a: a: b:"),
        ("blood_test/2020/0 urine_test/2020/0", "blood_test: urine_test:"),
        ("test_report/0 training_certificate/0", "test_report: training_certificate:"),
        ("invoice/2020/0 training/2020/0", "invoice: training:"),
        ("contest/a/0 trainee/a/0", "contest: trainee:"),
        ("test1/0 test2/0", "test1: test2:"),
        ("data/x/0 memo/0", "data: memo:"),
    ],
)
def test_directories_give_labels_and_splits(list_files, paths, expected):
    assert format_entries(list_files(paths)) == expected


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("training_set/0 test_set/0", "no class directories"),
        ("train/0 test/0", "no class directories"),
        ("training/a/0 training/b/0 holdout/a/0 holdout/b/0", "and also 'holdout'"),
        ("learn/a/0 learn/b/0 test/a/0 test/b/0", "and also 'learn'"),
        ("train_aug/a/0 train_aug/b/0 test_raw/a/0 test_raw/b/0", "and also 'test_raw'"),
        ("training_report/2023/0 test_report/2023/0", "could be splits or classes"),
        ("training_set/a/0 holdout/a/0", "and also 'holdout'"),
        ("seg_train/a/0 seg_test/a/0 seg_pred/0", "and also 'seg_pred'"),
        ("data/train/a/0 data/test/a/0 assets/logo.png", "and also 'assets'"),
        ("en/train/a/0 de/train/a/0", "configurations: 'de', 'en'"),
        ("0.png labels.csv", "To use the labels in 'labels.csv'"),
    ],
)
def test_ambiguous_directories_are_rejected(list_files, paths, message):
    with pytest.raises(InputError, match=message):
        list_files(paths)


@pytest.mark.parametrize(
    ("classes", "subdirectories"),
    [
        ("training_certificate performance_evaluation", "2023 2024"),
        ("training_record test_report evaluation_form", "alice bob"),
        ("training_report test_report invoice", "2023 2024"),
        ("training evaluation invoice", "2023-01 2023-02"),
    ],
)
def test_nested_classes_with_keywords_are_not_splits(list_files, classes, subdirectories):
    paths = [f"{label}/{name}/0" for label in classes.split() for name in subdirectories.split()]
    actual = {(entry.label, entry.split) for entry in list_files(" ".join(paths)).entries}
    assert actual == {(label, "") for label in classes.split()}


def test_split_aliases_and_unused_tables_are_reported(list_files):
    assert list_files("eval/a/0 train/a/0 labels.xlsx").notes == [
        "To use the labels in 'labels.xlsx', pass that file as the data.",
        "Split directories: 'eval' is test, 'train' is train.",
    ]


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["Invoice", "invoice"], "invoice"),
        (["Invoice", "Invoice", "INVOICE"], "Invoice"),
        (["Reçu", "Rec\u0327u"], "Reçu"),
        (["memo", "me\u200bmo", "me\u200bmo", "\ufeffmemo", "me\u00admo\ufe0f"], "memo"),
        (["file", "file", "\ufb01le", "\uff46ile"], "file"),
        (["İrsaliye", "İrsaliye", "irsaliye"], "İrsaliye"),
    ],
)
def test_spellings_merge_in_directories_and_tables(list_files, tmp_path, spellings, expected):
    rows = {f"{label}/{index}": label for index, label in enumerate([*spellings, "other"])}
    table = "path,label\n" + "".join(f"{path},{label}\n" for path, label in rows.items())
    from_directories = list_files(" ".join(rows), {"t.txt": table})
    for listing in (from_directories, read_listing(str(tmp_path / "t.txt"), ColumnNames())):
        assert {entry.label for entry in listing.entries} == {expected, "other"}
        (note,) = listing.notes
        assert note.endswith(f"into the class '{expected}'.")
        assert note.isprintable()


def test_accents_and_punctuation_distinguish_classes(list_files):
    assert (
        format_entries(list_files("a-b/0 a_b/0 resume/0 résumé/0")) == "a-b: a_b: resume: résumé:"
    )


@pytest.mark.parametrize(
    ("paths", "metadata_directories", "expected"),
    [
        ("0 1", [""], "x: y:"),
        ("box1/0 box2/1", [""], "x: y:"),
        ("box1/0 box2/1", ["box1/", "box2/"], "x: y:"),
        ("data/images/0 data/images/1", ["data/"], "x: y:"),
        ("test/0 train/box/1", ["test/", "train/"], "x:test y:train"),
        ("data/dev/0 data/train/1", ["data/dev/", "data/train/"], "x:val y:train"),
        ("test/0 train/1", [""], "x:test y:train"),
        ("blood_test/0 invoice/1", [""], "x: y:"),
        ("test_report/0 training_report/1", [""], "x: y:"),
        ("evaluation/0 training/1", [""], "x:test y:train"),
    ],
)
@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_metadata_overrides_directory_names(
    list_files, paths, metadata_directories, expected, name
):
    texts = {}
    for directory in metadata_directories:
        rows = [
            {"file_name": path.removeprefix(directory), "label": label}
            for path, label in zip(paths.split(), "xy", strict=True)
            if path.startswith(directory)
        ]
        csv_lines = ["file_name,label", *(",".join(row.values()) for row in rows)]
        texts[directory + name] = "\n".join(csv_lines if "csv" in name else map(json.dumps, rows))
    listing = list_files(paths, texts)
    assert format_entries(listing) == expected
    assert [entry.path for entry in listing.entries] == paths.split()
    assert not listing.skipped


def test_files_without_a_metadata_label_are_skipped(list_files):
    metadata = {"metadata.csv": "scan_file_name,kind\na/0,x\na/1,\n"}
    listing = list_files("a/0 a/1 b/2", metadata, label="kind")
    assert format_entries(listing) == "x:"
    assert listing.skipped == {"a/1": "no label", "b/2": "no label: not listed in a metadata file"}
    with pytest.raises(InputError, match="--label-column"):
        list_files("a/0")


@pytest.mark.parametrize("header", ["box,year", "filename,category", "filename,scanned"])
def test_metadata_without_file_name_is_an_ordinary_file(list_files, header):
    listing = list_files("a/0 b/0", {"metadata.csv": f"{header}\na/0,x\n"})
    assert (format_entries(listing), list(listing.skipped)) == ("a: b:", ["metadata.csv"])


def test_metadata_without_labels_keeps_class_directories(list_files):
    with pytest.raises(InputError, match="--label-column"):
        list_files("a/0", {"metadata.csv": "file_name,scanned\na/0,2020\n"})
    listing = list_files("b/0")
    assert format_entries(listing) == "a: b:"
    assert "The labels are the directory names" in listing.notes[-1]


def test_split_without_metadata_is_labeled_by_directory(list_files):
    metadata = {"train/metadata.csv": "file_name,label\n0,a\n1,b\n"}
    listing = list_files("README.md test/a/0 test/b/0 train/0 train/1", metadata)
    assert format_entries(listing) == "a:train b:train a:test b:test"
    assert list(listing.skipped) == ["README.md"]


def test_metadata_of_only_some_classes_is_rejected(list_files):
    with pytest.raises(InputError, match="metadata file in 'a', but none for 'b', 'c'"):
        list_files("a/0 b/0 c/0", {"a/metadata.csv": "file_name,label\n0,a\n"})


@pytest.mark.parametrize(
    ("labels", "expected"), [("-1 0 1", "-1: 0: 1:"), ("-1 a b", "a: b:"), ("-1 -1 -1", "")]
)
def test_minus_one_is_a_class_among_numbers(list_files, labels, expected):
    rows = "".join(f"{index},{label}\n" for index, label in enumerate(labels.split()))
    listing = list_files("0 1 2", {"metadata.csv": "file_name,label\n" + rows})
    assert format_entries(listing) == expected


def test_metadata_of_several_configurations_is_rejected(list_files):
    texts = {f"{name}/train/metadata.csv": "file_name,label\n0,x" for name in ("de", "en")}
    with pytest.raises(InputError, match="configurations: 'de', 'en'"):
        list_files("de/train/0 en/train/0", texts)


def test_other_split_lists_do_not_get_rvl_cdip_names(list_files):
    texts = {"labels/train.txt": "a 1.png 0\nscans/b.png 20", "labels/test.txt": "c.png 0"}
    listing = list_files("images/c.png scans/b.png", texts)
    assert format_entries(listing) == "0:test 0:train 20:train"
    expected_paths = ["images/c.png", "images/a 1.png", "scans/b.png"]
    assert [entry.path for entry in listing.entries] == expected_paths


def list_shards(root, paths, class_names=("ab", "ab")):
    for path, names in zip(paths.split(), class_names, strict=True):
        metadata = json.dumps({"info": {"features": {"label": {"names": list(names)}}}})
        table = pa.table(
            {"image": [{"bytes": b""}], "label": [0]}, metadata={"huggingface": metadata}
        )
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, root / f"{path}.parquet")
    return read_listing(str(root), ColumnNames())


@pytest.mark.parametrize(
    "paths",
    [
        "data/eval-00000-of-00001-9f86d0 data/train-00000-of-00001-a3b4c5",
        "default/test/0000 default/train/0000",
        "en/partial-test/0000 en/train/0000",
        "split=test/year=2020/part-0 split=train/year=2021/part-0",
    ],
)
def test_shards_of_one_configuration_are_combined(tmp_path, paths):
    listing = list_shards(tmp_path, paths, ("b", "ab"))
    assert format_entries(listing) == "b:test a:train"


@pytest.mark.parametrize(
    ("paths", "class_names"),
    [
        ("de/train-00000-of-00001 en/train-00000-of-00001", ("ab", "ab")),
        ("de/train/0000 en/train/0000", ("ab", "ab")),
        ("data/de-train data/en-train", ("ab", "ab")),
        ("forms receipts", ("ab", "cd")),
    ],
)
def test_several_hub_configurations_are_rejected(tmp_path, paths, class_names):
    with pytest.raises(InputError, match=r"several .*configurations"):
        list_shards(tmp_path, paths, class_names)
