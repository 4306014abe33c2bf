"""vLLM's one pool: the memory that is left for it, how many blocks it has, and the rules by which they are kept."""

import math
from dataclasses import replace
from itertools import product

from kvsim.catalog.gpu import vendor_of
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
from kvsim.engines.vllm.paging import cache_groups
from kvsim.spec import CacheGroup, PagedOptions
from kvsim.util.units import GIB, MIB, format_bytes, format_gib

Groups = tuple[CacheGroup, ...]

_RUNTIME_BYTES = 0.35 * GIB  # kernels and library handles that load during the first step
_NVLINK_BYTES = 1.45 * GIB  # the buffers of the all-reduces that need NVLink or its like
_SAMPLER_BYTES = 14  # for each logit: its FP32 copies, and the sort for top-p
_PLAIN_SAMPLER_BYTES = 6  # the logit and one FP32 copy
_MLA_CONTEXT_TOKENS = 65_536  # that one pass projects up to whole heads
_INDEX_KEYS_PER_TOKEN = 40  # of the context limit, in the indexer's gather buffer
_INDEX_LOGIT_BYTES = 512 * MIB
_GRAPHS_FROM, _EARLY_RUNNER_FROM, _DENSE_GRAPHS_FROM = (0, 21), (0, 23), (0, 29)
_ONE_COMMUNICATOR_FROM, _MEASURES_FROM = (0, 27), (0, 34)


def allowance(role: RoleConfig) -> Allowance:
    """vLLM runs the largest step that it allows, and gives the pool what is left."""
    gpu, version = role.gpu, role.version
    measures = version >= _MEASURES_FROM
    fraction = role.fill("memory_fraction", 1.0 if measures else 0.92 if version >= (0, 20) else 0.9)
    # Dense models were the first on the second model runner, which at first profiled no graphs and no top-p.
    is_early_runner = version >= _EARLY_RUNNER_FROM and not (role.model.experts or role.model.recurrent)
    is_early_runner &= version < _DENSE_GRAPHS_FROM
    logits = min(role.max_running, role.chunk_tokens) * role.model.vocabulary
    sampler = logits * (_PLAIN_SAMPLER_BYTES if is_early_runner else _SAMPLER_BYTES)
    hidden = role.chunk_tokens * role.model.hidden_size * BF16_BYTES
    peak = hidden + max(activation_bytes(role), sampler) + workspace_bytes(role) + _attention_bytes(role)
    # The first communicator is made before vLLM looks, and so is outside the fraction. Gathering the logits used to
    # make a second, and on AMD GPUs still does. Logs from Blackwell, where FlashInfer runs, still show as much.
    has_second = (
        version < _ONE_COMMUNICATOR_FROM or vendor_of(gpu.family) == "amd" or gpu.family == "blackwell"
    )
    links = link_bytes(role, _NVLINK_BYTES)
    inside = links if has_second else link_bytes(role, 0)
    overheads = {"libraries": _RUNTIME_BYTES + inside, "activations": peak}
    graphs = graph_bytes(role)
    if role.settings.reserve_graph_memory and version >= _GRAPHS_FROM and not is_early_runner:
        overheads["CUDA graphs"], graphs = graphs, 0
    if not measures:
        return Allowance(fraction, gpu.memory, overheads, CONTEXT_BYTES + graphs)
    margin = max((3 if vendor_of(gpu.family) == "amd" else 1) * GIB, 0.75 * peak)
    if (lacking := CONTEXT_BYTES + links - inside + margin - (1 - fraction) * gpu.memory) > 0:
        overheads["margin"] = lacking
        if fraction < 1:
            highest = fraction - lacking / gpu.memory
            role.warn(
                "memory_fraction", f"{fraction:g} acts as {highest:.3f}, since vLLM keeps a margin free"
            )
    return Allowance(fraction, gpu.memory, overheads, 0)


def _attention_bytes(role: RoleConfig) -> float:
    """vLLM's buffers for the context of latent attention, and for that of its indexers."""
    layers, limit = role.model.attention[0], role.max_context_tokens
    if indexed := [each for each in role.model.attention if each.indexers and each.latent_dim]:
        key_bytes = max(
            role.cache.index_key_bytes(each) / (each.compression * each.index_compression or 1)
            for each in indexed
        )
        return _INDEX_KEYS_PER_TOKEN * limit * key_bytes + _INDEX_LOGIT_BYTES
    if not layers.latent_dim:
        return 0
    values = layers.latent_dim + layers.heads / role.settings.tp * (layers.head_dim + layers.value_dim)
    return min(8 * limit, _MLA_CONTEXT_TOKENS) * values * BF16_BYTES


def size_pools(role: RoleConfig, budget_bytes: int | None) -> Pools:
    groups = cache_groups(role)
    span, block_bytes = groups[0].span_tokens, groups[0].block_bytes
    blocks, working = _count_blocks(role, groups, budget_bytes)
    if (most_tokens := role.settings.max_pool_tokens) and most_tokens // span < blocks:
        blocks, working = most_tokens // span, f"max_pool_tokens / {span:,}"
    if blocks < 2:
        key = "kv_pool" if role.settings.kv_pool else "memory_fraction"
        raise role.refusal(key, f"{working} = {blocks} blocks, and vLLM keeps one back; give the pool more")
    options = _options(role, groups, blocks - 1)
    role.derive("GPU pool", f"{blocks:,} blocks", f"{working}; vLLM keeps one back")
    role.derive("Context that fits", f"{(blocks - 1) * span:,} tokens", f"on each rank, at {span:,} a block")
    request = _request_blocks(role, groups, options.async_scheduling, options.mid_chunk_checkpoint)
    if len(groups) > 1:
        _derive_checkpoint(role, groups)
        working = f"{blocks:,} x {role.max_context_tokens:,} / {request:,} blocks for the longest request"
        role.derive("vLLM would log", f"{blocks * role.max_context_tokens // request:,} tokens", working)
    scratch = request - math.ceil(role.max_context_tokens / span)
    return Pools(groups, options, blocks * block_bytes, (blocks - 1) * span, scratch_tokens=scratch * span)


def _count_blocks(role: RoleConfig, groups: Groups, budget_bytes: int | None) -> tuple[int, str]:
    pool, full = role.settings.kv_pool, groups[0]
    if budget_bytes is not None:
        return budget_bytes // full.block_bytes, f"{format_gib(budget_bytes)} / {full.block_bytes:,} B"
    assert pool is not None
    if pool.unit == "blocks":
        return pool.amount, "as given"
    if pool.unit == "tokens" or len(groups) == 1:
        return pool.amount // full.span_tokens, f"{pool.amount:,} tokens / {full.span_tokens:,}"
    return _blocks_from_log(role, groups, pool.amount)


def _blocks_from_log(role: RoleConfig, groups: Groups, logged_tokens: int) -> tuple[int, str]:
    """vLLM logs blocks x context limit / the blocks of one longest request.

    Two settings that few users know bear on that request. A whole number of blocks gives the logged figure
    back only under the right ones, so the others are tried if the scenario's own do not.
    """
    if role.version < (0, 21):  # these logged one group's share of the blocks
        span = min(group.span_tokens for group in groups)
        working = f"{logged_tokens:,} logged tokens / {span:,} x {len(groups)} groups"
        return logged_tokens // span * len(groups), working
    limit, is_async, mid_chunk = role.max_context_tokens, _is_async(role, groups), _has_mid_chunk(role)
    requests = [
        _request_blocks(role, groups, *settings)
        for settings in product((is_async, not is_async), (mid_chunk, not mid_chunk))
    ]
    exact = (
        each for each in requests if round(logged_tokens * each / limit) * limit // each == logged_tokens
    )
    request = next(exact, requests[0])
    working = f"{logged_tokens:,} logged tokens x {request:,} blocks for the longest request / {limit:,}"
    return round(logged_tokens * request / limit), working


def _request_blocks(role: RoleConfig, groups: Groups, is_async: bool, has_mid_chunk: bool) -> int:
    limit, in_flight = role.max_context_tokens, role.chunk_tokens * (role.settings.pp + is_async)
    blocks = 0
    for group in groups:
        if group.kind == "full":
            blocks += math.ceil(limit / group.span_tokens)
        elif group.kind == "window":
            slides = not group.chunked  # and so can start inside a block
            held_tokens = min(group.window_tokens - slides + in_flight, limit)
            blocks += group.copies * (math.ceil(held_tokens / group.span_tokens) + slides)
        else:
            blocks += 2 + role.checkpoint.draft_tokens + has_mid_chunk if group.cached else 1
    return blocks


def _derive_checkpoint(role: RoleConfig, groups: Groups) -> None:
    full, *others = groups
    if any(group.chunked for group in others):
        role.derive("A checkpoint", "0 blocks", "a hit can always resume at the start of an attention chunk")
        return
    blocks = sum(
        math.ceil((group.window_tokens - 1) / group.span_tokens) if group.kind == "window" else 1
        for group in others
        if group.cached
    )
    working = f"{format_bytes(blocks * full.block_bytes)}, or {blocks * full.span_tokens:,} tokens of context"
    role.derive("A checkpoint", f"{blocks} blocks", working if blocks else "a hit runs its last window again")


def _is_async(role: RoleConfig, groups: Groups) -> bool:
    return any(group.kind == "window" for group in groups) and role.fill("async_scheduling", True)


def _has_mid_chunk(role: RoleConfig) -> bool:
    recurrent = role.model.recurrent
    return bool(recurrent and recurrent.mid_chunk_checkpoint and role.rules.switches["mid_chunk_checkpoint"])


def _options(role: RoleConfig, groups: Groups, usable_blocks: int) -> PagedOptions:
    switches, draft = role.rules.switches, role.checkpoint.draft
    retention: int | str = 0
    if any(layers.chunked for layers in role.model.attention):
        retention = "all"
        if role.settings.retention_interval is not None:
            role.log.warn_inert(f"{role.name}.retention_interval", "chunked attention keeps every block")
    elif any(group.cached for group in groups[1:]):
        # 0.29 keeps no state that a hit could use once drafting has taken its last block, so it keeps them all.
        is_sparse = role.rules.since("0.30" if draft and role.model.recurrent else "0.29")
        retention = role.fill("retention_interval", 0 if is_sparse else "all")
    looks_ahead = bool(draft and not draft.is_parallel and switches["key_covers_next_token"])
    return replace(
        PagedOptions(usable_blocks, **role.engine.scheduler_switches(switches)),
        long_prefill_threshold=role.settings.long_prefill_threshold,
        match_unit=_match_unit(role, groups),
        retention_interval=retention if isinstance(retention, int) else None,
        replay_tokens=role.window_tokens if role.encoder_replay else 0,
        drop_last_block=bool(draft) and switches["drop_last_block"],
        lookahead_tokens=int(looks_ahead),
        mid_chunk_checkpoint=_has_mid_chunk(role),
        async_scheduling=_is_async(role, groups),
    )


def _match_unit(role: RoleConfig, groups: Groups) -> int:
    spans = [group.span_tokens for group in groups if group.cached]
    asked, block = role.settings.match_unit, math.gcd(*spans)
    if asked and block % asked:
        raise role.refusal(
            "match_unit",
            f"{asked} does not divide the block: {block} = {block // asked} x {asked} + {block % asked}."
            f" Use a divisor, such as {math.gcd(block, 128)}",
        )
    obstacle = ""
    if {group.kind for group in groups} != {"full", "state"}:
        obstacle = "hits inside a block need recurrent layers, and no window layers"
    elif role.settings.dcp > 1 and not role.rules.switches["dcp_sub_block_hits"]:
        obstacle = "under DCP hits end on whole blocks, unless switches.dcp_sub_block_hits is on"
    if asked and obstacle:
        role.log.warn_inert(f"{role.name}.match_unit", obstacle)
    unit = asked or (block if role.rules.switches["dcp_implies_match_unit"] else 0)
    return 0 if obstacle or unit == math.lcm(*spans) else unit
