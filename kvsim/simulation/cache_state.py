"""What both schedulers' caches need of the core's initial state: pools, namespaces, links and tiers."""

import math
from typing import Any

import numpy as np

from kvsim import spec
from kvsim.simulation.timing_state import picoseconds
from kvsim_kernels.jit import Table
from kvsim_kernels.sim.cache.extents import NO_NAMESPACE, Extent, ExtentAllocator, Pool
from kvsim_kernels.sim.cache.stores import Store
from kvsim_kernels.sim.cache.tiers import Tier
from kvsim_kernels.sim.links import Link
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.state import PS_PER_S


def _holder(tier: spec.Tier, role: spec.Role, role_id: int, rank: int) -> tuple[int, ...]:
    """Equal for the ranks that share a store. `rank` counts within its role."""
    worker = rank // role.ranks_per_worker
    holders = {"rank": rank, "worker": worker, "node": worker // tier.workers_per_node}
    return () if tier.scope == "cluster" else (role_id, holders[tier.scope])


class CacheBuilder:
    """Numbers the pools, namespaces, links, stores and tiers. Row 0 of each table stands for none."""

    def __init__(self) -> None:
        self._pools, self._links, self._stores, self._tiers = [Pool()], [Link()], [Store()], [Tier()]
        self._store_ids: dict[tuple[int, ...], int] = {}
        self._next_namespace = NO_NAMESPACE + 1

    def add_pool(self, blocks: int) -> int:
        self._pools.append(Pool(capacity=blocks, free=blocks, uncached_free=blocks))
        return len(self._pools) - 1

    def add_namespaces(self, role: spec.Role) -> int:
        """One for each cache group, and one for partial attention blocks. Returns the first."""
        first = self._next_namespace
        self._next_namespace += len(role.groups) + 1
        return first

    def add_link(self, link: spec.Link | None) -> int:
        if link is None:
            return NIL
        self._links.append(Link(byte_ps=PS_PER_S / link.bytes_per_s, latency_ps=picoseconds(link.latency_s)))
        return len(self._links) - 1

    def add_tiers(self, deployment: spec.Deployment, role_id: int, rank: int, first_group: int) -> int:
        """Chain the tiers of one of a role's ranks, and return the nearest."""
        role, below = deployment.roles[role_id], NIL
        for level, tier in reversed(list(enumerate(deployment.tiers if role.uses_store else ()))):
            key = (level, *_holder(tier, role, role_id, rank))
            if key not in self._store_ids:
                # If the role's first two ranks have a store each, all do.
                shared = role.ranks > 1 and _holder(tier, role, role_id, 0) == _holder(tier, role, role_id, 1)
                self._store_ids[key] = self._add_store(tier, role, first_group, shared)
            self._tiers.append(Tier(store=self._store_ids[key], link=self.add_link(tier.link), below=below))
            below = len(self._tiers) - 1
        return below

    def _add_store(self, tier: spec.Tier, role: spec.Role, first_group: int, shared: bool) -> int:
        high_bytes = tier.capacity_bytes * tier.high_watermark
        store = Store(
            first_namespace=self.add_namespaces(role),
            first_group=first_group,
            groups=len(role.groups),
            written_pool=self.add_pool(0),
            read_pool=self.add_pool(0),
            capacity_bytes=max(1, tier.capacity_bytes),
            high_bytes=int(high_bytes),
            low_bytes=int(high_bytes * (1 - tier.eviction_ratio)),
            chunk=math.lcm(role.groups[0].span_tokens, tier.chunk_tokens or 1),
            lease_ps=picoseconds(tier.lease_s),
            tail_first=tier.tail_first,
            shared=shared,
        )
        self._stores.append(store)
        return len(self._stores) - 1

    def members(self, buckets: int) -> dict[str, Any]:
        """`buckets` is a power of two."""
        return {
            "extent_allocator": ExtentAllocator(),
            "extents": Table(Extent, 8 * buckets),
            "buckets": np.zeros(buckets, np.int32),
            "pools": Table.of(Pool, self._pools),
            "links": Table.of(Link, self._links),
            "stores": Table.of(Store, self._stores),
            "tiers": Table.of(Tier, self._tiers),
        }
