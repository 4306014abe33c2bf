"""The operations through which the event loop sees an engine.

An engine finds new requests at the back of its ranks' `waiting` queues, and reports their progress through
the functions of `requests.py`.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.paged import lookup as vllm_lookup
from kvsim_kernels.sim.paged import scheduler as vllm_scheduler
from kvsim_kernels.sim.paged import steps as vllm_steps
from kvsim_kernels.sim.paged.state import VllmState
from kvsim_kernels.sim.radix import scheduler as sglang
from kvsim_kernels.sim.radix.state import SglangState
from kvsim_kernels.sim.state import Engine


class Engines(VllmState, SglangState):
    pass


@kernel
def _is_sglang(s: Engines) -> bool:
    """All roles run the same engine."""
    return s.roles[0].engine == Engine.SGLANG


@kernel
def accept(s: Engines, slot: int) -> None:
    """Reset the engine's own record of a request slot, before the request joins its rank's queue."""
    if _is_sglang(s):
        sglang.accept(s, slot)
    else:
        vllm_scheduler.accept(s, slot)


@kernel
def fits(s: Engines, role: int, prompt: int, output: int) -> bool:
    """Whether an otherwise empty rank of this role could serve such a request."""
    if _is_sglang(s):
        return sglang.fits(s, role, prompt, output)
    return vllm_scheduler.fits(s, role, prompt, output)


@kernel
def schedule(s: Engines, worker: int) -> int:
    """Plan one step on all the worker's ranks, whose step fields have been cleared.

    Returns how many such steps may run back to back, the last of which may finish requests, or 0 to go idle
    until the next arrival or wake-up. A step with no tokens takes no time, and one with any prefill or host
    stall runs singly. `worker.step` counts the steps before this one, from 0 after each idle spell.
    """
    if _is_sglang(s):
        return sglang.schedule(s, worker)
    return vllm_scheduler.schedule(s, worker)


@kernel
def complete(s: Engines, worker: int, steps: int) -> None:
    """End the planned step after `steps` runs of it, which may be fewer than `schedule` allowed."""
    if _is_sglang(s):
        sglang.complete(s, worker, steps)
    else:
        vllm_steps.complete(s, worker, steps)


@kernel
def cached_prefix(s: Engines, rank: int, slot: int) -> tuple[int, int]:
    """The tokens of a prompt whose attention KV a rank has on the GPU, and on the host beyond those.

    It changes nothing, and the request need not be on that rank.
    """
    if _is_sglang(s):
        return sglang.cached_prefix(s, rank, slot)
    return vllm_lookup.cached_prefix(s, rank, slot)


@kernel
def release_prefill(s: Engines, slot: int) -> None:
    """Release the blocks of a prefill leg whose transfer has ended."""
    if _is_sglang(s):
        sglang.release_prefill(s, slot)
    else:
        vllm_steps.release_prefill(s, slot)


@kernel
def usage(s: Engines, rank: int) -> float:
    """The share of the GPU pool that requests hold. Idle cached blocks count as free."""
    if _is_sglang(s):
        return sglang.usage(s, rank)
    return vllm_steps.usage(s, rank)


@kernel
def host_usage(s: Engines, rank: int) -> float:
    """The share of the rank's own host tier that holds data."""
    if _is_sglang(s):
        return sglang.host_usage(s, rank)
    return vllm_steps.host_usage(s, rank)
