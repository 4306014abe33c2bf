"""Dynamo's request traces: events, written as each request ends."""

import numpy as np

from kvsim.trace.formats.base import (
    Arranged,
    Columns,
    Format,
    ancestors,
    clock_s,
    file_and_line,
    into_sessions,
    prompts,
    settle_outputs,
    take,
)
from kvsim.trace.io.context import ReadContext
from kvsim.trace.io.token_batch import ABSENT, Field, Mask
from kvsim_kernels.scan.state import Kind

_KEYS = (
    "event", "event_type", "event_time_unix_ms", "agent_context", "session_id", "parent_session_id",
    "program_id", "parent_program_id", "request", "request_received_ms", "total_time_ms", "input_tokens",
    "output_tokens", "model", "replay", "input_length", "trace_block_size",
)  # fmt: skip


def _events(records: Field) -> Field:
    """A line is an event, or wraps one."""
    return records["event"].only(Kind.OBJECT).otherwise(records)


def _recognise(records: Field) -> Mask:
    return _events(records)["event_type"].given & ~records["input_length"].given


def _read(records: Field, context: ReadContext) -> Columns:
    events = _events(records)
    events = events.take(events["event_type"].required().equals("request_end"))
    request, agent = events["request"].required(), events["agent_context"]
    replay, received = request["replay"], request["request_received_ms"]
    length = replay["input_length"].otherwise(request["input_tokens"])
    api_time_s = np.fmax(request["total_time_ms"].seconds(1000), 0)
    ended = events["event_time_unix_ms"]
    ended.refuse(~received.given & ~ended.given, 'is needed where there is no "request_received_ms"')
    return {
        **file_and_line(events),
        "instant": np.where(
            received.given, received.instants(1000), ended.instants(1000) - 1000 * api_time_s
        ),
        "api_time_s": api_time_s,
        "has_input": length.given,
        "input_tokens": length.tokens(),
        "has_output": request["output_tokens"].given,
        "output_tokens": request["output_tokens"].tokens(),
        "model": request["model"].codes(),
        "block_size": replay["trace_block_size"].tokens(least=1),
        "agent": agent["session_id"].otherwise(agent["program_id"]).codes(),
        "parent": agent["parent_session_id"].otherwise(agent["parent_program_id"]).codes(),
        **prompts(replay["input_sequence_hashes"].ids(), context),
    }


def _arrange(columns: Columns, context: ReadContext) -> Arranged:
    context.note_count("requests left out for having no prompt length", (~columns["has_input"]).sum())
    columns = take(columns, columns["has_input"])
    settle_outputs(columns, "output_tokens", context)
    columns = take(columns, np.argsort(columns["instant"], kind="stable"))
    columns["start_s"] = clock_s(columns["instant"], 1000, columns, context)
    if (columns["agent"] == ABSENT).all():
        return Arranged(columns)
    columns["session"] = ancestors(columns["agent"], columns["parent"], columns, context)
    columns["agent"][columns["agent"] == columns["session"]] = ABSENT
    return into_sessions(columns, context)


DYNAMO = Format(
    "dynamo",
    _KEYS,
    _recognise,
    _read,
    _arrange,
    id_keys=("input_sequence_hashes",),
    hashes_partial_block=True,
)
