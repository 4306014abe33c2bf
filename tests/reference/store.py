"""Write-through tiers, block by block, and the connector through which one rank uses its chain of them."""

import math
from collections import defaultdict, namedtuple
from itertools import count, groupby, pairwise

from tests.reference.attention import floor_to
from tests.reference.host import NoTier
from tests.reference.timing import copy_ps, ps

# Entries sort in the order of their eviction.
Entry = namedtuple("Entry", "lease_end_ps was_read sequence size_bytes")


class Store:
    """One instance of a tier, which several ranks may share."""

    def __init__(self, settings, span):
        self.settings, self.entries, self.sequence = settings, {}, count()
        self.chunk = math.lcm(span, settings.chunk_tokens or 1)
        self.high_bytes = settings.capacity_bytes * settings.high_watermark
        self.low_bytes = self.high_bytes * (1 - settings.eviction_ratio)
        self.used_bytes = 0

    def find(self, key):
        return self.entries.get(key)

    def in_order(self, items):
        """From the order of the prompt to the order of eviction."""
        return items[::-1] if self.settings.tail_first else items

    def touch(self, keys, now_ps):
        lease_ps = ps(self.settings.lease_s)
        for key in filter(self.find, self.in_order(keys)):
            size_bytes = self.entries[key].size_bytes
            self.entries[key] = Entry(now_ps + lease_ps, lease_ps > 0, next(self.sequence), size_bytes)

    def make_room(self, size_bytes, now_ps):
        if self.used_bytes + size_bytes > self.high_bytes:
            for key in sorted(self.entries, key=self.find):
                if self.used_bytes + size_bytes <= self.low_bytes or self.find(key).lease_end_ps > now_ps:
                    return
                self.used_bytes -= self.entries.pop(key).size_bytes

    def offer(self, request, keys):
        """Only a store threshold and ARC care."""

    def write(self, keys, size_bytes, now_ps, offered_by=None):
        """Each run of missing blocks is one put, for which room is made at once. Returns the blocks written."""
        written = 0
        while keys:
            is_there, run = next(
                (there, list(run)) for there, run in groupby(keys, self.entries.__contains__)
            )
            if not is_there:
                self.make_room(len(run) * size_bytes, now_ps)
                run = run[: int(self.high_bytes - self.used_bytes) // size_bytes]
                if not run:
                    break
                for key in self.in_order(run):
                    self.entries[key] = Entry(now_ps, False, next(self.sequence), size_bytes)
                self.used_bytes += len(run) * size_bytes
                written += len(run)
            keys = keys[len(run) :]
        return written


class Connector(NoTier):
    """It writes to all its stores, and reads from the one with the longest hit."""

    connected = True

    def __init__(self, cache, stores, clock):
        self.cache, self.options, self.chain, self.clock = cache, cache.options, stores, clock
        self.private_pools = [store for store in stores if store.settings.scope == "rank"]
        self.stores_output = any(store.settings.stores_output for store in stores)
        self.link_free_ps = dict.fromkeys(stores, 0)
        # For each request:
        self.source = {}  # the store of its latest hit
        self.hit_end, self.touches_from, self.written = {}, {}, {}  # tokens, while it is admitted
        self.first_chunk = {}  # which is cached before the connector hears of the admission
        self.retried = set()

    def batches(self, request, keys):
        """A connector is handed the blocks of one segment at a time."""
        keys = list(filter(None, keys))
        cuts = [0, *(end - self.options.lookahead_tokens for end in request.segment_ends), math.inf]
        return [[key for key in keys if low < key.end <= high] for low, high in pairwise(cuts)]

    def attention_batches(self, store, request, start, end):
        table = request.tables[0]
        ends = range(floor_to(start, store.chunk) + table.span, floor_to(end, store.chunk) + 1, table.span)
        return store.in_order(self.batches(request, map(table.key, ends)))

    def hit_end_in(self, store, request, base):
        start = floor_to(base, store.chunk) * self.options.store_continues_hit
        return start + self.cache.lookup(request, store, start, request.length - 1).tokens

    def lookup(self, request, base):
        ends = {store: self.hit_end_in(store, request, base) for store in self.chain}
        self.source[request] = max(ends, key=ends.get)
        return self.cache.miss._replace(tokens=max(0, max(ends.values()) - base))

    def refuse(self, request):
        if self.options.store_skips_retried and request.prompt == request.length:
            for store in self.chain:
                table = request.tables[0]
                keys = map(table.key, range(table.span, store.chunk + 1, table.span))
                if store.chunk <= request.prompt and all(map(store.find, keys)):
                    self.retried.add(request)

    def checkpoint_batches(self, request, start):
        """The windows, states and partial blocks with which the prompt can resume from `start` or later."""
        full, *others = request.tables
        for table in [*others, full] if others else ():
            if table.group.kind == "window":
                first = floor_to(max(0, start - table.group.window_tokens), table.span)
                ends = range(first + table.span, request.prompt + 1, table.span)
            else:
                ends = range(max(1, start), request.prompt + 1)
            keys = [table.key(end) for end in ends if table is not full or end % full.span]
            yield from self.batches(request, keys)[:-1]

    def touch(self, request):
        for store in self.chain:
            attention = self.attention_batches(store, request, self.touches_from[request], request.prompt)
            if self.options.store_continues_hit:
                batches = [*self.checkpoint_batches(request, self.hit_end[request]), *attention]
            else:
                batches = [*attention, *self.checkpoint_batches(request, 0)]
            for keys in batches:
                store.touch(keys, self.clock.now_ps)

    def admit(self, request, base, hit):
        skips_head = self.options.store_continues_hit and hit.tokens > 0
        self.hit_end[request] = base + hit.tokens if hit.tokens else request.gpu_hit
        self.touches_from[request] = base * skips_head
        self.written[request] = math.inf if request in self.retried else (base + hit.tokens) * skips_head
        self.retried.discard(request)
        if hit.tokens and self.options.store_copies_in_step:
            link = self.source[request].settings.link
            self.blocked_s += link.latency_s + request.load_bytes / link.bytes_per_s
        is_adaptive = self.options.store_continues_hit and self.chain[0].settings.eviction.policy == "arc"
        if self.options.store_renews_at_admission and not is_adaptive:
            self.touch(request)
        if request in self.first_chunk:
            self.cached(request, *self.first_chunk.pop(request))

    def start_loads(self, requests, now_ps):
        for request in requests:
            store = self.source[request]
            link = store.settings.link
            self.link_free_ps[store] = max(self.link_free_ps[store], now_ps) + copy_ps(
                link, request.load_bytes
            )
            request.ready_ps = self.link_free_ps[store] + ps(link.latency_s)

    def write(self, store, request, keys, offered_by=None):
        if keys:
            group = self.cache.groups[keys[0].group]
            blocks = store.write(keys, group.store_bytes, self.clock.now_ps, offered_by)
            if self.options.store_copies_in_step and not request.decoding and store is self.chain[0]:
                self.blocked_s += blocks * group.block_bytes / store.settings.link.bytes_per_s

    def write_checkpoints(self, store, request, keys):
        """Adjoining window blocks that are kept for the same position go together, and any other block alone."""
        for number, ours in groupby(keys, lambda key: key.group):
            group = self.cache.groups[number]
            stride = group.span_tokens * (group.kind == "window")
            for batch in self.batches(request, ours)[: None if self.stores_output else -1]:
                runs = defaultdict(list)
                for place, key in enumerate(batch):
                    position = stride and request.tables[number].kept_for(key.end // stride - 1)
                    runs[key.end - place * stride, position].append(key)
                for run in runs.values():
                    self.write(store, request, run)

    def cached(self, request, tokens, new_keys):
        if request not in self.written:
            self.first_chunk[request] = (tokens, new_keys)
            return
        start, span = self.written[request], request.tables[0].span
        partial = [
            key for key in new_keys if not key.group and key.end % span and self.cache.alignment < span
        ]
        for store in self.chain if start < math.inf else ():
            known = request.length if self.stores_output else request.prompt
            end = min(tokens, known - self.options.lookahead_tokens)
            self.write_checkpoints(store, request, partial)
            batches = self.attention_batches(store, request, start, end)
            store.offer(request, sorted((key for keys in batches for key in keys), key=lambda key: key.end))
            for keys in batches:
                self.write(store, request, keys, request)
            self.write_checkpoints(store, request, [key for key in new_keys if key.group])
            self.written[request] = max(self.written[request], end)

    def forget(self, request):
        del self.written[request]

    def finish(self, request):
        if self.options.store_renews_at_finish:
            self.touch(request)
