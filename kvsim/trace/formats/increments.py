"""aiperf's sessions, in which a row holds only what its turn adds to the conversation.

aiperf sends all earlier rows of the session, the replies to them, and then the row. Other tools write whole
prompts under the same field names, so the rows have to show which kind they are.
"""

import numpy as np

from kvsim.trace.chains import IdRuns, offsets_of, ranges, run_numbers
from kvsim.trace.formats.base import Columns, place_of, prompts
from kvsim.trace.formats.block_size import settle_block_size
from kvsim.trace.io.context import Reading
from kvsim.trace.io.token_batch import ABSENT, Mask
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim_kernels.jit import Ints

_AIPERF_BLOCK_SIZE = 512
_OWN_IDS = -(2**62)  # from here up, each session numbers the blocks that only it has
_MOSTLY = 0.75


def note_openings(runs: IdRuns, file: Ints, session: Ints, reading: Reading) -> Columns:
    """Keep the ids of each row that may open a session, until it is known whether later rows build on them."""
    counts = np.diff(runs.first_run)
    kept_runs = np.zeros_like(counts)
    firsts = np.unique(file.astype(np.int64) << 32 | (session - ABSENT), return_index=True)[1]
    kept_runs[firsts] = np.where(session == ABSENT, 0, counts)[firsts]
    chosen = ranges(runs.first_run[:-1], kept_runs)
    earlier = sum(len(each.length) for each in reading.openings)
    reading.openings.append(IdRuns(offsets_of(kept_runs), runs.first_id[chosen], runs.length[chosen]))
    leading_id = np.zeros_like(counts)
    leading_id[counts > 0] = runs.first_id[runs.first_run[:-1][counts > 0]]
    return {"leading_id": leading_id, "kept_at": earlier + offsets_of(kept_runs)[:-1]}


def are_increments(columns: Columns, first_request: Ints) -> bool:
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


def accumulate(columns: Columns, first_request: Ints, reading: Reading) -> None:
    """Turn increments into whole prompts. Only a first turn's blocks can be shared, since replies follow it."""
    usual = _AIPERF_BLOCK_SIZE if columns["listed_blocks"].any() else None
    block_size = settle_block_size(columns, usual, reading)
    session = run_numbers(first_request)
    opening = first_request[session]
    history = offsets_of(columns["input_tokens"] + columns["output_tokens"])[:-1]
    tokens = history - history[opening] + columns["input_tokens"]
    if (long := tokens > limits.MAX_REQUEST_TOKENS).any():
        raise InputError(
            f"{place_of(columns, long.argmax(), reading)}: its session's turns add up to more than the limit of "
            f"{limits.MAX_REQUEST_TOKENS:,} tokens. Check that each conversation has its own session_id."
        )
    grows: Mask = (np.diff(first_request) > 1)[session]
    shared = np.minimum(columns["listed_blocks"], columns["input_tokens"] // block_size)[opening][grows]
    blocks = tokens[grows] // block_size

    # Each list is the runs of its session's first row, cut to the shared blocks, and then one run of its own.
    counts = columns["id_runs"][opening][grows]
    kept = ranges(columns["kept_at"][opening][grows], counts)
    kept_ids, kept_lengths = (
        np.concatenate([getattr(each, name) for each in reading.openings])[kept]
        for name in ("first_id", "length")
    )
    starts = offsets_of(kept_lengths)
    within = starts[:-1] - np.repeat(starts[offsets_of(counts)[:-1]], counts)
    kept_lengths = np.clip(np.repeat(shared, counts) - within, 0, kept_lengths)
    ends = np.cumsum(counts)
    first_id = np.insert(kept_ids, ends, _OWN_IDS + (session[grows] << 32))
    runs = IdRuns(offsets_of(counts + 1), first_id, np.insert(kept_lengths, ends, blocks - shared))
    for name, column in prompts(runs, reading).items():
        columns[name][grows] = column
    columns |= {"input_tokens": tokens, "block_size": np.full(len(tokens), block_size)}
    reading.notes.append(
        "its rows are read as aiperf sends them: each adds to its session's earlier turns. If they are whole "
        "prompts, give them as CSV"
    )
