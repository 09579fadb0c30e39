"""The whole pipeline: score the pages, train an agent, and fit a classifier."""

import shlex
from pathlib import Path
from typing import Any

from ticrl.console import log_message
from ticrl.data.label_noise import LabelNoiseKind
from ticrl.data.synthetic import generate_pages
from ticrl.errors import InputError
from ticrl.training.config import PROBE_MODEL
from ticrl.training.metrics import FitResult
from ticrl.workflows.context import Measurer, Preset, Quality, RunContext, document_run_arguments
from ticrl.workflows.fit import run_fit_step
from ticrl.workflows.manifest import build_agent_inputs, build_score_inputs
from ticrl.workflows.run_directory import Location, RunDirectory
from ticrl.workflows.score import write_scores
from ticrl.workflows.train_agent import write_policy
from ticrl.workflows.training_setup import TrainingSetup

_DEMO_DEFAULTS = {"model": "cnn-small", "cycles": 60, "quality": "fast"}


@document_run_arguments
def run(
    data: Location,
    out: Location | None = None,
    *,
    model: str | None = None,
    unlabeled: Location | None = None,
    epochs: float | None = None,
    image_size: int | None = None,
    cycles: int | None = None,
    init: Location | None = None,
    refit: bool | None = None,
    tracker: str | None = None,
    seed: int | None = None,
    config: Location | None = None,
    preset: Preset | None = None,
    measurer: Measurer | None = None,
    quality: Quality | None = None,
    splits: Location | None = None,
    corrections: Location | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    label_noise: float | None = None,
    label_noise_kind: LabelNoiseKind | None = None,
    thumbnails: bool | None = None,
    address: str | None = None,
    workers: int | None = None,
    cpus_per_worker: float | None = None,
    gpus_per_worker: float | None = None,
    **settings: Any,
) -> FitResult:
    """Score `data`, train a policy on it, and fit a classifier with that policy.

    Writes the files of `score`, `train_agent` and `fit`, and returns the classifier's metrics.

    Parameters
    ----------
    cycles
        The number of the agent's episodes. Each trains one `learner` model.
    """
    context = RunContext.from_arguments(locals())
    return _run_pipeline(context)


def run_demo(out: Location = "runs/demo", **arguments: Any) -> FitResult:
    """Run the pipeline on synthetic pages, which are kept in `out`. Takes the keywords of `run`."""
    RunDirectory(out).validate_writable()
    data_directory = RunDirectory(out).local / "generated-pages"
    if not data_directory.exists():
        log_message("Generating pages...")
        # Renamed when complete, so that an interrupted demo does not use a partial dataset.
        generate_pages(Path(f"{data_directory}-unfinished")).rename(data_directory)
    context = RunContext.create(data_directory, out, **arguments).with_defaults(_DEMO_DEFAULTS)
    result = _run_pipeline(context)
    log_message(f"To label your own scans, run: ticrl predict {shlex.quote(str(out))} DIRECTORY")
    return result


def _run_pipeline(context: RunContext) -> FitResult:
    config = context.config
    if config.classifier.model == PROBE_MODEL:
        raise InputError(f"--model {PROBE_MODEL} has no schedule for an agent to learn. Use `fit`.")
    context.log_unused_settings(trains_agent=True, schedules=[config.schedule])
    with context.ray:
        dataset = context.load_dataset()
        setup = TrainingSetup.load(context, dataset)
        inputs = build_score_inputs(dataset, config) | build_agent_inputs(config)
        with context.open_directory(inputs | setup.build_fit_inputs(None)) as directory:
            scored = write_scores(dataset, context, directory)
            policy = write_policy(scored.featurized, context, directory)
            directory.register_steps(setup.build_fit_inputs(policy), context.data)
            return run_fit_step(scored, setup, policy, directory)
