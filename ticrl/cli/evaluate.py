"""The `evaluate` command. Its docstring is the text of `--help`."""

from typing import Literal

from ticrl.cli.commands import DataArgument


def evaluate_model(
    run: str,
    data: DataArgument,
    /,
    *,
    out: str | None = None,
    split: Literal["train", "val", "test", "all"] | None = None,
    corrections: str | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    thumbnails: bool | None = None,
) -> None:
    """Evaluate a trained model on labeled pages.

    Writes evaluation.json, predictions.csv and report.html. Pages that the model was trained on
    are reported separately.

    Parameters
    ----------
    run
        The output directory of `run` or `fit`.
    out
        The output directory or URI. Default: a directory under runs/.
    split
        The pages to evaluate, if DATA defines splits. Default: its test split, or else all.
    corrections
        A file of reviewed labels from review.html. They replace the labels, and are trusted.
    path_column
        A table's column with the file paths, if it has none of the usual names.
    label_column
        A table's column with the labels, if it has none of the usual names.
    thumbnails
        Whether report.html has page images. Default: yes, or as chosen before in --out.
    """
    from ticrl.workflows.evaluate import evaluate

    evaluate(
        run,
        data,
        out,
        split=split,
        corrections=corrections,
        path_column=path_column,
        label_column=label_column,
        thumbnails=thumbnails,
    )
