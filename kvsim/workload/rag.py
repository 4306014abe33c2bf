"""The RAG workload: lone questions on documents of which some are far more popular than others.

`python -m experiments.traffic_defaults` derives the defaults from the long documents of Mooncake's traces.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from kvsim.config.workload import Variation
from kvsim.spec import LoadSpec, OfferedLoad
from kvsim.util.errors import InputError
from kvsim.util.fields import Count, Whole
from kvsim.util.limits import MAX_TRACE_REQUESTS
from kvsim.util.units import expected, parse_number, parse_whole
from kvsim.workload.base import MAX_WARMUP_REQUESTS, WorkloadGenerator, requests_at_rate

if TYPE_CHECKING:
    import numpy as np

    from kvsim.trace.trace import Trace
    from kvsim_kernels.jit import Floats, Ints

_MOST_SKEW = 3
_MOST_RETRIEVED = 32
_USUAL_REQUESTS = 10_000
_REQUESTS_FOR_A_CLIENT = 10
_WARMUP_VISITS = 4  # to the least popular document, which has then come with a chance of 98%


def _parse_skew(value: object) -> float:
    if (skew := parse_number(value)) > _MOST_SKEW:
        raise expected(f"Zipf's exponent, from 0 to {_MOST_SKEW}", value)
    return skew


@dataclass(frozen=True)
class RagSettings:
    """[workload.rag]: a prompt is a system prompt, documents and a question. Lengths are as in [workload.chat]."""

    documents: Annotated[int, partial(parse_whole, least=1, most=MAX_TRACE_REQUESTS)] = 947
    """The size of the corpus."""
    popularity_skew: Annotated[float, _parse_skew] = 0.58
    """Zipf's exponent: the document of rank k is asked for in proportion to 1 / k to this power. 0 is even."""
    documents_per_request: Annotated[int, partial(parse_whole, least=1, most=_MOST_RETRIEVED)] = 1
    """They differ, and stand in the order in which they were drawn. A hit needs all before it to be equal too."""
    document_tokens: Count = 22_500
    """The mean length of the documents that are asked for."""
    document_cv: Variation = 0.7
    """Of a document's length, which is the same in every request."""
    question_tokens: Count = 133
    """What follows the documents, and is never shared."""
    question_cv: Variation = 2.3
    """Of its length."""
    output_tokens: Count = 86
    """A reply."""
    output_cv: Variation = 1.75
    """Of its length."""
    system_tokens: Whole = 512
    """The system prompt, with which every prompt begins."""
    system_prompts: Count = 1
    """How many different ones there are, each with an equal share of the requests."""
    requests: Count | None = None
    """Those that are measured. Before them, enough run for nearly every document to have come, up to 200,000.

    Default: at a rate, those of the window; else 10,000, or ten for each client
    """


def _warmup_requests(settings: RagSettings) -> int:
    count, skew = settings.documents, settings.popularity_skew
    # The sum of the weights, by the trapezoid rule.
    integral = math.log(count) if math.isclose(skew, 1) else (count ** (1 - skew) - 1) / (1 - skew)
    total = integral + (1 + count**-skew) / 2
    prefixes = settings.system_prompts if settings.system_tokens else 1
    return min(math.ceil(_WARMUP_VISITS * prefixes * total * count**skew), MAX_WARMUP_REQUESTS)


def _load_fields(settings: RagSettings, load: OfferedLoad) -> dict[str, Any]:
    return {
        "warmup_requests": _warmup_requests(settings),
        "requests": settings.requests if load.rate else None,
    }


def _at_load(settings: RagSettings, spec: LoadSpec) -> RagSettings:
    if spec.rate:
        return replace(settings, requests=max(requests_at_rate(spec) - _warmup_requests(settings), 1))
    if not spec.concurrency:
        raise InputError('trace = "rag" needs a load. Give --rate, or --concurrency.')
    usual = max(_USUAL_REQUESTS, _REQUESTS_FOR_A_CLIENT * spec.concurrency)
    return replace(settings, requests=settings.requests or usual)


def _retrieve(shares: "Floats", requests: int, each: int, random: "np.random.Generator") -> "Ints":
    """A row of different documents for each request. Each is drawn from those that are left, by their shares."""
    import numpy as np

    ends = np.cumsum(shares)
    chosen = np.zeros((requests, 0), np.int64)
    for _ in range(each):
        point = random.random(requests) * (1 - shares[chosen].sum(axis=1))
        for taken in np.sort(chosen, axis=1).T:
            point += shares[taken] * (point >= ends[taken] - shares[taken])
        chosen = np.column_stack(
            (chosen, np.minimum(np.searchsorted(ends, point, side="right"), len(ends) - 1))
        )
    return chosen


def _generate(settings: RagSettings, seed: int) -> "Trace":
    import numpy as np

    from kvsim.trace.synthetic import synthetic_trace
    from kvsim.workload.draws import Draws, check_lengths, check_requests, prompts_of

    count, each = (
        _warmup_requests(settings) + (settings.requests or _USUAL_REQUESTS),
        settings.documents_per_request,
    )
    check_requests("workload.rag", count)
    if count * each > MAX_TRACE_REQUESTS:
        raise InputError(
            f"[workload.rag] comes to {count * each:,} documents in all prompts, over the limit of "
            f"{MAX_TRACE_REQUESTS:,}. Lower documents_per_request, or send fewer requests."
        )
    if each > settings.documents:
        raise InputError(
            f"workload.rag.documents_per_request is {each}, and there are only {settings.documents} documents."
        )
    draws = Draws(seed)
    weights = np.arange(1, settings.documents + 1) ** -settings.popularity_skew
    shares = weights / weights.sum()
    retrieved = _retrieve(shares, count, each, draws.stream("retrieval"))
    asked = np.bincount(retrieved.ravel(), minlength=settings.documents).astype(float)
    documents = draws.lengths("document", len(asked), settings.document_tokens, settings.document_cv, asked)
    questions = draws.lengths("question", count, settings.question_tokens, settings.question_cv)
    outputs = draws.lengths("output", count, settings.output_tokens, settings.output_cv)

    system = draws.stream("system").integers(settings.system_prompts, size=count)
    first_question = settings.system_prompts + settings.documents
    text = np.column_stack((system, settings.system_prompts + retrieved, first_question + np.arange(count)))
    length = np.column_stack((np.full(count, settings.system_tokens), documents[retrieved], questions))
    check_lengths("workload.rag", length.sum(axis=1), outputs)
    prompts = prompts_of(text, length)
    return synthetic_trace(RAG.name, prompts, outputs)


RAG: WorkloadGenerator[RagSettings] = WorkloadGenerator(
    "rag",
    "Lone questions on documents of Zipf popularity, after a shared system prompt; see [workload.rag]",
    RagSettings,
    _generate,
    load_fields=_load_fields,
    at_load=_at_load,
    mean_prompt_tokens=lambda settings: (
        settings.system_tokens
        + settings.documents_per_request * settings.document_tokens
        + settings.question_tokens
    ),
    unused_settings=lambda settings: (
        {} if settings.system_tokens else {"system_prompts": "system_tokens is 0"}
    ),
    always_shown=(
        "documents",
        "popularity_skew",
        "documents_per_request",
        "document_tokens",
        "output_tokens",
    ),
)
