"""A run's output directory, which never mixes or overwrites the results of different runs."""

import hashlib
import json
import os
import socket
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from ticrl.config_base import iter_dotted_items
from ticrl.console import log_message
from ticrl.curriculum.soft_targets import SOFT_TARGETS
from ticrl.data.files import to_absolute, to_printable
from ticrl.errors import InputError
from ticrl.storage import artifacts
from ticrl.storage.directory import Directory
from ticrl.storage.serialization import is_valid_tensor_file
from ticrl.storage.uri import is_uri

Location = str | os.PathLike[str]
"""A local path or a URI."""
StepInputs = Mapping[str, Mapping[str, Any]]
"""Step name -> the settings and digests that determine the step's results."""

_MANIFEST_VERSION = 1
_OWNER_TOKEN = ".lease-owner"
# Inputs for which a missing key means None, also in the manifests of versions that lacked them.
_OPTIONAL_KEYS = frozenset({"init", "unlabeled"})
# A step that is not recorded in `run.json` may only start if none of its output files exists.
_STEP_OUTPUTS = {
    "data": (
        artifacts.SPLITS,
        artifacts.SKIPPED,
        artifacts.FINDINGS,
        artifacts.KEYS,
        artifacts.REPORT,
    ),
    "score": (artifacts.SCORES, artifacts.SCORING, SOFT_TARGETS),
    "agent": (artifacts.POLICY, artifacts.AGENT_HISTORY, artifacts.AGENT_CHECKPOINT),
    "fit": (
        artifacts.MODEL,
        artifacts.HISTORY,
        artifacts.PAGES,
        artifacts.RESULT,
        artifacts.FIT_CHECKPOINT,
        artifacts.EVALUATION,
        artifacts.PREDICTIONS,
        artifacts.SEEN_PAGES,
    ),
    "refit": (
        artifacts.REFIT,
        f"{artifacts.EVALUATED_RUN}/{artifacts.MODEL}",
        f"{artifacts.REFIT_STATE}/{artifacts.HISTORY}",
        f"{artifacts.REFIT_STATE}/{artifacts.FIT_CHECKPOINT}",
    ),
    "evaluate": (
        artifacts.EVALUATION,
        artifacts.PREDICTIONS,
        artifacts.SKIPPED,
        artifacts.KEYS,
        artifacts.REPORT,
    ),
    "compare": (artifacts.RESULTS, artifacts.CLASSES, artifacts.OUTCOMES),
    "sweep": (
        artifacts.POLICY,
        artifacts.TRIALS,
        artifacts.FINALISTS,
        artifacts.BEST_CONFIG,
        f"{artifacts.SWEEP_STATE}/{artifacts.SWEEP_INDEX}",
    ),
    "audit": (artifacts.AUDIT, artifacts.AUDIT_SUMMARY, artifacts.REVIEW),
    "predict": (
        artifacts.PREDICTIONS,
        artifacts.SKIPPED,
        f"{artifacts.PREDICT_STATE}/{artifacts.PREDICT_STARTED}",
    ),
}


class RunDirectory(Directory):
    """An output directory whose manifest, `run.json`, records the inputs of each step."""

    def read_steps(self) -> dict[str, Any]:
        """Return step name -> recorded inputs, by dotted key. Empty without a manifest."""
        return self._read_manifest()[0]

    def _read_manifest(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the inputs and the provenance, each by step name."""
        if not self.has_file(artifacts.MANIFEST):
            return {}, {}
        try:
            manifest = json.loads((self.local / artifacts.MANIFEST).read_bytes())
            if (version := manifest["format_version"]) <= _MANIFEST_VERSION:
                return dict(manifest["steps"]), dict(manifest.get("provenance", {}))
        except (ValueError, KeyError, TypeError):
            reason = f"its {artifacts.MANIFEST} is not a TiCRL manifest"
            raise self._create_conflict_error(reason) from None
        raise self._create_conflict_error(
            f"a newer TiCRL wrote it (format_version {version}, expected at most "
            f"{_MANIFEST_VERSION})"
        )

    def register_steps(self, steps: StepInputs, data: Location | None = None) -> None:
        """Record `steps`. If any conflicts with existing results, raise and write nothing.

        A new step also gets its provenance: the TiCRL version, the date and the location `data`.
        That is never compared or updated.
        """
        # A step that failed before it wrote any output may be repeated with other inputs.
        recorded = {
            step: inputs for step, inputs in self.read_steps().items() if self._list_outputs(step)
        }
        new_steps = [step for step in steps if step not in recorded]
        for step, inputs in steps.items():
            requested = serialize_inputs(inputs)
            if step in recorded:
                self._validate_inputs(step, recorded[step], requested)
                recorded[step] |= requested
                continue
            if existing_files := self._list_outputs(step):
                raise self._create_conflict_error(f"it already contains {existing_files[0]}")
            writes_policy = artifacts.POLICY in _STEP_OUTPUTS[step]
            if writes_policy and any("policy" in other for other in recorded.values()):
                reason = "its classifiers were trained with another policy"
                raise self._create_conflict_error(reason)
            recorded[step] = requested
        self.write_steps(recorded, dict.fromkeys(new_steps, _build_provenance(data)))

    def write_steps(
        self, steps: Mapping[str, Any], new_provenance: Mapping[str, Any] | None = None
    ) -> None:
        """Replace the manifest, without validation. `steps` has the form of `read_steps()`."""
        provenance = self._read_manifest()[1] | dict(new_provenance or {})
        manifest = {"format_version": _MANIFEST_VERSION, "steps": steps}
        if provenance := {step: provenance[step] for step in steps if step in provenance}:
            manifest["provenance"] = provenance
        self.write_text(artifacts.MANIFEST, json.dumps(manifest, indent=2) + "\n")

    def has_valid_outputs(self, marker_name: str, *other_names: str) -> bool:
        """Return whether a step is complete, and its JSON and safetensors files are intact.

        `marker_name` is the file that the step writes last.
        """
        if not self.has_file(marker_name):
            return False
        for name in (marker_name, *other_names):
            is_valid = _is_valid_json_file if name.endswith(".json") else is_valid_tensor_file
            if not is_valid(self.local / name):
                log_message(f"{self / name} is missing or corrupt. Computing it again.")
                return False
        return True

    def validate_outside_data(self, *data_locations: Location) -> None:
        """Raise `InputError` if a later run could read this directory's files as input data.

        A subdirectory of the data is allowed if it has the run marker, which readers skip.
        """
        for location in data_locations:
            data_directory = Directory(location)
            data_root = data_directory.local.resolve()
            is_marked = self.has_file(artifacts.RUN_MARKER) and self.local.resolve() != data_root
            if self.local.resolve().is_relative_to(data_root) and not is_marked:
                raise InputError(
                    f"Output directory {self} is inside the data directory {data_directory}. "
                    "Pass an --out that is outside it or does not exist yet."
                )

    @contextmanager
    def acquire_lock(self) -> Iterator[Self]:
        """Create and lock the directory. Raises `InputError` if another process has the lock."""
        self.validate_writable()
        self.create()
        lock = FileLock(self.local / artifacts.LOCK, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"Output directory {self} is locked by another command.") from None
        try:
            with self._hold_lease():
                self.sync_from_remote()
                for partial_file in self.local.glob(f".*{artifacts.PARTIAL_SUFFIX}"):
                    partial_file.unlink()
                if {path.name for path in self.local.iterdir()} <= {artifacts.LOCK, _OWNER_TOKEN}:
                    self.write_text(
                        artifacts.RUN_MARKER, "TiCRL does not look for pages in this directory.\n"
                    )
                yield self
        finally:
            lock.release()

    def _hold_lease(self) -> AbstractContextManager[None]:
        """Exclude other machines from a URI, since the file lock covers only this mirror."""
        if not is_uri(self.location):
            return nullcontext()
        from ticrl.storage.lease import hold_lease

        # The ID is stable, so that a command that was killed resumes here without waiting.
        token_path = self.local / _OWNER_TOKEN
        if not token_path.exists():
            token_path.write_text(uuid.uuid4().hex)
        return hold_lease(self.location, hash_config(socket.gethostname(), token_path.read_text()))

    def _validate_inputs(
        self, step: str, recorded: Mapping[str, Any], requested: Mapping[str, Any]
    ) -> None:
        # Only shared keys are compared, so that a setting added by a later version is no conflict.
        # Keys must therefore never be renamed: see `ticrl.workflows.manifest`.
        for key in sorted((requested.keys() & recorded.keys()) | _OPTIONAL_KEYS):
            if recorded.get(key) != requested.get(key):
                change = f"{key} was {recorded.get(key)}, and is now {requested.get(key)}"
                raise self._create_conflict_error(
                    "the dataset differs" if step == "data" else change
                )

    def _list_outputs(self, step: str) -> list[str]:
        """Return the output files of `step` that exist."""
        for name in _STEP_OUTPUTS[step]:
            if "/" in name:
                (self / name.partition("/")[0]).sync_from_remote()
        return [name for name in _STEP_OUTPUTS[step] if self.has_file(name)]

    def _create_conflict_error(self, reason: str) -> InputError:
        return InputError(
            f"Output directory {self} contains a different run: {reason}. Pass another --out."
        )


def _build_provenance(data: Location | None) -> dict[str, str | None]:
    try:
        version = metadata.version("ticrl")
    except metadata.PackageNotFoundError:
        # A submitted job runs an uploaded copy of the package.
        version = None
    provenance = {"ticrl_version": version, "date": datetime.now(UTC).date().isoformat()}
    return provenance | ({} if data is None else {"data": to_printable(to_absolute(data))})


def _is_valid_json_file(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


def serialize_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return one step's `inputs` as the manifest stores them: JSON values by dotted key."""
    return dict(json.loads(json.dumps(dict(iter_dotted_items(inputs)))))


def hash_config(*parts: object) -> str:
    """Return a 16-digit hexadecimal digest of `parts`.

    The digest is persisted, and depends on `repr`. Pass only built-in types, in a fixed order.
    """
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
