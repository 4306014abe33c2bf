"""A scenario's sources in their order: what it extends, its own keys, and its [[points]]."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from kvsim.catalog.lookup import list_names
from kvsim.config.schema import FORMAT_VERSION, HOST_SIZE_FORMS, PointRange
from kvsim.scenario.keys import parse_settings
from kvsim.util.errors import InputError
from kvsim.util.fields import build, fold, located, parse_list, parse_table, parse_text, parsers, suggest
from kvsim.util.files import read_document
from kvsim.util.limits import MAX_EXTENDS_DEPTH
from kvsim.util.units import parse_whole

Source = str | os.PathLike[str] | Mapping[str, Any]

TABLE_LABEL = "the scenario"  # of a source that is no file
_PRESETS = Path(__file__).parent / "presets"


@dataclass(frozen=True)
class Layer:
    label: str
    settings: dict[str, Any]
    folder: Path  # where its relative paths start
    points: PointRange | None = None
    estimated: tuple[str, ...] = ()  # the keys whose values are estimates
    file: str | None = None  # its real path


def preset_names() -> tuple[str, ...]:
    return list_names(_PRESETS)


def read_layers(source: Source, folder: Path = Path(), above: tuple[str, ...] = ()) -> tuple[Layer, ...]:
    """`above` holds the files that extend this one."""
    if isinstance(source, Mapping):
        return _split(source, TABLE_LABEL, folder, above)
    text = parse_text(source).strip()
    path = folder / os.path.expanduser(text)
    preset = next((name for name in preset_names() if fold(name) == fold(text)), None)
    if preset:
        return _read_preset(preset)
    if not os.path.exists(path):
        if os.path.isfile(f"{path}.toml"):
            raise InputError(f"{text}: no such preset or file; did you mean {text}.toml?")
        cure = suggest(text, preset_names(), "`kvsim list` shows the presets")
        raise InputError(f"{path if above else text}: no such preset or file; {cure}")
    real = os.path.realpath(path)
    if real in above:
        circle = " -> ".join(Path(each).name for each in (*above[above.index(real) :], real))
        raise InputError(f"the files extend each other in a circle ({circle}); remove one `extends`")
    if len(above) >= MAX_EXTENDS_DEPTH:
        raise InputError(f"more than the limit of {MAX_EXTENDS_DEPTH} files extend each other")
    layers = _split({"name": path.stem, **read_document(path)}, str(path), path.parent, (*above, real))
    return tuple(replace(layer, file=real) if layer.label == str(path) else layer for layer in layers)


def option_layer(label: str, settings: Mapping[str, Any] | None) -> Layer:
    with located(label):
        parsed = parse_settings(parse_table(settings or {}), Path())
    # Options have an order, which the keys of a file lack, so the last form of the size wins.
    for key in [key for key in parsed if key in HOST_SIZE_FORMS][:-1]:
        del parsed[key]
    return Layer(label, parsed, Path())


@cache
def _read_preset(name: str) -> tuple[Layer, ...]:
    document = {"name": name, **read_document(_PRESETS / f"{name}.toml")}
    return _split(document, f"preset {name}", _PRESETS, ())


def _split(
    document: Mapping[str, Any], label: str, folder: Path, above: tuple[str, ...]
) -> tuple[Layer, ...]:
    own = dict(document)
    with located(label):
        with located("format_version"):
            version = parse_whole(own.pop("format_version", FORMAT_VERSION), least=1)
        if version > FORMAT_VERSION:
            raise InputError(
                f"has scenario format {version}, and this kvsim reads up to {FORMAT_VERSION}; upgrade kvsim"
            )
        with located("extends"):
            base = parse_text(own.pop("extends", ""))
        with located("points"):
            points = parse_list(parse_table, own.pop("points", ()))
        layers = [_layer(label, own, folder, None)]
    for number, entry in enumerate(points, 1):
        with located(place := f"{label}, [[points]] {number}"):
            bounds = {key: value for key, value in entry.items() if key in parsers(PointRange)}
            if not bounds:
                raise InputError("say where it applies, with from_concurrency, to_concurrency or concurrency")
            table = {key: value for key, value in entry.items() if key not in bounds}
            layers.append(_layer(place, table, folder, build(PointRange, bounds)))
            for key in {"workload.concurrency", "workload.rate"} & layers[-1].settings.keys():
                raise InputError(f"{key} chooses the points, so a point cannot set it")
    if not base:
        return tuple(layers)
    try:
        return (*read_layers(base, folder, above), *layers)
    except InputError as error:
        # Only the file that was asked for is named, so that a long chain gives a short message.
        raise error if len(above) > 1 else error.at("extends").at(label) from None


def _layer(label: str, table: dict[str, Any], folder: Path, points: PointRange | None) -> Layer:
    with located("estimated"):
        estimated = parse_list(parse_text, table.pop("estimated", ()))
    settings = parse_settings(table, folder)
    for key in estimated:
        if key not in settings:
            raise InputError(f"estimated: {key} is not set here; {suggest(key, settings, 'remove it')}")
    return Layer(label, settings, folder, points, estimated)
