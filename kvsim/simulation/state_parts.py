"""What the builders of the core's state share."""

from kvsim.spec import Role
from kvsim_kernels.sim.cache.extents import NO_SHELF, Pool
from kvsim_kernels.sim.clock import HORIZON_PS, PS_PER_S


def picoseconds(seconds: float) -> int:
    """A time that outlasts any run, infinity included, becomes the clock's horizon."""
    return round(min(seconds * PS_PER_S, HORIZON_PS))


class Shelves:
    """Numbers the pools and shelves of all caches. Pool 0 is empty, for a tier that is not there."""

    def __init__(self) -> None:
        self.pools = [Pool()]
        self._next_shelf = NO_SHELF + 1

    def add_pool(self, blocks: int) -> int:
        self.pools.append(Pool(capacity=blocks, free=blocks, blank=blocks))
        return len(self.pools) - 1

    def add_shelves(self, role: Role) -> int:
        first = self._next_shelf
        self._next_shelf += len(role.groups) + 1
        return first
