"""The variants of an srt-slurm family: `base` with its overrides, and the selectors that choose them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from kvsim.util.errors import InputError
from kvsim.util.fields import located, parse_table, suggest
from kvsim.util.limits import MAX_RECIPE_VARIANTS

_OVERRIDE, _ZIP = "override_", "zip_override_"


def variants(document: Mapping[str, Any], selector: str) -> dict[str, Mapping[str, Any]]:
    """Whole recipes, by their selectors. Without a selector, `base` counts only if it stands alone."""
    names = sorted((name for name in document if name.startswith((_OVERRIDE, _ZIP))), key=_natural)
    if "base" not in document:
        if names:
            raise InputError(f"{names[0]} overrides nothing; add `base`")
        if selector:
            raise InputError(f"has no variants; leave out :{selector}")
        return {"": document}
    with located("base"):
        shared = {name: value for name, value in document.items() if name not in ("base", *names)}
        base = shared | dict(parse_table(document["base"]))
    overrides: dict[str, Mapping[str, Any]] = {}
    for name in names:
        with located(name):
            override = parse_table(document[name] or {})
            overrides |= _unzip(name, override) if name.startswith(_ZIP) else {name: override}
            _check_count(len(overrides))
    if selector == "base" or not (selector or overrides):
        return {"base": base}
    return {name: _merge(base, overrides[name]) for name in select(overrides, selector or "*")}


def select(names: Iterable[str], selector: str) -> list[str]:
    """`x[1]` chooses itself, `x` also chooses every `x[i]`, and `*` and `?` stand for any characters."""
    names, pattern = list(names), selector.replace("[", "[[]")
    chosen = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(stem(name), pattern)]
    if not chosen:
        cure = suggest(selector, names, "leave it out to list them")
        raise InputError(f"nothing matches the selector {selector}; {cure}")
    return chosen


def stem(selector: str) -> str:
    return selector.partition("[")[0]


def _natural(name: str) -> list[str]:
    """An order that the file's own does not change, with c4 before c16."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _check_count(count: int) -> None:
    if count > MAX_RECIPE_VARIANTS:
        raise InputError(f"passes the limit of {MAX_RECIPE_VARIANTS:,} variants; split the file")


def _merge(base: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for name, value in override.items():
        if isinstance(value, Mapping) and isinstance(merged.get(name), Mapping):
            value = _merge(merged[name], value)
        merged[name] = value
    return {name: value for name, value in merged.items() if value is not None}


def _unzip(name: str, override: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    lengths = dict(_list_lengths(override, ""))
    if not lengths:
        raise InputError(f"has no list to take its variants from; add one, or call it {_OVERRIDE}...")
    longest = max(lengths, key=lengths.__getitem__)
    for place, length in lengths.items():
        if not length:
            raise InputError(f"{place} is an empty list; give a value for each variant")
        if length not in (1, lengths[longest]):
            raise InputError(
                f"{place} has {length} values and {longest} has {lengths[longest]}; make them equal"
            )
    _check_count(lengths[longest])
    return {f"{name}[{index}]": _pick(override, index) for index in range(lengths[longest])}


def _list_lengths(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, int]]:
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from _list_lengths(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            yield prefix + name, len(value)


def _pick(value: Any, index: int) -> Any:
    if isinstance(value, Mapping):
        return {name: _pick(item, index) for name, item in value.items()}
    return value[index % len(value)] if isinstance(value, list) else value
