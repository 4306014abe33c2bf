"""The host tier and the disk. The engine reads its own flags, and `stores` those of what lies behind it."""

from dataclasses import replace

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import Model
from kvsim.engines.arguments import Options, Refused, Translation, Unmodelled
from kvsim.importers.launch import Launch
from kvsim.importers.stores import hicache, lmcache, mooncake, offloading
from kvsim.importers.stores.base import RoleStores
from kvsim.spec import Parallelism

_UNMODELLED_IN_CONNECTORS = {
    "bidirectional_kv_xfer": Unmodelled("sending generated KV back to prefill"),
    "kv_offload_backend": Refused(
        "a disk under SimpleCPUOffload (the OffloadingConnector, LMCache and Mooncake have one)",
        harmless="cpu",
    ),
}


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
    disk_bytes = sum(tier.pop("disk.size", 0) for tier in tiers.values())
    first, *others = tiers.values()
    out.settings |= first
    out.put("disk.size", disk_bytes or None)
    if any(other != first for other in others):
        out.warn(
            "a tier that differs between prefill and decode is not modelled; both get the prefill role's"
        )
    if "decode" in launch.servers:
        out.put("host.roles", list(tiers))
        out.put("host.decode_lookup", looks_up.get("decode"))


class _Stores(RoleStores):
    """`kvsim.engines.flags.Stores` for one role."""

    def check_connector(self, connector: Options) -> None:
        self.tier.check(connector, _UNMODELLED_IN_CONNECTORS)

    def read_offloading(self, connector: Options, rank_bytes: int | None) -> None:
        offloading.read_offloading(self, connector, rank_bytes)

    def read_mooncake(self, connector: Options) -> None:
        mooncake.read_mooncake(self, "MOONCAKE_CONFIG_PATH", 1, connector, "")

    def read_lmcache_server(self) -> None:
        lmcache.read_server(self)

    def read_lmcache_in_process(self, connector: Options) -> None:
        lmcache.read_in_process(self, connector)

    def read_hicache_storage(self, backend: str) -> None:
        hicache.read_storage(self, backend)
