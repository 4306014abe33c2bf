"""A tournament of timers, one for each owner: the earliest is known at once, and a change takes log n steps.

A tournament of n owners takes 2n rows from `base`. Row 1 is the winner, and row n + i is the timer of owner i.
In a tie the lower owner wins.
"""

from kvsim_kernels.jit import Record, Table, kernel
from kvsim_kernels.sim.state import NEVER


class Timer(Record):
    due_us: int
    owner: int


@kernel
def clear_timers(timers: Table[Timer], base: int, owners: int) -> None:
    for row in range(base, base + 2 * owners):
        timers[row].due_us = NEVER


@kernel
def set_timer(timers: Table[Timer], base: int, owners: int, owner: int, due_us: int) -> None:
    """NEVER cancels it."""
    row = owners + owner
    while row:
        timer = timers[base + row]
        if (timer.due_us == due_us) & (timer.owner == owner):
            break
        timer.due_us, timer.owner = due_us, owner
        rival = timers[base + (row ^ 1)]
        loses = (rival.due_us < due_us) | ((rival.due_us == due_us) & (rival.owner < owner))
        due_us, owner = min(due_us, rival.due_us), owner + loses * (rival.owner - owner)  # with no branch
        row >>= 1
