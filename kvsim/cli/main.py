"""Runs a command, and turns whatever stops it into a line of text and an exit code."""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, NoReturn

from kvsim.cli.app import INTERRUPTED, app
from kvsim.util.errors import InputError, KvsimWarning
from kvsim.util.terminal import EscapingStream

BAD_INPUT = 2


def program() -> NoReturn:
    """`main` as a process of its own, which after a success does not take its modules apart one by one."""
    codes: list[object] = []

    def leave() -> None:
        if codes == [0] and not _runs_a_plugin():
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    atexit.register(leave)  # before any library's, so it runs after theirs, and after the threads have ended
    try:
        main()
    except SystemExit as stop:
        codes.append(stop.code)
        raise


def main(args: Sequence[str] | None = None) -> NoReturn:
    """Run the command line. Exits 0 when done, 1 if a check or a point failed, 2 on bad input."""
    if args is None:
        _spare_the_collector()
        # kvsim multiplies only tiny matrices, and an idle BLAS thread spins on each core.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, as by `2>&-`
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        stream = getattr(sys, name)
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    out: Any = EscapingStream(sys.stdout)
    errors: Any = EscapingStream(sys.stderr)
    with redirect_stdout(out), redirect_stderr(errors):
        _run(args)


def _run(args: Sequence[str] | None) -> NoReturn:
    try:
        with _each_warning_once():
            try:
                app(args, prog_name="kvsim")
            finally:
                sys.stdout.flush()
    except SystemExit as stop:
        if stop.code == INTERRUPTED:
            _stop_at_once()
        raise
    except InputError as error:
        _fail(str(error), BAD_INPUT)
    except MemoryError:
        _fail("out of memory. Try a lower concurrency, a shorter duration or fewer --threads.", 1)
    except OSError as error:
        _discard_output()
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        place = f"{error.filename}: " if error.filename else ""
        _fail(f"{place}{error.strerror or error}", BAD_INPUT)
    sys.exit(0)


def _spare_the_collector() -> None:
    """Imports make some 100,000 objects that live to the end. Scanning them is a fifth of a short sweep."""
    gc.set_threshold(200_000)
    if not _runs_a_plugin():
        atexit.register(gc.freeze)


def _runs_a_plugin() -> bool:
    """It may leave a file open, which is flushed only if Python collects everything as it exits."""
    return any(word.partition("=")[0] == "--plugin" for word in sys.argv)


def _fail(message: str, code: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(code)


def _stop_at_once() -> NoReturn:
    """Files are whole by now. A thread that is compiling cannot be stopped, and Python would wait for it."""
    print("interrupted", file=sys.stderr, flush=True)
    os._exit(INTERRUPTED)


def _discard_output() -> None:
    """Keep Python's flush at exit from failing again, noisily, on a closed pipe or a full disk."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _each_warning_once() -> Iterator[None]:
    shown: set[str] = set()

    def show(message: Warning | str, *_where: object, **_more: object) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", KvsimWarning)
        warnings.showwarning = show
        yield
