"""Pools and stores under a policy, and the scheduler's two calls to them: at an arrival and at an admission."""

from collections import Counter
from functools import partial
from math import ceil

from kvsim.spec import Eviction
from tests.reference.policy import History, Place, Queue
from tests.reference.store import Store
from tests.reference.timing import ps


def place_of(groups, key):
    group = groups[key.group]
    if group.kind == "state" or key.end % group.span_tokens:
        return Place(key.group or len(groups), key.end, 1, 1, key.end, key.prefix)
    checkpoint = (group.kind == "window") * (ceil(group.window_tokens / group.span_tokens) + 1)
    return Place(key.group, key.end // group.span_tokens, group.span_tokens, checkpoint, key.end, key.prefix)


def place_in_store(groups, chunk, key):
    """An attention block has the name of its chunk, and is of use only with all of that."""
    place = place_of(groups, key)
    return place if place.namespace else place._replace(end=ceil(place.end / chunk) * chunk)


def is_asked(world, request, place, start=0):
    return (
        start < place.position * place.span
        and place.end <= request.prompt
        and world.is_on_path(request, place.end, place.prefix)
    )


class GovernedPool:
    """Gives a `Pool` its queues, and keeps the history of its blocks."""

    def __init__(self, world, pool, groups, is_gpu):
        self.world, self.pool, self.groups, self.is_gpu = world, pool, groups, is_gpu
        self.histories, self.queues = {}, []
        pool.governor = self

    def queue(self, eviction, capacity, plain):
        if eviction == Eviction():
            return plain
        self.queues.append(Queue(self.world, eviction, self, capacity))
        return self.queues[-1]

    def taken(self, block):
        self.histories[block] = History(self.world.now_ps)

    def keyed(self, block, request):
        if self.is_gpu and len(block.keys) == 1:
            if block.keys[0].group:  # a state that has moved on in its block is another
                self.taken(block)
            self.histories[block].created_ps = self.world.admitted_ps[request.own_tokens]

    def own_key(self, block):
        return max(block.keys, key=lambda key: key.end)

    def place(self, block):
        return place_of(self.groups, self.own_key(block))

    def places(self):
        return (place_of(self.groups, key) for key in self.pool.copies)

    def history(self, block):
        return self.histories[block]

    def is_copy(self, block):
        return self.pool.find(self.own_key(block)) is not block

    def count_hits(self, request, gpu_hit, host_hit):
        for block in {block: None for blocks in self.pool.copies.values() for block in blocks}:
            if is_asked(self.world, request, self.place(block)):
                self.histories[block].hits += 1
                for queue in self.queues:
                    queue.was_hit(block)

    def review(self):
        for queue in self.queues:
            queue.returning = [0, 0]
            for block in queue.review():
                self.pool.erase_keys(block)
                if queue is self.pool.cached:
                    self.pool.expendable[block] = None
                    self.pool.expendable.move_to_end(block, last=False)


class GovernedStore(Store):
    """`entries` has the history of all that it holds. A key is in the queue, or else under a lease."""

    def start(self, world, place, block_bytes, span, follows_requests):
        self.world, self.place, self.block_bytes, self.follows_requests = (
            world,
            place,
            block_bytes,
            follows_requests,
        )
        capacity = self.settings.capacity_bytes // block_bytes
        self.queue = Queue(world, self.settings.eviction, self, capacity, self.chunk // span)
        self.leases, self.offers = {}, Counter()
        self.is_adaptive = self.queue.policy == "arc" and follows_requests

    def places(self):
        return map(self.place, self.entries)

    def history(self, key):
        return self.entries[key]

    def is_copy(self, key):
        return False

    def remove(self, key):
        del self.entries[key]
        self.used_bytes -= self.block_bytes

    def touch(self, keys, now_ps, head_first=False):
        self.sweep(now_ps)
        for key in filter(self.find, keys if head_first else self.in_order(keys)):
            self.queue.pop(key, None)
            self.leases.pop(key, None)
            if self.settings.lease_s:
                self.leases[key] = now_ps + ps(self.settings.lease_s)
            else:
                self.queue.add(key, now_ps)

    def end_leases(self):
        for key, end_ps in list(self.leases.items()):
            if end_ps <= self.world.now_ps:
                self.queue.add(key, self.leases.pop(key))

    def make_room(self, size_bytes, now_ps):
        if self.used_bytes + size_bytes > self.high_bytes:
            self.end_leases()
            while self.used_bytes + size_bytes > self.low_bytes and self.queue:
                self.remove(self.queue.popitem(last=False)[0])

    def wants(self, key):
        return key not in self.entries and self.offers[key] >= self.settings.store_threshold

    def recall(self, keys):
        self.queue.returning = [0, 0]
        for key in reversed(keys):
            self.queue.recall(self.place(key))

    def offer(self, request, keys):
        """A request's attention blocks, all at once and before any is written."""
        queue = self.queue
        self.offers.update(keys)
        if self.is_adaptive and keys:
            queue.shielded = {key: queue.marks.pop(key) for key in keys if key in queue}
            for mark in queue.shielded.values():
                mark.owner = mark.owner if mark.value else request
            self.recall(wanted := list(filter(self.wants, keys)))
            if wanted:
                self.make_room(len(wanted) * self.block_bytes, self.world.now_ps)
            queue.marks |= queue.shielded
            queue.shielded = {}

    def count_offers(self, keys):
        self.offers.update(keys)

    def insert(self, run, size_bytes, now_ps, offered_by=None):
        self.recall(run)
        self.make_room(len(run) * size_bytes, now_ps)
        run = run[: int(self.high_bytes - self.used_bytes) // size_bytes]
        self.entries |= {key: History(now_ps) for key in run}
        for key in run if self.settings.appends_head_first else self.in_order(run):
            self.queue.add(key, now_ps, offered_by if self.is_adaptive else None)
        self.used_bytes += len(run) * size_bytes
        return run

    def count_hits(self, request, gpu_hit, host_hit):
        loads = host_hit > 0 and self.follows_requests
        for key, history in self.entries.items():
            place = self.place(key)
            if is_asked(self.world, request, place, gpu_hit * loads):
                history.hits += 1
                self.queue.was_hit(key)
                is_loaded = (
                    loads and place.namespace == 0 and place.position * place.span <= gpu_hit + host_hit
                )
                if is_loaded and self.is_adaptive and key in self.queue and not self.queue.marks[key].value:
                    self.queue.marks[key].owner = request

    def review(self):
        self.end_leases()
        for key in self.queue.review():
            self.remove(key)


def store_class(tier):
    return Store if (tier.eviction, tier.store_threshold) == (Eviction(), 1) else GovernedStore


def has_policies(deployment):
    pools = [pool for role in deployment.roles for pool in (role, role.host) if pool]
    return any(pool.eviction != Eviction() for pool in pools) or GovernedStore in map(
        store_class, deployment.tiers
    )


class Governor:
    """All of one rank's caches that have a policy."""

    def __init__(self, world, caches):
        self.world, self.caches, self.has_arrivals, self.counted = world, caches, False, set()

    def review(self):
        if self.has_arrivals:
            self.has_arrivals = False
            for cache in self.caches:
                cache.review()

    def admit(self, request, gpu_hit, host_hit):
        self.world.admit(request)
        if request not in self.counted:
            self.counted.add(request)
            for cache in self.caches:
                cache.count_hits(request, gpu_hit, host_hit)

    def preempt(self, request):
        self.world.served.discard(request.own_tokens)


def govern(world, rank):
    """Put a vLLM rank's caches under their policies."""
    cache, role, caches = rank.cache, rank.role, []
    host = role.host.eviction if role.host else Eviction()
    if role.eviction != Eviction() or (cache.is_exclusive and host != Eviction()):
        caches.append(gpu := GovernedPool(world, cache.pool, cache.groups, is_gpu=True))
        cache.pool.cached = gpu.queue(role.eviction, cache.pool.size, cache.pool.cached)
        if cache.is_exclusive:
            cache.pool.host = gpu.queue(host, role.host.blocks, cache.pool.host)
    if host != Eviction() and not cache.is_exclusive:
        caches.append(below := GovernedPool(world, rank.tier.pool, cache.groups, is_gpu=False))
        rank.tier.pool.cached = below.queue(host, role.host.blocks, None)
    for store in rank.tier.stores if role.uses_store else ():
        if isinstance(store, GovernedStore):
            full = cache.groups[0]
            place = partial(place_in_store, cache.groups, rank.tier.stores[0].chunk)
            store.start(world, place, full.store_bytes, full.span_tokens, role.engine.store_continues_hit)
            caches.append(store)
    cache.governor = Governor(world, caches)
