"""The contract of an eviction policy: a function that values a range of tokens. The lowest value leaves first.

A range that a TTL pins leaves after all that are not pinned, so a pin never holds up an allocation. A cache under
plain LRU has no policy at all, and pays for none of this.
"""

from enum import IntEnum

import numpy as np

from kvsim_kernels.jit import Int32, Ints, Ints32, Record, Table, call_address, kernel
from kvsim_kernels.sim.cache.foresight import Foresight
from kvsim_kernels.sim.lists import LinkedList
from kvsim_kernels.sim.state import PS_PER_S, Group

_PINNED_RANK = 2**62
_MAGNITUDE = 2**63 - 1


class Rule(IntEnum):
    RECENCY = 0
    FREQUENCY = 1
    SEGMENTED = 2  # what has been hit outlasts what has not
    ADAPTIVE = 3  # the same two segments, whose sizes ghost lists balance
    AGE = 4
    PROMPTS_LAST = 5
    NEXT_USE = 6
    FUNCTION = 7


class PolicyFailed(Exception):
    """A user's function gave no number. `Policing` has the call."""


class Policy(Record):
    """Of one cache. Row 0 stands for plain LRU."""

    rule: int
    address: int  # of a user's function
    ttl_ps: int
    keeps_expired: bool
    reads_time: bool
    foresees: bool
    follows_requests: bool  # as the OffloadingConnector: a request that loads leaves its GPU hit alone
    reads_hits: bool
    holds_copies: bool  # a pool can have a block twice, and a store cannot
    reorders: bool  # False: so far it has put all at the back of the queue, as LRU does
    root: int  # of the search tree over its queue
    oldest: int  # the ends of its list of what can expire
    newest: int
    clock: int  # blocks released so far
    reviews: int  # since it last looked at what is overdue
    reviewed_ps: int
    # ARC.
    first_ghosts: int  # those of what was never hit; the others follow
    unit_blocks: int  # that it counts as one
    recent_blocks: int  # in the queue, and never hit
    target: float  # for those, in units
    writer: int  # the request whose blocks are being put in


class Standing(Record):
    """What the policies know of the extent that has the same row."""

    rank: int  # its pin and its value
    tie: int  # of the block that leaves first; each further block counts one more
    used_ps: int
    created_ps: int
    hits: Int32
    owner: Int32  # ARC: the running request that wrote or read it
    parent: Int32  # in the search tree
    left: Int32
    right: Int32
    older: Int32  # in the list of what can expire
    newer: Int32
    hint: bool
    is_fresh: bool  # never released in its pool yet
    is_ranked: bool
    can_expire: bool


class Namespace(Record):
    group: int  # the row of the group that numbers its positions; -1 for points
    keyed_tokens: int  # that are one object under the key of their last: a position, or a store's chunk
    checkpoint: int  # windows and states: the positions before the end of a hit that it needs. Else 0
    most_hits: int  # that any policy tells apart. Extents whose counts differ cannot merge
    dates: bool  # its extents keep their `created_ps`


class Ghosts(LinkedList):
    """Ranges that are remembered without their KV, oldest first."""

    capacity: int
    blocks: int
    returning: int  # blocks that are on their way back into the cache, and count until they are there
    namespace_offset: int


class Level(Record):
    """One of a rank's caches that has a policy, or shares its namespaces with one that has."""

    pool: int
    first_namespace: int
    namespaces: int  # 0 if the level before it has the same
    store: int


class Policing(Record):
    active: bool  # whether any cache has a policy
    # The call that failed.
    policy: int
    now_s: float
    created_s: float
    hits: int
    start_token: int
    end_token: int
    hint: float


class Policies(Foresight):
    policing: Policing
    policies: Table[Policy]
    standings: Table[Standing]
    last_placed: Ints  # by a hash of pool and rank, the extent that last joined a queue; a power of two
    namespaces: Table[Namespace]
    ghosts: Table[Ghosts]
    levels: Table[Level]
    first_level: Ints32  # for each rank, and one more entry
    arrivals_to_review: Ints32  # for each rank


@kernel
def group_of(s: Policies, namespace: Namespace) -> Group:
    return s.groups[namespace.group] if namespace.group >= 0 else s.points


@kernel
def rank_of(value: float, is_pinned: bool) -> int:
    """One integer that sorts by pin and then by value. It spends the value's last bit on the pin."""
    bits = int(np.float64(value + 0.0).view(np.int64))
    ordered = bits ^ _MAGNITUDE if bits < 0 else bits
    return (ordered >> 1) + (_PINNED_RANK if is_pinned else -_PINNED_RANK)


@kernel
def is_pinned(rank: int) -> bool:
    return rank >= 0


@kernel
def unpinned(rank: int) -> int:
    return rank - _PINNED_RANK - _PINNED_RANK


@kernel
def _ask_function(
    s: Policies, policy_id: int, used_ps: int, created_ps: int, hits: int, start: int, end: int, hint: bool
) -> float:
    now_s, created_s, hits = used_ps / PS_PER_S, created_ps / PS_PER_S, max(0, hits)
    value = call_address(s.policies[policy_id].address, now_s, created_s, hits, start, end, 1.0 * hint)
    if value != value:
        call = s.policing
        call.policy, call.now_s, call.created_s, call.hits = policy_id, now_s, created_s, hits
        call.start_token, call.end_token, call.hint = start, end, 1.0 * hint
        raise PolicyFailed
    return value


@kernel
def value_of(
    s: Policies,
    policy_id: int,
    used_ps: int,
    created_ps: int,
    hits: int,
    start: int,
    end: int,
    hint: bool,
    is_prompt: bool,
) -> float:
    """Of the tokens [start, end), under any rule but `NEXT_USE`. Equal values leave in the order of their use."""
    rule = s.policies[policy_id].rule
    if rule == Rule.FUNCTION:
        return _ask_function(s, policy_id, used_ps, created_ps, hits, start, end, hint)
    if rule == Rule.FREQUENCY:
        return float(hits)
    if rule in (Rule.SEGMENTED, Rule.ADAPTIVE):
        return 1.0 if hits > 0 else 0.0
    if rule == Rule.AGE:
        return created_ps / PS_PER_S
    return 1.0 if is_prompt and rule == Rule.PROMPTS_LAST else 0.0
