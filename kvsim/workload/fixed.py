"""The fixed-length workload: independent requests of set lengths, which share at most a prefix."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from kvsim.config.values import RequestLimit
from kvsim.spec import LoadSpec, OfferedLoad
from kvsim.util.errors import InputError
from kvsim.util.fields import Count, Fraction, Whole
from kvsim.util.limits import MAX_REQUEST_TOKENS, MAX_TRACE_REQUESTS
from kvsim.workload.base import MAX_WARMUP_REQUESTS, WorkloadGenerator, requests_at_rate

if TYPE_CHECKING:
    from kvsim.trace.trace import Trace

_TEN_FOR_EACH_CLIENT = RequestLimit(10, is_multiple=True)
_WARMUP_REQUESTS_FOR_A_GROUP = 4  # after which 98% of the groups have come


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
    """A number, or a multiple of the concurrency. At a rate, a number is sent with no lead-in, as benchmarks do.

    Default: `10x`; at a rate, as many as the lead-in and the window take
    """
    prefix_tokens: Whole = 0
    """Leading tokens that the requests of a group share."""
    prefix_groups: Count = 1
    """The number of groups, each with a prefix of its own."""
    prompts_per_group: Count | None = None
    """The different prompts of a group. All groups' prompts are shuffled once, and then sent in a cycle.

    Default: no prompt comes twice
    """


def _load_fields(settings: FixedSettings, load: OfferedLoad) -> dict[str, Any]:
    fields = {"overflow": "reject"}  # lengths that the user has stated are never changed
    if not load.rate:
        return fields
    if not settings.requests.is_multiple:
        return fields | {"requests": int(settings.requests.amount), "warmup_requests": 0}
    per_group = max(
        _WARMUP_REQUESTS_FOR_A_GROUP * bool(settings.prefix_tokens), settings.prompts_per_group or 0
    )
    return fields | {"warmup_requests": min(settings.prefix_groups * per_group, MAX_WARMUP_REQUESTS) or None}


def _at_load(settings: FixedSettings, spec: LoadSpec) -> FixedSettings:
    count, concurrency = settings.requests.amount, spec.concurrency
    if spec.rate:
        if settings.requests.is_multiple and settings.requests != _TEN_FOR_EACH_CLIENT:
            raise InputError(
                f"workload.fixed.requests is {settings.requests.as_plain()}, a multiple of the concurrency, and a "
                "rate has none. Give a number, or leave it out."
            )
        return replace(settings, requests=RequestLimit(requests_at_rate(spec), is_multiple=False))
    if settings.requests.is_multiple:
        if concurrency is None:
            raise InputError(
                'trace = "fixed" needs a load. Give --concurrency or --rate, '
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

    from kvsim.trace.synthetic import synthetic_trace
    from kvsim.workload.draws import prompts_of

    assert not settings.requests.is_multiple
    _check(settings)
    count, random = int(settings.requests.amount), np.random.default_rng(seed)
    inputs, outputs = (
        random.integers(max(1, int(nominal * settings.length_ratio)), nominal, count, endpoint=True)
        for nominal in (settings.input_tokens, settings.output_tokens)
    )
    # Groups are of equal size and come in random order: a cycle would be the worst case of an LRU cache.
    own = np.arange(count)
    if settings.prompts_per_group:
        distinct = settings.prefix_groups * settings.prompts_per_group
        own %= distinct
        inputs = inputs[own]
        group = random.choice(distinct, min(distinct, count), replace=False)[own] % settings.prefix_groups
    else:
        group = random.permutation(count) % settings.prefix_groups
    shared = np.minimum(inputs, settings.prefix_tokens)
    text = np.column_stack((group, settings.prefix_groups + own))
    prompts = prompts_of(text, np.column_stack((shared, inputs - shared)))
    return synthetic_trace(f"{FIXED.name} {settings.input_tokens}/{settings.output_tokens}", prompts, outputs)


FIXED: WorkloadGenerator[FixedSettings] = WorkloadGenerator(
    "fixed",
    "Random prompts of set lengths, as `vllm bench serve` sends them; see [workload.fixed]",
    FixedSettings,
    _generate,
    load_fields=_load_fields,
    at_load=_at_load,
    has_default_trace=False,
    mean_prompt_tokens=lambda settings: max(
        round(settings.input_tokens * (1 + settings.length_ratio) / 2), 1
    ),
    unused_settings=lambda settings: (
        {}
        if settings.prefix_tokens or settings.prompts_per_group
        else {"prefix_groups": "prefix_tokens is 0"}
    ),
    always_shown=("input_tokens", "output_tokens", "length_ratio", "requests"),
)
