"""What a back end provides.

A `HostPool` lies inside one rank's engine, and becomes that role's `HostTier`. A `Store` lies outside the engine, and
becomes an entry of `Deployment.tiers`. A back end subclasses one of them, `BACKENDS` lists an instance, and the
profile of each engine that can use it names it. It holds no state, and writes only to a role's log.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from kvsim.catalog.gpu import Gpu
from kvsim.config.scenario import Scenario
from kvsim.engines.base import Pools
from kvsim.engines.role import RoleConfig
from kvsim.spec import CacheGroup, EvictionName, HostTier, Link, PagedOptions, Scope, Tier, WritePolicy


class HostSize(NamedTuple):
    """The DRAM that a scenario asks for: bytes for each GPU, or else a multiple of its pool."""

    size_bytes: int | None
    ratio: float
    key: str  # that gave it

    def bytes_beside(self, pools: Pools) -> int:
        return self.size_bytes or round(self.ratio * pools.size_bytes)


@dataclass(frozen=True)
class RoleHost:
    """A role's part in the levels below its GPUs."""

    groups: tuple[CacheGroup, ...]  # the GPU pool's, with what each takes in those levels
    pool: HostTier | None = None
    pool_bytes: int = 0  # of DRAM, for each GPU
    pool_tokens: int = 0  # of context, on each rank
    lent_bytes: int = 0  # to the store, by each GPU
    uses_store: bool = False

    @property
    def size_bytes(self) -> int:
        return self.pool_bytes + self.lent_bytes


class DiskRules(NamedTuple):
    """What a back end does with a disk under it, as it ships. [disk] then overrides some of this."""

    evictions: tuple[EvictionName, ...] = ()  # the default first. With none it fills, and then writes fail
    scope: Scope | None = None  # who sees the same contents; None: all who share the devices
    staged: bool = True
    promotes: bool = True
    high_watermark: float = 1.0
    eviction_ratio: float = 0.0
    write_renews: bool = False
    write_delay_s: float = 0.0
    queue_blocks: int = 0  # of one GPU, that can wait to be written; 0: as many as the DRAM holds
    needs_dram: bool = False  # False: with a host size of 0, the disk is the only tier


class Backend:
    name: ClassVar[str]  # the value of `host.backend`
    title: ClassVar[str]  # for messages
    aliases: ClassVar[tuple[str, ...]] = ()
    default_ratio: ClassVar[float | None] = None  # to the GPU pool; None: a scenario must give a size
    runs_on_decode: ClassVar[bool] = True  # whether that is modelled
    is_embedded: ClassVar[bool] = False  # whether every rank of every role usually lends it DRAM

    def evictions(self, scenario: Scenario) -> tuple[EvictionName, ...]:
        """The policies that it has, the default first. Any other is a what-if."""
        return ("lru",)

    def default_bandwidth(self, gpu: Gpu) -> float:
        """In bytes a second, for each GPU."""
        return gpu.host_bandwidth

    def disk_rules(self, scenario: Scenario) -> DiskRules | None:
        """None if it has no disk tier."""
        return None

    def keeps_one_copy(self, role: RoleConfig) -> bool:
        """Of KV that several of a rank's GPUs hold. Most stores can only for latent rows that each holds whole."""
        model = role.model
        return (
            role.kv_shards == 1 and not model.recurrent and all(each.latent_dim for each in model.attention)
        )


class HostPool(Backend, ABC):
    policies: ClassVar[tuple[WritePolicy, ...]]  # the first is the default, and writes through
    exclusive_policy: ClassVar[WritePolicy]  # the one under which it does not mirror the GPU pool

    @abstractmethod
    def allocate(self, role: RoleConfig, pools: Pools, size: HostSize, pool: HostTier) -> RoleHost:
        """Give `pool`, which has its policy and link, its capacity. Refuse a size that holds nothing."""


class Store(Backend, ABC):
    default_scope: ClassVar[Scope]
    has_store_threshold: ClassVar[bool] = False

    @abstractmethod
    def default_tier(self, scope: Scope, capacity_bytes: int, link: Link) -> Tier:
        """With the chunk and the rules of eviction that it ships with. [host] then overrides them."""

    def connect(self, role: RoleConfig, pools: Pools, options: PagedOptions) -> PagedOptions:
        """The paged scheduler's options, with the rules of this store's connector."""
        return options
