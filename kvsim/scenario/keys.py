"""Dotted keys: which there are, and how a table becomes checked settings."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvsim.catalog.lookup import GPUS, MODELS, Shelf
from kvsim.config.schema import SECTIONS, TopSettings
from kvsim.config.workload import FIXED
from kvsim.util.errors import InputError
from kvsim.util.fields import fold, located, parse_table, parsers, plain, suggest

SHELVES: dict[str, Shelf[Any]] = {"model": MODELS, "gpu": GPUS}
PARSERS = parsers(TopSettings) | {
    f"{section}.{name}": parse for section, cls in SECTIONS.items() for name, parse in parsers(cls).items()
}
BUILT_IN_TRACES = {
    "agentx": "A seeded stand-in for the AgentX corpus of coding-agent sessions",
    "agentx-256k": "The same for its variant with contexts of up to 256k tokens",
    FIXED: "Random prompts of set lengths, as `vllm bench serve` sends them; see [workload.fixed]",
}
FILE_KEYS = ("extends", "points", "estimated", "format_version")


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
    for key, value in table.items():
        if key in SECTIONS:
            with located(key):
                members = {f"{key}.{name}": item for name, item in parse_table(value).items()}
            yield from _flatten(members)
        else:
            yield str(key), value


def _parse_setting(key: str, value: object, folder: Path) -> Any:
    if key not in PARSERS:
        raise InputError(f"unknown key {key}; {_suggest_key(key)}")
    with located(key):
        parsed = PARSERS[key](value)
        if key == "timing.calibration" or (key == "workload.trace" and not _is_built_in(parsed)):
            if not parsed.strip():
                raise InputError("expected a path, not empty text")
            return os.path.abspath(folder / os.path.expanduser(parsed))
    return parsed


def _is_built_in(trace: str) -> bool:
    return trace in BUILT_IN_TRACES or "://" in trace


def _suggest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    if name in FILE_KEYS:
        return f"{name} belongs at the top of a scenario file"
    same_name = [known for known in (*PARSERS, *SHELVES) if fold(known.rpartition(".")[2]) == fold(name)]
    otherwise = "docs/scenarios.md lists the keys"
    if same_name:
        nearest = suggest(key, same_name, f"did you mean {same_name[0]}?")
        return nearest if "." in same_name[0] or not section else f"{nearest} It goes above the first table."
    if section in SECTIONS:
        names = parsers(SECTIONS[section])
        cure = suggest(name, names, f"[{section}] takes {', '.join(names)}" if len(names) < 16 else otherwise)
        return cure.replace("did you mean ", f"did you mean {section}.")
    return suggest(key, (*SHELVES, *SECTIONS, *FILE_KEYS, *PARSERS), otherwise)
