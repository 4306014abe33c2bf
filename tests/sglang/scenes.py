"""Small SGLang deployments and request streams."""

import math

import numpy as np

from experiments.conformance import load_of
from kvsim.simulation.simulate import simulate
from kvsim.spec import (
    CacheGroup,
    Deployment,
    HostTier,
    Link,
    Parallelism,
    RadixOptions,
    Role,
    Router,
    StepCosts,
)

BLOCK = 64  # tokens for each hash id
COSTS = StepCosts(step_s=1e-3, prefill_token_s=1e-5, decode_request_s=1e-4)


def role(
    pages=4096, page=64, host=0, window=None, states=None, policy="write_through", link=math.inf, **rest
):
    """`window` is (tokens, pages, host pages), and `states` (slots, host slots). A token is one byte."""
    groups = [CacheGroup("full", page, page, pool_blocks=pages, host_blocks=host)]
    if window:
        cached = not rest.get("encoder_replay")
        sizes = {"pool_blocks": window[1], "host_blocks": window[2]}
        groups.append(CacheGroup("window", page, page, window_tokens=window[0], cached=cached, **sizes))
    if states:
        groups.append(CacheGroup("state", page, page, pool_blocks=states[0], host_blocks=states[1]))
    options = {name: rest.pop(name) for name in list(rest) if name in RadixOptions.__annotations__}
    defaults = {"costs": COSTS, "max_running": 64, "chunk_tokens": 4096, "router": Router("round-robin")}
    rest["parallelism"] = Parallelism(rest.pop("workers", 1), rest.pop("dp", 1))
    tier = HostTier(policy, Link(link)) if host else None
    return Role(RadixOptions(**options), tuple(groups), host=tier, **defaults | rest)


def deployment(serving, **rest):
    return Deployment(serving, max_context_tokens=2**20, **rest)


def line(session, tokens, output=1, at_ms=0):
    """A prompt that extends every shorter one of its session."""
    ids = [session * 10**5 + block for block in range(tokens // BLOCK)]
    return {"timestamp": at_ms, "input_length": tokens, "output_length": output, "hash_ids": ids}


def outcome(setup, lines, concurrent=False, jumps=True):
    setup = deployment(setup) if isinstance(setup, Role) else setup
    return simulate(setup, load_of(lines, BLOCK, concurrent), jumps=jumps)


def rows(setup, lines, concurrent=False):
    return np.sort(outcome(setup, lines, concurrent).rows, order="source")


def hits(setup, lines, concurrent=False):
    return rows(setup, lines, concurrent)[["gpu_hit_tokens", "host_hit_tokens"]].tolist()
