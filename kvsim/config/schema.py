"""Every key of a scenario, with its type. docs/reference/keys.md says what each means.

None stands for the default of the engine, the model or the GPU, which `deploy` fills in. `engine` and
`host.backend` are parsed in scenario/keys.py, by the names in `ENGINES` and `BACKENDS`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal, get_args

from kvsim.catalog.model import KvLayout, WeightDtype
from kvsim.config.disk import DiskSettings
from kvsim.config.policies import parse_eviction
from kvsim.config.switches import Switches
from kvsim.config.values import PoolSize, RequestLimit, parse_retention, parse_version
from kvsim.config.workload import Concurrency, WorkloadSettings
from kvsim.spec import (
    AffinityStart,
    EvictionName,
    Parallelism,
    Prefetch,
    RouterPolicy,
    UserPolicy,
    WritePolicy,
)
from kvsim.util.errors import InputError
from kvsim.util.fields import (
    Bytes,
    BytesPerSecond,
    Count,
    Fraction,
    Label,
    Number,
    Seconds,
    Whole,
    choice,
)
from kvsim.util.limits import MAX_CONCURRENCY
from kvsim.util.units import parse_whole

FORMAT_VERSION = 1

KvDtype = Literal["bf16", "fp8", "fp32"]

_DTYPE_ALIASES = {"bfloat16": "bf16", "fp16": "bf16", "float16": "bf16", "float32": "fp32"}
_KV_ALIASES = _DTYPE_ALIASES | dict.fromkeys(("fp8_e4m3", "fp8_e5m2"), "fp8")
_ROUTER_ALIASES = {
    "kv": "kv-cost",
    "consistent-hashing": "consistent-hash",
    "total-requests": "least-loaded",
    "total-tokens": "least-tokens",
}
_RouterPolicy = Annotated[RouterPolicy, choice(get_args(RouterPolicy), _ROUTER_ALIASES)]
_Eviction = Annotated[EvictionName | UserPolicy, parse_eviction]
_AfterTtl = Literal["drop", "keep"]
_Ranks = Annotated[int, partial(parse_whole, least=1, most=1024)]


@dataclass(frozen=True)
class TopSettings:
    """The keys outside any table, apart from `model` and `gpu`, which the catalog reads."""

    engine: str = "vllm"
    """`vllm`, `sglang` or [`trtllm`](trtllm.md)."""
    engine_version: Annotated[str, parse_version] | None = None
    """The release whose defaults and [switches](#switches) apply. Any other takes those of the nearest earlier
    one, or the oldest, with a warning.

    Default: the newest
    vLLM: `0.27` to `0.35`
    SGLang: `0.5` (0.5.16), `0.5.17` to `0.5.23`, `1.0`
    TensorRT-LLM: `1.0` to `1.3`
    """
    precision: Annotated[str, choice(("fp4", *get_args(WeightDtype)), _DTYPE_ALIASES)] | None = None
    """Of the weights: `fp32`, `bf16`, `fp8`, `int8`, `nvfp4`, `mxfp4`, `int4`, or `fp4` for the model's own
    4-bit checkpoint.

    Default: the model's first
    vLLM: `--quantization`
    SGLang: `--quantization`
    """
    max_context_tokens: Count | None = None
    """Longer prompts are compacted or rejected, as `workload.overflow` says.

    Default: the model's
    vLLM: `--max-model-len`
    SGLang: `--context-length`
    TensorRT-LLM: `max_seq_len`
    """
    name: Label = "scenario"
    description: Label = ""
    """Labels.

    Default: the file's name
    """


@dataclass(frozen=True)
class PointRange:
    """The concurrencies that a [[points]] entry applies to."""

    concurrency: tuple[Concurrency, ...] = ()
    from_concurrency: Whole = 0
    to_concurrency: Count = MAX_CONCURRENCY

    def __post_init__(self) -> None:
        if self.from_concurrency > self.to_concurrency:
            raise InputError("from_concurrency is above to_concurrency, so the entry never applies")

    def covers(self, concurrency: int) -> bool:
        is_listed = not self.concurrency or concurrency in self.concurrency
        return is_listed and self.from_concurrency <= concurrency <= self.to_concurrency


@dataclass(frozen=True)
class RoleSettings:
    """[serving], [prefill] or [decode]. Limits and pools are those of one rank."""

    # Layout
    workers: _Ranks = 1
    """Independent copies behind the router. This, `tp`, `dp` and `pp` can be `"auto"`, for
    [`kvsim plan`](../guides/planning.md) to choose."""
    tp: _Ranks = 1
    """GPUs of one rank, in each stage.

    vLLM: `--tensor-parallel-size`
    SGLang: `--tp-size` / `dp`
    TensorRT-LLM: `--tp_size`; 1 with `enable_attention_dp`
    """
    dp: _Ranks = 1
    """DP-attention ranks.

    vLLM: `--data-parallel-size`
    SGLang: `--dp-size` with `--enable-dp-attention`
    TensorRT-LLM: `--tp_size` with `enable_attention_dp`
    """
    dcp: _Ranks = 1
    """Stripes attention KV over GPUs that would hold copies.

    vLLM: `--decode-context-parallel-size`
    SGLang: `--dcp-size`
    """
    ep: _Ranks = 1
    """Deals whole experts over this many GPUs.

    vLLM: `--enable-expert-parallel` (`tp` x `dp`)
    SGLang: `--expert-parallel-size`
    TensorRT-LLM: `--ep_size`
    """
    prefill_cp: _Ranks = 1
    """A rank's GPUs share out the tokens of each chunk.

    vLLM: refused
    SGLang: `--attn-cp-size` with `--enable-prefill-cp`
    """
    layer_split: bool = False
    """With `prefill_cp`, each GPU keeps only its share of the layers' KV.

    vLLM: -
    SGLang: `--enable-dsa-cache-layer-split`
    """
    pp: _Ranks = 1
    """[Pipeline](pipelines.md) stages. Each has `tp` x `dp` GPUs and its share of the layers.

    vLLM: `--pipeline-parallel-size`
    SGLang: `--pp-size`
    TensorRT-LLM: `--pp_size`
    """
    attention_kernel: str | None = None
    moe_kernel: str | None = None
    """The choice of GPU kernels is not modelled, and gets a warning.

    vLLM: `--attention-backend`, `--moe-backend`
    SGLang: `--attention-backend`, `--moe-runner-backend`
    """

    # Memory
    memory_fraction: Fraction | None = None
    """Sizes the pool by arithmetic.

    Default: vLLM 0.19: 0.9; 0.27: 0.92; 0.35: 1.0; SGLang: its own rule
    vLLM: `--gpu-memory-utilization`
    SGLang: `--mem-fraction-static`
    TensorRT-LLM: `free_gpu_memory_fraction`, 0.9 by default, [of what is left](trtllm.md#memory)
    """
    kv_pool: Annotated[PoolSize, PoolSize.parse] | None = None
    """The pool itself: `"45.2GiB"` on each GPU, `"2285 blocks"`, `"250000 tokens"` of context, or `"21564193
    logged tokens"`.

    vLLM: `--kv-cache-memory-bytes`, `--num-gpu-blocks-override`, the log's `GPU KV cache size`
    SGLang: the log's `max_total_num_tokens`
    """
    max_pool_tokens: Count | None = None
    """A cap on the pool.

    SGLang: `--max-total-tokens`
    TensorRT-LLM: `max_tokens`
    """
    weights_per_gpu: Bytes | None = None
    """The logged weights, in place of the arithmetic's; without Engram tables."""
    language_model_only: bool = False
    """Whether the encoders of images and sound stay unloaded. With them, SGLang's default fraction is lower.

    vLLM: `--language-model-only`
    SGLang: `--language-model-only`
    """
    reserve_graph_memory: bool = True
    """Whether CUDA graphs come off the pool.

    vLLM: `VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS`
    SGLang: -
    """
    engram: Literal["host", "gpu", "gpu-shared"] | None = None
    """Where a model's Engram lookup tables live: `host`, `gpu`, or `gpu-shared` by all the role's workers.

    Default: vLLM: `host`; SGLang: `gpu`
    vLLM: `--engram-config`
    SGLang: `--engram-config`
    """
    kv_dtype: Annotated[KvDtype, choice(get_args(KvDtype), _KV_ALIASES)] | None = None
    """`bf16`, `fp8` or `fp32`.

    Default: `bf16`; `fp8` where the checkpoint asks for it, for DeepSeek-V4 and V4.1, and for sparse MLA under
        SGLang on Blackwell
    vLLM: `--kv-cache-dtype`
    SGLang: `--kv-cache-dtype`
    TensorRT-LLM: `dtype` in `kv_cache_config`
    """
    kv_layout: KvLayout | None = None
    """The [layout](memory.md#row-layouts) of the FP8 rows of sparse latent attention.

    Default: by model, GPU and layout
    vLLM: follows the attention backend
    SGLang: `--dsv4-attn-backend`, `SGLANG_DSV4_KV_LAYOUT`
    """
    index_dtype: Annotated[str, choice(("fp8", "fp4"), {"mxfp4": "fp4"})] | None = None
    """Index keys of 132 B (`fp8`) or 68 B (`fp4`).

    Default: `fp8`; V4.1 under SGLang is always `fp4`
    vLLM: `indexer_kv_dtype` in `--attention-config`
    SGLang: `--enable-deepseek-v4-fp4-indexer`
    """
    state_dtype: Annotated[str, choice(("fp32", "bf16"), _DTYPE_ALIASES)] = "fp32"
    """Of recurrent states: `fp32` or `bf16`.

    vLLM: `--mamba-ssm-cache-dtype`
    SGLang: `--mamba-ssm-dtype`
    TensorRT-LLM: `mamba_ssm_cache_dtype`
    """

    # Cache
    prefix_caching: bool | None = None
    """Whether anything is kept between requests.

    Default: true; false for an SGLang decoder
    vLLM: `--no-enable-prefix-caching`
    SGLang: `--disable-radix-cache`, `--disaggregation-decode-enable-radix-cache`
    TensorRT-LLM: `enable_block_reuse`
    """
    eviction: _Eviction | None = None
    """What leaves the GPU pool first: `lru`, `lfu`, `slru`, `arc`, `fifo`, `priority`, `optimal`, or
    [a function of yours](../guides/policies.md).

    Default: `lru`
    vLLM: -
    SGLang: `--radix-eviction-policy`
    """
    ttl: Seconds = 0.0
    after_ttl: _AfterTtl | None = None
    """A prefix that will be sent again is pinned for this long after each use. Then the pool will `drop` all that
    is so old, or `keep` it unpinned.

    Default: 0: off; `drop`
    """
    block_size: Count | None = None
    """Tokens. vLLM raises it until a block holds a recurrent state.

    Default: vLLM 0.27: 16; 0.35: 64; SGLang: 1; more for sparse attention
    vLLM: `--block-size`
    SGLang: `--page-size`
    TensorRT-LLM: `tokens_per_block`, 32 by default
    """
    partial_reuse: bool | None = None
    """Whether a hit goes on into a block that only starts alike, and so is exact to the token.

    Default: true
    TensorRT-LLM: `enable_partial_reuse`
    """
    match_unit: Count | None = None
    """With recurrent layers, hits can end on multiples of this.

    Default: the block
    vLLM: `--prefix-match-unit`
    SGLang: -
    """
    retention_interval: Annotated[int | Literal["all"], parse_retention] | None = None
    """Windows and states are kept at prompt ends, at forks, and every so many tokens; `"all"` keeps each.

    Default: 0.27: `"all"`; 0.35: 0
    vLLM: `--prefix-cache-retention-interval`
    SGLang: -
    """
    whole_windows: bool | None = None
    """Window layers keep the KV of every token, as the others do.

    Default: [where the engine cannot free it](memory.md#window-layers)
    vLLM: `--disable-hybrid-kv-cache-manager`
    SGLang: `--disable-hybrid-swa-memory`
    TensorRT-LLM: the V1 cache manager, without `max_attention_window`
    """
    window_ratio: Number | None = None
    """Window slots for each token of the full pool.

    Default: 0.8; DeepSeek-V4 under 0.5: 0.1
    vLLM: -
    SGLang: `--swa-full-tokens-ratio`
    """
    window_tails: Whole | None = None
    """Or a fixed window pool: the running requests' needs, and this many cached windows.

    Default: V4.1, and V4 under 1.0: 4 x `max_running`
    vLLM: -
    SGLang: `--swa-prefix-tails`
    """
    state_ratio: Number | None = None
    """The state pool's bytes over the full pool's.

    Default: 0.9
    vLLM: -
    SGLang: `--mamba-full-memory-ratio`
    """
    state_slots: Count | None = None
    """Or its number of states.

    vLLM: -
    SGLang: `--max-mamba-cache-size`
    """
    state_track_interval: Count = 256
    """Tokens between the states that decode can leave.

    vLLM: -
    SGLang: `--mamba-track-interval`
    """
    state_replay_tokens: Count | None = None
    """GDN layers verify drafts from a ring of so many tokens, and keep no state for each draft.

    vLLM: -
    SGLang: `--enable-linear-replayssm-spec`, `--linear-replayssm-cache-len`
    """
    lazy_state_buffer: bool = False
    """A running request takes 2 state slots, not 3.

    vLLM: -
    SGLang: `--mamba-radix-cache-strategy extra_buffer_lazy`
    """
    encoder_replay: bool | None = None
    """V4.1: window KV is not cached, and a hit runs its last window again.

    Default: vLLM: true; SGLang: false
    vLLM: `--swa-bounded-replay`
    SGLang: `--enable-encoder-swa-bounded-replay`
    """
    decoder_replay: bool | None = None
    """V4.1: the upper layers see only the last window of each chunk.

    Default: vLLM: as `encoder_replay`; SGLang: false
    vLLM: `--swa-bounded-replay`
    SGLang: `--enable-decoder-swa-bounded-replay`
    """

    # Scheduling
    max_running: Annotated[RequestLimit, RequestLimit.parse] | None = None
    """Requests: a number, or a multiple of the concurrency such as `"2x"`.

    Default: vLLM: 1,024, and 256 on small GPUs and the A100; SGLang: 2,048 / `dp` (DeepSeek-V4 and V4.1: 256;
        0.5 with drafts: 48)
    vLLM: `--max-num-active-seqs`, else `--max-num-seqs`
    SGLang: `--max-running-requests` / `dp`
    TensorRT-LLM: `max_batch_size`, 2,048 by default
    """
    chunk_tokens: Count | None = None
    """Tokens in a step.

    Default: 8,192, and less on small GPUs and, under vLLM, the A100; from 160 GiB, 16,384 (not in vLLM 0.27);
        SGLang divides by `dp`
    vLLM: `--max-num-batched-tokens`
    SGLang: `--chunked-prefill-size` / `dp`
    TensorRT-LLM: `max_num_tokens`, 8,192 by default
    """
    chunked_prefill: bool | None = None
    """Whether a prompt can take several steps. If not, one above `chunk_tokens` is rejected.

    Default: false; true, with a warning, where a prompt could be above `chunk_tokens`
    TensorRT-LLM: `enable_chunked_prefill`
    """
    capacity_policy: Literal["guaranteed-no-evict", "max-utilization", "static-batch"] | None = None
    """[What must fit](trtllm.md#admission) for a request to start: `guaranteed-no-evict`, `max-utilization` or
    `static-batch`.

    Default: `guaranteed-no-evict`
    TensorRT-LLM: `capacity_scheduler_policy`
    """
    reserved_output_tokens: Count | None = None
    """The output limit that clients send, for which admission keeps room.

    Default: each request's real output
    TensorRT-LLM: a request's `max_tokens`
    """
    batch_wait_steps: Whole = 0
    batch_wait_ratio: Fraction = 0.0
    """Beside decodes, prompts are held back for up to so many steps, until they fill this share of a step.

    Default: 0: off
    TensorRT-LLM: `batch_wait_timeout_iters`, `batch_wait_max_tokens_ratio`
    """
    long_prefill_threshold: Whole = 0
    """The most that one prompt takes of a step.

    Default: 0: off
    vLLM: `--long-prefill-token-threshold`
    SGLang: -
    """
    prefill_interval: Whole = 0
    """vLLM prefills on every Nth step; SGLang decodes N steps after each prefill.

    Default: 0: off
    vLLM: `--prefill-schedule-interval`
    SGLang: `--prefill-decode-interval`
    """
    async_scheduling: bool | None = None
    """Window blocks are released a step later.

    Default: true
    vLLM: `--async-scheduling`
    SGLang: -
    """
    queue: Literal["fcfs", "lpm", "shortest-prefill-first"] = "fcfs"
    """`fcfs`, `lpm` or `shortest-prefill-first`.

    vLLM: -
    SGLang: `--schedule-policy`
    """
    prefill_delayer: bool | None = None
    """DP ranks wait to prefill together.

    Default: true with a watermark
    vLLM: -
    SGLang: `--enable-prefill-delayer`
    """
    delayer_low_watermark: Fraction = 0.0
    """No wait while a rank with work uses less of its pool.

    vLLM: -
    SGLang: `--prefill-delayer-token-usage-low-watermark`
    """

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(
            self.workers, self.dp, self.tp, self.dcp, self.ep, self.prefill_cp, self.layer_split, self.pp
        )


@dataclass(frozen=True)
class HostSettings:
    backend: str = "none"
    """The product that runs the [tiers](tiers.md).

    vLLM: `simple-cpu`, `mooncake`, `lmcache`, `offloading`
    SGLang: `hicache`, or `mooncake` behind it
    TensorRT-LLM: `host-cache`
    """
    size: Bytes | None = None
    """The DRAM of all lending GPUs together.

    vLLM: `cpu_bytes_to_use`, summed over the engines
    """
    size_per_rank: Bytes | None = None
    """Or that of each GPU's process. HiCache keeps index keys and drafter KV on top of a size.

    vLLM: `cpu_bytes_to_use_per_rank`, Mooncake's `global_segment_size`
    SGLang: `--hicache-size`
    TensorRT-LLM: `host_cache_size`
    """
    ratio: Number | None = None
    """Or a multiple of the GPU pools.

    Default: HiCache: 2
    SGLang: `--hicache-ratio`
    """
    policy: WritePolicy | None = None
    """When KV is copied down. `eager` and `write_through` stand for each other.

    Default: `eager`
    vLLM: `eager`, `lazy` (`lazy_offload`)
    SGLang: `write_through`, `write_through_selective`, `write_back` (`--hicache-write-policy`)
    """
    bandwidth: BytesPerSecond | None = None
    """Of each GPU's link to the tier, in each direction; for Mooncake, to the store.

    Default: the GPU's host link, and for Mooncake at most its NIC
    """
    latency: Seconds = 0.0
    """Added once to each read over that link. It occupies no link, and only the request that reads waits for it."""
    memory_bandwidth: BytesPerSecond | None = None
    """Of one node's DRAM, which the reads and writes of all its GPUs share.

    Default: `gpus_per_node` x the faster of `bandwidth` and the GPU's host link
    """
    roles: tuple[Literal["prefill", "decode"], ...] | None = None
    """Which of `prefill` and `decode` lend DRAM.

    Default: `["prefill"]`
    """
    decode_lookup: bool = False
    """Whether decoders also read and write a store.

    vLLM: `enable_lookup`
    """
    scope: Literal["rank", "worker", "node", "cluster"] | None = None
    """Who shares one store: a `rank`, `worker`, `node` or the `cluster`. An LMCache of one `rank` is the one
    inside the engine's process.

    Default: Mooncake: `cluster`; LMCache: `worker`; `offloading`: `rank`
    """
    chunk_tokens: Count | None = None
    """A store's unit of storage and of hits.

    Default: a block; LMCache: at least 256
    vLLM: LMCache's `--chunk-size`, the connector's `block_size`
    """
    eviction: _Eviction | None = None
    ttl: Seconds = 0.0
    after_ttl: _AfterTtl | None = None
    """[As for the GPU pool](../guides/policies.md).

    Default: `lru`, and for HiCache the GPU pool's; 0; `drop`
    vLLM: the connector's `eviction_policy`, LMCache's `cache_policy` or `--eviction-policy`
    SGLang: `--radix-eviction-policy`
    """
    store_threshold: Count = 1
    """A store takes a chunk once so many requests have offered it.

    vLLM: the connector's `store_threshold`
    """
    high_watermark: Fraction | None = None
    """The fill at which a store evicts.

    Default: Mooncake: 0.9; LMCache's server: 0.8; else 1
    vLLM: `--eviction_high_watermark_ratio`
    SGLang: the same
    """
    eviction_ratio: Fraction | None = None
    """The share of its contents that it then frees.

    Default: Mooncake: 0.05; LMCache's server: 0.2; else 0
    vLLM: `--eviction_ratio`
    SGLang: the same
    """
    lease: Seconds | None = None
    """How long a read protects an object.

    Default: Mooncake: 10 s; else 0
    vLLM: `--default_kv_lease_ttl`
    SGLang: the same
    """
    stores_output: bool | None = None
    """Whether a store takes generated tokens.

    Default: vLLM: false; SGLang: true
    vLLM: `save_decode_cache`, `offload_prompt_only`
    """
    local_size_per_rank: Bytes | None = None
    local_ratio: Number | None = None
    """With Mooncake under SGLang, HiCache's host pool before that store.

    Default: ratio 2
    vLLM: -
    SGLang: `--hicache-size`, `--hicache-ratio`
    """
    prefetch: Prefetch | None = None
    """When HiCache stops a fetch from Mooncake or a disk, once admission has reached its request: after a
    `timeout`, never (`wait_complete`), or at once (`best_effort`).

    Default: `timeout`
    vLLM: -
    SGLang: `--hicache-storage-prefetch-policy`
    """
    prefetch_timeout: Seconds = 1.0
    prefetch_timeout_per_1k: Seconds = 0.25
    """That timeout: a base, and more for each 1,024 tokens that the request asked for.

    vLLM: -
    SGLang: `prefetch_timeout_base`, `prefetch_timeout_per_ki_token`
    """

    @property
    def has_tier(self) -> bool:
        return self.backend != "none" and 0 not in (self.size, self.size_per_rank, self.ratio)


@dataclass(frozen=True)
class TransferSettings:
    bandwidth: BytesPerSecond | None = None
    latency: Seconds = 0.0
    """Of KV from prefill to decode. NIXL, pull or push, and Mooncake's transport are modelled alike.

    Default: the GPU's measured rate, or else half its NIC's; 0
    """


@dataclass(frozen=True)
class RouterSettings:
    policy: _RouterPolicy = "consistent-hash"
    """`round-robin`, `random`, `consistent-hash`, `least-loaded`, `least-tokens`, `cache-aware`, `kv-cost`, or
    `vllm-internal`, which is vLLM's own DP balancer.

    Flag: Dynamo's `--router-mode`; the routers' `--policy`
    """
    dp_aware: bool = True
    """Whether the router picks the DP rank. If not, it picks a worker, whose engine deals requests blind to the
    cache.

    Flag: `--dp-aware`
    """
    affinity: Seconds = 0.0
    """A conversation keeps its rank until it has idled this long.

    Default: 0: none
    Flag: `--router-session-affinity-ttl-secs`
    """
    affinity_from: Annotated[AffinityStart, choice(get_args(AffinityStart))] = "end"
    """Whether that time counts from the `end` of its last request, as in Dynamo, or from its `send`, as in
    llm-d."""
    decode_policy: _RouterPolicy | None = None
    decode_affinity: Seconds | None = None
    """The same for decode ranks.

    Default: as prefill; no affinity with a policy of its own
    Flag: SGLang's `--load-balance-method`
    """
    kv_events: bool = True
    guess_ttl: Seconds = 120.0
    """`kv-cost` without events guesses overlap from its own choices, for this long.

    Default: true; 120 s
    Flag: `--no-kv-events`, `--router-ttl-secs`
    """
    prefill_load_scale: Number = 1.0
    overlap_credit: Number = 1.0
    """The weights of `kv-cost`.

    Default: 1; 1
    Flag: `--router-prefill-load-scale`, `--router-kv-overlap-score-credit`
    """
    host_credit: Number = 0.75
    """For `kv-cost`, the worth of a token in a rank's own DRAM tier.

    Flag: `--router-host-cache-hit-weight`
    """
    cache_threshold: Fraction = 0.3
    """`cache-aware` follows a match that covers this share.

    Flag: `--cache-threshold`
    """
    balance_absolute: Whole = 64
    balance_relative: Number = 1.5
    """Unless loads differ by both this many requests and this ratio.

    Default: 64; 1.5
    Flag: `--balance-abs-threshold`, `--balance-rel-threshold`
    """


@dataclass(frozen=True)
class SpeculationSettings:
    draft_tokens: Annotated[int, partial(parse_whole, most=64)] = 0
    """Drafted in each step.

    vLLM: `num_speculative_tokens`
    SGLang: `--speculative-num-draft-tokens` - 1
    TensorRT-LLM: `max_draft_len`
    """
    acceptance_length: Number | None = None
    """Tokens that a step emits, from 1 to `draft_tokens` + 1.

    Default: the catalog's
    vLLM: `synthetic_acceptance_length`
    SGLang: `SGLANG_SIMULATE_ACC_LEN`
    TensorRT-LLM: `TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS` + 1
    """
    method: str | None = None
    """One of the model's drafters (`kvsim list`). A model with none gets a one-layer `eagle3`.

    Default: its first
    vLLM: `method`
    SGLang: `--speculative-algorithm`
    TensorRT-LLM: `decoding_type`
    """
    thinking: bool = True
    """Which of the catalog's acceptance lengths applies."""
    adaptive_verification: bool = False
    """Not modelled, and gets a warning."""


@dataclass(frozen=True)
class TimingSettings:
    calibration: str | None = None
    """A file from `kvsim calibrate`.

    Default: the shipped one
    """
    front_end: Literal["python", "rust", "unknown"] = "python"
    """What parses and tokenizes prompts: `python`, the engine's own server, or `rust`, as in Dynamo. It is a
    queue, so it caps a worker's prompt tokens a second, cached ones included. `unknown` is for a tuned
    benchmark run that does not record it, and takes the speed of such runs."""
    front_end_processes: Annotated[int, partial(parse_whole, least=1, most=256)] | None = None
    """How many prompts it handles at once, for each worker (`--api-server-count` times
    `--renderer-num-workers`; `--tokenizer-worker-num`).

    Default: vLLM: `dp`, and from 0.35 four times that; SGLang: 1; `rust`: 16; `unknown`: at least 8
    """


SECTIONS: dict[str, type] = {
    "serving": RoleSettings,
    "prefill": RoleSettings,
    "decode": RoleSettings,
    "transfer": TransferSettings,
    "host": HostSettings,
    "disk": DiskSettings,
    "router": RouterSettings,
    "speculation": SpeculationSettings,
    "workload": WorkloadSettings,
    "timing": TimingSettings,
    "switches": Switches,
}
ROLES = ("serving", "prefill", "decode")

# The forms of one size: setting one clears the others.
HOST_SIZE_FORMS = ("host.size", "host.size_per_rank", "host.ratio")
SIZE_FORMS = (
    HOST_SIZE_FORMS,
    ("host.local_size_per_rank", "host.local_ratio"),
    *(
        tuple(f"{role}.{key}" for key in keys)
        for role in ROLES
        for keys in (
            ("kv_pool", "memory_fraction"),
            ("window_tails", "window_ratio"),
            ("state_slots", "state_ratio"),
        )
    ),
)
