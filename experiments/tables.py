"""Generate the tables of the results pages from the CSV files in `results/`."""

import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from experiments.definitions import CLEAN, NOISY
from experiments.runner import RESULTS_DIRECTORY
from experiments.teacher_tables import TABLE_BUILDERS as TEACHER_TABLE_BUILDERS
from experiments.teacher_tables import Table
from ticrl.report.statistics import PairedDifference

RESULTS_PAGES = [
    Path(__file__).parents[1] / "docs" / name for name in ("results.md", "schedule-results.md")
]
_LABEL_NOISE_TITLES = {CLEAN: "as they are", NOISY: "30% flipped"}
_RECALL_PREFIX = "class_recall."


def update_results_pages() -> None:
    """Regenerate the tables of `RESULTS_PAGES` in place."""
    for page in RESULTS_PAGES:
        page.write_text(render_tables(page.read_text("utf-8")), "utf-8")


def render_tables(markdown: str) -> str:
    """Replace the text between each `<!-- table: NAME -->` and `<!-- end -->` with that table."""

    def render_match(match: re.Match[str]) -> str:
        return f"{match[1]}{_format_markdown(_TABLE_BUILDERS[match[2]]())}{match[3]}"

    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", render_match, markdown, flags=re.DOTALL
    )


def _load_results(*names: str, **filters: object) -> pd.DataFrame:
    """Return the rows of the experiments `names` whose columns equal `filters`."""
    rows = pd.concat(pd.read_csv(RESULTS_DIRECTORY / f"{name}.csv") for name in names)
    return rows[(rows[list(filters)] == pd.Series(filters, dtype=object)).all(axis=1)]


def _format_gain(rows: pd.DataFrame, reference: pd.DataFrame, column: str = "test_accuracy") -> str:
    """Format the difference in points, paired by seed and averaged over the label noise levels."""
    values, baseline = (
        table.set_index(["seed", "label_noise"])[column] for table in (rows, reference)
    )
    gain = PairedDifference.from_differences(
        100 * (values - baseline).dropna().groupby("seed").mean()
    )
    interval = gain.format_interval()
    return interval if gain.verdict == "within noise" else f"**{interval}**"


def _format_percent(rows: pd.DataFrame, column: str = "test_accuracy") -> str:
    return f"{100 * rows[column].mean():.1f}"


def _build_schedule_table() -> Table:
    rows, table = _load_results("schedules"), []
    standard, agent = (rows[rows["schedule"] == name] for name in ("standard", "agent"))
    for name in rows.groupby("schedule")["test_accuracy"].mean().sort_values().index[::-1]:
        schedule_rows, cells = rows[rows["schedule"] == name], {"Schedule": f"`{name}`"}
        for noise, noise_rows in schedule_rows.groupby("label_noise"):
            cells[f"Labels {_LABEL_NOISE_TITLES[noise]}"] = _format_percent(noise_rows)
            # The trailing space makes the second key unique, and is stripped from the title.
            cells["Gain" + " " * bool(noise)] = (
                "" if name == "standard" else _format_gain(noise_rows, standard)
            )
        cells["Lead of `agent`, on the mean"] = (
            "" if name == "agent" else _format_gain(agent, schedule_rows)
        )
        for title, column, format_spec in (
            ("Worst class", "worst_class_accuracy", ".0%"),
            ("Pages used", "pages_used", ",.0f"),
        ):
            means = schedule_rows.groupby("label_noise")[column].mean()
            cells[title] = " / ".join(format(mean, format_spec) for mean in means)
        table.append(cells)
    return table


def _build_budget_table() -> Table:
    full_budget = _load_results("schedules", schedule="standard")
    return [
        {
            "Labels": _LABEL_NOISE_TITLES[noise],
            "Budget": variant,
            "`standard`": _format_percent(standard := rows[rows["schedule"] == "standard"]),
            "`agent`": _format_percent(agent := rows[rows["schedule"] == "agent"]),
            "Gain": _format_gain(agent, standard),
            "Against `standard` at 16 epochs": _format_gain(agent, full_budget),
        }
        for (noise, variant), rows in _load_results("budgets").groupby(["label_noise", "variant"])
    ]


def _build_zero_shot_table(name: str) -> Table:
    return [
        {
            "Model": variant,
            "Labels": _LABEL_NOISE_TITLES[noise],
            "`standard`": _format_percent(standard := rows[rows["schedule"] == "standard"]),
            "`agent`": _format_percent(agent := rows[rows["schedule"] == "agent"]),
            "Gain": _format_gain(agent, standard),
            "Gain in macro recall": _format_gain(agent, standard, "macro_recall"),
            "Seeds": str(len(agent)),
        }
        for (variant, noise), rows in _load_results(name).groupby(
            ["variant", "label_noise"], sort=False
        )
    ]


def _build_variant_table(*names: str) -> Table:
    standard = _load_results("budgets", schedule="standard")
    rows_by_variant = dict(
        list(_load_results(*names, schedule="agent").groupby("variant", sort=False))
    )
    first = next(iter(rows_by_variant.values()))
    return [
        {
            "Variant": variant,
            "Accuracy": _format_percent(rows),
            "Gain over `standard`": _format_gain(rows, standard),
            "Against the first row": "" if rows is first else _format_gain(rows, first),
        }
        for variant, rows in rows_by_variant.items()
    ]


def _build_class_table() -> Table:
    means = _load_results("schedules").groupby(["label_noise", "schedule"]).mean(numeric_only=True)
    recalls = means.filter(like=_RECALL_PREFIX).T.sort_values((CLEAN, "standard"))
    return [
        {"Class": name.removeprefix(_RECALL_PREFIX)}
        | {
            f"`{schedule}`, {labels}": f"{100 * recall[noise, schedule]:.0f}"
            for noise, labels in _LABEL_NOISE_TITLES.items()
            for schedule in ("standard", "agent")
        }
        for name, recall in recalls.iterrows()
    ]


def _format_markdown(table: Table) -> str:
    lines = [list(table[0]), ["---"] * len(table[0]), *(row.values() for row in table)]
    return "".join(f"| {' | '.join(cell.strip() for cell in cells)} |\n" for cells in lines)


_TABLE_BUILDERS: dict[str, Callable[[], Table]] = {
    **TEACHER_TABLE_BUILDERS,
    "schedules": _build_schedule_table,
    "budgets": _build_budget_table,
    "transfer": lambda: _build_zero_shot_table("transfer"),
    "models": lambda: _build_zero_shot_table("models"),
    "features": lambda: _build_variant_table("features"),
    "agents": lambda: _build_variant_table("agents"),
    "measurer": lambda: _build_variant_table("measurer"),
    "classes": _build_class_table,
}
