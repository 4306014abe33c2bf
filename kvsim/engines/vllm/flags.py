"""vLLM's launch command, flags, variables and log. flags.txt has the flags of 0.19, 0.27 and 0.35."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import Model
from kvsim.config.values import parse_retention
from kvsim.engines.arguments import (
    Options,
    Refused,
    Server,
    Translation,
    Unmodelled,
    parse_count,
    parse_kv_dtype,
    parse_word,
)
from kvsim.engines.flags import (
    LORA,
    NO_GENERATION,
    NO_GRAPHS,
    QUEUE_CAP,
    REDUNDANT_EXPERTS,
    REPLAYED_STATES,
    WEIGHTS_IN_DRAM,
    EngineFlags,
    Stores,
    choose_draft,
)
from kvsim.engines.role import version_number
from kvsim.util.errors import InputError
from kvsim.util.fields import parse_boolean
from kvsim.util.units import GIB, parse_number, parse_whole

_SHORT_FLAGS = {
    "q": "quantization",
    "n": "nnodes",
    "r": "node-rank",
    "ep": "enable-expert-parallel",
    "sc": "speculative-config",
    "ac": "attention-config",
    "asc": "api-server-count",
    "cc": "compilation-config",
    "dpl": "data-parallel-size-local",
    "dpr": "data-parallel-start-rank",
    "dpa": "data-parallel-address",
    "dpp": "data-parallel-rpc-port",
}
_SAME_MEANING = {
    "tp": "tensor-parallel-size tp",
    "dp": "data-parallel-size dp",
    "dcp": "decode-context-parallel-size dcp",
    "pp": "pipeline-parallel-size pp",
    "prefill_cp": "prefill-context-parallel-size pcp",
    "memory_fraction": "gpu-memory-utilization device-memory-utilization",
    "long_prefill_threshold": "long-prefill-token-threshold",
    "prefill_interval": "prefill-schedule-interval",
    "block_size": "block-size",
    "match_unit": "prefix-match-unit",
}
_SWITCHES = {
    "prefix_caching": "enable-prefix-caching",
    "async_scheduling": "async-scheduling",
    "encoder_replay": "swa-bounded-replay",
}
_BACKENDS = {
    "SimpleCPUOffloadConnector": "simple-cpu",
    "OffloadingConnector": "offloading",
    "MooncakeStoreConnector": "mooncake",
    "LMCacheConnectorV1": "lmcache",
    "LMCacheConnectorV1Dynamic": "lmcache",
    "LMCacheMPConnector": "lmcache",
}
_TRANSFER_CONNECTORS = re.compile(r"Nixl\w*Connector|MooncakeConnector|MoRIIOConnector|P2pNcclConnector")
_SIMPLE_CPU_DEFAULT_BYTES = 8 * GIB
_LAST_WITH_FP4_INDEXER_FLAG = "0.27"

_LOAD_CAP = Unmodelled("a cap on loads from the tier")
_UNMODELLED = {
    "cache-aware-admission-window": Refused("admission by the cache's contents"),
    "connector": Refused("a tier named this way (use kv-transfer-config)", harmless="nixl null"),
    "cpu-offload-gb": WEIGHTS_IN_DRAM,
    "diffusion-config": NO_GENERATION,
    "enable-dbo": Unmodelled("dual-batch overlap"),
    "enable-elastic-ep": Refused("elastic expert parallelism"),
    "enable-eplb": Unmodelled("balancing the experts' load"),
    "enable-lora": LORA,
    "hf-config-path": Refused("a config apart from the checkpoint (give it to --model)"),
    "kv-cache-dtype-skip-layers": Refused("a KV type that differs by layer"),
    "long-prefill-token-threshold-adaptive": Unmodelled("a threshold that adapts"),
    "max-async-kv-loads-per-step": _LOAD_CAP,
    "max-num-inflight-kv-loads": _LOAD_CAP,
    "max-num-partial-prefills": Unmodelled("another number of partial prefills", harmless="1"),
    "max-num-queued-reqs": QUEUE_CAP,
    "max-num-queued-tokens": QUEUE_CAP,
    "mm-encoder-only": NO_GENERATION,
    "mm-ipc-gpu-memory-gb": Refused("GPU memory for images"),
    "no-scheduler-reserve-full-isl": Refused("admitting a prompt that does not fit whole"),
    "num-redundant-experts": REDUNDANT_EXPERTS,
    "pp-microbatch-min-tokens": Unmodelled("another size of a pipeline's micro-batches", harmless="4096"),
    "offload-group-size": WEIGHTS_IN_DRAM,
    "quantization-config": Refused("a weight format by layer"),
    "runner": NO_GENERATION,
    "scheduler-cls": Unmodelled(
        "another scheduler", harmless="vllm.v1.core.sched.async_scheduler.AsyncScheduler"
    ),
    "scheduling-policy": Unmodelled("scheduling by priority", harmless="fcfs"),
    "watermark": Refused("a share of blocks that is kept free"),
}
_UNMODELLED_WITH_WINDOWS = {
    "disable-sliding-window": Refused("attention without its window"),
}
_UNMODELLED_WITH_CACHED_STATES = {
    "enable-mamba-shared-prefix-checkpoint": Refused("this way of keeping states"),
    "mamba-block-size": Refused("a block size of its own for states"),
    "mamba-cache-mode": Refused("this way of keeping states", harmless="align"),
}


def renderer_threads(version: str | None) -> int:
    """The prompts that one API server tokenizes at once, by default. No version means the newest."""
    return 1 if version and version_number(version) < (0, 35) else 4


class VllmFlags(EngineFlags):
    command = (
        r"vllm serve|vllm\.entrypoints\.[\w.]*api_server|dynamo\.vllm"
        r"|vllm-openai[\w-]*([:@]\S+)?( serve)?(?= (?!(\S*/)?(vllm|python[\d.]*|bash|sh|env|lmcache) |-m |serve )\S)"
    )
    names_file = Path(__file__).with_suffix(".txt")
    short_flags = _SHORT_FLAGS
    negation = "no-"
    balancing_policy = "vllm-internal"

    unmodelled = _UNMODELLED
    unmodelled_variables: ClassVar = {
        "VLLM_PP_LAYER_PARTITION": Unmodelled("another split of the layers over the stages")
    }
    unmodelled_in_decode: ClassVar = {"enforce-eager": NO_GRAPHS}
    unmodelled_with_windows = _UNMODELLED_WITH_WINDOWS
    unmodelled_with_states: ClassVar = {"use-replayssm": REPLAYED_STATES}
    unmodelled_with_cached_states = _UNMODELLED_WITH_CACHED_STATES

    log_patterns: ClassVar = {
        "gib": rb"Available KV cache memory: (\d{1,6}(?:\.\d{1,9})?) GiB",
        "tokens": rb" KV cache size: (\d[\d,]{0,15}) tokens",
        "version": rb"LLM engine \(v(?!0\.1\.dev)(\d{1,4}\.\d{1,4})",
        "tp": rb" tensor_parallel_size=(\d{1,4})",
    }
    pool_log_line = "`Available KV cache memory` or `KV cache size`"

    def read_role(self, server: Server, role: str, model: Model, gpu: Gpu, out: Translation) -> None:
        flags = server.flags
        out.put(f"{role}.workers", server.workers)
        out.put(f"{role}.tp", 1)
        out.copy(flags, role, _SAME_MEANING)
        for key, name in _SWITCHES.items():
            out.put(f"{role}.{key}", flags.switch(name))
        if model.encoder_parameters:
            out.put(f"{role}.language_model_only", flags.switch("language-model-only"))
        if any(layers.window_tokens for layers in model.attention):
            out.put(f"{role}.whole_windows", flags.switch("disable-hybrid-kv-cache-manager"))
        if flags.switch("enable-expert-parallel"):
            out.put(f"{role}.ep", out.settings.get(f"{role}.tp", 1) * out.settings.get(f"{role}.dp", 1))
        out.put(f"{role}.max_running", flags.take("max-num-seqs", parse_count))
        out.put(f"{role}.max_running", flags.take("max-num-active-seqs", parse_count))
        out.put(f"{role}.chunk_tokens", flags.take("max-num-batched-tokens", _parse_scaled))
        out.put(f"{role}.chunk_tokens", flags.take("max-num-scheduled-tokens", _parse_scaled))
        if str(flags.peek("max-model-len")) not in ("-1", "auto"):
            out.put("max_context_tokens", flags.take("max-model-len", _parse_scaled))
        if flags.switch("enable-chunked-prefill") is False and f"{role}.chunk_tokens" not in out.settings:
            longest = out.settings.get("max_context_tokens", model.context_tokens)
            out.guess(f"{role}.chunk_tokens", longest, "without chunks, a step holds the longest prompt")
        out.put(
            f"{role}.retention_interval",
            server.variable("VLLM_PREFIX_CACHE_RETENTION_INTERVAL", parse_retention),
        )
        out.copy(flags, role, {"retention_interval": "prefix-cache-retention-interval"})
        _memory(server, role, out)
        _cache_format(server, role, model, gpu, out)
        out.check(flags.table("eplb-config"), {"num_redundant_experts": REDUNDANT_EXPERTS})

    def read_tier(self, server: Server, role: str, rank_gpus: int, stores: Stores, tier: Translation) -> None:
        flags = server.flags
        connectors = list(_connectors(flags.table("kv-transfer-config")))
        for _, extra in connectors:
            stores.check_connector(extra)
        if role == "serving" and any(name not in _BACKENDS for name, _ in connectors):
            tier.warn(
                "a P/D connector is set, but no worker is marked as prefill or decode (kv_role kv_producer or"
                " kv_consumer), so each is taken to do both"
            )
        offloaders = [(name, extra) for name, extra in connectors if name in _BACKENDS]
        if offloaders[1:]:
            raise InputError(
                f"{' beside '.join(_BACKENDS[name] for name, _ in offloaders)} is not modelled; keep one tier"
            )
        backend, extra = (_BACKENDS[offloaders[0][0]], offloaders[0][1]) if offloaders else (None, Options())
        rank_bytes = extra.take("cpu_bytes_to_use", parse_whole)
        if size_gib := flags.take("kv-offloading-size", parse_number):
            is_simple = server.variable("VLLM_USE_SIMPLE_KV_OFFLOAD", parse_boolean)
            is_native = flags.take("kv-offloading-backend", default="native") == "native"
            backend = "lmcache" if not is_native else "simple-cpu" if is_simple else "offloading"
            rank_bytes = round(size_gib * GIB)
            if not is_native:
                tier.warn("kv-offloading-size: has no effect under LMCache, whose server sets the size")
        tier.put("host.backend", backend)
        if backend == "simple-cpu":
            shared_bytes = (rank_bytes or _SIMPLE_CPU_DEFAULT_BYTES) // rank_gpus
            tier.put("host.size_per_rank", extra.take("cpu_bytes_to_use_per_rank", parse_whole, shared_bytes))
            tier.put("host.policy", "lazy" if extra.switch("lazy_offload") else "eager")
        elif backend == "offloading":
            stores.read_offloading(extra, rank_bytes)
        elif backend == "mooncake":
            tier.put("host.decode_lookup", extra.switch("enable_lookup") is not False)
            stores.read_mooncake(extra)
            is_selective = server.variable("VLLM_MOONCAKE_STORE_SELECTIVE_LEASE", parse_boolean)
            tier.put("switches.mooncake_selective_lease", is_selective or None)
        if offloaders and offloaders[0][0].startswith("LMCacheConnectorV1"):
            stores.read_lmcache_in_process(extra)
        elif backend == "lmcache":
            stores.read_lmcache_server()

    def read_drafting(self, server: Server, model: Model, out: Translation) -> None:
        config = server.flags.table("speculative-config")
        short = {"method": "spec-method", "model": "spec-model", "num_speculative_tokens": "spec-tokens"}
        if not config and not (
            config := Options({k: server.flags.take(v) for k, v in short.items()}, "spec-tokens")
        ):
            return
        drafter = config.take("model", default="")
        named = re.search(r"eagle3|eagle|dspark|dflash", drafter.lower())
        method = config.take("method", default=named[0] if named else "draft_model" if drafter else "mtp")
        traits = f"{drafter} {config.take('draft_sample_method', default='greedy')}"
        choose_draft("mtp" if method.endswith("mtp") else method, traits, model, out)
        if "num_speculative_tokens" not in config:
            raise InputError(f"{config.place}: add num_speculative_tokens")
        out.copy(
            config,
            "speculation",
            {
                "draft_tokens": "num_speculative_tokens",
                "acceptance_length": "synthetic_acceptance_length",
            },
        )
        config.take("rejection_sample_method")
        out.put("speculation.adaptive_verification", config.switch("enable_adaptive_verification") or None)
        if config.switch("disable_eagle_block_drop"):
            out.put("switches.drop_last_block", False)
        out.check(
            config, {"num_speculative_tokens_per_batch_size": Unmodelled("a draft length by batch size")}
        )

    def read_front_end(self, server: Server, out: Translation) -> None:
        if server.variable("VLLM_USE_RUST_FRONTEND", parse_boolean):
            out.put("timing.front_end", "rust")
            return
        servers, threads = (
            server.flags.take(name, parse_count) for name in ("api-server-count", "renderer-num-workers")
        )
        if servers or threads:
            servers = servers or out.settings.get("serving.dp") or out.settings.get("prefill.dp", 1)
            threads = threads or renderer_threads(out.settings.get("engine_version"))
            out.put("timing.front_end_processes", min(servers * threads, 256))

    def publishes_events(self, server: Server) -> bool:
        return bool(server.flags.table("kv-events-config").switch("enable_kv_cache_events"))

    def logged_pool(self, figures: Mapping[str, str]) -> str | None:
        """For hybrid models the logged tokens are not the capacity, so the bytes are the better figure."""
        return f"{figures['gib']}GiB" if "gib" in figures else super().logged_pool(figures)

    def read_log(self, figures: Mapping[str, str], role: str, out: Translation) -> None:
        out.put("engine_version", figures.get("version"))
        if (
            out.settings.get(f"{role}.pp", 1) > 1
        ):  # the bytes are of one stage, which need not be the tightest
            out.put(f"{role}.kv_pool", super().logged_pool(figures))


def _parse_scaled(value: object) -> int:
    """vLLM reads 8k as 8,000 and 8K as 8,192."""
    if scaled := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kmgtKMGT])", parse_word(value)):
        base = 1024 if scaled[2].isupper() else 1000
        return round(float(scaled[1]) * base ** ("kmgt".index(scaled[2].lower()) + 1))
    return parse_whole(value, least=1)


def _memory(server: Server, role: str, out: Translation) -> None:
    flags = server.flags
    if size_bytes := flags.take("kv-cache-memory-bytes kv-cache-memory", _parse_scaled):
        out.put(f"{role}.kv_pool", f"{size_bytes} B")
    if blocks := flags.take("num-gpu-blocks-override", parse_count):
        out.put(f"{role}.kv_pool", f"{blocks} blocks")
    out.put(
        f"{role}.reserve_graph_memory",
        server.variable("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", parse_boolean),
    )
    if flags.switch("enforce-eager"):
        out.put(f"{role}.reserve_graph_memory", False)
    is_fixed = flags.switch("enable-extensible-kv-cache") is False or "LMCacheMP" in str(
        flags.peek("kv-transfer-config")
    )
    if is_fixed and out.settings.keys().isdisjoint((f"{role}.memory_fraction", f"{role}.kv_pool")):
        out.guess(f"{role}.memory_fraction", 0.92, "the default where the pool cannot grow")
    if engram := flags.table("engram-config"):
        on_gpus = "gpu-shared" if engram.take("peer_group_size", parse_whole) else "gpu"
        out.put(f"{role}.engram", on_gpus if engram.switch("cpu_offload") is False else "host")
        out.check(engram, {"disk_offload": Unmodelled("reading Engram tables from disk")})


def _cache_format(server: Server, role: str, model: Model, gpu: Gpu, out: Translation) -> None:
    flags, attention = server.flags, server.flags.table("attention-config")
    out.check(attention, {"hisparse_config": Refused("HiSparse")})
    out.put(f"{role}.kv_dtype", flags.take("kv-cache-dtype", parse_kv_dtype))
    for name in ("mamba-cache-dtype", "mamba-ssm-cache-dtype"):
        if flags.peek(name) != "auto":
            out.copy(flags, role, {"state_dtype": name})
    if not model.has_sparse_latent:
        return
    if attention.peek("indexer_kv_dtype") != "auto":
        out.copy(attention, role, {"index_dtype": "indexer_kv_dtype"})
    if (has_fp4_keys := attention.switch("use_fp4_indexer_cache")) is not None:
        out.put(f"{role}.index_dtype", "fp4" if has_fp4_keys else "fp8")
        out.guess("engine_version", _LAST_WITH_FP4_INDEXER_FLAG, "later versions lack use_fp4_indexer_cache")
    kernel = (
        flags.take("attention-backend")
        or attention.take("backend")
        or server.variable("VLLM_ATTENTION_BACKEND")
    )
    out.put(f"{role}.kv_layout", _kernel_layout((kernel or "").lower(), model, gpu))


def _kernel_layout(kernel: str, model: Model, gpu: Gpu) -> str | None:
    if "mega" in kernel:
        return "fp4"
    if "flashmla" in kernel:
        return "mxfp8" if "mxfp8" in model.traits.kv_layouts and gpu.family == "blackwell" else "packed"
    return "plain" if "flashinfer" in kernel else None


def _connectors(config: Options) -> Iterator[tuple[str, Options]]:
    """Each with its extra config."""
    name, extra = config.take("kv_connector"), config.table("kv_connector_extra_config")
    if name == "MultiConnector":
        for inner in extra.tables("connectors"):
            yield from _connectors(inner)
    elif name in _BACKENDS or (name and _TRANSFER_CONNECTORS.fullmatch(name)):
        config.take("kv_role")
        yield name, extra
    elif name:
        raise InputError(f"{config.place}: {name} is not modelled; kvsim has {', '.join(_BACKENDS)}")
