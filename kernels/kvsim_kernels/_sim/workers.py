"""Starting, cutting short and ending a worker's steps."""

from kvsim_kernels._jit import kernel
from kvsim_kernels._sim import engines
from kvsim_kernels._sim.engines import Engines
from kvsim_kernels._sim.events import Kind, post
from kvsim_kernels._sim.queues import push_back
from kvsim_kernels._sim.step_time import (
    clear_step,
    clock_terms,
    close_jump,
    jump_ps,
    steps_to_reach,
    time_steps,
)


@kernel
def _post_end(s: Engines, at: int) -> None:
    worker = s.workers[at]
    worker.epoch += 1
    post(s, worker.started_ps + jump_ps(worker, worker.steps), Kind.STEP_END, at, worker.epoch)


@kernel
def wake(s: Engines, at: int) -> None:
    """Something has changed, so the worker schedules anew: at once, or when its current step ends."""
    worker = s.workers[at]
    if not worker.busy:
        if not worker.start_pending:
            worker.start_pending = True
            post(s, s.run.now_ps, Kind.STEP_START, at, 0)
    elif worker.steps > 1:
        steps = steps_to_reach(worker, s.run.now_ps)
        if steps < worker.steps:
            worker.steps = steps
            _post_end(s, at)


@kernel
def enqueue(s: Engines, slot: int) -> None:
    """Hand a request to the rank that it was routed to."""
    rank = s.requests[slot].rank
    engines.accept(s, slot)
    push_back(s, s.waiting[rank], slot)
    clock_terms(s, slot, False, -1)
    wake(s, s.ranks[rank].worker)


@kernel
def start_step(s: Engines, at: int) -> None:
    worker = s.workers[at]
    worker.start_pending = False
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        clear_step(s.ranks[rank])
    steps = engines.schedule(s, at)
    if steps == 0:
        worker.step = 0
        return
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        s.ranks[rank].peak_usage = max(s.ranks[rank].peak_usage, engines.usage(s, rank))
    time_steps(s, at, steps)
    worker.busy, worker.started_ps = True, s.run.now_ps
    _post_end(s, at)


@kernel
def end_step(s: Engines, at: int) -> None:
    worker = s.workers[at]
    close_jump(s, at)
    engines.complete(s, at, worker.steps)
    worker.step += worker.steps
