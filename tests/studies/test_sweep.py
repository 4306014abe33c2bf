import json
import warnings

import pytest

import kvsim
from kvsim.report.html import study as _pages
from kvsim.simulation.job import Job
from kvsim.studies import workloads as _workloads
from tests.studies.toys import SIZES, kvsim_process

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")


def test_the_command_and_the_function_agree(shared_toy, cli):
    printed = cli("sweep", shared_toy, "--vary", "host.size=0,200GB", "--set", "host.policy=lazy", "--json")
    rows = kvsim.sweep(shared_toy, vary=SIZES, settings={"host.policy": "lazy"}).table.to_dicts()
    rows = [row | {"warnings": (row["warnings"] or "").splitlines()} for row in rows]  # text in a table
    assert printed.code == 0
    assert json.loads(printed.out) == rows
    assert [(row["concurrency"], row["host.size"]) for row in rows] == [
        (2, 0),
        (2, 2e11),
        (16, 0),
        (16, 2e11),
    ]
    single = json.loads(
        cli("run", shared_toy, "--concurrency", 16, "--set", "host.policy=lazy", "--json").out
    )
    assert single.keys() < rows[-1].keys()
    assert all(value == rows[-1][name] for name, value in single.items() if value is not None)


def test_gains_are_against_the_same_run_without_a_tier(shared_toy):
    vary = {"serving.chunk_tokens": [2048, 8192], **SIZES}
    rows = kvsim.sweep(shared_toy, concurrency=16, vary=vary).table.to_dicts()
    for bare, tiered in (rows[:2], rows[2:]):
        assert (bare["extra_prefill_avoided"], bare["throughput_gain"]) == (0, 1)
        assert tiered["extra_prefill_avoided"] == tiered["prefill_avoided"] - bare["prefill_avoided"]
        assert tiered["extra_prefill_avoided"] != tiered["host_hit"]
        assert tiered["throughput_gain"] == tiered["total_tokens_per_s"] / bare["total_tokens_per_s"]
    assert rows[1]["throughput_gain"] != rows[3]["throughput_gain"]
    assert kvsim.sweep(shared_toy).table["throughput_gain"].null_count() == 2


def test_one_thread_and_several_give_the_same(shared_toy):
    one, several = (kvsim.sweep(shared_toy, vary=SIZES, seeds=2, threads=threads) for threads in (1, 4))
    assert one.table.equals(several.table)


def test_the_trace_loads_once_equal_runs_are_made_once_and_the_longest_go_first(
    shared_toy, jobs_run, monkeypatch
):
    loads, load = [], _workloads.load_trace
    monkeypatch.setattr(
        _workloads, "load_trace", lambda *args, **more: loads.append(args) or load(*args, **more)
    )
    study = kvsim.sweep(shared_toy, vary=SIZES | {"host.policy": ["eager", "lazy"]}, threads=1, ensemble=0)
    assert (len(loads), len(study.results)) == (1, 8)
    assert [job.spec.concurrency for job in jobs_run] == [16, 16, 16, 2, 2, 2]


def test_scenarios_of_one_name_are_told_apart(shared_toy, toy):
    assert kvsim.sweep(shared_toy, toy, concurrency=2).table["scenario"].to_list() == [
        str(shared_toy),
        str(toy),
    ]


def test_varied_values_of_mixed_kinds_make_a_table(shared_toy):
    table = kvsim.sweep(shared_toy, concurrency=2, vary={"serving.max_running": [8, "2x", "8"]}).table
    assert table["serving.max_running"].to_list() == ["8", "2x"]


def test_an_impossible_point_does_not_stop_the_rest(shared_toy, cli):
    printed = cli("sweep", shared_toy, "--concurrency", 2, "--vary", "serving.tp=1,8", "--json")
    failed, ran = json.loads(printed.out)
    assert (printed.code, failed["gpu_hit"], failed["valid"], ran["error"]) == (1, None, False, None)
    assert failed.keys() == ran.keys()
    assert "serving.tp=1: failed" in printed.err
    assert "x failed" in cli("sweep", shared_toy, "--concurrency", 2, "--vary", "serving.tp=1,8").out
    assert cli("sweep", shared_toy, "--vary", "serving.tp=1,2").code == 2


def test_a_point_that_crashes_does_not_stop_the_rest(shared_toy, monkeypatch):
    run = Job.run
    monkeypatch.setattr(
        Job, "run", lambda job, *args: 1 / 0 if job.spec.concurrency == 16 else run(job, *args)
    )
    assert kvsim.sweep(shared_toy).table["error"].to_list() == [None, "ZeroDivisionError: division by zero"]


def test_each_kind_of_warning_comes_once(shared_toy):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kvsim.sweep(shared_toy, concurrency=[1, 2, 3, 16])
    assert [str(warning.message).partition(":")[0] for warning in caught] == [
        "toy at concurrency 1 (and 2 more points)"
    ]
    assert caught[0].filename == __file__


def test_a_page_is_built_once_for_all_its_figures(shared_toy, monkeypatch):
    study, built, build = kvsim.sweep(shared_toy, ensemble=0), [], _pages.study_page
    monkeypatch.setattr(_pages, "study_page", lambda *parts: built.append(parts) or build(*parts))
    study.figure(study.figures[0])
    assert len(built) == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--vary", "host.size"], "expected KEY=VALUE"),
        (["--vary", "host.size=0,,1TB"], "a value is empty"),
        (["--vary", "host.sise=0"], "did you mean host.size"),
        (["--vary", "host.size=0,lots"], "--vary: host.size: expected a size"),
        (["--concurrency", "4,x"], "--concurrency: expected a whole number"),
        (["--concurrency", "0"], "--concurrency: expected a whole number"),
        (["--seeds", "0"], "--seeds: expected a whole number from 1 to 100"),
        (["--ensemble", "1"], "--ensemble: a range needs at least 2 runs"),
        (["--ensemble", "-1"], "--ensemble: expected a whole number"),
        (["--threads", "0"], "--threads: expected"),
        (["--trace", "absent.jsonl"], "no such trace"),
    ],
)
def test_bad_options_exit_2_and_write_nothing(shared_toy, cli, tmp_path, args, message):
    printed = cli("sweep", shared_toy, "--json", "--out", tmp_path / "out", *args)
    assert (printed.code, printed.out) == (2, "")
    assert message in printed.err
    assert not (tmp_path / "out").exists()


def test_a_grid_over_the_limit_is_refused_within_little_memory_and_time(shared_toy):
    hundred = ",".join(map(str, range(1, 101)))
    keys = ("workload.seed", "serving.max_running", "serving.chunk_tokens", "serving.workers")
    caps = "import resource as r; r.setrlimit(r.RLIMIT_DATA, (2**30, 2**30)); r.setrlimit(r.RLIMIT_CPU, (20, 20))"
    done = kvsim_process("sweep", shared_toy, *(f"--vary={key}={hundred}" for key in keys), before=caps)
    assert done.returncode == 2
    assert "200,000,000 points, which is over the limit of 10,000" in done.stderr


def test_skip_bad_and_block_size_reach_the_trace(shared_toy, cli, tmp_path):
    trace = tmp_path / "flat.jsonl"
    record = json.dumps({"timestamp": 0, "input_length": 100, "output_length": 5, "hash_ids": [1]})
    trace.write_text(f"{record}\n{record.replace('100', '-100')}\n{record}\n")
    args = ("run", shared_toy, "--trace", trace, "--concurrency", 1, "--json")
    args += ("--set", "workload.driver=sequential", "--block-size")
    assert cli(*args, 64).code == 2
    assert [json.loads(cli(*args, size, "--skip-bad").out)["theoretical_hit"] for size in (64, 128)] == [
        0.5,
        0.5,
    ]
    hits = [json.loads(cli(*args, size, "--skip-bad").out)["new_miss_tokens"] for size in (64, 128)]
    assert hits == [136, 100]
