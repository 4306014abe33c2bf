"""OpenTelemetry spans with GenAI attributes, as OTLP JSON or as the SDK's console exporter prints them.

Only token counts, times and ids are read, never a message's content.
"""

import numpy as np

from kvsim.trace.columns import in_order_of_appearance
from kvsim.trace.formats.base import (
    Arranged,
    Columns,
    Format,
    clock_s,
    file_and_line,
    into_sessions,
    no_prompts,
    settle_outputs,
    take,
)
from kvsim.trace.io.context import ReadContext
from kvsim.trace.io.token_batch import ABSENT, Field, Mask
from kvsim_kernels.jit import Ints
from kvsim_kernels.scan.state import Kind

_ATTRIBUTES = {
    "input": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
    "output": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
    "cache_read": ("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens"),
    "cache_creation": (
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_creation_input_tokens",
    ),
    "operation": ("gen_ai.operation.name",),
    "model": ("gen_ai.request.model", "gen_ai.response.model"),
    "session": ("gen_ai.conversation.id", "session.id"),
    "agent": ("gen_ai.agent.id", "gen_ai.agent.name"),
}
_KEYS = (
    "resourceSpans", "scopeSpans", "spans", "traceId", "spanId", "parentSpanId", "startTimeUnixNano",
    "endTimeUnixNano", "context", "trace_id", "span_id", "parent_id", "start_time", "end_time", "attributes", "key",
    "value", "intValue", "doubleValue", "stringValue",
)  # fmt: skip
_NO_GENERATION = ("embeddings", "retrieval", "create_agent", "execute_tool")
_TOTALS = ("invoke_agent", "invoke_workflow")  # whose usage sums that of several calls
_NS_PER_S = 10**9


def _are_bare_spans(records: Field) -> Mask:
    return records["context"].only(Kind.OBJECT)["span_id"].given | records["spanId"].given


def _recognise(records: Field) -> Mask:
    return records["resourceSpans"].given | _are_bare_spans(records)


def _attributes(spans: Field) -> dict[str, Field]:
    """They are a map, or a list of keys with typed values."""
    listed, counts = spans["attributes"].only(Kind.LIST).items()
    owner, keys = np.repeat(np.arange(len(spans)), counts), listed["key"]
    values = listed["value"].first_of(("intValue", "doubleValue", "stringValue"))
    found = {}
    for figure, names in _ATTRIBUTES.items():
        places = spans["attributes"].only(Kind.OBJECT).first_of(names).places.copy()
        for name in reversed(names):
            chosen = keys.equals(name) & values.given
            places[owner[chosen]] = values.places[chosen]
        found[figure] = Field(spans.batch, places, f'"{names[0]}"', spans.places)
    return found


def _read(records: Field, context: ReadContext) -> Columns:
    exported = records["resourceSpans"].items()[0]["scopeSpans"].items()[0]["spans"].items()[0]
    spans = Field(
        records.batch, np.sort(np.append(exported.places, records.places[_are_bare_spans(records)]))
    )
    attributes, ids = _attributes(spans), spans["context"].only(Kind.OBJECT)
    operation, has_usage = attributes["operation"], attributes["input"].given
    start, end = (
        spans.first_of(("startTimeUnixNano", "start_time")),
        spans.first_of(("endTimeUnixNano", "end_time")),
    )
    start.refuse(has_usage & ~start.given, "is needed")
    start_ns = start.instants(_NS_PER_S)
    tokens, cached = attributes["input"].tokens(), attributes["cache_read"].tokens()
    in_cache = cached + attributes["cache_creation"].tokens()
    return {
        **file_and_line(spans),
        "trace": spans["traceId"].otherwise(ids["trace_id"]).required().codes(),
        "span": spans["spanId"].otherwise(ids["span_id"]).required().codes(),
        "parent": spans.first_of(("parentSpanId", "parent_id")).codes(),
        "instant": start_ns,
        "api_time_s": np.round(np.fmax(end.instants(_NS_PER_S) - start_ns, 0) / _NS_PER_S, 6),
        "is_call": has_usage & ~operation.is_among((*_NO_GENERATION, *_TOTALS)),
        "is_total": has_usage & operation.is_among(_TOTALS),
        # The conventions count cached tokens as input, but some instrumentations pass on a provider's own count.
        "input_tokens": np.where(in_cache > tokens, tokens + in_cache, tokens),
        "cached_tokens": cached,
        "has_output": attributes["output"].given,
        "output_tokens": attributes["output"].tokens(),
        **{figure: attributes[figure].codes() for figure in ("model", "session", "agent")},
    }


def _names(spans: Columns, column: str) -> Ints:
    """A span's id need be distinct only within its trace."""
    return spans["trace"] << 32 | (spans[column] - ABSENT)


def _parents(spans: Columns) -> Ints:
    """The row of each span's parent, or -1. The spans are in the order of their names."""
    names, wanted = _names(spans, "span"), _names(spans, "parent")
    rows = np.minimum(np.searchsorted(names, wanted), len(names) - 1)
    return np.where((names[rows] == wanted) & (names != wanted), rows, -1)


def _nearest_above(is_wanted: Mask, parent: Ints) -> Ints:
    """The row of each span's nearest wanted ancestor, or -1."""
    is_wanted, above = np.append(is_wanted, True), np.append(parent, -1)
    for _ in range(len(above).bit_length()):
        above = np.where(is_wanted[above], above, above[above])
    return np.where(is_wanted[above], above, -1)[:-1]


def _inherited(codes: Ints, parent: Ints) -> Ints:
    return np.where(codes == ABSENT, np.append(codes, ABSENT)[_nearest_above(codes != ABSENT, parent)], codes)


def _calls(spans: Columns, context: ReadContext) -> Columns:
    """Each call once, as its innermost span has it: a client, a gateway and a server may each report it."""
    spans = take(spans, np.unique(_names(spans, "span"), return_index=True)[1])
    parent, is_call = _parents(spans), spans["is_call"]
    for column in ("session", "agent", "model"):
        spans[column] = _inherited(spans[column], parent)
    has_usage, rows = is_call | spans["is_total"], np.arange(len(parent))
    above = _nearest_above(has_usage, parent)
    is_innermost = ~np.isin(rows, above[has_usage])
    wrapped = is_call & np.append(is_call, False)[above] & (spans["cached_tokens"] == 0)
    wrapped &= spans["input_tokens"] == spans["input_tokens"][above]
    spans["cached_tokens"][wrapped] = spans["cached_tokens"][above[wrapped]]
    context.note_count(
        "agent spans left out, since they give only the sum of their calls",
        (spans["is_total"] & is_innermost).sum(),
    )
    calls = take(spans, is_call & is_innermost & (spans["input_tokens"] > 0))
    return take(calls, np.lexsort((calls["span"], calls["instant"])))


def _sequential_traces(calls: Columns) -> Mask:
    """Whether each call's trace has several, of which no agent makes two at once."""
    order = np.lexsort((calls["agent"], calls["trace"]))
    trace, agent, start_s = (calls[column][order] for column in ("trace", "agent", "start_s"))
    follows = np.diff(trace) == 0
    overlaps = follows & (np.diff(agent) == 0) & (np.diff(start_s) < calls["api_time_s"][order][:-1] - 1e-3)
    return np.isin(calls["trace"], np.setdiff1d(trace[1:][follows], trace[1:][overlaps]))


def _arrange(spans: Columns, context: ReadContext) -> Arranged:
    calls = _calls(spans, context)
    if not len(calls["file"]):
        return Arranged(calls)
    settle_outputs(calls, _ATTRIBUTES["output"][0], context)
    calls["start_s"] = np.round(clock_s(calls["instant"], _NS_PER_S, calls, context), 6)
    calls |= no_prompts(len(calls["file"]))
    by_trace = (calls["session"] == ABSENT) & _sequential_traces(calls)
    context.note_count(
        "calls with no gen_ai.conversation.id, whose trace is taken for a session", by_trace.sum()
    )
    calls["session"][by_trace] = calls["trace"][by_trace]
    if (calls["session"] == ABSENT).all():
        return Arranged(calls)
    # The agent that opens a session is its main one.
    session, first_rows = in_order_of_appearance(calls["session"])
    calls["agent"][calls["agent"] == calls["agent"][first_rows][session]] = ABSENT
    return into_sessions(calls, context)


OPENTELEMETRY = Format(
    "opentelemetry",
    (*_KEYS, *(name for names in _ATTRIBUTES.values() for name in names)),
    _recognise,
    _read,
    _arrange,
    hashes_partial_block=False,
    is_log=True,
    lack="none of its spans has gen_ai.usage.input_tokens",
)
