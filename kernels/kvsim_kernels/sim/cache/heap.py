"""Binary min-heaps that share one table, and from which any item can be taken."""

from kvsim_kernels.jit import Ints32, Record, Table, kernel
from kvsim_kernels.sim.lists import OutOfRoom


class Heap(Record):
    first: int  # its entries start after this index
    room: int
    count: int


class Entry(Record):
    key: int
    item: int


@kernel
def _settle(entries: Table[Entry], places: Ints32, heap: Heap, place: int, key: int, item: int) -> None:
    """Put an item into the gap at `place`, counted from 1, or as far above or below it as the order needs."""
    first = heap.first
    while True:
        other = place >> 1
        if other == 0 or entries[first + other].key <= key:
            other = 2 * place
            if other < heap.count:
                other += entries[first + other + 1].key < entries[first + other].key
            if other > heap.count or entries[first + other].key >= key:
                break
        moved = entries[first + other]
        entries[first + place].key = moved.key
        entries[first + place].item = moved.item
        places[moved.item] = place
        place = other
    entries[first + place].key = key
    entries[first + place].item = item
    places[item] = place


@kernel
def least(entries: Table[Entry], heap: Heap) -> Entry:
    return entries[heap.first + 1]


@kernel
def push(entries: Table[Entry], places: Ints32, heap: Heap, key: int, item: int) -> None:
    if heap.count == heap.room:
        raise OutOfRoom
    heap.count += 1
    _settle(entries, places, heap, heap.count, key, item)


@kernel
def replace(entries: Table[Entry], places: Ints32, heap: Heap, old: int, key: int, item: int) -> None:
    """Cheaper than removing `old` and pushing `item`, above all if their keys are close."""
    _settle(entries, places, heap, places[old], key, item)


@kernel
def remove(entries: Table[Entry], places: Ints32, heap: Heap, item: int) -> None:
    last = entries[heap.first + heap.count]
    heap.count -= 1
    if last.item != item:
        replace(entries, places, heap, item, last.key, last.item)
