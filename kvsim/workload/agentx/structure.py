"""Who makes each request of a session: the main conversation, a subagent, or a side call."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from kvsim.workload.agentx.sample import apportion, draw_runs, sample
from kvsim.workload.agentx.session_stats import SessionStats
from kvsim_kernels.jit import Floats, Ints

_NESTED_SHARE = 0.04  # of the side streams in groups, those with more than one request
_GROUP_SIZE_SIGMA = 0.8  # of the logarithm of a group's requests, within a session
_RESTART_SHARE = 0.3  # of split-off agents; the others inherit the context
_SIDE_CALLS_A_BURST = 2.5
_TITLE_CALL = (21.0, 2.0, 0.0, 6.0)  # the call that names a session, as a sample request


@dataclass(frozen=True)
class SessionStructure:
    """A session's requests, in this order: main turns, subagent turns, side calls, and the title call if any.

    The main conversation starts in the root stream and passes through each split-off agent in turn.
    """

    drawn: NDArray[np.void]  # the sample request that each one takes after
    group: Ints  # -1 at the top level
    role: Ints  # the streams of one group, or of the top level, differ in it; the root has 0
    agent_first: Ints  # the first turn of the main conversation and of each subagent; then the turn count
    caller_turn: Ints  # for each side call, the turn that it follows
    restarts: Ints  # split-off agents' first turns that come after a long pause, with a new context
    root_turns: int  # main turns in the root stream
    title_calls: int  # 0 or 1

    @property
    def main_turns(self) -> int:
        return int(self.agent_first[1])

    @property
    def turns(self) -> int:
        return int(self.agent_first[-1])

    @property
    def side_calls(self) -> slice:
        return slice(self.turns, self.turns + len(self.caller_turn))


def draw_structure(stats: SessionStats, rng: Generator) -> SessionStructure:
    top_calls, group_calls = _split_side_calls(stats, rng)
    has_small_request = stats.requests > stats.reaching_edges[0]
    title_calls = int(has_small_request and stats.root_requests > 1 and stats.max_inflight > 1)
    root_turns = stats.root_requests - title_calls
    split_off = _split_off_turns(
        stats.top_level - stats.root_requests - top_calls, stats.top_split_streams - top_calls, rng
    )
    main_role = np.repeat(np.arange(1 + len(split_off)), [root_turns, *split_off])

    agent_turns, agent_group, agent_role = [len(main_role)], [-1], [0]
    caller_turns = [_draw_caller_turns(0, len(main_role), top_calls, rng)]
    call_roles = [1 + len(split_off) + np.arange(top_calls)]
    first_turn = len(main_role)
    for group, (requests, calls, nested) in enumerate(
        zip(*_size_groups(stats, group_calls, rng), strict=True)
    ):
        spare = requests - calls - nested - 1
        nested_turns = [1 + spare // (2 * nested + 2)] * nested
        own_turns = requests - calls - sum(nested_turns)
        agent_turns += [own_turns, *nested_turns]
        agent_group += [group] * (1 + nested)
        agent_role += range(1 + nested)
        caller_turns.append(_draw_caller_turns(first_turn, own_turns, calls, rng))
        call_roles.append(1 + nested + np.arange(calls))
        first_turn += requests - calls

    caller_turn = np.concatenate(caller_turns)
    turn_group = np.repeat(agent_group, agent_turns)
    turn_role = np.repeat(agent_role, agent_turns)
    turn_role[: len(main_role)] = main_role
    takeovers = 1 + np.flatnonzero(np.diff(main_role))
    real = sample()
    drawn = [
        draw_runs(rng, real.main_turns, len(main_role)),
        draw_runs(rng, real.subagent_turns, first_turn - len(main_role)),
        draw_runs(rng, real.top_side_calls, top_calls),
        draw_runs(rng, real.group_side_calls, group_calls),
        np.array([_TITLE_CALL] * title_calls, real.main_turns.dtype),
    ]
    return SessionStructure(
        drawn=np.concatenate(drawn),
        group=np.concatenate([turn_group, turn_group[caller_turn], np.full(title_calls, -1)]),
        role=np.concatenate([turn_role, *call_roles, np.zeros(title_calls, np.int64)]),
        agent_first=np.cumsum([0, *agent_turns]),
        caller_turn=caller_turn,
        restarts=takeovers[rng.random(len(takeovers)) < _RESTART_SHARE],
        root_turns=root_turns,
        title_calls=title_calls,
    )


def _split_side_calls(stats: SessionStats, rng: Generator) -> tuple[int, int]:
    """Side calls at the top level and in groups. Only their sum is published."""
    off_root = stats.top_level - stats.root_requests
    nested = rng.binomial(stats.group_side_streams, _NESTED_SHARE)
    in_groups = stats.group_side_streams - nested
    too_short_for_agents = 2 * stats.top_split_streams - off_root
    most = stats.top_split_streams - (off_root > stats.top_split_streams)
    top = min(max(stats.side_calls - in_groups, too_short_for_agents, 0), stats.side_calls, most)
    return top, min(stats.side_calls - top, stats.group_side_streams)


def _split_off_turns(turns: int, agents: int, rng: Generator) -> list[int]:
    return list(1 + apportion(turns - agents, rng.gamma(0.6, size=agents))) if agents else []


def _size_groups(stats: SessionStats, calls: int, rng: Generator) -> tuple[Ints, Ints, Ints]:
    """The requests of each group, and how many of its side streams are calls and nested agents."""
    if stats.known_groups:
        requests = np.array([group.requests for group in stats.known_groups])
        side_streams = np.array([group.side_streams for group in stats.known_groups])
    elif stats.groups:
        weights: Floats = rng.lognormal(0, _GROUP_SIZE_SIGMA, stats.groups)
        side_streams = apportion(stats.group_side_streams, weights * rng.gamma(1.0, size=stats.groups))
        spare = stats.in_subagents - stats.groups - stats.group_side_streams
        requests = 1 + side_streams + apportion(spare, weights)
    else:
        requests = side_streams = np.zeros(0, np.int64)
    nested = rng.multivariate_hypergeometric(side_streams, stats.group_side_streams - calls)
    return requests, side_streams - nested, nested


def _draw_caller_turns(first_turn: int, turns: int, calls: int, rng: Generator) -> Ints:
    """Side calls come in parallel bursts, between two turns of their agent."""
    if not calls:
        return np.zeros(0, np.int64)
    bursts = rng.integers(max(turns - 1, 1), size=int(np.ceil(calls / _SIDE_CALLS_A_BURST)))
    return first_turn + np.sort(np.resize(bursts, calls))
