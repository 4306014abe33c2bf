"""The stand-in's sessions, and the trace that they make."""

from collections.abc import Iterator

import numpy as np

from kvsim.trace._chains import IdRuns, build_chains, offsets_of
from kvsim.trace._stand_in._facts import BLOCK_TOKENS, corpus_facts
from kvsim.trace._stand_in._listing import Listing, agent_id, list_session
from kvsim.trace._stand_in._session import draw_session
from kvsim.trace._trace import Groups, Requests, Sessions, Trace, assemble_trace


def draw_listings(seed: int, max_context_tokens: int | None) -> Iterator[Listing]:
    for index, facts in enumerate(corpus_facts()):
        yield list_session(draw_session(facts, np.random.default_rng([seed, index])), max_context_tokens)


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
