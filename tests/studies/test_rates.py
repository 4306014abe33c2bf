"""Runs, sweeps and checks at a rate, held against queueing theory."""

import json

import numpy as np
import polars as pl
import pytest

import kvsim
from kvsim.scenario.resolve import resolve
from tests.studies.toys import prompts

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

FIXED = {"trace": "fixed", "fixed": {"input_tokens": 512, "output_tokens": 32}}
ONE_AT_A_TIME = {"model": "llama-3.1-8b", "gpu": "h100", "serving.max_running": 1, "workload": FIXED}
TALKS = {
    "turns": 4,
    "think_time": 20,
    "first_message_tokens": 500,
    "message_tokens": 100,
    "output_tokens": 32,
}
CHAT = ONE_AT_A_TIME | {"workload": {"trace": "chat", "chat": TALKS | {"turns_cv": 0.5, "sessions": 500}}}


def run(scenario, rate=None, **settings):
    return kvsim.run(scenario, rate=rate, settings={"workload": settings}, ensemble=0)


def capacity(scenario):
    """Requests a second, when some always wait."""
    full = {"workload.duration": "1h"} if scenario is CHAT else {}
    return kvsim.run(scenario, concurrency=400, settings=full, ensemble=0).metrics["requests_per_s"]


@pytest.fixture(scope="module")
def service_s():
    return 1 / capacity(ONE_AT_A_TIME)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("utilisation", [0.3, 0.6, 0.8])
def test_waits_are_those_of_an_m_d_1_queue(engine, utilisation):
    scenario = ONE_AT_A_TIME | {"engine": engine}
    service_s = 1 / capacity(scenario)
    alone_s = kvsim.run(scenario, concurrency=1, ensemble=0).metrics["mean_ttft_s"]
    rate = utilisation / service_s
    metrics = run(scenario, rate, duration=100_000 / rate).metrics
    assert metrics["mean_ttft_s"] - alone_s == pytest.approx(
        utilisation * service_s / 2 / (1 - utilisation), rel=0.05
    )
    assert not metrics["overloaded"] and metrics["requests_per_s"] == pytest.approx(rate, rel=0.001)


def test_even_arrivals_never_wait_and_bursts_wait_longest(service_s):
    even, poisson, bursty = (run(ONE_AT_A_TIME, 0.7 / service_s, arrival_cv=cv).metrics for cv in (0, 1, 3))
    assert even["p99_ttft_s"] == pytest.approx(even["p50_ttft_s"])
    assert bursty["mean_ttft_s"] > 4 * poisson["mean_ttft_s"] > 8 * even["mean_ttft_s"]
    assert not bursty["overloaded"]


@pytest.mark.parametrize(
    ("scenario", "rate", "settings"),
    [
        (ONE_AT_A_TIME, 8, {}),
        (ONE_AT_A_TIME, 6, {"arrival_cv": 2}),
        (ONE_AT_A_TIME, 9, {"lead_in": 0, "duration": 300}),  # overloaded
        (CHAT, 2, {}),
        (CHAT, None, {"speedup": 0.8}),
    ],
)
def test_littles_law_holds_for_the_requests_that_the_server_holds(scenario, rate, settings):
    """The timeline counts the schedulers' queues, and knows nothing of the requests' own times."""
    result = run(scenario | {"serving.max_running": 4 if rate != 9 else 1}, rate, **settings)
    metrics, timeline = (
        result.metrics,
        result.timeline.filter(pl.col("time_s").is_between(0, result.metrics["elapsed_s"])),
    )
    held = (timeline["running"] + timeline["waiting"]).to_numpy()
    noise = 3 * held.std() / np.sqrt(len(held))
    assert held.mean() == pytest.approx(
        metrics["requests_per_s"] * metrics["mean_latency_s"], rel=0.02, abs=noise
    )
    assert noise < 0.3 * held.mean()


def test_littles_law_holds_for_sessions():
    metrics = run(CHAT, 0.5).metrics
    life_s = 3 * TALKS["think_time"] + 4 * metrics["mean_latency_s"]
    assert metrics["live_sessions"] == pytest.approx(0.5 * life_s, rel=0.02)
    assert metrics["requests_per_s"] == pytest.approx(0.5 * 4, rel=0.02)


@pytest.mark.parametrize(("scenario", "turns"), [(ONE_AT_A_TIME, 1), (CHAT, 4)], ids=["lone", "sessions"])
@pytest.mark.parametrize("utilisation", [0.5, 0.93, 1.05, 3])
def test_an_overload_is_marked_and_its_throughput_is_the_servers(scenario, turns, utilisation):
    most = capacity(scenario)
    metrics = run(scenario, utilisation * most / turns).metrics
    assert metrics["overloaded"] is (utilisation > 1)
    assert any("no steady state" in warning for warning in metrics["warnings"]) is (utilisation > 1)
    assert metrics["requests_per_s"] == pytest.approx(min(utilisation, 1) * most, rel=0.04)
    assert metrics["valid"] and not metrics["unfinished"]
    assert (metrics["live_sessions"] is None) is (turns == 1 or utilisation > 1)


def test_an_overload_is_marked_where_waiting_sessions_hold_their_turns_back():
    slow = TALKS | {"turns": 5, "think_time": "2h", "first_message_tokens": 10_000, "output_tokens": 350}
    scenario = {"model": "llama-3.1-8b", "gpu": "h100", "workload": {"trace": "chat", "chat": slow}}
    metrics = run(scenario, 0.3).metrics
    assert metrics["requests_per_s"] < 0.9 * 5 * 0.3
    assert metrics["overloaded"]
    assert any("idle_timeout cuts" in warning for warning in metrics["warnings"])


def test_an_overload_is_marked_behind_a_clients_limit_and_in_a_sped_up_log(service_s):
    marks = [
        run(ONE_AT_A_TIME, load / service_s, max_in_flight=4).metrics["overloaded"] for load in (0.8, 1.2)
    ]
    log = prompts(*([at] for at in range(2000)), output_tokens=32, gap_s=1)
    for speedup in (2, 20):
        settings = {"workload.speedup": speedup}
        marks.append(kvsim.run(ONE_AT_A_TIME, trace=log, settings=settings, ensemble=0).metrics["overloaded"])
    assert marks == [False, True, False, True]
    assert kvsim.run(ONE_AT_A_TIME, concurrency=400, ensemble=0).metrics["overloaded"] is None


def test_a_logs_overload_is_not_hidden_by_a_straggler():
    log = prompts(*([at] for at in range(1000)), output_tokens=32, gap_s=0.05)
    log = log.with_columns(timestamp=pl.col("timestamp").cast(int).shift(-1, fill_value=10**7))
    assert kvsim.run(ONE_AT_A_TIME, trace=log, ensemble=0).metrics["overloaded"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_overloaded_decoder_is_marked(engine):
    split = {"model": "llama-3.1-8b", "gpu": "h100", "engine": engine, "workload": FIXED}
    split |= {"prefill.tp": 1, "decode": {"tp": 1, "max_running": 1}}
    most = capacity(split)
    assert [run(split, share * most).metrics["overloaded"] for share in (0.7, 1.1)] == [False, True]


def test_goodput_and_p99_follow_from_the_requests(service_s):
    result = run(ONE_AT_A_TIME, 0.8 / service_s, slo_ttft="400ms", **{"fixed.requests": 2000})
    metrics, ttft_s = result.metrics, result.requests["ttft_s"].to_numpy()
    assert len(ttft_s) == 2000 and 0.2 < (ttft_s <= 0.4).mean() < 0.8
    assert metrics["goodput"] == pytest.approx((ttft_s <= 0.4).sum() / metrics["elapsed_s"])
    assert metrics["p99_ttft_s"] == pytest.approx(np.percentile(ttft_s, 99))
    assert run(ONE_AT_A_TIME, 0.1, slo_itl="1ms", **{"fixed.requests": 10}).metrics["goodput"] == 0


def test_the_later_kind_of_load_wins_and_both_at_once_are_refused():
    rated = {"extends": "minimax-m2.5-h100", "workload.rate": [2, 3]}
    assert (resolve(rated).rate, resolve(rated).concurrency) == (2, None)
    assert (resolve(rated, concurrency=8).rate, resolve(rated, concurrency=8).concurrency) == (None, 8)
    for scenario, options in (
        (rated | {"workload.concurrency": 4}, {}),
        (rated, {"rate": 1, "concurrency": 4}),
        (rated, {"concurrency": 4, "settings": {"workload.rate": 1}}),
        (rated, {"concurrency": 4, "vary": {"workload.rate": [1, 2]}}),
    ):
        with pytest.raises(kvsim.InputError, match="a concurrency or a rate"):
            kvsim.sweep(scenario, **options)


def test_what_a_preset_ties_to_a_concurrency_is_named_at_a_rate():
    warnings = " ".join(kvsim.show("muse-spark-h100", settings={"workload.rate": 1})["warnings"])
    assert "[[points]] go by concurrency" in warnings and "2x needs a concurrency" in warnings


def test_a_sweep_of_rates_is_printed_saved_extended_and_checked(cli, tmp_path):
    text = 'model = "llama-3.1-8b"\ngpu = "h100"\nserving.max_running = 1\n'
    text += '[workload]\ntrace = "fixed"\nduration = 900\n'
    (file := tmp_path / "lone.toml").write_text(text + "rate = [0.25, 0.5, 4]\n")
    out = tmp_path / "out"
    printed = " ".join(cli("sweep", file, "--ensemble", 2, "--out", out).out.split())
    assert "keeps up with 0.5 requests/s" in printed and "overloaded at 4 requests/s" in printed
    table = pl.read_parquet(out / "results.parquet")
    assert table.select("rate", "overloaded").rows() == [(0.25, False), (0.5, False), (4, True)]
    assert (table["p90_ttft_s_low"] < table["p90_ttft_s_high"]).all()
    assert cli("check", out).code == 0
    assert "at rate 0.25" in cli("check", out, "--set", "workload.arrival_cv=2").out
    assert "lacks" in cli("sweep", file, "--rate", "0.3", "--ensemble", 2, "--out", out).err
    file.write_text(text + "rate = [0.25, 0.5]\n")
    assert "listed rate [0.25, 0.5, 4.0]" in " ".join(cli("check", out).out.split())


def test_vary_reaches_the_rate_and_the_generators(cli):
    options = (
        "--vary",
        "rate=6/min,12/min",
        "--vary",
        "workload.chat.turns=1,3",
        "--set",
        "workload.duration=30m",
    )
    rows = json.loads(
        cli("sweep", "minimax-m2.5-h100", "--trace", "chat", *options, "--ensemble", 0, "--json").out
    )
    assert [(row["rate"], row["workload.chat.turns"]) for row in rows] == [
        (0.1, 1),
        (0.1, 3),
        (0.2, 1),
        (0.2, 3),
    ]
    assert [row["requests"] for row in rows[::2]] == [180, 360] and rows[3]["requests"] > 2 * 360
