"""vLLM's SimpleCPUOffloadConnector: a second pool of the same blocks, in each rank's own DRAM."""

from dataclasses import replace

from kvsim.engines.base import Pools
from kvsim.engines.role import RoleConfig
from kvsim.spec import HostTier
from kvsim.tiers.base import HostPool, HostSize, RoleHost
from kvsim.util.units import format_bytes


class SimpleCpuOffload(HostPool):
    name = "simple-cpu"
    title = "SimpleCPUOffload"
    aliases = ("vllm-simple", "SimpleCPUOffload")
    policies = ("eager", "lazy")
    exclusive_policy = "lazy"

    def allocate(self, role: RoleConfig, pools: Pools, size: HostSize, pool: HostTier) -> RoleHost:
        full, size_bytes = pools.groups[0], size.bytes_beside(pools)
        blocks = size_bytes // full.block_bytes
        working = f"{format_bytes(size_bytes)} for each GPU / {full.block_bytes:,} B"
        if blocks < 2:
            reason = f"{working} = {blocks} blocks, and vLLM keeps one back; give more, or 0 for no tier"
            raise role.scenario.refusal(size.key, reason)
        tokens = (blocks - 1) * full.span_tokens
        role.derive("Host tier", f"{blocks:,} blocks", f"{working}: {tokens:,} tokens on each rank")
        return RoleHost(pools.groups, replace(pool, blocks=blocks - 1), size_bytes, tokens)
