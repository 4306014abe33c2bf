"""The sample of real requests that the stand-in's turns are drawn from."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from kvsim.trace._stand_in._facts import read_table

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]

# The gap, the growth and the dropped tail relate a request to the one before it in its stream.
_REQUEST = np.dtype(
    [
        ("output_tokens", float),
        ("api_time_s", float),
        ("gap_s", float),
        ("new_blocks", float),
        ("dropped_blocks", np.int64),
    ]
)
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
    return Sample(
        main_turns=_turns(rows, ("parent", "flat_agent")),
        subagent_turns=_turns(rows, ("subagent", "nested_subagent", "subagent_worker_group")),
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
            turns.append(_request(row, dropped))
    return np.array(turns, _REQUEST)


def _side_calls(rows: list[dict[str, str]], kind: str) -> NDArray[np.void]:
    return np.array([_request(row, 0) for row in rows if row["kind"] == kind], _REQUEST)


def _request(row: dict[str, str], dropped_blocks: int) -> tuple[float, float, float, int, int]:
    return (
        float(row["output_tokens"]),
        float(row["api_time_s"]),
        float(row["gap_s"] or 0),
        int(row["input_blocks"]) - int(row["seen_blocks"]),
        dropped_blocks,
    )
