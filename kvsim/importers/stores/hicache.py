"""The storage back end of SGLang's HiCache, which is its third level, and the rules of fetching from it."""

import re
import tomllib

from kvsim.engines.arguments import Options, Refused, Unmodelled, parse_word
from kvsim.importers.stores.base import RoleStores
from kvsim.importers.stores.mooncake import read_mooncake
from kvsim.util.errors import InputError
from kvsim.util.units import expected, parse_whole

_CONFIG = "hicache-storage-backend-extra-config"
_HF3FS_FILE_BYTES = 2**40
_UNMODELLED = {
    "min_free_space": Unmodelled("evicting by the disk's free space"),
    "prefetch_threshold": Unmodelled("another least size of a fetch", harmless="256"),
}
_UNMODELLED_FLAGS = {
    "hicache-storage-prefetch-retry-max-attempts": Unmodelled("another number of retries", harmless="8"),
    "hicache-storage-prefetch-retry-poll-interval": Unmodelled("another pause between retries", harmless="8"),
}
_BUFFER_BEFORE_STORE = {
    "hicache-host-memory-mode": Refused("a mere buffer before Mooncake", harmless="cache")
}


def read_storage(role: RoleStores, backend: str) -> None:
    flags, tier, config = role.server.flags, role.tier, _extra_config(role)
    tier.check(flags, _UNMODELLED_FLAGS)
    tier.check(config, _UNMODELLED)
    tier.copy(flags, "host", {"prefetch": "hicache-storage-prefetch-policy"})
    if tier.settings.get("host.prefetch", "timeout") == "timeout":
        names = {
            "prefetch_timeout": "prefetch_timeout_base",
            "prefetch_timeout_per_1k": "prefetch_timeout_per_ki_token",
        }
        tier.copy(config, "host", names)
    if backend == "mooncake":
        tier.check(flags, _BUFFER_BEFORE_STORE)
        sharers = role.parallelism.gpus_per_rank
        read_mooncake(
            role, "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH", sharers, config, "MOONCAKE_GLOBAL_SEGMENT_SIZE"
        )
        return
    if backend in ("file", "fast_file"):
        _read_files(role, config)
    elif backend == "hf3fs":
        files = role.launch.config_file(role.server, "SGLANG_HICACHE_HF3FS_CONFIG_PATH")
        role.put_disk(files.take("file_size", parse_whole, _HF3FS_FILE_BYTES) * role.writers, is_shared=True)
        tier.put("disk.eviction_ratio", 0)
    elif backend == "nixl":  # its cleaner drops the oldest files, from 80% of the disk to 70%
        role.put_disk(None)
        for name, value in {"eviction": "fifo", "high_watermark": 0.8, "eviction_ratio": 0.125}.items():
            tier.put(f"disk.{name}", value)
    else:
        raise InputError(
            f"HiCache's storage backend {backend} is not modelled; kvsim has file, fast_file, hf3fs, nixl and mooncake"
        )
    if flags.take("hicache-host-memory-mode") == "buffer_only":
        role.put_no_dram()


def _extra_config(role: RoleStores) -> Options:
    """JSON, or after `@` a file of JSON, YAML or TOML."""
    flags, launch = role.server.flags, role.launch
    if not str(flags.peek(_CONFIG)).startswith("@"):
        return flags.table(_CONFIG)
    name = flags.take(_CONFIG)[1:]
    text = launch.files.text(name) if name.lower().endswith(".toml") else None
    try:
        config = Options(launch.files.yaml(name) if text is None else tomllib.loads(text), name)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{name}: {error}") from None
    launch.sources.append(config)
    return config


def _read_files(role: RoleStores, config: Options) -> None:
    """Each process that writes has a cap of its own."""
    server, tier, prefix = role.server, role.tier, "SGLANG_HICACHE_FILE_BACKEND_"
    cap_bytes = config.take("max_size", _parse_size, server.variable(f"{prefix}MAX_SIZE", _parse_size))
    role.put_disk(cap_bytes and cap_bytes * role.writers)
    if not cap_bytes:
        tier.warn(
            "HiCache's files have no max_size, so SGLang never evicts them; kvsim does when the disk is full"
        )
    parse = tier.parsers["disk.eviction_ratio"]
    if kept := config.take("eviction_ratio", parse, server.variable(f"{prefix}EVICTION_RATIO", parse)):
        tier.put("disk.eviction_ratio", round(1 - kept, 9))


def _parse_size(value: object) -> int:
    """SGLang reads 1G as 10^9 and 1Gi as 2^30. It takes any other spelling, such as 1GB, for no cap at all."""
    size = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)(k|[MGT]|[KMGT]i)?", parse_word(value))
    if not size:
        raise expected("a size that SGLang reads, such as 500G or 2Ti", value)
    unit = size[2] or " "
    return round(float(size[1]) * (1024 if unit.endswith("i") else 1000) ** " KMGT".index(unit[0].upper()))
