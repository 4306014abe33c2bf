"""A radix tree whose leaves go in a policy's order."""

import math
from dataclasses import replace
from itertools import count

from kvsim.spec import Eviction
from tests.reference.governed import GovernedStore, Governor
from tests.reference.policy import Place, value_of
from tests.reference.sglang.tree import FULL, KINDS, STATE, WINDOW, Tree
from tests.reference.timing import ps


class GovernedTree(Tree):
    def __init__(self, role, world):
        super().__init__(role)
        self.world, self.stamp_ps, self.reviewed_ps = world, {}, 0
        self.evictions = {"gpu": role.eviction, "host": role.host.eviction if role.host else Eviction()}
        self.created_ps, self.prompts = {}, set()
        self.clock = (self.stamp_ps.update({stamp: world.now_ps}) or stamp for stamp in count(1))

    def split(self, node, position):
        self.created_ps.setdefault(node, self.world.now_ps)
        upper = super().split(node, position)
        self.created_ps[upper] = self.created_ps[node]
        self.prompts |= {upper} if node in self.prompts else set()
        return upper

    def touch(self, node):
        self.created_ps.setdefault(node, self.world.now_ps)
        super().touch(node)

    def mark_prompt(self, node):
        self.prompts.update(node.path)

    def due(self, page):
        return self.world.next_use(page.end - self.world.lookahead, page.prefix)

    def rank(self, node, tier):
        eviction, used_ps = self.evictions[tier], self.stamp_ps[node.stamp]
        if eviction.policy == "optimal":
            return False, -self.due(node.pages[-1])
        hint = self.due(node.pages[0]) < math.inf
        hits = 0 if self.policy == "write_back" and isinstance(eviction.policy, str) else node.inserts - 1
        is_pinned = hint and eviction.ttl_s > 0 and used_ps >= self.reviewed_ps - ps(eviction.ttl_s)
        return is_pinned, value_of(
            eviction.policy, used_ps, self.created_ps[node], hits, hint, node in self.prompts
        )

    def victims(self, kind, tier, is_leaf):
        oldest_first = super().victims(kind, tier, is_leaf)
        return sorted(oldest_first, key=lambda node: self.rank(node, tier)) if kind == FULL else oldest_first

    def is_leaf(self, tier):
        return self.is_gpu_leaf if tier == "gpu" else self.is_host_leaf

    def trim_victim(self, tier, pages):
        if self.evictions[tier].policy == "optimal" and (
            victims := self.victims(FULL, tier, self.is_leaf(tier))
        ):
            last = victims[0].pages[-1]
            tail = [page for page in victims[0].pages[-pages:] if page.segment == last.segment]
            tail = [page for page in tail if self.due(page) == self.due(last)]
            if len(tail) < len(victims[0].pages):
                stamp = victims[0].stamp
                self.split(victims[0], victims[0].end - len(tail)).stamp = victims[0].stamp = stamp

    def count_hits(self, request, gpu_hit, host_hit):
        """The tree counts inserts instead."""

    def review(self):
        self.reviewed_ps = self.world.now_ps
        for tier, eviction in self.evictions.items():
            if eviction.ttl_s and not eviction.keeps_expired and eviction.policy != "optimal":
                self.drop_expired(tier, self.world.now_ps - ps(eviction.ttl_s))

    def drop_expired(self, tier, since_ps):
        node = self.root
        while expired := [
            each
            for each in Tree.victims(self, FULL, tier, self.is_leaf(tier))
            if self.stamp_ps[each.stamp] < since_ps
        ]:
            node = node.parent if node.parent in expired else expired[0]
            if tier == "gpu":
                self.evict_leaf(node)
                self.end_round()
            else:
                self.delete(node)


def govern(world, rank):
    """Put an SGLang rank's tree and stores under their policies."""
    rank.tree = tree = GovernedTree(rank.role, world)
    if rank.role.eviction.policy in ("lfu", "slru", "fifo", "priority"):
        rank.options = replace(rank.options, refreshes_waiting=False)
    reach = {FULL: 0, WINDOW: math.ceil(tree.window / tree.page) + 1, STATE: 1}

    def place(key):
        kind, page = key
        end = page.end - world.lookahead
        return Place(KINDS.index(kind), end // tree.page, tree.page, reach[kind], end, page.prefix)

    caches = [tree]
    if rank.fetcher:
        tree.fetcher, rank.fetcher.tree = rank.fetcher, tree
        for store in rank.fetcher.stores:
            if isinstance(store, GovernedStore):
                store.start(world, place, tree.page, tree.page, False)
                caches.append(store)
    rank.governor = Governor(world, caches)
