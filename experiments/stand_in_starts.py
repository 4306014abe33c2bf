"""How far into each large session does its lane start?

That is published only for the 256k variant. But every real run replays the same sessions from the same
instants, so its request count and prompt and output lengths tell. This searches for the shares that agree
best with them, from the largest session down, and writes the stand-in's `inferred_starts.csv`. It sees no cache
hit, and only the concurrencies 4, 8, 16 and 32, so the others test it.

    python -m experiments.stand_in_starts
"""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from experiments.stand_in_replay import RATIOS, offered_load, replayable_points
from kvsim.validation.points.base import Point
from kvsim.workload.agentx import session_stats
from kvsim.workload.agentx.corpus import compile_records
from kvsim.workload.agentx.session import draw_session
from kvsim.workload.agentx.session_record import SessionRecord, record_session
from kvsim.workload.agentx.session_stats import corpus_stats

_CONCURRENCIES = (4, 8, 16, 32)
_POINTS_EACH = 3
_SLOWEST_TTFT_S = 5.0  # a run with a long queue is unlike the replay's server
_SESSIONS = 110  # more than an hour on 32 lanes reaches
_LARGE_BLOCKS = 1_000_000  # of input
_SHARES = (0.5, 0.7, 0.85, 1.0)
_LEAST_GAIN = 0.003  # in the root mean square error; with less, a session is left as drawn
_SEEDS = range(6)  # not those that results are drawn with


@cache
def _record(index: int, request_share: float | None, seed: int) -> SessionRecord:
    stats = corpus_stats()[index]
    if stats.lane_start:
        stats = replace(stats, lane_start=replace(stats.lane_start, request_share=request_share))
    return record_session(draw_session(stats, np.random.default_rng([seed, index])), None)


def _points() -> list[Point]:
    """For each concurrency, a few from the slowest to the fastest."""
    runs = defaultdict(list)
    for point in sorted(replayable_points(), key=lambda point: point.measured["requests"]):
        is_usable = point.measured.keys() >= set(RATIOS) and point.measured["mean_ttft_s"] < _SLOWEST_TTFT_S
        if point.setup.columns["corpus"] == "agentx" and is_usable:
            runs[point.setup.columns["concurrency"]].append(point)
    return [
        runs[lanes][round(at)]
        for lanes in _CONCURRENCIES
        for at in np.linspace(0, len(runs[lanes]) - 1, _POINTS_EACH)
    ]


def _loss(shares: dict[int, float | None], points: list[Point]) -> float:
    """The error of the mean over draws, in each figure and in the input tokens."""
    errors = []
    for seed in _SEEDS:
        trace = compile_records("trial", [_record(at, shares.get(at), seed) for at in range(_SESSIONS)])
        for point in points:
            offered = offered_load(trace, point)
            ratios = {key: np.log(offered[key] / point.measured[key]) for key in RATIOS}
            errors += [*ratios.values(), ratios["requests"] + ratios["mean_input_tokens"]]
    return float(np.sqrt(np.mean(np.square(np.reshape(errors, (len(_SEEDS), -1)).mean(axis=0)))))


def _reached(index: int, share: float | None) -> float:
    """The share that the draws come to, which a session's other figures may keep from the one asked for."""
    start = corpus_stats()[index].lane_start
    assert start
    times_s = [_record(index, share, seed).requests["start_s"] for seed in _SEEDS]
    return float(np.median([np.mean(each < start.time_share * each.max()) for each in times_s]))


def main() -> None:
    sessions, points = corpus_stats(), _points()
    large = [at for at, each in enumerate(sessions) if each.lane_start and each.input_blocks > _LARGE_BLOCKS]
    shares: dict[int, float | None] = {}
    loss = _loss(shares, points)
    for at in sorted(large, key=lambda at: -sessions[at].input_blocks):
        losses = {share: _loss(shares | {at: share}, points) for share in _SHARES}
        print(f"Session {at}, from {loss:.1%}:", *(f"{key}: {each:.1%}" for key, each in losses.items()))
        # A gain that most shares have is the luck of other draws.
        if min(losses.values()) < min(loss, np.median(list(losses.values()))) - _LEAST_GAIN:
            loss, shares[at] = min((each, share) for share, each in losses.items())
    rows = [f"{sessions[at].id},{_reached(at, shares[at]):.2f}\n" for at in sorted(shares)]
    table = Path(session_stats.__file__).parent / "data" / "inferred_starts.csv"
    table.write_text("".join(["id,request_share\n", *rows]), encoding="utf-8")


if __name__ == "__main__":
    main()
