"""Chooses among the draws of each session, so that the stand-in offers the load that real runs saw.

The published statistics leave open where a session's pauses, bursts and compactions lie. But every real run replays
the same sessions from the same instants, so its request count, lengths and theoretical hit rate say something of
them. For each seed that `kvsim compare` draws with, this replaces single sessions by other draws of them while that
brings the replays of `stand_in_replay` closer to the runs. It sees no cache of any server. It writes the
stand-in's `chosen_draws.csv`, and must run again after any change to the generator.

    python -m experiments.stand_in_draws [--test]
"""

import argparse
import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from experiments.stand_in_replay import replay, replayable_points
from kvsim.spec import Vector
from kvsim.util.files import write_atomically
from kvsim.util.grouping import group
from kvsim.validation.points.base import Point
from kvsim.workload.agentx import STAND_INS, session_stats
from kvsim.workload.agentx.corpus import CORPUS_SESSIONS, compile_records
from kvsim.workload.agentx.session import draw_session
from kvsim.workload.agentx.session_record import SessionRecord, record_session

TABLE = Path(session_stats.__file__).parent / "data" / "chosen_draws.csv"
FIGURES = ("requests", "input tokens", "output tokens", "theoretical misses", "p50 input", "p90 input")
_SEEDS = range(42, 50)
_CANDIDATES = range(1000, 1048)
_MOST_LANES = 140  # with more, the sessions' errors average out
_LATENCY_STEP = 1.7  # runs of one concurrency whose latencies are closer than this say the same
_NOISE = np.array([1.0, 1.0, 1.5, 2.5, 2.0, 2.0]) * 0.02  # of each figure, on a fast server
_NOISE_DOUBLES_AT_S = 25.0  # of mean latency. A server with a queue is unlike the replay's
_FEW_LANES = 8  # one burst more or less moves the figures of such a run
_TRIES, _SWAPS_A_TRY = 40, 3
_LEAST_GAIN = 1.0  # in the log likelihood


@cache
def _records(index: int, draw: int) -> dict[str, SessionRecord]:
    session = draw_session(session_stats.corpus_stats()[index], np.random.default_rng([draw, index]))
    return {name: record_session(session, each.max_context_tokens) for name, each in STAND_INS.items()}


def _parts(draws: Sequence[int], points: Sequence[Point]) -> Vector:
    """By session, point and figure: what the session sends, as a share of what the run measured.

    A quantile counts the requests on its far side, which adds up as the other figures do.
    """
    parts = np.zeros((CORPUS_SESSIONS, len(points), len(FIGURES)))
    for corpus, chosen in group(range(len(points)), lambda at: points[at].setup.columns["corpus"]).items():
        records = [_records(index, draw)[corpus] for index, draw in enumerate(draws)]
        session = np.repeat(np.arange(CORPUS_SESSIONS), [len(record.requests) for record in records])
        trace = compile_records(corpus, [record for record in records if len(record.requests)])
        for at in chosen:
            load, counts = replay(trace, points[at])
            sent, measured = np.flatnonzero(counts), points[at].measured
            inputs, outputs = trace._requests.input_tokens[sent], trace._requests.output_tokens[sent]
            output_share = measured["output_tokens_per_s"] / measured["total_tokens_per_s"]
            total = (
                measured["total_tokens_per_s"] * points[at].setup.columns["duration_s"] / measured["requests"]
            )
            mean_input = measured.get("mean_input_tokens") or total * (1 - output_share)
            missed = inputs * (1 - load.theoretical_hit_blocks[sent] / load.listed_blocks[sent])
            shares = (
                1,
                inputs / mean_input,
                outputs / (mean_input * output_share / (1 - output_share)),
                missed / (mean_input * (1 - measured["theoretical_hit"])),
                (inputs > measured["p50_input_tokens"]) / 0.5,
                (inputs > measured["p90_input_tokens"]) / 0.1 if "p90_input_tokens" in measured else np.nan,
            )
            for figure, share in enumerate(shares):
                weights = counts[sent] * share / measured["requests"]
                parts[:, at, figure] = np.bincount(session[sent], weights, CORPUS_SESSIONS)
    return parts


def _noise(points: Sequence[Point]) -> Vector:
    factors = [
        math.sqrt(
            1 + 3 * (point.measured["mean_latency_s"] / _NOISE_DOUBLES_AT_S) ** 2 + _FEW_LANES / point.lanes
        )
        for point in points
    ]
    return np.outer(factors, _NOISE) * [1, 1, 1, 1, 1, 3]  # a tenth of the requests is a noisier count


def _loss(totals: Vector, noise: Vector) -> Vector:
    """The negative log likelihood under Student's t with 4 degrees of freedom."""
    return 2.5 * np.nansum(np.log1p(((totals - 1) / noise) ** 2 / 4), axis=(-2, -1))


def choose_draws(seed: int, points: Sequence[Point], candidates: Vector) -> list[int]:
    """`candidates` holds the parts of each of `_CANDIDATES`. They only estimate a swap's effect, since a session
    that ends sooner lets others start, so each few swaps are replayed before they are kept."""
    draws, noise = [seed] * CORPUS_SESSIONS, _noise(points)
    parts, tried = _parts(draws, points), np.zeros(candidates.shape[:2], bool)
    for _ in range(_TRIES):
        trial, totals, change = list(draws), parts.sum(axis=0), candidates - parts
        closed = tried.copy()
        for _ in range(_SWAPS_A_TRY):
            miss = np.nan_to_num((totals - 1) / noise)
            weights, scaled = 1 / (4 + miss**2), np.nan_to_num(change / noise)
            gains = -2.5 * np.einsum("ksrf,ksrf,rf->ks", scaled, scaled + 2 * miss, weights)
            best = np.unravel_index(np.argmax(np.where(closed, 0, gains)), gains.shape)
            if gains[best] < _LEAST_GAIN or closed[best]:
                break
            trial[best[1]], totals = _CANDIDATES[best[0]], totals + change[best]
            tried[best] = closed[:, best[1]] = True
        if trial == draws:
            break
        found = _parts(trial, points)
        if _loss(found.sum(axis=0), noise) < _loss(parts.sum(axis=0), noise) - _LEAST_GAIN:
            draws, parts = trial, found
    return draws


def distinct_runs(points: Sequence[Point]) -> list[Point]:
    def kind(point: Point) -> tuple[object, ...]:
        speed = round(math.log(point.measured["mean_latency_s"], _LATENCY_STEP))
        return *(point.setup.columns[key] for key in ("corpus", "pacing", "duration_s")), point.lanes, speed

    return [runs[len(runs) // 2] for runs in group(points, kind).values()]


def _print_errors(label: str, corpora: Mapping[int, Sequence[int]], points: Sequence[Point]) -> None:
    errors = abs(np.mean([_parts(draws, points).sum(axis=0) for draws in corpora.values()], axis=0) - 1)
    medians = np.nanmedian(errors, axis=0)
    print(
        f"{label}, {len(points)} runs:",
        *(f"{name} {each:.1%};" for name, each in zip(FIGURES, medians, strict=True)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Choose the stand-in's draws.")
    parser.add_argument(
        "--test", action="store_true", help="choose on one model's runs, and test on the others'"
    )
    is_test = parser.parse_args().test
    points = distinct_runs([point for point in replayable_points() if point.lanes <= _MOST_LANES])
    tested, seeds = points, _SEEDS[:3] if is_test else _SEEDS
    if is_test:
        points = max(group(points, lambda point: point.setup.columns["model"]).values(), key=len)
        tested = [point for point in tested if point not in points]
    candidates = np.array([_parts([draw] * CORPUS_SESSIONS, points) for draw in _CANDIDATES], np.float32)
    chosen = {seed: choose_draws(seed, points, candidates) for seed in seeds}
    _print_errors("Median errors as drawn", {seed: [seed] * CORPUS_SESSIONS for seed in seeds}, tested)
    _print_errors("As chosen", chosen, tested)
    if not is_test:
        rows = (
            f"{seed},{index},{draw}\n"
            for seed in seeds
            for index, draw in enumerate(chosen[seed])
            if draw != seed
        )
        write_atomically(TABLE, "".join(["seed,index,draw\n", *rows]))


if __name__ == "__main__":
    main()
