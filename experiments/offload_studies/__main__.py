"""Replay the published offload experiments, and print the errors.

python -m experiments.offload_studies             # all; rewrites the table of docs/validation/offload-studies.md
python -m experiments.offload_studies lmcache     # some; prints each figure, and leaves the page alone
"""

import argparse
from collections.abc import Iterator, Mapping
from statistics import mean, median

import polars as pl

from docs.tables import DOCS, fill_page, markdown
from experiments.offload_studies.errors import RATES, gains, replay, with_errors
from experiments.offload_studies.studies import STUDIES

PAGE = DOCS / "validation" / "offload-studies.md"
_KINDS = {
    "Hit rate": pl.col("metric") == "hit_rate",
    "Throughput": pl.col("metric").is_in(RATES),
    "Times": pl.col("unit") == "s",
}


def summed_up(rows: pl.DataFrame) -> str:
    """The typical size of the errors, their lean and their number."""
    errors = rows["error"].drop_nulls().to_list()
    if not errors:
        return ""
    if rows["metric"][0] == "hit_rate":
        return f"{mean(map(abs, errors)):.1f} pt, {mean(errors):+z.1f} ({len(errors)})"
    return f"{median(map(abs, errors)):.0f}%, {median(errors):+z.0f} ({len(errors)})"


def error_rows(results: Mapping[str, pl.DataFrame]) -> Iterator[list[str]]:
    yield ["Experiment", *_KINDS, "Tier's gain"]
    found = {f"`{name}`": (with_errors(rows), gains(rows)) for name, rows in results.items()}
    figures, gained = (pl.concat(parts) for parts in zip(*found.values(), strict=True))
    for name, (rows, gain) in (found | {"**All**": (figures, gained)}).items():
        yield [name, *(summed_up(rows.filter(kind)) for kind in _KINDS.values()), summed_up(gain)]


def gain_rows(results: Mapping[str, pl.DataFrame]) -> Iterator[list[str]]:
    yield ["Experiment", "Tier", "Load", "Gain in", "Measured", "Predicted"]
    for name, rows in results.items():
        for _, tier in gains(rows).group_by("variant", maintain_order=True):
            row = tier.sort("measured").row(-1, named=True)
            sizes = (f"{row[side]:.2f}x" for side in ("measured", "predicted"))
            yield [f"`{name}`", row["variant"], row["load"], row["metric"], *sizes]


def left_out_rows(results: Mapping[str, pl.DataFrame]) -> Iterator[list[str]]:
    yield ["Not modelled, or not known", "Figures", "Variants"]
    left_out = pl.concat(results.values()).drop_nulls("left_out")
    for (reason,), rows in left_out.group_by("left_out", maintain_order=True):
        variants = rows.select("experiment", "variant").unique(maintain_order=True).rows()
        yield [str(reason), str(len(rows)), ", ".join(f"`{name}` {variant}" for name, variant in variants)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(STUDIES))
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in STUDIES]:
        parser.error(f"no experiment is named {unknown[0]}; choose from {', '.join(STUDIES)}")
    results = {name: replay(name) for name in names or STUDIES}
    makers = {"errors": error_rows, "gains": gain_rows, "left-out": left_out_rows}
    lines = {name: list(make(results)) for name, make in makers.items()}
    tables = {name: markdown(header, rows) for name, (header, *rows) in lines.items()}
    if names:
        shown = with_errors(pl.concat(results.values())).drop("unit", "read_from", "source", "left_out")
        print(shown.drop_nulls().write_csv(float_precision=3))
    print("\n".join(tables.values()))
    if not names:
        fill_page(PAGE, {"errors": tables["errors"]})


if __name__ == "__main__":
    main()
