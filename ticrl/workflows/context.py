"""The arguments that the workflows share: data, output directory, config and Ray resources."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self

import pandas as pd

from ticrl.curriculum.policy import Policy
from ticrl.curriculum.scheduler import DEFAULT_POLICY_PATH
from ticrl.data.dataset import Dataset, load_dataset
from ticrl.data.files import to_printable
from ticrl.data.page_cache import get_content_key
from ticrl.data.splits import SPLIT_VERSION
from ticrl.data.stored_run import StoredRun
from ticrl.data.transforms import DEFAULT_IMAGE_SIZE
from ticrl.errors import InputError
from ticrl.runtime.context import RayContext
from ticrl.storage import artifacts
from ticrl.storage.cache import validate_cache
from ticrl.storage.serialization import read_yaml
from ticrl.storage.uri import redact_uri
from ticrl.training.config import PROBE_MODEL
from ticrl.workflows.config import PRESETS, RunConfig, flatten_settings, resolve_config
from ticrl.workflows.manifest import get_stored_defaults
from ticrl.workflows.parameter_docs import document_run_arguments as document_run_arguments
from ticrl.workflows.run_directory import Location, RunDirectory, StepInputs, hash_config
from ticrl.workflows.unused_settings import log_unused_settings

if TYPE_CHECKING:
    from ticrl.workflows.initial_run import InitialRun

Preset = Literal["default", "paper"]
Measurer = Literal["teacher", "probe", "paper"] | Mapping[str, Any]
Quality = Literal["best", "fast"]


@dataclass(frozen=True)
class RunContext:
    """The resolved arguments of one workflow call.

    It is immutable, so that a run cannot record one config and compute with another.
    """

    data: Location
    out: Location | None
    splits: Location | None
    settings: MappingProxyType[str, Any]
    """The settings that `config` was resolved from, by dotted name."""
    provided_names: frozenset[str]
    """The names in `settings` that the user provided."""
    config: RunConfig
    ray: RayContext
    unlabeled: Location | None = None
    corrections: Location | None = None
    init: "InitialRun | None" = None
    refit: bool | None = None
    tracker: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    thumbnails: bool | None = None
    """Whether the report has page images. None keeps the output directory's earlier choice."""
    split_version: int = SPLIT_VERSION

    @classmethod
    def create(
        cls,
        data: Location,
        out: Location | None = None,
        *,
        config: Location | None = None,
        splits: Location | None = None,
        address: str | None = None,
        workers: int | None = None,
        cpus_per_worker: float | None = None,
        gpus_per_worker: float | None = None,
        unlabeled: Location | None = None,
        corrections: Location | None = None,
        init: Location | None = None,
        refit: bool | None = None,
        tracker: str | None = None,
        path_column: str | None = None,
        label_column: str | None = None,
        thumbnails: bool | None = None,
        **settings: Any,
    ) -> Self:
        """Validate a workflow's arguments. `settings` override those in the file `config`.

        A keyword whose value is None counts as not provided, unless its name is dotted.
        """
        keyword_settings = flatten_settings(
            {name: value for name, value in settings.items() if value is not None or "." in name}
        )
        merged = (flatten_settings(read_yaml(config)) if config else {}) | keyword_settings
        validate_cache()
        RunDirectory(out or "runs").validate_writable()
        steps = _read_stored_steps(out)
        # A preset overrides a default, also that of a stored run.
        preset_settings = PRESETS.get(str(merged.get("preset")), {})
        defaults, initial_run = get_stored_defaults(steps), _load_initial_run(init, out)
        if initial_run:
            defaults |= initial_run.get_default_settings(preset_settings | merged)
        defaults = {name: value for name, value in defaults.items() if name not in preset_settings}
        run_config = resolve_config(defaults | merged)
        if initial_run and run_config.classifier.model == PROBE_MODEL:
            initial_run = replace(initial_run, student=None)
        ray_context = RayContext(address, workers, cpus_per_worker, gpus_per_worker)
        return cls(
            data=data,
            out=out,
            splits=splits,
            settings=MappingProxyType(defaults | merged),
            provided_names=frozenset(merged),
            config=run_config,
            ray=ray_context,
            unlabeled=unlabeled,
            corrections=corrections,
            init=initial_run,
            refit=refit,
            tracker=tracker,
            path_column=path_column,
            label_column=label_column,
            thumbnails=thumbnails,
            split_version=steps["data"].get("split_version", 1)
            if "data" in steps
            else SPLIT_VERSION,
        )

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], excluded: Collection[str] = ()) -> Self:
        """Call `create` with a workflow's `locals()`, taken in its first statement.

        `excluded` names the parameters that the workflow handles itself.
        """
        keywords = {name: value for name, value in arguments.items() if name not in excluded}
        data, out, settings = (keywords.pop(name) for name in ("data", "out", "settings"))
        return cls.create(data, out, **keywords, **settings)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy that uses `defaults` for the settings that were not provided."""
        provided = {name: self.settings[name] for name in self.provided_names}
        merged = {**self.settings, **flatten_settings(defaults), **provided}
        return replace(self, settings=MappingProxyType(merged), config=resolve_config(merged))

    def get_explicit_settings(self, prefix: str) -> dict[str, Any]:
        """Return the settings under `prefix` that were provided directly or by the preset."""
        provided = {name: self.settings[name] for name in self.provided_names}
        explicit = PRESETS[self.settings.get("preset", "default")] | provided
        return {
            name.removeprefix(prefix): value
            for name, value in explicit.items()
            if name.startswith(prefix)
        }

    def log_unused_settings(
        self, *, trains_agent: bool = False, schedules: Collection[str] = ()
    ) -> None:
        """Log the provided settings that have no effect on a command with these steps."""
        log_unused_settings(
            self.provided_names, self.config, trains_agent=trains_agent, schedules=schedules
        )

    @contextmanager
    def open_directory(
        self, inputs: StepInputs, migrate: Callable[[RunDirectory], None] | None = None
    ) -> Iterator[RunDirectory]:
        """Lock the output directory and register `inputs` in its manifest.

        Without `out`, the directory's name contains a digest of `inputs`. `migrate` may update the
        stored manifest before it is compared with `inputs`.
        """
        stem = PurePath(to_printable(os.fspath(self.data))).stem or "pages"
        location = self.out or f"runs/{stem}-{hash_config(inputs)[:8]}"
        with RunDirectory(location).acquire_lock() as directory:
            directory.validate_outside_data(self.data)
            if migrate:
                migrate(directory)
            directory.register_steps(inputs, self.data)
            if self.tracker is not None:
                from ticrl.integrations.trackers import create_callbacks

                # An invalid tracker fails here, before the pages are embedded.
                create_callbacks(directory, self.tracker)
            yield directory

    def load_dataset(self) -> Dataset:
        """Decode and split `data`."""
        dataset = self._load_dataset(self.config.seed, DEFAULT_IMAGE_SIZE)
        return self.init.mark_seen_pages(dataset) if self.init else dataset

    def reload_dataset(
        self, dataset: Dataset, *, seed: int | None = None, image_size: int = DEFAULT_IMAGE_SIZE
    ) -> Dataset:
        """Load `dataset` with another split `seed` or `image_size`, and the same row indices."""
        reloaded = self._load_dataset(self.config.seed if seed is None else seed, image_size)
        if not _identify_pages(reloaded).equals(_identify_pages(dataset)):
            raise InputError(
                f"The pages in {redact_uri(self.data)} changed while this command ran."
            )
        return reloaded

    def _load_dataset(self, seed: int, image_size: int) -> Dataset:
        load = partial(
            load_dataset,
            self.data,
            seed=seed,
            image_size=image_size,
            corrections=self.corrections,
            unlabeled=self.unlabeled,
            mapper=self.ray.mapper,
            path_column=self.path_column,
            label_column=self.label_column,
            split_version=self.split_version,
            stored_run=_find_stored_run(self.out) if self.split_version == 1 else None,
        )
        if self.init and not self.splits:
            return self.init.load_dataset(lambda splits: load(splits=splits))
        return load(splits=self.splits)


def load_policy(
    context: RunContext, path: Location | None, schedules: Collection[str]
) -> tuple[RunContext, Policy]:
    """Load the policy at `path`, or else the one in `context.out`, or else the shipped one.

    Returns the context to run with, and the policy. With a user's policy, the context has the
    measurer that the policy was trained with. If a provided `measurer.*` setting other than
    `quality` differs from it, only its name and quality remain as defaults.
    """
    if path is None and context.out is not None:
        directory = RunDirectory(context.out)
        directory.sync_from_remote()
        if directory.has_file(artifacts.POLICY):
            path = directory.local / artifacts.POLICY
    policy = Policy.load(DEFAULT_POLICY_PATH if path is None else path)
    if path is not None:
        measurer = dict(policy.origin.get("measurer", {}))
        explicit = context.get_explicit_settings("measurer.")
        if any(name != "quality" and measurer.get(name) != explicit[name] for name in explicit):
            measurer = {name: measurer[name] for name in ("name", "quality") if name in measurer}
        context = context.with_defaults({"measurer": measurer})

    requested = context.config.agent.control.model_dump()
    explicit = context.get_explicit_settings("agent.control.")
    if not {"agent", "random-order"}.isdisjoint(schedules):
        trained = policy.config.model_dump()
        for name in sorted(explicit.keys() - {"start"}):
            if trained[name] != requested[name]:
                raise InputError(
                    f"The policy was trained with agent.control.{name} = {trained[name]}, not "
                    f"{explicit[name]}. To train a policy with these settings, run `ticrl agent` "
                    "with this --out, or `ticrl run`."
                )
    if "start" in explicit:
        policy_config = policy.config.model_copy(update={"start": requested["start"]})
        policy = replace(policy, config=policy_config)
    return context, policy


def _load_initial_run(init: Location | None, out: Location | None) -> "InitialRun | None":
    if init is None:
        return None
    # That module imports torch, which scoring a cached dataset does not need.
    from ticrl.workflows.initial_run import InitialRun

    if out is not None and RunDirectory(out).local.resolve() == RunDirectory(init).local.resolve():
        raise InputError(f"--init and --out are both {redact_uri(out)}. Pass another --out.")
    return InitialRun.load(init)


def _read_stored_steps(out: Location | None) -> dict[str, Any]:
    if out is None:
        return {}
    directory = RunDirectory(out)
    directory.sync_from_remote()
    return directory.read_steps()


def _find_stored_run(out: Location | None) -> StoredRun | None:
    if out is None:
        return None
    directory = RunDirectory(out)
    if not (directory.has_file(artifacts.SPLITS) and directory.has_file(artifacts.SKIPPED)):
        return None
    seeds = {inputs["seed"] for inputs in directory.read_steps().values() if "seed" in inputs}
    return StoredRun(directory.local, frozenset(seeds))


def _identify_pages(dataset: Dataset) -> pd.DataFrame:
    """Return the columns that depend neither on the split nor on the image size."""
    content_keys = [get_content_key(key) for key in dataset.keys]
    return dataset.table[["path", "page", "label"]].assign(content=content_keys)
