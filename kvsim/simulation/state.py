"""From a deployment and a load to the core's initial state."""

import math
from typing import Any

import numpy as np

from kvsim.simulation.paged_state import vllm_members
from kvsim.simulation.radix_state import sglang_members
from kvsim.simulation.state_parts import Shelves, picoseconds
from kvsim.simulation.timing_state import scaled_acceptance, timing_members
from kvsim.spec import Deployment, Link, PagedOptions, Role
from kvsim.workload.replay.load import Load
from kvsim_kernels.jit import Ints, Table
from kvsim_kernels.sim import routers, state
from kvsim_kernels.sim.cache.extents import Extent, Pool, Shelving
from kvsim_kernels.sim.cache.tiers import Store
from kvsim_kernels.sim.clock import PS_PER_S
from kvsim_kernels.sim.history import Lane, Note, Notebook
from kvsim_kernels.sim.loop import Sim
from kvsim_kernels.sim.state import TERMS, Duty, Engine, GroupKind
from kvsim_kernels.sim.step_time import MAX_JUMP
from kvsim_kernels.sim.timeline import Sample, Sampler

_SAMPLES = 512
_FIRST_SAMPLE_INTERVAL_S = 1.0
_ENDLESS_SPAN = 2**30


def _byte_ps(link: Link | None) -> float:
    return PS_PER_S / link.bytes_per_s if link else 0.0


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
                store_bytes=max(1, group.store_bytes or group.block_bytes * role.gpus_per_rank),
            )
        )
    return records


def _processes(role: Role) -> int:
    return role.workers * role.front_end_processes


def _role(deployment: Deployment, role: Role, duty: Duty, first_rank: int, first_group: int) -> state.Role:
    vllm = role.engine if isinstance(role.engine, PagedOptions) else None
    link = role.host.link if role.host else None
    lone = vllm is not None and vllm.interval_needs_dp and role.ranks_per_worker == 1
    return state.Role(
        engine=Engine.VLLM if vllm else Engine.SGLANG,
        duty=duty,
        first_rank=first_rank,
        ranks=role.ranks,
        first_group=first_group,
        groups=len(role.groups),
        gpus_per_rank=role.gpus_per_rank,
        first_process=_processes(deployment.serving) if duty == Duty.DECODE else 0,
        processes=_processes(role),
        plans_ahead=role.plans_ahead and duty == Duty.PREFILL,
        max_running=role.max_running,
        chunk=role.chunk_tokens,
        prefill_interval=0 if lone else role.prefill_interval,
        prefix_caching=role.prefix_caching,
        lookahead=role.engine.lookahead_tokens,
        drafts=deployment.draft_tokens,
        acceptance=scaled_acceptance(deployment),
        load_latency_ps=picoseconds(link.latency_s) if link else 0,
        load_byte_ps=_byte_ps(link),
    )


def _router(role: Role) -> routers.Router:
    router = role.router
    return routers.Router(
        policy=routers.Policy[router.policy.upper().replace("-", "_")],
        target_ranks=1 if router.dp_aware else role.ranks_per_worker,
        affinity_ps=picoseconds(router.affinity_s),
        affinity_from_send=router.affinity_from == "send",
        kv_events=router.kv_events,
        guess_ttl_ps=picoseconds(router.guess_ttl_s),
        prefill_load_scale=router.prefill_load_scale,
        overlap_credit=router.overlap_credit,
        host_credit=router.host_credit,
        cache_threshold=router.cache_threshold,
        balance_absolute=router.balance_absolute,
        balance_relative=router.balance_relative,
    )


def _store(deployment: Deployment, role: Role, first_group: int, shelves: Shelves) -> Store:
    (store,) = deployment.tiers
    node_ranks = min(role.ranks, role.ranks_per_worker * store.workers_per_node)
    sharers = {"rank": 1, "worker": role.ranks_per_worker, "node": node_ranks, "cluster": role.ranks}
    return Store(
        first_shelf=shelves.add_shelves(role),
        first_group=first_group,
        groups=len(role.groups),
        written_pool=shelves.add_pool(0),
        read_pool=shelves.add_pool(0),
        capacity_bytes=max(1, store.capacity_bytes),
        high_bytes=int(store.capacity_bytes * store.high_watermark),
        low_bytes=int(store.capacity_bytes * store.high_watermark * (1 - store.eviction_ratio)),
        chunk=math.lcm(role.groups[0].span_tokens, store.chunk_tokens or 1),
        lease_ps=picoseconds(store.lease_s),
        tail_first=store.tail_first,
        stores_output=store.stores_output,
        shared=sharers[store.scope] > 1,
        load_latency_ps=picoseconds(store.link.latency_s),
        load_byte_ps=_byte_ps(store.link),
    )


def _cluster(deployment: Deployment, shelves: Shelves) -> dict[str, Any]:
    """Roles, their workers and ranks, and the store that each rank uses."""
    roles: list[state.Role] = []
    groups: list[state.Group] = []
    workers: list[state.Worker] = []
    ranks: list[state.Rank] = []
    stores, store_of = [Store()], {}
    duties = (Duty.BOTH,) if deployment.decode is None else (Duty.PREFILL, Duty.DECODE)
    for role_at, (role, duty) in enumerate(zip(deployment.roles, duties, strict=True)):
        roles.append(_role(deployment, role, duty, len(ranks), len(groups)))
        for worker in range(role.workers):
            workers.append(state.Worker(role=role_at, first_rank=len(ranks), ranks=role.ranks_per_worker))
            for _ in range(role.ranks_per_worker):
                rank = state.Rank(worker=len(workers) - 1, role=role_at)
                if role.uses_store and deployment.tiers:
                    node = (role_at, worker // deployment.tiers[0].workers_per_node)
                    owners = {"rank": len(ranks), "worker": len(workers), "node": node, "cluster": 0}
                    owner = owners[deployment.tiers[0].scope]
                    if owner not in store_of:
                        store_of[owner] = len(stores)
                        stores.append(_store(deployment, role, len(groups), shelves))
                    rank.store = store_of[owner]
                ranks.append(rank)
        groups += _groups(role)
    return {
        "roles": Table.of(state.Role, roles),
        "groups": Table.of(state.Group, groups),
        "workers": Table.of(state.Worker, workers),
        "ranks": Table.of(state.Rank, ranks),
        "stores": Table.of(Store, stores),
        "routers": Table.of(routers.Router, [_router(role) for role in deployment.roles]),
        "inboxes": Table(state.Queue, len(workers)),
        **{queue: Table(state.Queue, len(ranks)) for queue in ("waiting", "parked", "running")},
    }


def _max_depth(parent: Ints) -> int:
    """The most segments in a path: its chains, one more where the shared preamble ends, and its own."""
    depth, ancestors = 2, parent
    while len(ancestors) > 0:
        depth += 1
        ancestors = parent[ancestors[ancestors >= 0]]
    return depth


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def initial_state(
    deployment: Deployment, load: Load, seed: int, record_terms: bool, jumps: bool, room: int
) -> Sim:
    """`room` scales the tables whose use cannot be known in advance. Untouched rows cost no memory."""
    shelves = Shelves()
    members = _cluster(deployment, shelves)
    workers, in_flight = len(members["workers"]), max(load.lanes, load.concurrency or 0)
    slots = room * (4096 + 8 * in_flight)
    entries = room * _power_of_two(2**16 + 512 * in_flight)
    rows, depth = load.expected_requests + 1, _max_depth(load.chain_parent)
    members |= vllm_members(deployment, shelves, slots) | sglang_members(deployment, slots, 8 * entries)
    transfer = deployment.transfer
    return Sim(
        **members,
        **timing_members(deployment),
        **load.members(room),
        run=state.Run(
            max_context=deployment.max_context_tokens,
            max_depth=depth,
            max_jump=MAX_JUMP if jumps else 1,
            random=seed % 2**31,
            transfer_latency_ps=picoseconds(transfer.latency_s) if transfer else 0,
            transfer_byte_ps=_byte_ps(transfer),
        ),
        front_end_free_ps=np.zeros(sum(map(_processes, deployment.roles)), np.int64),
        requests=Table(state.Request, slots),
        segments=Table(state.Segment, slots * depth),
        chain_parent=load.chain_parent,
        chain_start=load.chain_start,
        events=Table(state.Event, slots + 2 * workers),
        rows=Table(state.Row, rows),
        term_clocks=np.zeros(workers * TERMS * record_terms),
        term_rates=np.zeros(workers * TERMS * record_terms),
        row_terms=np.zeros(rows * 2 * TERMS * record_terms),
        shelving=Shelving(),
        extents=Table(Extent, 8 * entries),
        buckets=np.zeros(entries, np.int32),
        pools=Table.of(Pool, shelves.pools),
        notebook=Notebook(),
        notes=Table(Note, 2 * entries),
        note_buckets=np.zeros(entries // 2, np.int32),
        lanes=Table(Lane, load.lanes),
        sampler=Sampler(interval_ps=picoseconds(_FIRST_SAMPLE_INTERVAL_S)),
        samples=Table(Sample, _SAMPLES),
        window_totals=Table(Sample, 2),
    )
