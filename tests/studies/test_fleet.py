import json
import shlex
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvsim
from kvsim.studies.planner import fleet, trials
from kvsim.studies.planner.search import first_holding
from tests.studies import toys

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

WORKERS = {"serving.workers": "auto"}
ONE_ROUTER = {"router.policy": "consistent-hash"}
WAIT_S = 1.5
ASKED = {"concurrency": 96, "p90_ttft": WAIT_S, "p90_interactivity": 0, "ensemble": 0}
FIXED = {
    "model": "llama-3.1-8b",
    "gpu": "h100",
    "serving": {"workers": "auto"},
    "router": {"policy": "least-loaded"},
    "workload": {"trace": "fixed", "fixed": {"input_tokens": 4096, "output_tokens": 64, "requests": 600}},
}


def first(plan):
    return plan._record.rows[0]


def rerun(scenario, row, **changes):
    return kvsim.run(scenario, settings=row["settings"] | changes, ensemble=0).metrics


@pytest.fixture(scope="module")
def plan(shared_toy):
    return kvsim.plan(shared_toy, settings=WORKERS | {"serving.tp": "auto"}, **ASKED | {"ensemble": 4})


@given(st.integers(0, 90), st.integers(0, 79), st.integers(1, 30))
def test_the_search_finds_the_first_rung_that_holds(edge, start, stride):
    assert first_holding(lambda rung: rung >= edge, range(80), start, stride) == (edge if edge < 80 else None)


def test_the_answer_holds_on_a_new_seed_and_two_thirds_of_it_does_not(plan, shared_toy):
    row = plan.table.row(0, named=True)
    assert rerun(shared_toy, row)["p90_ttft_s"] == row["p90_ttft_s"]
    assert rerun(shared_toy, row, **{"workload.seed": 1234})["p90_wait_s"] <= WAIT_S
    assert rerun(shared_toy, row, **{"serving.workers": row["workers"] * 2 // 3})["p90_wait_s"] > WAIT_S
    assert kvsim.run(plan.scenario, ensemble=0).metrics["p90_ttft_s"] == row["p90_ttft_s"]


def test_fleets_are_ranked_by_the_cost_of_a_session_hour(plan):
    table = plan.table
    assert len(table) > 1
    assert table["dollars_per_session_hour"].is_sorted()
    for row in table.rows(named=True):
        hourly = row["gpus"] * 1.17 + row["host_bytes"] / 1e12 * 0.30
        assert row["dollars_per_session_hour"] == pytest.approx(hourly / 96)
        assert row["dollars_per_thousand_requests"] == pytest.approx(hourly / row["requests_per_s"] / 3.6)
    assert "cost of owning one" in str(plan)


def test_a_layout_that_does_not_fit_is_skipped_with_its_reason_and_never_run(plan):
    assert first(plan)["skipped"][0].startswith("TP1: minimax-m2.5 does not fit")
    assert "TP1: minimax-m2.5 does not fit" in str(plan)
    assert not plan.probes["layout"].str.contains("TP1$").any()


def test_a_fleet_that_fails_on_a_fresh_seed_gets_no_further_batch(shared_toy, monkeypatch):
    holds = trials.FleetTrials.holds
    monkeypatch.setattr(trials.FleetTrials, "holds", lambda *args: holds(*args) and args[2:] != (1,))
    probes = kvsim.plan(shared_toy, settings=WORKERS | ONE_ROUTER, **ASKED).probes
    assert set(probes["trial"]) == {0, 1}


def test_growth_and_the_models_error_are_simulated(plan, shared_toy):
    row = first(plan)
    twice = {"workload.concurrency": 192, "serving.workers": row["doubled_workers"]}
    assert rerun(shared_toy, row, **twice)["p90_wait_s"] <= WAIT_S
    assert 1.5 * row["workers"] <= row["doubled_workers"] <= 2.5 * row["workers"]
    safe = kvsim.run(
        shared_toy, settings=row["settings"] | {"serving.workers": row["safe_workers"]}, ensemble=4
    )
    assert max(member["p90_wait_s"] for member in safe._record.members) <= WAIT_S


def test_the_answer_is_the_cheapest_of_a_grid_that_holds_as_reliably(shared_toy, jobs_run):
    sizes = {"host.size_per_rank": [0, "10GB", "40GB"]}
    row = first(kvsim.plan(shared_toy, settings=WORKERS | ONE_ROUTER, vary=sizes, **ASKED))
    assert row["runs"] == len(jobs_run)
    axes = sizes | {"serving.workers": range(1, row["workers"] + 2), "workload.seed": range(42, 50)}
    grid = kvsim.sweep(shared_toy, concurrency=96, settings=ONE_ROUTER, vary=axes, ensemble=0).table
    worst = grid.group_by("dollars_per_hour").max()
    # It may ask for a little more than to hold on these seeds.
    least, most = (
        worst.filter(worst["p90_wait_s"] <= share * WAIT_S)["dollars_per_hour"].min() for share in (1, 0.9)
    )
    assert least <= row["dollars_per_hour"] <= most


def test_dram_is_bought_only_where_it_is_cheaper_than_gpus(shared_toy):
    options = ASKED | {"settings": WORKERS | ONE_ROUTER}
    cheap, dear = (first(kvsim.plan(shared_toy, dram_price=price, **options)) for price in (0.3, 10_000))
    assert (cheap["host_bytes"] > 0, dear["host_bytes"]) == (True, 0)
    assert cheap["workers"] < dear["workers"]
    assert dear["limited_by"] == "pool"


def test_a_total_size_given_with_auto_is_the_top_and_one_given_for_one_worker_is_not(shared_toy):
    settings = WORKERS | ONE_ROUTER
    capped = kvsim.plan(shared_toy, settings=settings | {"host.size": "200GB"}, **ASKED)
    assert capped.probes["host_bytes"].max() <= 200e9
    assert kvsim.plan(shared_toy, settings=settings, **ASKED).probes["host_bytes"].max() > 200e9


def test_gpus_compete_by_price():
    def winner(prices):
        return first(kvsim.plan(FIXED, rate=40, vary={"gpu": ["h100", "h200"]}, gpu_price=prices, ensemble=0))

    assert winner({"h100": 1, "h200": 3})["settings"]["gpu"] == "h100"
    assert winner({"h100": 3, "h200": 1})["settings"]["gpu"] == "h200"


def test_at_a_rate_the_fleet_keeps_up_and_is_priced_by_the_request():
    plan = kvsim.plan(FIXED, rate=40, p90_ttft="500ms", ensemble=0)
    row = first(plan)
    assert (row["rate"], row["concurrency"], row["overloaded"]) == (40, None, False)
    assert row["dollars_per_thousand_requests"] == pytest.approx(row["dollars_per_hour"] / 144, rel=0.1)
    fewer = rerun(FIXED, row, **{"serving.workers": row["workers"] * 2 // 3})
    assert fewer["overloaded"] or fewer["p90_wait_s"] > 0.5
    assert row["limited_by"] == "prefill"
    assert "For 40 requests/s, plan on" in plan.verdict


def test_a_given_deployment_gets_its_greatest_rate():
    scenario = FIXED | {"serving": {"workers": 2}}
    row = first(kvsim.plan(scenario, settings={"workload.rate": 1}, p90_ttft="500ms", ensemble=0))
    assert 1 < row["safe_rate"] <= row["rate"]
    assert rerun(scenario, row)["p90_ttft_s"] == row["p90_ttft_s"] <= 0.5
    assert rerun(scenario, row, **{"workload.rate": 1.5 * row["rate"]})["p90_wait_s"] > 0.5


def test_prefill_and_decode_are_sized_each_for_its_own_work():
    def counts(input_tokens, output_tokens):
        lengths = {"workload.fixed.input_tokens": input_tokens, "workload.fixed.output_tokens": output_tokens}
        roles = {"prefill.workers": "auto", "decode.workers": "auto", "decode.max_running": 16}
        row = first(kvsim.plan(FIXED, rate=20, p90_ttft=1, settings=lengths | roles, ensemble=0))
        assert row["workers"] == row["prefill_workers"] + row["decode_workers"]
        return row["prefill_workers"], row["decode_workers"]

    (prefill, decode), (few_prefill, many_decode) = counts(8192, 32), counts(512, 512)
    assert (prefill > decode, few_prefill < many_decode) == (True, True)


def test_pd_competes_with_serving_and_keeps_its_settings():
    scenario = FIXED | {"serving": {"workers": "auto", "kv_dtype": "fp8"}}
    rows = kvsim.plan(scenario, rate=20, pd=True, ensemble=0)._record.rows
    (split,) = (row for row in rows if row["decode_workers"])
    assert len(rows) == 2
    assert split["settings"]["prefill.kv_dtype"] == "fp8"
    assert rerun(scenario, split)["p90_ttft_s"] == split["p90_ttft_s"]


def test_a_large_fleet_is_explored_small_and_confirmed_whole(shared_toy, monkeypatch):
    options = ASKED | {"settings": WORKERS | ONE_ROUTER | {"host.size": 0}}
    whole = first(kvsim.plan(shared_toy, **options))
    monkeypatch.setattr(fleet, "_PILOT_GPUS", 16)
    plan = kvsim.plan(shared_toy, **options)
    assert plan.probes["concurrency"].min() < 96
    assert (first(plan)["concurrency"], first(plan)["workers"]) == (
        96,
        pytest.approx(whole["workers"], abs=1),
    )


def test_the_default_speed_is_readable_and_gives_way_only_if_nothing_reaches_it():
    long = {"workload.fixed.input_tokens": 16_384, "workload.fixed.output_tokens": 128}
    asked = {"concurrency": 128, "p90_ttft": 60, "settings": long, "ensemble": 0}
    default, any_speed = (first(kvsim.plan(FIXED, p90_interactivity=speed, **asked)) for speed in (None, 0))
    assert any_speed["p90_interactivity"] < 20 <= default["p90_interactivity"]
    assert default["dollars_per_session_hour"] == pytest.approx(default["dollars_per_hour"] / 128)
    slow = asked | {"settings": long | {"gpu.memory_bandwidth": "200GB/s"}}
    with pytest.warns(kvsim.KvsimWarning, match="no target for output speed"):
        assert first(kvsim.plan(FIXED, **slow))["meets_targets"]
    refused = first(kvsim.plan(FIXED, p90_interactivity=20, **slow))
    assert (refused["meets_targets"], refused["runs"], "idle worker" in refused["skipped"][0]) == (
        False,
        0,
        True,
    )


def test_a_target_that_no_size_meets_is_an_answer_in_few_runs(shared_toy, cli):
    args = ("--set", "serving.workers=auto", "--concurrency", 8, "--p90-ttft", "90ms", "--ensemble", 0)
    printed = cli("plan", shared_toy, *args)
    assert (printed.code, "No fleet of toy meets the targets for 8 sessions" in printed.out) == (0, True)
    assert json.loads(cli("plan", shared_toy, *args, "--json").out)[0]["runs"] < 30


def test_out_holds_the_scenario_and_a_command_that_gives_the_same_and_resumes(toy, cli, tmp_path, jobs_run):
    out = tmp_path / "plan"
    args = ("plan", toy, "--set", "serving.workers=auto", "--concurrency", 32, "--ensemble", 0, "--json")
    rows = json.loads(cli(*args, "--out", out).out)
    saved = tomllib.loads((out / "scenario.toml").read_text())
    assert saved["serving"]["workers"] == rows[0]["workers"]
    sets = [word for pair in rows[0]["settings"].items() for word in ("--set", "{}={}".format(*pair))]
    for again in ([out / "scenario.toml"], [toy, *sets]):
        assert (
            json.loads(cli("run", *again, "--ensemble", 0, "--json").out)["p90_ttft_s"]
            == rows[0]["p90_ttft_s"]
        )
    jobs_run.clear()
    assert (json.loads(cli(*args, "--out", out).out), jobs_run) == (rows, [])
    assert cli(*args, "--p90-ttft", "9s", "--out", out).code == 2
    made = kvsim.plan(toy, settings=WORKERS, concurrency=32, ensemble=0, out=out)
    assert json.loads(cli(*shlex.split(made._command)[1:], "--json", "--threads", 3).out) == rows


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["run", "--set", "serving.tp=auto"], "is for `kvsim plan` to choose"),
        (["sweep", "--set", "serving.workers=Auto"], "is for `kvsim plan` to choose"),
        (["plan", "--set", "serving.ep=auto"], "serving.ep"),
        (["plan", "--pd"], "--pd"),
        (["plan", "--set", "serving.tp=auto", "--pd"], "--pd"),
        (["plan", "--set", "serving.workers=auto", "--set", "serving.tp=1"], "does not fit"),
        (["plan", "--set", "serving.workers=auto", "--rate", "1", "--concurrency", "2"], "--rate"),
    ],
)
def test_bad_input_exits_2(shared_toy, cli, args, words):
    printed = cli(args[0], shared_toy, *args[1:])
    assert (printed.code, words in printed.err) == (2, True)


def test_dram_and_disk_are_traded_by_their_prices(shared_toy):
    settings = (
        WORKERS | ONE_ROUTER | {"host.backend": "lmcache", "disk.device": "nvme-pcie5", "disk.count": 4}
    )
    options = ASKED | {
        "p90_ttft": "2s",
        "settings": settings,
        "vary": {"host.size_per_rank": [0, "2GB", "40GB"]},
    }
    on_disk = first(kvsim.plan(shared_toy, dram_price=100, **options))
    in_dram = first(kvsim.plan(shared_toy, disk_price=100, **options))
    assert (on_disk["disk_hit"] > 0, in_dram["disk_bytes"]) == (True, 0)
    assert on_disk["host_bytes"] < in_dram["host_bytes"]
    bought_tb = on_disk["disk_bytes"] / 1e12 * max(on_disk["drive_writes_per_day"], 1)
    tiers = on_disk["host_bytes"] / 1e12 * 100 + bought_tb * 365 / (4 * 8766)
    assert on_disk["dollars_per_hour"] == pytest.approx(1.17 * on_disk["gpus"] + tiers)


def test_a_disk_that_is_cheaper_only_to_buy_loses_to_dram(shared_toy):
    settings = WORKERS | ONE_ROUTER | {"host.backend": "lmcache", "disk.read_bandwidth": "400GB/s"}
    settings |= {"disk.write_bandwidth": "400GB/s"}
    vary = {"host.size_per_rank": [0, "40GB"], "disk.size": [0, "2TB"]}
    plan = kvsim.plan(shared_toy, settings=settings, vary=vary, **ASKED | {"p90_ttft": "2s"})
    best = first(plan)
    rivals = plan.probes.filter(meets_targets=True, host_bytes=0, gpus=best["gpus"])
    assert best["disk_bytes"] == 0
    assert (
        1.17 * best["gpus"] + 2 * 365 / (4 * 8766)
        < best["dollars_per_hour"]
        < rivals["dollars_per_hour"].min()
    )


def test_a_slow_link_is_named_as_the_limit(shared_toy):
    settings = WORKERS | ONE_ROUTER | {"host.bandwidth": "200MB/s"}
    plan = kvsim.plan(shared_toy, settings=settings, vary={"host.size_per_rank": "40GB"}, **ASKED)
    assert "link" in plan.probes["limited_by"]


def test_a_log_is_its_own_demand_and_a_generator_is_none():
    scenario = FIXED | {"workload": {"trace": "chat"}}
    with pytest.raises(kvsim.InputError, match="Give --concurrency or --rate"):
        kvsim.plan(scenario)
    log = toys.prompts(*(range(100 * at, 100 * at + 64) for at in range(400)), output_tokens=16, gap_s=0.025)
    plan = kvsim.plan(scenario, trace=log, p90_ttft="500ms", ensemble=0)
    assert 1 < first(plan)["workers"] < first(plan)["doubled_workers"]
    assert "Seeds change nothing here" in plan.verdict
