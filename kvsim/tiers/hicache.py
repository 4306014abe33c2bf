"""SGLang's HiCache: for each GPU pool a host pool, all larger by one ratio."""

from dataclasses import replace

from kvsim.config.scenario import Scenario
from kvsim.engines.base import Pools
from kvsim.engines.role import RoleConfig
from kvsim.spec import HostTier
from kvsim.tiers.base import DiskRules, HostPool, HostSize, RoleHost
from kvsim.util.units import format_bytes


class HiCache(HostPool):
    name = "hicache"
    title = "HiCache"
    default_ratio = 2.0
    policies = ("write_through", "write_through_selective", "write_back")
    exclusive_policy = "write_back"

    def disk_rules(self, scenario: Scenario) -> DiskRules:
        """Its `file` back end."""
        return DiskRules(("lru",), eviction_ratio=0.1, write_renews=True)

    def allocate(self, role: RoleConfig, pools: Pools, size: HostSize, pool: HostTier) -> RoleHost:
        device_bytes = sum(group.pool_blocks * group.block_bytes for group in pools.groups if group.cached)
        beside_bytes = pools.beside_token_bytes * pools.context_tokens
        ratio, working = size.ratio, f"{size.ratio:g} x each GPU pool"
        if size.size_bytes:
            ratio = size.size_bytes / (device_bytes - beside_bytes)
            working = f"{format_bytes(size.size_bytes)} for each GPU, which is {ratio:,.3g} x each GPU pool"
        groups = tuple(
            replace(group, host_blocks=int(ratio * group.pool_blocks) if group.cached else 0)
            for group in pools.groups
        )
        if not all(group.host_blocks for group in groups if group.cached):
            raise role.scenario.refusal(size.key, f"{working}, leaves a host pool with no page; give more")
        tokens = groups[0].host_blocks * groups[0].span_tokens
        role.derive("HiCache", f"{tokens:,} tokens", f"on each rank: {working}")
        for group in groups[1:]:
            if group.cached:
                slots = group.host_blocks * (group.span_tokens if group.kind == "window" else 1)
                role.derive(f"HiCache {group.kind} pool", f"{slots:,} slots")
        if size.size_bytes and beside_bytes:
            role.derive(
                "On top of that size", format_bytes(ratio * beside_bytes), "drafter KV and index keys"
            )
        return RoleHost(groups, pool, round(ratio * device_bytes), tokens)
