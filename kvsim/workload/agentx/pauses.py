"""Stretches a timeline to the session's published gaps, span and known starts.

All of it acts on the gaps between neighbouring starts, over all streams. Only time with nothing in flight is
ever taken away, so whatever ran in sequence still does.
"""

import numpy as np
from numpy.random import Generator

from kvsim.workload.agentx.session_stats import PAUSE_S, SessionStats
from kvsim.workload.agentx.structure import SessionStructure
from kvsim.workload.agentx.timeline import Timeline
from kvsim_kernels.jit import Floats, Ints

# The corpus's pauses: the share that is shorter than each length. Many last just over 3 minutes.
_PAUSE_SHARES = (0.0, 0.22, 0.38, 0.66, 0.77, 0.82, 0.87, 0.91, 0.97, 1.0)
_PAUSE_LOG_S = np.log([PAUSE_S, 110, 180, 205, 300, 800, 1800, 3600, 20_000, 50_000])
_BREAK_S = 300.0  # longer pauses take up what the span leaves over
_LATE_LOG_ODDS = 2.0  # that a long pause is at a session's end, against its start
_SUBAGENT_LOG_ODDS = -2.0  # that it is before a subagent's turn, against a main turn
_ON_RETURN_SHARE = 0.3  # of compactions, those asked for by the first turn after one of the longest pauses
_SLOW_TOOL_S = 18.0  # a subagent's longer gap may become a pause
_PACES = np.geomspace(0.4, 2.5, 17)
_STRETCHES = np.geomspace(0.02, 20, 31)


def add_pauses(
    stats: SessionStats, structure: SessionStructure, timeline: Timeline, compactions: Ints, rng: Generator
) -> tuple[Floats, Floats]:
    """The final start and duration of each request."""
    order = np.argsort(timeline.start_s, kind="stable")
    start_s, api_time_s = timeline.start_s[order], timeline.api_time_s[order]
    idle_s = idle_gaps_s(start_s, api_time_s)
    busy_s = np.diff(start_s) - idle_s
    last_start_s = stats.span_s - api_time_s[-1]

    compacting = compactions[rng.random(len(compactions)) < _ON_RETURN_SHARE] - 1
    is_return = np.isin(order[1:], np.concatenate([structure.restarts, compacting]))
    preference = _pause_preference(structure, order, idle_s, rng) + 2 * is_return
    slots = np.lexsort((-preference, busy_s + idle_s <= PAUSE_S))[: stats.pauses]
    gap_s = _at_pace(busy_s, idle_s, slots, stats.median_gap_s)

    # The slots that are not pauses already, in the order in which they get the longest.
    free = slots[gap_s[slots] <= PAUSE_S]
    log_odds = _LATE_LOG_ODDS * free / len(gap_s) + _SUBAGENT_LOG_ODDS * (
        structure.group[order[free + 1]] >= 0
    )
    free = free[np.lexsort((-log_odds - rng.gumbel(size=len(free)), ~is_return[free]))]
    gap_s[free] = np.maximum(busy_s[free], 0.01)
    pause_s = _draw_pauses(stats, len(free), last_start_s - gap_s.sum() + gap_s[free].sum(), rng)

    bounds, length_s = _stretches(timeline, order, last_start_s)
    _deal_pauses(gap_s, free, pause_s, bounds, length_s)
    for first, stop, wanted_s in zip(bounds[:-1], bounds[1:], length_s, strict=True):
        _fit_stretch(gap_s[first:stop], busy_s[first:stop], preference[first:stop], wanted_s)

    final_s = np.empty(len(order))
    final_s[order] = np.concatenate([[0.0], np.cumsum(gap_s)])
    squeeze = min(1.0, stats.span_s / (final_s + timeline.api_time_s).max())
    return final_s * squeeze, timeline.api_time_s * squeeze


def idle_gaps_s(start_s: Floats, api_time_s: Floats) -> Floats:
    """For requests in start order, the time with nothing in flight before each but the first."""
    return np.maximum(start_s[1:] - np.maximum.accumulate(start_s + api_time_s)[:-1], 0)


def _pause_preference(structure: SessionStructure, order: Ints, idle_s: Floats, rng: Generator) -> Floats:
    """Highest where the sample request paused; then before a main turn, with no subagent at work."""
    group = structure.group[order]
    inside = np.flatnonzero(group >= 0)
    group_last = np.zeros(group.max() + 2, np.int64)
    group_last[group[inside]] = inside
    no_subagent = np.maximum.accumulate(group_last[group])[:-1] < np.arange(1, len(order))
    quiet = no_subagent & (idle_s > 0)
    before_main_turn = quiet & (order[1:] < structure.main_turns)
    sampled_s = structure.drawn["gap_s"][order[1:]]
    sampled = np.where(group[1:] >= 0, sampled_s > _SLOW_TOOL_S, before_main_turn & (sampled_s > PAUSE_S))
    return rng.random(len(idle_s)) + np.where(sampled, 4, 1 * (idle_s > 0) + quiet + before_main_turn)


def _at_pace(busy_s: Floats, idle_s: Floats, slots: Ints, median_s: float) -> Floats:
    """Gaps with their idle time scaled for the published median, given that `slots` will be pauses."""
    longest_s = np.maximum(busy_s + idle_s, PAUSE_S)
    candidates_s = np.minimum(busy_s + _PACES[:, None] * idle_s, longest_s)
    shorter = (np.delete(candidates_s, slots, axis=1) < median_s).sum(axis=1)
    miss = np.abs(shorter - len(busy_s) / 2) + 0.1 * np.abs(np.log(_PACES))
    return candidates_s[np.argmin(miss)]


def _draw_pauses(stats: SessionStats, count: int, total_s: float, rng: Generator) -> Floats:
    """The session's `count` longest gaps, ascending, through its 95th percentile and summing to `total_s`."""
    if not count:
        return np.zeros(0)
    shares = (np.arange(stats.pauses - count, stats.pauses) + rng.random(count)) / stats.pauses
    log_s = np.interp(shares, _PAUSE_SHARES, _PAUSE_LOG_S)
    floor, pivot, top = np.log(PAUSE_S), np.log(_BREAK_S), _PAUSE_LOG_S[-1] + 1
    p95_rank = count - 1 - 0.05 * (stats.requests - 2)
    if stats.p95_gap_s > PAUSE_S and p95_rank >= 0:
        drawn, published = np.interp(p95_rank, np.arange(count), log_s), np.log(stats.p95_gap_s)
        log_s = np.interp(log_s, [floor, drawn, top], [floor, published, max(top, published + 1)])
        floor, pivot = published, max(pivot, published)

    if np.exp(np.minimum(log_s, pivot)).sum() > total_s:
        pivot = floor
    log_s[-1] = max(log_s[-1], pivot + 1)
    candidates_s = np.exp(np.minimum(log_s, pivot) + _STRETCHES[:, None] * np.maximum(log_s - pivot, 0))
    return candidates_s[max(np.searchsorted(candidates_s.sum(axis=1), total_s) - 1, 0)]


def _stretches(timeline: Timeline, order: Ints, last_start_s: float) -> tuple[Ints, Floats]:
    """Cuts the gaps at the known starts: the bounds of the stretches, and how long each really was."""
    place = np.argsort(order)
    bounds, times_s = [0], [0.0]
    for at, at_s in sorted((place[request], at_s) for request, at_s in timeline.known_starts):
        if bounds[-1] < at < len(order) - 1 and times_s[-1] < at_s < last_start_s:
            bounds.append(at)
            times_s.append(at_s)
    return np.array([*bounds, len(order) - 1]), np.diff([*times_s, last_start_s])


def _deal_pauses(gap_s: Floats, slots: Ints, pause_s: Floats, bounds: Ints, length_s: Floats) -> None:
    """Gives each pause, the longest first, the first free slot in a stretch that has the time for it."""
    stretch = np.searchsorted(bounds, slots, side="right") - 1
    spare_s = length_s - np.add.reduceat(gap_s, bounds[:-1])
    is_free = np.ones(len(slots), bool)
    for wanted_s in pause_s[::-1]:
        chosen = np.argmax(np.where(is_free, np.minimum(spare_s[stretch], wanted_s), -np.inf))
        added_s = min(wanted_s - gap_s[slots[chosen]], spare_s[stretch[chosen]])
        added_s = max(added_s, 0.0)
        gap_s[slots[chosen]] += added_s
        spare_s[stretch[chosen]] -= added_s
        is_free[chosen] = False


def _fit_stretch(gap_s: Floats, busy_s: Floats, preference: Floats, length_s: float) -> None:
    """Takes an excess out of the idle time, and adds a shortfall to the longest pause."""
    shortfall_s = length_s - gap_s.sum()
    if shortfall_s < 0:
        idle_s = gap_s - busy_s
        gap_s -= idle_s * min(0.9, -shortfall_s / max(idle_s.sum(), 1e-9))
    elif gap_s.max() > PAUSE_S:
        gap_s[np.argmax(gap_s)] += shortfall_s
    elif shortfall_s > gap_s.sum():
        gap_s[np.argmax(preference)] += shortfall_s
    else:
        gap_s *= length_s / gap_s.sum()
