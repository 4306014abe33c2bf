"""Set-ups that no engine can run, or that kvsim does not model, as far as the settings alone show."""

from kvsim.config.scenario import Scenario
from kvsim.engines.role import SHARED_FORMAT_KEYS, RoleConfig
from kvsim.engines.versions import ENGINE_NAMES
from kvsim.tiers.host import STORE_BACKENDS, has_hicache, has_tier, size_key
from kvsim.util.limits import MAX_RANKS

_BACKENDS = {"vllm": ("simple-cpu", *STORE_BACKENDS), "sglang": ("hicache", "mooncake")}
_BACKEND_NAMES = {
    "hicache": "HiCache",
    "simple-cpu": "SimpleCPUOffload",
    "lmcache": "LMCache",
    "offloading": "the OffloadingConnector",
    "mooncake": "Mooncake",
}
_WRITE_THROUGH = ("eager", "write_through")


def check_host(scenario: Scenario) -> None:
    host, engine, key = scenario.host, scenario.engine, size_key(scenario)
    backends = " or ".join(_BACKENDS[engine])
    if host.backend == "none" and (host.size or host.size_per_rank or host.ratio):
        raise scenario.refusal(key, f"a size needs a backend; set host.backend to {backends}")
    if not has_tier(scenario):
        return
    name = _BACKEND_NAMES[host.backend]
    if host.backend not in _BACKENDS[engine]:
        reason = f"{name} ({host.backend}) is not a tier of {ENGINE_NAMES[engine]}; use {backends}"
        raise scenario.refusal("host.backend", reason)
    if key == "host.backend" and host.backend != "hicache":
        raise scenario.refusal(key, f"{name} needs a size; set host.size, host.size_per_rank or host.ratio")
    policies: tuple[str, ...] = ("write_through",)
    if has_hicache(scenario):
        policies = ("write_through", "write_through_selective", "write_back")
    elif host.backend == "simple-cpu":
        policies = ("eager", "lazy")
    if host.policy not in (None, *policies, *_WRITE_THROUGH):
        raise scenario.refusal("host.policy", f"{name} has no {host.policy}; use {' or '.join(policies)}")
    if scenario.decode and host.roles is not None:
        if not host.roles:
            raise scenario.refusal("host.roles", "no role lends DRAM; name one, or set host.size = 0")
        if host.backend in ("lmcache", "offloading") and set(host.roles) != {"prefill"}:
            raise scenario.refusal(
                "host.roles", f"{name} on decode workers is not modelled; use prefill alone"
            )


def check_cache(role: RoleConfig) -> None:
    _check_dcp(role)
    _check_cache_format(role)
    chunk, verified = role.chunk_tokens, role.checkpoint.draft_tokens + 1
    if role.is_vllm and chunk < verified:
        reason = f"{chunk} is less than the {verified - 1} + 1 tokens that one request verifies; raise it"
        raise role.refusal("chunk_tokens", reason)
    page = role.block_size * role.settings.dcp
    if not role.is_vllm and role.name != "decode" and chunk % page:
        raise role.refusal(
            "chunk_tokens", f"SGLang needs a multiple of the page, {page}, and {chunk} is none"
        )


def check_layout(role: RoleConfig) -> None:
    settings, model = role.settings, role.model
    tp = settings.tp
    if settings.pp > 1:
        raise role.refusal("pp", "pipeline parallelism is not modelled; use tp, dp or more workers")
    if (ranks := settings.workers * settings.dp) > MAX_RANKS:
        raise role.refusal("workers", f"workers x dp = {ranks:,} is above the limit of {MAX_RANKS:,} ranks")
    for layers in model.attention:
        if layers.heads % tp or (layers.kv_heads % tp and tp % layers.kv_heads):
            heads = f"{layers.heads} query heads" if layers.heads % tp else f"{layers.kv_heads} KV heads"
            raise role.refusal("tp", f"{model.name}'s {heads} cannot be split over {tp} GPUs; use a divisor")
    if settings.prefill_cp > 1 and role.is_vllm:
        raise role.refusal("prefill_cp", "vLLM's prefill context parallelism is not modelled; use 1")
    if tp % settings.prefill_cp:
        reason = f"it shares a chunk among a rank's {tp} GPUs, which {settings.prefill_cp} does not divide"
        raise role.refusal("prefill_cp", f"{reason}; use a divisor")
    if settings.layer_split and settings.prefill_cp == 1:
        raise role.refusal("layer_split", "deals layers over the GPUs of prefill_cp; set that too")


def _check_dcp(role: RoleConfig) -> None:
    model, tp, dcp = role.model, role.settings.tp, role.settings.dcp
    if dcp > 1 and role.window_tokens:
        raise role.refusal("dcp", f"DCP with the window layers of {model.name} is not modelled; use 1")
    copies = max(tp // model.distinct_kv_heads, 1)
    if copies % dcp:
        reason = f"{dcp} does not divide the {copies} GPUs that hold the same KV at tp = {tp}; use a divisor"
        raise role.refusal("dcp", reason)


def _check_cache_format(role: RoleConfig) -> None:
    model, cache, block = role.model, role.cache, role.block_size
    if cache.layout in ("mxfp8", "fp4") and model.family != "deepseek-v4.1":
        raise role.refusal("kv_layout", f"only DeepSeek-V4.1 has {cache.layout} rows; use plain or packed")
    if cache.index_dtype != "fp4" and role.has_only_fp4_index_keys:
        raise role.refusal("index_dtype", f"SGLang keeps the index keys of {model.name} in fp4; leave it out")
    unit = {"standard": 1, "deepseek-v4": 128, "deepseek-v4.1": 64}[model.family]
    if block % unit:
        raise role.refusal("block_size", f"{model.name} needs a multiple of {unit}, and {block} is none")
    if role.name != "decode":
        return
    if role.encoder_replay and not role.is_vllm:
        raise role.refusal("encoder_replay", "SGLang refuses it on a decode worker; set it in [prefill]")
    for key in SHARED_FORMAT_KEYS:
        own = getattr(role.settings, key)
        prefill = getattr(role.scenario.serving, key) or role.notes.assumed.get(f"prefill.{key}", own)
        if own not in (None, prefill):
            reason = f"{own} differs from the prefill role's {prefill}, and KV moves as it is"
            raise role.refusal(key, f"{reason}; set it in [prefill] alone")
