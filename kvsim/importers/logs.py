"""Takes the pools that an engine really allocated from its log."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from kvsim.engines.arguments import (
    Translation,
)
from kvsim.importers.launch import Launch
from kvsim.trace.io.streams import open_streams
from kvsim.util.errors import InputError

_RANK = re.compile(rb"(?:DP|TP|PP)\d+")
_LONGEST_LINE_BYTES = 2**16  # that is kept between two reads


def translate_log(path: Path, launch: Launch, role: str, out: Translation) -> None:
    engine = launch.engine_flags
    figures = _read_figures(path, engine.log_patterns)
    if not (pool := engine.logged_pool(figures)):
        title = launch.profile.title
        raise InputError(
            f"{path}: has no {engine.pool_log_line} line; give the log of {title} from its start"
        )
    tp = engine.logged_tp(out.settings.get(f"{role}.tp", 1), out.settings.get(f"{role}.dp", 1))
    if int(figures.get("tp", tp)) != tp:
        raise InputError(f"{path}: is of a server with TP {figures['tp']}, not {tp}; give this run's log")
    out.put(f"{role}.kv_pool", pool)
    engine.read_log(figures, role, out)


def _read_figures(path: Path, patterns: Mapping[str, bytes]) -> dict[str, str]:
    """Of each rank its last line, as a server may have been restarted, and of the ranks the least."""
    by_rank: dict[str, dict[bytes, str]] = {}
    for lines in _whole_lines(path):
        for name, pattern in patterns.items():
            for match in re.finditer(pattern, lines):
                before = lines[max(match.start() - 200, 0) : match.start()].rpartition(b"\n")[2]
                rank = b"".join(_RANK.findall(before))
                by_rank.setdefault(name, {})[rank] = match[1].decode().replace(",", "")
    return {name: min(values.values(), key=float) for name, values in by_rank.items()}


def _whole_lines(path: Path) -> Iterator[bytes]:
    for stream in open_streams([path]):
        rest = b""
        for chunk in stream.utf8_chunks():
            lines, _, rest = (rest + chunk).rpartition(b"\n")
            yield lines
            if len(rest) > _LONGEST_LINE_BYTES:
                yield rest
                rest = rest[-_LONGEST_LINE_BYTES:]
        yield rest
