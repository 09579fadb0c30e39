"""The report sections on predictions for labeled pages: those of `evaluate`, or a test split."""

import pandas as pd

from ticrl.report.artifact_reader import ArtifactReader
from ticrl.report.blocks import (
    Bar,
    Block,
    ChartGrid,
    ConfusionMatrix,
    Gallery,
    PageId,
    Paragraph,
    Section,
    Summary,
    Table,
    ThumbnailRow,
    format_count,
    format_percent,
    format_truncation,
)
from ticrl.report.charts import plot_calibration, plot_precision_coverage
from ticrl.report.data_sections import build_skipped_table
from ticrl.report.evaluation import Evaluation
from ticrl.report.training_sections import get_leaked_mask
from ticrl.storage import artifacts
from ticrl.training.prediction_metrics import (
    compute_calibration_bins,
    compute_class_metrics,
    compute_precision_coverage,
    get_correct_mask,
)

_MAX_MATRIX_CLASSES = 20
_MAX_CLASS_ROWS = 1000
_MAX_MISTAKE_THUMBNAILS = 16
_MAX_MISTAKE_ROWS = 200


def build_evaluation_section(reader: ArtifactReader) -> Section | None:
    """Report the main result of `evaluate`. That of `fit` is in the training section."""
    if reader.has_file(artifacts.RESULT) or (evaluation := Evaluation.read(reader)) is None:
        return None
    blocks: list[Block] = [Paragraph(note) for note in evaluation.notes]
    if (skipped := reader.read_table(artifacts.SKIPPED)) is not None:
        blocks += [
            Paragraph(f"{format_count(len(skipped), 'file')} skipped."),
            build_skipped_table(skipped),
        ]
    details = " ".join(evaluation.describe_accuracy() + evaluation.describe_label_noise())
    if evaluation.accuracy is None:
        return Section("Data", blocks, Summary("The model has seen every page", details))
    metrics = {
        "macro F1": format_percent(evaluation.macro_f1),
        "recall of the worst class": format_percent(evaluation.class_metrics["recall"].min()),
        "calibration error": format_percent(evaluation.calibration_error),
        "pages evaluated": f"{len(evaluation.unseen):,}",
    }
    return Section("Data", blocks, Summary(f"{evaluation.accuracy:.1%} accuracy", details, metrics))


def build_classes_section(reader: ArtifactReader) -> Section | None:
    """Report the metrics of each class, and the confusion matrix."""
    predictions, seen_count = _read_unseen_predictions(reader)
    if predictions.empty:
        class_recall = reader.read_json_object(artifacts.RESULT).get("class_recall")
        if not class_recall:
            return None
        labels = sorted(class_recall, key=class_recall.get)[:_MAX_CLASS_ROWS]
        table = Table(["class", "recall"], [[label, Bar(class_recall[label])] for label in labels])
        return Section("Classes", [Paragraph("Recall on test pages, lowest first."), table])

    metrics = compute_class_metrics(predictions).dropna(subset="recall")
    metrics = metrics.sort_values("recall", kind="stable")
    errors = predictions[~get_correct_mask(predictions)].value_counts().reset_index()
    top_errors = {
        label: f"{other} ({count:,})"
        for label, other, count in errors.drop_duplicates("label").to_numpy()
    }
    columns = ["class", "recall", "precision", "F1", "pages", "most often confused with"]
    rows: list[list[str | Bar]] = [
        [
            label,
            Bar(recall),
            format_percent(precision),
            format_percent(f1),
            f"{page_count:,}",
            top_errors.get(label, ""),
        ]
        for label, precision, recall, f1, page_count in metrics.head(_MAX_CLASS_ROWS).itertuples()
    ]
    definition = (
        "Recall is the fraction of a class's pages that are classified correctly, and precision "
        "is the fraction of its predictions that are correct."
    )
    if seen_count:
        definition += f" Duplicates of training pages ({seen_count:,}) are excluded."
    blocks: list[Block] = [Paragraph(definition), Table(columns, rows[:_MAX_MATRIX_CLASSES])]
    description = "The confusion matrix has true classes as rows and predicted classes as columns."
    if extra_rows := rows[_MAX_MATRIX_CLASSES:]:
        blocks.append(
            Table(columns, extra_rows, f"{len(extra_rows):,} more of {len(metrics):,} classes")
        )
        description += f" It shows the {_MAX_MATRIX_CLASSES} classes with the lowest recall."
    matrix = _build_confusion_matrix(predictions, sorted(metrics.index[:_MAX_MATRIX_CLASSES]))
    return Section("Classes", [*blocks, Paragraph(description), matrix])


def _read_unseen_predictions(reader: ArtifactReader) -> tuple[pd.DataFrame, int]:
    """Return `label` and `predicted_label` of the unseen pages, and the number of seen pages."""
    columns = ["label", "predicted_label"]
    if evaluation := Evaluation.read(reader):
        return evaluation.unseen[columns], int(evaluation.predictions["seen"].sum())
    # A format 1 run has its predictions only in pages.csv.
    if (pages := reader.read_table(artifacts.PAGES)) is None:
        return pd.DataFrame(), 0
    is_leaked = get_leaked_mask(pages)
    return pages.loc[~is_leaked, columns].dropna(), int(is_leaked.sum())


def _build_confusion_matrix(predictions: pd.DataFrame, classes: list[str]) -> ConfusionMatrix:
    predictions = predictions[predictions["label"].isin(classes)]
    all_counts = predictions.value_counts().unstack(fill_value=0).reindex(classes)
    counts = all_counts.reindex(columns=classes, fill_value=0)
    other_counts = all_counts.sum(axis="columns") - counts.sum(axis="columns")
    matrix = pd.concat([counts, other_counts], axis="columns") if other_counts.any() else counts
    return ConfusionMatrix(classes, matrix.to_numpy().tolist())


def build_confidence_section(reader: ArtifactReader) -> Section | None:
    """Report the calibration and the precision-coverage curve."""
    evaluation = Evaluation.read(reader)
    if evaluation is None or evaluation.unseen.empty:
        return None
    unseen = evaluation.unseen
    description = Paragraph(
        f"The mean confidence is {unseen['confidence'].mean():.1%}, and the expected calibration "
        f"error is {evaluation.calibration_error:.1%}. A calibrated model lies on the diagonal, "
        "and a point's area is its number of pages. The second chart shows the accuracy if only "
        "the most confident pages are answered."
    )
    charts = [
        plot_calibration("Calibration", compute_calibration_bins(unseen)),
        plot_precision_coverage("Precision by coverage", compute_precision_coverage(unseen)),
    ]
    return Section("Confidence", [description, ChartGrid(charts)])


def build_mistakes_section(reader: ArtifactReader) -> Section | None:
    """Show the misclassified pages with the highest confidence."""
    evaluation = Evaluation.read(reader)
    if evaluation is None or evaluation.accuracy in (None, 1):
        return None
    mistakes = evaluation.unseen[~get_correct_mask(evaluation.unseen)]
    top_mistakes = mistakes.nlargest(_MAX_MISTAKE_ROWS, "confidence")
    columns = ["path", "page", "label", "predicted_label", "confidence"]
    rows = [
        [str(PageId(path, page)), label, predicted_label, format_percent(confidence)]
        for path, page, label, predicted_label, confidence in top_mistakes[columns].to_numpy()
    ]
    captions = [
        f"{label} → {predicted_label}, {confidence}"
        for _, label, predicted_label, confidence in rows[:_MAX_MISTAKE_THUMBNAILS]
    ]
    blocks: list[Block] = [
        Paragraph(
            "The misclassified pages with the highest confidence, as label → prediction. Often the "
            f"label is what is wrong. {artifacts.PREDICTIONS} has all pages."
        ),
        Gallery([ThumbnailRow.from_table("", top_mistakes.head(len(captions)), captions)]),
        Table(
            ["page", "label", "predicted", "confidence"],
            rows,
            f"As a list{format_truncation(len(rows), len(mistakes))}",
        ),
    ]
    return Section("Confident mistakes", blocks)
