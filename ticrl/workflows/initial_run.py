"""The earlier run of `--init`: its student, its settings and the pages that it trained on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ticrl.console import log_message
from ticrl.data.dataset import Dataset
from ticrl.data.files import split_location, to_absolute
from ticrl.data.page_cache import get_content_key
from ticrl.data.readers.base import format_names
from ticrl.errors import InputError
from ticrl.inference.cascade import Cascade
from ticrl.inference.model_file import hash_model_file, load_model, locate_model_file
from ticrl.models.spec import ModelSpec
from ticrl.storage import artifacts
from ticrl.storage.directory import Directory
from ticrl.storage.tables import read_table
from ticrl.storage.uri import redact_uri
from ticrl.training.classifier import Classifier
from ticrl.training.config import PROBE_MODEL, TrainingConfig, get_architecture_defaults
from ticrl.training.warm_start import create_warm_start_spec
from ticrl.workflows.manifest import RECORDED_SETTINGS
from ticrl.workflows.run_directory import Location, RunDirectory
from ticrl.workflows.seen_pages import find_seen_pages, read_seen_pages


@dataclass(frozen=True)
class InitialRun:
    """What a fit continues from. A teacher is a regression, so it is always fitted again."""

    model_file: Path
    directory: Path | None
    """The local directory with the run's files. None for a model file without them."""
    steps: Mapping[str, Mapping[str, Any]]
    classes: list[str]
    has_teacher: bool
    student: Classifier | None
    """The weights to continue from. None if the earlier or the new model is a probe."""

    @classmethod
    def load(cls, location: Location) -> "InitialRun":
        """Load a run directory or a model file. Of a refit run, load the evaluated model."""
        directory = _find_run_directory(location)
        model_location = locate_model_file(directory.location if directory else location)
        model = load_model(model_location)
        return cls(
            model_file=Directory(model_location).local,
            directory=directory.local if directory else None,
            steps=directory.read_steps() if directory else {},
            classes=model.classes,
            has_teacher=isinstance(model, Cascade),
            student=model.student if isinstance(model, Cascade) else model,
        )

    def get_default_settings(self, explicit: Mapping[str, Any]) -> dict[str, Any]:
        """Return the earlier run's settings that apply beside the dotted `explicit` ones."""
        measurer = self._select_recorded_settings("score", "measurer.")
        if explicit.get("measurer.name") not in (None, measurer.get("measurer.name")):
            measurer = {}
        classifier = self._get_classifier_settings()
        earlier_model, model = classifier["classifier.model"], explicit.get("classifier.model")
        if model is None:
            has_teacher = self.has_teacher and explicit.get("measurer.name") in (None, "teacher")
            is_cascade = has_teacher and self.student is not None
            return measurer | classifier | {"deliver": "cascade" if is_cascade else "student"}
        if model == earlier_model:
            return measurer | classifier
        if PROBE_MODEL in (model, earlier_model):
            return measurer
        raise InputError(
            f"--init continues the model {earlier_model}, but the model is {model}. Omit --model, "
            "or replace --init with --splits to train another model on the same splits."
        )

    def load_dataset(self, load: Callable[[Path | None], Dataset]) -> Dataset:
        """Return `load(splits)`, with the earlier splits if they list any of the pages."""
        splits_file = self._find_file(artifacts.SPLITS)
        try:
            return load(splits_file)
        except InputError:
            if splits_file is None:
                raise
            dataset = load(None)
            if self._read_digests().isdisjoint(dataset.files):
                return dataset
            raise

    def mark_seen_pages(self, dataset: Dataset) -> Dataset:
        """Mark as leaked the test pages that the student learned from, and add notes."""
        notes = self._describe_changes(dataset)
        if self.student is None:
            return replace(dataset, notes=dataset.notes + notes)
        if (seen_pages := read_seen_pages(self.model_file)) is None:
            notes.append(
                "The model of --init has no record of its training pages. If the data contains "
                "them, the validation and test metrics are too high. Pass its run directory as "
                "--init, or its splits.csv as --splits."
            )
            return replace(dataset, notes=dataset.notes + notes)
        if not self._find_file(artifacts.REFIT):
            # A student's weights do not depend on its validation pages.
            seen_pages = seen_pages[~seen_pages["digest"].isin(self._read_digests("val"))]
        pages = dataset.table.assign(digest=[*map(get_content_key, dataset.keys)])
        is_seen = find_seen_pages(pages, seen_pages)[0]
        is_leaked = is_seen & (pages["split"] == "test").to_numpy() & ~dataset.leaked
        if leaked_count := np.count_nonzero(is_leaked):
            notes.append(
                f"Test pages that the model of --init trained on: {leaked_count:,}. The test "
                "metrics exclude them."
            )
        if val_count := np.count_nonzero(is_seen[dataset.get_split_indices("val")]):
            notes.append(
                f"Validation pages that the model of --init trained on: {val_count:,}. They can "
                "make the validation accuracy, the confidences and --target-precision optimistic."
            )
        return replace(dataset, leaked=dataset.leaked | is_leaked, notes=dataset.notes + notes)

    def create_model_spec(self, classes: list[str], config: TrainingConfig) -> ModelSpec | None:
        """Return the student with a head for `classes`, or None if there is no student."""
        if self.student is None:
            return None
        return create_warm_start_spec(self.student, classes, config)

    def hash_student(self) -> str | None:
        """Return the digest that `run.json` records for the initial weights, if there are any."""
        return None if self.student is None else hash_model_file(self.model_file)

    def _get_classifier_settings(self) -> dict[str, Any]:
        """Return every `classifier.*` setting, so that the pretrained model is not needed."""
        if self.student is None:
            return {"classifier.model": PROBE_MODEL}
        architecture = self.student.architecture
        name = architecture.get("name") or architecture["config"]["model_type"]
        config = TrainingConfig(model=name)
        values = config.model_dump() | (
            get_architecture_defaults(name) if config.pretrained else {}
        )
        values["image_size"] = self.student.image_size
        values["ocr_language"] = self.student.ocr_language or config.ocr_language
        settings = {f"classifier.{key}": value for key, value in values.items()}
        return settings | self._select_recorded_settings("fit", "classifier.")

    def _select_recorded_settings(self, step: str, prefix: str) -> dict[str, Any]:
        return {
            key: value
            for key, value in self.steps.get(step, {}).items()
            if key.startswith(prefix) and key in RECORDED_SETTINGS
        }

    def _describe_changes(self, dataset: Dataset) -> list[str]:
        notes = []
        if added := [name for name in dataset.classes if name not in self.classes]:
            notes.append(f"New classes: {format_names(added)}.")
        if removed := [name for name in self.classes if name not in dataset.classes]:
            notes.append(
                f"Classes of --init that have no pages, and are dropped: {format_names(removed)}."
            )
        # `--corrections` can both exclude files and add those of `--unlabeled`.
        digests = dataset.files.keys() | (dataset.uncorrected or dataset).files.keys()
        if missing := self._read_digests("train") - digests:
            notes.append(
                f"Training files of --init that are not in the data: {len(missing):,}. The teacher "
                "learns only from the data, and a student can forget them."
            )
        if "corrected_pages" in self.steps.get("data", {}) and dataset.corrections is None:
            notes.append("The run of --init had --corrections. Pass that file again to keep them.")
        return notes

    def _find_file(self, name: str) -> Path | None:
        return (
            self.directory / name if self.directory and (self.directory / name).exists() else None
        )

    def _read_digests(self, split: str | None = None) -> set[str]:
        """Return the digests of the earlier run's files, of all splits or only of `split`."""
        splits_file, keys_file = map(self._find_file, (artifacts.SPLITS, artifacts.KEYS))
        if splits_file is None or keys_file is None:
            return set()
        keys = read_table(keys_file)["key"]
        if split is not None:
            keys = keys[read_table(splits_file)["split"] == split]
        return set(map(get_content_key, keys))


def _find_run_directory(location: Location) -> RunDirectory | None:
    """Return the synchronized directory of the model at `location`, unless it has none."""
    if redact_uri(location).endswith(".safetensors"):
        parent, name = split_location(to_absolute(location))
        if name != artifacts.MODEL:
            return None
        location = parent
    directory = RunDirectory(location)
    directory.sync_from_remote()
    if directory.has_file(artifacts.REFIT):
        evaluated = RunDirectory((directory / artifacts.EVALUATED_RUN).location)
        evaluated.sync_from_remote()
        if evaluated.has_file(artifacts.MODEL):
            log_message(f"Continuing from {evaluated}, whose model did not train on test pages.")
            return evaluated
    return directory
