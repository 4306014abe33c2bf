"""The terminal: plain text, and one style of table."""

import os
from collections.abc import Callable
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
