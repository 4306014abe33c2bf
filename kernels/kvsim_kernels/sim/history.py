"""A hash map for what is remembered of a play outside the caches. A lane's notes go when its play ends."""

from enum import IntEnum

from kvsim_kernels.jit import Int32, Ints32, Record, Table, kernel, prefetch
from kvsim_kernels.sim.hashing import Chained, mix, unchain
from kvsim_kernels.sim.paths import segment
from kvsim_kernels.sim.state import NIL, Core, OutOfRoom


class Topic(IntEnum):
    COMPUTED = 0  # by chain: how far any rank has computed it, and which did so last
    ROUTED = 1  # by chain, for each of the two roles: the same for what a router has sent
    BOUND = 3  # by conversation, for each role: its rank


class Note(Chained):
    topic: Int32
    time_ps: int
    end: Int32
    rank: Int32
    sibling: Int32  # of the same lane


class Lane(Record):
    play: int
    notes: int


class Notebook(Record):
    used: int
    free: int


class Notes(Core):
    notebook: Notebook
    notes: Table[Note]
    note_buckets: Ints32  # a power of two of them
    lanes: Table[Lane]


@kernel
def _bucket(s: Notes, topic: int, key: int) -> int:
    """A request reads several topics of one key, so those buckets are adjacent."""
    return (mix(key, 0) + topic) & (len(s.note_buckets) - 1)


@kernel
def find_note(s: Notes, topic: int, key: int) -> int:
    at = int(s.note_buckets[_bucket(s, topic, key)])
    while at != NIL and (s.notes[at].key != key or s.notes[at].topic != topic):
        at = s.notes[at].next
    return at


@kernel
def note(s: Notes, topic: int, key: int, lane: int) -> Note:
    """Find a note, or make one with an `end` of 0. A negative lane keeps it for the whole run."""
    at = find_note(s, topic, key)
    if at != NIL:
        return s.notes[at]
    at = s.notebook.free
    if at != NIL:
        s.notebook.free = s.notes[at].next
    else:
        s.notebook.used += 1
        at = s.notebook.used
        if at == len(s.notes):
            raise OutOfRoom
    made, bucket = s.notes[at], _bucket(s, topic, key)
    made.key, made.topic, made.end, made.next = key, topic, 0, s.note_buckets[bucket]
    s.note_buckets[bucket] = at
    if lane >= 0:
        made.sibling, s.lanes[lane].notes = s.lanes[lane].notes, at
    return made


@kernel
def prefetch_notes(s: Notes, slot: int) -> None:
    """Read ahead what a request's arrival looks up, so that the cache misses overlap."""
    request = s.requests[slot]
    for role in range(len(s.roles)):
        prefetch(s.notes, s.note_buckets[_bucket(s, Topic.BOUND + role, request.conversation)])
    for at in range(request.depth - 1):
        prefetch(s.notes, s.note_buckets[_bucket(s, Topic.COMPUTED, segment(s, slot, at).key)])


@kernel
def begin_play(s: Notes, lane: Lane, play: int) -> None:
    lane.play = play
    while lane.notes != NIL:
        at = lane.notes
        old = s.notes[at]
        unchain(s.note_buckets, _bucket(s, old.topic, old.key), s.notes, at)
        lane.notes, old.next, s.notebook.free = old.sibling, s.notebook.free, at


@kernel
def note_prompt(s: Notes, topic: int, slot: int) -> None:
    """Remember that the request's rank has its whole prompt."""
    request = s.requests[slot]
    for at in range(request.depth - 1):
        part = segment(s, slot, at)
        chain = note(s, topic, part.key, request.lane if part.key >= len(s.chain_start) else -1)
        chain.end, chain.rank, chain.time_ps = max(chain.end, part.end), request.rank, s.run.now_ps


@kernel
def noted_prefix(s: Notes, topic: int, slot: int, since_ps: int) -> tuple[int, int]:
    """How many tokens of a prompt were noted since then, and the rank that last had the deepest of them."""
    tokens, rank = 0, -1
    for at in range(s.requests[slot].depth - 1):
        part = segment(s, slot, at)
        found = find_note(s, topic, part.key)
        if found == NIL or s.notes[found].time_ps < since_ps:
            break
        tokens, rank = min(part.end, s.notes[found].end), s.notes[found].rank
        if tokens < part.end:
            break
    return tokens, rank
