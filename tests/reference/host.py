"""The SimpleCPUOffload tier: a second pool, filled eagerly or lazily. Stores end with a step."""

from collections import Counter, namedtuple
from itertools import dropwhile, islice

from tests.reference.attention import ceil_div
from tests.reference.pool import Pool, present

Batch = namedtuple("Batch", "end_ps stores finished")


class NoTier:
    """What the scheduler tells a tier, and asks of it."""

    connected = False
    private_pools = ()  # what it holds for this rank alone
    blocked_s = 0.0  # the copies that the step under way waits for

    def seen_by(self, request, pool):
        return pool

    def lookup(self, request, base):
        """The hit that follows `base` tokens on the GPU."""

    def ready_ps(self, request, base, hit):
        """Until when it has to wait in the queue for `hit`."""
        return 0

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

    def has_due_stores(self):
        return False

    def end_prefill(self, running):
        """A step with prefill in it has ended."""

    def end_stores(self):
        pass

    def forget(self, request):
        """The request was preempted."""

    def finish(self, request):
        """The request is about to release its blocks."""


class Host(NoTier):
    connected = True

    def __init__(self, cache, wiring):
        self.cache, self.gpu, self.options = cache, cache.pool, cache.options
        self.wiring, self.clock = wiring, wiring.clock
        self.pool = Pool(cache.role.host.blocks)
        self.private_pools = [self.pool]
        self.offers = {}  # the host blocks that each request's latest lookup pinned
        self.unsent_bytes = 0
        self.late = []  # the stores of earlier steps that the link has yet to carry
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
        route = self.wiring.host_in
        end_ps = route.send(sum(request.load_bytes for request in requests))
        for request in requests:
            request.ready_ps = end_ps + route.latency_ps

    def end_load(self, request):
        self.let_go(self.offers.pop(request, []))

    def lacks(self, block):
        return bool(block and block.keys) and not self.pool.find(block.keys[0])

    def reserve(self, blocks):
        self.gpu.pin(blocks)
        self.unsent_bytes += sum(self.cache.groups[block.keys[0].group].block_bytes for block in blocks)
        return dict(zip(blocks, self.pool.take(len(blocks)), strict=True))

    def send(self):
        if self.unsent_bytes:
            self.clock.wake_at(self.wiring.host_out.send(self.unsent_bytes), self)
            self.unsent_bytes = 0

    def has_due_stores(self):
        return bool(self.stores or (self.late and self.late[0].end_ps <= self.clock.now_ps))

    def end_stores(self, expendable=False, quick=(), finished=()):
        """Returns those of the finished requests whose last copy has ended."""
        slow = {source: target for source, target in self.stores.items() if source not in quick}
        end_ps, stores, self.stores = self.wiring.host_out.end_ps, self.stores, {}
        if end_ps > self.clock.now_ps and (slow or finished):
            self.late.append(Batch(end_ps, slow, finished))
            stores, finished = {source: stores[source] for source in stores if source in quick}, ()
        due = [batch for batch in self.late if batch.end_ps <= self.clock.now_ps]
        del self.late[: len(due)]
        stores = {source: target for batch in due for source, target in batch.stores.items()} | stores
        for source, target in stores.items():
            for key in source.keys if self.options.host_stores_last_step else source.keys[:1]:
                self.pool.add_key(target, key)
        self.pool.release(stores.values())
        self.gpu.release(stores, expendable)
        return [*(request for batch in due for request in batch.finished), *finished]


class LazyHost(Host):
    """Copies the blocks that are next in line for GPU eviction."""

    def __init__(self, cache, wiring):
        super().__init__(cache, wiring)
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
        self.send()

    def end_stores(self):
        super().end_stores(expendable=self.options.lazy_scans_from_front)


class EagerHost(Host):
    """Copies each cached block in the step after it was computed."""

    # The engine scans the block numbers that a request was first given. It may have let a block go since, and
    # then copies whatever that block holds by now, a step early. The kernels have no block numbers, and do not.
    follows_block_numbers = True

    def __init__(self, cache, wiring):
        super().__init__(cache, wiring)
        self.seen = {}  # each request's tables as they were first filled; it may have let blocks go since
        self.scanned = {}  # how far along each of them the copying has got
        self.last_stores = {}  # of requests that have just finished; they go with the next step's
        self.storing = set()  # requests with a copy in `stores`
        self.finished, self.finished_next = (
            [],
            [],
        )  # whose prefix is refreshed once those, or `last_stores`, have ended
        self.output_bytes = Counter()  # of each request, which take their time on the link when it ends
        self.quick = (
            set()
        )  # the blocks in `stores` that only a decoding request uses, which end with the step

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
        return self.lacks(block) and not self.is_copying(block)

    def is_copying(self, block):
        return any(
            block in stores
            for stores in (self.stores, self.last_stores, *(each.stores for each in self.late))
        )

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
        unsent_bytes, generated = self.unsent_bytes, request.length - request.prompt
        self.stores |= self.reserve(blocks)
        if blocks:
            self.storing.add(request)
        if request.decoding and generated > 1:
            self.output_bytes[request] += self.unsent_bytes - unsent_bytes
            self.unsent_bytes = unsent_bytes
            if generated + int(request.carry + self.clock.deployment.acceptance_length) < request.output:
                self.quick.update(
                    block for block in blocks if len(block.keys) == 1 and not block.keys[0].group
                )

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
        self.finished += self.finished_next
        self.last_stores, self.finished_next = {}, []
        self.send()

    def forget(self, request):
        self.seen.pop(request, None)
        self.scanned.pop(request, None)

    def finish(self, request):
        blocks = []
        self.unsent_bytes += self.output_bytes.pop(request, 0)
        if self.options.host_stores_last_step:
            blocks = self.scan(request, [table.blocks for table in request.tables])
            full, tail = request.tables[0], self.cache.prompt_tail(request)
            partial = self.options.match_unit and tail % full.span
            if partial and len(blocks) < self.pool.free and not self.pool.find(full.key(tail)):
                block = full.blocks[tail // full.span]
                if block not in blocks and not self.is_copying(block):
                    blocks.append(block)
            self.last_stores |= self.reserve(blocks)
        self.forget(request)
        if not self.options.host_refresh_on_hit:
            return
        if blocks:
            self.finished_next.append(request)
        elif request in self.storing or self.late:
            self.finished.append(request)
        else:
            self.refresh(request, request.length)

    def end_stores(self):
        """Once a finished request has no copy left, its whole prefix becomes the newest on the host."""
        for request in super().end_stores(quick=self.quick, finished=self.finished):
            self.refresh(request, request.length)
        self.storing, self.finished, self.quick = set(), [], set()
