"""Which further measurements would narrow a system's ranges most."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvsim.spec import PARTS, Vector
from kvsim.timing.borrowing import DIRECTIONS
from kvsim.timing.calibration import Calibration
from kvsim.util.errors import InputError
from kvsim.validation.observations import NOISE, Recorded
from kvsim.validation.predict import Predictor

_MOST_RUNS = 3
_LEAST_GAIN = 0.05  # of the ranges' width
_LANES = 32  # of the agent workload that is asked about, where the points have none
_FIGURES = ("total_tokens_per_s", "mean_itl_s", "p50_ttft_s")
_OF_THE_LOAD = ("input_tokens", "output_tokens", "length_ratio", "rate", "arrival_cv")
# Input tokens, output tokens and clients. Each leans on another part of the time, and takes minutes.
_PROBES = (
    (1024, 1024, 4),
    (1024, 1024, 64),
    (8192, 16, 8),
    (65536, 16, 1),
    (65536, 1024, 8),
    (32768, 1024, 16),
)
_BY_PART = np.array([DIRECTIONS[part] for part in PARTS]).T


def next_runs(recorded: Sequence[Recorded], predictor: Predictor, calibration: Calibration) -> list[str]:
    """In order, the runs that each take most off the variance of the headline figures on agent sessions."""
    sessions = [run for run in recorded if not run.is_fixed_length]
    chosen = max(sessions or recorded, key=lambda run: run.point.lanes)
    setup, lanes = chosen.point.setup, chosen.point.lanes if sessions else _LANES

    def slopes(columns: Mapping[str, Any]) -> Vector:
        """By figure and part, in units of the figure's noise."""
        asked = {name: value for name, value in setup.columns.items() if name not in _OF_THE_LOAD} | dict(
            columns
        )
        if "input_tokens" in columns:
            asked = {name: value for name, value in asked.items() if name not in ("corpus", "duration_s")}
        prediction = predictor.with_one_seed().predict(
            replace(setup, columns=asked), calibration, record=True
        )
        found = {name: each for name, each in prediction.responses.items() if name in _FIGURES}
        if not found or ("input_tokens" in columns and not prediction.deployed.timing.prompt_tokens):
            raise InputError("the run cannot be made")
        return np.array([each.power * each.shares @ _BY_PART / NOISE[name] for name, each in found.items()])

    candidates = {}
    for label, columns in _candidates(lanes, {run.point.lanes for run in sessions}):
        with suppress(InputError):
            candidates[label] = slopes(columns)
    try:
        target = slopes({"concurrency": lanes})
    except InputError:
        return []

    def width(precision: NDArray[Any]) -> float:
        return float(np.sqrt(np.trace(target @ np.linalg.solve(precision, target.T))))

    precision, advice = np.linalg.inv(calibration.covariance(chosen.system)), list[str]()
    while candidates and len(advice) < _MOST_RUNS:
        after = {label: precision + each.T @ each for label, each in candidates.items()}
        best = min(after, key=lambda label: width(after[label]))
        gain = 1 - width(after[best]) / width(precision)
        if advice and gain < _LEAST_GAIN:
            break
        advice.append(f"{best}, which takes {gain:.0%} off the uncertainty of the step times")
        precision = after[best]
        del candidates[best]
    return advice


def _candidates(lanes: int, measured: set[int]) -> Iterator[tuple[str, dict[str, Any]]]:
    for each in sorted({max(lanes // 4, 1), max(lanes // 2, 1), lanes, 2 * lanes} - measured):
        yield f"agent sessions at concurrency {each}", {"concurrency": each}
    for input_tokens, output_tokens, clients in _PROBES:
        label = f"{input_tokens:,} random tokens in and {output_tokens:,} out at concurrency {clients}"
        yield label, {"input_tokens": input_tokens, "output_tokens": output_tokens, "concurrency": clients}
