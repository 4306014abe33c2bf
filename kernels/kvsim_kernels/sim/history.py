"""A hash map of what is remembered of prefixes outside the caches. A lane's entries go when its play ends."""

from enum import IntEnum

from kvsim_kernels.jit import Int32, Ints, Ints32, Record, Table, kernel, prefetch
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.arithmetic import mix
from kvsim_kernels.sim.lists import NIL, FreeList, Hashed, Listed
from kvsim_kernels.sim.paths import segment
from kvsim_kernels.sim.state import Core

TARGET_CLASSES = 63  # a router's targets are numbered modulo this, so that a set of classes fits one word
_OTHER_CLASSES = 61  # few targets share their classes under both numbers
_ALL_CLASSES = 2**TARGET_CLASSES - 1


class Topic(IntEnum):
    COMPUTED = 0  # by chain: how far any rank has computed it, and which did so last
    ROUTED = 1  # by chain, for each of the two roles: the same for what a router has sent
    BOUND = 3  # by conversation, for each role: its rank
    ON_RANK = 5  # by chain, for each rank: how far it has computed it. This is the last topic


class PrefixHistory(Listed, Hashed):
    """What one topic says of one key. It is listed with the other entries of its lane."""

    topic: Int32
    time_ps: int
    end: Int32
    rank: Int32
    target_classes: int  # a bit for the class of each target that has had any of the chain
    other_classes: int


class Lane(Record):
    play: int
    first_entry: int
    latest_play: int
    is_resumed: bool  # its play has come back after another, so some of its entries are lost


class History(Core):
    history: Table[PrefixHistory]
    free_history: FreeList
    history_buckets: Ints32  # a power of two of them
    lanes: Table[Lane]


@kernel
def _bucket(s: History, topic: int, key: int) -> int:
    """A request reads several topics of one key, and often the next keys, so those buckets are adjacent."""
    return (mix(key >> 3, 0) + 2 * key + topic) & (len(s.history_buckets) - 1)


@kernel
def find_history(s: History, topic: int, key: int) -> int:
    entry_id = int(s.history_buckets[_bucket(s, topic, key)])
    while entry_id != NIL and (s.history[entry_id].key != key or s.history[entry_id].topic != topic):
        entry_id = s.history[entry_id].next_in_bucket
    return entry_id


@kernel
def remember(s: History, topic: int, key: int, lane: int) -> PrefixHistory:
    """Find an entry, or make one with an `end` of 0. A negative lane keeps it for the whole run."""
    entry_id = find_history(s, topic, key)
    if entry_id != NIL:
        return s.history[entry_id]
    entry_id = lists.new_row(s.history, s.free_history)
    made = s.history[entry_id]
    made.key, made.topic, made.end = key, topic, 0
    made.target_classes = made.other_classes = 0
    lists.add_to_bucket(s.history, s.history_buckets, _bucket(s, topic, key), entry_id)
    if lane >= 0:
        made.next, s.lanes[lane].first_entry = s.lanes[lane].first_entry, entry_id
    return made


@kernel
def prefetch_history(s: History, slot: int) -> None:
    """Read ahead what a request's arrival looks up, so that the cache misses overlap."""
    request = s.requests[slot]
    for role in range(len(s.roles)):
        prefetch(s.history, s.history_buckets[_bucket(s, Topic.BOUND + role, request.conversation)])
    for segment_id in range(request.depth - 1):
        prefetch(s.history, s.history_buckets[_bucket(s, Topic.COMPUTED, segment(s, slot, segment_id).key)])


@kernel
def begin_play(s: History, lane: Lane, play: int) -> None:
    """Forget the lane's last play."""
    lane.play, lane.is_resumed = play, play <= lane.latest_play
    lane.latest_play = max(play, lane.latest_play)
    while lane.first_entry != NIL:
        entry_id = lane.first_entry
        old = s.history[entry_id]
        lane.first_entry = old.next
        lists.remove_from_bucket(s.history, s.history_buckets, _bucket(s, old.topic, old.key), entry_id)
        lists.free_row(s.history, s.free_history, entry_id)


@kernel
def remember_prompt(s: History, topic: int, slot: int) -> None:
    """Remember that the request's rank has its whole prompt."""
    request = s.requests[slot]
    target = s.ranks[request.rank].target
    for segment_id in range(request.depth - 1):
        part = segment(s, slot, segment_id)
        chain = remember(s, topic, part.key, request.lane if part.key >= len(s.chain_start) else -1)
        chain.end, chain.rank, chain.time_ps = max(chain.end, part.end), request.rank, s.run.now_ps
        chain.target_classes |= 1 << target % TARGET_CLASSES
        chain.other_classes |= 1 << target % _OTHER_CLASSES


@kernel
def remembered_prefix(s: History, topic: int, slot: int, since_ps: int) -> tuple[int, int]:
    """How many tokens of a prompt have been remembered since then, and the rank that last had the deepest of them."""
    tokens, rank = 0, -1
    for segment_id in range(s.requests[slot].depth - 1):
        part = segment(s, slot, segment_id)
        found = find_history(s, topic, part.key)
        if found == NIL or s.history[found].time_ps < since_ps:
            break
        tokens, rank = min(part.end, s.history[found].end), s.history[found].rank
        if tokens < part.end:
            break
    return tokens, rank


@kernel
def _is_forgotten(s: History, slot: int) -> bool:
    """Whether some of what was remembered of a request's play has gone."""
    lane = s.lanes[s.requests[slot].lane]
    return lane.is_resumed or lane.play != s.rows[s.requests[slot].row].play


@kernel
def bound_prefix(s: History, topic: int, slot: int, target: int) -> int:
    """A length that no prefix of the prompt which a target has had can pass."""
    if _is_forgotten(s, slot):
        return s.requests[slot].prompt
    tokens, own, other = 0, 1 << target % TARGET_CLASSES, 1 << target % _OTHER_CLASSES
    for segment_id in range(s.requests[slot].depth - 1):
        part = segment(s, slot, segment_id)
        chain = s.history[find_history(s, topic, part.key)]  # NIL has no class
        if not (chain.target_classes & own and chain.other_classes & other):
            break
        tokens = min(part.end, chain.end)
    return tokens


@kernel
def _set_reach(reach: Ints, classes: int, tokens: int) -> None:
    target_class = 0
    while classes >> target_class != 0:
        if (classes >> target_class) & 1:
            reach[target_class] = tokens
        target_class += 1


@kernel
def bound_prefixes(s: History, topic: int, slot: int, reach: Ints) -> None:
    """As `bound_prefix`, for each class of targets as a whole."""
    request, classes, tokens = s.requests[slot], _ALL_CLASSES >> (TARGET_CLASSES - len(reach)), 0
    if _is_forgotten(s, slot):
        _set_reach(reach, classes, request.prompt)
        return
    for segment_id in range(request.depth - 1):
        part = segment(s, slot, segment_id)
        found = find_history(s, topic, part.key)
        if found == NIL:
            break
        chain = s.history[found]
        _set_reach(reach, classes & ~chain.target_classes, tokens)
        classes, tokens = classes & chain.target_classes, min(part.end, chain.end)
    _set_reach(reach, classes, tokens)
