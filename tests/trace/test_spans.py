"""OpenTelemetry spans and TraceLab rounds, which have counts and times but no hashes."""

import pytest

import kvsim
from kvsim.trace.stats import trace_stats
from tests.trace.samples import notes, records_of


def span(name, start_s, end_s, tokens=None, parent=None, trace="t", **attributes):
    """As the SDK's console exporter prints it."""
    usage = {"usage.input_tokens": tokens, "usage.output_tokens": 9} if tokens else {}
    return {
        "context": {"trace_id": trace, "span_id": name},
        "parent_id": parent,
        "start_time": f"2026-02-01T09:00:{start_s:02}Z",
        "end_time": f"2026-02-01T09:00:{end_s:02}Z",
        "attributes": {f"gen_ai.{key}": value for key, value in (usage | attributes).items()},
    }


def test_the_example_export(load, examples):
    trace = load(examples / "opentelemetry.jsonl")
    assert trace._sessions.id == ("chat-1", "chat-2")
    assert trace._requests.start_s.tolist() == [0, 8, 4] and trace._requests.api_time_s.tolist() == [3, 2, 2]
    assert trace_stats(trace)["infinite_cache_hit"] == pytest.approx(2048 / 6144)
    assert load(records_of(examples / "opentelemetry.jsonl")[::-1] * 2).fingerprint == trace.fingerprint


def test_a_call_that_client_and_server_both_report_counts_once(load):
    server = span("c", 1, 4, parent="b", **{"usage.prompt_tokens": 640, "usage.completion_tokens": 9})
    embedding = span("d", 0, 1, 50, **{"operation.name": "embeddings"})
    trace = load([span("a", 0, 5, 640), span("b", 0, 5, parent="a"), server, embedding])
    assert trace._requests.api_time_s.tolist() == [3] and trace._sessions is None


def test_a_trace_is_a_session_unless_its_calls_overlap(load):
    assert trace_stats(load([span("a", 0, 2, 640), span("b", 3, 5, 1280)]))["distinct_blocks"] == 20
    assert load([span("a", 0, 4, 640), span("b", 3, 5, 1280)])._sessions is None


def test_another_agent_of_a_conversation_is_a_subagent(load):
    spans = [
        span("root", 0, 9, **{"conversation.id": "c", "agent.name": "main"}),
        span("a", 0, 1, 640, "root"),
        span("child", 1, 8, parent="root", **{"agent.name": "search"}),
        span("b", 2, 3, 128, "child"),
        span("c", 8, 9, 1280, "root"),
    ]
    trace = load(spans)
    assert trace._requests.group.tolist() == [-1, 0, -1] and trace_stats(trace)["distinct_blocks"] == 22


def test_a_count_that_leaves_out_the_cache_gets_it_back(load):
    trace = load([span("a", 0, 1, 4, **{"usage.cache_read.input_tokens": 996})])
    assert trace._requests.input_tokens.tolist() == [1000] and "replayed as misses" in notes(trace)


def test_spans_without_usage_are_refused_for_that(load):
    with pytest.raises(kvsim.InputError, match=r"none of its spans has gen_ai\.usage\.input_tokens"):
        load([span("a", 0, 1, parent="b"), span("b", 0, 1, parent="a")])


def test_tracelab_rounds(load, examples):
    trace = load(examples / "tracelab.jsonl")
    assert trace._requests.start_s.tolist() == [0, 9, 0, 10] and trace._requests.api_time_s.tolist() == [
        4,
        3,
        3,
        1,
    ]
    assert trace_stats(trace)["infinite_cache_hit"] == pytest.approx((4096 + 2048) / 13824)
    first, second, *_ = records_of(examples / "tracelab.jsonl")
    assert load([second | {"timing_events": []}, first])._requests.start_s.tolist() == [0, 4]
