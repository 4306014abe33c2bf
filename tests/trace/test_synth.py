import json

import numpy as np
import pytest

import kvsim
from kvsim.workload.agentx.corpus import CorpusSettings, compile_records, draw_records
from kvsim.workload.agentx.session_stats import corpus_stats
from kvsim.workload.replay.prompts import replayed_hit_blocks
from kvsim.workload.replay.streams import split_streams

SESSIONS = 3


@pytest.fixture
def synth(cli, tmp_path):
    def write(*options, name="out.jsonl"):
        done = cli("trace", "synth", "--out", tmp_path / name, "--sessions", SESSIONS, *options)
        assert done.code == 0, done.err
        assert "stand-in" in done.out
        return kvsim.load_trace(tmp_path / name)

    return write


@pytest.fixture(scope="module")
def plain():
    return compile_records("plain", list(draw_records(CorpusSettings(42, sessions=SESSIONS))))


def overlaps(trace):
    """Turns that start before the last one of their stream has ended."""
    streams, requests = split_streams(trace), trace._requests
    gap_s = np.diff(requests.start_s[streams.request]) - requests.api_time_s[streams.request[:-1]]
    return np.count_nonzero(gap_s[np.diff(streams.stream) == 0] < -1e-6)


def miss_rate(trace):
    return 1 - replayed_hit_blocks(trace).sum() / trace._requests.listed_blocks.sum()


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.jsonl.xz"])
def test_reads_back_as_the_same_stand_in(synth, plain, name):
    trace = synth(name=name)
    assert trace.fingerprint == plain.fingerprint
    assert trace.stand_in


def test_is_ordinary_json(synth, tmp_path):
    synth()
    session = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[2])
    requests = [request for entry in session["requests"] for request in entry.get("requests", [entry])]
    assert len(requests) == 35
    assert all(request["in"] == 64 * len(set(request["hash_ids"])) for request in requests)
    assert {request["model"] for request in requests} == set(session["models"])


def test_seed(synth, plain):
    assert synth("--seed", 1).fingerprint != plain.fingerprint


@pytest.mark.parametrize("factor", [0.25, 2])
def test_context_scale_keeps_the_reuse(synth, plain, factor):
    trace = synth("--context-scale", factor)
    assert trace._requests.input_tokens == pytest.approx(factor * plain._requests.input_tokens, abs=64)
    assert miss_rate(trace) == pytest.approx(miss_rate(plain), rel=0.02)


def test_max_context_keeps_the_other_requests(synth, plain):
    fits = plain._requests.input_tokens + plain._requests.output_tokens <= 100_000
    kept_s = synth("--max-context", 100_000)._requests.start_s
    assert sorted(kept_s) == sorted(plain._requests.start_s[fits])


@pytest.mark.parametrize("factor", [0, 3])
def test_think_time_scale_changes_only_idle_time(synth, plain, factor):
    def idle_s(trace):
        second = slice(*trace._sessions.first_request[1:3])  # it has a single stream
        start_s, api_time_s = trace._requests.start_s[second], trace._requests.api_time_s[second]
        return (np.diff(start_s) - api_time_s[:-1])[2:]

    trace = synth("--think-time-scale", factor)
    assert idle_s(trace) == pytest.approx(factor * idle_s(plain), abs=0.01)
    assert np.array_equal(trace._requests.api_time_s, plain._requests.api_time_s)
    assert overlaps(trace) == overlaps(plain)


@pytest.mark.parametrize("share", [0, 0.15, 0.7])
def test_subagent_share(share):
    trace = compile_records(
        "changed", list(draw_records(CorpusSettings(42, sessions=64, subagent_share=share)))
    )
    assert (trace._requests.group >= 0).mean() == pytest.approx(share, abs=0.03)
    assert (trace._requests.group < 0).sum() == sum(stats.top_level for stats in corpus_stats()[:64])


def test_copied_subagents_do_their_own_work(synth, plain):
    trace = synth("--subagent-share", 0.7)
    assert len(trace._groups.session) > 4 * len(plain._groups.session)
    assert miss_rate(trace) > 1.2 * miss_rate(plain)


def test_more_sessions_than_the_corpus_has():
    records = list(draw_records(CorpusSettings(42, sessions=395)))
    assert len({record.id for record in records}) == 395
    assert len(records[393].requests) == len(records[0].requests)
    assert not np.array_equal(records[393].requests, records[0].requests)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("kept.jsonl", ("--sessions", 0), "--sessions 0: expected a number from 1"),
        ("kept.jsonl", ("--seed", -1), "--seed -1"),
        ("kept.jsonl", ("--context-scale", "nan"), "--context-scale nan"),
        ("kept.jsonl", ("--think-time-scale", -1), "--think-time-scale"),
        ("kept.jsonl", ("--subagent-share", 42), "--subagent-share"),
        (
            "kept.jsonl",
            ("--sessions", 1, "--context-scale", 10, "--max-context", 1024),
            "no request is that short",
        ),
        ("kept.csv", (), "ends in .jsonl"),
    ],
)
def test_bad_options_leave_the_old_file(cli, tmp_path, name, options, message):
    (tmp_path / name).write_text("old")
    done = cli("trace", "synth", "--out", tmp_path / name, "--overwrite", *options)
    assert done.code == 2
    assert message in done.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_only_the_same_command_replaces_its_file(cli, tmp_path):
    command = ("trace", "synth", "--out", tmp_path / "a.jsonl.gz", "--max-context", 30_000, "--sessions", 1)
    assert [cli(*command, *more).code for more in ((), (), ("--seed", 1))] == [0, 0, 2]
