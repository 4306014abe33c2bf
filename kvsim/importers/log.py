"""Takes the pools that an engine really allocated from its log."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from kvsim.engines.versions import ENGINE_NAMES
from kvsim.importers.translation import Translation
from kvsim.trace.io.streams import open_streams
from kvsim.util.errors import InputError

# Each pattern starts with plain text, which keeps the search of a large log quick.
_FIGURES = {
    "gib": rb"Available KV cache memory: (\d{1,6}(?:\.\d{1,9})?) GiB",
    "vllm tokens": rb" KV cache size: (\d[\d,]{0,15}) tokens",
    "vllm version": rb"LLM engine \(v(?!0\.1\.dev)(\d{1,4}\.\d{1,4})",
    "vllm tp": rb" tensor_parallel_size=(\d{1,4})",
    "sglang tokens": rb"max_total_num_tokens=(\d{1,12}), chunked",
    "sglang tp": rb" tp_size=(\d{1,4})",
    "window": rb"swa(?:_layer_tokens=|=(?=\d+, c4))(\d{1,12})",
    "states": rb"max_mamba_cache_size: (\d{1,9})",
}
_RANK = re.compile(rb"(?:DP|TP|PP)\d+")
_LONGEST_LINE_BYTES = 2**16  # that is kept between two reads


def translate_log(path: Path, engine: str, role: str, out: Translation) -> None:
    figures, settings = _read_figures(path), out.settings
    tokens, key = figures.get(f"{engine} tokens"), f"{role}.kv_pool"
    if engine == "vllm" and "gib" in figures:
        # For hybrid models the logged tokens are not the capacity, so the bytes are the better figure.
        out.put(key, f"{figures['gib']}GiB")
    elif tokens:
        out.put(key, f"{tokens} logged tokens")
    else:
        line = (
            "`Available KV cache memory` or `KV cache size`"
            if engine == "vllm"
            else "`max_total_num_tokens=`"
        )
        raise InputError(f"{path}: has no {line} line; give the log of {ENGINE_NAMES[engine]} from its start")
    gpus = settings.get(f"{role}.tp", 1) * (settings.get(f"{role}.dp", 1) if engine == "sglang" else 1)
    if int(figures.get(f"{engine} tp", gpus)) != gpus:
        raise InputError(
            f"{path}: is of a server with TP {figures[f'{engine} tp']}, not {gpus}; give this run's log"
        )
    if engine == "vllm":
        out.put("engine_version", figures.get("vllm version"))
        return
    if "states" in figures:
        out.put(f"{role}.state_slots", int(figures["states"]))
    if tokens and int(tokens) and int(figures.get("window", 0)):
        # Rounded up, since the pool is rounded down to a page.
        out.put(f"{role}.window_ratio", math.ceil(int(figures["window"]) / int(tokens) * 1e9) / 1e9)


def _read_figures(path: Path) -> dict[str, str]:
    """Of each rank its last line, as a server may have been restarted, and of the ranks the least."""
    by_rank: dict[str, dict[bytes, str]] = {}
    for lines in _whole_lines(path):
        for name, pattern in _FIGURES.items():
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
