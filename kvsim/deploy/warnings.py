"""Warnings about set-ups that run, but probably not as meant, and about settings that have no effect."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from kvsim.config.scenario import Scenario
from kvsim.config.schema import HOST_SIZE_FORMS, RouterSettings
from kvsim.engines import ENGINES
from kvsim.engines.base import NO_DRAFTS, NO_STATES, EngineProfile, InertRules, Pools
from kvsim.engines.log import DeployLog
from kvsim.engines.role import RoleConfig
from kvsim.spec import Tier
from kvsim.tiers import BACKENDS
from kvsim.tiers.base import Store
from kvsim.tiers.disk import DiskLevel
from kvsim.tiers.topology import RoleCache, host_pool_of, store_of
from kvsim.util.fields import parsers
from kvsim.util.units import format_bytes, format_gib
from kvsim.workload import unused_settings

# About the mean prompt of a coding agent.
_ORDINARY_PROMPT_TOKENS = 131_072
_NOTABLE_EXCESS = 1.05
_POLICY_SETTINGS = {
    "kv-cost": "kv_events guess_ttl prefill_load_scale overlap_credit host_credit",
    "cache-aware": "cache_threshold balance_absolute balance_relative",
}
_NO_DECODE = "there is no decode role"


def warn_of_worker(role: RoleConfig, pools: Pools, weight_bytes: float) -> None:
    asked, used = role.settings.ep, role.parallelism
    if role.model.experts and used.ep != asked:
        role.warn("ep", f"{asked} does not divide tp x dp = {used.gpus_per_stage} GPUs; {used.ep} is used")
    memory = role.gpu.memory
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


def warn_of_host(cache: RoleCache) -> None:
    role, pools, host = cache.role, cache.pools, cache.host
    scenario, needed, present = role.scenario, cache.node_dram_bytes, role.gpu.node_dram
    if present and needed > present:
        role.log.warn(
            scenario.host_size_key if host.size_bytes else f"{role.name}.engram",
            f"each {role.name} node needs {format_bytes(needed)} of DRAM, more than the {format_bytes(present)}"
            f" of one {role.gpu.name} node; set gpu.node_dram if yours has more",
        )
    if not (host.pool or host.uses_store):
        return
    backend = host_pool_of(scenario)
    if not role.prefix_caching:
        role.warn("prefix_caching", "is off, so the host tier is never read")
    elif backend and host.pool and host.pool.policy != backend.exclusive_policy and scenario.host.has_tier:
        if not host.uses_store:
            cure = f', or set host.policy = "{backend.exclusive_policy}"'
            _warn_if_small(role, host.pool_tokens, pools.context_tokens, cure)
        elif host.pool_tokens <= pools.context_tokens:
            local = "local_size_per_rank" if scenario.host.local_size_per_rank else "local_ratio"
            role.log.warn(
                f"host.{local}" if store_of(scenario) else scenario.host_size_key,
                f"a {backend.title} level of {host.pool_tokens:,} tokens is no larger than the GPU pool of"
                f" {pools.context_tokens:,}, which it mirrors, so little can be fetched through it; make it larger",
            )
    role.engine.warn_of_tier_faults(role, pools, host.pool is not None)


def warn_of_store(cache: RoleCache, tier: Tier, tokens: int) -> None:
    parallelism = cache.role.parallelism
    ranks = parallelism.ranks // tier.count_stores(parallelism.workers, parallelism.ranks)
    if not cache.role.scenario.disk.has_tier:
        _warn_if_small(cache.role, tokens, ranks * cache.pools.context_tokens, "")


def warn_of_disk(cache: RoleCache, store: Tier | None, store_tokens: int, disk: DiskLevel) -> None:
    role, parallelism = cache.role, cache.role.parallelism
    stores = store.count_stores(parallelism.workers, parallelism.ranks) if store else 0
    above = max(
        stores * store_tokens, parallelism.ranks * max(cache.pools.context_tokens, cache.host.pool_tokens)
    )
    if disk.tokens <= above:
        role.log.warn(
            role.scenario.disk_size_key,
            f"a disk of {disk.tokens:,} tokens is no larger than the {above:,} of the memory above it,"
            " which it mirrors, so it adds little capacity; make it larger",
        )
    if store and disk.tier.disk and disk.tier.disk.staged and store_tokens < cache.pools.context_tokens / 2:
        role.log.warn(
            role.scenario.host_size_key,
            f"disk hits pass through a store of only {store_tokens:,} tokens, which caps them; make it larger",
        )


def _warn_if_small(role: RoleConfig, tier_tokens: int, gpu_tokens: int, other_cure: str) -> None:
    if tier_tokens <= gpu_tokens:
        role.log.warn(
            role.scenario.host_size_key,
            f"a write-through tier of {tier_tokens:,} tokens is no larger than the GPU pool of {gpu_tokens:,},"
            f" which it mirrors, so it adds no capacity, and helps only while running requests fill that pool;"
            f" make it larger{other_cure}",
        )


def warn_of_total_dram(scenario: Scenario, log: DeployLog, host_bytes: int) -> None:
    """`host.size` reads as all the DRAM that has to be bought, and with some host pools it is not."""
    if (size := scenario.host.size) and host_bytes > _NOTABLE_EXCESS * size:
        pool = host_pool_of(scenario)
        extra = f"the {pool.title} level" if pool and store_of(scenario) else "drafter KV and index keys"
        log.warn(
            "host.size", f"{format_bytes(size)} takes {format_bytes(host_bytes)} of DRAM, with {extra} on top"
        )


def warn_of_unmodelled(scenario: Scenario, log: DeployLog) -> None:
    if scenario.speculation.adaptive_verification:
        text = "adaptive verification is not modelled; every step verifies all draft tokens"
        log.warn("speculation.adaptive_verification", text)
    for key in scenario.settings:
        if key.endswith("_kernel"):
            log.warn(
                key, "kernel choices are not modelled; kv_layout gives their rows, a calibration their speed"
            )


def warn_of_inert(roles: Sequence[RoleConfig]) -> None:
    """Of settings that the rest of the scenario leaves without an effect."""
    scenario, engine, log = roles[0].scenario, roles[0].engine, roles[0].log
    sections = {role.name: chain(_cache_rules(role), _scheduler_rules(role)) for role in roles} | {
        "host": _host_rules(scenario),
        "disk": _disk_rules(scenario),
        "router": _router_rules(roles),
        "speculation": _speculation_rules(scenario),
        "transfer": [("bandwidth latency", not scenario.decode, _NO_DECODE)],
        "switches": chain(
            _of_other_engines(engine, lambda each: each.switches), engine.inert_switches(roles)
        ),
    }
    for section, rules in sections.items():
        for names, is_inert, reason in rules:
            for key in (f"{section}.{name}" for name in names.split() if is_inert):
                if key in scenario.settings:
                    log.warn_inert(key, reason)
    for key, reason in unused_settings(scenario).items():
        if key in scenario.settings:
            log.warn_inert(key, reason)


def _only(owners: Sequence[str], what: str = "it") -> str:
    return f"only {', '.join(owners)} {'have' if owners[1:] else 'has'} {what}"


def _of_other_engines(
    engine: EngineProfile, names_of: Callable[[EngineProfile], Iterable[str]]
) -> InertRules:
    owners: dict[str, list[str]] = {}
    for each in ENGINES.values():
        for name in names_of(each):
            owners.setdefault(name, []).append(each.title)
    return ((name, engine.title not in titles, _only(titles)) for name, titles in owners.items())


def _cache_rules(role: RoleConfig) -> InertRules:
    model, settings = role.model, role.settings
    yield from _of_other_engines(role.engine, lambda each: each.own_keys)
    yield "engram", not model.engram, f"{model.name} has no Engram tables"
    yield "memory_fraction reserve_graph_memory weights_per_gpu", settings.kv_pool, "kv_pool fixes the pool"
    yield "engram", settings.kv_pool, "kv_pool fixes the pool; it changes only the DRAM that a node needs"

    yield "language_model_only", not model.encoder_parameters, f"{model.name} has no encoder"
    yield "language_model_only", settings.kv_pool, "kv_pool fixes the pool"
    is_whole = model is not role.scenario.model
    yield "whole_windows", not (role.window_tokens or is_whole), f"{model.name} has no window layers"
    yield "window_ratio window_tails async_scheduling retention_interval", is_whole, "whole_windows is on"
    no_window, no_state = not role.window_tokens, not model.recurrent
    window_pool = "window_ratio window_tails"
    yield f"{window_pool} async_scheduling", no_window, f"{model.name} has no window layers"
    yield "state_ratio state_slots state_track_interval state_dtype", no_state, NO_STATES
    yield "state_replay_tokens lazy_state_buffer", no_state, NO_STATES
    yield "state_replay_tokens", not role.checkpoint.draft, "there are no drafts to verify"
    yield "retention_interval", no_window and no_state, f"{model.name} keeps no windows or states"
    yield "encoder_replay decoder_replay", not model.traits.has_replay, "only DeepSeek-V4.1 has it"
    yield f"{window_pool} retention_interval", role.encoder_replay, "encoder replay caches no windows"
    yield "window_tails", settings.window_ratio is not None, "window_ratio sizes the window pool"
    yield "state_ratio", settings.state_slots, "state_slots sizes the state pool"
    yield "match_unit retention_interval", not role.prefix_caching, "prefix caching is off"

    is_sparse = model.has_sparse_latent
    yield "kv_layout index_dtype", not is_sparse, f"{model.name} has no sparse latent attention"
    yield "kv_layout", role.cache.kv_dtype != "fp8", "it lays out FP8 rows, and kv_dtype is bf16"


def _scheduler_rules(role: RoleConfig) -> InertRules:
    settings, delayer = role.settings, "prefill_delayer delayer_low_watermark"
    yield "ep", not role.model.experts, f"{role.model.name} has no experts"
    yield delayer, settings.dp == 1, "it lines up DP ranks, and dp is 1"
    yield "delayer_low_watermark", settings.prefill_delayer is False, "prefill_delayer is off"
    only_prefill = f"{delayer} long_prefill_threshold prefill_interval decoder_replay"
    yield only_prefill, role.name == "decode", "a decode worker does not prefill"


def _host_rules(scenario: Scenario) -> InertRules:
    host, origins = scenario.host, scenario.origins
    if not scenario.has_tier:
        # Turning a tier off later, as a sweep over its size does, is no mistake.
        off = origins.get(scenario.host_size_key if host.backend != "none" else "host.backend")
        for key, origin in origins.items():
            if key.startswith("host.") and key not in ("host.backend", *HOST_SIZE_FORMS):
                yield key.removeprefix("host."), not off or origin.order >= off.order, "there is no tier"
        return
    store, pool = store_of(scenario), host_pool_of(scenario)
    stores = {name: each for name, each in BACKENDS.items() if isinstance(each, Store)}
    store_only = "scope chunk_tokens high_watermark eviction_ratio lease stores_output decode_lookup"
    yield f"{store_only} store_threshold", not store, _only(list(stores))
    yield "roles decode_lookup", not scenario.decode, _NO_DECODE
    yield "policy", not pool, f"{host.backend} always writes through"
    with_pool = [
        f"{stores[name].title} under {engine.title}"
        for engine in ENGINES.values()
        for name in engine.backends
        if engine.pool_before_store and name in stores
    ]
    has_local = pool and (store or not host.has_tier)
    yield "local_size_per_rank local_ratio", not has_local, _only(with_pool, "a local level")
    in_dram = "high_watermark eviction_ratio lease eviction ttl after_ttl store_threshold"
    yield in_dram, not host.has_tier, "no KV is kept in DRAM"
    rules = BACKENDS[host.backend].disk_rules(scenario)
    yield "scope", not host.has_tier and not (rules and rules.scope), "disk.scope says who shares the disk"
    timeouts = "prefetch_timeout prefetch_timeout_per_1k"
    fetches = pool and (store or scenario.disk.has_tier)
    yield f"prefetch {timeouts}", not fetches, "only a host pool with a store or a disk under it fetches"
    yield timeouts, host.prefetch not in (None, "timeout"), "host.prefetch is not timeout"
    yield "local_ratio", host.local_size_per_rank, "local_size_per_rank sizes that level"


def _disk_rules(scenario: Scenario) -> InertRules:
    disk, origins = scenario.disk, scenario.origins
    if not disk.has_tier:
        off = origins.get("disk.size")
        for key, origin in origins.items():
            if key.startswith("disk.") and key != "disk.size":
                is_inert = not off or origin.order >= off.order
                yield key.removeprefix("disk."), is_inert, "there is no disk; set disk.size or disk.device"
    yield (
        "promote",
        disk.has_tier and not (store_of(scenario) and scenario.host.has_tier),
        "no store lies above the disk",
    )
    yield "after_ttl", disk.has_tier and not disk.ttl, "no ttl applies"


def _router_rules(roles: Sequence[RoleConfig]) -> InertRules:
    scenario, router = roles[0].scenario, roles[0].scenario.router
    prefill_routes, *decode_routes = (role.parallelism.ranks > 1 for role in roles)
    policies = {router.policy} if prefill_routes else set()
    if any(decode_routes):
        policies.add(router.decode_policy or router.policy)
    yield "decode_policy decode_affinity", not scenario.decode, _NO_DECODE
    yield " ".join(parsers(RouterSettings)), not policies, "there is only one rank to choose"
    yield "decode_policy decode_affinity", not any(decode_routes), "there is only one decode rank"
    yield "policy affinity", not prefill_routes and router.decode_policy, "there is only one prefill rank"
    yield "affinity", policies == {"consistent-hash"}, "consistent hashing never moves a conversation"
    for policy, names in _POLICY_SETTINGS.items():
        yield names, policy not in policies, f"the policy is not {policy}"
    yield "guess_ttl", router.kv_events, "the router guesses only without kv_events"
    yield "affinity_from", not (router.affinity or router.decode_affinity), "there is no affinity"
    yield "dp_aware", all(role.settings.dp == 1 for role in roles), "each worker has one rank"
    yield "host_credit", not router.kv_events, "without kv_events the router knows of no tier"


def _speculation_rules(scenario: Scenario) -> InertRules:
    speculation = scenario.speculation
    yield "acceptance_length method thinking", not speculation.draft_tokens, NO_DRAFTS
    yield "thinking", speculation.acceptance_length, "it picks an acceptance length, and one is given"
