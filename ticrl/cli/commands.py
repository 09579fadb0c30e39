"""The commands that call a workflow. Their docstrings are the text of `--help`."""

from typing import Annotated, Literal

from cyclopts import Parameter

from ticrl.cli.options import ClassifierFlags, DataFlags, ModelFlags, RayFlags, collect_keywords

DataArgument = Annotated[
    str,
    Parameter(
        help="A directory with one subdirectory per class, or a table of path,label. May be a URI."
    ),
]
PolicyFlag = Annotated[
    str | None,
    Parameter(help="A policy.safetensors. Default: the one in --out, or else the shipped policy."),
]
CyclesFlag = Annotated[
    int | None, Parameter(help="The number of the agent's episodes. Each trains one classifier.")
]


def run_demo(
    *,
    flags: DataFlags | None = None,
    classifier: ClassifierFlags | None = None,
    ray: RayFlags | None = None,
) -> None:
    """Run the whole pipeline on synthetic pages, into runs/demo."""
    from ticrl.workflows import run

    run.run_demo(**collect_keywords(flags, classifier, ray))


def run_pipeline(
    data: DataArgument,
    /,
    *,
    cycles: CyclesFlag = None,
    flags: DataFlags | None = None,
    classifier: ClassifierFlags | None = None,
    model_flags: ModelFlags | None = None,
    ray: RayFlags | None = None,
) -> None:
    """Score the pages, train a policy on them, and fit a classifier."""
    from ticrl.workflows.run import run

    run(data, **collect_keywords(flags, classifier, model_flags, ray, cycles=cycles))


def score_pages(
    data: DataArgument, /, *, flags: DataFlags | None = None, ray: RayFlags | None = None
) -> None:
    """Score the difficulty of each training page."""
    from ticrl.workflows.score import score

    score(data, **collect_keywords(flags, ray))


def train_agent(
    data: DataArgument,
    /,
    *,
    cycles: CyclesFlag = None,
    flags: DataFlags | None = None,
    ray: RayFlags | None = None,
) -> None:
    """Train the agent, and save its best policy."""
    from ticrl.workflows import train_agent as workflow

    workflow.train_agent(data, **collect_keywords(flags, ray, cycles=cycles))


def fit_classifier(
    data: DataArgument,
    /,
    *,
    schedule: Annotated[
        str | None, Parameter(help="agent (the default), standard, or a baseline of `compare`.")
    ] = None,
    policy: PolicyFlag = None,
    flags: DataFlags | None = None,
    classifier: ClassifierFlags | None = None,
    model_flags: ModelFlags | None = None,
    ray: RayFlags | None = None,
) -> None:
    """Train a classifier with a schedule. --workers enables data-parallel training."""
    from ticrl.workflows.fit import fit

    keywords = collect_keywords(flags, classifier, model_flags, ray, schedule=schedule)
    fit(data, policy=policy, **keywords)


def export_classifier(
    run: str, /, *, to: Literal["onnx", "transformers"] = "onnx", out: str | None = None
) -> None:
    """Export a trained classifier to a format that runs without TiCRL.

    Parameters
    ----------
    run
        The output directory of `run` or `fit`.
    to
        ONNX, or for a Hugging Face model a directory that `from_pretrained` loads.
    out
        The output directory. Default: onnx/ or transformers/ in the run's directory.
    """
    from ticrl.workflows.export import export

    export(run, out, to=to)


def compare_schedules(
    data: DataArgument,
    /,
    *,
    schedules: Annotated[
        str, Parameter(help="Comma-separated schedule names, or all.")
    ] = "standard,ceiling,hold,agent",
    seeds: Annotated[int, Parameter(help="The number of consecutive seeds, from --seed.")] = 5,
    policy: PolicyFlag = None,
    flags: DataFlags | None = None,
    classifier: ClassifierFlags | None = None,
    ray: RayFlags | None = None,
) -> None:
    """Compare schedules at equal page views, paired by seed."""
    from ticrl.workflows.compare import compare

    schedule_names = schedules.replace(",", " ").split()
    keywords = collect_keywords(flags, classifier, ray, policy=policy)
    compare(data, schedules=schedule_names, seeds=seeds, **keywords)


def run_sweep(
    spec: Annotated[
        str, Parameter(help="A YAML file, or the name of a shipped spec, such as `classifier`.")
    ],
    data: DataArgument,
    /,
    *,
    minutes: Annotated[
        float | None, Parameter(help="The time limit of the trials. Default: that of the spec.")
    ] = None,
    max_latency_ms: Annotated[
        float | None, Parameter(help="Select only a classifier that predicts a page in this time.")
    ] = None,
    policy: PolicyFlag = None,
    flags: DataFlags | None = None,
    classifier: ClassifierFlags | None = None,
    ray: RayFlags | None = None,
) -> None:
    """Search the classifier's or the agent's hyperparameters with Ray Tune, and save the best."""
    from ticrl.workflows.sweep import sweep

    options = {"minutes": minutes, "max_latency_ms": max_latency_ms, "policy": policy}
    sweep(spec, data, **collect_keywords(flags, classifier, ray, **options))


def audit_dataset(
    data: DataArgument,
    /,
    *,
    unlabeled: Annotated[
        str | None,
        Parameter(help="A directory or URI of pages. review.html offers those to label first."),
    ] = None,
    flags: DataFlags | None = None,
    ray: RayFlags | None = None,
) -> None:
    """List probable label errors, duplicates, leaks and blank pages, and write review.html."""
    from ticrl.workflows.audit import audit

    audit(data, **collect_keywords(flags, ray, unlabeled=unlabeled))


def write_report(run: str, /, *, thumbnails: bool | None = None) -> None:
    """Write report.html, a self-contained summary of a run.

    Parameters
    ----------
    run
        The output directory or URI of a command.
    thumbnails
        Include images of pages. Omit them from a report that will be shared.
    """
    from ticrl import report
    from ticrl.console import log_message
    from ticrl.storage import artifacts
    from ticrl.storage.directory import Directory

    directory = Directory(run)
    directory.sync_from_remote()
    report.write_report(directory, thumbnails=thumbnails)
    log_message(f"Wrote {directory / artifacts.REPORT}.")
