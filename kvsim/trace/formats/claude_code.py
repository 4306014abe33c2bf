"""Claude Code's session logs. Only token counts, times and ids are read, never a message's content."""

import numpy as np

from kvsim.trace.formats.agent_logs import arrange_calls
from kvsim.trace.formats.base import Arranged, Columns, Format, file_and_line, take
from kvsim.trace.io.context import ReadContext
from kvsim.trace.io.token_batch import ABSENT, Field, Mask
from kvsim_kernels.scan.state import Kind

_KEYS = (
    "type", "timestamp", "sessionId", "agentId", "isSidechain", "message", "id", "model", "usage",
    "output_tokens",
)  # fmt: skip
_PROMPT_PARTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def _are_turns(records: Field) -> Mask:
    return records["type"].equals("user") | records["type"].equals("assistant")


def _read(records: Field, context: ReadContext) -> Columns:
    turns = records.take(_are_turns(records))
    turns = turns.take(~turns["message"].only(Kind.OBJECT)["model"].equals("<synthetic>"))
    is_reply = turns["type"].equals("assistant")
    replies = turns["message"].only(Kind.OBJECT).take(is_reply).required()
    usage = replies["usage"].required()
    usage["input_tokens"].required()
    of_replies = {
        "call": replies["id"].required().codes(),
        "model": replies["model"].codes(),
        "input_tokens": np.sum([usage[part].tokens() for part in _PROMPT_PARTS], axis=0),
        "cached_tokens": usage["cache_read_input_tokens"].tokens(),
        "output_tokens": usage["output_tokens"].required().tokens(),
    }
    agent = turns["agentId"].codes()
    agent[agent == ABSENT] = context.labels.code("sidechain")
    columns = {
        **file_and_line(turns),
        "session": turns["sessionId"].required().codes(),
        "agent": np.where(turns["isSidechain"].kinds == Kind.TRUE, agent, ABSENT),
        "time_ms": turns["timestamp"].required().instants(1000),
    }
    for name, column in of_replies.items():
        columns[name] = np.full(len(turns), ABSENT)
        columns[name][is_reply] = column
    return columns


def _arrange(turns: Columns, context: ReadContext) -> Arranged:
    """No time of sending is logged, so a call starts at its agent's record before it."""
    keys = [turns[name] for name in ("agent", "session", "file")]
    order = np.lexsort(keys)
    follows = np.logical_and.reduce([np.diff(key[order], prepend=-2) == 0 for key in keys])
    time_ms = turns["time_ms"][order]
    turns["start_ms"] = np.empty_like(time_ms)
    turns["start_ms"][order] = np.where(follows, np.minimum(np.roll(time_ms, 1), time_ms), time_ms)
    return arrange_calls(take(turns, turns["call"] != ABSENT), context)


CLAUDE_CODE = Format(
    "claude-code",
    keys=(*_KEYS, *_PROMPT_PARTS),
    recognise=lambda records: _are_turns(records) & records["sessionId"].given,
    read=_read,
    arrange=_arrange,
    hashes_partial_block=False,
    is_log=True,
)
