"""The host pool's eager mode: each cached block is copied in the step after it was computed or hit."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.pool import allocate, free
from kvsim_kernels.sim.cache.search import first_present, older_copy, oldest_copy
from kvsim_kernels.sim.lists import NIL, LinkedList
from kvsim_kernels.sim.paged.block_tables import piece_at
from kvsim_kernels.sim.paged.hashes import prompt_checkpoint
from kvsim_kernels.sim.paged.host import (
    add_copy,
    charge_output,
    copy_block,
    host_gap,
    refresh_host,
    start_copy,
)
from kvsim_kernels.sim.paged.state import BlockTable, PagedState, block_table
from kvsim_kernels.sim.paths import copy_path, segment, segment_before
from kvsim_kernels.sim.positions import position_of, positions_in, token_end, window_start
from kvsim_kernels.sim.requests import new_request, num_tokens
from kvsim_kernels.sim.state import Group, GroupKind


@kernel
def _copy_held(
    s: PagedState, rank: int, table: BlockTable, copies: LinkedList, end: int, room: int, pinned: bool
) -> int:
    """Copy the blocks that a table holds up to `end`, within `room` host blocks. Returns the room left."""
    range_id = table.tail
    while range_id != table.head and s.block_ranges[s.block_ranges[range_id].previous].end > table.stored:
        range_id = s.block_ranges[range_id].previous
    while range_id != NIL and max(table.stored, s.block_ranges[range_id].start) < min(
        end, s.block_ranges[range_id].end
    ):
        held = s.block_ranges[range_id]
        start, stop = host_gap(s, rank, held.extent, max(table.stored, held.start), min(end, held.end))
        if start < stop:
            if room == 0:
                table.stored = start
                break
            piece = piece_at(s, held.extent, start)
            stop = min(stop, s.extents[piece].end)
            if not s.extents[piece].copying:
                stop = min(stop, start + room)
                room -= stop - start
                start_copy(s, rank, copies, piece, start, stop, pinned)
        table.stored = stop
        if stop == held.end:
            range_id = held.next
    return room


@kernel
def _copy_checkpoints(
    s: PagedState, slot: int, group_id: int, copies: LinkedList, group: Group, end: int, room: int
) -> int:
    """The same for window blocks or states that the request has released: the GPU is searched for them."""
    rank, table = s.requests[slot].rank, block_table(s, slot, group_id)
    namespace = s.paged_schedulers[rank].gpu_namespace + group_id
    while table.stored < end and room > 0:
        part = segment(s, slot, segment_before(s, slot, token_end(group, table.stored)))
        stop = min(end, positions_in(group, part.end))
        start = first_present(s, namespace, part.key, table.stored, stop)
        if start < stop:
            source, _ = oldest_copy(s, namespace, part.key, start, start + 1)
            stop = min(stop, s.extents[source].end)
            if group.period > 0:  # each window comes from the oldest copy of its first block
                older = older_copy(s, source, start)[1]
                stop = (
                    min(stop, window_start(group, max(older, start + group.kept))) if older < stop else stop
                )
            start, stop = host_gap(s, rank, source, start, stop)
            if start < stop and not s.extents[source].copying:
                stop = min(stop, start + room)
                room -= stop - start
                start_copy(s, rank, copies, source, start, stop, True)
        table.stored = stop
    return room


@kernel
def copy_states(s: PagedState, slot: int) -> None:
    """A host pool that also stores a request's last step takes each state in the step that caches it."""
    rank = s.requests[slot].rank
    role, copied = s.ranks[rank].role, False
    if s.paged_rules[role].state_span == 0 or not s.paged_rules[role].host_stores_last_step:
        return
    for group_id in range(1, s.roles[role].groups):
        table = block_table(s, slot, group_id)
        if table.moved_state != NIL:
            copied |= copy_block(s, rank, s.copying[rank], table.moved_state, table.moved_state)
            table.moved_state = NIL
        range_id = table.head
        while range_id != NIL:
            state = s.block_ranges[range_id].extent
            if s.block_ranges[range_id].offered and state != NIL:
                copied |= copy_block(s, rank, s.copying[rank], state, state)
            s.block_ranges[range_id].offered, range_id = False, s.block_ranges[range_id].next
    if copied:
        s.paged_requests[slot].copies_step = s.paged_schedulers[rank].passes


@kernel
def copy_computed(s: PagedState, slot: int, copies: LinkedList, pinned: bool) -> bool:
    """Start to copy what a request has computed, and the host lacks. True if there was anything.

    Mirrors `SimpleCPUOffloadScheduler._prepare_eager_store_specs`.
    """
    request = s.requests[slot]
    role_id = s.ranks[request.rank].role
    role, rules = s.roles[role_id], s.paged_rules[role_id]
    host = s.pools[s.paged_schedulers[request.rank].host_pool]
    free(host, s.paged_requests[slot].host_reserved)
    s.paged_requests[slot].host_reserved = 0
    tokens = request.computed
    if rules.alignment == rules.scheduler_block or not rules.host_stores_last_step:
        tokens -= tokens % rules.scheduler_block
    end = min(tokens // s.groups[role.first_group].span, block_table(s, slot, 0).num_cached)
    room = _copy_held(s, request.rank, block_table(s, slot, 0), copies, end, host.free, pinned)
    for group_id in range(1, role.groups):
        group = s.groups[role.first_group + group_id]
        if group.cached and group.kind == GroupKind.WINDOW:
            table = block_table(s, slot, group_id)
            end = position_of(group, min(tokens // group.span, table.num_cached))
            released = min(end, position_of(group, table.first))
            room = _copy_checkpoints(s, slot, group_id, copies, group, released, room)
            room = _copy_held(s, request.rank, table, copies, end, room, True)
            if room > 0:
                table.stored = max(table.stored, end)
        elif group.cached and not rules.host_stores_last_step:
            room = _copy_checkpoints(s, slot, group_id, copies, s.points, tokens, room)
    blocks = host.free - room
    # Only now: the search above has to see the blocks that these copies evict.
    allocate(s, host, blocks)
    return blocks > 0


@kernel
def copy_deferred(s: PagedState, slot: int) -> None:
    """Copy the output for which a request that ends, or is preempted, has only reserved host blocks."""
    rank = s.requests[slot].rank
    if s.paged_requests[slot].host_reserved > 0 and copy_computed(s, slot, s.copying[rank], False):
        s.paged_requests[slot].copies_step = s.paged_schedulers[rank].passes


@kernel
def _copy_prompt_tail(s: PagedState, slot: int) -> bool:
    """Copy the partial attention block if the host lacks its hash, even if it has the full block's."""
    request = s.requests[slot]
    role = s.ranks[request.rank].role
    rules, span = s.paged_rules[role], s.groups[s.roles[role].first_group].span
    tail = prompt_checkpoint(rules, request.prompt, rules.alignment)
    if tail % span == 0:
        return False
    range_id = block_table(s, slot, 0).tail
    while range_id != NIL and s.block_ranges[range_id].start > tail // span:
        range_id = s.block_ranges[range_id].previous
    if range_id == NIL:
        return False
    source = hashed = s.block_ranges[range_id].extent
    if s.extents[source].namespace == s.paged_schedulers[request.rank].gpu_namespace:
        hashed = s.extents[source].alias
    return hashed != NIL and copy_block(s, request.rank, s.finishing[request.rank], source, hashed)


@kernel
def copy_at_finish(s: PagedState, slot: int) -> None:
    """Copy what is left of a finished request, and refresh its host prefix once its last copy has ended.

    Mirrors `SimpleCPUOffloadScheduler.request_finished`.
    """
    request = s.requests[slot]
    rank = request.rank
    scheduler, rules = s.paged_schedulers[rank], s.paged_rules[s.ranks[rank].role]
    copy_deferred(s, slot)
    charge_output(s, slot)
    left = False
    if rules.host_stores_last_step:
        left = copy_computed(s, slot, s.finishing[rank], True)
        left |= _copy_prompt_tail(s, slot)
    is_copying = left or s.paged_requests[slot].copies_step == scheduler.passes or s.late[rank].head != NIL
    if rules.host_refresh_on_hit and is_copying:
        remains = new_request(s, request.row, request.ticket, request.conversation)
        copy_path(s, slot, remains)
        s.requests[remains].generated = request.generated
        add_copy(s, s.finishing[rank] if left else s.copying[rank], NIL, NIL, remains)
    else:
        refresh_host(s, rank, slot, num_tokens(request))
