"""The report sections on a comparison of schedules and on a hyperparameter sweep."""

import math
from typing import Any

import pandas as pd

from ticrl.report.artifact_reader import ArtifactReader
from ticrl.report.blocks import (
    Bar,
    Block,
    ChartGrid,
    Paragraph,
    Section,
    Summary,
    Table,
    format_count,
    format_duration,
    format_percent,
    format_setting,
    format_truncation,
)
from ticrl.report.charts import plot_intervals, plot_latencies, plot_scatter
from ticrl.report.statistics import (
    BASELINE_SCHEDULE,
    ComparisonVerdict,
    PairedDifference,
    SettingEffect,
    compute_paired_differences,
    compute_setting_effects,
    summarize_paired_results,
)
from ticrl.storage import artifacts

_DEFAULT_SCHEDULE = "agent"
_PROBE_SCHEDULE = "probe"
_MAX_RECALL_ROWS = 50
_VERDICT_PHRASES: dict[ComparisonVerdict, str] = {
    "ahead": "is ahead of standard training",
    "behind": "is behind standard training",
    "within noise": "is within noise of standard training",
    "noise unknown": "needs more than one seed for a comparison with standard training",
}

_CONFIG_PREFIX = "config/"
_FRESH_ACCURACY = "fresh_val_accuracy"
_MAX_SWEEP_CHARTS = 6
_MAX_SCATTER_POINTS = 300
_MAX_TRIAL_ROWS = 20


def build_comparison_section(reader: ArtifactReader) -> Section | None:
    """Compare each schedule with standard training, paired by seed."""
    fits = reader.read_table(artifacts.RESULTS)
    if fits is None:
        return None
    if "worst_class_accuracy" not in fits:
        fits = fits.assign(worst_class_accuracy=math.nan)
    outcomes = reader.read_json_array(artifacts.OUTCOMES)
    probes = [outcome for outcome in outcomes if outcome.get("schedule") == _PROBE_SCHEDULE]
    results = pd.concat([fits, pd.DataFrame(probes)], ignore_index=True) if probes else fits
    differences = compute_paired_differences(results)
    table = summarize_paired_results(results).replace("nan", "")
    table = table.assign(seeds=table["schedule"].map(results["schedule"].value_counts()))
    table = table.loc[:, (table != "").any()].astype("str")
    description = (
        "Every schedule has the same budget of page views. Accuracies are means over seeds, in "
        "percent, on test pages. Differences are paired by seed, with a 95% Student's t interval."
    )
    if probes:
        description += f" “{_PROBE_SCHEDULE}” is the probe alone, on pretrained embeddings."
    blocks: list[Block] = [Paragraph(description)]
    if differences:
        blocks.append(ChartGrid([plot_intervals("Against standard training", differences)]))
    blocks.append(Table(list(table.columns), table.to_numpy().tolist()))
    if (class_recall := reader.read_table(artifacts.CLASSES)) is not None:
        blocks.append(_build_recall_table(class_recall))
    summary = _summarize_comparison(fits, differences, reader.read_settings("compare"))
    return Section("Comparison", blocks, summary)


def _summarize_comparison(
    fits: pd.DataFrame, differences: dict[str, PairedDifference], settings: dict[str, Any]
) -> Summary:
    means = fits.groupby("schedule").mean(numeric_only=True)
    accuracy, seconds = means["test_accuracy"], means["seconds"]
    ranking = list(accuracy.sort_values(ascending=False, kind="stable").index)
    paired = [schedule for schedule in ranking if schedule in differences]
    # The maximum over schedules is biased upward, so the headline prefers the default schedule.
    schedule = _DEFAULT_SCHEDULE if _DEFAULT_SCHEDULE in paired else (paired or ranking)[0]
    metrics = {f"test accuracy, {schedule}": format_percent(accuracy[schedule])}
    time_label = "per fit"
    if difference := differences.get(schedule):
        headline = f"The {schedule} schedule {_VERDICT_PHRASES[difference.verdict]}"
        seeds = format_count(difference.seed_count, "seed")
        detail = f"{difference.format_interval()} points of test accuracy over {seeds}."
        metrics[f"test accuracy, {BASELINE_SCHEDULE}"] = format_percent(accuracy[BASELINE_SCHEDULE])
        time_label += f"; {BASELINE_SCHEDULE} took {format_duration(seconds[BASELINE_SCHEDULE])}"
    else:
        headline = (
            f"{format_percent(accuracy[schedule])} test accuracy under the {schedule} schedule"
        )
        detail = "No schedule has been paired with standard training here."
    if schedule != (best := ranking[0]):
        detail += f" The highest mean is {format_percent(accuracy[best])}, under {best}."
    if model := settings.get("classifier.model"):
        detail += f" Model {model}."
    if label_noise := settings.get("label_noise"):
        detail += f" --label-noise flipped {label_noise:.0%} of the training and validation labels."
    metrics[time_label] = format_duration(seconds[schedule])
    views_label = f"page views, of {means['pages_used'][schedule]:,.0f} pages"
    metrics[views_label] = f"{means['page_views'][schedule]:,.0f}"
    return Summary(headline, detail, metrics)


def _build_recall_table(class_recall: pd.DataFrame) -> Table:
    means = class_recall.pivot_table("recall", "class", "schedule")
    lowest = means.loc[means.mean(axis="columns").nsmallest(_MAX_RECALL_ROWS).index]
    title = f"Recall of each class{format_truncation(len(lowest), len(means))}, lowest first"
    rows = [[str(label), *map(format_percent, recall)] for label, recall in lowest.iterrows()]
    return Table(["class", *lowest.columns], rows, title)


def build_sweep_section(reader: ArtifactReader) -> Section | None:
    """Report the best trials of a sweep, and the effect of each searched setting."""
    trials = reader.read_table(artifacts.TRIALS)
    if (finalists := reader.read_table(artifacts.FINALISTS)) is not None:
        return _build_classifier_sweep_section(trials, finalists)
    if trials is None:
        return None
    trials = trials.reindex(columns=trials.columns.union([_FRESH_ACCURACY, "seconds"], sort=False))
    completed = trials.dropna(subset="val_accuracy")
    if completed.empty:
        return Section("Sweep", [], Summary("All trials failed", f"See {artifacts.TRIALS}."))
    ranked = completed.sort_values(["chosen", _FRESH_ACCURACY, "val_accuracy"], ascending=False)
    columns = {"fresh seeds": _FRESH_ACCURACY, "in the search": "val_accuracy"}
    results = pd.DataFrame({key: ranked[name].map(format_percent) for key, name in columns.items()})
    blocks, effects = _build_trial_blocks(trials, ranked, results)
    return Section("Sweep", blocks, _summarize_sweep(trials, ranked, effects))


def _build_classifier_sweep_section(
    trials: pd.DataFrame | None, finalists: pd.DataFrame
) -> Section:
    """`trials` is None if the time limit ended the sweep before a trial started."""
    if trials is None:
        trials = finalists.iloc[:0].assign(status="", seconds=0.0)
    ranked = trials.dropna(subset="val_accuracy")
    ranked = ranked.sort_values("val_accuracy", ascending=False, kind="stable")
    complete = ranked[ranked["status"] == "complete"]
    rows = [
        [
            row["finalist"],
            row["model"],
            format_percent(row["val_accuracy"]),
            format_setting(float(row["latency_ms"])),
            "selected" if row["chosen"] else "",
        ]
        for row in finalists.to_dict("records")
    ]
    blocks: list[Block] = [
        Paragraph(
            "A trial's accuracy and time are those of its student alone, and a finalist's are "
            "those of the model that would be saved. The time is that of the networks for one "
            "decoded page. The selected model's validation accuracy is a maximum, so it is "
            "optimistic. Its test accuracy is not, because test pages select nothing."
        ),
        ChartGrid(
            [plot_latencies("Validation accuracy against prediction time", complete, finalists)]
        ),
        Table(["finalist", "model", "validation accuracy", "ms per page", ""], rows),
    ]
    if not ranked.empty:
        results = ranked[["status"]].assign(accuracy=ranked["val_accuracy"].map(format_percent))
        has_result = trials["val_accuracy"].notna() | (trials["status"] == "failed")
        blocks += _build_trial_blocks(trials[has_result], ranked, results)[0]
    best = finalists.sort_values("chosen").to_dict("records")[-1]
    metrics = {
        "validation accuracy": format_percent(best["val_accuracy"]),
        "per page": f"{format_setting(float(best['latency_ms']))} ms",
        "over all trials": format_duration(trials["seconds"].sum()),
    }
    detail = f"Complete trials: {len(complete):,} of {len(trials):,}."
    return Section("Sweep", blocks, Summary(f"Selected: {best['finalist']}", detail, metrics))


def _build_trial_blocks(
    trials: pd.DataFrame, ranked: pd.DataFrame, results: pd.DataFrame
) -> tuple[list[Block], list[SettingEffect]]:
    """`ranked` has the `trials` with a score, best first, and `results` their formatted results."""
    settings = ranked.filter(regex=f"^{_CONFIG_PREFIX}")
    settings = settings.rename(columns=lambda column: column.removeprefix(_CONFIG_PREFIX))
    effects = compute_setting_effects(settings, ranked["val_accuracy"])
    points = ranked["val_accuracy"].iloc[:: 1 + len(ranked) // _MAX_SCATTER_POINTS]
    charts = [
        plot_scatter(f"Accuracy by {effect.setting}", effect.values[points.index], points)
        for effect in effects[:_MAX_SWEEP_CHARTS]
    ]
    blocks: list[Block] = [
        Paragraph(
            "Trials are grouped by each setting's value, or into terciles, and a one-way ANOVA "
            "tests whether the groups differ in validation accuracy. The test is approximate: it "
            "ignores interactions, a search may favor some values, and a trial that was stopped "
            "early counts with its score at that time."
        ),
        _build_effects_table(effects),
        ChartGrid(charts),
        _build_trials_table(ranked.head(_MAX_TRIAL_ROWS), results, settings),
    ]
    if failed_count := len(trials) - len(ranked):
        failed = format_count(failed_count, "trial")
        blocks.append(Paragraph(f"{failed} failed; {artifacts.TRIALS} has the errors."))
    return blocks, effects


def _summarize_sweep(
    trials: pd.DataFrame, ranked: pd.DataFrame, effects: list[SettingEffect]
) -> Summary:
    best = ranked.head(1).to_dict("records")[0]
    metrics = {
        "validation accuracy on fresh seeds": format_percent(best[_FRESH_ACCURACY]),
        "in the search itself": format_percent(best["val_accuracy"]),
        "for the median trial": format_percent(ranked["val_accuracy"].median()),
        "over all trials": format_duration(trials["seconds"].sum(min_count=1)),
    }
    significant = [effect.setting for effect in effects if effect.verdict == "significant"]
    return Summary(
        f"Trial {best['trial']} of {len(trials):,} gave the best agent",
        f"Settings with a significant effect: {', '.join(significant) or 'none'}.",
        metrics,
    )


def _build_effects_table(effects: list[SettingEffect]) -> Table:
    rows: list[list[str | Bar]] = [
        [
            effect.setting,
            effect.verdict,
            Bar(effect.explained_variance),
            effect.best_group,
            f"{effect.accuracy_range * 100:.1f}",
        ]
        for effect in effects
    ]
    return Table(["setting", "effect", "variance explained", "best", "points over worst"], rows)


def _build_trials_table(
    trials: pd.DataFrame, results: pd.DataFrame, settings: pd.DataFrame
) -> Table:
    table = trials[["trial"]].astype("str").join(results)
    table = table.join(settings.loc[trials.index].map(format_setting))
    title = f"The best {format_count(len(table), 'trial')}"
    return Table(list(table.columns), table.to_numpy().tolist(), title)
