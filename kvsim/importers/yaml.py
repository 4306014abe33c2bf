"""Reads YAML within the limits, with every scalar left as text.

The scenario's parsers know each value's type, so YAML's guesses (`1.10`, `4:00:00`, `no`) are not wanted.
"""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from kvsim.util.errors import InputError, KvsimWarning
from kvsim.util.fields import located
from kvsim.util.files import read_text
from kvsim.util.limits import MAX_NESTING, MAX_YAML_ALIASES, MAX_YAML_NODES

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_MERGE_KEY = "<<"
_TOO_DEEP = f"is nested beyond the limit of {MAX_NESTING} levels"


@dataclass
class _Node:
    value: Any  # of an open map: its keys and values in turn
    line: int
    anchor: str | None = None
    size: int = 1  # with its aliases expanded, as is the depth
    depth: int = 0


def read_yaml(path: Path) -> dict[str, Any]:
    return parse_yaml(read_text(path), str(path))


def parse_yaml(text: str, path: str) -> dict[str, Any]:
    first, *others = _documents(text, path)
    if others:
        raise InputError(f"{path}: line {others[0].line}: a second document starts; keep one in a file")
    return first.value


def read_yaml_documents(path: Path) -> list[dict[str, Any]]:
    return [document.value for document in _documents(read_text(path), str(path))]


def _documents(text: str, path: str) -> list[_Node]:
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # which web pages leave in pasted text
    with located(path):
        try:
            documents = [each for each in _build(text, path) if each.value is not None]
        except yaml.YAMLError as error:
            raise InputError(_explain(error, text)) from None
        if not documents:
            raise InputError("is empty")
        if not isinstance(documents[0].value, dict):
            raise InputError(
                f"line {documents[0].line}: is neither a recipe, a master config nor an engine's launch"
                " command. Is it the right file?"
            )
        return documents


def _build(text: str, path: str) -> list[_Node]:
    """Counts as it goes, and shares an alias's value, so a file past a limit costs no more than one at it."""
    stack = [_Node([], 0)]
    anchors: dict[str | None, _Node] = {}
    aliases = nodes = 0
    event: Any
    for event in yaml.parse(text, _LOADER):
        line = event.start_mark.line + 1
        if isinstance(event, yaml.CollectionStartEvent):
            nodes += 1
            stack.append(_Node([], line, event.anchor))
            _check_limits(line, aliases, nodes, len(stack) - 1)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            node = stack.pop()
            node.size += sum(item.size for item in node.value)
            node.depth = 1 + max((item.depth for item in node.value), default=0)
            is_map = isinstance(event, yaml.MappingEndEvent)
            node.value = _as_map(node.value, path) if is_map else [item.value for item in node.value]
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise InputError(
                    f"line {line}: an alias has no finished anchor before it; quote a value that starts with *"
                )
            target = anchors[event.anchor]
            node = _Node(target.value, line, None, target.size, target.depth)
            aliases, nodes = aliases + 1, nodes + node.size
        elif isinstance(event, yaml.ScalarEvent):
            node = _Node(
                None if event.value in _NULLS and not event.style else event.value, line, event.anchor
            )
            nodes += 1
        else:
            continue
        _check_limits(line, aliases, nodes, len(stack) - 1 + node.depth)
        anchors[node.anchor] = node
        stack[-1].value.append(node)
    return stack[0].value


def _check_limits(line: int, aliases: int, nodes: int, depth: int) -> None:
    if aliases > MAX_YAML_ALIASES:
        raise InputError(f"line {line}: passes the limit of {MAX_YAML_ALIASES:,} aliases; write some out")
    if nodes > MAX_YAML_NODES:
        raise InputError(
            f"line {line}: passes the limit of {MAX_YAML_NODES:,} values, with aliases expanded; split the file"
        )
    if depth > MAX_NESTING:
        raise InputError(f"line {line}: {_TOO_DEEP}")


def _as_map(items: list[_Node], path: str) -> dict[str, Any]:
    own: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for key, item in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key.value, str):
            raise InputError(
                f"line {key.line}: a key must be text; put quotes around any {{ }} or [ ], or run `helm template`"
            )
        if key.value == _MERGE_KEY:
            for table in item.value if isinstance(item.value, list) else [item.value]:
                if not isinstance(table, dict):
                    raise InputError(f"line {key.line}: {_MERGE_KEY} takes a map, or a list of maps")
                merged = table | merged
            continue
        if own.get(key.value, item.value) != item.value:
            text = f"{path}: line {key.line}: {key.value} is given twice; the later value counts"
            warnings.warn(text, KvsimWarning, stacklevel=2)
        own[key.value] = item.value
    return merged | own


def _explain(error: yaml.YAMLError, text: str) -> str:
    lines = text.rstrip("\n").split("\n")
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        # An unclosed quote or bracket shows only later, so the place where it opened is the one to mend.
        is_unclosed = any(word in (error.context or "") for word in ("flow", "quoted", "simple key"))
        mark = error.context_mark if is_unclosed and error.context_mark else error.problem_mark
        number, problem = min(mark.line + 1, len(lines)), error.problem
        if "nesting depth" in str(problem):  # libyaml reads ahead, and may meet its own limit first
            return f"line {number}: {_TOO_DEEP}"
    else:
        find_control = yaml.reader.Reader.NON_PRINTABLE.search
        number = next((number for number, line in enumerate(lines, 1) if find_control(line)), 1)
        problem = "it has a control character"
    line = lines[number - 1]
    has_tab = "\t" in line[: len(line) - len(line.lstrip())]
    # Neither the line nor any part of it is shown: it may hold a token.
    problem = re.sub(
        r"""(['"]).\1|((['"]).{3,}\3)""", lambda found: "that" if found[2] else found[0], str(problem)
    )
    cure = "indent with spaces, not tabs" if has_tab else "check its indentation, quotes and brackets"
    if "{{" in line:
        cure = "if it is a chart's template, give the output of `helm template`"
    if line.startswith("```"):
        cure = "remove the Markdown fence"
    return f"line {number}: is not valid YAML ({problem}); {cure}"
