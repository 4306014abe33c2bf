"""The host tier: vLLM's connectors and SGLang's HiCache, with the stores behind them."""

import re
from collections.abc import Iterator

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import Model
from kvsim.importers.launch import Launch, Server
from kvsim.importers.lmcache import translate_in_process, translate_server
from kvsim.importers.options import Options, parse_word
from kvsim.importers.translation import Translation, Unmodelled
from kvsim.util.errors import InputError
from kvsim.util.fields import parse_boolean
from kvsim.util.units import GIB, expected, parse_number, parse_whole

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
    "enable_offload": Unmodelled("Mooncake's disk tier", is_fatal=True),
    "enable_ssd_offload": Unmodelled("Mooncake's disk tier", is_fatal=True),
    "eviction_policy": Unmodelled("eviction other than LRU", harmless="lru", is_fatal=True),
    "kv_offload_backend": Unmodelled("offloading to disk", harmless="cpu", is_fatal=True),
    "l2-adapter": Unmodelled("LMCache's second level", is_fatal=True),
    "mode": Unmodelled("a store on servers of its own", harmless="embedded"),
    "num_cpu_blocks": Unmodelled("a tier sized in blocks", is_fatal=True),
    "root_fs_dir": Unmodelled("Mooncake's disk tier", is_fatal=True),
    "secondary_tiers": Unmodelled("a tier below DRAM", is_fatal=True),
    "spec_name": Unmodelled(
        "another offloading spec", harmless="CPUOffloadingSpec TieringOffloadingSpec", is_fatal=True
    ),
    "store_threshold": Unmodelled("storing only what is seen often", harmless="1", is_fatal=True),
}


def translate_tier(launch: Launch, model: Model, gpu: Gpu, out: Translation) -> None:
    tiers = {}
    for role, server in launch.servers.items():
        tp, dp, workers = (out.settings.get(f"{role}.{name}", 1) for name in ("tp", "dp", "workers"))
        tier = Translation(guesses=out.guesses, warnings=out.warnings)
        if launch.engine != "vllm":
            _hicache(launch, server, tp, tier)
        elif (found := _vllm_tier(launch, server, tp, tier)) and found[0] == "LMCacheConnectorV1":
            copies = tp if model.attention[0].latent_dim else 1
            translate_in_process(launch, server, found[1], copies, tier)
        elif tier.settings.get("host.backend") == "lmcache":
            translate_server(launch, workers, tp * dp, gpu.gpus_per_node, tier)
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
    out.check(launch.store_flags, _UNMODELLED)


def _check_client(launch: Launch, client: Options, tier: Translation) -> None:
    """A client offloads to disk only if its master does too, so a master that is in sight settles that."""
    features = dict(_UNMODELLED)
    if launch.store or launch.store_servers:
        del features["enable_offload"]
        if client.switch("enable_offload"):
            tier.warn("enable_offload: has no effect, as the master is not started with it")
    tier.check(client, features)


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


def _vllm_tier(
    launch: Launch, server: Server, rank_gpus: int, tier: Translation
) -> tuple[str, Options] | None:
    """Gives the connector that offloads, with its extra config."""
    flags = server.flags
    connectors = list(_connectors(flags.table("kv-transfer-config")))
    for _, extra in connectors:
        _check_client(launch, extra, tier)
    if "serving" in launch.servers and any(name not in _BACKENDS for name, _ in connectors):
        tier.warn(
            "a P/D connector is set, but no worker is marked as prefill or decode (kv_role kv_producer or"
            " kv_consumer), so each is taken to do both"
        )
    offloaders = [(name, extra) for name, extra in connectors if name in _BACKENDS]
    if offloaders[1:]:
        raise InputError(
            f"{' beside '.join(_BACKENDS[name] for name, _ in offloaders)} is not modelled; keep one tier"
        )
    backend, extra = (_BACKENDS[offloaders[0][0]], offloaders[0][1]) if offloaders else (None, Options())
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
        _mooncake(launch, launch.store or launch.config_file(server, "MOONCAKE_CONFIG_PATH"), 1, tier)
    return offloaders[0] if offloaders else None


def _mooncake(launch: Launch, client: Options, sharers: int, tier: Translation) -> None:
    """`sharers` are the GPUs among which the engine divides one segment."""
    _check_client(launch, client, tier)
    if (segment_bytes := client.take("global_segment_size", _parse_segment)) is not None:
        tier.put("host.size_per_rank", segment_bytes // sharers)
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


def _hicache(launch: Launch, server: Server, rank_gpus: int, tier: Translation) -> None:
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
        if (segment_bytes := server.variable("MOONCAKE_GLOBAL_SEGMENT_SIZE", _parse_segment)) is not None:
            tier.put("host.size_per_rank", segment_bytes // rank_gpus)
        client = flags.table("hicache-storage-backend-extra-config")
        _check_client(launch, client, tier)
        if "global_segment_size" not in client:
            client = launch.store or launch.config_file(server, "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH")
        _mooncake(launch, client, rank_gpus, tier)
