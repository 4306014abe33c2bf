"""TensorRT-LLM's pool: its share of the memory that is left, and the rules by which it admits and keeps."""

import math

from kvsim.engines.base import Allowance, Pools
from kvsim.engines.memory import (
    BF16_BYTES,
    CONTEXT_BYTES,
    activation_bytes,
    graph_bytes,
    link_bytes,
    workspace_bytes,
)
from kvsim.engines.role import RoleConfig
from kvsim.engines.trtllm.paging import cache_groups
from kvsim.spec import CacheGroup, PagedOptions
from kvsim.util.units import GIB, format_gib
from kvsim.workload import generator_of
from kvsim.workload.fixed import FIXED

Groups = tuple[CacheGroup, ...]

# No logged pool has checked these two. They are vLLM's, which loads the same libraries.
_RUNTIME_BYTES = 0.35 * GIB
_NVLINK_BYTES = 1.45 * GIB


def allowance(role: RoleConfig) -> Allowance:
    """It runs the largest step that it allows, and gives the pool a share of what is then free."""
    hidden = role.chunk_tokens * role.model.hidden_size * BF16_BYTES
    overheads = {
        "libraries": CONTEXT_BYTES + _RUNTIME_BYTES + link_bytes(role, _NVLINK_BYTES),
        "activations": hidden + activation_bytes(role) + workspace_bytes(role),
    }
    if role.name != "prefill":
        overheads["CUDA graphs"] = graph_bytes(role)
    return Allowance(role.fill("memory_fraction", 0.9), role.gpu.memory, overheads, 0, of_remainder=True)


def size_pools(role: RoleConfig, budget_bytes: int | None) -> Pools:
    groups, pool = cache_groups(role), role.settings.kv_pool
    span, block_bytes = groups[0].span_tokens, groups[0].block_bytes
    if budget_bytes is not None:
        blocks, working = budget_bytes // block_bytes, f"{format_gib(budget_bytes)} / {block_bytes:,} B"
    else:
        assert pool is not None
        tokens = pool.amount * (role.block_size if pool.unit == "blocks" else 1)
        blocks, working = tokens // span, f"{tokens:,} tokens / {span:,}"
    if (most_tokens := role.settings.max_pool_tokens) and most_tokens // span < blocks:
        blocks, working = most_tokens // span, f"max_pool_tokens / {span:,}"
    if blocks < 1:
        key = (
            "max_pool_tokens"
            if most_tokens and most_tokens < span
            else "kv_pool"
            if pool
            else "memory_fraction"
        )
        raise role.refusal(key, f"{working} is less than one block; give the pool more")
    role.derive("GPU pool", f"{blocks:,} blocks", working)
    role.derive("Context that fits", f"{blocks * span:,} tokens", f"on each rank, at {span:,} a block")
    scratch = sum(_scratch_blocks(role, group) for group in groups[1:])
    options = _options(role, groups, blocks)
    return Pools(groups, options, blocks * block_bytes, blocks * span, scratch_tokens=scratch * span)


def _scratch_blocks(role: RoleConfig, group: CacheGroup) -> int:
    if group.kind == "state":
        return 2 + role.checkpoint.draft_tokens
    held_tokens = min(group.window_tokens - 1 + role.chunk_tokens, role.max_context_tokens)
    return math.ceil(held_tokens / group.span_tokens) + 1


def _options(role: RoleConfig, groups: Groups, blocks: int) -> PagedOptions:
    policy = role.fill("capacity_policy", "guaranteed-no-evict")
    reserves = policy != "max-utilization"
    if role.settings.reserved_output_tokens and (role.name == "prefill" or not reserves):
        reason = "a prefill worker samples one token" if reserves else f"{policy} reserves no output"
        role.log.warn_inert(f"{role.name}.reserved_output_tokens", reason)
    has_states = bool(role.model.recurrent)
    wait_steps, wait_tokens = _batch_wait(role)
    return PagedOptions(
        blocks,
        match_unit=role.block_size if has_states else 0,
        retention_interval=_retention(role, groups),
        replay_tokens=role.window_tokens if role.encoder_replay else 0,
        keeps_aligned_end=False,
        retires_old_states=role.rules.switches["retires_old_states"],
        whole_prompts=not _chunks_prefill(role),
        reserves_output=reserves,
        reserved_output_tokens=(role.settings.reserved_output_tokens or 0)
        * (role.name != "prefill")
        * reserves,
        admits_when_idle=policy == "static-batch",
        batch_wait_steps=wait_steps,
        batch_wait_tokens=wait_tokens,
        caches_after_prefill=True,
        defers_shared_prefix=policy != "static-batch",
        partial_hits=_has_partial_hits(role),
        loads_take_slots=True,
        rank_policy="least-loaded",
    )


def _batch_wait(role: RoleConfig) -> tuple[int, int]:
    steps, ratio = role.settings.batch_wait_steps, role.settings.batch_wait_ratio
    if role.name != "serving":
        obstacle = "only a worker that both prefills and decodes holds prompts back"
    elif role.settings.dp > 1:
        obstacle = "DP ranks hold no prompts back this way"
    elif not (steps and ratio):
        obstacle = "it takes both batch_wait_steps and batch_wait_ratio"
    else:
        return steps, math.ceil(ratio * role.chunk_tokens)
    for key, value in (("batch_wait_steps", steps), ("batch_wait_ratio", ratio)):
        if value:
            role.log.warn_inert(f"{role.name}.{key}", obstacle)
    return 0, 0


def _retention(role: RoleConfig, groups: Groups) -> int | None:
    """Plain windows are all kept. States and compressed models' windows would crowd out the context."""
    if not any(group.cached for group in groups[1:]):
        if role.settings.retention_interval is not None and role.window_tokens and not role.encoder_replay:
            role.log.warn_inert(f"{role.name}.retention_interval", "window layers keep their KV whole")
        return 0
    is_sparse = role.model.recurrent or role.model.traits.is_compressed
    retention: int | str = role.fill("retention_interval", 0 if is_sparse else "all")
    return retention if isinstance(retention, int) else None


def _has_partial_hits(role: RoleConfig) -> bool:
    obstacles = {
        "prefix caching is off": not role.prefix_caching,
        "a decode worker receives whole blocks": role.name == "decode",
        "a hit ends where a state was kept": role.model.recurrent,
        "a hit runs its last window again": role.encoder_replay,
    }
    if obstacle := next((reason for reason, holds in obstacles.items() if holds), None):
        if role.settings.partial_reuse is not None:
            role.log.warn_inert(f"{role.name}.partial_reuse", obstacle)
        return False
    return role.fill("partial_reuse", True)


def _chunks_prefill(role: RoleConfig) -> bool:
    """The engine's default is off. Where that could reject prompts, whoever runs them has turned it on."""
    asked, scenario, chunk = role.settings.chunked_prefill, role.scenario, role.chunk_tokens
    if role.name == "decode":
        if asked is not None:
            role.log.warn_inert("decode.chunked_prefill", "a decode worker does not prefill")
        return True
    longest = role.max_context_tokens
    if generator_of(scenario) is FIXED:
        longest = min(longest, FIXED.settings_in(scenario).input_tokens)
    if longest > chunk and not asked:
        effect = "is off, so" if asked is False else "is taken to be on; by default it is off, and"
        role.warn("chunked_prefill", f"{effect} TensorRT-LLM rejects prompts of over {chunk:,} tokens")
    return role.fill("chunked_prefill", longest > chunk)
