"""Export a run's classifier to ONNX or to the transformers format."""

import filecmp
import shutil
import tempfile
from pathlib import Path
from typing import Literal

from ticrl.console import log_message
from ticrl.errors import InputError
from ticrl.inference.model_file import load_model
from ticrl.inference.onnx_export import export_onnx
from ticrl.inference.transformers_export import export_transformers
from ticrl.storage import artifacts
from ticrl.workflows.run_directory import Location, RunDirectory

_EXPORTERS = {"onnx": export_onnx, "transformers": export_transformers}


def export(
    run: Location, out: Location | None = None, *, to: Literal["onnx", "transformers"] = "onnx"
) -> str:
    """Export the classifier of `run` to a format that runs without TiCRL.

    Parameters
    ----------
    run
        The output directory of `run` or `fit`.
    out
        The output directory. The default is `run`/`to`. Files with other contents are never
        overwritten.
    to
        The format. `transformers` requires a transformers model.

    Returns
    -------
    The output directory.
    """
    if to not in _EXPORTERS:
        raise InputError(f"to must be {' or '.join(_EXPORTERS)}, got {to!r}.")
    model = load_model((RunDirectory(run) / artifacts.MODEL).location)
    directory = RunDirectory(out or (RunDirectory(run) / to).location)
    directory.sync_from_remote()
    with tempfile.TemporaryDirectory(prefix="ticrl-") as temp_directory:
        _EXPORTERS[to](model, Path(temp_directory))
        files = sorted(Path(temp_directory).iterdir())
        for file in files:
            destination = directory.local / file.name
            if destination.exists() and not filecmp.cmp(file, destination, shallow=False):
                raise InputError(
                    f"Output directory {directory} already contains a different {file.name}. "
                    "Pass another --out."
                )
        for file in files:
            with directory.atomic_write(file.name) as path:
                shutil.copyfile(file, path)
    log_message(f"Wrote {directory}.")
    return str(directory)
