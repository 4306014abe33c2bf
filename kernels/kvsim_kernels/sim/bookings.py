"""The load that a router has booked on each rank: its requests in flight, and their tokens."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.history import Notes, Topic, find_note
from kvsim_kernels.sim.paths import common_prefix
from kvsim_kernels.sim.state import NIL, Rank


@kernel
def unshared_tokens(s: Notes, rank: Rank, slot: int) -> int:
    """The tokens of a prompt that none of the rank's listed requests has."""
    shared, other = 0, rank.first_listed
    while other != NIL:
        shared = max(shared, common_prefix(s, slot, other))
        other = s.requests[other].next_listed
    return s.requests[slot].prompt - shared


@kernel
def book(s: Notes, slot: int, listed: bool) -> None:
    """The tokens of `listed` requests count once, however many of them share a prefix."""
    request = s.requests[slot]
    rank = s.ranks[request.rank]
    rank.active_requests += 1
    rank.active_tokens += unshared_tokens(s, rank, slot)
    rank.queued_prefill += request.routed_prefill
    if listed:
        request.next_listed, rank.first_listed = rank.first_listed, slot


@kernel
def unbook(s: Notes, slot: int) -> None:
    request = s.requests[slot]
    rank = s.ranks[request.rank]
    if rank.first_listed == slot:
        rank.first_listed = request.next_listed
    elif rank.first_listed != NIL:
        before = s.requests[rank.first_listed]
        while before.next_listed != slot:
            before = s.requests[before.next_listed]
        before.next_listed = request.next_listed
    rank.active_requests -= 1
    rank.active_tokens -= unshared_tokens(s, rank, slot)
    rank.queued_prefill -= request.routed_prefill
    if request.holds_binding:
        binding = find_note(s, Topic.BOUND + rank.role, request.conversation)
        if binding != NIL:
            s.notes[binding].time_ps = s.run.now_ps
