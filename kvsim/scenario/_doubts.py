"""Warnings about set-ups that run, but probably not as meant."""

from kvsim._units import format_bytes, format_gib
from kvsim.scenario._host import RoleHost, node_dram_bytes, size_key
from kvsim.scenario._notes import Notes
from kvsim.scenario._pools import Pools
from kvsim.scenario._scenario import Scenario
from kvsim.scenario._setup import RoleSetup
from kvsim.simulation._deployment import Store

# About the mean prompt of a coding agent.
_ORDINARY_PROMPT_TOKENS = 131_072
_INCLUSIVE_POLICIES = ("eager", "write_through", "write_through_selective")


def warn_of_worker(role: RoleSetup, pools: Pools, weight_bytes: float) -> None:
    if role.model.experts and role.ep != role.settings.ep:
        role.warn(
            "ep", f"{role.settings.ep} does not divide tp x dp = {role.worker_gpus} GPUs; {role.ep} is used"
        )
    memory = role.scenario.gpu.memory
    if role.settings.kv_pool and weight_bytes + pools.size_bytes > memory:
        role.warn(
            "kv_pool",
            f"{format_gib(pools.size_bytes)} of KV and {format_gib(weight_bytes)} of weights are more than"
            f" the GPU's {format_gib(memory)}; no real engine could start",
        )
    if not role.settings.kv_pool and pools.context_tokens < min(
        _ORDINARY_PROMPT_TOKENS, role.max_context_tokens
    ):
        role.warn(
            "max_pool_tokens" if role.settings.max_pool_tokens else "memory_fraction",
            f"the pool holds only {pools.context_tokens:,} tokens, so longer prompts will be rejected",
        )


def warn_of_tier(role: RoleSetup, pools: Pools, host: RoleHost) -> None:
    scenario, key = role.scenario, size_key(role.scenario)
    needed, present = node_dram_bytes(role, host), scenario.gpu.node_dram
    if present and needed > present:
        role.notes.warn(
            key if host.size_bytes else f"{role.name}.engram",
            f"each {role.name} node needs {format_bytes(needed)} of DRAM, more than the {format_bytes(present)}"
            f" of a {scenario.gpu.name} node; set gpu.node_dram if yours has more",
        )
    if (host.tier or host.uses_store) and not role.prefix_caching:
        role.warn("prefix_caching", "is off, so the host tier is never read")
    elif host.tier and host.tier.policy in _INCLUSIVE_POLICIES and not host.uses_store:
        other = "lazy" if role.is_vllm else "write_back"
        _warn_if_small(role, host.tier_tokens, pools.context_tokens, f', or set host.policy = "{other}"')


def warn_of_store(role: RoleSetup, pools: Pools, store: Store, tokens: int) -> None:
    settings = role.settings
    ranks = {"rank": 1, "worker": settings.dp, "cluster": settings.dp * settings.workers}[store.scope]
    _warn_if_small(role, tokens, ranks * pools.context_tokens, "")


def _warn_if_small(role: RoleSetup, tier_tokens: int, gpu_tokens: int, other_cure: str) -> None:
    if tier_tokens <= gpu_tokens:
        role.notes.warn(
            size_key(role.scenario),
            f"a write-through tier of {tier_tokens:,} tokens is no larger than the GPU pool of {gpu_tokens:,},"
            f" which it mirrors, so it adds almost nothing; make it larger{other_cure}",
        )


def warn_of_unmodelled(scenario: Scenario, notes: Notes) -> None:
    if scenario.speculation.adaptive_verification:
        text = "adaptive verification is not modelled; every step verifies all draft tokens"
        notes.warn("speculation.adaptive_verification", text)
    for key in scenario.settings:
        if key.endswith("_kernel"):
            notes.warn(
                key, "kernel choices are not modelled; kv_layout gives their rows, a calibration their speed"
            )
