"""SimpleCPUOffload's eager mode: each keyed block is copied in the step after it was computed or hit."""

from kvsim_kernels._jit import kernel
from kvsim_kernels._sim.extents import first_present, oldest_copy
from kvsim_kernels._sim.paths import copy_path, segment, segment_before
from kvsim_kernels._sim.pool import take
from kvsim_kernels._sim.requests import new_request
from kvsim_kernels._sim.state import NIL, GroupKind
from kvsim_kernels._sim.vllm.copies import add_copy, copy_block, host_gap, start_copy
from kvsim_kernels._sim.vllm.holds import piece_at
from kvsim_kernels._sim.vllm.host import refresh_host
from kvsim_kernels._sim.vllm.state import Copies, VllmState, holding, length


@kernel
def _copy_attention(s: VllmState, slot: int, copies: Copies, end: int, room: int, pinned: bool) -> int:
    """Copy the request's own attention blocks up to `end`, within `room` host blocks. Returns the room left."""
    rank, table = s.requests[slot].rank, holding(s, slot, 0)
    at = table.tail
    while at != NIL and s.holds[at].start > table.stored:
        at = s.holds[at].previous
    while at != NIL and table.stored < end:
        hold = s.holds[at]
        start, stop = host_gap(s, rank, hold.extent, table.stored, min(end, hold.end))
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
    """The same for window blocks or states, which the request may have released: the GPU is searched for them."""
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
def copy_computed(s: VllmState, slot: int, copies: Copies, pinned: bool) -> bool:
    """Start to copy what a request has computed, and the host lacks. True if there was anything."""
    request = s.requests[slot]
    role_at = s.ranks[request.rank].role
    role, rules = s.roles[role_at], s.rules[role_at]
    host = s.pools[s.vllm_engines[request.rank].host_pool]
    tokens = request.computed
    if rules.alignment == rules.scheduler_block or not rules.host_stores_last_step:
        tokens -= tokens % rules.scheduler_block
    end = min(tokens // s.groups[role.first_group].span, holding(s, slot, 0).keyed)
    room = _copy_attention(s, slot, copies, end, host.free, pinned)
    for at in range(1, role.groups):
        group = s.groups[role.first_group + at]
        if group.cached and group.kind == GroupKind.WINDOW:
            end = min(tokens // group.span, holding(s, slot, at).keyed)
            room = _copy_checkpoints(s, slot, at, copies, group.span, end, room)
        elif group.cached and not rules.host_stores_last_step:
            room = _copy_checkpoints(s, slot, at, copies, 1, tokens, room)
    blocks = host.free - room
    # Only now: the search above has to see the blocks that these copies evict.
    take(s, host, blocks)
    return blocks > 0


@kernel
def copy_at_finish(s: VllmState, slot: int) -> None:
    """Copy what is left of a finished request, and refresh its host prefix once its last copy has ended."""
    request = s.requests[slot]
    rank = request.rank
    engine, rules = s.vllm_engines[rank], s.rules[s.ranks[rank].role]
    left = False
    if rules.host_stores_last_step:
        left = copy_computed(s, slot, s.finishing[rank], True)
        last = holding(s, slot, 0).tail
        if last != NIL and s.extents[s.holds[last].extent].shelf != engine.gpu_shelf:
            left = copy_block(s, rank, s.finishing[rank], s.holds[last].extent) or left
    if rules.host_refresh_on_hit and (left or s.paged[slot].copies_step == engine.passes):
        remains = new_request(s, request.row, request.ticket, request.conversation)
        copy_path(s, slot, remains)
        s.requests[remains].generated = request.generated
        add_copy(s, s.finishing[rank] if left else s.copying[rank], NIL, NIL, remains)
    else:
        refresh_host(s, rank, slot, length(request))
