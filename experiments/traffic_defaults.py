"""Derives the defaults of the chat and rag workloads from Mooncake's traces, and sets chat beside its source.

    python -m experiments.traffic_defaults mooncake-conversation.jsonl mooncake-synthetic.jsonl

The traces are in FAST25-release/traces of kvcache-ai/Mooncake, and may be compressed with xz.
"""

import argparse
import json
import lzma
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import kvsim
from kvsim.trace.stats import trace_stats
from kvsim.workload.draws import Draws

BLOCK_TOKENS = 512
CAPACITIES_TOKENS = tuple(512_000 * 2**doublings for doublings in range(7))
_LEAST_DOCUMENT_BLOCKS = 5  # shorter prompts of the synthetic trace are ShareGPT's conversations
_CVS = np.arange(0.1, 4, 0.05)
_SAMPLE = 100_000

Request = dict[str, Any]


def read(path: Path) -> list[Request]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def conversations(requests: Sequence[Request]) -> list[list[Request]]:
    """The trace marks none. A request continues the one whose latest prompt it repeats, up to its last block.

    A prompt with no whole block beyond the system prompt can be told from no other, so nothing continues it.
    """
    found: list[list[Request]] = []
    by_last_whole_block: dict[int, list[Request]] = {}
    for request in requests:
        ids = request["hash_ids"]
        known = next((each for each in reversed(ids) if each in by_last_whole_block), None)
        if known is None:
            found.append(turns := [])
        else:
            turns = by_last_whole_block.pop(known)
        turns.append(request)
        if len(ids) > 2:
            by_last_whole_block[ids[-2]] = turns
    return found


def nearest_cv(values: Sequence[float], draw: Callable[[float], Any], percentiles: Sequence[int]) -> float:
    """That at which draws of the values' mean have the nearest percentiles."""
    wanted = np.percentile(values, percentiles) / np.mean(values)

    def distance(cv: float) -> float:
        drawn = draw(cv)
        return float(np.square(np.log(np.percentile(drawn, percentiles) / drawn.mean() / wanted)).sum())

    return round(float(min(_CVS, key=distance)), 2)


def lengths(name: str, values: Sequence[float]) -> dict[str, float]:
    cv = nearest_cv(values, lambda cv: np.random.default_rng(0).gamma(cv**-2, size=_SAMPLE), (50, 90))
    return {f"{name}_tokens": round(rounded(np.mean(values))), f"{name}_cv": cv}


def rounded(value: Any) -> float:
    """To three digits."""
    return float(f"{value:.3g}")


def chat_defaults(requests: Sequence[Request]) -> dict[str, float]:
    found = conversations(requests)
    later = np.array([len(turns) - 1 for turns in found])
    steps = [pair for turns in found for pair in pairwise(turns)]
    # A pause counts once for each block that waits through it, since the hit rate is a share of tokens.
    pauses_s = [
        (after["timestamp"] - before["timestamp"]) / 1000
        for before, after in steps
        for _ in before["hash_ids"]
    ]
    # A message counts once for each prompt that holds it, since those of long conversations are shorter.
    messages = [
        max(turns[at]["input_length"] - turns[at - 1]["input_length"] - turns[at - 1]["output_length"], 1)
        for turns in found
        for at in range(1, len(turns))
        for _ in turns[at:]
    ]
    assert len({request["hash_ids"][0] for request in requests}) == 1
    return {
        "turns": rounded(1 + later.mean()),
        "turns_cv": round(float(later.std() / later.mean()), 1),
        "think_time": rounded(np.mean(pauses_s)),
        "think_time_cv": nearest_cv(
            pauses_s, lambda cv: Draws(0).pauses_s("think", _SAMPLE, 1, cv), (10, 25, 50, 75, 90)
        ),
        "system_tokens": BLOCK_TOKENS,
        **lengths("first_message", [max(turns[0]["input_length"] - BLOCK_TOKENS, 1) for turns in found]),
        **lengths("message", messages),
        **lengths("output", [request["output_length"] for request in requests]),
        "sessions": rounded(len(found)),
    }


def zipf_exponent(counts: Sequence[int]) -> float:
    """The most likely, for counts from the greatest down."""
    ranks = np.log(np.arange(1, len(counts) + 1))

    def likelihood(skew: float) -> float:
        return float(-skew * (ranks @ counts) - sum(counts) * np.log(np.exp(-skew * ranks).sum()))

    return round(float(max(np.arange(0, 3, 0.01), key=likelihood)), 2)


def rag_defaults(requests: Sequence[Request]) -> dict[str, float]:
    """Requests that begin alike are on one document. Their lengths differ by their questions."""
    by_document = defaultdict(list)
    for request in requests:
        if len(request["hash_ids"]) >= _LEAST_DOCUMENT_BLOCKS:
            by_document[request["hash_ids"][0]].append(request)
    groups = sorted(by_document.values(), key=len, reverse=True)
    documents, questions = [], []
    for group in groups:
        prompts = [request["input_length"] for request in group]
        documents += [min(prompts)] * len(group)
        questions += [max(prompt - min(prompts), 1) for prompt in sorted(prompts)[1:]]
    return {
        "documents": len(groups),
        "popularity_skew": zipf_exponent([len(group) for group in groups]),
        **lengths("document", documents),
        **lengths("question", questions),
        **lengths("output", [request["output_length"] for group in groups for request in group]),
    }


def shape(trace: kvsim.Trace) -> dict[str, float]:
    """Lengths, and the hit rates of an LRU cache."""
    stats = trace_stats(trace)
    figures = {
        f"{p} {name}": stats[name][p] for name in ("input_tokens", "output_tokens") for p in ("p50", "p90")
    }
    curve = kvsim.curve(trace, capacity_blocks=[tokens // trace.block_size for tokens in CAPACITIES_TOKENS])
    hits = zip(CAPACITIES_TOKENS, curve["hit_rate"], strict=True)
    figures |= {f"hit rate at {tokens:,} tokens": hit for tokens, hit in hits}
    return figures | {"hit rate with no limit": curve["ceiling_hit_rate"][0]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("conversation", type=Path)
    parser.add_argument("synthetic", type=Path)
    paths = parser.parse_args()
    tables = {"chat": chat_defaults(read(paths.conversation)), "rag": rag_defaults(read(paths.synthetic))}
    for name, defaults in tables.items():
        print(f"[workload.{name}]", *(f"{key} = {value:g}" for key, value in defaults.items()), "", sep="\n")
    recorded, generated = shape(kvsim.load_trace(paths.conversation)), shape(kvsim.load_trace("chat"))
    print(f"{'':32}{'Mooncake':>10}{'chat':>10}")
    for name in recorded:
        form = ">10.1%" if "hit" in name else ">10,.0f"
        print(f"{name:32}{recorded[name]:{form}}{generated[name]:{form}}")


if __name__ == "__main__":
    main()
