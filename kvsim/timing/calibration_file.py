"""A user's calibration, as TOML."""

import tomllib
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from kvsim.spec import PARTS
from kvsim.timing.borrowing import STEPS, Where
from kvsim.timing.calibration import (
    AGENT_PROMPT_TOKENS,
    EFFECTS,
    Calibration,
    Covariance,
    Measured,
    rounded,
    shipped_calibration,
)
from kvsim.timing.coefficients import COEFFICIENTS
from kvsim.util.errors import InputError
from kvsim.util.fields import (
    Parser,
    located,
    parse_boolean,
    parse_list,
    parse_table,
    parse_text,
    table_parser,
)
from kvsim.util.files import read_text
from kvsim.util.units import parse_number, parse_whole

VERSION = 2
_HEADER = "# Step-time coefficients, written by `kvsim calibrate`. Name this file in [timing] calibration.\n"
_LABELS = ("model", "gpu", "engine")
_USE = ("precision", "parallelism", "workload")
_MOST_FACTOR = 100.0
_FORMAT_1_BOUNDS = {
    "layer_us": (10.0, 2000.0),
    "prefill_layer_us": (10.0, 10000.0),
    "weight_read": (0.05, 1.0),
    "prefill_tokens": (0.02, 1.0),
    "prefill_attention": (0.002, 1.0),
    "decode_tokens": (0.01, 1.0),
    "decode_attention": (0.002, 1.0),
    "front_end_us": (0.02, 30.0),
}


def calibration_text(calibration: Calibration) -> str:
    import tomli_w

    parts = [f"{_HEADER}version = {VERSION}\n"]
    for system in calibration.systems:
        labels = {
            name: getattr(system, name) for name in (*_LABELS, *_USE, "prompt_tokens", "front_end_queues")
        }
        parts.append(f"[[systems]]\n{tomli_w.dumps(labels)}")
        if system.covariance:
            rows = "".join(f"    {[round(value, 8) for value in row]},\n" for row in system.covariance)
            parts[-1] += f"covariance = [\n{rows}]\n"
        parts.append(f"[systems.coefficients]\n{tomli_w.dumps(rounded(system.coefficients or {}))}")
    for where, factors in sorted(calibration.factors.items()):
        parts.append(f"[[factors]]\n{tomli_w.dumps(dict(where) | rounded(factors))}")
    return "\n".join(parts)


def read_calibration(path: Path) -> Calibration:
    text = read_text(path)
    with located(str(path)):
        return _parse(text)


@lru_cache(maxsize=8)  # every point of a study names the same file
def _parse(text: str) -> Calibration:
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"not TOML ({error}); write it again with `kvsim calibrate`") from None
    if "version" not in document or "systems" not in document:
        raise InputError("not a calibration: it needs `version` and `systems`; see `kvsim calibrate`")
    with located("version"):
        version = parse_whole(document["version"], least=1)
    if version > VERSION:
        raise InputError(f"calibration format {version} is newer than this kvsim's {VERSION}; upgrade kvsim")
    lists = dict.fromkeys(
        ("systems", "factors") if version > 1 else ("systems",), partial(parse_list, parse_table)
    )
    tables = table_parser({"version": parse_whole, **lists})(document)
    systems: list[Measured] = []
    for number, entry in enumerate(tables["systems"], 1):
        with located(f"system {number}"):
            system = _system(entry) if version > 1 else _migrated(entry)
            if any((each.name, each.precision) == (system.name, system.precision) for each in systems):
                raise InputError("repeats an earlier model, GPU and engine; keep one of them")
            systems.append(system)
    factors = {}
    for number, entry in enumerate(tables.get("factors", ()), 1):
        with located(f"factors {number}"):
            where, found = _factors(entry)
            factors[where] = found
    return Calibration(factors=factors, systems=systems, base=shipped_calibration())


def _system(entry: Mapping[str, Any]) -> Measured:
    bounded = {name: _between(each.least, each.most) for name, each in COEFFICIENTS.items()}
    known: dict[str, Parser] = dict.fromkeys((*_LABELS, *_USE), parse_text)
    known |= {
        "prompt_tokens": parse_whole,
        "front_end_queues": parse_boolean,
        "covariance": _covariance,
        "coefficients": table_parser(bounded, required=bounded),
    }
    return Measured(**table_parser(known, required=(*_LABELS, "prompt_tokens", "coefficients"))(entry))


def _covariance(value: Any) -> Covariance:
    size = len(PARTS)
    try:
        matrix = np.array(value, dtype=float).reshape(size, size)
        np.linalg.cholesky(matrix)
    except (TypeError, ValueError):
        matrix = np.full((size, size), np.nan)
    if not abs(matrix).max() < 10:
        raise InputError(
            f"expected the {size} by {size} covariance that `kvsim calibrate` wrote; or delete it"
        )
    return tuple(map(tuple, matrix.tolist()))


def _factors(entry: Mapping[str, Any]) -> tuple[Where, dict[str, float]]:
    names = (STEPS, *PARTS)
    for effect in EFFECTS:
        if effect.labels and set(effect.labels) == set(entry) - set(names):
            where = tuple((label, parse_text(entry[label])) for label in effect.labels)
            parse = table_parser(dict.fromkeys(names, _between(1 / _MOST_FACTOR, _MOST_FACTOR)))
            return where, parse({name: entry[name] for name in names if name in entry})
    raise InputError(f"expected the labels that `kvsim calibrate` wrote, and factors on {', '.join(names)}")


def _migrated(entry: Mapping[str, Any]) -> Measured:
    """Format 1 had one delay for every kind of layer, and one efficiency for many operations."""
    known: dict[str, Parser] = dict.fromkeys((*_LABELS, "attention", "gpu_family"), parse_text)
    known |= {name: _between(*bounds) for name, bounds in _FORMAT_1_BOUNDS.items()}
    old = table_parser(known, required=known)(entry)
    by_part = {"weights": "weight_read", "tokens": "prefill_tokens"}
    coefficients = {
        name: old[by_part.get(each.part or "", each.part or "")] if each.is_share else 0.0
        for name, each in COEFFICIENTS.items()
    }
    layer_us = old["layer_us"]
    coefficients |= {
        "layer_us": layer_us,
        "draft_pass_us": layer_us,
        "all_reduce_us": 0.045 * layer_us,
        "exchange_us": 0.3 * layer_us,
        "context_exchange_us": 0.15 * layer_us,
        "network_us": 0.5 * layer_us,
        "prefill_layer_us": old["prefill_layer_us"],
        "activation_passes": 20 / old["prefill_tokens"],
        "decode_slowdown": old["prefill_tokens"] / old["decode_tokens"],
        "dense_decode_slowdown": old["prefill_tokens"] / old["decode_tokens"],
        "front_end_ms": 20.0,
        "python_token_us": old["front_end_us"],
        "rust_token_us": old["front_end_us"],
        "routing_evenness": 1.0,
        "draft_novelty": 1.0,
        "fp8_attention": 1.0,
    }
    model, gpu, engine = (old[label] for label in _LABELS)
    return Measured(
        model, gpu, engine, AGENT_PROMPT_TOKENS, coefficients=coefficients, front_end_queues=False
    )


def _between(least: float, most: float) -> Parser:
    def parse(value: object) -> float:
        if not least <= (number := parse_number(value)) <= most:
            raise InputError(f"expected {least:g} to {most:g}, not {number:g}")
        return number

    return parse
