"""A deployment in the engine's own terms: blocks, groups, limits and costs. It is all that the core reads.

A *rank* is one scheduler with one cache: a DP-attention rank, or a whole TP group. A *worker* is the ranks
that step together. Block counts are usable blocks, so vLLM's null block is already taken off.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

RouterPolicy = Literal[
    "round-robin",
    "random",
    "consistent-hash",
    "least-loaded",
    "least-tokens",
    "cache-aware",
    "kv-cost",
    "vllm-internal",
]
AffinityStart = Literal["end", "send"]
QueuePolicy = Literal["fcfs", "lpm", "shortest-prefill-first"]
WritePolicy = Literal["eager", "lazy", "write_through", "write_through_selective", "write_back"]
Prefetch = Literal["timeout", "wait_complete", "best_effort"]
Scope = Literal["rank", "worker", "node", "cluster"]
EvictionName = Literal["lru", "lfu", "slru", "arc", "fifo", "priority", "optimal"]
POLICY_PARAMETERS = ("now_s", "created_s", "hits", "start_token", "end_token", "hint")
Vector = NDArray[np.float64]

# The parts of the time that a build's correction and an ensemble's member scale, each with its costs.
PARTS = {
    "delays": ("step_s",),
    "weights": ("weights_s",),
    "tokens": (
        "shared_prefill_token_s",
        "shared_decode_request_s",
        "prefill_token_s",
        "prefill_chunk_s",
        "decode_request_s",
    ),
    "prefill_attention": ("prefill_context_s", "prefill_pair_s"),
    "decode_attention": ("decode_context_s",),
    "launches": ("prefill_step_s", "launch_s"),
    "front_end": ("front_end_s", "front_end_token_s"),
}


@dataclass(frozen=True)
class Parallelism:
    """How a role spreads over GPUs. Every count of GPUs, ranks or shards is computed here."""

    workers: int = 1
    dp: int = 1  # the ranks of a worker
    tp: int = 1
    dcp: int = 1  # of a rank's GPUs that would hold the same KV, so many share its tokens instead
    ep: int = 1
    prefill_cp: int = 1  # so many of a rank's GPUs share a prefill chunk
    layer_split: bool = False  # and each keeps the KV of only its own layers
    pp: int = 1  # the stages that a worker's layers are dealt over

    @property
    def ranks(self) -> int:
        return self.workers * self.dp

    @property
    def gpus_per_rank(self) -> int:
        return self.tp * self.pp

    @property
    def gpus_per_stage(self) -> int:
        """Of one worker. They hold the same layers, and share out their experts."""
        return self.dp * self.tp

    @property
    def gpus_per_worker(self) -> int:
        return self.dp * self.gpus_per_rank

    @property
    def gpus(self) -> int:
        return self.workers * self.gpus_per_worker

    def kv_shards(self, kv_heads: int) -> int:
        """How many of a rank's GPUs hold different attention KV of one layer; the others hold copies."""
        return self.tp if self.layer_split else min(self.tp, kv_heads * self.dcp)

    def kv_copies(self, kv_heads: int) -> int:
        """How many of a rank's GPUs would hold the same attention KV without DCP."""
        return max(self.tp // kv_heads, 1)

    def ranks_per_node(self, gpus_per_node: int) -> int:
        """A worker that fits a node lies on one."""
        if self.gpus_per_worker <= gpus_per_node:
            return self.workers_per_node(gpus_per_node) * self.dp
        return max(gpus_per_node // self.gpus_per_rank, 1)

    def nodes_per_rank(self, gpus_per_node: int) -> int:
        return math.ceil(self.gpus_per_rank / gpus_per_node)

    def workers_per_node(self, gpus_per_node: int) -> int:
        return max(gpus_per_node // self.gpus_per_worker, 1)


@dataclass(frozen=True)
class CacheGroup:
    """Layers that are paged together. The first group of a role is its full attention."""

    kind: Literal["full", "window", "state"]
    span_tokens: int  # of one block, DCP included; in a radix tree, the page
    block_bytes: int  # of one block on one GPU: what a host load or a P/D transfer moves over its link
    window_tokens: int = 0
    cached: bool = True  # False: never hashed, only scratch for running requests (bounded replay)
    copies: int = 1  # paged: this many equal groups that are not cached, handled as one
    holds_draft: bool = False  # paged: `drop_last_block` acts on the groups marked so, or on all if none is
    store_bytes: int = 0  # what one block takes in a `Tier`, over all the rank's GPUs, after de-duplication
    pool_blocks: int = 0  # radix: this group's own GPU pool, in pages or state slots
    host_blocks: int = 0  # radix: and its own host pool
    chunked: bool = False  # paged: the window does not slide, but starts at the last multiple of its length


@dataclass(frozen=True)
class Link:
    """Both directions of a connection. Its rates are for each GPU, unless its owner says otherwise."""

    bytes_per_s: float  # towards the GPU
    latency_s: float = (
        0.0  # added once to each read. It occupies no link, and only the reader's request waits
    )
    write_bytes_per_s: float | None = None  # None: as fast as reads
    setup_s: float = 0.0  # for which each batch of reads occupies it, besides its bytes


@dataclass(frozen=True)
class Node:
    """What the consecutive ranks of one machine share. A rank that spans several machines has them all."""

    ranks: int = 1
    memory_bytes_per_s: float = math.inf  # of its DRAM, for reads and writes together


@dataclass(frozen=True)
class Disk:
    """The devices behind a tier, and how that tier works with the one above it."""

    scope: Literal["node", "cluster"]  # who shares the devices
    link: Link  # of those devices together
    installed_bytes: int = 0  # in the whole deployment, over which the wear spreads
    rated_writes_per_day: float = math.inf
    staged: bool = True  # a read goes to DRAM first, and is loaded from there; False: straight to the GPU
    promotes: bool = True  # what is read stays in the store above
    write_delay_s: float = 0.0  # from reaching DRAM until the disk is told to write it
    queue_bytes: int = 0  # with so much waiting to be written, it drops further writes; 0: no limit


@dataclass(frozen=True)
class UserPolicy:
    """A user's function of the `POLICY_PARAMETERS`, which gives a range of cached tokens its value."""

    name: str
    digest: str  # of its source, and of the values and functions that it refers to
    reads: tuple[str, ...]  # the parameters that it uses
    function: Callable[..., float] = field(repr=False, compare=False)

    def as_plain(self) -> str:
        return f"{self.name}@{self.digest}"


@dataclass(frozen=True)
class Eviction:
    """The order in which one cache gives up what is not in use."""

    policy: EvictionName | UserPolicy = "lru"
    ttl_s: float = (
        0.0  # what will be sent again is pinned for this long after each use; 0: no pins and no expiry
    )
    keeps_expired: bool = False  # False: what has been idle for longer is dropped


@dataclass(frozen=True)
class HostTier:
    """The host pool inside one rank's engine, such as vLLM's SimpleCPUOffload or SGLang's HiCache."""

    policy: WritePolicy  # paged: `write_back` holds only what the GPU pool has let go
    link: Link
    blocks: int = 0  # paged; a radix tree's are in its groups
    eviction: Eviction = Eviction()


@dataclass(frozen=True)
class Tier:
    """A level of write-through key-value stores outside the engine, one for each holder of its scope."""

    scope: Scope  # who shares one store
    capacity_bytes: int  # of one store
    link: Link
    chunk_tokens: int = 0  # the unit of storage and of hits, where that is coarser than a block
    high_watermark: float = 1.0
    eviction_ratio: float = 0.0  # the share of its contents that it then frees; 0: what a write needs
    lease_s: float = 0.0
    tail_first: bool = False  # whether a prefix that was touched as a whole leaves from its tail
    appends_head_first: bool = False  # it takes room for a whole offer, then adds what it lacks head first
    sweep_period_s: float = 0.0  # it evicts only this often, and a batch that finds no room fails whole
    stores_output: bool = False  # a connector offers the same blocks to all tiers, so this holds for all
    workers_per_node: int = 1  # scope "node": this many consecutive workers share a store in DRAM
    remote: bool = False  # `link` is the GPU's NIC, and not its host link
    write_renews: bool = False  # offering what it has already counts as a use
    evicts: bool = True  # False: once it is full, writes fail
    disk: Disk | None = None  # None: it is in DRAM
    eviction: Eviction = Eviction()
    store_threshold: int = 1  # a chunk is written once so many requests have offered it

    def count_stores(self, workers: int, ranks: int) -> int:
        nodes = -(-workers // self.workers_per_node)
        return {"rank": ranks, "worker": workers, "node": nodes, "cluster": 1}[self.scope]


@dataclass(frozen=True)
class Router:
    policy: RouterPolicy = "consistent-hash"
    dp_aware: bool = True  # False: it chooses a worker, whose engine picks the rank
    affinity_s: float = 0.0  # a conversation keeps its rank this long; 0: no affinity
    affinity_from: AffinityStart = "end"  # of its last request
    kv_events: bool = True  # kv-cost: False guesses overlap from the router's own past choices
    guess_ttl_s: float = 120.0
    prefill_load_scale: float = 1.0
    overlap_credit: float = 1.0
    host_credit: float = 0.75
    cache_threshold: float = 0.3
    balance_absolute: int = 64
    balance_relative: float = 1.5


@dataclass(frozen=True)
class PagedOptions:
    """What only the paged scheduler and its block pool read. The defaults are the rules of vLLM 0.35."""

    pool_blocks: int
    long_prefill_threshold: int = 0
    match_unit: int = 0  # tokens; 0: hits end on whole blocks only
    retention_interval: int | None = 0  # None: keep every window block and state
    replay_tokens: int = 0  # bounded window replay: tokens before the end of a hit that are run again
    drop_last_block: bool = False  # drafting takes one block, or match unit, off each hit
    checkpoints_before_drop: bool = True  # and retention keeps the checkpoint that such a hit ends on
    lookahead_tokens: int = 0  # drafting: a block's hash also covers this many tokens after it
    mid_chunk_checkpoint: bool = False  # the state kernel can leave a checkpoint inside a chunk
    async_scheduling: bool = False  # window blocks are released one step later, which doubles the scratch
    threshold_spares_lone_request: bool = True
    interval_needs_dp: bool = False
    keeps_aligned_end: bool = True  # retention 0 also keeps an aligned prompt's end, and decode's last state
    retires_old_states: bool = True
    host_refresh_on_hit: bool = True
    host_evicts_tail_first: bool = True
    host_stores_last_step: bool = True
    host_continues_attention_hit: bool = False  # with states: the host may supply just the state (0.27)
    lazy_scans_from_front: bool = True
    # A store's connector. The defaults are Mooncake's.
    store_continues_hit: bool = False  # its lookup goes on from the GPU hit, and not from the first token
    store_renews_at_admission: bool = True
    store_renews_at_finish: bool = False
    store_copies_in_step: bool = False  # the batch waits for loads and a prefill's stores; no state groups
    store_skips_retried: bool = False  # a request that hit the store and was refused blocks writes nothing
    store_trusts_gpu_hit: bool = (
        False  # its lookup goes on from the GPU hit, which it renews but never writes
    )
    store_renews_hit_only: bool = False  # a lookup renews nothing past its hit, and writes start there
    store_serves_whole_prompt: bool = False  # without windows and states, a hit can hold the last token
    # Rules that TensorRT-LLM has, and vLLM has not.
    whole_prompts: bool = (
        False  # a prompt waits for a step that holds it all; one beyond the chunk is rejected
    )
    reserves_output: bool = False  # admission leaves room for every request's whole output
    reserved_output_tokens: int = 0  # and for at least so many
    admits_when_idle: bool = False  # nobody joins a running batch
    batch_wait_steps: int = 0  # beside decodes, prompts are held back for up to so many steps
    batch_wait_tokens: int = 0  # while the step would have fewer tokens than this
    caches_after_prefill: bool = False  # a prompt's new blocks can be hit only once its prefill has ended
    defers_shared_prefix: bool = False  # and a prompt that shares them waits for that, while others pass it
    partial_hits: bool = False  # a hit goes on into a block that starts alike; no state groups, no replay
    loads_take_slots: bool = False  # requests that wait for KV count towards `max_running`
    rank_policy: RouterPolicy = (
        "vllm-internal"  # among a worker's ranks, where the router picks only the worker
    )


@dataclass(frozen=True)
class RadixOptions:
    """What only the radix scheduler and its tree read. The defaults are the rules of SGLang 1.0."""

    queue: QueuePolicy = "fcfs"
    decoder_replay: bool = False  # bounded window replay in the model's upper half
    encoder_replay: bool = False  # window KV is never cached, and a hit runs one window again
    lookahead_tokens: int = 0  # EAGLE and MTP key the tree by token pairs, so a page's key covers one more
    prefill_delayer: bool = False
    delayer_low_watermark: float = 0.0
    state_track_interval: int = 256
    request_states: int = 3  # the live one, and two that take turns at holding its latest checkpoint
    spare_page: bool = True  # evict for a chunk and one more page
    decode_spare_page: bool = True  # before each decode step, evict until each request has a page free
    write_back_reclaims_copies: bool = True  # host copies of GPU-resident data go first
    frees_window_in_prefill: bool = True  # False: a chunk leaves all its window KV in the tree
    keeps_window_at_forks: bool = True  # a hit that lacked its window leaves one there
    inserts_past_fork: bool = True  # a last chunk that holds the fork leaves a window at its own end too
    keeps_state_every_chunk: bool = False  # False: at forks and request ends, and one on a path
    refreshes_waiting: bool = True  # queued requests keep their prefixes fresh under any queue policy
    looks_up_when_spent: bool = False  # the queue's head is refreshed in a pass that a chunk fills
    reserves_whole_output: bool = True  # False: admission counts at most 4,096 tokens of output
    # Fetches from the tiers.
    fetch_timeout_s: float = math.inf  # from when admission first reaches the request
    fetch_timeout_token_s: float = 0.0  # and for each token that it asked for
    fetch_retries: int = 0  # how often a request that found nothing asks again while it queues
    host_only_stages: bool = False  # what the GPU evicts leaves the host too


@dataclass(frozen=True)
class StepCosts:
    """A step takes its fixed costs, plus the shared work of all ranks, plus the slowest rank's own work.

    A decoding request counts once a step, whatever its draft length: the coefficients include the drafts.
    """

    step_s: float
    prefill_step_s: float = 0.0  # more for a step with any prefill in it
    launch_s: float = 0.0  # the host's time for such a step, which adds to the GPU's in quadrature
    weights_s: tuple[float, ...] = (0.0,)  # by prefill tokens + decoding requests x (1 + drafts); saturates
    weights_tokens: tuple[int, ...] = ()  # the counts that `weights_s` is for, if not 0, 1, 2, ...
    shared_prefill_token_s: float = 0.0
    shared_decode_request_s: float = 0.0

    prefill_token_s: float = 0.0
    prefill_chunk_s: float = 0.0  # for each request that prefills in the step
    prefill_context_s: float = 0.0  # for each token before such a request's chunk
    prefill_pair_s: float = 0.0  # for each pair of a new token and a token before it
    decode_request_s: float = 0.0
    decode_context_s: float = 0.0  # for each context token of each decoding request

    front_end_s: float = 0.0  # from the send until the scheduler sees the request
    front_end_token_s: float = 0.0  # and for each prompt token

    # In a pipeline the costs are those of one micro-batch through all stages. A step's decodes form `stages`
    # micro-batches that run at once, and its prefill follows that of the step before down the pipeline.
    stages: int = 1
    micro_batch_tokens: int = 0  # a short backlog of prefill is split over the stages, down to this; 0: never

    def weights_at(self, tokens: ArrayLike) -> Vector:
        return np.interp(
            np.asarray(tokens, float), self.weights_tokens or range(len(self.weights_s)), self.weights_s
        )

    def scaled(self, factors: Mapping[str, float]) -> Self:
        """With the time of each of the `PARTS` multiplied by its factor."""
        changes: dict[str, Any] = {}
        for part, factor in factors.items():
            for name in PARTS[part]:
                cost = getattr(self, name)
                changes[name] = (
                    tuple(each * factor for each in cost) if name == "weights_s" else cost * factor
                )
        return replace(self, **changes)


@dataclass(frozen=True)
class Role:
    """The workers that serve whole requests, or only prefill, or only decode."""

    engine: PagedOptions | RadixOptions
    groups: tuple[CacheGroup, ...]
    costs: StepCosts
    max_running: int  # for each rank, as are the chunk and the pools
    chunk_tokens: int
    parallelism: Parallelism = Parallelism()
    prefill_interval: int = 0  # by the engine's own rule; 0 is off
    prefix_caching: bool = True
    eviction: Eviction = Eviction()  # of the GPU pool
    host: HostTier | None = None
    uses_store: bool = False  # whether it reads and writes `Deployment.tiers`
    node: Node = Node()
    router: Router = Router()
    front_end_processes: int = 1  # API servers or tokenizers of each worker, which take a prompt at a time
    plans_ahead: bool = True  # a step is planned while the one before runs; modelled on prefill workers only

    @property
    def workers(self) -> int:
        return self.parallelism.workers

    @property
    def ranks_per_worker(self) -> int:
        return self.parallelism.dp

    @property
    def ranks(self) -> int:
        return self.parallelism.ranks

    @property
    def gpus_per_rank(self) -> int:
        return self.parallelism.gpus_per_rank

    @property
    def context_tokens(self) -> int:
        """What one rank's GPU pool holds, with no checkpoint and no scratch."""
        full = self.groups[0]
        return full.span_tokens * (self.engine if isinstance(self.engine, PagedOptions) else full).pool_blocks


@dataclass(frozen=True)
class Deployment:
    serving: Role  # the prefill role, if there is a decode role
    max_context_tokens: int
    decode: Role | None = None
    transfer: Link | None = None  # from prefill to decode
    # Below the engines' own pools, the nearest first. All have one `chunk_tokens`, as a chunk keys its blocks.
    tiers: tuple[Tier, ...] = ()
    draft_tokens: int = 0
    acceptance_length: float = 1.0

    @property
    def roles(self) -> tuple[Role, ...]:
        return (self.serving,) if self.decode is None else (self.serving, self.decode)

    @property
    def gpus(self) -> int:
        return sum(role.parallelism.gpus for role in self.roles)


@dataclass(frozen=True)
class Spread:
    """How far the real system may be from the deployment, on a log scale."""

    parts: tuple[tuple[float, ...], ...]  # the covariance of the times of the `PARTS`
    pool: float  # the deviation of the GPU pool's size, against what the workload needs of it
    tier: float  # likewise; a tier's size is known, so this is the workload's part alone


@dataclass(frozen=True)
class ClosedLoad:
    """A number of clients, each of which sends its next request or session only when its last has ended."""

    concurrency: int
    rate: ClassVar[None] = None


@dataclass(frozen=True)
class OpenLoad:
    """Arrivals that do not wait for the server."""

    rate: float | None = None
    """Sessions, or lone requests, in a second. With None, the trace's own timestamps set the arrivals."""
    concurrency: ClassVar[None] = None


OfferedLoad = ClosedLoad | OpenLoad

IDLE_TIMEOUT_S = 3600.0
"""A user who is silent for this long has left."""
SLO_TTFT_S, SLO_ITL_S = 5.0, 0.05
"""What a request must meet to count towards goodput."""

Driver = Literal["auto", "sessions", "agentx", "open-loop", "sequential"]
Overflow = Literal["compact", "reject"]
Pacing = Literal["v1", "no-tree-cap", "gap-cut"]
Warmup = Literal["10-per-lane", "timed-600s", "primers", "none"]


@dataclass(frozen=True)
class LoadSpec:
    """How a trace is sent."""

    driver: Driver = "auto"
    concurrency: int | None = None
    duration_s: float | None = None
    """None means an hour under `agentx`, enough for a stable answer under `sessions` or at a rate, and else the
    whole trace."""
    lead_in_s: float | None = None
    rate: float | None = None
    arrival_cv: float = 1.0
    stages: tuple[float, ...] = ()
    max_in_flight: int | None = None
    speedup: float = 1.0
    requests: int | None = None
    """Of lone requests at a rate: those of the window, where a generator states their number."""
    warmup_requests: int | None = None
    """Those that a generator's cache needs before the window. With 0, a run at a rate has no lead-in."""
    slo_ttft_s: float = SLO_TTFT_S
    slo_itl_s: float = SLO_ITL_S
    seed: int = 42
    overflow: Overflow = "compact"
    output_tokens: int | None = None
    """For requests that are recorded with none."""
    idle_timeout_s: float = IDLE_TIMEOUT_S
    pacing: Pacing = "v1"
    warmup: Warmup = "10-per-lane"
    fork_effect: bool = True
    """Whether a fork's prompt matches its parent's only up to the first difference in message roles."""
