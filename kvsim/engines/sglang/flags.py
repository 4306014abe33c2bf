"""SGLang's launch command, flags, variables and log. flags.txt has the flags of 0.5.13 and 1.0."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from kvsim.catalog.gpu import Gpu, vendor_of
from kvsim.catalog.model import Model
from kvsim.engines.arguments import Refused, Server, Translation, Unmodelled, parse_count, parse_kv_dtype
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
from kvsim.util.errors import InputError
from kvsim.util.fields import choice, parse_boolean
from kvsim.util.units import parse_number, parse_whole

_SAME_MEANING = {
    "dcp": "dcp-size decode-context-parallel-size",
    "pp": "pp-size pipeline-parallel-size pp",
    "memory_fraction": "mem-fraction-static",
    "max_pool_tokens": "max-total-tokens",
    "prefill_interval": "prefill-decode-interval",
    "prefill_delayer": "enable-prefill-delayer",
    "delayer_low_watermark": "prefill-delayer-token-usage-low-watermark",
    "block_size": "page-size",
    "window_tails": "swa-prefix-tails",
    "window_ratio": "swa-full-tokens-ratio",
    "state_ratio": "mamba-full-memory-ratio",
    "state_track_interval": "mamba-track-interval",
    "state_dtype": "mamba-ssm-dtype",
    "encoder_replay": "enable-encoder-swa-bounded-replay",
    "layer_split": "enable-dsa-cache-layer-split",
}
_QUEUES = ("fcfs", "lpm", "shortest-prefill-first")
_STATE_STRATEGY = "mamba-radix-cache-strategy mamba-scheduler-strategy"
_LAYOUTS = {"v4": "packed", "v41": "fp4", "v41_new": "fp4"}
_DEFAULT_DRAFT_STEPS = 3

_OTHER_CACHE = Refused("another prefix cache")
_UNMODELLED = {
    "allow-auto-truncate": Unmodelled("cutting prompts to the context length"),
    "cpu-offload-gb": WEIGHTS_IN_DRAM,
    "disable-overlap-schedule": Unmodelled("the cost of scheduling between steps"),
    "disaggregation-decode-enable-offload-kvcache": Refused("offloading from decode workers"),
    "disaggregation-decode-radix-cache-prompt-only": Refused("a decode cache of prompts alone"),
    "dllm-algorithm": NO_GENERATION,
    "dwdp-size": Refused("weights spread over DP ranks", harmless="1"),
    "enable-deterministic-inference": Refused("deterministic inference, which may turn the cache off,"),
    "enable-double-sparsity": Refused("double sparsity"),
    "enable-dynamic-chunking": Unmodelled("chunks that shrink as the context grows"),
    "enable-flexkv": _OTHER_CACHE,
    "enable-hisparse": Refused("HiSparse"),
    "enable-kv-cache-sharding": Refused("KV pages sharded over GPUs"),
    "enable-lmcache": Refused("LMCache under SGLang"),
    "enable-lora": LORA,
    "enable-mixed-chunk": Unmodelled("decoding inside prefill batches"),
    "enable-paged-experts": WEIGHTS_IN_DRAM,
    "enable-pdmux": Refused("P/D multiplexing on one GPU"),
    "enable-priority-scheduling": Unmodelled("scheduling by priority"),
    "enable-session-radix-cache": _OTHER_CACHE,
    "enable-streaming-session": Refused("sessions that pin their KV"),
    "enable-two-batch-overlap": Unmodelled("two-batch overlap"),
    "enable-unified-cache-external-linker": _OTHER_CACHE,
    "enable-unified-memory": Refused("one pool for all kinds of layer"),
    "encoder-only": NO_GENERATION,
    "ep-num-redundant-experts": REDUNDANT_EXPERTS,
    "hicache-host-memory-fraction": Refused("a tier sized by the host's free memory (use hicache-size)"),
    "hicache-host-memory-mode": Refused("this use of host memory", harmless="cache buffer_only"),
    "is-embedding": NO_GENERATION,
    "kt-weight-path": WEIGHTS_IN_DRAM,
    "lora-paths": LORA,
    "max-queued-requests": QUEUE_CAP,
    "max-running-requests-cap": Unmodelled("a cap on the default running limit"),
    "moe-dp-size": Refused("copies of the experts", harmless="1"),
    "moe-data-parallel-size": Refused("copies of the experts", harmless="1"),
    "num-reserved-decode-tokens": Unmodelled("another reserve for outputs", harmless="512"),
    "offload-group-size": WEIGHTS_IN_DRAM,
    "pp-async-batch-depth": Unmodelled("more micro-batches than stages", harmless="0"),
    "pp-max-micro-batch-size": Unmodelled("a cap on a pipeline's micro-batches"),
    "prefill-delayer-max-delay-passes": Unmodelled("another bound on the delay", harmless="30"),
    "prefill-max-requests": Unmodelled("a cap on a prefill batch's requests"),
    "prefill-only-disable-kv-cache": NO_GENERATION,
    "radix-cache-backend": _OTHER_CACHE,
    "radix-eviction-policy": Refused("this eviction policy", harmless="lru lfu slru priority"),
    "radix-eviction-policy-config": Unmodelled("changing the eviction policy's parameters"),
    "retraction-policy": Unmodelled("another order of retraction", harmless="length"),
    "schedule-conservativeness": Unmodelled("another reserve for outputs", harmless="1 1.0"),
    "schedule-policy": Unmodelled("this queue order", harmless="fcfs lpm shortest-prefill-first"),
    "scheduler-recv-interval": Unmodelled("the wait of requests between two polls", harmless="1"),
    "speculative-draft-kv-cache-dtype": Unmodelled("a KV type of the drafter's own", harmless="auto"),
    "speculative-draft-window-size": Unmodelled("a window on the drafter's KV"),
    "strip-thinking-cache": Refused("leaving reasoning tokens out of the cache"),
}
_UNMODELLED_WITH_WINDOWS = {
    "hybrid-kvcache-ratio": Refused("this way of sizing the window pool"),
}
_UNMODELLED_WITH_CACHED_STATES = {
    "disable-mamba-decode-tracking": Refused("keeping no states while decoding"),
    "enable-int8-mamba-checkpoint": Refused("states kept in INT8"),
    "hybrid-cache-checkpoints-level": Refused("this way of keeping states", harmless="2 3"),
    "mamba-max-states-per-path": Refused("so high a cap on the states of a path", harmless="-1 1 2 3"),
    **dict.fromkeys(
        ("mamba-radix-cache-strategy", "mamba-scheduler-strategy"),
        Refused("this way of keeping states", harmless="auto extra_buffer extra_buffer_lazy"),
    ),
}
_UNMODELLED_VARIABLES = {
    "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": Unmodelled("another reserve for outputs", harmless="4096"),
    "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": Refused("a pool sized after the graphs are captured"),
    "SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW": Unmodelled("the early release of a prompt's window"),
    "SGLANG_OPT_USE_ONLINE_COMPRESS": Refused("the smaller state of online compression"),
    "SGLANG_PP_LAYER_PARTITION": Unmodelled("another split of the layers over the stages"),
}


class SglangFlags(EngineFlags):
    command = r"sglang serve|sglang(_router)?\.launch_server|dynamo\.sglang|sglang(?= --)"
    names_file = Path(__file__).with_suffix(".txt")

    unmodelled = _UNMODELLED
    unmodelled_variables = _UNMODELLED_VARIABLES
    unmodelled_in_decode: ClassVar = {"disable-cuda-graph": NO_GRAPHS}
    unmodelled_with_windows = _UNMODELLED_WITH_WINDOWS
    unmodelled_with_states: ClassVar = {"enable-linear-replayssm": REPLAYED_STATES}
    unmodelled_with_cached_states = _UNMODELLED_WITH_CACHED_STATES

    log_patterns: ClassVar = {
        "tokens": rb"max_total_num_tokens=(\d{1,12}), chunked",
        "tp": rb" tp_size=(\d{1,4})",
        "window": rb"swa(?:_layer_tokens=|=(?=\d+, c4))(\d{1,12})",
        "states": rb"max_mamba_cache_size: (\d{1,9})",
    }
    pool_log_line = "`max_total_num_tokens=`"

    def read_role(self, server: Server, role: str, model: Model, gpu: Gpu, out: Translation) -> None:
        flags = server.flags
        ranks = _layout(server, role, out)
        out.copy(flags, role, _SAME_MEANING)
        out.put("max_context_tokens", flags.take("context-length", parse_count))
        # These flags count for the whole worker, and a scenario's keys for one rank.
        shared = {"max_running": "max-running-requests", "state_slots": "max-mamba-cache-size"}
        if role != "decode":
            if str(flags.peek("chunked-prefill-size")) == "-1":
                place = flags.place_of("chunked-prefill-size")
                raise InputError(
                    f"{place}: prefill without chunks is not modelled; give a size, or remove it"
                )
            shared["chunk_tokens"] = "chunked-prefill-size"
        for key, name in shared.items():
            if total := flags.take(name, parse_count):
                out.put(f"{role}.{key}", max(total // ranks, 1))
        if str(flags.peek("radix-eviction-policy")).lower() in ("lfu", "slru", "priority"):
            out.copy(flags, role, {"eviction": "radix-eviction-policy"})
        if flags.peek("schedule-policy") in _QUEUES:
            out.copy(flags, role, {"queue": "schedule-policy"})
        if flags.switch("disable-radix-cache"):
            out.put(f"{role}.prefix_caching", False)
        elif role == "decode":
            out.put("decode.prefix_caching", flags.switch("disaggregation-decode-enable-radix-cache"))
        flags.take("disaggregation-mode")
        if model.encoder_parameters:
            out.put(f"{role}.language_model_only", flags.switch("language-model-only language-only"))
        if any(layers.window_tokens for layers in model.attention):
            out.put(f"{role}.whole_windows", flags.switch("disable-hybrid-swa-memory"))
        _windows_and_tables(server, role, out)
        _cache_format(server, role, out)
        if role != "decode" and not flags.switch("disable-radix-cache"):
            _kept_states(server, out)
        if flags.switch("enable-linear-replayssm-spec enable-gdn-replayssm-spec"):
            out.put(f"{role}.state_replay_tokens", flags.take("linear-replayssm-cache-len", parse_count, 16))
        if "extra_buffer_lazy" in map(flags.peek, _STATE_STRATEGY.split()):
            flags.take(_STATE_STRATEGY)
            out.put(f"{role}.lazy_state_buffer", True)
        if vendor_of(gpu.family) == "amd":
            _aiter(server, role, out)

    def read_tier(self, server: Server, role: str, rank_gpus: int, stores: Stores, tier: Translation) -> None:
        flags = server.flags
        if not flags.switch("enable-hierarchical-cache enable-hicache"):
            return
        storage = flags.take("hicache-storage-backend")
        has_store = storage == "mooncake"
        tier.put("host.backend", "mooncake" if has_store else "hicache")
        tier.copy(flags, "host", {"policy": "hicache-write-policy"})
        level = "host.local_" if has_store else "host."
        tier.put(f"{level}ratio", flags.take("hicache-ratio", parse_number))
        tier.put(f"{level}size_per_rank", round(flags.take("hicache-size", parse_number, 0) * 1e9) or None)
        if storage:
            stores.read_hicache_storage(storage)
        elif flags.peek("hicache-host-memory-mode") == "buffer_only":
            raise InputError("hicache-host-memory-mode: a mere buffer needs hicache-storage-backend; add one")

    def read_drafting(self, server: Server, model: Model, out: Translation) -> None:
        flags = server.flags
        if not (method := flags.take("speculative-algorithm speculative-algo", default="").lower()):
            return
        drafter = flags.take("speculative-draft-model-path speculative-draft-model", default="")
        is_own_head = method == "nextn" or (method == "eagle" and "eagle" not in drafter.lower())
        choose_draft("mtp" if is_own_head else method, drafter, model, out)
        steps = flags.take("speculative-num-steps", parse_whole)
        verified = flags.take("speculative-num-draft-tokens speculative-dflash-block-size", parse_count)
        drafted = flags.take("speculative-dspark-block-size", parse_count, verified and verified - 1)
        if flags.take("speculative-eagle-topk", parse_count, 1) > 1:
            out.warn("speculative-eagle-topk: tree drafting is not modelled; one chain is drafted")
            drafted = steps
        if drafted or steps:
            out.put("speculation.draft_tokens", drafted or steps)
        else:
            out.guess("speculation.draft_tokens", _DEFAULT_DRAFT_STEPS, "no flag gives the draft length")
        forced = server.variable(
            "SGLANG_SIMULATE_ACC_LEN", lambda length: str(length) != "-1" and parse_number(length)
        )
        out.put("speculation.acceptance_length", forced or None)

    def read_front_end(self, server: Server, out: Translation) -> None:
        out.copy(server.flags, "timing", {"front_end_processes": "tokenizer-worker-num"})

    def check_release(self, server: Server, role: str, out: Translation) -> None:
        """SGLang 1.0 raises the cap on a prefill batch to the chunk."""
        cap = server.flags.take("max-prefill-tokens", parse_count, 2**30)
        is_raised = not str(out.settings["engine_version"]).startswith("0.")
        if role != "decode" and not is_raised and cap < out.settings.get(f"{role}.chunk_tokens", 0):
            out.warn(
                "max-prefill-tokens: a cap on a prefill batch below the chunk is not modelled, and is left out"
            )

    def logged_tp(self, tp: int, dp: int) -> int:
        return tp * dp

    def read_log(self, figures: Mapping[str, str], role: str, out: Translation) -> None:
        if "states" in figures:
            out.put(f"{role}.state_slots", int(figures["states"]))
        tokens, window_tokens = int(figures["tokens"]), int(figures.get("window", 0))
        if tokens and window_tokens:
            # Rounded up, since the pool is rounded down to a page.
            out.put(f"{role}.window_ratio", math.ceil(window_tokens / tokens * 1e9) / 1e9)


def _layout(server: Server, role: str, out: Translation) -> int:
    """Gives a worker's DP ranks. `tp-size` counts its GPUs; without DP attention, `dp-size` copies it."""
    flags = server.flags
    gpus = flags.take("tp-size tensor-parallel-size tp", parse_count, 1)
    copies = flags.take("dp-size data-parallel-size dp", parse_count, 1)
    ranks = flags.take("attn-dp-size attention-data-parallel-size", parse_count, 1)
    if flags.switch("enable-dp-attention") and ranks == 1:
        copies, ranks = 1, copies
    if gpus % ranks:
        raise InputError(
            f"{flags.place_of('tp-size')}: {gpus} GPUs cannot form {ranks} DP ranks; use a multiple"
        )
    ep = flags.take("ep-size expert-parallel-size ep", parse_count, 1)
    # An all-to-all backend deals the experts over all GPUs, whatever ep-size says.
    has_all_to_all = flags.take("moe-a2a-backend", default="none") != "none"
    layout = {
        "workers": server.workers * copies,
        "tp": gpus // ranks,
        "dp": ranks,
        "ep": gpus if has_all_to_all else ep,
    }
    has_cp = flags.switch(
        "enable-prefill-cp enable-nsa-prefill-context-parallel enable-dsa-prefill-context-parallel"
    )
    cp = flags.take("attn-cp-size attention-context-parallel-size", parse_count, layout["tp"])
    for key, count in (layout | {"prefill_cp": cp if has_cp else 1}).items():
        out.put(f"{role}.{key}", count)
    return ranks


def _windows_and_tables(server: Server, role: str, out: Translation) -> None:
    flags = server.flags
    out.put(f"{role}.decoder_replay", flags.switch("enable-decoder-swa-bounded-replay"))
    frees_window = server.variable("SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS", parse_boolean)
    if role != "decode":
        out.put("switches.frees_window_in_prefill", frees_window)
    if server.variable("SGLANG_ENABLE_DSV41_ENGRAM_HOST_TABLE", parse_boolean):
        out.put(f"{role}.engram", "host")
    if placement := flags.table("engram-config").take("placement"):
        out.put(f"{role}.engram", "gpu" if placement == "gpu" else "host")


def _cache_format(server: Server, role: str, out: Translation) -> None:
    flags = server.flags
    out.put(f"{role}.kv_dtype", flags.take("kv-cache-dtype", parse_kv_dtype))
    if flags.switch("enable-deepseek-v4-fp4-indexer enable-dsa-fp4-indexer enable-fp4-indexer"):
        out.put(f"{role}.index_dtype", "fp4")
    if flags.peek("indexer-kv-cache-dtype") != "auto":
        index_dtype = flags.take("indexer-kv-cache-dtype")
        out.put(f"{role}.index_dtype", index_dtype and index_dtype.partition("_")[0])
    kernel = flags.take("dsv4-attn-backend") or flags.take("dsa-decode-backend nsa-decode-backend")
    layout = server.variable("SGLANG_DSV4_KV_LAYOUT", choice(("packed", "fp4"), _LAYOUTS))
    by_kernel = {"trtllm": "plain", "flashmla_mega": "fp4"}.get(kernel)
    out.put(
        f"{role}.kv_layout", by_kernel or layout or ("packed" if str(kernel).startswith("flashmla") else None)
    )


def _kept_states(server: Server, out: Translation) -> None:
    """A path keeps a recurrent state for each chunk, or about one in all."""
    key = "switches.keeps_state_every_chunk"
    level = server.flags.take("hybrid-cache-checkpoints-level", parse_count)
    out.put(key, None if level is None else level >= 3)
    cap = server.flags.take("mamba-max-states-per-path", str, "-1")
    if cap == "1":
        out.put(key, False)
    elif cap != "-1":
        out.guess(key, False, f"about one state on a path, for the cap of {cap}")
        out.warn(f"mamba-max-states-per-path: a cap of {cap} is run as about one state on a path")


def _aiter(server: Server, role: str, out: Translation) -> None:
    """On AMD GPUs the default attention kernel lowers the memory fraction, unless it is told not to."""
    if server.variable("SGLANG_AITER_HONOR_EXPLICIT_MEM_FRACTION", parse_boolean):
        out.put(f"{role}.attention_kernel", "aiter-with-whole-fraction")
    if (kernel := server.flags.take("attention-backend", default="aiter")) != "aiter":
        out.put(f"{role}.attention_kernel", kernel)
