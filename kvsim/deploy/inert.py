"""Warnings about settings that the rest of the scenario leaves without an effect."""

from collections.abc import Iterable
from itertools import chain

from kvsim.config.scenario import Scenario
from kvsim.config.schema import HOST_SIZE_FORMS, RouterSettings
from kvsim.engines.role import RoleConfig
from kvsim.engines.versions import ENGINE_NAMES, SWITCHES
from kvsim.tiers.host import STORE_BACKENDS, has_hicache, has_tier, size_key
from kvsim.util.fields import parsers
from kvsim.workload import unused_settings

# Names of settings with spaces between them, whether they are inert, and why.
Rules = Iterable[tuple[str, object, str]]

_ONLY_IN = {
    "vllm": "reserve_graph_memory long_prefill_threshold async_scheduling match_unit retention_interval",
    "sglang": "queue prefill_delayer delayer_low_watermark window_ratio window_tails state_ratio state_slots"
    " state_track_interval state_replay_tokens lazy_state_buffer",
}
_POLICY_SETTINGS = {
    "kv-cost": "kv_events guess_ttl prefill_load_scale overlap_credit host_credit",
    "cache-aware": "cache_threshold balance_absolute balance_relative",
}
# The setting that switches bear on, and its value when off.
_SWITCH_SUBJECTS = {
    "dcp_sub_block_hits dcp_implies_match_unit": ("dcp", 1),
    "threshold_spares_lone_request": ("long_prefill_threshold", 0),
    "interval_needs_dp": ("prefill_interval", 0),
}
_NO_DECODE = "there is no decode role"
_NO_DRAFTS = "speculation.draft_tokens is 0"
_NO_STATES = "no layer is recurrent"


def warn_of_inert(roles: list[RoleConfig]) -> None:
    scenario, notes = roles[0].scenario, roles[0].notes
    sections = {role.name: chain(_cache_rules(role), _scheduler_rules(role)) for role in roles} | {
        "host": _host_rules(scenario),
        "router": _router_rules(roles),
        "speculation": _speculation_rules(scenario),
        "transfer": [("bandwidth latency", not scenario.decode, _NO_DECODE)],
        "switches": _switch_rules(roles),
    }
    for section, rules in sections.items():
        for names, is_inert, reason in rules:
            for key in (f"{section}.{name}" for name in names.split() if is_inert):
                if key in scenario.settings:
                    notes.warn_inert(key, reason)
    for key, reason in unused_settings(scenario).items():
        if key in scenario.settings:
            notes.warn_inert(key, reason)


def _cache_rules(role: RoleConfig) -> Rules:
    model, settings = role.model, role.settings
    for engine, names in _ONLY_IN.items():
        yield names, engine != role.scenario.engine, f"only {ENGINE_NAMES[engine]} has it"
    yield "engram", not model.engram, f"{model.name} has no Engram tables"
    yield "memory_fraction reserve_graph_memory weights_per_gpu", settings.kv_pool, "kv_pool fixes the pool"
    yield "engram", settings.kv_pool, "kv_pool fixes the pool; it changes only the DRAM that a node needs"

    no_window, no_state = not role.window_tokens, not model.recurrent
    window_pool = "window_ratio window_tails"
    yield f"{window_pool} async_scheduling", no_window, f"{model.name} has no window layers"
    yield "state_ratio state_slots state_track_interval state_dtype", no_state, _NO_STATES
    yield "state_replay_tokens lazy_state_buffer", no_state, _NO_STATES
    yield "state_replay_tokens", not role.checkpoint.draft, "there are no drafts to verify"
    yield "retention_interval", no_window and no_state, f"{model.name} keeps no windows or states"
    yield "encoder_replay decoder_replay", model.family != "deepseek-v4.1", "only DeepSeek-V4.1 has it"
    yield f"{window_pool} retention_interval", role.encoder_replay, "encoder replay caches no windows"
    yield "window_tails", settings.window_ratio is not None, "window_ratio sizes the window pool"
    yield "state_ratio", settings.state_slots, "state_slots sizes the state pool"
    yield "match_unit retention_interval", not role.prefix_caching, "prefix caching is off"

    is_sparse = model.has_sparse_latent
    yield "kv_layout index_dtype", not is_sparse, f"{model.name} has no sparse latent attention"
    yield "kv_layout", role.cache.kv_dtype != "fp8", "it lays out FP8 rows, and kv_dtype is bf16"


def _scheduler_rules(role: RoleConfig) -> Rules:
    settings, delayer = role.settings, "prefill_delayer delayer_low_watermark"
    yield "ep", not role.model.experts, f"{role.model.name} has no experts"
    yield delayer, settings.dp == 1, "it lines up DP ranks, and dp is 1"
    yield "delayer_low_watermark", settings.prefill_delayer is False, "prefill_delayer is off"
    only_prefill = f"{delayer} long_prefill_threshold prefill_interval decoder_replay"
    yield only_prefill, role.name == "decode", "a decode worker does not prefill"


def _host_rules(scenario: Scenario) -> Rules:
    host, origins = scenario.host, scenario.origins
    if not has_tier(scenario):
        # Turning a tier off later, as a sweep over its size does, is no mistake.
        off = origins.get(size_key(scenario) if host.backend != "none" else "host.backend")
        for key, origin in origins.items():
            if key.startswith("host.") and key not in ("host.backend", *HOST_SIZE_FORMS):
                yield key.removeprefix("host."), not off or origin.order >= off.order, "there is no tier"
        return
    is_store = host.backend in STORE_BACKENDS
    store_only = "chunk_tokens high_watermark eviction_ratio lease stores_output decode_lookup"
    yield store_only, not is_store, f"only {', '.join(STORE_BACKENDS)} have it"
    yield "roles decode_lookup", not scenario.decode, _NO_DECODE
    yield "policy", is_store and not has_hicache(scenario), f"{host.backend} always writes through"
    has_levels = is_store and has_hicache(scenario)
    yield "local_size_per_rank local_ratio", not has_levels, "only Mooncake under SGLang has a local level"
    yield "local_ratio", host.local_size_per_rank, "local_size_per_rank sizes that level"


def _router_rules(roles: list[RoleConfig]) -> Rules:
    scenario, router = roles[0].scenario, roles[0].scenario.router
    prefill_routes, *decode_routes = (role.settings.workers * role.settings.dp > 1 for role in roles)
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


def _speculation_rules(scenario: Scenario) -> Rules:
    speculation = scenario.speculation
    yield "acceptance_length method thinking", not speculation.draft_tokens, _NO_DRAFTS
    yield "thinking", speculation.acceptance_length, "it picks an acceptance length, and one is given"


def _switch_rules(roles: list[RoleConfig]) -> Rules:
    scenario, model, draft = roles[0].scenario, roles[0].model, roles[0].checkpoint.draft
    for engine, own in SWITCHES.items():
        yield " ".join(own), engine != scenario.engine, f"only {ENGINE_NAMES[engine]} has it"
    yield "drop_last_block checkpoints_before_drop key_covers_next_token", not draft, _NO_DRAFTS
    yield "key_covers_next_token", draft and draft.is_parallel, "only MTP and EAGLE read the next token"
    of_states = "dcp_sub_block_hits mid_chunk_checkpoint retires_old_states host_continues_attention_hit"
    yield f"{of_states} dcp_implies_match_unit keeps_state_every_chunk", not model.recurrent, _NO_STATES
    switches, asks_unit = roles[0].rules.switches, any(role.settings.match_unit for role in roles)
    has_unit = asks_unit or switches.get("dcp_implies_match_unit")
    yield "dcp_sub_block_hits", not has_unit, "there is no match unit"
    is_overruled = switches.get("dcp_implies_match_unit") and not switches.get("dcp_sub_block_hits")
    yield "dcp_implies_match_unit", is_overruled, "dcp_sub_block_hits is off"
    has_kernel = model.recurrent and model.recurrent.mid_chunk_checkpoint
    yield "mid_chunk_checkpoint", not has_kernel, f"the kernel of {model.name} cannot leave one"
    caches_windows = any(role.window_tokens and not role.encoder_replay for role in roles)
    yield (
        "frees_window_in_prefill keeps_window_at_forks inserts_past_fork",
        not caches_windows,
        "no window KV is cached",
    )
    is_hybrid = model.recurrent or roles[0].window_tokens
    yield "keeps_aligned_end", not is_hybrid, f"{model.name} keeps no windows or states"
    for names, (key, off) in _SWITCH_SUBJECTS.items():
        yield names, all(getattr(role.settings, key) == off for role in roles), f"{key} is {off}"
    shares_keys = any(0 < layers.indexers < layers.layers for layers in model.attention)
    yield "index_keys_in_every_layer", model.family != "standard" or not shares_keys, "no indexer is shared"
    host = scenario.host
    simple = "host_refresh_on_hit host_evicts_tail_first host_stores_last_step lazy_scans_from_front"
    yield simple, host.backend != "simple-cpu", "host.backend is not simple-cpu"
    yield "lmcache_skips_retried", host.backend != "lmcache", "host.backend is not lmcache"
    yield "lazy_scans_from_front", host.policy != "lazy", "host.policy is not lazy"
    yield "write_back_reclaims_copies", host.policy != "write_back", "host.policy is not write_back"
