"""The extra config of vLLM's OffloadingConnector: its policy, its spec, and the tiers below its DRAM."""

from kvsim.engines.arguments import Options, Refused, Unmodelled, parse_count
from kvsim.importers.stores.base import RoleStores
from kvsim.util.errors import InputError
from kvsim.util.fields import choice, parse_boolean
from kvsim.util.units import parse_whole

_TIERING, _FILES, _LLM_D = "TieringOffloadingSpec", "FSOffloadingSpec", "SharedStorageOffloadingSpec"
_LLM_D_CHUNK_TOKENS = 256
_ONE_WAY = Refused("a tier that is only read or only written", harmless="read_write")
_BACKPRESSURE = Unmodelled("dropping writes when the disk falls behind")
_UNMODELLED = {
    "access_mode": _ONE_WAY,
    "backpressure": _BACKPRESSURE,
    "cache_policy_module_path": Refused("a policy of your own for vLLM (write it for kvsim instead)"),
    "eviction_policy": Refused("this eviction policy", harmless="lru arc"),
    "max_tracker_size": Unmodelled("another size of the store threshold's table", harmless="64000"),
    "num_cpu_blocks": Refused("a tier sized in blocks"),
    "spec_name": Refused(
        "another offloading spec", harmless=f"CPUOffloadingSpec {_TIERING} {_FILES} {_LLM_D}"
    ),
    "store_trigger": Refused("storing at another time", harmless="on_compute"),
    "sync_load_budget_bytes": Unmodelled("loading inside the step"),
}
_UNMODELLED_IN_TIER = {
    "access_mode": _ONE_WAY,
    "backpressure": _BACKPRESSURE,
    "type": Refused("a tier other than a file system (`fs`)", harmless="fs"),
}


def read_offloading(role: RoleStores, extra: Options, rank_bytes: int | None) -> None:
    tier = role.tier
    tier.check(extra, _UNMODELLED)
    tier.copy(extra, "host", {"chunk_tokens": "block_size"})
    if blocks := extra.take("blocks_per_chunk", parse_count):
        block_tokens = role.server.flags.take("block-size", parse_count)
        if not block_tokens:
            raise InputError(f"{extra.place_of('blocks_per_chunk')}: add --block-size, which it multiplies")
        tier.put("host.chunk_tokens", blocks * block_tokens)
    prompt_only = extra.take("offload_prompt_only", parse_boolean)
    tier.put("host.stores_output", None if prompt_only is None else not prompt_only)
    spec = extra.take("spec_name")
    if spec in (_FILES, _LLM_D):
        extra.take("root_dir shared_storage_path")
        role.put_no_dram()
        role.put_disk(None, is_shared=spec == _LLM_D)
        if spec == _LLM_D and "host.chunk_tokens" not in tier.settings:
            tier.put("host.chunk_tokens", _LLM_D_CHUNK_TOKENS)
        return
    tier.put("host.size_per_rank", rank_bytes and rank_bytes // role.parallelism.gpus_per_rank)
    tier.put("host.eviction", extra.take("eviction_policy", choice(("lru", "arc"))))
    threshold = extra.take("store_threshold", parse_whole, 0)
    tier.put("host.store_threshold", threshold if threshold > 1 else None)
    if not extra.peek("secondary_tiers"):
        return
    if spec != _TIERING:
        tier.warn(f"secondary_tiers: has no effect unless spec_name is {_TIERING}")
        return
    disk, *others = extra.tables("secondary_tiers")
    if others:
        raise InputError(f"{extra.place_of('secondary_tiers')}: more than one is not modelled; keep one")
    tier.check(disk, _UNMODELLED_IN_TIER)
    disk.take("type")
    disk.take("root_dir")
    role.put_disk(None, is_shared=disk.take("locality", default="").upper() == "REMOTE")
