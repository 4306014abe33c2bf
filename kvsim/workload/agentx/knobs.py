"""Changes to a generated session, for workloads that differ from the corpus in one respect."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from kvsim.workload.agentx.pauses import idle_gaps_s
from kvsim.workload.agentx.session import Session


def scale_context(session: Session, factor: float) -> Session:
    """Every prompt, and every shared prefix, `factor` times as long."""
    requests = session.requests.copy()
    requests["blocks"] = np.ceil(requests["blocks"] * factor)
    shared_blocks = np.ceil(session.line_shared_blocks * factor).astype(np.int64)
    return replace(session, requests=requests, line_shared_blocks=shared_blocks)


def scale_think_time(session: Session, factor: float) -> Session:
    """Every stretch with nothing in flight `factor` times as long."""
    requests = session.requests[np.argsort(session.requests["start_s"], kind="stable")]
    idle_s = idle_gaps_s(requests["start_s"], requests["api_time_s"])
    requests["start_s"][1:] += np.cumsum(idle_s) * (factor - 1)
    return replace(session, requests=requests)


def scale_subagents(session: Session, factor: float, rng: Generator) -> Session:
    """Each group `factor` times on average. Its copies run beside it, and share only its first prompt's head."""
    requests, parent, shared_blocks = session.requests, session.line_parent, session.line_shared_blocks
    groups = int(requests["group"].max()) + 1
    copies = np.diff(np.floor(np.arange(groups + 1) * factor + rng.random())).astype(np.int64)
    parts = [requests[np.append(copies > 0, True)[requests["group"]]]]
    for added, group in enumerate(np.repeat(np.arange(groups), np.maximum(copies - 1, 0))):
        copy = requests[requests["group"] == group]
        lines, line = np.unique(copy["line"], return_inverse=True)
        copy["group"], copy["line"] = groups + added, len(parent) + line
        parts.append(copy)
        in_group = np.isin(parent[lines], lines)
        copied_parent = np.where(in_group, len(parent) + np.searchsorted(lines, parent[lines]), parent[lines])
        parent = np.concatenate([parent, copied_parent])
        shared_blocks = np.concatenate([shared_blocks, shared_blocks[lines]])
    return Session(session.id, np.concatenate(parts), parent, shared_blocks)
