"""Bends drafted prompt lengths onto a session's published histogram, peak and sum, keeping their order."""

import numpy as np

from kvsim.workload.agentx.sample import Floats, Ints
from kvsim.workload.agentx.session_stats import BLOCK_TOKENS, CONTEXT_EDGES_BLOCKS, SessionFacts

_SHORTEST_BLOCKS = 200
_BENDS = np.geomspace(1 / 8, 8, 13)


def fit_sizes(facts: SessionFacts, draft: Floats, total_blocks: float) -> Ints:
    """A rising, continuous map of `draft`, which holds all of the session's requests but some of the shortest."""
    peak_blocks = facts.peak_blocks
    ranked = np.sort(draft)
    edges = (
        np.array(CONTEXT_EDGES_BLOCKS) - facts.output_tokens / facts.requests / BLOCK_TOKENS
    )  # they count output
    below = len(draft) - np.minimum(facts.reaching_edges, len(draft))
    floor = max([_SHORTEST_BLOCKS, *edges[below == 0]])
    inner = (below > 0) & (below < len(draft)) & (edges < peak_blocks)
    below, edges = below[inner], edges[inner]
    ceiling = edges[0] if len(edges) else peak_blocks
    lowest = min(max(ranked[0], floor), max(0.85 * ceiling, floor), peak_blocks)

    draft_knots = np.concatenate([ranked[:1], (ranked[below - 1] + ranked[below]) / 2, ranked[-1:]])
    knots = np.concatenate([[lowest], edges, [peak_blocks]])
    place = np.interp(draft, draft_knots, np.arange(len(knots)))
    bin_index = np.minimum(place.astype(np.int64), len(knots) - 2)
    within, low, width = place - bin_index, knots[bin_index], np.diff(knots)[bin_index]

    # The knots give the histogram. One bend, the same within every bin, gives the sum.
    def bent(bend: Floats) -> Floats:
        return low + width * within * bend / (within * bend + 1 - within)

    best = np.interp(total_blocks, bent(_BENDS[:, None]).sum(axis=1), np.log(_BENDS))
    return np.rint(bent(np.exp(best))).astype(np.int64)
