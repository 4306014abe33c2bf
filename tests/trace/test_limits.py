"""Past a limit the refusal is clear, and comes within a cap on memory and on CPU time."""

import gzip
import io
import json
import subprocess
import sys
import zipfile

import pytest
import zstandard

import kvsim
from kvsim.util import limits
from tests.trace.samples import call, row, session

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")

# The caps come on top of what the interpreter has taken once the kernels are loaded.
CAPPED = """
import json, resource, sys, time
import kvsim, kvsim.util.limits
from pathlib import Path
from kvsim.trace.read import read_files
sample, cases = json.loads(sys.argv[1])
read_files([Path(sample)], "", "", None, False)
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30, resource.RLIM_INFINITY))
for name, (path, lowered) in cases.items():
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 30, resource.RLIM_INFINITY))
    usual = dict(vars(kvsim.util.limits))
    vars(kvsim.util.limits).update(lowered)
    try:
        kvsim.load_trace(path, skip_bad=name == "broken records")
    except kvsim.InputError as error:
        print(json.dumps([name, str(error)]), flush=True)
    vars(kvsim.util.limits).update(usual)
"""
LINE = json.dumps(row(block_size=64)).encode() + b"\n"
OVER_A_RECORD = (limits.MAX_RECORD_BYTES >> 20) + 8


def repeated(head, unit, mebibytes):
    return zstandard.compress(head) + zstandard.compress(unit * (2**20 // len(unit))) * mebibytes


def layered(data, layers):
    return layered(gzip.compress(data), layers - 1) if layers else data


# Each has its content, the limits that are lowered because real ones take minutes to reach, and its message.
CASES = {
    "a long string": (
        repeated(b'{"x":"', b"a", OVER_A_RECORD),
        {},
        "line 1: a record is over the limit of 512 MiB",
    ),
    "white space": (repeated(LINE, b" ", OVER_A_RECORD), {}, "line 2: a record is over the limit of 512 MiB"),
    "ids": (
        repeated(b'{"hash_ids":[', b"7,", 200),
        {},
        "line 1: a record is over the limit of 50,000,000 values",
    ),
    "a long number": (repeated(b'{"t":', b"1", 100), {}, "line 1: a number is malformed"),
    "nesting": (repeated(b'{"x":', b"[", 100), {}, "line 1: lists and objects nest beyond the limit of 200"),
    "layers": (layered(LINE, 50), {}, "limit of 4 layers"),
    "tokens": (json.dumps(row(10**8 + 1)).encode(), {}, "from 0 to 100,000,000"),
    "time": (json.dumps(session(call(4e8, [1]))).encode(), {}, "limit of ten years"),
    "unpacked size": (
        repeated(b"", b"\n", 64),
        {"MAX_DECOMPRESSED_BYTES": 2**24},
        "unpacks to more than the limit",
    ),
    "requests": (repeated(b"", LINE, 4096), {"MAX_TRACE_REQUESTS": 10**5}, "limit of 100,000 requests"),
    "distinct runs": (
        json.dumps(row(ids=[1] * 9000)).encode(),
        {"MAX_TRACE_RUNS": 2**13},
        "limit of 8,192 distinct",
    ),
    "broken records": (
        repeated(LINE, b"?\n", 4096),
        {"MAX_SKIPPED_RECORDS": 1000},
        "limit of 1,000 for --skip-bad",
    ),
}


@pytest.fixture(scope="module")
def refusals(tmp_path_factory, examples):
    folder, cases = tmp_path_factory.mktemp("limits"), {}
    for name, (content, lowered, _) in CASES.items():
        (folder / name).write_bytes(content)
        cases[name] = (str(folder / name), lowered)
    command = [sys.executable, "-c", CAPPED, json.dumps([str(examples / "weka.jsonl"), cases])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("name", CASES)
def test_the_refusal(refusals, name):
    assert name in refusals[name] and CASES[name][2] in refusals[name]


def test_the_members_of_an_archive_count_together(load, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECOMPRESSED_BYTES", 25 * len(LINE))
    for method in (zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2):
        with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
            for at in range(2):
                archive.writestr(f"{at}.jsonl.gz", gzip.compress(LINE * 10))
        assert len(load(packed.getvalue())) == 20
        with zipfile.ZipFile(packed, "a", method) as archive:
            archive.writestr("2.jsonl.gz", gzip.compress(LINE * 10))
        with pytest.raises(kvsim.InputError, match="unpacks to more than the limit"):
            load(packed.getvalue())


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_a_list_on_one_line_is_refused_before_it_is_read(tmp_path, monkeypatch, separators):
    monkeypatch.setattr("kvsim.trace.read.FIRST_REQUESTS", 10)
    monkeypatch.setattr("kvsim.trace.io.json.BATCH_SIZE", 10)
    monkeypatch.setattr(limits, "MAX_TRACE_REQUESTS", 200_000)
    rows = [{"input_length": 1, "output_length": 1}] * 200_010
    rows[150_000] = {"input_length": "broken"}
    (path := tmp_path / "list.json").write_text(json.dumps(rows, separators=separators))
    with pytest.raises(kvsim.InputError, match="limit of 200,000 requests"):
        kvsim.load_trace(path)
