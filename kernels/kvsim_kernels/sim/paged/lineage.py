"""Following a conversation's chain of recurrent states, so that superseded ones are evicted first.

When turn k ends, the state of turn k - 1 stays as a fallback, and that of turn k - 2 jumps the eviction queue.
A fork is exempt, and so is a state from which a second request resumed. A state's extent carries its place in
the chain as its note.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.cache.pool import demote
from kvsim_kernels.sim.paged.block_tables import point_extent
from kvsim_kernels.sim.paged.state import VllmState
from kvsim_kernels.sim.state import NIL

UNTRACKED = 0
FALLBACK = -1
FIRST_TIP = 1  # a later tip's note is this plus the position of the state before it


@kernel
def _state(s: VllmState, shelf: int, slot: int, position: int) -> int:
    return point_extent(s, shelf, slot, position) if position > 0 else NIL


@kernel
def retire_states(s: VllmState, slot: int, group: int) -> None:
    """Record that a request has ended normally. Notes written to the NIL extent are never read."""
    paged, rank = s.paged[slot], s.requests[slot].rank
    shelf = s.vllm_engines[rank].gpu_shelf + group
    s.extents[_state(s, shelf, slot, paged.fork)].note = UNTRACKED
    if paged.newest_state in (0, paged.resumed_at, paged.fork):
        return
    tip = s.extents[_state(s, shelf, slot, paged.newest_state)]
    resumed = _state(s, shelf, slot, paged.resumed_at)
    note = s.extents[resumed].note if resumed != NIL else UNTRACKED
    if note in (UNTRACKED, FALLBACK):
        s.extents[resumed].note, tip.note = UNTRACKED, FIRST_TIP
        return
    s.extents[resumed].note, tip.note = FALLBACK, FIRST_TIP + paged.resumed_at
    stale = _state(s, shelf, slot, note - FIRST_TIP)
    if stale != NIL:
        if s.extents[stale].note not in (UNTRACKED, FIRST_TIP):
            demote(s, stale)
        s.extents[stale].note = UNTRACKED
