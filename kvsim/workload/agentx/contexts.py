"""How long each prompt of a session is, and how much of it is new.

The initial lengths are fitted to the published ones, and redone until they also give the published distinct blocks.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from kvsim.workload.agentx.initial_lengths import (
    SYSTEM_PROMPT_BLOCKS,
    MainLengths,
    SideCallLengths,
    SubagentLengths,
)
from kvsim.workload.agentx.session_stats import BLOCK_TOKENS, CONTEXT_EDGES_BLOCKS, SessionStats
from kvsim.workload.agentx.structure import SessionStructure
from kvsim_kernels.jit import Floats, Ints

_ATTEMPTS = 6
# How uncertain each part of the distinct blocks is, which decides how much of an error it takes.
_REGROWTH_SIGMA_BLOCKS_A_TURN = 20.0
_SUBAGENT_SIGMA_SHARE = 0.35

_SHORTEST_BLOCKS = 200
_BENDS = np.geomspace(1 / 8, 8, 13)


@dataclass(frozen=True)
class Contexts:
    blocks: Ints  # for each request
    first_requests: Ints  # the requests that start a sequence of blocks, ascending; later turns extend theirs
    source: Ints  # for each of those, the request whose first blocks it repeats, or -1
    shared_blocks: Ints  # and how many

    @property
    def distinct_blocks(self) -> int:
        longest = self.blocks[np.append(self.first_requests[1:], len(self.blocks)) - 1]
        return int((longest - self.shared_blocks).sum())


def draw_contexts(stats: SessionStats, structure: SessionStructure, rng: Generator) -> Contexts:
    main, subagents, calls = (
        MainLengths(stats, structure, rng),
        SubagentLengths(stats, structure, rng),
        SideCallLengths(stats, structure, rng),
    )
    regrowth_blocks, scale = 0.0, 1.0
    attempts = []
    for _ in range(_ATTEMPTS):
        contexts = _attempt(stats, main, subagents, calls, regrowth_blocks, scale)
        missing = stats.distinct_blocks - contexts.distinct_blocks
        # Too few can be made up afterwards, by a rewind. Too many cannot.
        attempts.append((max(0.4 * missing, -missing), contexts))
        if 0 <= missing < 0.02 * stats.distinct_blocks:
            break
        scaled_blocks = scale * (subagents.scalable_blocks + calls.scalable_blocks) + 1
        main_variance = (_REGROWTH_SIGMA_BLOCKS_A_TURN * structure.main_turns) ** 2
        main_share = main_variance / (main_variance + (_SUBAGENT_SIGMA_SHARE * scaled_blocks) ** 2)
        to_main = max(missing * main_share, -regrowth_blocks)
        regrowth_blocks += to_main
        scale *= np.clip(1 + (missing - to_main) / scaled_blocks, 0.4, 2.5)
    return min(attempts, key=lambda attempt: attempt[0])[1]


def _attempt(
    stats: SessionStats,
    main: MainLengths,
    subagents: SubagentLengths,
    calls: SideCallLengths,
    regrowth_blocks: float,
    scale: float,
) -> Contexts:
    main_initial, compactions = main.initial_blocks(regrowth_blocks)
    turn_initial = np.concatenate([main_initial, subagents.initial_blocks(scale)])
    call_initial, call_source = calls.initial_blocks(scale, turn_initial)
    initial = np.concatenate([turn_initial, call_initial])
    is_fitted = np.concatenate([np.ones(len(turn_initial), bool), calls.is_large])
    blocks = initial.astype(np.int64)
    blocks[is_fitted] = _fit_lengths(stats, initial[is_fitted], stats.input_blocks - blocks[~is_fitted].sum())

    first_requests = np.concatenate(
        [[0], compactions, subagents.first_turn, np.arange(len(turn_initial), len(initial))]
    )
    source = np.concatenate([[-1], compactions - 1, subagents.source, call_source])
    own_blocks = np.concatenate(
        [np.zeros(1 + len(compactions), np.int64), subagents.task_blocks, np.ones_like(call_source)]
    )
    shared = np.where(
        source < 0, 0, np.maximum(np.minimum(blocks[first_requests], blocks[source]) - own_blocks, 0)
    )
    # Each compaction keeps a block more than the last, so that replay mends it to the turn that it follows.
    kept_blocks = min(SYSTEM_PROMPT_BLOCKS, int(0.6 * blocks[: len(main_initial)].min()))
    shared[1 : 1 + len(compactions)] = kept_blocks + np.arange(len(compactions))
    return Contexts(blocks, first_requests, source, shared)


def _fit_lengths(stats: SessionStats, initial: Floats, total_blocks: float) -> Ints:
    """Maps `initial` onto the session's published histogram, peak and sum, continuously and keeping its order.

    It holds all of the session's requests but some of the shortest.
    """
    peak_blocks = stats.peak_blocks
    ranked = np.sort(initial)
    edges = (
        np.array(CONTEXT_EDGES_BLOCKS) - stats.output_tokens / stats.requests / BLOCK_TOKENS
    )  # they count output
    below = len(initial) - np.minimum(stats.reaching_edges, len(initial))
    floor = max([_SHORTEST_BLOCKS, *edges[below == 0]])
    inner = (below > 0) & (below < len(initial)) & (edges < peak_blocks)
    below, edges = below[inner], edges[inner]
    ceiling = edges[0] if len(edges) else peak_blocks
    lowest = min(max(ranked[0], floor), max(0.85 * ceiling, floor), peak_blocks)

    initial_knots = np.concatenate([ranked[:1], (ranked[below - 1] + ranked[below]) / 2, ranked[-1:]])
    knots = np.concatenate([[lowest], edges, [peak_blocks]])
    place = np.interp(initial, initial_knots, np.arange(len(knots)))
    bin_index = np.minimum(place.astype(np.int64), len(knots) - 2)
    within, low, width = place - bin_index, knots[bin_index], np.diff(knots)[bin_index]

    # The knots give the histogram. One bend, the same within every bin, gives the sum.
    def bent(bend: Floats) -> Floats:
        return low + width * within * bend / (within * bend + 1 - within)

    best = np.interp(total_blocks, bent(_BENDS[:, None]).sum(axis=1), np.log(_BENDS))
    return np.rint(bent(np.exp(best))).astype(np.int64)
