"""The host tier: vLLM's connectors and SGLang's HiCache, with the stores behind them."""

import re
from collections.abc import Iterator

from kvsim._errors import InputError
from kvsim._fields import parse_boolean
from kvsim._units import GIB, expected, parse_number, parse_whole
from kvsim.scenario._import._launch import Launch, Server
from kvsim.scenario._import._options import Options, parse_count, parse_word
from kvsim.scenario._import._translation import Translation, Unmodelled

_BACKENDS = {
    "SimpleCPUOffloadConnector": "simple-cpu",
    "OffloadingConnector": "offloading",
    "MooncakeStoreConnector": "mooncake",
    "LMCacheConnectorV1": "lmcache",
    "LMCacheMPConnector": "lmcache",
}
_TRANSFER_CONNECTORS = re.compile(r"Nixl\w*Connector|MooncakeConnector|MoRIIOConnector|P2pNcclConnector")
_SIMPLE_CPU_DEFAULT_BYTES = 8 * GIB
_UNMODELLED = {
    "bidirectional_kv_xfer": Unmodelled("sending generated KV back to prefill"),
    "enable_offload": Unmodelled("Mooncake's disk tier"),
    "eviction_policy": Unmodelled("eviction other than LRU", harmless="lru"),
    "kv_offload_backend": Unmodelled("offloading to disk", harmless="cpu", is_fatal=True),
    "l2-adapter": Unmodelled("LMCache's second level"),
    "mode": Unmodelled("a store on servers of its own", harmless="embedded"),
    "num_cpu_blocks": Unmodelled("a tier sized in blocks"),
    "secondary_tiers": Unmodelled("a tier below DRAM"),
    "store_threshold": Unmodelled("storing only what is seen often", harmless="1"),
}


def translate_tier(launch: Launch, out: Translation) -> None:
    tiers = {}
    for role, server in launch.servers.items():
        gpus = out.settings.get(f"{role}.tp", 1)
        tier = Translation(warnings=out.warnings)
        if launch.engine == "vllm":
            _vllm_tier(launch, server, gpus, gpus * out.settings.get(f"{role}.dp", 1), tier)
        else:
            _hicache(launch, server, tier)
        if tier.settings:
            tiers[role] = tier.settings
    if not tiers:
        return
    looks_up = {role: tier.pop("host.decode_lookup", None) for role, tier in tiers.items()}
    first, *others = tiers.values()
    out.settings |= first
    if any(other != first for other in others):
        out.warn(
            "a tier that differs between prefill and decode is not modelled; both get the prefill role's"
        )
    if "decode" in launch.servers:
        out.put("host.roles", list(tiers))
        out.put("host.decode_lookup", looks_up.get("decode"))
    for options in (launch.store, launch.store_flags):
        out.check(options, _UNMODELLED)


def _connectors(config: Options) -> Iterator[tuple[str, Options]]:
    """Each with its extra config."""
    name, extra = config.take("kv_connector"), config.table("kv_connector_extra_config")
    if name == "MultiConnector":
        for inner in extra.tables("connectors"):
            yield from _connectors(inner)
    elif name in _BACKENDS or (name and _TRANSFER_CONNECTORS.fullmatch(name)):
        config.take("kv_role")
        yield name, extra
    elif name:
        raise InputError(f"{config.place}: {name} is not modelled; kvsim has {', '.join(_BACKENDS)}")


def _vllm_tier(launch: Launch, server: Server, rank_gpus: int, worker_gpus: int, tier: Translation) -> None:
    flags = server.flags
    connectors = list(_connectors(flags.table("kv-transfer-config")))
    for _, extra in connectors:
        tier.check(extra, _UNMODELLED)
    if "serving" in launch.servers and any(name not in _BACKENDS for name, _ in connectors):
        tier.warn(
            "a P/D connector is set, but no worker is marked as prefill or decode (kv_role kv_producer or"
            " kv_consumer), so each is taken to do both"
        )
    offloaders = [(_BACKENDS[name], extra) for name, extra in connectors if name in _BACKENDS]
    if offloaders[1:]:
        raise InputError(f"{' beside '.join(name for name, _ in offloaders)} is not modelled; keep one tier")
    backend, extra = offloaders[0] if offloaders else (None, Options())
    rank_bytes = extra.take("cpu_bytes_to_use", parse_whole)
    if size_gib := flags.take("kv-offloading-size", parse_number):
        is_simple = server.variable("VLLM_USE_SIMPLE_KV_OFFLOAD", parse_boolean)
        is_native = flags.take("kv-offloading-backend", default="native") == "native"
        backend = "lmcache" if not is_native else "simple-cpu" if is_simple else "offloading"
        rank_bytes = round(size_gib * GIB)
    tier.put("host.backend", backend)
    if backend == "simple-cpu":
        shared_bytes = (rank_bytes or _SIMPLE_CPU_DEFAULT_BYTES) // rank_gpus
        tier.put("host.size_per_rank", extra.take("cpu_bytes_to_use_per_rank", parse_whole, shared_bytes))
        tier.put("host.policy", "lazy" if extra.switch("lazy_offload") else "eager")
    elif backend == "offloading":
        tier.put("host.size_per_rank", rank_bytes and rank_bytes // rank_gpus)
        tier.copy(extra, "host", {"chunk_tokens": "block_size"})
        prompt_only = extra.switch("offload_prompt_only")
        tier.put("host.stores_output", None if prompt_only is None else not prompt_only)
    elif backend == "mooncake":
        tier.put("host.decode_lookup", extra.switch("enable_lookup") is not False)
        _mooncake(launch, launch.store, tier)
    elif backend == "lmcache":
        _lmcache(launch.store_flags, server, worker_gpus, tier)


def _lmcache(daemon: Options, server: Server, worker_gpus: int, tier: Translation) -> None:
    """Its own server holds one cache for a worker. Inside the engine, each GPU's process holds a part."""
    size_gib = server.variable("LMCACHE_MAX_LOCAL_CPU_SIZE", parse_number)
    size_gib = daemon.take("l1-size-gb", parse_number, 0) / worker_gpus or size_gib
    tier.put("host.size_per_rank", size_gib and round(size_gib * GIB))
    tier.put("host.chunk_tokens", server.variable("LMCACHE_CHUNK_SIZE", parse_count))
    tier.put("host.stores_output", server.variable("LMCACHE_SAVE_DECODE_CACHE", parse_boolean))
    names = {"chunk_tokens": "chunk-size", "high_watermark": "eviction-trigger-watermark"}
    tier.copy(daemon, "host", names | {"eviction_ratio": "eviction-ratio"})


def _mooncake(launch: Launch, client: Options, tier: Translation) -> None:
    tier.put("host.size_per_rank", client.take("global_segment_size", _parse_segment))
    names = {"high_watermark": "eviction_high_watermark_ratio", "eviction_ratio": "eviction_ratio"}
    tier.copy(launch.store_flags, "host", names)
    if lease_ms := launch.store_flags.take("default_kv_lease_ttl", parse_whole):
        tier.put("host.lease", lease_ms / 1000)


def _parse_segment(value: object) -> int:
    """Mooncake's GB are GiB."""
    size = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])i?)?b?", parse_word(value).lower())
    if not size:
        raise expected("a size such as 180GB", value)
    return round(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))


def _hicache(launch: Launch, server: Server, tier: Translation) -> None:
    flags = server.flags
    if not flags.switch("enable-hierarchical-cache enable-hicache"):
        return
    storage = flags.take("hicache-storage-backend")
    if storage not in (None, "mooncake"):
        raise InputError(f"HiCache's storage backend {storage} is not modelled; kvsim has mooncake")
    tier.put("host.backend", storage or "hicache")
    tier.copy(flags, "host", {"policy": "hicache-write-policy"})
    level = "host.local_" if storage else "host."
    tier.put(f"{level}ratio", flags.take("hicache-ratio", parse_number))
    tier.put(f"{level}size_per_rank", round(flags.take("hicache-size", parse_number, 0) * 1e9) or None)
    if storage:
        tier.put("host.size_per_rank", server.variable("MOONCAKE_GLOBAL_SEGMENT_SIZE", _parse_segment))
        _mooncake(launch, flags.table("hicache-storage-backend-extra-config") or launch.store, tier)
