"""However an ordinary tool stored a trace, it is the same trace."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import tarfile
import zipfile

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from kvsim import InputError
from tests.trace.samples import JSONL_EXAMPLES, records_of, row


def each_record(write_one):
    return lambda text: "".join(write_one(json.loads(line)) for line in text.splitlines())


def rewritten(change):
    def walk(value):
        if isinstance(value, dict):
            return change({key: walk(item) for key, item in value.items()})
        return [walk(item) for item in value] if isinstance(value, list) else value

    return each_record(lambda record: json.dumps(walk(record)) + "\n")


def in_halves(pack):
    return lambda text: pack(text.encode()[:99]) + pack(text.encode()[99:])


def tar_of(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def zip_of(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def table_of(records):
    """Hashes do not fit the signed integers that Arrow would infer, so they lose a bit."""
    text = re.sub(r"(?<![\d\"])\d{18,}", lambda found: str(int(found[0]) >> 1), json.dumps(records))
    return pa.Table.from_struct_array(pa.array(json.loads(text)))


def parquet_of(text):
    buffer = io.BytesIO()
    pq.write_table(table_of([json.loads(line) for line in text.splitlines()]), buffer, row_group_size=2)
    return buffer.getvalue()


PACKED = {
    "gzip": in_halves(gzip.compress),
    "xz": in_halves(lzma.compress),
    "bzip2": in_halves(bz2.compress),
    "zstd": in_halves(zstandard.compress),
    "tar": lambda text: tar_of({"a/t.jsonl": text.encode()}),
    "tar.gz": lambda text: tar_of({"./t.jsonl.xz": lzma.compress(text.encode())}, "w:gz"),
    "zip": lambda text: zip_of({"t.json": text, "__MACOSX/._t.json": "\0"}),
    "parquet": parquet_of,
}
VARIANTS = PACKED | {
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")
    },
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\t\n\n"),
    "no last line feed": str.rstrip,
    "files with marks, joined": each_record(lambda record: f"\ufeff{json.dumps(record)}\n"),
    "compact": each_record(lambda record: json.dumps(record, separators=(",", ":")) + "\n"),
    "pretty": each_record(lambda record: json.dumps(record, indent=2) + "\n"),
    "one list": lambda text: json.dumps([json.loads(line) for line in text.splitlines()], indent=1),
    "key order": rewritten(lambda item: dict(reversed(item.items()))),
    "unknown fields": rewritten(lambda item: {"note": {"in": 'a "b" ]} \\ 東京', "t": [None]}, **item}),
    "floats": lambda text: re.sub(r"(?<=[ \[])(\d{1,13})(?=[,\]}])", r"\1.0", text),
    "quoted numbers": rewritten(
        lambda item: {k: str(v) if type(v) in (int, float) else v for k, v in item.items()}
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_same_trace(examples, load, variant):
    for name in JSONL_EXAMPLES:
        path = examples / f"{name}.jsonl"
        assert load(VARIANTS[variant](path.read_text())).fingerprint == load(path).fingerprint, name


@pytest.mark.parametrize("variant", PACKED)
@pytest.mark.parametrize("share", [0.1, 0.7, 0.99])
def test_a_truncated_container_is_refused(examples, load, variant, share):
    packed = PACKED[variant]((examples / "weka.jsonl").read_text())
    size = len(packed.rstrip(b"\0")) + 512 * (variant == "tar")
    for skip_bad in (False, True):
        with pytest.raises(InputError, match=r"trace\.jsonl.*(truncated|damaged)"):
            load(packed[: int(size * share)], skip_bad=skip_bad)


def test_folders_and_archives_go_by_file_name(examples, load, write):
    path = examples / "weka.jsonl"
    files = {
        f"all/{name}.json": json.dumps(record).encode()
        for name, record in zip("abc", records_of(path), strict=True)
    }
    files = {"all/README.md": b"# Notes", "all/.hidden.json": b"?", **dict(reversed(files.items()))}
    folder = [write(content, name) for name, content in files.items()][-1].parent
    assert {load(source).fingerprint for source in (folder, tar_of(files), zip_of(files))} == {
        load(path).fingerprint
    }


def test_small_chunks_and_batches_change_nothing(examples, load, monkeypatch, write):
    paths = [examples / f"{name}.jsonl" for name in JSONL_EXAMPLES]
    whole = [load(path).fingerprint for path in paths]
    monkeypatch.setattr("kvsim.trace.io.streams.CHUNK_BYTES", 33)
    monkeypatch.setattr("kvsim.trace.io.json.BATCH_SIZE", 1)
    assert [load(path.read_text().encode("utf-16")).fingerprint for path in paths] == whole


@pytest.mark.parametrize("name", JSONL_EXAMPLES)
def test_tables(examples, load, name):
    path = examples / f"{name}.jsonl"
    table = table_of(records_of(path))
    tables = table, pl.from_arrow(table), pa.concat_tables([table[:1], table[1:]])
    assert {load(table).fingerprint for table in tables} == {load(path).fingerprint}


@pytest.mark.parametrize("ids", [[0, 1], [-7, 10**18 - 1], [10**18, 2**64 - 1], [-(2**63), 2**200]])
def test_an_id_is_the_same_in_quotes(load, ids):
    bare = load([row(128, ids), row(128, ids)], block_size=64)
    mixed = load([row(128, ids), row(128, [str(each) for each in ids])], block_size=64)
    assert mixed.fingerprint == bare.fingerprint


def test_table_types(load):
    rows = [
        row(128, [2**64 - 1, 2**63], session_id="a"),
        row(128, [2**64 - 1, 5], session_id="a", timestamp=1500),
    ]
    types = {"hash_ids": pl.List(pl.UInt64), "session_id": pl.Categorical, "input_length": pl.Float32}
    table = pl.DataFrame(rows, schema_overrides=types)
    tables = [
        table,
        table.with_columns(pl.col("hash_ids").cast(pl.List(pl.String))),
        table.with_columns(pl.col("hash_ids").cast(pl.Array(pl.UInt64, 2))),
        table.with_columns((pl.col("timestamp") + 1780000000000).cast(pl.Datetime("ms", "UTC"))),
    ]
    assert {load(table, block_size=64).fingerprint for table in tables} == {
        load(rows, block_size=64).fingerprint
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("escaped", [False, True])
def test_names(load, encoding, escaped):
    name = 'café "1" \\' if encoding == "cp1252" else 'café "東京" \\ 😀'
    lines = [json.dumps(row(session_id=name), ensure_ascii=ascii_only) for ascii_only in (escaped, False)]
    assert load("\n".join(lines).encode(encoding), block_size=64)._sessions.id == (name,)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="pipes have no path here")
def test_a_pipe(examples, load):
    path = examples / "weka.jsonl"
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(path.read_bytes())
        assert load(type(path)(f"/dev/fd/{reader}")).fingerprint == load(path).fingerprint
