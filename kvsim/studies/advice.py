"""What a user can turn: for a link that is full, and for each cause of computed tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvsim.engines import ENGINES
from kvsim.simulation.job import SATURATED
from kvsim.simulation.metrics import LINKS, Cause
from kvsim.studies.evaluate import PointResult
from kvsim.tiers import BACKENDS
from kvsim.util.format import percent

BUSY = 0.7  # of a resource's time, past which its queue grows fast
_FULL = dict.fromkeys(LINKS, BUSY) | {"disk_write_busy": SATURATED}  # no request waits for a disk's writes
_RESTAGED = 0.1  # bytes read from a disk into DRAM in vain, for each that a GPU loads from there
_FILLED = 0.75  # a disk that evicts in batches stays this far below its size


def busiest_link(metrics: Mapping[str, Any]) -> str:
    """One of `LINKS`. One that is full comes first."""
    return max(LINKS, key=lambda link: ((metrics[link] or 0) > _FULL[link], metrics[link] or 0))


def bottleneck_link(metrics: Mapping[str, Any]) -> str | None:
    link = busiest_link(metrics)
    return link if (metrics[link] or 0) > _FULL[link] else None


def link_text(metrics: Mapping[str, Any]) -> str:
    """The busiest: `disk reads, busy 93.0% of the time`."""
    link = busiest_link(metrics)
    return f"{LINKS[link]}, busy {percent(metrics[link])} of the time"


def link_advice(result: PointResult) -> str:
    """How to widen the busiest link."""
    return _raise(_link_keys(result))


def _link_keys(result: PointResult) -> list[str]:
    deployment = result.point.deployed.deployment
    remote = [tier for tier in deployment.tiers if tier.remote]
    network = ["transfer.bandwidth"] * bool(deployment.decode)
    network += ["the GPU's network_bandwidth" if tier.disk else "host.bandwidth" for tier in remote]
    keys = {
        "gpu_link_busy": ["host.bandwidth"],
        "dram_busy": ["host.memory_bandwidth"],
        "network_busy": network or ["host.bandwidth"],
        "disk_read_busy": ["disk.count", "disk.read_bandwidth"],
        "disk_write_busy": ["disk.count", "disk.write_bandwidth"],
    }[busiest_link(result.metrics)]
    # A rate that is given no longer follows the number of devices.
    if keys[0] == "disk.count" and keys[1] in result.point.scenario.settings:
        del keys[0]
    return keys


def cause_advice(cause: Cause, result: PointResult) -> str:
    scenario = result.point.scenario
    role = next(iter(scenario.roles))
    if scenario.serving.prefix_caching is False and cause.name != "new":
        return f"turn {role}.prefix_caching on"
    keeping = ", ".join(ENGINES[scenario.engine].checkpoint_keys)
    return cause.knob.format(role=role, keeping=keeping, room=_room_advice(result))


def loses_staged(result: PointResult) -> bool:
    """Whether the DRAM evicts what was read from the disk before a GPU loads it, so that it is read again."""
    metrics, disk = result.metrics, result.point.deployed.disk
    is_staged = disk and disk.tier.disk and disk.tier.disk.staged and result.point.scenario.host.has_tier
    loaded_bytes = metrics["host_read_bytes"] + metrics["store_read_bytes"]
    used_bytes = loaded_bytes * metrics["disk_hit_tokens"] / (metrics["host_hit_tokens"] or 1)
    return bool(is_staged and metrics["disk_read_bytes"] - used_bytes > _RESTAGED * loaded_bytes)


def _room_advice(result: PointResult) -> str:
    """For context that was lost. The lowest level holds the most, so it is the one to look at."""
    scenario, disk = result.point.scenario, result.point.deployed.disk
    role = next(iter(scenario.roles))
    section = "disk" if disk else "host" if scenario.has_tier else role
    lowest = scenario.disk if disk else scenario.host if scenario.has_tier else scenario.roles[role]
    keys = [f"{section}.ttl"] * bool(lowest.ttl and lowest.after_ttl != "keep")
    link = bottleneck_link(result.metrics)
    if scenario.has_tier and link and not (link == "network_busy" and scenario.decode):
        keys += _link_keys(result)
    if not disk:
        backend = BACKENDS.get(scenario.host.backend)
        return _raise([*keys, "host.size"]) + ", add a [disk]" * bool(
            backend and backend.disk_rules(scenario)
        )
    if loses_staged(result):
        return f"the DRAM loses what it stages: {_raise(['host.size', *keys])}"
    if max(usage for run in result.runs for usage in (0, *run.timeline["disk_usage"])) >= _FILLED:
        return _raise([*keys, "disk.size"]) + ", set disk.eviction" * (not disk.tier.evicts)
    # Hits pass through the DRAM, and a slow read may be given up.
    return f"the disk has room: {_raise(keys or ['host.size', 'disk.read_bandwidth'])}"


def _raise(keys: Sequence[str]) -> str:
    return f"raise {' or '.join(keys)}"
