"""The rules in which the OffloadingConnector and LMCache differ from Mooncake's connector."""

import math

from tests.reference.attention import floor_to
from tests.reference.cache import Hit
from tests.reference.store import StoreClient


class Connector(StoreClient):
    def __init__(self, cache, store, clock):
        super().__init__(cache, store, clock)
        self.options = cache.options
        self.renews_from = {}  # for each admitted request
        self.first_chunk = {}  # it is keyed before the tier hears of the admission
        self.retried = set()

    def lookup(self, request, base):
        if not self.options.store_continues_hit:
            return super().lookup(request, base)
        table, end = request.tables[0], floor_to(base, self.chunk)
        while end + table.span < request.length and self.pool.find(table.key(end + table.span)):
            end += table.span
        end -= table.span * self.options.drop_last_block
        return Hit(max(0, floor_to(end, self.chunk) - base), [[]], 0)

    def refuse(self, request):
        if self.options.lmcache_skips_retried and self.chunk <= request.prompt == request.length:
            if all(map(self.pool.find, self.keys(request, 0, self.chunk))):
                self.retried.add(request)

    def renew(self, request):
        for key in self.keys(request, self.renews_from[request], request.prompt):
            self.pool.renew(key, self.clock.now_ps)

    def admit(self, request, base, hit):
        skips_head = self.options.store_continues_hit and hit.tokens > 0
        self.renews_from[request] = base * skips_head
        self.written[request] = math.inf if request in self.retried else (base + hit.tokens) * skips_head
        self.retried.discard(request)
        if hit.tokens:
            self.wait_for(hit.tokens // self.group.span_tokens, self.settings.link.latency_s)
        if self.options.store_renews_at_admission:
            self.renew(request)
        self.keyed(request, self.first_chunk.pop(request, 0))

    def keyed(self, request, tokens):
        if request not in self.renews_from:
            self.first_chunk[request] = tokens
        elif self.written[request] < tokens:
            super().keyed(request, tokens)

    def forget(self, request):
        del self.renews_from[request]

    def finish(self, request):
        if self.options.store_renews_at_finish:
            self.renew(request)
