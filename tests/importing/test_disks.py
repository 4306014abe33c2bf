"""The disk tiers and eviction policies of each store, as their flags give them."""

import json

import pytest

from kvsim import InputError
from kvsim.deploy.deploy import deploy
from kvsim.scenario.resolve import resolve
from tests.importing.helpers import command, is_warned
from tests.importing.test_as_the_engines_read import GIB, IN_PROCESS, R1, SERVED, connector, script

QWEN = "vllm serve Qwen/Qwen3-32B -tp 2"
HICACHE = "python -m sglang.launch_server --model-path Qwen/Qwen3-32B --tp 2 --enable-hierarchical-cache"
FILES = f"{HICACHE} --hicache-storage-backend file"
MOONCAKE = f"MOONCAKE_GLOBAL_SEGMENT_SIZE=200gb {HICACHE} --hicache-storage-backend mooncake"
LOCAL_DISK = "LMCACHE_LOCAL_DISK=file:///kv LMCACHE_MAX_LOCAL_DISK_SIZE=500"
FS = {"type": "fs", "root_dir": "/kv"}


def extra(**config):
    return f"--hicache-storage-backend-extra-config '{json.dumps(config)}'"


def offloading(**config):
    return f"{QWEN} {connector('OffloadingConnector', **config)}"


def tiering(*tiers, **config):
    return offloading(
        spec_name="TieringOffloadingSpec", cpu_bytes_to_use=2**36, secondary_tiers=tiers, **config
    )


def served(*adapters, flags="--eviction-policy LRU"):
    options = " ".join(f"--l2-adapter '{json.dumps(each)}'" for each in adapters)
    return f"lmcache server --l1-size-gb 100 {flags} {options} &\n{QWEN} {SERVED}"


def deployed(text):
    return deploy(resolve(command(text)))


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        (f"{FILES} {extra(max_size='500G')}", 2 * 500e9),
        (f"SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE=1Ti {FILES}", 2 * 2**40),
        (f"{HICACHE} --hicache-storage-backend hf3fs", 2 * 2**40),
        (f"{LOCAL_DISK} {QWEN} {IN_PROCESS}", 2 * 500 * GIB),
        (f"{LOCAL_DISK} {R1} {IN_PROCESS}", 500 * GIB),
        (served({"type": "fs_native", "base_path": "/kv", "max_capacity_gb": 800}), 800 * GIB),
        (
            f"MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES={2**39} {MOONCAKE} {extra(enable_ssd_offload=True)}",
            2**40,
        ),
    ],
)
def test_a_disk_is_as_large_as_all_its_writers_caps(text, size_bytes):
    assert deployed(text).disk.size_bytes == size_bytes


@pytest.mark.parametrize(
    ("text", "levels", "device"),
    [
        (tiering(FS), 2, "nvme-pcie5"),
        (tiering(FS | {"locality": "REMOTE"}), 2, "shared-fs"),
        (offloading(spec_name="FSOffloadingSpec", root_dir="/kv"), 1, "nvme-pcie5"),
        (offloading(spec_name="SharedStorageOffloadingSpec", shared_storage_path="/kv"), 1, "shared-fs"),
        (f"LMCACHE_LOCAL_CPU=False {LOCAL_DISK} {QWEN} {IN_PROCESS}", 1, "nvme-pcie5"),
        (f"LMCACHE_REMOTE_URL=fs://localhost:0/kv {QWEN} {IN_PROCESS}", 2, "shared-fs"),
        (served({"type": "fs", "base_path": "/kv"}), 2, "nvme-pcie5"),
        (served({"type": "hf3fs"}, flags="--l2-store-policy skip_l1"), 1, "shared-fs"),
        (f"{HICACHE} --hicache-storage-backend nixl", 1, "nvme-pcie5"),
    ],
)
def test_the_levels_and_the_guessed_device(text, levels, device):
    found = deployed(text)
    assert (len(found.deployment.tiers), found.disk.device.name) == (levels, device)


def test_a_buffer_keeps_nothing_on_the_host():
    assert deployed(
        f"{FILES} --hicache-host-memory-mode buffer_only"
    ).deployment.serving.engine.host_only_stages
    assert not deployed(FILES).deployment.serving.engine.host_only_stages


@pytest.mark.parametrize("name", ["extra.toml", "extra.yaml"])
def test_hicaches_fetch_rules_from_a_file(tmp_path, name):
    config = {"prefetch_timeout_base": 3, "prefetch_timeout_per_ki_token": 0.5, "eviction_ratio": 0.75}
    sign = " = " if name.endswith("toml") else ": "
    (tmp_path / name).write_text("".join(f"{key}{sign}{value}\n" for key, value in config.items()))
    line = f"{FILES} --hicache-storage-prefetch-policy timeout --hicache-storage-backend-extra-config @{name}"
    deployment = deploy(resolve(script(tmp_path, line))).deployment
    options = deployment.serving.engine
    assert (options.fetch_timeout_s, options.fetch_timeout_token_s) == (3, 0.5 / 1024)
    assert deployment.tiers[-1].eviction_ratio == 0.25


def test_lmcaches_variables_override_its_file(tmp_path):
    config = "max_local_cpu_size: 40\nlocal_disk: file:///kv\nmax_local_disk_size: 300\ncache_policy: LFU\n"
    (tmp_path / "lmcache.yaml").write_text(config)
    line = f"LMCACHE_CONFIG_FILE=lmcache.yaml LMCACHE_MAX_LOCAL_DISK_SIZE=700 {QWEN} {IN_PROCESS}"
    tiers = deploy(resolve(script(tmp_path, line))).deployment.tiers
    assert [(tier.capacity_bytes, tier.eviction.policy) for tier in tiers] == [
        (80 * GIB, "lfu"),
        (1400 * GIB, "lfu"),
    ]


def test_the_servers_disk_evicts_and_promotes_only_if_told():
    adapter = {"type": "fs_native", "max_capacity_gb": 800}
    plain = deployed(served(adapter)).deployment.tiers[-1]
    assert not plain.evicts and not plain.disk.promotes
    adapter["eviction"] = {"eviction_policy": "LRU", "trigger_watermark": 0.9}
    told = deployed(served(adapter, flags="--l2-prefetch-policy retain")).deployment.tiers[-1]
    assert (told.evicts, told.high_watermark, told.eviction_ratio, told.disk.promotes) == (
        True,
        0.9,
        0.2,
        True,
    )


def test_mooncakes_ssd_takes_the_master_and_a_client():
    client = f"MOONCAKE_OFFLOAD_BUCKET_EVICTION_POLICY=lru MOONCAKE_ENABLE_SSD_OFFLOAD=1 {MOONCAKE}"
    master = "mooncake_master --enable_offload=true --promotion_on_hit=true &\n"
    disk = deployed(master + client).deployment.tiers[-1]
    assert (disk.eviction.policy, disk.disk.promotes) == ("lru", True)
    assert not deployed(master + MOONCAKE).disk and not deployed(f"mooncake_master &\n{client}").disk


def test_policies():
    store = deployed(
        offloading(cpu_bytes_to_use=2**36, eviction_policy="arc", store_threshold=2)
    ).deployment.tiers[0]
    assert (store.eviction.policy, store.store_threshold) == ("arc", 2)
    assert deployed(served(flags="--eviction-policy ARC")).deployment.tiers[0].eviction.policy == "arc"
    role = deployed(f"{HICACHE} --radix-eviction-policy slru").deployment.serving
    assert role.eviction.policy == role.host.eviction.policy == "slru"


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (f"LMCACHE_LOCAL_DISK=file:///kv {QWEN} {IN_PROCESS}", "max_local_disk_size is 0"),
        (offloading(cpu_bytes_to_use=2**36, secondary_tiers=[FS]), "unless spec_name is"),
        (served({"type": "fs", "eviction": {"eviction_policy": "LRU"}}), "no effect on the `fs` adapter"),
        (tiering(FS, backpressure={"high": 1}), "dropping writes"),
        (FILES, "never evicts"),
    ],
)
def test_what_has_no_effect_is_warned_of(text, warning):
    assert is_warned(command(text), warning)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (tiering(FS, FS), "more than one"),
        (served({"type": "fs"}, {"type": "fs_native"}), "more than one"),
        (tiering({"type": "obj"}), "other than a file system"),
        (served({"type": "s3"}), "other than a disk"),
        (served(flags="--eviction-policy noop"), "this eviction policy"),
        (f"LMCACHE_CACHE_POLICY=MRU {QWEN} {IN_PROCESS}", "this eviction policy"),
        (f"LMCACHE_LOCAL_CPU=False {QWEN} {IN_PROCESS}", "keeps nothing"),
        (f"{FILES} {extra(max_size='500GB')}", "such as 500G"),
        (f"{HICACHE} --hicache-host-memory-mode buffer_only", "needs hicache-storage-backend"),
        (f"{QWEN} {connector('SimpleCPUOffloadConnector', kv_offload_backend='disk')}", "have one"),
    ],
)
def test_refusals(text, reason):
    with pytest.raises(InputError, match=reason):
        command(text)
