"""[disk], from its keys to what a run reports."""

import pytest

import kvsim
from kvsim import InputError
from kvsim.deploy.deploy import deploy
from kvsim.scenario.resolve import resolve

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

# 64 prefixes of 1 GB, of which the GPU holds 4 and the DRAM 8.
BASE = {
    "model": "llama-3.1-8b",
    "gpu": "h100",
    "serving": {"kv_pool": "36000 tokens", "block_size": 64},
    "workload": {
        "trace": "fixed",
        "concurrency": 2,
        "fixed": {
            "input_tokens": 8448,
            "prefix_tokens": 8192,
            "prefix_groups": 64,
            "output_tokens": 4,
            "requests": 400,
        },
    },
}
BACK_ENDS = {
    "offloading": {"host.backend": "offloading"},
    "lmcache-server": {"host.backend": "lmcache"},
    "lmcache-in-process": {"host.backend": "lmcache", "host.scope": "rank"},
    "mooncake": {"host.backend": "mooncake", "host.lease": 0},
    "hicache": {"engine": "sglang", "host.backend": "hicache"},
}


def deployed(**settings):
    settings = {"host.backend": "offloading", "host.size": "100GB"} | {
        k.replace("__", "."): v for k, v in settings.items()
    }
    return deploy(resolve(BASE, settings=settings))


def run(settings):
    return kvsim.run(BASE, ensemble=0, settings={"host.size": "12GB"} | settings).metrics


@pytest.mark.parametrize("backend", ["simple-cpu", "none"])
def test_a_back_end_with_no_disk_is_refused_and_those_that_have_one_are_named(backend):
    with pytest.raises(InputError, match=r"disk.size: .*mooncake or lmcache or offloading"):
        deployed(host__backend=backend, disk__size="1TB")


def test_mooncake_needs_its_dram():
    with pytest.raises(InputError, match="needs some"):
        deployed(host__backend="mooncake", host__size=0, disk__size="1TB")


def test_a_size_is_dealt_over_the_nodes_and_takes_as_many_drives_as_it_needs():
    tier = deployed(serving__workers=16, disk__size="40TB", disk__device="nvme-pcie4").disk.tier
    assert (tier.scope, tier.capacity_bytes) == ("node", 20e12)
    assert (tier.disk.link.bytes_per_s, tier.disk.link.write_bytes_per_s) == (3 * 7e9, 3 * 4.3e9)


def test_mooncake_pools_the_drives_of_all_nodes():
    level = deployed(host__backend="mooncake", serving__workers=16, disk__count=2).disk
    assert (level.size_bytes, level.tier.scope, level.tier.disk.link.bytes_per_s) == (
        4 * 7.68e12,
        "cluster",
        4 * 14e9,
    )


def test_a_size_must_fit_its_devices_and_zero_means_no_disk():
    with pytest.raises(InputError, match=r"raise disk\.count"):
        deployed(disk__size="40TB", disk__device="nvme-pcie4", disk__count=2)
    assert deployed(disk__size=0, disk__device="nvme-pcie4").disk is None


@pytest.mark.parametrize("name", BACK_ENDS)
def test_a_disk_holds_what_the_dram_cannot(name):
    without, metrics = (
        run(BACK_ENDS[name] | {"host.size": "20GB", "disk.size": size}) for size in (0, "1TB")
    )
    assert metrics["prefill_avoided"] > without["prefill_avoided"] + 0.3
    assert 0.3 < metrics["disk_hit"] <= metrics["host_hit"]
    assert metrics["disk_read_bytes"] == pytest.approx(metrics["disk_hit_tokens"] * 2**17, rel=0.1)
    per_day = metrics["disk_written_bytes"] / metrics["elapsed_s"] * 86_400 / 1e12
    assert metrics["drive_writes_per_day"] == pytest.approx(per_day, rel=0.02)
    assert any("drive writes a day" in warning for warning in metrics["warnings"])
    assert (without["disk_hit"], without["disk_bytes"], without["drive_writes_per_day"]) == (0, 0, None)


@pytest.mark.parametrize("name", [name for name in BACK_ENDS if name != "mooncake"])
def test_a_disk_can_be_the_only_tier(name):
    metrics = run(BACK_ENDS[name] | {"host.size": 0, "disk.size": "1TB"})
    assert metrics["disk_hit"] == pytest.approx(metrics["host_hit"], abs=0.02)
    assert metrics["disk_hit"] > 0.5


@pytest.mark.parametrize("name", BACK_ENDS)
def test_a_slow_disk_takes_no_more_than_its_rate_and_says_so(name):
    metrics = run(BACK_ENDS[name] | {"disk.size": "1TB", "disk.write_bandwidth": "5MB/s"})
    assert metrics["disk_written_bytes"] == pytest.approx(5e6 * metrics["elapsed_s"], rel=0.02)
    assert any("cannot keep up" in warning for warning in metrics["warnings"])


def test_show_and_run_print_the_level(cli):
    options = ["minimax-m2.5-h100", "--set", "host.backend=offloading", "--set", "disk.size=30TB"]
    assert "4 x nvme-pcie5" in cli("show", *options).out
    printed = cli(
        "run", *options, "--concurrency", "2", "--ensemble", "0", "--set", "workload.duration=60"
    ).out
    assert all(
        text in printed for text in ("30 TB of disk", "from disk", "drive writes a day", "disk writes")
    )
