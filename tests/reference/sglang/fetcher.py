"""One rank's fetches from HiCache's third level."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import groupby, takewhile

from tests.reference.chain import Chain
from tests.reference.cluster import Turn
from tests.reference.links import pinned
from tests.reference.sglang.tree import FULL, STATE, WINDOW, Node
from tests.reference.timing import ps


def batches(kind, pages):
    """A store is handed the pages of one segment at a time."""
    return [[(kind, page) for page in run] for _, run in groupby(pages, lambda page: page.segment)]


@dataclass
class Fetch:
    """In pages."""

    pages: list  # of the whole hit
    low: int
    anchor: int  # from which it reads full KV
    landed: int
    asked: int
    deadline_ps: float = math.inf
    latency_ps: int = 0


class Fetcher:
    def __init__(self, rank, stores):
        self.rank, self.tree, self.stores, self.clock = rank, rank.tree, stores, rank.clock
        self.chain, self.size = Chain(stores, rank.wiring, renews_first=True), (rank.page, rank.page)
        self.reach = {WINDOW: rank.up(rank.window) // rank.page, STATE: int(rank.has_state)}
        self.arrivals, self.attempts, self.in_flight = [], Counter(), {}
        self.retries, self.retry_steps = Counter(), {}
        self.is_reading = False

    def has_room(self, pages):
        """Whether the host pool could take them beside what is on its way to the stores."""
        backlog = pinned(self.chain.source, self.clock.now_ps)
        total = sum(group.host_blocks for group in self.rank.role.groups)
        return not backlog or backlog + pages * self.rank.page <= total * self.rank.page

    def write(self, kind, pages):
        for keys in reversed(batches(kind, pages)):
            self.chain.write(keys, self.size)

    def touch(self, kind, pages):
        for keys in batches(kind, pages):
            self.stores[0].touch(keys, self.clock.now_ps)

    def found(self, pages):
        return list(takewhile(lambda page: self.chain.whole.find((FULL, page)), pages))

    def stored_end(self, pages, low, high):
        """The furthest that the stores can resume from, for a request that has `low` pages of its own."""

        def has_all(end):
            needs = [(kind, max(low, end - reach)) for kind, reach in {FULL: end, **self.reach}.items()]
            return all(
                self.chain.whole.find((kind, page)) for kind, start in needs for page in pages[start:end]
            )

        return next(filter(has_all, range(high, low, -1)), low)

    def can_hang_from(self, node):
        return self.tree.policy == "write_back" or FULL in node.host

    def make_room(self, pages, low, high):
        tree = self.tree
        local, length = tree.peek(pages[:high])
        if not self.can_hang_from(local):
            return low
        tree.fetching["room"] = local
        if not tree.make_host_room(FULL, high - length):
            high = self.stored_end(pages, low, length + tree.host_free(FULL))
        needs = {WINDOW: min(high - low, self.reach[WINDOW]), STATE: self.reach[STATE]}
        fits = all(tree.make_host_room(kind, need) for kind, need in needs.items() if need)
        del tree.fetching["room"]
        return high if fits else low

    def reserved(self, kind):
        return sum(
            len(each.pages) - each.anchor
            if kind == FULL
            else min(len(each.pages) - each.low, self.reach[kind])
            for each in self.in_flight.values()
        )

    def is_limited(self):
        return 2 * sum(each.asked for each in self.in_flight.values()) >= self.tree.host_size[FULL]

    def retry_later(self, request):
        if self.retries[request] < self.rank.options.fetch_retries:
            self.retry_steps[request] = self.rank.worker.steps + 8

    def start(self, request):
        rank = self.rank
        if self.attempts[request] == 2:
            return False
        if self.is_limited():
            if not self.attempts[request] and request not in self.retry_steps:
                self.retry_later(request)
            return False
        expected, low = rank.hits.get(request), rank.match(request)[0].end
        if self.attempts[request] and rank.hits[request] >= expected:
            return False
        self.attempts[request] += 1
        return self.fetch(request, low)

    def fetch(self, request, low):
        rank, pages = self.rank, self.rank.key(request)
        self.retry_steps.pop(request, None)
        if (len(pages) - low) * rank.page < 256:
            return False
        self.touch(FULL, self.found(pages[low:]))  # asking whether a page exists renews its lease
        high = self.stored_end(pages, low, len(pages))
        if (high - low) * rank.page >= 256:
            high = self.make_room(pages, low, high)
        if (high - low) * rank.page < 256:
            self.retry_later(request)
            return False
        self.tree.fetching[request] = anchor = self.tree.descend(pages[:high])
        for kind, reach in self.reach.items():
            self.touch(kind, pages[max(low, high - reach) : high])
        self.in_flight[request] = Fetch(pages[:high], low, anchor.end, anchor.end, len(pages) - low)
        rank.step_aside(request, math.inf)
        if not self.is_reading:
            self.read_next()
        return True

    def timeout_ps(self, fetch):
        options = self.rank.options
        seconds = options.fetch_timeout_s + options.fetch_timeout_token_s * fetch.asked * self.rank.page
        return ps(seconds) if seconds < math.inf else math.inf

    def gather(self, kind, pages):
        return sum(self.chain.gather(keys, self.size) for keys in batches(kind, pages) if self.chain.lower)

    def read_next(self):
        """The first fetch that has anything left: all of that if it surely lands in time, and else one batch."""
        chain, now_ps, page = self.chain, self.clock.now_ps, self.rank.page
        unread = (
            r for r, each in self.in_flight.items() if r.ready_ps == math.inf and each.deadline_ps > now_ps
        )
        self.is_reading = (request := next(unread, None)) is not None
        if not request:
            return
        fetch = self.in_flight[request]
        wanted, deadline_ps = (
            fetch.pages[fetch.landed :],
            min(fetch.deadline_ps, now_ps + self.timeout_ps(fetch)),
        )
        size_bytes = len(wanted) * page
        ends_ps = [
            end for level in chain.levels for end in level.reads.ends(size_bytes, size_bytes, now_ps).values()
        ]
        if max(ends_ps, default=now_ps) > deadline_ps:
            wanted = wanted[: max(128, 2048 // page)]
        parts = {FULL: self.found(wanted)}
        end = fetch.landed + len(parts[FULL])
        if end == len(fetch.pages):
            parts |= {kind: fetch.pages[max(fetch.low, end - reach) :] for kind, reach in self.reach.items()}
        below = sum(self.gather(kind, pages) for kind, pages in parts.items())
        end_ps, below_bytes = chain.send_gathered(blocking=False) if below else (now_ps, 0)
        size_bytes = sum(map(len, parts.values())) * page - below_bytes
        end_ps = max(end_ps, chain.read(size_bytes, self.size, blocking=False))
        fetch.latency_ps = max(fetch.latency_ps, chain.latency_ps(chain.levels if below else [chain.first]))
        is_last = end == len(fetch.pages) or len(parts[FULL]) < len(wanted)
        self.clock.post(end_ps - now_ps, Turn.READ_END, self.end_read, request, fetch, end, is_last)

    def end_read(self, request, fetch, end, is_last):
        if self.in_flight.get(request) is fetch:
            fetch.landed = end
            if is_last:
                request.ready_ps = self.clock.now_ps + fetch.latency_ps
                self.clock.post(fetch.latency_ps, Turn.WAKE, self.rank.worker.wake)
        self.read_next()

    def receive(self, request):
        """What has landed joins the tree. A window and a state come last."""
        tree, fetch = self.tree, self.in_flight.pop(request)
        anchor, pages = tree.fetching.pop(request), fetch.pages[: fetch.landed]
        is_whole = pages == fetch.pages and request.ready_ps < math.inf
        if (anchor is not tree.root and anchor not in tree.nodes()) or (
            any(self.reach.values()) and not is_whole
        ):
            return
        if len(pages) == fetch.low or not self.can_hang_from(tree.peek(pages)[0]):
            return
        last = tree.descend(pages)
        if last.end < len(pages):
            last.children.append(last := Node(last, pages[last.end :]))
        for kind, reach in {FULL: len(pages), **self.reach}.items():
            start = max(fetch.low, len(pages) - reach)
            if kind == WINDOW and reach:
                tree.descend(pages[:start])
            for node in last.path:
                if node.end > start and kind not in node.gpu | node.host:
                    tree.put(node, kind, host=True)
        tree.touch(last)
        self.rank.hits[request] = len(pages) * self.rank.page

    def start_timeouts(self):
        waiting, now_ps = self.rank.waiting, self.clock.now_ps
        for request, fetch in list(self.in_flight.items()):
            is_ahead = not waiting or request.number < waiting[0].number
            if is_ahead and request.ready_ps == fetch.deadline_ps == math.inf:
                fetch.deadline_ps = now_ps + self.timeout_ps(fetch)
                if fetch.deadline_ps == now_ps:
                    self.rank.come_back(request)
                elif fetch.deadline_ps < math.inf:
                    self.clock.post(fetch.deadline_ps - now_ps, Turn.WAKE, self.rank.worker.wake)

    def retry(self):
        rank = self.rank
        for request in list(rank.waiting):
            if self.retry_steps.get(request, math.inf) <= rank.worker.steps:
                del self.retry_steps[request]
                if request is not rank.waiting[0]:
                    self.retries[request] += 1
                    if self.is_limited():
                        self.retry_later(request)
                    else:
                        self.attempts[request] = max(1, self.attempts[request])
                        self.fetch(request, rank.match(request)[0].end)
