"""DRAM against NVMe at equal cost, on real sessions with their recorded pauses.

    python -m experiments.disk_study kv-cache-tester.tar.xz

One budget is split between DRAM and whole drives. The table goes into docs/guides/disks.md.
"""

import sys
import warnings
from typing import Any

import kvsim
from docs.tables import DOCS, fill_page, markdown
from kvsim.catalog.lookup import DISKS
from kvsim.studies.prices import CATALOG_PRICES
from kvsim.util.format import dram, number, percent, seconds, times

SYSTEM = {
    "model": "minimax-m2.5",
    "gpu": "h100",
    "serving": {"tp": 8, "ep": 8, "kv_dtype": "fp8", "memory_fraction": 0.9},
}
SETTINGS = {"workload.duration": "6h", "workload.driver": "sessions"}
DEVICE = "nvme-pcie5"
BUDGET_BYTES = 1000 * 10**9  # of DRAM
DRIVES = (0, 1, 2, 3)
SESSIONS = (48, 96, 128)
SEEDS = 3


def split(drives: int) -> dict[str, Any]:
    """The settings that spend the budget on this many drives, and the rest on DRAM."""
    device = DISKS.get(DEVICE)
    drive_as_dram_bytes = device.capacity * CATALOG_PRICES.of_disk(device) / CATALOG_PRICES.of_dram
    host = {"backend": "offloading", "size": f"{(BUDGET_BYTES - drives * drive_as_dram_bytes) / 1e9:.0f}GB"}
    # The connector never cleans its disk, so a cleaner runs beside it.
    disk = {"disk": {"device": DEVICE, "count": drives, "eviction": "lru"}} if drives else {}
    return {"name": f"{drives} drives", "host": host, **disk}


def table(rows: list[dict[str, Any]]) -> str:
    header = (
        *("Sessions", "DRAM", "Disk", "$ an hour", "From DRAM", "From disk", "Computed"),
        *("Throughput", "p90 TTFT", "Drive writes a day"),
    )
    return markdown(
        header,
        (
            (
                row["concurrency"],
                dram(row["host_bytes"]),
                dram(row["disk_bytes"]),
                f"{row['dollars_per_hour']:.2f}",
                percent(row["host_hit"] - row["disk_hit"]),
                percent(row["disk_hit"]),
                percent(1 - row["prefill_avoided"]),
                times(row["throughput_gain"]),
                seconds(row["p90_wait_s"]),
                number(row["drive_writes_per_day"]) if row["disk_bytes"] else "",
            )
            for row in sorted(rows, key=lambda row: row["concurrency"])
        ),
    )


def main(path: str) -> None:
    warnings.simplefilter("ignore", kvsim.KvsimWarning)
    scenarios = [SYSTEM | {"name": "no tier"}, *(SYSTEM | split(drives) for drives in DRIVES)]
    study = kvsim.sweep(
        scenarios, trace=path, concurrency=SESSIONS, settings=SETTINGS, seeds=SEEDS, ensemble=0
    )
    print(text := table(study.table.to_dicts()))
    fill_page(DOCS / "guides" / "disks.md", {"disk-study": text})


if __name__ == "__main__":
    main(sys.argv[1])
