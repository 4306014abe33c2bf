"""SimpleCPUOffload's eager mode: each keyed block is copied in the step after it was computed or hit."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.extents import first_present, oldest_copy
from kvsim_kernels.sim.cache.pool import give_back, take
from kvsim_kernels.sim.paged.block_tables import piece_at
from kvsim_kernels.sim.paged.copies import add_copy, copy_block, host_gap, start_copy
from kvsim_kernels.sim.paged.hashes import prompt_checkpoint
from kvsim_kernels.sim.paged.host import refresh_host
from kvsim_kernels.sim.paged.state import Copies, Holding, VllmState, holding, length
from kvsim_kernels.sim.paths import copy_path, segment, segment_before
from kvsim_kernels.sim.requests import new_request
from kvsim_kernels.sim.state import NIL, GroupKind


@kernel
def _copy_held(
    s: VllmState, rank: int, table: Holding, copies: Copies, end: int, room: int, pinned: bool
) -> int:
    """Copy the blocks that a table holds up to `end`, within `room` host blocks. Returns the room left."""
    at = table.tail
    while at != table.head and s.holds[s.holds[at].previous].end > table.stored:
        at = s.holds[at].previous
    while at != NIL and max(table.stored, s.holds[at].start) < min(end, s.holds[at].end):
        hold = s.holds[at]
        start, stop = host_gap(s, rank, hold.extent, max(table.stored, hold.start), min(end, hold.end))
        if start < stop:
            if room == 0:
                table.stored = start
                break
            piece = piece_at(s, hold.extent, start)
            stop = min(stop, s.extents[piece].end)
            if not s.extents[piece].copying:
                stop = min(stop, start + room)
                room -= stop - start
                start_copy(s, rank, copies, piece, start, stop, pinned)
        table.stored = stop
        if stop == hold.end:
            at = hold.next
    return room


@kernel
def _copy_checkpoints(
    s: VllmState, slot: int, at: int, copies: Copies, span: int, end: int, room: int
) -> int:
    """The same for window blocks or states that the request has released: the GPU is searched for them."""
    rank, table = s.requests[slot].rank, holding(s, slot, at)
    shelf = s.vllm_engines[rank].gpu_shelf + at
    while table.stored < end and room > 0:
        part = segment(s, slot, segment_before(s, slot, (table.stored + 1) * span))
        stop = min(end, part.end // span)
        start = first_present(s, shelf, part.key, table.stored, stop)
        if start < stop:
            source, _ = oldest_copy(s, shelf, part.key, start, start + 1)
            start, stop = host_gap(s, rank, source, start, min(stop, s.extents[source].end))
            if start < stop and not s.extents[source].copying:
                stop = min(stop, start + room)
                room -= stop - start
                start_copy(s, rank, copies, source, start, stop, True)
        table.stored = stop
    return room


@kernel
def copy_states(s: VllmState, slot: int) -> None:
    """A tier that also stores a request's last step takes each state in the step that keys it."""
    rank = s.requests[slot].rank
    role, copied = s.ranks[rank].role, False
    if s.rules[role].state_span == 0 or not s.rules[role].host_stores_last_step:
        return
    for at in range(1, s.roles[role].groups):
        table = holding(s, slot, at)
        if table.moved_state != NIL:
            copied |= copy_block(s, rank, s.copying[rank], table.moved_state, table.moved_state)
            table.moved_state = NIL
        hold = table.head
        while hold != NIL:
            state = s.holds[hold].extent
            if s.holds[hold].offered and state != NIL:
                copied |= copy_block(s, rank, s.copying[rank], state, state)
            s.holds[hold].offered, hold = False, s.holds[hold].next
    if copied:
        s.paged[slot].copies_step = s.vllm_engines[rank].passes


@kernel
def copy_computed(s: VllmState, slot: int, copies: Copies, pinned: bool) -> bool:
    """Start to copy what a request has computed, and the host lacks. True if there was anything."""
    request = s.requests[slot]
    role_at = s.ranks[request.rank].role
    role, rules = s.roles[role_at], s.rules[role_at]
    host = s.pools[s.vllm_engines[request.rank].host_pool]
    give_back(host, s.paged[slot].host_reserved)
    s.paged[slot].host_reserved = 0
    tokens = request.computed
    if rules.alignment == rules.scheduler_block or not rules.host_stores_last_step:
        tokens -= tokens % rules.scheduler_block
    end = min(tokens // s.groups[role.first_group].span, holding(s, slot, 0).keyed)
    room = _copy_held(s, request.rank, holding(s, slot, 0), copies, end, host.free, pinned)
    for at in range(1, role.groups):
        group = s.groups[role.first_group + at]
        if group.cached and group.kind == GroupKind.WINDOW:
            table = holding(s, slot, at)
            end = min(tokens // group.span, table.keyed)
            room = _copy_checkpoints(s, slot, at, copies, group.span, min(end, table.first), room)
            room = _copy_held(s, request.rank, table, copies, end, room, True)
            if room > 0:
                table.stored = max(table.stored, end)
        elif group.cached and not rules.host_stores_last_step:
            room = _copy_checkpoints(s, slot, at, copies, 1, tokens, room)
    blocks = host.free - room
    # Only now: the search above has to see the blocks that these copies evict.
    take(s, host, blocks)
    return blocks > 0


@kernel
def copy_deferred(s: VllmState, slot: int) -> None:
    """Copy the output for which a request that ends, or is preempted, has only reserved host blocks."""
    rank = s.requests[slot].rank
    if s.paged[slot].host_reserved > 0 and copy_computed(s, slot, s.copying[rank], False):
        s.paged[slot].copies_step = s.vllm_engines[rank].passes


@kernel
def _copy_prompt_tail(s: VllmState, slot: int) -> bool:
    """Copy the attention block that is keyed part-way, if the host lacks that key, even if it has the full one."""
    request = s.requests[slot]
    role = s.ranks[request.rank].role
    rules, span = s.rules[role], s.groups[s.roles[role].first_group].span
    tail = prompt_checkpoint(rules, request.prompt, rules.alignment)
    if tail % span == 0:
        return False
    at = holding(s, slot, 0).tail
    while at != NIL and s.holds[at].start > tail // span:
        at = s.holds[at].previous
    if at == NIL:
        return False
    source = keyed = s.holds[at].extent
    if s.extents[source].shelf == s.vllm_engines[request.rank].gpu_shelf:
        keyed = s.extents[source].alias
    return keyed != NIL and copy_block(s, request.rank, s.finishing[request.rank], source, keyed)


@kernel
def copy_at_finish(s: VllmState, slot: int) -> None:
    """Copy what is left of a finished request, and refresh its host prefix once its last copy has ended."""
    request = s.requests[slot]
    rank = request.rank
    engine, rules = s.vllm_engines[rank], s.rules[s.ranks[rank].role]
    copy_deferred(s, slot)
    left = False
    if rules.host_stores_last_step:
        left = copy_computed(s, slot, s.finishing[rank], True)
        left |= _copy_prompt_tail(s, slot)
    if rules.host_refresh_on_hit and (left or s.paged[slot].copies_step == engine.passes):
        remains = new_request(s, request.row, request.ticket, request.conversation)
        copy_path(s, slot, remains)
        s.requests[remains].generated = request.generated
        add_copy(s, s.finishing[rank] if left else s.copying[rank], NIL, NIL, remains)
    else:
        refresh_host(s, rank, slot, length(request))
