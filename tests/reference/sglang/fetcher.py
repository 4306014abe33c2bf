"""One rank's fetches from HiCache's third level."""

from collections import Counter
from itertools import groupby, takewhile

from tests.reference.cluster import Turn
from tests.reference.sglang.tree import FULL, STATE, WINDOW, Node
from tests.reference.timing import copy_ps, ps


def batches(kind, pages):
    """A store is handed the pages of one segment at a time."""
    return [[(kind, page) for page in run] for _, run in groupby(pages, lambda page: page.segment)]


class Fetcher:
    def __init__(self, rank, stores):
        self.rank, self.tree, self.stores = rank, rank.tree, stores
        self.reach = {WINDOW: rank.up(rank.window) // rank.page, STATE: int(rank.has_state)}
        self.arrivals, self.attempts, self.in_flight = [], Counter(), {}
        self.link_free_ps = dict.fromkeys(stores, 0)

    def write(self, kind, pages):
        for store in self.stores:
            for keys in reversed(batches(kind, pages)):
                store.write(keys, self.rank.page, self.rank.clock.now_ps)

    def touch(self, kind, pages):
        for store in self.stores:
            for keys in batches(kind, pages):
                store.touch(keys, self.rank.clock.now_ps)

    def found(self, store, pages):
        return list(takewhile(lambda page: store.find((FULL, page)), pages))

    def look_up(self, pages, low):
        """Where each store's hit ends. Asking whether a page exists renews its lease."""
        self.touch(FULL, max((self.found(store, pages[low:]) for store in self.stores), key=len))
        return {store: self.stored_end(store, pages, low, len(pages)) for store in self.stores}

    def stored_end(self, store, pages, low, high):
        """The furthest that the store can resume from, for a request that has `low` pages of its own."""

        def has_all(end):
            needs = [(kind, max(low, end - reach)) for kind, reach in {FULL: end, **self.reach}.items()]
            return all(store.find((kind, page)) for kind, start in needs for page in pages[start:end])

        return next(filter(has_all, range(high, low, -1)), low)

    def make_room(self, store, pages, low, high):
        tree = self.tree
        local, length = tree.peek(pages[:high])
        if tree.policy != "write_back" and FULL not in local.host:
            return low
        tree.fetching["room"] = local
        if not tree.make_host_room(FULL, high - length):
            high = self.stored_end(store, pages, low, length + tree.host_free(FULL))
        needs = {WINDOW: min(high - low, self.reach[WINDOW]), STATE: self.reach[STATE]}
        fits = all(tree.make_host_room(kind, need) for kind, need in needs.items() if need)
        del tree.fetching["room"]
        return high if fits else low

    def receive(self, pages, low):
        """Returns the last node, and how many pages and states were read."""
        tree, size = self.tree, 0
        last = tree.descend(pages)
        if last.end < len(pages):
            last.children.append(last := Node(last, pages[last.end :]))
        for kind, reach in {FULL: len(pages), **self.reach}.items():
            start = max(low, len(pages) - reach)
            if kind == WINDOW and reach:
                tree.descend(pages[:start])
            for node in last.path:
                if node.end > start and kind not in node.gpu | node.host:
                    tree.put(node, kind, host=True)
                    size += node.size(kind)
        tree.touch(last)
        return last, size

    def start(self, request):
        rank, tree = self.rank, self.tree
        if self.attempts[request] == 2 or 2 * sum(self.in_flight.values()) >= tree.host_size[FULL]:
            return False
        expected = rank.hits.get(request)
        low, pages = rank.match(request)[0].end, rank.key(request)
        if self.attempts[request] and rank.hits[request] >= expected:
            return False
        self.attempts[request] += 1
        ends = self.look_up(pages, low)
        store = max(ends, key=ends.get)
        high, link = ends[store], store.settings.link
        if (high - low) * rank.page >= 256:
            high = self.make_room(store, pages, low, high)
        if (high - low) * rank.page < 256:
            return False
        for kind, reach in self.reach.items():
            self.touch(kind, pages[max(low, high - reach) : high])
        tree.fetching[request], size = self.receive(pages[:high], low)
        rank.hits[request], self.in_flight[request] = high * rank.page, high - low
        now_ps = rank.clock.now_ps
        self.link_free_ps[store] = max(self.link_free_ps[store], now_ps) + copy_ps(link, size * rank.page)
        request.ready_ps = self.link_free_ps[store] + ps(link.latency_s)
        rank.clock.post(request.ready_ps - now_ps, Turn.WAKE, rank.worker.wake)
        rank.waiting.remove(request)
        return True

    def poll(self):
        while self.arrivals:
            self.start(self.arrivals.pop(0))
        waiting = self.rank.waiting
        for request in [each for each in self.in_flight if each.ready_ps <= self.rank.clock.now_ps]:
            del self.in_flight[request], self.tree.fetching[request]
            earlier = [at + 1 for at, other in enumerate(waiting) if other.number < request.number]
            waiting.insert(max(earlier, default=0), request)
            self.rank.stalled = False
