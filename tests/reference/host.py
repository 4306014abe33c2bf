"""The SimpleCPUOffload tier: a second pool, filled eagerly or lazily. Stores end with the step."""

from itertools import dropwhile, islice

from tests.reference.attention import ceil_div
from tests.reference.pool import Pool, present
from tests.reference.timing import copy_ps, ps


class NoTier:
    """What the scheduler tells a tier, and asks of it."""

    connected = False
    private_pools = ()  # what it holds for this rank alone
    stores = ()
    blocked_s = 0.0  # the copies that the step under way waits for

    def lookup(self, request, base):
        """The hit that follows `base` tokens on the GPU."""

    def admit(self, request, base, hit):
        """The request starts to run, or to load `hit`."""

    def refuse(self, request):
        """The pool has no room for it."""

    def cached(self, request, tokens, new_keys):
        """Its GPU blocks are cached up to here."""

    def start_loads(self, requests, now_ps):
        """Set when the loads of one step end."""

    def end_load(self, request):
        pass

    def start_stores(self, batch):
        pass

    def end_stores(self):
        pass

    def forget(self, request):
        """The request was preempted."""

    def finish(self, request):
        """The request is about to release its blocks."""


class Host(NoTier):
    connected = True

    def __init__(self, cache):
        self.cache, self.gpu, self.options = cache, cache.pool, cache.options
        self.pool = Pool(cache.role.host.blocks)
        self.private_pools = [self.pool]
        self.offers = {}  # the host blocks that each request's latest lookup pinned
        self.link_free_ps = 0
        self.stores = {}  # the host block for each GPU block that this step copies

    def let_go(self, blocks):
        self.pool.release(blocks[::-1] if self.options.host_evicts_tail_first else blocks)

    def lookup(self, request, base):
        self.end_load(request)
        hit = self.cache.lookup(request, self.pool, base, request.length - 1)
        self.offers[request] = [block for blocks in hit.blocks for block in present(blocks)]
        self.pool.pin(self.offers[request])
        return hit

    def admit(self, request, base, hit):
        if not hit.tokens:
            self.end_load(request)

    def start_loads(self, requests, now_ps):
        link = self.cache.role.host.link
        size_bytes = sum(request.load_bytes for request in requests)
        self.link_free_ps = max(self.link_free_ps, now_ps) + ps(link.latency_s) + copy_ps(link, size_bytes)
        for request in requests:
            request.ready_ps = self.link_free_ps

    def end_load(self, request):
        self.let_go(self.offers.pop(request, []))

    def lacks(self, block):
        return bool(block and block.keys) and not self.pool.find(block.keys[0])

    def reserve(self, blocks):
        self.gpu.pin(blocks)
        return dict(zip(blocks, self.pool.take(len(blocks)), strict=True))

    def end_stores(self, expendable=False):
        for source, target in self.stores.items():
            for key in source.keys if self.options.host_stores_last_step else source.keys[:1]:
                self.pool.add_key(target, key)
        self.pool.release(self.stores.values())
        self.gpu.release(self.stores, expendable)
        self.stores = {}


class LazyHost(Host):
    """Copies the blocks that are next in line for GPU eviction."""

    def __init__(self, cache):
        super().__init__(cache)
        self.depth = 2 * sum(map(self.blocks_a_step, cache.groups))
        self.cursor = None

    def blocks_a_step(self, group):
        if group.kind == "state":
            return 2 * group.cached
        if group.kind == "window" and group.cached:
            return ceil_div(group.window_tokens, group.span_tokens) + 1
        return ceil_div(self.cache.role.chunk_tokens, group.span_tokens)

    def start_stores(self, batch):
        queue = self.gpu.queue()
        if self.options.lazy_scans_from_front or (self.cursor and self.cursor.ref_count):
            self.cursor = None
        if cursor := self.cursor:
            queue = islice(dropwhile(lambda block: block is not cursor, queue), 1, None)
        chosen = []
        for block in islice(queue, self.depth):
            if len(chosen) == self.pool.free:
                break
            self.cursor = block
            if self.lacks(block):
                chosen.append(block)
        self.stores = self.reserve(chosen)

    def end_stores(self):
        super().end_stores(expendable=self.options.lazy_scans_from_front)


class EagerHost(Host):
    """Copies each cached block in the step after it was computed."""

    # The engine scans the block numbers that a request was first given. It may have let a block go since, and
    # then copies whatever that block holds by now, a step early. The kernels have no block numbers, and do not.
    follows_block_numbers = True

    def __init__(self, cache):
        super().__init__(cache)
        self.seen = {}  # each request's tables as they were first filled; it may have let blocks go since
        self.scanned = {}  # how far along each of them the copying has got
        self.last_stores = {}  # of requests that have just finished; they go with the next step's
        self.storing = {}  # requests with a copy in `stores`, in order
        self.storing_next = {}  # and in `last_stores`

    def admit(self, request, base, hit):
        if self.options.host_refresh_on_hit and base:
            self.refresh(request, base)
        super().admit(request, base, hit)

    def refresh(self, request, limit):
        hit = self.cache.lookup(request, self.pool, 0, limit)
        blocks = [block for blocks in hit.blocks for block in blocks]
        self.pool.pin(blocks)
        self.let_go(blocks)

    def wants(self, block):
        return self.lacks(block) and block not in self.stores and block not in self.last_stores

    def scan(self, request, tables):
        """The blocks to copy from those that earlier steps computed, as far as the host has room."""
        known = request.length - self.options.lookahead_tokens
        tokens = min(self.cache.keyable(request.computed, self.pool), known)
        scanned = self.scanned.setdefault(request, [0] * len(tables))
        newer, chosen = self.options.host_stores_last_step, []
        for number, (table, blocks) in enumerate(zip(request.tables, tables, strict=True)):
            if not table.group.cached or (newer and table.group.kind == "state"):
                continue
            for index in range(scanned[number], min(len(blocks), tokens // table.span)):
                block, key = blocks[index], table.key((index + 1) * table.span)
                if block is None and newer:
                    block = self.gpu.find(key)
                elif block and key not in block.keys and not self.follows_block_numbers:
                    block = None
                if self.wants(block) and block not in chosen:
                    if len(chosen) == self.pool.free:
                        return chosen
                    chosen.append(block)
                scanned[number] += 1
        return chosen

    def store(self, request, blocks):
        self.stores |= self.reserve(blocks)
        if blocks:
            self.storing[request] = None

    def start_stores(self, batch):
        if self.options.host_stores_last_step:
            states = sorted(self.cache.new_states, key=lambda pair: pair[0].number)
            for request in dict.fromkeys(table.request for table, _ in states):
                for table, block in states:
                    if table in request.tables and self.wants(block) and self.pool.free:
                        self.store(request, [block])
        for request in sorted(batch, key=lambda request: request in self.seen):  # new ones first
            tables = self.seen.setdefault(request, [[] for _ in request.tables])
            for blocks, table in zip(tables, request.tables, strict=True):
                blocks += table.blocks[len(blocks) :]
            self.store(request, self.scan(request, tables))
        self.stores |= self.last_stores
        self.storing |= self.storing_next
        self.last_stores, self.storing_next = {}, {}

    def forget(self, request):
        self.seen.pop(request, None)
        self.scanned.pop(request, None)

    def finish(self, request):
        if self.options.host_stores_last_step:
            blocks = self.scan(request, [table.blocks for table in request.tables])
            full, tail = request.tables[0], self.cache.prompt_tail(request)
            partial = self.options.match_unit and tail % full.span
            if partial and len(blocks) < self.pool.free and not self.pool.find(full.key(tail)):
                block = full.blocks[tail // full.span]
                if block not in (*blocks, *self.stores, *self.last_stores):
                    blocks.append(block)
            self.last_stores |= self.reserve(blocks)
            if blocks:
                self.storing_next[request] = None
        self.forget(request)
        if request not in self.storing:
            self.settle(request)

    def end_stores(self):
        super().end_stores()
        stored, self.storing = self.storing, {}
        for request in stored:
            self.settle(request)

    def settle(self, request):
        """Once a finished request has no copy left, its whole prefix becomes the newest on the host."""
        if self.options.host_refresh_on_hit and request.finish_ps and request not in self.storing_next:
            self.refresh(request, request.length)
