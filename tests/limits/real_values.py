"""Each limit at its real value, through the command line, in a process of its own. `make test-limits` runs these.

Past a limit the refusal is quick and small. The runs at the limits have an address space of 6 GB.
"""

import bz2
import gzip
import io
import json
import os
import resource
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from kvsim.util import limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")

GIB, MIB = 2**30, 2**20
ADDRESS_SPACE_BYTES = 6 * 10**9
REFUSAL_CPU_S, REFUSAL_BYTES = 15, 2 * GIB
LINE = b'{"timestamp":0,"input_length":9,"output_length":1}\n'
BLANK_MIB = LINE + b" " * (MIB - len(LINE) - 1) + b"\n"
OVER = limits.MAX_TRACE_REQUESTS + 1
PAGED, RADIX = "minimax-m2.5-h100", "muse-spark-h100"


def kvsim(*arguments, cpu_s=600):
    """The exit code, what it printed, its CPU seconds and its peak of resident bytes."""

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_s, cpu_s))

    command = [sys.executable, "-m", "kvsim", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, preexec_fn=cap) as child:
        printed = child.stdout.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
    spent_s, peak_bytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    print(f"{spent_s:.1f} CPU s, {peak_bytes / GIB:.2f} GiB")
    return os.waitstatus_to_exitcode(status), printed, spent_s, peak_bytes


@pytest.fixture(scope="module", autouse=True)
def compiled_kernels(tmp_path_factory):
    path = tmp_path_factory.mktemp("warm") / "t.jsonl"
    path.write_bytes(wide_session(2))
    assert kvsim(*run(trace=path, concurrency=1), "--set", "workload.duration=60")[0] == 0


def run(preset=PAGED, *settings, **options):
    flags = [word for name, value in ({"ensemble": 0} | options).items() for word in (f"--{name}", value)]
    return ["run", preset, *flags, *(word for each in settings for word in ("--set", each))]


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return buffer.getvalue()


def repeated(line, count, head=b""):
    return zstandard.compress(head + line * (count % 10**5)) + zstandard.compress(line * 10**5) * (
        count // 10**5
    )


def parquet(rows):
    part = pa.table({"input_length": np.full(10**6, 9), "output_length": np.ones(10**6, np.int64)})
    with pq.ParquetWriter(buffer := io.BytesIO(), part.schema) as writer:
        for start in range(0, rows, len(part)):
            writer.write_table(part.slice(0, rows - start))
    return buffer.getvalue()


def gibibytes(compress, suffix):
    """17 members of 1 GiB each."""
    member = compress(BLANK_MIB * 32) * 32
    return zipped((f"{at}.jsonl.{suffix}", member) for at in range(17))


def wide_session(width):
    def call(t, *ids):
        return {"t": t, "in": 64 * len(ids), "out": 5, "api_time": 5, "hash_ids": ids}

    waves = [call(10 * (1 + at // width), 1, 10 + at) for at in range(2 * width)]
    return json.dumps({"block_size": 64, "requests": [call(0, 1), *waves]}).encode()


def hashes():
    """Falling ids, so that each is a run, after a first that is each prompt's own."""
    rest = b",".join(b"%d" % (9 - at % 9) for at in range(9_999))
    lines = (b'{"input_length":10000,"hash_ids":[%d,%b]}\n' % (100 + at, rest) for at in range(4000))
    return zstandard.compress(b"".join(lines))


TRACES = {
    "members of bzip2": (lambda: gibibytes(bz2.compress, "bz2"), "unpacks to more than the limit"),
    "members of zstd": (lambda: gibibytes(zstandard.compress, "zst"), "unpacks to more than the limit"),
    "one gzip file": (lambda: gzip.compress(BLANK_MIB) * 17 * 1024, "limit of 16 GiB"),
    "a packed zip": (
        lambda: gzip.compress(b"PK\3\4") + gzip.compress(BLANK_MIB) * 1100,
        "limit of 1 GiB for a zip",
    ),
    "members": (
        lambda: zipped((f"{at}.json", zipped((f"{n}.txt", b"") for n in range(1000))) for at in range(101)),
        "archive members",
    ),
    "lines": (lambda: repeated(LINE, OVER), "limit of 20,000,000 requests"),
    "a CSV": (lambda: repeated(b"0,9,1\n", OVER, b"time_s,isl,osl\n"), "limit of 20,000,000 requests"),
    "a Parquet footer": (lambda: parquet(OVER), "limit of 20,000,000 requests"),
    "Parquet files": (
        lambda: zipped((f"{at}.parquet", parquet(7 * 10**6)) for at in range(3)),
        "limit of 20,000,000 requests",
    ),
    "distinct runs": (hashes, "distinct runs"),
    "values": (lambda: repeated(b"7,", 51 * 10**6, b'{"hash_ids":['), "limit of 50,000,000 values"),
    "broken records": (lambda: repeated(b"?\n", 10**6, LINE), "for --skip-bad"),
}


def check_refusal(arguments, message):
    code, printed, spent_s, peak_bytes = kvsim(*arguments, cpu_s=4 * REFUSAL_CPU_S)
    assert code == 2 and message in " ".join(printed.split()), printed
    assert spent_s < REFUSAL_CPU_S and peak_bytes < REFUSAL_BYTES


@pytest.mark.parametrize(("content", "message"), TRACES.values(), ids=TRACES)
def test_a_trace_past_a_limit(tmp_path, content, message):
    (tmp_path / "trace").write_bytes(content())
    check_refusal(["trace", "stats", tmp_path / "trace", "--skip-bad"], message)


RUNS = {
    "rows": (lambda: b'{"requests":[{"t":0,"in":9,"out":1}]}', 64, "a run may send"),
    "barriers": (lambda: wide_session(7_100), 1, "barriers between parallel requests"),
    "contexts": (lambda: wide_session(10_001), 1, "continue no earlier one"),
    "session-hours": (lambda: wide_session(1), 10_000, "session-hours"),
    "in flight": (lambda: repeated(LINE, 1_100_000), None, "requests in flight pass the limit"),
}


@pytest.mark.parametrize(("content", "concurrency", "message"), RUNS.values(), ids=RUNS)
def test_a_run_past_a_limit(tmp_path, content, concurrency, message):
    (path := tmp_path / "trace").write_bytes(content())
    load = {"concurrency": concurrency} if concurrency else {}
    driver = "sessions" if concurrency else "open-loop"
    check_refusal(
        run(PAGED, "workload.duration=86400", f"workload.driver={driver}", trace=path, **load), message
    )


def check_fits(arguments, most_bytes=ADDRESS_SPACE_BYTES):
    code, printed, _, peak_bytes = kvsim(*arguments)
    assert code == 0 and peak_bytes < most_bytes, printed


TOO_MANY_NODES = pytest.mark.xfail(reason="its radix trees need over 6 GB of address space", strict=True)


@pytest.mark.parametrize(
    ("preset", "ranks"),
    [
        (PAGED, 1),
        (RADIX, 1),
        (PAGED, limits.MAX_RANKS),
        pytest.param(RADIX, limits.MAX_RANKS, marks=TOO_MANY_NODES),
    ],
)
def test_the_most_sessions_and_workers_fit(preset, ranks):
    layout = (f"serving.workers={ranks // 4}", "serving.dp=4") if ranks > 1 else ()
    settings = *layout, "workload.duration=60", "workload.warmup=primers"
    check_fits(run(preset, *settings, concurrency=limits.MAX_CONCURRENCY))


def test_the_widest_session_fits(tmp_path):
    (path := tmp_path / "trace").write_bytes(wide_session(7_000))
    check_fits(run(PAGED, "workload.duration=300", trace=path, concurrency=1), REFUSAL_BYTES)


def test_the_most_seeds_fit():
    check_fits(run(PAGED, "workload.duration=60", concurrency=4, seeds=limits.MAX_SEEDS), REFUSAL_BYTES)


def test_the_longest_trace_is_read(tmp_path):
    (path := tmp_path / "trace").write_bytes(parquet(limits.MAX_TRACE_REQUESTS))
    check_fits(["trace", "convert", path, "--out", tmp_path / "trace.kvtrace"])


def test_half_of_it_is_replayed(tmp_path):
    """The trace and the run's rows are both in memory."""
    (path := tmp_path / "trace").write_bytes(parquet(limits.MAX_TRACE_REQUESTS // 2))
    check_fits(run(PAGED, "workload.driver=sequential", trace=path, concurrency=64))
