"""The state of the open-loop driver: a trace at its own timestamps, or lone requests at a rate."""

import numpy as np

from kvsim.spec import LoadSpec
from kvsim.trace.trace import Trace
from kvsim.util.errors import InputError
from kvsim.workload.replay.arrivals import arrival_random, arrival_times_us, arrivals_in, earlier_stages
from kvsim.workload.replay.drivers import GRACE_S
from kvsim.workload.replay.streams import stream_of_requests
from kvsim_kernels.jit import Table
from kvsim_kernels.sim.drivers.open_loop import NO_ARRIVAL, Arrival
from kvsim_kernels.sim.drivers.send import Window
from kvsim_kernels.sim.state import HORIZON_PS, NEVER, PS_PER_S

_PS_PER_US = PS_PER_S // 10**6


def open_loop_window(spec: LoadSpec) -> Window:
    start_ps = round((spec.lead_in_s or 0) * 1e6) * _PS_PER_US
    if spec.duration_s is None or (spec.rate and (spec.stages or not start_ps)):
        return Window(start_ps=start_ps, end_ps=NEVER, stop_ps=NEVER)
    end_ps = start_ps + round(spec.duration_s * PS_PER_S)
    if spec.rate:
        return Window(start_ps=start_ps, end_ps=NEVER, stop_ps=end_ps)
    return Window(start_ps=start_ps, end_ps=end_ps, stop_ps=end_ps + GRACE_S * PS_PER_S)


def arrivals_of(trace: Trace, spec: LoadSpec) -> Table[Arrival]:
    return _at_rate(trace, spec) if spec.rate else _at_timestamps(trace, spec)


def _at_timestamps(trace: Trace, spec: LoadSpec) -> Table[Arrival]:
    start_s, lead_in_s = trace._requests.start_s, spec.lead_in_s or 0.0
    order = np.argsort(start_s, kind="stable")
    if start_s.max() < lead_in_s:
        raise InputError(
            f"{trace.name}: its last request comes at {start_s.max():g} s, before workload.lead_in is over. "
            "Give a shorter lead-in, or none."
        )
    if spec.duration_s is not None:
        order = order[start_s[order] < lead_in_s + spec.duration_s]
        if not len(order):
            raise InputError(
                f"{trace.name}: its first request comes at {start_s.min():g} s, when workload.duration is over. "
                "Give a longer duration, or none."
            )
    elif start_s.max() * PS_PER_S >= HORIZON_PS:
        raise InputError(
            f"{trace.name} spans {start_s.max() / 86_400:,.0f} days, and a run can last "
            f"{HORIZON_PS // PS_PER_S // 86_400}. Set workload.duration, or check the unit of its timestamps."
        )
    arrivals = Table(Arrival, len(order))
    arrivals.array["source"] = order
    # Whole microseconds first, since a float cannot hold an hour to the picosecond.
    arrivals.array["time_ps"] = np.rint(start_s[order] * 1e6).astype(np.int64) * _PS_PER_US
    arrivals.array["warmup"] = start_s[order] < lead_in_s
    stream = stream_of_requests(trace)[order]
    by_stream = np.argsort(stream, kind="stable")
    follows = np.flatnonzero(np.diff(stream[by_stream]) == 0)
    arrivals.array["next_turn"] = NO_ARRIVAL
    arrivals.array["next_turn"][by_stream[follows]] = by_stream[follows + 1]
    arrivals.array["waits"][by_stream[follows + 1]] = True
    return arrivals


def _at_rate(trace: Trace, spec: LoadSpec) -> Table[Arrival]:
    """The requests keep their recorded order. When they run out, they come again with new content."""
    assert spec.rate and spec.duration_s and spec.lead_in_s is not None
    random, cv = arrival_random(spec.seed), spec.arrival_cv
    stages = [arrival_times_us(rate, (spec.duration_s,), cv, random) for rate in earlier_stages(spec)]
    stages.append(arrival_times_us(spec.rate, (spec.lead_in_s, spec.duration_s), cv, random))
    times_us = np.concatenate(stages)
    passes, place = np.divmod(np.arange(len(times_us)), len(trace))
    arrivals = Table(Arrival, len(times_us))
    arrivals.array["time_ps"] = times_us * _PS_PER_US
    arrivals.array["source"] = np.argsort(trace._requests.start_s, kind="stable")[place]
    arrivals.array["earlier_passes"] = passes
    arrivals.array["next_turn"] = NO_ARRIVAL
    arrivals.array["warmup"][: -arrivals_in(spec.rate, spec.duration_s)] = True
    arrivals.array["opens_stage"][np.cumsum([len(stage) for stage in stages])[:-1]] = True
    return arrivals
