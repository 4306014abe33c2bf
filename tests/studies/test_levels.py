"""Gains, verdicts, tables and figures with a disk, a varied bandwidth or a varied policy."""

import numpy as np
import pytest

import kvsim
from experiments import disk_study
from kvsim.studies.prices import CATALOG_PRICES

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

STORE = {"host.backend": "offloading", "host.size": "20GB"}
DISK = STORE | {"disk.size": "2TB"}


def sweep(toy, vary, settings=STORE, concurrency=20, **options):
    return kvsim.sweep(toy, concurrency=concurrency, settings=settings, vary=vary, ensemble=0, **options)


def flat(printed):
    return " ".join(str(printed).split())


@pytest.fixture(scope="module")
def both(shared_toy):
    return sweep(shared_toy, {"host.size": [0, "400GB"], "disk.size": [0, "2TB", "1000TB"]})


@pytest.fixture(scope="module")
def disks(shared_toy):
    return sweep(shared_toy, {"disk.size": [0, "2TB", "4TB"]}, concurrency=[2, 20])


@pytest.mark.parametrize(
    ("vary", "settings", "against"),
    [
        ({"host.size": [0, "20GB"], "disk.size": [0, "2TB"]}, STORE, "no tier"),
        ({"disk.size": [0, "2TB"], "disk.eviction": ["lru", "fifo"]}, STORE, "no disk"),
        ({"host.size": [0, "400GB"]}, DISK, "no DRAM"),
    ],
)
def test_gains_are_against_the_point_with_the_fewest_levels(shared_toy, vary, settings, against):
    table = sweep(shared_toy, vary, settings).table
    rates = table["total_tokens_per_s"]
    assert table["throughput_gain"].to_list() == pytest.approx((rates / rates[0]).to_list())
    assert (set(table["gain_against"]), table["tier_pays"][0]) == ({against}, None)
    assert table["tier_pays"][-1] is not None


def test_each_dram_size_is_the_baseline_of_its_own_disks(shared_toy):
    table = sweep(shared_toy, {"host.size": ["20GB", "400GB"], "disk.size": [0, "2TB"]}).table
    assert table["tier_pays"].to_list() == [None, True, None, False]


def test_dram_that_only_stages_pages_is_no_tier(shared_toy):
    settings = {"engine": "sglang", "host.backend": "hicache", "disk.size": "2TB"}
    table = sweep(shared_toy, {"host.size": [0, "400GB"]}, settings).table
    assert (table["host_bytes"][0] > 0, set(table["gain_against"])) == (True, {"no DRAM"})


def test_it_says_where_the_disk_pays_and_what_is_enough(disks):
    row = disks.table.row(-2, named=True)
    for words in (
        f"The disk pays at 20 sessions. At 20 sessions, 2 TB avoids {row['extra_prefill_avoided']:.1%} extra prefill",
        "The disk gives no gain at 2 sessions",
        "Past 2 TB, more disk adds nothing at 20 sessions.",
        f"to the disk for each byte read back: {row['disk_written_bytes'] / row['disk_read_bytes']:.3g} at 20",
        "Nothing is read back from the disk at 2 sessions.",
        "drive writes a day, with 2 TB at 20 sessions, and is rated for 1.",
    ):
        assert words in disks.verdict
    assert "Gains are against the same point with no disk." in flat(disks)
    assert "the disk is written and never read" in disks.table["warnings"][1]


def test_dram_is_weighed_against_disk_in_dollars(shared_toy, both):
    assert (
        "no other beats at 20 sessions is 400 GB of DRAM ($0.120 an hour). The best with a disk"
        in both.verdict
    )
    said = sweep(
        shared_toy, {"host.size": [0, "400GB"], "disk.size": [0, "1000TB"]}, disk_price=0.0001
    ).verdict
    assert "is 1,000 TB of disk ($0.100 an hour). The best with no disk, 400 GB of DRAM" in said


def test_a_cheap_disk_is_charged_for_the_drives_that_it_wears_out(shared_toy):
    settings = STORE | {"disk.read_bandwidth": "400GB/s"}
    study = sweep(shared_toy, {"host.size": [0, "400GB"], "disk.size": [0, "2TB"]}, settings)
    hourly = 2 * 365 / (4 * 8766) * study.table["drive_writes_per_day"][1]
    assert "is 400 GB of DRAM ($0.120 an hour)" in study.verdict
    assert f"2 TB of disk (${hourly:.2f} an hour, with the drives that it wears out)" in study.verdict


def test_a_disk_that_nothing_cleans_is_said_to_fill(shared_toy):
    result = kvsim.run(shared_toy, concurrency=20, settings=DISK, ensemble=0)
    assert f"full after about {24 / result.metrics['drive_writes_per_day']:.2g} hours" in flat(result)
    cleaned = kvsim.run(shared_toy, concurrency=20, settings=DISK | {"disk.eviction": "lru"}, ensemble=0)
    assert ("against a rating of 1." in flat(cleaned), "full after" in flat(cleaned)) == (True, False)


def test_dollars_include_the_drives(both):
    dollars = both.table["dollars_per_hour"]
    _, worn, spared, *_ = both.table["drive_writes_per_day"]
    assert spared < 1 < worn
    assert dollars[1] - dollars[0] == pytest.approx(2 * 365 / (4 * 8766) * worn)
    assert dollars[2] - dollars[0] == pytest.approx(1000 * 365 / (4 * 8766))


@pytest.mark.parametrize(
    ("key", "settings", "link"),
    [
        ("disk.read_bandwidth", DISK | {"host.size": 0}, "disk reads"),
        ("host.bandwidth", {}, "GPU to host"),
    ],
)
def test_it_finds_the_knee_and_names_the_bottleneck(shared_toy, key, settings, link):
    study = sweep(shared_toy, {key: ["200GB/s", "100MB/s", "100GB/s"]}, settings)
    assert f"The knee of {key} is between 100 MB/s and 100 GB/s at 20 sessions" in study.verdict
    assert f"The bottleneck link is {link}, busy" in study.verdict
    assert f"with {key}=100 MB/s: raise {key}." in study.verdict
    assert f"The bottleneck link is {link}: raise {key}." in flat(study.results[1])
    assert "bottleneck" not in flat(study.results[0])


def test_a_knee_outside_the_range_is_said_to_be(shared_toy):
    def said(*rates):
        return sweep(shared_toy, {"host.bandwidth": rates}, {}).verdict

    ample = said("100GB/s", "200GB/s")
    assert ("is at or below 100 GB/s" in ample, "No link is full." in ample) == (True, True)
    assert "may be above the 200 MB/s that was tried last" in said("50MB/s", "200MB/s")


def test_policies_are_held_against_lru_and_optimal_never_leads(shared_toy):
    vary = {"serving.eviction": ["optimal", "fifo", "lru"]}
    study = sweep(shared_toy, vary, {"host.size": 0}, concurrency=12)
    optimal, _, lru = study.table["prefill_avoided"]
    assert f"optimal beats lru at 12 sessions: it avoids {optimal - lru:.1%} extra prefill" in study.verdict
    assert ("No engine can run" in study.verdict, "leads" in study.verdict) == (True, False)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "raise host.size, add a [disk]"),
        ({"disk.size": "2TB", "host.size": "10GB"}, "the DRAM loses what it stages: raise host.size"),
        ({"disk.size": "30GB"}, "raise disk.size, set disk.eviction"),
        ({"disk.size": "30GB", "disk.eviction": "lru"}, "raise disk.size, or"),
        ({"disk.size": "2TB", "disk.write_bandwidth": "10MB/s"}, "raise disk.write_bandwidth, or"),
        ({"disk.size": "2TB", "disk.ttl": "1s"}, "raise disk.ttl, or"),
    ],
)
def test_the_advice_for_lost_context_names_what_lost_it(shared_toy, settings, words):
    assert words in flat(kvsim.run(shared_toy, concurrency=20, settings=STORE | settings, ensemble=0))


def test_the_figures_show_the_disk_apart_from_dram(disks):
    rows = disks.table.filter(disk_bytes=4 * 10**12)
    layers = {
        layer.get_label(): [path.get_extents().height for path in layer.get_paths()]
        for layer in disks.figure("token_sources").axes[-1].collections
    }
    assert layers["disk hit"] == pytest.approx(rows["disk_hit"].to_list())
    assert layers["disk hit"][-1] > 0.1
    assert np.sum(list(layers.values()), axis=0) == pytest.approx(1)
    (gains,) = disks.figure("gain").axes
    assert (gains.get_ylabel(), [each.get_text() for each in gains.get_yticklabels()]) == (
        "Disk",
        ["4 TB", "2 TB"],
    )
    drawn = {line.get_label() for axes in disks.figure("timeline").axes for line in axes.lines}
    assert {"disk", "to disk", "from disk"} <= drawn


def test_a_plan_names_its_disk_and_its_wear(shared_toy):
    plan = kvsim.plan(shared_toy, p90_ttft="2s", concurrency=[4, 20], settings=DISK, ensemble=0)
    assert "and 2 TB of disk" in plan.verdict
    (row,) = plan.table.to_dicts()
    assert "drive writes a day" in plan.verdict
    assert row["drive_writes_per_day"] > 1
    tiers = row["host_bytes"] / 1e12 * 0.3 + 2 * 365 / (4 * 8766) * row["drive_writes_per_day"]
    assert row["dollars_per_hour"] == pytest.approx(row["gpus"] * row["dollars_per_gpu_hour"] + tiers)


def test_the_splits_of_the_disk_study_cost_the_same(shared_toy):
    scenarios = [disk_study.SYSTEM | disk_study.split(drives) for drives in disk_study.DRIVES]
    trace, settings = shared_toy.parent / "sessions.jsonl", {"workload.duration": "60s"}
    study = kvsim.sweep(scenarios, trace=trace, concurrency=2, settings=settings, ensemble=0)
    costs = [CATALOG_PRICES.of_tiers(result.point) for result in study._record.results]
    assert costs == pytest.approx([0.30] * len(scenarios), rel=0.002)
    assert study.table["disk_bytes"].to_list() == [drives * 7680 * 10**9 for drives in disk_study.DRIVES]


def test_sessions_that_a_slow_disk_starves_count_against_a_latency_target():
    settings = STORE | {"host.size": "500GB", "disk.size": "30TB", "disk.read_bandwidth": "200MB/s"}
    asked = {"concurrency": 48, "settings": settings, "ensemble": 0}
    metrics = kvsim.run("minimax-m2.5-h100", **asked).metrics
    assert 24 < metrics["unfinished"] < 0.1 * metrics["requests"]
    assert metrics["p90_ttft_s"] < 5 < 1000 < metrics["p90_wait_s"] <= metrics["p99_wait_s"]
    assert any("the TTFT hides the longest waits" in text for text in metrics["warnings"])
    plan = kvsim.plan("minimax-m2.5-h100", vary={"host.size": "500GB"}, p90_ttft="5s", **asked)
    assert plan.table.select("meets_targets", "limited_by").rows() == [(False, "link")]


def test_an_overload_from_staging_again_and_again_is_blamed_on_the_dram():
    settings = STORE | {"host.size": "400GB", "disk.size": "30TB", "disk.read_bandwidth": "7GB/s"}
    asked = {"concurrency": 48, "settings": settings, "vary": {"host.size": "400GB"}, "ensemble": 0}
    assert "or raise host.size, as the DRAM loses" in kvsim.sweep("minimax-m2.5-h100", **asked).verdict
    assert kvsim.plan("minimax-m2.5-h100", **asked).table["limited_by"].item() == "tier"


@pytest.mark.parametrize("backend", ["offloading", "lmcache", "mooncake"])
@pytest.mark.parametrize("chunk", [{}, {"host.chunk_tokens": 512}])
def test_a_store_and_its_disk_have_one_chunk(shared_toy, backend, chunk):
    study = sweep(shared_toy, None, DISK | chunk | {"host.backend": backend}, concurrency=1)
    store, disk = study._record.results[0].point.deployed.deployment.tiers
    assert store.chunk_tokens == disk.chunk_tokens == chunk.get("host.chunk_tokens", store.chunk_tokens)
