"""Rows of requests under other names: token ids, and the fields that order or delay them."""

import json
import random

import polars as pl
import pytest

import kvsim
from kvsim.trace.stats import trace_stats
from tests.trace.samples import call, notes, row, session


def test_token_ids_share_whole_blocks(load, examples):
    trace = load(examples / "token-ids.jsonl")
    stats = trace_stats(trace)
    assert (stats["block_size"], stats["listed_blocks"], stats["distinct_blocks"]) == (16, 10, 5)
    assert trace._requests.input_tokens.tolist() == [52, 48, 66]
    assert trace._requests.output_tokens.tolist() == [3, 2, 4]
    assert trace._requests.start_s.tolist() == [0, 0.5, 4.25]


@pytest.mark.parametrize("size", [1, 4, 16])
def test_token_ids_hit_as_a_set_of_prefixes_does(load, size):
    draw = random.Random(size)
    prompts = [[draw.choices(range(3), [30, 1, 1])[0] for _ in range(draw.randrange(60))] for _ in range(200)]
    prefixes = [tuple(each[:end]) for each in prompts for end in range(size, len(each) + 1, size)]
    stats = trace_stats(load([{"input_ids": each} for each in prompts], block_size=size))
    assert (stats["listed_blocks"], stats["distinct_blocks"]) == (len(prefixes), len(set(prefixes)))


def test_every_container_gives_the_same_requests(load, write, tmp_path):
    ids = [[*range(40)], [*range(35), 7]]
    records = [
        {"input_toks": len(each), "output_toks": 5, "arrival_time_ns": 2 * 10**9 * at, "input_tok_ids": each}
        for at, each in enumerate(ids)
    ]
    table = pl.DataFrame({"Arrived At": [0, 2], "PromptTokenIds": ids, "GeneratedTokens": [5, 5]})
    table.write_parquet(tmp_path / "t.parquet")
    text = f'time_us,input_ids,osl\n0,"{ids[0]}",5\n2000000,"{ids[1]}",5\n'
    traces = [load(each) for each in (records, table, tmp_path / "t.parquet", write(text, "t.csv"))]
    assert len({each.fingerprint for each in traces}) == 1 and traces[0]._requests.start_s.tolist() == [0, 2]


def turn(tokens, **more):
    return {"session_id": "s", "input_tokens": tokens, "output_tokens": 5, **more}


@pytest.mark.parametrize(
    "pause",
    [{"delay": 1500}, {"delay_s": 1.5}, {"think_time_ms": 1500}, {"delay_ms": 500, "tool_wait_ms": 1000}],
)
def test_a_pause_is_used_under_each_name(load, write, pause):
    records = [turn(100, **dict.fromkeys(pause)), turn(200, **pause)]
    for source in (records, write(pl.DataFrame(records).write_csv(), "t.csv")):
        assert load(source)._requests.start_s.tolist() == [0, 1.5]


def test_turn_numbers_order_what_times_do_not(load):
    for times in ({}, {"timestamp_s": 3}):
        trace = load([turn(300, turn=3, **times), turn(100, turn=1, **times), turn(200, turn=2, **times)])
        assert trace._requests.input_tokens.tolist() == [100, 200, 300]


def test_a_duration_leaves_the_rest_of_a_gap_for_the_pause(load):
    stats = trace_stats(load([turn(100, time_s=0, latency_ms=4000), turn(200, time_s=10, latency_ms=1)]))
    assert stats["gap_s"]["max"] == 6


def test_requests_that_wait_for_one_another_are_a_session(load):
    records = [
        row(request_id="a", wait_for=[]),
        row(request_id="x"),
        row(request_id="b", wait_for=["a"], timestamp=9),
    ]
    assert load(records, block_size=64)._sessions.first_request.tolist() == [0, 2, 3]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([row(), row(think_time=3)], 'line 2: "think_time" seems to order or delay'),
        ([row(), row(sleepBefore=3)], '"sleepBefore" seems to order or delay'),
        ([row(parent_id="a")], '"parent_id" seems to order or delay'),
        ([turn(1, step=2), turn(1, step=1)], '"step" seems to order or delay'),
        ([row(priority=1), row(priority=2)], 'line 2: the requests differ in "priority"'),
        ([turn(1, sent_at=4)], 'if "sent_at" is the arrival'),
        ([turn(1, created_time=4)], "its unit is not known"),
        ([{"isl": 9, "turn": 2}, {"isl": 9, "turn": 1}], "does not say of which conversation"),
        ([row(request_id=1), row(request_id=2), row(wait_for=[1, 2])], 'line 3: "wait_for"'),
        (
            [row(request_id=1), row(request_id=2, wait_for=[1]), row(request_id=3, wait_for=[1])],
            'line 3: "wait_for"',
        ),
    ],
)
def test_what_cannot_be_replayed_is_refused(load, records, message):
    for source in (records, pl.DataFrame(records)):
        with pytest.raises(kvsim.InputError, match=message.replace("line", "(line|row)")):
            load(source, block_size=64)


def test_fields_that_change_nothing_are_passed_over(load):
    idle = {"priority": 1, "think_time": 0, "depends_on": [], "queue_wait_ms": 7, "thinking_tokens": 3}
    assert load([row(**idle)] * 2, block_size=64).fingerprint == load([row()] * 2, block_size=64).fingerprint


def test_a_field_that_only_a_later_batch_has(load, monkeypatch):
    records = [row(session_id=at // 2, block_size=64, timestamp=at) for at in range(40)]
    records[-1] |= {"turn": 2, "duration_ms": 5, "cached_tokens": 64}
    whole = load(records)
    monkeypatch.setattr("kvsim.trace.io.json.BATCH_SIZE", 8)
    monkeypatch.setattr("kvsim.trace.io.streams.CHUNK_BYTES", 256)
    assert load("\n\n".join(map(json.dumps, records))).fingerprint == whole.fingerprint


@pytest.mark.parametrize("spelling", ["CAFÉ-1", " café-1 ", "cafe\N{COMBINING ACUTE ACCENT}-1"])
def test_a_respelled_model_is_the_same_model(load, spelling):
    def read(model):
        return load([session(call(0, [1], model="café-1"), call(1, [1, 2], model=model))])

    assert read(spelling).fingerprint == read("café-1").fingerprint != read("café-2").fingerprint
    assert "letter case" in notes(read(spelling))
