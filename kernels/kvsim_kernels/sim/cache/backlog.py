"""Memory that transfers under way keep pinned, and the blocks that they have yet to make readable.

A *hold* pins an amount until a known time. It ends when its backlog is next read, so it costs no event. Only the
amount is pinned, not particular blocks: what is on its way is the newest in its cache, and the last to leave anyway.
"""

from kvsim_kernels.jit import Int32, Table, kernel
from kvsim_kernels.sim import lists
from kvsim_kernels.sim.cache.extents import Caches, discard, unindex
from kvsim_kernels.sim.lists import NIL, FreeList, Linked, LinkedList


class Hold(Linked):
    end_ps: int
    amount: int
    first_mark: Int32  # of the extents, linked by `next`, that stand for blocks which cannot be read yet


class Backlog(LinkedList):
    """Holds, in the order of their ends."""

    amount: int
    capacity: int  # of the memory that they pin


class Backlogs(Caches):
    backlogs: Table[Backlog]  # backlog 0 stays empty
    holds: Table[Hold]
    free_holds: FreeList


@kernel
def add_hold(s: Backlogs, backlog: Backlog, end_ps: int, amount: int, first_mark: int) -> None:
    pinned(s, backlog)
    hold_id = lists.new_row(s.holds, s.free_holds)
    hold = s.holds[hold_id]
    hold.end_ps, hold.amount, hold.first_mark = end_ps, amount, first_mark
    before = backlog.tail
    while before != NIL and s.holds[before].end_ps > end_ps:
        before = s.holds[before].previous
    lists.insert_after(s.holds, backlog, before, hold_id)
    backlog.amount += amount


@kernel
def pinned(s: Backlogs, backlog: Backlog) -> int:
    """End the holds whose time has come, and return what the others pin."""
    while backlog.head != NIL and s.holds[backlog.head].end_ps <= s.run.now_ps:
        hold_id = backlog.head
        backlog.amount -= s.holds[hold_id].amount
        mark = s.holds[hold_id].first_mark
        while mark != NIL:
            following = s.extents[mark].next
            unindex(s, mark)
            discard(s, mark)
            mark = following
        lists.remove(s.holds, backlog, hold_id)
        lists.free_row(s.holds, s.free_holds, hold_id)
    return backlog.amount


@kernel
def next_end_ps(s: Backlogs, backlog: Backlog) -> int:
    """Of a backlog that pins something."""
    return s.holds[backlog.head].end_ps
