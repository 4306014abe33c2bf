"""kvsim's own compiler: that its code does what Python does, and how it shares the work among processes."""

import math
import subprocess
import sys
from enum import IntEnum
from importlib.metadata import version
from itertools import product

import numpy as np
import pytest

from kvsim_kernels.jit import Floats, kernel, progress
from kvsim_kernels.jit.cache import TRIED_NUMBA
from kvsim_kernels.jit.functions import is_set
from kvsim_kernels.jit.loader import load

if ".".join(version("numba").split(".")[:2]) not in TRIED_NUMBA or is_set("NUMBA_DISABLE_JIT"):
    pytest.skip("kvsim's own compiler is not in use", allow_module_level=True)

from numba.core.errors import TypingError

from kvsim_kernels.jit.compiler import builders, compile_entry, machine_code, program


class Side(IntEnum):
    LEFT = 1
    RIGHT = 2


@kernel
def swapped(first: int, second: int) -> tuple[int, int]:
    for _ in range(abs(first) % 5):
        first, second = second, first
    return first, second


@kernel
def before_last(first: int, second: int) -> int:
    """The loop's result is the value that a variable had one round earlier."""
    while True:
        earlier, first = first, first + 3
        if first > second:
            return earlier


@kernel
def search(first: int, second: int) -> int:
    for outer in range(first, second, 2):
        for inner in range(outer, -3, -1):
            if inner % 4 == 1:
                continue
            if inner * outer > 20:
                found = inner
                break
        else:
            continue
        return found
    return -1


@kernel
def checked(value: int) -> int:
    if value == 13:
        raise OverflowError("thirteen")
    return value


@kernel
def mixed(first: int, second: int) -> float:
    value = checked(first)
    if first < second <= 7 or not second:
        value = value / 4
    return value


def operations(first: int, second: int, results: Floats) -> None:
    results[0], results[1] = swapped(first, second)
    results[2] = before_last(first, second)
    results[3] = search(first, second)
    results[4] = mixed(first, second)
    results[5] = min(first, second / 2) + max(first, second, 3) + max(first > 0, second)
    results[6] = int(first / 3) + int(first > second) + round(second / 2) + math.floor(first / 4)
    results[7] = first in (Side.LEFT, Side.RIGHT)
    results[8] = first**2 + 2 ** abs(second) + (first or second) + (first and second)
    results[9], results[-1] = divmod(first, abs(second) + 1)
    for at, value in enumerate((first, second)):
        results[10] += (value << at) ^ ~value if bool(value) else math.sqrt(2.0)


def compiled(function, *kinds):
    return load(compile_entry(function, kinds))


def check_operations():
    run = compiled(operations, int, int, np.dtype(np.float64))
    for first, second in product(range(-9, 10), repeat=2):
        results, expected = np.zeros(12), np.zeros(12)
        run([first, 0, second, 0, results.ctypes.data, len(results)])
        operations(first, second, expected)
        assert results.tolist() == expected.tolist()
    with pytest.raises(OverflowError, match="thirteen"):
        run([13, 0, 0, 0, results.ctypes.data, len(results)])


@pytest.fixture
def children(monkeypatch):
    """The processes that have been started."""
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    monkeypatch.setattr(builders.children, "spare_cores", lambda: 2)
    return started


@pytest.fixture
def small_parts(monkeypatch):
    for limit in ("_MOST_INLINED", "_MOST_INLINED_IF_SHARED", "_PART_SIZE"):
        monkeypatch.setattr(program, limit, 0)


def test_a_small_entry_does_what_python_does_and_starts_no_process(children):
    check_operations()
    assert not children


@pytest.fixture
def built_here(monkeypatch):
    """The parts that this process has built. It leaves the children all that they can do."""
    parts, build, finish = [], machine_code.build, builders.Builders.finish

    def finish_late(self):
        self._pool.shutdown()
        return finish(self)

    monkeypatch.setattr(machine_code, "build", lambda part: parts.append(part) or build(part))
    monkeypatch.setattr(builders.Builders, "finish", finish_late)
    return parts


def test_parts_from_other_processes_work_together(small_parts, children, built_here):
    check_operations()
    assert len(built_here) == 1
    assert 1 <= len(children) <= 2
    assert None not in [child.returncode for child in children]


@pytest.mark.parametrize("fault", ["one core", "no Python", "it ends"])
def test_without_other_processes_all_parts_are_built_here(
    small_parts, children, built_here, monkeypatch, tmp_path, fault
):
    if fault == "one core":
        monkeypatch.setattr(builders.children, "spare_cores", lambda: 0)
    elif fault == "no Python":
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    else:
        monkeypatch.setattr(machine_code, "__file__", str(tmp_path / "gone.py"))
    check_operations()
    assert len(built_here) > 5
    assert bool(children) == (fault == "it ends")


def test_an_interrupt_leaves_no_process(small_parts, children, monkeypatch):
    def interrupt(self):
        self._parts[0][-1].result()
        assert children[0].poll() is None
        raise KeyboardInterrupt

    monkeypatch.setattr(builders.Builders, "finish", interrupt)
    with pytest.raises(KeyboardInterrupt):
        check_operations()
    assert None not in [child.returncode for child in children]


def test_a_child_ends_when_its_parent_has_gone():
    subprocess.run([sys.executable, "-P", machine_code.__file__], input=b"", check=True, timeout=60)


def test_progress_rises_to_the_whole(small_parts, monkeypatch):
    shares, note = [], progress.note
    monkeypatch.setattr(builders.children, "spare_cores", lambda: 0)
    monkeypatch.setattr(progress, "note", lambda *a: (note(*a), shares.append(progress.compiled_share())))
    with progress.compiling([swapped, before_last, search, checked, mixed]):
        check_operations()
    assert shares == sorted(shares)
    assert sorted(set(shares)) == pytest.approx([step / 10 for step in range(1, 11)])
    assert progress.compiled_share() is None


@kernel
def halved(value: int) -> int:
    return value / 2


@kernel
def endless(value: int) -> int:
    return endless(value)


@kernel
def careful(value: int) -> int:
    try:
        return checked(value)
    except Exception:
        return 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (halved, "halved returns float64, and its annotation says int64"),
        (endless, "endless calls itself"),
        (careful, "careful has a `try`"),
    ],
)
def test_what_a_kernel_cannot_do_is_refused(function, message):
    with pytest.raises(TypingError, match=message):
        compiled(function, int)
