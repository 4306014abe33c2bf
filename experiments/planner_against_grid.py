"""The fleet search against a full grid, on three small search spaces. It prints docs/validation/planner.md's table.

python -m experiments.planner_against_grid [SPACE ...]
"""

import math
import sys
import warnings
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

import polars as pl

import kvsim
from kvsim.studies.planner.candidates import ROUTERS
from kvsim.studies.planner.trials import DEVIATIONS, FRESH_SEEDS

MOST_GPUS = 64
SEED = 42


@dataclass(frozen=True)
class SearchSpace:
    scenario: dict[str, Any]
    ttft_s: float
    interactivity: float
    vary: dict[str, list[Any]] = field(default_factory=dict)  # for the plan and the grid alike


SPACES = {
    "chat": SearchSpace(
        {
            "model": "qwen3-32b",
            "gpu": "h100",
            "serving": {"workers": "auto", "tp": "auto"},
            "workload": {"trace": "chat", "concurrency": 600, "duration": "10min", "lead_in": "5min"},
        },
        5,
        20,
        {"gpu": ["h100", "h200"]},
    ),
    "agents": SearchSpace(
        {
            "model": "minimax-m2.5",
            "gpu": "h200",
            "serving": {"workers": "auto", "tp": "auto", "kv_dtype": "fp8"},
            "host": {"backend": "simple-cpu"},
            "workload": {"trace": "agentx", "concurrency": 128, "duration": "15min", "warmup": "primers"},
        },
        5,
        20,
        {"host.size_per_rank": [0, "32GB", "64GB", "128GB"]},
    ),
    "disaggregated": SearchSpace(
        {
            "model": "llama-3.1-8b",
            "gpu": "h100",
            "prefill": {"workers": "auto", "tp": "auto"},
            "decode": {"workers": "auto"},
            "router": {"policy": "least-tokens"},
            "workload": {
                "trace": "fixed",
                "rate": 40,
                "fixed": {"input_tokens": 4096, "output_tokens": 256, "length_ratio": 0.5, "requests": 1000},
            },
        },
        0.5,
        80,
    ),
}


def grids(space: SearchSpace) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """The settings and the axes of sweeps that together hold every fleet of the space, up to a size."""
    if "decode" in space.scenario:
        half = MOST_GPUS // 4
        return [
            (
                {"prefill.tp": tp},
                {"prefill.workers": range(1, 2 * half // tp + 1), "decode.workers": range(1, half + 1)},
            )
            for tp in (1, 2, 4, 8)
        ]
    return [
        ({"serving.tp": tp, **dict(router)}, {"serving.workers": range(1, MOST_GPUS // tp + 1), **space.vary})
        for tp in (1, 2, 4, 8)
        for router in ROUTERS
    ]


def shortfalls(space: SearchSpace, settings: dict[str, Any], vary: dict[str, Any]) -> list[dict[str, Any]]:
    """For each point that can run, its settings, its cost, and the factor by which it is off its worst target."""
    try:
        table = kvsim.sweep(space.scenario, settings=settings, vary=vary, ensemble=0).table
    except kvsim.InputError:  # the model does not fit
        return []
    wait = pl.max_horizontal("p90_ttft_s", "p90_wait_s") / space.ttft_s
    off = pl.max_horizontal(wait, space.interactivity / pl.col("p90_interactivity"))
    is_steady = pl.col("valid") & ~pl.col("overloaded").fill_null(False)
    table = table.filter(pl.col("error").is_null()).with_columns(
        off=pl.when(is_steady).then(off).otherwise(math.inf)
    )
    return [
        {
            "settings": settings | {key: row[key] for key in vary},
            "cost": row["dollars_per_hour"],
            "off": row["off"],
        }
        for row in table.rows(named=True)
    ]


def has_margin(space: SearchSpace, settings: dict[str, Any]) -> bool:
    """By the plan's own rule, on the plan's own seeds."""
    seeds = {"workload.seed": range(SEED, SEED + 1 + FRESH_SEEDS)}
    logs = [math.log(row["off"]) for row in shortfalls(space, settings, seeds)]
    return max(logs) <= 0 and fmean(logs) + DEVIATIONS * stdev(logs) <= 0


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore", kvsim.KvsimWarning)
    print(
        "| Space | The plan | The grid, with the margin | The grid, on one seed | The plan's runs | The grid's |"
    )
    print("|---|---|---|---|---|---|")
    for name in names or SPACES:
        space = SPACES[name]
        targets: dict[str, Any] = {"p90_ttft": space.ttft_s, "p90_interactivity": space.interactivity}
        row = kvsim.plan(space.scenario, vary=space.vary, ensemble=0, **targets).table.row(0, named=True)
        grid = [point for settings, vary in grids(space) for point in shortfalls(space, settings, vary)]
        holding = sorted((point for point in grid if point["off"] <= 1), key=lambda point: point["cost"])
        best = next(point for point in holding if has_margin(space, point["settings"]))
        cost, runs = row["dollars_per_hour"], row["runs"]
        costs = [f"${each['cost']:.2f} ({cost / each['cost'] - 1:+.1%})" for each in (best, holding[0])]
        print(
            f"| `{name}` | {row['layout']}, ${cost:.2f} | {' | '.join(costs)} "
            f"| {runs} ({runs / len(grid):.1%}) | {len(grid):,} |",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
