"""What a cache without limit would hold of the prompts that a closed loop sends."""

import pytest

from tests.replay.fake_server import cache_hits, play
from tests.replay.sessions import BLOCK, call, conversation, group, trace_of, trace_of_lines


def hits_of_a_whole_play(trace, number=3, **settings):
    """In blocks, by request. Earlier plays of the same session have run, on both lanes."""
    played = play(trace, concurrency=2, duration_s=100, **settings)
    hits = cache_hits(played.load, played.sent)
    return {
        sent.source: hit // BLOCK for sent, hit in zip(played.sent, hits, strict=True) if sent.play == number
    }


@pytest.mark.parametrize("fork_effect", [True, False])
@pytest.mark.parametrize(("preamble", "shared"), [({}, 0), ({"tool_tokens": 60, "system_tokens": 10}, 2)])
def test_plays_of_one_session_share_only_a_declared_preamble(preamble, shared, fork_effect):
    trace = trace_of(conversation([0, 2, 4]), **preamble)
    assert hits_of_a_whole_play(trace, fork_effect=fork_effect) == {0: shared, 1: 3, 2: 6}


def test_plays_share_the_preamble_of_a_subagent():
    child = group(conversation([2], first_id=50), system_tokens=BLOCK)
    assert hits_of_a_whole_play(trace_of([call(0, [1]), child]), number=6) == {0: 0, 1: 1}


@pytest.mark.parametrize(("fork_effect", "hit"), [(True, 3), (False, 6)])
def test_a_fork_matches_only_the_first_message_of_its_parent(fork_effect, hit):
    fork = call(4, [*range(6), 50], model="small")
    trace = trace_of([*conversation([0, 2]), fork])
    assert hits_of_a_whole_play(trace, fork_effect=fork_effect)[2] == hit


def test_forks_match_each_other_in_full():
    forks = [call(4 + at, [*range(6), 50 + at], api_time=9, model="small") for at in range(2)]
    assert hits_of_a_whole_play(trace_of([*conversation([0, 2]), *forks]))[3] == 6


def test_filler_is_not_hashed():
    (sent,) = play(trace_of([call(0, [1, 2], filler=30)]), concurrency=1, warmup="none", duration_s=1).sent
    assert (sent.hashed_tokens, sent.prompt_tokens) == (128, 158)


def test_with_global_ids_plays_share_what_different_sessions_share():
    rows = [
        {"session_id": name, "input_length": 192, "output_length": 5, "hash_ids": ids, "timestamp": 0}
        for name, ids in [("a", [1, 2, 3]), ("b", [1, 8, 9])]
    ]
    assert hits_of_a_whole_play(trace_of_lines(rows, block_size=BLOCK), number=5) == {0: 1}
