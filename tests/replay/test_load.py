"""The drivers that send a trace once, the choice of a driver, and refused settings."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvsim.spec import LoadSpec
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim.workload.replay.load import build_load
from kvsim.workload.replay.schedule import build_schedule
from tests.replay.fake_server import play
from tests.replay.sessions import call, conversation, group, trace_of, trace_of_lines


def timestamped(*times_ms):
    rows = [{"timestamp": ms, "input_length": 128, "output_length": 3, "hash_ids": [1, 2]} for ms in times_ms]
    return trace_of_lines(rows, block_size=64)


def test_an_open_loop_sends_at_exact_timestamps_with_ties_in_file_order():
    times_ms = [0, 8_000_000_003, 7, 7, 3_599_999]
    played = play(timestamped(*times_ms), 1000)
    assert [(sent.source, sent.sent_ps) for sent in played.sent] == [
        (source, times_ms[source] * 10**9) for source in (0, 2, 3, 4, 1)
    ]
    assert {(sent.lane, sent.play, sent.warmup) for sent in played.sent} == {(0, 1, False)}


def test_theoretical_hits_follow_the_order_of_sending():
    trace = timestamped(5, 0)
    assert build_load(trace, LoadSpec("open-loop")).theoretical_hit_blocks.tolist() == [2, 0]
    assert build_load(trace, LoadSpec("sequential")).theoretical_hit_blocks.tolist() == [0, 2]


@pytest.mark.parametrize(("concurrency", "times_s"), [(None, [0, 2, 4, 6]), (3, [0, 0, 0, 2])])
def test_sequential_keeps_a_number_in_flight_in_file_order(concurrency, times_s):
    played = play(timestamped(9, 0, 5000, 1), 2, driver="sequential", concurrency=concurrency)
    assert [(sent.source, sent.sent_s) for sent in played.sent] == list(enumerate(times_s))
    assert played.load.warnings == ()


@pytest.mark.parametrize("driver", ["open-loop", "sequential"])
def test_a_duration_ends_the_sending(driver):
    played = play(timestamped(0, 1000, 2000, 3000), driver=driver, duration_s=2)
    assert ([sent.source for sent in played.sent], played.stop_s) == ([0, 1], 32)


def test_a_concurrency_without_sessions_is_explained():
    load = build_load(timestamped(0), LoadSpec(concurrency=4))
    assert load.driver == "sequential"
    assert "requests in flight" in load.warnings[0]


def test_sessions_with_a_clock_each_need_a_concurrency():
    assert build_load(trace_of(conversation([0])), LoadSpec()).driver == "open-loop"
    with pytest.raises(InputError, match="--concurrency"):
        build_load(trace_of(conversation([0]), conversation([3])), LoadSpec())


@pytest.mark.parametrize(
    ("latency_s", "times_s"),
    [(1, [0, 2, 4, 30, 0, 3]), (5, [0, 5, 10, 30, 0, 5]), (None, [0, 2, 4, 30, 0, 3])],
)
def test_a_turn_in_an_open_loop_waits_for_the_reply_before_it(latency_s, times_s):
    trace = trace_of(conversation([0, 2, 4, 30]), conversation([0, 3]))
    played = play(trace, lambda _: latency_s, driver="open-loop")
    assert sorted((sent.source, sent.sent_s) for sent in played.sent) == list(enumerate(times_s))


@pytest.mark.parametrize(
    "setting", [{"concurrency": 4}, {"pacing": "gap-cut"}, {"warmup": "primers"}, {"fork_effect": False}]
)
def test_an_ignored_setting_gets_a_warning(setting):
    (warning,) = build_load(timestamped(0), LoadSpec("open-loop", **setting)).warnings
    assert f"workload.{next(iter(setting))} has no effect" in warning


def test_a_group_ahead_of_the_root_is_dropped_with_a_warning():
    early = group(conversation([0, 2], first_id=50))
    played = play(trace_of([early, call(5, [1])], [early]), concurrency=2, duration_s=5)
    assert {sent.source for sent in played.sent} == {2}
    assert "4 requests are not replayed" in played.load.warnings[0]


def test_the_harness_cannot_play_sessions_of_groups_alone():
    trace = trace_of([group(conversation([0, 2]))])
    assert len(play(trace, driver="open-loop").sent) == 2
    with pytest.raises(InputError, match="nothing to start from"):
        build_load(trace, LoadSpec("agentx", 1))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (LoadSpec("agentx", 4), "marks no sessions"),
        (LoadSpec(concurrency=0), "from 1 to"),
        (LoadSpec(concurrency=limits.MAX_CONCURRENCY + 1), "from 1 to"),
        (LoadSpec(duration_s=math.nan), "workload.duration"),
        (LoadSpec(duration_s=limits.MAX_DURATION_S + 1), "at most"),
        (LoadSpec(), "spans 200 days"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(InputError, match=message):
        build_load(timestamped(0, 200 * 86_400_000), spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [(LoadSpec("agentx"), "--concurrency"), (LoadSpec("agentx", 50_000, 86_400), "session-hours")],
)
def test_refusals_of_a_closed_loop(spec, message):
    with pytest.raises(InputError, match=message):
        build_load(trace_of(conversation([0])), spec)


def fan_out(t, width):
    return [call(t, [1000 * t + at], model="small") for at in range(width)]


def test_barriers_grow_with_the_requests_and_not_with_their_square():
    root = conversation(range(0, 400, 2))
    assert len(build_schedule(trace_of([root[0], *fan_out(1, 200), *root[2:]]), math.inf).waiter) == 400


def test_too_many_barriers_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BARRIERS", 99)
    with pytest.raises(InputError, match="over the limit of 99"):
        build_load(trace_of([*fan_out(1, 12), *fan_out(5, 12)]), LoadSpec(concurrency=1))


def test_a_session_of_too_many_contexts_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SESSION_CONTEXTS", 9)
    with pytest.raises(InputError, match="session 's1': over 9"):
        build_load(trace_of(fan_out(1, 10), fan_out(1, 11)), LoadSpec(concurrency=1))


def test_threads_share_one_schedule_which_goes_with_its_trace():
    trace = trace_of(conversation(range(50)))
    with ThreadPoolExecutor(4) as pool:
        schedules = list(pool.map(build_schedule, [trace] * 8, [math.inf] * 8))
    assert len(set(map(id, schedules))) == 1
    schedule = weakref.ref(schedules[0])
    del trace, schedules
    gc.collect()
    assert schedule() is None
