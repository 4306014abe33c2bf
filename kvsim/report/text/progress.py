"""Progress bars. Only a terminal gets one, and only then is rich imported."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvsim.util.terminal import escape_controls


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

    # With no total, the count so far stands in for the share.
    done = TaskProgressColumn(text_format_no_percentage="{task.completed:,.0f}")
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        done,
        TimeElapsedColumn(),
        CompilingColumn(),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape_controls(label), total=total)
        yield lambda amount: bar.advance(task, amount)
