"""Doubly linked queues of requests. A request is in at most one."""

from kvsim_kernels.jit import kernel
from kvsim_kernels.sim.state import NIL, Core, Queue


@kernel
def insert_after(s: Core, queue: Queue, before: int, slot: int) -> None:
    """Put a request behind `before`, or at the front if that is NIL."""
    request = s.requests[slot]
    request.previous = before
    if before == NIL:
        request.next = queue.head
        queue.head = slot
    else:
        request.next = s.requests[before].next
        s.requests[before].next = slot
    if request.next == NIL:
        queue.tail = slot
    else:
        s.requests[request.next].previous = slot
    queue.count += 1


@kernel
def push_back(s: Core, queue: Queue, slot: int) -> None:
    insert_after(s, queue, queue.tail, slot)


@kernel
def push_front(s: Core, queue: Queue, slot: int) -> None:
    insert_after(s, queue, NIL, slot)


@kernel
def remove(s: Core, queue: Queue, slot: int) -> None:
    request = s.requests[slot]
    if request.previous == NIL:
        queue.head = request.next
    else:
        s.requests[request.previous].next = request.next
    if request.next == NIL:
        queue.tail = request.previous
    else:
        s.requests[request.next].previous = request.previous
    queue.count -= 1
