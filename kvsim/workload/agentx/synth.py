"""Writes the stand-in as WEKA JSONL."""

import gzip
import json
import lzma
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np

from kvsim.trace.trace import STAND_IN_MODEL
from kvsim.util.errors import InputError
from kvsim.util.files import atomic_path
from kvsim.workload.agentx.session_record import SessionRecord, agent_id
from kvsim.workload.agentx.session_stats import BLOCK_TOKENS
from kvsim_kernels.jit import Ints

# Hash ids repeat so much that the quickest levels lose little.
_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".jsonl": partial(open, mode="wb"),
    ".gz": partial(gzip.open, mode="wb", compresslevel=1),
    ".xz": partial(lzma.open, mode="wb", preset=0),
}


def write_weka(path: os.PathLike[str], records: Iterable[SessionRecord]) -> None:
    """One line for each session. No more than one request's text is ever in memory."""
    suffix = Path(path).suffix.lower()
    if suffix not in _OPENERS:
        raise InputError(f"{os.fspath(path)}: give a name that ends in .jsonl, .jsonl.gz or .jsonl.xz")
    with atomic_path(path) as unfinished, _OPENERS[suffix](unfinished) as file:
        for record in records:
            _write_session(file, record)


def _write_session(file: IO[bytes], record: SessionRecord) -> None:
    group, role = record.requests["group"], record.requests["role"]
    requests = _request_texts(record)
    file.write(_opened(id=record.id, models=_models(role), block_size=BLOCK_TOKENS, hash_id_scope="local"))
    for place, entry in groupby(range(len(group)), record.outer.__getitem__):
        rows = list(entry)
        file.write(b"," if place else b"")
        if (index := int(group[rows[0]])) < 0:
            file.write(next(requests))
            continue
        file.write(
            _opened(
                t=float(record.group_start_s[index]),
                type="subagent",
                agent_id=agent_id(index),
                subagent_type="Subagent",
                duration_ms=int(record.group_duration_ms[index]),
                total_tokens=None,
                tool_use_count=None,
                status="completed",
                models=_models(role[rows]),
            )
        )
        file.writelines((b"," if row != rows[0] else b"") + next(requests) for row in rows)
        file.write(b"]}")
    file.write(b"]}\n")


def _opened(**fields: object) -> bytes:
    """An object with these fields, up to the opening of its list of requests."""
    return json.dumps({**fields, "requests": []}, separators=(",", ":")).encode().removesuffix(b"]}")


def _models(roles: Iterable[int]) -> list[str]:
    return [f"{STAND_IN_MODEL}-{role}" for role in sorted(set(roles))]


def _request_texts(record: SessionRecord) -> Iterator[bytes]:
    # Every run of ids is a slice of one text that counts up, so each id is formatted only once.
    first_id, stop_id = record.ids.first_id, record.ids.first_id + record.ids.length
    counting = memoryview(",".join(map(str, range(stop_id.max()))).encode())
    slices = zip(_offsets(first_id).tolist(), (_offsets(stop_id) - 1).tolist(), strict=True)
    runs = [counting[start:stop] for start, stop in slices]
    columns = record.requests[["start_s", "role", "blocks", "output_tokens", "api_time_s"]].tolist()
    for (start_s, role, blocks, output_tokens, api_time_s), (first, stop) in zip(
        columns, pairwise(record.ids.first_run), strict=True
    ):
        head = (
            f'{{"t":{start_s},"type":"n","model":"{STAND_IN_MODEL}-{role}","in":{blocks * BLOCK_TOKENS},'
            f'"out":{output_tokens},"api_time":{api_time_s},"hash_ids":['
        )
        yield head.encode() + b",".join(runs[first:stop]) + b"]}"


def _offsets(ids: Ints) -> Ints:
    """Where each id starts in `0,1,2,...`: each before it has a comma, a digit, and maybe more digits."""
    return 2 * ids + sum(np.maximum(ids - 10**power, 0) for power in range(1, 10))
