"""Reuse as Claude Code's and Codex's logs show it."""

import json
from itertools import permutations

import pytest

from kvsim import InputError
from kvsim.trace.stats import trace_stats


def call(name, second, blocks, cached_blocks, session="s", model="large", **more):
    usage = {
        "input_tokens": 4,
        "cache_read_input_tokens": 64 * cached_blocks,
        "cache_creation_input_tokens": 64 * (blocks - cached_blocks) - 4,
        "output_tokens": 9,
    }
    message = {"id": name, "model": model, "usage": usage}
    return [
        {"type": "user", "sessionId": session, "timestamp": 1000 * second, **more},
        {
            "type": "assistant",
            "sessionId": session,
            "timestamp": 1000 * second + 500,
            "message": message,
            **more,
        },
    ]


def hits(trace):
    stats = trace_stats(trace)
    return stats["listed_blocks"] - stats["distinct_blocks"]


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        pytest.param([(20, 410, 400)], 400, id="trimmed"),
        pytest.param([(20, 100, 60)], 60, id="compacted, keeping the system prompt"),
        pytest.param([(20, 500, 60)], 60, id="longer, but edited early"),
        pytest.param([(20, 410, 0)], 0, id="shorter, and all new"),
        pytest.param([(900, 500, 60)], 420, id="expired"),
        pytest.param([(900, 410, 60)], 400, id="expired and trimmed"),
        pytest.param([(900, 100, 0)], 0, id="expired and compacted"),
        pytest.param([(20, 10, 0), (30, 450, 420)], 420, id="after a side call"),
        pytest.param([(20, 430, 400), (30, 440, 420)], 820, id="two branches"),
    ],
)
def test_reuse_follows_the_logged_hits(load, later, expected):
    calls = [(0, 400, 0), (10, 420, 400), *later]
    assert (
        hits(load([row for at, each in enumerate(calls) for row in call(f"m{at}", *each)])) == 400 + expected
    )


def test_subagents_share_what_their_first_calls_hit(load):
    rows = call("m", 0, 400, 0)
    for second, cached in ((5, 0), (9, 80)):
        rows += call(f"m{second}", second, 100, cached, model="small", isSidechain=True, agentId=second)
    assert hits(load(rows)) == 80


@pytest.mark.parametrize("copied_at", [0, 5000])
def test_a_resumed_session_goes_on_from_its_copies_in_any_order(load, write, copied_at):
    history = [("m1", 0, 400, 0), ("m2", 10, 420, 400)]
    first = [row for each in history for row in call(*each, "first")]
    logs = [first]
    for name, second in (("resumed", 6000), ("a fork", 7000)):
        copies = [
            row | {"sessionId": name, "timestamp": row["timestamp"] + 1000 * copied_at} for row in first
        ]
        logs.append(copies + call(name, second, 450, 0, name))
    for order in permutations(logs):
        files = [write(log, f"logs/{at}.jsonl") for at, log in enumerate(order)]
        trace = load(files[0].parent)
        assert (len(trace._sessions.id), hits(trace)) == (1, 400 + 420 + 420)
        assert trace._requests.start_s.tolist() == [0, 10, 6000, 7000]
        assert trace._requests.api_time_s.tolist() == [0.5] * 4


def test_a_session_renamed_within_its_file(load):
    assert hits(load(call("m1", 0, 400, 0, "old") + call("m2", 9, 420, 400, "new"))) == 400


def test_codex(examples, load, trace_cache):
    trace = load(examples / "codex.jsonl")
    requests = trace._requests
    assert (requests.input_tokens.tolist(), requests.output_tokens.tolist()) == (
        [3000, 3400, 3600],
        [70, 110, 50],
    )
    assert (requests.start_s.tolist(), requests.api_time_s.tolist()) == ([0, 8, 39], [3, 3, 6])
    assert hits(trace) == 3000 // 64 + 3400 // 64
    (stored,) = trace_cache.iterdir()
    assert b"5e0b" in stored.read_bytes() and b"Tidy" not in stored.read_bytes()


def test_only_a_codex_fork_holds_copies(examples, load, write):
    text = (examples / "codex.jsonl").read_text()
    write(text, "logs/a.jsonl")
    write(text.replace('"5e0b"', '"fork", "forked_from_id": "5e0b"').replace("T09", "T10"), "logs/b.jsonl")
    trace = load(write(text.replace("5e0b", "twin"), "logs/c.jsonl").parent)
    assert (trace._sessions.id, len(trace)) == (("5e0b", "twin"), 6)


def test_logs_of_two_agents_are_not_half_read(examples, load):
    claude = "".join(json.dumps(row) + "\n" for row in call("m", 0, 9, 0))
    with pytest.raises(InputError, match="line 1: is a claude-code log among codex logs"):
        load(claude + (examples / "codex.jsonl").read_text())
