"""Which scenario key each setting of a measured row becomes. `ROLE` is [serving], or [prefill] under P/D."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kvsim.scenario.keys import PARSERS


class Rule(NamedTuple):
    key: str  # `ROLES` stands for the decode role as well
    values: Mapping[str, Any] = {}  # those that the scenario spells differently


LAYOUT_COLUMNS = {
    "workers": Rule("ROLE.workers"),
    "tp": Rule("ROLE.tp"),
    "dp": Rule("ROLE.dp"),
    "pp": Rule("ROLE.pp"),
    "dcp": Rule("ROLE.dcp"),
    "decode_workers": Rule("decode.workers"),
    "decode_tp": Rule("decode.tp"),
    "decode_dp": Rule("decode.dp"),
    "decode_pp": Rule("decode.pp"),
}
FIXED_LENGTH_COLUMNS = {
    "input_tokens": Rule("workload.fixed.input_tokens"),
    "output_tokens": Rule("workload.fixed.output_tokens"),
    "length_ratio": Rule("workload.fixed.length_ratio"),
    "prefix_tokens": Rule("workload.fixed.prefix_tokens"),
    "prefix_groups": Rule("workload.fixed.prefix_groups"),
    "prompts": Rule("workload.fixed.requests"),
}
COLUMNS = {
    "kv_dtype": Rule("ROLES.kv_dtype"),
    "pacing": Rule("workload.pacing"),
    "warmup": Rule("workload.warmup"),
    "duration_s": Rule("workload.duration"),
    "ep": Rule("ROLE.ep"),
    "memory_fraction": Rule("ROLE.memory_fraction"),
    "max_running_per_rank": Rule("ROLE.max_running"),
    "chunk_tokens_per_rank": Rule("ROLE.chunk_tokens"),
    "long_prefill_threshold": Rule("ROLE.long_prefill_threshold"),
    "prefill_interval": Rule("ROLE.prefill_interval"),
    "block_size": Rule("ROLES.block_size"),
    "match_unit": Rule("ROLES.match_unit"),
    "retention_interval": Rule("ROLES.retention_interval"),
    "window_ratio": Rule("ROLE.window_ratio"),
    "decode_memory_fraction": Rule("decode.memory_fraction"),
    "decode_max_running_per_rank": Rule("decode.max_running"),
    "host_backend": Rule("host.backend"),
    "host_policy": Rule("host.policy"),
    "draft_tokens": Rule("speculation.draft_tokens"),
    "acceptance_length": Rule("speculation.acceptance_length"),
}
_ENGRAM = {"gpu-shared-by-all-prefill-ranks": "gpu-shared"}
_STATE_DTYPES = {"bfloat16": "bf16", "float32": "fp32"}
# In this order, so that a named layout wins over the kernel's own.
OTHER = {
    "attention_backend": Rule(
        "ROLES.kv_layout",
        {"trtllm": "plain", "flashinfer": "plain", "flashmla": "packed", "flashmla_mega": "fp4"},
    ),
    "kv_layout": Rule("ROLES.kv_layout", {"v4": "packed", "v41": "fp4", "v41_new": "fp4"}),
    "api_server_count": Rule("timing.front_end_processes"),
    "async_scheduling": Rule("ROLE.async_scheduling"),
    "capacity_scheduler_policy": Rule("ROLE.capacity_policy"),
    "decode_balance": Rule("router.decode_policy"),
    "decode_choice": Rule("router.decode_policy"),
    "decode_engram": Rule("decode.engram", _ENGRAM),
    "decode_prefix_caching": Rule("decode.prefix_caching"),
    "decode_store_lookup": Rule("host.decode_lookup"),
    "decode_swa_prefix_tails": Rule("decode.window_tails"),
    "decoder_swa_bounded_replay": Rule("ROLE.decoder_replay"),
    "disable_eagle_block_drop": Rule("switches.drop_last_block", {"true": False, "false": True}),
    "enable_block_reuse": Rule("ROLE.prefix_caching"),
    "enable_chunked_prefill": Rule("ROLE.chunked_prefill"),
    "enable_partial_reuse": Rule("ROLE.partial_reuse"),
    "encoder_swa_bounded_replay": Rule("ROLE.encoder_replay"),
    "engram": Rule("ROLE.engram", _ENGRAM),
    "ep": Rule("ROLE.ep"),
    "front_end": Rule("timing.front_end"),
    "indexer_kv_dtype": Rule("ROLES.index_dtype"),
    "lmcache_chunk_tokens": Rule("host.chunk_tokens"),
    "logged_block_tokens": Rule("ROLES.block_size"),
    "mamba_full_memory_ratio": Rule("ROLE.state_ratio"),
    "mamba_ssm_cache_dtype": Rule("ROLES.state_dtype", _STATE_DTYPES),
    "mamba_ssm_dtype": Rule("ROLES.state_dtype", _STATE_DTYPES),
    "mamba_track_interval": Rule("ROLE.state_track_interval"),
    "max_mamba_cache_size": Rule("ROLE.state_slots"),
    "max_model_len": Rule("max_context_tokens"),
    "max_seq_len": Rule("max_context_tokens"),
    "max_total_tokens": Rule("ROLES.max_pool_tokens"),
    "mooncake_eviction_ratio": Rule("host.eviction_ratio"),
    "mooncake_eviction_watermark": Rule("host.high_watermark"),
    "prefix_caching": Rule("ROLE.prefix_caching"),
    "prefill_context_parallel": Rule("ROLE.prefill_cp"),
    "prefill_delayer": Rule("ROLE.prefill_delayer"),
    "prefill_delayer_low_watermark": Rule("ROLE.delayer_low_watermark"),
    "reserve_cudagraph_memory": Rule("ROLES.reserve_graph_memory"),
    "router_dp_aware": Rule("router.dp_aware"),
    "router_kv_events": Rule("router.kv_events"),
    "schedule_policy": Rule("ROLE.queue"),
    "session_affinity_s": Rule("router.affinity"),
    "swa_prefix_tails": Rule("ROLE.window_tails"),
    "tokenizer_worker_num": Rule("timing.front_end_processes"),
    "tokenizer_workers": Rule("timing.front_end_processes"),
}
TRANSLATED = (
    "decode_pool_tokens",
    "kv_cache_memory_gib",
    "num_gpu_blocks",
    "prefill_pool_tokens",
    "router_temperature",
)  # by rules of their own
# Keys that change no prediction, with the reason. Where values are named, only those are known not to.
IRRELEVANT: dict[str, tuple[str, tuple[str, ...]]] = {
    "host_budget_gb": ("an allowance, not an allocation; only the audit reads it", ()),
    "lmcache_eviction": ("the order that kvsim models", ("lru",)),
    "lmcache_read_ttl_s": ("the timeout of a read lock, not a lifetime of cached data", ()),
    "max_num_seqs": ("sizes buffers; max_running_per_rank is the limit", ()),
    "max_prefill_tokens": ("a second cap on the chunk", ()),
    "session_affinity": ("neither mode moves a session unless busy thresholds are set", ("soft", "hard")),
    "transfer": ("each moves the same bytes after the prefill", ("nixl", "nixl-push", "mooncake")),
}

_OPEN_SECTIONS = ("serving", "prefill", "decode", "host", "router", "transfer", "speculation", "switches")


def is_scenario_key(key: str) -> bool:
    """Those that a row may set by their own names. None of them opens a file."""
    return key in PARSERS and key.partition(".")[0] in _OPEN_SECTIONS
