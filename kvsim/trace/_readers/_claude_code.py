"""Claude Code's session logs. Only token counts, times and ids are read, never a message's content.

The logs have no hashes, so a prompt is taken to extend its agent's previous one, unless it is shorter.
"""

import numpy as np

from kvsim.trace._chains import IdRuns
from kvsim.trace._readers._format import (
    Arranged,
    Columns,
    Format,
    file_and_line,
    in_order_of_appearance,
    into_sessions,
    prompts,
    take,
)
from kvsim.trace._readers._reading import Reading
from kvsim.trace._readers._tape import ABSENT, Field, Mask
from kvsim_kernels._jit import Ints
from kvsim_kernels._scan.state import Kind

_BLOCK_SIZE = 64
_PROMPT_PARTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def _are_turns(records: Field) -> Mask:
    return records["type"].equals("user") | records["type"].equals("assistant")


def _read(records: Field, reading: Reading) -> Columns:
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
        "output_tokens": usage["output_tokens"].required().tokens(),
    }
    agent = turns["agentId"].codes()
    agent[agent == ABSENT] = reading.labels.code("sidechain")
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


def _by_agent(columns: Columns, within: Ints) -> tuple[Columns, Mask]:
    """Sort rows by agent and then by `within`. Also says which follow a row of the same agent."""
    columns = take(columns, np.lexsort((within, columns["agent"], columns["session"])))
    same = (np.diff(columns["session"], prepend=-2) == 0) & (np.diff(columns["agent"], prepend=-2) == 0)
    return columns, same


def _calls(turns: Columns) -> Columns:
    """One row a model call, which the log spreads over several records and may copy into a resumed session."""
    turns, follows = _by_agent(turns, np.arange(len(turns["call"])))
    time_ms = turns["time_ms"]
    turns["start_ms"] = np.where(follows, np.minimum(np.roll(time_ms, 1), time_ms), time_ms)
    replies = take(turns, turns["call"] != ABSENT)
    call, first_rows = in_order_of_appearance(replies["call"])
    calls = take(replies, first_rows)
    for name in ("time_ms", "input_tokens", "output_tokens"):
        np.maximum.at(calls[name], call, replies[name])
    return calls


def _arrange(turns: Columns, reading: Reading) -> Arranged:
    calls = _calls(turns)
    reading.tally("calls left out for having no prompt tokens", (calls["input_tokens"] == 0).sum())
    calls = take(calls, calls["input_tokens"] > 0)
    calls, follows = _by_agent(calls, calls["start_ms"])
    context = np.cumsum(~follows | (np.diff(calls["input_tokens"], prepend=0) < 0), dtype=np.int64)
    block_size = reading.block_size or _BLOCK_SIZE
    runs = IdRuns(np.arange(len(context) + 1), np.zeros_like(context), calls["input_tokens"] // block_size)
    calls |= prompts(runs, reading, scope=context)
    del calls["id_runs"]
    calls = take(calls, np.argsort(calls["start_ms"], kind="stable"))
    session, first_rows = in_order_of_appearance(calls["session"])
    calls["start_s"] = (calls["start_ms"] - calls["start_ms"][first_rows][session]) / 1000
    calls["api_time_s"] = (calls["time_ms"] - calls["start_ms"]) / 1000
    calls["block_size"] = np.full(len(session), block_size)
    return into_sessions(calls, reading, global_ids=False)


CLAUDE_CODE = Format(
    "claude-code",
    recognise=lambda records: _are_turns(records) & records["sessionId"].given,
    read=_read,
    arrange=_arrange,
    hashes_partial_block=False,
    has_empty_files=True,
)
