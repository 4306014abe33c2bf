import csv
import statistics

import polars as pl
import pytest

import kvsim
from kvsim.simulation.metrics import measure
from tests.studies.toys import BLOCK, SEQUENTIAL, prompts

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")


@pytest.fixture(scope="module")
def result(shared_toy):
    return kvsim.run(shared_toy, concurrency=16)


def test_figures_follow_their_definitions(result):
    sent = result.all_requests.to_dicts()
    rows = [row for row in sent if row["status"] == "done" and not row["warmup"]]
    assert 100 < len(rows) < len(sent)

    def column(name):
        return [row[name] for row in rows]

    def p90(values):
        return statistics.quantiles(values, n=10, method="inclusive")[-1]

    elapsed_s = max(row["sent_s"] + row["latency_s"] for row in rows) - min(column("sent_s"))
    itls = [(row["latency_s"] - row["ttft_s"]) / (row["output_tokens"] - 1) for row in rows]
    inputs, outputs = sum(column("prompt_tokens")), sum(column("output_tokens"))
    expected = {
        "requests": len(rows),
        "gpu_hit": sum(column("gpu_hit_tokens")) / inputs,
        "host_hit": sum(column("host_hit_tokens")) / inputs,
        "prefill_avoided": 1 - sum(column("computed_tokens")) / inputs,
        "total_tokens_per_s": (inputs + outputs) / elapsed_s,
        "output_tokens_per_s": outputs / elapsed_s,
        "tokens_per_s_per_gpu": (inputs + outputs) / elapsed_s / 8,
        "mean_input_tokens": inputs / len(rows),
        "p50_ttft_s": statistics.median(column("ttft_s")),
        "p90_ttft_s": p90(column("ttft_s")),
        "mean_itl_s": statistics.fmean(itls),
        "p90_interactivity": 1 / p90(itls),
        "p90_e2e_interactivity": 1 / p90([row["latency_s"] / row["output_tokens"] for row in rows]),
        "mean_latency_s": statistics.fmean(column("latency_s")),
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected)
    assert result.metrics["host_hit"] > 0.1
    assert len(result.requests) == len(rows)


def test_every_measured_column_has_a_metric_of_its_name(result, data):
    with open(data / "measured" / "points.csv") as file:
        names = next(csv.reader(file))
    measured = set(names[names.index("gpu_hit") : names.index("mean_latency_s") + 1]) - {"hit_window"}
    assert measured <= result.metrics.keys()


def test_the_warm_up_counts_only_for_hits_and_only_on_request(result):
    outcome, load = result._record.point.jobs[0].replay()
    profile, whole = (measure(outcome, load, 8, window) for window in ("profile", "with-warmup"))
    assert whole["prefill_avoided"] < profile["prefill_avoided"] == result.metrics["prefill_avoided"]
    assert whole["total_tokens_per_s"] == profile["total_tokens_per_s"]


def test_a_single_output_token_has_no_itl(shared_toy):
    trace = prompts(range(4), output_tokens=1)
    metrics = kvsim.run(shared_toy, trace=trace, concurrency=1, settings=SEQUENTIAL).metrics
    assert (metrics["mean_itl_s"], metrics["p90_interactivity"], metrics["valid"]) == (None, None, True)


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"max_context_tokens": 50 * BLOCK, "workload.overflow": "reject"}, "max_context_tokens"),
        ({"serving.kv_pool": "50 blocks"}, "kv_pool"),
    ],
)
@pytest.mark.parametrize(("others", "valid"), [(98, False), (99, True)])
def test_a_rejected_request_is_counted_and_named(shared_toy, settings, cure, others, valid):
    trace = prompts([1], range(60), *[[1]] * (others - 1))
    with pytest.warns(
        kvsim.KvsimWarning, match=f"1 of {others + 1} requests .* request 2 of table.*3,840 .*{cure}"
    ):
        result = kvsim.run(shared_toy, trace=trace, concurrency=1, settings=SEQUENTIAL | settings)
    assert (result.metrics["rejected"], result.metrics["requests"], result.metrics["valid"]) == (
        1,
        others,
        valid,
    )
    assert result.all_requests.filter(pl.col("status") != "done")["trace_index"].to_list() == [1]


def test_a_tier_that_is_never_read_is_warned_of(shared_toy, recwarn):
    kvsim.run(shared_toy, concurrency=16)
    assert not [warning for warning in recwarn if "never read" in str(warning.message)]
    with pytest.warns(kvsim.KvsimWarning, match="written and never read"):
        kvsim.run(shared_toy, concurrency=2)


def test_seeds_give_the_mean_and_the_spread(shared_toy):
    singles = [
        kvsim.run(shared_toy, concurrency=16, settings={"workload.seed": seed}) for seed in (42, 43, 44)
    ]
    rates = [single.metrics["total_tokens_per_s"] for single in singles]
    result = kvsim.run(shared_toy, concurrency=16, seeds=3)
    metrics = result.metrics
    assert metrics["total_tokens_per_s"] == pytest.approx(statistics.fmean(rates))
    assert metrics["total_tokens_per_s_std"] == pytest.approx(statistics.stdev(rates))
    assert metrics["total_tokens_per_s_std"] > 0
    assert metrics["prompt_tokens"] == sum(
        metrics[f"{part}_tokens"] for part in ("gpu_hit", "host_hit", "computed")
    )
    assert result.requests.equals(pl.concat(single.requests for single in singles))


def test_each_seed_draws_another_stand_in():
    result = kvsim.run("minimax-m2.5-h100", concurrency=2, seeds=2, settings={"workload.duration": 60})
    assert len({trace.fingerprint for trace in result._record.point.traces}) == 2
    assert result.metrics["workload"] == "stand-in"


def test_the_cliff_flag_marks_where_memory_matters(shared_toy):
    study = kvsim.sweep(shared_toy, concurrency=[2, 8, 64], settings={"host.size": 0})
    assert study.table["near_cliff"].to_list() == [False, True, False]
    pools = {"serving.kv_pool": ["3600 blocks", "4400 blocks"]}
    hits = kvsim.sweep(shared_toy, concurrency=[2, 8, 64], settings={"host.size": 0}, vary=pools).table[
        "gpu_hit"
    ]
    assert (hits[1::2] - hits[::2] > 0.05).to_list() == [False, True, False]


def test_the_timeline_shows_the_pool_and_the_link(result):
    timeline = result.timeline
    assert timeline["time_s"].is_sorted()
    assert timeline["time_s"][-1] == pytest.approx(300, abs=30)
    assert 0 < timeline["kv_usage"].max() <= 1
    assert timeline["host_read_bytes"][-1] > timeline["host_read_bytes"][0]


def test_waits_that_the_ttft_leaves_out_are_counted_and_warned_of(shared_toy):
    # The second request holds the only slot for longer than the run, and the rest queue behind it.
    trace = prompts(*[[1]] * 5, gap_s=10).with_columns(output_length=pl.Series([2, 200_000, 2, 2, 2]))
    settings = {"workload.driver": "open-loop", "serving.max_running": 1, "workload.duration": 70}
    settings |= {"max_context_tokens": 250_000}
    with pytest.warns(kvsim.KvsimWarning, match="4 requests never finished"):
        study = kvsim.sweep(shared_toy, trace=trace, settings=settings)
    metrics = study.results[0].metrics
    assert metrics["p90_ttft_s"] < 1
    assert metrics["p90_wait_s"] == pytest.approx(76)  # between the waits of 70 s and 80 s
    assert "* is overloaded" in str(study)
    assert not kvsim.plan(shared_toy, trace=trace, settings=settings).table["meets_targets"].item()


def test_a_run_that_thrashes_says_so_even_if_no_request_counts():
    settings = {"host.size": 0, "workload.duration": 60}
    with pytest.warns(kvsim.KvsimWarning) as caught:
        kvsim.run("minimax-m2.5-h100", concurrency=256, settings=settings)
    assert any("the cache thrashes" in str(warning.message) for warning in caught)


def test_a_rejection_gives_the_pool_of_each_role():
    roles = {"prefill": {"kv_pool": "6400 tokens"}, "decode": {"kv_pool": "640 tokens"}}
    with pytest.warns(kvsim.KvsimWarning, match="6,400 tokens for prefill and 640 tokens for decode"):
        kvsim.run(
            {"model": "llama-3.1-8b", "gpu": "h100", "engine": "sglang", **roles}, trace=prompts(range(20))
        )


def test_a_model_of_256k_tokens_is_pointed_to_the_corpus_that_fits_it():
    scenario = {
        "model": "kimi-k2.7",
        "gpu": "b300",
        "serving": {"tp": 8},
        "workload": {"duration": 300, "overflow": "reject"},
    }
    with pytest.warns(kvsim.KvsimWarning, match="or use --trace agentx-256k"):
        kvsim.run(scenario, concurrency=16)
    assert not kvsim.run(scenario, concurrency=16, trace="agentx-256k").metrics["rejected"]
