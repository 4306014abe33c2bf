"""Settles the tokens that one id stands for: from the file, from the user, or from the lengths."""

import numpy as np

from kvsim.trace.formats.base import Columns, place_of
from kvsim.trace.io.context import ReadContext
from kvsim.util.errors import InputError
from kvsim.util.limits import MAX_REQUEST_TOKENS
from kvsim_kernels.jit import Ints

_WITHOUT_IDS = 64  # any size would do
_NARROW = 1.1  # a round size in a range of sizes this narrow is no accident


def _fitting(tokens: Ints, ids: Ints) -> tuple[Ints, Ints]:
    """For each prompt, the least and the greatest size by which its ids cover it, to within a partial block."""
    return tokens // (ids + 1) + 1, np.where(
        ids > 1, (tokens - 1) // np.maximum(ids - 1, 1), MAX_REQUEST_TOKENS
    )


def _declared(columns: Columns, context: ReadContext) -> int | None:
    sizes = columns["block_size"]
    if not sizes.any():
        return None
    first = (sizes > 0).argmax()
    size = int(sizes[first])
    if (other := (sizes > 0) & (sizes != size)).any():
        raise InputError(
            f"{place_of(columns, other.argmax(), context)}: the block size is {sizes[other.argmax()]}, but it is "
            f"{size} at {place_of(columns, first, context)}. Put each block size in a trace of its own."
        )
    if context.block_size not in (None, size):
        raise InputError(
            f"{place_of(columns, first, context)}: the trace declares a block size of {size}, but "
            f"{context.block_size} was given. Leave out --block-size."
        )
    return size


def _likeliest(tokens: Ints, ids: Ints, low: int, high: int) -> int | None:
    """The only size that fits; or, of a few, one that fills every block, or else a power of two."""
    if not low <= high < 2 * low:
        return None
    if low == high:
        return low
    whole = int(tokens[0] // ids[0])
    size = whole if (tokens == whole * ids).all() else 1 << (low - 1).bit_length()
    return size if size <= high else None


def _infer(tokens: Ints, ids: Ints, low: int, high: int, usual: int | None, context: ReadContext) -> int:
    if usual and low <= usual <= high:
        return usual
    if size := _likeliest(tokens, ids, low, high):
        if high > _NARROW * low:
            context.notes.append(
                f"the block size is taken as {size}, though any from {low} to {high} fits the lengths. "
                "Give --block-size if that is wrong"
            )
        return size
    if low > high:
        finding = f"no size fits all its lengths (the median is {np.median(tokens / ids):.0f} tokens an id)"
    else:
        finding = f"any from {low} {'up' if high == MAX_REQUEST_TOKENS else f'to {high}'} fits its lengths"
    raise InputError(
        f"{context.source}: the trace does not state its block size, and {finding}. Give the tokens for each "
        "hash id with --block-size, or with workload.trace_block_size in a scenario."
    )


def settle_block_size(columns: Columns, usual: int | None, context: ReadContext) -> int:
    declared = _declared(columns, context)
    size = declared or context.block_size
    rows = np.flatnonzero((columns["listed_blocks"] > 0) & (columns["input_tokens"] > 0))
    if not len(rows):
        return size or usual or _WITHOUT_IDS
    tokens, ids = columns["input_tokens"][rows], columns["listed_blocks"][rows]
    lows, highs = _fitting(tokens, ids)
    low, high = int(lows.max()), int(highs.min())
    if size is None:
        return _infer(tokens, ids, low, high, usual, context)
    if (misfit := (size < lows) | (size > highs)).any():
        at = misfit.argmax()
        example = f"{ids[at]:,} ids for {tokens[at]:,} tokens"
        place = place_of(columns, rows[at], context)
        if not declared and high <= _NARROW * low and (shown := _likeliest(tokens, ids, low, high)):
            raise InputError(
                f"{place}: {example} do not fit a block size of {size}. The lengths show {shown}, so leave out "
                "--block-size."
            )
        context.note_count(
            f"ids beyond a prompt are ignored, and tokens beyond its ids never hit. Requests whose ids do not fit "
            f"a block size of {size} (as at {place}, with {example})",
            misfit.sum(),
        )
    return size
