"""From scenarios, loads and varied settings to the points of a study."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvsim.config.policies import short_names
from kvsim.config.scenario import Scenario
from kvsim.config.schema import HOST_SIZE_FORMS
from kvsim.config.workload import parse_rate
from kvsim.scenario.keys import plain_setting
from kvsim.scenario.resolve import concurrencies, rates, resolve
from kvsim.scenario.sources import Source
from kvsim.simulation.point import DEFAULT_MEMBERS
from kvsim.spec import ClosedLoad, OfferedLoad, OpenLoad
from kvsim.studies.workloads import Workloads
from kvsim.util.errors import InputError
from kvsim.util.fields import located, parse_list, parse_table
from kvsim.util.format import dram, setting
from kvsim.util.limits import MAX_GRID_POINTS, MAX_SEEDS
from kvsim.util.units import parse_whole

Sources = Source | Iterable[Source]
Settings = Mapping[str, Any]
Concurrencies = int | str | Iterable[int]
Rates = float | str | Iterable[float | str]

DISK_SIZE_KEYS = ("disk.size", "disk.count")
TIER_SIZE_KEYS = (*HOST_SIZE_FORMS, *DISK_SIZE_KEYS)

_CONCURRENCY_KEYS = ("concurrency", "workload.concurrency")
_RATE_KEYS = ("rate", "workload.rate")
_LEAST_MEMBERS = 2


@dataclass(frozen=True, eq=False)
class Cell:
    """A point that has been asked for, and may yet prove impossible."""

    name: str
    source: Source
    scenario: Scenario
    varied: Settings  # in canonical form
    listed: tuple[
        float, ...
    ] = ()  # the scenario's concurrencies or rates, if the study took its own from there

    def __str__(self) -> str:
        concurrency, rate = self.scenario.concurrency, self.scenario.rate
        at = f" at concurrency {concurrency}" if concurrency else f" at rate {rate:g}" if rate else ""
        return ", ".join([self.name + at, *describe_varied(self.varied)])


def describe_varied(varied: Settings) -> list[str]:
    return [f"{key}={setting(key, value)}" for key, value in varied.items()]


def setup_name(scenario: str, varied: Settings, *, is_one_scenario: bool = False) -> str:
    """A set-up is a scenario with its varied settings other than the DRAM's size."""
    others = describe_varied({key: value for key, value in varied.items() if key not in HOST_SIZE_FORMS})
    return " ".join(others if is_one_scenario else [scenario, *others])


def exceeds_setting(total_bytes: float | None, size_bytes: float) -> bool:
    """Whether a tier takes notably more DRAM than `host.size` says, as with a host pool before a store."""
    return (total_bytes or 0) > 1.02 * size_bytes


def tier_name(size_bytes: int) -> str:
    return f"{dram(size_bytes)} of DRAM" if size_bytes else "no DRAM tier"


def expand(
    sources: Iterable[Sources],
    workloads: Workloads,
    concurrency: Concurrencies | None,
    settings: Settings | None,
    vary: Settings | None,
    rate: Rates | None = None,
) -> list[Cell]:
    """In the order scenario, load, varied settings."""
    axes, concurrency = parse_axes(vary, concurrency)
    asked = parse_loads(concurrency, pop_rates(axes, rate))
    loads = [(source, asked or workloads.loads(source, settings)) for source in listed_sources(sources)]
    check_grid_size(sum(len(each) for _, each in loads) * math.prod(map(len, axes.values())))
    variants, names = combinations(axes), names_of([source for source, _ in loads], settings)
    lists = [
        own
        if not asked and (own := own_loads(source)) == tuple(x.concurrency or x.rate for x in each)
        else ()
        for source, each in loads
    ]
    return [
        Cell(name, source, workloads.resolve(source, load, settings, raw), plain, listed)
        for name, (source, each), listed in zip(names, loads, lists, strict=True)
        for load in each
        for raw, plain in variants
    ]


def own_loads(source: Source) -> tuple[float, ...]:
    """The concurrencies that a scenario lists, or its rates."""
    return concurrencies(source) or rates(source)


def listed_sources(arguments: Iterable[Any]) -> list[Source]:
    """Each argument is a scenario, or a list of them."""
    listed: list[Source] = []
    for argument in arguments:
        listed += [argument] if _is_single(argument) else argument
    if not listed:
        raise InputError("give at least one scenario; `kvsim list` shows the presets")
    return listed


def _is_single(value: object) -> bool:
    return isinstance(value, str | Mapping) or not isinstance(value, Iterable)


def names_of(sources: Sequence[Source], settings: Settings | None) -> list[str]:
    """Each scenario's own name, and more where that does not tell it from the others."""
    names = [resolve(source, settings=settings).name for source in sources]
    names = [
        str(source) if names.count(name) > 1 and not isinstance(source, Mapping) else name
        for name, source in zip(names, sources, strict=True)
    ]
    return [f"{name} #{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]


def parse_axes(
    vary: Settings | None, concurrency: Concurrencies | None
) -> tuple[dict[str, list[Any]], Concurrencies | None]:
    """The values for each varied key, and apart from them the concurrencies, for which `vary` wins."""
    with located("--vary"):
        axes = {}
        for key, values in parse_table(vary or {}).items():
            axes[key] = (
                [values] if _is_single(values) else list(itertools.islice(values, MAX_GRID_POINTS + 1))
            )
            if not axes[key]:
                raise InputError(f"{key}: give at least one value")
    for key in _CONCURRENCY_KEYS:
        concurrency = axes.pop(key, concurrency)
    return axes, concurrency


def pop_rates(axes: dict[str, list[Any]], rate: Rates | None) -> Rates | None:
    """Take the rates out of the axes, where they win over `rate`."""
    for key in _RATE_KEYS:
        rate = axes.pop(key, rate)
    return rate


def combinations(axes: Mapping[str, list[Any]]) -> list[tuple[Settings, Settings]]:
    """Each distinct choice of one value from every axis, as it was written and in canonical form."""
    choices = []
    for key, values in axes.items():
        with located("--vary"):
            plain = [plain_setting(key, value) for value in values]
        if key.endswith(".eviction"):
            plain = short_names(plain)
        # Two models or GPUs can differ and share a name.
        identities = map(repr, values if key in ("model", "gpu") else plain)
        choices.append(dict(zip(identities, zip(values, plain, strict=True), strict=True)).values())
    return [
        ({key: raw for key, (raw, _) in chosen}, {key: plain for key, (_, plain) in chosen})
        for chosen in (list(zip(axes, each, strict=True)) for each in itertools.product(*choices))
    ]


def check_grid_size(points: int) -> None:
    if points > MAX_GRID_POINTS:
        raise InputError(
            f"the grid has {points:,} points, which is over the limit of {MAX_GRID_POINTS:,}. "
            "Vary fewer settings, or split the sweep."
        )


def parse_seeds(seeds: object) -> int:
    with located("--seeds"):
        return parse_whole(seeds, least=1, most=MAX_SEEDS)


def parse_ensemble(members: object) -> int:
    """None stands for the default."""
    if members is None:
        return DEFAULT_MEMBERS
    with located("--ensemble"):
        count = parse_whole(members, most=MAX_SEEDS)
        if 0 < count < _LEAST_MEMBERS:
            raise InputError(f"a range needs at least {_LEAST_MEMBERS} runs; 0 gives no ranges")
    return count


def parse_concurrencies(concurrency: Concurrencies) -> tuple[int, ...]:
    with located("--concurrency"):
        listed = parse_list(lambda value: parse_whole(value, least=1), concurrency)
        if not listed:
            raise InputError("give at least one value, as in 16,32,64")
    return tuple(dict.fromkeys(listed))


def parse_rates(rate: Rates) -> tuple[float, ...]:
    with located("--rate"):
        listed = parse_list(parse_rate, rate)
        if not listed:
            raise InputError("give at least one value, as in 1,2,4")
    return tuple(dict.fromkeys(listed))


def parse_loads(concurrency: Concurrencies | None, rate: Rates | None) -> tuple[OfferedLoad, ...]:
    """Empty if neither is given."""
    if concurrency is not None and rate is not None:
        raise InputError(
            "a load is a concurrency or a rate, and both are given. Leave out --concurrency or --rate."
        )
    if rate is not None:
        return tuple(map(OpenLoad, parse_rates(rate)))
    return () if concurrency is None else tuple(map(ClosedLoad, parse_concurrencies(concurrency)))
