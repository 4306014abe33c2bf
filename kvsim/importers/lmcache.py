"""LMCache: a server of its own that workers share, or a cache inside each of the engine's processes."""

from kvsim.importers.launch import Launch, Server
from kvsim.importers.options import Options, parse_count
from kvsim.importers.translation import Translation, Unmodelled
from kvsim.util.errors import InputError
from kvsim.util.fields import parse_boolean
from kvsim.util.units import GIB, parse_number

_DEFAULT_GIB = 5.0
_UNMODELLED = {
    "cache_policy": Unmodelled("eviction other than LRU", harmless="lru", is_fatal=True),
    "enable_blending": Unmodelled("reuse that is not of a prefix", is_fatal=True),
    "enable_p2p": Unmodelled("fetching from other workers' caches", is_fatal=True),
    "external_lookup_client": Unmodelled("a store behind LMCache", is_fatal=True),
    "gds_path": Unmodelled("a disk tier", is_fatal=True),
    "local_disk": Unmodelled("a disk tier", is_fatal=True),
    "maru_path": Unmodelled("a store behind LMCache", is_fatal=True),
    "remote_url": Unmodelled("a store behind LMCache", is_fatal=True),
    "remote_storage_plugins": Unmodelled("a store behind LMCache", is_fatal=True),
    "storage_plugins": Unmodelled("a store behind LMCache", is_fatal=True),
    "reserve_local_cpu_size": Unmodelled("shrinking the cache to leave DRAM free"),
    "save_unfull_chunk": Unmodelled("storing a last chunk that is not full"),
}


def translate_server(
    launch: Launch, workers: int, worker_gpus: int, node_gpus: int, tier: Translation
) -> None:
    daemon, servers = launch.store_flags, max(launch.store_servers, 1)
    if servers == 1 and workers > 1:
        tier.put("host.scope", "node" if workers * worker_gpus <= node_gpus else "cluster")
    elif servers != workers:
        if workers * worker_gpus != servers * node_gpus:
            raise InputError(
                f"{servers} LMCache servers for {workers} workers is not modelled; start one in all, one for each"
                " node or one for each worker"
            )
        tier.put("host.scope", "node")
    size_gib = daemon.take("l1-size-gb l1-size", parse_number)
    tier.put("host.size_per_rank", size_gib and round(servers * size_gib * GIB / (workers * worker_gpus)))
    names = {"chunk_tokens": "chunk-size", "high_watermark": "eviction-trigger-watermark"}
    tier.copy(daemon, "host", names | {"eviction_ratio": "eviction-ratio"})


def translate_in_process(
    launch: Launch, server: Server, extra: Options, copies: int, tier: Translation
) -> None:
    """`copies` are the GPUs of a rank that hold the same latent KV, of which only the first has a cache."""
    # In the order in which they override each other.
    tables = [extra.table("lmcache"), *(each.prefixed("LMCACHE_") for each in server.environments)]
    tables.append(launch.config_file(server, "LMCACHE_CONFIG_FILE"))
    config = Server(Options(), tuple(tables))
    for table in tables:
        tier.check(table, _UNMODELLED)
    if config.variable("local_cpu", parse_boolean) is False:
        raise InputError(
            "LMCache: with local_cpu off it keeps nothing in DRAM, and its other tiers are not modelled"
        )
    size_gib = config.variable("max_local_cpu_size", parse_number)
    if copies > 1:
        more = Server(Options(), tuple(table.table("extra_config") for table in tables))
        if more.variable("save_only_first_rank", parse_boolean) is False:
            raise InputError("LMCache: save_only_first_rank: a copy for each GPU is not modelled; remove it")
        size_gib = more.variable("first_rank_max_local_cpu_size", parse_number) or size_gib
    if size_gib is None:
        tier.guess("host.size_per_rank", round(_DEFAULT_GIB * GIB / copies), "LMCache's default of 5 GiB")
    else:
        tier.put("host.size_per_rank", round(size_gib * GIB / copies))
    tier.put("host.chunk_tokens", config.variable("chunk_size", parse_count))
    tier.put("host.stores_output", config.variable("save_decode_cache", parse_boolean))
    tier.put("host.scope", "rank")
