"""Warnings about set-ups that run, but probably not as meant."""

from kvsim.config.scenario import Scenario
from kvsim.engines.log import DeployLog
from kvsim.engines.pools import Pools
from kvsim.engines.role import RoleConfig
from kvsim.spec import PagedOptions, Tier
from kvsim.tiers.host import STORE_BACKENDS, RoleHost, count_stores, has_tier, node_dram_bytes, size_key
from kvsim.util.units import format_bytes, format_gib

# About the mean prompt of a coding agent.
_ORDINARY_PROMPT_TOKENS = 131_072
_NOTABLE_EXCESS = 1.05
_INCLUSIVE_POLICIES = ("eager", "write_through", "write_through_selective")


def warn_of_worker(role: RoleConfig, pools: Pools, weight_bytes: float) -> None:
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
    _warn_of_short_pool(role, pools)


def _warn_of_short_pool(role: RoleConfig, pools: Pools) -> None:
    settings, wanted = role.settings, min(_ORDINARY_PROMPT_TOKENS, role.max_context_tokens)
    sized_by = "kv_pool" if settings.kv_pool else "memory_fraction"
    key = "max_pool_tokens" if settings.max_pool_tokens else sized_by
    if pools.context_tokens - pools.scratch_tokens >= wanted:
        return
    if pools.scratch_tokens > pools.context_tokens / 2:
        role.warn(
            key,
            f"the windows or states of one long request take the room of {pools.scratch_tokens:,} tokens, and the"
            f" pool holds {pools.context_tokens:,}, so long prompts do not fit; give it more"
            f"{', or lower chunk_tokens' if role.window_tokens else ''}",
        )
    elif not settings.kv_pool:
        longest = pools.context_tokens - pools.scratch_tokens
        role.warn(key, f"the pool holds only {longest:,} tokens, so longer prompts do not fit")


def warn_of_tier(role: RoleConfig, pools: Pools, host: RoleHost) -> None:
    scenario, key = role.scenario, size_key(role.scenario)
    needed, present = node_dram_bytes(role, host), scenario.gpu.node_dram
    if present and needed > present:
        role.notes.warn(
            key if host.size_bytes else f"{role.name}.engram",
            f"each {role.name} node needs {format_bytes(needed)} of DRAM, more than the {format_bytes(present)}"
            f" of one {scenario.gpu.name} node; set gpu.node_dram if yours has more",
        )
    if (host.tier or host.uses_store) and not role.prefix_caching:
        role.warn("prefix_caching", "is off, so the host tier is never read")
    elif host.tier and host.tier.policy in _INCLUSIVE_POLICIES:
        if not host.uses_store:
            other = "lazy" if role.is_vllm else "write_back"
            _warn_if_small(role, host.tier_tokens, pools.context_tokens, f', or set host.policy = "{other}"')
        elif host.tier_tokens <= pools.context_tokens:
            role.notes.warn(
                "host.local_size_per_rank" if scenario.host.local_size_per_rank else "host.local_ratio",
                f"a HiCache level of {host.tier_tokens:,} tokens is no larger than the GPU pool of"
                f" {pools.context_tokens:,}, which it mirrors, so little can be fetched through it; make it larger",
            )


def warn_of_engine_faults(role: RoleConfig, pools: Pools, host: RoleHost) -> None:
    """Where older releases of vLLM themselves go wrong, with recurrent states and a tier."""
    options = pools.options
    if not (isinstance(options, PagedOptions) and role.model.recurrent and (host.tier or host.uses_store)):
        return
    if options.host_continues_attention_hit:
        role.notes.warn(
            "engine_version",
            f"with recurrent states, stock vLLM {role.rules.release} can lose a whole hit whose attention KV is on the"
            " GPU and whose state is in the tier, and so does this run; for a patched build, set"
            " switches.host_continues_attention_hit = false",
        )
    if host.tier and not role.rules.since("0.30") and (options.match_unit or role.settings.dcp > 1):
        fault = "crashes on some hits inside a block" if options.match_unit else "misplaces states under DCP"
        role.notes.warn(
            "engine_version",
            f"stock vLLM {role.rules.release} with SimpleCPUOffload {fault}; this run assumes a build that does not",
        )


def warn_of_store(role: RoleConfig, pools: Pools, store: Tier, tokens: int) -> None:
    settings = role.settings
    all_ranks = settings.dp * settings.workers
    ranks = all_ranks // count_stores(store, settings.workers, all_ranks)
    _warn_if_small(role, tokens, ranks * pools.context_tokens, "")


def _warn_if_small(role: RoleConfig, tier_tokens: int, gpu_tokens: int, other_cure: str) -> None:
    if tier_tokens <= gpu_tokens:
        role.notes.warn(
            size_key(role.scenario),
            f"a write-through tier of {tier_tokens:,} tokens is no larger than the GPU pool of {gpu_tokens:,},"
            f" which it mirrors, so it adds no capacity, and helps only while running requests fill that pool;"
            f" make it larger{other_cure}",
        )


def warn_of_total_dram(scenario: Scenario, notes: DeployLog, host_bytes: int) -> None:
    """`host.size` reads as all the DRAM that has to be bought, and under SGLang it is not."""
    if (size := scenario.host.size) and host_bytes > _NOTABLE_EXCESS * size:
        extra = "the HiCache level" if scenario.host.backend == "mooncake" else "drafter KV and index keys"
        notes.warn(
            "host.size", f"{format_bytes(size)} takes {format_bytes(host_bytes)} of DRAM, with {extra} on top"
        )


def warn_of_unmodelled(scenario: Scenario, notes: DeployLog) -> None:
    notes.warnings += scenario.warnings
    if scenario.host.scope and has_tier(scenario) and scenario.host.backend not in STORE_BACKENDS:
        notes.warn_inert("host.scope", f"only {', '.join(STORE_BACKENDS)} have it")
    if scenario.speculation.adaptive_verification:
        text = "adaptive verification is not modelled; every step verifies all draft tokens"
        notes.warn("speculation.adaptive_verification", text)
    for key in scenario.settings:
        if key.endswith("_kernel"):
            notes.warn(
                key, "kernel choices are not modelled; kv_layout gives their rows, a calibration their speed"
            )
