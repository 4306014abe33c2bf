"""The fixed-length workload: independent requests of set lengths, which share at most a prefix."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from kvsim.config.values import RequestLimit
from kvsim.spec import OfferedLoad
from kvsim.util.errors import InputError
from kvsim.util.fields import Count, Fraction, Whole
from kvsim.util.limits import MAX_REQUEST_TOKENS, MAX_TRACE_REQUESTS
from kvsim.workload.base import WorkloadGenerator

if TYPE_CHECKING:
    from kvsim.trace.trace import Trace

_TEN_FOR_EACH_CLIENT = RequestLimit(10, is_multiple=True)


@dataclass(frozen=True)
class FixedSettings:
    """[workload.fixed]: prompts of random tokens, as `vllm bench serve` and InferenceX send them."""

    input_tokens: Count = 1024
    """The nominal length of a prompt, its shared prefix included."""
    output_tokens: Count = 128
    """The nominal length of a reply."""
    length_ratio: Fraction = 1.0
    """Each length is uniform between this share of the nominal and the nominal."""
    requests: Annotated[RequestLimit, RequestLimit.parse] = _TEN_FOR_EACH_CLIENT
    """A number, or a multiple of the concurrency."""
    prefix_tokens: Whole = 0
    """Leading tokens that the requests of a group share."""
    prefix_groups: Count = 1
    """The number of groups, each with a prefix of its own."""


def _at_load(settings: FixedSettings, load: OfferedLoad) -> FixedSettings:
    count, concurrency = settings.requests.amount, load.concurrency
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
    return replace(settings, requests=RequestLimit(math.ceil(count), is_multiple=False))


def _check(settings: FixedSettings) -> None:
    for name in ("input_tokens", "output_tokens"):
        if getattr(settings, name) > MAX_REQUEST_TOKENS:
            raise InputError(f"workload.fixed.{name} is over the limit of {MAX_REQUEST_TOKENS:,}.")
    if settings.prefix_tokens > settings.input_tokens:
        raise InputError(
            f"workload.fixed.prefix_tokens is {settings.prefix_tokens:,}, and input_tokens only "
            f"{settings.input_tokens:,}. The prefix is a part of the input, so raise input_tokens."
        )
    if settings.requests.amount > MAX_TRACE_REQUESTS:
        raise InputError(f"workload.fixed.requests comes to over the limit of {MAX_TRACE_REQUESTS:,}.")


def _generate(settings: FixedSettings, seed: int) -> "Trace":
    import numpy as np

    from kvsim.trace.chains import IdRuns
    from kvsim.trace.columns import offsets_of
    from kvsim.trace.synthetic import synthetic_trace

    assert not settings.requests.is_multiple
    _check(settings)
    count, random = int(settings.requests.amount), np.random.default_rng(seed)
    inputs, outputs = (
        random.integers(max(1, int(nominal * settings.length_ratio)), nominal, count, endpoint=True)
        for nominal in (settings.input_tokens, settings.output_tokens)
    )
    # Groups are of equal size and come in random order: a cycle would be the worst case of an LRU cache.
    group = random.permutation(count) % settings.prefix_groups
    # Each prompt is a run of its group's ids, and then a run of its own.
    shared = np.minimum(inputs, settings.prefix_tokens)
    first_id = np.column_stack((group, settings.prefix_groups + np.arange(count))) * (
        settings.input_tokens + 1
    )
    length = np.column_stack((shared, inputs - shared))
    prompts = IdRuns(offsets_of((length > 0).sum(axis=1)), first_id[length > 0], length[length > 0])
    return synthetic_trace(f"{FIXED.name} {settings.input_tokens}/{settings.output_tokens}", prompts, outputs)


FIXED: WorkloadGenerator[FixedSettings] = WorkloadGenerator(
    "fixed",
    "Random prompts of set lengths, as `vllm bench serve` sends them; see [workload.fixed]",
    FixedSettings,
    _generate,
    at_load=_at_load,
    mean_prompt_tokens=lambda settings: max(
        round(settings.input_tokens * (1 + settings.length_ratio) / 2), 1
    ),
    unused_settings=lambda settings: (
        {} if settings.prefix_tokens else {"prefix_groups": "prefix_tokens is 0"}
    ),
    always_shown=("input_tokens", "output_tokens", "length_ratio", "requests"),
)
