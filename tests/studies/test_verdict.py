from dataclasses import replace

import pytest

import kvsim
from kvsim.studies.evaluate import PointResult
from kvsim.studies.gains import fill_gains
from kvsim.studies.verdict import verdict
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
    assert ("adds nothing" in said, "try a larger" in said) == (False, False)
    said = kvsim.sweep(shared_toy, concurrency=20, vary={"host.size": ["10GB", "70GB"]}).verdict
    assert "70 GB, still beats 10 GB at 20 sessions, so try a larger one" in said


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
    bare, tiered = kvsim.sweep(shared_toy, concurrency=2, vary=SIZES, seeds=3, ensemble=0)._record.results

    def edited(result, rates, **more):
        edits = [{"total_tokens_per_s": rate, **more} for rate in rates]
        runs = [
            replace(run, metrics=run.metrics | edit) for run, edit in zip(result.runs, edits, strict=True)
        ]
        return PointResult(result.point, runs)

    return lambda *rates, **more: " ".join(verdict([edited(bare, [100] * 3), edited(tiered, rates, **more)]))


def test_a_gain_inside_the_noise_is_no_gain(with_rates):
    assert "tier pays" in with_rates(109, 110, 111)
    assert "no gain" in with_rates(102, 102, 102)
    assert "may pay at 2 sessions, but the difference is within the noise" in with_rates(85, 110, 135)


@pytest.fixture(scope="module")
def made_up(shared_toy):
    """A result with a real run's other figures. `members` lists the throughputs of its perturbed runs."""
    sizes = {"host.size": [0, "100GB", "200GB"]}
    real = kvsim.sweep(shared_toy, concurrency=2, vary=sizes, ensemble=0)._record.results

    def make(size, rate, wait_s, members=(), name="toy"):
        (run,) = real[size].runs

        def edited(rate):
            rates = dict.fromkeys(("total_tokens_per_s", "tokens_per_s_per_gpu"), rate)
            return replace(run, metrics=run.metrics | rates | {"p90_ttft_s": wait_s, "p90_wait_s": wait_s})

        return PointResult(replace(real[size].point, name=name), [edited(rate)], list(map(edited, members)))

    return make


def said_of(*results):
    fill_gains(results)
    return " ".join(verdict(results))


def test_an_overloaded_point_neither_pays_nor_leads(made_up):
    tiered = made_up(1, 150, 1303)
    said = said_of(made_up(0, 100, 1400), tiered)
    assert (tiered.metrics["tier_pays"], "pay" in said) == (False, False)
    assert "overloaded at 2 sessions with every size tried: p90 TTFT is 1,303 s" in said
    said = said_of(made_up(0, 150, 1303, name="a"), made_up(0, 100, 3, name="b"))
    assert ("leads" in said, "Only b is not overloaded at 2 sessions" in said) == (False, True)
    assert "leads" not in said_of(made_up(0, 150, 1303, name="a"), made_up(0, 100, 1400, name="b"))


def test_a_gain_that_leaves_a_long_wait_says_so(made_up):
    assert "to 70.0 s, which is still too long" in said_of(made_up(0, 100, 170), made_up(1, 250, 70))
    assert "too long" not in said_of(made_up(0, 100, 170), made_up(1, 250, 7))


def test_a_shorter_wait_is_not_nothing(made_up):
    bare, small = made_up(0, 50, 50), made_up(1, 100, 10)
    assert "200 GB, still beats 100 GB" in said_of(bare, small, made_up(2, 100, 7))
    assert "Past 100 GB, more DRAM adds nothing" in said_of(bare, small, made_up(2, 100, 9.5))


def test_a_longer_wait_is_not_no_gain(made_up):
    assert "raises p90 TTFT at 2 sessions, from 1.00 s to 9.00 s" in said_of(
        made_up(0, 100, 1), made_up(1, 100, 9)
    )


@pytest.mark.parametrize(
    ("rate", "members", "words", "pays"),
    [
        (200, [150, 180, 220, 250], "The tier pays", True),
        (200, [100, 100, 220, 250], "may pay at 2 sessions, but it helps in 2 of 4 perturbed runs", False),
        (
            100,
            [100, 100, 100, 250],
            "may pay at 2 sessions: not as modelled, but it helps in 1 of 4 perturbed runs",
            False,
        ),
        (100, [100, 100, 100, 100], "no gain", False),
    ],
)
def test_the_members_decide_whether_a_tier_pays(made_up, rate, members, words, pays):
    tiered = made_up(1, rate, 1, members)
    assert words in said_of(made_up(0, 100, 1, [100] * 4), tiered)
    assert tiered.metrics["tier_pays"] is pays is (tiered.metrics["throughput_gain_low"] > 1)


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
    assert "share no load" in kvsim.sweep(shared_toy, variant("far", workload={"concurrency": 4})).verdict
