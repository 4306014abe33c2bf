"""The fixed-length workload: independent requests of set lengths, which share at most a prefix."""

import math

import numpy as np

from kvsim.config.workload import FIXED, FixedSettings
from kvsim.trace.chains import IdRuns, build_chains, offsets_of
from kvsim.trace.trace import SYNTHETIC_FORMAT, Origin, Requests, Trace, assemble_trace
from kvsim.util.errors import InputError
from kvsim.util.limits import MAX_REQUEST_TOKENS, MAX_TRACE_REQUESTS
from kvsim_kernels.jit import Ints


def generate(settings: FixedSettings, seed: int, concurrency: int | None = None) -> Trace:
    """`concurrency` is what a multiple in `settings.requests` multiplies. A block of the trace is one token."""
    _check(settings)
    count, random = _count(settings, concurrency), np.random.default_rng(seed)
    inputs, outputs = (
        random.integers(max(1, int(nominal * settings.length_ratio)), nominal, count, endpoint=True)
        for nominal in (settings.input_tokens, settings.output_tokens)
    )
    # Groups are of equal size and come in random order: a cycle would be the worst case of an LRU cache.
    group = random.permutation(count) % settings.prefix_groups
    zeros = np.zeros(count, np.int64)
    requests = Requests(
        start_s=np.zeros(count),
        api_time_s=np.zeros(count),
        input_tokens=inputs,
        output_tokens=outputs,
        listed_blocks=inputs,
        model=zeros,
        outer=np.arange(count),
        group=zeros - 1,
    )
    chains = build_chains(_token_ids(settings, inputs, group), zeros, inputs, 1)
    origin = Origin(SYNTHETIC_FORMAT, np.empty(0), zeros[:0])
    return assemble_trace(_name(settings), 1, requests, chains, global_ids=True, origin=origin)


def _check(settings: FixedSettings) -> None:
    for name in ("input_tokens", "output_tokens"):
        if getattr(settings, name) > MAX_REQUEST_TOKENS:
            raise InputError(f"workload.fixed.{name} is over the limit of {MAX_REQUEST_TOKENS:,}.")
    if settings.prefix_tokens > settings.input_tokens:
        raise InputError(
            f"workload.fixed.prefix_tokens is {settings.prefix_tokens:,}, and input_tokens only "
            f"{settings.input_tokens:,}. The prefix is a part of the input, so raise input_tokens."
        )


def _count(settings: FixedSettings, concurrency: int | None) -> int:
    count = settings.requests.amount
    if settings.requests.is_multiple:
        if concurrency is None:
            raise InputError(
                'trace = "fixed" needs a number of clients. Give --concurrency, '
                "or a number of workload.fixed.requests to send all at once."
            )
        count *= concurrency
    if concurrency and math.ceil(count) < concurrency:
        raise InputError(
            f"workload.fixed.requests is {settings.requests.as_plain()}, too few to keep {concurrency:,} in flight. "
            'Give more, or a multiple of the concurrency such as "10x".'
        )
    if count > MAX_TRACE_REQUESTS:
        raise InputError(f"workload.fixed.requests comes to over the limit of {MAX_TRACE_REQUESTS:,}.")
    return math.ceil(count)


def _token_ids(settings: FixedSettings, inputs: Ints, group: Ints) -> IdRuns:
    """Each prompt is a run of its group's ids, and then a run of its own."""
    shared = np.minimum(inputs, settings.prefix_tokens)
    own = settings.prefix_groups + np.arange(len(inputs))
    first_id = np.column_stack((group, own)) * (settings.input_tokens + 1)
    length = np.column_stack((shared, inputs - shared))
    return IdRuns(offsets_of((length > 0).sum(axis=1)), first_id[length > 0], length[length > 0])


def _name(settings: FixedSettings) -> str:
    return f"{FIXED} {settings.input_tokens}/{settings.output_tokens}"
