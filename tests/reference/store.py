"""A write-through store of attention blocks, which several ranks may share. It evicts what a write needs."""

from itertools import count

from tests.reference.attention import floor_to
from tests.reference.cache import Hit
from tests.reference.host import NoTier
from tests.reference.timing import copy_ps, ps


class Store:
    def __init__(self, settings):
        self.settings = settings
        self.leases = {}  # for each key: when its lease ends, whether it was read, and a tie-breaker
        self.sequence = count()

    def find(self, key):
        return key in self.leases

    def renew(self, key, now_ps):
        if key in self.leases:
            lease_ps = ps(self.settings.lease_s)
            self.leases[key] = (now_ps + lease_ps, lease_ps > 0, next(self.sequence))

    def put(self, key, size_bytes, now_ps):
        """True if it was written."""
        if key in self.leases:
            return False
        if (len(self.leases) + 1) * size_bytes > self.settings.capacity_bytes * self.settings.high_watermark:
            victim = min(self.leases, key=self.leases.get)
            if self.leases[victim][0] > now_ps:
                return False
            del self.leases[victim]
        self.leases[key] = (now_ps, False, next(self.sequence))
        return True


class StoreClient(NoTier):
    """One rank's connector."""

    connected = True

    def __init__(self, cache, store, clock):
        self.cache, self.pool, self.settings, self.clock = cache, store, store.settings, clock
        (self.group,) = cache.groups
        self.chunk = self.settings.chunk_tokens or self.group.span_tokens
        self.private = self.settings.scope == "rank"
        self.written = {}  # tokens, for each request
        self.link_free_ps = 0

    def keys(self, request, start, end):
        """Those of whole chunks, in the order in which they will be evicted."""
        span = self.group.span_tokens
        ends = range(floor_to(start, self.chunk) + span, floor_to(end, self.chunk) + 1, span)
        keys = [request.tables[0].key(end) for end in ends]
        return keys[::-1] if self.settings.tail_first else keys

    def lookup(self, request, base):
        """The store has to hold the prefix from its first token, even where the GPU has it."""
        table, end = request.tables[0], 0
        while end + table.span < request.length and self.pool.find(table.key(end + table.span)):
            end += table.span
        end -= table.span * self.cache.options.drop_last_block
        return Hit(max(0, floor_to(end, self.chunk) - base), [[]], 0)

    def admit(self, request, base, hit):
        self.written[request] = 0
        for key in self.keys(request, 0, request.prompt):
            self.pool.renew(key, self.clock.now_ps)

    def start_loads(self, requests, now_ps):
        for request in requests:
            self.link_free_ps = max(self.link_free_ps, now_ps) + copy_ps(
                self.settings.link, request.load_bytes
            )
            request.ready_ps = self.link_free_ps + ps(self.settings.link.latency_s)

    def wait_for(self, blocks, latency_s=0.0):
        if self.cache.options.store_copies_in_step:
            self.blocked_s += latency_s + blocks * self.group.block_bytes / self.settings.link.bytes_per_s

    def keyed(self, request, tokens):
        known = request.length if self.settings.stores_output else request.prompt
        end = min(tokens, known - self.cache.options.lookahead_tokens)
        for key in self.keys(request, self.written.get(request, 0), end):
            if self.pool.put(key, self.group.store_bytes, self.clock.now_ps) and not request.decoding:
                self.wait_for(1)
        self.written[request] = max(end, self.written.get(request, 0))
