"""A generated session as a WEKA file would list it: in file order, with hash ids."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvsim.trace.chains import IdRuns
from kvsim.trace.columns import in_order_of_appearance, offsets_of
from kvsim.workload.agentx.session import Session
from kvsim.workload.agentx.session_stats import BLOCK_TOKENS
from kvsim_kernels.jit import Floats, Ints


@dataclass(frozen=True)
class SessionRecord:
    id: str
    requests: NDArray[np.void]  # groups are numbered in file order, and roles by first appearance
    outer: Ints  # position in the session's list, of the request or of its group
    ids: IdRuns
    group_start_s: Floats
    group_duration_ms: Ints


def agent_id(group: int) -> str:
    return f"agent_{group + 1:03}"


def record_session(session: Session, max_context_tokens: int | None) -> SessionRecord:
    """Requests over `max_context_tokens` are left out, and the others keep their times."""
    requests = session.requests.copy()
    for column in ("start_s", "api_time_s"):  # rounding down never makes two requests overlap
        requests[column] = np.floor(requests[column] * 1000) / 1000
    if max_context_tokens is not None:
        requests = requests[
            requests["blocks"] * BLOCK_TOKENS + requests["output_tokens"] <= max_context_tokens
        ]
    requests = requests[np.argsort(requests["start_s"], kind="stable")]

    # A group takes the place of its first request.
    grouped = requests["group"] >= 0
    requests["group"][grouped], first = in_order_of_appearance(requests["group"][grouped])
    first = np.flatnonzero(grouped)[first]
    group_start_s = requests["start_s"][first]
    group_end_s = group_start_s.copy()
    np.maximum.at(
        group_end_s, requests["group"][grouped], (requests["start_s"] + requests["api_time_s"])[grouped]
    )
    place = np.arange(len(requests))
    place[grouped] = first[requests["group"][grouped]]
    order = np.argsort(place, kind="stable")
    requests = requests[order]
    requests["role"], _ = in_order_of_appearance(requests["role"])

    return SessionRecord(
        id=session.id,
        requests=requests,
        outer=np.cumsum(np.diff(place[order], prepend=-1) > 0) - 1,
        ids=_id_runs(session, requests["sequence"], requests["blocks"]),
        group_start_s=group_start_s,
        group_duration_ms=np.ceil((group_end_s - group_start_s) * 1000).astype(np.int64),
    )


def _id_runs(session: Session, sequence: Ints, blocks: Ints) -> IdRuns:
    """Each sequence owns a range of ids, so a prompt has one run for each sequence that it descends from."""
    shared = session.sequence_shared_blocks
    reach = shared.copy()
    np.maximum.at(reach, session.requests["sequence"], session.requests["blocks"])
    has_parent = session.sequence_parent >= 0
    np.maximum.at(reach, session.sequence_parent[has_parent], shared[has_parent])
    sequence_first_id = offsets_of(reach - shared)

    request, stop = np.arange(len(sequence)), blocks
    generations = []
    while True:
        generations.append(np.stack([request, sequence_first_id[sequence], stop - shared[sequence]]))
        goes_on = has_parent[sequence]
        if not goes_on.any():
            break
        request, stop = request[goes_on], np.minimum(stop, shared[sequence])[goes_on]
        sequence = session.sequence_parent[sequence[goes_on]]
    runs = np.concatenate(generations[::-1], axis=1)
    runs = runs[:, runs[2] > 0]
    request, first_id, length = runs[:, np.argsort(runs[0], kind="stable")]
    return IdRuns(offsets_of(np.bincount(request, minlength=len(blocks))), first_id, length)
