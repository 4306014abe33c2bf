"""A seeded stand-in for the AgentX corpus, generated from its published statistics.

One session is made in these steps:

    session_stats, sample   what is published: figures for each session, and a sample of real requests
    structure               who makes each request: the main agent, a subagent or a side call
    initial_lengths         rough prompt lengths, which `contexts` fits to the published ones
    timeline, pauses        when each request runs
    session                 joins those steps, and scales a session on request
    session_record          lists the session as a file would

`corpus` makes a trace of all sessions, and `synth` writes them as a file.
"""

import functools
import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from kvsim.workload.base import NoSettings, WorkloadGenerator

if TYPE_CHECKING:
    from kvsim.trace.trace import Trace


def stand_in(name: str, seed: int) -> "Trace":
    """A fresh draw, which takes seconds."""
    from kvsim.workload.agentx.corpus import CorpusSettings, compile_records, draw_records

    return compile_records(name, list(draw_records(CorpusSettings(seed, STAND_INS[name].max_context_tokens))))


@functools.lru_cache(maxsize=4)  # so that a notebook's next study finds the trace's replay tables made
def _cached_stand_in(name: str, seed: int) -> "Trace":
    from kvsim.trace.cache import cached

    return cached((name, seed, _source_digest()), lambda: stand_in(name, seed))


def _source_digest() -> str:
    """Changes whenever the generator or its tables do."""
    folder = Path(__file__).parent
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*.py"), *folder.glob("data/*.csv")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _variant(name: str, description: str, max_context_tokens: int | None) -> WorkloadGenerator[NoSettings]:
    return WorkloadGenerator(
        name,
        description,
        NoSettings,
        generate=lambda _settings, seed: _cached_stand_in(name, seed),
        kind="stand-in",
        max_context_tokens=max_context_tokens,
    )


AGENTX = _variant("agentx", "A seeded stand-in for the AgentX corpus of coding-agent sessions", None)
AGENTX_256K = _variant("agentx-256k", "The same for its variant with contexts of up to 256k tokens", 256_000)
STAND_INS = {each.name: each for each in (AGENTX, AGENTX_256K)}
