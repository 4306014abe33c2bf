"""A deployment in the engine's own terms: blocks, groups, limits and costs. It is all that the core reads.

A *rank* is one scheduler with one cache: a DP-attention rank, or a whole TP group. A *worker* is the ranks
that step together. Block counts are usable blocks, so vLLM's null block is already taken off.
"""

from dataclasses import dataclass
from typing import Literal

from kvsim.config.routing import AffinityStart, RouterPolicy
from kvsim.simulation.sglang_options import SglangOptions
from kvsim.simulation.vllm_options import VllmOptions
from kvsim.timing.step_costs import StepCosts


@dataclass(frozen=True)
class CacheGroup:
    """Layers that are paged together. The first group of a role is its full attention."""

    kind: Literal["full", "window", "state"]
    span_tokens: int  # of one block, DCP included; in SGLang, the page
    block_bytes: int  # of one block on one GPU: what a host load or a P/D transfer moves over its link
    window_tokens: int = 0
    cached: bool = True  # False: never keyed, only scratch for running requests (bounded replay)
    copies: int = 1  # vLLM: this many equal groups that are not cached, handled as one
    holds_draft: bool = False  # vLLM: `drop_last_block` acts on the groups marked so, or on all if none is
    store_bytes: int = 0  # what one block takes in a `Store`, over all the rank's GPUs, after de-duplication
    pool_blocks: int = 0  # SGLang: this group's own GPU pool, in pages or state slots
    host_blocks: int = 0  # SGLang: and its own HiCache pool


@dataclass(frozen=True)
class Link:
    bytes_per_s: float  # for each GPU
    latency_s: float = 0.0


@dataclass(frozen=True)
class HostTier:
    """A tier that is private to one rank: SimpleCPUOffload under vLLM, HiCache under SGLang."""

    policy: Literal["eager", "lazy", "write_through", "write_through_selective", "write_back"]
    link: Link
    blocks: int = 0  # vLLM; SGLang's are in its groups


@dataclass(frozen=True)
class Store:
    """A write-through key-value tier: Mooncake, LMCache or the OffloadingConnector."""

    scope: Literal["rank", "worker", "node", "cluster"]  # who shares one store
    capacity_bytes: int  # of one store
    link: Link
    chunk_tokens: int = 0  # the unit of storage and of hits, where that is coarser than a block
    high_watermark: float = 1.0
    eviction_ratio: float = 0.0  # the share of its contents that it then frees; 0: what a write needs
    lease_s: float = 0.0
    tail_first: bool = False  # whether a prefix that was touched as a whole leaves from its tail
    stores_output: bool = False
    workers_per_node: int = 1  # scope "node": this many consecutive workers share a store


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
class Role:
    """The workers that serve whole requests, or only prefill, or only decode."""

    engine: VllmOptions | SglangOptions
    groups: tuple[CacheGroup, ...]
    costs: StepCosts
    max_running: int  # for each rank, as are the chunk and the pools
    chunk_tokens: int
    workers: int = 1
    ranks_per_worker: int = 1
    gpus_per_rank: int = 1
    prefill_interval: int = 0  # by the engine's own rule; 0 is off
    prefix_caching: bool = True
    host: HostTier | None = None
    uses_store: bool = False
    router: Router = Router()
    front_end_processes: int = 1  # API servers or tokenizers of each worker, which take a prompt at a time
    plans_ahead: bool = True  # a step is planned while the one before runs; modelled on prefill workers only

    @property
    def ranks(self) -> int:
        return self.workers * self.ranks_per_worker

    @property
    def context_tokens(self) -> int:
        """What one rank's GPU pool holds, with no checkpoint and no scratch."""
        full = self.groups[0]
        return full.span_tokens * (self.engine if isinstance(self.engine, VllmOptions) else full).pool_blocks


@dataclass(frozen=True)
class Deployment:
    serving: Role  # the prefill role, if there is a decode role
    max_context_tokens: int
    decode: Role | None = None
    transfer: Link | None = None  # from prefill to decode
    store: Store | None = None
    draft_tokens: int = 0
    acceptance_length: float = 1.0

    @property
    def roles(self) -> tuple[Role, ...]:
        return (self.serving,) if self.decode is None else (self.serving, self.decode)

    @property
    def gpus(self) -> int:
        return sum(role.ranks * role.gpus_per_rank for role in self.roles)
