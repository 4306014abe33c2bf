"""What a deployment costs, and on what basis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from kvsim.catalog.disk import Device
from kvsim.catalog.gpu import Gpu
from kvsim.simulation.point import Point
from kvsim.studies.evaluate import PointResult
from kvsim.util.errors import InputError
from kvsim.util.fields import fold, located
from kvsim.util.format import dollars, number
from kvsim.util.units import parse_number

DRAM_DOLLARS_PER_TB_HOUR = 0.30  # an assumption: about $10 a GB, written off over four years
_WRITE_OFF_HOURS = 4 * 365.25 * 24
SESSION_HOUR, THOUSAND_REQUESTS = "dollars_per_session_hour", "dollars_per_thousand_requests"
COST_UNITS = {SESSION_HOUR: "a session-hour", THOUSAND_REQUESTS: "a thousand requests"}


@dataclass(frozen=True)
class Prices:
    gpu_hour: dict[str, float]  # by folded name; "" stands for any GPU
    dram_tb_hour: float | None  # None for `DRAM_DOLLARS_PER_TB_HOUR`
    disk_tb_hour: float | None  # None for each device's own

    @classmethod
    def parse(cls, gpu: object, dram: object, disk: object) -> Self:
        with located("--gpu-price"):
            listed = gpu if isinstance(gpu, Mapping) else {} if gpu is None else {"": gpu}
            gpu_hour = {fold(name): _dollars(price) for name, price in listed.items()}
        with located("--dram-price"):
            dram_tb_hour = None if dram is None else _dollars(dram)
        with located("--disk-price"):
            return cls(gpu_hour, dram_tb_hour, None if disk is None else _dollars(disk))

    def check_names(self, gpus: set[str]) -> None:
        if unused := self.gpu_hour.keys() - {"", *map(fold, gpus)}:
            raise InputError(
                f"--gpu-price: no set-up has a {min(unused)}; the GPUs are {', '.join(sorted(gpus))}"
            )

    def of_gpu(self, gpu: Gpu) -> float | None:
        return self.gpu_hour.get(fold(gpu.name), self.gpu_hour.get("", gpu.dollars_per_hour))

    @property
    def of_dram(self) -> float:
        return DRAM_DOLLARS_PER_TB_HOUR if self.dram_tb_hour is None else self.dram_tb_hour

    def of_disk(self, device: Device) -> float:
        return device.dollars_per_tb / _WRITE_OFF_HOURS if self.disk_tb_hour is None else self.disk_tb_hour

    def of_tiers(self, point: Point, drive_writes_per_day: float = 0.0) -> float:
        """For an hour, as are all prices. Drives that are written past their rating are replaced that much sooner."""
        hourly, level = point.deployed.host_bytes / 1e12 * self.of_dram, point.deployed.disk
        if level and level.tier.disk:
            rating = level.device.drive_writes_per_day
            lives = max(drive_writes_per_day / rating, 1) if rating else 1
            hourly += level.tier.disk.installed_bytes / 1e12 * self.of_disk(level.device) * lives
        return hourly

    def of_worn_tiers(self, result: PointResult) -> float:
        return self.of_tiers(result.point, result.metrics["drive_writes_per_day"] or 0)

    def hourly(self, result: PointResult) -> float | None:
        price, gpus = self.of_gpu(result.point.scenario.gpu), result.point.deployed.deployment.gpus
        return None if price is None else gpus * price + self.of_worn_tiers(result)

    def costs(self, result: PointResult) -> dict[str, Any]:
        metrics, hourly = result.metrics, self.hourly(result)

        def each(amount_per_hour: float | None) -> float | None:
            return hourly / amount_per_hour if hourly is not None and amount_per_hour else None

        return {
            "dollars_per_gpu_hour": self.of_gpu(result.point.scenario.gpu),
            "dollars_per_hour": hourly,
            SESSION_HOUR: each(metrics["concurrency"] or metrics["live_sessions"]),
            THOUSAND_REQUESTS: each((metrics["requests_per_s"] or 0) * 3600 / 1e3),
            "dollars_per_million_tokens": each((metrics["total_tokens_per_s"] or 0) * 3600 / 1e6),
            "dollars_per_million_output_tokens": each((metrics["output_tokens_per_s"] or 0) * 3600 / 1e6),
        }

    def basis(self, points: Sequence[Point]) -> list[tuple[str, str, str]]:
        """What is priced, its price for an hour, and where that comes from."""
        rows = []
        for gpu in (point.scenario.gpu for point in points):
            if (price := self.of_gpu(gpu)) is not None:
                is_given = bool({"", fold(gpu.name)} & self.gpu_hour.keys())
                cost = "rough estimate of the cost" if "dollars_per_hour" in gpu.estimated else "cost"
                owned = f"the catalog's {cost} of owning one, not a rental rate; change it with --gpu-price"
                rows.append(
                    (f"one {gpu.name} GPU", dollars(price), "given with --gpu-price" if is_given else owned)
                )
        if any(point.deployed.host_bytes for point in points):
            assumed = "an assumed $10 a GB, written off over four years; change it with --dram-price"
            source = assumed if self.dram_tb_hour is None else "given with --dram-price"
            rows.append(("one TB of DRAM", dollars(self.of_dram), source))
        for device in (point.deployed.disk.device for point in points if point.deployed.disk):
            bought = f"${device.dollars_per_tb:,g} to buy, written off over four years; change it with --disk-price"
            source = bought if self.disk_tb_hour is None else "given with --disk-price"
            source += f". Past its rated {device.drive_writes_per_day:g} a day, the drive writes multiply it"
            rows.append((f"one TB of {device.name}", dollars(self.of_disk(device)), source))
        return list(dict.fromkeys(rows))


CATALOG_PRICES = Prices({}, None, None)


def cost_metric(rows: Sequence[Mapping[str, Any]]) -> str:
    """The one of `COST_UNITS` that ranks these answers. In an open loop, slow replies would add session-hours."""
    priced = [row for row in rows if row.get(THOUSAND_REQUESTS)]
    return SESSION_HOUR if all(row["concurrency"] for row in priced) else THOUSAND_REQUESTS


def unit_price(amount: float) -> str:
    """With enough digits to rank by."""
    return f"${number(amount)}" if 0 < amount < 1 else dollars(amount)


def unpriced_warning(gpu: Gpu) -> str:
    return f"{gpu.name} has no price in the catalog; give --gpu-price."


def _dollars(value: object) -> float:
    return parse_number(value.strip().removeprefix("$") if isinstance(value, str) else value)
