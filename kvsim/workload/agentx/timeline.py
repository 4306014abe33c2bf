"""When each request runs, before the session's pauses are put in."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from kvsim.workload.agentx.sample import OVERHEAD_S_A_BLOCK, sample
from kvsim.workload.agentx.session_stats import BLOCK_TOKENS, PAUSE_S, LaneStart, SessionStats
from kvsim.workload.agentx.structure import SessionStructure
from kvsim_kernels.jit import Floats, Ints

_HANDOVER_S = 0.5  # the least time from one request's end to a request that waited for it
_STAGGER_S = 6.0  # mean time between the subagents of a burst, as the parent writes their prompts
_SIDE_CALL_STAGGER_S = 1.0
_EARLINESS = 1.8  # the known bursts come early: half of them in the first 30% of the turns
_TURNS_BY_TIME_POWER = 0.6  # long pauses come late, so the turns run ahead of the clock
_POWER_SIGMA = 1.0  # of its logarithm, between sessions
_TITLE_CALL_LEAD_S = 0.02
_WAITED_FOR_SHARE = 0.75  # of groups that join, those that the very next turn waits for

_KNOWN_START_SLACK_S = 15.0
_SHORT_VARIANT_BLOCKS = 256_000 // BLOCK_TOKENS


@dataclass(frozen=True)
class Timeline:
    start_s: Floats
    api_time_s: Floats
    known_starts: list[tuple[int, float]]  # (request, its published start)


@dataclass(frozen=True)
class _Spawn:
    turn: int  # the main turn that it follows
    delay_s: float  # from that turn's end
    join_turn: int | None  # the main turn that waits for it


def lay_out(stats: SessionStats, structure: SessionStructure, blocks: Ints, rng: Generator) -> Timeline:
    api_time_s = structure.drawn["api_time_s"] * (stats.api_time_s / structure.drawn["api_time_s"].sum())
    start_s = _run_agents(structure, blocks, api_time_s, rng)
    members = [np.flatnonzero(structure.group == group) for group in range(stats.groups)]
    for rows, known in zip(members, stats.known_groups, strict=False):
        _fit_duration(start_s, api_time_s, rows, known.duration_s)
    duration_s = [(start_s[rows] + api_time_s[rows]).max() for rows in members]

    spawns = (
        _known_spawns(stats, structure, rng)
        if stats.known_groups
        else _draw_spawns(stats, structure, duration_s, rng)
    )
    main_s = start_s[: structure.main_turns].copy()
    joins = [(spawn.join_turn, group) for group, spawn in enumerate(spawns) if spawn.join_turn is not None]
    for join_turn, group in sorted(joins):
        spawn = spawns[group]
        done_s = main_s[spawn.turn] + api_time_s[spawn.turn] + spawn.delay_s + duration_s[group]
        main_s[join_turn:] += max(0.0, done_s + _HANDOVER_S - main_s[join_turn])

    top_callers = structure.caller_turn[structure.caller_turn < structure.main_turns]
    start_s[structure.turns : structure.turns + len(top_callers)] += (
        main_s[top_callers] - start_s[top_callers]
    )
    start_s[: structure.main_turns] = main_s
    for rows, spawn in zip(members, spawns, strict=True):
        start_s[rows] += main_s[spawn.turn] + api_time_s[spawn.turn] + spawn.delay_s
    start_s[: len(start_s) - structure.title_calls] += _TITLE_CALL_LEAD_S * structure.title_calls

    known_starts = [
        (int(rows[0]), known.spawn_s) for rows, known in zip(members, stats.known_groups, strict=False)
    ]
    known_starts += [
        (turn - structure.title_calls, at_s)
        for turn, at_s in stats.known_starts_s
        if turn > structure.title_calls
    ]
    return Timeline(start_s, api_time_s, known_starts)


def _run_agents(structure: SessionStructure, blocks: Ints, api_time_s: Floats, rng: Generator) -> Floats:
    """Start times with every agent beginning at 0, and each turn waiting for the side calls before it."""
    gap_s = structure.drawn["gap_s"][: structure.turns].copy()
    real_s = sample().main_turns["gap_s"]
    paused = np.flatnonzero(gap_s > PAUSE_S)
    gap_s[paused] = rng.choice(real_s[real_s <= PAUSE_S], len(paused))
    gap_s += OVERHEAD_S_A_BLOCK * blocks[: structure.turns]

    call_delay_s = _HANDOVER_S + rng.exponential(_SIDE_CALL_STAGGER_S, len(structure.caller_turn))
    wait_s = np.append(gap_s[1:], 0.0)
    np.maximum.at(
        wait_s, structure.caller_turn, call_delay_s + api_time_s[structure.side_calls] + _HANDOVER_S
    )
    step_s = api_time_s[: structure.turns] + wait_s
    turn_s = np.cumsum(step_s) - step_s
    turn_s -= np.repeat(turn_s[structure.agent_first[:-1]], np.diff(structure.agent_first))
    nested = (structure.group[: structure.turns] >= 0) & (structure.role[: structure.turns] > 0)
    turn_s[nested] += _HANDOVER_S
    call_s = turn_s[structure.caller_turn] + api_time_s[structure.caller_turn] + call_delay_s
    return np.concatenate([turn_s, call_s, np.zeros(structure.title_calls)])


def _fit_duration(start_s: Floats, api_time_s: Floats, rows: Ints, duration_s: float) -> None:
    """Widens a group's gaps, or shrinks all of it, so that it lasts as long as the real one."""
    last = rows[np.argmax(start_s[rows] + api_time_s[rows])]
    drawn_s = start_s[last] + api_time_s[last]
    if drawn_s < duration_s and start_s[last] > 0:
        start_s[rows] *= (duration_s - api_time_s[last]) / start_s[last]
    else:
        start_s[rows] *= duration_s / drawn_s
        api_time_s[rows] *= duration_s / drawn_s


def _known_spawns(stats: SessionStats, structure: SessionStructure, rng: Generator) -> list[_Spawn]:
    power = _TURNS_BY_TIME_POWER * rng.lognormal(0, _POWER_SIGMA)
    spawns: list[_Spawn] = []
    turn, turn_s = -1, 0.0
    for known in stats.known_groups:
        after = max(known.after_root_turn - structure.title_calls, 0)
        if known.join_root_turn is None and after == structure.root_turns - 1:
            # The root has ended, and the turns of split-off agents are not published: go by the clock.
            after = max(after, turn)
            time_share = (known.spawn_s - turn_s) / (stats.span_s - turn_s)
            after += int((structure.main_turns - 1 - after) * time_share**power)
        if after != turn:
            turn, turn_s = after, known.spawn_s
        join_turn = None if known.join_root_turn is None else known.join_root_turn - structure.title_calls
        spawns.append(_Spawn(turn, _HANDOVER_S + known.spawn_s - turn_s, join_turn))
    return spawns


def _draw_spawns(
    stats: SessionStats, structure: SessionStructure, duration_s: list[float], rng: Generator
) -> list[_Spawn]:
    """Groups that join lie within the root stream. The others follow its last turn."""
    joining = stats.groups - stats.background_groups
    last_root, last_main = structure.root_turns - 1, structure.main_turns - 1
    spawns: list[_Spawn] = []
    for groups, first, stop in ((joining, 0, last_root), (stats.background_groups, last_root, last_main)):
        bursts = _burst_sizes(groups, stats.max_parallel_groups, rng)
        turns = first + (np.sort(rng.random(len(bursts))) ** _EARLINESS * (stop - first)).astype(np.int64)
        free_s: dict[int, float] = {}  # bursts that follow one turn run one after another
        for size, turn in zip(bursts, turns.tolist(), strict=True):
            lag = 1 if rng.random() < _WAITED_FOR_SHARE else 1 + int(rng.geometric(0.25))
            join_turn = min(turn + lag, stop) if turn < stop else None
            delay_s = free_s.get(turn, 0.0) + _HANDOVER_S
            for _ in range(size):
                free_s[turn] = max(free_s.get(turn, 0.0), delay_s + duration_s[len(spawns)])
                spawns.append(_Spawn(turn, delay_s, join_turn))
                delay_s += rng.exponential(_STAGGER_S)
    return spawns


def _burst_sizes(groups: int, widest: int, rng: Generator) -> list[int]:
    sizes = []
    size = max(widest, 1)
    while groups:
        sizes.append(min(size, groups))
        groups -= sizes[-1]
        size = int(rng.integers(max(widest, 1))) + 1
    rng.shuffle(sizes)
    return sizes


def start_miss(
    stats: LaneStart, structure: SessionStructure, blocks: Ints, start_s: Floats, timeline: Timeline
) -> float:
    """By what share of the turns these start times miss what is known, and of the published times.

    What is known is how far the session has got at the instant at which its lane starts it. A run with few lanes
    sees little else than what follows those instants, so a long pause on the wrong side of one changes its load.
    """
    is_short = blocks <= _SHORT_VARIANT_BLOCKS
    root_s = np.concatenate(
        [start_s[: structure.root_turns][is_short[: structure.root_turns]], np.zeros(structure.title_calls)]
    )
    miss = abs(_share_before(root_s, start_s[is_short], stats.time_share) - stats.root_share_256k)
    moved = [abs(start_s[request] - at_s) > _KNOWN_START_SLACK_S for request, at_s in timeline.known_starts]
    return miss + (float(np.mean(moved)) if moved else 0.0)


def _share_before(counted_s: Floats, all_s: Floats, time_share: float) -> float:
    return float(np.mean(counted_s < all_s.min() + time_share * np.ptp(all_s)))
