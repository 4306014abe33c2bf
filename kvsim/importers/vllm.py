"""vLLM's flags and variables, as the settings of one role."""

import re

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import Model
from kvsim.config.values import parse_retention
from kvsim.engines.versions import VERSIONS
from kvsim.importers.launch import Server
from kvsim.importers.options import parse_count, parse_kv_dtype, parse_word
from kvsim.importers.translation import Translation, Unmodelled
from kvsim.util.fields import parse_boolean
from kvsim.util.units import parse_whole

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


def translate_vllm(server: Server, role: str, model: Model, gpu: Gpu, out: Translation) -> None:
    flags = server.flags
    out.put(f"{role}.workers", server.workers)
    out.put(f"{role}.tp", 1)
    out.copy(flags, role, _SAME_MEANING)
    for key, name in _SWITCHES.items():
        out.put(f"{role}.{key}", flags.switch(name))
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
        f"{role}.retention_interval", server.variable("VLLM_PREFIX_CACHE_RETENTION_INTERVAL", parse_retention)
    )
    out.copy(flags, role, {"retention_interval": "prefix-cache-retention-interval"})
    _memory(server, role, out)
    _cache_format(server, role, model, gpu, out)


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
    out.check(attention, {"hisparse_config": Unmodelled("HiSparse", is_fatal=True)})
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
        out.guess("engine_version", VERSIONS["vllm"][0], "later versions lack use_fp4_indexer_cache")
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
        return "mxfp8" if model.family == "deepseek-v4.1" and gpu.family == "blackwell" else "packed"
    return "plain" if "flashinfer" in kernel else None
