"""The shape of a trace, in figures that need no simulation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvsim.trace.chains import seen_blocks
from kvsim.trace.sessions import session_of_requests
from kvsim.trace.trace import Trace
from kvsim_kernels.jit import Floats, Ints

GAP_CAP_S = 300


def _spread(values: NDArray[Any]) -> dict[str, float] | None:
    values = values[~np.isnan(values)]
    if not len(values):
        return None
    p50, p90, p99 = np.percentile(values, [50, 90, 99]).tolist()
    return {"p50": p50, "p90": p90, "p99": p99, "mean": float(values.mean()), "max": values.max().item()}


def _gaps_s(trace: Trace, session: Ints) -> Floats:
    """From the end of a request to the start of the next in its session's list, or in its group's."""
    requests = trace._requests
    order = np.lexsort((requests.group, session))
    neighbours = (np.diff(session[order]) == 0) & (np.diff(requests.group[order]) == 0)
    gaps_s = np.diff(requests.start_s[order]) - requests.api_time_s[order][:-1]
    return np.maximum(gaps_s[neighbours], 0)


def trace_stats(trace: Trace) -> dict[str, Any]:
    """Counts, and spreads with `p50`, `p90`, `p99`, `mean` and `max`. None stands for what does not apply."""
    requests, sessions, origin = trace._requests, trace._sessions, trace._origin
    seen = seen_blocks(trace, np.argsort(trace._requests.start_s, kind="stable"))
    listed, hits = int(requests.listed_blocks.sum()), int(seen.sum())
    sizes = np.diff(sessions.first_request) if sessions else np.empty(0, np.int64)
    gaps_s = _gaps_s(trace, session_of_requests(trace)) if sessions else np.empty(0)
    return {
        "name": trace.name,
        "format": origin.format,
        "stand_in": trace.stand_in,
        "fingerprint": trace.fingerprint,
        "block_size": trace.block_size,
        "sessions": len(sizes) if sessions else None,
        "requests": len(trace),
        "subagent_requests": int((requests.group >= 0).sum()),
        "subagent_groups": len(trace._groups.session),
        "sessions_with_subagents": len(np.unique(trace._groups.session)),
        "skipped_records": origin.skipped_records,
        "listed_blocks": listed,
        "distinct_blocks": listed - hits,
        "infinite_cache_hit": hits / listed if listed else 0.0,
        "span_s": float(np.ptp(requests.start_s)),
        "mean_capped_gap_s": float(np.minimum(gaps_s, GAP_CAP_S).mean()) if len(gaps_s) else None,
        "input_tokens": _spread(requests.input_tokens),
        "output_tokens": _spread(requests.output_tokens),
        "new_tokens": _spread(np.maximum(requests.input_tokens - seen * trace.block_size, 0)),
        "gap_s": _spread(gaps_s),
        "think_time_s": _spread(origin.think_time_s),
        "requests_per_session": _spread(sizes),
        "id_runs": _spread(origin.id_runs[origin.id_runs > 0]),
    }
