"""The points of a study, grouped as its figures show them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvsim.studies.grid import describe_varied, exceeds_setting, setup_name, tier_name, varied_sizes
from kvsim.studies.loads import LoadLevel, load_of

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Series:
    """Points that differ only in their load, from the lowest."""

    setup: str  # what tells it from the others, apart from the tier's size
    size: str  # empty unless the size is varied
    rows: Sequence[Row]

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.setup, self.size)))

    @property
    def valid(self) -> list[Row]:
        return [row for row in self.rows if row["valid"]]

    @property
    def host_bytes(self) -> int:
        return max(row["host_bytes"] or 0 for row in self.rows)


def group_series(rows: Sequence[Row], varied_keys: Sequence[str]) -> list[Series]:
    is_one_scenario = len({row["scenario"] for row in rows}) == 1
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        varied = {key: row[key] for key in varied_keys}
        setup = setup_name(row["scenario"], varied, is_one_scenario=is_one_scenario)
        # Two sizes can read the same when rounded.
        groups.setdefault((setup, _size(varied_sizes(varied)), repr(varied)), []).append(row)
    by_setup: dict[str, list[Series]] = {}
    for (setup, size, _), members in groups.items():
        asked = members[0].get("host.size")
        if asked and any(exceeds_setting(row["host_bytes"], asked) for row in members):
            size = describe_varied({"host.size": asked})[0]  # the setting, which is not all the DRAM
        ordered = sorted(members, key=load_of)
        by_setup.setdefault(setup, []).append(Series(setup, size, ordered))
    return [series for alike in by_setup.values() for series in alike]


def _size(sizes: Row) -> str:
    return tier_name(sizes["host.size"]) if list(sizes) == ["host.size"] else " ".join(describe_varied(sizes))


@dataclass(frozen=True)
class Origin:
    """What a figure says of its own making, since it may be shown without its report."""

    subject: str
    basis: str

    def at(self, load: LoadLevel) -> "Origin":
        return Origin(f"{self.subject} at {load}", self.basis)


def origin_of(rows: Sequence[Row], subject: str | None = None) -> Origin:
    if subject is None:
        subject = " against ".join(dict.fromkeys(row["scenario"] for row in rows))
    workloads, timings = (
        " or ".join(sorted({row[key] for row in rows if row.get(key)})) for key in ("workload", "timing")
    )
    return Origin(subject, f"Simulated by kvsim, with a {workloads} workload and {timings} timing.")
