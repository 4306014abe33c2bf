"""How long it takes to move KV: host loads, write-back, reads from a tier, and P/D transfers.

Sizes are bytes on one GPU, and each rank has its own links. A copy is timed in one of three ways:

- Queued. It waits its turn on the link, and only its request waits for it. The link is first come, first served,
  so the end is known at once and no event is ever re-timed.
- Overlapped. It runs beside a step, which lasts at least as long.
- Blocking. The step, and so the whole batch, waits for it.

Writes take no time unless they block. Each function says what it does with the link's latency.
"""

from kvsim_kernels.jit import Record, Table, kernel
from kvsim_kernels.sim.state import Core, Rank


class Link(Record):
    byte_ps: float
    latency_ps: int
    free_ps: int  # when all that is queued on it has passed
    batch_bytes: int  # of the copies that the step being planned sends together


class Links(Core):
    links: Table[Link]  # link 0 takes no time, and stands for one that is not there


@kernel
def _duration_ps(link: Link, size_bytes: float) -> int:
    return round(size_bytes * link.byte_ps)


@kernel
def _reserve(link: Link, earliest_ps: int, busy_ps: int) -> int:
    """Occupy the link as soon as it is free, and return when that ends."""
    link.free_ps = max(link.free_ps, earliest_ps) + busy_ps
    return link.free_ps


@kernel
def queue_read(link: Link, now_ps: int, size_bytes: int) -> int:
    """Returns when the data has arrived. The latency comes after the link is free again."""
    return _reserve(link, now_ps, _duration_ps(link, size_bytes)) + link.latency_ps


@kernel
def add_to_batch(link: Link, size_bytes: int) -> None:
    """`queue_batch` or `block_on_batch` times the copy, once the step is planned."""
    link.batch_bytes += size_bytes


@kernel
def queue_batch(link: Link, now_ps: int) -> int:
    """Returns when the whole batch has arrived. It pays the latency once, and occupies the link meanwhile."""
    size_bytes, link.batch_bytes = link.batch_bytes, 0
    return _reserve(link, now_ps, link.latency_ps + _duration_ps(link, size_bytes))


@kernel
def overlap_with_step(link: Link, rank: Rank, size_bytes: int) -> None:
    """The loads of one step follow each other, and pay the latency once."""
    rank.stall_ps = max(rank.stall_ps, link.latency_ps) + _duration_ps(link, size_bytes)


@kernel
def block_step(link: Link, rank: Rank, size_bytes: int) -> None:
    """It pays no latency."""
    rank.blocked_ps += _duration_ps(link, size_bytes)


@kernel
def add_blocking_read(link: Link, rank: Rank, size_bytes: int) -> None:
    """Each such read pays the latency. Its bytes join the batch."""
    add_to_batch(link, size_bytes)
    rank.blocked_ps += link.latency_ps


@kernel
def block_on_batch(link: Link, rank: Rank) -> None:
    block_step(link, rank, link.batch_bytes)
    link.batch_bytes = 0


@kernel
def queue_transfer(
    s: Links, sender: Rank, receiver: Rank, size_bytes: int, earliest_ps: int, unready_share: float
) -> int:
    """Returns when each of the receiver's GPUs has `size_bytes`. The latency comes after both links are free again.

    The sender's GPUs share what all the receiver's GPUs read. The transfer may have begun at `earliest_ps`, before
    now, but for `unready_share` of it, which has only just been computed.
    """
    outgoing, incoming = s.links[sender.transfer_link], s.links[receiver.transfer_link]
    total_bytes = size_bytes * s.roles[receiver.role].gpus_per_rank
    send_ps = _duration_ps(outgoing, total_bytes / s.roles[sender.role].gpus_per_rank)
    receive_ps = _duration_ps(incoming, size_bytes)
    s.run.transferred_bytes += total_bytes
    end_ps = max(_reserve(outgoing, earliest_ps, send_ps), _reserve(incoming, earliest_ps, receive_ps))
    return max(end_ps, s.run.now_ps + int(max(send_ps, receive_ps) * unready_share)) + incoming.latency_ps
