"""Prompts that pass the context limit."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.replay.fake_server import cache_hits, play
from tests.replay.sessions import BLOCK, call, random_sessions, trace_of


@pytest.mark.parametrize("driver", ["sessions", "agentx", "open-loop", "sequential"])
def test_a_compaction_keeps_the_preamble_and_later_turns_build_on_it(driver):
    recorded = [30, 38, 44, 50, 68, 74]
    turns = [call(5 * at, range(blocks), out=BLOCK) for at, blocks in enumerate(recorded)]
    options = {} if driver == "open-loop" else {"concurrency": 1}
    played = play(
        trace_of(turns, system_tokens=2 * BLOCK), 1, 40 * BLOCK, driver=driver, duration_s=90, **options
    )
    at = next(at for at, sent in enumerate(played.measured) if sent.source == 0)
    sent = played.measured[at : at + 6]
    assert [each.prompt_tokens / BLOCK for each in sent] == [30, 38, 14, 20, 38, 14]
    assert [hit / BLOCK for hit in cache_hits(played.load, sent)] == [0, 30, 2, 14, 20, 2]
    assert played.load.theoretical_hit_blocks.tolist() == [0, 30, 2, 14, 20, 2]
    assert played.load.prompts.is_compaction.tolist() == [False, False, True, False, False, True]


def test_reject_sends_the_recorded_prompt():
    (sent,) = play(trace_of([call(0, range(50))]), 1, 40 * BLOCK, overflow="reject").sent
    assert sent.prompt_tokens == 50 * BLOCK


def test_a_reply_longer_than_the_context_stops_early():
    (sent,) = play(trace_of([call(0, range(4), out=9000)]), 1, 40 * BLOCK).sent
    assert (sent.prompt_tokens, sent.output_tokens) == (4 * BLOCK, 36 * BLOCK)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(random_sessions(), st.integers(4, 16), st.integers(0, 2))
def test_hits_are_those_of_the_shortened_id_lists(entries, limit_blocks, preamble_blocks):
    calls = [each for entry in entries for each in entry.get("requests", [entry])]
    calls = [each | {"t": at, "api_time": 0} for at, each in enumerate(calls)]
    trace = trace_of(calls, system_tokens=preamble_blocks * BLOCK)
    played = play(trace, 1, limit_blocks * BLOCK, driver="sequential")
    head, known, expected = min(preamble_blocks, limit_blocks // 8), set(), []
    for each, sent in zip(calls, played.sent, strict=True):
        assert sent.prompt_tokens + sent.output_tokens <= limit_blocks * BLOCK
        lost, ids = (max(each["in"], 1) - sent.prompt_tokens) // BLOCK, each["hash_ids"]
        blocks = [(0, id) for id in ids[:head]] + [(lost, id) for id in ids[head + lost :]]
        expected.append(BLOCK * len(known.intersection(blocks)))
        known.update(blocks)
    assert cache_hits(played.load, played.sent) == expected
