"""vLLM's OffloadingConnector: a store of each rank's own. The releases named here are vLLM's."""

from dataclasses import replace

from kvsim.catalog.gpu import vendor_of
from kvsim.config.scenario import Scenario
from kvsim.engines.base import Pools
from kvsim.engines.role import RoleConfig
from kvsim.spec import EvictionName, Link, PagedOptions, Scope, Tier
from kvsim.tiers.base import DiskRules, Store


class OffloadingConnector(Store):
    name = "offloading"
    title = "the OffloadingConnector"
    aliases = ("native",)
    runs_on_decode = False
    default_scope = "rank"
    has_store_threshold = True

    def evictions(self, scenario: Scenario) -> tuple[EvictionName, ...]:
        return ("lru", "arc")

    def default_tier(self, scope: Scope, capacity_bytes: int, link: Link) -> Tier:
        return Tier(scope, capacity_bytes, link, tail_first=True)

    def keeps_one_copy(self, role: RoleConfig) -> bool:
        """That copy lies in memory that the GPUs of one node share."""
        gpu, is_plain = role.gpu, not (role.model.has_sparse_latent or role.window_tokens)
        can_share = role.parallelism.gpus_per_rank <= gpu.gpus_per_node and vendor_of(gpu.family) != "amd"
        return super().keeps_one_copy(role) and can_share and (is_plain or role.rules.since("0.31"))

    def disk_rules(self, scenario: Scenario) -> DiskRules:
        """The `fs` tier of `TieringOffloadingSpec`; with no DRAM, `FSOffloadingSpec`."""
        return DiskRules()

    def connect(self, role: RoleConfig, pools: Pools, options: PagedOptions) -> PagedOptions:
        return replace(
            options,
            store_continues_hit=True,
            store_renews_at_admission=role.rules.release not in ("0.31", "0.32"),
            store_renews_at_finish=True,
            store_serves_whole_prompt=True,
        )
