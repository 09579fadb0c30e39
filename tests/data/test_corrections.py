import shutil

import numpy as np
import pandas as pd
import pytest
import xlsxwriter

from ticrl.data.corrected_dataset import load_unreviewed_pages
from ticrl.data.corrections import Corrections
from ticrl.data.dataset import load_dataset
from ticrl.data.page_cache import get_content_key
from ticrl.data.synthetic import generate_pages
from ticrl.errors import InputError


@pytest.fixture
def empty_cache():
    """Overrides the per-test cache, so that the pages are decoded once."""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Pages in the classes `007`, `=sum` and `mémo`, with 3 unlabeled pages beside them."""
    root = tmp_path_factory.mktemp("corrections")
    pages = generate_pages(root / "pages", page_count=39, num_classes=3, label_noise=0)
    (root / "unlabeled").mkdir()
    for directory, name in zip(sorted(pages.iterdir()), ["007", "=sum", "mémo"], strict=True):
        path = min(directory.iterdir())
        path.rename(root / "unlabeled" / path.name)
        directory.rename(pages / name)
    return pages


@pytest.fixture(scope="module")
def dataset(data):
    return load_dataset(data)


def get_rows(pages):
    return pages.table.assign(digest=[*map(get_content_key, pages.keys)], action="")


def write_rows(directory, rows):
    rows.to_csv(directory / "corrections.csv", index=False)
    return directory / "corrections.csv"


@pytest.mark.parametrize("seed", range(3))
def test_corrections_change_only_their_pages_and_no_split(data, dataset, tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows = get_rows(dataset).sample(8, random_state=seed)
    rows["label"] = rng.choice(dataset.classes, 8)
    rows.loc[rows.index[:2], "action"] = "exclude"
    corrected = load_dataset(data, corrections=write_rows(tmp_path, rows))
    expected = dataset.table.copy()
    expected.loc[rows.index, "label"] = rows["label"]
    expected = expected.drop(rows.index[:2])
    pd.testing.assert_frame_equal(corrected.table, expected.reset_index(drop=True))
    assert np.array(corrected.classes)[corrected.labels].tolist() == expected["label"].tolist()
    np.testing.assert_array_equal(corrected.trusted, expected.index.isin(rows.index))
    np.testing.assert_array_equal(corrected.original_labels, dataset.labels[expected.index])
    np.testing.assert_array_equal(corrected.pixels[:], dataset.pixels[expected.index.to_numpy()])


def test_rows_match_by_content_and_unmatched_rows_are_counted(data, dataset, tmp_path):
    rows = get_rows(dataset).iloc[[0, 0, 1, 2]].reset_index(drop=True)
    rows["label"] = ["=sum", "mémo", "mémo", "mémo"]
    rows.loc[[0, 1], "path"] = "moved.png"
    rows.loc[2, "digest"] = "0" * 32  # The file at this path was replaced.
    rows.loc[3, "digest"] = ""
    corrected = load_dataset(data, corrections=write_rows(tmp_path, rows))
    assert corrected.table["label"][:3].tolist() == ["mémo", "007", "mémo"]
    assert corrected.notes[-2] == "Corrected pages: 2 relabeled."
    assert corrected.notes[-1].startswith(
        "Corrections that match no page: 1 of 4. The first is row 4"
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16", "xlsx"])
def test_file_saved_by_a_spreadsheet(data, dataset, tmp_path, encoding):
    digests = get_rows(dataset)["digest"].iloc[[-1, 0, 1, 2]]
    labels, actions = ["7", "MÉMO", "'=sum", ""], ["relabel", "", "relabel", "Exclude"]
    rows = [["Digest", "Page", "Label", "Action", "Comment"]]
    rows += [[d, "1.0", label, a, ""] for d, label, a in zip(digests, labels, actions, strict=True)]
    path = tmp_path / ("saved.xlsx" if encoding == "xlsx" else "saved.csv")
    if encoding == "xlsx":
        with xlsxwriter.Workbook(path) as workbook:
            sheet = workbook.add_worksheet()
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    else:
        path.write_bytes(
            "".join(";".join(row) + "\r\n" for row in [*rows, [""] * 5]).encode(encoding)
        )
    corrected = load_dataset(data, corrections=path)
    assert corrected.table["label"][corrected.trusted].tolist() == ["mémo", "=sum", "007"]
    assert len(corrected.table) == len(dataset.table) - 1


def test_row_without_a_page_applies_to_every_page_of_its_file(tmp_path):
    (tmp_path / "rows.csv").write_text("path,page,label\n.\\a.pdf,,x\na.pdf,2,y\nb.pdf,3,y\n")
    pages = pd.DataFrame({"path": ["a.pdf"] * 3 + ["b.pdf"], "page": [1, 2, 3, 1], "digest": "d"})
    positions, is_matched = Corrections.read(tmp_path / "rows.csv").match_pages(pages)
    assert (positions.tolist(), is_matched.tolist()) == ([0, 1, 0, -1], [True, True, False])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,page\n{path},1", "has no label column"),
        ("label\n007", "row 2: the digest and the path are both empty"),
        ("path,label\n{path},", "row 2: .* has no label, and its action is not exclude"),
        ("path,label,action\n{path},007,drop", "row 2: the action must be .* not 'drop'"),
        (
            "path,label,suggested_label\n{path},MÉMO,mémo\n{path},007,\n{path},007,mémo",
            r"row 4: .* as in an unreviewed audit\.csv.* add an action column\.",
        ),
        ("path,label\n{path},memmo", "row 2: the label 'memmo' is not one of the data's classes"),
    ],
)
def test_invalid_file_is_rejected(data, dataset, tmp_path, text, message):
    (tmp_path / "rows.csv").write_text(text.format(path=dataset.table["path"][0]), "utf-8")
    with pytest.raises(InputError, match=message):
        load_dataset(data, corrections=tmp_path / "rows.csv")


def test_emptied_class_is_removed_and_untrainable_data_is_rejected(data, dataset, tmp_path):
    rows = get_rows(dataset).query("label == '007'").assign(label="mémo")
    corrected = load_dataset(data, corrections=write_rows(tmp_path, rows))
    assert corrected.classes == ["=sum", "mémo"]
    assert set(corrected.original_labels[corrected.trusted]) == {-1}
    with pytest.raises(InputError, match=r"After the corrections: No training page has .*'007'"):
        load_dataset(data, corrections=write_rows(tmp_path, rows.query("split == 'train'")))
    with pytest.raises(InputError, match="leave 0 classes"):
        load_dataset(
            data, corrections=write_rows(tmp_path, get_rows(dataset).assign(action="exclude"))
        )


def test_findings_follow_the_corrections(data, dataset, tmp_path):
    copy = shutil.copytree(data, tmp_path / "pages")
    rows = get_rows(dataset).iloc[:2]
    for path in rows["path"]:
        shutil.copy(copy / path, copy / "mémo" / f"copy-{path.rpartition('/')[2]}")
    assert load_dataset(copy).findings["kind"].value_counts()["conflict"] == 2
    corrected = load_dataset(
        copy, corrections=write_rows(tmp_path, rows.assign(action=["", "exclude"]))
    )
    assert corrected.findings["kind"].tolist() == ["duplicate"]
    assert not any("conflict" in note for note in corrected.notes)


def test_labeled_pages_of_unlabeled_join_the_training_split(data, dataset, tmp_path):
    source = data.parent / "unlabeled"
    pages = load_unreviewed_pages(source, dataset)
    rows = get_rows(pages).assign(label="mémo", action=["label", "exclude", "label"])
    path = write_rows(tmp_path, rows[:2])
    assert "match no page: 2 of 2" in load_dataset(data, corrections=path).notes[-1]
    corrected = load_dataset(data, corrections=path, unlabeled=source)
    pd.testing.assert_frame_equal(corrected.table[:-1], dataset.table)
    expected_row = [str(source / rows["path"][0]), 1, "mémo", "train"]
    assert corrected.table.iloc[-1].tolist() == expected_row
    assert (corrected.trusted[-1], corrected.original_labels[-1]) == (True, -1)
    np.testing.assert_array_equal(corrected.pixels[-1:], pages.pixels[:1])
    assert corrected.notes[-1] == "Corrected pages: 1 excluded, 1 added to training."
    assert load_unreviewed_pages(source, corrected).keys.tolist() == [pages.keys[2]]
    complete = load_dataset(data, corrections=write_rows(tmp_path, rows), unlabeled=source)
    assert load_unreviewed_pages(source, complete) is None
