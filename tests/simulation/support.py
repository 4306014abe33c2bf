"""Small deployments and streams, written by hand."""

from itertools import count

import numpy as np

from experiments.conformance import load_of
from kvsim.simulation.simulate import simulate
from kvsim.spec import (
    CacheGroup,
    Deployment,
    HostTier,
    Link,
    PagedOptions,
    Parallelism,
    Role,
    StepCosts,
    Tier,
)

BLOCK = 16  # tokens for each hash id
BLOCK_BYTES = 1000
LINK = Link(bytes_per_s=1e7, latency_s=1e-3)
COSTS = StepCosts(step_s=0.01, prefill_token_s=1e-4, decode_request_s=1e-4, front_end_s=1e-3)
FULL = CacheGroup("full", BLOCK, BLOCK_BYTES, store_bytes=BLOCK_BYTES)
CAUSES = ("new_misses", "rounding_misses", "checkpoint_misses", "other_rank_misses", "evicted_misses")

_unused_ids = count(1)


def fresh(blocks):
    """Hash ids that no other prompt has."""
    return [next(_unused_ids) for _ in range(blocks)]


def line(hash_ids, tail=1, output=1, at_ms=0):
    return {
        "timestamp": at_ms,
        "input_length": len(hash_ids) * BLOCK + tail,
        "output_length": output,
        "hash_ids": hash_ids,
    }


def role(pool_blocks, options=None, workers=1, dp=1, tp=1, **settings):
    settings["parallelism"] = Parallelism(workers, dp, tp)
    defaults = {"groups": (FULL,), "costs": COSTS, "max_running": 256, "chunk_tokens": 512}
    return Role(PagedOptions(pool_blocks, **options or {}), **defaults | settings)


def deployment(serving, **settings):
    return Deployment(serving, **{"max_context_tokens": 2**20} | settings)


def with_tier(tier, pool_blocks, tier_blocks, options=None, **settings):
    """One rank, with an eager or a lazy tier, a store, or none."""
    if tier == "store":
        store = Tier("cluster", tier_blocks * BLOCK_BYTES, LINK)
        return deployment(role(pool_blocks, options, uses_store=True), tiers=(store,), **settings)
    host = HostTier(tier, LINK, tier_blocks) if tier and tier_blocks else None
    return deployment(role(pool_blocks, options, host=host), **settings)


def serve(deployment, lines, concurrent=False, conversations=None, **options):
    """The core's rows for a stream, in the stream's order. By default each line is its own conversation."""
    load = load_of(lines, BLOCK, concurrent)
    if conversations is not None:
        load.members()["driver_prompts"].array["stream"] = conversations
    outcome = simulate(deployment, load, **options)
    return np.sort(outcome.rows, order="source")
