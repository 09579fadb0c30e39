import shutil
from pathlib import Path

import pytest

from ticrl.cluster.job_bundle import create_job_spec, write_bundle
from ticrl.cluster.job_main import prepare_job
from ticrl.errors import InputError

ROOT = Path(__file__).parents[2]


def test_config_files_are_bundled_and_data_is_not(tmp_path, monkeypatch):
    client_directory, bundle = tmp_path / "client_directory", tmp_path / "bundle"
    for name in ("a/spec.yaml", "b/spec.yaml", "pages.csv"):
        (client_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (client_directory / name).write_text(name)
    monkeypatch.chdir(client_directory)
    monkeypatch.setenv("HOME", str(tmp_path))
    command = ["sweep", "a/spec.yaml", "pages.csv", "--config", "b/spec.yaml", "--policy", "x.yml"]
    spec = create_job_spec([*command, "--out", "s3://bucket/run"], bundle)
    shutil.rmtree(client_directory)

    arguments = prepare_job(spec, bundle)

    assert [Path(arguments[index]).read_text() for index in (1, 4)] == [
        "a/spec.yaml",
        "b/spec.yaml",
    ]
    assert (arguments[2], arguments[6]) == ("pages.csv", "x.yml")
    assert Path.cwd() == tmp_path


@pytest.mark.parametrize("out", [["--out", "runs/new"], ["--out=runs/new"]])
def test_inaccessible_output_directory_is_named_in_error(out, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    spec = create_job_spec(["fit", *out], tmp_path)
    assert prepare_job(spec, tmp_path) == ["fit", "--out", "runs/new"]
    (tmp_path / "runs").rmdir()
    with pytest.raises(InputError, match=f"cannot access {tmp_path}/runs"):
        prepare_job(spec, tmp_path)
    assert create_job_spec(["--out", "s3://b/r"], tmp_path).output_ancestor is None


@pytest.mark.parametrize("command", ["run", "fit", "sweep", "audit", "evaluate"])
def test_default_output_requires_shared_working_directory(command, tmp_path, monkeypatch):
    working_directory = tmp_path / "work"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    spec = create_job_spec([command, "scans"], tmp_path)
    assert prepare_job(spec, tmp_path) == [command, "scans"]

    working_directory.rename(tmp_path / "submitter")
    with pytest.raises(InputError, match=r"does not share .*/work.* Set --out"):
        prepare_job(spec, tmp_path)
    # A node's own directory with the same path.
    working_directory.mkdir()
    with pytest.raises(InputError, match="does not share"):
        prepare_job(spec, tmp_path)


@pytest.mark.parametrize("command", [["doctor"], ["fit", "--help"], ["fit", "--out=s3://b/r"]])
def test_other_commands_need_no_shared_working_directory(command, tmp_path):
    assert create_job_spec(command, tmp_path).working_directory_inode is None


@pytest.mark.parametrize("flag", [["--corrections", "rows.csv"], ["--corrections=rows.csv"]])
def test_corrections_are_bundled_and_a_label_table_is_not(flag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("pages.csv", "rows.csv"):
        Path(name).write_text(name)
    spec = create_job_spec(["fit", "pages.csv", *flag], tmp_path / "bundle")
    Path("rows.csv").unlink()
    *arguments, corrections = prepare_job(spec, tmp_path / "bundle")
    assert arguments == ["fit", "pages.csv", "--corrections"]
    assert (Path(corrections).name, Path(corrections).read_text()) == ("rows.csv", "rows.csv")


@pytest.mark.parametrize(
    ("command", "reads_run_directory"),
    [(["fit", "scans", "--init"], True), (["evaluate"], True), (["predict"], False)],
)
def test_model_is_not_separated_from_its_training_pages(command, reads_run_directory, tmp_path):
    (model := tmp_path / "model.safetensors").touch()
    command = [*command, str(model)]
    assert create_job_spec(command, tmp_path / "bundle").bundled_indices == [len(command) - 1]
    (tmp_path / "run.json").touch()
    spec = create_job_spec(command, tmp_path / "bundle")
    assert (spec.arguments == command) == reads_run_directory


def test_relative_tracker_database_requires_shared_working_directory(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    relative, absolute = (
        create_job_spec(["fit", "--out=s3://b/r", f"--tracker=sqlite:///{path}"], tmp_path)
        for path in ("mlflow.db", "/shared/mlflow.db")
    )
    (tmp_path / "work").rename(tmp_path / "submitter")
    assert absolute.working_directory_inode is None
    with pytest.raises(InputError, match=r"does not share .* Set --tracker"):
        prepare_job(relative, tmp_path)


def test_bundle_contains_shipped_sweep_specs_inside_package(tmp_path):
    write_bundle(create_job_spec(["sweep", "quick", "scans"], tmp_path), tmp_path)
    actual = {path.name: path.read_bytes() for path in (tmp_path / "ticrl/tune_jobs").iterdir()}
    assert actual == {path.name: path.read_bytes() for path in (ROOT / "tune_jobs").iterdir()}
    assert "quick.yaml" in actual


def test_only_startup_variables_enter_runtime_env(tmp_path):
    public = dict.fromkeys(["LD_LIBRARY_PATH", "PYTHONPATH", "OMP_NUM_THREADS"], "value")
    private = dict.fromkeys(["AWS_SECRET_ACCESS_KEY", "TICRL_CACHE", "RAY_AUTH_TOKEN", "X"], "key")
    spec = create_job_spec(["doctor"], tmp_path, public | private)
    assert spec.select_variables(at_startup=True) == public
    assert spec.select_variables(at_startup=False) == private
