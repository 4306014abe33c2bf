"""What the policies that know the future are told of a load: for each chain, the turns that will pass through it."""

import math
import threading
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from kvsim.trace.columns import offsets_of
from kvsim.workload.replay.load import Load
from kvsim.workload.replay.prompts import SentPrompts
from kvsim_kernels.jit import Ints, Table
from kvsim_kernels.replay.uses import link_longer
from kvsim_kernels.sim.cache.foresight import FutureSession, FutureTurn, Outlook, Play, Progress, Use, UseList
from kvsim_kernels.sim.drivers.agentx.state import HORIZON_US, US_PER_S

_ROOMY_ROWS = 2**21  # rows that stay untouched take no memory

_lock = threading.Lock()
_known: WeakKeyDictionary[SentPrompts, dict[object, dict[str, Any]]] = WeakKeyDictionary()


def foresight_members(load: Load, driver: Mapping[str, Any], lookahead: int, scale: int) -> dict[str, Any]:
    """`driver` has the members of the load's driver."""
    in_lanes, rules = len(driver["driver_turns"]) > 0, driver["driver_rules"]
    sources, turns = _lanes_turns(driver) if in_lanes else _sent_turns(driver)
    with _lock:  # the points of a sweep share these
        known, key = (
            _known.setdefault(load.prompts, {}),
            (lookahead, sources.tobytes(), turns.array["start_s"].tobytes()),
        )
        if key not in known:
            known[key] = _uses(load, sources, turns, lookahead)
    shared = known[key]
    sessions = Table(FutureSession, len(shared["future_sessions"]))
    sessions.array[:] = shared["future_sessions"].array
    rows = scale * (_ROOMY_ROWS + 2 * len(sources) + 2 * len(shared["use_lists"]))
    return shared | {
        "outlook": Outlook(
            active=True,
            by_order=not in_lanes,
            max_pause_s=rules.tree_cap_us / US_PER_S
            if in_lanes and rules.tree_cap_us < HORIZON_US
            else math.inf,
            leaves_after_max_pause=rules.cold_after_cap,
            lookahead=lookahead,
        ),
        "future_turns": turns,
        "future_sessions": sessions,
        "plays": Table(Play, rows),
        "lane_plays": np.zeros(load.lanes, np.int32),
        "progress": Table(Progress, rows),
        "use_cursors": np.zeros(8 * rows, np.int32),
    }


def _turns(driver: Mapping[str, Any], sources: Ints) -> Table[FutureTurn]:
    turns = Table(FutureTurn, len(sources))
    for name in ("leaf", "hashed_tokens", "shared_tokens", "prompt_tokens"):
        turns.array[name] = driver["driver_prompts"].array[name][sources]
    return turns


def _lanes_turns(driver: Mapping[str, Any]) -> tuple[Ints, Table[FutureTurn]]:
    played, first_stream = driver["driver_turns"].array[:-1], driver["driver_first_stream"]
    sources = played["source"].astype(np.int64)
    turns = _turns(driver, sources)
    columns = turns.array
    columns["start_s"], columns["pause_s"] = played["start_ms"] / 1000, played["delay_us"] / US_PER_S
    columns["session"] = np.searchsorted(first_stream, played["stream"], side="right") - 1
    columns["stream"] = played["stream"] - first_stream[columns["session"]]
    columns["opens_stream"] = np.diff(played["stream"], prepend=-1) != 0
    return sources, turns


def _sent_turns(driver: Mapping[str, Any]) -> tuple[Ints, Table[FutureTurn]]:
    """One pass over the trace, as one session in which each request is a stream."""
    sent, count = driver["driver_arrivals"].array["source"], len(driver["driver_prompts"])
    sources = sent[:count].astype(np.int64) if len(sent) else np.arange(count)
    turns = _turns(driver, sources)
    turns.array["start_s"] = turns.array["stream"] = np.arange(len(sources))
    turns.array["opens_stream"] = True
    return sources, turns


def _uses(load: Load, sources: Ints, turns: Table[FutureTurn], lookahead: int) -> dict[str, Any]:
    """The same cuts as `paths.lay_path` makes, for all turns at once."""
    columns = turns.array
    turn = np.flatnonzero(columns["leaf"] >= 0)
    chain = columns["leaf"][turn].astype(np.int64)
    end = np.minimum(columns["hashed_tokens"], columns["prompt_tokens"])[turn].astype(np.int64)
    parts = [np.zeros((3, 0), np.int64)]
    while len(turn):
        start = load.chain_start[chain]
        own_from = np.maximum(start, columns["shared_tokens"][turn])
        for is_own, low, high in ((1, own_from, end), (0, start, np.minimum(end, own_from))):
            reach = np.minimum(high - lookahead, columns["prompt_tokens"][turn] - 1)
            parts.append(np.stack((2 * chain + is_own, turn, reach))[:, high > np.maximum(low, lookahead)])
        goes_on = load.chain_parent[chain] >= 0
        turn, chain, end = turn[goes_on], load.chain_parent[chain[goes_on]], np.minimum(end, start)[goes_on]
    part, turn, reach = np.concatenate(parts, axis=1)
    order = np.lexsort((turn, columns["start_s"][turn], columns["session"][turn], part))
    part, turn, reach = part[order], turn[order], reach[order]
    session = columns["session"][turn]
    first = np.flatnonzero((np.diff(part, prepend=-1) != 0) | (np.diff(session, prepend=-1) != 0))

    uses, longer = Table(Use, len(turn)), np.zeros(len(turn), np.int64)
    link_longer(reach, np.append(first, len(turn)), longer)
    uses.array["turn"], uses.array["reach"], uses.array["longer"] = turn, reach, longer
    sessions = Table(FutureSession, int(columns["session"].max()) + 1)
    np.maximum.at(sessions.array["streams"], columns["session"], columns["stream"] + 1)
    sessions.array["lists"] = counts = np.bincount(session[first], minlength=len(sessions))
    lists, by_session = Table(UseList, len(first) + 1), np.argsort(session[first], kind="stable")
    lists.array["first"] = np.append(first, len(turn))
    lists.array["session"][:-1] = session[first]
    lists.array["place"][by_session] = np.arange(len(first)) - np.repeat(offsets_of(counts)[:-1], counts)
    turn_of_source = np.zeros(len(load.prompts.table), np.int32)
    turn_of_source[sources] = np.arange(len(sources))
    return {
        "future_sessions": sessions,
        "turn_of_source": turn_of_source,
        "uses": uses,
        "use_lists": lists,
        "first_use_list": offsets_of(np.bincount(part[first], minlength=2 * len(load.chain_start))).astype(
            np.int32
        ),
    }
