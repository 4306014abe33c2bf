"""Initial prompt lengths, in blocks, for the three kinds of request.

Each class makes its random draws once, so that the results of `initial_blocks` differ only by its argument.
"""

import numpy as np
from numpy.random import Generator

from kvsim.workload.agentx.session_stats import CONTEXT_EDGES_BLOCKS, SessionStats
from kvsim.workload.agentx.structure import SessionStructure
from kvsim_kernels.jit import Floats, Ints

SYSTEM_PROMPT_BLOCKS = 500  # what a compaction keeps
_SUMMARY_BLOCKS = 450  # what it adds
_FIRST_PROMPT_BLOCKS = 760
_FASTEST_GROWTH_BLOCKS = 400  # a turn, on average
_COMPACTED_AT_SHARE = 0.5  # of the peak, on average
_MOST_COMPACTIONS = 64

_SUBAGENT_PROMPT_BLOCKS = 490
_SUBAGENT_TASK_BLOCKS = 50  # the part of its first prompt that no sibling has
_SUBAGENT_LIMIT_BLOCKS = 5500
_NEW_KIND_SHARE = 0.1  # of subagents, those that share nothing with the one before

_PLAIN_CALL_BLOCKS = 46  # a side call without the page that it reads
_SMALL_CALL_BLOCKS = CONTEXT_EDGES_BLOCKS[0] - 32  # leaves room for its output
_FRESH_CALL_SHARE = 0.7  # of large side calls


class MainLengths:
    """The conversation grows in cycles, each of which ends with a compaction. One cycle reaches the peak."""

    def __init__(self, stats: SessionStats, structure: SessionStructure, rng: Generator) -> None:
        self._first_blocks = min(_FIRST_PROMPT_BLOCKS * rng.lognormal(0, 0.15), 0.9 * stats.peak_blocks)
        self._rise_blocks = min(
            stats.peak_blocks - self._first_blocks, _FASTEST_GROWTH_BLOCKS * structure.main_turns
        )
        self._height_weights = rng.uniform(0.3, 1.0, min(structure.main_turns // 4, _MOST_COMPACTIONS))
        self._peak_place = rng.random()
        self._restarts = structure.restarts
        grown = _grown_blocks(structure)[: structure.main_turns]
        self._progress = grown / max(grown[-1], 1)

    def initial_blocks(self, regrowth_blocks: float) -> tuple[Floats, Ints]:
        """The lengths if the other cycles add this many blocks, and the turns that start a cycle."""
        heights = self._heights(regrowth_blocks)
        compactions = np.searchsorted(self._progress, np.cumsum(heights)[:-1] / heights.sum())
        for restart in self._restarts if len(compactions) else ():
            compactions[np.argmin(np.abs(compactions - restart))] = restart
        firsts = np.union1d([0], compactions)
        cycle = np.searchsorted(firsts, np.arange(len(self._progress)), side="right") - 1
        progress = self._progress - self._progress[firsts][cycle]
        widths = np.maximum(np.maximum.reduceat(progress, firsts), 1e-9)
        # Restarts moved the bounds, so the widest cycles take the greatest heights again.
        heights = np.sort(heights)[-len(firsts) :][np.argsort(np.argsort(widths))]
        first_blocks = np.where(cycle > 0, SYSTEM_PROMPT_BLOCKS + _SUMMARY_BLOCKS, self._first_blocks)
        return first_blocks + progress * (heights / widths)[cycle], firsts[1:]

    def _heights(self, regrowth_blocks: float) -> Floats:
        wanted = np.ceil(regrowth_blocks / (_COMPACTED_AT_SHARE * self._rise_blocks + _SUMMARY_BLOCKS))
        affordable = regrowth_blocks / (1.3 * _SUMMARY_BLOCKS)
        heights = self._height_weights[: int(min(wanted, affordable))].copy()
        if len(heights):
            heights[-1] *= 0.6  # the session ends within its last cycle
            heights *= (regrowth_blocks - len(heights) * _SUMMARY_BLOCKS) / heights.sum()
        peak_cycle = int(self._peak_place * (len(heights) + 0.4))
        return np.insert(np.minimum(heights, 0.98 * self._rise_blocks), peak_cycle, self._rise_blocks)


class SubagentLengths:
    """Each grows from a first prompt, most of which it shares with the first of its kind."""

    def __init__(self, stats: SessionStats, structure: SessionStructure, rng: Generator) -> None:
        self.first_turn = structure.agent_first[1:-1]
        turns = np.diff(structure.agent_first[1:])
        agent = np.arange(len(turns))
        first_of_kind = np.maximum.accumulate(np.where(rng.random(len(turns)) < _NEW_KIND_SHARE, agent, 0))
        self.source = np.where(first_of_kind < agent, self.first_turn[first_of_kind], -1)
        self.task_blocks = 1 + (_SUBAGENT_TASK_BLOCKS * rng.lognormal(0, 0.9, len(turns))).astype(np.int64)

        first_blocks = _SUBAGENT_PROMPT_BLOCKS * rng.lognormal(0, 0.35, len(turns))[first_of_kind]
        first_blocks = np.minimum(first_blocks + rng.exponential(20, len(turns)), 0.8 * stats.peak_blocks)
        self._first_blocks = np.repeat(first_blocks, turns)
        self._room_blocks = min(0.95 * stats.peak_blocks, _SUBAGENT_LIMIT_BLOCKS) - self._first_blocks
        growth_rate = rng.lognormal(0, 0.3, len(turns)) * (turns / 25) ** -0.3  # short ones read more a turn
        self._grown_blocks = _grown_blocks(structure)[structure.main_turns :] * np.repeat(growth_rate, turns)
        self.scalable_blocks = self._grown_blocks[np.cumsum(turns) - 1].sum()

    def initial_blocks(self, scale: float) -> Floats:
        return self._first_blocks + self._room_blocks * np.tanh(
            scale * self._grown_blocks / self._room_blocks
        )


class SideCallLengths:
    """Side calls and the title call. A large call reads something fresh, or else forks its caller's context."""

    def __init__(self, stats: SessionStats, structure: SessionStructure, rng: Generator) -> None:
        self._blocks = np.minimum(structure.drawn["added_blocks"][structure.turns :], stats.peak_blocks)
        self.is_large = self._blocks > _SMALL_CALL_BLOCKS
        self._is_fresh = self.is_large & (rng.random(len(self._blocks)) < _FRESH_CALL_SHARE)
        too_many_small = len(self._blocks) - (stats.requests - stats.reaching_edges[0])
        largest_first = np.argsort(-self._blocks[: len(structure.caller_turn)], kind="stable")
        self.is_large[largest_first[: max(too_many_small, 0)]] = True
        self._caller_turn = np.append(structure.caller_turn, np.full(structure.title_calls, -1))
        self._page_blocks = np.maximum(self._blocks - _PLAIN_CALL_BLOCKS, 0) * ~self.is_large
        self.scalable_blocks = self._page_blocks.sum() + self._blocks[self._is_fresh].sum()

    def initial_blocks(self, scale: float, turn_blocks: Floats) -> tuple[Floats, Ints]:
        """The lengths, and the turn that each forks, or -1. A scale below 1 has them read less."""
        fresh_blocks = np.cumsum(self._blocks * self._is_fresh)
        is_fresh = self._is_fresh & (fresh_blocks <= scale * fresh_blocks.max(initial=0))
        source = np.where(self.is_large & ~is_fresh, self._caller_turn, -1)
        return np.where(
            source < 0, self._blocks - self._page_blocks * max(1 - scale, 0), turn_blocks[source]
        ), source


def _grown_blocks(structure: SessionStructure) -> Floats:
    """For each turn, what the sample's turns add from its agent's first up to it. It rises strictly."""
    grown = np.cumsum(structure.drawn["added_blocks"][: structure.turns] + 0.5)
    return grown - np.repeat(grown[structure.agent_first[:-1]], np.diff(structure.agent_first))
