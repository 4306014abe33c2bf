"""Write-through tiers, block by block, and the connector through which one rank uses its chain of them."""

import math
from collections import defaultdict, namedtuple
from itertools import count, groupby, pairwise

from tests.reference.attention import Key, ceil_div, floor_to
from tests.reference.chain import Chain, View
from tests.reference.host import NoTier
from tests.reference.timing import ps

# Entries sort in the order of their eviction.
Entry = namedtuple("Entry", "lease_end_ps was_read sequence size_bytes")


class Store:
    """One instance of a tier, which several ranks may share."""

    def __init__(self, settings, span):
        self.settings, self.entries, self.sequence = settings, {}, count()
        self.chunk = math.lcm(span, settings.chunk_tokens or 1)
        self.high_bytes = settings.capacity_bytes * (
            1 if settings.sweep_period_s else settings.high_watermark
        )
        self.low_bytes = self.high_bytes * (1 - settings.eviction_ratio)
        self.used_bytes, self.chunk_bytes, self.sweeps = 0, 0, 0
        self.hidden = {}  # for each key, the holds of the writes that have to end before it can be read
        self.writing, self.lending = [], []  # the holds of transfers into it, and of those to and from below

    def find(self, key):
        return self.entries.get(key)

    def in_order(self, items):
        """From the order of the prompt to the order of eviction."""
        return items[::-1] if self.settings.tail_first else items

    def hold_whole_chunks(self, group):
        self.chunk_bytes = self.chunk // group.span_tokens * group.store_bytes
        if self.chunk > group.span_tokens:
            self.high_bytes, self.low_bytes = (
                floor_to(int(each), self.chunk_bytes) for each in (self.high_bytes, self.low_bytes)
            )

    def sweep(self, now_ps):
        settings = self.settings
        while settings.sweep_period_s and (self.sweeps + 1) * ps(settings.sweep_period_s) <= now_ps:
            self.sweeps += 1
            if (
                self.used_bytes / settings.capacity_bytes >= settings.high_watermark
                and settings.eviction_ratio
            ):
                chunks = max(1, int(self.used_bytes // self.chunk_bytes * settings.eviction_ratio))
                left_bytes = self.used_bytes - chunks * self.chunk_bytes
                for key in sorted(self.entries, key=self.find):
                    if self.used_bytes > left_bytes:
                        self.used_bytes -= self.entries.pop(key).size_bytes

    def touch(self, keys, now_ps, head_first=False):
        self.sweep(now_ps)
        lease_ps = ps(self.settings.lease_s)
        for key in filter(self.find, keys if head_first else self.in_order(keys)):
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

    def count_offers(self, keys):
        """As `offer`, for blocks that come alone."""

    def wants(self, key):
        return key not in self.entries

    def insert(self, run, size_bytes, now_ps, offered_by=None):
        """Make room for a run of missing blocks at once, and return as many of them as then fit."""
        self.make_room(len(run) * size_bytes, now_ps)
        run = run[: int(self.high_bytes - self.used_bytes) // size_bytes]
        for key in run if self.settings.appends_head_first else self.in_order(run):
            self.entries[key] = Entry(now_ps, False, next(self.sequence), size_bytes)
        self.used_bytes += len(run) * size_bytes
        return run


class ByChunk:
    """A view, as one request's lookup sees it."""

    def __init__(self, view, name):
        self.chunk, self.find = view.chunk, lambda key: view.find(name(key))


class Connector(NoTier):
    connected = True

    def __init__(self, cache, stores, private, wiring):
        self.cache, self.options, self.stores, self.clock = cache, cache.options, stores, wiring.clock
        self.chain, self.store = Chain(stores, wiring, renews_first=False), stores[0]
        self.private_pools = [View([store], self.clock) for store in private]
        self.stores_output = any(store.settings.stores_output for store in stores)
        self.below = self.chain.lower[0] if self.chain.lower else None
        for store in stores:
            store.hold_whole_chunks(cache.groups[0])
        # For each request:
        self.found = {}  # where its latest lookup ended in the first store, and in all
        self.hit_end, self.touches_from, self.written, self.offered = (
            {},
            {},
            {},
            {},
        )  # tokens, while it is admitted
        self.first_chunk = {}  # which is cached before the connector hears of the admission
        self.stagings = defaultdict(list)  # their ranges of tokens, since it was last admitted
        self.reads_below, self.retried, self.writers = set(), set(), set()

    def size_of(self, number):
        group = self.cache.groups[number]
        return group.block_bytes, group.store_bytes

    def named_at(self, key):
        """A whole attention block is named by the last token of its chunk."""
        is_whole = key.group == 0 and key.end % self.cache.groups[0].span_tokens == 0
        return ceil_div(key.end, self.store.chunk) * self.store.chunk if is_whole else key.end

    def stored_key(self, request, key):
        covered = self.named_at(key) + self.options.lookahead_tokens if key else math.inf
        return Key(key.group, key.end, request.prefix(covered)) if covered <= request.length else None

    def seen_by(self, request, view):
        return ByChunk(view, lambda key: self.stored_key(request, key))

    def batches(self, request, keys):
        """A connector is handed the blocks of one segment at a time."""
        keys = [stored for key in keys if (stored := self.stored_key(request, key))]
        cuts = [0, *(end - self.options.lookahead_tokens for end in request.segment_ends), math.inf]
        return [[key for key in keys if low < self.named_at(key) <= high] for low, high in pairwise(cuts)]

    def attention_batches(self, store, request, start, end):
        table = request.tables[0]
        ends = range(floor_to(start, store.chunk) + table.span, floor_to(end, store.chunk) + 1, table.span)
        return store.in_order(self.batches(request, map(table.key, ends)))

    def missing_bytes(self, request, start, end):
        self.store.sweep(self.clock.now_ps)
        keys = [key for keys in self.attention_batches(self.store, request, start, end) for key in keys]
        return sum(not self.store.find(key) for key in keys) * self.size_of(0)[1]

    def reach(self, request, view, start, limit):
        return start + self.cache.lookup(request, self.seen_by(request, view), start, limit).tokens

    def lookup(self, request, base):
        below, stagings, options, settings = (
            self.below,
            self.stagings[request],
            self.options,
            self.store.settings,
        )
        is_whole = options.store_serves_whole_prompt and len(request.tables) == 1 and not self.cache.drafts
        first, limit = floor_to(base, self.store.chunk), request.length - 1 + is_whole
        looks_twice = below and below.staged and not options.store_copies_in_step
        start = first if options.store_continues_hit or options.store_trusts_gpu_hit or looks_twice else 0
        end = near = self.reach(request, self.chain.near, start, limit)
        self.reads_below.discard(request)
        is_staged = below and not below.promotes and stagings and stagings[-1].start <= base
        if is_staged:
            limit = min(limit, stagings[-1].stop)
        elif below and below.staged:
            blocks = self.chain.room(self.chain.first) // self.size_of(0)[1]
            cap = limit if settings.sweep_period_s else first + blocks * request.tables[0].span
            limit = min(limit, cap) * (len(stagings) < 16)
        if below and settings.appends_head_first and limit > near:
            end = self.reach(request, View([below.store], self.clock), near, limit)
        elif below and not settings.appends_head_first and limit > start:
            end = max(near, self.reach(request, self.chain.whole, start, limit))
        if end > near and not is_staged:
            if settings.sweep_period_s and self.missing_bytes(request, first, end) > self.chain.room(
                self.chain.first
            ):
                end = near
            else:
                self.reads_below.add(request)
        self.found[request] = near, end
        if options.store_continues_hit and self.store.chunk > max(self.cache.whole, end - base):
            return self.cache.miss
        return self.cache.miss._replace(tokens=max(0, min(end, request.length - 1) - base))

    def gather_attention(self, request, base, end):
        """Returns the tokens of [base, end) that it reads."""
        full, (near, found), tokens = request.tables[0], self.found[request], 0
        first = floor_to(base, self.store.chunk)

        def batches(start, stop):
            return self.batches(
                request, map(full.key, range(floor_to(start, full.span) + full.span, stop + 1, full.span))
            )

        if self.store.settings.appends_head_first:
            return self.chain.gather_all(batches(max(first, near), found), self.size_of(0))
        for start, stop, each in ((first, base, 0), (base, end, full.span), (end, found, end % full.span)):
            tokens += each * sum(self.chain.gather(keys, self.size_of(0)) for keys in batches(start, stop))
        return tokens

    def gather(self, request, base, end):
        first, (full, *others) = floor_to(base, self.store.chunk), request.tables
        loses_own = self.below.promotes and self.options.store_continues_hit and not others
        if self.below.promotes and not loses_own and not self.store.settings.appends_head_first:
            for keys in self.attention_batches(self.store, request, first, end):
                self.store.touch(keys, self.clock.now_ps)
        tokens = more = self.gather_attention(request, base, end)
        while loses_own and more and tokens < end - base:
            more = self.gather_attention(request, base, end)
            tokens += more
        base, needs = first, [(full, [end] * bool(self.found[request][1] % full.span))]
        for table in (table for table in others if table.group.cached):
            ends = [end]
            if table.group.kind == "window":
                first = max(base // table.span, table.first_needed(end))
                drafts_on = self.options.drop_last_block
                ends = range((first + 1) * table.span, end + drafts_on * table.span + 1, table.span)
            needs.append((table, ends))
        for table, ends in needs:
            for keys in self.batches(request, map(table.key, ends)):
                self.chain.gather(keys, self.size_of(table.number))

    def latency_ps(self, request):
        return self.chain.latency_ps(self.chain.levels if request in self.reads_below else [self.chain.first])

    def ready_ps(self, request, base, hit):
        now_ps = self.clock.now_ps
        if hit.tokens and self.options.store_copies_in_step:
            return now_ps + self.latency_ps(request) * (not request.deferred_ps)
        if not (hit.tokens and request in self.reads_below and self.below.staged):
            return now_ps
        self.gather(request, base, base + hit.tokens)
        self.stagings[request].append(range(base, self.found[request][1]))
        end_ps = self.chain.send_gathered(blocking=False)[0]
        return max(now_ps + 1, end_ps + self.chain.latency_ps(self.chain.lower))

    def load(self, request, base, end):
        now_ps, blocking, size_bytes = (
            self.clock.now_ps,
            self.options.store_copies_in_step,
            request.load_bytes,
        )
        ends_ps = []
        if request in self.reads_below:
            self.gather(request, base, end)
            end_ps, below_bytes = self.chain.send_gathered(blocking)
            ends_ps, size_bytes = [end_ps], size_bytes - below_bytes * (not self.below.staged)
        ends_ps.append(self.chain.read(size_bytes, self.size_of(0), blocking))
        if blocking:
            self.blocked_s += sum(end_ps - now_ps for end_ps in ends_ps) / 10**12
        else:
            request.ready_ps = max(ends_ps) + self.latency_ps(request)

    def refuse(self, request):
        if self.options.store_skips_retried and request.prompt == request.length:
            for store in self.stores:
                table = request.tables[0]
                keys = map(table.key, range(table.span, store.chunk + 1, table.span))
                if store.chunk <= request.prompt and all(
                    map(self.seen_by(request, View([store], self.clock)).find, keys)
                ):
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
        attention = self.attention_batches(self.store, request, self.touches_from[request], request.prompt)
        if self.options.store_continues_hit:
            batches = [*self.checkpoint_batches(request, self.hit_end[request]), *attention]
        else:
            batches = [*attention, *self.checkpoint_batches(request, 0)]
        for keys in batches:
            self.store.touch(keys, self.clock.now_ps)

    def touch_hit(self, request, base):
        (near, found), trusted = self.found[request], base * self.options.store_trusts_gpu_hit
        ranges = [(self.store, 0, trusted), (self.store, trusted, found)]
        if self.below and self.below.settings.appends_head_first:
            ranges[1:] = [(self.store, 0, near), (self.below.store, near, found)]
        for store, start, end in ranges:
            for keys in self.attention_batches(store, request, start, end):
                store.touch(keys, self.clock.now_ps)
        for keys in self.checkpoint_batches(request, 0 if trusted else found):
            self.store.touch(keys, self.clock.now_ps)

    def admit(self, request, base, hit):
        found = self.found.setdefault(request, (0, 0))[1]
        skips_head = self.options.store_continues_hit and hit.tokens > 0
        self.hit_end[request] = base + hit.tokens if hit.tokens else request.gpu_hit
        self.touches_from[request], self.offered[request] = base * skips_head, 0
        written = max(
            found * (self.options.store_renews_hit_only or skips_head), (base + hit.tokens) * skips_head
        )
        self.written[request] = math.inf if request in self.retried else written
        self.retried.discard(request)
        self.stagings.pop(request, None)
        is_adaptive = self.options.store_continues_hit and self.store.settings.eviction.policy == "arc"
        if self.options.store_renews_hit_only:
            self.touch_hit(request, base if hit.tokens else request.gpu_hit)
        elif self.options.store_renews_at_admission and not is_adaptive:
            self.touch(request)
        if hit.tokens:
            self.load(request, base, base + hit.tokens)
        if request in self.first_chunk:
            self.cached(request, *self.first_chunk.pop(request))

    def write(self, request, keys, offered_by=None):
        if keys and self.chain.write(keys, self.size_of(keys[0].group), offered_by):
            self.writers.add(request)

    def write_checkpoints(self, request, keys):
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
                    self.write(request, run)

    def write_offered(self, request):
        start, end = self.written[request], self.offered[request]
        if end > start:
            settings, chunk, room = self.store.settings, self.store.chunk, self.chain.room(self.chain.first)
            self.written[request] = end
            if settings.sweep_period_s and self.missing_bytes(request, start, end) > room:
                return
            if settings.appends_head_first:
                start = floor_to(start, chunk)
                chunks = min((end - start) // chunk, room // self.store.chunk_bytes)
                self.store.make_room(chunks * self.store.chunk_bytes, self.clock.now_ps)
                end = start + chunks * chunk
            batches = self.attention_batches(self.store, request, start, end)
            if settings.appends_head_first:
                batches = self.store.in_order(batches)
            self.store.offer(
                request, sorted((key for keys in batches for key in keys), key=lambda key: key.end)
            )
            for keys in batches:
                self.write(request, keys, request)

    def cached(self, request, tokens, new_keys):
        if request not in self.written:
            self.first_chunk[request] = (tokens, new_keys)
            return
        known, span = request.length if self.stores_output else request.prompt, request.tables[0].span
        self.offered[request] = max(self.offered[request], min(tokens, known - self.options.lookahead_tokens))
        if self.written[request] < math.inf and not request.decoding:
            is_fine = self.cache.alignment < span
            self.write_checkpoints(
                request, [key for key in new_keys if not key.group and key.end % span and is_fine]
            )
            self.write_offered(request)
            self.write_checkpoints(request, [key for key in new_keys if key.group])

    def start_stores(self, batch):
        if all(request.counts_as_decode for request in batch):
            self.chain.send_writes(self.clock.now_ps)
        elif self.options.store_copies_in_step and not self.chain.first.disk:
            self.blocked_s += self.chain.first.writes.send_blocking() / 10**12

    def end_prefill(self, running):
        self.chain.send_writes(self.clock.now_ps)
        for request in self.writers.intersection(running):
            self.writers.remove(request)
            request.written_ps = self.chain.first.writes.end_ps

    def forget(self, request):
        del self.written[request]

    def finish(self, request):
        self.write_offered(request)
        self.end_prefill([request])
        if self.options.store_renews_at_finish:
            self.touch(request)
