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
from kvsim.trace.io.context import Reading
from kvsim.trace.io.token_batch import ABSENT, Field, Mask
from kvsim_kernels.scan.state import Kind


def _events(records: Field) -> Field:
    """A line is an event, or wraps one."""
    return records["event"].only(Kind.OBJECT).otherwise(records)


def _recognise(records: Field) -> Mask:
    return _events(records)["event_type"].given & ~records["input_length"].given


def _read(records: Field, reading: Reading) -> Columns:
    events = _events(records)
    events = events.take(events["event_type"].required().equals("request_end"))
    request, context = events["request"].required(), events["agent_context"]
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
        "agent": context["session_id"].otherwise(context["program_id"]).codes(),
        "parent": context["parent_session_id"].otherwise(context["parent_program_id"]).codes(),
        **prompts(replay["input_sequence_hashes"].ids(), reading),
    }


def _arrange(columns: Columns, reading: Reading) -> Arranged:
    reading.tally("requests left out for having no prompt length", (~columns["has_input"]).sum())
    columns = take(columns, columns["has_input"])
    settle_outputs(columns, "output_tokens", reading)
    columns = take(columns, np.argsort(columns["instant"], kind="stable"))
    columns["start_s"] = clock_s(columns["instant"], 1000, columns, reading)
    if (columns["agent"] == ABSENT).all():
        return Arranged(columns)
    columns["session"] = ancestors(columns["agent"], columns["parent"], columns, reading)
    columns["agent"][columns["agent"] == columns["session"]] = ABSENT
    return into_sessions(columns, reading)


DYNAMO = Format("dynamo", _recognise, _read, _arrange, hashes_partial_block=True)
