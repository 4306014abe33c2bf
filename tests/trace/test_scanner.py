"""The compiled scanner against Python's json."""

import contextlib
import json
import os
import random
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvsim import InputError
from kvsim.trace import read
from kvsim.trace.io import json as _json
from kvsim.trace.io.context import ReadContext
from kvsim.trace.read import known_keys, read_files
from kvsim_kernels.scan.scan import scan
from kvsim_kernels.scan.state import Kind

ID_KEYS, KEY_CODES = known_keys().id_keys, known_keys().codes
KEYS = ("", *KEY_CODES)
ROOT = Path(__file__).parents[2]
NAMES = st.sampled_from(["t", "in", "requests", "hash_ids", "id", "other", "T", "é", "", "in\\"])
IDS = st.integers(-3, 12) | st.integers(10**18 - 3, 10**18 - 1)
SCALARS = st.none() | st.booleans() | IDS | st.integers() | st.floats() | st.text(max_size=6)
SCALARS |= IDS.map(str) | st.text("-019", max_size=3)
RUNS = st.builds(
    lambda first, length: list(range(first, first + length)), st.integers(-2, 1002), st.integers(0, 9)
)
VALUES = st.recursive(
    SCALARS | RUNS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=10,
)
RECORDS = st.lists(st.dictionaries(NAMES, VALUES, max_size=4), min_size=1, max_size=3)


def expected(value, key=""):
    """What the scanner should keep of a value that Python's json has read."""
    if isinstance(value, dict):
        return {name: expected(item, name) for name, item in value.items() if name in KEY_CODES}
    if isinstance(value, list) and key in ID_KEYS:
        ids = [unquoted(item) for item in value if is_id(item)]
        exact = ["hashed" if isinstance(item, str) or abs(item) >= 10**18 else int(item) for item in ids]
        return exact, [expected(item) for item in value if not is_id(item)]
    if isinstance(value, list):
        return [expected(item) for item in value]
    if type(value) is int and abs(value) > 2**53:
        return str(value)
    return repr(float(value) + 0.0) if type(value) in (int, float) else value


def unquoted(item):
    return int(item) if isinstance(item, str) and re.fullmatch("0|-?[1-9][0-9]*", item) else item


def is_id(item):
    return type(item) in (int, str) or (type(item) is float and item.is_integer() and abs(item) < 2**53 / 10)


def rebuilt(batch):
    records, holders = [], []
    stops = dict(zip(batch.first_runs[0].tolist(), batch.first_runs[1][1:].tolist(), strict=True))
    for place, (kind, key, parent, _, _, number) in enumerate(batch.values[:-1].tolist()):
        if kind == Kind.IDS:
            runs = zip(
                batch.first_id[int(number) : stops[place]].tolist(),
                batch.length[int(number) :].tolist(),
                strict=False,
            )
            value = (
                [
                    "hashed" if first + at >= 2**62 else first + at
                    for first, length in runs
                    for at in range(length)
                ],
                [],
            )
        elif kind == Kind.TEXT:
            value = batch.labels.texts[int(number)]
        else:
            plain = {Kind.OBJECT: {}, Kind.LIST: [], Kind.NULL: None, Kind.TRUE: True, Kind.FALSE: False}
            value = repr(number + 0.0) if kind == Kind.NUMBER else plain.get(kind, "other")
        holders.append(value[1] if kind == Kind.IDS else value)
        if key:
            holders[parent][KEYS[key]] = value
        else:
            (records if parent < 0 else holders[parent]).append(value)
    return records


def scanned(data, chunk_bytes=1 << 20, skip_bad=False):
    batches = _json.JsonReader(ReadContext("text", None, skip_bad, known_keys(), files=["text"]))
    chunks = [data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes)]
    return [record for batch in [*batches.read(chunks), *batches.rest()] for record in rebuilt(batch)]


@pytest.fixture
def cramped(monkeypatch):
    """Make the scanner stop and resume all the time."""
    monkeypatch.setattr(_json, "ROOM", 2)
    monkeypatch.setattr(_json, "BATCH_SIZE", 5)


@settings(max_examples=200)
@given(
    RECORDS, st.sampled_from([None, 0, 2, "\t"]), st.booleans(), st.booleans(), st.sampled_from([1, 7, 4096])
)
def test_it_agrees_with_json(cramped, records, indent, ascii_only, in_list, chunk_bytes):
    def dump(value):
        separators = None if ascii_only else (",", ":")
        return json.dumps(value, indent=indent, ensure_ascii=ascii_only, separators=separators)

    text = dump(records) if in_list else "\r\n".join(map(dump, records))
    assert scanned(text.encode(), chunk_bytes, skip_bad=in_list) == [expected(record) for record in records]


@settings(max_examples=400)
@given(st.from_regex(r"-?(0|[1-9][0-9]{0,20})(\.[0-9]{1,20})?([eE][+-]?[0-9]{1,3})?", fullmatch=True))
def test_numbers_convert_exactly(number):
    assert scanned(f'{{"t":{number}}}'.encode()) == [{"t": expected(json.loads(number))}]


@settings(max_examples=200)
@given(
    st.builds(lambda power, below: max(10**power - below, 0), st.integers(0, 9), st.integers(0, 130)),
    st.sampled_from([",", ", "]),
    st.dictionaries(st.integers(0, 249), st.sampled_from([-100, -10, -1, 1, 10, 100, 10**6]), max_size=3),
    st.sampled_from([61, 1 << 20]),
)
def test_ids_that_count_on_are_read_up_to_each_break(first, comma, slips, chunk_bytes):
    record = {"hash_ids": [first + at + slips.get(at, 0) for at in range(250)]}
    text = json.dumps(record, separators=(comma, ":"))
    assert scanned(text.encode(), chunk_bytes) == [expected(record)]


def test_escaped_keys_count_and_the_last_of_two_wins():
    assert scanned(rb'{"\u0069\u006E": 1, "t": 2, "t": 3, "\\u0074": 4}') == [{"in": "1.0", "t": "3.0"}]


@pytest.mark.parametrize("chunk_bytes", [4099, 10_000, 1 << 20])
def test_long_strings_are_checked_but_not_kept(chunk_bytes):
    long = 'ab\\"\\u00e9\\\\' * 5000
    assert scanned(f'{{"id":"{long}","{long}":1,"t":2}}'.encode(), chunk_bytes) == [
        {"id": "other", "t": "2.0"}
    ]
    with pytest.raises(InputError, match="bad escape"):
        scanned(f'{{"x":"{long}\\q{long}"}}'.encode(), chunk_bytes)


def mutated(data, draw):
    data = bytearray(data)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(data) + 1)
        new = draw.choice(
            [b"", bytes([draw.randrange(256)]), *(bytes([byte]) for byte in b'{}[]",:\\-.eE019 \nuN')]
        )
        data[at : at + draw.choice([0, 1, 1, 5, len(data)])] = new
    return bytes(data)


def test_it_takes_and_refuses_what_json_does():
    sample = (
        rb'{"id":"a\n\u00e9","t":-1.5e+3,"x":[true,false,null,NaN,-Infinity,{}],"hash_ids":[9, 10,11,0,1]}'
    )
    draw, taken = random.Random(1), 0
    for _ in range(1500):
        data = b'{"requests":[' + mutated(sample, draw) + b"]}"
        try:
            value = json.loads(data.decode("latin-1"))
        except json.JSONDecodeError:
            with pytest.raises(InputError, match="text, line"):
                scanned(data, 40)
        else:
            records = scanned(data, 40)
            assert not data.isascii() or records == [expected(value)]
            taken += 1
    assert taken > 100


def fuzz(folder):
    """Read spoilt examples. Any exception but an InputError fails the process."""
    scanner = _json._new_scanner(known_keys())
    scanner.data, scanner.cursor.stop = np.full(4, ord(" "), np.uint8), 5
    with pytest.raises(IndexError):  # which shows that the checks are on
        scan(scanner)
    warnings.simplefilter("error")
    draw, path, read = random.Random(2), Path(folder, "spoilt"), 0
    samples = [sample.read_bytes() for sample in sorted((ROOT / "traces").rglob("*.jsonl"))]
    for _ in range(600):
        path.write_bytes(mutated(draw.choice(samples), draw))
        with contextlib.suppress(InputError):
            read += len(read_files([path], "spoilt", "spoilt", None, draw.random() < 0.5)) > 0
    assert read > 200


def test_spoilt_bytes_give_a_trace_or_a_clean_error_under_bounds_checks(tmp_path):
    command = [sys.executable, "-c", f"from tests.trace.test_scanner import fuzz; fuzz({str(tmp_path)!r})"]
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_batches_that_are_joined_in_stages_give_the_same_trace(cramped, tmp_path, monkeypatch):
    # Only the later requests name a session, so the first stages lack that column's values.
    rows = [
        {"timestamp": at, "input_length": 512, "output_length": 1 + at, "hash_ids": [at % 7]}
        | ({"session_id": f"s{at % 3}"} if at > 20 else {})
        for at in range(40)
    ]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    whole = read.read_files([path], "t", "t", 512, False)
    monkeypatch.setattr(read, "_JOINED_ROWS", 6)
    staged = read.read_files([path], "t", "t", 512, False)
    assert (len(staged), staged.fingerprint) == (40, whole.fingerprint)
