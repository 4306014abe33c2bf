"""Broken traces stop with the file and the line, or lose just their broken records under --skip-bad."""

import gzip
import json
import math

import polars as pl
import pytest

from kvsim import InputError, load_trace
from tests.trace.samples import call, group, row, session

GOOD = json.dumps(row(block_size=64))
BROKEN_ROWS = [
    (row(-5), '"input_length" is -5, but must be a whole number'),
    (row(12.5), '"input_length" is 12.5'),
    (row(10**30), '"input_length" is "1000'),
    (row("1,234"), '"input_length" is "1,234"'),
    (row(True), '"input_length" is true'),
    (row(None), '"input_length" is null'),
    ({"text_input": "hello"}, '"input_length" is missing'),
    (row(output_length=-1), '"output_length" is -1'),
    (row(timestamp=math.nan), '"timestamp" is NaN'),
    (row(timestamp=math.inf), '"timestamp" is inf'),
    (row(timestamp=None), '"timestamp" is missing, but other requests have one'),
    (row(timestamp=-1), "cannot be negative"),
    (row(timestamp="01/02/2026"), "ISO 8601"),
    (row(hash_ids=7), '"hash_ids" is 7, but must be a list of ids'),
    (row(hash_ids="1,2"), "must be a list of ids"),
    (row(hash_ids={"a": 1}), "must be a list of ids"),
    (row(ids=[1, None]), 'an item of "hash_ids" is null'),
    (row(ids=[1, 2.5]), 'an item of "hash_ids" is 2.5'),
    (row(ids=[1.8446744073709552e19]), 'an item of "hash_ids"'),
    (row(ids=[[1], [2]]), 'an item of "hash_ids" is a list'),
    (row(block_size=0), '"block_size" is 0'),
    (row(session_id=[]), "must be a name"),
    ("not JSON", "expected a JSON object at column 1, but found 'n'"),
    ("[1, 2]", "expected a JSON object"),
    (GOOD.replace("128", "0128"), "number is malformed"),
    (GOOD.replace("2]", "2,]"), "expected a value"),
]
BROKEN_SESSIONS = [
    (session(call(math.nan, [1])), '"t" is NaN'),
    (session(call(1e300, [1])), "limit of ten years"),
    (session(call(0, [1], api_time=math.nan)), '"api_time" is NaN'),
    (session({"t": 0, "in": 64, "hash_ids": [1]}), '"out" is missing'),
    (session(group(0, call(0, [1], **{"in": -64}))), '"in" is -64'),
    (session(call(0, [1]), 5), 'an item of "requests" is 5, but must be an object'),
    (session(requests={}), '"requests" is an object, but must be a list'),
    (session(call(0, [1]), hash_id_scope="file"), 'must be "local" or "global"'),
    (row(), '"requests" is missing'),
]


@pytest.mark.parametrize(
    ("good", "broken", "words"),
    [(GOOD, *case) for case in BROKEN_ROWS]
    + [(json.dumps(session(call(0, [1]))), *case) for case in BROKEN_SESSIONS],
)
def test_a_broken_record(cli, write, good, broken, words):
    path = write(f"{good}\n\n{broken if isinstance(broken, str) else json.dumps(broken)}\n{good}\n")
    done = cli("trace", "stats", path, "--json")
    assert (done.code, done.out) == (2, "")
    assert f"{path}, line 3: " in done.err and words in done.err and "--skip-bad" in done.err
    done = cli("trace", "stats", path, "--json", "--skip-bad")
    stats = json.loads(done.out)
    assert (stats["requests"], stats["skipped_records"]) == (2, 1)
    assert "dropped 1 broken record." in done.err


@pytest.mark.parametrize("after", ["", f"\n{GOOD}", f"\n{GOOD}\n{GOOD}\n"])
def test_a_line_cut_anywhere_loses_only_itself(load, monkeypatch, after):
    monkeypatch.setattr("kvsim.trace.io.streams.CHUNK_BYTES", 64)
    whole = load(GOOD + after).fingerprint
    for cut in range(1, len(GOOD)):
        text = f"{GOOD}\n{GOOD[:cut]}{after}"
        with pytest.raises(InputError, match=r"trace\.jsonl, line 2: "):
            load(text)
        trace = load(text, skip_bad=True)
        assert (trace.fingerprint, trace._origin.skipped_records) == (whole, 1)


def test_a_broken_pretty_file_in_a_folder_counts_once(load, write):
    text = json.dumps(session(call(0, [1]), call(1, [1, 2])), indent=2)
    write(text, "all/a.json")
    write(text.replace('"out": 5', '"out" 5'), "all/b.json")
    write(text[:100], "all/c.json")
    write("", "all/d.json")
    folder = write(text, "all/e.json").parent
    with pytest.raises(InputError, match=r"b\.json, line 1: .*line 8: expected a colon"):
        load(folder)
    trace = load(folder, skip_bad=True)
    assert (len(trace), trace._origin.skipped_records) == (4, 3)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "empty"),
        ("\ufeff \n\n", "empty"),
        ("[]", "empty"),
        ([session()], "empty"),
        ([{"type": "user", "sessionId": "s", "timestamp": "2026-01-01T00:00:00Z"}], "empty"),
        ([{"event_type": "tool_start"}], "empty"),
        ([{"name": "package"}], "not a trace that kvsim knows"),
        ([{"metadata": {"x_request_id": "r"}, "metrics": {}}], "aiperf result log"),
        ("timestamp,size\n0,128\n", "expected a JSON object"),
        ("version https://git-lfs.github.com/spec/v1\n", "expected a JSON object"),
        (f"[{GOOD}, {GOOD[:30]}", "inside a list of records"),
        ([row(-1)], "is -1"),
        ([row(timestamp=1780000000000), row()], "ten years"),
    ],
)
@pytest.mark.parametrize("flags", [(), ("--skip-bad",)])
def test_nothing_to_go_on_with(cli, write, content, words, flags):
    path = write(content)
    done = cli("trace", "stats", path, *flags)
    assert done.code == 2 and f"{path}, line 1: " in done.err and words in done.err


def test_a_file_and_its_compressed_copy_are_not_read_twice(load, write):
    write(GOOD, "all/a.jsonl")
    with pytest.raises(InputError, match=r"a\.jsonl: has a compressed copy"):
        load(write(gzip.compress(GOOD.encode()), "all/a.jsonl.gz").parent)


def test_a_table_names_the_row():
    table = pl.DataFrame([row(), row(ids=[1, None]), row()])
    with pytest.raises(InputError, match='table, row 2: an item of "hash_ids" is null'):
        load_trace(table)


def test_wrong_sources(tmp_path, examples):
    for source, words in [
        (tmp_path / "absent", "no such trace"),
        ("", "no such"),
        (tmp_path, "holds no"),
        (5, "int"),
    ]:
        with pytest.raises(InputError, match=words):
            load_trace(source)
    for block_size in (0, -64, 1.5, "64"):
        with pytest.raises(InputError, match="whole number"):
            load_trace(examples / "mooncake.jsonl", block_size=block_size)


def test_a_file_of_another_kind_is_told_what_a_trace_is(load):
    with pytest.raises(InputError, match="a trace is JSON, Parquet, or CSV"):
        load("timestamp,size\n0,128\n")
