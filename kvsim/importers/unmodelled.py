"""The engines' flags and variables that kvsim has no setting for.

One that changes what fits or what is cached is refused. One that changes only the timing, or the memory by a
little, is warned of.
"""

import re
from functools import partial

from kvsim.catalog.model import Model
from kvsim.importers.launch import Server
from kvsim.importers.spelling import dashed, known_flags
from kvsim.importers.translation import Translation, Unmodelled

Refused = partial(Unmodelled, is_fatal=True)

_WEIGHTS_IN_DRAM = Refused("offloading weights to DRAM", harmless="-1")
_LORA = Refused("LoRA, which takes memory and splits the cache by adapter,")
_OTHER_CACHE = Refused("another prefix cache")
_NO_GENERATION = Refused("a server that does not generate token by token", harmless="auto generate")
_QUEUE_CAP = Unmodelled("a cap on the queue")
_LOAD_CAP = Unmodelled("a cap on loads from the tier")
_REDUNDANT_EXPERTS = Refused("the memory of redundant experts")
_BALANCING = Unmodelled("balancing the experts' load")
_FLAGS = {
    "vllm": {
        "cache-aware-admission-window": Refused("admission by the cache's contents"),
        "connector": Refused("a tier named this way (use kv-transfer-config)", harmless="nixl null"),
        "cpu-offload-gb": _WEIGHTS_IN_DRAM,
        "diffusion-config": _NO_GENERATION,
        "enable-dbo": Unmodelled("dual-batch overlap"),
        "enable-elastic-ep": Refused("elastic expert parallelism"),
        "enable-eplb": _BALANCING,
        "enable-lora": _LORA,
        "hf-config-path": Refused("a config apart from the checkpoint (give it to --model)"),
        "kv-cache-dtype-skip-layers": Refused("a KV type that differs by layer"),
        "long-prefill-token-threshold-adaptive": Unmodelled("a threshold that adapts"),
        "max-async-kv-loads-per-step": _LOAD_CAP,
        "max-num-inflight-kv-loads": _LOAD_CAP,
        "max-num-partial-prefills": Unmodelled("another number of partial prefills", harmless="1"),
        "max-num-queued-reqs": _QUEUE_CAP,
        "max-num-queued-tokens": _QUEUE_CAP,
        "mm-encoder-only": _NO_GENERATION,
        "mm-ipc-gpu-memory-gb": Refused("GPU memory for images"),
        "no-scheduler-reserve-full-isl": Refused("admitting a prompt that does not fit whole"),
        "num-redundant-experts": _REDUNDANT_EXPERTS,
        "offload-group-size": _WEIGHTS_IN_DRAM,
        "quantization-config": Refused("a weight format by layer"),
        "runner": _NO_GENERATION,
        "scheduler-cls": Unmodelled(
            "another scheduler", harmless="vllm.v1.core.sched.async_scheduler.AsyncScheduler"
        ),
        "scheduling-policy": Unmodelled("scheduling by priority", harmless="fcfs"),
        "watermark": Refused("a share of blocks that is kept free"),
    },
    "sglang": {
        "allow-auto-truncate": Unmodelled("cutting prompts to the context length"),
        "cpu-offload-gb": _WEIGHTS_IN_DRAM,
        "disable-overlap-schedule": Unmodelled("the cost of scheduling between steps"),
        "disaggregation-decode-enable-offload-kvcache": Refused("offloading from decode workers"),
        "disaggregation-decode-radix-cache-prompt-only": Refused("a decode cache of prompts alone"),
        "dllm-algorithm": _NO_GENERATION,
        "dwdp-size": Refused("weights spread over DP ranks", harmless="1"),
        "enable-deterministic-inference": Refused("deterministic inference, which may turn the cache off,"),
        "enable-double-sparsity": Refused("double sparsity"),
        "enable-flexkv": _OTHER_CACHE,
        "enable-hisparse": Refused("HiSparse"),
        "enable-kv-cache-sharding": Refused("KV pages sharded over GPUs"),
        "enable-lmcache": Refused("LMCache under SGLang"),
        "enable-lora": _LORA,
        "enable-mixed-chunk": Unmodelled("decoding inside prefill batches"),
        "enable-paged-experts": _WEIGHTS_IN_DRAM,
        "enable-pdmux": Refused("P/D multiplexing on one GPU"),
        "enable-priority-scheduling": Unmodelled("scheduling by priority"),
        "enable-session-radix-cache": _OTHER_CACHE,
        "enable-streaming-session": Refused("sessions that pin their KV"),
        "enable-two-batch-overlap": Unmodelled("two-batch overlap"),
        "enable-unified-cache-external-linker": _OTHER_CACHE,
        "enable-unified-memory": Refused("one pool for all kinds of layer"),
        "encoder-only": _NO_GENERATION,
        "ep-num-redundant-experts": _REDUNDANT_EXPERTS,
        "hicache-host-memory-fraction": Refused("a tier sized by the host's free memory (use hicache-size)"),
        "hicache-host-memory-mode": Refused("host memory as a mere buffer", harmless="cache"),
        "hicache-storage-prefetch-policy": Unmodelled(
            "giving up on a fetch", harmless="wait_complete timeout"
        ),
        "is-embedding": _NO_GENERATION,
        "kt-weight-path": _WEIGHTS_IN_DRAM,
        "lora-paths": _LORA,
        "max-queued-requests": _QUEUE_CAP,
        "max-running-requests-cap": Unmodelled("a cap on the default running limit"),
        "moe-dp-size": Refused("copies of the experts", harmless="1"),
        "moe-data-parallel-size": Refused("copies of the experts", harmless="1"),
        "num-reserved-decode-tokens": Unmodelled("another reserve for outputs", harmless="512"),
        "offload-group-size": _WEIGHTS_IN_DRAM,
        "prefill-delayer-max-delay-passes": Unmodelled("another bound on the delay", harmless="30"),
        "prefill-max-requests": Unmodelled("a cap on a prefill batch's requests"),
        "prefill-only-disable-kv-cache": _NO_GENERATION,
        "radix-cache-backend": _OTHER_CACHE,
        "radix-eviction-policy": Refused("eviction other than LRU", harmless="lru"),
        "retraction-policy": Unmodelled("another order of retraction", harmless="length"),
        "schedule-conservativeness": Unmodelled("another reserve for outputs", harmless="1 1.0"),
        "schedule-policy": Unmodelled("this queue order", harmless="fcfs lpm shortest-prefill-first"),
        "scheduler-recv-interval": Unmodelled("the wait of requests between two polls", harmless="1"),
        "speculative-draft-kv-cache-dtype": Unmodelled("a KV type of the drafter's own", harmless="auto"),
        "speculative-draft-window-size": Unmodelled("a window on the drafter's KV"),
        "strip-thinking-cache": Refused("leaving reasoning tokens out of the cache"),
    },
}
_WHOLE_WINDOWS = Refused("keeping window layers' KV whole")
_OF_WINDOWS = {
    "disable-hybrid-kv-cache-manager": _WHOLE_WINDOWS,
    "disable-hybrid-swa-memory": _WHOLE_WINDOWS,
    "disable-sliding-window": Refused("attention without its window"),
    "hybrid-kvcache-ratio": Refused("this way of sizing the window pool"),
}
_OF_STATES = dict.fromkeys(
    ("enable-linear-replayssm", "use-replayssm"),
    Refused("the memory of replayed states"),
)
_OF_CACHED_STATES = {
    "disable-mamba-decode-tracking": Refused("keeping no states while decoding"),
    "enable-int8-mamba-checkpoint": Refused("states kept in INT8"),
    "enable-mamba-shared-prefix-checkpoint": Refused("this way of keeping states"),
    "hybrid-cache-checkpoints-level": Refused("this way of keeping states", harmless="2 3"),
    "mamba-block-size": Refused("a block size of its own for states"),
    "mamba-cache-mode": Refused("this way of keeping states", harmless="align"),
    "mamba-max-states-per-path": Refused("so high a cap on the states of a path", harmless="-1 1 2 3"),
    **dict.fromkeys(
        ("mamba-radix-cache-strategy", "mamba-scheduler-strategy"),
        Refused("this way of keeping states", harmless="auto extra_buffer extra_buffer_lazy"),
    ),
}
_VARIABLES = {
    "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": Unmodelled("another reserve for outputs", harmless="4096"),
    "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": Refused("a pool sized after the graphs are captured"),
    "SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW": Unmodelled("the early release of a prompt's window"),
    "SGLANG_OPT_USE_ONLINE_COMPRESS": Refused("the smaller state of online compression"),
}
_NO_GRAPHS = Unmodelled("the cost of decoding without CUDA graphs")
_DYNAMO_FLAGS = re.compile("kv-events|kv-indexer|store-kv|kv-state|kv-read|-samples$|embedding-cache")
_MEMORY_WORDS = re.compile(
    r"(^|-)(kv|kvcache|mem|memory|offload\w*|evict\w*|radix|hicache|swa|prefix|quant\w*)(-|$)"
)


def check_unmodelled(engine: str, server: Server, role: str, model: Model, out: Translation) -> None:
    has_windows = any(layers.window_tokens for layers in model.attention)
    tables = (_FLAGS[engine], _OF_WINDOWS if has_windows else {}, _OF_STATES if model.recurrent else {})
    for table in tables:
        out.check(server.flags, table)
    if model.recurrent and out.settings.get(f"{role}.prefix_caching", (engine, role) != ("sglang", "decode")):
        out.check(server.flags, _OF_CACHED_STATES)
    if engine == "vllm":
        out.check(server.flags.table("eplb-config"), {"num_redundant_experts": _REDUNDANT_EXPERTS})
    if role != "prefill":
        out.check(server.flags, dict.fromkeys(("enforce-eager", "disable-cuda-graph"), _NO_GRAPHS))
    for environment in server.environments:
        out.check(environment, _VARIABLES)


def check_unknown(engine: str, server: Server, out: Translation) -> None:
    """A flag of a release or a fork that kvsim does not know, whose name says that it matters."""
    for place, flag in server.flags.unused():
        name = dashed(flag).partition(".")[0].removeprefix("no-")
        is_new = (
            place == server.flags.place and name not in known_flags(engine) and not name.startswith("dyn-")
        )
        if is_new and _MEMORY_WORDS.search(name) and not _DYNAMO_FLAGS.search(name):
            out.check(server.flags, {flag: Refused("this flag, which seems to change memory or caching,")})
