"""One record a request: Mooncake, with the dialects of aiperf and kvcache-simulator, and Bailian."""

from dataclasses import replace

import numpy as np

from kvsim.trace.chains import IdRuns, run_numbers
from kvsim.trace.formats.base import (
    Arranged,
    Columns,
    Format,
    ancestors,
    clock_s,
    file_and_line,
    in_order_of_appearance,
    into_sessions,
    place_of,
    prompts,
    settle_outputs,
    take,
)
from kvsim.trace.formats.increments import accumulate, are_increments, note_openings
from kvsim.trace.io.context import Reading
from kvsim.trace.io.token_batch import ABSENT, Field
from kvsim_kernels.jit import Floats, Ints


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


def _read_requests(records: Field, runs: IdRuns, reading: Reading, per_second: int) -> Columns:
    input_tokens = records["input_length"].required("is needed, since kvsim does not tokenise text").tokens()
    output = records["output_length"]
    return {
        **file_and_line(records),
        "instant": records["timestamp"].instants(per_second),
        "input_tokens": input_tokens,
        "output_tokens": output.tokens(),
        "has_output": output.given,
        "block_size": _block_size(records, runs, input_tokens),
        **prompts(runs, reading),
    }


def _in_turn(columns: Columns) -> Columns:
    """Sort the rows of each session that is timed throughout. A server logs requests as they end."""
    session, _ = in_order_of_appearance(columns["session"])
    is_timed = (np.bincount(session, np.isnan(columns["start_s"])) == 0)[session]
    start_s = np.where(is_timed & (columns["session"] != ABSENT), columns["start_s"], 0)
    order = np.empty_like(session)
    order[np.argsort(session, kind="stable")] = np.lexsort((start_s, session))
    return take(columns, order)


def _read(records: Field, reading: Reading) -> Columns:
    session, runs = records["session_id"].codes(), records["hash_ids"].ids()
    return {
        "session": session,
        "delay_s": records["delay"].seconds(1000),
        **_read_requests(records, runs, reading, 1000),
        **note_openings(runs, records.column("file"), session, reading),
    }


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


def _arrange(columns: Columns, reading: Reading) -> Arranged:
    settle_outputs(columns, "output_length", reading)
    columns["start_s"] = clock_s(columns["instant"], 1000, columns, reading)
    untimed = np.isnan(columns["start_s"]) & np.isnan(columns["delay_s"])
    if untimed.all():
        reading.notes.append("no request has a time, so all are due at once, in file order")
    if (columns["session"] != ABSENT).any():
        arranged = into_sessions(_in_turn(columns), reading)
        assert arranged.sessions
        columns, first_request = arranged.columns, arranged.sessions.first_request
        _pace(columns, first_request[:-1])
        if reading.container != "CSV" and are_increments(columns, first_request):
            accumulate(columns, first_request, reading)
        return arranged
    if untimed.any() and not np.isnan(columns["start_s"]).all():
        place = place_of(columns, untimed.argmax(), reading)
        reading.drop(int(untimed.sum()), f'{place}: "timestamp" is missing, but other requests have one')
        columns = take(columns, ~untimed)
    _pace(columns, np.zeros(1, np.int64))
    return Arranged(columns)


def _read_bailian(records: Field, reading: Reading) -> Columns:
    records["timestamp"].required()
    return {
        "chat": records["chat_id"].required().codes(),
        "parent": records["parent_chat_id"].codes(),
        **_read_requests(records, records["hash_ids"].ids(), reading, 1),
    }


def _arrange_bailian(columns: Columns, reading: Reading) -> Arranged:
    settle_outputs(columns, "output_length", reading)
    columns["start_s"] = clock_s(columns["instant"], 1, columns, reading)
    columns["session"] = ancestors(columns["chat"], columns["parent"], columns, reading)
    return into_sessions(_in_turn(columns), reading)


MOONCAKE = Format(
    "mooncake",
    recognise=lambda records: (
        records["input_length"].given | records["output_length"].given | records["hash_ids"].given
    ),
    read=_read,
    arrange=_arrange,
    hashes_partial_block=True,
)
CSV = replace(MOONCAKE, name="csv")
BAILIAN = Format(
    "bailian",
    recognise=lambda records: records["chat_id"].given & (records["parent_chat_id"].places != ABSENT),
    read=_read_bailian,
    arrange=_arrange_bailian,
    hashes_partial_block=True,
    usual_block_size=16,
)
