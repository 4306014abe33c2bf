"""Generate the streams that the real schedulers are run on: agents whose prompts grow, arriving in open loop.

python -m experiments.real_engines.streams FOLDER NAME...
"""

import json
import lzma
import random
import sys
from itertools import count
from pathlib import Path
from typing import Any

BLOCK = 16
REQUESTS = 100
SESSIONS = 8


def stream(
    seed: int, longest_output: int, mean_gap_ms: float, least_gap_ms: int = 1
) -> list[dict[str, object]]:
    draw, ids = random.Random(seed), count(1)
    system = [next(ids) for _ in range(4)]
    sessions: list[list[int]] = [[] for _ in range(SESSIONS)]
    lines, now_ms = [], 0
    for _ in range(REQUESTS):
        now_ms += least_gap_ms + int(draw.expovariate(1 / mean_gap_ms))
        blocks = draw.choice(sessions)
        if not blocks or len(blocks) > 100:
            blocks[:] = system + [next(ids) for _ in range(draw.randint(10, 50))]
        elif draw.random() < 0.15:
            del blocks[-draw.randint(1, 8) :]
        blocks += [next(ids) for _ in range(draw.randint(1, 10))]
        lines.append(
            {
                "timestamp": now_ms,
                "input_length": len(blocks) * BLOCK + draw.randrange(BLOCK),
                "output_length": 1 + int(longest_output * draw.random() ** 3),
                "hash_ids": list(blocks),
            }
        )
    return lines


def with_repeats(lines: list[Any], seed: int) -> list[Any]:
    """Some prompts end on a multiple of 64 tokens, and some are an earlier one again, so that all of one can hit."""
    draw = random.Random(seed)
    for at, line in enumerate(lines):
        if at > 12 and draw.random() < 0.2:
            line["hash_ids"] = lines[at - draw.randint(1, 12)]["hash_ids"]
            line["input_length"] = len(line["hash_ids"]) * BLOCK
        if draw.random() < 0.3:
            line["hash_ids"] = line["hash_ids"][: len(line["hash_ids"]) // 4 * 4]
            line["input_length"] = len(line["hash_ids"]) * BLOCK
    return lines


STREAMS = {
    "short": stream(1, 40, 130),
    "long": stream(2, 300, 330),
    # The next two leave each request the time to end before the next, and the last makes them queue.
    "apart": stream(3, 8, 100, 450),
    "repeats": with_repeats(stream(4, 8, 100, 450), 4),
    "busy": with_repeats(stream(5, 40, 110), 5),
}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        text = "".join(json.dumps(line) + "\n" for line in STREAMS[name])
        (Path(sys.argv[1]) / f"{name}.jsonl.xz").write_bytes(lzma.compress(text.encode()))
