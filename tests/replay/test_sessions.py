"""The `sessions` driver: a user's own sessions, in their steady state."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvsim.spec import LoadSpec
from kvsim.workload.replay.load import build_load
from tests.replay.fake_server import cache_hits, play
from tests.replay.sessions import BLOCK, call, conversation, group, random_sessions, trace_of, trace_of_lines


def sessions(trace, **options):
    return play(trace, driver="sessions", **options)


def paced(turns, gap_s):
    return conversation([turn * gap_s for turn in range(turns)])


def what_was_sent(played):
    return [(sent.sent_ps, sent.lane, sent.prompt_tokens, sent.warmup) for sent in played.sent]


def test_auto_keeps_the_harness_for_agentx_and_for_its_settings():
    own = trace_of(conversation([0, 5]))
    corpus = trace_of(conversation([0, 5]))
    corpus = replace(corpus, _sessions=replace(own._sessions, id=("002001296e8a8c38ad9d7cc436d691afc602",)))
    traces = (own, corpus, replace(own, stand_in=True))
    drivers = [build_load(trace, LoadSpec(concurrency=2)).driver for trace in traces]
    assert drivers == ["sessions", "agentx", "agentx"]
    asked = build_load(own, LoadSpec(concurrency=2, pacing="gap-cut"))
    assert asked.driver == "agentx" and "pauses cut" in asked.warnings[0]


def test_only_the_seed_decides_the_order_of_play():
    listed = [paced(2 + at % 5, 3 + at) for at in range(20)]
    forward, backward, reseeded = (
        what_was_sent(sessions(trace_of(*order), concurrency=3, duration_s=600, seed=seed))
        for order, seed in ((listed, 1), (listed[::-1], 1), (listed, 2))
    )
    assert forward == backward != reseeded


def test_every_session_plays_equally_often():
    trace = trace_of(*[paced(2, 2 + at % 3) for at in range(30)])
    played = sessions(trace, concurrency=2, duration_s=600)
    plays = Counter(sent.source for sent in played.sent if sent.source % 2 == 0 and sent.play > 2)
    assert len(plays) == 30 and max(plays.values()) - min(plays.values()) <= 1


@pytest.mark.parametrize(
    ("pause_s", "timeout_s", "kept_s", "hit_blocks"),
    [(3000, 3600, 3000, 3), (80_000, 3600, 3600, 0), (3000, 600, 600, 0)],
)
def test_a_pause_is_kept_until_the_user_has_left(pause_s, timeout_s, kept_s, hit_blocks):
    trace = trace_of(conversation([0, 1 + pause_s]))
    played = sessions(trace, concurrency=1, duration_s=20_000, idle_timeout_s=timeout_s)
    at = next(at for at, sent in enumerate(played.measured) if sent.source == 0)
    before, after = played.measured[at : at + 2]
    assert after.sent_s - before.done_s == pytest.approx(kept_s)
    assert cache_hits(played.load, [before, after])[1] == hit_blocks * BLOCK


def test_the_window_opens_on_the_steady_state():
    """Two plays hold a lane for 4 x 500 + 1 and 39 x 5 + 1 seconds, and send 45 requests."""
    played = sessions(trace_of(paced(5, 500), paced(40, 5)), concurrency=600, duration_s=200)
    halves = Counter(int((sent.sent_s - played.start_s) // 100) for sent in played.measured)
    assert [halves[0], halves[1]] == pytest.approx([600 * 100 * 45 / 2197] * 2, rel=0.2)
    hits = cache_hits(played.load, played.sent)[len(played.warmup) :]
    assert all(hit == sent.prompt_tokens - 3 * BLOCK for hit, sent in zip(hits, played.measured, strict=True))


def test_lanes_start_apart_in_sessions_without_times():
    rows = [
        {"session_id": "a", "input_length": 64 * turn, "output_length": 3, "hash_ids": [*range(turn)]}
        for turn in range(1, 11)
    ]
    played = sessions(trace_of_lines(rows, block_size=64), concurrency=10, duration_s=5)
    assert len({sent.source for sent in played.measured[:10]}) >= 8


def test_a_run_is_long_enough_for_a_thousand_sessions():
    trace = trace_of(paced(11, 100))
    durations = [build_load(trace, LoadSpec(concurrency=lanes)).duration_s for lanes in (1, 10, 1000)]
    assert durations == [7 * 86_400, 100_100, 3600]


def test_subagents_ahead_of_the_main_agent_are_played():
    early = group(conversation([0, 2], first_id=50))
    played = sessions(trace_of([early, call(5, [1])], [early]), concurrency=2, duration_s=60)
    assert {sent.source for sent in played.measured} == set(range(5))
    assert played.load.warnings == ()


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(random_sessions(), min_size=1, max_size=3))
def test_any_sessions_are_played_whole(listed):
    trace = trace_of(*listed)
    played = sessions(trace, concurrency=2, duration_s=500, idle_timeout_s=5)
    assert {sent.source for sent in played.measured} == set(range(len(trace)))
