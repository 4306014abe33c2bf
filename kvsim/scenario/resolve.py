"""From a scenario's sources to one point. Later sources win."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from kvsim.catalog.lookup import merge_tables
from kvsim.config.scenario import AUTO, AUTO_KEYS, SHELVES, Origin, Scenario
from kvsim.config.schema import HOST_SIZE_FORMS, ROLES, SECTIONS, SIZE_FORMS, RoleSettings, TopSettings
from kvsim.scenario.sources import Layer, Source, option_layer, read_layers
from kvsim.util.errors import InputError
from kvsim.util.fields import located
from kvsim.workload import GENERATORS, generator_of

_CONCURRENCY = "workload.concurrency"
_RATE = "workload.rate"
# These hold only for the system that they were given for, which a later source may change.
_FIGURES = tuple(f"{role}.{name}" for role in ROLES for name in ("kv_pool", "weights_per_gpu", "state_slots"))
_LAYOUT = ("tp", "dp", "pp", "prefill_cp", "engram")
_ROW_FORMAT = ("kv_dtype", "kv_layout", "index_dtype", "whole_windows")
# What changes the memory that one unit of a pool stands for.
_UNIT_KEYS = {
    "bytes": (),
    "blocks": (*_ROW_FORMAT, "block_size"),
    "tokens": (*_ROW_FORMAT, "dcp"),
    "logged tokens": (*_ROW_FORMAT, "dcp"),
}


def resolve(
    source: Source,
    *,
    concurrency: int | None = None,
    rate: float | str | None = None,
    trace: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    varied: Mapping[str, Any] | None = None,
) -> Scenario:
    """Without `concurrency` or `rate`, the point is the first that the scenario lists."""
    own = read_layers(source)
    layers = (
        *own,
        option_layer("--set", settings),
        option_layer("--trace", {"workload.trace": trace}),
        option_layer("--concurrency", {_CONCURRENCY: concurrency}),
        option_layer("--rate", {_RATE: rate}),
        option_layer("--vary", varied),
    )
    point, rated = _listed(layers, _CONCURRENCY)[:1], _listed(layers, _RATE)[:1]
    applying = [layer for layer in layers if layer.points is None or (point and layer.points.covers(*point))]
    values, origins, systems = _join(applying)
    warnings: list[str] = []
    while outdated := _outdated(values, origins, systems):
        key, causes = outdated
        index = origins[key].order
        layer = applying[index]
        applying[index] = replace(layer, settings={k: v for k, v in layer.settings.items() if k != key})
        if not layer.label.startswith("preset "):
            warnings.append(
                f"{key}: {layer.label} gave it for another {' and '.join(causes)}, so it is left out and the"
                " engine's arithmetic takes its place; to keep it, set it where you change those"
            )
        values, origins, systems = _join(applying)
    if point:
        values[_CONCURRENCY] = point
        values.pop(_RATE, None)
    if rated:
        values[_RATE] = rated
        values.pop(_CONCURRENCY, None)
        if len(applying) < len(layers):
            warnings.append(f"{_RATE}: [[points]] go by concurrency, so at a rate none of them applies")
    label = next(layer.label for layer in reversed(own) if layer.points is None)
    if missing := [key for key in SHELVES if key not in values]:
        raise InputError(f"add {' and '.join(missing)}, or `extends`; `kvsim list` shows the names").at(label)
    scenario = _assemble(values, {key: origins[key] for key in values})
    generator = generator_of(scenario)
    return replace(
        scenario,
        load_fields=generator.load_fields(generator.settings_in(scenario), scenario.load)
        if generator
        else {},
        warnings=tuple(warnings),
        files=tuple(dict.fromkeys(_files(layers, values))),
        has_built_in_load=not rated and _has_built_in_load(own, layers),
    )


def _files(layers: tuple[Layer, ...], values: Mapping[str, Any]) -> Iterable[str]:
    names = [layer.file for layer in layers] + [values.get("timing.calibration")]
    names += [trace for trace in [values.get("workload.trace")] if trace not in GENERATORS]
    for layer in layers:
        shelved = (each for key in SHELVES for each in layer.settings.get(key, ()))
        names += [layer.folder / each for each in shelved if isinstance(each, str | os.PathLike)]
    return (os.path.realpath(name) for name in names if name and os.path.exists(name))


def _has_built_in_load(own: tuple[Layer, ...], layers: tuple[Layer, ...]) -> bool:
    """Whether the concurrency was chosen for a built-in trace: by a preset, or by a file that names one beside it."""
    layer = next((layer for layer in reversed(layers) if _CONCURRENCY in layer.settings), None)
    if layer is None or layer not in own:
        return False
    return layer.label.startswith("preset ") or layer.settings.get("workload.trace") in GENERATORS


def _join(layers: list[Layer]) -> tuple[dict[str, Any], dict[str, Origin], list[dict[str, Any]]]:
    """The settings, their origins, and for each layer the settings at the end of its file."""
    values: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    systems: list[dict[str, Any]] = []
    for order, layer in enumerate(layers):
        with located(layer.label):
            _apply(layer, values)
        origins |= {key: Origin(layer.label, order, key in layer.estimated) for key in layer.settings}
        # A file's [[points]] share its entry: its author wrote them beside its figures.
        systems.append(systems[-1] if layer.points else {})
        systems[-1].clear()
        systems[-1].update(values)
    return values, origins, systems


def _outdated(
    values: dict[str, Any], origins: dict[str, Origin], systems: list[dict[str, Any]]
) -> tuple[str, list[str]] | None:
    # A logged state pool goes first, since it is known by the logged pool beside it.
    for key in (key for key in reversed(_FIGURES) if key in values):
        if causes := _changes_under(key, systems[origins[key].order], values):
            return key, causes
    return None


def _changes_under(key: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The keys that the figure at `key` depends on, and that differ between two sets of settings."""
    role, _, name = key.partition(".")
    if not {"model", "gpu"} <= then.keys():
        return []  # it was given for no system yet
    if name == "state_slots":
        # Beside a logged pool it is the other part of that log. Alone it is a flag.
        pool = then.get(f"{role}.kv_pool")
        return _changes_under(f"{role}.kv_pool", then, now) if pool and pool.unit == "logged tokens" else []
    unit = then[key].unit if name == "kv_pool" else None
    before, after = _system(then, role, unit), _system(now, role, unit)
    return [cause for cause in before if before[cause] != after.get(cause)]


def _system(values: Mapping[str, Any], role: str, pool_unit: str | None) -> dict[str, Any]:
    model, gpu = values["model"], values["gpu"]
    precision = values.get("precision", next(iter(model.precisions)))
    names = [*_LAYOUT, *(_UNIT_KEYS[pool_unit] if pool_unit else ())]
    names += ["ep"] * (precision in ("fp4", "mxfp4"))  # MXFP4 expert slices are padded
    system = {f"{role}.{name}": values.get(f"{role}.{name}", getattr(RoleSettings, name)) for name in names}
    system["model"] = replace(model, name="", context_tokens=1)
    system["precision"] = values.get("precision") if precision != next(iter(model.precisions)) else None
    is_drafting = bool(values.get("speculation.draft_tokens"))
    system["speculation"] = is_drafting and (
        values.get("speculation.method") or next(iter(model.drafts), True)
    )
    if pool_unit:
        system["gpu"] = gpu.memory
    if pool_unit == "logged tokens":
        system["engine"] = values.get("engine", TopSettings.engine)
    return system


def concurrencies(source: Source, settings: Mapping[str, Any] | None = None) -> tuple[int, ...]:
    return _listed((*read_layers(source), option_layer("--set", settings)), _CONCURRENCY)


def rates(source: Source, settings: Mapping[str, Any] | None = None) -> tuple[float, ...]:
    return _listed((*read_layers(source), option_layer("--set", settings)), _RATE)


def _listed(layers: tuple[Layer, ...], key: str) -> tuple[Any, ...]:
    """The concurrencies or the rates. A source that gives one kind of load takes the other kind away."""
    other, listed, is_option = _RATE if key == _CONCURRENCY else _CONCURRENCY, (), False
    for layer in layers:
        if key in layer.settings:
            listed, is_option = layer.settings[key], layer.label.startswith("--")
        if layer.settings.get(other):
            if listed and (is_option or key in layer.settings):
                raise InputError("a load is a concurrency or a rate, and both are given; keep one").at(
                    layer.label
                )
            listed = ()
    return tuple(dict.fromkeys(listed))


def _apply(layer: Layer, values: dict[str, Any]) -> None:
    for key in list(_superseded(layer.settings, values)):
        values.pop(key, None)
    for key, value in layer.settings.items():
        if key not in SHELVES:
            values[key] = value
            continue
        # A name comes before the tables that amend it, and those count as one.
        names = [each for each in value if not isinstance(each, Mapping)]
        tables = [each for each in value if isinstance(each, Mapping)]
        with located(key, key=key):
            for each in names + ([reduce(merge_tables, tables)] if tables else []):
                values[key] = SHELVES[key].find(each, layer.folder, values.get(key))
    if len(forms := [key for key in HOST_SIZE_FORMS if key in layer.settings]) > 1:
        raise InputError(f"{' and '.join(forms)} are forms of one size; keep one")
    _check_roles(layer.settings, values)


def _superseded(new: Mapping[str, Any], old: Mapping[str, Any]) -> Iterable[str]:
    """The earlier settings that make no sense beside the new ones."""
    for forms in SIZE_FORMS:
        if not new.keys().isdisjoint(forms):
            yield from forms
    if new.get("host.backend") == "none":
        yield from (key for key in old if key.startswith(("host.", "disk.")))
    if new.get("speculation.draft_tokens") == 0:
        yield "speculation.acceptance_length"
    if "engine" in new and new["engine"] != old.get("engine", new["engine"]):
        yield "engine_version"
    if {"prefill", "decode"} <= _sections(new):
        yield from (key for key in old if key.startswith("serving."))


def _sections(keys: Iterable[str]) -> set[str]:
    return {key.partition(".")[0] for key in keys}


def _check_roles(new: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    sections = _sections(values)
    if "serving" not in sections or sections.isdisjoint(("prefill", "decode")):
        return
    key = next(key for key in new if key.startswith(("serving.", "prefill.", "decode.")))
    section, _, name = key.partition(".")
    if section == "serving":
        reason = f"the scenario has [prefill] and [decode]; set prefill.{name} or decode.{name}"
    else:
        reason = f"the scenario has [serving]; set serving.{name}, or both [prefill] and [decode]"
    raise InputError(reason, key=key).at(key)


def _assemble(values: dict[str, Any], origins: dict[str, Origin]) -> Scenario:
    top: dict[str, Any] = {}
    tables: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        if not section:
            top[name] = value
        elif section in tables:  # a workload generator reads its own table from `settings`
            tables[section][name] = (
                getattr(RoleSettings, name) if key in AUTO_KEYS and value == AUTO else value
            )
    if bool(tables["prefill"]) != bool(tables["decode"]):
        key = next(key for key in values if key.startswith(("prefill.", "decode.")))
        error = InputError("give both [prefill] and [decode], or else [serving]", key=key)
        raise error.at(key).at(origins[key].label)
    sections = {section: cls(**tables[section]) for section, cls in SECTIONS.items()}
    prefill = sections.pop("prefill")
    sections |= {"serving": prefill} if tables["decode"] else {"decode": None}
    return Scenario(**top, **sections, settings=values, origins=origins)
