"""The flags that several commands share."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

from ticrl.errors import InputError

_RAY_GROUP = Group("Ray", sort_key=2)


@Parameter(name="*", group=_RAY_GROUP)
@dataclass(frozen=True, kw_only=True)
class RayFlags:
    """The Ray cluster, and the resources of its workers."""

    address: str | None = None
    """A cluster's head, as HOST:PORT or auto. Default: a private local Ray instance."""
    workers: int | None = None
    """The number of workers. Default: one per GPU, or without GPUs one per CPU."""
    cpus_per_worker: float | None = None
    """The CPUs of each worker."""
    gpus_per_worker: float | None = None
    """The GPUs of each worker: 0.5 runs two workers per GPU, and 0 disables GPUs."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class DataFlags:
    """The flags of every command that reads a labeled dataset."""

    out: str | None = None
    """The output directory or URI. Default: a directory under runs/."""
    seed: int | None = None
    """Seeds the split and all other random streams. Default: 0."""
    config: str | None = None
    """A YAML file of settings."""
    set: Annotated[tuple[str, ...], Parameter(negative="")] = ()
    """One setting, as NAME=VALUE. May be repeated."""
    preset: Literal["default", "paper"] | None = None
    """`paper` sets every value that the TiCRL paper states."""
    measurer: Literal["teacher", "probe", "paper"] | None = None
    """The difficulty scorer. Default: `teacher`."""
    quality: Literal["best", "fast"] | None = None
    """The teacher's encoders: `best` (default) has SigLIP, and `fast` only a ResNet-18."""
    corrections: str | None = None
    """A file of reviewed labels from review.html. They replace the labels, and are trusted."""
    path_column: str | None = None
    """A table's column with the file paths, if it has none of the usual names."""
    label_column: str | None = None
    """A table's column with the labels, if it has none of the usual names."""
    splits: str | None = None
    """An earlier run's splits.csv. The pages that it lists keep their splits."""
    label_noise: float | None = None
    """For experiments: the fraction of training and validation labels to flip."""
    label_noise_kind: Literal["uniform", "pair"] | None = None
    """For experiments: flip to any other class (default), or always to the next one."""
    thumbnails: bool | None = None
    """Whether report.html and review.html have page images. Default: yes, or as before in --out."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ClassifierFlags:
    """The flags of every command that trains a classifier."""

    model: str | None = None
    """cnn, cnn-small, probe, or a timm or Hugging Face model's name or directory. Default: a
    cascade of a ResNet-18 and the teacher."""
    unlabeled: str | None = None
    """A directory or URI of further pages, which are trained on with the teacher's targets."""
    epochs: float | None = None
    """The training budget, in page views per training page."""
    image_size: int | None = None
    """The height and width of the model's input, in pixels."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """The flags of the commands that save a model."""

    init: str | None = None
    """An earlier run to continue from. Its model, measurer and splits are the defaults."""
    refit: Annotated[bool | None, Parameter(negative="")] = None
    """After the evaluation, train the saved model again on all splits."""
    tracker: str | None = None
    """An MLflow database or server that receives the metrics, such as sqlite:///mlflow.db."""


def collect_keywords(
    *flag_groups: DataFlags | RayFlags | ClassifierFlags | ModelFlags | None, **other_flags: Any
) -> dict[str, Any]:
    """Return the provided flags as a workflow's keyword arguments, with each `--set` parsed."""
    for group in filter(None, flag_groups):
        other_flags |= asdict(group)
    keywords = {name: value for name, value in other_flags.items() if value is not None}
    for assignment in keywords.pop("set", ()):
        from ticrl.storage.serialization import parse_yaml_value
        from ticrl.workflows.config import expand_setting_name, validate_setting_name

        name, separator, value = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise InputError(f"--set takes NAME=VALUE, got {assignment!r}.")
        if (name := validate_setting_name(expand_setting_name(name))) in keywords:
            raise InputError(f"The setting {name} is given twice.")
        keywords[name] = parse_yaml_value(value)
    return keywords
