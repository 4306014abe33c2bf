"""From a resolved scenario to the deployment that the core runs."""

from dataclasses import dataclass
from typing import Any

from kvsim.config.scenario import Scenario
from kvsim.deploy.checkpoint import choose_checkpoint
from kvsim.deploy.checks import check_cache, check_host, check_layout
from kvsim.deploy.inert import warn_of_inert
from kvsim.deploy.routing import build_router, transfer_link
from kvsim.deploy.timing import Timing
from kvsim.deploy.warnings import (
    warn_of_engine_faults,
    warn_of_store,
    warn_of_tier,
    warn_of_total_dram,
    warn_of_unmodelled,
    warn_of_worker,
)
from kvsim.engines.log import DeployLog, Derivation
from kvsim.engines.memory import kv_budget_bytes, weight_bytes
from kvsim.engines.pools import Pools, note_replication
from kvsim.engines.role import RoleConfig
from kvsim.engines.sglang.memory import sglang_pools
from kvsim.engines.versions import engine_rules
from kvsim.engines.vllm.memory import vllm_pools
from kvsim.spec import Deployment, Parallelism, Role, Spread
from kvsim.tiers.host import (
    RoleHost,
    build_store,
    lending_roles,
    node_dram_bytes,
    role_host,
    store_tokens,
)
from kvsim.timing.calibration import Basis, Calibration, load_calibration


@dataclass(frozen=True)
class RoleMemory:
    name: str
    gpus: int
    kv_bytes: int  # on each GPU
    gpu_tokens: int  # of context on each rank, with no checkpoints
    host_tokens: int  # likewise, in the rank's own tier
    host_bytes: int  # of DRAM for KV, for each GPU
    node_dram_bytes: int  # on one node, with Engram tables


@dataclass(frozen=True)
class ResolvedDeployment:
    deployment: Deployment
    roles: tuple[RoleMemory, ...]
    store_tokens: int  # of context, in one store
    timing: Timing
    warnings: tuple[str, ...]
    assumed: dict[str, Any]  # the defaults that were filled in, by key
    steps: tuple[Derivation, ...]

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


def deploy(scenario: Scenario, calibration: Calibration | None = None) -> ResolvedDeployment:
    """`calibration` stands in for the scenario's own."""
    notes = DeployLog()
    check_host(scenario)
    rules, checkpoint = engine_rules(scenario, notes), choose_checkpoint(scenario, notes)
    notes.fill("max_context_tokens", scenario.max_context_tokens, scenario.model.context_tokens)
    setups = [RoleConfig(scenario, *role, rules, checkpoint, notes) for role in scenario.roles.items()]
    lending_gpus = sum(setup.gpus for setup in setups if setup.name in lending_roles(scenario, notes))
    parts = []
    for setup in setups:
        pools = _size_pools(setup)
        host = role_host(setup, pools, lending_gpus)
        warn_of_tier(setup, pools, host)
        warn_of_engine_faults(setup, pools, host)
        parts.append((setup, pools, host))

    store, stored_tokens = None, 0
    if users := [setup for setup, _, host in parts if host.uses_store]:
        setup, pools, host = parts[0]
        store = build_store(setup, pools, sum(each.gpus * part.lent_bytes for each, _, part in parts), users)
        stored_tokens = store_tokens(setup, store, host.groups[0])
        warn_of_store(setup, pools, store, stored_tokens)

    timing = Timing(tuple(setups), load_calibration(calibration or scenario.timing.calibration))
    if scenario.timing.calibration and not calibration and not timing.calibration.own(timing.system):
        notes.warn(
            "timing.calibration",
            f"has no runs of {' '.join(timing.system.name)}, so the step times are the shipped ones, "
            "moved only by what it says of related systems",
        )
    roles = [_role(*part, timing) for part in parts]
    deployment = Deployment(
        serving=roles[0],
        max_context_tokens=setups[0].max_context_tokens,
        decode=roles[1] if scenario.decode else None,
        transfer=transfer_link(scenario, notes) if scenario.decode else None,
        tiers=(store,) if store else (),
        draft_tokens=checkpoint.draft_tokens,
        acceptance_length=checkpoint.acceptance_length,
    )
    warn_of_unmodelled(scenario, notes)
    warn_of_inert(setups)
    memory = tuple(_memory(*part) for part in parts)
    warn_of_total_dram(scenario, notes, sum(role.gpus * role.host_bytes for role in memory))
    warnings = tuple(dict.fromkeys(notes.warnings))
    return ResolvedDeployment(
        deployment, memory, stored_tokens, timing, warnings, notes.assumed, tuple(notes.steps)
    )


def _size_pools(setup: RoleConfig) -> Pools:
    check_layout(setup)
    weights = weight_bytes(setup)
    budget_bytes = kv_budget_bytes(setup, weights)
    check_cache(setup)
    pools = (vllm_pools if setup.is_vllm else sglang_pools)(setup, budget_bytes)
    note_replication(setup)
    warn_of_worker(setup, pools, weights)
    return pools


def _role(setup: RoleConfig, pools: Pools, host: RoleHost, timing: Timing) -> Role:
    settings = setup.settings
    return Role(
        engine=pools.options,
        groups=host.groups,
        costs=timing.costs(setup),
        front_end_processes=timing.front_end_processes(setup),
        plans_ahead=settings.async_scheduling is not False,
        max_running=setup.max_running,
        chunk_tokens=setup.chunk_tokens,
        parallelism=Parallelism(settings.workers, settings.dp, settings.tp),
        # In vLLM every step is a multiple of 1, so that is off too.
        prefill_interval=0 if setup.is_vllm and settings.prefill_interval == 1 else settings.prefill_interval,
        prefix_caching=setup.prefix_caching,
        host=host.tier,
        uses_store=host.uses_store,
        router=build_router(setup),
    )


def _memory(setup: RoleConfig, pools: Pools, host: RoleHost) -> RoleMemory:
    return RoleMemory(
        name=setup.name,
        gpus=setup.gpus,
        kv_bytes=pools.size_bytes,
        gpu_tokens=pools.context_tokens,
        host_tokens=host.tier_tokens,
        host_bytes=host.size_bytes,
        node_dram_bytes=node_dram_bytes(setup, host),
    )
