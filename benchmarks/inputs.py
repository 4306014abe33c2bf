"""Builds the benchmarks' two inputs from the first 100 sessions of kv-cache-tester.

python benchmarks/inputs.py kv-cache-tester.tar.xz OUT_DIR
"""

import argparse
import json
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

FLAT100_SHA256 = "2374746666970a9aed5a1215d12c9568f559c64cdb7320f87df8c46226a2bb01"
_SESSIONS = 100
_BLOCK_TOKENS = 64


def first_sessions(archive: Path) -> dict[str, bytes]:
    """The text of the first sessions by file name."""
    texts: dict[str, bytes] = {}
    with tarfile.open(archive, "r|*") as members:
        for member in members:
            name = PurePosixPath(member.name).name
            is_early = len(texts) < _SESSIONS or name < max(texts)
            if name.endswith(".json") and is_early and (file := members.extractfile(member)):
                texts[name] = file.read()
                if len(texts) > _SESSIONS:
                    del texts[max(texts)]
    return dict(sorted(texts.items()))


def build_weka100(sessions: dict[str, bytes], folder: Path) -> Path:
    """The sessions as they are, except that `models` also names their subagents' models."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in sessions.items():
        session = json.loads(text)
        session["models"] = sorted({request["model"] for _, request in _requests(session)})
        (folder / name).write_text(_compact(session))
    return folder


def build_flat100(sessions: dict[str, bytes], path: Path) -> Path:
    """One Mooncake-style file in time order. Every session starts at 0, and no two share a block."""
    requests = []
    for text in sessions.values():
        listed = [pair for pair in _requests(json.loads(text)) if pair[1]["hash_ids"]]
        new_ids = np.zeros(max(max(request["hash_ids"]) for _, request in listed) + 1, np.int64)
        requests += [
            (round(start_s * 1000), max(1, request["out"]), np.array(request["hash_ids"]), new_ids)
            for start_s, request in listed
        ]
    requests.sort(key=lambda request: request[0])

    used = 0
    with path.open("w", newline="\n") as file:
        for timestamp, output_tokens, ids, new_ids in requests:
            unseen = ids[new_ids[ids] == 0]
            new_ids[unseen] = used + 1 + np.arange(len(unseen))
            used += len(unseen)
            row = {
                "timestamp": timestamp,
                "input_length": _BLOCK_TOKENS * len(ids),
                "output_length": output_tokens,
                "block_size": _BLOCK_TOKENS,
                "hash_ids": new_ids[ids].tolist(),
            }
            file.write(_compact(row) + "\n")
    return path


def _requests(session: dict[str, Any]) -> Iterator[tuple[float, dict[str, Any]]]:
    """Each request with its start. In this corpus, times inside a group count from the group's."""
    for entry in session["requests"]:
        if entry["type"] == "subagent":
            yield from ((entry["t"] + request["t"], request) for request in entry["requests"])
        else:
            yield entry["t"], entry


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Build weka100/ and flat100.jsonl.")
    parser.add_argument("archive", type=Path, help="a tar of kv-cache-tester's traces")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    texts = first_sessions(arguments.archive)
    print(build_weka100(texts, arguments.out / "weka100"))
    print(build_flat100(texts, arguments.out / "flat100.jsonl"))
