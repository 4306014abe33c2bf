"""The workers' side of vLLM's KV connectors. A copy moves no bytes, and ends with the step that starts it."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from experiments.real_engines.recording import Recording

BLOCK_BYTES = 4096  # the host tiers round a block up to a page of memory


def wait_until(is_done: Callable[[], Any]) -> None:
    """For threads that do real disk I/O, which takes no time on the recording's clock."""
    deadline = time.monotonic() + 30
    while not is_done():
        if time.monotonic() > deadline:
            raise TimeoutError("a disk operation has not ended")
        time.sleep(0.0002)


class Connector:
    """None at all. One instance serves all the engines of a case, and `disk` is an empty folder."""

    def __init__(self, case: Recording, disk: Path) -> None:
        self.case, self.disk = case, disk

    def transfer_config(self) -> dict[str, Any] | None:
        return None

    def attach(self, scheduler: Any) -> None:
        """Once for each engine, after its scheduler is built."""

    def advance(self) -> None:
        """The case's clock has moved."""

    def start(self, scheduler: Any, step: Any) -> bool:
        """Begin the copies of a planned step. Returns whether it has any to end."""
        return False

    def end(self, scheduler: Any, step: Any) -> Any:
        """What the workers report with the step's output."""

    def disk_hit_tokens(self, request_id: str, start: int, end: int) -> int:
        """Those of a request's loaded tokens, [start, end), that came from the disk."""
        return 0

    def close(self) -> None:
        pass


class Offloading(Connector):
    def transfer_config(self) -> dict[str, Any]:
        case = self.case
        extra: dict[str, Any] = {"cpu_bytes_to_use": BLOCK_BYTES * case.count("cpu_blocks")}
        if chunk := case.count("store_chunk"):
            extra["block_size"] = chunk
        if policy := case.cells.get("eviction"):
            extra["eviction_policy"] = policy
        if threshold := case.count("store_threshold"):
            extra["store_threshold"] = threshold
        if case.count("disk_blocks"):  # it has no size and never evicts, so a case gives one that holds all
            tier = {"type": "fs", "root_dir": str(self.disk), "n_read_threads": 1, "n_write_threads": 1}
            extra |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [tier]}
        return {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}

    def attach(self, scheduler: Any) -> None:
        if not self.case.count("disk_blocks"):
            return
        from vllm.v1.metrics.cache_hit_source import CacheHitSource

        side = scheduler.connector.connector_scheduler
        look_up, allocated = side.get_num_new_matched_tokens, side.update_state_after_alloc
        self.manager, self.from_disk = side.manager, dict[str, int]()

        def look_up_and_wait(*arguments: Any, **named: Any) -> Any:
            for _ in range(200):
                hit = look_up(*arguments, **named)
                if hit[0] is not None or not self._end_disk_work():
                    return hit
            raise RuntimeError("the chunks of one disk hit keep evicting each other from DRAM")

        def note_sources(request: Any, blocks: Any, tokens: int) -> None:
            allocated(request, blocks, tokens)
            sources = side.get_external_cache_hit_sources(request, tokens)
            self.from_disk.setdefault(request.request_id, sources.get(CacheHitSource.DISK, 0))

        side.get_num_new_matched_tokens, side.update_state_after_alloc = look_up_and_wait, note_sources

    def _end_disk_work(self) -> bool:
        """Returns whether there was any."""
        manager, (tier,) = self.manager, self.manager.secondary_tiers
        lookups = tier._lookup_manager
        had_work = bool(lookups._lookup_batch or manager._pending_load_submissions or manager._jobs)

        def are_answered() -> bool:
            lookups.flush()
            return all(state.result is not None for state in lookups._lookup_state.values())

        wait_until(are_answered)
        manager._flush_pending_promotions()
        tier.drain_jobs()
        manager._process_finished_jobs()
        return had_work

    def advance(self) -> None:
        if self.case.count("disk_blocks"):
            with self.manager.lock:
                self._end_disk_work()

    def start(self, scheduler: Any, step: Any) -> bool:
        jobs = step.kv_connector_metadata
        return bool(jobs.load_jobs or jobs.store_jobs)

    def end(self, scheduler: Any, step: Any) -> Any:
        from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
        from vllm.v1.outputs import KVConnectorOutput

        jobs = step.kv_connector_metadata
        return KVConnectorOutput(
            finished_recving=[job.req_id for job in jobs.load_jobs.values()],
            kv_connector_worker_meta=OffloadingWorkerMetadata(
                dict.fromkeys([*jobs.load_jobs, *jobs.store_jobs], 1)
            ),
        )

    def disk_hit_tokens(self, request_id: str, start: int, end: int) -> int:
        return self.from_disk[request_id]

    def close(self) -> None:
        if self.case.count("disk_blocks"):
            self.manager.shutdown()
