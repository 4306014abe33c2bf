"""A radix tree of pages, with HiCache. It walks every path, and counts free pages afresh each time."""

from dataclasses import dataclass, field
from itertools import count

KINDS = FULL, WINDOW, STATE = "full", "window", "state"


@dataclass(eq=False)
class Node:
    parent: "Node | None"
    pages: list
    stamp: int = 0
    inserts: int = 0
    children: list = field(default_factory=list)
    gpu: set = field(default_factory=set)
    host: set = field(default_factory=set)

    @property
    def path(self):
        """From the top down, without the root."""
        return [*self.parent.path, self] if self.parent else []

    @property
    def end(self):
        return len(self.pages) + self.parent.end if self.parent else 0

    @property
    def start(self):
        return self.end - len(self.pages)

    def size(self, kind):
        return 1 if kind == STATE else len(self.pages)

    def subtree(self):
        return [node for child in self.children for node in child.subtree()] + [self]


class Tree:
    """Positions and sizes are in pages."""

    def __init__(self, role):
        groups = {group.kind: group for group in role.groups if group.cached}
        self.page = role.groups[0].span_tokens
        self.size = {kind: group.pool_blocks for kind, group in groups.items()}
        self.host_size = {kind: group.host_blocks for kind, group in groups.items() if role.host}
        self.window = groups[WINDOW].window_tokens if WINDOW in groups else 0
        self.policy = role.host and role.host.policy
        self.options = role.engine
        self.root = Node(None, [], gpu={FULL}, host={FULL})
        self.clock = count(1)
        self.locks = {}  # for each owner: its last node, and where its lock on the window starts
        self.own = {}  # for each request: its pages outside the tree, by kind
        self.lru = {(kind, tier): [] for kind in (WINDOW, STATE) for tier in ("gpu", "host")}
        self.duplicates, self.leaving, self.loading, self.copied = [], [], set(), set()
        self.fetching = {}  # for each request: the node at which its fetch ends
        self.fetcher = None  # with stores under the host
        self.written = self.read = 0

    def nodes(self):
        return self.root.subtree()[:-1]

    def free(self, kind):
        cached = sum(node.size(kind) for node in self.nodes() if kind in node.gpu)
        return self.size[kind] - cached - sum(own.get(kind, 0) for own in self.own.values())

    def host_free(self, kind):
        held = sum(node.size(kind) for node in self.nodes() if kind in node.host)
        return self.host_size[kind] - held - (self.fetcher.reserved(kind) if self.fetcher else 0)

    def available(self, kind):
        idle = [node for node in self.nodes() if kind in node.gpu and not self.locked(node, kind)]
        return self.free(kind) + sum(node.size(kind) for node in idle)

    def needed(self, node, kind, extra=0):
        """The nodes whose cache of this kind it takes to resume from `node`."""
        reach = {FULL: node.end * self.page, WINDOW: self.window + extra, STATE: 1}[kind]
        return [each for each in node.path if (node.end - each.end) * self.page < reach]

    def lock(self, owner, node):
        self.locks[owner] = node, min((each.start for each in self.needed(node, WINDOW)), default=node.end)

    def locked(self, node, kind):
        return any(
            node is last if kind == STATE else node in last.path and (kind == FULL or node.end > window_start)
            for last, window_start in self.locks.values()
        )

    def is_gpu_leaf(self, node):
        staying = [each for each in (node, *node.children) if FULL in each.gpu and each not in self.leaving]
        return staying == [node] and not self.locked(node, FULL)

    def is_host_leaf(self, node):
        is_held = self.locked(node, FULL) or node in self.fetching.values()
        return FULL not in node.gpu and not node.children and not is_held

    def put(self, node, kind, gpu=None, host=None):
        """Add or drop one kind of a node's cache. A window or state that changes tier is the newest there."""
        assert gpu is not False or kind not in node.gpu or not self.locked(node, kind)
        for tier, present in ((node.gpu, gpu), (node.host, host)):
            if present is not None:
                (tier.add if present else tier.discard)(kind)
        if kind != FULL:
            home = "gpu" if kind in node.gpu else "host" if kind in node.host else None
            for tier in ("gpu", "host"):
                order = self.lru[kind, tier]
                if tier == home and node not in order:
                    order.append(node)
                elif tier != home and node in order:
                    order.remove(node)

    def note_duplicate(self, node):
        settled = FULL in node.gpu & node.host and node not in self.loading and node not in self.duplicates
        if settled and self.policy == "write_back" and self.options.write_back_reclaims_copies:
            self.duplicates.append(node)

    def split(self, node, position):
        if position == node.end:
            return node
        cut = position - node.start
        upper = Node(node.parent, node.pages[:cut], next(self.clock), node.inserts, [node])
        upper.gpu, upper.host = node.gpu - {STATE}, node.host - {STATE}
        node.parent.children[node.parent.children.index(node)] = upper
        node.parent, node.pages, node.stamp = upper, node.pages[cut:], next(self.clock)
        for order in (self.lru[WINDOW, "gpu"], self.lru[WINDOW, "host"]):
            if node in order:
                order.insert(order.index(node), upper)
        if node in self.loading:
            self.loading.add(upper)
        self.note_duplicate(upper)
        return upper

    def descend(self, pages):
        return self.split(*self.peek(pages))

    def resumable(self, node, host_too):
        def has_all(last):
            needs = [(each, kind) for kind in self.size for each in self.needed(last, kind)]
            return all(kind in each.gpu or (host_too and kind in each.host) for each, kind in needs)

        return next(filter(has_all, reversed(node.path)), self.root)

    def touch(self, node):
        for each in node.path:
            each.stamp = next(self.clock)
        for kind in (WINDOW, STATE):
            for each in self.needed(node, kind, extra=self.page):
                if kind in each.gpu:
                    self.lru[kind, "gpu"].remove(each)
                    self.lru[kind, "gpu"].append(each)

    def peek(self, pages):
        """The node in which the match with `pages` ends, and the length of that match."""
        node = self.root
        for at, page in enumerate(pages):
            options = [node] if at < node.end else node.children
            holders = [each for each in options if each.pages[at - each.start] == page]
            if not holders:
                return node, at
            (node,) = holders
        return node, len(pages)

    def match(self, pages):
        """The node to resume from, and how far full KV matched."""
        last = self.descend(pages)
        best = self.resumable(last, host_too=True)
        self.touch(best)
        return best, last.end

    def delete(self, top):
        for node in top.subtree():
            for kind in KINDS:
                self.put(node, kind, gpu=False, host=False)
            if node in self.duplicates:
                self.duplicates.remove(node)
        top.parent.children.remove(top)

    def make_host_room(self, kind, need):
        if self.host_free(kind) >= need:
            return True
        target = need if kind == FULL else need + self.host_free(kind)
        for spares_leaves in (True, False) if kind == FULL else ():
            for node in list(self.duplicates):
                if self.host_free(FULL) >= target:
                    break
                if FULL not in node.gpu or node in self.leaving:
                    self.duplicates.remove(node)
                elif node not in self.loading and not (spares_leaves and self.is_gpu_leaf(node)):
                    self.duplicates.remove(node)
                    self.put(node, FULL, host=False)
        while self.host_free(kind) < target:
            if kind == FULL:
                self.trim_victim("host", target - self.host_free(kind))
            victims = self.victims(kind, "host", self.is_host_leaf)
            if not victims:
                break
            if self.is_host_leaf(victims[0]):
                self.delete(victims[0])
            else:
                for lost in KINDS[KINDS.index(kind) :]:
                    self.put(victims[0], lost, host=False)
        return self.host_free(kind) >= need

    def victims(self, kind, tier, is_leaf):
        if kind == FULL:
            return sorted(filter(is_leaf, self.nodes()), key=lambda node: node.stamp)
        return [node for node in self.lru[kind, tier] if not self.locked(node, kind)]

    def trim_victim(self, tier, pages):
        """Only a policy that knows the future takes less than a whole leaf."""

    def mark_prompt(self, node):
        """Only a policy tells prompts from output."""

    def uncopied(self, node):
        parts = []
        for kind in (kind for kind, size in self.host_size.items() if size):
            for each in [node] if kind == FULL else reversed(self.needed(node, kind)):
                if kind not in each.gpu | each.host:
                    break
                if kind not in each.host:
                    parts.append((each, kind))
        return parts

    def copy(self, parts):
        if self.fetcher and not self.fetcher.has_room(sum(node.size(kind) for node, kind in parts)):
            return False
        for kind in self.host_size:
            if not self.make_host_room(kind, sum(node.size(kind) for node, of in parts if of == kind)):
                return False
        for node, kind in parts:
            self.put(node, kind, host=True)
            self.copied.add(node)
            self.written += node.size(kind)
            if self.fetcher:
                self.fetcher.write(kind, node.pages[-node.size(kind) :])
        return True

    def write_through(self, queued):
        """Parents first, in batches that end where two nodes want the same window."""
        path = max(queued, key=lambda node: node.end).path if queued else []
        wanted = [node for node in path if node in queued or FULL not in node.host]
        while wanted:
            batch, parts = [], []
            while wanted and not set(self.uncopied(wanted[0])) & set(parts):
                batch.append(node := wanted.pop(0))
                if FULL in node.parent.host or (node.parent, FULL) in parts:
                    parts += self.uncopied(node)
            if not self.copy(parts):
                for node in batch:
                    if FULL in node.parent.host:
                        self.copy(self.uncopied(node))

    def end_round(self):
        for node in self.leaving:
            for kind in KINDS:
                self.put(node, kind, gpu=False)
        self.leaving, self.copied = [], set()

    def evict_leaf(self, node):
        copied = False
        if self.policy == "write_back" and self.uncopied(node):
            if FULL in node.host and node in self.copied:
                self.end_round()
            copied = self.copy(self.uncopied(node))
            if not copied and self.leaving:
                self.end_round()
                copied = self.copy(self.uncopied(node))
            self.note_duplicate(node)
        if FULL not in node.host or self.options.host_only_stages:
            self.delete(node)
            return
        self.leaving.append(node)
        if not copied and self.leaving == [node]:
            self.end_round()

    def evict_inner(self, node, kind):
        if self.policy == "write_back" and kind not in node.host and (kind == STATE or FULL not in node.host):
            lacking = sum(each.size(kind) for each, of in self.uncopied(node) if of == kind)
            if lacking:
                self.make_host_room(kind, lacking)
                self.copy(self.uncopied(node))
                self.note_duplicate(node)
        for lost in KINDS[KINDS.index(kind) :]:
            if not self.locked(node, lost):
                self.put(node, lost, gpu=False)

    def evict_one(self, kind):
        victims = self.victims(kind, "gpu", self.is_gpu_leaf)
        if victims and self.is_gpu_leaf(victims[0]):
            self.evict_leaf(victims[0])
        elif victims:
            self.evict_inner(victims[0], kind)
        if victims and kind != FULL:
            self.end_round()
        return bool(victims)

    def make_room(self, kind, need):
        if kind not in self.size or self.free(kind) >= need:
            return True
        while (lacking := need - self.free(kind) - sum(node.size(kind) for node in self.leaving)) > 0:
            if kind == FULL:
                self.trim_victim("gpu", lacking)
            if not self.evict_one(kind):
                break
        self.end_round()
        return self.free(kind) >= need

    def missing(self, node, kind):
        return [each for each in self.needed(node, kind) if kind in self.size and kind not in each.gpu]

    def load_back(self, node):
        need = {kind: sum(each.size(kind) for each in self.missing(node, kind)) for kind in KINDS}
        if need[FULL] * self.page < 10 and not need[WINDOW] + need[STATE]:
            return False
        self.lock("load", node)
        self.loading.add(node)
        fits = all(self.make_room(kind, need[kind]) for kind in KINDS)
        if fits:
            self.loading.update(self.missing(node, FULL))
            self.read += sum(need.values())
            for kind in KINDS:
                for each in self.missing(node, kind):
                    self.put(each, kind, gpu=True)
        else:
            self.loading.remove(node)
        del self.locks["load"]
        return fits

    def end_load(self, node):
        while node in self.loading:
            self.loading.remove(node)
            self.note_duplicate(node)
            node = node.parent

    def insert(self, pages, window_start, counted):
        """Returns the last node, and the nodes to write through. The first `counted` pages are not new."""
        last = self.descend(pages)
        is_new = last.end < len(pages)
        if is_new:
            last.children.append(last := Node(last, pages[last.end :]))
        threshold = {"write_through": 1, "write_through_selective": 2}.get(self.policy)
        queued = []
        for node in last.path:
            if FULL not in node.gpu:
                self.put(node, FULL, gpu=True)
                self.note_duplicate(node)
            if self.window and WINDOW not in node.gpu and window_start < node.end:
                if window_start > node.start:
                    self.split(node, window_start)
                tail_start = node.end + -self.window // self.page
                if is_new and node is last and tail_start > node.start:
                    self.put(self.split(node, tail_start), WINDOW, gpu=True)
                self.put(node, WINDOW, gpu=True)
            node.inserts += node.end > counted
            if threshold and node.end > counted and node.inserts >= threshold and FULL not in node.host:
                queued.append(node)
        if STATE in self.size and STATE not in last.gpu:
            self.put(last, STATE, gpu=True)
            for node in [] if self.options.keeps_state_every_chunk else last.path[:-1]:
                if len(node.children) == 1 and not self.locked(node, STATE):
                    self.put(node, STATE, gpu=False)
        if threshold and FULL in last.host and self.uncopied(last):
            queued.append(last)
        self.touch(last)
        return last, queued
