"""What a format provides, and the steps that several formats share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvsim.trace.chains import IdRuns
from kvsim.trace.columns import in_order_of_appearance
from kvsim.trace.io.context import ReadContext
from kvsim.trace.io.token_batch import ABSENT, Field, Mask
from kvsim.trace.trace import Groups, Sessions
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim_kernels.jit import Floats, Ints

Columns = dict[str, NDArray[Any]]

UNIX_TIMES_S = (1e9, 4e9)  # the years 2001 to 2096
_UNITS = {1: "seconds", 10**3: "milliseconds", 10**6: "microseconds", 10**9: "nanoseconds"}


class Arranged(NamedTuple):
    """A trace before its block size is settled.

    The columns are in the trace's order: those of `file_and_line` and `prompts`, `start_s`, `input_tokens`,
    `output_tokens` and `block_size` (0 where none is declared), and any others of `Requests` and `Origin`.
    """

    columns: Columns
    groups: Groups | None = None
    sessions: Sessions | None = None
    global_ids: bool = True


@dataclass(frozen=True)
class Format:
    name: str
    keys: tuple[str, ...]
    """Every key that it reads, at any depth. Values under keys that no format lists are never kept."""
    recognise: Callable[[Field], Mask]
    """Which records are of this format."""
    read: Callable[[Field, ReadContext], Columns]
    """Checks one batch's records. After `BadValues` it may be called again with fewer."""
    arrange: Callable[[Columns, ReadContext], Arranged]
    """Takes the rows of all batches, in file order."""
    hashes_partial_block: bool
    """Whether a prompt's last id may stand for less than a block, and still hit."""
    id_keys: tuple[str, ...] = ()
    """The keys that hold lists of block ids."""
    usual_block_size: int | None = None
    """Taken where the file states none and this one fits its lengths."""
    is_log: bool = False
    """An agent's log, whose files may be empty, and whose records of other kinds are passed over."""
    lack: str = ""
    """What is missing from a file of this format in which no request is found."""


def take(columns: Columns, chosen: Mask | Ints) -> Columns:
    return {name: column[chosen] for name, column in columns.items()}


def join(parts: list[Columns]) -> Columns:
    """End to end, emptying the parts. A column that a part lacks is missing there: NaN, ABSENT, or no tokens."""
    sizes, joined = [len(part["file"]) for part in parts], {}
    for name, dtype in {name: column.dtype for part in parts for name, column in part.items()}.items():
        missing = (
            np.nan if dtype.kind == "f" else 0 if dtype.kind == "b" or name.endswith("_tokens") else ABSENT
        )
        joined[name] = np.concatenate(
            [
                part.pop(name) if name in part else np.full(size, missing, dtype)
                for part, size in zip(parts, sizes, strict=True)
            ]
        )
    return joined


def file_and_line(objects: Field) -> Columns:
    return {"file": objects.column("file"), "line": objects.column("line")}


def place_of(columns: Columns, row: int | np.integer, context: ReadContext) -> str:
    return context.place(columns["file"][row], columns["line"][row])


def prompts(runs: IdRuns, context: ReadContext, scope: Ints | None = None) -> Columns:
    """Put lists of ids into the prefix tree, in one scope unless others are given."""
    id_runs = np.diff(runs.first_run)
    node, offset = context.tree.add(runs, np.zeros_like(id_runs) if scope is None else scope)
    return {"node": node, "offset": offset, "listed_blocks": runs.counts(), "id_runs": id_runs}


def no_prompts(rows: int) -> Columns:
    """For requests that have no ids."""
    zeros = {name: np.zeros(rows, np.int64) for name in ("offset", "listed_blocks", "block_size")}
    return {"node": np.full(rows, -1), **zeros}


def clock_s(instants: Floats, per_second: int, columns: Columns, context: ReadContext) -> Floats:
    """Times in seconds. Unix times, whose size gives their unit away, count from the earliest."""
    earliest = np.fmin.reduce(instants, initial=np.inf)
    for unit, word in _UNITS.items():
        if UNIX_TIMES_S[0] <= earliest / unit < UNIX_TIMES_S[1]:
            if unit != per_second:
                context.notes.append(f"the times are read as Unix {word}, not as {_UNITS[per_second]}")
            instants, per_second = instants - earliest, unit
    times_s = instants / per_second
    if (late := times_s > limits.MAX_TRACE_SPAN_S).any():
        raise InputError(
            f"{place_of(columns, late.argmax(), context)}: the time is beyond the limit of ten years from the "
            f"trace's start. Give all times in {_UNITS[per_second]} on one clock."
        )
    return times_s


def settle_outputs(columns: Columns, key: str, context: ReadContext) -> None:
    """Fill in missing output lengths. If most are missing, all become 0, which marks a trace that cannot be timed."""
    known, tokens = columns["has_output"], columns["output_tokens"]
    if 2 * known.sum() < len(known):
        tokens[:] = 0
        context.note_count(f"it cannot be timed. Requests with no {key}", (~known).sum())
    elif not known.all():
        tokens[~known] = mean = round(tokens[known].mean())
        context.note_count(f"requests with no {key}, which get the others' mean of {mean:,}", (~known).sum())


def ancestors(names: Ints, parents: Ints, columns: Columns, context: ReadContext) -> Ints:
    """For each row, the name at the top of its line of parents. A parent that no row is named for ends a line."""
    top = np.arange(len(context.labels.texts) + 1)
    top[-1] = ABSENT
    linked = np.isin(parents, names) & (names != ABSENT) & (parents != ABSENT) & (parents != names)
    top[names[linked]] = parents[linked]
    is_top = top == np.append(np.arange(len(top) - 1), ABSENT)
    for _ in range(len(top).bit_length()):
        top = top[top]
    if (circular := ~is_top[top[names]]).any():
        place = place_of(columns, circular.argmax(), context)
        raise InputError(f"{place}: its line of parents goes round in a circle. Mend the parent ids.")
    return top[names]


def into_sessions(columns: Columns, context: ReadContext, *, global_ids: bool = True) -> Arranged:
    """Gather rows by their `session` and `agent` codes, keeping their order otherwise.

    A row with no session is one by itself. A subagent's rows stand together, where its first one stood.
    """
    rows = np.arange(len(columns["session"]))
    session, first_rows = in_order_of_appearance(
        np.where(columns["session"] == ABSENT, -1 - rows, columns["session"])
    )
    agent = columns.get("agent", np.full(len(rows), ABSENT))
    has_root = np.bincount(session, agent == ABSENT) > 0
    in_group = (agent != ABSENT) & has_root[session]
    entry, entry_rows = in_order_of_appearance(
        np.where(in_group, session * len(context.labels.texts) + agent, -1 - rows)
    )
    order = np.lexsort((entry, session))
    texts = context.labels.texts
    names = tuple(
        texts[code] if code != ABSENT else f"request-{row}"
        for code, row in zip(columns["session"][first_rows].tolist(), first_rows.tolist(), strict=True)
    )

    opens_entry = entry_rows[entry[order]] == order
    columns, session, in_group, agent = take(columns, order), session[order], in_group[order], agent[order]
    first_request = np.searchsorted(session, np.arange(len(names) + 1))
    entries = np.cumsum(opens_entry)
    outer = entries - entries[first_request[session]]
    heads = opens_entry & in_group
    columns |= {"outer": outer, "group": np.where(in_group, np.cumsum(heads) - 1, -1)}
    groups = Groups(
        agent_id=tuple(texts[code] for code in agent[heads]),
        session=session[heads],
        outer=outer[heads],
        start_s=columns["start_s"][heads],
        duration_s=np.full(heads.sum(), np.nan),
        preamble_tokens=np.zeros(heads.sum(), np.int64),
    )
    return Arranged(
        columns, groups, Sessions(names, first_request, np.zeros(len(names), np.int64)), global_ids
    )
