"""Text that is planted all over a trace reaches nothing that kvsim prints or stores."""

import json
import zipfile

import pytest

from tests.trace.samples import records_of

SECRET = "xyzzy-plugh"
TEXT = f"the {SECRET} plan"
NAMES = {
    "id",
    "session_id",
    "sessionId",
    "agentId",
    "agent_id",
    "chat_id",
    "parent_session_id",
}  # which results show
ATTRIBUTE = {"key": "gen_ai.input.messages", "value": {"stringValue": TEXT}}


def planted(value):
    """Beside every field, under the keys that hold people's text."""
    if isinstance(value, list):
        is_attributes = any(isinstance(item, dict) and "key" in item for item in value)
        return [planted(item) for item in value] + [ATTRIBUTE] * is_attributes
    if not isinstance(value, dict):
        return value
    texts = dict.fromkeys(("content", "text", "prompt", "cwd", "instructions", "name", TEXT), TEXT)
    return {key: planted(item) for key, item in value.items()} | texts


def spoilt(value):
    """With text in place of every number."""
    if isinstance(value, dict):
        return {key: item if key in NAMES else spoilt(item) for key, item in value.items()}
    if isinstance(value, list):
        return [spoilt(item) for item in value]
    return TEXT if isinstance(value, int | float) or str(value).isdecimal() else value


def stored_bytes(folder):
    for path in (path for path in folder.rglob("*") if path.is_file()):
        yield path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from map(archive.read, archive.namelist())


def plant(examples, name, path):
    path.parent.mkdir(parents=True)
    if name == "requests.csv":
        header, *rows = (examples / name).read_text().splitlines()
        broken = ",".join([TEXT] * (header.count(",") + 2))
        lines = [f"{header},prompt", *(f"{row},{TEXT}" for row in rows), broken, f"{TEXT},{TEXT}"]
    else:
        source = examples / name
        records = [planted(each) for each in records_of(min(source.rglob("*.jsonl"), default=source))]
        lines = [*map(json.dumps, [*records, *map(spoilt, records)]), json.dumps(records[0])[:-9], TEXT]
    path.write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize(
    "name",
    ["claude-code", "requests.csv"]
    + [
        f"{each}.jsonl"
        for each in ("codex", "dynamo", "mooncake", "opentelemetry", "token-ids", "tracelab", "weka")
    ],
)
def test_no_text_is_printed_or_stored(cli, examples, tmp_path, trace_cache, name):
    logs, out = tmp_path / "logs", tmp_path / "out"
    plant(examples, name, logs / "-home-ann-merger" / ("t.csv" if name.endswith("csv") else "t.jsonl"))
    out.mkdir()
    refused = cli("trace", "stats", logs)
    assert refused.code == 2
    printed = [refused.err]
    commands = [("trace", "convert", logs, "--out", out / "t.kvtrace"), ("trace", "stats", logs, "--json")]
    if name in ("claude-code", "requests.csv"):
        run = (
            "minimax-m2.5-h100",
            "--trace",
            logs,
            "--concurrency",
            1,
            "--ensemble",
            0,
            "--set",
            "workload.duration=600",
        )
        commands += [("sweep", *run, "--out", out / "sweep"), ("run", *run, "--requests", out / "rows.csv")]
    for command in commands:
        ran = cli(*command, "--skip-bad")
        assert ran.code == 0, ran.err
        printed += (ran.out, ran.err)
    kept = [*stored_bytes(out), *stored_bytes(trace_cache)]
    assert len(kept) > 10 and "dropped" in "".join(printed)
    assert SECRET not in "".join(printed)
    assert not any(word in data for data in kept for word in (SECRET.encode(), b"ann-merger"))
