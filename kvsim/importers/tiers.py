"""The host tier. The engine reads its own flags; Mooncake's and LMCache's settings are read here."""

import re
from dataclasses import dataclass, replace

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import Model
from kvsim.engines.arguments import Options, Refused, Server, Translation, Unmodelled, parse_count, parse_word
from kvsim.importers.launch import Launch
from kvsim.spec import Parallelism
from kvsim.util.errors import InputError
from kvsim.util.fields import parse_boolean
from kvsim.util.units import GIB, expected, parse_number, parse_whole

_UNMODELLED = {
    "bidirectional_kv_xfer": Unmodelled("sending generated KV back to prefill"),
    "enable_offload": Refused("Mooncake's disk tier"),
    "enable_ssd_offload": Refused("Mooncake's disk tier"),
    "eviction_policy": Refused("eviction other than LRU", harmless="lru"),
    "kv_offload_backend": Refused("offloading to disk", harmless="cpu"),
    "l2-adapter": Refused("LMCache's second level"),
    "mode": Unmodelled("a store on servers of its own", harmless="embedded"),
    "num_cpu_blocks": Refused("a tier sized in blocks"),
    "root_fs_dir": Refused("Mooncake's disk tier"),
    "secondary_tiers": Refused("a tier below DRAM"),
    "spec_name": Refused("another offloading spec", harmless="CPUOffloadingSpec TieringOffloadingSpec"),
    "store_threshold": Refused("storing only what is seen often", harmless="1"),
}
_UNMODELLED_IN_LMCACHE = {
    "cache_policy": Refused("eviction other than LRU", harmless="lru"),
    "enable_blending": Refused("reuse that is not of a prefix"),
    "enable_p2p": Refused("fetching from other workers' caches"),
    "external_lookup_client": Refused("a store behind LMCache"),
    "gds_path": Refused("a disk tier"),
    "local_disk": Refused("a disk tier"),
    "maru_path": Refused("a store behind LMCache"),
    "remote_url": Refused("a store behind LMCache"),
    "remote_storage_plugins": Refused("a store behind LMCache"),
    "storage_plugins": Refused("a store behind LMCache"),
    "reserve_local_cpu_size": Unmodelled("shrinking the cache to leave DRAM free"),
    "save_unfull_chunk": Unmodelled("storing a last chunk that is not full"),
}
_LMCACHE_DEFAULT_GIB = 5.0


def translate_tier(launch: Launch, model: Model, gpu: Gpu, out: Translation) -> None:
    tiers = {}
    for role, server in launch.servers.items():
        counts = {name: out.settings.get(f"{role}.{name}", 1) for name in ("workers", "dp", "tp", "pp")}
        parallelism, tier = Parallelism(**counts), replace(out, settings={})
        stores = _Stores(launch, server, model, gpu, parallelism, tier)
        launch.engine_flags.read_tier(server, role, parallelism.gpus_per_rank, stores, tier)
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


@dataclass(frozen=True)
class _Stores:
    """`kvsim.engines.flags.Stores` for one role. The methods write to `tier`."""

    launch: Launch
    server: Server
    model: Model
    gpu: Gpu
    parallelism: Parallelism
    tier: Translation

    def check_client(self, client: Options) -> None:
        """A client offloads to disk only if its master does too, so a master that is in sight settles that."""
        launch, tier = self.launch, self.tier
        features = dict(_UNMODELLED)
        if launch.store or launch.store_servers:
            del features["enable_offload"]
            if client.switch("enable_offload"):
                tier.warn("enable_offload: has no effect, as the master is not started with it")
        tier.check(client, features)

    def read_mooncake(
        self, config_variable: str, sharers: int, client: Options | None = None, size_variable: str = ""
    ) -> None:
        launch, tier = self.launch, self.tier
        segment_bytes = self.server.variable(size_variable, _parse_segment) if size_variable else None
        if client is not None:
            self.check_client(client)
        if client is None or "global_segment_size" not in client:
            client = launch.store or launch.config_file(self.server, config_variable)
            self.check_client(client)
        if (segment_bytes := client.take("global_segment_size", _parse_segment, segment_bytes)) is not None:
            tier.put("host.size_per_rank", segment_bytes // sharers)
        names = {"high_watermark": "eviction_high_watermark_ratio", "eviction_ratio": "eviction_ratio"}
        tier.copy(launch.store_flags, "host", names)
        if lease_ms := launch.store_flags.take("default_kv_lease_ttl", parse_whole):
            tier.put("host.lease", lease_ms / 1000)

    def read_lmcache_server(self) -> None:
        launch, tier = self.launch, self.tier
        workers, gpus, node_gpus = self.parallelism.workers, self.parallelism.gpus, self.gpu.gpus_per_node
        daemon, servers = launch.store_flags, max(launch.store_servers, 1)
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

    def read_lmcache_in_process(self, connector: Options) -> None:
        launch, server, tier = self.launch, self.server, self.tier
        # Of the GPUs of a rank that hold the same latent KV, only the first has a cache.
        copies = self.parallelism.tp if self.model.attention[0].latent_dim else 1
        # In the order in which they override each other.
        tables = [connector.table("lmcache"), *(each.prefixed("LMCACHE_") for each in server.environments)]
        tables.append(launch.config_file(server, "LMCACHE_CONFIG_FILE"))
        config = Server(Options(), tuple(tables))
        for table in tables:
            tier.check(table, _UNMODELLED_IN_LMCACHE)
        if config.variable("local_cpu", parse_boolean) is False:
            raise InputError(
                "LMCache: with local_cpu off it keeps nothing in DRAM, and its other tiers are not modelled"
            )
        size_gib = config.variable("max_local_cpu_size", parse_number)
        if copies > 1:
            more = Server(Options(), tuple(table.table("extra_config") for table in tables))
            if more.variable("save_only_first_rank", parse_boolean) is False:
                raise InputError(
                    "LMCache: save_only_first_rank: a copy for each GPU is not modelled; remove it"
                )
            size_gib = more.variable("first_rank_max_local_cpu_size", parse_number) or size_gib
        if size_gib is None:
            tier.guess(
                "host.size_per_rank", round(_LMCACHE_DEFAULT_GIB * GIB / copies), "LMCache's default of 5 GiB"
            )
        else:
            tier.put("host.size_per_rank", round(size_gib * GIB / copies))
        tier.put("host.chunk_tokens", config.variable("chunk_size", parse_count))
        tier.put("host.stores_output", config.variable("save_decode_cache", parse_boolean))
        tier.put("host.scope", "rank")


def _parse_segment(value: object) -> int:
    """Mooncake's GB are GiB."""
    size = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])i?)?b?", parse_word(value).lower())
    if not size:
        raise expected("a size such as 180GB", value)
    return round(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))
