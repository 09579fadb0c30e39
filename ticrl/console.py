"""Terminal output. Messages and progress bars go to stderr, and results go to stdout.

Control characters are escaped, because file and class names may contain terminal commands.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from ticrl.errors import escape_control_characters

if TYPE_CHECKING:
    import pandas as pd

# Messages contain file and class names, which must not be parsed as markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def log_message(*lines: str) -> None:
    """Print each of `lines` on its own line. A newline within one is escaped."""
    console.print("\n".join(map(escape_control_characters, lines)))


def print_table(table: "pd.DataFrame") -> None:
    print(escape_table(table).to_string(index=False), flush=True)


def escape_table(table: "pd.DataFrame") -> "pd.DataFrame":
    """Return `table` with the control characters in its cells and column names escaped."""

    def escape_value(value: Any) -> Any:
        return escape_control_characters(value) if isinstance(value, str) else value

    escaped = table.copy()
    for name in table.select_dtypes(["str", "object", "category"]):
        escaped[name] = table[name].map(escape_value)
    return escaped.rename(columns=escape_value)


@contextmanager
def show_progress(
    title: str, total: int | None, completed: int = 0
) -> Iterator[Callable[[int], None]]:
    """Show a progress bar and yield `advance(count)`. Without a terminal, only log `title`."""
    if not console.is_terminal:
        log_message(f"{title}...")
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, disable=not console.is_terminal, redirect_stdout=False
    ) as bar:
        task = bar.add_task(
            escape(escape_control_characters(title)), total=total, completed=completed
        )
        yield lambda count: bar.advance(task, count)
