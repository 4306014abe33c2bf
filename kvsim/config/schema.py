"""Every key of a scenario, with its type. docs/reference/keys.md says what each means.

None stands for the default of the engine, the model or the GPU, which `deploy` fills in. `engine` and
`host.backend` are parsed in scenario/keys.py, by the names in `ENGINES` and `BACKENDS`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal, get_args

from kvsim.catalog.model import KvLayout, WeightDtype
from kvsim.config.switches import Switches
from kvsim.config.values import PoolSize, RequestLimit, parse_retention, parse_version
from kvsim.config.workload import Concurrency, WorkloadSettings
from kvsim.spec import AffinityStart, Parallelism, RouterPolicy, WritePolicy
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
_Ranks = Annotated[int, partial(parse_whole, least=1, most=1024)]


@dataclass(frozen=True)
class TopSettings:
    """The keys outside any table, apart from `model` and `gpu`, which the catalog reads."""

    name: Label = "scenario"
    description: Label = ""
    engine: str = "vllm"
    engine_version: Annotated[str, parse_version] | None = None
    precision: Annotated[str, choice(("fp4", *get_args(WeightDtype)), _DTYPE_ALIASES)] | None = None
    max_context_tokens: Count | None = None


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

    workers: _Ranks = 1
    tp: _Ranks = 1  # the GPUs of one DP rank, so a worker has tp x dp
    dp: _Ranks = 1
    dcp: _Ranks = 1
    ep: _Ranks = 1
    pp: _Ranks = 1
    prefill_cp: _Ranks = 1

    memory_fraction: Fraction | None = None
    kv_pool: Annotated[PoolSize, PoolSize.parse] | None = None
    max_pool_tokens: Count | None = None
    weights_per_gpu: Bytes | None = None
    reserve_graph_memory: bool = True
    engram: Literal["host", "gpu", "gpu-shared"] | None = None

    max_running: Annotated[RequestLimit, RequestLimit.parse] | None = None
    chunk_tokens: Count | None = None
    long_prefill_threshold: Whole = 0
    prefill_interval: Whole = 0
    async_scheduling: bool | None = None
    queue: Literal["fcfs", "lpm", "shortest-prefill-first"] = "fcfs"
    prefill_delayer: bool | None = None
    delayer_low_watermark: Fraction = 0.0

    prefix_caching: bool | None = None
    block_size: Count | None = None
    match_unit: Count | None = None
    retention_interval: Annotated[int | Literal["all"], parse_retention] | None = None
    window_ratio: Number | None = None
    window_tails: Whole | None = None
    state_ratio: Number | None = None
    state_slots: Count | None = None
    state_track_interval: Count = 256
    state_replay_tokens: Count | None = None
    lazy_state_buffer: bool = False
    encoder_replay: bool | None = None
    decoder_replay: bool | None = None

    kv_dtype: Annotated[KvDtype, choice(get_args(KvDtype), _KV_ALIASES)] | None = None
    kv_layout: KvLayout | None = None
    index_dtype: Annotated[str, choice(("fp8", "fp4"), {"mxfp4": "fp4"})] | None = None
    state_dtype: Annotated[str, choice(("fp32", "bf16"), _DTYPE_ALIASES)] = "fp32"
    layer_split: bool = False
    attention_kernel: str | None = None
    moe_kernel: str | None = None

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(
            self.workers, self.dp, self.tp, self.dcp, self.ep, self.prefill_cp, self.layer_split
        )


@dataclass(frozen=True)
class HostSettings:
    backend: str = "none"
    size: Bytes | None = None
    size_per_rank: Bytes | None = None  # of each GPU's process, as the engines count ranks
    ratio: Number | None = None
    policy: WritePolicy | None = None
    bandwidth: BytesPerSecond | None = None
    latency: Seconds = 0.0
    roles: tuple[Literal["prefill", "decode"], ...] | None = None
    decode_lookup: bool = False
    scope: Literal["rank", "worker", "node", "cluster"] | None = None  # who shares one store

    chunk_tokens: Count | None = None
    high_watermark: Fraction | None = None
    eviction_ratio: Fraction | None = None
    lease: Seconds | None = None
    stores_output: bool | None = None

    # Under SGLang, Mooncake is the third level: these size the HiCache level before it.
    local_size_per_rank: Bytes | None = None
    local_ratio: Number | None = None

    @property
    def has_tier(self) -> bool:
        return self.backend != "none" and 0 not in (self.size, self.size_per_rank, self.ratio)


@dataclass(frozen=True)
class TransferSettings:
    bandwidth: BytesPerSecond | None = None
    latency: Seconds = 0.0


@dataclass(frozen=True)
class RouterSettings:
    policy: _RouterPolicy = "consistent-hash"
    dp_aware: bool = True
    affinity: Seconds = 0.0
    affinity_from: Annotated[AffinityStart, choice(get_args(AffinityStart))] = "end"
    decode_policy: _RouterPolicy | None = None
    decode_affinity: Seconds | None = None
    kv_events: bool = True
    guess_ttl: Seconds = 120.0
    prefill_load_scale: Number = 1.0
    overlap_credit: Number = 1.0
    host_credit: Number = 0.75
    cache_threshold: Fraction = 0.3
    balance_absolute: Whole = 64
    balance_relative: Number = 1.5


@dataclass(frozen=True)
class SpeculationSettings:
    draft_tokens: Annotated[int, partial(parse_whole, most=64)] = 0
    acceptance_length: Number | None = None
    method: str | None = None  # one of the model's drafts
    thinking: bool = True
    adaptive_verification: bool = False


@dataclass(frozen=True)
class TimingSettings:
    calibration: str | None = None
    front_end: Literal["python", "rust"] = "python"
    front_end_processes: Annotated[int, partial(parse_whole, least=1, most=256)] | None = None  # of a worker


SECTIONS: dict[str, type] = {
    "serving": RoleSettings,
    "prefill": RoleSettings,
    "decode": RoleSettings,
    "transfer": TransferSettings,
    "host": HostSettings,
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
