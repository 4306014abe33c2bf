"""Starting, cutting short and ending a worker's steps."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import engines
from kvsim_kernels.sim.engines import Engines
from kvsim_kernels.sim.events import Kind, post
from kvsim_kernels.sim.queues import push_back, remove
from kvsim_kernels.sim.state import NIL
from kvsim_kernels.sim.step_time import (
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
def _join_queue(s: Engines, slot: int) -> None:
    engines.accept(s, slot)
    push_back(s, s.waiting[s.requests[slot].rank], slot)


@kernel
def enqueue(s: Engines, slot: int) -> None:
    """Hand a request to the rank that it was routed to."""
    at = s.ranks[s.requests[slot].rank].worker
    worker = s.workers[at]
    if s.roles[worker.role].plans_ahead and (worker.busy or s.inboxes[at].head != NIL):
        push_back(s, s.inboxes[at], slot)
    else:
        _join_queue(s, slot)
    clock_terms(s, slot, False, -1)
    wake(s, at)


@kernel
def _open_inbox(s: Engines, at: int) -> None:
    inbox = s.inboxes[at]
    while inbox.head != NIL:
        slot = inbox.head
        remove(s, inbox, slot)
        _join_queue(s, slot)


@kernel
def _report_usage(s: Engines, at: int) -> None:
    """What the balancer knows changes only at steps that no jump can hide."""
    rank, usage = s.ranks[at], engines.usage(s, at)
    requests = s.running[at].count + s.parked[at].count
    if rank.prefill_tokens > 0 or requests != rank.reported_requests:
        rank.reported_usage, rank.reported_requests = usage, requests
    if s.workers[rank.worker].busy:
        rank.peak_usage = max(rank.peak_usage, usage)


@kernel
def start_step(s: Engines, at: int) -> None:
    worker = s.workers[at]
    worker.start_pending = False
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        clear_step(s.ranks[rank])
    steps = engines.schedule(s, at)
    worker.busy = steps > 0
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        _report_usage(s, rank)
    if worker.busy:
        time_steps(s, at, steps)
        worker.started_ps = s.run.now_ps
        _post_end(s, at)
    else:
        worker.step = 0
    if s.inboxes[at].head != NIL:
        _open_inbox(s, at)
        wake(s, at)


@kernel
def end_step(s: Engines, at: int) -> None:
    worker = s.workers[at]
    close_jump(s, at)
    engines.complete(s, at, worker.steps)
    worker.step += worker.steps
