"""How long each prompt of a session is, and how much of it is new.

A draft has the main conversation growing and being compacted, and each subagent growing from its first prompt.
It is bent onto the published sizes, and redrafted until it also has the published number of distinct blocks.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from kvsim.trace._stand_in._cast import Cast
from kvsim.trace._stand_in._facts import BLOCK_TOKENS, CONTEXT_EDGES_BLOCKS, SessionFacts
from kvsim.trace._stand_in._sample import Floats, Ints
from kvsim.trace._stand_in._sizes import fit_sizes

_FIRST_PROMPT_BLOCKS = 760
_SYSTEM_PROMPT_BLOCKS = 500  # what a compaction keeps
_SUMMARY_BLOCKS = 450  # what it adds
_FASTEST_GROWTH_BLOCKS = 400  # a turn, on average
_GROWTH_POWER = 0.85  # a context grows fastest while it is young
_COMPACTED_AT_SHARE = 0.5  # of the peak, on average
_SUBAGENT_PROMPT_BLOCKS = 490
_SUBAGENT_TASK_BLOCKS = 50  # the part of its first prompt that no sibling has
_SUBAGENT_LIMIT_BLOCKS = 5500
_NEW_KIND_SHARE = 0.1  # of subagents, those that share nothing with the one before
_SMALL_CALL_BLOCKS = CONTEXT_EDGES_BLOCKS[0] - 32
_FRESH_CALL_SHARE = 0.7  # of large side calls
_PLAIN_CALL_BLOCKS = 46  # a side call without the page that it reads
_DRAFTS = 6


@dataclass(frozen=True)
class Contexts:
    blocks: Ints  # for each request
    founders: Ints  # the requests that start a line of blocks, ascending; later turns extend theirs
    source: Ints  # for each of those, the request whose first blocks it repeats, or -1
    shared_blocks: Ints  # and how many
    missing_blocks: int  # published distinct blocks less these


def draw_contexts(facts: SessionFacts, cast: Cast, rng: Generator) -> Contexts:
    drafter = _Drafter(facts, cast, rng)
    regrowth_blocks, subagent_scale = 0.0, 1.0
    drafts = []
    for _ in range(_DRAFTS):
        drafts.append(drafter.draft(regrowth_blocks, subagent_scale))
        missing = drafts[-1].missing_blocks
        if 0 <= missing < 0.02 * facts.distinct_blocks:
            break
        # Share the difference by how uncertain each part is.
        subagent_blocks = subagent_scale * drafter.subagent_growth_blocks + 1
        main_doubt, subagent_doubt = (20.0 * cast.main_turns) ** 2, (0.35 * subagent_blocks) ** 2
        to_main = max(missing * main_doubt / (main_doubt + subagent_doubt), -regrowth_blocks)
        regrowth_blocks += to_main
        subagent_scale *= np.clip(1 + (missing - to_main) / subagent_blocks, 0.4, 2.5)
    # Too few can be made up afterwards, by a rewind. Too many cannot.
    return min(drafts, key=lambda draft: max(0.4 * draft.missing_blocks, -draft.missing_blocks))


class _Drafter:
    """Holds a session's random draws, so that its drafts differ only in their arguments."""

    def __init__(self, facts: SessionFacts, cast: Cast, rng: Generator) -> None:
        self._facts, self._cast = facts, cast
        self._first_blocks = min(_FIRST_PROMPT_BLOCKS * rng.lognormal(0, 0.15), 0.9 * facts.peak_blocks)
        self._height_weights = rng.uniform(0.3, 1.0, 64)
        self._peak_place = rng.random()

        growth = cast.drawn["added_blocks"][: cast.turns] + 0.5
        grown = np.cumsum(growth)
        agent_turns = np.diff(cast.agent_first)
        grown -= np.repeat(grown[cast.agent_first[:-1]], agent_turns)
        self._main_progress = grown[: cast.main_turns] / max(grown[cast.main_turns - 1], 1)

        turns = agent_turns[1:]
        haste = rng.lognormal(0, 0.3, len(turns)) * (turns / 25) ** -0.3
        self._subagent_grown = grown[cast.main_turns :] * np.repeat(haste, turns)
        self._subagent_first = cast.agent_first[1:-1]
        self.subagent_growth_blocks = self._subagent_grown[cast.agent_first[2:] - 1 - cast.main_turns].sum()
        is_new_kind = rng.random(len(turns)) < _NEW_KIND_SHARE
        eldest = np.maximum.accumulate(np.where(is_new_kind, np.arange(len(turns)), 0))
        prompt_blocks = _SUBAGENT_PROMPT_BLOCKS * rng.lognormal(0, 0.35, len(turns))[eldest]
        prompt_blocks = np.minimum(prompt_blocks + rng.exponential(20, len(turns)), 0.8 * facts.peak_blocks)
        self._subagent_prompt_blocks = np.repeat(prompt_blocks, turns)
        self._sibling = np.where(eldest < np.arange(len(turns)), self._subagent_first[eldest], -1)
        self._task_blocks = 1 + (_SUBAGENT_TASK_BLOCKS * rng.lognormal(0, 0.9, len(turns))).astype(np.int64)

        self._call_blocks = cast.drawn["added_blocks"][cast.turns :]
        self._is_large = self._call_blocks > _SMALL_CALL_BLOCKS
        self._is_fresh = self._is_large & (rng.random(len(self._is_large)) < _FRESH_CALL_SHARE)
        too_many_small = len(self._call_blocks) - (facts.requests - facts.reaching_edges[0])
        largest_first = np.argsort(-self._call_blocks[: len(cast.host)], kind="stable")
        self._is_large[largest_first[: max(too_many_small, 0)]] = True
        self._page_blocks = np.maximum(self._call_blocks - _PLAIN_CALL_BLOCKS, 0) * ~self._is_large
        self.subagent_growth_blocks += self._page_blocks.sum() + self._call_blocks[self._is_fresh].sum()

    def draft(self, regrowth_blocks: float, subagent_scale: float) -> Contexts:
        facts, cast = self._facts, self._cast
        main_draft, compactions = self._draft_main(regrowth_blocks)
        room = min(0.95 * facts.peak_blocks, _SUBAGENT_LIMIT_BLOCKS) - self._subagent_prompt_blocks
        subagent_draft = self._subagent_prompt_blocks + room * np.tanh(
            subagent_scale * self._subagent_grown / room
        )
        call_draft = self._call_blocks - self._page_blocks * max(1 - subagent_scale, 0)
        draft = np.concatenate([main_draft, subagent_draft, np.minimum(call_draft, facts.peak_blocks)])
        # A large side call reads something fresh, or else its host's context.
        fresh_blocks = np.cumsum(self._call_blocks * self._is_fresh)
        is_fresh = self._is_fresh & (fresh_blocks <= subagent_scale * fresh_blocks.max(initial=0))
        is_fork = self._is_large & ~is_fresh
        forks = cast.turns + np.flatnonzero(is_fork)
        draft[forks] = draft[cast.host[forks - cast.turns]]

        is_fitted = np.concatenate([np.ones(cast.turns, bool), self._is_large])
        blocks = draft.astype(np.int64)
        blocks[is_fitted] = fit_sizes(
            draft[is_fitted],
            facts.reaching_edges,
            facts.peak_blocks,
            facts.input_blocks - blocks[~is_fitted].sum(),
            facts.output_tokens / facts.requests / BLOCK_TOKENS,
        )

        calls = np.arange(cast.turns, len(blocks))
        call_source = np.full(len(calls), -1)
        call_source[is_fork] = cast.host[forks - cast.turns]
        founders = np.concatenate([[0], compactions, self._subagent_first, calls])
        source = np.concatenate([[-1], compactions - 1, self._sibling, call_source])
        common = np.minimum(blocks[founders], blocks[source])
        # Each compaction keeps a little more than the last, so replay finds it nearest to the turn it follows.
        kept = min(_SYSTEM_PROMPT_BLOCKS, int(0.6 * blocks[: cast.main_turns].min())) + np.arange(
            len(compactions)
        )
        own = np.concatenate([[0], common[1 : 1 + len(kept)] - kept, self._task_blocks, np.ones_like(calls)])
        shared = np.where(source < 0, 0, np.maximum(common - own, 0))
        longest = blocks[np.append(founders[1:], len(blocks)) - 1]
        return Contexts(
            blocks, founders, source, shared, facts.distinct_blocks - int((longest - shared).sum())
        )

    def _draft_main(self, regrowth_blocks: float) -> tuple[Floats, Ints]:
        """A sawtooth with one tooth at the peak and a partial one last, and the turns that start a tooth."""
        turns = self._cast.main_turns
        rise = min(self._facts.peak_blocks - self._first_blocks, _FASTEST_GROWTH_BLOCKS * turns)
        teeth = int(np.ceil(regrowth_blocks / (_COMPACTED_AT_SHARE * rise + _SUMMARY_BLOCKS)))
        teeth = min(
            teeth, turns // 4, int(regrowth_blocks / (1.3 * _SUMMARY_BLOCKS)), len(self._height_weights)
        )
        heights = self._height_weights[:teeth].copy()
        if teeth:
            heights[-1] *= 0.6
            heights *= (regrowth_blocks - teeth * _SUMMARY_BLOCKS) / heights.sum()
        heights = np.insert(np.minimum(heights, 0.98 * rise), int(self._peak_place * (teeth + 0.4)), rise)

        compactions = np.searchsorted(self._main_progress, np.cumsum(heights)[:-1] / heights.sum())
        for restart in self._cast.restarts if teeth else ():
            compactions[np.argmin(np.abs(compactions - restart))] = restart
        firsts = np.union1d([0], compactions)
        tooth = np.searchsorted(firsts, np.arange(turns), side="right") - 1
        progress = self._main_progress - self._main_progress[firsts][tooth]
        length = np.maximum.reduceat(progress, firsts)
        heights = np.sort(heights)[-len(firsts) :][np.argsort(np.argsort(length))]
        first_blocks = np.where(tooth > 0, _SYSTEM_PROMPT_BLOCKS + _SUMMARY_BLOCKS, self._first_blocks)
        rising = (progress / np.maximum(length, 1e-9)[tooth]) ** _GROWTH_POWER
        return first_blocks + heights[tooth] * rising, firsts[1:]
