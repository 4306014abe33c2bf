"""What an engine provides.

An engine subclasses `EngineProfile` in its folder's profile.py, and `ENGINES` lists an instance. A profile holds no
state: its methods read a `RoleConfig`, and write only to that role's log.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import date
from typing import Any, ClassVar, NamedTuple

from kvsim.catalog.model import KvLayout, Model
from kvsim.config.scenario import Scenario
from kvsim.engines.flags import EngineFlags
from kvsim.engines.log import DeployLog
from kvsim.engines.role import EngineRules, RoleConfig, version_number
from kvsim.spec import CacheGroup, EvictionName, PagedOptions, RadixOptions

InertRules = Iterable[tuple[str, object, str]]
"""Names of settings with spaces between them, whether they have no effect, and why."""

NO_DRAFTS = "speculation.draft_tokens is 0"
NO_STATES = "no layer is recurrent"


class Switch(NamedTuple):
    """A rule that has `value` from `release` on, and the opposite before."""

    value: bool
    release: str = "0"


class Allowance(NamedTuple):
    """An engine may fill `fraction` of `base_bytes`, and `overheads` come out of that."""

    fraction: float
    base_bytes: float
    overheads: dict[str, float]
    headroom_bytes: float  # what it needs outside the fraction
    of_remainder: bool = False  # the fraction is instead of what the weights and overheads leave

    def kv_bytes(self, weight_bytes: float) -> float:
        taken = weight_bytes + sum(self.overheads.values())
        if self.of_remainder:
            return self.fraction * (self.base_bytes - taken)
        return self.fraction * self.base_bytes - taken


@dataclass(frozen=True)
class Pools:
    """One rank's GPU cache, as an engine's arithmetic leaves it."""

    groups: tuple[CacheGroup, ...]
    options: PagedOptions | RadixOptions
    size_bytes: int  # on one GPU
    context_tokens: int  # that fit, with no checkpoint and no scratch
    beside_token_bytes: float = 0.0  # the part of a token that a host pool's stated size does not count
    scratch_tokens: int = 0  # the context that one long request's windows and states displace

    @property
    def hit_tokens(self) -> int:
        """Hits are multiples of this, unless a match unit divides it."""
        return math.lcm(*(group.span_tokens for group in self.groups if group.cached))


class EngineProfile(ABC):
    name: ClassVar[str]  # the value of `engine`
    title: ClassVar[str]  # for messages
    aliases: ClassVar[tuple[str, ...]] = ()
    scheduler: ClassVar[type[PagedOptions] | type[RadixOptions]]  # the options of the kernel that runs it
    flags: ClassVar[EngineFlags | None] = None  # for `kvsim import`
    rotary_value_bytes: ClassVar[int] = 4
    logs_pool_on_each_gpu: ClassVar[bool] = False  # or else once for each DP rank

    releases: ClassVar[
        Mapping[str, date]
    ]  # those whose rules are known, oldest first, by the day of the build
    release_aliases: ClassVar[
        Mapping[str, str]
    ] = {}  # the full number of a release that is listed by its series
    first_release_with: ClassVar[Mapping[str, str]] = {}  # by model family, where that is not the oldest
    switches: ClassVar[Mapping[str, Switch]] = {}  # by field of [switches]

    own_keys: ClassVar[tuple[str, ...]] = ()  # the keys of a role that it reads, and not every engine does
    checkpoint_keys: ClassVar[tuple[str, ...]] = ("chunk_tokens",)  # those that keep more windows and states
    longest_default_prompt: ClassVar[int | None] = None  # in tokens, if by default it does not chunk prompts
    models_prefill_cp: ClassVar[bool] = False
    ignores_only_window: ClassVar[bool] = (
        False  # it runs a model whose every layer slides with full attention
    )
    evictions: ClassVar[tuple[EvictionName, ...]] = ("lru",)  # of its GPU pool, the default first
    decode_caches_prefixes: ClassVar[bool] = True  # by default, as are the next two
    encoder_replay: ClassVar[bool] = False  # for a model that has it
    engram_place: ClassVar[str] = "gpu"

    backends: ClassVar[tuple[str, ...]] = ()  # the values of `host.backend` that it can use
    usual_backend: ClassVar[str | None] = None  # for a trial of what a tier would give
    pool_before_store: ClassVar[str | None] = None  # the host pool through which it reaches any store
    stores_output: ClassVar[bool] = False  # whether generated tokens go to a store by default

    # Releases

    @property
    def oldest(self) -> str:
        return next(iter(self.releases))

    @property
    def newest(self) -> str:
        return list(self.releases)[-1]

    def release_at(self, built: date, family: str = "standard") -> str:
        """For a build that has only a date: the nearest release that can run the model's family."""
        first = version_number(self.first_release_with.get(family, self.oldest))
        able = (release for release in self.releases if version_number(release) >= first)
        return min(able, key=lambda release: abs(self.releases[release] - built))

    def switches_at(self, version: str) -> dict[str, bool]:
        return {
            name: switch.value == (version_number(version) >= version_number(switch.release))
            for name, switch in self.switches.items()
        }

    def rules(self, scenario: Scenario, log: DeployLog) -> EngineRules:
        """Those of the latest known release that is no later than the one asked for."""
        asked, model = log.fill("engine_version", scenario.engine_version, self.newest), scenario.model
        earlier = [release for release in self.releases if version_number(release) <= version_number(asked)]
        release = earlier[-1] if earlier else self.oldest
        if self.release_aliases.get(asked, asked) != release:
            log.warn(
                "engine_version",
                f"{self.title} {asked} runs by the rules of {release}, as only those of {self.oldest} to"
                f" {self.newest} are known; [switches] changes single ones",
            )
        first = self.first_release_with.get(model.family, self.oldest)
        if version_number(release) < version_number(first):
            log.warn("engine_version", f"{release} cannot run {model.name}; its paging is {first}'s")
        switches = {
            name: log.fill(f"switches.{name}", getattr(scenario.switches, name), value)
            for name, value in self.switches_at(release).items()
        }
        return EngineRules(asked, release, switches)

    def scheduler_switches(self, switches: Mapping[str, bool]) -> dict[str, Any]:
        """Those that the scheduler has an option of the same name for."""
        names = {each.name for each in fields(self.scheduler)}
        return {name: value for name, value in switches.items() if name in names}

    # Defaults. `RoleConfig` prefers the scenario's value, and logs a default that it takes.

    @abstractmethod
    def default_chunk_tokens(self, role: RoleConfig) -> int: ...

    @abstractmethod
    def default_max_running(self, role: RoleConfig) -> int: ...

    @abstractmethod
    def default_block_size(self, role: RoleConfig) -> int: ...

    def default_decoder_replay(self, role: RoleConfig) -> bool:
        return False

    def defaults_to_whole_windows(self, role: RoleConfig) -> bool:
        """For a model with plain window layers. It cannot read `role.model`, which follows from the answer."""
        return False

    def defaults_to_fp8_kv(self, role: RoleConfig) -> bool:
        """Whatever the checkpoint asks for."""
        return role.model.traits.is_compressed

    def default_kv_layout(self, role: RoleConfig) -> KvLayout:
        """The FP8 rows of the sparse attention kernel that is usual for this model, GPU and parallelism."""
        return "plain"

    def default_index_dtype(self, role: RoleConfig) -> str:
        return "fp8"

    def default_front_end_processes(self, role: RoleConfig) -> int:
        """Of one worker, with a Python front end."""
        return 1

    def prefill_interval(self, role: RoleConfig) -> int:
        """As the scheduler takes it, where 0 is off."""
        return role.settings.prefill_interval

    def micro_batch_tokens(self, role: RoleConfig) -> int:
        """The least that a pipeline splits a short backlog of prefill into; 0 if it splits none."""
        return 0

    # Memory

    def stage_layers(self, layers: int, stages: int) -> list[int]:
        """How many layers each stage of a pipeline gets."""
        return [layers // stages + (stage < layers % stages) for stage in range(stages)]

    def expert_tiles(self, role: RoleConfig) -> tuple[int, int]:
        """An MXFP4 expert slice that is no multiple of the first width is padded to a multiple of the second."""
        return 128, 128

    @abstractmethod
    def allowance(self, role: RoleConfig) -> Allowance:
        """Its memory fraction, and what it keeps on a GPU beside the weights and the KV."""

    @abstractmethod
    def size_pools(self, role: RoleConfig, budget_bytes: int | None) -> Pools:
        """`budget_bytes` are those for KV on one GPU, or None where `kv_pool` counts blocks or tokens.

        A pipeline is sized as if one stage held every layer: the caller scales the budget up, and the result down.
        """

    # Checks

    def check(self, role: RoleConfig) -> None:  # noqa: B027
        """Raise `role.refusal` for settings that this engine would not start with."""

    def warn_of_tier_faults(self, role: RoleConfig, pools: Pools, has_host_pool: bool) -> None:  # noqa: B027
        """Where the chosen release itself goes wrong. Called for each role that has a host pool or a store."""

    def inert_switches(self, roles: Sequence[RoleConfig]) -> InertRules:
        """When each of its switches has no effect."""
        return ()


def sparse_block_size(model: Model) -> int | None:
    """The block that the kernels of compressed or sparse attention are written for."""
    if model.traits.is_compressed:
        return 256
    sparse = model.sparse_attention
    if sparse is None:
        return None
    return 64 if sparse.latent_dim else 128


def prefers_fp4_rows(role: RoleConfig) -> bool:
    """The kernel that reads them runs on Blackwell, and is chosen for ranks of one GPU and under P/D."""
    has_kernel = "fp4" in role.model.traits.kv_layouts and role.gpu.family == "blackwell"
    return has_kernel and (role.settings.tp == 1 or role.scenario.decode is not None)


def has_rotary_part(model: Model) -> bool:
    """Whether a latent row ends in values that the packed layout keeps in BF16."""
    return next(layers.latent_dim for layers in model.attention if layers.latent_dim) % 128 > 0
