"""Dotted keys: which there are, and how a table becomes checked settings."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvsim.config.scenario import AUTO, AUTO_KEYS, SHELVES
from kvsim.config.schema import SECTIONS, TopSettings
from kvsim.engines import ENGINES
from kvsim.tiers import BACKENDS
from kvsim.util.errors import InputError
from kvsim.util.fields import Parser, choice, fold, located, parse_table, parsers, plain, suggest
from kvsim.workload import GENERATORS


def _parse_engine(value: object) -> str:
    aliases = {alias: name for name, engine in ENGINES.items() for alias in engine.aliases}
    return choice(ENGINES, aliases)(value)


def _parse_backend(value: object) -> str:
    aliases = {alias: name for name, backend in BACKENDS.items() for alias in backend.aliases}
    return choice(("none", *BACKENDS), aliases)(value)


def _or_auto(parse: Parser) -> Parser:
    return lambda value: AUTO if fold(value) == AUTO else parse(value)


PARSERS: dict[str, Parser] = {
    **parsers(TopSettings),
    **{
        f"{section}.{name}": parse
        for section, cls in SECTIONS.items()
        for name, parse in parsers(cls).items()
    },
    "engine": _parse_engine,
    "host.backend": _parse_backend,
}
PARSERS |= {key: _or_auto(PARSERS[key]) for key in AUTO_KEYS}
FILE_KEYS = ("extends", "points", "estimated", "format_version")


def sections() -> dict[str, type]:
    """Every table of a scenario. Those of the workload generators follow [workload]."""
    tables: dict[str, type] = {}
    for section, cls in SECTIONS.items():
        tables[section] = cls
        if section == "workload":
            tables |= {each.table: each.settings for each in GENERATORS.values() if each.table}
    return tables


def known_parsers() -> dict[str, Parser]:
    """`PARSERS`, and those for the tables of the workload generators."""
    return PARSERS | {
        f"{each.table}.{name}": parse
        for each in GENERATORS.values()
        for name, parse in parsers(each.settings).items()
    }


def parse_settings(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """`model` and `gpu` keep each value as written, to amend the one before."""
    settings: dict[str, Any] = {}
    for key, value in _flatten(table):
        shelf, *members = key.split(".")
        if shelf in SHELVES:
            for member in reversed(members):
                value = {member: value}
            settings[shelf] = (*settings.get(shelf, ()), value)
        elif value is not None:
            settings[key] = _parse_setting(key, value, folder)
    return settings


def plain_setting(key: str, value: object) -> Any:
    """A value as results record it: sizes in bytes, times in seconds, names as the catalog spells them."""
    shelf, _, member = key.partition(".")
    if shelf not in SHELVES:
        return plain(_parse_setting(key, value, Path()))
    with located(key):
        if member:
            parse = parsers(SHELVES[shelf].kind).get(member)
            return plain(parse(value)) if parse else value
        return SHELVES[shelf].find(value, Path()).name


def _flatten(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    tables = sections()
    for key, value in table.items():
        if key in tables:
            with located(key):
                members = {f"{key}.{name}": item for name, item in parse_table(value).items()}
            yield from _flatten(members)
        else:
            yield str(key), value


def _parse_setting(key: str, value: object, folder: Path) -> Any:
    if (parse := PARSERS.get(key) or known_parsers().get(key)) is None:
        raise InputError(f"unknown key {key}; {_suggest_key(key)}")
    with located(key, key=key):
        parsed = parse(value)
        if key == "timing.calibration" or (key == "workload.trace" and not _is_built_in(parsed)):
            if not parsed.strip():
                raise InputError("expected a path, not empty text")
            return os.path.abspath(folder / os.path.expanduser(parsed))
    return parsed


def _is_built_in(trace: str) -> bool:
    return trace in GENERATORS or "://" in trace


def _suggest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    if name in FILE_KEYS:
        return f"{name} belongs at the top of a scenario file"
    same_name = [
        known for known in (*known_parsers(), *SHELVES) if fold(known.rpartition(".")[2]) == fold(name)
    ]
    otherwise = "docs/reference/keys.md lists the keys"
    if same_name:
        nearest = suggest(key, same_name, f"did you mean {same_name[0]}?")
        return nearest if "." in same_name[0] or not section else f"{nearest} It goes above the first table."
    if section in sections():
        names = parsers(sections()[section])
        cure = suggest(name, names, f"[{section}] takes {', '.join(names)}" if len(names) < 16 else otherwise)
        return cure.replace("did you mean ", f"did you mean {section}.")
    return suggest(key, (*SHELVES, *sections(), *FILE_KEYS, *known_parsers()), otherwise)
