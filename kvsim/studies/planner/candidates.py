"""The fleets that a set-up allows: its layouts, routers and tier sizes, and the settings that make each one."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from kvsim.config.scenario import Scenario
from kvsim.config.schema import HOST_SIZE_FORMS
from kvsim.scenario.keys import plain_setting
from kvsim.scenario.sources import Source
from kvsim.studies.grid import DISK_SIZE_KEYS, Settings, setup_name
from kvsim.studies.workloads import Workloads
from kvsim.util.errors import InputError, located
from kvsim.util.format import counted, rate
from kvsim.util.limits import MAX_RANKS
from kvsim.util.units import Size, parse_bytes

MOST_WORKERS = 1024  # of one role, as the scenario's keys allow
"""Under `--vary` these list what the search chooses from."""
_DEGREES = {"tp": (1, 2, 4, 8, 16), "dp": (1, 2, 4, 8, 16, 32), "pp": (1, 2, 4)}
_WIDEST_STAGE = 32  # GPUs
_TIER_SHARES = (0, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
_MOST_DEVICES = 4  # of one scope, unless the scenario says how many it has
_NODE_DRAM_SHARE = 0.8  # the rest is for the system and the engine
_DRAM_PER_GPU_MEMORY = 1.5  # where the catalog does not know the node's

Changes = tuple[tuple[str, Any], ...]
"""Settings in a form that can be hashed."""

ROUTERS: tuple[Changes, ...] = (
    (("router.policy", "least-tokens"), ("router.affinity", "1h")),
    (("router.policy", "consistent-hash"),),
    (("router.policy", "kv-cost"),),
    (("router.policy", "cache-aware"),),
)


CONCURRENCY, RATE, SPEEDUP = "workload.concurrency", "workload.rate", "workload.speedup"


@dataclass(frozen=True, order=True)
class Demand:
    """A load to be served, as the setting that states it. That of a trace's own timestamps is its speedup."""

    key: str
    amount: float
    unit: str = field(default="", compare=False)  # of a rate

    def scaled(self, factor: float) -> "Demand":
        amount = self.amount * factor
        return replace(self, amount=math.ceil(amount) if self.key == CONCURRENCY else amount)

    @property
    def settings(self) -> dict[str, Any]:
        return {} if (self.key, self.amount) == (SPEEDUP, 1) else {self.key: self.amount}

    def __str__(self) -> str:
        if self.key == SPEEDUP:
            return (
                "the trace's own traffic" if self.amount == 1 else f"the trace at {self.amount:g}x its pace"
            )
        return (
            f"{rate(self.amount)} {self.unit}" if self.key == RATE else counted(int(self.amount), "session")
        )


@dataclass(frozen=True, order=True)
class Layout:
    """Of one worker."""

    tp: int
    dp: int
    pp: int

    @property
    def gpus(self) -> int:
        return self.tp * self.dp * self.pp

    def __str__(self) -> str:
        return f"TP{self.tp}" + f" DP{self.dp}" * (self.dp > 1) + f" PP{self.pp}" * (self.pp > 1)


@dataclass(frozen=True)
class Candidate:
    """All of a fleet but its size. The numbers are places in the lists of its `Space`."""

    layouts: tuple[Layout, ...]  # for each role
    router: int = 0
    dram: int = 0
    disk: int = 0

    def with_layout(self, role: int, layout: Layout) -> "Candidate":
        return replace(self, layouts=(*self.layouts[:role], layout, *self.layouts[role + 1 :]))


@dataclass(frozen=True)
class Fleet:
    candidate: Candidate
    workers: tuple[int, ...]  # for each role

    @property
    def role_gpus(self) -> tuple[int, ...]:
        return tuple(n * layout.gpus for n, layout in zip(self.workers, self.candidate.layouts, strict=True))

    @property
    def gpus(self) -> int:
        return sum(self.role_gpus)


@dataclass(frozen=True)
class RoleSpace:
    name: str
    layouts: tuple[Layout, ...]
    open_keys: tuple[str, ...]  # of workers, tp, dp and pp
    workers: int | None  # None if they are to be found
    deals_experts: bool  # whether `ep` follows the layout, where there is one rank too


@dataclass(frozen=True, eq=False)
class Space:
    """One scenario with one combination of `--vary`, either aggregated or P/D."""

    scenario: Scenario  # as it was asked, `auto` and all
    name: str
    source: Source
    varied: Settings  # in canonical form
    options: Settings  # by dotted key: all that the command lays over the source
    workloads: Workloads
    roles: tuple[RoleSpace, ...]
    routers: Sequence[Changes]
    drams: Sequence[Changes]  # from the smallest
    disks: Sequence[Changes]
    is_split: bool = False  # the scenario has [serving], and this is its P/D counterpart
    skipped: dict[str, str] = field(default_factory=dict)  # by layout, with the reason

    @property
    def setup(self) -> str:
        return setup_name(self.name, self.varied)

    def ladder(self, candidate: Candidate, weights: Sequence[float]) -> Sequence[tuple[int, ...]]:
        """Its counts of workers, from the fewest, with the roles' GPUs in about the ratio of `weights`."""
        return _ladder(tuple(role.workers for role in self.roles), candidate.layouts, tuple(weights))

    def settings(self, fleet: Fleet, demand: Demand) -> dict[str, Any]:
        """All that `--set` needs to make this fleet from the source."""
        candidate, chosen = fleet.candidate, dict[str, Any]()
        for role, layout, workers in zip(self.roles, candidate.layouts, fleet.workers, strict=True):
            own = self._role_settings(role, layout, workers)
            if self.is_split:
                own = self._inherited(own, demand) | own
            chosen |= {f"{role.name}.{key}": value for key, value in own.items()}
        tiers = dict((*self.drams[candidate.dram], *self.disks[candidate.disk]))
        replaced = ("serving.",) * self.is_split
        options = {
            key: value
            for key, value in self.options.items()
            if not key.startswith(replaced) and not (key in HOST_SIZE_FORMS and self.drams[candidate.dram])
        }
        return options | chosen | self._router_settings(fleet) | tiers | demand.settings

    def resolve(self, settings: Settings) -> Scenario:
        return self.workloads.resolve(self.source, None, settings)

    def _role_settings(self, role: RoleSpace, layout: Layout, workers: int) -> dict[str, Any]:
        values = {"workers": workers, **vars(layout)}
        own = {key: value for key, value in values.items() if key in role.open_keys or key == "workers"}
        if self.scenario.model.experts and {"tp", "dp"} & own.keys():
            is_free = "dp" in own and layout.dp > 1 and not self._sets_ep(role)
            own |= {"ep": layout.tp * layout.dp} if role.deals_experts or is_free else {}
        return own

    def _sets_ep(self, role: RoleSpace) -> bool:
        return f"{'serving' if self.is_split else role.name}.ep" in self.scenario.settings

    def _inherited(self, own: Settings, demand: Demand) -> dict[str, Any]:
        """What [serving] says at this layout, which leaves out a pool that was given for another."""
        laid = {**self.options, **{f"serving.{key}": value for key, value in own.items()}, **demand.settings}
        settings = self.resolve(laid).plain_settings()
        return {k.removeprefix("serving."): v for k, v in settings.items() if k.startswith("serving.")}

    def _router_settings(self, fleet: Fleet) -> dict[str, Any]:
        """Only for the roles that have a choice of rank."""
        if not (router := self.routers[fleet.candidate.router]):
            return {}
        first, *decode = (
            n * each.dp > 1 for n, each in zip(fleet.workers, fleet.candidate.layouts, strict=True)
        )
        return dict(router * first) | ({"router.decode_policy": "least-tokens"} if any(decode) else {})


@lru_cache(maxsize=256)
def _ladder(
    fixed: tuple[int | None, ...], layouts: tuple[Layout, ...], weights: tuple[float, ...]
) -> Sequence[tuple[int, ...]]:
    workers = [count or 1 for count in fixed]
    free, rungs = [at for at, count in enumerate(fixed) if count is None], [tuple(workers)]
    while free:
        at = min(free, key=lambda role: workers[role] * layouts[role].gpus / weights[role])
        workers[at] += 1
        if workers[at] > min(MOST_WORKERS, MAX_RANKS // layouts[at].dp):
            break
        rungs.append(tuple(workers))
    return rungs


def dotted(settings: Settings) -> dict[str, Any]:
    """With tables opened up, and paths and functions as text, as `--set` takes them."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= dotted({f"{key}.{name}": member for name, member in value.items()})
        elif value is not None:
            flat[str(key)] = os.fspath(value) if isinstance(value, os.PathLike) else value
            if callable(value):  # a user's policy, which settings name
                flat[str(key)] = plain_setting(key, value)
    return flat


def spaces_of(
    name: str,
    source: Source,
    scenario: Scenario,
    options: Settings,
    varied: Settings,
    sizes: Mapping[str, Sequence[Any]],
    workloads: Workloads,
    pd: bool | None,
) -> Iterator[Space]:
    """`sizes` are those that `--vary` lists for the tiers. `pd` says whether [serving] is tried as P/D too."""
    roles = tuple(_role_space(scenario, role) for role in scenario.roles)
    is_routed = not scenario.auto_keys or any(key.startswith("router.") for key in scenario.settings)
    routers = [()] if is_routed else ROUTERS
    tiers = _dram_choices(scenario, sizes), _disk_choices(scenario, sizes)
    space = Space(scenario, name, source, varied, options, workloads, roles, routers, *tiers)
    yield space
    if scenario.decode:
        return
    if pd and roles[0].workers is not None:
        raise InputError(
            '--pd: the ratio of prefill to decode is searched only with serving.workers = "auto"'
        )
    if pd or (pd is None and {"workers", "tp", "dp"} <= set(roles[0].open_keys)):
        split = tuple(replace(roles[0], name=role) for role in ("prefill", "decode"))
        yield replace(space, roles=split, is_split=True, skipped={})


def _role_space(scenario: Scenario, name: str) -> RoleSpace:
    settings, gpu = scenario.roles[name], scenario.gpu
    open_keys = tuple(key.partition(".")[2] for key in scenario.auto_keys if key.startswith(f"{name}."))
    workers = None if "workers" in open_keys else settings.workers
    degrees = {key: _DEGREES[key] if key in open_keys else (getattr(settings, key),) for key in _DEGREES}
    if "dp" in open_keys and workers is None and not scenario.model.experts:
        degrees["dp"] = (1,)  # with no experts to share out, DP ranks are workers that wait for each other
    least = Layout(*map(min, degrees.values()))

    def is_sensible(layout: Layout) -> bool:
        # Stages are what spans the scale-up domains, so each fits one.
        widest = gpu.scale_up_gpus if layout.pp > least.pp else _WIDEST_STAGE
        return layout.tp * layout.dp <= max(min(widest, _WIDEST_STAGE), least.tp * least.dp)

    layouts = filter(is_sensible, itertools.starmap(Layout, itertools.product(*degrees.values())))
    return RoleSpace(
        name, tuple(sorted(layouts, key=lambda each: each.gpus)), open_keys, workers, settings.ep > 1
    )


def _dram_choices(scenario: Scenario, sizes: Mapping[str, Sequence[Any]]) -> list[Changes]:
    if listed := _listed_sizes(HOST_SIZE_FORMS, sizes):
        return listed
    if not scenario.host.has_tier:
        return [()]
    key, top = scenario.host_size_key, scenario.settings.get(scenario.host_size_key)
    if key == "host.backend" or (key == "host.size" and _is_for_other_workers(scenario, key)):
        gpu = scenario.gpu
        node_share = (gpu.node_dram or 0) * _NODE_DRAM_SHARE / gpu.gpus_per_node
        key, top = "host.size_per_rank", int((node_share or _DRAM_PER_GPU_MEMORY * gpu.memory) // 8e9 * 8e9)
    assert top
    shares = (top * share if key == "host.ratio" else _share(top, share) for share in _TIER_SHARES[1:])
    return [(("host.size", 0),), *(((key, size),) for size in shares)]


def _disk_choices(scenario: Scenario, sizes: Mapping[str, Sequence[Any]]) -> list[Changes]:
    if listed := _listed_sizes(DISK_SIZE_KEYS, sizes):
        return listed
    disk = scenario.disk
    if not disk.has_tier:
        return [()]
    choices: list[Changes]
    if disk.size and disk.count:  # the devices are paid for, however much of them is used
        choices = [(("disk.size", disk.size),)]
    elif disk.size:
        choices = [(("disk.size", _share(disk.size, share)),) for share in _TIER_SHARES[1:]]
    else:
        most = disk.count or _MOST_DEVICES
        counts = sorted({most, *(2**power for power in range(most.bit_length()))})
        choices = [(("disk.count", count),) for count in counts]
    return [(("disk.size", 0),), *choices]


def _share(size_bytes: int, share: float) -> int | str:
    """In the unit of the whole, where that is exact."""
    size = Size(int(size_bytes * share), getattr(size_bytes, "prefix", ""))
    text = size.text.replace(" ", "").replace(",", "")
    return text if size >= 10**6 and parse_bytes(text) == size else int(size)


def _is_for_other_workers(scenario: Scenario, key: str) -> bool:
    """Whether a total was given before a later source left the number of workers open."""
    opened = [scenario.origins[each].order for each in scenario.auto_keys if each.endswith(".workers")]
    return bool(opened) and scenario.origins[key].order < min(opened)


def _listed_sizes(forms: Sequence[str], sizes: Mapping[str, Sequence[Any]]) -> list[Changes]:
    """What `--vary` gives for one tier, from the smallest."""
    keys = [key for key in forms if key in sizes]
    if keys[1:]:
        raise InputError(f"--vary: {' and '.join(keys)} both size one tier; keep one")
    with located("--vary"):
        by_size = {plain_setting(key, value): ((key, value),) for key in keys for value in sizes[key]}
    return [by_size[size] for size in sorted(by_size)]
