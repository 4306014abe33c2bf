"""vLLM's one pool: how many blocks it has, and the rules by which they are kept."""

import math
from itertools import product
from typing import Any

from kvsim.engines.pools import Pools
from kvsim.engines.role import RoleConfig
from kvsim.engines.vllm.paging import cache_groups
from kvsim.spec import CacheGroup, PagedOptions
from kvsim.util.units import format_bytes, format_gib

Groups = tuple[CacheGroup, ...]


def vllm_pools(role: RoleConfig, budget_bytes: int | None) -> Pools:
    groups = cache_groups(role)
    span, block_bytes = groups[0].span_tokens, groups[0].block_bytes
    blocks, working = _count_blocks(role, groups, budget_bytes)
    if (most_tokens := role.settings.max_pool_tokens) and most_tokens // span < blocks:
        blocks, working = most_tokens // span, f"max_pool_tokens / {span:,}"
    if blocks < 2:
        key = "kv_pool" if role.settings.kv_pool else "memory_fraction"
        raise role.refusal(key, f"{working} = {blocks} blocks, and vLLM keeps one back; give the pool more")
    options = _options(role, groups, blocks - 1)
    role.step("GPU pool", f"{blocks:,} blocks", f"{working}; vLLM keeps one back")
    role.step("Context that fits", f"{(blocks - 1) * span:,} tokens", f"on each rank, at {span:,} a block")
    request = _request_blocks(role, groups, options.async_scheduling, options.mid_chunk_checkpoint)
    if len(groups) > 1:
        _note_checkpoint(role, groups)
        working = f"{blocks:,} x {role.max_context_tokens:,} / {request:,} blocks for the longest request"
        role.step("vLLM would log", f"{blocks * role.max_context_tokens // request:,} tokens", working)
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
        return logged_tokens // span * len(
            groups
        ), f"{logged_tokens:,} logged tokens / {span:,} x {len(groups)} groups"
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
    limit, in_flight = role.max_context_tokens, role.chunk_tokens * (2 if is_async else 1)
    blocks = 0
    for group in groups:
        if group.kind == "full":
            blocks += math.ceil(limit / group.span_tokens)
        elif group.kind == "window":
            held_tokens = min(group.window_tokens - 1 + in_flight, limit)
            blocks += group.copies * (math.ceil(held_tokens / group.span_tokens) + 1)
        else:
            blocks += 2 + role.checkpoint.draft_tokens + has_mid_chunk if group.cached else 1
    return blocks


def _note_checkpoint(role: RoleConfig, groups: Groups) -> None:
    full, *others = groups
    blocks = sum(
        math.ceil((group.window_tokens - 1) / group.span_tokens) if group.kind == "window" else 1
        for group in others
        if group.cached
    )
    working = f"{format_bytes(blocks * full.block_bytes)}, or {blocks * full.span_tokens:,} tokens of context"
    role.step("A checkpoint", f"{blocks} blocks", working if blocks else "a hit runs its last window again")


def _is_async(role: RoleConfig, groups: Groups) -> bool:
    return any(group.kind == "window" for group in groups) and role.fill("async_scheduling", True)


def _has_mid_chunk(role: RoleConfig) -> bool:
    recurrent = role.model.recurrent
    return bool(recurrent and recurrent.mid_chunk_checkpoint and role.rules.switches["mid_chunk_checkpoint"])


def _options(role: RoleConfig, groups: Groups, usable_blocks: int) -> PagedOptions:
    switches, draft = role.rules.switches, role.checkpoint.draft
    retention: int | str = 0
    if any(group.cached for group in groups[1:]):
        # 0.29 keeps no state that a hit could use once drafting has taken its last block, so it keeps them all.
        is_sparse = role.rules.since("0.30" if draft and role.model.recurrent else "0.29")
        retention = role.fill("retention_interval", 0 if is_sparse else "all")
    looks_ahead = bool(draft and not draft.is_parallel and switches["key_covers_next_token"])
    return PagedOptions(
        pool_blocks=usable_blocks,
        long_prefill_threshold=role.settings.long_prefill_threshold,
        match_unit=_match_unit(role, groups),
        retention_interval=retention if isinstance(retention, int) else None,
        replay_tokens=role.window_tokens if role.encoder_replay else 0,
        drop_last_block=bool(draft) and switches["drop_last_block"],
        lookahead_tokens=int(looks_ahead),
        mid_chunk_checkpoint=_has_mid_chunk(role),
        async_scheduling=_is_async(role, groups),
        **role.rules.core_switches,
        **_connector(role, groups),
    )


def _connector(role: RoleConfig, groups: Groups) -> dict[str, Any]:
    backend, rules = role.scenario.host.backend, role.rules
    if backend == "offloading":
        return {
            "store_continues_hit": True,
            "store_renews_at_admission": rules.release not in ("0.31", "0.32"),
            "store_renews_at_finish": True,
        }
    if backend == "lmcache":
        in_process = role.scenario.host.scope == "rank"
        has_states = any(group.kind == "state" for group in groups)
        asked = role.scenario.switches.lmcache_skips_retried  # only the server's connector has that fault
        return {
            "store_renews_at_finish": True,
            "store_copies_in_step": in_process and role.name != "decode" and not has_states,
            "lmcache_skips_retried": bool(asked) if in_process else rules.switches["lmcache_skips_retried"],
        }
    return {}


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
        role.notes.warn_inert(f"{role.name}.match_unit", obstacle)
    unit = asked or (block if role.rules.switches["dcp_implies_match_unit"] else 0)
    return 0 if obstacle or unit == math.lcm(*spans) else unit
