"""From [host] to the levels below the GPUs: which roles lend DRAM, their host pools, and the store in DRAM."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kvsim.config.scenario import Scenario
from kvsim.engines import ENGINES
from kvsim.engines.base import Pools
from kvsim.engines.log import DeployLog
from kvsim.engines.memory import engram_dram_bytes
from kvsim.engines.role import RoleConfig
from kvsim.spec import CacheGroup, HostTier, Link, Node, PagedOptions, RadixOptions, Tier
from kvsim.tiers import BACKENDS
from kvsim.tiers.base import Backend, HostPool, HostSize, RoleHost, Store
from kvsim.util.units import format_bytes

_STAGING_RATIO = 1.2  # to the GPU pool, of a host pool that only stages a disk's pages


class RoleCache(NamedTuple):
    """All the cache of one role."""

    role: RoleConfig
    pools: Pools
    host: RoleHost

    @property
    def node_dram_bytes(self) -> int:
        """On a node that holds as many of the role's GPUs as it can, with their share of the Engram tables."""
        role, parallelism = self.role, self.role.parallelism
        gpus = min(parallelism.gpus, role.gpu.gpus_per_node)
        return round(gpus * (self.host.size_bytes + engram_dram_bytes(role) / parallelism.gpus_per_worker))


def store_of(scenario: Scenario) -> Store | None:
    backend = BACKENDS.get(scenario.host.backend)
    return backend if isinstance(backend, Store) else None


def host_pool_of(scenario: Scenario) -> HostPool | None:
    """The back end itself, or the pool that the engine puts before a store."""
    name = ENGINES[scenario.engine].pool_before_store if store_of(scenario) else scenario.host.backend
    backend = BACKENDS.get(name or "")
    return backend if isinstance(backend, HostPool) else None


def lending_roles(scenario: Scenario, log: DeployLog) -> tuple[str, ...]:
    if not scenario.has_tier:
        return ()
    return log.fill("host.roles", scenario.host.roles, ("prefill",)) if scenario.decode else ("serving",)


def role_cache(role: RoleConfig, pools: Pools, lending_gpus: int) -> RoleCache:
    """`lending_gpus` are those of all roles that share `host.size`."""
    store = store_of(role.scenario)
    if store and isinstance(pools.options, PagedOptions):
        pools = replace(pools, options=store.connect(role, pools, pools.options))
    host = _role_host(role, pools, lending_gpus)
    if host.uses_store and isinstance(pools.options, RadixOptions):
        pools = replace(pools, options=_fetching(role, pools.options))
    return RoleCache(role, pools, host)


def _fetching(role: RoleConfig, options: RadixOptions) -> RadixOptions:
    host = role.scenario.host
    timeouts_s = {"timeout": host.prefetch_timeout, "wait_complete": math.inf, "best_effort": 0.0}
    prefetch = role.log.fill("host.prefetch", host.prefetch, "timeout")
    return replace(
        options,
        fetch_timeout_s=timeouts_s[prefetch],
        fetch_timeout_token_s=host.prefetch_timeout_per_1k / 1024 if prefetch == "timeout" else 0.0,
        fetch_retries=8 if role.rules.since("1.0") else 0,
        host_only_stages=not host.has_tier,
    )


def node_of(role: RoleConfig) -> Node:
    """No rate with all GPUs copying at once is published, so by default the DRAM can just keep up with them."""
    host, gpu, parallelism = role.scenario.host, role.gpu, role.parallelism
    if not role.scenario.has_tier:
        return Node()
    default = gpu.gpus_per_node * max(gpu.host_bandwidth, host.bandwidth or 0)
    rate = role.log.fill("host.memory_bandwidth", host.memory_bandwidth, default)
    return Node(
        parallelism.ranks_per_node(gpu.gpus_per_node), rate * parallelism.nodes_per_rank(gpu.gpus_per_node)
    )


def _role_host(role: RoleConfig, pools: Pools, lending_gpus: int) -> RoleHost:
    scenario, host = role.scenario, role.scenario.host
    lends = role.name in lending_roles(scenario, role.log)
    store, pool = store_of(scenario), host_pool_of(scenario)
    if not (lends or (store and scenario.has_tier)):
        return RoleHost(pools.groups)
    size_bytes = host.size // lending_gpus if host.size else host.size_per_rank
    size = _size(role, BACKENDS[host.backend], size_bytes, "ratio", scenario.host_size_key)
    if store is None:
        assert pool is not None
        part = _allocate(role, pools, pool, size) if host.has_tier else _staging_pool(role, pools, pool)
        if role.name == "decode" or not scenario.disk.has_tier:
            return part
        return replace(
            part, groups=tuple(_as_stored(role, pool, each) for each in part.groups), uses_store=True
        )

    uses_store = role.name != "decode" or host.decode_lookup
    if pool and uses_store:
        key = "host.local_size_per_rank" if host.local_size_per_rank else "host.local_ratio"
        part = _allocate(role, pools, pool, _size(role, pool, host.local_size_per_rank, "local_ratio", key))
    else:
        part = RoleHost(tuple(_as_stored(role, store, group) for group in pools.groups))
    return replace(part, lent_bytes=size.bytes_beside(pools) if lends else 0, uses_store=uses_store)


def _staging_pool(role: RoleConfig, pools: Pools, pool: HostPool) -> RoleHost:
    """It keeps nothing, so the pages that mark what the GPU has written out come on top of its size."""
    host = role.scenario.host
    ratio = (
        0 if host.local_size_per_rank else role.log.fill("host.local_ratio", host.local_ratio, _STAGING_RATIO)
    )
    key = "host.local_size_per_rank" if host.local_size_per_rank else "host.local_ratio"
    part = _allocate(role, pools, pool, HostSize(host.local_size_per_rank, ratio, key))
    groups = tuple(
        replace(each, host_blocks=each.host_blocks + each.pool_blocks * each.cached) for each in part.groups
    )
    return replace(part, groups=groups, pool_tokens=0)


def _size(role: RoleConfig, backend: Backend, size_bytes: int | None, ratio_name: str, key: str) -> HostSize:
    ratio = getattr(role.scenario.host, ratio_name)
    if backend.default_ratio and not size_bytes:
        ratio = role.log.fill(f"host.{ratio_name}", ratio, backend.default_ratio)
    return HostSize(size_bytes, ratio or 0, key)


def _allocate(role: RoleConfig, pools: Pools, pool: HostPool, size: HostSize) -> RoleHost:
    asked = role.log.fill("host.policy", role.scenario.host.policy, pool.policies[0])
    policy = (
        asked if asked in pool.policies else pool.policies[0]
    )  # another engine's word for writing through
    # Where there is a store, [host] describes the link to that.
    link = Link(pool.default_bandwidth(role.gpu)) if store_of(role.scenario) else host_link(role, pool)
    return pool.allocate(role, pools, size, HostTier(policy, link))


def host_link(role: RoleConfig, backend: Backend) -> Link:
    host = role.scenario.host
    return Link(
        role.log.fill("host.bandwidth", host.bandwidth, backend.default_bandwidth(role.gpu)), host.latency
    )


def _as_stored(role: RoleConfig, backend: Backend, group: CacheGroup) -> CacheGroup:
    if backend.keeps_one_copy(role):
        return group
    return replace(group, store_bytes=group.block_bytes * role.parallelism.gpus_per_rank)


def build_store(caches: Sequence[RoleCache]) -> Tier | None:
    """The store in DRAM, if there is one. The first of `caches` is of the role that prefills."""
    scenario = caches[0].role.scenario
    store = store_of(scenario)
    return _dram_store(store, caches) if store and scenario.host.has_tier else None


def _dram_store(store: Store, caches: Sequence[RoleCache]) -> Tier:
    role = caches[0].role
    host, log = role.scenario.host, role.log
    total_bytes = sum(each.role.parallelism.gpus * each.host.lent_bytes for each in caches)
    link = host_link(role, store)
    tier = store.default_tier(log.fill("host.scope", host.scope, store.default_scope), total_bytes, link)
    if tier.scope == "node":
        tier = replace(tier, workers_per_node=role.parallelism.workers_per_node(role.gpu.gpus_per_node))
    users = [each.role.parallelism for each in caches if each.host.uses_store]
    stores = tier.count_stores(sum(user.workers for user in users), sum(user.ranks for user in users))
    tier = replace(
        tier,
        capacity_bytes=total_bytes // stores,
        chunk_tokens=chunk_tokens(caches[0], tier),
        high_watermark=log.fill("host.high_watermark", host.high_watermark, tier.high_watermark),
        eviction_ratio=log.fill("host.eviction_ratio", host.eviction_ratio, tier.eviction_ratio),
        lease_s=log.fill("host.lease", host.lease, tier.lease_s),
        stores_output=log.fill("host.stores_output", host.stores_output, role.engine.stores_output),
    )
    check_eviction(role.scenario, "host", tier)
    if tier.sweep_period_s and (tier.high_watermark == 1 or not tier.eviction_ratio):
        key = "host.high_watermark" if tier.high_watermark == 1 else "host.eviction_ratio"
        log.warn(
            key,
            f"with this {store.title}'s server would fill and then store nothing; kvsim evicts as writes need",
        )
        tier = replace(tier, sweep_period_s=0.0)
    return tier


def chunk_tokens(cache: RoleCache, shipped: Tier) -> int:
    """The connector's unit, or 0 if that is no more than a hit's."""
    role, block = cache.role, cache.pools.hit_tokens
    default = math.lcm(shipped.chunk_tokens or 1, block)
    chunk = role.log.fill("host.chunk_tokens", role.scenario.host.chunk_tokens, default)
    if chunk % block:
        reason = f"{chunk} is not a multiple of the {block:,} tokens that a hit is made of; use one"
        raise role.scenario.refusal("host.chunk_tokens", reason)
    return chunk if chunk > block else 0


def check_eviction(scenario: Scenario, section: str, tier: Tier) -> None:
    if tier.eviction_ratio >= 1 or not tier.high_watermark:
        key = f"{section}.eviction_ratio" if tier.high_watermark else f"{section}.high_watermark"
        reason = f"evicting {tier.eviction_ratio:g} at a fill of {tier.high_watermark:g} leaves nothing"
        raise scenario.refusal(key, f"{reason}; keep the ratio below 1, and the watermark above 0")


def mean_tokens(cache: RoleCache, tier: Tier, section: str, label: str, size_key: str) -> int:
    """The context that one store holds on average, as its use saws between two evictions."""
    scenario, full = cache.role.scenario, cache.host.groups[0]
    fill = tier.high_watermark * (1 - tier.eviction_ratio / 2)
    tokens = int(tier.capacity_bytes * fill / full.store_bytes) * full.span_tokens
    working = (
        f"{format_bytes(tier.capacity_bytes)} x {fill:.3g} full on average"
        f" / {full.store_bytes / full.span_tokens:,.6g} B a token, after de-duplication"
    )
    if tokens < max(tier.chunk_tokens, full.span_tokens):
        raise scenario.refusal(size_key, f"{working} holds no block; give more, or 0")
    cache.role.log.derive(section, label, f"{tokens:,} tokens", working)
    return tokens
