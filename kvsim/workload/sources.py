"""From whatever names a workload to a `Trace`."""

import os
from numbers import Real
from pathlib import Path
from typing import Any

from kvsim.trace.cache import cached, file_identity
from kvsim.trace.io.streams import trace_files
from kvsim.trace.read import read_files, read_table
from kvsim.trace.stored import is_stored_trace, read_trace
from kvsim.trace.trace import Trace
from kvsim.util.errors import InputError, warn
from kvsim.util.limits import MAX_REQUEST_TOKENS
from kvsim.workload import GENERATORS


def load_trace(
    source: Any, *, block_size: int | None = None, skip_bad: bool = False, seed: int = 42
) -> Trace:
    """Read a workload. Its format, compression and encoding are detected from its content.

    Args:
        source: A file, a folder or an archive; an `hf://` address; `"agentx"` or `"agentx-256k"` for the
            stand-in; `"chat"` or `"rag"` for those at their defaults; a polars or Arrow table; or a `Trace`,
            which comes back as it is.
        block_size: Tokens for each hash id, where the trace neither states nor settles it.
        skip_bad: Drop broken records, with a warning that counts them, instead of stopping at the first.
        seed: Which draw of a generated workload to make. Recorded traces do not depend on it.

    Raises:
        InputError: The source is missing, broken, ambiguous or over a limit.
    """
    if block_size is not None:
        if not (
            isinstance(block_size, Real) and 1 <= block_size <= MAX_REQUEST_TOKENS and block_size % 1 == 0
        ):
            raise InputError(
                f"The trace's block size is {block_size!r}, but must be a whole number from 1 up."
            )
        block_size = int(block_size)
    trace = source if isinstance(source, Trace) else _find(source, block_size, skip_bad, seed)
    if block_size not in (None, trace.block_size):
        raise InputError(
            f"{trace.name}: has a block size of {trace.block_size}, but {block_size} was given. "
            "Leave out --block-size."
        )
    if trace is not source:
        warn(*trace._warnings)
    return trace


def _find(source: Any, block_size: int | None, skip_bad: bool, seed: int) -> Trace:
    if hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns"):
        return read_table(source, block_size, skip_bad)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"A trace is a path, a name, or a polars or Arrow table, not a {type(source).__name__}."
        )
    if isinstance(source, str) and (generator := GENERATORS.get(source)):
        if not generator.has_default_trace:
            raise InputError(
                f"{source} is made from a scenario's [{generator.table}], as in "
                f"`kvsim run SCENARIO --trace {source}`. For a file of that name, write ./{source}."
            )
        return generator.generate(generator.settings(), seed)
    if str(source).startswith("hf://"):
        from kvsim.trace.io.hub import download

        source = download(str(source))
    return _from_path(os.fspath(source), block_size, skip_bad)


def _from_path(source: str, block_size: int | None, skip_bad: bool) -> Trace:
    path = Path(os.path.expanduser(source))
    if not source or not os.path.exists(path):
        names = ", ".join(name for name, each in GENERATORS.items() if each.has_default_trace)
        raise InputError(
            f"{source}: no such trace. Give a file, a folder, an hf:// address, or one of {names}."
        )
    if is_stored_trace(path):
        return read_trace(path)
    files, name = trace_files(path), os.path.basename(os.path.abspath(path))

    def build() -> Trace:
        return read_files(files, name, source, block_size, skip_bad)

    if not all(map(os.path.isfile, files)):  # a pipe can be read only once
        return build()
    return cached((source, [file_identity(file) for file in files], block_size, skip_bad), build)
