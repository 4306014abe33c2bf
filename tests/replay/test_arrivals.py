"""When requests are sent at a rate, against a server that has no queue."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from kvsim import InputError
from kvsim.config.workload import parse_rate
from kvsim.spec import LoadSpec
from kvsim.util.grouping import group
from kvsim.workload.replay.drivers import complete_spec
from kvsim.workload.sources import load_trace
from tests.replay.fake_server import cache_hits, play
from tests.replay.sessions import BLOCK, conversation, random_sessions, trace_of
from tests.studies.toys import prompts

PAUSE_S = 30


@pytest.fixture(scope="module")
def lone():
    return load_trace(prompts([1, 2], [1, 2, 3], [4]))


@pytest.fixture(scope="module")
def talks():
    """Sessions of one, two and three turns, each a second long and then silent for `PAUSE_S`."""
    return trace_of(*(conversation([(PAUSE_S + 1) * turn for turn in range(turns)]) for turns in (1, 2, 3)))


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        (2, 2),
        ("2.5", 2.5),
        ("2.5/s", 2.5),
        ("150/min", 2.5),
        ("9,000 per Hour", 2.5),
        ("40 QPS", 40),
        ("3 req/s", 3),
    ],
)
def test_a_rate_may_have_a_unit(text, rate):
    assert parse_rate(text) == rate


@pytest.mark.parametrize("text", [0, -1, "inf", "nan", "5s", "2/fortnight", "1e9", "2,5", True])
def test_what_is_no_rate_is_refused(text):
    with pytest.raises(InputError, match="a rate such as"):
        parse_rate(text)


@pytest.mark.parametrize("cv", [0, 1, 3])
def test_the_window_gets_the_rate_exactly_with_gaps_of_the_stated_variation(lone, cv):
    played = play(lone, 0.01, rate=10, arrival_cv=cv, duration_s=600, lead_in_s=50)
    assert (len(played.warmup), len(played.measured)) == (500, 6000)
    assert played.warmup[-1].sent_s < played.start_s == 50 <= played.measured[0].sent_s
    gaps_s = np.diff([request.sent_s for request in played.measured])
    assert gaps_s.std() / gaps_s.mean() == pytest.approx(cv, rel=0.1, abs=1e-3)


def test_a_recording_keeps_its_order_and_comes_again_with_new_content(lone):
    played = play(lone, rate=1, duration_s=9, lead_in_s=0)
    assert [request.source for request in played.sent] == [0, 1, 2] * 3
    assert cache_hits(played.load, played.sent) == [0, 2 * BLOCK, 0] * 3
    assert len({request.conversation for request in played.sent}) == 9


def test_by_default_the_window_holds_whole_passes_and_enough_requests(lone):
    for rate in (0.1, 7, 900):
        spec = complete_spec(lone, LoadSpec(rate=rate))
        requests = round(rate * spec.duration_s)
        assert requests >= 10_000 and requests % 3 == 0 and spec.duration_s >= 600 and spec.lead_in_s >= 120


def test_each_stage_drains_before_the_next_and_only_the_last_is_measured(lone):
    played = play(lone, 7.0, rate=3, stages=(1, 2, 3, 4), duration_s=10)
    assert (len(played.warmup), len(played.measured)) == (30, 30)
    stages = played.sent[:10], played.sent[10:30], played.sent[30:]
    for before, after in pairwise(stages):
        assert before[-1].done_s <= after[0].sent_s <= after[-1].sent_s < before[-1].done_s + 10
    assert played.start_s == played.warmup[-1].done_s


def test_a_client_with_a_limit_holds_arrivals_back(lone):
    played = play(lone, 1.0, rate=100, arrival_cv=0, duration_s=0.06, lead_in_s=0, max_in_flight=2)
    assert [request.sent_s for request in played.sent] == pytest.approx([0, 0.01, 1, 1.01, 2, 2.01])


@pytest.mark.parametrize("latency_s", [0.5, 200])
def test_sessions_arrive_whatever_the_server_does_and_each_turn_pauses_after_its_reply(talks, latency_s):
    played = play(talks, latency_s, rate=0.3, duration_s=1000)
    firsts = talks._sessions.first_request
    assert sum(request.source in firsts for request in played.measured) == 300
    turns = [
        pair for sent in group(played.measured, lambda each: each.play).values() for pair in pairwise(sent)
    ]
    assert len(turns) > 150
    assert [after.sent_s - before.done_s for before, after in turns] == pytest.approx([PAUSE_S] * len(turns))


def test_lanes_are_used_again(talks):
    played = play(talks, 1.0, rate=1, duration_s=1000)
    assert len({request.lane for request in played.sent}) < 70  # 32 sessions are live on average


@settings(max_examples=15, phases=[Phase.generate])
@given(st.lists(random_sessions(), min_size=1, max_size=3), st.sampled_from([0.0, 1.0, 50.0]))
def test_no_turn_is_sent_before_the_reply_that_it_follows(sessions, latency_s):
    trace = trace_of(*sessions)
    played = play(trace, latency_s, rate=0.002, duration_s=10_000, lead_in_s=100)
    assert len(played.measured) >= 20
    for sent in group(played.sent, lambda request: request.conversation).values():
        assert all(before.done_ps <= after.sent_ps for before, after in pairwise(sent))
        assert len({request.source for request in sent}) == len(sent)


def test_a_speedup_divides_timestamps_and_pauses(lone, talks):
    assert [request.sent_s for request in play(lone, speedup=4).sent] == [0, 25, 50]
    sent = play(talks, 1.0, driver="sessions", concurrency=1, duration_s=300, speedup=2).measured
    pauses_s = {round(after.sent_s - before.done_s, 6) for before, after in pairwise(sent)}
    assert pauses_s == {0, PAUSE_S / 2}


def test_a_sped_up_turn_still_waits_for_its_reply():
    sent = play(trace_of(conversation([0, 10, 20])), 4.0, speedup=10).sent
    assert [request.sent_s for request in sent] == [0, 4, 8]


def test_a_lead_in_leaves_out_the_start_of_a_log(lone):
    played = play(lone, lead_in_s=50, duration_s=100)
    assert [(request.source, request.warmup) for request in played.sent] == [(0, True), (1, False)]


@pytest.mark.parametrize(
    ("spec", "warning"),
    [
        ({"arrival_cv": 2}, "arrival_cv has no effect without a rate"),
        ({"stages": (1,)}, "stages has no effect without a rate"),
        ({"max_in_flight": 1}, "max_in_flight has no effect without a rate"),
        ({"speedup": 2, "rate": 1, "duration_s": 1}, "speedup has no effect on lone requests at a rate"),
        ({"lead_in_s": 5, "driver": "sequential"}, "lead_in has no effect under the sequential driver"),
    ],
)
def test_a_setting_that_does_nothing_is_named(lone, spec, warning):
    assert play(lone, **spec).load.warnings == (f"workload.{warning}.",)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"driver": "agentx"}, "closed loop"),
        ({"driver": "sessions"}, "marks no sessions"),
        ({}, "over the limit"),
    ],
)
def test_refusals_at_a_rate(lone, spec, message):
    with pytest.raises(InputError, match=message):
        complete_spec(lone, LoadSpec(rate=100_000, **spec))
