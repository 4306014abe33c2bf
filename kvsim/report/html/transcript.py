"""What the terminal would show, as blocks of a page, so that the two cannot drift apart."""

import re
from collections.abc import Callable, Iterable
from io import StringIO
from typing import Any, TypeVar

from rich.console import Console
from rich.table import Table

from kvsim.report.html.page import Block, Text
from kvsim.report.text.columns import Column

T = TypeVar("T")


class _Recorder(Console):
    def __init__(self) -> None:
        # So wide that no table gives up a column.
        super().__init__(file=StringIO(), width=1 << 30, force_jupyter=False)
        self.blocks: list[Block] = []

    def print(self, *parts: Any, style: Any = None, **_options: Any) -> None:
        self.blocks += as_blocks(parts, style or "")


def transcript(write: Callable[[Console, T], None], subject: T, without: Iterable[str] = ()) -> list[Block]:
    """`without` lists the texts that the page has elsewhere."""
    recorder, dropped = _Recorder(), set(without)
    write(recorder, subject)
    return [block for block in recorder.blocks if not (isinstance(block, Text) and block.text in dropped)]


def as_blocks(parts: Iterable[str | Table], style: str = "") -> list[Block]:
    return [_columns(part) if isinstance(part, Table) else Text(part, style) for part in parts if part != ""]


def _columns(table: Table) -> list[Column]:
    return [
        Column(_unbroken(str(column.header)), list(map(str, column.cells)), column.justify == "left")
        for column in table.columns
    ]


def _unbroken(header: str) -> str:
    return re.sub(r"-\n|(?<=[._])\n", "", header).replace("\n", " ")
