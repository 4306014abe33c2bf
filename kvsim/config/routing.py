"""[router] and [transfer]: how requests and their KV reach a worker."""

from dataclasses import dataclass
from typing import Annotated, get_args

from kvsim.spec import AffinityStart, RouterPolicy
from kvsim.util.fields import (
    BytesPerSecond,
    Fraction,
    Number,
    Seconds,
    Whole,
    choice,
)

_ROUTER_ALIASES = {
    "kv": "kv-cost",
    "consistent-hashing": "consistent-hash",
    "total-requests": "least-loaded",
    "total-tokens": "least-tokens",
}
_RouterPolicy = Annotated[RouterPolicy, choice(get_args(RouterPolicy), _ROUTER_ALIASES)]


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
