"""What both drivers share: a case's requests, the clock that they are served by, and the file that results."""

import csv
import json
import lzma
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

HEADER = "request,input_length,gpu_hit_tokens,cpu_hit_tokens,first_token_ms,finish_ms,preemptions\n"
VOCABULARY = 2**15  # the lower half stands for hash ids, and each request has two tokens of the upper half


@dataclass
class Request:
    number: int
    sent_ms: float
    prompt: list[int]
    output: int
    hits: tuple[int, ...] | None = None  # on the GPU, below it, and with a disk its part of those
    first_token_ms: float | None = None
    finish_ms: float | None = None
    preemptions: int = 0

    @property
    def reply_token(self) -> int:
        return VOCABULARY // 2 + 2 * self.number + 1


class Recording:
    def __init__(self, folder: Path, cells: dict[str, str]) -> None:
        self.cells, self.path, self.now_ms = cells, folder / cells["file"], 0.0
        with lzma.open(folder / cells["stream"]) as file:
            lines = [json.loads(line) for line in file][: self.count("first_n") or None]
        self.requests = []
        for number, line in enumerate(lines):
            tokens = [each for each in line["hash_ids"] for _ in range(self.count("trace_block"))]
            tokens += [VOCABULARY // 2 + 2 * number] * (line["input_length"] - len(tokens))
            prompt = tokens[: line["input_length"]]
            self.requests.append(Request(number, line["timestamp"], prompt, line["output_length"]))
        self.unsent = deque(self.requests)

    def number(self, column: str) -> float:
        return float(self.cells.get(column) or 0)

    def count(self, column: str) -> int:
        return int(self.number(column))

    @property
    def is_done(self) -> bool:
        return all(request.finish_ms is not None for request in self.requests)

    def arrivals(self) -> Iterator[Request]:
        while self.unsent and self.unsent[0].sent_ms <= self.now_ms:
            yield self.unsent.popleft()

    def step_ms(self, prefill_tokens: int, decodes: int) -> float:
        fixed, token, request = (self.number(f"step_{part}_ms") for part in "abc")
        return fixed + token * prefill_tokens + request * decodes

    def idle(self) -> None:
        if not self.unsent:
            raise RuntimeError(f"the engine is stuck at {self.now_ms} ms")
        self.now_ms = max(self.now_ms, float(self.unsent[0].sent_ms))

    def write(self) -> None:
        rows = (
            (r.number, len(r.prompt), *(r.hits or ()), r.first_token_ms, r.finish_ms, r.preemptions)
            for r in self.requests
        )
        self.path.parent.mkdir(exist_ok=True)
        header = HEADER.replace("first", "disk_hit_tokens,first") if self.count("disk_blocks") else HEADER
        self.path.write_text(header + "".join(",".join(map(str, row)) + "\n" for row in rows))


def recordings(folder: Path, engine: str, version: str) -> list[Recording]:
    with open(folder / "cases.csv", newline="") as file:
        own = [row for row in csv.DictReader(file) if (row["engine"], row["version"]) == (engine, version)]
    return [Recording(folder, row) for row in own]
