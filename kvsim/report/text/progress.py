"""Progress bars. Only a terminal gets one, and only then is rich imported."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

from kvsim.util.terminal import EscapingStream, escape_controls


@contextmanager
def progress_bar(label: str, total: float | None, *, shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar on standard error. While kernels compile, it shows that too."""
    if not (shown and sys.stderr.isatty()):
        yield lambda _amount: None
        return
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        Progress,
        ProgressColumn,
        Task,
        TaskProgressColumn,
        TextColumn,
        TimeElapsedColumn,
    )
    from rich.text import Text

    from kvsim_kernels.jit.progress import compiled_share

    class CompilingColumn(ProgressColumn):
        def render(self, task: Task) -> Text:
            share = compiled_share()
            return Text("" if share is None else f"compiling: {share:.0%}")

    class DoneColumn(TaskProgressColumn):
        def render(self, task: Task) -> Text:
            """With no total, the count so far stands in for the share."""
            if task.total is None:
                return Text(f"{task.completed:,.0f}" if task.completed else "")
            return super().render(task)

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DoneColumn(),
        TimeElapsedColumn(),
        CompilingColumn(),
    )
    # The bar's own control characters go past every stand-in for the stream. Any other text is still escaped.
    terminal: Any = sys.stderr
    while hasattr(terminal, "rich_proxied_file"):
        terminal = terminal.rich_proxied_file
    with Progress(*columns, console=Console(file=terminal), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape_controls(label), total=total)
        above_the_bar: Any = EscapingStream(sys.stderr)
        with redirect_stderr(above_the_bar):
            yield lambda amount: bar.advance(task, amount)
