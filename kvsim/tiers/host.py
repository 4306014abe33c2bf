"""Host tiers, each with the capacity that its DRAM really gives."""

import math
from dataclasses import dataclass, replace

from kvsim.config.scenario import Scenario
from kvsim.config.schema import HOST_SIZE_FORMS, WritePolicy
from kvsim.engines.log import DeployLog
from kvsim.engines.memory import engram_dram_bytes
from kvsim.engines.pools import Pools, distinct_shards
from kvsim.engines.role import RoleConfig
from kvsim.spec import CacheGroup, HostTier, Link, Tier
from kvsim.util.units import format_bytes

STORE_BACKENDS = ("mooncake", "lmcache", "offloading")
_HICACHE_RATIO = 2.0


@dataclass(frozen=True)
class RoleHost:
    """A role's part in the host tier."""

    groups: tuple[CacheGroup, ...]
    tier: HostTier | None = None
    tier_bytes: int = 0  # of DRAM, for each GPU
    tier_tokens: int = 0  # of context, on each rank
    lent_bytes: int = 0  # to the store, by each GPU
    uses_store: bool = False

    @property
    def size_bytes(self) -> int:
        return self.tier_bytes + self.lent_bytes


def has_tier(scenario: Scenario) -> bool:
    host = scenario.host
    return host.backend != "none" and 0 not in (host.size, host.size_per_rank, host.ratio)


def has_hicache(scenario: Scenario) -> bool:
    return scenario.engine == "sglang" and scenario.host.backend in ("hicache", "mooncake")


def size_key(scenario: Scenario) -> str:
    return next((key for key in HOST_SIZE_FORMS if key in scenario.settings), "host.backend")


def lending_roles(scenario: Scenario, notes: DeployLog) -> tuple[str, ...]:
    if not has_tier(scenario):
        return ()
    return notes.fill("host.roles", scenario.host.roles, ("prefill",)) if scenario.decode else ("serving",)


def role_host(role: RoleConfig, pools: Pools, lending_gpus: int) -> RoleHost:
    scenario, host = role.scenario, role.scenario.host
    lenders = lending_roles(scenario, role.notes)
    if not lenders:
        return RoleHost(pools.groups)
    size_bytes = host.size // lending_gpus if host.size else host.size_per_rank
    if host.backend not in STORE_BACKENDS:
        if role.name not in lenders:
            return RoleHost(pools.groups)
        if host.backend == "hicache":
            ratio = 0 if size_bytes else role.notes.fill("host.ratio", host.ratio, _HICACHE_RATIO)
            return _hicache(role, pools, size_bytes, ratio, size_key(scenario))
        return _simple_cpu(role, pools, size_bytes or round((host.ratio or 0) * pools.size_bytes))

    uses_store = role.name != "decode" or host.decode_lookup
    part = RoleHost(tuple(_as_stored(role, group) for group in pools.groups))
    if has_hicache(scenario) and uses_store:
        local_bytes = host.local_size_per_rank
        ratio = 0 if local_bytes else role.notes.fill("host.local_ratio", host.local_ratio, _HICACHE_RATIO)
        part = _hicache(
            role, pools, local_bytes, ratio, f"host.local_{'size_per_rank' if local_bytes else 'ratio'}"
        )
    lent_bytes = size_bytes or round((host.ratio or 0) * pools.size_bytes)
    return replace(part, lent_bytes=lent_bytes if role.name in lenders else 0, uses_store=uses_store)


def node_dram_bytes(role: RoleConfig, host: RoleHost) -> int:
    """On a node that holds as many of the role's GPUs as it can, with their share of the Engram tables."""
    gpus = min(role.gpus, role.scenario.gpu.gpus_per_node)
    return round(gpus * (host.size_bytes + engram_dram_bytes(role) / role.worker_gpus))


def _link(scenario: Scenario, notes: DeployLog) -> Link:
    gpu, host = scenario.gpu, scenario.host
    # Mooncake places objects at random, and reads them through the NICs even on one node.
    is_remote = host.backend == "mooncake"
    default = min(gpu.host_bandwidth, gpu.network_bandwidth) if is_remote else gpu.host_bandwidth
    return Link(notes.fill("host.bandwidth", host.bandwidth, default), host.latency)


def _simple_cpu(role: RoleConfig, pools: Pools, size_bytes: int) -> RoleHost:
    full = pools.groups[0]
    blocks = size_bytes // full.block_bytes
    working = f"{format_bytes(size_bytes)} for each GPU / {full.block_bytes:,} B"
    if blocks < 2:
        reason = f"{working} = {blocks} blocks, and vLLM keeps one back; give more, or 0 for no tier"
        raise role.scenario.refusal(size_key(role.scenario), reason)
    is_lazy = role.notes.fill("host.policy", role.scenario.host.policy, "eager") == "lazy"
    tokens = (blocks - 1) * full.span_tokens
    role.step("Host tier", f"{blocks:,} blocks", f"{working}: {tokens:,} tokens on each rank")
    tier = HostTier("lazy" if is_lazy else "eager", _link(role.scenario, role.notes), blocks - 1)
    return RoleHost(pools.groups, tier, size_bytes, tokens)


def _hicache(role: RoleConfig, pools: Pools, size_bytes: int | None, ratio: float, key: str) -> RoleHost:
    scenario, full = role.scenario, pools.groups[0]
    device_bytes = sum(group.pool_blocks * group.block_bytes for group in pools.groups if group.cached)
    beside_bytes = pools.beside_token_bytes * pools.context_tokens
    working = f"{ratio:g} x each GPU pool"
    if size_bytes:
        ratio = size_bytes / (device_bytes - beside_bytes)
        working = f"{format_bytes(size_bytes)} for each GPU, which is {ratio:,.3g} x each GPU pool"
    groups = tuple(
        replace(group, host_blocks=int(ratio * group.pool_blocks) if group.cached else 0)
        for group in pools.groups
    )
    if not all(group.host_blocks for group in groups if group.cached):
        raise scenario.refusal(key, f"{working}, leaves a host pool with no page; give more")
    tokens = groups[0].host_blocks * full.span_tokens
    role.step("HiCache", f"{tokens:,} tokens", f"on each rank: {working}")
    for group in groups[1:]:
        if group.cached:
            slots = group.host_blocks * (group.span_tokens if group.kind == "window" else 1)
            role.step(f"HiCache {group.kind} pool", f"{slots:,} slots")
    if size_bytes and beside_bytes:
        role.step("On top of that size", format_bytes(ratio * beside_bytes), "drafter KV and index keys")
    asked = role.notes.fill("host.policy", scenario.host.policy, "write_through")
    policy: WritePolicy = "write_through" if asked == "eager" else asked
    link = (
        _link(scenario, role.notes)
        if scenario.host.backend == "hicache"
        else Link(scenario.gpu.host_bandwidth)
    )
    return RoleHost(groups, HostTier(policy, link), round(ratio * device_bytes), tokens)


def _as_stored(role: RoleConfig, group: CacheGroup) -> CacheGroup:
    """Mooncake keeps one of any equal shards. The others do so only for latent KV that every GPU holds whole."""
    if role.scenario.host.backend == "mooncake" or _keeps_one_copy(role):
        return group
    return replace(group, store_bytes=group.block_bytes * role.settings.tp)


def _keeps_one_copy(role: RoleConfig) -> bool:
    model, gpu = role.model, role.scenario.gpu
    if distinct_shards(role) > 1 or model.recurrent or not all(each.latent_dim for each in model.attention):
        return False
    if role.scenario.host.backend != "offloading":
        return True
    # The OffloadingConnector's one copy lies in memory that the GPUs of one node share.
    is_plain = not (model.has_sparse_latent or role.window_tokens)
    can_share = role.settings.tp <= gpu.gpus_per_node and not gpu.family.startswith("cdna")
    return can_share and (is_plain or role.rules.since("0.31"))


def count_stores(store: Tier, workers: int, ranks: int) -> int:
    return {"rank": ranks, "worker": workers, "node": -(-workers // store.workers_per_node), "cluster": 1}[
        store.scope
    ]


def build_store(role: RoleConfig, pools: Pools, total_bytes: int, users: list[RoleConfig]) -> Tier:
    """`role` is the one that prefills, and `users` are those that read and write the store."""
    host, notes = role.scenario.host, role.notes
    workers = sum(user.settings.workers for user in users)
    ranks = sum(user.settings.workers * user.settings.dp for user in users)
    link = _link(role.scenario, notes)
    store = {
        "mooncake": Tier("cluster", total_bytes, link, high_watermark=0.9, eviction_ratio=0.05, lease_s=10.0),
        "lmcache": Tier("worker", total_bytes, link, 256, 0.8, 0.2, tail_first=True),
        "offloading": Tier("rank", total_bytes, link, tail_first=True),
    }[host.backend]
    store = replace(store, scope=notes.fill("host.scope", host.scope, store.scope))
    if host.backend == "lmcache" and store.scope == "rank":
        # Inside the engine's process it has no watermark, and evicts only when an allocation fails.
        store = replace(store, high_watermark=1.0, eviction_ratio=0.0)
    if store.scope == "node":
        store = replace(store, workers_per_node=max(role.scenario.gpu.gpus_per_node // role.worker_gpus, 1))
    store = replace(store, capacity_bytes=total_bytes // count_stores(store, workers, ranks))
    block = pools.hit_tokens
    chunk = notes.fill("host.chunk_tokens", host.chunk_tokens, math.lcm(store.chunk_tokens or 1, block))
    if chunk % block:
        reason = f"{chunk} is not a multiple of the {block:,} tokens that a hit is made of; use one"
        raise role.scenario.refusal("host.chunk_tokens", reason)
    store = replace(
        store,
        chunk_tokens=chunk if chunk > block else 0,
        high_watermark=notes.fill("host.high_watermark", host.high_watermark, store.high_watermark),
        eviction_ratio=notes.fill("host.eviction_ratio", host.eviction_ratio, store.eviction_ratio),
        lease_s=notes.fill("host.lease", host.lease, store.lease_s),
        stores_output=notes.fill("host.stores_output", host.stores_output, not role.is_vllm),
    )
    if store.eviction_ratio >= 1 or not store.high_watermark:
        key = "host.eviction_ratio" if store.high_watermark else "host.high_watermark"
        reason = f"evicting {store.eviction_ratio:g} at a fill of {store.high_watermark:g} leaves nothing"
        raise role.scenario.refusal(key, f"{reason}; keep the ratio below 1, and the watermark above 0")
    return store


def store_tokens(role: RoleConfig, store: Tier, full: CacheGroup) -> int:
    """The context that one store holds on average, as its use saws between two evictions."""
    fill = store.high_watermark * (1 - store.eviction_ratio / 2)
    tokens = int(store.capacity_bytes * fill / full.store_bytes) * full.span_tokens
    working = (
        f"{format_bytes(store.capacity_bytes)} x {fill:.3g} full on average"
        f" / {full.store_bytes / full.span_tokens:,.6g} B a token, after de-duplication"
    )
    if tokens < max(store.chunk_tokens, full.span_tokens):
        raise role.scenario.refusal(size_key(role.scenario), f"{working} holds no block; give more, or 0")
    role.notes.step("host", f"Store of each {store.scope}", f"{tokens:,} tokens", working)
    return tokens
