"""The load generators of the published experiments, and the figures that they report."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

import kvsim

STAGE_S = 3_000  # long enough for any stage to drain before the next
_IDS_FOR_A_TEXT = 2**16


@dataclass(frozen=True)
class Request:
    """Its prompt is the start of each text in turn, by the text's number and the tokens taken from it."""

    texts: Sequence[tuple[int, int]]
    output_tokens: int = 1
    stage: int = 0

    def hash_ids(self, block_tokens: int) -> np.ndarray:
        runs = [text * _IDS_FOR_A_TEXT + np.arange(-(-tokens // block_tokens)) for text, tokens in self.texts]
        return np.concatenate(runs)


def play(
    scenario: Mapping[str, Any], requests: Iterable[Request], in_flight: int | None = None
) -> pl.DataFrame:
    """A row for each request, in order. They are sent `in_flight` at a time, or else each stage at once."""
    requests = list(requests)
    block_tokens = int(np.gcd.reduce([512, *{tokens for each in requests for _, tokens in each.texts}]))
    table = pl.DataFrame(
        {
            "timestamp": [1e3 * each.stage * STAGE_S for each in requests],
            "input_length": [sum(tokens for _, tokens in each.texts) for each in requests],
            "output_length": [each.output_tokens for each in requests],
            "hash_ids": [each.hash_ids(block_tokens) for each in requests],
        }
    )
    result = kvsim.run(
        {**scenario, "workload.driver": "sequential" if in_flight else "open-loop"},
        trace=table,
        block_size=block_tokens,
        concurrency=in_flight,
    )
    if len(result.requests) != len(requests):
        raise RuntimeError(f"only {len(result.requests)} of {len(requests)} requests finished")
    return result.requests.sort("trace_index").with_columns(
        stage=pl.Series([each.stage for each in requests]), end_s=pl.col("sent_s") + pl.col("latency_s")
    )


def figures(rows: pl.DataFrame) -> dict[str, float]:
    """By the names that measured.csv has for them."""
    prompt, seconds = pl.col("prompt_tokens").sum(), pl.col("end_s").max() - pl.col("sent_s").min()
    return rows.select(
        duration=seconds,
        throughput=(prompt + pl.col("output_tokens").sum()) / seconds,
        input_throughput=prompt / seconds,
        mean_ttft=pl.col("ttft_s").mean(),
        mean_latency=pl.col("latency_s").mean(),
        hit_rate=100 * (pl.col("gpu_hit_tokens") + pl.col("host_hit_tokens")).sum() / prompt,
    ).row(0, named=True)


def at_rate(scenario: Mapping[str, Any], rate: float) -> dict[str, float]:
    """The figures of a scenario that describes its own load."""
    requests = kvsim.run(scenario, rate=rate, ensemble=0).requests
    return figures(requests.with_columns(end_s=pl.col("sent_s") + pl.col("latency_s")))


def flush(tokens: int, stage: int = 0) -> list[Request]:
    """Prompts that push all else off the GPU. They stand for a GPU cache that is switched off."""
    each = 32_000
    return [Request([(10**6 + at, each)], stage=stage) for at in range(tokens // each + 1)]


def shared_prefixes(
    groups: int, questions: int, prefix_tokens: int, count: int
) -> list[list[tuple[int, int]]]:
    """inference-perf's prompts: each group's prefix with each of its questions, shuffled once and then cycled."""
    order = np.resize(np.random.default_rng(0).permutation(groups * questions), count).tolist()
    return [[(prompt % groups, prefix_tokens), (groups + prompt, 256)] for prompt in order]


def rounds(
    clients: int, count: int, tokens: int, output_tokens: int, seed: int, barrier: bool
) -> list[Request]:
    """SGLang's bench_multiturn.py: each client's prompt grows by `tokens` a round, and a random one goes next."""
    random = np.random.default_rng(seed)
    if barrier:
        order = [client for _ in range(count) for client in random.permutation(clients).tolist()]
    else:
        order, left = [], dict.fromkeys(range(clients), count)
        while unfinished := [client for client, turns in left.items() if turns]:
            idle = [client for client in unfinished if client not in order[-3:]]  # three others are in flight
            order.append(int(random.choice(idle or unfinished)))
            left[order[-1]] -= 1
    played, requests = dict.fromkeys(range(clients), 0), []
    for client in order:
        played[client] += 1
        requests.append(Request([(client, played[client] * tokens)], output_tokens))
    return requests
