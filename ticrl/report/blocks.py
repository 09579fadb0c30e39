"""The data model of a report, and the formatting of its values.

All strings are plain text. Only the templates produce HTML, so user data is always escaped.
The `macro` of a block class names the macro in `templates/blocks.html.jinja` that renders it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import pandas as pd


class PageId(NamedTuple):
    """A file path and a 1-based page number."""

    path: str
    number: int

    def __str__(self) -> str:
        return self.path if self.number == 1 else f"{self.path}, page {self.number}"


@dataclass(frozen=True)
class Summary:
    """The main result of a section, which is shown at the top of the report."""

    headline: str
    detail: str
    metrics: Mapping[str, str] = field(default_factory=dict)
    """Formatted values by their label. Empty values are not shown."""


@dataclass(frozen=True)
class Paragraph:
    macro: ClassVar[str] = "render_paragraph"
    text: str


@dataclass(frozen=True)
class Bar:
    """A table cell that shows a fraction in [0, 1] as a bar and a percentage."""

    fraction: float


@dataclass(frozen=True)
class Table:
    macro: ClassVar[str] = "render_table"
    columns: Sequence[str]
    rows: Sequence[Sequence[str | Bar]]
    collapsed_title: str = ""
    """If not empty, the table is collapsed under this title."""


@dataclass(frozen=True)
class Chart:
    title: str
    data_uri: str


@dataclass(frozen=True)
class ChartGrid:
    macro: ClassVar[str] = "render_chart_grid"
    charts: Sequence[Chart]


@dataclass(frozen=True)
class ConfusionMatrix:
    """Counts by true class, then by predicted class. An extra column sums all other classes."""

    macro: ClassVar[str] = "render_confusion_matrix"
    classes: Sequence[str]
    counts: Sequence[Sequence[int]]


@dataclass(frozen=True)
class ThumbnailRow:
    title: str
    captioned_pages: Sequence[tuple[PageId, str]]

    @classmethod
    def from_table(cls, title: str, table: pd.DataFrame, captions: Sequence[str]) -> Self:
        """Pair each row of `table`, which has the columns `path` and `page`, with its caption."""
        page_ids = map(PageId, table["path"], table["page"])
        return cls(title, list(zip(page_ids, captions, strict=True)))


@dataclass(frozen=True)
class Gallery:
    macro: ClassVar[str] = "render_gallery"
    rows: Sequence[ThumbnailRow]
    title: str = ""


Block = Paragraph | Table | ChartGrid | ConfusionMatrix | Gallery


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    summary: Summary | None = None

    def iter_page_ids(self) -> Iterator[PageId]:
        """Yield the pages of the section's galleries."""
        for block in self.blocks:
            if isinstance(block, Gallery):
                yield from (page_id for row in block.rows for page_id, _ in row.captioned_pages)


def format_percent(fraction: float | None) -> str:
    """Return `fraction` as a percentage, or an empty string if it is missing."""
    return "" if pd.isna(fraction) else f"{fraction:.1%}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`."""
    plural_suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural_suffix}"


def format_truncation(shown_count: int, total_count: int) -> str:
    """Return a title suffix such as ` (50 of 120)`, or an empty string if all rows are shown."""
    return f" ({shown_count:,} of {total_count:,})" if shown_count < total_count else ""


def format_duration(seconds: float) -> str:
    """Return `seconds` in s, min or h, or an empty string if it is missing."""
    if pd.isna(seconds):
        return ""
    if seconds < 120:
        return f"{seconds:.{0 if seconds >= 10 else 1}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_setting(value: object) -> str:
    """Return the value of a setting as text, with floats rounded to four significant digits."""
    if isinstance(value, list):
        return ", ".join(map(format_setting, value))
    if isinstance(value, float):
        return "none" if pd.isna(value) else f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    return "none" if value is None else str(value)
