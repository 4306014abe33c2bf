"""Compiled traces, and the cache of them."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

from kvsim import InputError, KvsimWarning, load_trace
from kvsim.trace import cache as _cache
from kvsim.trace import stored as _stored
from kvsim.trace.stats import trace_stats
from kvsim.workload import agentx, sources
from tests.trace.samples import JSONL_EXAMPLES, row

FIXTURE = Path(__file__).parents[1] / "fixtures" / "formats" / "trace-v1.kvtrace"


@pytest.fixture
def reads(monkeypatch):
    """Grows by one each time that files are really read."""
    calls, read_files = [], sources.read_files
    monkeypatch.setattr(sources, "read_files", lambda *arguments: calls.append(1) or read_files(*arguments))
    return calls


def assert_same(first, second):
    np.testing.assert_equal(
        *([getattr(part, "__dict__", part) for part in vars(t).values()] for t in (first, second))
    )


@pytest.mark.parametrize("name", JSONL_EXAMPLES)
def test_convert_keeps_everything(cli, examples, load, tmp_path, name):
    source, out = examples / f"{name}.jsonl", tmp_path / "new" / "any-name"
    assert [cli("trace", "convert", source, "--out", out).code for _ in range(2)] == [0, 0]
    assert_same(load(out), load(source))


def test_convert_warns_of_a_name_that_promises_another_format(cli, tmp_path):
    assert cli("trace", "convert", FIXTURE, "--out", tmp_path / "t.kvtrace").err == ""
    assert "no .parquet file" in cli("trace", "convert", FIXTURE, "--out", tmp_path / "t.parquet").err


def test_version_1_still_opens(cli):
    stats = trace_stats(load_trace(FIXTURE))
    assert (stats["sessions"], stats["requests"], stats["distinct_blocks"]) == (3, 14, 102)
    assert "14" in cli("trace", "stats", FIXTURE).out


def test_a_newer_version_is_refused_by_name(tmp_path, monkeypatch):
    trace = load_trace(FIXTURE)
    with monkeypatch.context() as newer:
        newer.setattr(_stored, "VERSION", 99)
        _stored.write_trace(trace, tmp_path / "t", compressed=True)
    with pytest.raises(InputError, match=r"version 99.*Upgrade kvsim"):
        load_trace(tmp_path / "t")


def test_damage_never_changes_a_trace(write):
    data, trace, refused = FIXTURE.read_bytes(), load_trace(FIXTURE), 0
    for at in range(0, len(data), 23):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x15]) + data[at + 1 :]):
            try:
                assert_same(load_trace(write(damaged)), trace)
            except InputError:
                refused += 1
    assert refused > len(data) / 23


def test_convert_overwrites_nothing_else(cli, write):
    path = write([row(block_size=64)])
    before = path.read_bytes()
    for out, words in ((path, "is an input"), (path.parent, "not an ordinary file")):
        done = cli("trace", "convert", path, "--out", out, "--overwrite")
        assert done.code == 2 and words in done.err
    assert path.read_bytes() == before


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_file(write, monkeypatch, failure):
    def fail(*_, **__):
        raise failure

    path = write(FIXTURE.read_bytes())
    monkeypatch.setattr(np, "save", fail)
    with pytest.raises((InputError, KeyboardInterrupt)):
        _stored.write_trace(load_trace(FIXTURE), path, compressed=False)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == FIXTURE.read_bytes()


def test_each_option_misses_the_cache(load, write, reads):
    path = write([row(100, [1])])
    options = [{"block_size": 64}, {"block_size": 128}, {"block_size": 64, "skip_bad": True}]
    assert [load(path, **each).block_size for each in options * 2] == [64, 128, 64] * 2
    assert len(reads) == 3


def test_each_seed_of_a_stand_in_misses_the_cache(examples, load, monkeypatch):
    drawn, trace = [], load(examples / "weka.jsonl")
    monkeypatch.setattr(agentx, "stand_in", lambda *arguments: drawn.append(arguments) or trace)
    draws = [("agentx", 1), ("agentx", 2), ("agentx-256k", 1)]
    for name, seed in draws * 2:
        load_trace(name, seed=seed)
    assert drawn == draws


def test_a_cached_trace_warns_again(write, reads):
    path = write([row(block_size=64), row(-1)])
    for _ in range(2):
        with pytest.warns(KvsimWarning, match="dropped 1 broken record"):
            load_trace(path, skip_bad=True)
    assert len(reads) == 1
    with pytest.raises(InputError):
        load_trace(path)


def test_an_edit_that_keeps_size_and_time_misses_the_cache(load, write):
    path = write([row(block_size=64, output_length=5)], "all/a.jsonl")
    before = path.stat()
    load(path.parent)
    write([row(block_size=64, output_length=6)], "all/a.jsonl")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(path.parent)._requests.output_tokens.tolist() == [6]
    write([row()], "all/b.jsonl")
    assert len(load(path.parent)) == 2


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"\x96", b"\x97")]
)
def test_a_damaged_cache_is_rebuilt(examples, load, trace_cache, reads, damage):
    first = load(examples / "weka.jsonl")
    (entry,) = trace_cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert_same(load(examples / "weka.jsonl"), first)
    assert len(reads) == 2


def test_a_cache_that_cannot_be_written_is_done_without(examples, load, write, monkeypatch):
    monkeypatch.setattr(_cache, "cache_folder", lambda name: write("a file") / name)
    assert len(load(examples / "weka.jsonl")) == 14


def test_the_cache_keeps_to_its_size(examples, load, trace_cache, monkeypatch):
    monkeypatch.setattr(_cache, "MAX_CACHED_TRACES", 2)
    for name in JSONL_EXAMPLES:
        load(examples / f"{name}.jsonl")
    assert len(list(trace_cache.iterdir())) == 2
