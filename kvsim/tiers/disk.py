"""From [disk] to the last tier of the chain: how many devices there are, who shares them, and what they hold."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kvsim.catalog.disk import Device
from kvsim.catalog.lookup import DISKS
from kvsim.engines.role import RoleConfig
from kvsim.spec import Disk, Eviction, Link, Tier
from kvsim.tiers import BACKENDS
from kvsim.tiers.base import DiskRules
from kvsim.tiers.eviction import level_eviction
from kvsim.tiers.topology import RoleCache, check_eviction, chunk_tokens, host_link, mean_tokens, store_of
from kvsim.util.format import counted
from kvsim.util.units import format_bytes

_EVICTION_KEYS = ("disk.eviction", "disk.ttl", "disk.high_watermark", "disk.eviction_ratio")
_USUAL_DEVICES = {"node": "nvme-pcie5", "cluster": "shared-fs"}


class DiskLevel(NamedTuple):
    tier: Tier
    device: Device
    size_bytes: int  # that KV may take, in the whole deployment
    tokens: int  # of context, in all its stores together


def build_disk(caches: Sequence[RoleCache], above: Tier | None) -> DiskLevel:
    """The first of `caches` is of the role that prefills. `above` is the store in DRAM, if there is one."""
    role = caches[0].role
    scenario, asked, log = role.scenario, role.scenario.disk, role.log
    rules = BACKENDS[scenario.host.backend].disk_rules(scenario)
    assert rules is not None
    device = DISKS.get(log.fill("disk.device", asked.device, _USUAL_DEVICES[asked.scope or "node"]))
    scope = log.fill("disk.scope", asked.scope, device.scope)
    users = [each.role for each in caches if each.host.uses_store]
    # Drives whose contents all share lie wherever the DRAM above them does.
    owners = [each.role for each in caches if each.host.lent_bytes] if rules.scope == "cluster" else users
    sites = sum(_machines(each) for each in owners) if scope == "node" else 1
    count = log.fill("disk.count", asked.count, math.ceil((asked.size or 1) / sites / device.capacity))
    devices_bytes = sites * count * device.capacity
    size_bytes = log.fill("disk.size", asked.size, devices_bytes)
    if size_bytes > devices_bytes and asked.device:
        reason = f"{format_bytes(size_bytes)} is more than the {format_bytes(devices_bytes)} of its devices"
        raise scenario.refusal("disk.size", f"{reason}; raise disk.count, or leave it out")
    read_rate = log.fill("disk.read_bandwidth", asked.read_bandwidth, count * device.read_bandwidth)
    write_rate = log.fill("disk.write_bandwidth", asked.write_bandwidth, count * device.write_bandwidth)
    place = "in the cluster" if scope == "cluster" else f"on each of {counted(sites, 'node')}"
    rates = f"reads {format_bytes(read_rate)}/s, writes {format_bytes(write_rate)}/s"
    log.derive("disk", "Devices", f"{count} x {device.name}", f"{place}: {rates}")

    # Objects that are placed at random spread every transfer over the drives of all nodes.
    pooled = rules.scope == "cluster"
    width = (
        sites if pooled else role.parallelism.nodes_per_rank(role.gpu.gpus_per_node) if scope == "node" else 1
    )
    latency_s = log.fill("disk.latency", asked.latency, device.latency)
    disk = Disk(
        scope="cluster" if pooled else scope,
        link=Link(width * read_rate, latency_s, width * write_rate),
        installed_bytes=max(size_bytes, devices_bytes) if asked.count else size_bytes,
        rated_writes_per_day=device.drive_writes_per_day,
        staged=rules.staged and bool(above or caches[0].host.pool),
        promotes=log.fill("disk.promote", asked.promote, rules.promotes) if above else rules.promotes,
        write_delay_s=rules.write_delay_s,
        queue_bytes=rules.queue_blocks * caches[0].host.groups[0].block_bytes * sites,
    )
    holders = {
        "rank": sum(each.parallelism.ranks for each in users),
        "node": sum(map(_nodes, users)),
        "cluster": 1,
    }
    stores = holders[rules.scope or scope]
    tier = _tier(caches[0], rules, disk, size_bytes // stores, above)
    tokens = mean_tokens(caches[0], tier, "disk", f"Disk of each {tier.scope}", scenario.disk_size_key)
    return DiskLevel(tier, device, size_bytes, stores * tokens)


def _nodes(role: RoleConfig) -> int:
    """As `spec.Node` counts them."""
    return math.ceil(role.parallelism.ranks / role.parallelism.ranks_per_node(role.gpu.gpus_per_node))


def _machines(role: RoleConfig) -> int:
    return _nodes(role) * role.parallelism.nodes_per_rank(role.gpu.gpus_per_node)


def _tier(cache: RoleCache, rules: DiskRules, disk: Disk, capacity_bytes: int, above: Tier | None) -> Tier:
    role = cache.role
    scenario, asked, log, store = role.scenario, role.scenario.disk, role.log, store_of(role.scenario)
    # The connector is the same with or without its DRAM.
    shipped = store and store.default_tier(scenario.host.scope or store.default_scope, 0, Link(math.inf))
    title = f"{BACKENDS[scenario.host.backend].title}'s disk tier"
    # A disk that its engine never cleans can be cleaned from outside, by the files' ages.
    evicts = bool(rules.evictions) or not scenario.settings.keys().isdisjoint(_EVICTION_KEYS)
    if evicts and not rules.evictions:
        key = next(key for key in _EVICTION_KEYS if key in scenario.settings)
        log.warn(key, f"{title} does not evict as it ships, so this stands for a cleaner that you set up")
    own = rules.evictions or ("lru",)
    link = Link(math.inf)
    if store and not disk.staged:
        link = above.link if above else host_link(role, store)
    if disk.scope == "cluster" and not (above and above.remote):
        link = Link(min(link.bytes_per_s, role.gpu.network_bandwidth), link.latency_s)
    tier = Tier(
        scope=rules.scope or disk.scope,
        capacity_bytes=capacity_bytes,
        link=link,
        chunk_tokens=chunk_tokens(cache, shipped) if shipped else 0,
        high_watermark=log.fill("disk.high_watermark", asked.high_watermark, rules.high_watermark),
        eviction_ratio=log.fill("disk.eviction_ratio", asked.eviction_ratio, rules.eviction_ratio),
        tail_first=bool(shipped and shipped.tail_first),
        appends_head_first=bool(shipped and shipped.appends_head_first),
        stores_output=not shipped
        or log.fill("host.stores_output", scenario.host.stores_output, role.engine.stores_output),
        remote=disk.scope == "cluster",
        write_renews=rules.write_renews,
        evicts=evicts,
        eviction=level_eviction(scenario, log, "disk", title, own) if evicts else Eviction(),
        disk=disk,
    )
    check_eviction(scenario, "disk", tier)
    return tier
