"""Record the cases of a folder on vLLM's scheduler, on a CPU. Only the model runner and the clock are ours.

PYTHONPATH=UNZIPPED_WHEEL python -m experiments.real_engines.record_vllm CASES_DIR

LMCache's cases also need its wheel on that path.
"""

import os
import sys
import traceback
from collections import Counter, deque
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from experiments.real_engines.connectors import BLOCK_BYTES, Connector, Offloading
from experiments.real_engines.lmcache_connectors import InProcess, Server
from experiments.real_engines.recording import Recording, recordings
from experiments.real_engines.recording import Request as Sent

_CONNECTORS = {"offloading": Offloading, "lmcache": InProcess, "lmcache-server": Server}
_NO_GRAMMAR = SimpleNamespace(
    should_advance=lambda *_, **__: False,
    accept_tokens=lambda *_, **__: True,
    validate_tokens=lambda _, tokens: tokens,
    trim_spec_tokens=lambda _, tokens: tokens,
)


class _Featureless(SimpleNamespace):
    """A configuration in which whatever is not given is off."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def _pool(case: Recording) -> Any:
    import torch
    from vllm.v1 import kv_cache_interface as interface
    from vllm.v1.core import single_type_kv_cache_manager as managers

    block, blocks, window = case.count("block_size"), case.count("gpu_blocks"), case.count("window")
    attention = {
        "block_size": block,
        "num_kv_heads": 1,
        "head_size": BLOCK_BYTES // 4 // block,
        "dtype": torch.float16,
    }
    state = {"block_size": block, "shapes": ((BLOCK_BYTES // 4,),), "dtypes": (torch.float32,)}
    drafts = {"num_speculative_blocks": case.count("draft_tokens")}
    if has_layers := hasattr(interface, "KVCacheGroup"):  # from 0.35
        spec = interface.AttentionSpec(**attention)
        kinds = (
            managers.FullAttentionManager.layer_config(spec),
            managers.SlidingWindowManager.layer_config(spec, sliding_window=max(1, window)),
            managers.MambaManager.layer_config(
                interface.MambaSpec(**state), enable_prefix_caching=True, **drafts
            ),
        )
    else:
        kinds = (
            interface.FullAttentionSpec(**attention),
            interface.SlidingWindowSpec(**attention, sliding_window=max(1, window)),
            interface.MambaSpec(**state, **drafts, mamba_cache_mode="align"),
        )
    layers = [kinds[0], *[kinds[1]] * case.count("window_groups"), *[kinds[2]] * case.count("state_groups")]
    named = {f"layer{number}": layer for number, layer in enumerate(layers)}
    groups = [
        interface.KVCacheGroup.from_layers({name: layer})
        if has_layers
        else interface.KVCacheGroupSpec([name], layer)
        for name, layer in named.items()
    ]
    memory = interface.KVCacheTensor(BLOCK_BYTES * blocks, list(named), 0, BLOCK_BYTES)
    retention = None if case.cells.get("retention") == "dense" else case.count("retention")
    return interface.KVCacheConfig(blocks, [memory], groups, prefix_cache_retention_interval=retention)


def _config(case: Recording, connector: Connector) -> Any:
    from vllm import config as configs

    limit, drafts = case.count("max_model_len"), case.count("draft_tokens")
    config = configs.VllmConfig(device_config=configs.DeviceConfig("cpu"))
    config.model_config = _Featureless(
        model="model",
        max_model_len=limit,
        runner_type="generate",
        get_total_num_kv_heads=lambda: 1,
        get_num_layers=lambda _: 1,
    )
    config.scheduler_config = configs.SchedulerConfig(
        max_model_len=limit,
        is_encoder_decoder=False,
        max_num_batched_tokens=case.count("chunk"),
        max_num_seqs=case.count("max_num_seqs"),
        async_scheduling=bool(case.count("async_scheduling")),
        disable_hybrid_kv_cache_manager=isinstance(connector, InProcess),
    )
    config.cache_config = configs.CacheConfig(block_size=case.count("block_size"), enable_prefix_caching=True)
    config.cache_config.prefix_match_unit = case.count("match_unit") or None
    config.parallel_config.decode_context_parallel_size = case.count("dcp") or 1
    config.cache_config.num_gpu_blocks = case.count("gpu_blocks")
    if case.count("state_groups") and hasattr(config.cache_config, "mamba_cache_mode"):
        config.cache_config.mamba_cache_mode = "align"
    if transfer := connector.transfer_config():
        config.kv_transfer_config = configs.KVTransferConfig(kv_role="kv_both", **transfer)
    if drafts:  # its own constructor would load a model
        config.speculative_config = object.__new__(configs.SpeculativeConfig)
        config.speculative_config.__dict__.update(method="eagle", num_speculative_tokens=drafts)
        if "num_hash_lookahead_tokens" in config.__dataclass_fields__:  # set before there was a drafter
            config.num_hash_lookahead_tokens = 1
    return config


class _Engine:
    def __init__(self, case: Recording, connector: Connector) -> None:
        from vllm.utils.hashing import sha256
        from vllm.v1.core import kv_cache_utils
        from vllm.v1.core.sched.async_scheduler import AsyncScheduler
        from vllm.v1.core.sched.scheduler import Scheduler

        config, pool = _config(case, connector), _pool(case)
        block, hash_block = kv_cache_utils.resolve_kv_cache_block_sizes(pool, config)
        kv_cache_utils.init_none_hash(sha256)
        lookahead = [config.num_hash_lookahead_tokens] if hasattr(config, "num_hash_lookahead_tokens") else []
        self.hasher = kv_cache_utils.get_request_block_hasher(hash_block, sha256, *lookahead)
        self.scheduler = (AsyncScheduler if case.count("async_scheduling") else Scheduler)(
            config,
            pool,
            _NO_GRAMMAR,
            block,
            hash_block,
            mm_registry=SimpleNamespace(supports_multimodal_inputs=lambda _: False),
        )
        connector.attach(self.scheduler)
        self.case, self.connector = case, connector
        self.planned = deque[tuple[Any, list[list[int]], float]]()
        self.due_ms: float | None = None  # when it next ends a step or plans one; None while it is idle
        self.is_running = self.is_idle = False
        self.ahead = 0  # the planned steps that wait for the next plan
        self.live: dict[str, tuple[Any, Any]] = {}
        self.decoding: set[str] = set()
        self.carry: dict[str, float] = {}

    def receive(self, sent: Sent) -> None:
        from vllm.sampling_params import SamplingParams
        from vllm.v1.request import Request

        sampling = SamplingParams(max_tokens=sent.output, ignore_eos=True)
        request = Request(str(sent.number), sent.prompt, sampling, None, block_hasher=self.hasher)
        self.live[request.request_id] = request, request.prefill_stats
        self.scheduler.add_request(request)
        if self.due_ms is None:
            self.due_ms = self.case.now_ms

    def plan(self) -> tuple[Any, list[list[int]], float]:
        """The next step, the tokens that it will sample, and how long it will take."""
        step = self.scheduler.schedule()
        self.decoding -= step.preempted_req_ids or set()
        sampled, work = [], Counter[bool]()
        for name, tokens in step.num_scheduled_tokens.items():
            request, decodes = self.live[name][0], name in self.decoding
            work[decodes] += 1 if decodes else tokens
            count = int(not request.is_prefill_chunk)
            if decodes and tokens > 1:
                whole, self.carry[name] = divmod(
                    self.carry.get(name, 0) + self.case.number("acceptance_length"), 1
                )
                count = min(int(whole), tokens)
            if count:
                self.decoding.add(name)
            sampled.append([self.case.requests[int(name)].reply_token] * count)
        return step, sampled, self.case.step_ms(work[False], work[True]) if sampled else 0.0

    def finish(self, step: Any, sampled: list[list[int]]) -> None:
        from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

        names = list(step.num_scheduled_tokens)
        places = {name: at for at, name in enumerate(names)}
        older = {"req_id_to_index": places} if "req_id_to_index" in ModelRunnerOutput.__annotations__ else {}
        output = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, **older)
        output.kv_connector_output = self.connector.end(self.scheduler, step)
        self.scheduler.update_from_output(step, output)
        if self.case.count("draft_tokens") and not self.case.count("async_scheduling"):
            drafts = [tokens[:1] * self.case.count("draft_tokens") for tokens in sampled]
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))
        for name in names:
            (request, hits), record = self.live[name], self.case.requests[int(name)]
            if request.num_output_tokens and record.first_token_ms is None:
                record.first_token_ms = self.case.now_ms
                record.hits = hits.num_local_cached_tokens, hits.num_external_cached_tokens
                if self.case.count("disk_blocks"):
                    record.hits += (self.connector.disk_hit_tokens(name, record.hits[0], sum(record.hits)),)
            if request.is_finished() and record.finish_ms is None:
                record.finish_ms, record.preemptions = self.case.now_ms, request.num_preemptions

    def act(self) -> None:
        """End the step that is running, or else plan one. Asynchronous scheduling plans it a step ahead."""
        if self.is_running:
            self.finish(*self.planned.popleft()[:2])
        else:
            step, sampled, duration_ms = self.plan()
            self.planned.append((step, sampled, duration_ms))
            changes = self.connector.start(self.scheduler, step) or step.preempted_req_ids
            self.is_idle = not changes and not any(each[1] for each in self.planned)
            self.ahead = self.case.count("async_scheduling") if sampled else 0
        self.is_running = len(self.planned) > self.ahead
        if self.is_running:
            self.due_ms = self.case.now_ms + self.planned[0][2]
        elif self.is_idle:
            self.due_ms = None


def record(case: Recording) -> None:
    """Requests go to the engines in turn. At one instant, steps end before others are planned."""
    kind = _CONNECTORS.get(case.cells.get("offload") or "", Connector)
    with TemporaryDirectory() as disk, closing(kind(case, Path(disk))) as connector:
        engines = [_Engine(case, connector) for _ in range(case.count("workers") or 1)]
        while not case.is_done:
            for sent in case.arrivals():
                engines[sent.number % len(engines)].receive(sent)
            due = [
                (each.due_ms, not each.is_running, at)
                for at, each in enumerate(engines)
                if each.due_ms is not None
            ]
            if not due or (case.unsent and case.unsent[0].sent_ms < min(due)[0]):
                case.idle()
                continue
            case.now_ms, _, at = min(due)
            connector.advance()
            if not (case.unsent and case.unsent[0].sent_ms <= case.now_ms):
                engines[at].act()
    case.write()
    print(case.path)


if __name__ == "__main__":
    os.environ.update(
        DO_NOT_TRACK="1",
        LMCACHE_TRACK_USAGE="false",
        LMCACHE_LOG_LEVEL="ERROR",
        VLLM_NO_USAGE_STATS="1",
        HF_HUB_OFFLINE="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_USE_V2_MODEL_RUNNER="0",
    )
    import vllm

    failed = False
    for each in recordings(Path(sys.argv[1]), "vllm", vllm.__version__):
        if not each.path.exists():
            try:
                record(each)
            except Exception:  # the engines fail on some settings, and the other cases still count
                traceback.print_exc()
                failed = True
    sys.exit(failed)
