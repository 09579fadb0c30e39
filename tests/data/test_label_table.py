import shutil

import pandas as pd
import pytest

from ticrl.data.dataset import load_dataset
from ticrl.data.readers.columns import ColumnNames
from ticrl.data.readers.factory import read_listing
from ticrl.errors import InputError
from ticrl.storage.directory import Directory
from ticrl.storage.tables import write_table

LABELS = ["NA", "007", "1.0", "7", "Reçu"]
CANONICAL_CSV = "path,label\n" + "".join(
    f"{directory}/{index}.png,{label}\n" for directory in "ab" for index, label in enumerate(LABELS)
)


@pytest.fixture
def load_csv(data_directory):
    def load_csv(text, encoding="utf-8"):
        (data_directory / "labels.csv").write_bytes(text.encode(encoding))
        return load_dataset(data_directory / "labels.csv")

    return load_csv


def test_csv_formatting_variants_are_equivalent(load_csv):
    header, *rows = CANONICAL_CSV.splitlines(keepends=True)
    expected = load_csv(CANONICAL_CSV)
    assert expected.classes == sorted(LABELS)
    for text in [
        CANONICAL_CSV.replace(",", ";"),
        CANONICAL_CSV.replace(",", "\t"),
        "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", "\r"),
        CANONICAL_CSV.replace("path,label", "File Name,LABEL"),
        CANONICAL_CSV.replace(",", " , ").replace("\n", "\u00a0\n"),
        CANONICAL_CSV.replace("\n", "\n,\n\n"),
        "Scans of 2024, all boxes\n\n" + CANONICAL_CSV.replace(",", ";"),
        CANONICAL_CSV.replace("/", "\\"),
        CANONICAL_CSV.replace("\na/", "\n./a/"),
        CANONICAL_CSV.replace("\n", ",,\n"),
        CANONICAL_CSV.replace("NA", ' "NA" ').replace("ç", "c\u0327", 1).rstrip(),
        header + "".join(reversed(rows)),
        CANONICAL_CSV + CANONICAL_CSV,
    ]:
        pd.testing.assert_frame_equal(load_csv(text).table, expected.table, obj=repr(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a/0.png,x\n", "needs a header row"),
        ("path,label\n", "no rows"),
        ("path,label,Label\na/0.png,x,y\n", "two columns named 'label'"),
        ("Title\npath,label\n\na/0.png,\n", "row 4: 'a/0.png' has no label"),
        ("path,label\n,x\n", "row 2: the path is empty"),
        ("path,label\na/0.png,Smith, John\n", "row 2: more cells"),
        ('path,label,note\na/0.png,x,"5 inch\na/1.png,y,\n', "row 2: a quote is not closed"),
        ('path,label\n"a/0.png,x\n"a/1.png,y\n', "row 2: the path .* line break"),
        ("path,label\na/0.png,\u200b\n", "row 2: 'a/0.png' has no label"),
        ("path;kind\na/0.png;x\n", "named 'label', but has 'path', 'kind'.* --label-column"),
        ("path,label,split\na/0.png,x,train\na/1.png,x,tset\n", "row 3: .* not 'tset'"),
        ("path,label,split\na/0.png,x,train\na/1.png,x,\n", "row 3: the split must be"),
        ("path,label,page\na/0.png,x,0\n", "row 2: the page must be a positive integer"),
        ("path,label,page\na/0.png,x,2\n", "row 2: 'a/0.png' has no page 2"),
        ("path,label\nelsewhere/0.png,x\n", "relative to the table"),
    ],
)
def test_invalid_table_is_rejected_with_row_number(load_csv, text, message):
    with pytest.raises(InputError, match=message):
        load_csv(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_excel_text_encodings_are_read(load_csv, encoding):
    dataset = load_csv(CANONICAL_CSV.replace("NA", "Œuvre €"), encoding)
    assert dataset.classes == ["007", "1.0", "7", "Reçu", "Œuvre €"]


def test_missing_file_is_skipped(load_csv):
    dataset = load_csv(CANONICAL_CSV + "missing.png,NA\n")
    assert dataset.skipped.to_numpy().tolist() == [["missing.png", "file not found"]]
    assert dataset.file_count == 11


def test_page_column_labels_single_pages(load_csv, save_pages, draw_page):
    save_pages("data/three.tif", draw_page(), draw_page(), draw_page())
    save_pages("data/two.tif", draw_page(), draw_page())
    extra = "three.tif,NA,1\nthree.tif,007,3.0\ntwo.tif,7,\n"
    dataset = load_csv(CANONICAL_CSV.replace("label", "label,page") + extra)
    tiffs = dataset.table.tail(4)
    assert tiffs["page"].tolist() == [1, 3, 1, 2]
    assert tiffs["label"].tolist() == ["NA", "007", "7", "7"]
    assert tiffs.groupby("path")["split"].nunique().tolist() == [1, 1]
    assert "Pages of listed files that have no row in the table: 1." in dataset.notes


def test_parquet_table_matches_csv(load_csv, data_directory):
    expected = load_csv(CANONICAL_CSV).table
    expected[["path", "label"]].astype({"label": "category"}).to_parquet(
        data_directory / "t.parquet"
    )
    pd.testing.assert_frame_equal(load_dataset(data_directory / "t.parquet").table, expected)


def test_output_table_round_trips_as_data_and_splits(data_directory, save_pages):
    (data_directory / "a").rename(data_directory / "=SUM(A1)")
    for name in (" lead.png", "back\\slash.png", 'q"uote, too.png'):
        save_pages(f"data/b/{name}")
    first = load_dataset(data_directory)
    write_table(Directory(data_directory), "own.csv", first.table.assign(difficulty=-0.5))
    pd.testing.assert_frame_equal(
        load_dataset(data_directory / "own.csv", seed=1).table, first.table
    )
    reloaded = load_dataset(data_directory, seed=1, splits=data_directory / "own.csv")
    pd.testing.assert_frame_equal(reloaded.table, first.table)


def list_rows(path, **names):
    return [
        (entry.path, entry.label, entry.page)
        for entry in read_listing(str(path), ColumnNames(**names)).entries
    ]


def test_workbook_keeps_labels_and_row_numbers(tmp_path):
    table = pd.DataFrame(
        {"Image": ["a", "b", "c"], "Label": ["NA", "007", 7], "page": [1, None, 3]}
    )

    def write_workbook(**sheets):
        with pd.ExcelWriter(tmp_path / "t.xlsx") as writer:
            pd.DataFrame({"Notes": ["Box 1"]}).to_excel(writer, sheet_name="notes")
            pd.DataFrame().to_excel(writer, sheet_name="empty")
            for name, sheet in sheets.items():
                sheet.to_excel(writer, sheet_name=name, startrow=2, index=False)
        return tmp_path / "t.xlsx"

    assert list_rows(write_workbook(data=table)) == [("a", "NA", 1), ("b", "007", 0), ("c", "7", 3)]
    with pytest.raises(InputError, match="row 5: 'b' has no label"):
        list_rows(write_workbook(data=table.assign(Label=["x", None, "y"])))
    with pytest.raises(InputError, match="sheets 'train', 'test'"):
        list_rows(write_workbook(train=table, test=table))
    with pytest.raises(InputError, match="named 'label'"):
        list_rows(write_workbook(data=table[["Image"]]))


def test_json_lines_values_are_read_as_strings(tmp_path):
    (tmp_path / "t.jsonl").write_text(
        '{"path": "a", "label": 7, "boxes": [[1]]}\r\n\n{"label": 1.50, "path": "b", "page": 2}\n'
        '{"path": "c", "label": "2021-03-04", "page": null}'
    )
    expected = [("a", "7", 0), ("b", "1.5", 2), ("c", "2021-03-04", 0)]
    assert list_rows(tmp_path / "t.jsonl") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", b'{"path": "a", "label": "x"}\n{"path"', "row 2: expected one JSON object"),
        ("t.jsonl", b'{"path": "a", "label": ["x"]}', "row 1: .* must be scalars"),
        ("t.jsonl", b'{"path": "a", "label": "x"}\n{"path": "b"}', "row 2: 'b' has no label"),
        ("t.jsonl", b"", "has no columns"),
        ("t.csv", b"", "has no columns"),
        ("t.xlsx", b"path,label", "not a valid Excel file"),
        ("t.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is a binary file"),
    ],
)
def test_malformed_file_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        list_rows(tmp_path / name)


def test_archive_is_named_as_one(data_directory, tmp_path):
    for archive_format in ("zip", "tar", "gztar"):
        archive = shutil.make_archive(tmp_path / "archives/scans", archive_format, data_directory)
        with pytest.raises(InputError, match=r"is an archive\. Extract it"):
            list_rows(archive)
    with pytest.raises(InputError, match=r"Extract the archives 'scans\.tar'"):
        list_rows(tmp_path / "archives")
    with pytest.raises(InputError, match="If it is an archive"):
        list_rows(shutil.copy(archive, tmp_path / "download"))


def test_column_options_override_the_usual_names(tmp_path, data_directory):
    (tmp_path / "t.csv").write_text("path,Scan (ID),label,group\nw,a.png,x,memo\n")
    (entry,) = read_listing(str(tmp_path / "t.csv"), ColumnNames("scan (id)", "Group")).entries
    assert (entry.path, entry.label, entry.group) == ("a.png", "memo", "")
    with pytest.raises(InputError, match="named 'kind'"):
        list_rows(tmp_path / "t.csv", label="kind")
    with pytest.raises(InputError, match="need a table"):
        list_rows(data_directory, label="kind")


@pytest.mark.parametrize("as_uri", [False, True])
def test_path_resolves_to_the_one_file_in_another_case_or_form(data_directory, save_pages, as_uri):
    for name in ("Bu\u0308ro/März.PNG", "A/other.png", "twin.png", "TWIN.png"):
        save_pages(f"data/{name}")
    table = data_directory / "t.csv"
    table.write_text(
        CANONICAL_CSV + "büro\\ma\u0308rz.png,7\na/Other.png,7\nTwin.png,7\nB/0.png,7\nno/0.png,7\n"
    )
    dataset = load_dataset(table.as_uri() if as_uri else table)
    assert len(dataset.table) == 12
    assert {"Bu\u0308ro/März.PNG", "A/other.png"} < set(dataset.table["path"])
    assert dataset.skipped.to_numpy().tolist() == [
        ["B/0.png", "file not found"],
        ["Twin.png", "ambiguous path: matches 'TWIN.png', 'twin.png'"],
        ["no/0.png", "file not found"],
    ]


def test_mixed_encodings_are_rejected_and_windows_1252_is_reported(tmp_path):
    path, text = tmp_path / "t.csv", "path,label\na,Überweisung\n"
    path.write_bytes(text.encode() + "b,Überweisung\n".encode("cp1252"))
    with pytest.raises(InputError, match="line 3: not valid UTF-8, although line 2 is"):
        read_listing(str(path), ColumnNames())
    for encoding, note_count in [("cp1252", 1), ("utf-8", 0), ("utf-16", 0)]:
        path.write_bytes(text.encode(encoding))
        notes = read_listing(str(path), ColumnNames()).notes
        assert ["read as Windows-1252" in note for note in notes] == [True] * note_count


def test_equal_json_numbers_are_one_label(tmp_path):
    numbers = ["1", "1.0", "1e0", "2.50", "2.5", '"1.0"']
    path = tmp_path / "t.jsonl"
    path.write_text("".join(f'{{"path": "a", "label": {number}}}\n' for number in numbers))
    labels = [entry.label for entry in read_listing(str(path), ColumnNames()).entries]
    assert labels == ["1", "1", "1", "2.5", "2.5", "1.0"]
