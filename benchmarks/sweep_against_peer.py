"""Times the six-point DRAM study beside NVIDIA's aisimulate, and prints both tools' answers.

    python -m venv PEER
    PEER/bin/pip install --only-binary aisimulate aisimulate==0.13.0.dev202610270000000085
    python -m benchmarks.sweep_against_peer weka100 PEER

The peer needs a few minutes. Without PEER, only kvsim is timed, with and without ranges.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import kvsim
from benchmarks import cases
from kvsim.util.files import cache_folder

_BLOCK_BYTES = 64 * 126_976  # MiniMax-M2.5 with FP8 KV
_TIER_BYTES = {"0": 0, "1.5TB": 1.5e12, "3TB": 3e12}


def run_command(command: list[Any], **environment: str) -> tuple[str, float, float]:
    """A command's output, the CPU seconds of all its processes, and the peak MiB of the largest."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=errors, env=os.environ | environment
        )
        _, status, usage = os.wait4(child.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status != 0:
            sys.exit(f"{command[0]} failed:\n{errors.read()}")
        return output.read(), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def _peer_config(weka100: Path, lanes: int, size: str) -> dict[str, Any]:
    cache: dict[str, Any] = {"block_size": 64}
    if _TIER_BYTES[size]:
        cache["host_offload"] = {"num_host_blocks": int(_TIER_BYTES[size] // _BLOCK_BYTES) + 1}
    return {
        "traffic": {
            "source": {"type": "trace", "format": "weka", "paths": [str(weka100)]},
            "load": {
                "type": "trace_timestamps",
                "agentic_lanes": lanes,
                "agentic_snapshot": {"seed": 42},
                "agentic_warmup": True,
                "agentic_profile": {"duration_seconds": 3600.0},
            },
        },
        "engine": {
            "mode": "aggregated",
            "model": "MiniMaxAI/MiniMax-M2.5",
            "hardware": "h100_sxm",
            "backend": "vllm",
            "context_length": 1_048_576,
            "workers": {"aggregated": {"parallelism": {"tensor": 8, "moe_expert": 8}, "kv_cache": cache}},
        },
    }


def _run_peer(peer: Path, weka100: Path, lanes: int, size: str) -> tuple[dict[str, Any], float]:
    with tempfile.TemporaryDirectory() as folder:
        config, out = Path(folder, "point.yaml"), Path(folder, "out")
        config.write_text(json.dumps(_peer_config(weka100, lanes, size)))
        command = [peer / "bin" / "aisimulate", "predict", "--config", config, "--output-dir", out]
        _, cpu_s, _ = run_command(command, HF_HUB_OFFLINE="1")
        return json.loads((out / "prediction.json").read_text()), cpu_s


def _run_kvsim(weka100: Path, *options: str) -> tuple[list[dict[str, Any]], float, float]:
    """With compiled kernels and bytecode, as after installing, but no trace in the cache: the time includes parsing."""
    command = [sys.executable, "-m", "kvsim", "sweep", cases.PEER_PRESET, "--trace", weka100, "--json"]
    command += ["--concurrency", ",".join(map(str, cases.PEER_CONCURRENCIES))]
    command += [word for key, value in cases.PEER_SETTINGS.items() for word in ("--set", f"{key}={value}")]
    command += options
    command += ["--vary", "host.size=" + ",".join(cases.PEER_HOST_SIZES)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels").symlink_to(cache_folder("kernels"))
        output, cpu_s, peak_mib = run_command(command, KVSIM_CACHE_DIR=folder, PYTHONDONTWRITEBYTECODE="")
    return json.loads(output), cpu_s, peak_mib


def _in_process_s(weka100: Path) -> float:
    trace, vary = kvsim.load_trace(weka100), {"host.size": cases.PEER_HOST_SIZES}
    start_s = time.process_time()
    kvsim.sweep(
        cases.PEER_PRESET,
        trace=trace,
        concurrency=cases.PEER_CONCURRENCIES,
        vary=vary,
        settings=cases.PEER_SETTINGS,
        ensemble=0,
    )
    return time.process_time() - start_s


def _answers(row: dict[str, Any], report: dict[str, Any]) -> str:
    return (
        f"{row['prefill_avoided']:.3f} / {report['first_admission_prefix_cache_reused_ratio']:.3f}, "
        f"{row['total_tokens_per_s']:,.0f} / {report['total_throughput_tok_s']:,.0f}, "
        f"{row['p50_ttft_s']:.2f} / {report['median_ttft_ms'] / 1000:.2f}, "
        f"{row['requests']} / {report['completed_requests']}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time kvsim sweep beside aisimulate.")
    parser.add_argument("weka100", type=Path, help="from benchmarks/inputs.py")
    parser.add_argument("peer", type=Path, nargs="?", help="a virtual environment with aisimulate")
    arguments = parser.parse_args()
    weka100 = arguments.weka100.resolve()
    cases.silence_warnings()

    _run_kvsim(weka100)  # which may compile
    rows, _, peak_mib = _run_kvsim(weka100, "--ensemble", "0")
    _in_process_s(weka100)
    own_s: list[tuple[float, float, float]] = []
    peer_s = peer_requests = 0.0
    if arguments.peer:
        print("sessions, tier: prefill avoided, total tokens/s, p50 TTFT s, requests (kvsim / peer)")
    for row in rows:
        # The tools take turns, so that the machine's drift falls on both alike.
        for _ in range(2):
            command_s = _run_kvsim(weka100, "--ensemble", "0")[1]
            own_s.append((command_s, _run_kvsim(weka100)[1], _in_process_s(weka100)))
        if arguments.peer:
            size = next(name for name, size_bytes in _TIER_BYTES.items() if size_bytes == row["host.size"])
            report, cpu_s = _run_peer(arguments.peer, weka100, row["concurrency"], size)
            peer_s += cpu_s
            peer_requests += report["completed_requests"]
            print(f"{row['concurrency']}, {size}: {_answers(row, report)}", flush=True)
    command_s, ranged_s, inside_s = map(statistics.mean, zip(*own_s, strict=True))
    print(
        f"kvsim: {command_s:.2f} CPU s and {peak_mib:.0f} MiB, of which {inside_s:.2f} s are the runs; "
        f"with ranges {ranged_s:.2f} s, or {ranged_s / command_s:.1f}x"
    )
    if arguments.peer:
        rate, peer_rate = sum(row["requests"] for row in rows) / inside_s, peer_requests / peer_s
        print(f"Command: peer {peer_s:.0f} CPU s, or {peer_s / command_s:.0f}x")
        print(
            f"Measured requests a CPU second: kvsim {rate:,.0f}, peer {peer_rate:.1f}: {rate / peer_rate:,.0f}x"
        )


if __name__ == "__main__":
    main()
