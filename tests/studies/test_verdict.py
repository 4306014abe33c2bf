from dataclasses import replace

import pytest

import kvsim
from kvsim.simulation._result import Result
from kvsim.studies._verdict import verdict
from tests.studies.toys import SIZES, prompts

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")


def test_it_says_from_where_the_tier_pays_and_what_is_enough(shared_toy):
    study = kvsim.sweep(
        shared_toy, concurrency=[2, 16, 20], vary={"host.size": [0, "40GB", "400GB", "800GB"]}
    )
    row = study.table.row(-2, named=True)
    for words in (
        "The tier pays from 16 sessions up.",
        f"At 20 sessions, 400 GB avoids {row['extra_prefill_avoided']:.1%} extra prefill",
        f"gives {row['throughput_gain']:.2f}x the throughput",
        "no gain at 2 sessions",
        "Past 400 GB, more DRAM adds nothing at 16 and 20 sessions.",
        "Bytes written for each byte read back",
        "Nothing is read back at 2 sessions.",
    ):
        assert words in study.verdict
    assert row["writes_per_read"] == row["host_written_bytes"] / row["host_read_bytes"]
    assert study.table["tier_pays"].to_list()[:4] == [None, False, False, False]


def test_it_does_not_call_the_largest_size_enough(shared_toy):
    said = kvsim.sweep(shared_toy, concurrency=20, vary={"host.size": [0, "40GB", "400GB"]}).verdict
    assert "The largest size tried, 400 GB, still beats 40 GB" in said
    assert "adds nothing" not in said


def test_a_tier_on_a_slow_link_is_said_to_hurt(shared_toy):
    study = kvsim.sweep(shared_toy, concurrency=16, vary=SIZES, settings={"host.bandwidth": "20MB/s"})
    assert study.verdict.startswith("The tier lowers throughput at 16 sessions")


def test_in_an_open_loop_a_tier_pays_by_the_wait(shared_toy):
    trace = prompts(*[range(3000 * (turn % 2), 3000 * (turn % 2) + 2900) for turn in range(40)])
    settings = {"workload.driver": "open-loop", "workload.duration": "2h"}
    said = kvsim.sweep(shared_toy, trace=trace, settings=settings, vary=SIZES).verdict
    assert "The tier pays at the trace's own pace" in said
    assert "no more throughput" in said


@pytest.fixture(scope="module")
def with_rates(shared_toy):
    """The verdict on three seeds whose throughput is 100 without a tier, and as given with one."""
    bare, tiered = kvsim.sweep(shared_toy, concurrency=2, vary=SIZES, seeds=3).results

    def edited(result, rates, **more):
        edits = [{"total_tokens_per_s": rate, **more} for rate in rates]
        runs = [
            replace(run, metrics=run.metrics | edit) for run, edit in zip(result._runs, edits, strict=True)
        ]
        return Result(result._point, runs)

    return lambda *rates, **more: " ".join(verdict([edited(bare, [100] * 3), edited(tiered, rates, **more)]))


def test_a_gain_inside_the_noise_is_no_gain(with_rates):
    assert "pays" in with_rates(109, 110, 111)
    assert "no gain" in with_rates(102, 102, 102)
    assert "no gain" in with_rates(85, 110, 135)


def test_runs_that_are_not_valid_are_left_out(with_rates):
    assert with_rates(200, 200, 200, valid=False) == "Left out as not valid: 1 of the 2 points."


def test_whole_scenarios_compare_by_throughput_per_gpu(shared_toy):
    def variant(name, **settings):
        return {"extends": str(shared_toy), "name": name, **settings}

    split = variant("split", prefill={"tp": 8}, decode={"tp": 8})
    said = kvsim.sweep(shared_toy, split, concurrency=2).verdict
    assert said.startswith("toy leads split in throughput per GPU at 2 sessions.")
    assert "as much, at a p90 TTFT of" in said
    assert "toy and same are level" in kvsim.sweep(shared_toy, variant("same")).verdict
    assert (
        "share no concurrency" in kvsim.sweep(shared_toy, variant("far", workload={"concurrency": 4})).verdict
    )
