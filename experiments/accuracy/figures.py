"""The tables of docs/accuracy.md, from the held-out predictions."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import polars as pl

from experiments.accuracy.cross_validation import inside_bars
from kvsim._files import write_atomically
from kvsim.catalog._catalog import GPUS
from kvsim.report import _format as formats
from kvsim.scenario._layers import preset_names
from kvsim.scenario._resolve import resolve
from kvsim.simulation._calibration import load_calibration, system_of
from kvsim.simulation._expected_errors import SHARES
from kvsim.validation._point import Point
from kvsim.validation._scores import GROUPS, HEADLINE, error, format_error, scores

PAGE = Path(__file__).parents[2] / "docs" / "accuracy.md"
TARGETS = {
    "all": dict(zip(HEADLINE, (0.04, 0.03, 0.07, 0.15, 0.25), strict=True)),
    "under_pressure": dict(zip(HEADLINE, (0.08, 0.06, 0.15), strict=False)),
}
_PAIR_COLUMNS = (
    "model",
    "gpu",
    "engine",
    "concurrency",
    "tp",
    "dp",
    "dcp",
    "kv_dtype",
    "pacing",
    "duration_s",
)
_WORST = 10


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def fill_page(sections: Mapping[str, str]) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end -->`."""
    text = PAGE.read_text(encoding="utf-8")
    for name, content in sections.items():
        before, _, after = re.split(rf"(?s)<!-- {name} -->\n(.*?)<!-- end -->", text)
        text = f"{before}<!-- {name} -->\n{content}<!-- end -->{after}"
    write_atomically(PAGE, text)


def sections(points: Sequence[Point], sweeps_out: pl.DataFrame, models_out: pl.DataFrame) -> dict[str, str]:
    by_model = {
        model: rows for (model,), rows in sorted(sweeps_out.group_by("model"), key=lambda pair: pair[0])
    }
    by_basis = {
        "Other sweeps of its model, GPU and engine": sweeps_out.filter(timing="calibrated"),
        "Its model on other GPUs or engines": sweeps_out.filter(timing="borrowed"),
        "Other models only": models_out,
    }
    inside = inside_bars(sweeps_out, models_out)
    shares = [f"{sum(each) / len(each):.0%} ({len(each)})" for each in inside.values()]
    return {
        "headline": _headline(sweeps_out),
        "models": _breakdown("Model", by_model, "all"),
        "bases": _breakdown("The fit had", by_basis, "all"),
        "low": _breakdown("Model", by_model, "low_concurrency"),
        "pairs": _pairs(points, sweeps_out),
        "bars": markdown(list(HEADLINE.values()), [shares]),
        "unscored": _unscored(sweeps_out),
        "worst": _worst(sweeps_out),
        "transfers": _counted_transfers(points, sweeps_out),
        "presets": _presets(points),
    }


def _headline(table: pl.DataFrame) -> str:
    ours, baseline = scores(table), scores(table, "baseline")
    rows = []
    for group, metric in product(TARGETS, HEADLINE):
        points, value, bias = ours.filter(group=group, metric=metric).select("points", "error", "bias").row(0)
        copied, target = (
            baseline.filter(group=group, metric=metric)["error"].item(),
            TARGETS[group].get(metric),
        )
        verdict = "" if target is None else " met" if value <= target else " **missed**"
        figures = (
            f"**{format_error(metric, value)}**",
            format_error(metric, bias, "+"),
            format_error(metric, copied),
        )
        title = "All" if group == "all" else "Under pressure"
        rows.append((title, HEADLINE[metric], points, *figures, format_error(metric, target) + verdict))
    return markdown(("Points", "Figure", "Count", "Error", "Bias", "Nearest point", "Target"), rows)


def _breakdown(title: str, tables: Mapping[Any, pl.DataFrame], group: str) -> str:
    rows = []
    for name, table in tables.items():
        found = scores(table).filter(group=group).select("metric", "error", "points").rows()
        if any(points for *_, points in found):
            rows.append(
                (name, *(f"{format_error(*each)} ({points})" if points else "-" for *each, points in found))
            )
    return markdown((title, *HEADLINE.values()), rows)


def _pairs(points: Sequence[Point], table: pl.DataFrame) -> str:
    def has_tier(point: Point) -> bool:
        return point.setup.columns.get("host_backend", "none") != "none"

    by_id, rows = {row["id"]: row for row in table.to_dicts()}, []
    for plain, tiered in product(points, filter(has_tier, points)):
        alike = all(plain.setup.columns.get(name) == tiered.setup.columns.get(name) for name in _PAIR_COLUMNS)
        if has_tier(plain) or not alike:
            continue
        before, after, cells = by_id[plain.id], by_id[tiered.id], []
        for metric, prefix in product(("total_tokens_per_s", "p50_ttft_s"), ("", "predicted_")):
            old, new = before[prefix + metric], after[prefix + metric]
            cells.append(f"{formats.number(new / old)}x" if old and new else "-")
        rows.append((f"`{plain.id}`", f"`{tiered.id}`", *cells))
    header = (
        "Without a tier",
        "With one",
        "Throughput, measured",
        "predicted",
        "Median TTFT, measured",
        "predicted",
    )
    return markdown(header, rows)


def _unscored(table: pl.DataFrame) -> str:
    has_figure = pl.any_horizontal(error(metric).is_not_null() for metric in HEADLINE)
    reasons = {
        "Could not be predicted": pl.col("error").is_not_null(),
        "Hit rates not scored, since decoders count received KV as hits": ~pl.col("hits_scored"),
        "Concurrency below 16, scored apart": GROUPS["low_concurrency"],
        "None of the five figures can be scored": GROUPS["all"] & ~has_figure,
    }
    lines = []
    for reason, chosen in reasons.items():
        rows = table.filter(chosen)
        sweeps = rows.group_by("sweep", maintain_order=True).agg("concurrency").iter_rows()
        listed = "; ".join(f"`{sweep}` at {', '.join(map(str, sorted(lanes)))}" for sweep, lanes in sweeps)
        lines.append(f"- **{reason}: {len(rows)}.** {listed}".rstrip() + "\n")
    return "".join(lines)


def _worst(table: pl.DataFrame) -> str:
    """By the largest of a point's errors, as a multiple of that figure's target."""

    def excess(row: Mapping[str, Any], metric: str) -> float:
        measured, predicted, target = row[metric], row[f"predicted_{metric}"], TARGETS["all"][metric]
        if measured is None or predicted is None or (metric in SHARES and not row["hits_scored"]):
            return 0.0
        return abs(predicted - measured if metric in SHARES else math.log(predicted / measured)) / target

    worst = [
        (row, max(HEADLINE, key=lambda metric: excess(row, metric)))
        for row in table.filter(GROUPS["all"]).to_dicts()
    ]
    rows = []
    for row, metric in sorted(worst, key=lambda pair: -excess(*pair))[:_WORST]:
        write = (
            formats.percent
            if metric in SHARES
            else formats.seconds
            if "tokens" not in metric
            else formats.compact
        )
        figures = write(row[metric]), write(row[f"predicted_{metric}"])
        rows.append((f"`{row['id']}`", HEADLINE[metric], *figures, "; ".join(_causes(row)) or "not known"))
    return markdown(("Point", "Worst figure", "Measured", "Predicted", "Likely causes"), rows)


def _causes(row: Mapping[str, Any]) -> Iterable[str]:
    avoided, predicted = row["prefill_avoided"], row["predicted_prefill_avoided"]
    if avoided is not None and row["hits_scored"] and abs(avoided - predicted) > 0.05:
        yield f"the cache: {1 - predicted:.0%} of the prompt is computed, against {1 - avoided:.0%}"
    if row["near_cliff"]:
        yield "on the cache cliff, where a small error in pool or load grows"
    if (
        row["mean_input_tokens"]
        and abs(ratio := row["predicted_mean_input_tokens"] / row["mean_input_tokens"] - 1) > 0.15
    ):
        yield f"the stand-in's prompts are off by {ratio:+.0%}"
    if "-pd-" in row["sweep"] and row["p50_ttft_s"] and row["predicted_p50_ttft_s"] < row["p50_ttft_s"] / 2:
        yield "waiting in the router, the front end or the P/D hand-over, which is not modelled"
    if row["settings_basis"] == "unknown":
        yield "its settings are guessed"
    if row["timing"] != "calibrated":
        yield "no other sweep has its model, GPU and engine"
    if avoided is None and row["host_backend"] != "none":
        yield "the tier's hit rate, which was not published"


def _counted_transfers(points: Sequence[Point], table: pl.DataFrame) -> str:
    """vLLM's scored P/D points, as they would read if one decode node's transfers were taken out of the counters."""
    by_id, rows, suspect = {row["id"]: row for row in table.to_dicts()}, [], []
    for point in points:
        columns, row = point.setup.columns, by_id[point.id]
        if columns["engine"] == "vllm" and "decode_dp" in columns and row["hits_scored"] and row["host_hit"]:
            share = GPUS.get(row["gpu"]).gpus_per_node / (columns["decode_tp"] * columns["decode_dp"])
            corrected = row["gpu_hit"] * (1 + share), row["host_hit"] * (1 + share) - share
            pairs = (
                (row["gpu_hit"], row["host_hit"]),
                corrected,
                (row["predicted_gpu_hit"], row["predicted_host_hit"]),
            )
            rows.append((f"`{point.id}`", *(" + ".join(map(formats.percent, pair)) for pair in pairs)))
            suspect.append(point.id)
    rest = scores(table.filter(~pl.col("id").is_in(suspect))).filter(group="under_pressure", metric="gpu_hit")
    header = "Point", "GPU + host hits, published", "Without those transfers", "Predicted"
    return (
        f"{markdown(header, rows)}\nThese points stay in every score as published. Without them, the error in GPU hits "
        f"under pressure would be {format_error('gpu_hit', rest['error'].item())}.\n"
    )


def _presets(points: Sequence[Point]) -> str:
    meanings = {
        "calibrated": "other recipes on the same model, GPU and engine",
        "borrowed": "the same model on other GPUs or engines",
        "roofline": "other models only",
    }
    rows = []
    for name in preset_names():
        scenario = resolve(name)
        system = system_of(scenario.model, scenario.gpu, scenario.engine)
        own = (system.model, system.gpu, system.engine)
        count = sum(
            own == tuple(map(point.setup.columns.get, ("model", "gpu", "engine"))) for point in points
        )
        basis = load_calibration(None).basis(system)
        rows.append((f"`{name}`", count, f"{basis}: {meanings[basis]}"))
    return markdown(("Preset", "Points on its model, GPU and engine", "Timing"), rows)
