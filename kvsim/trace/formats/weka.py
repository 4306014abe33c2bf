"""WEKA: one record a session, with its requests and subagent groups."""

import numpy as np

from kvsim.trace.columns import in_order_of_appearance, offsets_of, ranges
from kvsim.trace.formats.base import Arranged, Columns, Format, file_and_line, prompts, take
from kvsim.trace.io.context import ReadContext
from kvsim.trace.io.token_batch import ABSENT, Field, Mask
from kvsim.trace.trace import Groups, Sessions
from kvsim_kernels.jit import Floats, Ints
from kvsim_kernels.scan.state import Kind

_KEYS = (
    "id", "block_size", "hash_id_scope", "tool_tokens", "system_tokens", "requests", "type", "t", "in", "out",
    "api_time", "think_time", "model", "agent_id", "duration_ms",
)  # fmt: skip
_TOLERANCE_S = 1e-6


def _are_groups(items: Field) -> Mask:
    return items["type"].equals("subagent") | items["requests"].given


def _flatten(entries: Field, is_group: Mask, start_s: Floats) -> tuple[Field, Ints, Floats]:
    """Put each group's requests in its place. Gives the requests, the entry of each, and their starts."""
    items, entry = entries, np.arange(len(entries))
    while is_group.any():
        inner, counts = items["requests"].items()
        inner_s = inner["t"].required().seconds()
        # Some producers time a group's calls from the group's start. Its first call shows which kind this is.
        first_s = np.append(inner_s, 0)[offsets_of(counts)[:-1]]
        inner_s += np.repeat(np.where(first_s < start_s - _TOLERANCE_S, start_s, 0), counts)
        sizes = np.where(is_group, counts, 1)
        slots = ranges(offsets_of(sizes)[:-1], counts)
        places, entry, start_s = items.places.repeat(sizes), entry.repeat(sizes), start_s.repeat(sizes)
        places[slots], start_s[slots] = inner.places, inner_s
        items = Field(items.batch, places, items.name)
        is_group = _are_groups(items)
    return items, entry, start_s


def _read(records: Field, context: ReadContext) -> Columns:
    entries, counts = records["requests"].required().items()
    scope = records["hash_id_scope"]
    is_global = scope.equals("global")
    scope.refuse(scope.given & ~is_global & ~scope.equals("local"), 'must be "local" or "global"')
    serial = context.records + np.arange(len(records))
    of_sessions = {
        "serial": serial,
        "name": records["id"].codes(),
        "block_size": records["block_size"].tokens(least=1),
        "preamble_tokens": records["tool_tokens"].tokens() + records["system_tokens"].tokens(),
        "is_global": is_global,
    }
    is_group, entry_start_s = _are_groups(entries), entries["t"].required().seconds()
    of_entries = {
        "outer": ranges(np.zeros_like(counts), counts),
        "in_group": is_group,
        "agent": entries["agent_id"].codes(),
        "group_start_s": entry_start_s,
        "group_preamble_tokens": entries["tool_tokens"].tokens() + entries["system_tokens"].tokens(),
        "duration_s": entries["duration_ms"].seconds(1000),
    }
    requests, entry, start_s = _flatten(entries, is_group, entry_start_s)
    session = np.repeat(np.arange(len(records)), counts)[entry]
    think_time = requests["think_time"].only(Kind.NUMBER)
    return {
        **take(of_sessions, session),
        **take(of_entries, entry),
        **file_and_line(requests),
        "start_s": start_s,
        "api_time_s": np.fmax(requests["api_time"].seconds(signed=True), 0),
        "think_time_s": np.where(think_time.given, think_time.column("number"), np.nan),
        "input_tokens": requests["in"].required().tokens(),
        "output_tokens": requests["out"].required().tokens(),
        "model": requests["model"].codes(),
        **prompts(requests["hash_ids"].ids(), context, np.where(is_global, 0, 1 + serial)[session]),
    }


def _names(codes: Ints, stem: str, context: ReadContext) -> tuple[str, ...]:
    texts = context.labels.texts
    return tuple(f"{stem}-{at}" if code == ABSENT else texts[code] for at, code in enumerate(codes.tolist()))


def _arrange(columns: Columns, context: ReadContext) -> Arranged:
    session, first_rows = in_order_of_appearance(columns["serial"])
    names = _names(columns["name"][first_rows], "session", context)
    context.note_count("sessions left out for having no requests", context.records - len(names))
    context.note_count(
        "sessions that repeat an earlier one's id, and are kept apart", len(names) - len(set(names))
    )
    sessions = Sessions(names, np.append(first_rows, len(session)), columns["preamble_tokens"][first_rows])
    opens_entry = (np.diff(session, prepend=-1) != 0) | (np.diff(columns["outer"], prepend=-1) != 0)
    heads = opens_entry & columns["in_group"]
    groups = Groups(
        agent_id=_names(columns["agent"][heads], "agent", context),
        session=session[heads],
        outer=columns["outer"][heads],
        start_s=columns["group_start_s"][heads],
        duration_s=columns["duration_s"][heads],
        preamble_tokens=columns["group_preamble_tokens"][heads],
    )
    columns["group"] = np.where(columns["in_group"], np.cumsum(heads) - 1, -1)
    return Arranged(columns, groups, sessions, global_ids=bool(columns["is_global"].any()))


WEKA = Format(
    "weka",
    keys=(*_KEYS, "input_length"),
    id_keys=("hash_ids",),
    recognise=lambda records: records["requests"].given & ~records["input_length"].given,
    read=_read,
    arrange=_arrange,
    hashes_partial_block=False,
)
