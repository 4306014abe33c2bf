"""Mooncake's store: the DRAM that all ranks lend, under one master."""

from kvsim.catalog.gpu import Gpu
from kvsim.engines.role import RoleConfig
from kvsim.spec import Link, Scope, Tier
from kvsim.tiers.base import Store


class Mooncake(Store):
    name = "mooncake"
    title = "Mooncake"
    is_embedded = True
    default_scope = "cluster"

    def default_bandwidth(self, gpu: Gpu) -> float:
        """It places objects at random, and reads them through the NICs even on one node."""
        return min(gpu.host_bandwidth, gpu.network_bandwidth)

    def default_tier(self, scope: Scope, capacity_bytes: int, link: Link) -> Tier:
        return Tier(scope, capacity_bytes, link, high_watermark=0.9, eviction_ratio=0.05, lease_s=10.0)

    def keeps_one_copy(self, role: RoleConfig) -> bool:
        """It keeps one of any equal shards."""
        return True
