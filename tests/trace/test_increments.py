"""aiperf's rows, each of which adds to its session's conversation."""

import polars as pl
import pytest

from kvsim.trace.stats import trace_stats


def turn(tokens, ids=None, session="a", **more):
    return {"session_id": session, "input_length": tokens, "output_length": 100, "hash_ids": ids, **more}


def test_a_prompt_is_all_earlier_rows_and_replies(examples, load):
    path = examples / "aiperf-increments.jsonl"
    trace = load(path)
    assert trace._requests.input_tokens.tolist() == [2100, 2880, 3240, 3000, 4250]
    # Of 4, 5, 6, 5 and 8 blocks: a reuses 4 and 5, and b the 2 that it shares with a, and then its own 5.
    assert trace_stats(trace)["infinite_cache_hit"] == (4 + 5 + 2 + 5) / 28
    assert load(pl.read_ndjson(path)).fingerprint == trace.fingerprint


def test_equal_rows_share_nothing_after_a_reply(load):
    rows = [turn(1024, ids, session) for session in "ab" for ids in ([5, 9], [2, 3])]
    assert trace_stats(load(rows))["distinct_blocks"] == 2 + 2 + 2


@pytest.mark.parametrize(
    ("rows", "tokens"),
    [
        ([turn(300), turn(150)], [300, 550]),
        ([turn(300), turn(500, delay=2)], [300, 900]),
        ([turn(300, [1]), turn(200, [2], delay=2)], [300, 600]),
        ([turn(300), turn(500, timestamp=9)], [300, 500]),
        (
            [turn(1024, [1, 2]), turn(1536, [1, 2, 3], delay=2), turn(1024, [8, 9], delay=2)],
            [1024, 1536, 1024],
        ),
    ],
)
def test_the_rows_show_whether_they_are_whole_prompts(load, rows, tokens):
    assert load(rows)._requests.input_tokens.tolist() == tokens


def test_turns_go_by_their_times_not_by_the_file(load):
    rows = [turn(1536, [1, 2, 3], timestamp=9000), turn(1024, [1, 2], timestamp=1000)]
    assert load(rows).fingerprint == load(rows[::-1]).fingerprint


@pytest.mark.parametrize(("outputs", "read"), [([10, None, 30], [10, 20, 30]), ([10, None, None], [0, 0, 0])])
def test_missing_output_lengths(load, outputs, read):
    trace = load([{"input_length": 9, "output_length": tokens} for tokens in outputs])
    assert trace._requests.output_tokens.tolist() == read


def test_whole_prompts_without_ids_extend_their_session_only(load):
    rows = "session_id,input_tokens\na,640\nb,640\na,1280\na,128\nb,704\n"
    stats = trace_stats(load(rows))
    assert (stats["listed_blocks"], stats["distinct_blocks"]) == (53, 53 - 10 - 10)
