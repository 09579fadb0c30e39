"""The report sections on a trained classifier and on a trained agent."""

from typing import Any

import pandas as pd

from ticrl.report.artifact_reader import ArtifactReader
from ticrl.report.blocks import (
    Bar,
    Block,
    ChartGrid,
    Gallery,
    Paragraph,
    Section,
    Summary,
    Table,
    ThumbnailRow,
    format_count,
    format_duration,
    format_percent,
)
from ticrl.report.charts import plot_lines
from ticrl.report.evaluation import Evaluation
from ticrl.report.statistics import BASELINE_SCHEDULE, compute_wilson_interval
from ticrl.storage import artifacts
from ticrl.training.metrics import mask_repeated_validation

_PROBE_MODEL = "probe"
_OPTIONAL_RESULT_KEYS = (
    "test_accuracy",
    "test_accuracy_with_duplicates",
    "student_test_accuracy",
    "teacher_test_accuracy",
    "teacher_fraction",
    "val_accuracy",
    "worst_class_accuracy",
)
_MAX_UNUSED_THUMBNAILS = 16
_MAX_UNUSED_ROWS = 50
_AGENT_CHART_TITLES = {
    "val_accuracy": "Validation accuracy without exploration",
    "reward": "Episode return",
    "actor_loss": "Actor loss",
    "q": "Mean Q value",
}


def build_training_section(reader: ArtifactReader) -> Section | None:
    """Report the classifier's accuracy, its training cost and its learning curves."""
    result = _read_result(reader)
    history = reader.read_table(artifacts.HISTORY)
    if history is None:
        return Section("Training", [], _summarize_result(result, reader)) if result else None
    history = mask_repeated_validation(history).set_index("round")
    selection_labels = {"share": "fraction of pages", "threshold": "threshold"}
    accuracy_labels = {"train_accuracy": "training", "val_accuracy": "validation"}
    charts = [
        *plot_lines("Pages selected", history, selection_labels),
        *plot_lines("Loss", history, {"train_loss": "training", "val_loss": "validation"}),
        *plot_lines("Accuracy", history, accuracy_labels, as_percent=True),
    ]
    description = Paragraph(
        "In each round, the schedule selects a fraction of the pages, usually those whose "
        "difficulty is at most its threshold. Training loss and accuracy are measured on the "
        "selected pages only."
    )
    if result:
        summary = _summarize_result(result, reader)
    else:
        summary = Summary(
            f"Training has not finished: {format_count(len(history), 'round')} so far",
            "If it was interrupted, run the same command to resume it.",
        )
    return Section("Training", [description, ChartGrid(charts)], summary)


def _read_result(reader: ArtifactReader) -> dict[str, Any]:
    required_keys = ["page_views", "pages_used", "seconds"]
    return reader.read_json_object(artifacts.RESULT, required_keys, _OPTIONAL_RESULT_KEYS)


def _is_probe_run(reader: ArtifactReader) -> bool:
    """Return whether the model is the teacher alone, so that no schedule or trainer ran."""
    is_probe = reader.read_settings("fit").get("classifier.model") == _PROBE_MODEL
    return is_probe or _read_result(reader).get("page_views") == 0


def get_leaked_mask(pages: pd.DataFrame) -> "pd.Series[bool]":
    """Return whether each row of pages.csv is a test page that duplicates a training page."""
    return pages.reindex(columns=["leaked"])["leaked"].astype("str") == "True"


def _summarize_result(result: dict[str, Any], reader: ArtifactReader) -> Summary:
    pages, settings = reader.read_table(artifacts.PAGES), reader.read_settings("fit")
    headline, details = _describe_accuracy(result, pages)
    if evaluation := Evaluation.read(reader):
        details += evaluation.describe_label_noise()
    if reader.has_file(artifacts.REFIT):
        details.append(
            f"These metrics are those of the model in evaluated/. {artifacts.MODEL} was then "
            "trained on all splits."
        )
    metrics = {
        "macro F1": format_percent(evaluation.macro_f1 if evaluation else None),
        "recall of the worst class": format_percent(result.get("worst_class_accuracy")),
        "training time": format_duration(result["seconds"]),
    }
    if _is_probe_run(reader):
        details.append("The model is the teacher alone: a probe on a frozen encoder.")
        return Summary(headline, " ".join(details), metrics)

    if (model := settings.get("classifier.model")) and "schedule" in settings:
        details.append(f"Model {model}, {settings['schedule']} schedule.")
    if (teacher_fraction := result.get("teacher_fraction")) is not None:
        details.append(f"In the cascade, the teacher joins on {teacher_fraction:.1%} of pages.")
    if settings.get("schedule") != BASELINE_SCHEDULE and not reader.has_file(artifacts.RESULTS):
        details.append("Standard training was not run here; “ticrl compare” measures against it.")
    train_count = 0 if pages is None else (pages["split"] == "train").sum()
    train_pages = f"of {train_count:,} pages" if train_count else "pages"
    metrics["page views"] = f"{result['page_views']:,}"
    metrics[f"{train_pages} trained on"] = f"{result['pages_used']:,}"
    return Summary(headline, " ".join(details), metrics)


def _describe_accuracy(result: dict[str, Any], pages: pd.DataFrame | None) -> tuple[str, list[str]]:
    """Return the headline, which excludes leaked test pages, and the sentences that qualify it."""
    leaked_count = 0 if pages is None else int(get_leaked_mask(pages).sum())
    test_count = 0 if pages is None else int((pages["split"] == "test").sum()) - leaked_count
    accuracy, details = result.get("test_accuracy"), []
    headline = f"{format_percent(accuracy)} test accuracy"
    if accuracy is None:
        headline = f"{format_percent(result.get('val_accuracy'))} validation accuracy"
        details.append(
            f"There are no {'unseen ' if leaked_count else ''}test pages, and the validation pages "
            "were used to tune the model."
        )
    elif test_count:
        low, high = compute_wilson_interval(accuracy, test_count)
        test_pages = format_count(test_count, "test page")
        details.append(f"On {test_pages}: {low:.1%} to {high:.1%}, 95% interval.")
    if leaked_count:
        leaked_pages = format_count(leaked_count, "test page")
        details.append(f"This excludes {leaked_pages} with a duplicate among the training pages.")
        if inflated := format_percent(result.get("test_accuracy_with_duplicates")):
            details.append(f"With duplicates, the test accuracy is {inflated}.")
    return headline, details


def build_cascade_section(reader: ArtifactReader) -> Section | None:
    """Compare the delivered cascade with its student and its teacher."""
    result = _read_result(reader)
    if (teacher_fraction := result.get("teacher_fraction")) is None or _is_probe_run(reader):
        return None
    models = [
        ("cascade (delivered)", "test_accuracy", teacher_fraction),
        ("student alone", "student_test_accuracy", 0.0),
        ("teacher alone", "teacher_test_accuracy", 1.0),
    ]
    rows: list[list[str | Bar]] = [
        [name, "" if result.get(key) is None else Bar(result[key]), format_percent(fraction)]
        for name, key, fraction in models
    ]
    description = Paragraph(
        "The student classifies every page, and the teacher joins where the student is unsure or "
        "the page looks new to it. The teacher's encoder runs only on those pages, so their "
        "fraction sets the cost of prediction. The gate was chosen on the validation split."
    )
    table = Table(["model", "test accuracy", "pages that need the teacher"], rows)
    return Section("Cascade", [description, table])


def build_unused_pages_section(reader: ArtifactReader) -> Section | None:
    """Report the training pages that the schedule never selected."""
    title = "Never trained on"
    pages = reader.read_table(artifacts.PAGES)
    if pages is None or "views" not in pages or _is_probe_run(reader):
        return None
    train_pages = pages[["path", "page", "label", "views"]].dropna(subset="views")
    is_unused = train_pages["views"] == 0
    if not is_unused.any():
        return Section(title, [Paragraph("Every training page was used at least once.")])
    by_class = is_unused.groupby(train_pages["label"]).agg(["mean", "sum"]).query("sum > 0")
    rows: list[list[str | Bar]] = [
        [label, Bar(fraction), f"{count:,}"]
        for label, fraction, count in by_class.nlargest(_MAX_UNUSED_ROWS, "mean").itertuples()
    ]
    unused = train_pages[is_unused]
    # Sample round-robin over the classes, so that the first class does not fill the gallery.
    sample = unused.loc[unused.groupby("label").cumcount().nsmallest(_MAX_UNUSED_THUMBNAILS).index]
    blocks: list[Block] = [
        Paragraph(
            f"The schedule excluded {len(unused):,} of "
            f"{format_count(len(train_pages), 'training page')} ({is_unused.mean():.1%}). "
            f"They are the rows of {artifacts.PAGES} with 0 views."
        ),
        Gallery([ThumbnailRow.from_table("", sample, list(sample["label"]))]),
        Table(["class", "excluded", "pages"], rows, "Classes with the largest excluded fraction"),
    ]
    return Section(title, blocks)


def build_agent_section(reader: ArtifactReader) -> Section | None:
    """Report the agent's learning curves and the selected checkpoint."""
    history = reader.read_table(artifacts.AGENT_HISTORY)
    if history is None:
        return None
    selected = history.iloc[int(history["chosen"].argmax())]
    history = history.set_index("cycles").rename_axis("episodes")
    charts = [
        chart
        for column, title in _AGENT_CHART_TITLES.items()
        for chart in plot_lines(
            title,
            history,
            {column: ""},
            as_percent=column == "val_accuracy",
            selected_x=selected["cycles"],
        )
    ]
    episodes = format_count(int(history.index.max()), "episode")
    if reader.has_file(artifacts.POLICY):
        headline = (
            f"The selected agent is the checkpoint after {selected['cycles']:,.0f} of {episodes}"
        )
    else:
        headline = f"The agent's training has not finished: {episodes} so far"
    accuracy = format_percent(selected.get("val_accuracy"))
    detail = f"Its proxy models reached {accuracy} validation accuracy." if accuracy else ""
    description = Paragraph(
        "In each episode, the agent schedules the training of a new proxy model."
    )
    return Section("Agent", [description, ChartGrid(charts)], Summary(headline, detail))
