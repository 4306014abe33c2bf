"""One rank's scheduler: who runs in the next step, and what the end of the step does."""

import math
from collections import deque

from tests.reference.attention import ceil_div, floor_to, idle
from tests.reference.cache import Cache
from tests.reference.capacity import blocks_to_completion, common_tokens
from tests.reference.host import EagerHost, LazyHost, NoTier
from tests.reference.links import Hold, pinned

TIERS = {"eager": EagerHost, "lazy": LazyHost, "write_back": lambda cache, wiring: NoTier()}


class Scheduler:
    def __init__(self, deployment, role, wiring):
        self.wiring, self.clock = wiring, wiring.clock
        self.unwritten = []  # holds of the blocks of finished requests
        self.role, self.options = role, role.engine
        self.drafts, self.acceptance = deployment.draft_tokens, deployment.acceptance_length
        self.cache = Cache(deployment, role)
        self.tier = self.cache.tier = TIERS[role.host.policy](self.cache, wiring) if role.host else NoTier()
        self.disaggregated = deployment.decode is not None
        self.only_decodes = role is deployment.decode
        self.waiting, self.waiting_for_kv, self.running = deque(), [], []
        self.steps_held = 0
        self.prefilled = []  # every request whose prompt it has computed
        self.first_computed = {}  # for each request: how far it found attention KV
        self.empty = False
        self.backlog = False  # the last step that could admit left someone waiting
        # The step under way.
        self.batch = {}  # the tokens of each request
        self.new_loads = []
        self.preempted = False

    def __len__(self):
        return len(self.waiting) + len(self.waiting_for_kv) + len(self.running)

    def add(self, request):
        if self.cache.governor:
            self.cache.governor.has_arrivals = True
        self.cache.open(request)
        self.waiting.append(request)

    def schedule(self, now_ps, throttled):
        self.end_loads(now_ps)
        self.batch, self.new_loads, self.preempted = {}, [], False
        self.tier.blocked_s = 0.0
        was_empty, self.empty = self.empty, not len(self)
        if was_empty and self.empty:
            return  # one step follows the last request, and no more
        self.cache.unwritten_states = set()
        self.budget = self.role.chunk_tokens
        lone = len(self) == 1 and self.options.threshold_spares_lone_request
        self.cap = (not lone and self.options.long_prefill_threshold) or self.budget
        self.defers = throttled and not self.backlog and any(not r.prefilling for r in self.running)

        self.cache.pool.read_bytes = self.cache.pool.written_bytes = 0
        self.continue_running()
        holds, running = self.holds_prompts(), len(self.running)
        if not self.preempted:
            if not holds:
                self.admit()
            self.steps_held *= len(self.running) == running
            if not self.defers:
                self.backlog = bool(self.waiting)
        self.cache.release_copied()
        if loads := [request for request in self.new_loads if not request.prefill_phase]:
            self.tier.start_loads(loads, now_ps)
        self.tier.start_stores(self.batch)
        self.cache.new_states = []
        if not all(request.counts_as_decode for request in self.batch):
            moves = {
                self.wiring.host_in: self.cache.pool.read_bytes,
                self.wiring.host_out: self.cache.pool.written_bytes,
            }
            ends_ps = [route.send(size_bytes) for route, size_bytes in moves.items() if size_bytes]
            self.tier.blocked_s += (max(ends_ps, default=now_ps) - now_ps) / 10**12

    def holds_prompts(self):
        """Prompts wait for more of them, so that fewer steps delay the decodes."""
        only_decodes = self.batch and all(request.counts_as_decode for request in self.batch)
        tokens = sum(self.batch.values()) + sum(request.length for request in self.waiting)
        has_room = tokens < self.options.batch_wait_tokens and len(self.running) < self.role.max_running
        self.steps_held = self.steps_held + 1 if self.waiting and only_decodes and has_room else 0
        return 0 < self.steps_held <= self.options.batch_wait_steps

    def continue_running(self):
        for request in list(self.running):
            if request not in self.running or not self.budget:
                return
            tokens = self.next_chunk(request, request.computed)
            if not tokens or (self.defers and request.prefilling):
                continue
            while not self.cache.allocate(request, self.cache.miss, request.computed, tokens):
                if self.preempt_newest() is request:
                    return
            self.book(request, tokens)

    def book(self, request, tokens):
        self.batch[request] = tokens
        self.budget -= tokens
        after_transfer = self.only_decodes and request.computed == request.prompt - 1
        request.counts_as_decode = request.decoding or after_transfer
        request.in_flight = tokens * (self.options.async_scheduling and not request.decoding)

    def preempt_newest(self):
        victim = self.running.pop()
        self.cache.release(victim, finished=False)
        self.tier.forget(victim)
        victim.computed = victim.in_flight = 0
        victim.decoding = victim.prefilling = False
        victim.preemptions += 1
        self.waiting.appendleft(victim)
        self.preempted = True
        return victim

    def next_chunk(self, request, start):
        wanted = request.length + self.drafts * request.decoding - start
        end = start + min(wanted, self.cap, self.budget, self.cache.max_context - 1 - start)
        if self.cache.state_span and self.role.prefix_caching and start < request.prefill_end:
            end = self.stop_for_states(request, start, end)
        return end - start

    def stop_for_states(self, request, start, end):
        """A state exists only where a step ends, so chunks end where one is wanted."""
        cache, span = self.cache, self.cache.state_span
        stops = [floor_to(request.fork, span)]
        if end < request.prefill_end or not cache.mid_chunk_position(start, request.prefill_end):
            last = floor_to(cache.reusable(request.length), span) - span * self.options.drop_last_block
            stops += [ceil_div(start, span) * span, last]
            tail = cache.state_position(request.prompt, cache.unit)
            if cache.unit < cache.whole and last < tail < request.prompt:
                stops.append(tail)
        if end < request.prefill_end:
            largest = min(self.role.chunk_tokens, self.options.long_prefill_threshold or span)
            if floor_to(end, span) > start or span <= largest:
                end = max(start, floor_to(end, span))
        return min([stop for stop in stops if start < stop < end], default=end)

    def admit(self):
        """Requests that wait for KV go first. The first that fails blocks all behind it."""
        is_closed = self.options.admits_when_idle and self.running
        for request in [*self.waiting_for_kv, *(() if is_closed else self.waiting)]:
            if not self.budget or len(self.running) >= self.role.max_running:
                return
            if request.loading:
                continue
            if request in self.waiting:
                slots = len(self.running) + len(self.waiting_for_kv)
                if self.options.loads_take_slots and slots >= self.role.max_running:
                    return
                if self.options.defers_shared_prefix and self.reach(request) < request.length - 1:
                    continue
                if request.deferred_ps > self.clock.now_ps or self.defers_load(
                    request, hits := self.lookup(request)
                ):
                    continue
            if not (
                self.resume(request) if request in self.waiting_for_kv else self.admit_new(request, *hits)
            ):
                return

    def reach(self, request):
        """How far a hit can go. It may have to stop where a prefill that is still under way began."""
        ends = [request.length - 1]
        if self.options.caches_after_prefill and self.role.prefix_caching and not self.only_decodes:
            for other in (other for other in self.running if not other.decoding):
                first = self.first_computed[other]
                if min(common_tokens(request, other), request.prompt - 1) >= first + self.cache.alignment:
                    ends.append(first)
        return min(ends)

    def copied_tokens(self, request, reached):
        """From a block that starts like the request's next one."""
        if not self.options.partial_hits or not self.role.prefix_caching or self.only_decodes:
            return 0
        common = max((common_tokens(request, other) for other in self.prefilled), default=0)
        tokens = min(common, self.reach(request)) - reached
        return tokens if 0 < tokens < self.cache.alignment else 0

    def can_promise(self, request, hit, reached):
        cache, others = self.cache, [*self.waiting_for_kv, *self.running]
        if not (self.options.reserves_output and others):
            return True
        blocks = sum(blocks_to_completion(cache, other, cache.miss, 0) for other in others)
        blocks += blocks_to_completion(cache, request, hit, reached)
        for table, found in zip(request.tables, hit.blocks, strict=True):
            blocks += idle(found if table.group.kind == "state" else found[table.first_needed(reached) :])
        return blocks <= cache.pool.free

    def resume(self, request):
        if request.loaded:
            request.loaded = False
            self.cache.give_keys(request, request.computed)
            transferred = request.computed == request.length
            request.computed -= 1 if transferred else self.options.replay_tokens
        if not self.start(request, self.cache.miss, request.computed, request.computed):
            return False
        self.waiting_for_kv.remove(request)
        return True

    def defers_load(self, request, hits):
        gpu, host = hits
        ready_ps = self.tier.ready_ps(request, gpu.tokens, host)
        whole = gpu.blocks[0][: gpu.tokens // request.tables[0].span]
        if (
            self.cache.is_exclusive
            and whole
            and whole[-1] in self.cache.pool.host
            and not request.deferred_ps
        ):
            ready_ps = self.clock.now_ps + self.wiring.host_in.latency_ps
        if ready_ps > self.clock.now_ps:
            request.deferred_ps = ready_ps
            self.clock.wake_at(ready_ps, self.tier)
        return ready_ps > self.clock.now_ps

    def admit_new(self, request, gpu, host):
        request.fork, request.gpu_hit = gpu.fork, gpu.tokens
        reached = gpu.tokens + host.tokens
        first = max(0, reached - self.options.replay_tokens)
        parks = host.tokens and not self.options.store_copies_in_step
        copied = self.copied_tokens(request, reached)
        first += copied
        is_split = self.budget < request.length - first <= self.role.chunk_tokens
        if (self.options.whole_prompts and is_split and not parks) or not self.can_promise(
            request, gpu, reached
        ):
            return False
        on_host = (
            sum(block in self.cache.pool.host for block in gpu.blocks[0]) if self.cache.is_exclusive else 0
        )
        on_gpu = (len(gpu.blocks[0]) - on_host) * request.tables[0].span if on_host else gpu.tokens + copied
        self.first_computed[request] = max(reached, gpu.fork)
        held = pinned(self.unwritten, self.clock.now_ps)
        if not (
            self.park(request, gpu, reached, held)
            if parks
            else self.start(request, gpu, reached, first, held)
        ):
            if held:
                self.clock.wake_at(
                    min(h.end_ps for h in self.unwritten if h.end_ps > self.clock.now_ps), self.tier
                )
            is_deferred = self.defers and first < request.length - 1
            if parks or (not is_deferred and self.next_chunk(request, first)):  # it lacked only blocks
                self.tier.refuse(request)
            return False
        self.tier.admit(request, floor_to(gpu.tokens, self.cache.whole), host)
        request.hits = request.hits or (on_gpu, reached + copied - on_gpu)
        request.deferred_ps = 0
        self.waiting.remove(request)
        return True

    def lookup(self, request):
        cache = self.cache
        if not self.role.prefix_caching:
            return cache.miss, cache.miss
        gpu = joint = cache.lookup(request, cache.pool, 0, self.reach(request))
        host = cache.miss
        if self.tier.connected or self.disaggregated:
            if cache.state_span and self.options.host_continues_attention_hit:
                gpu = cache.attention_hit(request) or joint  # the state that the GPU lacks may be loaded
            base = floor_to(gpu.tokens, cache.whole)
            if request.prefill_phase:
                return cache.cut(gpu, base), cache.miss._replace(tokens=request.prompt - base)
            host = self.tier.lookup(request, base) or cache.miss
            gpu, host = (
                (cache.cut(gpu, base), host) if base + host.tokens > gpu.tokens else (joint, cache.miss)
            )
        if gpu.tokens + host.tokens <= self.options.replay_tokens:
            return cache.miss._replace(fork=gpu.fork), cache.miss
        return gpu, host

    def fits(self, request, hit, reached, held):
        return self.cache.still_needs(request, hit, reached) + held <= self.cache.pool.free

    def start(self, request, hit, reached, first, held=0):
        """Run a first chunk from `first`, with the cache in place up to `reached`."""
        if self.defers and first < request.length - 1:
            return False
        tokens = self.next_chunk(request, first)
        if not tokens or not self.fits(request, hit, reached, held):
            return False
        if not self.cache.allocate(request, hit, reached, max(0, first + tokens - reached), held):
            return False
        request.computed = first
        request.prefilling |= first + tokens < request.length
        self.running.append(request)
        self.book(request, tokens)
        return True

    def park(self, request, hit, reached, held):
        """Take blocks for a host load, leaving room for the prefills under way to finish."""
        cache = self.cache
        first_decode = (1 + 2 * self.drafts) * bool(self.drafts and self.options.keeps_aligned_end)
        reserved = sum(ceil_div(first_decode, g.span_tokens) for g in cache.groups if g.kind != "state")
        for other in (*self.waiting_for_kv, *self.running):
            if other.prefilling:
                reserved += cache.still_needs(other, cache.miss, other.computed, first_decode)
        if not self.fits(request, hit, reached, held) or not cache.allocate(
            request, hit, reached, 0, reserved + held
        ):
            return False
        request.computed, request.loading, request.prefilling = reached, True, True
        request.ready_ps = math.inf
        self.waiting_for_kv.append(request)
        self.new_loads.append(request)
        return True

    def end_step(self, now_ps):
        """Sample, finish, then end the loads and this step's stores. Returns the finished requests."""
        finished = []
        if not all(request.counts_as_decode for request in self.batch):
            self.tier.end_prefill(self.running)
        for request, tokens in self.batch.items():
            request.computed += tokens
            request.prefilling = request.computed < request.length
            if not request.prefilling:
                self.prefilled += [request] * (not request.decoding)
                self.sample(request, now_ps)
            if request.length == request.prompt + request.output:
                self.finish(request, now_ps)
                finished.append(request)
        self.end_loads(now_ps)
        self.tier.end_stores()
        return finished

    def end_loads(self, now_ps):
        for request in self.waiting_for_kv:
            if request.loading and request.ready_ps <= now_ps:
                request.loading, request.loaded = False, True
                self.tier.end_load(request)

    def sample(self, request, now_ps):
        tokens = 1
        if request.decoding:
            tokens, request.carry = divmod(request.carry + self.acceptance, 1)
            tokens = min(int(tokens), request.computed - request.length + 1)
        request.computed = request.length + tokens - 1
        request.length = min(request.length + tokens, request.prompt + request.output)
        request.decoding = True
        request.first_token_ps = request.first_token_ps or now_ps
        if self.drafts and self.options.keeps_aligned_end:  # accepted drafts get their keys at once
            self.cache.give_keys(request, request.computed)

    def finish(self, request, now_ps):
        request.finish_ps = now_ps
        self.running.remove(request)
        if self.tier.connected or self.disaggregated:
            self.cache.release_passed(request, request.computed)
        self.tier.finish(request)
        if not request.decode_phase:
            self.release(request)

    def release(self, request):
        free = self.cache.pool.free
        self.cache.release(request, finished=True)
        if request.written_ps > self.clock.now_ps and self.cache.pool.free > free:
            self.unwritten.append(Hold(self.cache.pool.free - free, request.written_ps))

    def hand_over(self, request):
        """The decoder has read this prefill phase's blocks."""
        self.release(request)
        self.empty = False
