"""Hit rate against cache capacity, for requests served one at a time."""

from __future__ import annotations

import itertools
from decimal import Decimal
from typing import Any

import numpy as np

from kvsim.trace.sessions import has_one_clock, interleaved_order
from kvsim.trace.trace import Trace
from kvsim.util.errors import InputError, warn
from kvsim_kernels.curve.lru import Tally, tally_hits
from kvsim_kernels.curve.optimal import keep_soonest
from kvsim_kernels.curve.reuse import Reuse, Stack, Touch, find_reuses
from kvsim_kernels.jit import Ints, Table

DEFAULT_CONCURRENCY = 32


def hit_curve(
    trace: Trace,
    capacities: list[int],
    sizes_bytes: list[int],
    token_bytes: float,
    skipped_share: Decimal,
    optimal: bool,
    order: str,
    lanes: int | None,
) -> list[dict[str, Any]]:
    """A row for each of `capacities`, in blocks, and of `sizes_bytes`. `token_bytes` is 0 if it is unknown."""
    order, lanes = _settle_order(trace, order, lanes)
    warnings = [f"{trace.name}: {note}." for note in trace._origin.notes]
    if order == "file" and trace._sessions and len(trace._sessions.id) > 1:
        warnings.append(
            f"{trace.name}: its sessions play one after another, so none competes with another for the cache. "
            "To overlap them, leave out --order."
        )
        warn(warnings[-1])
    reuses = Reuses(trace, _request_order(trace, order, lanes), int(skipped_share * len(trace)))
    prompt_tokens, (ceiling_tokens, ceiling_blocks) = reuses.prompt_tokens(), reuses.ceiling()
    if not prompt_tokens:
        cure = "Skip fewer requests." if skipped_share else "Use a trace that lists hash ids."
        raise InputError(f"{trace.name}: no request with hash ids is left to score. {cure}")
    block_bytes = token_bytes * trace.block_size
    capacities = capacities + [int(size // block_bytes) for size in sizes_bytes]
    blocks = np.array(capacities or _ladder(ceiling_blocks))

    columns: dict[str, Any] = {"capacity_blocks": blocks}
    if token_bytes:
        columns["capacity_bytes"] = np.minimum(np.ceil(blocks * block_bytes), 2**62).astype(np.int64)
    columns["prompt_tokens"] = prompt_tokens
    hits = {"": reuses.lru_hit_tokens(blocks), "ceiling_": np.array(ceiling_tokens)}
    if optimal:
        hits["optimal_"] = reuses.optimal_hit_tokens(blocks)
    for policy, tokens in hits.items():
        columns |= {f"{policy}hit_tokens": tokens, f"{policy}hit_rate": tokens / prompt_tokens}
    columns |= {
        "block_size": trace.block_size,
        "stand_in": trace.stand_in,
        "workload": trace._kind,
        "order": order,
        "concurrency": lanes,
    }
    values = (np.broadcast_to(column, blocks.shape).tolist() for column in columns.values())
    return [
        dict(zip(columns, row, strict=True)) | {"warnings": warnings} for row in zip(*values, strict=True)
    ]


def _settle_order(trace: Trace, order: str, lanes: int | None) -> tuple[str, int | None]:
    """The order, and the sessions that it has at a time if it interleaves them."""
    sessions = len(trace._sessions.id) if trace._sessions else 0
    if order == "auto" and lanes is None and sessions < 2:
        order = "file"
    elif order == "auto":
        is_log = lanes is None and has_one_clock(trace)
        order = "start" if is_log else "interleaved"
    if order != "interleaved":
        if lanes:
            raise InputError(
                f"--concurrency interleaves sessions, and --order {order} does not. Give only one."
            )
        return order, None
    if not sessions:
        raise InputError(
            f"{trace.name} marks no sessions to interleave. Leave out --concurrency and --order."
        )
    if lanes and lanes > sessions:
        raise InputError(
            f"--concurrency {lanes:,}: {trace.name} has only {sessions:,} sessions, and a curve plays each once. "
            "Give fewer, or use kvsim sweep, which plays them again and again."
        )
    return order, lanes or min(DEFAULT_CONCURRENCY, sessions)


def _request_order(trace: Trace, order: str, lanes: int | None) -> np.ndarray:
    if lanes:
        return interleaved_order(trace, lanes)
    return np.argsort(trace._requests.start_s, kind="stable") if order == "start" else np.arange(len(trace))


def _ladder(last: int) -> list[int]:
    """Round capacities over the three decades below `last`, and then `last`."""
    steps = (step * 10**power for power in itertools.count() for step in (1, 2, 5))
    return [
        *(step for step in itertools.takewhile(lambda step: step < last, steps) if step * 1000 >= last),
        last,
    ]


class Reuses:
    """A trace's reuses of blocks, from which the hits of a cache of any size follow.

    It takes one pass over the requests in `order`, of which the first `skipped` only warm the cache.
    """

    def __init__(self, trace: Trace, order: Ints, skipped: int) -> None:
        chains, requests = trace._chains, trace._requests
        self._block_size, self._skipped = trace.block_size, skipped
        if trace._global_ids:
            leaf, blocks, tokens = chains.listed_leaf, requests.listed_blocks, requests.input_tokens
        else:
            # In a WEKA session, the id of a partial block may stay the same as the block fills.
            leaf, tokens = chains.leaf, chains.hashed_tokens
            blocks = -(-tokens // trace.block_size)
        self._blocks, self._tokens = blocks[order], tokens[order]
        chain_start = chains.start_tokens // trace.block_size
        self._table, self._count = _find(chains.parent, chain_start, leaf[order], self._blocks)

    def prompt_tokens(self) -> int:
        return self._scored_tokens(self._blocks)

    def lru_hit_tokens(self, capacities: Ints) -> Ints:
        ascending, place = np.unique(capacities, return_inverse=True)
        tally = Tally(
            reuses=self._table,
            blocks=self._blocks,
            tokens=self._tokens,
            holds_last_block=np.zeros(len(self._blocks), np.uint8),
            capacities=ascending,
            slopes=np.zeros(len(ascending) + 1, np.int64),
            offsets=np.zeros(len(ascending) + 1, np.int64),
            hit_tokens=np.zeros(len(ascending), np.int64),
        )
        tally_hits(tally, self._count, self._skipped, self._block_size)
        return tally.hit_tokens[place]

    def ceiling(self) -> tuple[int, int]:
        """The hit tokens of an infinite cache, and the least capacity at which LRU has them all."""
        reuses = self._table.array[: self._count]
        depth = int((reuses["others"] + reuses["stop"])[reuses["request"] >= self._skipped].max(initial=0))
        # The deepest block may be one that a prompt longer than the cache loses.
        at_depth, beyond = self.lru_hit_tokens(np.array([depth, depth + 1])).tolist()
        return beyond, depth + (at_depth < beyond)

    def optimal_hit_tokens(self, capacities: Ints) -> Ints:
        reuses = self._table.array[: self._count]
        reuses = reuses[np.argsort(reuses["previous"], kind="stable")]
        previous, request = reuses["previous"].copy(), reuses["request"].copy()
        hits = np.zeros(len(capacities), np.int64)
        for index, capacity in enumerate(capacities.tolist()):
            kept, sums = np.zeros(len(self._blocks), np.int64), _new_sums(len(self._blocks))
            keep_soonest(previous, request, reuses["stop"] - reuses["start"], capacity, kept, sums)
            hits[index] = self._scored_tokens(kept)
        return hits

    def _scored_tokens(self, leading_blocks: Ints) -> int:
        """What these blocks at the head of each prompt weigh."""
        surplus = np.maximum(leading_blocks + self._tokens // -self._block_size, 0)
        tokens = np.minimum(leading_blocks * self._block_size, self._tokens) + surplus
        return int(tokens[self._skipped :].sum())


def _new_sums(indices: int) -> Ints:
    return np.zeros(2 << indices.bit_length(), np.int64)


def _find(chain_parent: Ints, chain_start: Ints, leaf: Ints, blocks: Ints) -> tuple[Table[Reuse], int]:
    touches, longest_path, passing = 0, 0, leaf
    while len(passing := passing[passing >= 0]):
        touches, longest_path, passing = touches + len(passing), longest_path + 1, chain_parent[passing]
    stack = Stack(
        chain_parent=chain_parent,
        chain_start=chain_start,
        leaf=leaf,
        blocks=blocks,
        newest_touch=np.zeros(len(chain_parent), np.int64),
        touches=Table(Touch, touches + 1),
        path=np.zeros(longest_path, np.int64),
        last_touched=_new_sums(len(leaf)),
        reuses=Table(Reuse, 2 * touches),
    )
    return stack.reuses, find_reuses(stack)
