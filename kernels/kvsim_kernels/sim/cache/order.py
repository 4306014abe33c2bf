"""The two indexes over the queue of a pool that has a policy.

The queue stays a linked list, sorted by rank and tie, so that all which reads it works under any policy. Most extents
belong at its back, behind the last one of their rank, or where they were. For the others, a treap over a quarter of
the queue finds a place close by. A second list, by the time of use, finds what expires next.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.arithmetic import mix
from kvsim_kernels.sim.cache.extents import Caches, Pool
from kvsim_kernels.sim.cache.policy import Policy, Standing, is_pinned, rank_of
from kvsim_kernels.sim.lists import NIL

_PRIORITIES = 2**32


@kernel
def is_recent(standing: Standing) -> bool:
    """ARC: whether it is in the segment of what has never been hit."""
    return standing.rank == rank_of(0.0, is_pinned(standing.rank))


@kernel
def _is_no_later(standing: Standing, rank: int, tie: int) -> bool:
    return standing.rank < rank or (standing.rank == rank and standing.tie <= tie)


@kernel
def last_up_to(s: Caches, pool: Pool, rank: int, tie: int) -> int:
    """The extent behind which one of this rank and tie belongs, or NIL."""
    found, node = pool.last_early, s.policies[pool.policy].root
    while node != NIL:
        if _is_no_later(s.standings[node], rank, tie):
            found, node = node, s.standings[node].right
        else:
            node = s.standings[node].left
    following = s.extents[found].next if found != NIL else pool.head
    while following != NIL and _is_no_later(s.standings[following], rank, tie):
        found, following = following, s.extents[following].next
    return found


@kernel
def _place_key(s: Caches, extent_id: int) -> int:
    return mix(s.standings[extent_id].rank, s.extents[extent_id].pool) & (len(s.last_placed) - 1)


@kernel
def note_place(s: Caches, extent_id: int) -> None:
    s.last_placed[_place_key(s, extent_id)] = extent_id


@kernel
def place_for(s: Caches, pool: Pool, extent_id: int) -> int:
    """As `last_up_to`, by the rank and the tie that an extent has."""
    rank, tie = s.standings[extent_id].rank, s.standings[extent_id].tie
    if s.standings[pool.tail].is_ranked and _is_no_later(s.standings[pool.tail], rank, tie):
        return pool.tail
    for guess in (s.last_placed[_place_key(s, extent_id)], s.extents[extent_id].previous):
        is_queued = s.standings[guess].is_ranked and s.extents[guess].pool == s.extents[extent_id].pool
        if is_queued and _is_no_later(s.standings[guess], rank, tie):
            if not _is_no_later(s.standings[s.extents[guess].next], rank, tie):
                return guess
    return last_up_to(s, pool, rank, tie)


@kernel
def _priority(extent_id: int) -> int:
    """The lowest is the root."""
    return extent_id * 0x9E3779B1 & (_PRIORITIES - 1)


@kernel
def _is_in_treap(extent_id: int) -> bool:
    return _priority(extent_id) < _PRIORITIES // 4


@kernel
def _replace_child(s: Caches, policy: Policy, parent: int, old: int, new: int) -> None:
    if parent == NIL:
        policy.root = new
    elif s.standings[parent].left == old:
        s.standings[parent].left = new
    else:
        s.standings[parent].right = new
    s.standings[new].parent = parent


@kernel
def _rotate_up(s: Caches, policy: Policy, child_id: int) -> None:
    child = s.standings[child_id]
    parent_id = child.parent
    parent = s.standings[parent_id]
    _replace_child(s, policy, parent.parent, parent_id, child_id)
    if parent.left == child_id:
        moved = child.right
        parent.left, child.right = moved, parent_id
    else:
        moved = child.left
        parent.right, child.left = moved, parent_id
    s.standings[moved].parent, parent.parent = parent_id, child_id


@kernel
def _list_by_use(s: Caches, policy: Policy, older: int, extent_id: int) -> None:
    standing = s.standings[extent_id]
    standing.can_expire, standing.older = True, older
    if older == NIL:
        standing.newer, policy.oldest = policy.oldest, extent_id
    else:
        standing.newer, s.standings[older].newer = s.standings[older].newer, extent_id
    if standing.newer == NIL:
        policy.newest = extent_id
    else:
        s.standings[standing.newer].older = extent_id


@kernel
def enter(s: Caches, policy: Policy, extent_id: int) -> None:
    """Index an extent that has just been linked into the queue. Those ahead of it give its place in the treap."""
    standing = s.standings[extent_id]
    standing.is_ranked = True
    if not _is_in_treap(extent_id):
        return
    standing.left = standing.right = NIL
    before = s.extents[extent_id].previous
    while s.standings[before].is_ranked and not _is_in_treap(before):
        before = s.extents[before].previous
    after = s.standings[before].right if s.standings[before].is_ranked else policy.root
    if after != NIL:
        while s.standings[after].left != NIL:
            after = s.standings[after].left
        s.standings[after].left, standing.parent = extent_id, after
    elif s.standings[before].is_ranked:
        s.standings[before].right, standing.parent = extent_id, before
    else:
        policy.root, standing.parent = extent_id, NIL
    while standing.parent != NIL and _priority(extent_id) < _priority(standing.parent):
        _rotate_up(s, policy, extent_id)


@kernel
def watch_expiry(s: Caches, policy: Policy, extent_id: int, near: int) -> None:
    """List a ranked extent if time can change its place. The search goes back from `near`, which is listed."""
    standing = s.standings[extent_id]
    if policy.ttl_ps > 0 and (is_pinned(standing.rank) or not policy.keeps_expired):
        while near != NIL and s.standings[near].used_ps > standing.used_ps:
            near = s.standings[near].older
        _list_by_use(s, policy, near, extent_id)


@kernel
def leave(s: Caches, policy: Policy, extent_id: int) -> None:
    standing = s.standings[extent_id]
    if _is_in_treap(extent_id):
        while standing.left != NIL and standing.right != NIL:
            is_left = _priority(standing.left) < _priority(standing.right)
            _rotate_up(s, policy, standing.left if is_left else standing.right)
        _replace_child(s, policy, standing.parent, extent_id, max(standing.left, standing.right))
    if standing.can_expire:
        if standing.older == NIL:
            policy.oldest = standing.newer
        else:
            s.standings[standing.older].newer = standing.newer
        if standing.newer == NIL:
            policy.newest = standing.older
        else:
            s.standings[standing.newer].older = standing.older
    standing.is_ranked = standing.can_expire = False
