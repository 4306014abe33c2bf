"""A drive, or one server of a shared file system."""

from dataclasses import dataclass, field
from typing import Literal

from kvsim.util.fields import Bytes, BytesPerSecond, Label, Number, Seconds


@dataclass(frozen=True)
class Device:
    """Rates are the peaks of large sequential transfers, which KV's are."""

    name: Label
    description: Label
    capacity: Bytes
    read_bandwidth: BytesPerSecond
    write_bandwidth: BytesPerSecond
    latency: Seconds
    drive_writes_per_day: Number  # that it is rated to last for
    dollars_per_tb: Number  # to buy
    scope: Literal["node", "cluster"] = "node"  # who usually shares it
    sources: dict[str, str] = field(default_factory=dict, compare=False)
    estimated: tuple[str, ...] = field(default=(), compare=False)
