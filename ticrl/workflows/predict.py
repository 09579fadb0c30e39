"""Predict the labels of new files with a run's classifier, locally or on Ray."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from ticrl.console import escape_table, log_message, show_progress
from ticrl.data.files import find_files, get_remote_entry, to_absolute, to_printable
from ticrl.errors import InputError
from ticrl.inference.model_file import hash_model_file
from ticrl.inference.predictor import PredictionBatch, Predictor
from ticrl.inference.safeguards import Status
from ticrl.inference.sources import InputFiles, flatten_inputs
from ticrl.parallel import map_threads, split_batches
from ticrl.storage import artifacts
from ticrl.storage.directory import Directory
from ticrl.storage.tables import format_table, read_table, write_table
from ticrl.storage.uri import is_uri, redact_uri
from ticrl.workflows.run_directory import Location, RunDirectory, hash_config

if TYPE_CHECKING:
    from ticrl.runtime.context import RayContext

_FILES_PER_LOCAL_BATCH = 64
# The unit of resumption. It determines the part files and the `files` digest in `run.json`.
_FILES_PER_PART = 256
_PREDICTIONS_PART, _SKIPPED_PART = "predictions-{}.csv", "skipped-{}.csv"
_PROGRESS_TITLE = "Labeling files"
_STAT_THREADS = 16

# Keys in `run.json`. A directory has either digest: of the model file, or of the loaded model.
_STEP_NAME, _MODEL_FILE_KEY, _LOADED_MODEL_KEY = "predict", "model_file", "model"
# How many stored predictions `_validate_stored_predictions` repeats, and the allowed difference in
# confidence, which covers the rounding of other kernels and devices.
_VALIDATION_ROW_COUNT, _CONFIDENCE_TOLERANCE = 32, 0.01


def predict(
    run: Location,
    *paths: Location | Iterable[Location],
    min_confidence: float = 0.0,
    target_precision: float | None = None,
    top_k: int | None = None,
    per_file: bool = False,
) -> pd.DataFrame:
    """Predict the label of each page in `paths`.

    Parameters
    ----------
    run
        The output directory of `run` or `fit`, or the path of a `.safetensors` model file.
    paths
        Files, directories or URIs, or lists of them.
    min_confidence
        The label is missing in rows with a lower confidence.
    target_precision
        Withhold uncertain labels, so that at least this fraction of the others is correct.
    top_k
        Add the columns `top2_label` and `top2_confidence`, and so on up to this rank.
    per_file
        Return one row per file, from the mean probabilities of its pages that are not blank.

    Returns
    -------
    A table with the columns `path`, `page`, `label`, `confidence`, `status` and `top_label`. Its
    `attrs["skipped"]` maps the path of each unreadable file to the reason.
    """
    predictor = Predictor.load(
        run,
        min_confidence=min_confidence,
        target_precision=target_precision,
        top_k=top_k,
        per_file=per_file,
    )
    batches = list(predict_local(predictor, list_input_files(paths)))
    table = pd.concat([batch.predictions for batch in batches], ignore_index=True)
    table.attrs["skipped"] = {
        path: reason for batch in batches for path, reason in batch.skipped.to_numpy()
    }
    return table


def list_input_files(paths: Iterable[Location | Iterable[Location]]) -> InputFiles:
    """Expand the lists and directories in `paths`. Raises `InputError` if the result is empty."""
    sources = list(flatten_inputs(paths))
    locations = [source for source in sources if isinstance(source, str)]
    if len(locations) < len(sources):
        raise InputError("ticrl.predict takes paths. For bytes and images, use ticrl.Predictor.")
    if files := [(to_printable(path), to_absolute(path)) for path in find_files(locations)]:
        return files
    raise InputError(f"Found no input files in {[redact_uri(each) for each in locations]}.")


def predict_local(predictor: Predictor, files: InputFiles) -> Iterator[PredictionBatch]:
    """Yield predictions in the order of `files`. Memory use does not grow with the file count."""
    batches, skipped_count = split_batches(files, _FILES_PER_LOCAL_BATCH), 0
    status_counts = Counter[str]()
    with show_progress(_PROGRESS_TITLE, len(files)) as advance:
        for batch in map_threads(predictor.predict_files, batches):
            for path, reason in batch.skipped.to_numpy():
                log_message(f"Skipped {path}: {reason}.")
            skipped_count += len(batch.skipped)
            status_counts.update(batch.predictions["status"])
            advance(batch.file_count)
            yield batch
    _report_file_counts(len(files), skipped_count)
    _report_statuses(predictor, status_counts)


def print_predictions(batches: Iterable[PredictionBatch]) -> None:
    """Write `batches` to stdout as CSV. Control characters are escaped only on a terminal."""
    for index, batch in enumerate(batches):
        table = escape_table(batch.predictions) if sys.stdout.isatty() else batch.predictions
        # UTF-8 in every locale, like the files that TiCRL writes.
        sys.stdout.buffer.write(format_table(table, header=index == 0).encode())
        sys.stdout.buffer.flush()


def predict_distributed(
    run: Location,
    paths: Sequence[Location],
    out: Location,
    ray_context: "RayContext",
    **options: Any,
) -> None:
    """Write `predictions.csv` and `skipped.csv` to `out`, with a resumable Ray Data job.

    `options` are the keywords of `Predictor.load`.
    """
    Directory(out).validate_writable()
    predictor, files = Predictor.load(run, **options), list_input_files(paths)
    model_digest = hash_model_file(run)
    parts = split_batches(files, _FILES_PER_PART)
    with ray_context, RunDirectory(out).acquire_lock() as directory:
        directory.validate_outside_data(*paths)
        state_directory = RunDirectory((directory / artifacts.PREDICT_STATE).location)
        _register_step(directory, state_directory, predictor, model_digest, files)
        if not directory.has_file(artifacts.PREDICTIONS):
            state_directory.write_text(artifacts.PREDICT_STARTED, "")
            _predict_missing_parts(predictor, parts, state_directory, ray_context)
            # `predictions.csv` marks the job as complete, so it is written last.
            for name, pattern in (
                (artifacts.SKIPPED, _SKIPPED_PART),
                (artifacts.PREDICTIONS, _PREDICTIONS_PART),
            ):
                part_files = [state_directory.local / pattern.format(i) for i in range(len(parts))]
                _concatenate_tables(part_files, directory, name)
        for state_file in list(state_directory.local.glob("*")):
            state_directory.remove_file(state_file.name)
        skipped_count = len(read_table(directory.local / artifacts.SKIPPED))
        statuses = pd.read_csv(directory.local / artifacts.PREDICTIONS, usecols="status".__eq__)
    log_message(f"Wrote {directory}.")
    _report_file_counts(len(files), skipped_count)
    _report_statuses(predictor, Counter(statuses.get("status", [])))


def _register_step(
    directory: RunDirectory,
    state_directory: RunDirectory,
    predictor: Predictor,
    model_digest: str,
    files: InputFiles,
) -> None:
    """Record the job's inputs in `run.json`. Raise if `directory` has results for other inputs."""
    inputs = {
        "min_confidence": predictor.min_confidence,
        "per_file": predictor.per_file,
        "files": _hash_file_signatures(files),
    }
    recorded = directory.read_steps().get(_STEP_NAME, {})
    options = {"target_precision": predictor.target_precision, "top_k": predictor.top_k}
    if recorded and any(options.values()):
        # Only shared keys are compared, and a job that does not record an option left it unset.
        directory.register_steps({_STEP_NAME: dict.fromkeys(options) | recorded})
    digest_matches = recorded.get(_LOADED_MODEL_KEY, model_digest) == model_digest
    if _MODEL_FILE_KEY not in recorded and not digest_matches:
        # The digest of a loaded model equals that of its file, except for ResNets, which were
        # hashed after batch norm folding. The stored predictions then identify the model.
        directory.register_steps({_STEP_NAME: inputs})
        _validate_stored_predictions(directory, state_directory, predictor, files)
    directory.register_steps({_STEP_NAME: inputs | options | {_MODEL_FILE_KEY: model_digest}})


def _validate_stored_predictions(
    directory: RunDirectory, state_directory: RunDirectory, predictor: Predictor, files: InputFiles
) -> None:
    """Raise `InputError` unless `predictor` reproduces a sample of the stored predictions."""
    table_files = [
        *directory.local.glob(artifacts.PREDICTIONS),
        *sorted(state_directory.local.glob(_PREDICTIONS_PART.format("*"))),
    ]
    stored = next((table for table in map(read_table, table_files) if len(table)), None)
    if stored is None:
        return
    stride = max(1, len(stored) // _VALIDATION_ROW_COUNT)
    sample = stored.sort_values("confidence").iloc[::stride].astype({"page": "Int64"})
    sample_paths = set(sample["path"])
    # The jobs that have no digest of the model file averaged over blank pages too.
    repeated = replace(predictor, ignore_blank_pages=False).predict_files(
        [file for file in files if file[0] in sample_paths]
    )
    rows = sample.merge(repeated.predictions, on=["path", "page"], suffixes=("", "_repeated"))
    confidence_differs = (
        (rows["confidence"] - rows["confidence_repeated"]).abs().gt(_CONFIDENCE_TOLERANCE)
    )
    # Rounding can change the label of a near tie, and of a row near `min_confidence`.
    is_stable = rows["confidence"] > max(0.5, predictor.min_confidence) + _CONFIDENCE_TOLERANCE
    label_differs = is_stable & (rows["label"] != rows["label_repeated"])
    if len(mismatches := rows[confidence_differs | label_differs]):
        raise InputError(
            f"Output directory {directory} contains a different run: its prediction for "
            f"{mismatches['path'].iloc[0]} is from another model. Pass another --out."
        )


def _predict_missing_parts(
    predictor: Predictor,
    parts: Sequence[InputFiles],
    state_directory: RunDirectory,
    ray_context: "RayContext",
) -> None:
    from ticrl.distributed.batch_jobs import predict_on_ray

    missing_parts = {
        index: files
        for index, files in enumerate(parts)
        if not _upgrade_part(state_directory, _PREDICTIONS_PART.format(index))
    }
    file_count = sum(map(len, parts))
    completed_count = file_count - sum(map(len, missing_parts.values()))
    with show_progress(_PROGRESS_TITLE, file_count, completed_count) as advance:
        pool = ray_context.plan_pool(len(missing_parts))
        for index, batch in predict_on_ray(predictor, missing_parts, pool):
            write_table(state_directory, _SKIPPED_PART.format(index), batch.skipped)
            write_table(state_directory, _PREDICTIONS_PART.format(index), batch.predictions)
            advance(batch.file_count)


def _upgrade_part(state_directory: RunDirectory, name: str) -> bool:
    """Add `status` and `top_label` to a part without them. Return whether the part is complete."""
    if not state_directory.has_file(name):
        return False
    table = read_table(state_directory.local / name)
    if "status" in table:
        return True
    # The top label of a withheld row is unknown, so such a part is predicted again.
    if is_complete := bool(table["label"].notna().all()):
        table = table.assign(status=Status.OK.value, top_label=table["label"])
        write_table(state_directory, name, table)
    return is_complete


def _concatenate_tables(csv_files: Sequence[Path], directory: Directory, name: str) -> None:
    """Write `csv_files` to the file `name` in `directory`, with only the first one's header."""
    with directory.atomic_write(name) as path, path.open("wb") as output:
        for index, csv_file in enumerate(csv_files):
            content = csv_file.read_bytes()
            output.write(content.partition(b"\n")[2] if index else content)


def _report_file_counts(file_count: int, skipped_count: int) -> None:
    """Log the totals. Raises `InputError` if every file was skipped."""
    if skipped_count == file_count:
        raise InputError(f"None of the {file_count:,} input files could be read.")
    labeled_count = file_count - skipped_count
    log_message(f"Labeled {labeled_count:,} of {file_count:,} files, {skipped_count:,} skipped.")


def _report_statuses(predictor: Predictor, status_counts: Counter[str]) -> None:
    """Log the threshold of `target_precision`, and how many labels were withheld."""
    if predictor.target_precision is not None:
        log_message(
            f"A precision of {predictor.target_precision:g} needs a confidence of at least "
            f"{predictor.confidence_threshold:g}."
        )
    if withheld := [
        f"{n:,} {status}" for status, n in status_counts.items() if status != Status.OK
    ]:
        log_message(f"Withheld labels: {', '.join(withheld)}. Their top_label is still given.")


def _hash_file_signatures(files: InputFiles) -> str:
    """Return a digest that changes when a file is added, removed or modified."""

    def hash_part(part: InputFiles) -> str:
        return hash_config([(name, _get_file_signature(str(path))) for name, path in part])

    parts = split_batches(files, _FILES_PER_PART)
    return hash_config(*map_threads(hash_part, parts, _STAT_THREADS))


def _get_file_signature(location: str) -> tuple[int, int] | None:
    """Return (size, modification time in ns), or None for a missing local file."""
    if is_uri(location):
        entry = get_remote_entry(location)
        return entry.size, entry.mtime_ns
    stat = Path(location).stat() if Path(location).exists() else None
    return stat and (stat.st_size, stat.st_mtime_ns)
