"""A compiled trace: requests as columns, and their prompts as places in a prefix tree of chains."""

import functools
import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

_Ints = NDArray[np.int64]
_Floats = NDArray[np.float64]

STAND_IN_MODEL = "kvsim-stand-in"
"""A file whose requests name a model that starts with this was generated, not recorded."""
SYNTHETIC_FORMAT = "synthetic"
"""The format of a trace that was made from a scenario's settings."""

P = ParamSpec("P")
T = TypeVar("T")

_MEMOISED_TRACES = 24

_lock = threading.Lock()
_memos: WeakKeyDictionary["Trace", tuple[threading.RLock, dict[Any, Any]]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Chains:
    """A prefix tree cut into chains, each following the child that most requests pass through.

    Positions are tokens from the start of the prompt. Chain c continues the first `start_tokens[c]` tokens of
    the path through `parent[c]`; a root has parent -1 and starts at 0. Parents come before their children.
    A prompt is its `leaf` chain and the ancestors of that, up to `hashed_tokens`; with none, the leaf is -1.
    Chains start at whole blocks, but `hashed_tokens` ends inside one if the format hashes partial blocks.
    """

    parent: _Ints
    start_tokens: _Ints
    leaf: _Ints  # for each request
    hashed_tokens: _Ints  # for each request: at most its input; the rest of the prompt is never shared
    listed_leaf: _Ints  # for each request: the chain of its last listed id, hashed or not


@dataclass(frozen=True, eq=False)
class Requests:
    """One entry for each request: session after session, in file order, with subagent groups flattened."""

    start_s: _Floats  # inside groups too: from the start of the trace, or of a session with its own clock
    api_time_s: _Floats  # 0 where it was not recorded
    input_tokens: _Ints
    output_tokens: _Ints  # as recorded, so it may be 0
    listed_blocks: _Ints  # hash ids listed, which may be one more than `hashed_tokens` covers
    model: _Ints  # equal numbers within a session mean the same model
    outer: _Ints  # position in the session's list, of the request or of its group
    group: _Ints  # index into `Groups`, or -1 at the top level


@dataclass(frozen=True, eq=False)
class Groups:
    """Subagent groups, session after session, in file order."""

    agent_id: tuple[str, ...]
    session: _Ints
    outer: _Ints
    start_s: _Floats
    duration_s: _Floats  # NaN where it was not recorded
    preamble_tokens: _Ints  # its own tool and system tokens


@dataclass(frozen=True, eq=False)
class Sessions:
    id: tuple[str, ...]
    first_request: _Ints  # one more entry than there are sessions
    preamble_tokens: _Ints  # tool and system tokens, which all plays of the session share


@dataclass(frozen=True, eq=False)
class Origin:
    """What is known of the file, which has no effect on a replay."""

    format: str
    think_time_s: _Floats  # for each request, NaN where it was not recorded; or empty
    id_runs: _Ints  # for each request: runs of consecutive ids, as the file numbers them; or empty
    skipped_records: int = 0
    notes: tuple[str, ...] = ()  # what the reader assumed or left out


@dataclass(frozen=True, eq=False)
class Trace:
    """A workload, ready to replay. `kvsim.load_trace` makes one."""

    name: str
    block_size: int
    fingerprint: str
    """A hash of the compiled content: equal for equal workloads, however they were stored."""
    stand_in: bool
    """Whether it was generated from statistics, not recorded."""
    _requests: Requests = field(repr=False)
    _chains: Chains = field(repr=False)
    _groups: Groups = field(repr=False)
    _sessions: Sessions | None = field(repr=False)  # None where the file marks no sessions
    _global_ids: bool = field(repr=False)  # whether different sessions can share blocks
    _origin: Origin = field(repr=False)

    @property
    def _kind(self) -> str:
        """What results call it."""
        if self._origin.format == SYNTHETIC_FORMAT:
            return "synthetic"
        return "stand-in" if self.stand_in else "real"

    @property
    def _warnings(self) -> list[str]:
        """What the reader assumed or left out."""
        return [f"{self.name}: {note}." for note in self._origin.notes]

    def __len__(self) -> int:
        return len(self._requests.start_s)


def assemble_trace(
    name: str,
    block_size: int,
    requests: Requests,
    chains: Chains,
    *,
    groups: Groups | None = None,
    sessions: Sessions | None = None,
    global_ids: bool = False,
    stand_in: bool = False,
    origin: Origin | None = None,
) -> Trace:
    """Put the parts together and fingerprint them."""
    no_ints, no_floats = np.empty(0, np.int64), np.empty(0)
    groups = groups or Groups((), no_ints, no_ints, no_floats, no_floats, no_ints)
    digest = hashlib.sha256(repr((int(block_size), bool(global_ids))).encode())
    for part in (requests, chains, groups, sessions):
        for column in vars(part).values() if part else ():
            digest.update(ascii(column).encode() if isinstance(column, tuple) else column.tobytes())
    origin = origin or Origin("generated", no_floats, no_ints)
    fingerprint = digest.hexdigest()[:32]
    return Trace(
        name, block_size, fingerprint, stand_in, requests, chains, groups, sessions, global_ids, origin
    )


def once_per_trace(derive: Callable[Concatenate[Trace, P], T]) -> Callable[Concatenate[Trace, P], T]:
    """Keeps what is derived from a trace while it lives and is among the latest used, so a sweep derives it once.

    Threads share the result, so nothing may change it. It must not refer to the trace.
    """

    @functools.wraps(derive)
    def derived(trace: Trace, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        with _lock:
            lock, results = _memos[trace] = _memos.pop(trace, (threading.RLock(), {}))
            for oldest in list(_memos)[:-_MEMOISED_TRACES]:
                del _memos[oldest]
        key = (derive, arguments, tuple(keywords.items()))
        with lock:
            if key not in results:
                results[key] = derive(trace, *arguments, **keywords)
            return results[key]

    return derived
