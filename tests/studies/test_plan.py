import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvsim
from kvsim.studies.planner.objective import Targets
from kvsim.studies.planner.search import LOOK_AHEAD, last_holding
from kvsim.studies.planner.setup_search import CONCURRENCIES

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

TARGET = {"p90_ttft": "2s", "p90_interactivity": 0}


@pytest.mark.parametrize(
    ("preset", "lowest", "highest", "ttft_s", "interactivity"),
    [
        ("minimax-m2.5-h100", 2, 64, 5, 10),
        ("kimi-k3-b300", 8, 112, 20, 5),
        ("deepseek-v4-b200", 4, 72, 5, 20),
    ],
)
def test_it_agrees_with_a_full_grid_in_a_fifth_of_the_runs(
    preset, lowest, highest, ttft_s, interactivity, jobs_run
):
    options = {
        "concurrency": [each for each in CONCURRENCIES if lowest <= each <= highest],
        "vary": {"host.size": [0, "250GB", "375GB", "500GB", "750GB", "1TB", "1.5TB"]},
        "settings": {"workload.duration": "900s"},
        "ensemble": 0,
    }
    plan = kvsim.plan(preset, p90_ttft=ttft_s, p90_interactivity=interactivity, **options).table.row(
        0, named=True
    )
    assert plan["runs"] == len(jobs_run)
    grid = kvsim.sweep(preset, **options).table
    good = grid.filter(
        grid["valid"],
        grid["p90_ttft_s"] <= ttft_s,
        grid["p90_wait_s"] <= ttft_s,
        grid["p90_interactivity"] >= interactivity,
    )
    best = good.sort("concurrency", "host.size", descending=[True, False]).row(0, named=True)
    assert lowest < best["concurrency"] < highest
    assert (plan["peak_concurrency"], plan["peak_host_bytes"]) == (best["concurrency"], best["host_bytes"])
    assert plan["runs"] < len(grid) / 5


@given(
    st.integers(0, 60),
    st.lists(st.booleans(), max_size=LOOK_AHEAD + 1),
    st.integers(0, 79),
    st.integers(1, 9),
)
def test_the_search_finds_the_last_rung_of_a_frayed_edge(solid, frayed, start, stride):
    holds = [*[True] * solid, *frayed, *[False] * 80][:80]
    expected = max((rung for rung, held in enumerate(holds) if held), default=None)
    assert last_holding(holds.__getitem__, range(80), start, stride) == expected


def row_of(*scenarios, **options):
    return kvsim.plan(*scenarios, **TARGET | options).table.row(0, named=True)


def test_a_tier_that_only_the_edge_needs_is_not_priced(shared_toy):
    edge = row_of(shared_toy)["peak_concurrency"]
    plan = kvsim.plan(shared_toy, concurrency=[1, edge], gpu_price=2, **TARGET)
    row = plan.table.row(0, named=True)
    assert (row["safe_concurrency"], row["concurrency"], row["host_bytes"]) == (1, 1, 0)
    assert row["dollars_per_hour"] == 2 * row["gpus"]
    assert (row["peak_concurrency"], row["peak_host_bytes"] > 0) == (edge, True)
    assert f"it holds {edge} as modelled, but no load above 1 is safe" in plan.verdict


def test_the_dram_is_the_least_at_which_the_advised_load_is_safe(shared_toy):
    sizes = {"host.size": [0, "20GB", "40GB", "60GB", "80GB", "120GB", "160GB"]}
    row = row_of(shared_toy, vary=sizes)
    alone = row_of(shared_toy, vary=sizes, concurrency=row["safe_concurrency"])
    assert row["safe_concurrency"] < row["peak_concurrency"]
    assert (row["host_bytes"], row["dollars_per_hour"]) == (alone["host_bytes"], alone["dollars_per_hour"])


def test_the_answer_holds_and_a_tier_raises_it(shared_toy):
    row = row_of(shared_toy)
    assert 0 < row["host_bytes"] <= 200e9
    assert row["concurrency_without_dram"] < row["concurrency"]
    assert row["concurrency_without_dram"] == row_of(shared_toy, settings={"host.size": 0})["concurrency"]
    assert row["limit"].startswith(
        f"at {CONCURRENCIES[CONCURRENCIES.index(row['concurrency']) + 1]}, p90 TTFT"
    )
    settings = {"host.size": row["host_bytes"]}
    assert kvsim.run(shared_toy, concurrency=row["concurrency"], settings=settings).metrics["p90_ttft_s"] <= 2


def test_with_no_ensemble_the_safe_answer_holds_on_fresh_seeds(shared_toy):
    row = row_of(shared_toy, ensemble=0)
    assert row["p90_ttft_s_high"] is None
    for seed in (42, 43, 44):
        settings = {"host.size": row["host_bytes"], "workload.seed": seed}
        result = kvsim.run(shared_toy, concurrency=row["safe_concurrency"], settings=settings, ensemble=0)
        assert result.metrics["p90_ttft_s"] <= 2


def test_the_safe_answer_allows_for_an_early_cliff_and_is_the_one_priced(shared_toy):
    plan = kvsim.plan(shared_toy, **TARGET)
    row = plan.table.row(0, named=True)
    assert row["safe_concurrency"] <= row["concurrency"] <= row["peak_concurrency"] != row["safe_concurrency"]
    assert f" {row['safe_concurrency']} sessions with" in plan.verdict
    result = kvsim.run(
        shared_toy, concurrency=row["safe_concurrency"], settings={"host.size": row["host_bytes"]}
    )
    assert max(member["p90_wait_s"] for member in result._record.members) <= 2
    for name in ("total_tokens_per_s", "p90_ttft_s", "p90_ttft_s_high"):
        assert row[name] == result.metrics[name]
    assert row["dollars_per_million_tokens"] == pytest.approx(
        row["dollars_per_hour"] / result.metrics["total_tokens_per_s"] / 3600 * 1e6
    )


def test_a_load_on_the_edge_of_the_gpu_pool_gets_dram_for_a_margin(shared_toy):
    edge = row_of(shared_toy, settings={"host.size": 0}, p90_ttft=1)
    assert edge["safe_concurrency"] < edge["concurrency"]
    row = row_of(shared_toy, concurrency=edge["concurrency"], p90_ttft=1)
    assert (row["safe_concurrency"], row["host_bytes"] > 0) == (edge["concurrency"], True)


@pytest.mark.parametrize("holding", [{6}, {1, 11}, {2, 3, 13, 14}, {24}])
def test_misses_at_low_loads_do_not_end_the_search(shared_toy, monkeypatch, holding):
    misses = lambda _, metrics: [] if metrics["concurrency"] in holding else ["a miss"]  # noqa: E731
    monkeypatch.setattr(Targets, "misses", misses)
    assert row_of(shared_toy, ensemble=0, settings={"host.size": 0})["concurrency"] == max(holding)


def test_the_answer_on_real_sessions_is_steady_across_seeds(data):
    loaded = kvsim.load_trace(data / "traces" / "kv-cache-tester.tar.xz")
    plan = kvsim.plan(
        "minimax-m2.5-h100", trace=loaded, vary={"workload.seed": [1, 2, 3], "host.size": "1.5TB"}
    )
    for name in ("concurrency", "safe_concurrency"):
        assert plan.table[name].max() <= 1.2 * plan.table[name].min()
    assert (plan.table["rejected"].sum(), plan.table["sessions_played"].min() > 500) == (0, True)


def test_a_tier_that_was_not_tried_is_not_called_needless(shared_toy):
    untried = kvsim.plan(shared_toy, **TARGET, settings={"host.backend": "none"}, concurrency=2)
    assert "No DRAM tier was tried" in untried.verdict
    assert ("not tried" in str(untried), "with no DRAM tier" in str(untried)) == (True, False)
    needless = kvsim.plan(shared_toy, **TARGET, concurrency=2)
    assert ("tried" in str(needless), "with no DRAM tier" in str(needless)) == (False, True)


def test_a_fixed_concurrency_gets_the_least_dram(shared_toy):
    sizes = {"host.size": [0, "20GB", "40GB", "80GB", "160GB", "320GB"]}
    rows = [
        row_of(shared_toy, concurrency=sessions, vary=sizes, p90_ttft=1, ensemble=0) for sessions in (2, 12)
    ]
    assert (rows[0]["concurrency"], rows[0]["host_bytes"], rows[1]["concurrency"]) == (2, 0, 12)
    grid = kvsim.sweep(shared_toy, concurrency=12, vary=sizes).table
    assert rows[1]["host_bytes"] == grid.filter(grid["p90_ttft_s"] <= 1)["host_bytes"].min() > 0


def test_it_looks_past_a_failure_to_points_that_add_gpus(toy):
    alone = row_of(toy)["concurrency"]
    larger = f'[[points]]\nfrom_concurrency = {4 * alone}\nserving.workers = 16\nhost.size = "3TB"\n'
    toy.write_text(toy.read_text() + larger)
    row = row_of(toy, concurrency=[each for each in CONCURRENCIES if each <= 5 * alone])
    assert (row["gpus"], row["concurrency"] >= 4 * alone) == (128, True)


def test_costs_follow_the_prices(shared_toy, cli):
    args = ("plan", shared_toy, "--concurrency", 12, "--p90-ttft", "1s", "--vary", "gpu=h100,h200")
    priced = (*args, "--gpu-price", "$2", "--gpu-price", "H200=9", "--dram-price", 5)
    for row, price in zip(json.loads(cli(*priced, "--json").out), (2, 9), strict=True):
        hourly = 8 * price + 5 * row["host_bytes"] / 1e12
        assert row["dollars_per_hour"] == pytest.approx(hourly)
        assert row["dollars_per_million_tokens"] == pytest.approx(
            hourly / row["total_tokens_per_s"] / 3600 * 1e6
        )
    assert "The cheapest is toy gpu=h100" in cli(*priced).out
    assert json.loads(cli(*args, "--json").out)[0]["dollars_per_gpu_hour"] == 1.17


def test_backends_are_compared_and_an_impossible_one_exits_1(shared_toy, cli):
    printed = cli("plan", shared_toy, "--vary", "host.backend=none,simple-cpu,lmcache,hicache", "--json")
    bare, *tiered, impossible = json.loads(printed.out)
    assert all(row["concurrency"] > bare["concurrency"] for row in tiered)
    assert (printed.code, impossible["meets_targets"], "HiCache" in impossible["error"]) == (1, False, True)


def test_targets_out_of_reach_are_an_answer(shared_toy, cli):
    printed = cli("plan", shared_toy, "--p90-interactivity", 10**6)
    assert printed.code == 0
    assert "does not meet the targets: at 1, p90 interactivity is" in printed.out
    assert "a real trace" in printed.out and "Timing:" in printed.out


def test_an_answer_of_no_still_warns_of_what_is_not_modelled(shared_toy, cli):
    printed = cli("plan", shared_toy, "--p90-interactivity", 10**6, "--set", "serving.moe_kernel=deepgemm")
    assert "not modelled" in printed.err


@pytest.mark.parametrize("command", [["run"], ["sweep"], ["plan"], ["plan", "--p90-ttft", "1ms"]])
def test_json_holds_the_warnings(shared_toy, cli, command):
    printed = cli(*command, shared_toy, "--concurrency", 2, "--set", "serving.moe_kernel=deepgemm", "--json")
    rows = json.loads(printed.out)
    (row,) = rows if isinstance(rows, list) else [rows]
    assert "not modelled" in row["warnings"][0]
    assert len(row["warnings"]) == len(printed.err.splitlines())
    assert all(text in printed.err for text in row["warnings"])


def test_runs_that_are_not_valid_never_hold(shared_toy):
    settings = {"max_context_tokens": 30_000, "workload.overflow": "reject"}
    row = row_of(shared_toy, concurrency=16, p90_ttft=1000, settings=settings)
    assert (row["meets_targets"], row["limit"]) == (False, "at 16, too many requests are rejected")


def test_probes_list_each_run(shared_toy):
    plan = kvsim.plan(shared_toy, **TARGET)
    assert len(plan.probes) == plan.table["runs"].item()
    assert set(plan.probes["meets_targets"]) == {True, False}


@pytest.mark.parametrize(
    "args",
    [
        ["--p90-ttft", "0"],
        ["--p90-ttft", "soon"],
        ["--p90-interactivity", "-5"],
        ["--gpu-price", "b200=3"],
        ["--dram-price", "cheap"],
        ["--vary", "host.ratio=1,2"],
        ["--vary", "host.size=lots"],
        ["--concurrency", "1000000"],
    ],
)
def test_bad_options_exit_2(shared_toy, cli, args):
    printed = cli("plan", shared_toy, *args)
    assert (printed.code, args[0] in printed.err) == (2, True)
