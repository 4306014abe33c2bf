"""Mooncake's store: the DRAM that all ranks lend, under one master."""

from dataclasses import replace

from kvsim.catalog.gpu import Gpu
from kvsim.config.scenario import Scenario
from kvsim.engines.base import Pools
from kvsim.engines.role import RoleConfig
from kvsim.spec import Link, PagedOptions, Scope, Tier
from kvsim.tiers.base import DiskRules, Store


class Mooncake(Store):
    name = "mooncake"
    title = "Mooncake"
    is_embedded = True
    default_scope = "cluster"

    def default_bandwidth(self, gpu: Gpu) -> float:
        """It places objects at random, and reads them through the NICs even on one node."""
        return min(gpu.host_bandwidth, gpu.network_bandwidth)

    def default_tier(self, scope: Scope, capacity_bytes: int, link: Link) -> Tier:
        """Its clients ask whether an object exists before they put it, and that renews its lease."""
        return Tier(
            scope,
            capacity_bytes,
            link,
            high_watermark=0.9,
            eviction_ratio=0.05,
            lease_s=10.0,
            remote=True,
            write_renews=True,
        )

    def disk_rules(self, scenario: Scenario) -> DiskRules:
        """An object's owner writes it at its next heartbeat, 10 s apart, and serves it like one in DRAM."""
        return DiskRules(
            ("fifo", "lru"),
            scope="cluster",
            staged=False,
            promotes=False,
            high_watermark=0.9,
            eviction_ratio=1 - 0.8 / 0.9,
            write_delay_s=5.0,
            queue_blocks=50_000,
            needs_dram=True,
        )

    def keeps_one_copy(self, role: RoleConfig) -> bool:
        """It keeps one of any equal shards."""
        return True

    def connect(self, role: RoleConfig, pools: Pools, options: PagedOptions) -> PagedOptions:
        return replace(
            options, store_renews_hit_only=bool(role.rules.switches.get("mooncake_selective_lease"))
        )
