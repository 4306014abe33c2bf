"""From a deployment and a load to the core's initial state."""

from typing import Any

import numpy as np

from kvsim.simulation.cache_state import CacheBuilder
from kvsim.simulation.eviction_state import eviction_members
from kvsim.simulation.link_state import Place, stored_bytes
from kvsim.simulation.paged_state import pack_windows, paged_members
from kvsim.simulation.radix_state import radix_members
from kvsim.simulation.room import Room, first_rows
from kvsim.simulation.timing_state import picoseconds, scaled_acceptance, timing_members
from kvsim.spec import Deployment, PagedOptions, Role
from kvsim.workload.replay.load import Load
from kvsim_kernels.jit import Table
from kvsim_kernels.sim import routers, state
from kvsim_kernels.sim.history import TARGET_CLASSES, Lane, PrefixHistory
from kvsim_kernels.sim.lists import FreeList, LinkedList
from kvsim_kernels.sim.loop import PagedSim, RadixSim, Sim
from kvsim_kernels.sim.routers import Policy
from kvsim_kernels.sim.state import GroupKind, RoleKind, SchedulerKind
from kvsim_kernels.sim.step_time import MAX_JUMP, TERMS
from kvsim_kernels.sim.timeline import Sample, Sampler

_SAMPLES = 512
_FIRST_SAMPLE_INTERVAL_S = 1.0
_ENDLESS_SPAN = 2**30
_POLICIES = {
    "round-robin": Policy.ROUND_ROBIN,
    "random": Policy.RANDOM,
    "consistent-hash": Policy.CONSISTENT_HASH,
    "least-loaded": Policy.LEAST_LOADED,
    "least-tokens": Policy.LEAST_TOKENS,
    "cache-aware": Policy.CACHE_AWARE,
    "kv-cost": Policy.KV_COST,
    "vllm-internal": Policy.QUEUE_WEIGHTED,
}


def _groups(role: Role) -> list[state.Group]:
    records = []
    for group in role.groups:
        cached = group.cached and role.prefix_caching
        # A state that is never cached is one block, overwritten in place.
        in_place = group.kind == "state" and not cached and isinstance(role.engine, PagedOptions)
        records.append(
            state.Group(
                kind=GroupKind[group.kind.upper()],
                span=_ENDLESS_SPAN if in_place else group.span_tokens,
                window=group.window_tokens,
                cached=cached,
                copies=group.copies,
                block_bytes=group.block_bytes,
                store_bytes=stored_bytes(role, group),
            )
        )
    return records


def _processes(role: Role) -> int:
    return role.workers * role.front_end_processes


def _role(
    deployment: Deployment, role: Role, role_kind: RoleKind, first_rank: int, first_group: int
) -> state.Role:
    paged = role.engine if isinstance(role.engine, PagedOptions) else None
    lone = paged is not None and paged.interval_needs_dp and role.ranks_per_worker == 1
    return state.Role(
        scheduler=SchedulerKind.PAGED if paged else SchedulerKind.RADIX,
        kind=role_kind,
        first_rank=first_rank,
        ranks=role.ranks,
        first_group=first_group,
        groups=len(role.groups),
        gpus_per_rank=role.gpus_per_rank,
        first_process=_processes(deployment.serving) if role_kind == RoleKind.DECODE else 0,
        processes=_processes(role),
        streams_transfer=paged is None,
        plans_ahead=role.plans_ahead and role_kind == RoleKind.PREFILL,
        max_running=role.max_running,
        chunk=role.chunk_tokens,
        prefill_interval=0 if lone else role.prefill_interval,
        prefix_caching=role.prefix_caching,
        lookahead=role.engine.lookahead_tokens,
        drafts=deployment.draft_tokens,
        acceptance=scaled_acceptance(deployment),
    )


def _target_ranks(role: Role) -> int:
    return 1 if role.router.dp_aware else role.ranks_per_worker


def _router(role: Role, kind: RoleKind) -> routers.Router:
    router = role.router
    return routers.Router(
        policy=_POLICIES[router.policy],
        target_ranks=_target_ranks(role),
        rank_policy=_POLICIES[
            role.engine.rank_policy if isinstance(role.engine, PagedOptions) else "round-robin"
        ],
        affinity_ps=picoseconds(router.affinity_s),
        affinity_from_send=router.affinity_from == "send",
        kv_events=router.kv_events,
        guess_ttl_ps=picoseconds(router.guess_ttl_s),
        held_weight=kind != RoleKind.PREFILL,
        prefill_weight=router.prefill_load_scale * (kind != RoleKind.DECODE),
        overlap_credit=router.overlap_credit,
        host_credit=router.host_credit,
        cache_threshold=router.cache_threshold,
        balance_absolute=router.balance_absolute,
        balance_relative=router.balance_relative,
    )


def _rank(
    deployment: Deployment, caches: CacheBuilder, place: Place, worker: int, first_group: int
) -> state.Rank:
    return state.Rank(
        worker=worker,
        role=place.role_id,
        target=place.rank // _target_ranks(place.role),
        first_tier=caches.add_tiers(deployment.tiers, place, first_group),
        host_read_route=caches.links.add_host_route(place, writes=False),
        host_write_route=caches.links.add_host_route(place, writes=True),
        transfer_route=caches.links.add_transfer_route(place, deployment.transfer),
        unwritten=caches.add_backlog(),
    )


def _cluster(deployment: Deployment, caches: CacheBuilder) -> dict[str, Any]:
    """Roles, their workers and ranks, and each rank's links and tiers."""
    roles: list[state.Role] = []
    groups: list[state.Group] = []
    workers: list[state.Worker] = []
    ranks: list[state.Rank] = []
    kinds = (RoleKind.BOTH,) if deployment.decode is None else (RoleKind.PREFILL, RoleKind.DECODE)
    for role_id, (role, role_kind) in enumerate(zip(deployment.roles, kinds, strict=True)):
        roles.append(_role(deployment, role, role_kind, len(ranks), len(groups)))
        for worker in range(role.workers):
            workers.append(state.Worker(role=role_id, first_rank=len(ranks), ranks=role.ranks_per_worker))
            ranks += [
                _rank(deployment, caches, Place(role, role_id, rank), len(workers) - 1, len(groups))
                for rank in range(worker * role.ranks_per_worker, (worker + 1) * role.ranks_per_worker)
            ]
        groups += _groups(role)
    return {
        "roles": Table.of(state.Role, roles),
        "groups": Table.of(state.Group, groups),
        "points": state.Group(span=1),
        "workers": Table.of(state.Worker, workers),
        "ranks": Table.of(state.Rank, ranks),
        "rank_loads": Table(state.RankLoad, len(ranks)),
        "routers": Table.of(routers.Router, list(map(_router, deployment.roles, kinds))),
        "most_shared": np.zeros(min(len(ranks), TARGET_CLASSES), np.int64),
        "shortlist": Table(routers.Candidate, len(ranks)),
        "inboxes": Table(LinkedList, len(workers)),
        **{queue: Table(LinkedList, len(ranks)) for queue in ("waiting", "waiting_for_kv", "running")},
    }


def state_class(deployment: Deployment) -> type[Sim]:
    return PagedSim if isinstance(deployment.serving.engine, PagedOptions) else RadixSim


def initial_state(
    deployment: Deployment, load: Load, seed: int, record_terms: bool, jumps: bool, room: Room
) -> Sim:
    caches = CacheBuilder()
    members = _cluster(deployment, caches)
    workers, slots, entries = len(members["workers"]), room.slots, room.buckets
    rows, depth = first_rows(load), load.prompts.max_segments
    members |= paged_members(deployment, caches, slots) | radix_members(
        deployment, slots, 8 * entries * room.nodes
    )
    pack_windows(members)
    members |= caches.members(entries) | load.members(room.driver)
    members |= eviction_members(deployment, load, members, room.driver)
    return state_class(deployment)(
        **members,
        **timing_members(deployment),
        run=state.Globals(
            max_context=deployment.max_context_tokens,
            max_depth=depth,
            max_groups=max(len(role.groups) for role in deployment.roles),
            max_jump=MAX_JUMP if jumps else 1,
            random=seed % 2**31,
        ),
        front_end_free_ps=np.zeros(sum(map(_processes, deployment.roles)), np.int64),
        requests=Table(state.Request, slots),
        free_requests=FreeList(),
        segments=Table(state.Segment, slots * depth),
        chain_parent=load.chain_parent,
        chain_start=load.chain_start,
        events=Table(state.Event, slots + 2 * workers),
        rows=Table(state.RequestRecord, rows),
        term_clocks=np.zeros(workers * TERMS * record_terms),
        term_rates=np.zeros(workers * TERMS * record_terms),
        row_terms=np.zeros(rows * 2 * TERMS * record_terms),
        free_history=FreeList(),
        history=Table(PrefixHistory, 2 * entries),
        history_buckets=np.zeros(
            max(entries // 2, min(2 * entries, 128 << load.width.bit_length())), np.int32
        ),
        lanes=Table(Lane, load.lanes),
        sampler=Sampler(interval_ps=picoseconds(_FIRST_SAMPLE_INTERVAL_S)),
        samples=Table(Sample, _SAMPLES),
        window_totals=Table(Sample, 2),
    )
