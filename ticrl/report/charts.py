"""Plot charts with Matplotlib, as SVG data URIs that are narrow enough for a phone screen."""

import io
import textwrap
import warnings
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pandas as pd

from ticrl.report.blocks import Chart
from ticrl.report.statistics import PairedDifference

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLUE, _ORANGE, _GRAY = "#1f63b5", "#c75b12", "#66707c"
_WIDTH_INCHES, _HEIGHT_INCHES = 3.6, 2.3
_MAX_POINTS_PER_LINE = 500
_MAX_MARKED_POINTS = 12
_STYLE = {
    # Labels may contain user data, in which `$` must not start a formula.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "ticrl",
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b8c0ca",
    "axes.labelcolor": _GRAY,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#edf0f3",
    "xtick.color": _GRAY,
    "ytick.color": _GRAY,
    "legend.frameon": False,
}


def plot_lines(
    title: str,
    table: pd.DataFrame,
    column_labels: Mapping[str, str],
    *,
    as_percent: bool = False,
    selected_x: float | None = None,
) -> list[Chart]:
    """Plot up to two columns of `table` against its index, with a vertical line at `selected_x`.

    Returns an empty list if none of the columns in `column_labels` has a value.
    """
    lines = {
        label: table[column].dropna()
        for column, label in column_labels.items()
        if column in table and table[column].notna().any()
    }
    if not lines:
        return []
    with _create_axes(str(table.index.name)) as axes:
        for (label, values), color in zip(lines.items(), (_BLUE, _ORANGE), strict=False):
            values = values.iloc[:: 1 + len(values) // _MAX_POINTS_PER_LINE]
            marker = "." if len(values) <= _MAX_MARKED_POINTS else ""
            axes.plot(values.index, values, label=label, color=color, marker=marker)
        if selected_x is not None:
            axes.axvline(selected_x, color=_ORANGE, linestyle="--", linewidth=1, label="selected")
        if len(lines) > 1 or selected_x is not None:
            axes.legend(loc="lower left", bbox_to_anchor=(0, 0.97), ncols=2, borderaxespad=0)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        if as_percent:
            _set_percent_axis(axes)
        return [_export_chart(title, axes)]


def plot_scatter(
    title: str, values: "pd.Series[float] | pd.Series[str]", accuracy: pd.Series
) -> Chart:
    """Plot `accuracy` against `values`, on a categorical axis if they are not numeric."""
    with _create_axes("") as axes:
        if pd.api.types.is_numeric_dtype(values):
            axes.plot(values, accuracy, "o", color=_BLUE, alpha=0.6, markersize=4)
        else:
            codes, categories = pd.factorize(values, sort=True)
            axes.plot(codes, accuracy, "o", color=_BLUE, alpha=0.6, markersize=4)
            label_width = max(4, 46 // len(categories))
            labels = [_format_tick_label(category, label_width) for category in categories]
            axes.set_xticks(range(len(categories)), labels)
            axes.set_xlim(-0.5, len(categories) - 0.5)
        _set_percent_axis(axes)
        return _export_chart(title, axes)


def plot_intervals(title: str, differences: Mapping[str, PairedDifference]) -> Chart:
    """Plot the mean and confidence interval of each schedule's difference from the baseline."""
    height = 0.9 + 0.27 * len(differences)
    with _create_axes("points of test accuracy", height=height, left_margin=0.26) as axes:
        for index, difference in enumerate(differences.values()):
            color = {"ahead": _BLUE, "behind": _ORANGE}.get(difference.verdict, _GRAY)
            mean, half_width = difference.mean, difference.ci_half_width
            axes.hlines(index, mean - half_width, mean + half_width, color)
            axes.plot(mean, index, "o", color=color)
        axes.axvline(0, color=_GRAY, linewidth=1)
        labels = [_format_tick_label(schedule, 14) for schedule in differences]
        axes.set_yticks(range(len(differences)), labels)
        axes.set_ylim(len(differences) - 0.5, -0.5)
        return _export_chart(title, axes)


def plot_latencies(title: str, trials: pd.DataFrame, finalists: pd.DataFrame) -> Chart:
    """Plot `val_accuracy` against `latency_ms`, and circle the finalist that is `chosen`."""
    with _create_axes("milliseconds per page") as axes:
        for label, table, edge_color, face_color, size in (
            ("trials", trials, "none", _GRAY, 14),
            ("finalists", finalists, "none", _BLUE, 22),
            ("selected", finalists[finalists["chosen"]], _ORANGE, "none", 90),
        ):
            latencies, accuracies = table["latency_ms"], table["val_accuracy"]
            axes.scatter(latencies, accuracies, size, ec=edge_color, fc=face_color, label=label)
        axes.margins(0.1)
        axes.set_xlim(left=0)
        axes.legend(
            loc="lower left", bbox_to_anchor=(0, 0.97), ncols=3, borderaxespad=0, columnspacing=0.5
        )
        _set_percent_axis(axes)
        return _export_chart(title, axes)


def plot_calibration(title: str, bins: pd.DataFrame) -> Chart:
    """Plot the `accuracy` of `bins` against their `confidence`, with areas by `page_count`."""
    with _create_axes("confidence") as axes:
        axes.plot([0, 1], [0, 1], color=_GRAY, linestyle="--", linewidth=1)
        areas = 6 + 150 * bins["page_count"] / bins["page_count"].sum()
        axes.scatter(bins["confidence"], bins["accuracy"], areas, color=_BLUE, zorder=3)
        _set_percent_axes(axes, "accuracy")
        return _export_chart(title, axes)


def plot_precision_coverage(title: str, curve: pd.DataFrame) -> Chart:
    """Plot the `precision` of `curve` against its `coverage`."""
    with _create_axes("pages answered") as axes:
        marker = "." if len(curve) <= _MAX_MARKED_POINTS else ""
        axes.plot(curve["coverage"], curve["precision"], color=_BLUE, marker=marker)
        axes.set_xlim(0, 1.03)
        _set_percent_axes(axes, "precision")
        return _export_chart(title, axes)


@contextmanager
def _create_axes(
    x_label: str, height: float = _HEIGHT_INCHES, left_margin: float = 0.16
) -> Iterator["Axes"]:
    # Imported on demand, because a report without charts does not need Matplotlib.
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser renders the text with its own fonts, so missing glyphs do not matter.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        # The margins are fixed, because a layout engine would render the figure twice.
        bounds = (left_margin, 0.45 / height, 0.96 - left_margin, 1 - 0.67 / height)
        axes = Figure((_WIDTH_INCHES, height)).add_axes(bounds, xlabel=x_label)
        axes.locator_params(nbins=5)
        yield axes


def _set_percent_axis(axes: "Axes") -> None:
    axes.yaxis.set_major_formatter(_format_percent_tick)


def _set_percent_axes(axes: "Axes", y_label: str) -> None:
    _set_percent_axis(axes)
    axes.xaxis.set_major_formatter(_format_percent_tick)
    axes.set_title(y_label, loc="left", color=_GRAY, fontsize="medium", pad=3)


def _format_percent_tick(fraction: float, _position: float) -> str:
    return f"{fraction * 100:.4g}%"


def _format_tick_label(text: str, width: int) -> str:
    """Wrap `text` at `width`, or truncate it if it is longer than two lines."""
    # XML cannot represent control characters.
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.fill(printable, width) if len(text) <= 2 * width else printable[:width] + "…"


def _export_chart(title: str, axes: "Axes") -> Chart:
    figure, svg = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return Chart(title, f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}")
