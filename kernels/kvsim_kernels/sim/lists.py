"""Lists that run through the rows of a table: the free list, the doubly linked list and the hash chain.

Row 0 of such a table is unused, so that 0 means "none" and zeroed memory is a valid start.
"""

from typing import TypeVar

from kvsim_kernels.jit import Int32, Ints32, Record, Table, kernel, prefetch

NIL = 0


class OutOfRoom(Exception):
    """A table is full. Runs are deterministic, so Python starts again with larger tables."""


class Listed(Record):
    next: Int32  # in its list, or among the free rows


class Linked(Listed):
    previous: Int32


class Hashed(Record):
    key: int
    next_in_bucket: Int32


class FreeList(Record):
    used: int  # the highest row that has ever been in use
    first_free: int


class LinkedList(Record):
    head: Int32
    tail: Int32
    count: Int32


ListedRow = TypeVar("ListedRow", bound=Listed)
LinkedRow = TypeVar("LinkedRow", bound=Linked)
HashedRow = TypeVar("HashedRow", bound=Hashed)


@kernel
def new_row(rows: Table[ListedRow], free_list: FreeList) -> int:
    """A row that is not in use. It keeps the fields of its last use."""
    row_id = free_list.first_free
    if row_id != NIL:
        free_list.first_free = rows[row_id].next
        prefetch(rows, free_list.first_free)
        return row_id
    free_list.used += 1
    if free_list.used == len(rows):
        raise OutOfRoom
    return free_list.used


@kernel
def free_row(rows: Table[ListedRow], free_list: FreeList, row_id: int) -> None:
    """This overwrites `next`, so a walk over a list reads that first."""
    rows[row_id].next, free_list.first_free = free_list.first_free, row_id


@kernel
def link(rows: Table[LinkedRow], head: int, previous: int, row_id: int) -> int:
    """Put a row behind `previous`, or first if that is NIL, in a list that keeps only its head. Returns the head."""
    row = rows[row_id]
    row.previous = previous
    if previous == NIL:
        row.next, head = head, row_id
    else:
        row.next, rows[previous].next = rows[previous].next, row_id
    if row.next != NIL:
        rows[row.next].previous = row_id
    return head


@kernel
def unlink(rows: Table[LinkedRow], head: int, row_id: int) -> int:
    """Take a row out of a list that keeps only its head. Returns the head. The row still names its neighbours."""
    row = rows[row_id]
    if row.previous == NIL:
        head = row.next
    else:
        rows[row.previous].next = row.next
    if row.next != NIL:
        rows[row.next].previous = row.previous
    return head


@kernel
def insert_after(rows: Table[LinkedRow], items: LinkedList, previous: int, row_id: int) -> None:
    """Put a row behind `previous`, or at the front if that is NIL."""
    items.head = link(rows, items.head, previous, row_id)
    if rows[row_id].next == NIL:
        items.tail = row_id
    items.count += 1


@kernel
def push_back(rows: Table[LinkedRow], items: LinkedList, row_id: int) -> None:
    insert_after(rows, items, items.tail, row_id)


@kernel
def push_front(rows: Table[LinkedRow], items: LinkedList, row_id: int) -> None:
    insert_after(rows, items, NIL, row_id)


@kernel
def remove(rows: Table[LinkedRow], items: LinkedList, row_id: int) -> None:
    items.head = unlink(rows, items.head, row_id)
    if rows[row_id].next == NIL:
        items.tail = rows[row_id].previous
    items.count -= 1


@kernel
def add_to_bucket(rows: Table[HashedRow], buckets: Ints32, bucket: int, row_id: int) -> None:
    rows[row_id].next_in_bucket, buckets[bucket] = buckets[bucket], row_id


@kernel
def remove_from_bucket(rows: Table[HashedRow], buckets: Ints32, bucket: int, row_id: int) -> None:
    before = buckets[bucket]
    if before == row_id:
        buckets[bucket] = rows[row_id].next_in_bucket
    else:
        while rows[before].next_in_bucket != row_id:
            before = rows[before].next_in_bucket
        rows[before].next_in_bucket = rows[row_id].next_in_bucket
