"""Generate the streams that the real schedulers are run on: agents whose prompts grow, arriving in open loop.

python -m experiments.real_engines.streams FOLDER
"""

import json
import lzma
import random
import sys
from itertools import count
from pathlib import Path

BLOCK = 16
REQUESTS = 100
SESSIONS = 8


def stream(seed: int, longest_output: int, mean_gap_ms: float) -> list[dict[str, object]]:
    draw, ids = random.Random(seed), count(1)
    system = [next(ids) for _ in range(4)]
    sessions: list[list[int]] = [[] for _ in range(SESSIONS)]
    lines, now_ms = [], 0
    for _ in range(REQUESTS):
        now_ms += 1 + int(draw.expovariate(1 / mean_gap_ms))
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


if __name__ == "__main__":
    for name, lines in {"short": stream(1, 40, 130), "long": stream(2, 300, 330)}.items():
        text = "".join(json.dumps(line) + "\n" for line in lines)
        (Path(sys.argv[1]) / f"{name}.jsonl.xz").write_bytes(lzma.compress(text.encode()))
