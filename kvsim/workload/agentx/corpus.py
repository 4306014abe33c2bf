"""The stand-in's sessions, and the trace that they make."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

from kvsim.trace.chains import IdRuns, build_chains
from kvsim.trace.columns import offsets_of
from kvsim.trace.trace import Groups, Requests, Sessions, Trace, assemble_trace
from kvsim.workload.agentx.session import draw_session, scale_context, scale_subagents, scale_think_time
from kvsim.workload.agentx.session_record import SessionRecord, agent_id, record_session
from kvsim.workload.agentx.session_stats import BLOCK_TOKENS, corpus_stats, read_table

CORPUS_SESSIONS = 393


@dataclass(frozen=True)
class CorpusSettings:
    """Which sessions to draw. The defaults follow the full corpus."""

    seed: int
    max_context_tokens: int | None = None
    sessions: int = CORPUS_SESSIONS
    context_scale: float = 1.0
    think_time_scale: float = 1.0
    subagent_share: float | None = None


def draw_records(settings: CorpusSettings) -> Iterator[SessionRecord]:
    """Past the corpus's last session, its rows are drawn again."""
    subagent_factor, chosen = _subagent_factor(settings), _chosen_draws(settings.seed)
    for index, stats in enumerate(islice(cycle(corpus_stats()), settings.sessions)):
        rng = np.random.default_rng([chosen.get(index, settings.seed), index])
        session = draw_session(stats, rng)
        if lap := index // CORPUS_SESSIONS:
            session = replace(session, id=f"{session.id}-{lap}")
        if subagent_factor != 1:
            session = scale_subagents(session, subagent_factor, rng)
        if settings.context_scale != 1:
            session = scale_context(session, settings.context_scale)
        if settings.think_time_scale != 1:
            session = scale_think_time(session, settings.think_time_scale)
        record = record_session(session, settings.max_context_tokens)
        if len(record.requests):
            yield record


def _chosen_draws(seed: int) -> dict[int, int]:
    """By session, the seed to draw it with instead, so that the corpus offers the load that real runs saw."""
    rows = read_table("chosen_draws.csv")
    return {int(row["index"]): int(row["draw"]) for row in rows if int(row["seed"]) == seed}


def _subagent_factor(settings: CorpusSettings) -> float:
    if settings.subagent_share is None:
        return 1.0
    sessions = list(islice(cycle(corpus_stats()), settings.sessions))
    wanted = (
        sum(stats.top_level for stats in sessions) * settings.subagent_share / (1 - settings.subagent_share)
    )
    return wanted / sum(stats.in_subagents for stats in sessions)


def compile_records(name: str, records: list[SessionRecord]) -> Trace:
    rows = np.concatenate([record.requests for record in records])
    column = {field: np.ascontiguousarray(rows[field]) for field in rows.dtype.names or ()}
    request_counts = np.array([len(record.requests) for record in records])
    group_counts = np.array([len(record.group_start_s) for record in records])
    session = np.repeat(np.arange(len(records)), request_counts)
    group = np.where(column["group"] < 0, -1, column["group"] + offsets_of(group_counts)[session])
    outer = np.concatenate([record.outer for record in records])
    input_tokens = column["blocks"] * BLOCK_TOKENS
    ids = IdRuns(
        offsets_of(np.concatenate([np.diff(record.ids.first_run) for record in records])),
        np.concatenate([record.ids.first_id for record in records]),
        np.concatenate([record.ids.length for record in records]),
    )
    group_outer = np.zeros(group_counts.sum(), np.int64)
    group_outer[group[group >= 0]] = outer[group >= 0]
    return assemble_trace(
        name,
        BLOCK_TOKENS,
        Requests(
            start_s=column["start_s"],
            api_time_s=column["api_time_s"],
            input_tokens=input_tokens,
            output_tokens=column["output_tokens"],
            listed_blocks=column["blocks"],
            model=column["role"],
            outer=outer,
            group=group,
        ),
        build_chains(ids, session, input_tokens, BLOCK_TOKENS),
        groups=Groups(
            agent_id=tuple(agent_id(group) for count in group_counts for group in range(count)),
            session=np.repeat(np.arange(len(records)), group_counts),
            outer=group_outer,
            start_s=np.concatenate([record.group_start_s for record in records]),
            duration_s=np.concatenate([record.group_duration_ms for record in records]) / 1000,
            preamble_tokens=np.zeros(len(group_outer), np.int64),
        ),
        sessions=Sessions(
            id=tuple(record.id for record in records),
            first_request=offsets_of(request_counts),
            preamble_tokens=np.zeros(len(records), np.int64),
        ),
        stand_in=True,
    )
