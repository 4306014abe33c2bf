"""From a resolved scenario to the deployment that the core runs."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kvsim.config.scenario import Scenario
from kvsim.deploy.checkpoint import choose_checkpoint
from kvsim.deploy.checks import check_cache, check_disk, check_host, check_layout
from kvsim.deploy.timing import Timing
from kvsim.deploy.warnings import (
    warn_of_disk,
    warn_of_host,
    warn_of_inert,
    warn_of_store,
    warn_of_total_dram,
    warn_of_unmodelled,
    warn_of_worker,
)
from kvsim.engines import ENGINES
from kvsim.engines.base import Pools
from kvsim.engines.log import DeployLog, Derivation
from kvsim.engines.memory import derive_replication, kv_budget_bytes, tightest_stage, weight_bytes
from kvsim.engines.role import RoleConfig
from kvsim.engines.stages import on_stage
from kvsim.spec import Deployment, Link, Role, Router, Spread
from kvsim.tiers.disk import DiskLevel, build_disk
from kvsim.tiers.eviction import with_eviction
from kvsim.tiers.topology import RoleCache, build_store, lending_roles, mean_tokens, node_of, role_cache
from kvsim.timing.calibration import Basis, Calibration, load_calibration
from kvsim.util.units import format_gib

# Paged transfers measured on three kinds of node reach 47% to 68% of the NIC's rate.
_TRANSFER_EFFICIENCY = 0.5


@dataclass(frozen=True)
class RoleMemory:
    name: str
    gpus: int
    kv_bytes: int  # on each GPU
    gpu_tokens: int  # of context on each rank, with no checkpoints
    host_tokens: int  # likewise, in the rank's own tier
    host_bytes: int  # of DRAM for KV, for each GPU
    node_dram_bytes: int  # on one node, with Engram tables


class ResolvedDeployment(NamedTuple):
    deployment: Deployment
    roles: tuple[RoleMemory, ...]
    store_tokens: int  # of context, in one store in DRAM
    disk: DiskLevel | None
    timing: Timing
    warnings: tuple[str, ...]
    inert: dict[str, str]  # the keys that were warned of as having no effect, with the reason
    assumed: dict[str, Any]  # the defaults that were filled in, by key
    derivations: tuple[Derivation, ...]

    @property
    def timing_basis(self) -> Basis:
        return self.timing.basis

    @property
    def spread(self) -> Spread:
        return self.timing.spread

    @property
    def host_bytes(self) -> int:
        """All the DRAM that holds KV."""
        return sum(role.gpus * role.host_bytes for role in self.roles)

    @property
    def disk_bytes(self) -> int:
        return self.disk.size_bytes if self.disk else 0


def deploy(scenario: Scenario, calibration: Calibration | None = None) -> ResolvedDeployment:
    """`calibration` stands in for the scenario's own."""
    log, engine = DeployLog(), ENGINES[scenario.engine]
    check_disk(scenario)
    check_host(scenario)
    rules, checkpoint = engine.rules(scenario, log), choose_checkpoint(scenario, log)
    log.fill("max_context_tokens", scenario.max_context_tokens, scenario.model.context_tokens)
    roles = tuple(
        RoleConfig(scenario, *role, engine, rules, checkpoint, log) for role in scenario.roles.items()
    )
    lending_gpus = sum(role.parallelism.gpus for role in roles if role.name in lending_roles(scenario, log))
    caches = []
    for role in roles:
        caches.append(role_cache(role, _size_pools(role), lending_gpus))
        warn_of_host(caches[-1])
    store, stored_tokens, disk = build_store(caches), 0, None
    if store:
        stored_tokens = mean_tokens(
            caches[0], store, "host", f"Store of each {store.scope}", scenario.host_size_key
        )
        warn_of_store(caches[0], store, stored_tokens)
    if scenario.disk.has_tier:
        disk = build_disk(caches, store)
        warn_of_disk(caches[0], store, stored_tokens, disk)

    timing = Timing(roles, load_calibration(calibration or scenario.timing.calibration))
    if scenario.timing.calibration and not calibration and not timing.calibration.own(timing.system):
        log.warn(
            "timing.calibration",
            f"has no runs of {' '.join(timing.system.name)}, so the step times are the shipped ones, "
            "moved only by what it says of related systems",
        )
    serving, *decode = (_role(cache, timing) for cache in caches)
    deployment = Deployment(
        serving=serving,
        max_context_tokens=roles[0].max_context_tokens,
        decode=decode[0] if decode else None,
        transfer=_transfer_link(scenario, log) if decode else None,
        tiers=tuple(tier for tier in (store, disk.tier if disk else None) if tier),
        draft_tokens=checkpoint.draft_tokens,
        acceptance_length=checkpoint.acceptance_length,
    )
    deployment = with_eviction(deployment, roles)
    log.warnings += scenario.warnings
    warn_of_unmodelled(scenario, log)
    warn_of_inert(roles)
    memory = tuple(map(_memory, caches))
    warn_of_total_dram(scenario, log, sum(role.gpus * role.host_bytes for role in memory))
    return ResolvedDeployment(
        deployment=deployment,
        roles=memory,
        store_tokens=stored_tokens,
        disk=disk,
        timing=timing,
        warnings=tuple(dict.fromkeys(log.warnings)),
        inert=log.inert,
        assumed=log.assumed,
        derivations=tuple(log.derivations),
    )


def _size_pools(role: RoleConfig) -> Pools:
    check_layout(role)
    stage = tightest_stage(role)
    weights = weight_bytes(role, stage)
    budget_bytes = kv_budget_bytes(role, weights)
    if budget_bytes and stage.kv_share < 1:
        working = f"{format_gib(budget_bytes)} / {stage.kv_share:.3g}, the stage's share of a token"
        budget_bytes = round(budget_bytes / stage.kv_share)
        role.derive("KV budget of all stages", format_gib(budget_bytes), working)
    check_cache(role)
    pools = on_stage(role.engine.size_pools(role, budget_bytes), stage)
    derive_replication(role)
    warn_of_worker(role, pools, weights)
    return pools


def _role(cache: RoleCache, timing: Timing) -> Role:
    role, host = cache.role, cache.host
    return Role(
        engine=cache.pools.options,
        groups=host.groups,
        costs=timing.costs(role),
        front_end_processes=timing.front_end_processes(role),
        plans_ahead=role.settings.async_scheduling is not False,
        max_running=role.max_running,
        chunk_tokens=role.chunk_tokens,
        parallelism=role.parallelism,
        prefill_interval=role.engine.prefill_interval(role),
        prefix_caching=role.prefix_caching,
        host=host.pool,
        uses_store=host.uses_store,
        node=node_of(role),
        router=_router(role),
    )


def _router(role: RoleConfig) -> Router:
    asked = role.scenario.router
    router = Router(
        policy=asked.policy,
        dp_aware=asked.dp_aware,
        affinity_s=asked.affinity,
        affinity_from=asked.affinity_from,
        kv_events=asked.kv_events,
        guess_ttl_s=asked.guess_ttl,
        prefill_load_scale=asked.prefill_load_scale,
        overlap_credit=asked.overlap_credit,
        host_credit=asked.host_credit,
        cache_threshold=asked.cache_threshold,
        balance_absolute=asked.balance_absolute,
        balance_relative=asked.balance_relative,
    )
    if role.name != "decode":
        return router
    # A decoder with a policy of its own is chosen anew for each request, unless told otherwise.
    affinity_s = 0.0 if asked.decode_policy else asked.affinity
    return replace(
        router,
        policy=role.log.fill("router.decode_policy", asked.decode_policy, asked.policy),
        affinity_s=role.log.fill("router.decode_affinity", asked.decode_affinity, affinity_s),
    )


def _transfer_link(scenario: Scenario, log: DeployLog) -> Link:
    gpu, transfer = scenario.gpu, scenario.transfer
    default = gpu.transfer_bandwidth or _TRANSFER_EFFICIENCY * gpu.network_bandwidth
    return Link(log.fill("transfer.bandwidth", transfer.bandwidth, default), transfer.latency)


def _memory(cache: RoleCache) -> RoleMemory:
    return RoleMemory(
        name=cache.role.name,
        gpus=cache.role.parallelism.gpus,
        kv_bytes=cache.pools.size_bytes,
        gpu_tokens=cache.pools.context_tokens,
        host_tokens=cache.host.pool_tokens,
        host_bytes=cache.host.size_bytes,
        node_dram_bytes=cache.node_dram_bytes,
    )
