"""Binary min-heaps that share one table, and from which any item can be taken."""

from kvsim_kernels.jit import Ints32, Record, Table, kernel
from kvsim_kernels.sim.lists import OutOfRoom


class Heap(Record):
    first: int  # its entries start after this index
    room: int
    count: int


class Entry(Record):
    rank: int  # the order is by this, and then by key
    key: int
    item: int


@kernel
def _precedes(entry: Entry, rank: int, key: int) -> bool:
    return (entry.rank < rank) | ((entry.rank == rank) & (entry.key < key))


@kernel
def _follows(entry: Entry, rank: int, key: int) -> bool:
    return (entry.rank > rank) | ((entry.rank == rank) & (entry.key > key))


@kernel
def _settle(
    entries: Table[Entry], places: Ints32, heap: Heap, place: int, rank: int, key: int, item: int
) -> None:
    """Put an item into the gap at `place`, counted from 1, or as far above or below it as the order needs."""
    first = heap.first
    while True:
        other = place >> 1
        if other == 0 or not _follows(entries[first + other], rank, key):
            other = 2 * place
            if other < heap.count:
                left = entries[first + other]
                other += _precedes(entries[first + other + 1], left.rank, left.key)
            if other > heap.count or not _precedes(entries[first + other], rank, key):
                break
        moved = entries[first + other]
        entries[first + place].rank = moved.rank
        entries[first + place].key = moved.key
        entries[first + place].item = moved.item
        places[moved.item] = place
        place = other
    entries[first + place].rank = rank
    entries[first + place].key = key
    entries[first + place].item = item
    places[item] = place


@kernel
def least(entries: Table[Entry], heap: Heap) -> Entry:
    return entries[heap.first + 1]


@kernel
def push(entries: Table[Entry], places: Ints32, heap: Heap, rank: int, key: int, item: int) -> None:
    if heap.count == heap.room:
        raise OutOfRoom
    heap.count += 1
    _settle(entries, places, heap, heap.count, rank, key, item)


@kernel
def replace(
    entries: Table[Entry], places: Ints32, heap: Heap, old: int, rank: int, key: int, item: int
) -> None:
    """Cheaper than removing `old` and pushing `item`, above all if their keys are close."""
    _settle(entries, places, heap, places[old], rank, key, item)


@kernel
def remove(entries: Table[Entry], places: Ints32, heap: Heap, item: int) -> None:
    last = entries[heap.first + heap.count]
    heap.count -= 1
    if last.item != item:
        replace(entries, places, heap, item, last.rank, last.key, last.item)
