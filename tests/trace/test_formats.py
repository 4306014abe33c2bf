"""What each format means."""

import json

import numpy as np
import pytest

from kvsim import InputError, KvsimWarning, load_trace
from kvsim.trace.stats import trace_stats
from tests.trace.samples import call, group, notes, records_of, row, session


def reuse(trace):
    stats = trace_stats(trace)
    return stats["listed_blocks"] - stats["distinct_blocks"]


def test_weka(examples, load):
    trace = load(examples / "weka.jsonl")
    requests = trace._requests
    assert trace._sessions.id == ("fix-a-test", "rename-a-module", "review-a-change")
    assert trace._sessions.first_request.tolist() == [0, 7, 12, 14]
    assert requests.start_s[:7].tolist() == [0, 6, 9, 11.5, 14, 18, 61]
    assert requests.outer[:8].tolist() == [0, 1, 2, 2, 2, 3, 4, 0]
    assert requests.group[:6].tolist() == [-1, -1, 0, 0, 0, -1]
    assert requests.model[:6].tolist() == [0, 0, 1, 1, 1, 0]
    assert (trace._groups.agent_id, trace._groups.duration_s.tolist()) == (("search",), [7.5])
    assert not trace._global_ids and not trace.stand_in and not notes(trace)


@pytest.mark.parametrize("inner", [(0, 3, 20), (10, 13, 30)], ids=["relative", "absolute"])
def test_a_group_has_one_time_base(load, inner):
    trace = load([session(call(0, [1]), group(10, *(call(t, [2]) for t in inner)))])
    assert trace._requests.start_s.tolist() == [0, 10, 13, 30]


def test_nested_groups_join_the_outer_one_and_empty_ones_vanish(load):
    nested = group(10, call(0, [2]), group(5, call(0, [3]), call(1, [3])), call(9, [2]))
    trace = load([session(call(0, [1]), group(1), nested, group(30, call(30, [4])))])
    assert trace._requests.start_s.tolist() == [0, 10, 15, 16, 19, 30]
    assert trace._requests.group.tolist() == [-1, 0, 0, 0, 0, 1]
    assert trace._groups.outer.tolist() == [2, 3]


def test_weka_hashes_whole_blocks_only(load):
    sizes = [(130, [1, 2]), (130, [1, 2, 3]), (500, []), (0, [1]), (4, [])]
    trace = load([session(*(call(0, ids, **{"in": tokens, "out": 0}) for tokens, ids in sizes))])
    assert trace._chains.hashed_tokens.tolist() == [128, 128, 0, 0, 0]
    assert trace._chains.leaf.tolist() == [0, 0, -1, -1, -1]
    assert trace._requests.listed_blocks.tolist() == [2, 3, 0, 1, 0]
    assert notes(trace) == "requests with no hash ids, which can never hit: 1"


def test_weka_optional_fields(load):
    agent = group(2, call(2, [2], think_time=None), duration_ms=None, total_tokens=None)
    trace = load([session(), session(call(1, [1], api_time=-3), agent, tool_tokens=100, system_tokens=28)])
    assert trace._requests.api_time_s.tolist() == [0, 0]
    assert np.isnan(trace._groups.duration_s[0])
    assert trace._sessions.preamble_tokens.tolist() == [128]
    assert notes(trace) == "sessions left out for having no requests: 1"


@pytest.mark.parametrize(("scope", "shared"), [(None, 0), ("local", 0), ("global", 2)])
def test_the_scope_of_ids(load, scope, shared):
    trace = load([session(call(0, [1, 2]), id=name, hash_id_scope=scope) for name in "ab"])
    assert (reuse(trace), trace._global_ids) == (shared, bool(shared))


def test_a_generated_file_stays_a_stand_in(load):
    assert load([session(call(0, [1], model="kvsim-stand-in-main"))]).stand_in


def test_mooncake_hashes_its_partial_block(examples, load):
    trace = load(examples / "mooncake.jsonl")
    assert (trace.block_size, trace._sessions, notes(trace)) == (512, None, "")
    assert trace._requests.start_s.tolist() == [0, 0, 0.85, 1.9, 2.4, 4.1]
    assert trace._chains.hashed_tokens.tolist() == trace._requests.input_tokens.tolist()


def test_a_block_is_its_id_and_the_block_before(load):
    assert reuse(load([row(192, [1, 2, 3]), row(192, [1, 4, 3]), row(192, [2, 3, 4])], block_size=64)) == 1


@pytest.mark.parametrize(
    "ids",
    [[2**64 - 1, 2**64 - 2, 2**63], [-(2**63), -1, 0], [2**64, 0, 2**128], ["9f", "9F", ""], [1.0, 2e0, 3]],
)
def test_ids_of_any_spelling_stay_apart(load, ids):
    a, b, c = ids
    assert reuse(load([row(128, pair, block_size=64) for pair in ([a, b], [a, c], [b, c], [a, b])])) == 3
    assert (
        reuse(load([row(64 * len(path), path, block_size=64) for path in ([a, b], [a, b, c], [a, c, b])]))
        == 3
    )


def test_aiperf_sessions(examples, load):
    trace = load(examples / "aiperf-sessions.jsonl")
    assert (trace.block_size, trace._sessions.id) == (64, ("a", "b"))
    assert trace._requests.start_s.tolist() == [0, 4, 6, 1.5, 14]
    assert trace._requests.outer.tolist() == [0, 1, 2, 0, 1]


def test_a_delay_beside_a_timestamp_leaves_the_service_time(load):
    trace = load([row(session_id=7), row(session_id="7", timestamp=5000, delay=2000), row()], block_size=64)
    assert trace._sessions.id == ("7", "request-2")
    assert trace._requests.api_time_s.tolist() == [3, 0, 0]


def test_what_is_missing_is_said(write):
    with pytest.warns(KvsimWarning) as caught:
        trace = load_trace(write([{"input_length": 640}] * 2))
    assert trace._requests.start_s.tolist() == [0, 0]
    said = " ".join(str(warning.message) for warning in caught)
    assert all(words in said for words in ("no output_length", "no request has a time", "never hit: 2"))


@pytest.mark.parametrize(
    "times",
    [
        (1780000000000, 1780000001500),
        (1780000000, 1780000001.5),
        (1780000000000000, 1780000001500000),
        ("2026-05-28T20:26:40Z", "2026-05-28T22:26:41.5+02:00"),
    ],
)
def test_unix_times_count_from_the_first(load, times):
    assert load([row(timestamp=time) for time in times], block_size=64)._requests.start_s.tolist() == [0, 1.5]


def test_block_tokens(load):
    assert load([row(100, block_tokens=[64, 36]), row(10, [3], block_tokens=[10])]).block_size == 64
    with pytest.raises(InputError, match='line 2: "block_tokens"'):
        load([row(block_tokens=[64, 64]), row(160, [1, 2, 3], block_tokens=[64, 32, 64])])


def test_bailian(examples, load):
    trace = load(examples / "bailian.jsonl")
    assert (trace.block_size, trace._sessions.id) == (16, ("0", "1"))
    assert trace._requests.start_s.tolist() == [0, 21.5, 64, 0.75, 30.25]
    assert reuse(trace) == 1 + 4 + 3 + 7


def test_a_circle_of_parents_is_refused(load):
    with pytest.raises(InputError, match=r"line 1: .* circle"):
        load([row(chat_id=1, parent_chat_id=2), row(chat_id=2, parent_chat_id=1)])


def test_dynamo(examples, load):
    trace = load(examples / "dynamo.jsonl")
    assert (trace._sessions.id, trace._groups.agent_id) == (("refactor", "docs"), ("grep",))
    assert trace._requests.start_s.tolist() == [0, 2.5, 4.25, 6, 0.5]
    assert trace._requests.api_time_s.tolist() == [2, 1.5, 0.75, 3, 1]
    assert trace._requests.outer.tolist() == [0, 1, 1, 2, 0]
    assert reuse(trace) == 1 + 2 + 3


def test_dynamo_in_other_forms(examples, load):
    path = examples / "dynamo.jsonl"
    events, plain = records_of(path), load(path).fingerprint
    assert load([{"timestamp": 5, "event": event} for event in events]).fingerprint == plain
    assert load(path.read_text().replace("session_id", "program_id")).fingerprint == plain
    assert load(path.read_text().replace("request_received_ms", "unknown")).fingerprint == plain
    trace = load([event | {"agent_context": None} for event in events] + [events[0] | {"request": {}}])
    assert (trace._sessions, trace._requests.start_s.tolist()) == (None, [0, 0.5, 2.5, 4.25, 6])
    assert notes(trace) == "requests left out for having no prompt length: 1"


def test_claude_code(examples, load):
    trace = load(examples / "claude-code")
    requests = trace._requests
    assert requests.input_tokens.tolist() == [1504, 1906, 705, 1055, 2552, 903]
    assert requests.output_tokens.tolist() == [120, 85, 50, 210, 300, 70]
    assert requests.start_s.tolist() == [0, 5, 8, 12, 20, 90]
    assert requests.api_time_s.tolist() == [3.5, 2, 2, 6, 4, 3]
    assert requests.group.tolist() == [-1, -1, 0, 0, -1, -1]
    assert reuse(trace) == 1504 // 64 + 705 // 64 + 1906 // 64
    assert load(examples / "claude-code", block_size=16)._chains.hashed_tokens[0] == 1504


def test_claude_code_text_is_kept_nowhere(examples, load, trace_cache):
    load(examples / "claude-code")
    (stored,) = trace_cache.iterdir()
    assert b"7c1d" in stored.read_bytes() and b"Tidy" not in stored.read_bytes()


def test_claude_code_sessions_keep_their_own_agents_and_share_no_call(examples, load, write):
    main = (examples / "claude-code/7c1d.jsonl").read_text()
    agent = (examples / "claude-code/7c1d/subagents/agent-a1.jsonl").read_text()
    for name, calls in (("one", "m"), ("two", "n")):
        for file, text in ((name, main), (f"agent-{name}", agent)):
            write(text.replace("7c1d", name).replace('"id": "m', f'"id": "{calls}'), f"logs/{file}.jsonl")
    write(main.replace("7c1d", "resumed"), "logs/resumed.jsonl")
    write("", "logs/unused.jsonl")
    write("not JSON", "logs/one/tool-results/output.json")
    trace = load(write(json.dumps({"agentType": "search"}), "logs/agent-one.meta.json").parent)
    assert (sorted(trace._sessions.id), trace._groups.agent_id, len(trace)) == (
        ["one", "two"],
        ("a1", "a1"),
        12,
    )


@pytest.mark.parametrize(
    ("prompts", "size", "doubted"),
    [
        ([(1024, 2), (1025, 3), (5119, 10), (5121, 11)], 512, False),
        ([(4800, 100), (96, 2)], 48, False),
        ([(128, 2), (192, 3)], 64, True),
    ],
)
def test_the_block_size_is_inferred(load, prompts, size, doubted):
    trace = load([row(tokens, range(ids)) for tokens, ids in prompts])
    assert (trace.block_size, "--block-size" in notes(trace)) == (size, doubted)


@pytest.mark.parametrize("prompts", [[(100, 1)], [(1000, 2)], [(6400, 100), (51200, 100)]])
def test_the_block_size_is_asked_for(load, prompts):
    rows = [row(tokens, range(ids)) for tokens, ids in prompts]
    with pytest.raises(InputError, match="--block-size"):
        load(rows)
    assert load(rows, block_size=512).block_size == 512


def test_a_block_size_against_the_trace_is_refused(examples, load):
    with pytest.raises(InputError, match="declares a block size of 64, but 16"):
        load(examples / "weka.jsonl", block_size=16)
    with pytest.raises(InputError, match=r"do not fit a block size of 64\. The lengths show 512"):
        load(examples / "mooncake.jsonl", block_size=64)
    with pytest.raises(InputError, match="line 2: the block size is 32, but it is 64"):
        load([row(block_size=64), row(block_size=32)])
    assert "2 ids for 6,400 tokens" in notes(load([row(6400, block_size=64)]))
