"""TensorRT-LLM's host cache: a second pool of the same blocks, which holds only what the GPU pool has let go."""

from dataclasses import replace

from kvsim.config.scenario import Scenario
from kvsim.engines.base import Pools
from kvsim.engines.role import RoleConfig
from kvsim.spec import EvictionName, HostTier
from kvsim.tiers.base import HostPool, HostSize, RoleHost
from kvsim.util.units import format_bytes


class HostCache(HostPool):
    name = "host-cache"
    title = "the host cache"
    aliases = ("trtllm", "secondary")
    default_ratio = 1.0
    policies = ("write_back",)
    exclusive_policy = "write_back"

    def evictions(self, scenario: Scenario) -> tuple[EvictionName, ...]:
        """A block keeps its priority on the host."""
        return ("priority", "lru") if scenario.serving.eviction == "priority" else ("lru", "priority")

    def allocate(self, role: RoleConfig, pools: Pools, size: HostSize, pool: HostTier) -> RoleHost:
        scenario, full, size_bytes = role.scenario, pools.groups[0], size.bytes_beside(pools)
        if scenario.host.policy not in (None, *self.policies):
            role.log.warn_inert("host.policy", f"{self.title} takes a block only when the GPU pool evicts it")
        if "router.host_credit" in scenario.settings:
            role.log.warn_inert(
                "router.host_credit", f"a router takes {self.title} for a part of the GPU pool"
            )
        blocks = size_bytes // full.block_bytes
        working = f"{format_bytes(size_bytes)} for each GPU / {full.block_bytes:,} B"
        if blocks < 1:
            raise scenario.refusal(size.key, f"{working} is less than one block; give more, or 0 for no tier")
        tokens = blocks * full.span_tokens
        role.derive("Host tier", f"{blocks:,} blocks", f"{working}: {tokens:,} more tokens on each rank")
        return RoleHost(pools.groups, replace(pool, blocks=blocks), size_bytes, tokens)
