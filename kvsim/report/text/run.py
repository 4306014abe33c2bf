"""One point, for the terminal."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table

from kvsim.report.text.console import table
from kvsim.report.text.notes import CLIFF, COLLAPSE, basis_notes
from kvsim.simulation.metrics import CAUSES, LINKS, METRICS
from kvsim.simulation.uncertainty import COVERAGE, may_collapse
from kvsim.studies.advice import bottleneck_link, cause_advice, link_advice
from kvsim.studies.evaluate import PointResult
from kvsim.studies.levels import filling_text, wear
from kvsim.studies.loads import load_of
from kvsim.util.format import MISSING, compact, count, counted, number, percent, seconds, span
from kvsim.util.units import format_bytes

_FIGURES = {
    "gpu_hit": "GPU hit",
    "host_hit": "Host hit",
    "disk_hit": "  from disk",
    "prefill_avoided": "Prefill avoided",
    "theoretical_hit": "  with an infinite cache",
    "requests_per_s": "Requests/s",
    "goodput": "  within the SLO (goodput)",
    "total_tokens_per_s": "Tokens/s, cached included",
    "tokens_per_s_per_gpu": "  for each GPU",
    "output_tokens_per_s": "  output only",
    "p50_ttft_s": "TTFT, median",
    "p90_ttft_s": "TTFT, p90",
    "p99_ttft_s": "TTFT, p99",
    "mean_itl_s": "ITL, mean",
    "p90_interactivity": "Interactivity, p90 (tok/s)",
    "peak_kv_usage": "Peak use of the GPU pool",
}
_WORTH_A_KNOB = 0.001  # of the prompt tokens


def print_result(console: Console, result: PointResult) -> None:
    metrics = result.metrics
    console.print(_title(metrics), style="bold")
    console.print(_requests(metrics))
    if metrics["requests"]:
        for part in (_figures(metrics), _causes(result)):
            console.print()
            console.print(part)
    console.print()
    for line in _traffic(result):
        console.print(line)
    if metrics["requests"]:
        workload = result.point.scenario.workload
        console.print(
            f"The SLO is a TTFT of {workload.slo_ttft:g} s and an ITL of {workload.slo_itl * 1e3:g} ms."
        )
    if metrics["near_cliff"]:
        console.print(f"This point is {CLIFF}", style="yellow")
    if may_collapse(metrics):
        chance = f"{metrics['collapse_chance']:.0%}"
        console.print(f"The chance that the cache collapses is {chance}: {COLLAPSE}", style="yellow")
    for note in basis_notes([metrics]):
        console.print(note, style="dim")


def _title(metrics: Mapping[str, Any]) -> str:
    load = "open loop" if metrics["concurrency"] is None else f"concurrency {metrics['concurrency']}"
    if metrics["rate"]:
        load = str(load_of(metrics))
    sizes = {"DRAM": metrics["host_bytes"], "disk": metrics["disk_bytes"]}
    tier = (
        ", ".join(f"{format_bytes(size)} of {name}" for name, size in sizes.items() if size) or "no host tier"
    )
    return f"{metrics['scenario']}: {load}, {counted(metrics['gpus'], 'GPU')}, {tier}"


def _requests(metrics: Mapping[str, Any]) -> str:
    parts = [f"{count(metrics['requests'])} requests in {seconds(metrics['elapsed_s'])}"]
    if metrics["requests"]:
        inputs, outputs = compact(metrics["mean_input_tokens"]), count(metrics["mean_output_tokens"])
        parts[0] += f" (mean {inputs} tokens in, {outputs} out)"
    parts += [
        f"{compact(metrics[name])} {name}"
        for name in ("rejected", "unfinished", "preemptions")
        if metrics[name]
    ]
    if metrics["overloaded"]:
        parts[-1] += ". OVERLOADED, so no steady state"
    elif metrics["rate"] and metrics["live_sessions"]:
        parts.append(f"{count(metrics['live_sessions'])} live sessions")
    return ", ".join(parts) + ("" if metrics["valid"] else ". NOT VALID")


def _figures(metrics: Mapping[str, Any]) -> Table:
    has_spread, has_ranges = metrics["seeds"] > 1, bool(metrics["ensemble"])
    figures = table("", "Predicted", *["Seeds' spread"] * has_spread, *[f"{COVERAGE:.0%} range"] * has_ranges)
    for name, label in _FIGURES.items():
        if not metrics["disk_bytes"] and (
            name == "disk_hit" or (name == "host_hit" and not metrics["host_bytes"])
        ):
            continue
        write, spread = METRICS[name].unit.write, metrics.get(f"{name}_std")
        figures.add_row(
            label,
            write(metrics[name]),
            *["" if spread is None else f"+/-{write(spread)}"] * has_spread,
            *[span(metrics, name, write)] * has_ranges,
        )
    return figures


def _causes(result: PointResult) -> Table:
    metrics = result.metrics
    causes = table("Why tokens were computed", "Tokens", "Share")
    causes.add_column("What to turn")
    for cause in sorted(CAUSES, key=lambda cause: -metrics[cause.metric]):
        if tokens := metrics[cause.metric]:
            share = tokens / metrics["prompt_tokens"]
            knob = cause_advice(cause, result)
            causes.add_row(
                cause.label, compact(tokens), percent(share), knob if share >= _WORTH_A_KNOB else MISSING
            )
    return causes


def _traffic(result: PointResult) -> list[str]:
    metrics = result.metrics
    lines = [
        f"{name}: {format_bytes(written)} written, {format_bytes(metrics[f'{tier}_read_bytes'])} read back."
        for tier, name in (("host", "Host tier"), ("store", "Store"), ("disk", "Disk"))
        if (written := metrics[f"{tier}_written_bytes"])
    ]
    if metrics["disk_written_bytes"]:
        writes, rating = wear(result)
        lines[-1] += f" That is {number(writes)} drive writes a day, against a rating of {rating:g}."
        lines[-1] = f"{lines[-1]} {filling_text(result)}".rstrip()
    if metrics["mean_load_wait_s"]:
        mean, p90 = seconds(metrics["mean_load_wait_s"]), seconds(metrics["p90_load_wait_s"])
        lines.append(f"A load made its request wait {mean} on average, and {p90} at p90.")
    if busy := [f"{name} {percent(metrics[metric])}" for metric, name in LINKS.items() if metrics[metric]]:
        lines.append(f"Busiest links: {', '.join(busy)}.")
    if link := bottleneck_link(metrics):
        lines.append(f"The bottleneck link is {LINKS[link]}: {link_advice(result)}.")
    if metrics["transferred_bytes"]:
        lines.append(f"Prefill to decode: {format_bytes(metrics['transferred_bytes'])} transferred.")
    if metrics["recomputed_tokens"]:
        lines.append(
            f"After preemptions, {compact(metrics['recomputed_tokens'])} tokens were computed again."
        )
    return lines
