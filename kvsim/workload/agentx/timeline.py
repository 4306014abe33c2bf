"""When each request runs, before the session's pauses are put in."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from kvsim.workload.agentx.sample import OVERHEAD_S_A_BLOCK, Floats, Ints, sample
from kvsim.workload.agentx.session_stats import PAUSE_S, SessionFacts
from kvsim.workload.agentx.structure import Cast

_HANDOVER_S = 0.5  # the least time from one request's end to a request that waited for it
_STAGGER_S = 6.0  # mean time between the subagents of a burst, as the parent writes their prompts
_SIDE_CALL_STAGGER_S = 1.0
_EARLINESS = 1.8  # the known bursts come early: half of them in the first 30% of the turns
_TURNS_BY_TIME_POWER = 0.6  # long pauses come late, so the turns run ahead of the clock
_POWER_SIGMA = 1.0  # of its logarithm, between sessions
_OPENER_LEAD_S = 0.02
_WAITED_FOR_SHARE = 0.75  # of groups that join, those that the very next turn waits for


@dataclass(frozen=True)
class Timeline:
    start_s: Floats
    api_time_s: Floats
    landmarks: list[tuple[int, float]]  # (request, its published start)


@dataclass(frozen=True)
class _Spawn:
    turn: int  # the main turn that it follows
    delay_s: float  # from that turn's end
    join_turn: int | None  # the main turn that waits for it


def lay_out(facts: SessionFacts, cast: Cast, blocks: Ints, rng: Generator) -> Timeline:
    api_time_s = cast.drawn["api_time_s"] * (facts.api_time_s / cast.drawn["api_time_s"].sum())
    start_s = _run_agents(cast, blocks, api_time_s, rng)
    members = [np.flatnonzero(cast.group == group) for group in range(facts.groups)]
    for rows, known in zip(members, facts.known_groups, strict=False):
        _fit_duration(start_s, api_time_s, rows, known.duration_s)
    duration_s = [(start_s[rows] + api_time_s[rows]).max() for rows in members]

    spawns = (
        _known_spawns(facts, cast, rng) if facts.known_groups else _draw_spawns(facts, cast, duration_s, rng)
    )
    main_s = start_s[: cast.main_turns].copy()
    joins = [(spawn.join_turn, group) for group, spawn in enumerate(spawns) if spawn.join_turn is not None]
    for join_turn, group in sorted(joins):
        spawn = spawns[group]
        done_s = main_s[spawn.turn] + api_time_s[spawn.turn] + spawn.delay_s + duration_s[group]
        main_s[join_turn:] += max(0.0, done_s + _HANDOVER_S - main_s[join_turn])

    top_hosts = cast.host[cast.host < cast.main_turns]
    start_s[cast.turns : cast.turns + len(top_hosts)] += main_s[top_hosts] - start_s[top_hosts]
    start_s[: cast.main_turns] = main_s
    for rows, spawn in zip(members, spawns, strict=True):
        start_s[rows] += main_s[spawn.turn] + api_time_s[spawn.turn] + spawn.delay_s
    start_s[: len(start_s) - cast.openers] += _OPENER_LEAD_S * cast.openers

    landmarks = [
        (int(rows[0]), known.spawn_s) for rows, known in zip(members, facts.known_groups, strict=False)
    ]
    landmarks += [(turn - cast.openers, at_s) for turn, at_s in facts.known_starts_s if turn > cast.openers]
    return Timeline(start_s, api_time_s, landmarks)


def _run_agents(cast: Cast, blocks: Ints, api_time_s: Floats, rng: Generator) -> Floats:
    """Start times with every agent beginning at 0, and each turn waiting for the side calls before it."""
    gap_s = cast.drawn["gap_s"][: cast.turns].copy()
    real_s = sample().main_turns["gap_s"]
    paused = np.flatnonzero(gap_s > PAUSE_S)
    gap_s[paused] = rng.choice(real_s[real_s <= PAUSE_S], len(paused))
    gap_s += OVERHEAD_S_A_BLOCK * blocks[: cast.turns]

    call_delay_s = _HANDOVER_S + rng.exponential(_SIDE_CALL_STAGGER_S, len(cast.host))
    wait_s = np.append(gap_s[1:], 0.0)
    np.maximum.at(wait_s, cast.host, call_delay_s + api_time_s[cast.side_calls] + _HANDOVER_S)
    step_s = api_time_s[: cast.turns] + wait_s
    turn_s = np.cumsum(step_s) - step_s
    turn_s -= np.repeat(turn_s[cast.agent_first[:-1]], np.diff(cast.agent_first))
    nested = (cast.group[: cast.turns] >= 0) & (cast.role[: cast.turns] > 0)
    turn_s[nested] += _HANDOVER_S
    call_s = turn_s[cast.host] + api_time_s[cast.host] + call_delay_s
    return np.concatenate([turn_s, call_s, np.zeros(cast.openers)])


def _fit_duration(start_s: Floats, api_time_s: Floats, rows: Ints, duration_s: float) -> None:
    """Widens a group's gaps, or shrinks all of it, so that it lasts as long as the real one."""
    last = rows[np.argmax(start_s[rows] + api_time_s[rows])]
    drawn_s = start_s[last] + api_time_s[last]
    if drawn_s < duration_s and start_s[last] > 0:
        start_s[rows] *= (duration_s - api_time_s[last]) / start_s[last]
    else:
        start_s[rows] *= duration_s / drawn_s
        api_time_s[rows] *= duration_s / drawn_s


def _known_spawns(facts: SessionFacts, cast: Cast, rng: Generator) -> list[_Spawn]:
    power = _TURNS_BY_TIME_POWER * rng.lognormal(0, _POWER_SIGMA)
    spawns: list[_Spawn] = []
    turn, turn_s = -1, 0.0
    for known in facts.known_groups:
        after = max(known.after_root_turn - cast.openers, 0)
        if known.join_root_turn is None and after == cast.root_turns - 1:
            # The root has ended, and the turns of split-off agents are not published: go by the clock.
            after = max(after, turn)
            time_share = (known.spawn_s - turn_s) / (facts.span_s - turn_s)
            after += int((cast.main_turns - 1 - after) * time_share**power)
        if after != turn:
            turn, turn_s = after, known.spawn_s
        join_turn = None if known.join_root_turn is None else known.join_root_turn - cast.openers
        spawns.append(_Spawn(turn, _HANDOVER_S + known.spawn_s - turn_s, join_turn))
    return spawns


def _draw_spawns(facts: SessionFacts, cast: Cast, duration_s: list[float], rng: Generator) -> list[_Spawn]:
    """Groups that join lie within the root stream. The others follow its last turn."""
    joining = facts.groups - facts.background_groups
    last_root, last_main = cast.root_turns - 1, cast.main_turns - 1
    spawns: list[_Spawn] = []
    for groups, first, stop in ((joining, 0, last_root), (facts.background_groups, last_root, last_main)):
        bursts = _burst_sizes(groups, facts.max_parallel_groups, rng)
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
