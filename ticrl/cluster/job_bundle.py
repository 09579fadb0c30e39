"""The directory that is uploaded with a job: this package, its `JobSpec` and its input files."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import ticrl
from ticrl.cluster.job_main import JOB_SPEC_FILE, JobSpec
from ticrl.storage import artifacts
from ticrl.storage.uri import is_uri

# Configs, sweep specs and policies. Documents are never uploaded.
_BUNDLED_SUFFIXES = (".yaml", ".yml", ".safetensors")
# Without --out, these commands write to runs/ in the working directory.
_RUN_COMMANDS = ("agent", "audit", "compare", "demo", "evaluate", "fit", "run", "score", "sweep")
_PATH_FLAGS = ("--corrections", "--out", "--tracker")
# An absolute path has a fourth slash.
_RELATIVE_DATABASE_URI = re.compile(r"sqlite:///(?!/)")
_SWEEP_SPEC_DIRECTORY = "tune_jobs"


def create_job_spec(
    command: Sequence[str], bundle_directory: Path, environment: Mapping[str, str] | None = None
) -> JobSpec:
    """Copy the config, spec, policy and corrections files in `command` to `bundle_directory`."""
    arguments, bundled_indices, output_ancestor = list(_split_path_flags(command)), [], None
    for index, argument in enumerate(arguments):
        if is_uri(argument):
            continue
        flag = arguments[index - 1] if index else ""
        if flag == "--out":
            output_ancestor = _find_existing_ancestor(argument)
        elif _should_bundle(arguments[0], flag, argument):
            arguments[index] = _copy_to_bundle(_expand_path(argument), bundle_directory)
            bundled_indices.append(index)
    writes_to_runs = arguments[0] in _RUN_COMMANDS and not {"--out", "--help", "-h"} & {*arguments}
    needs_shared_directory = writes_to_runs or any(map(_RELATIVE_DATABASE_URI.match, arguments))
    return JobSpec(
        arguments,
        str(Path.cwd()),
        bundled_indices,
        output_ancestor,
        working_directory_inode=Path.cwd().stat().st_ino if needs_shared_directory else None,
        environment=dict(environment or {}),
    )


def write_bundle(spec: JobSpec, bundle_directory: Path) -> None:
    """Add this package, its sweep specs and `spec` to `bundle_directory`."""
    package, bundled_package = Path(ticrl.__file__).parent, bundle_directory / "ticrl"
    # Without dotfiles, because Ray excludes from the upload whatever a .gitignore matches.
    ignore = shutil.ignore_patterns("__pycache__", ".*")
    shutil.copytree(package, bundled_package, ignore=ignore)
    # A wheel contains the sweep specs inside the package, and a source checkout next to it.
    source, destination = (
        root / _SWEEP_SPEC_DIRECTORY for root in (package.parent, bundled_package)
    )
    if source.is_dir() and not destination.exists():
        shutil.copytree(source, destination, ignore=ignore)
    (bundle_directory / JOB_SPEC_FILE).write_text(json.dumps(asdict(spec)), "utf-8")


def _split_path_flags(command: Sequence[str]) -> Iterator[str]:
    """Split `--flag=PATH` into two arguments, so that the path can be inspected or replaced."""
    for argument in command:
        flag, separator, value = argument.partition("=")
        is_path = flag in _PATH_FLAGS or value.lower().endswith(_BUNDLED_SUFFIXES)
        if flag.startswith("--") and separator and is_path:
            yield from (flag, value)
        else:
            yield argument


def _should_bundle(command_name: str, flag: str, argument: str) -> bool:
    """Return whether to upload the local file `argument`, which follows `flag`."""
    if flag != "--corrections" and not argument.lower().endswith(_BUNDLED_SUFFIXES):
        return False
    path = _expand_path(argument)
    # Without the files beside it, a run's training pages would count as held out.
    reads_run_directory = (
        (flag == "--init" or command_name == "evaluate")
        and path.name == artifacts.MODEL
        and path.with_name(artifacts.MANIFEST).is_file()
    )
    return path.is_file() and not reads_run_directory


def _expand_path(argument: str) -> Path:
    return Path(argument).expanduser().absolute()


def _find_existing_ancestor(argument: str) -> str:
    path = _expand_path(argument)
    return str(next(ancestor for ancestor in (path, *path.parents) if ancestor.is_dir()))


def _copy_to_bundle(file: Path, bundle_directory: Path) -> str:
    """Return the copy's path relative to `bundle_directory`."""
    relative_path = Path("files", hashlib.sha256(file.read_bytes()).hexdigest()[:12], file.name)
    (bundle_directory / relative_path.parent).mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, bundle_directory / relative_path)
    return str(relative_path)
