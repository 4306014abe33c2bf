"""Finds the turns of a root stream at which each child is spawned and joined."""

from kvsim_kernels.jit import Floats, Ints, Record, State, Table, entry
from kvsim_kernels.replay.split import TOLERANCE_S


class Child(Record):
    root_first_turn: int
    root_end_turn: int
    outer: int
    end_s: float
    spawn_turn: int  # the last turn that is earlier in the file, or -1
    join_turn: int  # the first in the file that is later and starts after the child's end, or -1


class SpawnSearch(State):
    children: Table[Child]
    outer: Ints  # for each turn, as is the next
    start_s: Floats


@entry
def find_spawns_and_joins(s: SpawnSearch) -> None:
    for index in range(len(s.children)):
        child = s.children[index]
        child.spawn_turn = child.join_turn = -1
        for turn in range(child.root_first_turn, child.root_end_turn):
            if s.outer[turn] < child.outer:
                child.spawn_turn = turn
            elif s.start_s[turn] + TOLERANCE_S >= child.end_s and (
                child.join_turn < 0 or s.outer[turn] < s.outer[child.join_turn]
            ):
                child.join_turn = turn
