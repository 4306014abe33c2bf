"""Flags as the engines' own parsers take them: by a short name, or by any start that only one flag has.

flags/ holds the names that vLLM 0.19, 0.27 and 0.35 and SGLang 0.5.13 and 1.0 accept.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from kvsim.util.errors import InputError

SHORT_FLAGS = {
    "q": "quantization",
    "n": "nnodes",
    "r": "node-rank",
    "ep": "enable-expert-parallel",
    "sc": "speculative-config",
    "ac": "attention-config",
    "asc": "api-server-count",
    "cc": "compilation-config",
    "dpl": "data-parallel-size-local",
    "dpr": "data-parallel-start-rank",
    "dpa": "data-parallel-address",
    "dpp": "data-parallel-rpc-port",
}


@cache
def known_flags(engine: str) -> frozenset[str]:
    return frozenset((Path(__file__).parent / "flags" / f"{engine}.txt").read_text().split())


def dashed(flag: str) -> str:
    return flag.lower().replace("_", "-")


def spelled_out(engine: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    return {full_name(engine, name): value for name, value in flags.items()}


def full_name(engine: str, flag: str) -> str:
    name, dot, member = flag.partition(".")
    if engine == "vllm" and name in SHORT_FLAGS:
        return SHORT_FLAGS[name] + dot + member
    negation = "no-" if engine == "vllm" and dashed(name).startswith("no-") else ""
    start, known = dashed(name).removeprefix(negation), known_flags(engine)
    fitting = (
        [] if start in known or len(start) < 3 else sorted(each for each in known if each.startswith(start))
    )
    if len(fitting) > 1 and not all(each.startswith(fitting[0]) for each in fitting):
        raise InputError(f"--{name} is the start of {', '.join(fitting[:4])}; write the flag in full")
    # Where the longer ones came later, such as data-parallel-size-local, the script was written for the shortest.
    return negation + fitting[0] + dot + member if fitting else flag
