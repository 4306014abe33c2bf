"""Generates one session from its published statistics, and scales it for workloads that differ in one respect."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from kvsim.workload.agentx.contexts import Contexts, draw_contexts
from kvsim.workload.agentx.pauses import add_pauses, idle_gaps_s
from kvsim.workload.agentx.sample import apportion
from kvsim.workload.agentx.session_stats import SessionStats
from kvsim.workload.agentx.structure import SessionStructure, draw_structure
from kvsim.workload.agentx.timeline import lay_out, start_miss
from kvsim_kernels.jit import Floats, Ints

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
        ("sequence", np.int64),
        ("group", np.int64),  # -1 at the top level
        ("role", np.int64),  # written as the model, since replay never joins two models into a stream
    ]
)


@dataclass(frozen=True)
class Session:
    """Requests in no particular order, each a prefix of a *sequence* of blocks.

    A sequence repeats the first `shared_blocks` of its parent, an earlier sequence, and is its own from there on.
    """

    id: str
    requests: NDArray[np.void]
    sequence_parent: Ints  # -1 for none
    sequence_shared_blocks: Ints


def draw_session(stats: SessionStats, rng: Generator) -> Session:
    structure = draw_structure(stats, rng)
    requests = np.zeros(stats.requests, _REQUEST)
    requests["group"], requests["role"] = structure.group, structure.role
    requests["output_tokens"] = _outputs(stats, structure)
    contexts = draw_contexts(stats, structure, rng)
    compactions = contexts.first_requests[1 : np.searchsorted(contexts.first_requests, structure.main_turns)]
    requests["start_s"], requests["api_time_s"] = _times(stats, structure, contexts.blocks, compactions, rng)

    gap_s = np.diff(requests["start_s"][: structure.main_turns])
    tail_blocks = _dropped_tails(stats, structure, contexts, stats.seams - len(compactions), gap_s, rng)
    contexts = _with_rewind(stats, structure, contexts, tail_blocks, rng)

    sequence = np.searchsorted(contexts.first_requests, np.arange(stats.requests), side="right") - 1
    parent = np.where(contexts.source < 0, -1, sequence[contexts.source])
    tailed = np.flatnonzero(tail_blocks)
    requests["blocks"], requests["sequence"] = contexts.blocks, sequence
    requests["blocks"][tailed] += tail_blocks[tailed]
    requests["sequence"][tailed] = len(parent) + np.arange(len(tailed))
    return Session(
        stats.id,
        requests,
        sequence_parent=np.concatenate([parent, sequence[tailed]]),
        sequence_shared_blocks=np.concatenate([contexts.shared_blocks, contexts.blocks[tailed]]),
    )


def _times(
    stats: SessionStats, structure: SessionStructure, blocks: Ints, compactions: Ints, rng: Generator
) -> tuple[Floats, Floats]:
    """Each request's start and duration. They are drawn again until they agree with the lane's start."""
    attempts = []
    for _ in range(_PAUSE_ATTEMPTS):
        timeline = lay_out(stats, structure, blocks, rng)
        times = add_pauses(stats, structure, timeline, compactions, rng)
        miss = (
            start_miss(stats.lane_start, structure, blocks, times[0], timeline) if stats.lane_start else 0.0
        )
        attempts.append((miss, times))
        if miss < _CLOSE_SHARE:
            break
    return min(attempts, key=lambda attempt: attempt[0])[1]


def _outputs(stats: SessionStats, structure: SessionStructure) -> Ints:
    """The published sum, shared in proportion to the sample's outputs. A title call keeps its own."""
    drawn, title_call = np.split(structure.drawn["output_tokens"], [stats.requests - structure.title_calls])
    total = stats.output_tokens - int(title_call.sum())
    weights = np.minimum(drawn, _LONGEST_OUTPUT_TOKENS * drawn.sum() / total)
    return np.concatenate([apportion(total, weights), title_call.astype(np.int64)])


def _dropped_tails(
    stats: SessionStats,
    structure: SessionStructure,
    contexts: Contexts,
    count: int,
    gap_s: Floats,
    rng: Generator,
) -> Ints:
    """For each main turn, the blocks at its end that the next turn drops. That mostly happens over a pause."""
    blocks = contexts.blocks[: structure.main_turns]
    room_blocks = stats.peak_blocks - blocks[:-1]
    goes_on = (
        (np.diff(structure.role[: structure.main_turns]) == 0) & (np.diff(blocks) >= 0) & (room_blocks > 0)
    )
    candidates = np.flatnonzero(goes_on)
    likeliest = np.argsort(-(np.log(gap_s[candidates] + 1) + rng.gumbel(size=len(candidates)) * 1.5))
    seams = candidates[likeliest[: max(count, 0)]]
    tail_blocks = np.zeros(structure.main_turns, np.int64)
    tail_blocks[seams] = np.minimum(rng.choice(_TAIL_BLOCKS, len(seams)), room_blocks[seams])
    return tail_blocks


def _with_rewind(
    stats: SessionStats, structure: SessionStructure, contexts: Contexts, tail_blocks: Ints, rng: Generator
) -> Contexts:
    """Has one main turn rewrite the end of its context, to make up the session's distinct blocks."""
    wanted_blocks = stats.distinct_blocks - contexts.distinct_blocks - int(tail_blocks.sum())
    turns = np.setdiff1d(np.arange(1, structure.main_turns), contexts.first_requests)
    if wanted_blocks <= 0 or not len(turns):
        return contexts
    before_blocks = contexts.blocks[turns - 1]
    rewritten_blocks = np.minimum(wanted_blocks, 0.7 * before_blocks).astype(np.int64)
    at_break = (tail_blocks[turns - 1] > 0) | (structure.role[turns] != structure.role[turns - 1])
    chosen = np.argmax(rewritten_blocks + 0.5 * at_break + 0.4 * rng.random(len(turns)))
    turn = turns[chosen]
    place = np.searchsorted(contexts.first_requests, turn)
    return Contexts(
        contexts.blocks,
        first_requests=np.insert(contexts.first_requests, place, turn),
        source=np.insert(contexts.source, place, turn - 1),
        shared_blocks=np.insert(
            contexts.shared_blocks, place, before_blocks[chosen] - rewritten_blocks[chosen]
        ),
    )


def scale_context(session: Session, factor: float) -> Session:
    """Every prompt, and every shared prefix, `factor` times as long."""
    requests = session.requests.copy()
    requests["blocks"] = np.ceil(requests["blocks"] * factor)
    shared_blocks = np.ceil(session.sequence_shared_blocks * factor).astype(np.int64)
    return replace(session, requests=requests, sequence_shared_blocks=shared_blocks)


def scale_think_time(session: Session, factor: float) -> Session:
    """Every stretch with nothing in flight `factor` times as long."""
    requests = session.requests[np.argsort(session.requests["start_s"], kind="stable")]
    idle_s = idle_gaps_s(requests["start_s"], requests["api_time_s"])
    requests["start_s"][1:] += np.cumsum(idle_s) * (factor - 1)
    return replace(session, requests=requests)


def scale_subagents(session: Session, factor: float, rng: Generator) -> Session:
    """Each group `factor` times on average. Its copies run beside it, and share only its first prompt's head."""
    requests, parent, shared_blocks = (
        session.requests,
        session.sequence_parent,
        session.sequence_shared_blocks,
    )
    groups = int(requests["group"].max()) + 1
    copies = np.diff(np.floor(np.arange(groups + 1) * factor + rng.random())).astype(np.int64)
    parts = [requests[np.append(copies > 0, True)[requests["group"]]]]
    for added, group in enumerate(np.repeat(np.arange(groups), np.maximum(copies - 1, 0))):
        copy = requests[requests["group"] == group]
        sequences, sequence = np.unique(copy["sequence"], return_inverse=True)
        copy["group"], copy["sequence"] = groups + added, len(parent) + sequence
        parts.append(copy)
        in_group = np.isin(parent[sequences], sequences)
        copied_parent = np.where(
            in_group, len(parent) + np.searchsorted(sequences, parent[sequences]), parent[sequences]
        )
        parent = np.concatenate([parent, copied_parent])
        shared_blocks = np.concatenate([shared_blocks, shared_blocks[sequences]])
    return Session(session.id, np.concatenate(parts), parent, shared_blocks)
