"""One rank's chain of tiers: what can be read from it, and how writes and reads pass through it."""

from itertools import groupby

from tests.reference.links import Hold, pinned
from tests.reference.timing import ps


class View:
    """What some stores can serve, between them."""

    def __init__(self, stores, clock):
        self.stores, self.clock, self.chunk = stores, clock, stores[0].chunk

    def find(self, key):
        for store in self.stores:
            store.sweep(self.clock.now_ps)
        is_there = any(
            store.find(key) and all(hold.end_ps <= self.clock.now_ps for hold in store.hidden.get(key, ()))
            for store in self.stores
        )
        return is_there or None  # as a pool has no block


class Level:
    def __init__(self, store, wiring, is_first):
        self.store, self.settings, self.disk = store, store.settings, store.settings.disk
        self.reads, self.writes = (
            wiring.to_tier(store.settings, is_first, writes) for writes in (False, True)
        )
        self.staged, self.promotes = (self.disk.staged, self.disk.promotes) if self.disk else (False, False)
        self.unsent = None  # the hold of what has been written since the last send


class Chain:
    """A size is a block's bytes on one GPU, and as stored."""

    def __init__(self, stores, wiring, renews_first):
        self.clock, self.renews_first = wiring.clock, renews_first
        self.levels = [Level(store, wiring, store is stores[0]) for store in stores]
        self.first, *self.lower = self.levels
        self.near, self.whole = View(stores[:1], self.clock), View(stores, self.clock)
        self.source = []  # holds on the host pool above it
        self.promotion = Hold(0)

    def room(self, level):
        store, now_ps = level.store, self.clock.now_ps
        store.sweep(now_ps)
        writing, evicts = (
            pinned(store.writing, now_ps),
            level.settings.evicts and not level.settings.sweep_period_s,
        )
        room = int(store.high_bytes) - (
            writing + pinned(store.lending, now_ps) if evicts else store.used_bytes
        )
        if level.disk and level.disk.queue_bytes:
            room = min(room, level.disk.queue_bytes - writing)
        return max(0, room)

    def insert(self, level, run, size, hold, offered_by=None):
        run = run[: self.room(level) // size[1]]
        run = run and level.store.insert(run, size[1], self.clock.now_ps, offered_by)
        for key in run:
            level.store.hidden.setdefault(key, []).append(hold)
        return run

    def wants(self, level, key):
        below = self.lower[0] if self.lower and level is self.first else None
        return level.store.wants(key) and not (
            below and not (below.promotes or below.staged) and below.store.find(key)
        )

    def put(self, level, keys, size, offered_by=None):
        """Each run of missing blocks is one put, for which room is made at once. Yields those that went in."""
        store = level.store
        store.sweep(self.clock.now_ps)
        in_turn = (
            level.settings.write_renews and level.settings.appends_head_first and level is not self.first
        )
        if not offered_by:
            store.count_offers(keys)
        if level.settings.write_renews and not in_turn and (self.renews_first or level is not self.first):
            store.touch(keys, self.clock.now_ps)
        while keys:
            is_wanted, run = next(
                (each, list(run)) for each, run in groupby(keys, lambda key: self.wants(level, key))
            )
            if in_turn and not is_wanted:
                store.touch(run, self.clock.now_ps, head_first=True)
            if is_wanted:
                hold = level.unsent or Hold(0)
                if not (run := self.insert(level, run, size, hold, offered_by)):
                    return
                if not level.unsent:
                    store.writing.append(hold)
                level.unsent, hold.amount = hold, hold.amount + len(run) * size[1]
                level.writes.add(len(run) * size[0], len(run) * size[1])
                yield run
            keys = keys[len(run) :]

    def write(self, keys, size, offered_by=None):
        """True if the first store took any. What it takes goes on to all below."""
        runs, offers_all = 0, self.first.settings.appends_head_first
        for level in self.lower if offers_all else ():
            list(self.put(level, keys, size))
        for run in self.put(self.first, keys, size, offered_by):
            runs += 1
            for level in () if offers_all else self.lower:
                list(self.put(level, run, size))
        return runs > 0

    def send_writes(self, after_ps):
        source = self.source
        for level in self.levels:
            if not level.unsent:
                source = level.store.lending
                continue
            if level.writes.gpu_bytes:
                after_ps = max(after_ps, level.writes.send())
            after_ps += ps(level.disk.write_delay_s) if level.disk else 0
            level.unsent.end_ps = after_ps
            source.append(level.unsent)
            source, level.unsent = level.store.lending, None

    def source_of(self, key):
        return next((level for level in self.levels if level.store.find(key)), None)

    def gather(self, keys, size):
        """Batch the reads of those that the first store lacks, and return how many they are."""
        blocks = 0
        while keys:
            level, run = next((level, list(run)) for level, run in groupby(keys, self.source_of))
            blocks += len(run) * (level is not self.first)
            if level in self.lower:
                level.reads.add(len(run) * size[0], len(run) * size[1])
                level.store.touch(run, self.clock.now_ps)
                if level.promotes:
                    self.insert(self.first, run, size, self.promotion)
            keys = keys[len(run) :]
        return blocks

    def gather_all(self, batches, size):
        """Read all from the next level, whether the first store has it or not."""
        below, blocks = self.lower[0], sum(map(len, batches))
        below.reads.add(blocks * size[0], blocks * size[1])
        self.first.store.make_room(blocks * size[1] * below.promotes, self.clock.now_ps)
        for keys in batches:
            below.store.touch(keys, self.clock.now_ps, head_first=True)
            while keys and below.promotes:
                is_there, run = next(
                    (each, list(run)) for each, run in groupby(keys, self.first.store.entries.__contains__)
                )
                if not is_there:
                    self.insert(self.first, run, size, self.promotion)
                keys = keys[len(run) :]
        return 0

    def send_gathered(self, blocking):
        """When the reads end, and their bytes on one GPU."""
        now_ps, gpu_bytes = self.clock.now_ps, sum(level.reads.gpu_bytes for level in self.lower)
        amount = sum(level.reads.stored_bytes for level in self.lower if level.staged or level.promotes)
        waits_ps = [
            level.reads.send_blocking() if blocking else level.reads.send() - now_ps for level in self.lower
        ]
        self.first.store.lending.append(Hold(amount, now_ps + max(waits_ps)))
        self.promotion.end_ps, self.promotion = now_ps + max(waits_ps), Hold(0)
        return now_ps + (sum(waits_ps) if blocking else max(waits_ps)), gpu_bytes

    def read(self, gpu_bytes, size, blocking):
        """From the first store. Returns when that ends."""
        now_ps, route = self.clock.now_ps, self.first.reads
        if gpu_bytes <= 0:
            return now_ps
        route.add(gpu_bytes, round(gpu_bytes * size[1] / size[0]))
        return now_ps + route.send_blocking() if blocking else route.send()

    def latency_ps(self, levels):
        return max(level.reads.latency_ps for level in levels)
