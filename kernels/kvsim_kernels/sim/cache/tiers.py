"""The chain of tiers below a rank's own pools: a store in DRAM, a disk, or one above the other.

A *store* is a key-value store that one or more ranks share. A *tier* is one rank's way to a store, and names the
tier below it. Schedulers name the first tier, and use four operations:

- `match` finds what can be read, block by block from any level.
- `touch` counts blocks as used in the first store. Those below are renewed only by what is read from them.
- `write` puts blocks into the first store, and what is new there into all below. `send_writes` then times them.
- `gather` finds which blocks of a hit have to come from below, and `send_gathered` and `read` time a hit.

A block takes its room at once, but a *mark* hides it from readers until its write ends. Until then it pins that
room, and its source in the level above. A store whose room is all pinned drops what it is offered.
"""

from kvsim_kernels.jit import Record, Table, kernel
from kvsim_kernels.sim import links
from kvsim_kernels.sim.cache import stores
from kvsim_kernels.sim.cache.backlog import Backlogs, add_hold, pinned
from kvsim_kernels.sim.cache.extents import index, lengthen, new_extent
from kvsim_kernels.sim.cache.policy import Rule
from kvsim_kernels.sim.cache.search import (
    cached_run,
    first_missing,
    first_present,
    last_cached,
    missing_run,
    oldest_copy,
)
from kvsim_kernels.sim.cache.stores import Store, Stores
from kvsim_kernels.sim.links import Links
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.paths import key_before, segment, segment_before
from kvsim_kernels.sim.positions import positions_in, token_end, window_start
from kvsim_kernels.sim.state import NEVER, Group, Rank

_VIEW_NAMESPACES = 2**10  # more than any role has cache groups


class Tier(Record):
    store: int
    below: int  # the next tier, or NIL
    read_route: int
    write_route: int
    first_mark_namespace: int  # of its store, laid out as the store's own
    writing: int  # the backlog of what is on its way into its store
    lending: int  # and of the store's room that transfers to and from the level below pin
    source: int  # the backlog that its writes pin in the level above; NIL if that is the GPU
    delay_ps: int  # before a write begins
    queue_bytes: int  # the most that can be on its way
    is_disk: bool
    staged: bool  # a read goes to the store above first
    promotes: bool  # and stays there
    write_renews: bool
    evicts: bool  # to make room for a write
    whole_batches: bool  # a write, or a staged read, that does not fit whole fails whole
    # What has been put in since it was last sent.
    written_marks: int
    written_bytes: int
    promoted_marks: int


class Tiers(Stores, Backlogs, Links):
    tiers: Table[Tier]


@kernel
def _swept(s: Tiers, tier: Tier) -> Store:
    store = s.stores[tier.store]
    if store.sweep_ps <= s.run.now_ps:
        stores.sweep(s, store)
    return store


@kernel
def store_of(s: Tiers, tier_id: int) -> Store:
    """As it is now, after any eviction by the clock."""
    return _swept(s, s.tiers[tier_id])


@kernel
def _group(s: Tiers, store: Store, group_id: int) -> Group:
    return s.groups[store.first_group + group_id % store.groups]


@kernel
def view_of(tier_id: int, with_lower: bool) -> int:
    """Namespaces for `readable_run` and `last_readable` that show what a tier can serve, alone or with those below."""
    return -(2 * tier_id + with_lower) * _VIEW_NAMESPACES


@kernel
def _blocks_under(
    s: Tiers, store: Store, group_id: int, group: Group, slot: int, segment_id: int, start: int, end: int
) -> int:
    """Where those of one group's blocks [start, end) end that lie under a segment's key."""
    if group_id == 0:
        return stores.keyed_blocks(s, store, slot, segment_id, start, end)[1]
    return min(end, positions_in(group, segment(s, slot, segment_id).end))


@kernel
def _own_run(s: Tiers, tier: Tier, group_id: int, group: Group, slot: int, start: int, end: int) -> int:
    store = _swept(s, tier)
    pinned(s, s.backlogs[tier.writing])
    segment_id = segment_before(s, slot, token_end(group, start))
    while start < end:
        key = segment(s, slot, segment_id).key
        stop = _blocks_under(s, store, group_id, group, slot, segment_id, start, end)
        if stop > start:
            held = first_missing(s, store.first_namespace + group_id, key, start, stop)
            if held > start:
                start = first_present(s, tier.first_mark_namespace + group_id, key, start, held)
            if start < stop:
                return start
        segment_id += 1
    return end


@kernel
def _own_last(s: Tiers, tier: Tier, group_id: int, group: Group, slot: int, start: int, end: int) -> int:
    pinned(s, s.backlogs[tier.writing])
    while end > start:
        end = last_cached(s, _swept(s, tier).first_namespace + group_id, group, slot, start, end)
        if end > start:
            key = key_before(s, slot, token_end(group, end - 1))
            mark = oldest_copy(s, tier.first_mark_namespace + group_id, key, end - 1, end)[0]
            if mark == NIL:
                return end
            end = s.extents[mark].start
    return start


@kernel
def readable_run(s: Tiers, namespace: int, group: Group, slot: int, start: int, end: int) -> int:
    """As `cached_run`, which it is for any namespace but a view's."""
    if namespace >= 0:
        return cached_run(s, namespace, group, slot, start, end)
    first_id, with_lower = -(namespace // _VIEW_NAMESPACES) // 2, namespace // _VIEW_NAMESPACES % 2 == 1
    tier_id, stuck_id = first_id, NIL  # the tier that last got anywhere, and so lacks the next block
    while start < end and tier_id != stuck_id:
        reached = _own_run(s, s.tiers[tier_id], namespace % _VIEW_NAMESPACES, group, slot, start, end)
        if reached > start or stuck_id == NIL:
            start, stuck_id = reached, tier_id
        tier_id = s.tiers[tier_id].below if with_lower and s.tiers[tier_id].below != NIL else first_id
    return min(start, end)


@kernel
def last_readable(s: Tiers, namespace: int, group: Group, slot: int, start: int, end: int) -> int:
    """As `last_cached`, which it is for any namespace but a view's."""
    if namespace >= 0:
        return last_cached(s, namespace, group, slot, start, end)
    tier_id, with_lower = -(namespace // _VIEW_NAMESPACES) // 2, namespace // _VIEW_NAMESPACES % 2 == 1
    while tier_id != NIL:
        start = _own_last(s, s.tiers[tier_id], namespace % _VIEW_NAMESPACES, group, slot, start, end)
        tier_id = s.tiers[tier_id].below if with_lower else NIL
    return start


@kernel
def match(s: Tiers, tier_id: int, with_lower: bool, slot: int, start: int, end: int) -> int:
    """The first of a request's attention blocks in [start, end) that cannot be read, or `end`. It changes nothing.

    Which windows and states a hit needs is the scheduler's rule. It looks for them through `view_of`.
    """
    return readable_run(s, view_of(tier_id, with_lower), _group(s, store_of(s, tier_id), 0), slot, start, end)


@kernel
def room_bytes(s: Tiers, tier_id: int) -> int:
    """How much a store can take now, by evicting all that no transfer pins."""
    tier, store = s.tiers[tier_id], store_of(s, tier_id)
    writing_bytes = pinned(s, s.backlogs[tier.writing])
    pinned_bytes = writing_bytes + pinned(s, s.backlogs[tier.lending])
    taken_bytes = pinned_bytes if tier.evicts else store.used_bytes
    return max(0, min(store.high_bytes - taken_bytes, tier.queue_bytes - writing_bytes))


@kernel
def missing_bytes(s: Tiers, tier_id: int, slot: int, start: int, end: int) -> int:
    """The room that a store needs for what it lacks of a request's attention blocks between two token positions."""
    store = store_of(s, tier_id)
    group, blocks = _group(s, store, 0), 0
    for segment_id in range(segment_before(s, slot, start + 1), segment_before(s, slot, end) + 1):
        key = segment(s, slot, segment_id).key
        low, high = stores.keyed_blocks(s, store, slot, segment_id, start // group.span, end // group.span)
        while low < high:
            low, stop = missing_run(s, store.first_namespace, key, low, high)
            blocks, low = blocks + stop - low, stop
    return blocks * group.store_bytes


@kernel
def _insert(s: Tiers, tier_id: int, group_id: int, key: int, start: int, end: int, slot: int) -> int:
    """As `stores.insert`, within the room that transfers leave."""
    store = store_of(s, tier_id)
    end = min(end, start + room_bytes(s, tier_id) // _group(s, store, group_id).store_bytes)
    return (
        stores.insert(s, store, store.first_namespace + group_id, key, start, end, slot)
        if end > start
        else start
    )


@kernel
def _mark(s: Tiers, tier: Tier, group_id: int, key: int, start: int, end: int, following: int) -> int:
    """Add to a list of marks that end together, and return its head."""
    namespace, last = tier.first_mark_namespace + group_id, s.extents[following]
    if last.end == start and last.key == key and last.namespace == namespace:
        lengthen(s, following, end)
        return following
    mark = new_extent(s, NIL, namespace, key, start, end)
    s.extents[mark].next = following
    index(s, mark)
    return mark


@kernel
def _write_run(s: Tiers, tier_id: int, group_id: int, key: int, start: int, end: int, slot: int) -> int:
    """Put a run of missing blocks into one store, and into its tier's batch. Returns where that had to end."""
    tier, group = s.tiers[tier_id], _group(s, store_of(s, tier_id), group_id)
    stop = _insert(s, tier_id, group_id, key, start, end, slot)
    if stop > start:
        size_bytes = (stop - start) * group.store_bytes
        tier.written_marks = _mark(s, tier, group_id, key, start, stop, tier.written_marks)
        tier.written_bytes += size_bytes
        s.backlogs[tier.writing].amount += size_bytes
        links.add_to_batch(s.routes[tier.write_route], (stop - start) * group.block_bytes, size_bytes)
    if tier.is_disk:
        s.run.disk_dropped_bytes += (end - stop) * group.store_bytes
    return stop


@kernel
def _write_below(s: Tiers, tier_id: int, group_id: int, key: int, start: int, end: int) -> None:
    """Write to a tier and all below it."""
    while tier_id != NIL:
        store = store_of(s, tier_id)
        namespace = store.first_namespace + group_id
        in_turn = s.tiers[tier_id].write_renews and store.appends_head_first  # each chunk is renewed or put
        if s.tiers[tier_id].write_renews and not in_turn:
            stores.renew(s, store, namespace, key, start, end)
        stores.offer(s, store, namespace, key, start, end)
        stop = start
        while stop < end:
            low, high = stores.next_wanted(s, store, namespace, key, stop, end)
            if in_turn:
                stores.renew_in_order(s, store, namespace, key, stop, low, False)
            stop = _write_run(s, tier_id, group_id, key, low, high, NIL) if low < end else low
            if stop == low:
                break
        tier_id = s.tiers[tier_id].below


@kernel
def _next_wanted(s: Tiers, tier_id: int, group_id: int, key: int, start: int, end: int) -> tuple[int, int]:
    """As `stores.next_wanted`. Mooncake has one index, so what its disk has and does not promote counts as there."""
    store, below_id = store_of(s, tier_id), s.tiers[tier_id].below
    low, high = stores.next_wanted(s, store, store.first_namespace + group_id, key, start, end)
    while low < end and below_id != NIL and not (s.tiers[below_id].promotes or s.tiers[below_id].staged):
        namespace = store_of(s, below_id).first_namespace + group_id
        low, stop = missing_run(s, namespace, key, low, high)
        if low < high:
            return low, stop
        low, high = stores.next_wanted(s, store, store.first_namespace + group_id, key, high, end)
    return low, high


@kernel
def _put(s: Tiers, tier_id: int, group_id: int, key: int, start: int, end: int, slot: int) -> None:
    store = store_of(s, tier_id)
    if s.tiers[tier_id].write_renews:
        stores.renew(s, store, store.first_namespace + group_id, key, start, end)
    if store.appends_head_first:  # each level is offered all of it
        _write_below(s, s.tiers[tier_id].below, group_id, key, start, end)
    start, stop = _next_wanted(s, tier_id, group_id, key, start, end)
    while start < end:
        stop = _write_run(s, tier_id, group_id, key, start, stop, slot)
        if stop == start:
            return
        if not store.appends_head_first:
            _write_below(s, s.tiers[tier_id].below, group_id, key, start, stop)
        start, stop = _next_wanted(s, tier_id, group_id, key, stop, end) if stop < end else (end, end)


@kernel
def _visit_path(s: Tiers, tier_id: int, slot: int, start: int, end: int, writes: bool) -> None:
    """Write, or else renew, a request's attention blocks between two token positions, in whole chunks."""
    store = store_of(s, tier_id)
    span = s.groups[store.first_group].span
    end -= end % store.chunk
    start -= start % store.chunk
    if end <= start:
        return
    tier = s.tiers[tier_id]
    if writes and tier.whole_batches and missing_bytes(s, tier_id, slot, start, end) > room_bytes(s, tier_id):
        return
    tail_first = store.tail_first and not (writes and store.appends_head_first)
    if writes:
        stores.offer_path(s, store, slot, start, end)
    if writes and store.appends_head_first:  # it copies all that it is offered before it sees what it has
        chunk_bytes = store.chunk // span * _group(s, store, 0).store_bytes
        end = min(end, start + room_bytes(s, tier_id) // chunk_bytes * store.chunk)
        stores.make_room(s, store, (end - start) // store.chunk * chunk_bytes)
    first, last = segment_before(s, slot, start + 1), segment_before(s, slot, end)
    for step in range(last - first + 1):
        segment_id = last - step if tail_first else first + step
        part = segment(s, slot, segment_id)
        low, high = stores.keyed_blocks(s, store, slot, segment_id, start // span, end // span)
        if writes:
            _put(s, tier_id, 0, part.key, low, high, slot)
        else:
            stores.renew(s, store, store.first_namespace, part.key, low, high)


@kernel
def touch(s: Tiers, tier_id: int, group_id: int, key: int, start: int, end: int) -> None:
    """Count one group's blocks [start, end) of a chain as used."""
    store = store_of(s, tier_id)
    stores.renew(s, store, store.first_namespace + group_id, key, start, end)


@kernel
def touch_path(s: Tiers, tier_id: int, slot: int, start: int, end: int) -> None:
    """As `touch`, for a request's attention blocks between two token positions."""
    _visit_path(s, tier_id, slot, start, end, False)


@kernel
def _bytes_at_once(s: Tiers, tier_id: int) -> int:
    """How much a chain takes in the same way whether it is offered in one piece or in many."""
    most_bytes = NEVER
    while tier_id != NIL:
        tier, store = s.tiers[tier_id], store_of(s, tier_id)
        if store.offers != NIL or s.policies[s.pools[store.written_pool].policy].rule == Rule.ADAPTIVE:
            return 0
        if tier.write_renews or (store.tail_first and not store.appends_head_first):
            return 0
        most_bytes = min(most_bytes, room_bytes(s, tier_id), store.high_bytes - store.used_bytes)
        tier_id = tier.below
    return most_bytes


@kernel
def write(s: Tiers, tier_id: int, group_id: int, key: int, start: int, end: int) -> None:
    """Write one group's positions [start, end) of a chain, where they are missing. Each packed window is an offer."""
    store = store_of(s, tier_id)
    group = _group(s, store, group_id)
    while start < end:
        stop = end
        if group.period > 0:
            reach = start + min(end, _bytes_at_once(s, tier_id) // group.store_bytes)
            stop = min(end, window_start(group, max(reach, start + group.kept)))
        stores.offer(s, store, store.first_namespace + group_id, key, start, stop)
        _put(s, tier_id, group_id, key, start, stop, NIL)
        start = stop


@kernel
def write_path(s: Tiers, tier_id: int, slot: int, start: int, end: int) -> None:
    """As `write`, for a request's attention blocks between two token positions."""
    _visit_path(s, tier_id, slot, start, end, True)


@kernel
def send_writes(s: Tiers, tier_id: int, after_ps: int) -> None:
    """Start all that has been written to a chain. No level has it before `after_ps`, or before the one above."""
    while tier_id != NIL:
        tier = s.tiers[tier_id]
        tier_id = tier.below
        if tier.written_bytes == 0:
            continue
        route, writing = s.routes[tier.write_route], s.backlogs[tier.writing]
        if route.gpu_bytes > 0:  # or else a step has waited for it
            after_ps = max(after_ps, links.send(s, route))
        after_ps += tier.delay_ps
        writing.amount -= tier.written_bytes
        add_hold(s, writing, after_ps, tier.written_bytes, tier.written_marks)
        if tier.source != NIL:
            add_hold(s, s.backlogs[tier.source], after_ps, tier.written_bytes, NIL)
        if tier.is_disk:
            s.run.disk_written_bytes += tier.written_bytes
        else:
            s.run.store_written_bytes += tier.written_bytes
        tier.written_bytes, tier.written_marks = 0, NIL


@kernel
def _gather_run(s: Tiers, first_id: int, group_id: int, key: int, start: int, end: int) -> int:
    """Take the start of a run that the first store lacks from the nearest tier that has it. Returns its end."""
    first, tier_id = s.tiers[first_id], s.tiers[first_id].below
    while tier_id != NIL:
        tier, store = s.tiers[tier_id], store_of(s, tier_id)
        namespace, group = store.first_namespace + group_id, _group(s, store, group_id)
        stop = first_missing(s, namespace, key, start, end)
        if stop > start:
            blocks = stop - start
            links.add_to_batch(
                s.routes[tier.read_route], blocks * group.block_bytes, blocks * group.store_bytes
            )
            stores.renew(s, store, namespace, key, start, stop)
            kept = _insert(s, first_id, group_id, key, start, stop, NIL) if tier.promotes else start
            if kept > start:
                first.promoted_marks = _mark(s, first, group_id, key, start, kept, first.promoted_marks)
            return stop
        end, tier_id = first_present(s, namespace, key, start, end), tier.below
    return end


@kernel
def gather(s: Tiers, tier_id: int, slot: int, group_id: int, group: Group, start: int, end: int) -> int:
    """Batch the reads of one group's blocks [start, end) of a hit that the first store lacks. Returns their number."""
    namespace = store_of(s, tier_id).first_namespace + group_id
    blocks, segment_id = 0, segment_before(s, slot, token_end(group, start))
    while start < end:
        part = segment(s, slot, segment_id)
        high = _blocks_under(s, store_of(s, tier_id), group_id, group, slot, segment_id, start, end)
        while start < high:
            start, missing_end = missing_run(s, namespace, part.key, start, high)
            if start < high:
                stop = _gather_run(s, tier_id, group_id, part.key, start, missing_end)
                blocks, start = blocks + stop - start, stop
        segment_id += 1
    return blocks


@kernel
def gather_all(s: Tiers, tier_id: int, slot: int, start: int, end: int) -> None:
    """As `gather` for attention blocks [start, end), which the next tier has. It reads those of the first store too.

    Mirrors LMCache's `StorageManager.batched_get`.
    """
    first, below = s.tiers[tier_id], s.tiers[s.tiers[tier_id].below]
    store, lower = store_of(s, tier_id), store_of(s, first.below)
    group = _group(s, store, 0)
    links.add_to_batch(
        s.routes[below.read_route], (end - start) * group.block_bytes, (end - start) * group.store_bytes
    )
    stores.make_room(s, store, (end - start) * group.store_bytes * below.promotes)
    for segment_id in range(
        segment_before(s, slot, start * group.span + 1), segment_before(s, slot, end * group.span) + 1
    ):
        key = segment(s, slot, segment_id).key
        low, high = stores.keyed_blocks(s, store, slot, segment_id, start, end)
        stores.renew_in_order(s, lower, lower.first_namespace, key, low, high, False)
        while low < high and below.promotes:
            low, stop = missing_run(s, store.first_namespace, key, low, high)
            kept = _insert(s, tier_id, 0, key, low, stop, NIL)
            if kept > low:
                first.promoted_marks = _mark(s, first, 0, key, low, kept, first.promoted_marks)
            low = stop


@kernel
def _send_read(s: Tiers, tier: Tier, rank: Rank, blocking: bool) -> int:
    route = s.routes[tier.read_route]
    if tier.is_disk:
        s.run.disk_read_bytes += route.stored_bytes
    else:
        s.run.store_read_bytes += route.gpu_bytes * s.roles[rank.role].gpus_per_rank
    return s.run.now_ps + links.send_blocking(s, route, rank) if blocking else links.send(s, route)


@kernel
def send_gathered(s: Tiers, tier_id: int, rank: Rank, blocking: bool) -> tuple[int, int]:
    """Start the gathered reads. Returns when their last byte has passed, and their size on each GPU.

    What another request is promoting is not read twice, but lies ahead on the same links.
    """
    first, end_ps, gpu_bytes, stored_bytes = s.tiers[tier_id], s.run.now_ps, 0, 0
    tier_id = first.below
    while tier_id != NIL:
        tier = s.tiers[tier_id]
        gpu_bytes += s.routes[tier.read_route].gpu_bytes
        stored_bytes += s.routes[tier.read_route].stored_bytes * (tier.staged or tier.promotes)
        end_ps, tier_id = max(end_ps, _send_read(s, tier, rank, blocking)), tier.below
    if stored_bytes > 0:
        add_hold(s, s.backlogs[first.lending], end_ps, stored_bytes, NIL)
    if first.promoted_marks != NIL:
        add_hold(s, s.backlogs[first.writing], end_ps, 0, first.promoted_marks)
        first.promoted_marks = NIL
    return end_ps, gpu_bytes


@kernel
def stored_size(s: Tiers, tier_id: int, gpu_bytes: int) -> int:
    group = _group(s, store_of(s, tier_id), 0)
    return round(gpu_bytes * (group.store_bytes / group.block_bytes))


@kernel
def read(s: Tiers, tier_id: int, rank: Rank, gpu_bytes: int, blocking: bool) -> int:
    """Bring `gpu_bytes` from the first store to each of a rank's GPUs, and return when the last has passed."""
    if gpu_bytes <= 0:
        return s.run.now_ps
    tier = s.tiers[tier_id]
    links.add_to_batch(s.routes[tier.read_route], gpu_bytes, stored_size(s, tier_id, gpu_bytes))
    return _send_read(s, tier, rank, blocking)


@kernel
def latency_ps(s: Tiers, tier_id: int, with_lower: bool) -> int:
    """Of a read from a tier, or from it and those below at once."""
    longest_ps = 0
    while tier_id != NIL:
        longest_ps = max(longest_ps, s.routes[s.tiers[tier_id].read_route].latency_ps)
        tier_id = s.tiers[tier_id].below if with_lower else NIL
    return longest_ps
