"""Write the reference tables that follow from the code. `make docs` runs this."""

import re
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from docs.keys import key_tables
from docs.tables import DOCS, code, fill_page, markdown
from kvsim.simulation.metrics import METRICS, SECTIONS, Metric
from kvsim.simulation.uncertainty import RANGED


def _mean_of(metric: Metric) -> Metric:
    """A percentile shares the row of its mean."""
    return METRICS.get(re.sub(r"^p\d+_", "mean_", metric.name), metric)


def _metric_table(metrics: Iterable[Metric]) -> str:
    rows = (
        (code(each.name for each in group), first.unit.name, first.meaning)
        for first, group in groupby(metrics, _mean_of)
    )
    return markdown(("Metric", "Unit", "Meaning"), rows)


def pages() -> dict[Path, dict[str, str]]:
    """The generated sections of each page."""
    metrics = "\n".join(f"## {title}\n\n{_metric_table(rows)}" for title, rows in SECTIONS.items())
    return {
        DOCS / "reference" / "keys.md": key_tables(),
        DOCS / "reference" / "metrics.md": {"metrics": f"\n{metrics}\n"},
        DOCS / "reference" / "ranges.md": {"ranged": f"\n{code(RANGED)}\n\n"},
    }


if __name__ == "__main__":
    for page, sections in pages().items():
        fill_page(page, sections)
