"""Bailian: Mooncake's records, timed in seconds, each of which names the turn before it."""

from kvsim.trace.formats.base import (
    Arranged,
    Columns,
    Format,
    ancestors,
    clock_s,
    into_sessions,
    settle_outputs,
)
from kvsim.trace.formats.mooncake import REQUEST_ID_KEYS, REQUEST_KEYS, in_turn_order, read_requests
from kvsim.trace.io.context import ReadContext
from kvsim.trace.io.token_batch import ABSENT, Field


def _read(records: Field, context: ReadContext) -> Columns:
    records["timestamp"].required()
    return {
        "chat": records["chat_id"].required().codes(),
        "parent": records["parent_chat_id"].codes(),
        "instant": records["timestamp"].instants(1),
        **read_requests(records, context)[0],
    }


def _arrange(columns: Columns, context: ReadContext) -> Arranged:
    settle_outputs(columns, "output_length", context)
    columns["start_s"] = clock_s(columns["instant"], 1, columns, context)
    columns["session"] = ancestors(columns["chat"], columns["parent"], columns, context)
    return into_sessions(in_turn_order(columns), context)


BAILIAN = Format(
    "bailian",
    keys=(*REQUEST_KEYS, "chat_id", "parent_chat_id"),
    id_keys=REQUEST_ID_KEYS,
    recognise=lambda records: records["chat_id"].given & (records["parent_chat_id"].places != ABSENT),
    read=_read,
    arrange=_arrange,
    hashes_partial_block=True,
    usual_block_size=16,
)
