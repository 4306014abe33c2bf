"""The links of a deployment, who shares each, and the routes over them.

| Link | One for each | Carries |
|---|---|---|
| Host link, in and out | rank | the host pool's copies, and those of a store on the same node |
| NIC, in and out | rank | P/D transfers, and those of a remote store or a shared file system |
| DRAM | node | all of these but P/D transfers, in both directions |
| Disk, read and write | node, or cluster | what a disk tier reads and writes |
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from kvsim import spec
from kvsim.simulation.timing_state import picoseconds
from kvsim_kernels.jit import Table
from kvsim_kernels.sim.links import Hop, Link, LinkKind, Route
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.state import PS_PER_S


class Place(NamedTuple):
    """A rank, counted within its role."""

    role: spec.Role
    role_id: int
    rank: int

    @property
    def node(self) -> tuple[int, int]:
        return self.role_id, self.rank // self.role.node.ranks


def stored_bytes(role: spec.Role, group: spec.CacheGroup) -> int:
    return max(1, group.store_bytes or group.block_bytes * role.gpus_per_rank)


def _byte_ps(link: spec.Link, writes: bool) -> float:
    return PS_PER_S / ((link.write_bytes_per_s if writes else None) or link.bytes_per_s)


class LinkBuilder:
    """Numbers the links, hops and routes."""

    def __init__(self) -> None:
        self._links: list[Link] = []
        self._hops: list[Hop] = []
        self._routes = [Route()]
        self._link_ids: dict[Hashable, int] = {}

    def _hop(self, kind: LinkKind, owner: Hashable, gpu_byte_ps: float = 0, stored_byte_ps: float = 0) -> Hop:
        if (kind, owner) not in self._link_ids:
            self._link_ids[kind, owner] = len(self._links)
            is_disk = kind in (LinkKind.DISK_READ, LinkKind.DISK_WRITE)
            self._links.append(Link(kind=kind, stored_byte_ps=stored_byte_ps * is_disk))
        return Hop(link=self._link_ids[kind, owner], gpu_byte_ps=gpu_byte_ps, stored_byte_ps=stored_byte_ps)

    def _route(
        self, hops: Sequence[Hop], latency_s: float = 0, setup_s: float = 0, counted_byte_ps: float = 0
    ) -> int:
        """A link of infinite rate is left out."""
        timed = [
            hop
            for at, hop in enumerate(hops)
            if hop.gpu_byte_ps or hop.stored_byte_ps or (setup_s and not at)
        ]
        route = Route(
            first_hop=len(self._hops),
            hops=len(timed),
            latency_ps=picoseconds(latency_s),
            setup_ps=picoseconds(setup_s),
            counted_byte_ps=counted_byte_ps,
        )
        self._hops += timed
        self._routes.append(route)
        return len(self._routes) - 1

    def _memory_hop(self, place: Place, gpus: float, stored: float = 0) -> Hop:
        byte_ps = PS_PER_S / place.role.node.memory_bytes_per_s
        return self._hop(LinkKind.DRAM, place.node, gpus * byte_ps, stored * byte_ps)

    def add_host_route(self, place: Place, writes: bool) -> int:
        if place.role.host is None:
            return NIL
        link, gpus = place.role.host.link, place.role.gpus_per_rank
        byte_ps = _byte_ps(link, writes)
        hops = [self._hop(LinkKind.GPU_LINK, (*place[1:], writes), byte_ps), self._memory_hop(place, gpus)]
        return self._route(hops, link.latency_s * (not writes), link.setup_s * (not writes), byte_ps / gpus)

    def add_transfer_route(self, place: Place, link: spec.Link | None) -> int:
        if link is None:
            return NIL
        sends = place.role_id == 0
        return self._route(
            [self._hop(LinkKind.NETWORK, (*place[1:], sends), _byte_ps(link, False))], link.latency_s
        )

    def add_tier_route(self, place: Place, tier: spec.Tier, is_first: bool, writes: bool) -> int:
        role, disk = place.role, tier.disk
        gpus, byte_ps, full = role.gpus_per_rank, _byte_ps(tier.link, writes), role.groups[0]
        kind, owner = LinkKind.NETWORK if tier.remote else LinkKind.GPU_LINK, (*place[1:], writes)
        if writes and disk and not is_first and not disk.staged:
            hops, counted_ps = [], 0.0  # the DRAM's owner writes to its own drives
        elif writes and tier.remote:  # GPUs that hold the same KV take turns
            hops, counted_ps = [self._hop(kind, owner, stored_byte_ps=byte_ps / gpus)], byte_ps / gpus
        else:
            counted_gpus = stored_bytes(role, full) / full.block_bytes if writes else gpus
            hops, counted_ps = [self._hop(kind, owner, byte_ps)], byte_ps / counted_gpus
        hops.append(
            self._memory_hop(place, 0, 1)
            if writes or (disk and disk.staged)
            else self._memory_hop(place, gpus)
        )
        latency_s = tier.link.latency_s
        if disk:
            kind, devices = (
                LinkKind.DISK_WRITE if writes else LinkKind.DISK_READ,
                place.node if disk.scope == "node" else (),
            )
            hops.append(self._hop(kind, devices, stored_byte_ps=_byte_ps(disk.link, writes)))
            latency_s += disk.link.latency_s
        return self._route(hops, latency_s * (not writes), tier.link.setup_s * (not writes), counted_ps)

    def members(self) -> dict[str, Any]:
        return {
            "links": Table.of(Link, self._links),
            "hops": Table.of(Hop, self._hops),
            "routes": Table.of(Route, self._routes),
        }
