"""The sample of real requests that the stand-in's turns are drawn from."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from kvsim.workload.agentx.session_stats import PAUSE_S, read_table
from kvsim_kernels.jit import Floats, Ints

# The sample's shortest gaps are in proportion to the prompt. `gap_s` is what comes on top of that.
OVERHEAD_S_A_BLOCK = 1 / 1500
# The gap and the added blocks relate a request to the one before it in its stream.
_REQUEST = np.dtype([(name, float) for name in ("output_tokens", "api_time_s", "gap_s", "added_blocks")])
# The spread of each column's logarithm within a session, as a share of that in the whole sample.
_WITHIN_SESSION_SPREAD = {"output_tokens": 0.94, "api_time_s": 0.9, "gap_s": 0.85, "added_blocks": 0.85}
_RUN_TURNS = 12
_LONGEST_SEAM_BLOCKS = 9  # what drops more is a compaction or a rewind, and is placed by other means


@dataclass(frozen=True)
class Sample:
    main_turns: NDArray[np.void]
    subagent_turns: NDArray[np.void]
    top_side_calls: NDArray[np.void]
    group_side_calls: NDArray[np.void]


@cache
def sample() -> Sample:
    rows = read_table("request_sample.csv")
    # Waiting for side calls is modelled apart, so it must not be in the drawn gaps too.
    calls = Counter(row["page"] for row in rows if row["kind"] == "subagent_aux")
    undisturbed = [row for row in rows if calls[row["page"]] <= 1]
    return Sample(
        main_turns=_turns(rows, ("parent", "flat_agent")),
        subagent_turns=_turns(undisturbed, ("subagent", "nested_subagent", "subagent_worker_group")),
        top_side_calls=_side_calls(rows, "aux"),
        group_side_calls=_side_calls(rows, "subagent_aux"),
    )


def draw_runs(rng: Generator, requests: NDArray[np.void], count: int) -> NDArray[np.void]:
    """Draws runs of neighbours, which keeps quick tool loops and slow conversation together."""
    firsts = rng.integers(len(requests), size=count // _RUN_TURNS + 1)
    return requests[(firsts[:, None] + np.arange(_RUN_TURNS)).ravel()[:count] % len(requests)]


def apportion(total: int, weights: Floats) -> Ints:
    """Whole shares of `total`, in proportion to `weights`."""
    bounds = np.rint(np.cumsum(weights) * (total / weights.sum())).astype(np.int64)
    return np.diff(bounds, prepend=0)


def _turns(rows: list[dict[str, str]], kinds: tuple[str, ...]) -> NDArray[np.void]:
    turns = []
    for before, row in pairwise(rows):
        follows = all(before[key] == row[key] for key in ("page", "session", "stream"))
        dropped = int(before["input_blocks"]) - int(row["kept_blocks"])
        if row["kind"] in kinds and follows and dropped <= _LONGEST_SEAM_BLOCKS and row["kept_blocks"] != "0":
            turns.append(_request(row, int(row["input_blocks"]) - int(row["kept_blocks"])))
    return _evened(np.array(turns, _REQUEST))


def _evened(turns: NDArray[np.void]) -> NDArray[np.void]:
    """Takes out the spread between sessions, which comes back when each is scaled to its own sums."""
    for column, power in _WITHIN_SESSION_SPREAD.items():
        values = turns[column]
        evened = np.median(values) * (values / np.median(values)) ** power
        turns[column] = np.where(values > PAUSE_S, values, evened) if column == "gap_s" else evened
    return turns


def _side_calls(rows: list[dict[str, str]], kind: str) -> NDArray[np.void]:
    return np.array(
        [_request(row, int(row["input_blocks"])) for row in rows if row["kind"] == kind], _REQUEST
    )


def _request(row: dict[str, str], added_blocks: int) -> tuple[float, float, float, int]:
    gap_s = max(float(row["gap_s"] or 0) - OVERHEAD_S_A_BLOCK * int(row["input_blocks"]), 0.1)
    return float(row["output_tokens"]), float(row["api_time_s"]), gap_s, added_blocks
