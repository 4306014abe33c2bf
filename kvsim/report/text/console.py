"""The terminal: one style of table, and progress bars."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import StringIO
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvsim.util.terminal import escape_controls

T = TypeVar("T")

_PIPE_WIDTH = 120


class _PlainConsole(Console):
    """Names come from users' files, so a string is never markup, and its control characters are spelt out."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, force_jupyter=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape_controls(text), **options)


def console() -> Console:
    """Standard output."""
    terminal = _PlainConsole()
    if not terminal.is_terminal and "COLUMNS" not in os.environ:
        terminal.width = _PIPE_WIDTH
    return terminal


def as_text(write: Callable[[Console, T], None], subject: T) -> str:
    """What `write` would print, without colours."""
    text = StringIO()
    write(_PlainConsole(file=text, width=_PIPE_WIDTH), subject)
    return text.getvalue().rstrip()


def table(*headers: str, text_columns: int = 1) -> Table:
    """An empty table whose first `text_columns` are aligned left, and the rest, for numbers, right."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        made.add_column(header, justify="left" if index < text_columns else "right", overflow="fold")
    return made


@contextmanager
def progress_bar(label: str, total: float | None, *, shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar on standard error. Only a terminal gets the bar."""
    if not (shown and sys.stderr.isatty()):
        yield lambda _amount: None
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    # With no total, the count so far stands in for the share.
    done = TaskProgressColumn(text_format_no_percentage="{task.completed:,.0f}")
    columns = TextColumn("{task.description}", markup=False), BarColumn(), done
    terminal = Console(stderr=True)
    with Progress(
        *columns, TimeElapsedColumn(), console=terminal, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(escape_controls(label), total=total)
        yield lambda amount: bar.advance(task, amount)
