"""Eviction policies, block by block: a queue that is sorted for each victim, and a plain search of the future."""

import math
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from itertools import count

from tests.reference.timing import ps

SPARE = 1e12  # when a checkpoint is due that a deeper one has superseded
Place = namedtuple("Place", "namespace position span checkpoint end prefix")


@dataclass
class History:
    created_ps: int
    hits: int = 0
    is_fresh: bool = True


@dataclass
class Mark:
    is_pinned: bool
    value: float
    tie: tuple
    used_ps: int
    hint: bool
    owner: object = None

    @property
    def rank(self):
        return self.is_pinned, self.value


class World:
    """The clock, and which of the stream's requests have yet to be admitted."""

    def __init__(self, cluster, requests, one_at_a_time=False):
        self.cluster, self.requests, self.one_at_a_time = cluster, requests, one_at_a_time
        self.lookahead = cluster.deployment.serving.engine.lookahead_tokens
        self.served, self.admitted_ps = set(), {}  # by `own_tokens`, which the phases of a request share

    @property
    def now_ps(self):
        return self.cluster.now_ps

    @property
    def last_sent(self):
        if self.one_at_a_time:
            return sum(request.finish_ps is not None for request in self.requests)
        return sum(request.sent_ps <= self.now_ps for request in self.requests) - 1

    def admit(self, request):
        self.served.add(request.own_tokens)
        self.admitted_ps.setdefault(request.own_tokens, self.now_ps)

    def is_on_path(self, request, end, prefix):
        return request.prefix(end + self.lookahead) == prefix and prefix is not request.own_tokens

    def next_use(self, end, prefix):
        """The number of the first request to come that could hit the block which ends at `end`."""
        for number, request in enumerate(self.requests):
            wants = prefix is request.own_tokens or (
                end < request.prompt and self.is_on_path(request, end, prefix)
            )
            if wants and request.own_tokens not in self.served:
                return number
        return math.inf


def value_of(policy, used_ps, created_ps, hits, hint, is_prompt):
    if not isinstance(policy, str):
        return policy.function(used_ps / 1e12, created_ps / 1e12, max(0, hits), None, None, float(hint))
    return {
        "lru": 0,
        "lfu": hits,
        "slru": hits > 0,
        "arc": hits > 0,
        "fifo": created_ps,
        "priority": is_prompt,
    }[policy]


class Queue:
    """What a cache may evict. It stands in for an ordered dict of the cache's items, which are blocks or keys.

    Of the cache it needs `place(item)`, `history(item)`, `places()` of all that it holds, and `is_copy(item)`.
    """

    def __init__(self, world, eviction, cache, capacity, unit=1):
        self.world, self.cache, self.policy, self.keeps = (
            world,
            cache,
            eviction.policy,
            eviction.keeps_expired,
        )
        self.ttl_ps = ps(eviction.ttl_s) * (self.policy != "optimal")
        self.marks, self.sequence = {}, count()
        self.unit, self.capacity = unit, capacity // unit * unit
        self.ghosts, self.returning, self.target = (OrderedDict(), OrderedDict()), [0, 0], 0.0
        self.shielded = {}

    def __len__(self):
        return len(self.marks)

    def __contains__(self, item):
        return item in self.marks

    def __iter__(self):
        return iter(sorted(self.marks, key=lambda item: (self.marks[item].rank, self.marks[item].tie)))

    def __setitem__(self, item, _):
        self.add(item, self.world.now_ps)

    def __delitem__(self, item):
        del self.marks[item]

    def pop(self, item, default):
        return self.marks.pop(item, default)

    def due(self, item):
        world, place = self.world, self.cache.place(item)
        if self.policy == "optimal" and self.cache.is_copy(item):
            return math.inf
        number = world.next_use(place.end, place.prefix)
        if place.checkpoint and number < math.inf:
            user = world.requests[number]
            for other in self.cache.places():
                is_deeper = (
                    other.namespace == place.namespace and other.position >= place.position + place.checkpoint
                )
                if is_deeper and other.end < user.prompt and world.is_on_path(user, other.end, other.prefix):
                    return SPARE
        return number

    def value(self, item, used_ps, hint):
        history, is_prompt = self.cache.history(item), isinstance(self.cache.place(item).prefix, int)
        if self.policy == "lru" and not self.ttl_ps:
            return used_ps
        return value_of(self.policy, used_ps, history.created_ps, history.hits, hint, is_prompt)

    def add(self, item, used_ps, owner=None):
        history, place, due = self.cache.history(item), self.cache.place(item), self.due(item)
        if history.is_fresh:
            history.is_fresh = False
            self.recall(place)
        hint, tie = due < SPARE, (next(self.sequence),)
        if self.policy == "optimal":
            value = -due + (due == SPARE) * used_ps / 1e12
            tie = (-place.namespace, -place.position) if hint else tie
        else:
            value = self.value(item, used_ps, hint)
        self.marks[item] = Mark(hint and self.ttl_ps > 0, value, tie, used_ps, hint, owner)

    def was_hit(self, item):
        if item in self.marks and self.policy not in ("arc", "optimal"):
            mark = self.marks[item]
            mark.value = self.value(item, mark.used_ps, mark.hint)

    def recall(self, place):
        for side in (0, 1):
            if place in self.ghosts[side]:
                own, rival = (len(self.ghosts[each]) + self.returning[each] for each in (side, 1 - side))
                step = max(1, rival / own) * (place.position % self.unit == 0)
                self.target = (
                    max(self.target - step, 0)
                    if side
                    else min(self.target + step, self.capacity // self.unit)
                )
                del self.ghosts[side][place]
                self.returning[side] += 1

    def adaptive_victim(self, order):
        head = self.marks[order[0]]
        if head.value:
            return order[0]
        recent = sum(not mark.value for mark in (*self.marks.values(), *self.shielded.values()))
        frequent = next((item for item in order if self.marks[item].rank == (head.is_pinned, True)), None)
        if frequent is not None and recent <= (int(self.target) - 1) * self.unit:
            return frequent
        owned = [
            item
            for item in order
            if (self.marks[item].rank, self.marks[item].owner) == (head.rank, head.owner)
        ]
        return max(owned, key=lambda item: self.cache.place(item).position) if head.owner else order[0]

    def popitem(self, last):
        order = list(self)
        victim = self.adaptive_victim(order) if self.policy == "arc" else order[0]
        mark = self.marks.pop(victim)
        if self.policy == "arc":
            place, side = self.cache.place(victim), int(mark.value)
            for ghosts in self.ghosts:
                ghosts.pop(place, None)
            self.ghosts[side][place] = None
            while len(self.ghosts[side]) > max(0, self.capacity - self.returning[side]):
                self.ghosts[side].popitem(last=False)
        return victim, None

    def review(self):
        """A request has arrived. Returns the items that have expired, and are gone from the queue."""
        expired = [item for item in self if 0 < self.ttl_ps < self.world.now_ps - self.marks[item].used_ps]
        for item in expired:
            self.marks[item].is_pinned = False
        if self.policy == "optimal":
            for item in [item for item in self if self.marks[item].value >= -self.world.last_sent]:
                self.add(item, self.world.now_ps)
        return [] if self.keeps else [item for item in expired if self.marks.pop(item)]
