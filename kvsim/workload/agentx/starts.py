"""How far a session has got at the instant at which its lane starts it.

A run with few lanes sees little else than what follows those instants, so a long pause on the wrong side of
one changes its whole load.
"""

import numpy as np

from kvsim.workload.agentx.sample import Floats, Ints
from kvsim.workload.agentx.session_stats import BLOCK_TOKENS, StartFacts
from kvsim.workload.agentx.structure import Cast
from kvsim.workload.agentx.timeline import Timeline

_LANDMARK_SLACK_S = 15.0
_SHORT_VARIANT_BLOCKS = 256_000 // BLOCK_TOKENS


def start_miss(facts: StartFacts, cast: Cast, blocks: Ints, start_s: Floats, timeline: Timeline) -> float:
    """By what share of the turns these start times miss what is known, and of the published times."""
    is_short = blocks <= _SHORT_VARIANT_BLOCKS
    root_s = np.concatenate([start_s[: cast.root_turns][is_short[: cast.root_turns]], np.zeros(cast.openers)])
    miss = abs(_share_before(root_s, start_s[is_short], facts.time_share) - facts.root_share_256k)
    if facts.request_share is not None:
        miss += abs(_share_before(start_s, start_s, facts.time_share) - facts.request_share)
    moved = [abs(start_s[request] - at_s) > _LANDMARK_SLACK_S for request, at_s in timeline.landmarks]
    return miss + (float(np.mean(moved)) if moved else 0.0)


def _share_before(counted_s: Floats, all_s: Floats, time_share: float) -> float:
    return float(np.mean(counted_s < all_s.min() + time_share * np.ptp(all_s)))
