"""The run-time rules of the closed loop, against a fake server.

With one lane, play 1 starts part-way through the first session, and play 2 is a whole session.
"""

from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvsim.spec import LoadSpec
from kvsim.workload.replay import agentx as agentx_tables
from kvsim.workload.replay.load import build_load
from kvsim.workload.replay.schedule import build_schedule
from kvsim_kernels.sim.drivers.driver import DriverState, driver_fire
from kvsim_kernels.sim.lists import OutOfRoom
from tests.replay.fake_server import play
from tests.replay.sessions import call, conversation, group, random_sessions, trace_of, trace_of_lines

BUSY = [call(t, [1]) for t in range(4000)]  # never pauses, so it keeps the system cap away


def whole_play(entries, latency_s=1.0, **settings):
    """When each request goes in a play from the start."""
    return play(trace_of(entries), latency_s, concurrency=1, warmup="none", duration_s=200, **settings).times(
        2
    )


def beside_a_busy_lane(entries, **settings):
    """Lane 0 plays `entries`, from a quarter to three quarters of the way through."""
    played = play(trace_of(entries, BUSY), concurrency=2, warmup="none", duration_s=800, **settings)
    return [request for request in played.sent if request.play == 1]


def pauses(requests):
    return [round(after.sent_s - before.done_s, 6) for before, after in pairwise(requests)]


def slow(source, latency_s):
    return lambda send: latency_s if send.source == source else 1.0


def test_a_delay_runs_from_the_simulated_completion():
    assert whole_play(conversation([0, 5, 7, 13], api_time=2), latency_s=3) == {0: 0, 1: 6, 2: 9, 3: 16}


def test_a_child_that_overlapped_its_spawn_turn_is_launched_when_that_is_sent():
    child = group(conversation([3], first_id=50))
    assert whole_play([call(0, [1], api_time=8), child], slow(0, 20)) == {0: 0, 1: 3}


def test_other_children_are_launched_on_completion_without_the_pause_before_their_branch():
    children = [group(conversation([6], first_id=50)), group(conversation([8], first_id=60))]
    assert whole_play([call(0, [1]), *children], slow(0, 20)) == {0: 0, 1: 20, 2: 22}


@pytest.mark.parametrize(("child_s", "join_s"), [(1, 9), (30, 31)])
def test_a_join_waits_for_the_later_of_its_delay_and_its_child(child_s, join_s):
    first, last = conversation([0, 9])
    assert whole_play([first, group(conversation([2], first_id=50)), last], slow(1, child_s))[2] == join_s


def test_a_lane_recycles_only_when_its_background_children_are_done():
    first, last = conversation([0, 3])
    trace = trace_of([first, group(conversation([2], api_time=50, first_id=50)), last])
    played = play(trace, slow(1, 30), concurrency=1, warmup="none", duration_s=200)
    assert played.times(2) == {0: 0, 1: 1, 2: 3}
    starts = {request.play: request.sent_s for request in played.sent if request.source == 0}
    assert starts[3] - starts[2] == 31


def test_a_barrier_orders_only_requests_that_did_not_overlap():
    root = conversation([0, 3, 8])
    side = [call(2, [50], api_time=2, model="small"), call(20, [50, 51], model="small")]
    times = whole_play([root[0], side[0], root[1], root[2], side[1]], slow(1, 40))
    assert (times[2], times[3]) == (3, 41)


@pytest.mark.parametrize(("pacing", "pause_s"), [("v1", 300), ("no-tree-cap", 399)])
def test_the_tree_cap_shortens_a_long_pause(pacing, pause_s):
    entries = conversation([*range(0, 2000, 400)])
    assert pauses(beside_a_busy_lane(entries, pacing=pacing))[0] == pause_s


def test_gap_cut_shortens_the_gaps_between_the_starts_of_all_streams():
    first, last = conversation([0, 900], api_time=2)
    entries = [first, group(conversation([100, 104, 500], first_id=50)), last]
    assert whole_play(entries, pacing="gap-cut") == {0: 0, 1: 1, 2: 5, 3: 15, 4: 33}


def test_the_system_cap_acts_only_when_nothing_is_in_flight():
    entries = conversation([0, 5000, 5101])
    assert whole_play(entries) == {0: 0, 1: 11, 2: 22}
    assert pauses(beside_a_busy_lane(entries)) == [100]


def test_the_tree_cap_moves_all_timers_of_the_tree_together():
    children = [group(conversation([5000, 5100], first_id=50)), group(conversation([5007], first_id=60))]
    first, second, third = beside_a_busy_lane([call(0, [1]), *children])
    assert [request.sent_s for request in (first, second, third)] == [300, 307, 400]


def test_primers_send_the_turn_before_each_start_point_spread_by_their_lead():
    trace = trace_of(conversation(range(0, 400, 4)), conversation([0, 1000]))
    origin_s = (
        DriverState(**build_load(trace, LoadSpec("agentx", concurrency=2)).members())
        .driver_lanes[0]
        .origin_ms
        / 1e3
    )
    played = play(trace, concurrency=2, warmup="primers", duration_s=5)
    long_ago, recent = played.warmup
    assert (long_ago.source, long_ago.sent_s, long_ago.output_tokens) == (100, 0, 1)
    assert (recent.source, recent.sent_s) == (origin_s // 4, pytest.approx(10 - origin_s % 4, abs=1e-6))
    resumed = played.measured[0]
    assert (resumed.source, resumed.sent_s, resumed.output_tokens) == (recent.source + 1, recent.done_s, 128)
    assert (resumed.play, resumed.conversation) == (recent.play, recent.conversation)


def test_fast_forward_uses_up_ten_requests_a_lane_across_recycles():
    trace = trace_of(conversation(range(0, 4000, 40)), conversation([0, 50, 100]))
    played = play(trace, concurrency=2, duration_s=400)
    assert Counter(request.lane for request in played.warmup) == {0: 11, 1: 11}
    assert {request.output_tokens for request in played.warmup} == {1}
    for lane in (0, 1):
        assert pauses([request for request in played.warmup if request.lane == lane][1:]) == [0] * 9
    assert len({request.play for request in played.warmup if request.lane == 1}) > 1
    assert played.start_s == max(request.done_s for request in played.warmup)
    sources = [request.source for request in played.sent if request.play == 1]
    assert len(sources) > 11
    assert sources == list(range(sources[0], sources[-1] + 1))


def test_the_time_that_fast_forward_skipped_comes_back_as_an_opening_pause():
    trace = trace_of(conversation(range(0, 2000, 20)), conversation(range(0, 8000, 80)), BUSY)
    origin_s = [
        lane.origin_ms / 1e3
        for lane in build_load(trace, LoadSpec("agentx", concurrency=3)).members()["driver_lanes"]
    ]
    played = play(trace, concurrency=3, duration_s=310)
    first = [next(request for request in played.measured if request.lane == lane) for lane in range(3)]
    due_s = [trace._requests.start_s[request.source] - origin_s[request.lane] for request in first]
    opening_s = [request.sent_s - played.start_s for request in first]
    assert opening_s == pytest.approx([due_s[0] - due_s[2], 300, 0], abs=1e-5)


def test_a_timed_fast_forward_lasts_600_s_and_resumes_after_the_ordinary_delay():
    trace = trace_of(conversation(range(0, 6000, 6), api_time=1), conversation(range(0, 2000, 2), api_time=1))
    played = play(trace, 7, concurrency=2, warmup="timed-600s", pacing="gap-cut", duration_s=10)
    primed_s = max(request.done_s for request in played.warmup[:2])
    assert played.start_s - primed_s == pytest.approx(602)
    assert [(request.lane, round(request.sent_s - played.start_s, 6)) for request in played.measured[:2]] == [
        (1, 0),
        (0, 4),
    ]


def test_the_window_opens_when_the_warm_up_has_drained_for_1800_s():
    trace = trace_of(conversation(range(100)), conversation(range(100)))
    played = play(trace, lambda send: 1900 if send.warmup and send.lane else 1, concurrency=2, warmup="primers",
                  duration_s=150)  # fmt: skip
    assert played.start_s == pytest.approx(played.warmup[-1].sent_s + 1800)
    late = [request for request in played.sent if request.lane == 1]
    assert (late[1].source, late[1].sent_s) == (late[0].source + 1, late[0].done_s)


def test_sending_ends_with_the_duration_and_the_run_30_s_later():
    played = play(trace_of(conversation(range(50))), concurrency=1, duration_s=100)
    assert len(played.measured) == 100
    assert played.stop_s - played.start_s == pytest.approx(130)


def test_one_cursor_hands_out_the_sessions_and_each_stream_of_each_play_has_its_own_key():
    first, last = conversation([0, 9])
    trace = trace_of(
        [first, group(conversation([2], first_id=50)), last], conversation([0, 2]), [call(0, [1])]
    )
    played = play(trace, concurrency=4, duration_s=60)
    assert all(played.load.session[request.source] == (request.play - 1) % 3 for request in played.sent)
    keys = {
        (request.play, played.load.stream[request.source], request.conversation) for request in played.sent
    }
    assert len(keys) == len({key[:2] for key in keys}) == len({key[2] for key in keys}) > 20


def test_the_seed_picks_the_start_points():
    trace = trace_of(conversation(range(200)))

    def starts(seed):
        return [
            request.source
            for request in play(trace, concurrency=8, warmup="none", duration_s=0.9, seed=seed).sent
        ]

    assert starts(1) == starts(1) != starts(2)
    assert all(50 <= source <= 150 for source in starts(1))


def test_a_request_with_no_output_asks_for_one_token():
    played = play(trace_of([call(0, [], out=0)]), concurrency=1, duration_s=5)
    assert [(request.prompt_tokens, request.output_tokens) for request in played.measured] == [(1, 1)] * 5


def test_a_refusal_ends_its_stream_and_frees_those_that_wait_for_it():
    first, last = conversation([0, 9])
    entries = [first, group(conversation([2, 4], first_id=50)), last]
    assert whole_play(entries, slow(1, None)) == {0: 0, 1: 1, 3: 9}


def test_a_refused_root_spawns_no_more_children():
    first, second, last = conversation([0, 2, 9])
    assert whole_play([first, second, group(conversation([4], first_id=50)), last], slow(1, None)) == {
        0: 0,
        1: 2,
    }


@pytest.mark.parametrize("warmup", ["10-per-lane", "timed-600s", "primers", "none"])
def test_the_run_ends_when_everything_is_refused_and_the_window_shows_it(warmup):
    trace = trace_of(*[conversation([0, 5, 10])] * 4)
    played = play(trace, lambda send: None, concurrency=2, warmup=warmup)
    assert {played.load.session[request.source] for request in played.measured} == {0, 1, 2, 3}


def test_lanes_go_on_while_one_session_is_served():
    trace = trace_of(*[[call(0, [1])]] * 5)
    played = play(trace, lambda send: 1.0 if send.source == 3 else None, concurrency=2, duration_s=20)
    assert sum(request.ok for request in played.measured) == 40


def test_streams_that_wait_for_each_other_do_not_stop_the_lane():
    """A call without ids stays ahead of the edited context that it followed in the recording."""
    entries = [call(0, [1, 2]), call(2, [1, 3]), call(4, [50], model="small"), call(6, [])]
    assert whole_play(entries).keys() == {0, 1, 2, 3}


def test_conversations_with_global_ids_go_turn_by_turn():
    rows = [
        {"session_id": "a", "input_length": 128, "output_length": 5, "hash_ids": ids} | pause
        for ids, pause in [([1, 2], {}), ([7, 8], {"delay": 3000}), ([1, 9], {"delay": 0})]
    ]
    played = play(trace_of_lines(rows, block_size=64), concurrency=1, warmup="none", duration_s=30)
    assert played.times(2) == {0: 0, 1: 4, 2: 5}


def test_full_tables_ask_for_more_room(monkeypatch):
    monkeypatch.setattr(agentx_tables, "_ROOMY_CURSORS", 0)
    wide = [call(0, [1]), *(group(conversation([t], first_id=3 * t)) for t in range(1, 40))]
    load = build_load(trace_of(wide, *[[call(0, [1])]] * 50), LoadSpec("agentx", concurrency=1))
    with pytest.raises(OutOfRoom):
        driver_fire(DriverState(**load.members()), 0)
    driver_fire(DriverState(**load.members(32)), 0)


def longest_idle_s(requests, since_s):
    longest_s = 0
    for request in requests:
        longest_s, since_s = max(longest_s, request.sent_s - since_s), max(since_s, request.done_s)
    return longest_s


@settings(max_examples=40)
@given(
    st.lists(random_sessions(), min_size=1, max_size=3),
    st.integers(1, 4),
    st.sampled_from(["10-per-lane", "primers", "none"]),
    st.lists(st.sampled_from([5, 20, 90, 700]), min_size=1, max_size=5),
)
def test_invariants(sessions, lanes, warmup, latencies_s):
    trace = trace_of(*sessions)
    played = play(
        trace, lambda send: latencies_s[send.source % len(latencies_s)], concurrency=lanes, warmup=warmup,
        duration_s=1500,
    )  # fmt: skip
    schedule, end_s = build_schedule(trace, float("inf")), played.stop_s - 30
    streams = schedule.streams
    assert longest_idle_s(played.measured, played.start_s) <= 10 + 1e-6
    for lane in range(lanes):
        own = [request for request in played.measured if request.lane == lane]
        assert longest_idle_s(own, played.start_s) <= 300 + 1e-6
        assert max(request.done_s for request in own) >= end_s - 300
        plays = sorted({request.play for request in played.sent if request.lane == lane})
        for number in plays[1:-1]:
            sent = [request for request in played.sent if request.play == number]
            session = played.load.session[sent[0].source]
            assert sorted(request.source for request in sent) == sorted(
                streams.request[streams.session[streams.stream] == session]
            )
            of_source = {request.source: request for request in sent}
            turns = {
                turn: of_source[source] for turn, source in enumerate(streams.request) if source in of_source
            }
            ordered = [(turn, turn - 1) for turn in turns if turn not in streams.first_turn]
            if all(schedule.start_ms[later] > schedule.start_ms[earlier] for later, earlier in ordered):
                ordered += [
                    pair for pair in zip(schedule.waiter, schedule.awaited, strict=True) if pair[0] in turns
                ]
            assert all(turns[later].sent_ps >= turns[earlier].done_ps for later, earlier in ordered)
