"""The docstring sections of the parameters that the workflows share."""

import inspect
from collections.abc import Callable
from typing import Any

_PARAMETERS_HEADING = "Parameters\n----------"
_DATA_PARAMETERS = """\
data
    A directory with one subdirectory per class, or a table with the columns `path` and `label`.
    May be a URI.
out
    The output directory or URI. The default is under `runs/`, named by a digest of the inputs, so
    that the same call resumes in the same directory."""
_CLASSIFIER_PARAMETERS = """\
model
    `cnn`, `cnn-small`, `probe` (the teacher alone), or the hub name or directory of a timm or
    transformers model. The default is a cascade of a ResNet-18 student and the teacher.
unlabeled
    Further pages, which the classifier learns from with the teacher's targets.
epochs
    The training budget, in page views per training page. The default depends on `model`.
image_size
    The height and width of the model's input, in pixels. The default depends on `model`."""
_MODEL_PARAMETERS = """\
init
    An earlier run to continue from, also with new classes. Its model, measurer and splits are the
    defaults.
refit
    After the evaluation, train the saved model again on all splits. The metrics remain those of
    the evaluated model.
tracker
    An MLflow database or server that receives the metrics, such as `sqlite:///mlflow.db`."""
_SHARED_PARAMETERS = """\
seed
    Seeds the split and all other random streams. The default is 0.
config
    A YAML file of settings. Keyword arguments override it.
preset
    `paper` sets every value that the TiCRL paper states. `config` and keywords override it.
measurer
    `teacher` (the default), `probe` or `paper`, or a mapping of `measurer.*` settings.
quality
    The teacher's encoders: `best` (the default) has SigLIP, and `fast` only a ResNet-18.
splits
    An earlier run's `splits.csv`. The pages that it lists keep their splits.
corrections
    A file of reviewed labels from `review.html`. They replace the data's labels, and are trusted.
path_column, label_column
    A table's columns with the file paths and the labels, if they have none of the usual names.
label_noise, label_noise_kind
    For experiments: the fraction of training and validation labels to flip, to any other class
    (`uniform`, the default) or to the next one (`pair`).
thumbnails
    False omits the page images from `report.html` and `review.html`, also in later calls with the
    same `out`.
address
    A Ray cluster's head, as `HOST:PORT` or `auto`. The default is a private local Ray instance.
workers
    The number of Ray workers. The default is one per GPU, or without GPUs one per CPU.
cpus_per_worker, gpus_per_worker
    The resources of each worker. `gpus_per_worker=0.5` runs two workers per GPU.
**settings
    Any other setting, by name (`schedule="hold"`) or by group (`noise={"sigma": 0.5}`)."""


def document_run_arguments[Workflow: Callable[..., Any]](workflow: Workflow) -> Workflow:
    """Add the shared parameters to the docstring of `workflow`, for `help`.

    If the docstring has a "Parameters" section, that must be its last.
    """
    summary, _, own_parameters = (inspect.getdoc(workflow) or "").partition(_PARAMETERS_HEADING)
    names = inspect.signature(workflow).parameters
    sections = [
        _PARAMETERS_HEADING,
        _DATA_PARAMETERS,
        _CLASSIFIER_PARAMETERS if "model" in names else "",
        _MODEL_PARAMETERS if "init" in names else "",
        own_parameters.strip(),
        _SHARED_PARAMETERS,
    ]
    workflow.__doc__ = f"{summary.strip()}\n\n" + "\n".join(filter(None, sections))
    return workflow
