"""The positions by which caches, stores and block ranges number the blocks of a group.

In most groups a position is a block's number. A short window that is kept at every position where a hit can end
leaves `kept` blocks of every `period`. Such a group is *packed*: only those blocks have positions, so that the windows
of a whole prompt are one extent. Recurrent states and partial attention blocks are *points*: the one whose hash ends
at token n has position n - 1. The state's `points` stands for their group.
"""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.state import Group


@kernel
def position_of(group: Group, block: int) -> int:
    """How many of the blocks before this one have a position."""
    if group.period == 0:
        return block
    block += group.lead
    return block // group.period * group.kept + min(block % group.period, group.kept) - group.lead


@kernel
def positions_in(group: Group, tokens: int) -> int:
    """Of the blocks that are full at `tokens`."""
    return position_of(group, tokens // group.span)


@kernel
def token_end(group: Group, position: int) -> int:
    """The tokens up to the end of the block at a position."""
    if group.period > 0:
        position += (position + group.lead) // group.kept * (group.period - group.kept)
    return (position + 1) * group.span


@kernel
def window_start(group: Group, position: int) -> int:
    """The first position of the packed window that holds this one."""
    return position - (position + group.lead) % group.kept
