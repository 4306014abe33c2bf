"""One record a request: Mooncake, with the dialects of aiperf and kvcache-simulator.

In aiperf's sessions a row is an *increment*: only what its turn adds. aiperf sends all earlier rows of the session,
the replies to them, and then the row. Other tools write whole prompts under the same field names, so the rows have
to show which kind they are.
"""

import numpy as np

from kvsim.trace.chains import IdRuns
from kvsim.trace.columns import in_order_of_appearance, offsets_of, ranges, run_heads, run_numbers
from kvsim.trace.formats.base import (
    Arranged,
    Columns,
    Format,
    clock_s,
    file_and_line,
    into_sessions,
    place_of,
    prompts,
    settle_outputs,
    take,
)
from kvsim.trace.formats.block_size import settle_block_size
from kvsim.trace.io.context import ReadContext
from kvsim.trace.io.token_batch import ABSENT, Field, Mask
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim_kernels.jit import Floats, Ints

REQUEST_KEYS = ("timestamp", "input_length", "output_length", "block_size")
REQUEST_ID_KEYS = ("hash_ids", "block_tokens")

_AIPERF_BLOCK_SIZE = 512
_OWN_IDS = -(2**62)  # from here up, each session numbers the blocks that only it has
_MOSTLY = 0.75


def _block_size(records: Field, runs: IdRuns, input_tokens: Ints) -> Ints:
    """The declared size, or else what `block_tokens` shows, which must describe blocks of one size."""
    declared, field = records["block_size"].tokens(least=1), records["block_tokens"]
    if not field.given.any():
        return declared
    sizes = field.ids()
    blocks = sizes.counts()
    row = run_numbers(sizes.first_run)
    first = np.append(sizes.first_id, 0)[sizes.first_run[:-1]]
    size = np.where((declared == 0) & (blocks > 1), first, declared)
    is_last = np.diff(row, append=len(blocks)) != 0
    rest = input_tokens - (blocks - 1) * size
    expected = np.where(is_last, np.where(size > 0, np.minimum(rest, size), rest)[row], size[row])
    uneven = (
        np.bincount(row, (sizes.first_id != expected) | (sizes.length > 1) | (expected < 1), len(blocks)) > 0
    )
    field.refuse(
        field.given & (uneven | (blocks != runs.counts())),
        "must give each id the block size, and the last one what is left of the prompt",
    )
    return size


def read_requests(records: Field, runs: IdRuns, context: ReadContext, per_second: int) -> Columns:
    input_tokens = records["input_length"].required("is needed, since kvsim does not tokenise text").tokens()
    output = records["output_length"]
    return {
        **file_and_line(records),
        "instant": records["timestamp"].instants(per_second),
        "input_tokens": input_tokens,
        "output_tokens": output.tokens(),
        "has_output": output.given,
        "block_size": _block_size(records, runs, input_tokens),
        **prompts(runs, context),
    }


def in_turn_order(columns: Columns) -> Columns:
    """Sort the rows of each session that is timed throughout. A server logs requests as they end."""
    session, _ = in_order_of_appearance(columns["session"])
    is_timed = (np.bincount(session, np.isnan(columns["start_s"])) == 0)[session]
    start_s = np.where(is_timed & (columns["session"] != ABSENT), columns["start_s"], 0)
    order = np.empty_like(session)
    order[np.argsort(session, kind="stable")] = np.lexsort((start_s, session))
    return take(columns, order)


def _pace(columns: Columns, opens_session: Ints) -> None:
    """Time each turn that has no timestamp by its delay. Where a turn has both, the rest of its gap is service."""
    recorded_s, delay_s = columns["start_s"], columns["delay_s"]
    timed = ~np.isnan(recorded_s)
    waits_s = np.where(timed, 0, np.nan_to_num(delay_s))
    anchors = timed.copy()
    anchors[opens_session] = True
    anchor = np.flatnonzero(anchors)[np.cumsum(anchors) - 1]
    waited_s = np.cumsum(waits_s)
    start_s = np.where(timed, recorded_s, waits_s)[anchor] + np.round(waited_s - waited_s[anchor], 6)
    service_s: Floats = np.where(timed, np.diff(start_s, prepend=0) - delay_s, 0)
    service_s[opens_session] = 0
    columns |= {"start_s": start_s, "api_time_s": np.fmax(np.roll(service_s, -1), 0)}


def _keep_opening_ids(runs: IdRuns, file: Ints, session: Ints, context: ReadContext) -> Columns:
    """Keep the ids of each row that may open a session, until it is known whether later rows build on them."""
    counts = np.diff(runs.first_run)
    kept_runs = np.zeros_like(counts)
    firsts = np.unique(file.astype(np.int64) << 32 | (session - ABSENT), return_index=True)[1]
    kept_runs[firsts] = np.where(session == ABSENT, 0, counts)[firsts]
    chosen = ranges(runs.first_run[:-1], kept_runs)
    earlier = sum(len(each.length) for each in context.openings)
    context.openings.append(IdRuns(offsets_of(kept_runs), runs.first_id[chosen], runs.length[chosen]))
    leading_id = np.zeros_like(counts)
    leading_id[counts > 0] = runs.first_id[runs.first_run[:-1][counts > 0]]
    return {"leading_id": leading_id, "kept_at": earlier + offsets_of(kept_runs)[:-1]}


def _are_increments(columns: Columns, first_request: Ints) -> bool:
    """Whole prompts begin as the turn before did. Without ids to show that, they grow and have no `delay`."""
    later = np.setdiff1d(np.arange(first_request[-1]), first_request)
    if not len(later):
        return False
    listed, ids, tokens = columns["listed_blocks"], columns["leading_id"], columns["input_tokens"]
    have_ids = (listed[later] > 0) & (listed[later - 1] > 0)
    alike = have_ids & (ids[later] == ids[later - 1])
    # A lone id may be of a partial block, which changes as it fills.
    unlike = have_ids & ~alike & (listed[later - 1] > 1)
    if alike.any() or unlike.any():
        return bool(unlike.sum() > _MOSTLY * (alike | unlike).sum())
    has_delays = not np.isnan(columns["delay_s"][later]).all()
    return has_delays or bool((tokens[later] > tokens[later - 1]).mean() < _MOSTLY)


def _accumulate(columns: Columns, first_request: Ints, context: ReadContext) -> None:
    """Turn increments into whole prompts. Only a first turn's blocks can be shared, since replies follow it."""
    usual = _AIPERF_BLOCK_SIZE if columns["listed_blocks"].any() else None
    block_size = settle_block_size(columns, usual, context)
    session, opening = run_numbers(first_request), run_heads(first_request)
    history = offsets_of(columns["input_tokens"] + columns["output_tokens"])[:-1]
    tokens = history - history[opening] + columns["input_tokens"]
    if (long := tokens > limits.MAX_REQUEST_TOKENS).any():
        raise InputError(
            f"{place_of(columns, long.argmax(), context)}: its session's turns add up to more than the limit of "
            f"{limits.MAX_REQUEST_TOKENS:,} tokens. Check that each conversation has its own session_id."
        )
    grows: Mask = (np.diff(first_request) > 1)[session]
    shared = np.minimum(columns["listed_blocks"], columns["input_tokens"] // block_size)[opening][grows]
    blocks = tokens[grows] // block_size

    # Each list is the runs of its session's first row, cut to the shared blocks, and then one run of its own.
    counts = columns["id_runs"][opening][grows]
    kept = ranges(columns["kept_at"][opening][grows], counts)
    kept_ids, kept_lengths = (
        np.concatenate([getattr(each, name) for each in context.openings])[kept]
        for name in ("first_id", "length")
    )
    starts = offsets_of(kept_lengths)
    within = starts[:-1] - np.repeat(starts[offsets_of(counts)[:-1]], counts)
    kept_lengths = np.clip(np.repeat(shared, counts) - within, 0, kept_lengths)
    ends = np.cumsum(counts)
    first_id = np.insert(kept_ids, ends, _OWN_IDS + (session[grows] << 32))
    runs = IdRuns(offsets_of(counts + 1), first_id, np.insert(kept_lengths, ends, blocks - shared))
    for name, column in prompts(runs, context).items():
        columns[name][grows] = column
    columns |= {"input_tokens": tokens, "block_size": np.full(len(tokens), block_size)}
    context.notes.append(
        "its rows are read as aiperf sends them: each adds to its session's earlier turns. If they are whole "
        "prompts, give them as CSV"
    )


def _read(records: Field, context: ReadContext) -> Columns:
    session, runs = records["session_id"].codes(), records["hash_ids"].ids()
    return {
        "session": session,
        "delay_s": records["delay"].seconds(1000),
        **read_requests(records, runs, context, 1000),
        **_keep_opening_ids(runs, records.column("file"), session, context),
    }


def _arrange(columns: Columns, context: ReadContext) -> Arranged:
    settle_outputs(columns, "output_length", context)
    columns["start_s"] = clock_s(columns["instant"], 1000, columns, context)
    untimed = np.isnan(columns["start_s"]) & np.isnan(columns["delay_s"])
    if untimed.all():
        context.notes.append("no request has a time, so all are due at once, in file order")
    if (columns["session"] != ABSENT).any():
        arranged = into_sessions(in_turn_order(columns), context)
        assert arranged.sessions
        columns, first_request = arranged.columns, arranged.sessions.first_request
        _pace(columns, first_request[:-1])
        if context.container != "CSV" and _are_increments(columns, first_request):
            _accumulate(columns, first_request, context)
        return arranged
    if untimed.any() and not np.isnan(columns["start_s"]).all():
        place = place_of(columns, untimed.argmax(), context)
        context.drop(int(untimed.sum()), f'{place}: "timestamp" is missing, but other requests have one')
        columns = take(columns, ~untimed)
    _pace(columns, np.zeros(1, np.int64))
    return Arranged(columns)


MOONCAKE = Format(
    "mooncake",
    keys=(*REQUEST_KEYS, "session_id", "delay"),
    id_keys=REQUEST_ID_KEYS,
    recognise=lambda records: (
        records["input_length"].given | records["output_length"].given | records["hash_ids"].given
    ),
    read=_read,
    arrange=_arrange,
    hashes_partial_block=True,
)
