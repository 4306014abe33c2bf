"""The radix scheduler's part of the core's initial state: an empty tree, its pools and a scheduler for each rank."""

import math
from typing import Any

import numpy as np

from kvsim.simulation.timing_state import picoseconds
from kvsim.spec import Deployment, RadixOptions, Role
from kvsim_kernels.jit import Table, assign
from kvsim_kernels.sim.cache.heap import Entry, Heap
from kvsim_kernels.sim.lists import FreeList
from kvsim_kernels.sim.radix import state
from kvsim_kernels.sim.radix.state import FULL, KINDS, SLAB_NODES, STATE, WINDOW, QueuePolicy, WritePolicy
from kvsim_kernels.sim.state import NEVER, PS_PER_S, GroupKind

_STATE_KERNEL_TOKENS = 64
_LONGEST_STRIDE = 256
_STRIDES_IN_POOL = 1024  # so that what decoding requests take early is next to none of the pool
_CLIPPED_OUTPUT_TOKENS = 4096
_DECODER_OUTPUT_TOKENS = 512
_WHOLE_OUTPUT_TOKENS = 2**31
_SMALL_DECODER_REQUESTS = 32  # up to this limit, a decoder allocates for three times as many as it runs
_WRITE_POLICIES = {
    "write_through": WritePolicy.THROUGH,
    "write_through_selective": WritePolicy.SELECTIVE,
    "write_back": WritePolicy.BACK,
}
_QUEUE_POLICIES = {
    "fcfs": QueuePolicy.FCFS,
    "lpm": QueuePolicy.LONGEST_PREFIX,
    "shortest-prefill-first": QueuePolicy.SHORTEST_PREFILL,
}


def _pools(role: Role) -> list[state.Pool]:
    """A rank's pools by kind. Window KV that is never cached lives outside them."""
    pools = [state.Pool() for _ in range(KINDS)]
    for group_id, group in enumerate(role.groups):
        kind = GroupKind[group.kind.upper()]
        if kind != WINDOW or group.cached:
            unit = 1 if kind == STATE else group.span_tokens
            size, host_size = group.pool_blocks * unit, group.host_blocks * unit if role.host else 0
            pools[kind] = state.Pool(
                size=size,
                free=size,
                host_size=host_size,
                host_free=host_size,
                reach=1 if kind == STATE else group.window_tokens,
                group=group_id,
                unit_bytes=group.block_bytes / unit,
            )
    return pools


def _rules(role: Role, only_decodes: bool) -> state.Rules:
    options = role.engine
    assert isinstance(options, RadixOptions)
    page, pools = role.groups[0].span_tokens, _pools(role)
    has_state = pools[STATE].size > 0
    replayed = pools[WINDOW].reach if options.decoder_replay else 0
    state_grid = math.lcm(page, _STATE_KERNEL_TOKENS) if has_state else page
    state_interval = math.lcm(state_grid, options.state_track_interval)
    output_reserve = _WHOLE_OUTPUT_TOKENS if options.reserves_whole_output else _CLIPPED_OUTPUT_TOKENS
    return state.Rules(
        page=page,
        write_policy=_WRITE_POLICIES[role.host.policy] if role.host else WritePolicy.NONE,
        reclaims_duplicates=options.write_back_reclaims_copies,
        # A state is no use without the window before it, so the request keeps that too.
        window_lag=math.ceil(pools[WINDOW].reach / page) * page + replayed + has_state * state_interval,
        retires_in_prefill=options.frees_window_in_prefill or not role.prefix_caching,
        keeps_forks=has_state or options.keeps_window_at_forks,
        inserts_past_fork=options.inserts_past_fork,
        unmatched_tail=max(1, replayed),
        replay=max(group.window_tokens for group in role.groups) if options.encoder_replay else 0,
        state_grid=state_grid,
        state_interval=state_interval,
        state_every_chunk=options.keeps_state_every_chunk,
        request_states=options.request_states * has_state,
        prefill_spare=page * options.spare_page,
        decode_spare=page * options.decode_spare_page,
        stride=math.ceil(min(_LONGEST_STRIDE, pools[FULL].size / _STRIDES_IN_POOL) / page) * page,
        output_reserve=_DECODER_OUTPUT_TOKENS if only_decodes else output_reserve,
        receiving_slots=2 * role.max_running if role.max_running <= _SMALL_DECODER_REQUESTS else 0,
        queue_policy=_QUEUE_POLICIES[options.queue],
        refreshes_waiting=options.refreshes_waiting,
        looks_up_when_spent=options.looks_up_when_spent,
        delayer=options.prefill_delayer,
        delayer_watermark=options.delayer_low_watermark,
        fetch_timeout_ps=picoseconds(options.fetch_timeout_s)
        if options.fetch_timeout_s < math.inf
        else NEVER,
        fetch_timeout_token_ps=options.fetch_timeout_token_s * PS_PER_S,
        fetch_retries=options.fetch_retries,
        host_only_stages=options.host_only_stages,
    )


def _trees(ranks: int, nodes: int) -> dict[str, Any]:
    """Node r + 1 is the root of rank r: always locked, and on both GPU and host."""
    slabs = 2 * nodes // SLAB_NODES + 1
    rows = slabs * SLAB_NODES
    tables: dict[str, Any] = {
        "nodes": Table(state.Node, rows),
        "components": Table(state.NodeComponent, rows * KINDS),
        "slabs": Table(state.Slab, slabs),
    }
    for node in range(ranks + 1):
        slab = tables["slabs"][node // SLAB_NODES]
        assign(slab, taken=2 * slab.taken + 1, count=slab.count + 1)
    roots = range(1, ranks + 1)
    for root in roots:
        assign(tables["nodes"][root], ref_count=1, next_duplicate=root, previous_duplicate=root)
        assign(tables["components"][root * KINDS + FULL], on_gpu=True, on_host=True)
    return tables | {
        "radix_schedulers": Table.of(state.Scheduler, [state.Scheduler(root=root) for root in roots]),
        "component_places": np.zeros(rows * KINDS, np.int32),
        "path_nodes": np.zeros(rows, np.int32),
        "planned_components": np.zeros(rows * KINDS, np.int32),
        "leaving_nodes": np.zeros(rows, np.int32),
    }


def _heaps(victim_rooms: list[int], milestone_rooms: list[int]) -> dict[str, Any]:
    rooms = [*victim_rooms, *milestone_rooms]
    ends = np.cumsum(rooms).tolist()
    heaps = [Heap(first=end - room, room=room) for end, room in zip(ends, rooms, strict=True)]
    return {
        "victims": Table.of(Heap, heaps[: len(victim_rooms)]),
        "milestones": Table.of(Heap, heaps[len(victim_rooms) :]),
        "heap_entries": Table(Entry, sum(rooms) + 1),
    }


def radix_members(deployment: Deployment, slots: int, expected_nodes: int) -> dict[str, Any]:
    """The members of `RadixState`, for `slots` requests in flight. Under the paged scheduler they are empty."""
    roles = [role for role in deployment.roles if isinstance(role.engine, RadixOptions)]
    slots = slots if roles else 0
    rank_roles = [role for role in roles for _ in range(role.ranks)]
    ranks, workers = len(rank_roles), sum(role.workers for role in roles)
    pools = [pool for role in rank_roles for pool in _pools(role)]
    pages = [
        size // (1 if index % KINDS == STATE else rank_roles[index // KINDS].groups[0].span_tokens)
        for index, pool in enumerate(pools)
        for size in (pool.size, pool.host_size)
    ]
    nodes = min(expected_nodes, sum(pages)) + ranks + 2
    rank_nodes = expected_nodes // max(1, ranks)
    return {
        **_trees(ranks, nodes),
        **_heaps(
            [min(count, nodes, rank_nodes) for count in pages],
            [min(role.max_running, slots) for role in rank_roles],
        ),
        "radix_shared": state.RadixShared(nodes=ranks + 1, copy_round=1),
        "radix_rules": Table.of(state.Rules, [_rules(role, index > 0) for index, role in enumerate(roles)]),
        "paces": Table(state.Pace, workers),
        "recent_batches": np.zeros(workers * state.RECENT_BATCHES, np.int64),
        "radix_pools": Table.of(state.Pool, pools),
        "radix_requests": Table(state.RadixRequest, slots),
        "request_places": np.zeros(slots, np.int32),
        "chains": Table(state.ChainIndex, slots + nodes),
        "free_chains": FreeList(used=slots - 1),  # the rows before are the requests' locks
        "chain_buckets": np.zeros(1 << (nodes // 8).bit_length(), np.int32),
    }
