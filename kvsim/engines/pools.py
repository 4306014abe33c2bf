"""One rank's cache, as either engine's arithmetic leaves it."""

import math
from dataclasses import dataclass

from kvsim.engines.role import RoleConfig
from kvsim.spec import CacheGroup, PagedOptions, RadixOptions


@dataclass(frozen=True)
class Pools:
    groups: tuple[CacheGroup, ...]
    options: PagedOptions | RadixOptions
    size_bytes: int  # on one GPU
    context_tokens: int  # that fit, with no checkpoint and no scratch
    beside_token_bytes: float = 0.0  # SGLang: the part of a token that `hicache-size` does not count
    scratch_tokens: int = 0  # vLLM: the context that one long request's windows and states displace

    @property
    def hit_tokens(self) -> int:
        """Hits are multiples of this, unless a match unit divides it."""
        return math.lcm(*(group.span_tokens for group in self.groups if group.cached))


def distinct_shards(role: RoleConfig) -> int:
    """How many of a rank's GPUs hold different attention KV; the others hold copies."""
    settings = role.settings
    if settings.layer_split:
        return settings.tp
    heads = role.model.distinct_kv_heads
    return min(settings.tp, heads * settings.dcp)


def note_replication(role: RoleConfig) -> None:
    tp, shards = role.settings.tp, distinct_shards(role)
    if tp > 1:
        result = f"{tp / shards:g} copies" if shards < tp else "none"
        share = f"1/{shards}" if shards > 1 else "all"
        role.step("Replication", result, f"each of a rank's {tp} GPUs holds {share} of its attention KV")
