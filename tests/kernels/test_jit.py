"""Compiling and caching, tried on a small entry in processes of their own."""

import os
import subprocess
import sys
import time
from importlib.metadata import version

import numpy as np
import pytest

from kvsim_kernels.jit import Ints, Record, State, Table, entry, folder
from kvsim_kernels.jit.cache import TRIED_NUMBA
from kvsim_kernels.jit.functions import is_set
from kvsim_kernels.sim.events import next_event

own_compiler = pytest.mark.skipif(
    not version("numba").startswith(tuple(f"{release}." for release in TRIED_NUMBA)),
    reason="this numba compiles with stock njit",
)

MODULE = """
from kvsim_kernels.jit import Record, State, Table, entry, kernel, prefetch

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
MANY_MORE = "@kernel\ndef more() -> None: pass\n" * 100


@pytest.fixture
def start(tmp_path):
    (tmp_path / "sample.py").write_text(MODULE)

    def start(at=0, before="pass", **environment):
        code = f"import os, sys, pathlib, sample; {before}; sample.main({at}); print('numba' in sys.modules)"
        defaults = {
            "KVSIM_CACHE_DIR": str(tmp_path / "cache"),
            "NUMBA_DISABLE_JIT": "0",
            "NUMBA_BOUNDSCHECK": "0",
            "NUMBA_CACHE_DIR": "",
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


@own_compiler
@pytest.mark.parametrize(("more_kernels", "messages"), [("", 0), (MANY_MORE, 1)], ids=["small", "large"])
def test_it_compiles_once_and_says_so_if_that_takes_long(start, tmp_path, more_kernels, messages):
    (tmp_path / "sample.py").write_text(MODULE + more_kernels)
    out, err = start().communicate()
    assert (out.split(), err.count("compiling")) == (["42", "True"], messages)
    out, err = start().communicate()
    assert (out.split(), err) == (["42", "False"], "")


@own_compiler
def test_of_two_processes_at_once_one_compiles(start):
    answers = [process.communicate()[0].split() for process in (start(), start())]
    assert sorted(answers) == [["42", "False"], ["42", "True"]]


@own_compiler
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


AHEAD = (
    "from kvsim_kernels.jit import ahead, children, compile_ahead; children.spare_cores = lambda: 1; "
    "compile_ahead(sample.read, sample.Cells, int); started = list(ahead._children.values())"
)


@own_compiler
def test_another_process_compiles_ahead_unless_the_code_is_cached(start, tmp_path):
    (tmp_path / "sample.py").write_text(MODULE + MANY_MORE)
    for children in "10":
        assert answer(start(before=f"{AHEAD}; print(len(started))")) == [children, "42", "False"]


@own_compiler
def test_if_that_process_fails_this_one_compiles(start, tmp_path):
    (tmp_path / "sample.py").write_text(MODULE + MANY_MORE)
    assert answer(start(before=f"{AHEAD}; started[0].kill()")) == ["42", "True"]


@own_compiler
@pytest.mark.parametrize("leave", ["sys.exit()", "os._exit(0)"])
def test_that_process_does_not_outlive_its_parent(start, tmp_path, leave):
    """It shares the parent's standard error here, which therefore closes once both have ended."""
    never_ends = "import sys, time\nif sys.flags.no_site:\n    time.sleep(120)\n"
    (tmp_path / "sample.py").write_text(MODULE + never_ends)
    before = (
        f"import subprocess; subprocess.DEVNULL = None; {AHEAD}; print(len(started), flush=True); {leave}"
    )
    assert start(before=before).communicate(timeout=60) == ("1\n", "")


def answer(process):
    """The value, and whether it was compiled."""
    return process.communicate()[0].split()


def test_an_edit_between_import_and_call_leaves_no_stale_code(start):
    edit = "p = pathlib.Path('sample.py'); p.write_text(p.read_text().replace('2 * value', '3 * value'))"
    assert answer(start(before=edit)) == ["42", "True"]
    assert answer(start()) == ["63", "True"]


@own_compiler
def test_code_for_another_target_is_kept_apart(start):
    assert answer(start(NUMBA_CPU_NAME="generic")) == ["42", "True"]
    fixed_earlier = "import numba; numba.njit(lambda: 0)(); del os.environ['NUMBA_CPU_NAME']"
    assert answer(start(before=fixed_earlier, NUMBA_CPU_NAME="generic")) == ["42", "True"]
    assert answer(start()) == ["42", "True"]
    assert answer(start(NUMBA_CPU_NAME="generic")) == ["42", "False"]


UNTRIED = (
    "from kvsim_kernels.jit import cache; cache.TRIED_NUMBA = ('0.1',); "
    "sys.modules['kvsim_kernels.jit.compiler'] = None"
)

FEATURES = """
from enum import IntEnum
import numpy as np
from kvsim_kernels.jit import Bytes, Floats, Int32, Ints, Record, State, Table, entry, kernel

class Kind(IntEnum):
    ONE = 1

class Cell(Record):
    small: Int32
    share: float
    is_set: bool

class Base(State):
    cells: Table[Cell]

class Whole(Base):
    total: Cell
    data: Bytes
    ratios: Floats

@kernel
def difference(first: int, second: int) -> int:
    return (first - second) // 2

@kernel
def last(cells: Table[Cell]) -> Cell:
    return cells[len(cells) - 1]

@entry
def fill(s: Whole, given: Ints, more: int) -> None:
    if more < 0:
        raise OverflowError
    s.total.small = given[1] + more
    s.cells[Kind.ONE].is_set = True
    last(s.cells).share = difference(s.data[0], s.data[1])  # narrow and unsigned, until they are passed
    s.ratios[0] = 1.0 / s.ratios[0]

def main(at):
    s = Whole(cells=Table(Cell, 2), total=Cell(), data=np.array([1, 7], np.uint8), ratios=np.zeros(1))
    print(fill(s, np.frombuffer(np.array([0, 2**20]).tobytes(), np.int64), 5), s.total.small, s.ratios[0])
    print(*s.cells.array[1].tolist())
    try:
        fill(s, np.zeros(2, np.int64), -1)
    except OverflowError:
        print("raised")
"""


@pytest.mark.parametrize("before", ["pass", UNTRIED], ids=["own", "stock"])
def test_both_compilers_give_the_same_answers(start, tmp_path, before):
    (tmp_path / "sample.py").write_text(FEATURES)
    assert answer(start(before=before)) == ["None", "1048581", "inf", "0", "-3.0", "True", "raised", "True"]


def test_an_untried_numba_compiles_once_and_never_runs_stale_code(start, tmp_path):
    out, err = start(before=UNTRIED).communicate()
    assert (out.split()[0], "several minutes" in err) == ("42", True)
    out, err = start(before=UNTRIED).communicate()
    assert (out.split()[0], err) == ("42", "")
    never_compiles = f"{UNTRIED}; from kvsim_kernels.jit import stock; stock._compile = None"
    assert answer(start(before=never_compiles))[0] == "42"
    assert "IndexError" in start(at=1, before=UNTRIED, NUMBA_BOUNDSCHECK="1").communicate()[1]
    (tmp_path / "sample.py").write_text(MODULE.replace("2 * value", "3 * value"))
    assert answer(start(before=UNTRIED))[0] == "63"


def test_numbas_own_cache_is_pruned_and_distrusted_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("KVSIM_CACHE_DIR", str(tmp_path))
    kernels = folder.private_folder()
    (kernels / "__pycache__").mkdir()
    for name in ("old.py", "used.py", "__pycache__/old.f.nbc", "__pycache__/used.f.nbc"):
        (kernels / name).touch()
        os.utime((kernels / name), (time.time() - 31 * 86_400,) * 2)
    for _ in range(2):  # a caller outlasts its code
        folder.mark_used(kernels / "used.py")
    assert sorted(path.name for path in kernels.rglob("*.*")) == ["used.f.nbc", "used.py"]
    kernels.chmod(0o777)
    assert not os.listdir(folder.private_folder())


def test_code_that_others_could_have_written_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setenv("KVSIM_CACHE_DIR", str(tmp_path))
    path = folder.private_folder() / "entry.bin"
    folder.write(path, b"code")
    assert [each.stat().st_mode & 0o777 for each in (path.parent, path)] == [0o700, 0o600]
    assert folder.read(path) == b"code"
    with monkeypatch.context() as patch:
        patch.setattr(folder, "_USER", os.geteuid() + 1)
        assert folder.read(path) is None
        with pytest.raises(PermissionError):
            folder.private_folder()
    path.chmod(0o666)
    assert folder.read(path) is None
    path.chmod(0o600)
    path.parent.chmod(0o777)
    assert folder.private_folder().stat().st_mode & 0o777 == 0o700
    assert folder.read(path) is None


def test_code_is_pruned_by_disuse_and_by_size(tmp_path, monkeypatch):
    for name, days in {"old.bin": 31, "old.lock": 2, "used.bin": 29, "recent.bin": 3}.items():
        folder.write(tmp_path / "new.bin", bytes(1000))
        os.utime((tmp_path / "new.bin").rename(tmp_path / name), (time.time() - days * 86_400,) * 2)
    assert folder.read(tmp_path / "used.bin") is None  # under another name, though that counts as a use
    folder.write(tmp_path / "new.bin", bytes(1000))
    assert sorted(os.listdir(tmp_path)) == ["new.bin", "recent.bin", "used.bin"]
    monkeypatch.setattr(folder, "MAX_BYTES", 2500)
    folder.write(tmp_path / "new.bin", bytes(1000))
    assert sorted(os.listdir(tmp_path)) == ["new.bin", "used.bin"]


@pytest.mark.parametrize("before", ["pass", UNTRIED], ids=["own", "stock"])
def test_it_runs_without_a_writable_cache(start, tmp_path, before):
    out, err = start(before=before, KVSIM_CACHE_DIR=str(tmp_path / "sample.py" / "cache")).communicate()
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


class Unrouted(Tally):
    unused = ("kvsim_kernels.sim",)


@entry
def next_kind(s: Tally) -> int:
    return next_event(s)[1] if s.counter.total else 7  # which could not be compiled for a `Tally`


@pytest.mark.skipif(is_set("NUMBA_DISABLE_JIT"), reason="nothing is compiled")
def test_unused_kernels_are_not_compiled_and_a_call_of_one_fails():
    s = Unrouted(**Unrouted.blank_members())
    assert next_kind(s) == 7
    s.counter.total = 1
    with pytest.raises(RuntimeError, match="next_event is not compiled"):
        next_kind(s)


@entry
def divide(values: Ints, divisor: int, quotients: Ints, rests: Ints) -> None:
    for at in range(len(values)):
        quotients[at], rests[at] = values[at] // divisor, values[at] % divisor


@pytest.mark.parametrize("divisor", [1, 2, 64, 2**62, 3, 48, 10**12, 2**63 - 1, -1, -4, -7])
def test_division_rounds_as_in_python(divisor):
    sizes = [0, 1, 47, 48, 64, 65, 2**40 + 3, 2**63 - 1]
    values = np.array(sizes + [-size for size in sizes])
    quotients, rests = np.zeros_like(values), np.zeros_like(values)
    divide(values, divisor, quotients, rests)
    assert list(zip(quotients, rests, strict=True)) == [divmod(value, divisor) for value in values.tolist()]


def test_a_member_of_the_wrong_type_is_refused():
    s = Tally(counter=Counter(), history=Table(Counter, 2), steps=np.array([2.0, 3.0]))
    with pytest.raises(TypeError, match="steps"):
        _ = s.addresses
