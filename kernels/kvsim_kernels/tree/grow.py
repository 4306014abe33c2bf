"""A prefix tree whose nodes are runs of consecutive ids.

A prompt leaves a node wherever its own run ends, so a node needs no length and is never split. A place in the
tree is a node and an offset into it, in blocks.
"""

import numpy as np

from kvsim_kernels.jit import Ints, Ints32, Record, State, Table, entry, kernel

_MIX = np.uint64(0x9E3779B97F4A7C15)


class Node(Record):
    parent: int  # a root has -1 - its scope
    offset: int  # blocks of the parent that come before this node
    first_id: int


class Count(Record):
    nodes: int
    indexed: int  # nodes that `slots` knows


class Tree(State):
    nodes: Table[Node]
    slots: Ints32  # open addressing: 1 + a node, or 0; a power of two, at least twice as long as `nodes`
    count: Count


@kernel
def _is(node: Node, parent: int, offset: int, first_id: int) -> bool:
    return node.first_id == first_id and node.parent == parent and node.offset == offset


@kernel
def _mix(number: int) -> int:
    """31 well-mixed bits. The product is unsigned, since signed overflow is undefined in compiled code."""
    return int(np.int64(np.multiply(np.uint64(np.int64(number)), _MIX) >> np.uint64(33)))


@kernel
def _slot(tree: Tree, parent: int, offset: int, first_id: int) -> int:
    """The slot of this node, or the empty one where it belongs."""
    mask = len(tree.slots) - 1
    slot = _mix(_mix(_mix(parent) ^ offset) ^ first_id) & mask
    while tree.slots[slot] and not _is(tree.nodes[tree.slots[slot] - 1], parent, offset, first_id):
        slot = (slot + 1) & mask
    return slot


@kernel
def _child(tree: Tree, parent: int, offset: int, first_id: int) -> int:
    """Find the node or make it; -1 if there is no room."""
    count = tree.count
    # Where ids are hashes each block is a node, and its child is nearly always the node made next.
    if 0 < parent + 1 < count.nodes and _is(tree.nodes[parent + 1], parent, offset, first_id):
        return parent + 1
    slot = _slot(tree, parent, offset, first_id)
    if tree.slots[slot] == 0 and count.nodes < len(tree.nodes):
        node = tree.nodes[count.nodes]
        node.parent, node.offset, node.first_id = parent, offset, first_id
        count.nodes += 1
        count.indexed = tree.slots[slot] = count.nodes
    return int(tree.slots[slot]) - 1


@entry
def add_prompts(
    tree: Tree,
    start: int,
    first_run: Ints,
    first_id: Ints,
    length: Ints,
    scope: Ints,
    end_node: Ints,
    end_offset: Ints,
) -> int:
    """Add the prompts from `start` on and note where each ends. Returns the first that found no room."""
    while tree.count.indexed < tree.count.nodes:
        known = tree.nodes[tree.count.indexed]
        tree.count.indexed += 1
        tree.slots[_slot(tree, known.parent, known.offset, known.first_id)] = tree.count.indexed
    for prompt in range(start, len(scope)):
        node, offset, node_id = -1 - int(scope[prompt]), 0, 0
        for run in range(first_run[prompt], first_run[prompt + 1]):
            if length[run] and (node < 0 or int(first_id[run]) != node_id + offset):
                node_id = int(first_id[run])
                node, offset = _child(tree, node, offset, node_id), 0
                if node < 0:
                    return prompt
            offset += int(length[run])
        end_node[prompt], end_offset[prompt] = max(node, -1), offset
    return len(scope)
