"""A pool of blocks with one eviction queue. The GPU and the SimpleCPU tier have one each."""

from collections import OrderedDict, namedtuple
from itertools import chain

Key = namedtuple("Key", "group end prefix")


class Block:
    __slots__ = ("keys", "ref_count")

    def __init__(self):
        self.ref_count = 0
        self.keys = []  # the first is its own; any other names a position inside it


def present(blocks):
    """Tables have None where a request holds no block."""
    return [block for block in blocks if block]


class Pool:
    governor = None  # with a policy, it replaces `cached` and keeps the history of each block
    maker = None  # the request whose blocks are being given keys

    def __init__(self, size):
        self.size = size
        self.expendable = OrderedDict.fromkeys(Block() for _ in range(size))  # the front of the queue
        self.cached = OrderedDict()  # the rest, oldest release first
        self.copies = {}  # the blocks under each key, oldest first

    @property
    def free(self):
        return len(self.expendable) + len(self.cached)

    def queue(self):
        return chain(self.expendable, self.cached)

    def find(self, key):
        return self.copies[key][0] if key in self.copies else None

    def add_key(self, block, key):
        if key not in block.keys:
            block.keys.append(key)
            self.copies.setdefault(key, []).append(block)
            if self.governor:
                self.governor.keyed(block, self.maker)

    def erase_keys(self, block):
        keys, block.keys = block.keys, []
        for key in keys:
            self.copies[key].remove(block)
            if not self.copies[key]:
                del self.copies[key]
        return keys

    def take(self, count):
        assert count <= self.free, "the pool is overfull"
        blocks = [(self.expendable or self.cached).popitem(last=False)[0] for _ in range(count)]
        for block in blocks:
            self.erase_keys(block)
            block.ref_count = 1
            if self.governor:
                self.governor.taken(block)
        return blocks

    def pin(self, blocks):
        for block in present(blocks):
            self.expendable.pop(block, None)
            self.cached.pop(block, None)
            block.ref_count += 1

    def release(self, blocks, expendable=False):
        """Blocks that fall idle keep their order: cached ones at the back, the others at the very front."""
        front = []
        for block in present(blocks):
            block.ref_count -= 1
            if block.ref_count == 0 and block.keys and not expendable:
                self.cached[block] = None
            elif block.ref_count == 0:
                front.append(block)
        for block in reversed(front):
            self.expendable[block] = None
            self.expendable.move_to_end(block, last=False)

    def demote(self, block):
        """Put an idle block just ahead of the cached ones."""
        if block and block.ref_count == 0:
            self.expendable.pop(block, None)
            self.cached.pop(block, None)
            self.expendable[block] = None
