"""The keys of [disk]."""

from dataclasses import dataclass
from typing import Annotated, Literal

from kvsim.catalog.lookup import DISKS
from kvsim.config.policies import parse_eviction
from kvsim.spec import EvictionName, UserPolicy
from kvsim.util.fields import Bytes, BytesPerSecond, Count, Fraction, Seconds, choice

_Scope = Literal["node", "cluster"]


@dataclass(frozen=True)
class DiskSettings:
    size: Bytes | None = None
    """Of the whole deployment. 0 means no disk.

    Default: that of the devices, if `device` or `count` is given
    vLLM: LMCache's `max_local_disk_size`, Mooncake's `MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES`, summed
    SGLang: the `file` back end's `max_size`, summed
    """
    scope: Annotated[_Scope, choice(("node", "cluster"), {"local": "node", "shared": "cluster"})] | None = (
        None
    )
    """Who shares the devices: each `node` has its own drives, or the `cluster` has one file system, which GPUs
    reach through their NICs.

    Default: the device's
    """
    device: Annotated[str, choice(DISKS.names)] | None = None
    """From the catalog (`kvsim list`). It gives the rates, the latency, the rated wear and the price.

    Default: `nvme-pcie5`; for a `cluster`, `shared-fs`
    """
    count: Count | None = None
    """The devices of one scope, striped.

    Default: as many as `size` takes, or 1
    """
    read_bandwidth: BytesPerSecond | None = None
    write_bandwidth: BytesPerSecond | None = None
    """Of all the devices of one scope together.

    Default: `count` x the device's
    """
    latency: Seconds | None = None
    """Added once to each read. Only the request that reads waits for it.

    Default: the device's
    """
    promote: bool | None = None
    """Whether what is read from disk stays in the DRAM store. Under HiCache it always stays in the host pool.

    Default: true; Mooncake and LMCache's server: false
    vLLM: LMCache's `--l2-prefetch-policy retain`, Mooncake's `--promotion_on_hit`
    SGLang: Mooncake's `--promotion_on_hit`
    """
    eviction: Annotated[EvictionName | UserPolicy, parse_eviction] | None = None
    ttl: Seconds = 0.0
    after_ttl: Literal["drop", "keep"] | None = None
    """[As for the GPU pool](../guides/policies.md). Under the OffloadingConnector and LMCache's server a full disk
    takes no more, unless one of these or of the next two is set.

    Default: `lru`; Mooncake: `fifo`
    vLLM: LMCache's `cache_policy` or an adapter's `eviction`, `MOONCAKE_OFFLOAD_BUCKET_EVICTION_POLICY`
    SGLang: `MOONCAKE_OFFLOAD_BUCKET_EVICTION_POLICY`
    """
    high_watermark: Fraction | None = None
    """The fill at which the disk evicts.

    Default: Mooncake: 0.9; else 1
    vLLM: LMCache's `trigger_watermark`
    """
    eviction_ratio: Fraction | None = None
    """The share of its contents that it then frees.

    Default: Mooncake: 1/9; HiCache: 0.1; else 0
    vLLM: LMCache's `eviction_ratio`
    SGLang: 1 - the `file` back end's `eviction_ratio`
    """

    @property
    def has_tier(self) -> bool:
        return bool(self.device or self.count) if self.size is None else self.size > 0
