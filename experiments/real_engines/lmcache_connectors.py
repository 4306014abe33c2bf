"""LMCache's two connectors, each with its real storage code. Plain calls replace the sockets between its processes."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from experiments.real_engines.connectors import BLOCK_BYTES, Connector, wait_until
from experiments.real_engines.recording import Recording

_MODEL = "model"
_TICK_MS = 1000


class _LmCache(Connector):
    def __init__(self, case: Recording, disk: Path) -> None:
        super().__init__(case, disk)
        self.chunk = case.count("store_chunk")
        self.token_bytes = BLOCK_BYTES // case.count("block_size")
        self.from_disk: dict[str, list[int]] = {}  # the chunks of each request, by number

    def disk_hit_tokens(self, request_id: str, start: int, end: int) -> int:
        starts = (number * self.chunk for number in self.from_disk.get(request_id, ()))
        return sum(max(0, min(end, first + self.chunk) - max(start, first)) for first in starts)


class InProcess(_LmCache):
    """`LMCacheConnectorV1`. The same class of adapter plays the scheduler's part and the worker's."""

    def __init__(self, case: Recording, disk: Path) -> None:
        import torch
        from lmcache.inprocess.integration.vllm import vllm_v1_adapter as adapter
        from lmcache.inprocess.v1.cache_engine import LMCacheEngine
        from lmcache.inprocess.v1.config import LMCacheEngineConfig
        from lmcache.inprocess.v1.gpu_connector.mock_gpu_connector import MockGPUConnector
        from lmcache.inprocess.v1.lookup_client.lmcache_lookup_client import LMCacheLookupClient
        from lmcache.inprocess.v1.metadata import LMCacheMetadata
        from lmcache.inprocess.v1.token_database import ChunkedTokenDatabase

        super().__init__(case, disk)
        has_disk = bool(case.count("disk_blocks"))
        config = LMCacheEngineConfig.from_defaults(
            chunk_size=self.chunk,
            max_local_cpu_size=BLOCK_BYTES * case.count("cpu_blocks") / 2**30,
            cache_policy=(case.cells.get("eviction") or "lru").upper(),
            local_disk=str(disk) if has_disk else None,
            max_local_disk_size=BLOCK_BYTES * case.count("disk_blocks") / 2**30,
            extra_config={"disk_io_threads": 1},
        )
        shape = (1, 2, self.chunk, 1, self.token_bytes // 4)
        metadata = LMCacheMetadata(_MODEL, 1, 1, 0, 0, torch.float16, shape, chunk_size=self.chunk)
        hashes = ChunkedTokenDatabase(config, metadata)
        self.engine = LMCacheEngine(config, metadata, hashes, MockGPUConnector(shape), None, None)
        self.engine.post_init()
        if has_disk:
            self._write_at_once(self.engine.storage_manager.storage_backends["LocalDiskBackend"])
        transport = SimpleNamespace(world_size=1, send_and_recv_all=self._look_up)
        services = SimpleNamespace(
            lmcache_engine=self.engine,
            lmcache_engine_metadata=None,
            lookup_client=LMCacheLookupClient(config, metadata, transport),
            start_services=lambda: None,
            post_init=lambda: None,
        )
        self.patch = patch.multiple(
            adapter,
            lmcache_get_or_create_config=lambda: config,
            LMCacheManager=lambda *_, **__: services,
            get_pp_group=lambda: SimpleNamespace(is_last_rank=True),
        )
        self.patch.start()

    @staticmethod
    def _write_at_once(disk: Any) -> None:
        submit = disk.submit_put_task

        def write(key: Any, *arguments: Any, **named: Any) -> None:
            submit(key, *arguments, **named)
            wait_until(lambda: not disk.exists_in_put_tasks(key))

        disk.submit_put_task = write

    def _look_up(self, message: list[Any]) -> list[bytes]:
        hashes, sizes, request_id, _ = message
        tokens = self.engine.lookup(hashes=hashes, offsets=sizes, lookup_id=request_id, pin=True)
        on_disk = len(self.engine.lookup_pins.get(request_id, {}).get("LocalDiskBackend", ()))
        self.from_disk[request_id] = list(range(tokens // self.chunk - on_disk, tokens // self.chunk))
        return [tokens.to_bytes(4, "big")]

    def transfer_config(self) -> dict[str, Any]:
        return {
            "kv_connector": "LMCacheConnectorV1Dynamic",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_connector_v1",
        }

    def attach(self, scheduler: Any) -> None:
        import torch
        from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

        own = scheduler.connector
        self.worker = type(own)(scheduler.vllm_config, KVConnectorRole.WORKER, scheduler.kv_cache_config)
        self.worker.register_kv_caches({"layer0": torch.zeros(1)})

    def start(self, scheduler: Any, step: Any) -> bool:
        self.worker.bind_connector_metadata(step.kv_connector_metadata)
        self.worker.start_load_kv(SimpleNamespace(attn_metadata=True))
        self.worker.wait_for_save()
        if self.worker.get_block_ids_with_load_errors():
            raise RuntimeError("a load found no room in DRAM")
        return False

    def close(self) -> None:
        self.patch.stop()
        self.engine.close()


class Server(_LmCache):
    """`LMCacheMPConnector`, with one `lmcache server` for all engines. Its eviction thread runs on the case's clock."""

    def __init__(self, case: Recording, disk: Path) -> None:
        import torch
        from lmcache.integration.vllm import vllm_multi_process_adapter as adapter
        from lmcache.v1.distributed.api import MemoryLayoutDesc
        from lmcache.v1.distributed.storage_controllers import eviction_controller
        from lmcache.v1.multiprocess.engine_context import MPCacheServerContext
        from lmcache.v1.multiprocess.modules.lookup import LookupModule

        super().__init__(case, disk)
        self.patches = [
            patch.object(adapter.RequestClientFactory, "create", lambda *_, **__: self._client()),
            patch.object(adapter.LMCacheMPSchedulerAdapter, "_ensure_heartbeat_started", lambda _: None),
            patch.multiple(eviction_controller.EvictionController, start=lambda _: None, stop=lambda _: None),
            patch.object(eviction_controller, "time", SimpleNamespace(sleep=lambda _: None, monotonic=float)),
        ]
        for each in self.patches:
            each.start()
        self.context = MPCacheServerContext(self._storage_config(), chunk_size=self.chunk)
        self.storage, self.lookups = self.context.storage_manager, LookupModule(self.context)
        self.layout = MemoryLayoutDesc([torch.Size([self.chunk * self.token_bytes])], [torch.uint8])
        self.context.layout_desc_registry.register(_MODEL, 1, self.layout)
        self.next_tick_ms = _TICK_MS
        self.writes: dict[int, list[dict[Any, Any]]] = {}  # by step, as are the reads
        self.reads: dict[int, dict[str, list[Any]]] = {}

    def _storage_config(self) -> Any:
        from lmcache.v1.distributed import config
        from lmcache.v1.distributed.l2_adapters.fs_l2_adapter import FSL2AdapterConfig

        case = self.case
        memory = config.L1MemoryManagerConfig(BLOCK_BYTES * case.count("cpu_blocks"), False, shm_name="")
        limits = {"trigger_watermark": "high_watermark", "eviction_ratio": "eviction_ratio"}
        eviction = config.EvictionConfig(
            (case.cells.get("eviction") or "lru").upper(),
            **{name: case.number(column) for name, column in limits.items() if case.number(column)},
        )
        # Its `fs` adapter has no size and never evicts, so a case gives one that holds all.
        disks = [FSL2AdapterConfig.from_dict({"base_path": str(self.disk)})] * bool(case.count("disk_blocks"))
        return config.StorageManagerConfig(
            config.L1ManagerConfig(memory), eviction, config.L2AdaptersConfig(disks)
        )

    def _client(self) -> Any:
        from lmcache.v1.multiprocess.futures import MessagingFuture

        def answered(call: Any) -> Any:
            def send(*arguments: Any) -> Any:
                future = MessagingFuture()
                future.set_result(call(*arguments))
                return future

            return send

        calls = {
            "get_chunk_size": lambda: self.chunk,
            "negotiate_chunk_size": self.context.negotiate_chunk_size,
            "lookup": self.lookups.lookup,
            "query_prefetch_status": self._lookup_result,
            "free_lookup_locks": self.lookups.free_lookup_locks,
            "end_session": self.lookups.end_session,
            "report_block_allocation": lambda *_: None,
        }
        return SimpleNamespace(**{name: answered(call) for name, call in calls.items()})

    def _lookup_result(self, request_id: str) -> int:
        job = self.lookups._prefetch_jobs[request_id]
        self.storage.wait_prefetch_status(job.handle, 30)
        result = self.storage._prefetch_controller._completed_results.get(job.handle.prefetch_request_id)
        cells = result.l2_hit_cells[0].get_indices_list() if result else []
        self.from_disk[request_id] = [job.start_chunk + cell for cell in cells]
        return int(self.lookups.query_prefetch_status(request_id))

    def transfer_config(self) -> dict[str, Any]:
        return {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        }

    def advance(self) -> None:
        while self.next_tick_ms <= self.case.now_ms:
            self.next_tick_ms += _TICK_MS
            (evictor,) = self.storage._eviction_controllers
            evictor._stop_flag = SimpleNamespace(is_set=iter([False, True]).__next__)
            evictor.eviction_loop()

    def start(self, scheduler: Any, step: Any) -> bool:
        writes, reads = self.writes.setdefault(id(step), []), self.reads.setdefault(id(step), {})
        for each in step.kv_connector_metadata.requests:
            key = scheduler.connector.scheduler_adapter._create_key(
                each.op.token_bytes, each.op.start, each.op.end, each.request_id
            )
            (keys,) = self.context.resolve_obj_keys(replace(key, worker_id=0), [0])
            if each.direction == "STORE":
                writes.append(self.storage.reserve_write(keys, self.layout))
            elif self.storage.unsafe_read(keys)[0] == keys:
                reads[each.request_id] = keys
            else:
                raise RuntimeError(f"the chunks that request {each.request_id} found are gone")
        return bool(writes or reads or step.finished_req_ids)

    def end(self, scheduler: Any, step: Any) -> Any:
        from lmcache.v1.distributed.storage_manager import l1_owners_of
        from vllm.v1.outputs import KVConnectorOutput

        reads = self.reads.pop(id(step))
        for keys in reads.values():
            self.storage.finish_read_prefetched(keys)
        for written in self.writes.pop(id(step)):
            self.storage.finish_write(list(written), l1_owners_of(written))
            if self.case.count("disk_blocks"):
                self._wait_for_disk(list(written))
        return KVConnectorOutput(finished_sending=sorted(step.finished_req_ids), finished_recving=list(reads))

    def _wait_for_disk(self, keys: list[Any]) -> None:
        ((_, disk),), (dram,) = self.storage.l2_adapters(), self.storage.l1_managers()
        (writer,) = self.storage._store_controllers.values()
        wait_until(lambda: all(disk._key_to_path(key).exists() for key in keys))
        wait_until(lambda: not (writer._listener.pending_count() or writer._status_in_flight_count))
        wait_until(lambda: all(map(dram.is_key_evictable, keys)))

    def close(self) -> None:
        self.context.close()
        for each in self.patches:
            each.stop()
