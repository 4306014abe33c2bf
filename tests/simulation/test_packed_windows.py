"""Packing a group's windows only changes how they are numbered."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.cases import preset_job
from kvsim.simulation import state
from kvsim_kernels.sim.positions import position_of, token_end, window_start
from kvsim_kernels.sim.state import Group

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

SETUPS = {
    "no tier": {"host.backend": "none"},
    "no drafts": {"host.backend": "simple-cpu", "speculation.draft_tokens": 0},
    "eager": {"host.backend": "simple-cpu", "serving.chunk_tokens": 1000},
    "lazy": {"host.backend": "simple-cpu", "host.policy": "lazy"},
    "policies": {"host.backend": "simple-cpu", "serving.eviction": "lfu", "host.eviction": "fifo"},
    "arc": {"host.backend": "offloading", "serving.eviction": "arc", "host.eviction": "arc"},
    "watermark": {"host.backend": "mooncake"},
    "disk": {"host.backend": "lmcache", "disk.size": "2TB"},
}


def replay(settings):
    tier = {} if settings["host.backend"] == "none" else {"host.size_per_rank": "20GB"}
    fixed = {"engine": "vllm", "engine_version": "0.27", "workload.driver": "agentx"}
    job = preset_job("deepseek-v4-b200", 8, settings=fixed | tier | settings)
    return replace(job, spec=replace(job.spec, duration_s=300)).replay()[0]


@pytest.mark.parametrize("name", SETUPS)
def test_packed_windows_give_the_same_run_with_fewer_extents(name, monkeypatch):
    packed = replay(SETUPS[name])
    monkeypatch.setattr(state, "pack_windows", lambda members: None)
    plain = replay(SETUPS[name])
    assert plain.rows["evicted_misses"].sum() + plain.rows["checkpoint_misses"].sum() > 0
    assert np.array_equal(packed.rows, plain.rows)
    assert np.array_equal(packed.timeline, plain.timeline)
    assert packed.extent_operations < 0.8 * plain.extent_operations


def test_a_policy_that_values_each_window_by_its_place_leaves_them_apart():
    periods = (
        replay(SETUPS["no tier"] | {"serving.eviction": name}).state.groups.array["period"]
        for name in ("lfu", "optimal")
    )
    assert [each.any() for each in periods] == [True, False]


@pytest.mark.parametrize(("period", "kept", "shift"), [(4, 3, 1), (4, 2, 0), (64, 2, 0), (32, 16, 1)])
def test_positions_count_the_kept_blocks(period, kept, shift):
    group = Group(span=8, period=period, kept=kept, lead=kept - shift)
    windows = [range(max(0, end - kept), end) for end in range(shift, 6 * period, period)]
    blocks = [block for window in windows for block in window]
    for block in range(5 * period):
        assert position_of(group, block) == sum(each < block for each in blocks)
    for window in windows[1:]:
        for block in window:
            assert token_end(group, blocks.index(block)) == 8 * (block + 1)
            assert window_start(group, blocks.index(block)) == blocks.index(window[0])
