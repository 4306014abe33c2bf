"""The schedule equals the plan that agentx-harness 1.0.12 makes, on 24 sessions."""

import csv
import json
import math
import tarfile
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from kvsim.spec import LoadSpec
from kvsim.workload.replay.agentx import start_draw
from kvsim.workload.replay.load import build_load
from kvsim.workload.replay.schedule import build_schedule
from kvsim.workload.sources import load_trace
from kvsim_kernels.sim.drivers.agentx import tree
from kvsim_kernels.sim.drivers.agentx.state import NO_CURSOR, Stage
from kvsim_kernels.sim.drivers.driver import DriverState, driver_fire
from kvsim_kernels.sim.drivers.send import fill_send
from tests.replay.fake_server import cache_hits

PLANS = 24


@pytest.fixture(scope="module")
def recordings(data, tmp_path_factory):
    """Each recorded plan, with the file of its session."""
    plans = [json.loads(path.read_text()) for path in sorted((data / "replay-plans").glob("*.plan.json"))]
    assert len(plans) == PLANS
    folder, files = (
        tmp_path_factory.mktemp("sessions"),
        {"toy.trace.json": data / "replay-plans/toy.trace.json"},
    )
    for corpus in ("kv-cache-tester", "vng-glm52"):
        wanted = {plan["source"] for plan in plans if plan["source"].startswith(corpus)}
        with tarfile.open(data / "traces" / f"{corpus}.tar.xz", "r|xz") as archive:
            while wanted:
                member = archive.next()
                if member.name in wanted:
                    wanted.remove(member.name)
                    files[member.name] = folder / member.name.replace("/", "-")
                    files[member.name].write_bytes(archive.extractfile(member).read())
    return [(plan, files[plan["source"]]) for plan in plans]


@pytest.fixture(scope="module", params=range(PLANS))
def case(request, recordings):
    """A recorded plan beside kvsim's schedule, with its streams and turns under kvsim's numbers."""
    recorded, path = recordings[request.param]
    trace = load_trace(path)
    schedule = build_schedule(trace, math.inf)
    first_of_entry = np.searchsorted(trace._requests.outer, np.arange(trace._requests.outer.max() + 1))
    turn_of_request = np.argsort(schedule.streams.request)
    turns, numbers = {}, {}
    for stream in recorded["streams"]:
        requests = [first_of_entry[turn["outer"]] + (turn["inner"] or 0) for turn in stream["turns"]]
        numbers[stream["stream"]] = turn_of_request[requests].tolist()
        turns.update(zip(numbers[stream["stream"]], stream["turns"], strict=True))
    stream_of = {name: int(schedule.streams.stream[own[0]]) for name, own in numbers.items()}
    load = build_load(trace, LoadSpec("agentx", concurrency=3, warmup="none"))
    return SimpleNamespace(
        recorded=recorded, schedule=schedule, load=load, turns=turns, numbers=numbers, stream_of=stream_of
    )


def test_streams(case):
    first_turn = case.schedule.streams.first_turn
    assert sorted(case.numbers.values()) == [list(range(first, end)) for first, end in pairwise(first_turn)]
    assert case.stream_of[case.recorded["id"]] == 0


def test_times_and_delays(case):
    for number, turn in case.turns.items():
        assert case.schedule.start_ms[number] == turn["t_ms"]
        if turn["delay_ms"] is not None:
            assert case.schedule.delay_ms[number] == pytest.approx(turn["delay_ms"], abs=1e-6, rel=0)


def test_spawns_and_joins(case):
    spawned = {branch: number for number, turn in case.turns.items() for branch in turn["spawns"]}
    joined = {branch: number for number, turn in case.turns.items() for branch in turn["joins"]}
    expected = {
        case.stream_of[child]: (spawned[branch["id"]], joined.get(branch["id"], -1), branch["start_ms"])
        for branch in case.recorded["streams"][0]["branches"]
        for child in branch["children"]
    }
    streams = case.schedule.streams
    assert expected == {
        child: (streams.spawn_turn[child], streams.join_turn[child], case.schedule.branch_start_ms[child])
        for child in range(1, len(streams.session))
    }


def test_barriers(case):
    """The schedule lists a barrier once for each stream, at the first turn that has it."""
    expected = []
    for numbers in case.numbers.values():
        passed = set()
        for number in numbers:
            awaited = {case.numbers[name][turn] for name, turn in case.turns[number]["after"]}
            expected += [(number, other) for other in awaited - passed]
            passed |= awaited
    assert sorted(zip(case.schedule.waiter, case.schedule.awaited, strict=True)) == sorted(expected)


def test_theoretical_hits(case):
    for number, turn in case.turns.items():
        request = case.schedule.streams.request[number]
        assert case.load.theoretical_hit_blocks[request] == turn["hit_blocks"]
        assert case.load.listed_blocks[request] == turn["blocks"]


def test_what_the_server_sees(case):
    order = sorted(case.turns, key=lambda number: (case.turns[number]["t_ms"], case.turns[number]["outer"]))
    state, sends = DriverState(**case.load.members()), []
    for number in order:
        state.send = type(state.send)()
        fill_send(state, case.schedule.streams.request[number])
        sends.append(state.send)
    assert [send.output_tokens for send in sends] == [case.turns[number]["max_tokens"] for number in order]
    assert cache_hits(case.load, sends) == [
        64 * case.turns[number]["role_aware_hit_blocks"] for number in order
    ]


def test_start_states(case):
    state = DriverState(**case.load.members())
    driver_fire(state, 0)
    for recorded, lane in zip(case.recorded["lanes_seed42"], state.driver_lanes, strict=True):
        assert lane.origin_ms == recorded["t_star_ms"]
        live = {}
        for stream in range(lane.streams):
            cursor = state.driver_cursors[lane.first_cursor + stream]
            turn = state.driver_turns[cursor.turn]
            if cursor.stage == Stage.WAITING:
                blocked = tree.blocker(state, lane, turn.first_join, turn.first_barrier) != NO_CURSOR
                live[cursor.turn] = (turn.start_ms - lane.origin_ms, blocked)
        assert live == {
            case.numbers[stream["stream"]][stream["next_turn"]]: (stream["offset_ms"], stream["waiting"])
            for stream in recorded["live"]
        }


def test_seed_42_gives_the_start_points_of_a_real_run(data):
    with (data / "agentx/lanes_seed42.csv").open() as file:
        lanes = list(csv.DictReader(file))
    assert len(lanes) == 32
    for lane in lanes:
        draw = start_draw(42, lane["trace_id"], int(lane["lane"]))
        assert draw == float(lane["u_seed42"])
        assert round(25 + 50 * draw) == int(lane["logged_sample_pct"])
