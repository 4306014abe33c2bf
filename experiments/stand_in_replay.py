"""Does a replay of the stand-in offer the load that real AgentX runs saw?

Each measured point is replayed against a server that has no cache and no queue, and answers with that point's
measured mean TTFT and latency. What differs from the measurements is then mostly due to the workload.

    python experiments/stand_in_replay.py [--seeds N]
"""

import argparse
from collections.abc import Mapping

import numpy as np
import polars as pl

from kvsim.spec import LoadSpec
from kvsim.trace.trace import Trace
from kvsim.validation.points.base import Point
from kvsim.validation.points.read import shipped_points
from kvsim.workload.agentx import stand_in
from kvsim.workload.replay.load import Load, build_load
from kvsim_kernels.jit import Ints, Table, entry
from kvsim_kernels.sim import events
from kvsim_kernels.sim.drivers.driver import (
    DriverState,
    driver_complete,
    driver_fire,
    driver_next_ps,
    driver_window_ps,
)
from kvsim_kernels.sim.state import PS_PER_S, Core, Event

RATIOS = ("requests", "mean_input_tokens", "p50_input_tokens", "p90_input_tokens", "mean_output_tokens")
_BANDS = (8, 16, 32, 64, 128, 384, 1024)
_MOST_IN_FLIGHT = 2**16


class _Server(DriverState, Core):
    pass


@entry
def _serve(s: _Server, ttft_ps: int, itl_ps: int, counts: Ints) -> None:
    """Count, for each request of the trace, how often it is answered in the measured window."""
    while True:
        reply_ps, _ = events.next_event(s)
        now_ps = min(reply_ps, driver_next_ps(s))
        if now_ps >= driver_window_ps(s)[1]:
            return
        if reply_ps == now_ps:
            ticket, source = events.pop(s)
            driver_complete(s, ticket, now_ps, True)
            if source >= 0:
                counts[source] += 1
        elif driver_fire(s, now_ps):
            end_ps = now_ps + ttft_ps + (s.send.output_tokens - 1) * itl_ps
            events.post(s, end_ps, 0, s.send.ticket, -1 if s.send.warmup else s.send.source)


def _token_time_s(point: Point) -> float:
    """The mean over tokens. The mean ITL is one over requests, and up to 30% longer on a loaded server."""
    measured = point.measured
    output_tokens = measured.get("mean_output_tokens") or (
        measured["output_tokens_per_s"] * point.setup.columns["duration_s"] / measured["requests"]
    )
    return (measured["mean_latency_s"] - measured["mean_ttft_s"]) / (output_tokens - 1)


def replay(trace: Trace, point: Point) -> tuple[Load, Ints]:
    """The load, and how often each request of the trace is answered in the measured window."""
    settings, measured = point.setup.columns, point.measured
    spec = LoadSpec(
        "agentx", **{key: settings[key] for key in ("concurrency", "duration_s", "pacing", "warmup")}
    )
    load = build_load(trace, spec)
    counts = np.zeros(len(trace), np.int64)
    ttft_ps, itl_ps = (round(each * PS_PER_S) for each in (measured["mean_ttft_s"], _token_time_s(point)))
    members = Core.blank_members() | load.members() | {"events": Table(Event, _MOST_IN_FLIGHT)}
    _serve(_Server(**members), ttft_ps, itl_ps, counts)
    return load, counts


def offered_load(trace: Trace, point: Point) -> Mapping[str, float]:
    load, counts = replay(trace, point)
    input_tokens = np.repeat(trace._requests.input_tokens, counts)
    return {
        "requests": counts.sum(),
        "mean_input_tokens": input_tokens.mean(),
        "p50_input_tokens": np.percentile(input_tokens, 50),
        "p90_input_tokens": np.percentile(input_tokens, 90),
        "mean_output_tokens": np.average(trace._requests.output_tokens, weights=counts),
        "theoretical_hit": (load.theoretical_hit_blocks @ counts) / (load.listed_blocks @ counts),
    }


def replayable_points() -> list[Point]:
    needed = {"requests", "p50_input_tokens", "theoretical_hit", "mean_ttft_s", "mean_latency_s"}
    return [point for point in shipped_points() if needed <= point.measured.keys()]


def errors(seeds: range) -> pl.DataFrame:
    """For each point and seed, the relative error of each figure; that of the hit rate is absolute."""
    points, rows = replayable_points(), []
    for seed in seeds:
        traces = {name: stand_in(name, seed) for name in {point.setup.columns["corpus"] for point in points}}
        for point in points:
            settings, measured = point.setup.columns, point.measured
            offered = offered_load(traces[settings["corpus"]], point)
            row = {"corpus": settings["corpus"], "concurrency": settings["concurrency"], "seed": seed}
            row |= {key: offered[key] / measured[key] - 1 for key in RATIOS if key in measured}
            rows.append(row | {"theoretical_hit": offered["theoretical_hit"] - measured["theoretical_hit"]})
    return pl.DataFrame(rows, infer_schema_length=None)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare replays of the stand-in with real runs.")
    parser.add_argument("--seeds", type=int, default=10, help="draws of the stand-in")
    table = errors(range(42, 42 + parser.parse_args().seeds))
    figures = pl.col(*RATIOS, "theoretical_hit")
    band = pl.sum_horizontal(pl.col("concurrency") >= edge for edge in _BANDS).alias("band")
    by_seed = table.group_by("corpus", band, "seed").agg(
        pl.len().alias("points"), pl.col("concurrency").min(), figures.mean()
    )
    bands = by_seed.sort("corpus", "concurrency").group_by("corpus", "band", maintain_order=True)
    means = bands.agg(pl.first("concurrency", "points"), (figures.mean() * 100).round(2))
    spreads = bands.agg(pl.first("concurrency"), (figures.std() * 100).round(2))
    with pl.Config(tbl_rows=-1, tbl_cols=-1, tbl_width_chars=160, tbl_hide_dataframe_shape=True):
        print("Mean error in percent, from each concurrency up to the next:", means.drop("band"), sep="\n")
        print("Its standard deviation over the seeds:", spreads.drop("band"), sep="\n")


if __name__ == "__main__":
    main()
