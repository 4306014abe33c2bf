"""TraceLab's rounds: one model call a record, with the prefix that the provider had cached, and no hashes."""

import numpy as np

from kvsim.trace.columns import in_order_of_appearance, run_heads, run_starts
from kvsim.trace.formats.base import Arranged, Columns, Format, file_and_line, into_sessions, no_prompts, take
from kvsim.trace.io.context import ReadContext
from kvsim.trace.io.token_batch import Field
from kvsim_kernels.jit import Floats

_KEYS = (
    "session_id", "round_index", "model", "input_tokens_total", "prefix_tokens", "output_tokens", "timing_events",
    "event_type", "timestamp",
)  # fmt: skip
_TO_MODEL = ("user_message", "tool_result")
_FROM_MODEL = ("text", "reasoning", "tool_call")


def _read(records: Field, context: ReadContext) -> Columns:
    """A call starts with the last input that it waited for, and ends with its last output."""
    events, counts = records["timing_events"].items()
    row, time_ms = np.repeat(np.arange(len(records)), counts), events["timestamp"].instants(1000)
    asked_ms, first_ms, last_ms = (np.full(len(records), np.nan) for _ in range(3))
    inputs, outputs = (events["event_type"].is_among(kinds) for kinds in (_TO_MODEL, _FROM_MODEL))
    np.fmax.at(asked_ms, row[inputs], time_ms[inputs])
    np.fmin.at(first_ms, row[outputs], time_ms[outputs])
    np.fmax.at(last_ms, row[outputs], time_ms[outputs])
    start_ms: Floats = np.where(np.isnan(asked_ms), first_ms, asked_ms)
    return {
        **file_and_line(records),
        **no_prompts(len(records)),
        "session": records["session_id"].required().codes(),
        "round": records["round_index"].required().numbers(),
        "model": records["model"].codes(),
        "start_s": start_ms / 1000,
        "api_time_s": np.fmax(last_ms - start_ms, 0) / 1000,
        "input_tokens": records["input_tokens_total"].required().tokens(),
        "cached_tokens": records["prefix_tokens"].tokens(),
        "output_tokens": records["output_tokens"].required().tokens(),
    }


def _arrange(columns: Columns, context: ReadContext) -> Arranged:
    context.note_count("rounds left out for having no prompt tokens", (columns["input_tokens"] == 0).sum())
    columns = take(columns, columns["input_tokens"] > 0)
    if not len(columns["file"]):
        return Arranged(columns)
    columns = take(columns, np.lexsort((columns["round"], in_order_of_appearance(columns["session"])[0])))
    starts, start_s = run_starts(columns["session"]), columns["start_s"]
    context.note_count("rounds with no time, which follow the one before at once", np.isnan(start_s).sum())
    start_s -= np.repeat(np.fmin.reduceat(start_s, starts[:-1]), np.diff(starts))
    rows = np.arange(len(start_s))
    timed = np.maximum.accumulate(np.where(np.isnan(start_s), run_heads(starts), rows))
    start_s = np.nan_to_num(start_s)[timed] + np.where(timed < rows, columns["api_time_s"][timed], 0)
    return into_sessions(columns | {"start_s": np.round(start_s, 6)}, context, global_ids=False)


TRACELAB = Format(
    "tracelab",
    _KEYS,
    lambda records: records["input_tokens_total"].given & records["round_index"].given,
    _read,
    _arrange,
    hashes_partial_block=False,
)
