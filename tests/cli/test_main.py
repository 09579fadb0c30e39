"""The command line's exit codes, error messages and import cost."""

import re
from pathlib import Path

import pytest

from tests.clusters import run_python, run_ticrl

INVALID_YAML_FILES = sorted(Path(__file__).parents[3].glob("shared/data/ingest/yaml/*"))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """An empty working directory, in which no relative path exists."""
    monkeypatch.chdir(tmp_path)


# `missing-data` is itself invalid, so each case asserts the message of its own argument.
@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("fit missing-data", "missing-data"),
        ("fit missing-data --schedule agnet", "schedule = 'agnet'"),
        ("fit missing-data --epochs 0", r"classifier\.epochs = 0"),
        ("fit missing-data --policy missing-policy.safetensors", r"missing-policy\.safetensors"),
        ("score missing-data --set noise", "--set takes NAME=VALUE, got 'noise'"),
        ("score missing-data --set out=other", "no setting 'out'"),
        ("score missing-data --workers 0", "workers = 0"),
        ("predict missing-run missing-data", r"missing-run/model\.safetensors"),
        ("predict missing-run missing-data --workers 2", "requires --out"),
        ("sweep missing-spec.yaml missing-data", r"missing-spec\.yaml"),
    ],
)
def test_invalid_argument_exits_with_2_and_is_named(command, expected_message, capsys):
    assert run_ticrl(*command.split()) == 2

    (message,) = capsys.readouterr().err.splitlines()
    assert re.search(expected_message, message)


@pytest.mark.parametrize("command", ["fit missing-data --config FILE", "sweep FILE missing-data"])
@pytest.mark.parametrize("path", INVALID_YAML_FILES, ids=lambda path: path.name)
def test_invalid_yaml_file_exits_with_2_and_one_short_line(command, path, capsys):
    assert run_ticrl(*(path if word == "FILE" else word for word in command.split())) == 2

    stdout, stderr = capsys.readouterr()
    (message,) = stderr.splitlines()
    assert stdout == ""
    assert len(message) < 500
    assert path.name in message or "epochs = 1e+308" in message


def test_help_imports_no_large_library():
    import_log = run_python("-X", "importtime", "-m", "ticrl", "--help").stderr

    assert "cyclopts" in import_log
    for name in ("numpy", "pandas", "pydantic", "ray", "torch"):
        assert f" {name}\n" not in import_log


def test_main_configures_malloc(monkeypatch):
    calls = []
    monkeypatch.setattr("ticrl.cli.configure_malloc", lambda: calls.append("configure_malloc"))

    assert run_ticrl("--help") == 0
    assert calls == ["configure_malloc"]
