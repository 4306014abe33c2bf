"""How long it takes to move KV: every read, write and P/D transfer.

A *link* is one direction of one resource, and a *route* is the links that one rank's transfers of some kind cross.
Each link serves transfers first come, first served, and a transfer ends when the last of its links has carried it.
So the end is known at once, and no event is ever re-timed. A link is never reserved ahead of the clock.

A route's latency is added once to each read. It occupies no link, and only the request that reads waits for it.
"""

from enum import IntEnum

from kvsim_kernels.jit import Record, Table, kernel
from kvsim_kernels.sim.state import Core, Rank


class LinkKind(IntEnum):
    GPU_LINK = 0  # between a GPU and its host
    DRAM = 1
    NETWORK = 2
    DISK_READ = 3
    DISK_WRITE = 4


class Link(Record):
    kind: int
    free_ps: int  # when all that is queued on it has passed
    busy_ps: int  # since the measured window began, with what is still queued
    stored_byte_ps: float  # of a disk


class Hop(Record):
    """A transfer has two sizes: on each of the rank's GPUs, and as stored, over all of them after de-duplication."""

    link: int
    gpu_byte_ps: float
    stored_byte_ps: float


class Route(Record):
    first_hop: int
    hops: int
    latency_ps: int
    setup_ps: int  # for which each transfer occupies its links, besides its bytes
    counted_byte_ps: float  # on the first hop, for each byte that the metrics count
    end_ps: int  # of its latest transfer
    gpu_bytes: int  # of the batch that is being put together
    stored_bytes: int


class Links(Core):
    links: Table[Link]
    hops: Table[Hop]
    routes: Table[Route]  # route 0 takes no time, and stands for one that is not there


@kernel
def _busy_ps(route: Route, hop: Hop, gpu_bytes: float, stored_bytes: int) -> int:
    return route.setup_ps + round(gpu_bytes * hop.gpu_byte_ps + stored_bytes * hop.stored_byte_ps)


@kernel
def _reserve(s: Links, route: Route, earliest_ps: int, gpu_bytes: float, stored_bytes: int) -> int:
    """Occupy each link as soon as it is free, and return when the last is done."""
    end_ps = earliest_ps
    for hop_id in range(route.first_hop, route.first_hop + route.hops):
        link = s.links[s.hops[hop_id].link]
        busy_ps = _busy_ps(route, s.hops[hop_id], gpu_bytes, stored_bytes)
        link.free_ps = max(link.free_ps, earliest_ps) + busy_ps
        link.busy_ps += busy_ps
        end_ps = max(end_ps, link.free_ps)
    route.end_ps = end_ps
    return end_ps


@kernel
def foreseen_end(s: Links, route: Route, gpu_bytes: int, stored_bytes: int) -> int:
    """When a transfer that began now would end. It changes nothing."""
    end_ps = s.run.now_ps
    for hop_id in range(route.first_hop, route.first_hop + route.hops):
        start_ps = max(s.links[s.hops[hop_id].link].free_ps, s.run.now_ps)
        end_ps = max(end_ps, start_ps + _busy_ps(route, s.hops[hop_id], gpu_bytes, stored_bytes))
    return end_ps


@kernel
def add_to_batch(route: Route, gpu_bytes: int, stored_bytes: int) -> None:
    route.gpu_bytes += gpu_bytes
    route.stored_bytes += stored_bytes


@kernel
def send(s: Links, route: Route) -> int:
    """Start the route's batch, and return when its last byte has passed."""
    gpu_bytes, stored_bytes = route.gpu_bytes, route.stored_bytes
    route.gpu_bytes = route.stored_bytes = 0
    return _reserve(s, route, s.run.now_ps, gpu_bytes, stored_bytes)


@kernel
def send_blocking(s: Links, route: Route, rank: Rank) -> int:
    """Make the step that is being planned wait for the route's batch, after those that it waits for already.

    Returns how much longer that makes it.
    """
    if route.gpu_bytes == 0:
        return 0
    since_ps = max(s.run.now_ps, route.end_ps)
    wait_ps = send(s, route) - since_ps
    rank.blocked_ps += wait_ps
    return wait_ps


@kernel
def send_overlapped(s: Links, route: Route, rank: Rank) -> None:
    """The batch runs beside the step that is being planned, which lasts at least as long."""
    rank.stall_ps = max(rank.stall_ps, send(s, route) - s.run.now_ps)


@kernel
def backlog_bytes(s: Links, route: Route) -> float:
    """What each GPU could send over the route's first link in the time that its latest transfer still takes."""
    return (route.end_ps - s.run.now_ps) / s.hops[route.first_hop].gpu_byte_ps


@kernel
def unsent_bytes(s: Links, route: Route, time_ps: int) -> int:
    """What has yet to pass the route's first link."""
    if route.hops == 0 or route.counted_byte_ps == 0:
        return 0
    end_ps = min(route.end_ps, s.links[s.hops[route.first_hop].link].free_ps)
    return round(max(0, end_ps - time_ps) / route.counted_byte_ps)


@kernel
def restart_busy_times(s: Links) -> None:
    s.run.busy_since_ps = s.run.now_ps
    for link_id in range(len(s.links)):
        s.links[link_id].busy_ps = max(0, s.links[link_id].free_ps - s.run.now_ps)


@kernel
def _alone_ps(s: Links, route: Route, gpu_bytes: float) -> int:
    return _busy_ps(route, s.hops[route.first_hop], gpu_bytes, 0) if route.hops > 0 else 0


@kernel
def queue_transfer(
    s: Links, sender: Rank, receiver: Rank, size_bytes: int, earliest_ps: int, unready_share: float
) -> int:
    """Returns when each of the receiver's GPUs has `size_bytes`.

    The sender's GPUs share what all the receiver's GPUs read. The transfer may have begun at `earliest_ps`, before
    now, but for `unready_share` of it, which has only just been computed.
    """
    outgoing, incoming = s.routes[sender.transfer_route], s.routes[receiver.transfer_route]
    total_bytes = size_bytes * s.roles[receiver.role].gpus_per_rank
    sent_bytes = total_bytes / s.roles[sender.role].gpus_per_rank
    s.run.transferred_bytes += total_bytes
    end_ps = max(
        _reserve(s, outgoing, earliest_ps, sent_bytes, 0), _reserve(s, incoming, earliest_ps, size_bytes, 0)
    )
    alone_ps = max(_alone_ps(s, outgoing, sent_bytes), _alone_ps(s, incoming, size_bytes))
    return max(end_ps, s.run.now_ps + int(alone_ps * unready_share)) + incoming.latency_ps
