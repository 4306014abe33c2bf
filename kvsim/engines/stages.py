"""What each stage of a pipeline holds. Without pipeline parallelism there is one stage, which holds everything."""

from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from kvsim.engines.base import Pools
from kvsim.engines.role import RoleConfig


class Stage(NamedTuple):
    """The first also holds the embedding, and the last the output head and the drafter."""

    number: int  # from 1
    is_last: bool
    layers: int
    expert_share: float  # of the routed experts
    kv_share: float  # of a token's KV


def stages_of(role: RoleConfig) -> list[Stage]:
    model, count = role.model, role.parallelism.pp
    kv_layers = sum(each.kv_layers for each in model.attention)
    draft_layers = sum(each.kv_layers for each in role.draft_layers)
    dense_layers = model.layers - model.expert_layers
    # A few layers without experts come first. Many alternate with the others, as the kinds of attention do.
    leading = dense_layers if 4 * dense_layers < model.layers else 0
    stages = []
    ends = accumulate(role.engine.stage_layers(model.layers, count), initial=0)
    for number, (start, end) in enumerate(pairwise(ends), 1):
        is_last = number == count
        kept = kv_layers * end // model.layers - kv_layers * start // model.layers + draft_layers * is_last
        expert_share = max(end - max(start, leading), 0) / (model.layers - leading)
        stages.append(
            Stage(number, is_last, end - start, expert_share, max(kept, 1) / (kv_layers + draft_layers))
        )
    return stages


def on_stage(pools: Pools, stage: Stage) -> Pools:
    """Pools that were sized for all layers, with the bytes of one GPU of the stage."""
    share = stage.kv_share
    return replace(
        pools,
        groups=tuple(replace(group, block_bytes=round(group.block_bytes * share)) for group in pools.groups),
        size_bytes=round(pools.size_bytes * share),
        beside_token_bytes=pools.beside_token_bytes * share,
    )
