"""The tables of scenario keys, from the settings classes.

A field's docstring gives its meaning, and then labelled lines, which become columns: `Default:` where the field's own
is not the whole story, and an engine's title or `Flag:` for the real setting. Fields with no docstring share the row
of the next that has one. A comment among the fields starts a new table.
"""

import ast
import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from docs.tables import code, markdown
from kvsim.config.schema import ROLES, TopSettings
from kvsim.config.switches import Switches
from kvsim.engines import ENGINES
from kvsim.scenario.keys import sections
from kvsim.util.fields import plain

_LABELS = ("Default", *(engine.title for engine in ENGINES.values()), "Flag")


@dataclass(frozen=True)
class _Row:
    heading: str
    keys: tuple[str, ...]
    meaning: str
    cells: dict[str, str]  # by label


def _rows(settings: type) -> Iterator[_Row]:
    source = inspect.getsource(settings)
    (definition,) = ast.parse(source).body
    keys: list[str] = []
    for node in definition.body:
        if isinstance(node, ast.AnnAssign):
            keys.append(node.target.id)
        elif keys and isinstance(node, ast.Expr):
            meaning, _, labelled = inspect.cleandoc(node.value.value).partition("\n\n")
            lines = filter(None, re.sub(r"\n +", " ", labelled).split("\n"))
            cells = dict(line.split(": ", 1) for line in lines)
            if unknown := cells.keys() - set(_LABELS):
                raise ValueError(f"{settings.__name__}.{keys[-1]} has the unknown label {min(unknown)}")
            cells.setdefault("Default", "; ".join(filter(None, (_default(settings, key) for key in keys))))
            comments = re.findall(r"^    # (.*)", "\n".join(source.split("\n")[: node.lineno]), re.M)
            meaning = " ".join(meaning.split()).removesuffix(".")
            yield _Row(comments[-1] if comments else "Key", tuple(keys), meaning, cells)
            keys = []
    if keys:
        raise ValueError(f"{settings.__name__}.{keys[-1]} has no docstring")


def _default(settings: type, key: str) -> str:
    value = plain(getattr(settings, key))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:,g}"
    return f"`{value}`" if value else ""


def _table(heading: str, rows: Sequence[_Row]) -> str:
    labels = [label for label in _LABELS if any(row.cells.get(label) for row in rows)]
    lines = ((code(row.keys), row.meaning, *(row.cells.get(label, "") for label in labels)) for row in rows)
    return markdown((heading, "Meaning", *labels), lines)


def _tables(settings: type) -> str:
    groups = groupby(_rows(settings), lambda row: row.heading)
    return "\n".join(_table(heading, list(rows)) for heading, rows in groups)


def _switch_tables() -> str:
    meanings = {row.keys[0]: row.meaning for row in _rows(Switches)}
    tables = []
    for engine in ENGINES.values():
        lines = []
        for name, switch in engine.switches.items():
            releases = f"{switch.release} and later" if switch.value else f"before {switch.release}"
            if switch.release == "0":
                releases = "all" if switch.value else "none"
            lines.append((code([name]), meanings[name], releases))
        if lines:
            tables.append(markdown((f"{engine.title} switch", "When on", "On in"), lines))
    return "\n".join(tables)


def key_tables() -> dict[str, str]:
    """By the name of their mark in the page. The roles share the first one's."""
    tables = {
        name.replace(".", "-"): _tables(cls) for name, cls in sections().items() if name not in ROLES[1:]
    }
    return tables | {"top": _tables(TopSettings), "switches": _switch_tables()}
