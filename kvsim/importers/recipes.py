"""Reads srt-slurm recipes of either schema, and the variants of a family: `base` with its overrides."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from kvsim.engines.arguments import Options, Server, as_list, parse_count, parse_word
from kvsim.importers.launch import (
    OTHER_ENGINES,
    Labels,
    Launch,
    engine_named,
    importable_engines,
    parse_concurrencies,
    read_workload,
)
from kvsim.importers.shell import parse_flags
from kvsim.util.errors import InputError
from kvsim.util.fields import located, parse_table, suggest
from kvsim.util.limits import MAX_RECIPE_VARIANTS
from kvsim.util.units import parse_number, parse_whole

RECIPE_KEYS = ("base", "backend", "roles", "engine", "resources")

_NEWEST_SCHEMA = 2
_DEFAULT_ENGINE = "sglang"  # of schema 1
_SECTIONS = {"agg": "serving", "prefill": "prefill", "decode": "decode"}
_NAMED_CONCURRENCY = re.compile(r"(?<![a-z0-9])c(?:onc)?([1-9]\d{0,4})(?![a-z0-9])")
_OVERRIDE, _ZIP = "override_", "zip_override_"


def read_recipe(document: Mapping[str, Any], names: tuple[str, ...]) -> Launch:
    """`names` are those of the variant and the file."""
    recipe = Options(document)
    if (schema := recipe.take("schema", parse_count, 1)) > _NEWEST_SCHEMA:
        raise InputError(
            f"has recipe schema {schema}, and this kvsim reads up to {_NEWEST_SCHEMA}; upgrade kvsim"
        )
    launch = _schema_2(recipe) if "roles" in recipe else _schema_1(recipe)
    if set(launch.servers) not in ({"serving"}, {"prefill", "decode"}):
        found = " and ".join(launch.servers).replace("serving", "aggregated") or "no"
        raise InputError(f"has {found} workers; a recipe needs aggregated ones, or both prefill and decode")
    for server in launch.servers.values():
        server.flags.respell(launch.engine_flags.full_name)
    model, identity = recipe.table("model"), recipe.table("identity")
    frontend, benchmark = recipe.table("frontend"), recipe.table("benchmark")
    launch.models = [identity.table("model").take("repo"), model.take("path")]
    launch.gpu = recipe.table("resources").take("gpu_type")
    launch.builds = [
        identity.table("container").take("image"),
        model.take("container"),
        identity.table("frameworks").take(" ".join((launch.engine, *launch.profile.aliases))),
        identity.table("frameworks").take("dynamo", lambda version: f"dynamo {parse_word(version)}"),
        recipe.table("dynamo").take("wheel", lambda version: f"dynamo {parse_word(version)}"),
    ]
    launch.router = frontend.take("type", default="dynamo")
    launch.router_options = Server(frontend.table("args"), (frontend.table("env"),))
    _read_benchmark(benchmark, launch)
    launch.labels.precision = model.take("precision")
    for name in (recipe.take("name", default=""), *names):
        named = tuple(map(int, _NAMED_CONCURRENCY.findall(name.lower())))
        launch.named_concurrencies = launch.named_concurrencies or named
    launch.sources.append(recipe)
    return launch


def _schema_1(recipe: Options) -> Launch:
    backend, resources = recipe.table("backend"), recipe.table("resources")
    others = (name for name in (*importable_engines(), *OTHER_ENGINES) if name != _DEFAULT_ENGINE)
    default = next((name for name in others if f"{name}_config" in backend), _DEFAULT_ENGINE)
    launch = Launch(engine_named(backend.take("type", default=default)))
    for role, section in _SECTIONS.items():
        long_name = "aggregated" if role == "agg" else role
        flags = backend.table(f"{launch.engine}_config").table(long_name)
        workers = resources.take(f"{role}_workers", parse_whole, int(bool(flags)))
        if workers:
            environments = (backend.table(f"{long_name}_environment"), recipe.table("environment"))
            gpus = resources.take(f"gpus_per_{role}", parse_count)
            launch.servers[section] = Server(
                flags,
                environments,
                workers,
                gpus,
                any([_is_on(backend, "kv_events_config"), _is_on(backend, "publish_events_and_metrics")]),
            )
    _read_mooncake(backend.table("mooncake_kv_store"), launch)
    return launch


def _schema_2(recipe: Options) -> Launch:
    is_table = isinstance(recipe.peek("engine"), Mapping)
    engine = recipe.table("engine").take("type") if is_table else recipe.take("engine")
    if not engine:
        raise InputError("names no engine; add `engine: vllm`, `sglang` or `trtllm`")
    launch = Launch(engine_named(engine))
    for name, section in _SECTIONS.items():
        role = recipe.table("roles").table(name)
        if workers := role.take("workers", parse_whole, int(bool(role))):
            environments = (role.table("env"), recipe.table("environment"))
            launch.servers[section] = Server(
                role.table("args"),
                environments,
                workers,
                role.take("gpus", parse_count),
                _is_on(role, "kv_events"),
            )
            if "extra_args" in role:
                raise InputError(f"{role.place_of('extra_args')} is not read; move its flags into args")
    for service in recipe.tables("services"):
        if service.take("type") == "mooncake-master":
            _read_mooncake(service.table("options"), launch)
            launch.store_flags = launch.store_flags or _flag_list(service, "args", launch)
    return launch


def _is_on(table: Options, name: str) -> bool:
    return table.take(name, lambda value: str(value).lower() != "false", False)


def _read_mooncake(mooncake: Options, launch: Launch) -> None:
    launch.store = mooncake.table("store_config")
    launch.store_flags = _flag_list(mooncake, "master_extra_args", launch)


def _flag_list(parent: Options, name: str, launch: Launch) -> Options:
    words = parent.take(name, lambda value: " ".join(map(parse_word, as_list(value))).split(), [])
    launch.sources.append(flags := Options(parse_flags(words)[0], parent.place_of(name)))
    return flags


def _read_benchmark(benchmark: Options, launch: Launch) -> None:
    variables = benchmark.table("env")
    launch.is_inferencex = True
    launch.concurrencies = variables.take("CONC", parse_concurrencies) or benchmark.take(
        "concurrencies", parse_concurrencies, ()
    )
    launch.models.append(variables.take("MODEL"))
    read_workload(variables, launch)
    if (kind := benchmark.take("type", default="custom")) != "custom":
        launch.warnings.append(f"the benchmark {kind} is not modelled; the scenario replays agent sessions")
    launch.labels = Labels(
        offloading=variables.take("KV_OFFLOADING"),
        drafting=variables.take("SPEC_DECODING"),
        budget_bytes=variables.take("TOTAL_CPU_DRAM_GB", parse_number, 0) * 1e9 or None,
    )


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
