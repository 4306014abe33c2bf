"""Pool, queue and link use over time, in a fixed number of samples whose interval doubles as needed."""

from kvsim_kernels.jit import Record, Table, kernel
from kvsim_kernels.sim.engines import Engines, host_usage, usage
from kvsim_kernels.sim.links import LinkKind, unsent_bytes


class Sample(Record):
    """Use is the mean over the ranks that prefill. Bytes are those that have passed so far, over all GPUs.

    A kind of link is as busy as its busiest, since the run or else the measured window began.
    """

    time_ps: int
    kv_usage: float
    host_usage: float
    store_usage: float
    disk_usage: float
    running: int
    waiting: int
    host_read_bytes: int
    host_written_bytes: int
    store_read_bytes: int
    store_written_bytes: int
    disk_read_bytes: int
    disk_written_bytes: int
    disk_dropped_bytes: int
    transferred_bytes: int
    gpu_link_busy: float
    dram_busy: float
    network_busy: float
    disk_read_busy: float
    disk_write_busy: float


class Sampler(Record):
    due_ps: int
    interval_ps: int
    count: int


class Timeline(Engines):
    sampler: Sampler
    samples: Table[Sample]  # an even number
    window_totals: Table[Sample]  # at the start of the measured window, and at the end of the run


@kernel
def _measure_tiers(s: Timeline, sample: Sample, time_ps: int) -> None:
    sample.store_read_bytes, sample.store_written_bytes = s.run.store_read_bytes, s.run.store_written_bytes
    sample.disk_read_bytes, sample.disk_written_bytes = s.run.disk_read_bytes, s.run.disk_written_bytes
    sample.disk_dropped_bytes = s.run.disk_dropped_bytes
    store_usage = disk_usage = 0.0
    stores = disks = 0
    for tier_id in range(1, len(s.tiers)):
        tier, store = s.tiers[tier_id], s.stores[s.tiers[tier_id].store]
        if tier.is_disk:
            disk_usage, disks = disk_usage + store.used_bytes / store.capacity_bytes, disks + 1
        else:
            store_usage, stores = store_usage + store.used_bytes / store.capacity_bytes, stores + 1
            sample.store_read_bytes -= unsent_bytes(s, s.routes[tier.read_route], time_ps)
            sample.store_written_bytes -= unsent_bytes(s, s.routes[tier.write_route], time_ps)
    sample.store_usage, sample.disk_usage = store_usage / max(1, stores), disk_usage / max(1, disks)


@kernel
def _measure_links(s: Timeline, sample: Sample, time_ps: int) -> None:
    sample.gpu_link_busy = sample.dram_busy = sample.network_busy = 0.0
    sample.disk_read_busy = sample.disk_write_busy = 0.0
    for link_id in range(len(s.links)):
        link = s.links[link_id]
        queued_ps = max(0, link.free_ps - time_ps)
        # A P/D transfer that began before the window counts whole.
        busy = min(1.0, max(0, link.busy_ps - queued_ps) / max(1, time_ps - s.run.busy_since_ps))
        if link.kind == LinkKind.GPU_LINK:
            sample.gpu_link_busy = max(sample.gpu_link_busy, busy)
        elif link.kind == LinkKind.DRAM:
            sample.dram_busy = max(sample.dram_busy, busy)
        elif link.kind == LinkKind.NETWORK:
            sample.network_busy = max(sample.network_busy, busy)
        elif link.kind == LinkKind.DISK_READ:
            sample.disk_read_busy = max(sample.disk_read_busy, busy)
            sample.disk_read_bytes -= round(queued_ps / link.stored_byte_ps) if queued_ps > 0 else 0
        else:
            sample.disk_write_busy = max(sample.disk_write_busy, busy)
            sample.disk_written_bytes -= round(queued_ps / link.stored_byte_ps) if queued_ps > 0 else 0


@kernel
def measure(s: Timeline, sample: Sample, time_ps: int) -> None:
    sample.time_ps = time_ps
    sample.kv_usage = sample.host_usage = 0.0
    sample.running = sample.waiting = sample.host_read_bytes = sample.host_written_bytes = 0
    for rank_id in range(len(s.ranks)):
        rank = s.ranks[rank_id]
        role = s.roles[rank.role]
        if rank.role == 0:
            sample.kv_usage += usage(s, rank_id) / role.ranks
            sample.host_usage += host_usage(s, rank_id) / role.ranks
        sample.running += s.running[rank_id].count
        sample.waiting += s.waiting[rank_id].count + s.waiting_for_kv[rank_id].count
        sample.host_read_bytes += rank.host_read * role.gpus_per_rank
        sample.host_written_bytes += rank.host_written * role.gpus_per_rank
        sample.host_read_bytes -= unsent_bytes(s, s.routes[rank.host_read_route], time_ps)
        sample.host_written_bytes -= unsent_bytes(s, s.routes[rank.host_write_route], time_ps)
    _measure_tiers(s, sample, time_ps)
    _measure_links(s, sample, time_ps)
    sample.transferred_bytes = s.run.transferred_bytes


@kernel
def sample_until(s: Timeline, time_ps: int) -> bool:
    """Take the samples that are due. False if the table is full, and Python has to thin it first."""
    sampler = s.sampler
    while sampler.due_ps <= time_ps:
        if sampler.count == len(s.samples):
            return False
        measure(s, s.samples[sampler.count], sampler.due_ps)
        sampler.count += 1
        sampler.due_ps += sampler.interval_ps
    return True
