"""The points of a study, grouped as its figures show them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvsim.studies.grid import (
    DISK_SIZE_KEYS,
    TIER_SIZE_KEYS,
    describe_varied,
    exceeds_setting,
    setup_name,
    tier_name,
)
from kvsim.studies.loads import LoadLevel, load_of
from kvsim.util.format import dram

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Series:
    """Points that differ only in their load, from the lowest."""

    setup: str  # what tells it from the others, apart from the tiers' sizes
    size: str  # empty unless a size is varied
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

    @property
    def disk_bytes(self) -> int:
        return max(row["disk_bytes"] or 0 for row in self.rows)


def group_series(rows: Sequence[Row], varied_keys: Sequence[str]) -> list[Series]:
    is_one_scenario = len({row["scenario"] for row in rows}) == 1
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        varied = {key: row[key] for key in varied_keys}
        others = {key: value for key, value in varied.items() if key not in DISK_SIZE_KEYS}
        setup = setup_name(row["scenario"], others, is_one_scenario=is_one_scenario)
        # Two sizes can read the same when rounded.
        groups.setdefault((setup, repr(varied)), []).append(row)
    by_setup: dict[str, list[Series]] = {}
    for (setup, _), members in groups.items():
        size = ", ".join(_size(key, members) for key in TIER_SIZE_KEYS if key in varied_keys)
        ordered = sorted(members, key=load_of)
        by_setup.setdefault(setup, []).append(Series(setup, size, ordered))
    return [series for alike in by_setup.values() for series in alike]


def _size(key: str, rows: Sequence[Row]) -> str:
    asked = rows[0][key]
    if key == "disk.size":
        return f"{dram(asked)} of disk" if asked else "no disk"
    if key == "host.size" and not (asked and any(exceeds_setting(row["host_bytes"], asked) for row in rows)):
        return tier_name(asked)
    return describe_varied({key: asked})[0]  # the setting, which is not all the memory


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
