"""The stand-in's sessions, and the trace that they make."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

from kvsim.trace.chains import IdRuns, build_chains, offsets_of
from kvsim.trace.trace import Groups, Requests, Sessions, Trace, assemble_trace
from kvsim.workload.agentx.knobs import scale_context, scale_subagents, scale_think_time
from kvsim.workload.agentx.session import draw_session
from kvsim.workload.agentx.session_record import Listing, agent_id, list_session
from kvsim.workload.agentx.session_stats import BLOCK_TOKENS, corpus_facts

CORPUS_SESSIONS = 393


@dataclass(frozen=True)
class Recipe:
    """Which sessions to draw. The defaults follow the full corpus."""

    seed: int
    max_context_tokens: int | None = None
    sessions: int = CORPUS_SESSIONS
    context_scale: float = 1.0
    think_time_scale: float = 1.0
    subagent_share: float | None = None


def draw_listings(recipe: Recipe) -> Iterator[Listing]:
    """Past the corpus's last session, its rows are drawn again."""
    subagent_factor = _subagent_factor(recipe)
    for index, facts in enumerate(islice(cycle(corpus_facts()), recipe.sessions)):
        rng = np.random.default_rng([recipe.seed, index])
        session = draw_session(facts, rng)
        if lap := index // CORPUS_SESSIONS:
            session = replace(session, id=f"{session.id}-{lap}")
        if subagent_factor != 1:
            session = scale_subagents(session, subagent_factor, rng)
        if recipe.context_scale != 1:
            session = scale_context(session, recipe.context_scale)
        if recipe.think_time_scale != 1:
            session = scale_think_time(session, recipe.think_time_scale)
        listing = list_session(session, recipe.max_context_tokens)
        if len(listing.requests):
            yield listing


def _subagent_factor(recipe: Recipe) -> float:
    if recipe.subagent_share is None:
        return 1.0
    sessions = list(islice(cycle(corpus_facts()), recipe.sessions))
    wanted = sum(facts.top_level for facts in sessions) * recipe.subagent_share / (1 - recipe.subagent_share)
    return wanted / sum(facts.in_subagents for facts in sessions)


def compile_listings(name: str, listings: list[Listing]) -> Trace:
    rows = np.concatenate([listing.requests for listing in listings])
    column = {field: np.ascontiguousarray(rows[field]) for field in rows.dtype.names or ()}
    request_counts = np.array([len(listing.requests) for listing in listings])
    group_counts = np.array([len(listing.group_start_s) for listing in listings])
    session = np.repeat(np.arange(len(listings)), request_counts)
    group = np.where(column["group"] < 0, -1, column["group"] + offsets_of(group_counts)[session])
    outer = np.concatenate([listing.outer for listing in listings])
    input_tokens = column["blocks"] * BLOCK_TOKENS
    ids = IdRuns(
        offsets_of(np.concatenate([np.diff(listing.ids.first_run) for listing in listings])),
        np.concatenate([listing.ids.first_id for listing in listings]),
        np.concatenate([listing.ids.length for listing in listings]),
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
            session=np.repeat(np.arange(len(listings)), group_counts),
            outer=group_outer,
            start_s=np.concatenate([listing.group_start_s for listing in listings]),
            duration_s=np.concatenate([listing.group_duration_ms for listing in listings]) / 1000,
            preamble_tokens=np.zeros(len(group_outer), np.int64),
        ),
        sessions=Sessions(
            id=tuple(listing.id for listing in listings),
            first_request=offsets_of(request_counts),
            preamble_tokens=np.zeros(len(listings), np.int64),
        ),
        stand_in=True,
    )
