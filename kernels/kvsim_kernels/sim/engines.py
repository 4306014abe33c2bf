"""The operations through which the event loop sees an engine's scheduler, paged or radix.

A scheduler finds new requests at the back of its ranks' `waiting` queues, and reports their progress through the
functions of `requests.py`.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.arithmetic import round_down
from kvsim_kernels.sim.cache.review import review
from kvsim_kernels.sim.paged import lookup as paged_lookup
from kvsim_kernels.sim.paged import scheduler as paged
from kvsim_kernels.sim.paged.state import PagedState
from kvsim_kernels.sim.radix import scheduler as radix
from kvsim_kernels.sim.radix.evict import review_tree
from kvsim_kernels.sim.radix.nodes import review_checkpoints
from kvsim_kernels.sim.radix.state import RadixState
from kvsim_kernels.sim.state import SchedulerKind


class Engines(PagedState, RadixState):
    pass


@kernel
def _is_radix(s: Engines) -> bool:
    """All roles run the same scheduler."""
    return s.roles[0].scheduler == SchedulerKind.RADIX


@kernel
def accept(s: Engines, slot: int) -> None:
    """Reset the scheduler's own record of a request slot, before the request joins its rank's queue."""
    if s.policing.active:
        s.arrivals_to_review[s.requests[slot].rank] += 1
    if _is_radix(s):
        radix.accept(s, slot)
    else:
        paged.accept(s, slot)


@kernel
def fits(s: Engines, role: int, prompt: int, output: int) -> bool:
    """Whether an otherwise empty rank of this role could serve such a request."""
    if _is_radix(s):
        return radix.fits(s, role, prompt, output)
    return paged.fits(s, role, prompt, output)


@kernel
def _review_caches(s: Engines, worker: int) -> None:
    for rank in range(s.workers[worker].first_rank, s.workers[worker].first_rank + s.workers[worker].ranks):
        if s.arrivals_to_review[rank] > 0:
            s.arrivals_to_review[rank] = 0
            if _is_radix(s):
                review_tree(s, rank)
                review_checkpoints(s, rank)
            review(s, rank)


@kernel
def schedule(s: Engines, worker: int) -> int:
    """Plan one step on all the worker's ranks, whose step fields have been cleared.

    Returns how many such steps may run back to back, the last of which may finish requests, or 0 to go idle
    until the next arrival or wake-up. A step with no tokens takes no time, and one with any prefill or host
    stall runs singly. `worker.step` counts the steps before this one, from 0 after each idle spell.
    """
    if s.policing.active:
        _review_caches(s, worker)
    if _is_radix(s):
        return radix.schedule(s, worker)
    return paged.schedule(s, worker)


@kernel
def complete(s: Engines, worker: int, steps: int) -> None:
    """End the planned step after `steps` runs of it, which may be fewer than `schedule` allowed."""
    if _is_radix(s):
        radix.complete(s, worker, steps)
    else:
        paged.complete(s, worker, steps)


@kernel
def cached_prefix(s: Engines, rank: int, slot: int) -> tuple[int, int]:
    """The tokens of a prompt whose attention KV a rank has on the GPU, and on the host beyond those.

    It changes nothing, and the request need not be on that rank.
    """
    if _is_radix(s):
        return radix.cached_prefix(s, rank, slot)
    return paged_lookup.cached_prefix(s, rank, slot)


@kernel
def most_cached(s: Engines, role: int, slot: int, tokens: int) -> int:
    """The most that `cached_prefix` can find on a rank that has been sent only `tokens` of the prompt."""
    if _is_radix(s):
        return round_down(tokens, s.radix_rules[role].page)
    return round_down(min(tokens, s.requests[slot].prompt - 1), s.groups[s.roles[role].first_group].span)


@kernel
def release_prefill(s: Engines, slot: int) -> None:
    """Release the blocks of a prefill phase whose transfer has ended."""
    if _is_radix(s):
        radix.release_prefill(s, slot)
    else:
        paged.release_prefill(s, slot)


@kernel
def usage(s: Engines, rank: int) -> float:
    """The share of the GPU pool that requests hold. Idle cached blocks count as free."""
    if _is_radix(s):
        return radix.usage(s, rank)
    return paged.usage(s, rank)


@kernel
def host_usage(s: Engines, rank: int) -> float:
    """The share of the rank's own host pool that holds data."""
    if _is_radix(s):
        return radix.host_usage(s, rank)
    return paged.host_usage(s, rank)
