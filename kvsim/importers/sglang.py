"""SGLang's flags and variables, as the settings of one role."""

from kvsim.catalog.gpu import Gpu
from kvsim.importers.launch import Server
from kvsim.importers.options import parse_count, parse_kv_dtype
from kvsim.importers.translation import Translation
from kvsim.util.errors import InputError
from kvsim.util.fields import choice, parse_boolean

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


def translate_sglang(server: Server, role: str, gpu: Gpu, out: Translation) -> None:
    flags = server.flags
    ranks = _layout(server, role, out)
    out.copy(flags, role, _SAME_MEANING)
    out.put("max_context_tokens", flags.take("context-length", parse_count))
    # These flags count for the whole worker, and a scenario's keys for one rank.
    shared = {"max_running": "max-running-requests", "state_slots": "max-mamba-cache-size"}
    if role != "decode":
        if str(flags.peek("chunked-prefill-size")) == "-1":
            place = flags.place_of("chunked-prefill-size")
            raise InputError(f"{place}: prefill without chunks is not modelled; give a size, or remove it")
        shared["chunk_tokens"] = "chunked-prefill-size"
    for key, name in shared.items():
        if total := flags.take(name, parse_count):
            out.put(f"{role}.{key}", max(total // ranks, 1))
    if flags.peek("schedule-policy") in _QUEUES:
        out.copy(flags, role, {"queue": "schedule-policy"})
    if flags.switch("disable-radix-cache"):
        out.put(f"{role}.prefix_caching", False)
    elif role == "decode":
        out.put("decode.prefix_caching", flags.switch("disaggregation-decode-enable-radix-cache"))
    flags.take("disaggregation-mode")
    _windows_and_tables(server, role, out)
    _cache_format(server, role, out)
    if role != "decode" and not flags.switch("disable-radix-cache"):
        _kept_states(server, out)
    if flags.switch("enable-linear-replayssm-spec enable-gdn-replayssm-spec"):
        out.put(f"{role}.state_replay_tokens", flags.take("linear-replayssm-cache-len", parse_count, 16))
    if "extra_buffer_lazy" in map(flags.peek, _STATE_STRATEGY.split()):
        flags.take(_STATE_STRATEGY)
        out.put(f"{role}.lazy_state_buffer", True)
    if gpu.family.startswith("cdna"):
        _aiter(server, role, out)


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


def check_prefill_cap(server: Server, role: str, out: Translation) -> None:
    """SGLang 1.0 raises the cap to the chunk."""
    cap = server.flags.take("max-prefill-tokens", parse_count, 2**30)
    is_raised = not str(out.settings["engine_version"]).startswith("0.")
    if role != "decode" and not is_raised and cap < out.settings.get(f"{role}.chunk_tokens", 0):
        out.warn(
            "max-prefill-tokens: a cap on a prefill batch below the chunk is not modelled, and is left out"
        )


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
