"""TensorRT-LLM's launch commands, its YAML of options, its variables and its log.

`trtllm-serve` and Dynamo's worker take a few options as flags, and all of them from a YAML file. Here the flags are
written into that YAML. flags.txt has the names of both.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import Model
from kvsim.engines.arguments import (
    Options,
    Refused,
    Server,
    Translation,
    Unmodelled,
    as_list,
    dashed,
    parse_count,
    parse_kv_dtype,
    parse_map,
    parse_word,
)
from kvsim.engines.flags import LORA, EngineFlags, Stores, choose_draft
from kvsim.engines.role import version_number
from kvsim.util.errors import InputError
from kvsim.util.fields import choice, fold, located, parse_boolean, suggest
from kvsim.util.units import parse_number, parse_whole

_CACHE = "kv_cache_config"
# The flags that have another name in the YAML, folded.
_IN_YAML = {
    "tpsize": "tensor_parallel_size",
    "ppsize": "pipeline_parallel_size",
    "cpsize": "context_parallel_size",
    "epsize": "moe_expert_parallel_size",
    "expertparallelsize": "moe_expert_parallel_size",
    "kvcachefreegpumemoryfraction": f"{_CACHE}.free_gpu_memory_fraction",
    "freegpumemoryfraction": f"{_CACHE}.free_gpu_memory_fraction",
    "kvcachedtype": f"{_CACHE}.dtype",
    "kvblocksize": f"{_CACHE}.tokens_per_block",
}
_FILE_FLAGS = ("config", "extrallmapioptions", "extraengineargs")
_OVERRULED = "(overruled)"  # no option can have this name
_SAME_MEANING = {
    "pp": "pipeline_parallel_size",
    "chunk_tokens": "max_num_tokens",
    "chunked_prefill": "enable_chunked_prefill",
    "batch_wait_steps": "batch_wait_timeout_iters",
    "batch_wait_ratio": "batch_wait_max_tokens_ratio",
}
_SAME_MEANING_IN_CACHE = {
    "memory_fraction": "free_gpu_memory_fraction",
    "max_pool_tokens": "max_tokens",
    "block_size": "tokens_per_block",
    "prefix_caching": "enable_block_reuse",
    "partial_reuse": "enable_partial_reuse",
}
_OF_THE_CACHE = (*_SAME_MEANING_IN_CACHE.values(), "host_cache_size")
_ROLES = {"context": "prefill", "ctx": "prefill", "generation": "decode", "gen": "decode"}
_NOT_OF_THE_ENGINE = ("served-model-name", "endpoint", "namespace")
_DEFAULT_PRIORITY = 35
_V2_FROM = (1, 3)
_V2_FAMILIES = ("gpt-oss", "llama", "gemma")  # beside DeepSeek-V4 and recurrent models
_LASTING_AFFINITY_S = 86_400.0

_UNMODELLED = {
    "backend": Unmodelled("a backend other than PyTorch", harmless="pytorch"),
    "batch_wait_timeout_ms": Unmodelled("waiting for more arrivals before a step"),
    "connector": Refused("a KV connector such as KVBM", harmless="null"),
    "context_parallel_size": Refused("context parallelism", harmless="1"),
    "disable_overlap_scheduler": Unmodelled("the cost of planning each step after the one before"),
    "dwdp_config": Refused("fetching weights from other workers"),
    "enable_lora": LORA,
    "kv_connector_config": Refused("a KV connector such as KVBM"),
    "lora_config": LORA,
    "max_beam_width": Refused("beam search", harmless="1"),
    "model_kwargs": Refused("a change to the model's config (give --model a config.json that has it)"),
}
_UNMODELLED_IN_TABLES = {
    _CACHE: {
        "attention_dp_events_gather_period_ms": Unmodelled("a delay of the cache's events"),
        "cross_kv_cache_fraction": Refused("cross attention"),
        "disk_cache_size": Refused("TensorRT-LLM's disk tier"),
        "max_util_for_resume": Unmodelled("a limit on resuming paused requests"),
        "pool_ratio": Unmodelled("a fixed split of the memory among context, windows and states"),
        "sink_token_length": Refused("keeping sink tokens"),
        "use_uvm": Refused("a pool in unified memory"),
    },
    "attention_dp_config": {"enable_balance": Unmodelled("DP ranks waiting to prefill together")},
    "moe_config": {"load_balancer": Unmodelled("balancing the experts' load, with any redundant experts,")},
    "scheduler_config": {
        "context_chunking_policy": Unmodelled(
            "sharing a step among prompts", harmless="first_come_first_served"
        ),
        "dynamic_batch_config": Unmodelled("tuning the batch size while it runs"),
        "waiting_queue_policy": Unmodelled("another order of the queue", harmless="fcfs"),
    },
    "sparse_attention_config": {
        "algorithm": Refused(
            "sparse attention that the model was not trained with", harmless="dsa deepseek_v4"
        )
    },
    "speculative_config": {
        "draft_len_schedule": Unmodelled("a draft length by batch size"),
        "max_concurrency": Unmodelled("drafting only in small batches"),
        "use_relaxed_acceptance_for_thinking": Unmodelled("relaxed acceptance"),
    },
}


class TrtLlmFlags(EngineFlags):
    command = r"trtllm-serve(?! disaggregated)( serve)?|dynamo\.trtllm|tensorrt_llm\.commands\.serve(?! disaggregated)"
    names_file = Path(__file__).with_suffix(".txt")
    balancing_policy = "least-loaded"
    events_flag = "--publish-events-and-metrics"

    unmodelled = _UNMODELLED

    log_patterns: ClassVar = {"tokens": rb" for max tokens in paged KV cache \((\d{1,15})\)"}
    pool_log_line = "`max tokens in paged KV cache`"

    def full_name(self, flag: str) -> str:
        """No flag can be shortened."""
        return flag

    def is_config(self, document: Mapping[str, Any]) -> bool:
        own = (
            _CACHE,
            "cuda_graph_config",
            "enable_attention_dp",
            "max_num_tokens",
            "moe_config",
            "moe_expert_parallel_size",
        )
        return any(name in Options(document) for name in own)

    def with_config(self, flags: dict[str, Any], read: Callable[[str], Mapping[str, Any]]) -> dict[str, Any]:
        """The file overrules the flags, and Dynamo's `--override-engine-args` the file."""
        options: dict[str, Any] = {}
        files, last = [], []
        for name, value in flags.items():
            if fold(name) in _FILE_FLAGS:
                with located(f"--{name}"):
                    files.append(read(parse_word(value)))
            elif fold(name) == "overrideengineargs":
                with located(f"--{name}"):
                    last.append(parse_map(value))
            else:
                table, _, member = _IN_YAML.get(fold(name), name).partition(".")
                options = _merged(options, {table: {member: value} if member else value}, [])
        overruled: list[str] = []
        for file in files:
            options = _merged(options, file, overruled)
        for changes in last:
            options = _merged(options, changes, [])
        return options | ({_OVERRULED: overruled} if overruled else {})

    def role_of(self, flags: Options) -> str | None:
        return _ROLES.get(flags.take("server_role", default="").lower())

    def read_role(self, server: Server, role: str, model: Model, gpu: Gpu, out: Translation) -> None:
        flags, cache = server.flags, server.flags.table(_CACHE)
        for name in flags.take(_OVERRULED, as_list, []):
            out.warn(
                f"{name}: a flag and the YAML disagree; the YAML counts here, and some releases take the flag"
            )
        for environment in server.environments:
            for name in sorted(self.names):
                if (
                    f"DYN_TRTLLM_{name}" in environment
                    and name not in flags
                    and name not in _NOT_OF_THE_ENGINE
                ):
                    variable = f"DYN_TRTLLM_{name}".upper().replace("-", "_")
                    out.warn(f"{variable}: is not read; if it matters, give it as a flag or in the YAML")
        gpus = flags.take("tensor_parallel_size", parse_count, 1)
        has_dp = flags.switch("enable_attention_dp")
        expert_gpus = gpus // (flags.take("moe_tensor_parallel_size", _parse_share) or gpus)
        out.put(f"{role}.workers", server.workers)
        out.put(f"{role}.tp", 1 if has_dp else gpus)
        out.put(f"{role}.dp", gpus if has_dp else 1)
        if (ep := flags.take("moe_expert_parallel_size", _parse_share) or expert_gpus) > 1:
            out.put(f"{role}.ep", ep)
        out.put(f"{role}.max_running", flags.take("max_batch_size", parse_count))
        out.put("max_context_tokens", flags.take("max_seq_len", parse_count))
        if role != "decode":
            out.put(f"{role}.chunked_prefill", False)
        out.copy(flags, role, _SAME_MEANING)
        out.copy(flags.table("scheduler_config"), role, {"capacity_policy": "capacity_scheduler_policy"})
        out.copy(cache, role, _SAME_MEANING_IN_CACHE)
        out.put(
            f"{role}.kv_dtype",
            cache.take("dtype", parse_kv_dtype, flags.take("kv_cache_dtype", parse_kv_dtype)),
        )
        if size_bytes := cache.take("max_gpu_total_bytes", parse_whole):
            out.guess(
                f"{role}.kv_pool", f"{size_bytes} B", "max_gpu_total_bytes; the fraction may allow less"
            )
        if str(cache.peek("mamba_ssm_cache_dtype")).lower() != "auto":
            out.copy(cache, role, {"state_dtype": "mamba_ssm_cache_dtype"})
        out.copy(flags.table("sparse_attention_config"), role, {"index_dtype": "indexer_k_dtype"})
        if cache.switch("copy_on_partial_reuse") is False:
            out.warn("copy_on_partial_reuse: taking the block itself is not modelled; it is copied")
        _read_checkpoints(cache, role, model, out)
        if has_dp and role != "decode":
            _read_rank_choice(flags.table("attention_dp_config"), out)
        elif has_dp and server.variable("DYN_ENGINE_CONV_AFFINITY", parse_boolean):
            if not flags.table("attention_dp_config").switch("kv_cache_routing_conversation_affinity"):
                out.guess(
                    "router.decode_policy", self.balancing_policy, "Dynamo leaves the rank to the engine"
                )
        for name, features in _UNMODELLED_IN_TABLES.items():
            out.check(flags.table(name), features)

    def read_tier(self, server: Server, role: str, rank_gpus: int, stores: Stores, tier: Translation) -> None:
        cache = server.flags.table(_CACHE)
        if not (size_bytes := cache.take("host_cache_size", parse_whole)):
            return
        if cache.switch("enable_block_reuse") is False:
            tier.warn(
                f"host_cache_size: without enable_block_reuse nothing is hit, so the {role} role's is left out"
            )
        elif cache.take("secondary_offload_min_priority", parse_whole, 0) > _DEFAULT_PRIORITY:
            tier.warn(
                f"secondary_offload_min_priority: blocks have priority {_DEFAULT_PRIORITY} unless a request says"
                " otherwise, so none is offloaded, and the host cache is left out"
            )
        else:
            tier.put("host.backend", "host-cache")
            tier.put("host.size_per_rank", size_bytes)

    def read_drafting(self, server: Server, model: Model, out: Translation) -> None:
        if not (config := server.flags.table("speculative_config")):
            return
        drafter = config.take("speculative_model speculative_model_dir", default="")
        if not (method := config.take("decoding_type")):
            raise InputError(f"{config.place}: add decoding_type, such as MTP")
        choose_draft(method, drafter, model, out)
        lengths = [config.take(name, parse_whole) for name in ("max_draft_len", "num_nextn_predict_layers")]
        if not (length := next(filter(None, lengths), int(method.lower() == "mtp"))):
            raise InputError(f"{config.place}: add max_draft_len")
        out.put("speculation.draft_tokens", length)
        # It counts the drafts alone, and 0 leaves it off.
        if accepted := server.variable("TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS", parse_number):
            out.put("speculation.acceptance_length", round(min(accepted, length) + 1, 6))

    def read_front_end(self, server: Server, out: Translation) -> None:
        out.copy(server.flags, "timing", {"front_end_processes": "num_serve_frontends"})

    def publishes_events(self, server: Server) -> bool:
        return bool(server.flags.switch("publish-events-and-metrics publish-kv-events"))

    def check_release(self, server: Server, role: str, out: Translation) -> None:
        """The cache manager, whose default depends on the release and the model. It reads what is left, too."""
        flags, cache, model = server.flags, server.flags.table(_CACHE), out.settings["model"]
        has_v2 = version_number(out.parsers["engine_version"](out.settings["engine_version"])) >= _V2_FROM
        is_usual = (
            model.traits.is_compressed or model.recurrent or model.name.lower().startswith(_V2_FAMILIES)
        )
        asked = cache.take("use_kv_cache_manager_v2", choice(("auto", "true", "false")), "auto")
        is_v2 = asked == "true" or (asked == "auto" and has_v2 and bool(is_usual))
        windows = cache.take("max_attention_window", lambda value: {*map(parse_count, as_list(value))}, set())
        own = {layers.window_tokens for layers in model.attention}
        if any(each < out.settings.get("max_context_tokens", model.context_tokens) for each in windows - own):
            raise InputError(
                f"{cache.place}.max_attention_window: a window of your own is not modelled; remove it"
            )
        is_whole = not (is_v2 or windows & own)
        if any(own) and not model.traits.is_compressed and role != "decode" and is_whole == has_v2:
            out.put(f"{role}.whole_windows", is_whole)
        reuses = role != "decode" and out.settings.get(f"{role}.prefix_caching", True)
        if is_v2 and reuses and "host_cache_size" not in cache:
            out.put("host.backend", "host-cache")
            out.guess(
                "host.ratio", 1.0, "the V2 cache manager's own host tier, if half of the free DRAM holds it"
            )
        for name in _OF_THE_CACHE:
            if name in flags:
                out.warn(f"{name}: belongs under {_CACHE}, and is left out")
        for table in (flags, cache):
            for place, name in table.unused():
                if place == table.place and dashed(name) not in self.names and not name.startswith("dyn"):
                    cure = suggest(dashed(name), self.names, "check whether it matters").replace("-", "_")
                    out.warn(
                        f"{table.place_of(name)}: kvsim does not know this option, and leaves it out; {cure}"
                    )


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any], overruled: list[str]) -> dict[str, Any]:
    """Adds to `overruled` the names whose values change."""
    merged, spellings = dict(base), {fold(name): name for name in base}
    for name, value in changes.items():
        old = merged.pop(spellings[fold(name)], None) if fold(name) in spellings else None
        if isinstance(old, Mapping) and isinstance(value, Mapping):
            value = _merged(old, value, overruled)
        elif None not in (old, value) and str(old).lower() != str(value).lower():
            overruled.append(name)
        merged[name] = old if value is None else value
    return merged


def _parse_share(value: object) -> int | None:
    """-1 leaves the number to the engine."""
    return None if parse_word(value) == "-1" else parse_count(value)


def _read_checkpoints(cache: Options, role: str, model: Model, out: Translation) -> None:
    """Which windows and states are kept for reuse."""
    reuse, states = cache.table("block_reuse_config"), cache.table("mamba_state_config")
    policies = choice(("all_reusable", "per_request", "per_conversation"))
    policy = reuse.take("policy", policies, cache.take("block_reuse_policy", policies))
    if policy in ("per_request", "per_conversation"):
        out.put(f"{role}.retention_interval", 0)
    if policy == "per_conversation" and (
        model.recurrent or any(each.window_tokens for each in model.attention)
    ):
        turns = reuse.take("max_num_turns", parse_count, 1)
        if model.recurrent:
            out.put("switches.retires_old_states", True)
        kept = "its last two states are kept" if model.recurrent else "its old windows leave by LRU"
        out.warn(f"max_num_turns: keeping a conversation's last {turns} turns is not modelled; {kept}")
    interval = states.take(
        "periodic_snapshot_interval", parse_whole, cache.take("mamba_state_cache_interval", parse_whole)
    )
    if interval and model.recurrent:
        out.put(f"{role}.retention_interval", interval)
        out.warn(
            "periodic_snapshot_interval: a state is kept only where a chunk ends, as chunks are not cut for it"
        )
    if states.take("additional_snapshot_offsets_from_start", as_list):
        out.warn(
            "additional_snapshot_offsets_from_start: states are kept where prompts fork, not at fixed places"
        )


def _read_rank_choice(config: Options, out: Translation) -> None:
    """The engine's own, among its DP ranks. A router's settings overrule these."""
    if config.switch("kv_cache_routing_conversation_affinity"):
        out.guess("router.affinity", _LASTING_AFFINITY_S, "the engine keeps a conversation on its rank")
    if config.switch("enable_kv_cache_aware_routing"):
        out.guess("router.policy", "kv-cost", "the engine weighs its ranks' caches against their loads")
