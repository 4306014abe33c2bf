"""The sizes of the tables whose use cannot be known in advance, and the limits on a run's requests.

Untouched rows cost address space but no memory. A run that fills a table starts again with that kind enlarged.
"""

from dataclasses import dataclass, replace
from typing import Self

from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim.workload.replay.load import Load
from kvsim_kernels.sim.drivers.driver import driver_window_ps
from kvsim_kernels.sim.loop import Sim
from kvsim_kernels.sim.state import NEVER, PS_PER_S

_GROWTH = 4
_MOST_FIRST_BUCKETS = 2**19  # beyond which a doubling of the radix scheduler's tables takes gigabytes
_MOST_FIRST_ROWS = 2**21
_PACE_ROWS = 2**17  # from one look at a run's pace to the next


@dataclass(frozen=True)
class Room:
    slots: int  # requests in flight
    buckets: int  # of the index of cached content, a power of two; its tables are multiples of this
    driver: int = 1  # the scale of the driver's tables
    nodes: int = 1  # the scale of the radix scheduler's, beyond what `buckets` gives

    @classmethod
    def first(cls, load: Load, ranks: int) -> Self:
        """A few sessions may all fan out at once, but many do not."""
        lanes = load.width
        buckets = 1 << (2**16 + 128 * max(lanes, ranks) - 1).bit_length()
        return cls(4096 + min(8 * lanes, 2**16 + 4 * lanes), min(buckets, _MOST_FIRST_BUCKETS))

    def enlarged(self, s: Sim) -> "Room":
        """After `OutOfRoom` has ended the run in `s`."""
        slots = _GROWTH * self.slots
        buckets = self.buckets * (_GROWTH if self.buckets < _MOST_FIRST_BUCKETS else 2)
        if s.free_requests.used >= len(s.requests):
            if self.slots > limits.MAX_REQUESTS_IN_FLIGHT:
                raise InputError(
                    f"the requests in flight pass the limit of {limits.MAX_REQUESTS_IN_FLIGHT:,} after "
                    f"{s.run.now_ps / PS_PER_S:,.0f} s, far more than the deployment serves. Lower the load, add "
                    "workers, or give a --concurrency.",
                    code="too_many_requests",
                )
            return replace(self, slots=min(slots, limits.MAX_REQUESTS_IN_FLIGHT + 1))
        if s.driver_loop.cursors > len(s.driver_cursors):
            return replace(self, driver=_GROWTH * self.driver)
        is_full = s.extent_allocator.used >= len(s.extents) or s.free_holds.used >= len(s.holds)
        is_full |= s.free_cached_chains.used >= len(s.cached_chains)
        if is_full or s.free_history.used >= len(s.history):
            return replace(self, buckets=buckets)
        if self.buckets >= _MOST_FIRST_BUCKETS and 2 * s.radix_shared.nodes >= len(s.nodes):
            return replace(self, nodes=2 * self.nodes)
        return replace(self, slots=2 * self.slots, buckets=buckets, driver=2 * self.driver)


def first_rows(load: Load) -> int:
    """Where the count is exact, the rows never grow, which would hold two copies of them."""
    is_exact = load.driver in ("open-loop", "sequential")
    return min(load.expected_requests, limits.MAX_RUN_REQUESTS if is_exact else _MOST_FIRST_ROWS) + 1


class RowLimit:
    """Stops a run that would pass the limit on its rows as soon as its pace shows that."""

    def __init__(self, load: Load) -> None:
        self._duration_ps = round((load.duration_s or 0) * PS_PER_S)
        self._rows = self._since_ps = 0

    def check(self, s: Sim) -> None:
        rows, now_ps = s.run.rows, s.run.now_ps
        if rows > limits.MAX_RUN_REQUESTS:
            raise self._refusal("more")
        # Only lanes send a request of the trace more than once.
        if not len(s.driver_lanes) or rows < self._rows + _PACE_ROWS or now_ps == self._since_ps:
            return
        stop_ps = driver_window_ps(s)[1]
        left_ps = self._duration_ps if stop_ps == NEVER else stop_ps - now_ps
        expected = rows + (rows - self._rows) * left_ps / (now_ps - self._since_ps)
        # A run may slow down as its caches fill, so an early pace gets the benefit of the doubt.
        if self._rows and expected > limits.MAX_RUN_REQUESTS * (1 + 2 * _PACE_ROWS / rows):
            raise self._refusal(f"about {round(expected, -6):,.0f}")
        self._rows, self._since_ps = rows, now_ps

    @staticmethod
    def _refusal(count: str) -> InputError:
        return InputError(
            f"a run may send {limits.MAX_RUN_REQUESTS:,} requests, and this one would send {count}. "
            "Lower workload.duration, or the load.",
            code="too_many_requests",
        )
