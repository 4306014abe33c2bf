"""Where a node lives in its table. The nodes of a path share plots, so that a walk reads adjacent memory."""

from kvsim_kernels.jit import kernel, prefetch
from kvsim_kernels.sim.radix.state import KINDS, PLOT_NODES, SglangState
from kvsim_kernels.sim.state import OutOfRoom

_AHEAD_NODES = 6


@kernel
def _roomy_plot(s: SglangState) -> int:
    """The next plot that is at most half full. The search goes round room for twice the nodes, so one is."""
    forest = s.forest
    plots = 2 * forest.nodes // PLOT_NODES + 1
    if plots > len(s.plots):
        raise OutOfRoom
    while True:
        forest.last_plot = forest.last_plot + 1 if forest.last_plot + 1 < plots else 0
        if 2 * s.plots[forest.last_plot].count <= PLOT_NODES:
            return forest.last_plot


@kernel
def take_node(s: SglangState, neighbour: int) -> int:
    """An unused node, in the plot of `neighbour` if that has one."""
    at = neighbour // PLOT_NODES
    if s.plots[at].count == PLOT_NODES:
        at = _roomy_plot(s)
    plot = s.plots[at]
    place = 0
    while plot.taken >> place & 1:
        place += 1
    plot.taken |= 1 << place
    plot.count += 1
    s.forest.nodes += 1
    return at * PLOT_NODES + place


@kernel
def free_node(s: SglangState, node: int) -> None:
    plot = s.plots[node // PLOT_NODES]
    plot.taken ^= 1 << node % PLOT_NODES
    plot.count -= 1
    s.forest.nodes -= 1


@kernel
def look_ahead(s: SglangState, node: int, following: int) -> None:
    """Prefetch for a walk towards the root. Older nodes mostly come earlier in a plot."""
    furthest = following - _AHEAD_NODES
    for index in range(furthest, furthest + 1 if abs(following - node) <= _AHEAD_NODES else following + 2):
        prefetch(s.nodes, index)
        prefetch(s.parts, index * KINDS)


@kernel
def ascend(s: SglangState, node: int) -> int:
    """The parent of `node`, on a walk that is likely to go further."""
    look_ahead(s, node, s.nodes[node].parent)
    return s.nodes[node].parent
