"""The chain of tiers below a rank's own pools, such as Mooncake's, LMCache's or the OffloadingConnector's.

A *store* is a key-value store that one or more ranks share. A *tier* is one rank's way to a store, and names the
tier below it. Schedulers use four operations. `match` and `read` act on one tier: the one with the longest hit
serves a request, and in a tie the nearest. `touch` and `write` act on a tier and all below it.

What is written can be read at once.
"""

from kvsim_kernels.jit import Record, Table, kernel
from kvsim_kernels.sim import links
from kvsim_kernels.sim.cache import stores
from kvsim_kernels.sim.cache.extents import (
    cached_run,
)
from kvsim_kernels.sim.cache.stores import Store, Stores
from kvsim_kernels.sim.links import Link, Links
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paths import segment, segment_before, segment_start
from kvsim_kernels.sim.state import Rank


class Tier(Record):
    store: int
    link: int  # between the store and the rank's GPUs
    below: int  # the next tier, or NIL


class Tiers(Stores, Links):
    tiers: Table[Tier]


@kernel
def store_of(s: Tiers, tier_id: int) -> Store:
    return s.stores[s.tiers[tier_id].store]


@kernel
def link_of(s: Tiers, tier_id: int) -> Link:
    return s.links[s.tiers[tier_id].link]


@kernel
def _put(s: Tiers, store: Store, namespace: int, key: int, start: int, end: int, slot: int) -> None:
    """Write the blocks of [start, end) that the store wants, as far as leases leave room."""
    start, stop = stores.next_wanted(s, store, namespace, key, start, end)
    while start < end:
        stop = stores.insert(s, store, namespace, key, start, stop, slot)
        if stop == start:
            return
        s.run.store_written_bytes += (stop - start) * stores.block_bytes(s, store, namespace)
        start, stop = stores.next_wanted(s, store, namespace, key, stop, end)


@kernel
def _visit_path(s: Tiers, store: Store, slot: int, start: int, end: int, writes: bool) -> None:
    """Write, or else renew, a request's attention blocks between two token positions, in whole chunks."""
    span = s.groups[store.first_group].span
    end -= end % store.chunk
    start -= start % store.chunk
    if end <= start:
        return
    if writes:
        stores.offer_path(s, store, slot, start, end)
    first, last = segment_before(s, slot, start + 1), segment_before(s, slot, end)
    for step in range(last - first + 1):
        segment_id = last - step if store.tail_first else first + step
        part = segment(s, slot, segment_id)
        low, high = max(start, segment_start(s, slot, segment_id)) // span, min(end, part.end) // span
        if writes:
            _put(s, store, store.first_namespace, part.key, low, high, slot)
        else:
            stores.renew(s, store, store.first_namespace, part.key, low, high)


@kernel
def match(s: Tiers, tier_id: int, slot: int, start: int, end: int) -> int:
    """The first of a request's attention blocks in [start, end) that a tier lacks, or `end`. It changes nothing.

    Which windows and states a hit needs is the scheduler's rule. It looks for them in the store's namespaces.
    """
    store = store_of(s, tier_id)
    return cached_run(s, store.first_namespace, s.groups[store.first_group].span, slot, start, end)


@kernel
def touch(s: Tiers, tier_id: int, group_id: int, key: int, start: int, end: int) -> None:
    """Count one group's blocks [start, end) of a chain as used, wherever they are."""
    while tier_id != NIL:
        store = store_of(s, tier_id)
        stores.renew(s, store, store.first_namespace + group_id, key, start, end)
        tier_id = s.tiers[tier_id].below


@kernel
def touch_path(s: Tiers, tier_id: int, slot: int, start: int, end: int) -> None:
    """As `touch`, for a request's attention blocks between two token positions."""
    while tier_id != NIL:
        _visit_path(s, store_of(s, tier_id), slot, start, end, False)
        tier_id = s.tiers[tier_id].below


@kernel
def read(s: Tiers, tier_id: int, rank: Rank, size_bytes: int, blocking: bool) -> int:
    """Bring `size_bytes` to each of a rank's GPUs, and return when its request can be scheduled.

    That is at once for a `blocking` read, since the step waits instead.
    """
    s.run.store_read_bytes += size_bytes * s.roles[rank.role].gpus_per_rank
    if blocking:
        links.add_blocking_read(link_of(s, tier_id), rank, size_bytes)
        return s.run.now_ps
    return links.queue_read(link_of(s, tier_id), s.run.now_ps, size_bytes)


@kernel
def write(s: Tiers, tier_id: int, group_id: int, key: int, start: int, end: int) -> int:
    """Write one group's blocks [start, end) of a chain, wherever they are missing.

    Returns the bytes that the first of the tiers took.
    """
    first_id, before_bytes, first_bytes = tier_id, s.run.store_written_bytes, 0
    while tier_id != NIL:
        store = store_of(s, tier_id)
        stores.offer(s, store, store.first_namespace + group_id, key, start, end)
        _put(s, store, store.first_namespace + group_id, key, start, end, NIL)
        if tier_id == first_id:
            first_bytes = s.run.store_written_bytes - before_bytes
        tier_id = s.tiers[tier_id].below
    return first_bytes


@kernel
def write_path(s: Tiers, tier_id: int, slot: int, start: int, end: int) -> int:
    """As `write`, for a request's attention blocks between two token positions."""
    first_id, before_bytes, first_bytes = tier_id, s.run.store_written_bytes, 0
    while tier_id != NIL:
        _visit_path(s, store_of(s, tier_id), slot, start, end, True)
        if tier_id == first_id:
            first_bytes = s.run.store_written_bytes - before_bytes
        tier_id = s.tiers[tier_id].below
    return first_bytes
