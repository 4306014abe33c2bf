"""The fleet search against a full grid, on three small search spaces. It prints docs/validation/planner.md's table.

python -m experiments.planner_against_grid [SPACE ...]
"""

import sys
import warnings
from dataclasses import dataclass, field
from typing import Any

import polars as pl

import kvsim
from kvsim.studies.planner.candidates import ROUTERS

MOST_GPUS = 64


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


def grid_table(space: SearchSpace) -> pl.DataFrame:
    """The fleets that can run."""
    tables = []
    for settings, vary in grids(space):
        try:
            table = kvsim.sweep(space.scenario, settings=settings, vary=vary, ensemble=0).table
        except kvsim.InputError:  # the model does not fit
            continue
        held = pl.col("valid") & (pl.max_horizontal("p90_ttft_s", "p90_wait_s") <= space.ttft_s)
        held &= (pl.col("p90_interactivity") >= space.interactivity) & ~pl.col("overloaded").fill_null(False)
        tables.append(table.filter(pl.col("error").is_null()).select("gpus", "dollars_per_hour", holds=held))
    return pl.concat(tables)


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore", kvsim.KvsimWarning)
    print("| Space | The plan's fleet | $ an hour | The grid's best | Over it | Runs | The grid's | Share |")
    print("|---|---|---|---|---|---|---|---|")
    for name in names or SPACES:
        space = SPACES[name]
        targets: dict[str, Any] = {"p90_ttft": space.ttft_s, "p90_interactivity": space.interactivity}
        row = kvsim.plan(space.scenario, vary=space.vary, ensemble=0, **targets).table.row(0, named=True)
        grid = grid_table(space)
        cost, best = row["dollars_per_hour"], grid.filter("holds")["dollars_per_hour"].sort()[0]
        print(
            f"| `{name}` | {row['layout']} | {cost:.2f} | {best:.2f} | {cost / best - 1:.1%} "
            f"| {row['runs']} | {len(grid):,} | {row['runs'] / len(grid):.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
