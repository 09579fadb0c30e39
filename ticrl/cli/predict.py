"""The `predict` command. Its docstring is the text of `--help`."""

from typing import Any

from ticrl.cli.options import RayFlags, collect_keywords
from ticrl.errors import InputError


def predict_labels(
    run: str,
    /,
    *paths: str,
    min_confidence: float = 0.0,
    target_precision: float | None = None,
    top_k: int | None = None,
    per_file: bool = False,
    out: str | None = None,
    ray: RayFlags | None = None,
) -> None:
    """Predict the labels of files and directories, as CSV on standard output.

    Parameters
    ----------
    run
        The output directory of `run` or `fit`.
    paths
        Files, directories or URIs.
    min_confidence
        Leave the label empty below this confidence.
    target_precision
        Leave uncertain labels empty, so that at least this fraction of the others is correct.
    top_k
        Add the runners-up and their confidences, up to this rank.
    per_file
        Write one row per file, from the mean probabilities of its pages that are not blank.
    out
        Write predictions.csv and skipped.csv to this directory, with a resumable Ray Data job.
    """
    if out is None and collect_keywords(ray):
        raise InputError("Predicting on Ray requires --out.")

    from ticrl.inference.predictor import Predictor
    from ticrl.workflows import predict

    options: dict[str, Any] = {
        "min_confidence": min_confidence,
        "target_precision": target_precision,
        "top_k": top_k,
        "per_file": per_file,
    }
    if out is not None:
        from ticrl.runtime.context import RayContext

        predict.predict_distributed(run, paths, out, RayContext(**collect_keywords(ray)), **options)
        return
    predictor = Predictor.load(run, **options)
    predict.print_predictions(predict.predict_local(predictor, predict.list_input_files(paths)))
