"""Running the core: one deployment under one load."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvsim.simulation.room import Room, RowLimit
from kvsim.simulation.state import initial_state, state_class
from kvsim.simulation.user_policy import failure_of
from kvsim.spec import Deployment
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim.workload.replay.load import Load
from kvsim_kernels.jit import Table, compile_ahead
from kvsim_kernels.sim.cache.policy import PolicyFailed
from kvsim_kernels.sim.drivers.driver import driver_window_ps
from kvsim_kernels.sim.lists import OutOfRoom
from kvsim_kernels.sim.loop import Sim, Stop, advance
from kvsim_kernels.sim.state import HORIZON_PS, NEVER, PS_PER_S, RequestRecord
from kvsim_kernels.sim.step_time import TERMS

_EVENTS_PER_CALL = 20_000  # some milliseconds, so that progress gets its turn and a run can be stopped
_MOST_EVENTS_AT_ONCE = 20  # for each request, and for `_SPARE_REQUESTS` more
_SPARE_REQUESTS = 100_000


@dataclass(frozen=True, eq=False)
class Outcome:
    """Byte totals are over all GPUs, and, like `peak_kv_usage`, count from the first measured request."""

    rows: NDArray[Any]  # `RequestRecord` records, in send order
    window_s: tuple[float, float]  # the start of the measured window, and the end of the run
    host_read_bytes: int
    host_written_bytes: int
    store_read_bytes: int
    store_written_bytes: int
    disk_read_bytes: int
    disk_written_bytes: int
    disk_dropped_bytes: int  # that the disk had no room for
    transferred_bytes: int
    drive_bytes: int  # over which the disk's writes spread; 0 with no disk
    totals_s: float  # the time that those totals cover
    busy: dict[str, float]  # the share of it for which the busiest link of each kind carried anything
    peak_kv_usage: float
    timeline: NDArray[Any]  # `Sample` records
    row_terms: NDArray[np.float64] | None  # picoseconds by row, before and after the first token, and `Term`
    events: int
    extent_operations: int
    state: Sim = field(repr=False)


def _grow_rows(s: Sim) -> None:
    old = s.rows.array
    s.rows = Table(RequestRecord, min(2 * len(old), limits.MAX_RUN_REQUESTS + 1))
    s.rows.array[: len(old)] = old
    terms = np.zeros(len(s.row_terms) // len(old) * len(s.rows))
    terms[: len(s.row_terms)] = s.row_terms
    s.row_terms = terms


def _thin_samples(s: Sim) -> None:
    samples = s.samples.array.view(f"V{s.samples.array.itemsize}")  # whole, and not field by field
    kept = samples[::2].copy()
    samples[: len(kept)] = kept
    s.sampler.count = len(kept)
    s.sampler.interval_ps *= 2


def _progress(s: Sim, load: Load) -> float:
    start_ps, stop_ps = driver_window_ps(s)
    if start_ps == NEVER:
        return 0.0
    if stop_ps == NEVER:
        return min(1.0, s.run.rows / max(1, load.expected_requests))
    return min(1.0, max(0, s.run.now_ps - start_ps) / (stop_ps - start_ps))


def _run(s: Sim, load: Load, on_progress: Callable[[float], None] | None) -> None:
    since_ps, since_events, row_limit = 0, 0, RowLimit(load)
    while (stop := advance(s, _EVENTS_PER_CALL)) != Stop.FINISHED:
        if s.run.now_ps > since_ps:
            since_ps, since_events = s.run.now_ps, s.run.event_count
        elif s.run.event_count - since_events > _MOST_EVENTS_AT_ONCE * (s.run.rows + _SPARE_REQUESTS):
            raise RuntimeError("the simulated clock has stopped. This is a fault in kvsim; please report it.")
        row_limit.check(s)
        if stop == Stop.ROWS_FULL:
            _grow_rows(s)
        elif stop == Stop.SAMPLES_FULL:
            _thin_samples(s)
        elif stop == Stop.PAST_HORIZON:
            raise InputError(
                f"the run would last over {HORIZON_PS // PS_PER_S // 86_400} simulated days. "
                "Set workload.duration, or check the trace's times and the link bandwidths."
            )
        elif on_progress:
            on_progress(_progress(s, load))


def _drain(s: Sim, load: Load, on_progress: Callable[[float], None] | None) -> None:
    """Let the window's requests finish, so that the slowest count too. Byte totals stay those of the window."""
    totals = s.window_totals.array.copy()
    s.driver_window.stop_ps = HORIZON_PS
    _run(s, load, on_progress and (lambda _share: on_progress(1.0)))
    s.window_totals.array[:] = totals


def _outcome(s: Sim, deployment: Deployment) -> Outcome:
    before, after = s.window_totals.array
    rows = s.run.rows
    return Outcome(
        rows=s.rows.array[:rows],
        window_s=(min(driver_window_ps(s)[0], s.run.now_ps) / PS_PER_S, s.run.now_ps / PS_PER_S),
        **{name: int(after[name] - before[name]) for name in after.dtype.names if name.endswith("_bytes")},
        drive_bytes=sum(tier.disk.installed_bytes for tier in deployment.tiers if tier.disk),
        totals_s=int(after["time_ps"] - before["time_ps"]) / PS_PER_S,
        busy={name: float(after[name]) for name in after.dtype.names if name.endswith("_busy")},
        peak_kv_usage=float(s.ranks.array["peak_usage"].max()),
        timeline=s.samples.array[: s.sampler.count],
        row_terms=s.row_terms.reshape(-1, 2, TERMS)[:rows] if len(s.row_terms) else None,
        events=s.run.event_count,
        extent_operations=s.run.extent_operations,
        state=s,
    )


def expect_runs(deployment: Deployment) -> None:
    """If its simulator has not been compiled yet, have another core begin."""
    compile_ahead(advance, state_class(deployment), int)


def simulate(
    deployment: Deployment,
    load: Load,
    *,
    seed: int = 0,
    record_terms: bool = False,
    jumps: bool = True,
    on_progress: Callable[[float], None] | None = None,
) -> Outcome:
    """`seed` is the routers'. Without `jumps` every step runs singly. `on_progress` may raise to stop the run."""
    room = Room.first(load, sum(role.ranks for role in deployment.roles))
    while True:
        s = initial_state(deployment, load, seed, record_terms, jumps, room)
        try:
            _run(s, load, on_progress)
            if load.is_steady_rate:
                _drain(s, load, on_progress)
        except OutOfRoom:
            room = room.enlarged(s)
        except PolicyFailed:
            raise failure_of(deployment, s) from None
        else:
            return _outcome(s, deployment)
        del s  # before the next is made
