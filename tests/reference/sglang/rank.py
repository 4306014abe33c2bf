"""One rank's scheduler. It visits every request in every step."""

import math
from bisect import bisect_left
from collections import namedtuple
from dataclasses import dataclass

from tests.reference import links
from tests.reference.cluster import Turn
from tests.reference.sglang.tree import FULL, KINDS, STATE, WINDOW, Tree

Page = namedtuple("Page", "end prefix segment")


@dataclass
class Hold:
    """What an admitted request has, in tokens."""

    allocated: int
    prefill_end: int
    fork: int
    reserved_length: int = 0
    retired: int = 0
    inserted: int = 0
    covered: int = 0  # decode has pages up to here


class Rank:
    governor = None  # of its caches, if any has a policy

    def __init__(self, deployment, role, wiring):
        self.wiring, self.clock, self.fetcher = wiring, wiring.clock, None
        self.aside, self.has_waited = (
            [],
            set(),
        )  # requests that wait for a fetch or a latency, and have for the latter
        self.unwritten = []  # holds of the tokens of finished requests
        self.sent = self.blocked_ps = self.unpinned_ps = 0
        self.hands_over = role is deployment.serving and deployment.decode is not None
        self.role, self.options, self.tree = role, role.engine, Tree(role)
        self.acceptance = deployment.acceptance_length if deployment.draft_tokens else 1
        self.page, self.window = self.tree.page, self.tree.window
        self.has_state = STATE in self.tree.size
        self.grid = math.lcm(self.page, 64) if self.has_state else self.page
        self.track = math.lcm(self.grid, self.options.state_track_interval)
        self.replayed = self.window * self.options.decoder_replay
        self.lag = self.up(self.window) + self.replayed + self.has_state * self.track
        self.waiting, self.holds, self.batch, self.hits = [], {}, {}, {}
        self.stalled = self.short_of_window = self.ready = False
        self.reserve = 10**9 if self.options.reserves_whole_output else 4096
        self.stride = self.up(min(256, math.ceil(self.tree.size[FULL] * self.page / 1024)))
        self.passes = self.stall_ps = 0
        self.replay = self.options.encoder_replay and role.groups[1].window_tokens

    def up(self, tokens):
        return -(-tokens // self.page) * self.page

    def down(self, tokens):
        return tokens // self.page * self.page

    def pages(self, request, tokens):
        ends = range(self.page, tokens + 1, self.page)
        covered = (end + self.options.lookahead_tokens for end in ends)
        return [Page(end, request.prefix(end), bisect_left(request.segment_ends, end)) for end in covered]

    def available(self, kind):
        return self.tree.available(kind) * (1 if kind == STATE else self.page)

    def locked_end(self, request):
        return self.tree.locks[request][0].end * self.page

    def decoding(self):
        return [r for r in self.holds if r.decoding and r.length < r.prompt + r.output]

    def chunked(self):
        """The request that still has some of its prompt left after this step."""
        unfinished = (
            r for r in self.holds if not r.decoding and r.computed + self.batch.get(r, 0) < r.length
        )
        return next(unfinished, None)

    def reserved(self):
        return sum(max(0, hold.reserved_length - hold.allocated) for hold in self.holds.values())

    def reserved_length(self, request):
        return self.up(min(request.length + self.reserve, request.prompt + request.output - 1))

    def recount(self, request):
        hold, locked = self.holds[request], self.locked_end(request)
        self.tree.own[request] = {
            FULL: (hold.allocated - locked) // self.page,
            WINDOW: (hold.allocated - max(locked, hold.retired)) // self.page,
            STATE: self.options.request_states,
        }

    def allocate(self, request, end):
        hold = self.holds[request]
        hold.allocated, hold.reserved_length = (
            max(hold.allocated, self.up(end)),
            self.reserved_length(request),
        )
        self.recount(request)

    def retire(self, request, position):
        hold = self.holds[request]
        if self.window and position - self.window > hold.retired:
            hold.retired = max(hold.retired, self.locked_end(request), self.down(position - self.lag))
            self.recount(request)

    def locked_pages(self):
        return sum(node.size(FULL) for node in self.tree.nodes() if self.tree.locked(node, FULL))

    def send_copies(self, blocking):
        pages, self.sent = self.tree.written - self.sent, self.tree.written
        if pages:
            end_ps = self.wiring.host_out.send(pages * self.page)
            self.blocked_ps += (end_ps - self.clock.now_ps) * blocking
            if self.fetcher:
                self.fetcher.chain.send_writes(end_ps)

    def step_aside(self, request, ready_ps):
        request.ready_ps = ready_ps
        self.waiting.remove(request)
        self.aside.append(request)

    def come_back(self, request):
        if self.fetcher and request in self.fetcher.in_flight:
            self.fetcher.receive(request)
        earlier = [at + 1 for at, other in enumerate(self.waiting) if other.number < request.number]
        self.aside.remove(request)
        self.waiting.insert(max(earlier, default=0), request)
        self.stalled = False

    def poll(self):
        fetcher, now_ps = self.fetcher, self.clock.now_ps
        if 0 < self.unpinned_ps <= now_ps:
            self.unpinned_ps, self.stalled = 0, False
        while fetcher and fetcher.arrivals:
            fetcher.start(fetcher.arrivals.pop(0))
        for request in list(self.aside):
            if (
                request.ready_ps if request.ready_ps < math.inf else fetcher.in_flight[request].deadline_ps
            ) <= now_ps:
                self.come_back(request)
        if fetcher:
            fetcher.retry()
            if not self.waiting and not self.chunked() and len(self.holds) < self.role.max_running:
                fetcher.start_timeouts()

    def waits_for_latency(self, request):
        latency_ps = self.wiring.host_in.latency_ps
        if not latency_ps or request in self.has_waited:
            return False
        best = self.match(request)[0]
        if any(self.tree.missing(best, kind) for kind in KINDS):
            self.has_waited.add(request)
            self.step_aside(request, self.clock.now_ps + latency_ps)
            self.clock.post(latency_ps, Turn.WAKE, self.worker.wake)
        return request in self.has_waited

    def release(self, request):
        locked, route = self.locked_pages(), self.wiring.host_out
        del self.holds[request], self.tree.own[request], self.tree.locks[request]
        if route.end_ps > self.clock.now_ps:
            unsent = (route.end_ps - self.clock.now_ps) // round(10**12 * next(iter(route.hops.values()))[0])
            self.unwritten.append(
                links.Hold(min((locked - self.locked_pages()) * self.page, unsent), route.end_ps)
            )
        self.stalled = False

    def narrow_lock(self, request):
        last, locked_from = self.tree.locks[request]
        start = max(0, last.end * self.page - self.window) // self.page
        if locked_from < start:
            self.tree.split(next(node for node in last.path if node.end >= start), start)
            self.tree.lock(request, last)

    def key(self, request):
        limit = request.length - max(1, self.replayed) - self.options.lookahead_tokens
        return self.pages(request, limit * self.role.prefix_caching)

    def match(self, request):
        best, matched = self.tree.match(self.key(request))
        self.hits[request] = best.end * self.page
        return best, matched * self.page

    def publish(self, request, end):
        hold, end = self.holds[request], self.down(end)
        if end <= 0 or end < self.locked_end(request) or not self.tree.make_room(STATE, 1):
            return []
        window_start = max(hold.retired, self.locked_end(request)) // self.page
        last, queued = self.tree.insert(self.pages(request, end), window_start, hold.inserted // self.page)
        hold.inserted = end
        self.tree.lock(request, last)
        self.recount(request)
        return queued

    def checkpoint(self, request, finished):
        hold, queued = self.holds[request], []
        end, publishes = request.computed - self.options.lookahead_tokens, self.role.prefix_caching
        retires = not finished and (self.options.frees_window_in_prefill or not publishes)
        if self.locked_end(request) < hold.fork <= end:
            if retires:
                self.retire(request, hold.fork - 1)
            queued += self.publish(request, hold.fork)
            goes_on = self.options.inserts_past_fork and request.computed >= request.prompt
            publishes = hold.fork < end and (self.has_state or goes_on)
            hold.fork = 0
        if self.has_state:
            prefilled = min(request.computed, hold.prefill_end)
            end = max(request.computed // self.track * self.track, prefilled // self.grid * self.grid)
            is_last = finished or (self.hands_over and request.computed >= request.prompt)
            publishes &= is_last or self.window > 0 or self.options.keeps_state_every_chunk
        if retires:
            self.retire(request, end - 1)
        if publishes:
            queued += self.publish(request, end)
            prompt_end = request.prompt - self.options.lookahead_tokens
            if len(self.tree.size) == 1 and prompt_end < self.locked_end(request):
                self.tree.mark_prompt(self.tree.descend(self.pages(request, prompt_end)))
        self.tree.write_through(queued)
        self.send_copies(blocking=False)

    def order_queue(self):
        if self.options.queue == "fcfs":
            self.passes += 1
            if self.options.refreshes_waiting and self.passes % 32 == 1:
                for request in reversed(self.waiting):
                    self.match(request)
            return
        for request in self.waiting:
            self.match(request)
        whole = self.options.queue == "shortest-prefill-first"
        self.waiting.sort(key=lambda request: (whole * request.length - self.hits[request], request.number))
        cold = [request for request in self.waiting if self.hits[request] <= 32 <= request.prompt]
        starts = [request.prefix(32 + self.options.lookahead_tokens) for request in cold]
        followers = [request for at, request in enumerate(cold) if starts[at] in starts[:at]]
        self.waiting.sort(key=followers.__contains__)

    def window_need(self, request, tokens, chunk):
        tokens, left = self.up(tokens), request.prompt + request.output - request.length
        return max(min(tokens, chunk) - self.window, 0) + min(tokens + left, self.window) + self.page

    def add_chunk(self, request, budget, replay=0):
        hold = self.holds[request]
        limit = min(
            budget - replay,
            self.available(FULL) - self.reserved() + max(0, hold.reserved_length - hold.allocated),
        )
        if self.window and len(self.holds) > 1:
            limit = min(limit, self.available(WINDOW) - self.window_taken - self.page)
        elif self.window:
            if self.available(WINDOW) <= self.page:
                self.narrow_lock(request)
            limit = min(limit, max(self.page, self.available(WINDOW) - self.page))
        tokens = min(request.length - request.computed, self.down(limit))
        if tokens > 0:
            request.computed -= replay
            self.batch[request] = replay + tokens
            self.wanted += tokens + self.page if self.options.spare_page else self.up(tokens)
            self.window_taken += self.window_need(request, tokens, budget)
            self.budget -= self.up(tokens) + replay

    def has_room(self, request, best):
        now_ps, room = self.clock.now_ps, self.available(FULL) - self.reserved()
        held = links.pinned(self.unwritten, now_ps)
        need = self.reserved_length(request) - self.locked_end(request) + (len(self.batch) + 1) * self.page
        if (held or self.holds) and need >= room - held:
            if held and (need < room or not self.holds):
                self.unpinned_ps = min(hold.end_ps for hold in self.unwritten if hold.end_ps > now_ps)
                self.clock.post(self.unpinned_ps - now_ps, Turn.WAKE, self.worker.wake)
            return False
        if not self.holds:
            return True
        if self.has_state and self.available(STATE) < self.options.request_states + len(
            self.tree.missing(best, STATE)
        ):
            return False
        if self.window:
            tokens = request.length - best.end * self.page
            need = self.window_need(request, tokens, self.budget)
            if need >= self.tree.size[WINDOW] * self.page:
                need = self.window_need(request, tokens, 0) + self.page
            need += sum(node.size(WINDOW) for node in self.tree.missing(best, WINDOW)) * self.page
            self.short_of_window = need >= self.available(WINDOW) - self.window_taken
        return not self.short_of_window

    def admit(self, request, commit):
        tree = self.tree
        best, matched = self.match(request)
        on_gpu = tree.resumable(best, host_too=False)
        tree.lock(request, on_gpu)
        budget = self.budget - min(self.replay, best.end * self.page)
        is_whole = self.up(request.length - best.end * self.page) <= budget
        fits = is_whole or (not self.chunked() and budget >= self.page)
        fits = fits and self.has_room(request, best)
        if not (fits and commit):
            del tree.locks[request]
            return fits
        host_hit = sum(len(n.pages) for n in best.path if n.end > on_gpu.end and FULL in n.host) * self.page
        read = tree.read
        if best is not on_gpu and tree.load_back(best):
            tree.lock(request, best)
            self.stall_ps = self.wiring.host_in.send((tree.read - read) * self.page) - self.clock.now_ps
        else:
            host_hit = 0
        self.has_waited.discard(request)
        if self.fetcher:
            self.fetcher.retry_steps.pop(request, None)
        request.computed = hit = self.locked_end(request)
        request.admitted_ps = request.admitted_ps if request.hits else self.clock.now_ps
        if self.governor:
            self.governor.admit(request, hit - host_hit, host_hit)
        request.hits = request.hits or (hit - host_hit, host_hit)
        forks = (self.has_state or self.options.keeps_window_at_forks) and matched > best.end * self.page
        self.holds[request] = Hold(hit, request.length, forks * (matched // self.grid * self.grid))
        tree.make_room(STATE, self.options.request_states)
        self.allocate(request, hit)
        self.waiting.remove(request)
        self.add_chunk(request, self.budget, min(self.replay, hit))
        return True

    def has_slot(self):
        return self.waiting and len(self.holds) < self.role.max_running

    def admit_first(self, commit):
        while len(self.holds) < self.role.max_running:
            if self.fetcher:
                self.fetcher.start_timeouts()
            if not self.waiting:
                break
            request = self.waiting[0]
            if not ((self.fetcher and self.fetcher.start(request)) or self.waits_for_latency(request)):
                return self.admit(request, commit)
        return False

    def open_batch(self):
        self.wanted = 0
        self.budget, self.window_taken, self.short_of_window = self.role.chunk_tokens, 0, False
        if self.has_slot() or (self.waiting and self.chunked()):
            self.order_queue()

    def has_work(self):
        return not self.stalled and bool(self.waiting or self.chunked())

    def could_prefill(self):
        if self.has_work() and not self.chunked() and not self.ready:
            self.open_batch()
            self.ready = self.admit_first(commit=False)
            self.stalled = not self.ready
        return self.has_work()

    def plan_prefill(self, admits):
        chunked = self.chunked()
        if not self.has_work() or not (chunked or admits):
            return
        self.open_batch()
        if chunked:
            budget = self.budget
            for request in self.waiting if self.options.queue == "shortest-prefill-first" else ():
                work = request.length - self.hits.get(request, -math.inf)
                if work >= chunked.length - chunked.computed:
                    break
                charge = self.up(work) + min(self.replay, self.hits[request])
                if charge > budget - self.page:
                    break
                budget -= charge
            self.add_chunk(chunked, budget)
            if self.options.looks_up_when_spent and self.budget <= 0 and self.has_slot():
                self.match(self.waiting[0])
        if admits and (self.batch or not chunked):
            self.ready = False
            while self.budget > 0 and self.admit_first(commit=True):
                pass
        if not self.batch:
            self.stalled = True
            self.short_of_window |= self.chunked() is not None
        for kind in (FULL, WINDOW):
            self.tree.make_room(kind, self.up(self.wanted) // self.page)
        for request in (request for request in self.holds if not request.decoding):
            self.allocate(request, request.computed + self.batch.get(request, 0))
            self.tree.end_load(self.tree.locks[request][0])

    def accepted(self, request):
        return min(int(request.carry + self.acceptance), request.prompt + request.output - request.length)

    def evict_evenly(self, need):
        pools = [kind for kind in (FULL, WINDOW) if kind in self.tree.size]
        short = list(pools)
        while short := [kind for kind in short if self.tree.free(kind) < need]:
            kind = min(short, key=self.tree.free)
            if kind == FULL:
                self.tree.trim_victim("gpu", need - self.tree.free(kind))
            if not self.tree.evict_one(kind):
                short.remove(kind)
            if kind == FULL:
                self.tree.end_round()
        return min(map(self.tree.free, pools))

    def requeue(self, request):
        self.waiting.append(request)

    def take_pages(self, request):
        """For the tokens up to the next multiple of the stride, or until it next frees window KV."""
        hold = self.holds[request]
        if hold.covered > hold.prefill_end and hold.covered - self.window >= hold.retired + 128:
            self.retire(request, hold.covered)
            self.stalled &= not self.short_of_window
        end = hold.covered + 1
        while end % self.stride and end < request.prompt + request.output - 1:
            frees = hold.retired < max(self.locked_end(request), self.down(end - self.lag))
            if self.window and frees and end - self.window >= hold.retired + 128:
                break
            end += 1
        need = (self.up(end) - hold.allocated) // self.page
        spare = len(self.decoding()) * self.options.decode_spare_page
        wanted = (self.up(end - 1) - hold.allocated) // self.page + spare
        if self.window and self.decoding() == [request] and self.tree.available(WINDOW) < need:
            self.narrow_lock(request)
        while self.evict_evenly(max(need, wanted)) < need:
            victim = min(self.decoding(), key=lambda r: (r.length - r.prompt, -r.prompt, -r.number))
            if self.governor and self.role is self.clock.deployment.serving:
                self.governor.preempt(victim)
            self.release(victim)
            victim.decoding = False
            victim.preemptions += 1
            self.requeue(victim)
            if victim is request:
                return
        hold.covered = end
        self.allocate(request, end)

    def plan_decode(self):
        for request in sorted(self.decoding(), key=lambda request: request.number):
            while request.decoding and self.holds[request].covered < request.computed + self.accepted(
                request
            ):
                self.take_pages(request)

    def finish(self, request):
        request.finish_ps = self.clock.now_ps
        self.checkpoint(request, finished=True)
        self.release(request)

    def end_step(self, decodes):
        for request in list(self.batch) or sorted(self.decoding() * decodes, key=lambda r: r.number):
            was_decoding = request.decoding
            tokens = self.accepted(request) if was_decoding else self.batch[request]
            request.computed += tokens
            if was_decoding:
                request.length += tokens
                request.carry = (request.carry + self.acceptance) % 1
            elif request.computed == request.length:
                request.length += 1
                request.decoding = True
                request.first_token_ps = request.first_token_ps or self.clock.now_ps
                self.holds[request].covered = request.computed
            is_done = request.length == request.prompt + request.output
            if is_done and not self.hands_over:
                self.finish(request)
            elif not was_decoding:
                self.checkpoint(request, finished=False)
                if is_done:
                    self.clock.prefilled(request)
        self.batch, self.stall_ps, self.blocked_ps = {}, 0, 0
        assert all(self.tree.free(kind) >= 0 for kind in KINDS if kind in self.tree.size)
