"""Compiling and caching, tried on a small entry in processes of their own."""

import os
import subprocess
import sys

import numpy as np
import pytest

from kvsim_kernels._jit import Ints, Record, State, Table, entry

MODULE = """
from kvsim_kernels._jit import Record, State, Table, entry, kernel, prefetch

class Cell(Record):
    value: int

class Cells(State):
    cells: Table[Cell]

@kernel
def doubled(value: int) -> int:
    return 2 * value

@entry
def read(s: Cells, at: int) -> int:
    prefetch(s.cells, at - 2**40)  # harmless, however far outside the table
    return doubled(s.cells[at].value)

def main(at):
    print(read(Cells(cells=Table.of(Cell, [Cell(value=21)])), at))
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "sample.py").write_text(MODULE)

    def start(at=0, **environment):
        code = f"import sys, sample; sample.main({at}); print('numba' in sys.modules)"
        defaults = {
            "KVSIM_CACHE_DIR": str(tmp_path / "cache"),
            "NUMBA_DISABLE_JIT": "0",
            "NUMBA_BOUNDSCHECK": "0",
        }
        return subprocess.Popen(
            [sys.executable, "-B", "-c", code],
            cwd=tmp_path,
            env=os.environ | defaults | environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    return start


def test_it_compiles_once_and_says_so(start):
    out, err = start().communicate()
    assert (out.split(), "compiling" in err) == (["42", "True"], True)
    out, err = start().communicate()
    assert (out.split(), err) == (["42", "False"], "")


def test_of_two_processes_at_once_one_compiles(start):
    answers = [process.communicate()[0].split() for process in (start(), start())]
    assert sorted(answers) == [["42", "False"], ["42", "True"]]


def test_a_changed_callee_or_a_damaged_file_compiles_again(start, tmp_path):
    start().communicate()
    (cached,) = tmp_path.glob("cache/kernels/*.bin")
    cached.write_bytes(cached.read_bytes()[:-100])
    assert start().communicate()[0].split() == ["42", "True"]
    (tmp_path / "sample.py").write_text(MODULE.replace("2 * value", "3 * value"))
    assert start().communicate()[0].split() == ["63", "True"]


def test_bounds_checks_never_get_unchecked_code(start):
    start().communicate()
    assert "IndexError" in start(at=1, NUMBA_BOUNDSCHECK="1").communicate()[1]


def test_it_runs_without_a_writable_cache(start, tmp_path):
    out, err = start(KVSIM_CACHE_DIR=str(tmp_path / "sample.py" / "cache")).communicate()
    assert out.split()[0] == "42"
    assert "Set KVSIM_CACHE_DIR" in err


class Counter(Record):
    total: int


class Tally(State):
    counter: Counter
    history: Table[Counter]
    steps: Ints


@entry
def add_up(s: Tally) -> None:
    for at in range(len(s.steps)):
        if at == len(s.history):
            raise OverflowError
        s.counter.total += s.steps[at]
        s.history[at].total = s.counter.total


def test_an_entry_sees_a_member_that_python_replaced():
    s = Tally(counter=Counter(total=1), history=Table(Counter, 1), steps=np.array([2, 3]))
    with pytest.raises(OverflowError):
        add_up(s)
    s.history = Table(Counter, 2)
    add_up(s)
    assert s.history.array["total"].tolist() == [5, 8]


def test_a_member_of_the_wrong_type_is_refused():
    s = Tally(counter=Counter(), history=Table(Counter, 2), steps=np.array([2.0, 3.0]))
    with pytest.raises(TypeError, match="steps"):
        _ = s.addresses
