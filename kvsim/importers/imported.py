"""Joins points into one scenario, and writes it as TOML that a person can read and edit."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from kvsim.config.scenario import SHELVES
from kvsim.config.schema import FORMAT_VERSION, ROLES
from kvsim.importers.translate import CONCURRENCY, ImportedPoint
from kvsim.scenario.keys import PARSERS
from kvsim.util.units import GIB

_HEADER = "# Written by `kvsim import`"

_SIZES = ("kv_pool", "size", "size_per_rank", "local_size_per_rank")
_ORDER = {key: index for index, key in enumerate(dict.fromkeys(("name", *SHELVES, *PARSERS)))}
_WIDTH = 110


@dataclass(frozen=True)
class _Table:
    """The top of the file, or one [[points]] entry."""

    bounds: dict[str, int]
    settings: dict[str, Any]
    guesses: dict[str, str]
    remarks: dict[str, str]

    def head(self) -> dict[str, Any]:
        estimated = [key for key in self.settings if key in self.guesses]
        return self.bounds | ({"estimated": estimated} if estimated else {})

    def line(self, key: str, name: str) -> str:
        comment = self.guesses.get(key) or self.remarks.get(key)
        return f"{name} = {_toml(self.settings[key])}" + (f" # {_one_line(comment)}" if comment else "")


class Imported(dict[str, Any]):
    """A scenario, which `run`, `sweep` and `show` take as it is. `str()` gives its TOML.

    `warnings` says what was doubtful or is not modelled, and `unused` names what was not read, by its place.
    """

    def __init__(self, name: str, source: str, points: Sequence[ImportedPoint]) -> None:
        self._source = source
        self._top, *self._ranges = _tables(name, _with_multiples(_with_one_backend(points)))
        self.warnings = tuple(_gather_warnings(points))
        unused = sorted({each for point in points for each in point.unused})
        self.unused = {
            place: [name for _, name in names] for place, names in groupby(unused, lambda each: each[0])
        }
        super().__init__(_nested(self._top))
        if self._ranges:
            self["points"] = [_nested(table) for table in self._ranges]

    def __str__(self) -> str:
        lines = [f"{_HEADER} from {_one_line(self._source)}."]
        lines += (line for warning in self.warnings for line in _wrap(f"Warning: {warning}", "# "))
        lines += (f"{name} = {_toml(value)}" for name, value in self._top.head().items())
        for section, keys in groupby(self._top.settings, lambda key: key.rpartition(".")[0]):
            lines += ["", f"[{section}]"] if section else []
            lines += (self._top.line(key, key.rpartition(".")[2]) for key in keys)
        for table in self._ranges:
            lines += ["", "[[points]]", *(f"{name} = {_toml(value)}" for name, value in table.head().items())]
            lines += (table.line(key, key) for key in table.settings)
        return "\n".join((*lines, "", *self._unused_lines("# "))).rstrip() + "\n"

    def _unused_lines(self, prefix: str) -> Iterator[str]:
        if self.unused:
            yield f"{prefix}Not used:"
        for place, names in self.unused.items():
            yield from _wrap(f"{place}: {', '.join(names)}".removeprefix(": "), f"{prefix}  ")


def can_join(points: Sequence[ImportedPoint]) -> bool:
    """Whether the concurrency alone tells the points apart."""
    listed = [concurrency for point in points for concurrency in point.concurrencies]
    is_one_system = (
        len({_toml([point.settings[key] for key in (*SHELVES, "engine")]) for point in points}) == 1
    )
    return is_one_system and all(point.concurrencies for point in points) and len(set(listed)) == len(listed)


def _with_one_backend(points: Sequence[ImportedPoint]) -> list[ImportedPoint]:
    """Points with no tier get the others' backend at size 0, so that a sweep can vary host.size on all."""
    backends = {point.settings["host.backend"] for point in points if "host.backend" in point.settings}
    off = {"host.backend": backends.pop(), "host.size": 0} if len(backends) == 1 else {}
    return [
        point if "host.backend" in point.settings else replace(point, settings=point.settings | off)
        for point in points
    ]


def _with_multiples(points: list[ImportedPoint]) -> list[ImportedPoint]:
    """A limit that follows the concurrency becomes "2x", and so stays right between the recipe's points."""
    for key in (f"{role}.max_running" for role in ROLES):
        limits = [(point.settings.get(key, ""), each) for point in points for each in point.concurrencies]
        if len(limits) > 1 and all(isinstance(limit, int) for limit, _ in limits):
            multiple, *others = {limit / concurrency for limit, concurrency in limits}
            if not others and multiple == round(multiple, 3):
                points = [
                    replace(point, settings=point.settings | {key: f"{multiple:g}x"}) for point in points
                ]
    return points


def _tables(name: str, points: Sequence[ImportedPoint]) -> Iterator[_Table]:
    """What all points share, and then ranges that leave no concurrency without its settings."""
    first = points[0]
    shared = {
        key: value
        for key, value in first.settings.items()
        if all(point.settings.get(key) == value for point in points)
    }
    by_concurrency = {concurrency: point for point in points for concurrency in point.concurrencies}
    listed = {CONCURRENCY: sorted(by_concurrency)} if by_concurrency else {}
    guesses = {key: reason for point in points for key, reason in point.guesses.items()}
    top = _readable({"name": name} | shared | listed)
    yield _Table({"format_version": FORMAT_VERSION}, top, guesses, first.remarks)

    runs = groupby(sorted(by_concurrency), lambda concurrency: by_concurrency[concurrency].settings)
    starts = [next(run) for _, run in runs]
    for index, start in enumerate(starts):
        point = by_concurrency[start]
        bounds = {"from_concurrency": start} if index else {}
        if index + 1 < len(starts):
            bounds["to_concurrency"] = starts[index + 1] - 1
        if own := {key: value for key, value in point.settings.items() if key not in shared}:
            yield _Table(bounds, _readable(own), point.guesses, point.remarks)


def _gather_warnings(points: Sequence[ImportedPoint]) -> Iterator[str]:
    for warning in sorted({warning for point in points for warning in point.warnings}):
        affected = [point for point in points if warning in point.warnings]
        where = ", ".join(map(str, sorted(each for point in affected for each in point.concurrencies)))
        yield warning if len(affected) == len(points) else f"at concurrency {where}: {warning}"
    if not points[0].concurrencies:
        yield "no concurrency is named; give --concurrency here, or to `kvsim run` or `kvsim sweep`"


def _readable(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _size(settings[key]) if key.rpartition(".")[2] in _SIZES else settings[key]
        for key in sorted(settings, key=_ORDER.__getitem__)
    }


def _size(value: Any) -> Any:
    """With a unit, where that loses nothing."""
    if isinstance(value, int) and value:
        if value % 10**6 == 0 and value % GIB:
            return f"{value / 1e9:.12g}GB"
        if (hundredths := round(value * 100 / GIB)) * GIB // 100 == value:
            return f"{hundredths / 100:.12g}GiB"
    return value


def _nested(table: _Table) -> dict[str, Any]:
    data = table.head()
    for key, value in table.settings.items():
        section, _, name = key.rpartition(".")
        (data.setdefault(section, {}) if section else data)[name] = value
    return data


def _toml(value: Any) -> str:
    """On one line, where tomli-w would spread a list over many and leave no place for a comment."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_toml(name)} = {_toml(item)}" for name, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(_one_line(value) if isinstance(value, str) else value, ensure_ascii=False)


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f\ud800-\udfff]", " ", text)


def _wrap(text: str, prefix: str) -> list[str]:
    wrapper = textwrap.TextWrapper(
        _WIDTH, prefix, f"{prefix}  ", break_long_words=False, break_on_hyphens=False
    )
    return wrapper.wrap(_one_line(text))
