import pandas as pd
import pytest

from ticrl.data.dataset import load_dataset
from ticrl.storage.tables import read_table, write_table
from ticrl.workflows.context import RunContext
from ticrl.workflows.manifest import build_data_inputs
from ticrl.workflows.run_directory import RunDirectory
from ticrl.workflows.score import write_dataset_tables


@pytest.fixture(params=["", "labels.csv"])
def stored_run(request, data_directory, tmp_path, save_pages):
    """A function that loads the data of a run, which skipped a BMP and has the classes a and A."""
    for index in range(3):
        save_pages(f"data/C/{index}.png")
    # `C` sorts where `A` does, and is not merged.
    dataset = load_dataset(data_directory, split_version=1)
    (data_directory / "C").rename(data_directory / "A")
    for column in ("path", "label"):
        dataset.table[column] = dataset.table[column].str.replace("C", "A")
    save_pages("data/b/scan.bmp")
    if request.param:
        rows = [*dataset.table[["path", "label"]].to_numpy().tolist(), ["b/scan.bmp", "b"]]
        pd.DataFrame(rows, columns=["path", "label"]).to_csv(data_directory / request.param)

    directory = RunDirectory(tmp_path / "run")
    digest = build_data_inputs(dataset)["data"]["pages"]
    directory.write_steps({"data": {"pages": digest}, "score": {"seed": 0}})
    write_table(directory, "splits.csv", dataset.table)
    skipped = pd.DataFrame({"path": ["b/scan.bmp"], "reason": ["unsupported format"]})
    write_table(directory, "skipped.csv", skipped)
    return lambda **settings: RunContext.create(
        data_directory / request.param, directory.local, **settings
    ).load_dataset()


def matches_manifest(dataset, tmp_path):
    recorded = RunDirectory(tmp_path / "run").read_steps()["data"]["pages"]
    return build_data_inputs(dataset)["data"]["pages"] == recorded


def test_run_resumes_repeatedly_with_its_pages_and_labels(stored_run, tmp_path):
    for _ in range(2):
        dataset = stored_run()
        assert dataset.classes == ["A", "a", "b"]
        assert matches_manifest(dataset, tmp_path)
        write_dataset_tables(dataset, RunDirectory(tmp_path / "run"))
    assert read_table(tmp_path / "run/skipped.csv")["path"].tolist() == ["b/scan.bmp"]
    assert not matches_manifest(stored_run(seed=1), tmp_path)


@pytest.mark.parametrize("change", ["add", "modify", "remove", "relabel"])
def test_changed_data_differs_from_the_manifest(
    stored_run, data_directory, tmp_path, save_pages, change
):
    table = data_directory / "labels.csv"
    text = table.read_text() if table.exists() else ""
    if change == "add":
        save_pages("data/b/new.png")
        text += "99,b/new.png,b\n"
    elif change == "modify":
        save_pages("data/b/0.png")
    elif change == "remove":
        (data_directory / "b/0.png").unlink()
    elif table.exists():
        text = text.replace("b/0.png,b", "b/0.png,a")
    else:
        (data_directory / "b/0.png").rename(data_directory / "a/moved.png")
    if table.exists():
        table.write_text(text)
    assert not matches_manifest(stored_run(), tmp_path)
