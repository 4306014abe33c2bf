"""What is published about each session of the corpus."""

import csv
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kvsim.trace.trace import Trace

BLOCK_TOKENS = 64
CONTEXT_EDGES_BLOCKS = (512, 1024, 2048, 4096, 8192)
PAUSE_S = 60.0  # a longer gap between two request starts is a pause
_SHORT_ID_CHARACTERS = 8  # some tables give no more of a session's id


class GroupStats(NamedTuple):
    spawn_s: float
    duration_s: float
    requests: int
    side_streams: int
    after_root_turn: int
    join_root_turn: int | None


class LaneStart(NamedTuple):
    """The instant at which the harness, with its seed of 42, starts a session on its lane."""

    time_share: float  # of the time from the first request's start to the last's
    root_share_256k: float  # of the root's turns in the 256k variant, those before it


class SessionStats(NamedTuple):
    id: str
    requests: int
    in_subagents: int
    root_requests: int
    side_calls: int
    top_split_streams: int
    group_side_streams: int
    groups: int
    background_groups: int
    max_parallel_groups: int
    max_inflight: int
    seams: int  # turns that drop the end of the prompt before them

    input_blocks: int
    peak_blocks: int
    distinct_blocks: int
    output_tokens: int
    reaching_edges: tuple[int, ...]  # requests whose input and output reach each of CONTEXT_EDGES_BLOCKS

    span_s: float
    api_time_s: float  # summed over the requests
    median_gap_s: float  # gaps run from start to start, over all streams
    p95_gap_s: float
    pauses: int

    known_groups: tuple[GroupStats, ...]  # all of the session's groups, or none
    known_starts_s: tuple[tuple[int, float], ...]  # (root turn, its start)
    lane_start: LaneStart | None

    @property
    def top_level(self) -> int:
        return self.requests - self.in_subagents


def read_table(name: str) -> list[dict[str, str]]:
    with (Path(__file__).parent / "data" / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@cache
def corpus_stats() -> tuple[SessionStats, ...]:
    groups = defaultdict(list)
    for row in read_table("subagents_first27.csv"):
        groups[row["id"]].append(_group_stats(row))
    starts_s = defaultdict(list)
    for row in read_table("request_sample.csv"):
        if row["kind"] == "parent":
            starts_s[row["session"]].append((int(row["turn"]), float(row["t_s"])))
    lanes = {row["trace_id"]: _lane_start(row) for row in read_table("lanes_seed42.csv")}
    sessions = ((row, row["id"][:_SHORT_ID_CHARACTERS]) for row in read_table("sessions.csv"))
    return tuple(
        _session_stats(row, groups[short], starts_s[short], lanes.get(row["id"])) for row, short in sessions
    )


def _lane_start(row: dict[str, str]) -> LaneStart:
    turns = int(row["root_turns_256k"])
    sent = int(row["root_next_turn_256k"]) or turns  # the log gives 0 for a root that has ended
    return LaneStart(0.25 + 0.5 * float(row["u_seed42"]), sent / turns)


def _group_stats(row: dict[str, str]) -> GroupStats:
    return GroupStats(
        spawn_s=float(row["spawn_s"]),
        duration_s=float(row["duration_s"]),
        requests=int(row["requests"]),
        side_streams=int(row["streams"]) - 1,
        after_root_turn=int(row["after_root_turn"]),
        join_root_turn=int(row["before_root_turn"]) if row["before_root_turn"] else None,
    )


def _session_stats(
    row: dict[str, str],
    groups: list[GroupStats],
    starts_s: list[tuple[int, float]],
    lane_start: LaneStart | None,
) -> SessionStats:
    number = {column: float(text) for column, text in row.items() if column != "id"}
    count = {column: round(value) for column, value in number.items()}
    return SessionStats(
        id=row["id"],
        requests=count["requests"],
        in_subagents=count["in_subagents"],
        root_requests=count["root_stream_requests"],
        side_calls=count["aux_requests"],
        top_split_streams=count["top_level_split_streams"],
        group_side_streams=count["streams"] - 1 - count["top_level_split_streams"] - count["subagent_groups"],
        groups=count["subagent_groups"],
        background_groups=count["background_groups"],
        max_parallel_groups=count["max_parallel_groups"],
        max_inflight=count["max_inflight"],
        seams=count["top_seams"],
        input_blocks=count["input_tokens"] // BLOCK_TOKENS,
        peak_blocks=count["peak_input"] // BLOCK_TOKENS,
        distinct_blocks=count["distinct_blocks"],
        output_tokens=count["output_tokens"],
        reaching_edges=tuple(
            count[f"ctx_ge_{edge * BLOCK_TOKENS // 1024}k"] for edge in CONTEXT_EDGES_BLOCKS
        ),
        span_s=number["span_s"],
        api_time_s=number["mean_inflight"] * number["span_s"],
        median_gap_s=number["arrival_gap_p50_s"],
        p95_gap_s=number["arrival_gap_p95_s"],
        pauses=round(number["frac_arrival_gaps_gt_60s"] * (count["requests"] - 1)),
        known_groups=tuple(groups),
        known_starts_s=tuple(starts_s[:1] + starts_s[-1:]),
        lane_start=lane_start,
    )


def is_agentx(trace: Trace) -> bool:
    """Whether it is the AgentX corpus, a part of it, or a stand-in for it."""
    if not trace._sessions:
        return False
    return trace.stand_in or all(name[:_SHORT_ID_CHARACTERS] in _corpus_ids() for name in trace._sessions.id)


@cache
def _corpus_ids() -> frozenset[str]:
    return frozenset(row["id"][:_SHORT_ID_CHARACTERS] for row in read_table("sessions.csv"))
