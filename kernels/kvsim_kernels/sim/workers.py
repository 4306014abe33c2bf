"""Starting, cutting short and ending a worker's steps."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim import engines, lists
from kvsim_kernels.sim.engines import Engines
from kvsim_kernels.sim.events import Kind, post, wake_at
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.step_time import (
    clear_step,
    clock_terms,
    close_jump,
    jump_ps,
    steps_to_reach,
    time_steps,
)


@kernel
def _post_end(s: Engines, worker_id: int) -> None:
    worker = s.workers[worker_id]
    worker.epoch += 1
    post(s, worker.started_ps + jump_ps(worker, worker.steps), Kind.STEP_END, worker_id, worker.epoch)


@kernel
def wake(s: Engines, worker_id: int) -> None:
    """Something has changed, so the worker schedules anew: at once, or when its current step ends."""
    worker = s.workers[worker_id]
    if not worker.busy:
        if not worker.start_pending:
            worker.start_pending = True
            post(s, s.run.now_ps, Kind.STEP_START, worker_id, 0)
    elif worker.steps > 1:
        steps = steps_to_reach(worker, s.run.now_ps)
        if steps < worker.steps:
            worker.steps = steps
            _post_end(s, worker_id)


@kernel
def _join_queue(s: Engines, slot: int) -> None:
    engines.accept(s, slot)
    lists.push_back(s.requests, s.waiting[s.requests[slot].rank], slot)


@kernel
def enqueue(s: Engines, slot: int) -> None:
    """Hand a request to the rank that it was routed to."""
    worker_id = s.ranks[s.requests[slot].rank].worker
    worker = s.workers[worker_id]
    if s.roles[worker.role].plans_ahead and (worker.busy or s.inboxes[worker_id].head != NIL):
        lists.push_back(s.requests, s.inboxes[worker_id], slot)
    else:
        _join_queue(s, slot)
    clock_terms(s, slot, False, -1)
    wake(s, worker_id)


@kernel
def _open_inbox(s: Engines, worker_id: int) -> None:
    inbox = s.inboxes[worker_id]
    while inbox.head != NIL:
        slot = inbox.head
        lists.remove(s.requests, inbox, slot)
        _join_queue(s, slot)


@kernel
def _report_usage(s: Engines, rank_id: int) -> None:
    """What the balancer knows changes only at steps that no jump can hide."""
    rank, usage = s.ranks[rank_id], engines.usage(s, rank_id)
    requests = s.running[rank_id].count + s.waiting_for_kv[rank_id].count
    if rank.prefill_tokens > 0 or requests != rank.reported_requests:
        rank.reported_usage, rank.reported_requests = usage, requests
    if s.workers[rank.worker].busy:
        rank.peak_usage = max(rank.peak_usage, usage)


@kernel
def start_step(s: Engines, worker_id: int) -> None:
    worker = s.workers[worker_id]
    worker.start_pending = False
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        clear_step(s.ranks[rank])
    steps = engines.schedule(s, worker_id)
    worker.busy = steps > 0
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        _report_usage(s, rank)
    if worker.busy:
        time_steps(s, worker_id, steps)
        worker.started_ps = s.run.now_ps
        _post_end(s, worker_id)
    else:
        worker.step = 0
    for rank in range(worker.first_rank, worker.first_rank + worker.ranks):
        if s.ranks[rank].copies_end_ps > s.run.now_ps + worker.first_step_ps * worker.busy:
            wake_at(s, worker_id, s.ranks[rank].copies_end_ps)
        s.ranks[rank].copies_end_ps = 0
    if s.inboxes[worker_id].head != NIL:
        _open_inbox(s, worker_id)
        wake(s, worker_id)


@kernel
def end_step(s: Engines, worker_id: int) -> None:
    worker = s.workers[worker_id]
    close_jump(s, worker_id)
    engines.complete(s, worker_id, worker.steps)
    worker.step += worker.steps
