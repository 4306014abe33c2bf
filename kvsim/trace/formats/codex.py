"""Codex CLI's session logs. Only token counts, times and ids are read, never a message's content."""

import numpy as np

from kvsim.trace.formats.agent_logs import arrange_calls
from kvsim.trace.formats.base import Arranged, Columns, Format, file_and_line, take
from kvsim.trace.io.context import ReadContext
from kvsim.trace.io.token_batch import ABSENT, Field, Mask
from kvsim_kernels.jit import Ints
from kvsim_kernels.scan.state import Kind

_KEYS = (
    "type", "timestamp", "payload", "id", "forked_from_id", "model", "info", "last_token_usage",
    "total_token_usage", "input_tokens", "cached_input_tokens", "output_tokens",
)  # fmt: skip
_RECORDS = ("session_meta", "turn_context", "event_msg", "response_item", "compacted")
_TO_MODEL = ("user_message", "function_call_output", "custom_tool_call_output", "tool_search_output")
_FROM_MODEL = ("reasoning", "function_call", "custom_tool_call", "local_shell_call", "agent_message")


def _recognise(records: Field) -> Mask:
    return records["type"].is_among(_RECORDS) & (records["payload"].kinds == Kind.OBJECT)


def _read(records: Field, context: ReadContext) -> Columns:
    records = records.take(_recognise(records))
    payload = records["payload"]
    meta, turn = (payload.where(records["type"].equals(kind)) for kind in ("session_meta", "turn_context"))
    counts = payload.where(payload["type"].equals("token_count"))["info"]
    last, total = counts["last_token_usage"], counts["total_token_usage"]
    last.refuse(counts.given & ~last.given, "is needed")
    for name in ("input_tokens", "output_tokens"):
        last[name].refuse(last.given & ~last[name].given, "is needed")
    return {
        **file_and_line(records),
        "time_ms": records["timestamp"].required().instants(1000),
        "session": meta["id"].codes(),
        "forked_from": meta["forked_from_id"].codes(),
        "model": turn["model"].codes(),
        "to_model": payload["type"].is_among(_TO_MODEL) | records["type"].equals("turn_context"),
        "from_model": payload["type"].is_among(_FROM_MODEL),
        "total": np.nan_to_num(total["input_tokens"].numbers()),
        "input_tokens": last["input_tokens"].tokens(),
        "cached_tokens": last["cached_input_tokens"].tokens(),
        "output_tokens": last["output_tokens"].tokens(),
    }


def _carried(codes: Ints, file: Ints) -> Ints:
    """For each row, the latest code that its file has given."""
    is_set = (codes != ABSENT) | (np.diff(file, prepend=-1) != 0)
    return codes[np.flatnonzero(is_set)[np.cumsum(is_set) - 1]]


def _families(records: Columns) -> Ints:
    """The session from which each row's was forked in the end, or else its own."""
    forks = take(records, records["forked_from"] != ABSENT)
    parents = dict(zip(forks["session"].tolist(), forks["forked_from"].tolist(), strict=True))
    family = records["session"].copy()
    for fork, top in parents.items():
        for _ in parents:
            if (top := parents.get(top, top)) not in parents:
                break
        family[records["session"] == fork] = top
    return family


def _arrange(records: Columns, context: ReadContext) -> Arranged:
    """A call is counted after it ends, maybe more than once, and maybe only after its tools have answered."""
    session = _carried(records["session"], records["file"])
    unnamed = np.array([context.labels.code(f"session-{file}") for file in range(len(context.files))])
    records["session"] = np.where(session == ABSENT, unnamed[records["file"]], session)
    records["model"] = _carried(records["model"], records["file"])
    # A fork copies its parent's calls, which their running totals identify.
    identity = (_families(records), records["total"], records["input_tokens"], records["output_tokens"])
    records["call"] = np.unique(np.column_stack(identity), axis=0, return_inverse=True)[1].ravel()
    rows, spans_ms, seen, place = [], [], set(), None
    columns = ("file", "session", "call", "time_ms", "to_model", "from_model", "input_tokens")
    for row, (file, name, call, time_ms, to_model, from_model, tokens) in enumerate(
        zip(*(records[column].tolist() for column in columns), strict=True)
    ):
        if place != (file, name):
            place, asked_ms, start_ms, end_ms = (file, name), time_ms, None, time_ms
        if to_model:
            asked_ms = time_ms
        elif from_model:
            start_ms, end_ms = asked_ms if start_ms is None else start_ms, time_ms
        elif tokens and (place, call) not in seen:
            seen.add((place, call))
            start_ms, end_ms = (asked_ms, time_ms) if start_ms is None else (start_ms, end_ms)
            rows.append(row)
            spans_ms.append((min(start_ms, end_ms), end_ms))
            asked_ms, start_ms = max(asked_ms, end_ms), None
    calls = take(records, np.array(rows, np.int64))
    calls["start_ms"], calls["time_ms"] = np.array(spans_ms).reshape(-1, 2).T
    calls["agent"] = np.full(len(rows), ABSENT)
    return arrange_calls(calls, context)


CODEX = Format("codex", _KEYS, _recognise, _read, _arrange, hashes_partial_block=False, is_log=True)
