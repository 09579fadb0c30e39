"""The installed package works outside the checkout, and includes its policy and sweep specs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pipeline import build_flags
from ticrl.storage.tables import read_table

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]


def run_command(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def read_files(directory):
    files = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Installations from a wheel and from a git URL. They use this environment's dependencies."""
    directory = tmp_path_factory.mktemp("installed")
    for name in ("ticrl", "tune_jobs"):
        shutil.copytree(ROOT / name, directory / "source" / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, directory / "source")
    for command in (["init"], ["add", "."], ["commit", "-m", "Source"]):
        run_command(*GIT, *command, cwd=directory / "source")
    pip = [sys.executable, "-m", "pip"]
    run_command(*pip, "wheel", "--no-deps", "--wheel-dir", directory, directory / "source")
    sources = {
        "wheel": next(directory.glob("*.whl")),
        "git": f"git+{(directory / 'source').as_uri()}",
    }
    for name, source in sources.items():
        run_command(
            *pip, "install", "--no-deps", "--no-compile", "--target", directory / name, source
        )
    return directory


def test_wheel_and_git_url_install_the_same_package(installed):
    files = read_files(installed / "wheel" / "ticrl")
    assert files == read_files(installed / "git" / "ticrl")
    assert {"py.typed", "policy.safetensors", "quick.yaml"} <= {path.name for path in files}


def test_installed_command_runs_fit_and_sweep(finished_run, installed, scans, tmp_path):
    environment = {"PYTHONPATH": str(installed / "wheel"), "PYTHONDONTWRITEBYTECODE": "1"}
    options = {"cwd": tmp_path, "env": os.environ | environment}
    package_file = run_command(
        sys.executable, "-c", "import ticrl; print(ticrl.__file__)", **options
    )
    assert Path(package_file.strip()).is_relative_to(installed)

    command = installed / "wheel" / "bin" / "ticrl"
    run_command(command, "fit", scans, "--out", "fit", *build_flags(), **options)
    run_command(command, "sweep", "ablation", scans, "--out", "sweep", *build_flags(), **options)

    assert len(read_table(tmp_path / "fit" / "history.csv")) == 6
    assert "test accuracy" in (tmp_path / "fit" / "report.html").read_text("utf-8")
    assert len(read_table(tmp_path / "sweep" / "trials.csv")) == 6
