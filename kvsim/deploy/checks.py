"""Set-ups that no engine can run, or that kvsim does not model, as far as the settings alone show."""

from kvsim.config.scenario import Scenario
from kvsim.engines import ENGINES
from kvsim.engines.role import SHARED_FORMAT_KEYS, RoleConfig
from kvsim.tiers import BACKENDS
from kvsim.tiers.topology import host_pool_of
from kvsim.util.limits import MAX_RANKS

_WRITE_THROUGH = ("eager", "write_through")


def check_disk(scenario: Scenario) -> None:
    if not scenario.disk.has_tier:
        return
    host, engine, key = scenario.host, ENGINES[scenario.engine], scenario.disk_size_key
    backend = BACKENDS.get(host.backend)
    rules = backend.disk_rules(scenario) if backend else None
    if not (backend and rules):
        able = [name for name, each in BACKENDS.items() if each.disk_rules(scenario)]
        usable = " or ".join(name for name in able if name in engine.backends)
        fault = f"{backend.title} has no disk tier" if backend else "a disk needs a back end"
        cure = (
            f"set host.backend to {usable}"
            if usable
            else f"only {', '.join(able)} have one, under other engines"
        )
        raise scenario.refusal(key, f"{fault}; {cure}")
    if rules.needs_dram and not host.has_tier:
        reason = f"{backend.title} writes its disk from its DRAM, so it needs some; for no tier, set disk.size = 0 too"
        raise scenario.refusal(scenario.host_size_key, reason)
    if not host.has_tier and host.policy in ("write_back", "write_through_selective"):
        raise scenario.refusal("host.policy", "DRAM that only stages writes through; leave it out")


def check_host(scenario: Scenario) -> None:
    host, engine, key = scenario.host, ENGINES[scenario.engine], scenario.host_size_key
    usable = " or ".join(engine.backends) or "none"
    if host.backend == "none" and (host.size or host.size_per_rank or host.ratio):
        raise scenario.refusal(key, f"a size needs a backend; set host.backend to {usable}")
    if not scenario.has_tier:
        return
    backend, pool = BACKENDS[host.backend], host_pool_of(scenario)
    title = backend.title
    if backend.name not in engine.backends:
        raise scenario.refusal(
            "host.backend", f"{title} ({backend.name}) is not a tier of {engine.title}; use {usable}"
        )
    if key == "host.backend" and not backend.default_ratio:
        alone = ", or host.size = 0 for the disk alone" * scenario.disk.has_tier
        raise scenario.refusal(
            key, f"{title} needs a size; set host.size, host.size_per_rank or host.ratio{alone}"
        )
    policies = pool.policies if pool else ("write_through",)
    if host.policy not in (None, *policies, *_WRITE_THROUGH):
        raise scenario.refusal("host.policy", f"{title} has no {host.policy}; use {' or '.join(policies)}")
    if scenario.decode and host.roles is not None:
        if not host.roles:
            raise scenario.refusal("host.roles", "no role lends DRAM; name one, or set host.size = 0")
        if "decode" in host.roles and not backend.runs_on_decode:
            reason = f"{title} on decode workers is not modelled; use prefill alone"
            raise scenario.refusal("host.roles", reason, "not_modelled")


def check_layout(role: RoleConfig) -> None:
    settings, model = role.settings, role.model
    tp = settings.tp
    if settings.pp > model.layers:
        raise role.refusal("pp", f"{model.name} has only {model.layers} layers to deal out; use fewer stages")
    if (ranks := role.parallelism.ranks) > MAX_RANKS:
        raise role.refusal("workers", f"workers x dp = {ranks:,} is above the limit of {MAX_RANKS:,} ranks")
    for layers in model.attention:
        if layers.heads % tp or (layers.kv_heads % tp and tp % layers.kv_heads):
            heads = f"{layers.heads} query heads" if layers.heads % tp else f"{layers.kv_heads} KV heads"
            raise role.refusal("tp", f"{model.name}'s {heads} cannot be split over {tp} GPUs; use a divisor")
    if settings.prefill_cp > 1 and not role.engine.models_prefill_cp:
        reason = f"{role.engine.title}'s prefill context parallelism is not modelled; use 1"
        raise role.refusal("prefill_cp", reason, "not_modelled")
    if tp % settings.prefill_cp:
        reason = f"it shares a chunk among a rank's {tp} GPUs, which {settings.prefill_cp} does not divide"
        raise role.refusal("prefill_cp", f"{reason}; use a divisor")
    if settings.layer_split and settings.prefill_cp == 1:
        raise role.refusal("layer_split", "deals layers over the GPUs of prefill_cp; set that too")


def check_cache(role: RoleConfig) -> None:
    _check_dcp(role)
    _check_cache_format(role)
    role.engine.check(role)


def _check_dcp(role: RoleConfig) -> None:
    model, tp, dcp = role.model, role.settings.tp, role.settings.dcp
    if dcp > 1 and role.window_tokens:
        raise role.refusal(
            "dcp", f"DCP with the window layers of {model.name} is not modelled; use 1", "not_modelled"
        )
    copies = role.parallelism.kv_copies(model.distinct_kv_heads)
    if copies % dcp:
        reason = f"{dcp} does not divide the {copies} GPUs that hold the same KV at tp = {tp}; use a divisor"
        raise role.refusal("dcp", reason)


def _check_cache_format(role: RoleConfig) -> None:
    model, cache, block = role.model, role.cache, role.block_size
    if cache.layout not in (layouts := model.traits.kv_layouts):
        raise role.refusal(
            "kv_layout", f"only DeepSeek-V4.1 has {cache.layout} rows; use {' or '.join(layouts)}"
        )
    if block % (unit := model.traits.block_unit_tokens):
        raise role.refusal("block_size", f"{model.name} needs a multiple of {unit}, and {block} is none")
    if role.name != "decode":
        return
    for key in SHARED_FORMAT_KEYS:
        own = getattr(role.settings, key)
        prefill = getattr(role.scenario.serving, key) or role.log.assumed.get(f"prefill.{key}", own)
        if own not in (None, prefill):
            reason = f"{own} differs from the prefill role's {prefill}, and KV moves as it is"
            raise role.refusal(key, f"{reason}; set it in [prefill] alone")
