"""LMCache: the flags of its server, and the variables and config file of the cache inside an engine's process."""

from kvsim.engines.arguments import Options, Refused, Server, Unmodelled, parse_count
from kvsim.importers.stores.base import RoleStores
from kvsim.util.errors import InputError
from kvsim.util.fields import choice, parse_boolean
from kvsim.util.units import GIB, parse_number, parse_whole

_DEFAULT_GIB = 5.0
_LOCAL_ADAPTERS = "fs fs_native nixl_native nixl_store nixl_store_dynamic raw_block"
_SHARED_ADAPTER = "hf3fs"
_SERVER_POLICIES = choice(("lru", "arc"))
_OTHER_POLICY = Refused("this eviction policy", harmless="lru arc")
_OTHER_STORE = Refused("a store behind LMCache")
_UNMODELLED_IN_SERVER = {
    "eviction-policy": _OTHER_POLICY,
    "gds-l1-path": Refused("a first level on disk"),
    "l1-devdax-path": Unmodelled("the speed of a first level outside DRAM"),
    "l1-manager": Refused("several first levels"),
    "l2-prefetch-policy": Refused("this prefetch policy", harmless="default retain"),
    "l2-store-policy": Refused("this store policy", harmless="default skip_l1"),
}
_UNMODELLED_IN_ADAPTER = {
    "serde": Refused("compressing KV on disk"),
    "type": Refused("a second level other than a disk", harmless=f"{_LOCAL_ADAPTERS} {_SHARED_ADAPTER}"),
}
_UNMODELLED_IN_PROCESS = {
    "cache_policy": Refused("this eviction policy", harmless="lru lfu fifo"),
    "enable_async_loading": Unmodelled("reading the disk while the request is queued"),
    "enable_blending": Refused("reuse that is not of a prefix"),
    "enable_p2p": Refused("fetching from other workers' caches"),
    "external_lookup_client": _OTHER_STORE,
    "maru_path": _OTHER_STORE,
    "remote_storage_plugins": _OTHER_STORE,
    "storage_plugins": _OTHER_STORE,
    "reserve_local_cpu_size": Unmodelled("shrinking the cache to leave DRAM free"),
    "save_unfull_chunk": Unmodelled("storing a last chunk that is not full"),
    "use_layerwise": Unmodelled("copying layer by layer beside the forward pass"),
}


def read_server(role: RoleStores) -> None:
    launch, tier = role.launch, role.tier
    workers, gpus, node_gpus = role.parallelism.workers, role.parallelism.gpus, role.gpu.gpus_per_node
    daemon, servers = launch.store_flags, max(launch.store_servers, 1)
    tier.check(daemon, _UNMODELLED_IN_SERVER)
    if servers == 1 and workers > 1:
        tier.put("host.scope", "node" if gpus <= node_gpus else "cluster")
    elif servers != workers:
        if gpus != servers * node_gpus:
            raise InputError(
                f"{servers} LMCache servers for {workers} workers is not modelled; start one in all, one for each"
                " node or one for each worker"
            )
        tier.put("host.scope", "node")
    size_gib = daemon.take("l1-size-gb l1-size", parse_number)
    tier.put("host.size_per_rank", size_gib and round(servers * size_gib * GIB / gpus))
    names = {"chunk_tokens": "chunk-size", "high_watermark": "eviction-trigger-watermark"}
    tier.copy(daemon, "host", names | {"eviction_ratio": "eviction-ratio"})
    if (policy := daemon.take("eviction-policy", _SERVER_POLICIES)) != "lru":
        tier.put("host.eviction", policy)
    is_hybrid = role.model.recurrent or any(layers.window_tokens for layers in role.model.attention)
    if is_hybrid and not daemon.switch("separate-object-groups"):
        tier.warn(
            "without --separate-object-groups LMCache's server keeps windows and states with every chunk. That is"
            " not modelled, so the real store holds fewer tokens"
        )
    if daemon.peek("l2-adapter"):
        _read_adapter(role, servers)


def _read_adapter(role: RoleStores, servers: int) -> None:
    daemon, tier = role.launch.store_flags, role.tier
    adapter, *others = daemon.tables("l2-adapter")
    if others:
        raise InputError(f"{daemon.place_of('l2-adapter')}: more than one is not modelled; keep one")
    tier.check(adapter, _UNMODELLED_IN_ADAPTER)
    kind, is_shared = adapter.take("type"), adapter.switch("shared")
    adapter.take("base_path")
    sizes_gib = [
        each.take("max_capacity_gb", parse_number) for each in (adapter, adapter.table("backend_params"))
    ]
    size_bytes = adapter.take("capacity_bytes", parse_whole) or GIB * next(filter(None, sizes_gib), 0)
    role.put_disk(size_bytes * (1 if is_shared else servers), is_shared=is_shared or kind == _SHARED_ADAPTER)
    if daemon.take("l2-prefetch-policy") == "retain":
        tier.put("disk.promote", True)
    if daemon.take("l2-store-policy") == "skip_l1":
        role.put_no_dram()
    if eviction := adapter.table("eviction"):
        tier.check(eviction, {"eviction_policy": _OTHER_POLICY})
        if kind == "fs":
            tier.warn(
                "l2-adapter: eviction has no effect on the `fs` adapter, which does not count its bytes"
            )
            return
        tier.put("disk.eviction", eviction.take("eviction_policy", _SERVER_POLICIES))
        for key, name, default in (
            ("disk.high_watermark", "trigger_watermark", 0.8),
            ("disk.eviction_ratio", "eviction_ratio", 0.2),
        ):
            tier.put(key, eviction.take(name, tier.parsers[key], default))


def read_in_process(role: RoleStores, connector: Options) -> None:
    launch, server, tier, copies = role.launch, role.server, role.tier, role.latent_copies
    # In the order in which they override each other.
    tables = [connector.table("lmcache"), *(each.prefixed("LMCACHE_") for each in server.environments)]
    tables.append(launch.config_file(server, "LMCACHE_CONFIG_FILE"))
    config = Server(Options(), tuple(tables))
    for table in tables:
        tier.check(table, _UNMODELLED_IN_PROCESS)
    size_gib = config.variable("max_local_cpu_size", parse_number)
    if copies > 1:
        more = Server(Options(), tuple(table.table("extra_config") for table in tables))
        if more.variable("save_only_first_rank", parse_boolean) is False:
            raise InputError("LMCache: save_only_first_rank: a copy for each GPU is not modelled; remove it")
        size_gib = more.variable("first_rank_max_local_cpu_size", parse_number) or size_gib
    has_disk = _read_disk_in_process(role, config)
    has_dram = config.variable("local_cpu", parse_boolean) is not False
    if not has_dram:
        if not has_disk:
            raise InputError(
                "LMCache: with local_cpu off and no disk it keeps nothing; turn it on, or add a disk"
            )
        role.put_no_dram()
    elif size_gib is None:
        tier.guess("host.size_per_rank", round(_DEFAULT_GIB * GIB / copies), "LMCache's default of 5 GiB")
    else:
        tier.put("host.size_per_rank", round(size_gib * GIB / copies))
    if (policy := config.variable("cache_policy", choice(("lru", "lfu", "fifo")))) != "lru":
        tier.put("host.eviction", policy if has_dram else None)
        tier.put("disk.eviction", policy if has_disk else None)
    tier.put("host.chunk_tokens", config.variable("chunk_size", parse_count))
    tier.put("host.stores_output", config.variable("save_decode_cache", parse_boolean))
    tier.put("host.scope", "rank")


def _read_disk_in_process(role: RoleStores, config: Server) -> bool:
    """Returns whether there is one."""
    paths = {name: config.variable(name) for name in ("local_disk", "gds_path", "remote_url")}
    given = [name for name, path in paths.items() if path and path.lower() not in ("none", "null")]
    size_gib = config.variable("max_local_disk_size", parse_number)
    if "local_disk" in given and not size_gib:
        role.tier.warn("local_disk: has no effect while max_local_disk_size is 0")
        given.remove("local_disk")
    if "remote_url" in given and not paths["remote_url"].startswith("fs://"):
        raise InputError(
            "LMCache: remote_url: a store other than a file system (fs://) is not modelled; remove it"
        )
    if given[1:]:
        raise InputError(f"LMCache: {' beside '.join(given)} is not modelled; keep one disk")
    if given == ["local_disk"]:
        role.put_disk(size_gib * GIB * role.writers)
    elif given:
        role.put_disk(None, is_shared=given == ["remote_url"])
    if given == ["gds_path"]:
        role.tier.warn("gds_path: GPUDirect Storage is not modelled; the disk is read through DRAM")
    return bool(given)
