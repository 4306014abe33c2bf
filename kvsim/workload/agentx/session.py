"""Generates one session from its published facts."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from kvsim.workload.agentx.contexts import Contexts, draw_contexts
from kvsim.workload.agentx.pauses import add_pauses
from kvsim.workload.agentx.sample import Floats, Ints, apportion
from kvsim.workload.agentx.session_stats import SessionFacts
from kvsim.workload.agentx.starts import start_miss
from kvsim.workload.agentx.structure import Cast, draw_cast
from kvsim.workload.agentx.timeline import lay_out

_PAUSE_ATTEMPTS = 32
_CLOSE_SHARE = 0.03
_LONGEST_OUTPUT_TOKENS = 59_903
_TAIL_BLOCKS = (1, 1, 1, 1, 3, 3, 6, 7, 9, 9)  # as in the sample's seams
_REQUEST = np.dtype(
    [
        ("start_s", float),
        ("api_time_s", float),
        ("output_tokens", np.int64),
        ("blocks", np.int64),
        ("line", np.int64),
        ("group", np.int64),  # -1 at the top level
        ("role", np.int64),  # written as the model, since replay never joins two models into a stream
    ]
)


@dataclass(frozen=True)
class Session:
    """Requests in no particular order, each a prefix of a *line* of blocks.

    A line repeats the first `shared_blocks` of its parent, an earlier line, and is its own from there on.
    """

    id: str
    requests: NDArray[np.void]
    line_parent: Ints  # -1 for none
    line_shared_blocks: Ints


def draw_session(facts: SessionFacts, rng: Generator) -> Session:
    cast = draw_cast(facts, rng)
    requests = np.zeros(facts.requests, _REQUEST)
    requests["group"], requests["role"] = cast.group, cast.role
    requests["output_tokens"] = _outputs(facts, cast)
    contexts = draw_contexts(facts, cast, rng)
    compactions = contexts.founders[1 : np.searchsorted(contexts.founders, cast.main_turns)]
    requests["start_s"], requests["api_time_s"] = _times(facts, cast, contexts.blocks, compactions, rng)

    gap_s = np.diff(requests["start_s"][: cast.main_turns])
    tail_blocks = _dropped_tails(facts, cast, contexts, facts.seams - len(compactions), gap_s, rng)
    contexts = _with_rewind(facts, cast, contexts, tail_blocks, rng)

    line = np.searchsorted(contexts.founders, np.arange(facts.requests), side="right") - 1
    parent = np.where(contexts.source < 0, -1, line[contexts.source])
    tailed = np.flatnonzero(tail_blocks)
    requests["blocks"], requests["line"] = contexts.blocks, line
    requests["blocks"][tailed] += tail_blocks[tailed]
    requests["line"][tailed] = len(parent) + np.arange(len(tailed))
    return Session(
        facts.id,
        requests,
        line_parent=np.concatenate([parent, line[tailed]]),
        line_shared_blocks=np.concatenate([contexts.shared_blocks, contexts.blocks[tailed]]),
    )


def _times(
    facts: SessionFacts, cast: Cast, blocks: Ints, compactions: Ints, rng: Generator
) -> tuple[Floats, Floats]:
    """Each request's start and duration. They are drawn again until they agree with the lane's start."""
    attempts = []
    for _ in range(_PAUSE_ATTEMPTS):
        timeline = lay_out(facts, cast, blocks, rng)
        times = add_pauses(facts, cast, timeline, compactions, rng)
        miss = start_miss(facts.lane_start, cast, blocks, times[0], timeline) if facts.lane_start else 0.0
        attempts.append((miss, times))
        if miss < _CLOSE_SHARE:
            break
    return min(attempts, key=lambda attempt: attempt[0])[1]


def _outputs(facts: SessionFacts, cast: Cast) -> Ints:
    """The published sum, shared in proportion to the sample's outputs. An opener keeps its own."""
    drawn, opener = np.split(cast.drawn["output_tokens"], [facts.requests - cast.openers])
    total = facts.output_tokens - int(opener.sum())
    weights = np.minimum(drawn, _LONGEST_OUTPUT_TOKENS * drawn.sum() / total)
    return np.concatenate([apportion(total, weights), opener.astype(np.int64)])


def _dropped_tails(
    facts: SessionFacts, cast: Cast, contexts: Contexts, count: int, gap_s: Floats, rng: Generator
) -> Ints:
    """For each main turn, the blocks at its end that the next turn drops. That mostly happens over a pause."""
    blocks = contexts.blocks[: cast.main_turns]
    room_blocks = facts.peak_blocks - blocks[:-1]
    goes_on = (np.diff(cast.role[: cast.main_turns]) == 0) & (np.diff(blocks) >= 0) & (room_blocks > 0)
    candidates = np.flatnonzero(goes_on)
    likeliest = np.argsort(-(np.log(gap_s[candidates] + 1) + rng.gumbel(size=len(candidates)) * 1.5))
    seams = candidates[likeliest[: max(count, 0)]]
    tail_blocks = np.zeros(cast.main_turns, np.int64)
    tail_blocks[seams] = np.minimum(rng.choice(_TAIL_BLOCKS, len(seams)), room_blocks[seams])
    return tail_blocks


def _with_rewind(
    facts: SessionFacts, cast: Cast, contexts: Contexts, tail_blocks: Ints, rng: Generator
) -> Contexts:
    """Has one main turn rewrite the end of its context, to make up the session's distinct blocks."""
    wanted_blocks = facts.distinct_blocks - contexts.distinct_blocks - int(tail_blocks.sum())
    turns = np.setdiff1d(np.arange(1, cast.main_turns), contexts.founders)
    if wanted_blocks <= 0 or not len(turns):
        return contexts
    before_blocks = contexts.blocks[turns - 1]
    rewritten_blocks = np.minimum(wanted_blocks, 0.7 * before_blocks).astype(np.int64)
    at_break = (tail_blocks[turns - 1] > 0) | (cast.role[turns] != cast.role[turns - 1])
    chosen = np.argmax(rewritten_blocks + 0.5 * at_break + 0.4 * rng.random(len(turns)))
    turn = turns[chosen]
    place = np.searchsorted(contexts.founders, turn)
    return Contexts(
        contexts.blocks,
        founders=np.insert(contexts.founders, place, turn),
        source=np.insert(contexts.source, place, turn - 1),
        shared_blocks=np.insert(
            contexts.shared_blocks, place, before_blocks[chosen] - rewritten_blocks[chosen]
        ),
    )
