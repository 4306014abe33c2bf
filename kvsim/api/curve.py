"""`kvsim.curve` and `kvsim.curve_figure`. A curve is a plain table, so it has no `figure` method of its own."""

import os
from collections.abc import Iterable
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal

from kvsim.studies.curve import hit_curve
from kvsim.trace.trace import Trace
from kvsim.util.errors import InputError
from kvsim.util.fields import choice, located
from kvsim.util.limits import MAX_CONCURRENCY
from kvsim.util.outputs import claim_file
from kvsim.util.units import parse_bytes, parse_fraction, parse_number, parse_whole
from kvsim.workload.sources import load_trace

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure

_Sizes = Iterable[int | float | str] | int | float | str | None
_COLUMNS = ("capacity_blocks", "hit_rate", "ceiling_hit_rate", "block_size", "stand_in")


def curve(
    trace: Trace | str | os.PathLike[str],
    *,
    block_size: int | None = None,
    capacity_blocks: _Sizes = None,
    capacity: _Sizes = None,
    bytes_per_token: float | None = None,
    skip: float | str = 0.0,
    optimal: bool = False,
    order: Literal["auto", "interleaved", "start", "file"] = "auto",
    concurrency: int | None = None,
    skip_bad: bool = False,
) -> "pl.DataFrame":
    """The exact hit rate of an LRU prefix cache, with one row for each capacity.

    Requests are served one at a time, so this ignores queues and speed. `kvsim.sweep` models them.

    Args:
        trace: A `Trace`, or anything that `load_trace` reads.
        block_size: Tokens for each hash id, where the trace does not settle it.
        capacity_blocks: Capacities in blocks. By default, 1, 2, 5, 10, ... until every reuse hits.
        capacity: Capacities in bytes, such as `"1.5TB"`. They need `bytes_per_token`.
        bytes_per_token: The KV bytes of one token, over all layers.
        skip: The share of requests, from the first, that warm the cache and are not scored.
        optimal: Add the hits of Belady's policy, which takes a pass for each capacity.
        order: `"interleaved"` plays `concurrency` sessions at a time, at their recorded pace; `"start"` goes by
            each request's time; `"file"` plays sessions one after another. By default sessions are interleaved,
            unless the trace says when each arrives, and lone requests go as listed.
        concurrency: The sessions that are interleaved. The default is 32.
        skip_bad: Drop the trace's broken records.
    """
    import polars as pl

    rows = curve_rows(
        trace,
        block_size,
        capacity_blocks,
        capacity,
        bytes_per_token,
        skip,
        optimal,
        order,
        concurrency,
        skip_bad,
    )
    return pl.DataFrame(rows).drop("warnings")


def curve_figure(
    table: "pl.DataFrame", path: str | os.PathLike[str] | None = None, *, overwrite: bool = False
) -> "Figure":
    """Draw what `kvsim.curve` returned. With a `path`, also save the figure as .png, .svg or .pdf.

    Only `overwrite` replaces a file that is not the unedited figure of the same curve.
    """
    import polars as pl

    from kvsim.report.page import Chart

    if not isinstance(table, pl.DataFrame) or not set(_COLUMNS) <= set(table.columns):
        raise InputError(f"give the table that kvsim.curve returns, with its columns {', '.join(_COLUMNS)}")
    needs = None if (table["capacity_blocks"] > 0).any() else "a capacity above 0"
    question = table.select(_COLUMNS).to_dicts()
    file = None if path is None else claim_file(path, "curve", question, overwrite=overwrite)
    return Chart("curve", "", (table,), needs).draw(file)


def curve_rows(
    source: Trace | str | os.PathLike[str],
    block_size: int | None,
    capacity_blocks: _Sizes,
    capacity: _Sizes,
    bytes_per_token: float | None,
    skip: float | str,
    optimal: bool,
    order: str,
    concurrency: int | None,
    skip_bad: bool,
) -> list[dict[str, Any]]:
    """`curve` as plain rows with their warnings, for the command line, which is quicker without polars."""
    with located("--capacity-blocks"):
        capacities = [parse_whole(item) for item in _items(capacity_blocks)]
    with located("--capacity"):
        sizes_bytes = [parse_bytes(item) for item in _items(capacity)]
    with located("--skip"):
        skipped_share = Decimal(str(parse_fraction(skip)))
    with located("--order"):
        order = choice(("auto", "interleaved", "start", "file"))(order)
    with located("--concurrency"):
        lanes = None if concurrency is None else parse_whole(concurrency, least=1, most=MAX_CONCURRENCY)
    token_bytes = _token_bytes(bytes_per_token, needed=bool(sizes_bytes))

    trace = load_trace(source, block_size=block_size, skip_bad=skip_bad)
    return hit_curve(trace, capacities, sizes_bytes, token_bytes, skipped_share, optimal, order, lanes)


def _items(sizes: _Sizes) -> Iterable[object]:
    if isinstance(sizes, str):
        return sizes.split(",")
    return () if sizes is None else sizes if isinstance(sizes, Iterable) else (sizes,)


def _token_bytes(bytes_per_token: float | None, *, needed: bool) -> float:
    if bytes_per_token is None and not needed:
        return 0.0
    with located("--bytes-per-token"):
        token_bytes = 0.0 if bytes_per_token is None else parse_number(bytes_per_token)
        if token_bytes < 1:
            raise InputError("give the KV bytes of one token, such as 126976, to have capacities in bytes")
    return token_bytes
