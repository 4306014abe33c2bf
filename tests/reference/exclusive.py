"""A GPU pool with a host pool under it. Each cached block is in one of the two."""

from collections import OrderedDict

from tests.reference.pool import Block, Pool, present


class ExclusivePool(Pool):
    def __init__(self, size, host_size, groups):
        super().__init__(size)
        self.host_size, self.groups = host_size, groups
        self.host = OrderedDict()  # oldest arrival first
        self.arriving = 0  # blocks that were hit on the host, and have no GPU slot yet
        self.read_bytes = self.written_bytes = 0  # in the step being planned

    def bytes_of(self, block):
        return self.groups[block.keys[0].group].block_bytes

    def moved(self, block):
        if self.governor:
            self.governor.history(block).is_fresh = True

    def pin(self, blocks):
        for block in present(blocks):
            if block in self.host:
                del self.host[block]
                self.arriving += 1
                self.moved(block)
                self.read_bytes += self.bytes_of(block)
        super().pin(blocks)

    def take(self, count):
        slots, self.arriving = count + self.arriving, 0
        while len(self.expendable) < slots:
            block, _ = self.cached.popitem(last=False)
            if len(self.host) == self.host_size:
                self.erase_keys(self.host.popitem(last=False)[0])
            self.moved(block)
            self.host[block], self.expendable[Block()] = None, None
            self.written_bytes += self.bytes_of(block)
        return super().take(slots)[:count]
