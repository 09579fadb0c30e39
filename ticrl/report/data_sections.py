"""The report sections on the inputs of a run: label issues, difficulty, dataset and settings."""

import pandas as pd

from ticrl.report.artifact_reader import ArtifactReader
from ticrl.report.blocks import (
    Block,
    Gallery,
    PageId,
    Paragraph,
    Section,
    Summary,
    Table,
    ThumbnailRow,
    format_count,
    format_duration,
    format_percent,
    format_setting,
    format_truncation,
)
from ticrl.scoring.noise_model import is_interval_inconclusive
from ticrl.storage import artifacts

_MAX_LABEL_ISSUE_THUMBNAILS = 16
_MAX_LABEL_ISSUE_ROWS = 200
_MAX_DIFFICULTY_CLASSES = 16
_THUMBNAILS_PER_ROW = 3
_MAX_DATASET_ROWS = 50
_SPLITS = ["train", "val", "test"]
_STEPS = ("fit", "compare", "sweep", "agent", "score", "audit", "evaluate")


def build_label_issues_section(reader: ArtifactReader) -> Section | None:
    """Report the pages whose label is probably incorrect."""
    # An audit checks all splits, and scoring checks only the training split.
    source = artifacts.AUDIT if reader.has_file(artifacts.AUDIT) else artifacts.SCORES
    issues = _read_label_issues(reader, source)
    if issues is None:
        return None
    summary = _summarize_label_issues(reader, len(issues), is_audit=source == artifacts.AUDIT)
    if issues.empty:
        return Section("Wrong labels", [], summary)

    columns = ["path", "page", "label", "suggested_label", "wrong_probability"]
    issues = issues.reindex(columns=columns)
    top_issues = issues.nlargest(_MAX_LABEL_ISSUE_ROWS, "wrong_probability")
    rows = [
        [str(PageId(path, page)), label, suggested_label, format_percent(probability)]
        for path, page, label, suggested_label, probability in top_issues.to_numpy()
    ]
    sample = top_issues.head(_MAX_LABEL_ISSUE_THUMBNAILS)
    captions = [f"{label} → {suggested}" for _, label, suggested, _ in rows[: len(sample)]]
    blocks: list[Block] = [
        Paragraph(
            "A probe that was fitted without the page predicts another class. The most "
            "probable errors come first, as current label → suggested label. Your files were "
            f"not changed, and {source} has the complete list."
        ),
        Gallery([ThumbnailRow.from_table("", sample, captions)]),
        Table(
            ["page", "label", "suggested", "probability of an error"],
            rows,
            f"As a list{format_truncation(len(rows), len(issues))}",
        ),
    ]
    return Section("Wrong labels", blocks, summary)


def _summarize_label_issues(reader: ArtifactReader, issue_count: int, *, is_audit: bool) -> Summary:
    name, labels = artifacts.SCORING, "the training labels"
    if is_audit and reader.has_file(artifacts.AUDIT_SUMMARY):
        name, labels = artifacts.AUDIT_SUMMARY, "all labels"
    label_noise = reader.read_json_object(name, optional_keys=["label_noise"]).get("label_noise")
    interval = reader.read_interval(name, "label_noise_interval")
    headline, details = "No label issues found", []
    if label_noise is not None:
        details.append(f"An estimated {label_noise:.0%} of {labels} are wrong")
        details[-1] += f" (interval: {interval[0]:.0%} to {interval[1]:.0%})." if interval else "."
    if interval and is_interval_inconclusive(*interval):
        headline = "The label check is inconclusive"
        details = [
            f"The data cannot tell how many of {labels} are wrong: it may be anywhere from "
            f"{interval[0]:.0%} to {interval[1]:.0%}. Pages that are not listed may be mislabeled "
            "too. More pages per class would narrow the interval."
        ]
    if injected_noise := reader.read_settings("audit" if is_audit else "score").get("label_noise"):
        details.append(
            f"--label-noise flipped {injected_noise:.0%} of the training and validation labels."
        )
    if issue_count:
        headline = f"{format_count(issue_count, 'label')} to check"
    return Summary(headline, " ".join(details))


def _read_label_issues(reader: ArtifactReader, source: str) -> pd.DataFrame | None:
    """Return the label issues in the artifact `source`, or None if labels were not checked."""
    table = reader.read_table(source)
    if source == artifacts.AUDIT:
        if table is None:
            return pd.DataFrame()
        table = table.rename(columns={"probability": "wrong_probability"})
    if table is None or "suggested_label" not in table:
        return None
    return table.dropna(subset="suggested_label")


def build_difficulty_section(reader: ArtifactReader) -> Section | None:
    """Show the easiest and the hardest training pages of each class."""
    scores = reader.read_table(artifacts.SCORES)
    if scores is None:
        return None
    scores = scores[["path", "page", "label", "difficulty"]].dropna(subset="difficulty")
    class_sizes = scores["label"].value_counts()
    description = (
        "Difficulty ranges from 0 to 1. The hardest pages are often mislabeled or atypical."
    )
    if len(class_sizes) > _MAX_DIFFICULTY_CLASSES:
        description += (
            f" These are the largest {_MAX_DIFFICULTY_CLASSES} of {len(class_sizes):,} classes."
        )
    blocks: list[Block] = [Paragraph(description)]
    scores = scores[scores["label"].isin(class_sizes.index[:_MAX_DIFFICULTY_CLASSES])]
    for label, pages in scores.groupby("label"):
        easiest = pages.nsmallest(min(_THUMBNAILS_PER_ROW, (len(pages) + 1) // 2), "difficulty")
        hardest = pages.drop(easiest.index).nlargest(_THUMBNAILS_PER_ROW, "difficulty")[::-1]
        rows = [
            ThumbnailRow.from_table(title, table, [f"{value:.2f}" for value in table["difficulty"]])
            for title, table in (("easiest", easiest), ("hardest", hardest))
        ]
        blocks.append(Gallery(rows, str(label)))
    return Section("Easiest and hardest", blocks)


def build_dataset_section(reader: ArtifactReader) -> Section | None:
    """Report the class sizes, the skipped files and the data issues."""
    # Each of these lists every page, and the reader has already cached the first two.
    tables = map(reader.read_table, (artifacts.SCORES, artifacts.PAGES, artifacts.SPLITS))
    pages = next((table for table in tables if table is not None), None)
    if pages is None:
        return None
    counts = pages[["label", "split"]].value_counts().unstack(fill_value=0)
    counts = pd.DataFrame(counts).reindex(columns=_SPLITS, fill_value=0)
    headline = f"{format_count(len(pages), 'page')} in {format_count(len(counts), 'class')}"
    details = [", ".join(f"{size:,} {split}" for split, size in counts.sum().items()) + "."]
    if seconds := reader.read_json_object(artifacts.SCORING).get("seconds"):
        details.append(f"Scoring took {format_duration(seconds)}.")
    smallest = counts.nsmallest(_MAX_DATASET_ROWS, "train")
    rows = [[str(label), *(f"{size:,}" for size in sizes)] for label, sizes in smallest.iterrows()]
    title = f"Pages of each class{format_truncation(len(rows), len(counts))}, smallest first"
    blocks: list[Block] = [Table(["class", *_SPLITS], rows, title)]

    if (skipped := reader.read_table(artifacts.SKIPPED)) is not None:
        details.append(f"{format_count(len(skipped), 'file')} skipped.")
        blocks.append(build_skipped_table(skipped))
    if (findings := reader.read_table(artifacts.FINDINGS)) is not None:
        kind_counts = [
            f"{count:,} {kind}" for kind, count in findings["kind"].value_counts().items()
        ]
        details.append(f"Findings: {', '.join(kind_counts)}.")
        blocks += [
            _build_findings_table(str(kind), group) for kind, group in findings.groupby("kind")
        ]
    return Section("Data", blocks, Summary(headline, " ".join(details)))


def build_skipped_table(skipped: pd.DataFrame) -> Table:
    """List the first rows of `skipped.csv`."""
    rows = skipped[["path", "reason"]].head(_MAX_DATASET_ROWS).fillna("").to_numpy().tolist()
    title = f"Skipped files{format_truncation(len(rows), len(skipped))}"
    return Table(["file", "reason"], rows, title)


def _build_findings_table(kind: str, findings: pd.DataFrame) -> Table:
    pairs = findings[["path", "page", "other_path", "other_page"]].head(_MAX_DATASET_ROWS)
    rows = [
        [
            str(PageId(path, page)),
            "" if pd.isna(other_path) else str(PageId(other_path, int(other_page))),
        ]
        for path, page, other_path, other_page in pairs.to_numpy()
    ]
    title = f"Findings: {kind}{format_truncation(len(rows), len(findings))}"
    return Table(["page", "paired with"], rows, title)


def build_settings_section(reader: ArtifactReader) -> Section | None:
    """List the resolved settings of each step."""
    tables = [
        Table(
            ["setting", "value"],
            [[name, format_setting(value)] for name, value in settings.items()],
            f"ticrl {step}",
        )
        for step in _STEPS
        if (settings := reader.read_settings(step))
    ]
    return Section("Settings", tables) if tables else None
