"""The paged scheduler's part of the core's initial state."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kvsim.simulation.cache_state import CacheBuilder
from kvsim.spec import CacheGroup, Deployment, PagedOptions, Role
from kvsim_kernels.jit import Table
from kvsim_kernels.sim.lists import FreeList, LinkedList
from kvsim_kernels.sim.paged import state
from kvsim_kernels.sim.paged.state import DENSE, GroupRules, HostMode, Rules
from kvsim_kernels.sim.paths import ENDLESS
from kvsim_kernels.sim.state import GroupKind

_LARGE_TIER_TOKENS = 2**22
_SWITCHES = (
    "drop_last_block",
    "mid_chunk_checkpoint",
    "async_scheduling",
    "threshold_spares_lone_request",
    "keeps_aligned_end",
    "retires_old_states",
    "host_refresh_on_hit",
    "host_evicts_tail_first",
    "host_stores_last_step",
    "host_continues_attention_hit",
    "lazy_scans_from_front",
    "store_continues_hit",
    "store_renews_at_admission",
    "store_renews_at_finish",
    "store_copies_in_step",
    "store_skips_retried",
    "store_trusts_gpu_hit",
    "store_renews_hit_only",
    "store_serves_whole_prompt",
    "whole_prompts",
    "reserves_output",
    "admits_when_idle",
    "defers_shared_prefix",
    "loads_take_slots",
)


def _is_exclusive(role: Role) -> bool:
    return role.host is not None and role.host.policy == "write_back"


def _host_mode(role: Role) -> HostMode:
    if role.host is None or _is_exclusive(role) or not role.prefix_caching:
        return HostMode.NONE
    return HostMode[role.host.policy.upper()]


def _can_defer_output(role: Role, options: PagedOptions) -> bool:
    """The refresh at a request's end moves its output to the back of the host's queue, wherever it was.

    Where it was matters only if the whole host pool turns over while one request decodes, as a small one can.
    """
    if role.host is None or _host_mode(role) != HostMode.EAGER or not options.host_refresh_on_hit:
        return False
    return role.host.blocks * role.groups[0].span_tokens >= _LARGE_TIER_TOKENS


def _lazy_depth(role: Role) -> int:
    """Twice what one step can allocate, by the engine's own estimate."""
    blocks = 0
    for group in role.groups:
        if group.kind == "state":
            blocks += 2 * group.cached
        elif group.kind == "window" and group.cached:
            blocks += math.ceil(group.window_tokens / group.span_tokens) + 1
        else:
            blocks += math.ceil(role.chunk_tokens / group.span_tokens) * group.copies
    return 2 * blocks


def _decode_slack(role: Role, drafts: int) -> int:
    blocks = 1
    for group in role.groups[1:]:
        covered = math.ceil((group.window_tokens + 2 * drafts) / group.span_tokens)
        blocks += (covered + 2) * group.copies
    return blocks


def _rules(deployment: Deployment, role: Role, options: PagedOptions) -> Rules:
    cached = [group for group in role.groups if group.cached and role.prefix_caching]
    state_span = next((group.span_tokens for group in cached if group.kind == "state"), 0)
    block = math.lcm(role.groups[0].span_tokens, *(group.span_tokens for group in cached))
    part_blocks = state_span > 0 and options.match_unit > 0 and all(g.kind != "window" for g in cached)
    alignment = min(options.match_unit, block) if part_blocks else block
    prefills = role.prefix_caching and role is not deployment.decode
    return Rules(
        pool_blocks=options.pool_blocks,
        threshold=options.long_prefill_threshold,
        scheduler_block=block,
        alignment=alignment,
        checkpoints_before_drop=options.checkpoints_before_drop and options.drop_last_block,
        end_margin=max(1, options.lookahead_tokens) if options.keeps_aligned_end else 0,
        state_span=state_span,
        retention=DENSE if options.retention_interval is None else options.retention_interval,
        replay=options.replay_tokens,
        has_connector=bool((role.host and not _is_exclusive(role)) or role.uses_store or deployment.decode),
        host_mode=_host_mode(role),
        defers_output=len(cached) == 1 and _can_defer_output(role, options),
        exclusive_host=_is_exclusive(role),
        batch_wait_steps=options.batch_wait_steps,
        batch_wait_tokens=options.batch_wait_tokens,
        reserved_output=options.reserved_output_tokens,
        caches_after_prefill=options.caches_after_prefill and prefills,
        partial_hits=options.partial_hits and prefills,
        lazy_depth=_lazy_depth(role),
        decode_slack=_decode_slack(role, deployment.draft_tokens),
        # The connector offers the same blocks to every tier.
        stores_output=role.uses_store and any(tier.stores_output for tier in deployment.tiers),
        **{switch: getattr(options, switch) for switch in _SWITCHES},
    )


def _group_rules(deployment: Deployment, role: Role, rules: Rules, group: CacheGroup) -> GroupRules:
    drafting = rules.drop_last_block and (group.holds_draft or not any(g.holds_draft for g in role.groups))
    if group.kind == "full":
        return GroupRules(shift=drafting, admission_cap=ENDLESS)
    span = group.span_tokens
    if group.kind == "state":
        period = 1 if rules.retention == DENSE else max(rules.retention > 0, rules.retention // span)
        return GroupRules(need=1, period=period, draft_states=deployment.draft_tokens * group.cached)
    in_flight = role.chunk_tokens * (1 + rules.async_scheduling)
    slides = not group.chunked
    widest = min(group.window_tokens - slides + in_flight, deployment.max_context_tokens)
    return GroupRules(
        need=math.ceil((group.window_tokens - 1) / span) + drafting,
        shift=drafting,
        period=(rules.scheduler_block if rules.retention == DENSE else rules.retention) // span,
        chunked=group.chunked,
        admission_cap=math.ceil(widest / span) + slides,
    )


def pack_windows(members: Mapping[str, Any]) -> None:
    """Pack each group that all roles, which may share a store, keep alike at every position where a hit can end."""
    roles = list(zip(members["roles"], members["paged_rules"], strict=False))
    for index in range(1, min((role.groups for role, _ in roles), default=0)):
        groups = [members["groups"][role.first_group + index] for role, _ in roles]
        patterns = set()
        for group, (role, rules) in zip(groups, roles, strict=True):
            kept = members["group_rules"][role.first_group + index]
            is_dense = kept.need < kept.period == rules.alignment // group.span
            packs = is_dense and group.kind == GroupKind.WINDOW and group.cached and not kept.chunked
            patterns.add((kept.period, kept.need, kept.need - kept.shift) if packs else (0, 0, 0))
        for group in groups if len(patterns) == 1 else ():
            group.period, group.kept, group.lead = next(iter(patterns))


def paged_members(deployment: Deployment, caches: CacheBuilder, slots: int) -> dict[str, Any]:
    """Under the radix scheduler the tables are there, and empty."""
    rules, group_rules, schedulers = [], [], []
    for role in deployment.roles:
        if not isinstance(role.engine, PagedOptions):
            slots = 0
            continue
        rules.append(_rules(deployment, role, role.engine))
        group_rules += [_group_rules(deployment, role, rules[-1], group) for group in role.groups]
        schedulers += [
            state.Scheduler(
                gpu_pool=caches.add_pool(role.engine.pool_blocks),
                gpu_namespace=caches.add_namespaces(role),
                host_pool=caches.add_pool(role.host.blocks) if role.host else 0,
                host_namespace=caches.add_namespaces(role),
            )
            for _ in range(role.ranks)
        ]
    groups = max(len(role.groups) for role in deployment.roles)
    return {
        "paged_rules": Table.of(Rules, rules),
        "group_rules": Table.of(GroupRules, group_rules),
        "paged_schedulers": Table.of(state.Scheduler, schedulers),
        "copy_sources": Table(state.BlockTable, len(schedulers)),
        "copying": Table(LinkedList, len(schedulers)),
        "late": Table(LinkedList, len(schedulers)),
        "finishing": Table(LinkedList, len(schedulers)),
        "paged_requests": Table(state.PagedRequest, slots),
        "host_hits": Table(state.BlockTable, slots),
        "block_tables": Table(state.BlockTable, slots * groups),
        "block_ranges": Table(state.BlockRange, 32 * slots),
        "copies": Table(state.Copy, 8 * slots),
        "free_ranges": FreeList(),
        "free_copies": FreeList(),
        "changed": np.zeros(slots, np.int64),
    }
