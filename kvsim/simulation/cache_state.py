"""What both schedulers' caches need of the core's initial state: pools, namespaces and tiers."""

import math
from typing import Any

import numpy as np

from kvsim import spec
from kvsim.simulation.link_state import LinkBuilder, Place, stored_bytes
from kvsim.simulation.timing_state import picoseconds
from kvsim_kernels.jit import Table, zeros
from kvsim_kernels.sim.cache.backlog import Backlog, Hold
from kvsim_kernels.sim.cache.extents import NO_NAMESPACE, CachedChain, Extent, ExtentAllocator, Pool
from kvsim_kernels.sim.cache.stores import Store
from kvsim_kernels.sim.cache.tiers import Tier
from kvsim_kernels.sim.lists import NIL, FreeList
from kvsim_kernels.sim.state import NEVER


def _holder(tier: spec.Tier, role: spec.Role, role_id: int, rank: int) -> tuple[int, ...]:
    """Equal for the ranks that share a store. `rank` counts within its role."""
    worker = rank // role.ranks_per_worker
    node = rank // role.node.ranks if tier.disk else worker // tier.workers_per_node
    holders = {"rank": rank, "worker": worker, "node": node}
    return () if tier.scope == "cluster" else (role_id, holders[tier.scope])


class CacheBuilder:
    """Numbers the pools, namespaces, backlogs, stores and tiers. Row 0 of each table stands for none."""

    def __init__(self) -> None:
        self.links = LinkBuilder()
        self._pools, self._backlogs, self._stores, self._tiers = (
            [Pool()],
            [Backlog()],
            [Store(sweep_ps=NEVER)],
            [Tier()],
        )
        self._store_fields: dict[tuple[int, ...], dict[str, int]] = {}  # of the tiers that lead to each store
        self._next_namespace = NO_NAMESPACE + 1

    def add_pool(self, blocks: int) -> int:
        self._pools.append(Pool(capacity=blocks, free=blocks, uncached_free=blocks))
        return len(self._pools) - 1

    def add_namespaces(self, role: spec.Role) -> int:
        """One for each cache group, and one for partial attention blocks. Returns the first."""
        first = self._next_namespace
        self._next_namespace += len(role.groups) + 1
        return first

    def add_backlog(self, capacity: int = 0) -> int:
        self._backlogs.append(Backlog(capacity=capacity))
        return len(self._backlogs) - 1

    def add_tiers(self, tiers: tuple[spec.Tier, ...], place: Place, first_group: int) -> int:
        """Chain the tiers of one rank, and return the nearest."""
        role = place.role
        if not (role.uses_store and tiers):
            return NIL
        first_id, source = len(self._tiers), NIL
        is_paged = isinstance(role.engine, spec.PagedOptions)
        if not is_paged:
            source = self.add_backlog(
                sum(group.host_blocks * stored_bytes(role, group) for group in role.groups)
            )
        for level, tier in enumerate(tiers):
            fields, disk = self._way_to_store(level, tier, place, first_group), tier.disk
            self._tiers.append(
                Tier(
                    **fields,
                    below=first_id + level + 1 if level + 1 < len(tiers) else NIL,
                    read_route=self.links.add_tier_route(place, tier, level == 0, writes=False),
                    write_route=self.links.add_tier_route(place, tier, level == 0, writes=True),
                    source=source,
                    delay_ps=picoseconds(disk.write_delay_s) if disk else 0,
                    queue_bytes=(disk and disk.queue_bytes) or NEVER,
                    is_disk=disk is not None,
                    staged=bool(disk and disk.staged),
                    promotes=bool(disk and disk.promotes),
                    # A paged connector has renewed the whole prompt in its first store when it admitted it.
                    write_renews=tier.write_renews and (level > 0 or not is_paged),
                    evicts=tier.evicts and not tier.sweep_period_s,
                    whole_batches=tier.sweep_period_s > 0,
                )
            )
            source = fields["lending"]
        return first_id

    def _way_to_store(self, level: int, tier: spec.Tier, place: Place, first_group: int) -> dict[str, int]:
        role, role_id, _ = place
        key = (level, *_holder(tier, *place))
        if key not in self._store_fields:
            # If the role's first two ranks have a store each, all do.
            shared = role.ranks > 1 and _holder(tier, role, role_id, 0) == _holder(tier, role, role_id, 1)
            self._store_fields[key] = {
                "store": self._add_store(tier, role, first_group, shared),
                "first_mark_namespace": self.add_namespaces(role),
                "writing": self.add_backlog(),
                "lending": self.add_backlog(),
            }
        return self._store_fields[key]

    def _add_store(self, tier: spec.Tier, role: spec.Role, first_group: int, shared: bool) -> int:
        full, period_ps = role.groups[0], picoseconds(tier.sweep_period_s)
        chunk = math.lcm(full.span_tokens, tier.chunk_tokens or 1)
        keyed_tokens = chunk if isinstance(role.engine, spec.PagedOptions) else full.span_tokens
        # What it keeps and what it evicts are whole chunks.
        unit_bytes = (
            keyed_tokens // full.span_tokens * full.store_bytes if keyed_tokens > full.span_tokens else 1
        )
        high_bytes = tier.capacity_bytes * (1 if period_ps else tier.high_watermark)
        store = Store(
            first_namespace=self.add_namespaces(role),
            first_group=first_group,
            groups=len(role.groups),
            written_pool=self.add_pool(0),
            read_pool=self.add_pool(0),
            capacity_bytes=max(1, tier.capacity_bytes),
            high_bytes=int(high_bytes) // unit_bytes * unit_bytes,
            low_bytes=int(high_bytes * (1 - tier.eviction_ratio)) // unit_bytes * unit_bytes,
            chunk=chunk,
            keyed_tokens=keyed_tokens,
            sweep_ps=period_ps or NEVER,
            sweep_period_ps=period_ps,
            sweep_fill=tier.high_watermark,
            sweep_ratio=tier.eviction_ratio,
            lease_ps=picoseconds(tier.lease_s),
            tail_first=tier.tail_first,
            appends_head_first=tier.appends_head_first,
            shared=shared,
        )
        self._stores.append(store)
        return len(self._stores) - 1

    def members(self, buckets: int) -> dict[str, Any]:
        """`buckets` is a power of two."""
        return {
            "extent_allocator": ExtentAllocator(),
            "extents": Table(Extent, 8 * buckets),
            "cached_chains": Table(CachedChain, 4 * buckets),
            "free_cached_chains": FreeList(),
            "buckets": zeros(buckets, np.dtype(np.int32)),
            "pools": Table.of(Pool, self._pools),
            **self.links.members(),
            "backlogs": Table.of(Backlog, self._backlogs),
            "holds": Table(Hold, 2 * buckets),
            "free_holds": FreeList(),
            "stores": Table.of(Store, self._stores),
            "tiers": Table.of(Tier, self._tiers),
        }
