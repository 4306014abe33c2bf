"""Mooncake: its clients' config, its master's flags, and its SSD offload."""

import re

from kvsim.engines.arguments import Options, Refused, Unmodelled, parse_word
from kvsim.importers.stores.base import RoleStores
from kvsim.util.fields import choice, parse_boolean
from kvsim.util.units import expected, parse_whole

_UNMODELLED_IN_CLIENT = {"mode": Unmodelled("a store on servers of its own", harmless="embedded")}
_UNMODELLED_IN_MASTER = {
    "offload_on_evict": Refused("writing to the SSD only what DRAM evicts"),
    "root_fs_dir": Refused("keeping objects in a shared file system"),
}
_BUCKET_POLICY = "MOONCAKE_OFFLOAD_BUCKET_EVICTION_POLICY"


def read_mooncake(
    role: RoleStores, config_variable: str, sharers: int, client: Options, size_variable: str
) -> None:
    """`sharers` are the GPUs among which the engine divides one segment.

    Its size comes from `client`, else from the file that `config_variable` names, else from `size_variable`.
    """
    launch, tier, master = role.launch, role.tier, role.launch.store_flags
    segment_bytes = role.server.variable(size_variable, _parse_segment) if size_variable else None
    clients = [client]
    if "global_segment_size" not in client:
        clients.append(launch.store or launch.config_file(role.server, config_variable))
    for each in clients:
        tier.check(each, _UNMODELLED_IN_CLIENT)
    tier.check(master, _UNMODELLED_IN_MASTER)
    if (segment_bytes := clients[-1].take("global_segment_size", _parse_segment, segment_bytes)) is not None:
        tier.put("host.size_per_rank", segment_bytes // sharers)
    names = {"high_watermark": "eviction_high_watermark_ratio", "eviction_ratio": "eviction_ratio"}
    tier.copy(master, "host", names)
    if lease_ms := master.take("default_kv_lease_ttl", parse_whole):
        tier.put("host.lease", lease_ms / 1000)
    _read_ssd(role, clients)


def _read_ssd(role: RoleStores, clients: list[Options]) -> None:
    """It takes both the clients and the master. A master that is not in sight is taken to agree with them."""
    launch, server, tier = role.launch, role.server, role.tier
    switches = [each.switch("enable_offload enable_ssd_offload") for each in clients]
    in_client = any([*switches, server.variable("MOONCAKE_ENABLE_SSD_OFFLOAD", parse_boolean)])
    in_master = launch.store_flags.switch("enable_offload")
    if in_client and not in_master and (launch.store or launch.store_servers):
        tier.warn("enable_offload: has no effect, as the master is not started with it")
    elif in_master and not in_client:
        tier.warn("enable_offload: has no effect, as only the master is started with it, and no client")
    elif in_client:
        limit_bytes = server.variable("MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES", parse_whole)
        role.put_disk(limit_bytes and limit_bytes * role.parallelism.gpus)
        tier.put("disk.promote", launch.store_flags.switch("promotion_on_hit"))
        policy = server.variable(_BUCKET_POLICY, choice(("fifo", "lru", "none")))
        if policy == "none":
            tier.warn(
                f"{_BUCKET_POLICY}: an SSD that never evicts is not modelled; a full one evicts by FIFO"
            )
        else:
            tier.put("disk.eviction", policy)


def _parse_segment(value: object) -> int:
    """Mooncake's GB are GiB."""
    size = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])i?)?b?", parse_word(value).lower())
    if not size:
        raise expected("a size such as 180GB", value)
    return round(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))
