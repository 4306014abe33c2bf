"""Pool, queue and link use over time, in a fixed number of samples whose interval doubles as needed."""

from kvsim_kernels.jit import Record, Table, kernel
from kvsim_kernels.sim.engines import Engines, host_usage, usage


class Sample(Record):
    """Use is the mean over the ranks that prefill. Bytes are totals so far, over all GPUs."""

    time_ps: int
    kv_usage: float
    host_usage: float
    store_usage: float
    running: int
    waiting: int
    host_read_bytes: int
    host_written_bytes: int
    store_read_bytes: int
    store_written_bytes: int
    transferred_bytes: int


class Sampler(Record):
    due_ps: int
    interval_ps: int
    count: int


class Timeline(Engines):
    sampler: Sampler
    samples: Table[Sample]  # an even number
    window_totals: Table[Sample]  # at the start of the measured window, and at the end of the run


@kernel
def measure(s: Timeline, sample: Sample, time_ps: int) -> None:
    sample.time_ps = time_ps
    sample.kv_usage = sample.host_usage = sample.store_usage = 0.0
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
    for store_id in range(1, len(s.stores)):
        store = s.stores[store_id]
        sample.store_usage += store.used_bytes / store.capacity_bytes / (len(s.stores) - 1)
    sample.store_read_bytes, sample.store_written_bytes = s.run.store_read_bytes, s.run.store_written_bytes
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
