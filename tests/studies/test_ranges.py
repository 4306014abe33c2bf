import math

import pytest

import kvsim
from kvsim.simulation.uncertainty import RANGED, gain_range, middle_of, ranged_metrics
from tests.studies.toys import SIZES, prompts

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

RATE = "total_tokens_per_s"
WIDE = dict.fromkeys(RANGED, 5.0)


@pytest.fixture(scope="module")
def study(shared_toy):
    return kvsim.sweep(shared_toy, concurrency=[2, 8, 16], vary=SIZES)


def padded(result, padding):
    return ranged_metrics([run.metrics for run in result._record.runs], result._record.members, padding)


def test_the_middle_of_even_slices():
    assert middle_of(rank + 0.5 for rank in range(20)) == pytest.approx((2, 18))
    assert middle_of([3, 1]) == (1, 3)


@pytest.mark.parametrize("padding", [{}, WIDE])
def test_ranges_hold_their_figures_within_physical_bounds(study, padding):
    for result in study.results:
        row = padded(result, padding)
        assert all(0 <= row[f"{name}_low"] <= row[name] <= row[f"{name}_high"] for name in RANGED)
        assert row["gpu_hit_high"] <= row["prefill_avoided_high"] <= row["theoretical_hit"]
        assert row["host_hit_high"] <= row["prefill_avoided_high"]
        assert row["p50_ttft_s_high"] <= row["p90_ttft_s_high"]
        if not result.metrics["host_bytes"]:
            assert row["host_hit_high"] == 0


def test_padding_adds_in_quadrature(study):
    plain, wider = (padded(study.results[-1], padding) for padding in ({}, {"mean_itl_s": 0.3}))
    reach = [math.log(row["mean_itl_s_high"] / row["mean_itl_s"]) for row in (plain, wider)]
    assert reach[0] > 0
    assert reach[1] == pytest.approx(math.hypot(reach[0], 0.3))


def test_throughput_stays_within_what_the_load_can_send(study, shared_toy):
    # A session of the toy sends at most 47,000 tokens every 3 s.
    assert padded(study.results[0], WIDE)[f"{RATE}_high"] < 2 * 47_000 / 3
    trace = prompts(*([index] for index in range(21)), gap_s=10)
    result = kvsim.run(shared_toy, trace=trace, settings={"workload.driver": "open-loop"})
    assert result.metrics[RATE] <= padded(result, WIDE)[f"{RATE}_high"] <= 21 * 66 / 200


def test_ranges_are_wide_only_at_the_cliff(study):
    roomy, edge, fallen = (result.metrics for result in study.results[::2])
    assert roomy["collapse_chance"] == 0 < edge["collapse_chance"] <= fallen["collapse_chance"] == 1
    widths = [row["gpu_hit_high"] - row["gpu_hit_low"] for row in (roomy, edge)]
    assert widths[1] > 3 * widths[0]


def test_a_gain_has_the_range_of_paired_members(study):
    idle, useful = study.results[1].metrics, study.results[-1].metrics
    assert (idle["throughput_gain_low"], idle["throughput_gain_high"]) == (1, 1)
    assert 1 < useful["throughput_gain_low"] < useful["throughput_gain"] < useful["throughput_gain_high"]
    bare, tiered = ([{RATE: factor * rate} for rate in (10, 100, 1000)] for factor in (1, 2))
    assert gain_range(2, tiered, bare, {}) == (2, 2)
    assert gain_range(2, tiered, bare, {"throughput_gain": 0.1}) == pytest.approx((1.81, 2.21), abs=0.01)
    assert gain_range(1, bare, bare, {"throughput_gain": 0.1}) == (1, 1)


def test_the_ensemble_moves_no_figure_and_0_gives_no_ranges(study, shared_toy, jobs_run, cli):
    plain = kvsim.sweep(shared_toy, concurrency=[2, 8, 16], vary=SIZES, ensemble=0).table
    assert len(jobs_run) == 6
    assert plain.select(RANGED).equals(study.table.select(RANGED))
    ends = [name for name in plain.columns if name.endswith(("_low", "_high", "_chance"))]
    assert all(plain[name].null_count() == 6 > study.table[name].null_count() for name in ends)
    assert "range" not in cli("run", shared_toy, "--ensemble", 0).out


def test_each_member_has_its_own_deployment_and_seed(study):
    point = study.results[0]._record.point
    jobs = (*point.jobs, *point.members)
    assert len({repr(job.deployment) for job in jobs}) == len({job.spec.seed for job in jobs}) == 9
