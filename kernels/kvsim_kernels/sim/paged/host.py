"""A rank's own host pool, as in vLLM's SimpleCPUOffload: what its eager and lazy modes share.

The copies that a step starts cross the link as one batch, and end with the first step by whose end it has passed.
Until then the source stays pinned, and the target cannot be hit, so a backlog leaves no room to admit requests.
Both are then released in the order in which they were copied: ascending from a block table, and in eviction order
from the free queue.

An eager copy of output takes its time on the link when its request ends, which keeps jumps exact.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import links, lists
from kvsim_kernels.sim.cache.extents import add_alias, index, new_extent
from kvsim_kernels.sim.cache.pool import Order, allocate, open_front, pin, split_range, unpin, unpin_run
from kvsim_kernels.sim.cache.search import missing_run
from kvsim_kernels.sim.lists import NIL, LinkedList
from kvsim_kernels.sim.paged.block_tables import release_below
from kvsim_kernels.sim.paged.lookup import joint_hit, pin_hit
from kvsim_kernels.sim.paged.state import BlockTable, HostMode, PagedState
from kvsim_kernels.sim.paths import ENDLESS
from kvsim_kernels.sim.requests import free_request, num_tokens

SCRATCH = 0  # no request has this slot, so its list of host hits is free for passing use


@kernel
def add_copy(s: PagedState, copies: LinkedList, source: int, target: int, slot: int) -> None:
    copy_id = lists.new_row(s.copies, s.free_copies)
    copy = s.copies[copy_id]
    copy.source, copy.target, copy.slot = source, target, slot
    lists.push_back(s.copies, copies, copy_id)


@kernel
def host_gap(s: PagedState, rank: int, source: int, start: int, end: int) -> tuple[int, int]:
    """The first stretch of a GPU extent's [start, end) that the host lacks. It is empty if there is none."""
    scheduler, extent = s.paged_schedulers[rank], s.extents[source]
    namespace = extent.namespace - scheduler.gpu_namespace + scheduler.host_namespace
    return missing_run(s, namespace, extent.key, start, end)


@kernel
def start_copy(
    s: PagedState, rank: int, copies: LinkedList, source: int, start: int, end: int, pinned: bool
) -> None:
    """The caller takes the host blocks afterwards. A source whose holder outlasts the copy need not be pinned."""
    scheduler, extent, role = s.paged_schedulers[rank], s.extents[source], s.roles[s.ranks[rank].role]
    offset = extent.namespace - scheduler.gpu_namespace
    target = new_extent(s, scheduler.host_pool, scheduler.host_namespace + offset, extent.key, start, end)
    s.extents[target].tail_first = (
        s.paged_rules[s.ranks[rank].role].host_mode == HostMode.LAZY and extent.tail_first
    )
    group = s.groups[role.first_group + offset % role.groups]
    s.ranks[rank].host_written += (end - start) * group.block_bytes
    if pinned or extent.alias != NIL:
        source = split_range(s, source, start, end)
        pin(s, source)
        s.extents[source].copying = True
    else:
        source = NIL
    add_copy(s, copies, source, target, NIL)


@kernel
def copy_block(s: PagedState, rank: int, copies: LinkedList, source: int, hashed: int) -> bool:
    """Copy a one-block extent at once, unless the host is getting it, is pinned full, or has the hash of `hashed`."""
    extent, key, host = s.extents[source], s.extents[hashed], s.pools[s.paged_schedulers[rank].host_pool]
    if extent.copying or host.free == 0 or host_gap(s, rank, hashed, key.start, key.end)[0] == key.end:
        return False
    allocate(s, host, 1)
    start_copy(s, rank, copies, source, extent.start, extent.end, True)
    return True


@kernel
def _end_copy(s: PagedState, rank: int, source: int, target: int, to_front: bool) -> None:
    scheduler, copied = s.paged_schedulers[rank], s.extents[target]
    blocks = copied.end - copied.start
    order = Order.TAIL_FIRST.value if copied.tail_first else Order.HEAD_FIRST.value
    index(s, target)
    if source != NIL:
        if s.extents[source].alias != NIL:
            alias = s.extents[s.extents[source].alias]
            add_alias(
                s,
                target,
                alias.namespace - scheduler.gpu_namespace + scheduler.host_namespace,
                alias.key,
                alias.end,
            )
        extent_id = source
        s.extents[extent_id].copying = False
        while s.extents[extent_id].end - s.extents[source].start < blocks:
            extent_id = s.extents[extent_id].above
            s.extents[extent_id].copying = False
        unpin_run(s, source, blocks, order + Order.FRONT * to_front)
    unpin(s, target, order)


@kernel
def pin_host_hit(
    s: PagedState, rank: int, slot: int, table: BlockTable, base: int, limit: int
) -> tuple[int, int]:
    """Look up the host from `base` on, and pin what it has. Returns the ends of the hit and of attention KV.

    Mirrors `SimpleCPUOffloadScheduler.get_num_new_matched_tokens`.
    """
    role, namespace = s.ranks[rank].role, s.paged_schedulers[rank].host_namespace
    rules = s.paged_rules[role]
    alignment = rules.scheduler_block if rules.host_mode == HostMode.LAZY else rules.alignment
    hit, attention = joint_hit(s, role, namespace, slot, base, limit, alignment)
    for group_id in range(s.roles[role].groups):
        pin_hit(s, table, role, group_id, namespace, slot, base, hit, False)
    return hit, attention


@kernel
def release_host_hit(s: PagedState, rank: int, table: BlockTable) -> None:
    if table.head != NIL:
        order = (
            Order.TAIL_FIRST if s.paged_rules[s.ranks[rank].role].host_evicts_tail_first else Order.HEAD_FIRST
        )
        release_below(s, s.pools[s.paged_schedulers[rank].host_pool], table, ENDLESS, order)


@kernel
def refresh_host(s: PagedState, rank: int, slot: int, limit: int) -> None:
    """Move the host's copy of a prefix, as far as it could be hit, to the back of the queue.

    Mirrors `SimpleCPUOffloadScheduler._requeue_cpu_prefix`.
    """
    rules = s.paged_rules[s.ranks[rank].role]
    if rules.host_mode == HostMode.EAGER and rules.host_refresh_on_hit:
        pin_host_hit(s, rank, slot, s.host_hits[SCRATCH], 0, limit)
        release_host_hit(s, rank, s.host_hits[SCRATCH])


@kernel
def end_loads(s: PagedState, rank: int) -> None:
    slot = s.waiting_for_kv[rank].head
    while slot != NIL:
        if s.paged_requests[slot].loading and s.requests[slot].ready_ps <= s.run.now_ps:
            s.paged_requests[slot].loading = False
            release_host_hit(s, rank, s.host_hits[slot])
        slot = s.requests[slot].next


@kernel
def set_aside(s: PagedState, slot: int, written_before: int) -> None:
    """Keep what a decoding request has just begun to copy off the link, until `charge_output`."""
    rank = s.requests[slot].rank
    s.paged_requests[slot].output_bytes += s.ranks[rank].host_written - written_before
    s.paged_schedulers[rank].sent_bytes += s.ranks[rank].host_written - written_before


@kernel
def charge_output(s: PagedState, slot: int) -> None:
    s.paged_schedulers[s.requests[slot].rank].sent_bytes -= s.paged_requests[slot].output_bytes


@kernel
def send_copies(s: PagedState, rank_id: int) -> None:
    rank, scheduler = s.ranks[rank_id], s.paged_schedulers[rank_id]
    if rank.host_written > scheduler.sent_bytes:
        links.add_to_batch(s.routes[rank.host_write_route], rank.host_written - scheduler.sent_bytes, 0)
        scheduler.sent_bytes, rank.copies_end_ps = (
            rank.host_written,
            links.send(s, s.routes[rank.host_write_route]),
        )
        scheduler.awaits_ps = max(scheduler.awaits_ps, rank.copies_end_ps)


@kernel
def has_due_copies(s: PagedState, rank: int) -> bool:
    """Whether a step that ended now would end any copy, or find that it is late."""
    late = s.late[rank].head
    return s.copying[rank].head != NIL or (late != NIL and s.copies[late].end_ps <= s.run.now_ps)


@kernel
def _sort_copies(s: PagedState, rank: int) -> bool:
    """Leave in `copying` those that have ended, the oldest first. True if that is all of this step's.

    One whose source is not pinned is of output, and ends with its step.
    """
    copies, late = s.copying[rank], s.late[rank]
    end_ps = s.routes[s.ranks[rank].host_write_route].end_ps
    copy_id = copies.head if end_ps > s.run.now_ps else NIL
    while copy_id != NIL:
        copy, following = s.copies[copy_id], s.copies[copy_id].next
        if copy.source != NIL or copy.slot != NIL:
            copy.end_ps = end_ps
            lists.remove(s.copies, copies, copy_id)
            lists.push_back(s.copies, late, copy_id)
        copy_id = following
    previous = NIL
    while late.head != NIL and s.copies[late.head].end_ps <= s.run.now_ps:
        copy_id = late.head
        lists.remove(s.copies, late, copy_id)
        lists.insert_after(s.copies, copies, previous, copy_id)
        previous = copy_id
    return end_ps <= s.run.now_ps


@kernel
def _end_due_copies(s: PagedState, rank: int) -> None:
    copies, scheduler, rules = s.copying[rank], s.paged_schedulers[rank], s.paged_rules[s.ranks[rank].role]
    cursor_follows, scheduler.cursor_copied = _sort_copies(s, rank) and scheduler.cursor_copied, False
    to_front = rules.host_mode == HostMode.LAZY and rules.lazy_scans_from_front
    if to_front and copies.head != NIL:
        open_front(s, scheduler.gpu_pool)
    copy_id = copies.head
    while copy_id != NIL:
        if s.copies[copy_id].slot == NIL:
            _end_copy(s, rank, s.copies[copy_id].source, s.copies[copy_id].target, to_front)
        copy_id = s.copies[copy_id].next
    while copies.head != NIL:
        copy_id = copies.head
        slot = s.copies[copy_id].slot
        if slot != NIL:
            refresh_host(s, rank, slot, num_tokens(s.requests[slot]))
            free_request(s, slot)
        lists.remove(s.copies, copies, copy_id)
        lists.free_row(s.copies, s.free_copies, copy_id)
    if cursor_follows:
        s.pools[scheduler.gpu_pool].cursor = s.pools[scheduler.gpu_pool].tail


@kernel
def end_copies(s: PagedState, rank: int) -> None:
    """Mirrors `SimpleCPUOffloadScheduler._process_store_completion`."""
    if has_due_copies(s, rank):
        _end_due_copies(s, rank)
