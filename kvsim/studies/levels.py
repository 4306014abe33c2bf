"""The levels below the GPU pool, as studies tell them apart, order results by them and name their sizes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from kvsim.config.schema import HOST_SIZE_FORMS
from kvsim.studies.evaluate import PointResult
from kvsim.studies.grid import DISK_SIZE_KEYS, exceeds_setting
from kvsim.util.format import dram


class Level(ABC):
    noun: str
    section: str  # of a scenario
    size_keys: tuple[str, ...]

    @abstractmethod
    def is_in(self, result: PointResult) -> bool: ...

    @abstractmethod
    def order(self, result: PointResult) -> tuple[int, int]:
        """Sorts results from the smallest."""

    @abstractmethod
    def size_text(self, result: PointResult) -> str: ...

    @abstractmethod
    def writes_per_read(self, metrics: Mapping[str, Any]) -> float | None: ...


class _Dram(Level):
    noun, section, size_keys = "DRAM", "host", HOST_SIZE_FORMS

    def is_in(self, result: PointResult) -> bool:
        """DRAM that only stages a disk's pages is no tier."""
        return bool(result.metrics["host_bytes"]) and result.point.scenario.host.has_tier

    def order(self, result: PointResult) -> tuple[int, int]:
        return self.is_in(result), result.metrics["host_bytes"]

    def size_text(self, result: PointResult) -> str:
        """The setting, and beside it the DRAM that it takes, where that is notably more."""
        size, total = result.point.scenario.host.size, result.metrics["host_bytes"]
        if size and exceeds_setting(total, size):
            return f"{dram(size)} ({dram(total)} of DRAM in all)"
        return dram(total)

    def writes_per_read(self, metrics: Mapping[str, Any]) -> float | None:
        return metrics["writes_per_read"] and float(metrics["writes_per_read"])


class _Disk(Level):
    noun, section, size_keys = "disk", "disk", DISK_SIZE_KEYS

    def is_in(self, result: PointResult) -> bool:
        return bool(result.metrics["disk_bytes"])

    def order(self, result: PointResult) -> tuple[int, int]:
        return result.metrics["disk_bytes"], result.point.scenario.disk.count or 0

    def size_text(self, result: PointResult) -> str:
        size, devices = dram(result.metrics["disk_bytes"]), result.point.varied.get("disk.count")
        return f"{size} (disk.count={devices})" if devices else size

    def writes_per_read(self, metrics: Mapping[str, Any]) -> float | None:
        return metrics["disk_written_bytes"] / read if (read := metrics["disk_read_bytes"]) else None


DRAM, DISK = LEVELS = _Dram(), _Disk()


def levels_of(result: PointResult) -> frozenset[Level]:
    return frozenset(level for level in LEVELS if level.is_in(result))


def levels_text(result: PointResult) -> str:
    """`300 GB of DRAM and 30 TB of disk`."""
    sizes = {"DRAM": dram(result.metrics["host_bytes"])} if DRAM.is_in(result) else {}
    sizes |= {"disk": DISK.size_text(result)} if DISK.is_in(result) else {}
    return " and ".join(f"{size} of {noun}" for noun, size in sizes.items()) or "no tier"


def wear(result: PointResult) -> tuple[float, float]:
    """The disk's drive writes a day, and its rating. Both are 0 with no disk."""
    disk = result.point.deployed.disk
    return (result.metrics["drive_writes_per_day"] or 0, disk.device.drive_writes_per_day) if disk else (0, 0)


def filling_text(result: PointResult) -> str:
    """How long the figures hold for a disk that nothing cleans. Nothing for any other, or one that is full already."""
    disk, writes = result.point.deployed.disk, wear(result)[0]
    if not (disk and disk.tier.disk and writes) or disk.tier.evicts or result.metrics["disk_dropped_bytes"]:
        return ""
    hours = 24 / writes * disk.size_bytes / disk.tier.disk.installed_bytes
    return (
        f"Its back end never evicts, so it is full after about {float(f'{hours:.2g}'):,g} hours. "
        "The figures hold beyond that only if you clean it, as disk.eviction assumes."
    )


def wears_out(result: PointResult) -> bool:
    writes, rating = wear(result)
    return writes > rating
