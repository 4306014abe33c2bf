"""The eviction policies' part of the core's initial state, laid over pools and stores that are otherwise ready."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kvsim import spec
from kvsim.simulation.foresight_state import foresight_members
from kvsim.simulation.timing_state import picoseconds
from kvsim.simulation.user_policy import address_of
from kvsim.spec import Eviction, PagedOptions, UserPolicy
from kvsim.workload.replay.load import Load
from kvsim_kernels.jit import Table, assign
from kvsim_kernels.sim.cache.policy import (
    Ghosts,
    Level,
    Namespace,
    Policies,
    Policing,
    Policy,
    Rule,
    Standing,
)
from kvsim_kernels.sim.lists import NIL
from kvsim_kernels.sim.radix.state import NodeStanding
from kvsim_kernels.sim.state import HORIZON_PS, PS_PER_S, Core

_RULES = {
    "lru": (Rule.RECENCY, ()),
    "lfu": (Rule.FREQUENCY, ("hits",)),
    "slru": (Rule.SEGMENTED, ("hits",)),
    "arc": (Rule.ADAPTIVE, ("hits",)),
    "fifo": (Rule.AGE, ("created_s",)),
    "priority": (Rule.PROMPTS_LAST, ()),
    "optimal": (Rule.NEXT_USE, ("hint",)),
}
"""For each name, its rule and the parameters that it reads."""
_ENGINE_ORDERS = ("lfu", "slru", "fifo", "priority")  # under which a tree does not refresh waiting prefixes
_MOST_HITS = 2**30
_GHOST_NAMESPACES = 2**28  # between a cache's namespace and that of each of its lists of ghosts
_PLACES_PER_POLICY = 256
_TRACKED_CHUNKS = 64_000  # by a store threshold


class _Builder:
    def __init__(self, members: Mapping[str, Any]) -> None:
        self.members, self.policies, self.ghosts = members, [Policy()], [Ghosts()]
        self.levels: list[Level] = []
        self.namespaces: dict[int, Namespace] = {}
        self.stores_done: set[int] = set()
        self.first_group = 0  # of the role whose rank is being added

    def add_ghosts(self, capacity: int, number: int) -> int:
        self.ghosts.append(Ghosts(capacity=capacity, namespace_offset=number * _GHOST_NAMESPACES))
        return len(self.ghosts) - 1

    def add_policy(self, eviction: Eviction, blocks: int = 0, unit_blocks: int = 1) -> int:
        """`blocks` is the capacity of its cache."""
        if eviction == Eviction():
            return NIL
        named, has_ttl = eviction.policy, eviction.ttl_s > 0 and eviction.policy != "optimal"
        rule, reads = (Rule.FUNCTION, named.reads) if isinstance(named, UserPolicy) else _RULES[named]
        policy = Policy(
            rule=rule,
            address=address_of(named) if isinstance(named, UserPolicy) else 0,
            ttl_ps=max(1, picoseconds(min(eviction.ttl_s, HORIZON_PS / PS_PER_S))) * has_ttl,
            keeps_expired=eviction.keeps_expired,
            reads_time=has_ttl or "now_s" in reads,
            reads_hits="hits" in reads,
            foresees=has_ttl or "hint" in reads,
            reorders=has_ttl or reads != ("now_s",),
            unit_blocks=unit_blocks,
        )
        if rule == Rule.ADAPTIVE:
            policy.first_ghosts, _ = (
                self.add_ghosts(blocks // unit_blocks * unit_blocks, each) for each in (1, 2)
            )
        self.policies.append(policy)
        return len(self.policies) - 1

    def govern(
        self, role: spec.Role, eviction: Eviction, pool_id: int, first: int, blocks: int, unit: int = 1
    ) -> Policy:
        """Give a pool its policy, and have the namespaces from `first` on keep the history that it reads."""
        self.members["pools"][pool_id].policy = policy_id = self.add_policy(eviction, blocks, unit)
        named, policy = eviction.policy, self.policies[policy_id]
        reads = named.reads if isinstance(named, UserPolicy) else _RULES[named][1]
        most_hits = (1 if policy.rule in (Rule.SEGMENTED, Rule.ADAPTIVE) else _MOST_HITS) * policy.reads_hits
        for number, blank in enumerate(_namespaces(role, self.first_group), first):
            namespace = self.namespaces.setdefault(number, blank)
            namespace.most_hits = max(namespace.most_hits, most_hits)
            namespace.dates |= "created_s" in reads
        return policy

    def add_paged(self, role: spec.Role, rank: int) -> None:
        scheduler, count = self.members["paged_schedulers"][rank], len(role.groups) + 1
        pools = [(role.eviction, scheduler.gpu_pool, scheduler.gpu_namespace, count)]
        if role.host:
            is_shared = scheduler.host_namespace == scheduler.gpu_namespace
            pools.append(
                (role.host.eviction, scheduler.host_pool, scheduler.host_namespace, count * (not is_shared))
            )
        for eviction, pool_id, first, namespaces in pools:
            blocks = self.members["pools"][pool_id].capacity
            self.govern(role, eviction, pool_id, first, blocks).holds_copies = True
            self.levels.append(Level(pool=pool_id, first_namespace=first, namespaces=namespaces))

    def add_tree(self, role: spec.Role) -> list[int]:
        """The engine counts no hits under write-back, which leaves its own policies that read them as LRU."""
        evictions = [role.eviction, role.host.eviction if role.host else Eviction()]
        if role.host and role.host.policy == "write_back":
            evictions = [
                replace(each, policy="lru") if each.policy in ("lfu", "slru") else each for each in evictions
            ]
        return [self.add_policy(each) for each in evictions]

    def add_store(self, role: spec.Role, tier: spec.Tier, store_id: int, follows_requests: bool) -> None:
        store = self.members["stores"][store_id]
        first, count = store.first_namespace, len(role.groups) + 1
        self.levels.append(
            Level(pool=store.written_pool, first_namespace=first, namespaces=count, store=store_id)
        )
        if store_id in self.stores_done:
            return
        self.stores_done.add(store_id)
        full = self.members["groups"][store.first_group]
        unit = store.chunk // full.span
        policy = self.govern(
            role, tier.eviction, store.written_pool, first, store.capacity_bytes // full.store_bytes, unit
        )
        self.namespaces[first].keyed_tokens = store.keyed_tokens
        policy.follows_requests = follows_requests and policy is not self.policies[NIL]
        if tier.store_threshold > 1:
            assign(store, threshold=tier.store_threshold, offers=self.add_ghosts(_TRACKED_CHUNKS * unit, 3))


def _namespaces(role: spec.Role, first_group: int) -> list[Namespace]:
    """One for each cache group, and one for partial attention blocks."""

    def numbered_by(index: int, checkpoint: int) -> Namespace:
        span = role.groups[index].span_tokens
        return Namespace(group=first_group + index, keyed_tokens=span, checkpoint=checkpoint)

    def points() -> Namespace:
        is_paged = isinstance(role.engine, PagedOptions)
        return Namespace(group=-1, keyed_tokens=1, checkpoint=1) if is_paged else numbered_by(0, 1)

    namespaces = [numbered_by(0, 0)]
    for index, group in enumerate(role.groups[1:], 1):
        # One block more, since drafting looks past the end of a hit.
        blocks = math.ceil(group.window_tokens / group.span_tokens) + 1
        namespaces.append(numbered_by(index, blocks) if group.kind == "window" else points())
    return [*namespaces, points()]


def eviction_members(
    deployment: spec.Deployment, load: Load, members: Mapping[str, Any], scale: int
) -> dict[str, Any]:
    """This also sets the policies' fields in `members`. Under plain LRU everywhere, its tables are empty."""
    blank = {name: member for name, member in Policies.blank_members().items() if name not in Core.layout}
    blank |= {
        "policies": Table(Policy, 1),
        "node_standings": Table(NodeStanding, 0),
        "tree_policies": np.zeros(0, np.int32),
    }
    evictions = [pool.eviction for role in deployment.roles for pool in (role, role.host) if pool]
    if all(each == Eviction() for each in evictions) and all(
        (tier.eviction, tier.store_threshold) == (Eviction(), 1) for tier in deployment.tiers
    ):
        return blank
    builder, first_level, tree_policies = _Builder(members), [0], []
    for rank_id, rank in enumerate(members["ranks"]):
        role, tier_id = deployment.roles[rank.role], rank.first_tier
        builder.first_group = members["roles"][rank.role].first_group
        if isinstance(role.engine, PagedOptions):
            builder.add_paged(role, rank_id)
        else:
            tree_policies += builder.add_tree(role)
            if role.eviction.policy in _ENGINE_ORDERS:
                members["radix_rules"][rank.role].refreshes_waiting = False
        follows = isinstance(role.engine, PagedOptions) and role.engine.store_continues_hit
        for tier in deployment.tiers if role.uses_store else ():
            builder.add_store(role, tier, members["tiers"][tier_id].store, follows)
            tier_id = members["tiers"][tier_id].below
        if follows and role.uses_store and deployment.tiers[0].eviction.policy == "arc":
            members["paged_rules"][
                rank.role
            ].store_renews_at_admission = False  # its ARC acts at a request's end
        first_level.append(len(builder.levels))
    if any(policy.foresees or policy.rule == Rule.FUNCTION for policy in builder.policies):
        members["groups"].array["period"] = 0  # these value each window by its own place
    if any(policy.foresees for policy in builder.policies):
        blank |= foresight_members(load, members, deployment.serving.engine.lookahead_tokens, scale)
    namespaces = [
        builder.namespaces.get(number) or Namespace()
        for number in range(max(builder.namespaces, default=0) + 1)
    ]
    return blank | {
        "policing": Policing(active=True),
        "policies": Table.of(Policy, builder.policies),
        "standings": Table(Standing, len(members["extents"])),
        "last_placed": np.zeros(_PLACES_PER_POLICY << (len(builder.policies) - 1).bit_length(), np.int64),
        "namespaces": Table.of(Namespace, namespaces),
        "ghosts": Table.of(Ghosts, builder.ghosts),
        "levels": Table.of(Level, builder.levels),
        "first_level": np.array(first_level, np.int32),
        "arrivals_to_review": np.zeros(len(members["ranks"]), np.int32),
        "node_standings": Table(NodeStanding, len(members["nodes"])),
        "tree_policies": np.array(tree_policies, np.int32),
    }
