"""What does DRAM buy Kimi-K3 on B300, and is it the load or the smaller pool that makes it pay from 56 sessions?

    python -m experiments.kimi_k3_study

It runs the preset as it is, then with the memory fraction held fixed, and with finer hits,
and prints a table for each. The first also goes into docs/validation/accuracy.md.
"""

from typing import Any

import polars as pl

import kvsim
from docs.tables import DOCS, fill_page, markdown
from kvsim.util.format import percent, times

PRESET = "kimi-k3-b300"
SEEDS = 8
NEAR_THE_CLIFF = [40, 48, 56, 64]


def recipe_table() -> str:
    table = kvsim.sweep(PRESET, vary={"host.size": [0, "1.5TB", "3TB"]}, seeds=SEEDS, ensemble=0).table
    rows = []
    for (concurrency,), runs in table.sort("concurrency", "host.size").group_by(
        "concurrency", maintain_order=True
    ):
        plain, *tiers = runs.to_dicts()
        gains = (percent(run["extra_prefill_avoided"]) for run in tiers)
        rows.append(
            (
                concurrency,
                percent(plain["gpu_hit"]),
                *gains,
                *(times(run["throughput_gain"]) for run in tiers),
            )
        )
    header = (
        "Concurrency",
        "GPU hit, no tier",
        "Extra prefill avoided, 1.5 TB",
        "3 TB",
        "Throughput, 1.5 TB",
        "3 TB",
    )
    return markdown(header, rows)


def _gain_table(key: str, titles: dict[Any, str]) -> str:
    """Extra prefill avoided with 1.5 TB, by concurrency and by the value of one setting."""
    varied = {key: list(titles), "host.size": [0, "1.5TB"]}
    table = kvsim.sweep(PRESET, concurrency=NEAR_THE_CLIFF, vary=varied, seeds=SEEDS, ensemble=0).table
    tiered = table.filter(pl.col("host.size") > 0).select("concurrency", key, "extra_prefill_avoided")
    gains = {(concurrency, value): gain for concurrency, value, gain in tiered.iter_rows()}
    rows = ((each, *(percent(gains[each, value]) for value in titles)) for each in NEAR_THE_CLIFF)
    return markdown(("Concurrency", *titles.values()), rows)


def fraction_table() -> str:
    return _gain_table(
        "serving.memory_fraction", {0.92: "Memory fraction 0.92", 0.90: "Memory fraction 0.90"}
    )


def match_unit_table() -> str:
    """The preset has the stock rule, 1,536 tokens. A note in its recipe suggests a build with the other."""
    key = "switches.dcp_implies_match_unit"
    return _gain_table(key, {False: "Hits on 12,288 tokens", True: "Hits on 1,536 tokens"})


if __name__ == "__main__":
    recipe = recipe_table()
    fill_page(DOCS / "validation" / "accuracy.md", {"kimi-k3": recipe})
    print(recipe, fraction_table(), match_unit_table(), sep="\n")
