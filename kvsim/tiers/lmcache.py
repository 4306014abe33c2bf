"""LMCache: a server that a worker's ranks share, or with scope "rank" a cache inside each of their processes."""

from dataclasses import replace

from kvsim.config.scenario import Scenario
from kvsim.engines.base import Pools
from kvsim.engines.role import RoleConfig
from kvsim.spec import EvictionName, Link, PagedOptions, Scope, Tier
from kvsim.tiers.base import DiskRules, Store


class LmCache(Store):
    name = "lmcache"
    title = "LMCache"
    runs_on_decode = False
    default_scope = "worker"

    def evictions(self, scenario: Scenario) -> tuple[EvictionName, ...]:
        return ("lru", "lfu", "fifo") if scenario.host.scope == "rank" else ("lru", "arc")

    def default_tier(self, scope: Scope, capacity_bytes: int, link: Link) -> Tier:
        tier = Tier(scope, capacity_bytes, link, chunk_tokens=256, tail_first=True)
        # Inside the engine's process it has no watermark, and evicts only when an allocation fails.
        if scope == "rank":
            return replace(tier, appends_head_first=True)
        return replace(tier, high_watermark=0.8, eviction_ratio=0.2, sweep_period_s=1.0)

    def disk_rules(self, scenario: Scenario) -> DiskRules:
        if scenario.host.scope == "rank":
            return DiskRules(self.evictions(scenario), scope="rank", write_renews=True)
        return DiskRules(promotes=False)

    def connect(self, role: RoleConfig, pools: Pools, options: PagedOptions) -> PagedOptions:
        in_process = role.scenario.host.scope == "rank"
        has_states = any(group.kind == "state" for group in pools.groups)
        # Only the server's connector has this fault, so in the process it is off unless the scenario asks for it.
        asked = role.scenario.switches.lmcache_skips_retried
        released = role.rules.switches.get("lmcache_skips_retried")
        return replace(
            options,
            store_renews_at_finish=not in_process,
            store_trusts_gpu_hit=not (in_process or released),
            store_renews_hit_only=True,
            store_serves_whole_prompt=True,
            store_copies_in_step=in_process and role.name != "decode" and not has_states,
            store_skips_retried=bool(asked if in_process else released),
        )
