"""One record a request: Mooncake, with the dialects of aiperf and kvcache-simulator, and lists of token ids.

fields.py has the other names that each field goes by.

In aiperf's sessions a row is an *increment*: only what its turn adds. aiperf sends all earlier rows of the session,
the replies to them, and then the row. Other tools write whole prompts under the same field names, so the rows have
to show which kind they are.
"""

from collections.abc import Mapping

import numpy as np

from kvsim.trace.chains import IdRuns
from kvsim.trace.columns import in_order_of_appearance, offsets_of, ranges, run_heads, run_numbers
from kvsim.trace.formats import fields, token_ids
from kvsim.trace.formats.base import (
    UNIX_TIMES_S,
    Arranged,
    Columns,
    Format,
    ancestors,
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
from kvsim_kernels.scan.state import Kind

REQUEST_KEYS = fields.KEYS
REQUEST_ID_KEYS = (*fields.ID_KEYS, "block_tokens")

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


def read_requests(records: Field, context: ReadContext) -> tuple[Columns, IdRuns]:
    """All but the times. Also gives the block ids."""
    length, hashes, tokens = map(records.first_of, (fields.INPUT, fields.HASH_IDS, fields.INPUT_IDS))
    length.refuse(~length.given & ~tokens.given, "is needed, since kvsim does not tokenise text")
    runs, token_runs = hashes.ids(), tokens.ids()
    input_tokens = np.where(length.given, length.tokens(), token_runs.counts())
    block_size = _block_size(records, runs, input_tokens)
    if (by_token := tokens.given & ~hashes.given).any():
        hashes.refuse(hashes.given, "other requests have token ids in its place. Give one kind")
        size = int(block_size.max()) or context.block_size or token_ids.BLOCK_SIZE
        runs = token_ids.hash_blocks(token_runs, size)
        block_size[by_token & (block_size == 0)] = size
    output, output_ids = records.first_of(fields.OUTPUT), records.first_of(fields.OUTPUT_IDS)
    columns = {
        **file_and_line(records),
        "input_tokens": input_tokens,
        "output_tokens": np.where(output.given, output.tokens(), output_ids.ids().counts()),
        "has_output": output.given | output_ids.given,
        "block_size": block_size,
    }
    if (turn := records.first_of(fields.TURN)).given.any():
        columns["turn"] = turn.numbers()
    return columns | prompts(runs, context), runs


def _arrivals_ms(records: Field) -> Floats:
    """From the first name that each record has."""
    found_ms = np.full(len(records), np.nan)
    for name in records.batch.present(fields.ARRIVAL):
        field, unit = records[name].where(np.isnan(found_ms)), fields.ARRIVAL[name]
        if name == "timestamp":
            beside = {**fields.TIMESTAMP_UNIT_BESIDE, "hash_ids": 1000}
            unit = next(
                (beside[key] for key in records.batch.present(beside) if records[key].given.any()), None
            )
        instants = field.instants(unit or 1000)
        if unit is None:  # the size of a Unix time shows its unit, which `clock_s` finds
            field.refuse(
                instants < UNIX_TIMES_S[0], "its unit is not known, so name it timestamp_s or timestamp_ms"
            )
        found_ms = np.where(field.given, instants * (1000 / (unit or 1000)), found_ms)
    return found_ms


def _lengths_s(records: Field, names: Mapping[str, int], *, signed: bool = False) -> Floats:
    found_s = np.full(len(records), np.nan)
    for name in reversed(records.batch.present(names)):
        found_s = np.where(records[name].given, records[name].seconds(names[name], signed=signed), found_s)
    return found_s


def _place(field: Field, chosen: Mask, context: ReadContext) -> str:
    return context.place(field.column("file")[chosen][0], field.column("line")[chosen][0])


def _refuse_unusable(records: Field, context: ReadContext) -> None:
    """No record is at fault, so --skip-bad does not get past this."""
    for name in records.batch.present(fields.UNUSABLE):
        field = records[name]
        is_zero = (field.kinds == Kind.NUMBER) & (field.column("number") == 0)
        is_empty = (field.kinds == Kind.LIST) & (field.only(Kind.LIST).elements()[1] == 0)
        if (is_set := field.given & ~is_zero & ~is_empty & ~field.equals("")).any():
            raise fields.unusable(name, _place(field, is_set, context))


def _dependencies(records: Field, context: ReadContext) -> Columns:
    """Dynamo's agentic rows name the requests that they wait for."""
    if not records.batch.present(["wait_for", "request_id"]):
        return {}
    awaited, counts = records["wait_for"].elements()
    if (counts > 1).any():
        raise _joins(_place(records, counts > 1, context))
    columns = {"request": records["request_id"].codes(), "awaited": np.full(len(records), ABSENT)}
    columns["awaited"][counts > 0] = awaited.codes()
    return columns


def _joins(place: str) -> InputError:
    return InputError(
        f'{place}: "wait_for" can be replayed only where it names the "request_id" of the turn before, in the '
        "same session. Give sessions that fork and join in WEKA's format."
    )


def _check_dependencies(columns: Columns, first_request: Ints, context: ReadContext) -> None:
    before = np.roll(columns["request"], 1)
    before[first_request[:-1]] = ABSENT
    if (stray := (columns["awaited"] != ABSENT) & (columns["awaited"] != before)).any():
        raise _joins(place_of(columns, stray.argmax(), context))


def in_turn_order(columns: Columns) -> Columns:
    """Sort each session by time and then by turn, where all its rows have those. A server logs requests as they end."""
    session, _ = in_order_of_appearance(columns["session"])
    keys = []
    for name in ("turn", "start_s"):
        if name in columns:
            is_whole = (np.bincount(session, np.isnan(columns[name])) == 0)[session]
            keys.append(np.where(is_whole & (columns["session"] != ABSENT), columns[name], 0))
    order = np.empty_like(session)
    order[np.argsort(session, kind="stable")] = np.lexsort((*keys, session))
    return take(columns, order)


def _starts(recorded_s: Floats, delay_s: Floats, opens_session: Ints) -> Floats:
    """Each is the last timestamp of its session, and the delays since. A long trace has no room for many copies."""
    anchors = ~np.isnan(recorded_s)
    waited_s = np.where(anchors, 0, np.nan_to_num(delay_s))
    start_s = np.where(anchors, recorded_s, waited_s)
    anchors[opens_session] = True
    anchor = np.flatnonzero(anchors)[np.cumsum(anchors) - 1]
    start_s = start_s[anchor]
    np.cumsum(waited_s, out=waited_s)
    waited_s -= waited_s[anchor]
    start_s += waited_s.round(6, out=waited_s)
    return start_s


def _pace(columns: Columns, opens_session: Ints) -> None:
    """Time each turn that has no timestamp by its delay. Where a turn has both, the rest of its gap is service."""
    recorded_s, delay_s = columns["start_s"], columns["delay_s"]
    timed = ~np.isnan(recorded_s)
    start_s = _starts(recorded_s, delay_s, opens_session)
    service_s: Floats = np.where(timed, np.diff(start_s, prepend=0) - delay_s, 0)
    service_s[opens_session] = 0
    api_time_s = np.fmax(np.roll(service_s, -1), 0)
    if "duration_s" in columns:
        is_paced = ~np.isnan(delay_s)
        is_paced[opens_session] = False
        api_time_s = np.where(timed & ~np.roll(is_paced, -1), np.fmax(columns["duration_s"], 0), api_time_s)
    columns |= {"start_s": start_s, "api_time_s": api_time_s}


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
    """Columns that no record of the batch has are left out, since a trace may have millions of rows."""
    _refuse_unusable(records, context)
    session = records.first_of(fields.SESSION).codes()
    delay_s, tool_wait_s = _lengths_s(records, fields.DELAY), _lengths_s(records, fields.TOOL_WAIT)
    columns = {
        "session": session,
        "instant": _arrivals_ms(records),
        "delay_s": np.where(np.isnan(tool_wait_s), delay_s, np.nan_to_num(delay_s) + tool_wait_s),
        **_dependencies(records, context),
    }
    if records.batch.present(fields.DURATION):
        columns["duration_s"] = _lengths_s(records, fields.DURATION, signed=True)
    if records.batch.present(fields.CACHED):
        columns["cached_tokens"] = records.first_of(fields.CACHED).tokens()
    if records.batch.present(["priority"]):
        columns["priority"] = records["priority"].codes()
    requests, runs = read_requests(records, context)
    is_aiperf = records["session_id"].given & records["input_length"].given
    is_aiperf &= ~records.first_of((*fields.INPUT_IDS, "wait_for")).given & (context.container != "CSV")
    if is_aiperf.any():
        columns |= {
            "is_aiperf": is_aiperf,
            **_keep_opening_ids(runs, records.column("file"), session, context),
        }
    return columns | requests


def _check_unread(columns: Columns, context: ReadContext) -> None:
    is_timed, has_sessions = not np.isnan(columns["start_s"]).all(), (columns["session"] != ABSENT).any()
    is_read = {*REQUEST_KEYS, *REQUEST_ID_KEYS}
    fields.check_unread(
        (name for name in context.field_names if name not in is_read),
        context.files[0],
        is_timed=is_timed,
        is_ordered=is_timed or "turn" in columns or not has_sessions,
        has_reuse=bool(has_sessions or columns["listed_blocks"].any()),
    )
    if "priority" in columns and (ranked := columns["priority"] != columns["priority"][0]).any():
        raise InputError(
            f'{place_of(columns, ranked.argmax(), context)}: the requests differ in "priority", and scheduling by '
            "priority is not modelled. Remove the field to serve them all alike."
        )
    if "turn" in columns and not is_timed and not has_sessions and np.ptp(np.nan_to_num(columns["turn"])):
        raise InputError(
            f"{context.source}: numbers its turns, but does not say of which conversation. Name that session_id."
        )


def _arrange(columns: Columns, context: ReadContext) -> Arranged:
    settle_outputs(columns, "output_length", context)
    is_relative = (columns["instant"] < UNIX_TIMES_S[0]).any()
    if is_relative and "timestamp" in context.field_names and {*fields.INPUT_IDS} & {*context.field_names}:
        context.notes.append(
            '"timestamp" is read as Mooncake\'s milliseconds. If it is seconds, name it timestamp_s'
        )
    columns["start_s"] = clock_s(columns.pop("instant"), 1000, columns, context)
    has_dependencies = "awaited" in columns and (columns["awaited"] != ABSENT).any()
    if has_dependencies and (columns["session"] == ABSENT).all():
        columns["session"] = ancestors(columns["request"], columns["awaited"], columns, context)
    _check_unread(columns, context)
    untimed = np.isnan(columns["start_s"]) & np.isnan(columns["delay_s"])
    if untimed.all():
        context.notes.append("no request has a time, so all are due at once, in file order")
    if (columns["session"] != ABSENT).any():
        arranged = into_sessions(in_turn_order(columns), context)
        assert arranged.sessions
        columns, first_request = arranged.columns, arranged.sessions.first_request
        _pace(columns, first_request[:-1])
        if has_dependencies:
            _check_dependencies(columns, first_request, context)
        elif "is_aiperf" in columns and _are_increments(columns, first_request):
            _accumulate(columns, first_request, context)
        return arranged
    if has_dependencies:
        raise _joins(place_of(columns, (columns["awaited"] != ABSENT).argmax(), context))
    if untimed.any() and not np.isnan(columns["start_s"]).all():
        place = place_of(columns, untimed.argmax(), context)
        context.drop(int(untimed.sum()), f'{place}: "timestamp" is missing, but other requests have one')
        columns = take(columns, ~untimed)
    _pace(columns, np.zeros(1, np.int64))
    return Arranged(columns)


MOONCAKE = Format(
    "mooncake",
    keys=REQUEST_KEYS,
    id_keys=REQUEST_ID_KEYS,
    recognise=lambda records: (
        records.first_of((*fields.INPUT, *fields.INPUT_IDS, "output_length", "hash_ids")).given
    ),
    read=_read,
    arrange=_arrange,
    hashes_partial_block=True,
)
