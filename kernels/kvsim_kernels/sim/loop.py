"""The event loop."""

from enum import IntEnum

from kvsim_kernels.jit import entry, kernel
from kvsim_kernels.sim import disagg, engines, events, links, workers
from kvsim_kernels.sim.cache.foresight import note_send
from kvsim_kernels.sim.drivers.driver import driver_fire, driver_next_ps, driver_window_ps
from kvsim_kernels.sim.events import Kind
from kvsim_kernels.sim.history import Topic, begin_play, prefetch_history, remembered_prefix
from kvsim_kernels.sim.paths import lay_path
from kvsim_kernels.sim.radix.fetch import end_read
from kvsim_kernels.sim.requests import close, new_request, pass_front_end
from kvsim_kernels.sim.routers import Routing, route
from kvsim_kernels.sim.state import HORIZON_PS, NEVER, Status
from kvsim_kernels.sim.timeline import Timeline, measure, sample_until


class Sim(Routing, Timeline):
    pass


class PagedSim(Sim):
    unused = ("kvsim_kernels.sim.radix",)


class RadixSim(Sim):
    unused = ("kvsim_kernels.sim.paged",)


class Stop(IntEnum):
    """Why the loop has come back to Python."""

    FINISHED = 0
    PAUSED = 1
    ROWS_FULL = 2
    SAMPLES_FULL = 3
    PAST_HORIZON = 4


@kernel
def _send(s: Sim) -> None:
    send, row_id = s.send, s.run.rows
    s.run.rows += 1
    row = s.rows[row_id]
    row.sent_ps, row.source, row.lane, row.play = s.run.now_ps, send.source, send.lane, send.play
    row.prompt_tokens, row.output_tokens, row.warmup = send.prompt_tokens, send.output_tokens, send.warmup
    if s.lanes[send.lane].play != send.play:
        begin_play(s, s.lanes[send.lane], send.play)
    if not send.warmup and not s.run.measuring:
        s.run.measuring = True
        links.restart_busy_times(s)
        measure(s, s.window_totals[0], s.run.now_ps)
        for rank in range(len(s.ranks)):
            s.ranks[rank].peak_usage = 0.0
    note_send(s, send)
    slot = new_request(s, row_id, send.ticket, send.conversation)
    lay_path(s, slot, send, s.roles[0].lookahead)
    prefetch_history(s, slot)
    arrival_ps = pass_front_end(s, 0, send.prompt_tokens) + round(s.costs[0].front_end)
    events.post(s, arrival_ps, Kind.ARRIVAL, slot, 0)


@kernel
def _arrive(s: Sim, slot: int) -> None:
    request = s.requests[slot]
    last_role = len(s.roles) - 1
    if request.prompt + request.output > s.run.max_context:
        close(s, slot, Status.OVER_CONTEXT)
        return
    for role in range(last_role + 1):
        if not engines.fits(s, role, request.prompt, request.output if role == last_role else 1):
            close(s, slot, Status.OVER_POOL)
            return
    route(s, 0, slot)
    s.rows[request.row].rank = request.rank
    if s.roles[0].ranks > 1:
        _, last_rank = remembered_prefix(s, Topic.COMPUTED, slot, 0)
        if last_rank >= 0 and last_rank != request.rank:
            gpu, host = engines.cached_prefix(s, last_rank, slot)
            request.elsewhere = gpu + host
    if last_role > 0:
        request.output = 1
    if last_role > 0 and s.roles[0].streams_transfer:
        disagg.open_decode_phase(s, slot)
    else:
        workers.enqueue(s, slot)


@kernel
def _handle(s: Sim, kind: int) -> None:
    subject, epoch = events.pop(s)
    if kind == Kind.STEP_END:
        if epoch == s.workers[subject].epoch:
            workers.end_step(s, subject)
            if min(events.next_event(s)[0], s.run.timer_ps) > s.run.now_ps:
                workers.start_step(s, subject)  # nothing else happens at this instant
            else:
                workers.wake(s, subject)
    elif kind == Kind.STEP_START:
        workers.start_step(s, subject)
    elif kind == Kind.ARRIVAL:
        _arrive(s, subject)
    elif kind == Kind.WAKE:
        workers.wake(s, subject)
    elif kind == Kind.READ_END:
        end_read(s, subject)
    elif kind == Kind.HAND_OVER:
        disagg.hand_over(s, subject)
    else:
        disagg.end_transfer(s, subject)


@kernel
def _advance(s: Sim, max_events: int) -> int:
    s.run.timer_ps = driver_next_ps(s)
    for _ in range(max_events):
        event_ps, kind = events.next_event(s)
        timer_ps = s.run.timer_ps
        now_ps = min(event_ps, timer_ps)
        if now_ps == NEVER or now_ps > driver_window_ps(s)[1]:
            measure(s, s.window_totals[1], s.run.now_ps)
            return Stop.FINISHED.value
        if now_ps > HORIZON_PS:
            return Stop.PAST_HORIZON.value
        if s.run.rows == len(s.rows):
            return Stop.ROWS_FULL.value
        if not sample_until(s, now_ps):
            return Stop.SAMPLES_FULL.value
        s.run.now_ps = now_ps
        s.run.event_count += 1
        if timer_ps < event_ps or (timer_ps == event_ps and kind >= Kind.ARRIVAL):
            if driver_fire(s, now_ps):
                _send(s)
            s.run.timer_ps = driver_next_ps(s)
        else:
            _handle(s, kind)
    return Stop.PAUSED.value


@entry
def advance(s: Sim, max_events: int) -> int:
    """Run until the end, or for `max_events` events, and return a `Stop`."""
    return _advance(s, max_events)
