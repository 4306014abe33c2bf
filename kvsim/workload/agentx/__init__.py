"""A seeded stand-in for the AgentX corpus, generated from its published statistics."""

import hashlib
from pathlib import Path

from kvsim.trace.trace import Trace

# The most input and output tokens that one request of each variant has.
STAND_INS = {"agentx": None, "agentx-256k": 256_000}
CORPUS_SESSIONS = 393


def stand_in(name: str, seed: int) -> Trace:
    from kvsim.workload.agentx.corpus import Recipe, compile_listings, draw_listings

    return compile_listings(name, list(draw_listings(Recipe(seed, STAND_INS[name]))))


def source_digest() -> str:
    """Changes whenever the generator or its tables do."""
    folder = Path(__file__).parent
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*.py"), *folder.glob("data/*.csv")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
