import json
import shutil
import signal
from pathlib import Path

import polars as pl
import pytest

import kvsim
from tests.studies.toys import SIZES, contents, kvsim_process, write_sessions

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

GRID = ("--concurrency", "2,8,16", "--vary", "host.size=0,200GB", "--ensemble", "2")
SIGNAL_AFTER_TWO_RUNS = """
import signal
from kvsim.studies.saved import RunStore
signal.signal(signal.SIGINT, signal.default_int_handler)
save, saved = RunStore.save, []
def save_and_signal(*args):
    saved.append(save(*args))
    if len(saved) == 2:
        signal.raise_signal({})
RunStore.save = save_and_signal
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_folder_holds_the_table_and_how_it_was_made(shared_toy, out):
    study = kvsim.sweep(shared_toy, vary=SIZES, out=out)
    assert pl.read_parquet(out / "results.parquet").equals(study.table)
    assert pl.read_csv(out / "results.csv")["gpu_hit"].equals(study.table["gpu_hit"])
    manifest = json.loads((out / "sweep.json").read_text())
    assert (manifest["format_version"], manifest["kvsim_version"]) == (2, kvsim.__version__)
    point = manifest["points"][-1]
    assert (point["seed"], point["settings"]["serving.kv_pool"]) == (42, "4000 blocks")
    assert point["trace_fingerprints"] == [kvsim.load_trace(shared_toy.parent / "sessions.jsonl").fingerprint]


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_killed_sweep_resumes_to_the_same_results(shared_toy, out, cli, jobs_run, sent, code):
    done = kvsim_process(
        "sweep", shared_toy, *GRID, "--out", out, before=SIGNAL_AFTER_TWO_RUNS.format(int(sent))
    )
    assert done.returncode == code
    assert "Traceback" not in done.stderr
    assert "did not finish" in cli("check", out).err
    resumed = cli("sweep", shared_toy, *GRID, "--out", out, "--json")
    assert len(jobs_run) == 6 * 3 - 2
    assert resumed.out == cli("sweep", shared_toy, *GRID, "--json").out


def test_a_sweep_can_grow_and_a_damaged_run_is_made_again(shared_toy, out, jobs_run):
    kvsim.sweep(shared_toy, concurrency=[2, 4, 6], out=out, ensemble=0)
    cut, edited, _ = (out / "runs").iterdir()
    cut.write_bytes(cut.read_bytes()[:100])
    edited.write_text(edited.read_text().replace('"rejected": 0', '"rejected": 7'))
    grown = kvsim.sweep(shared_toy, concurrency=[2, 4, 6, 8], out=out, ensemble=0)
    assert len(jobs_run) == 3 + 3
    assert grown.table.equals(kvsim.sweep(shared_toy, concurrency=[2, 4, 6, 8], ensemble=0).table)


@pytest.mark.parametrize("changed", ["scenario", "trace", "code"])
def test_a_saved_run_is_never_stale(toy, out, jobs_run, monkeypatch, changed):
    kvsim.sweep(toy, out=out, ensemble=0)
    if changed == "scenario":
        toy.write_text(toy.read_text().replace("4000 blocks", "3000 blocks"))
    elif changed == "trace":
        write_sessions(toy.parent / "sessions.jsonl", sessions=20)
    else:
        monkeypatch.setattr("kvsim.studies.saved.code_digest", lambda: "another build")
    kvsim.sweep(toy, out=out, ensemble=0)
    assert (len(jobs_run), len(list((out / "runs").iterdir()))) == (4, 2)


@pytest.mark.parametrize("name", ["notes.txt", "results.parquet", "sweep.json"])
def test_a_folder_that_holds_something_else_is_left_alone(shared_toy, out, cli, name):
    out.mkdir()
    (out / name).write_text("{}")
    printed = cli("sweep", shared_toy, "--out", out, "--overwrite")
    assert (printed.code, contents(out)) == (2, {out / name: b"{}"})
    assert "Name a new or empty folder" in printed.err
    assert "is not a folder" in cli("sweep", shared_toy, "--out", out / name).err


def test_another_sweep_is_replaced_only_on_request(shared_toy, out):
    kvsim.sweep(shared_toy, out=out)
    before = contents(out)
    with pytest.raises(kvsim.InputError, match=r"holds another sweep.*--overwrite"):
        kvsim.sweep(shared_toy, concurrency=4, out=out)
    assert contents(out) == before
    kvsim.sweep(shared_toy, concurrency=4, out=out, overwrite=True)
    assert pl.read_parquet(out / "results.parquet")["concurrency"].to_list() == [4]


def test_saved_results_hold_the_warnings(shared_toy, out):
    kvsim.sweep(shared_toy, concurrency=2, settings={"serving.moe_kernel": "deepgemm"}, out=out, ensemble=0)
    (saved,) = pl.read_parquet(out / "results.parquet")["warnings"].to_list()
    assert "not modelled" in saved
    assert pl.read_csv(out / "results.csv")["warnings"].item() == saved


def test_a_table_with_warnings_can_be_written_as_csv(shared_toy):
    settings = {"serving.moe_kernel": "a", "serving.attention_kernel": "b"}
    study = kvsim.sweep(shared_toy, concurrency=2, settings=settings, ensemble=0)
    listed = study.results[0].metrics["warnings"]
    assert len(listed) >= 2
    assert pl.read_csv(study.table.write_csv().encode())["warnings"].item().splitlines() == listed


def test_a_check_keeps_the_warnings_of_its_runs(cli, shared_toy, out):
    kvsim.sweep(shared_toy, concurrency=2, settings={"serving.moe_kernel": "a"}, out=out, ensemble=0)
    assert any("not modelled" in text for text in kvsim.check(out).warnings)
    rows = json.loads(cli("check", out, "--set", "serving.max_running=1", "--json").out)
    assert rows
    assert all(any("not modelled" in text for text in row["warnings"]) for row in rows)


def test_a_report_never_replaces_a_file_that_was_read(tmp_path):
    base, mine, log = (tmp_path / name for name in ("base.toml", "mine.toml", "log.jsonl"))
    base.write_text('extends = "minimax-m2.5-h100"')
    mine.write_text('extends = "base.toml"')
    log.write_text('{"timestamp": 0, "input_length": 512, "output_length": 4, "hash_ids": [1]}\n')
    before = contents(tmp_path)
    for made in (verb(mine, trace=log, block_size=512, ensemble=0) for verb in (kvsim.run, kvsim.sweep)):
        for path in (base, mine, log):
            with pytest.raises(kvsim.InputError, match="is an input"):
                made.report(path, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("other", ["trace", "table", "scenario", "dict", "ensemble"])
def test_another_question_of_the_same_name_is_refused(toy, out, tmp_path, other):
    elsewhere = shutil.copytree(toy.parent, tmp_path / "elsewhere")
    write_sessions(elsewhere / "sessions.jsonl", sessions=20)
    (elsewhere / "toy.toml").write_text(toy.read_text().replace("4000 blocks", "3000 blocks"))
    here, there = (folder / "sessions.jsonl" for folder in (toy.parent, elsewhere))
    first, second = {
        "trace": [(toy, {"trace": trace}) for trace in (here, there)],
        "table": [(toy, {"trace": kvsim.load_trace(trace)}) for trace in (here, there)],
        "scenario": [(scenario, {"trace": here}) for scenario in (toy, elsewhere / "toy.toml")],
        "dict": [({"extends": str(toy), "serving": {"max_running": most}}, {}) for most in (4, 8)],
        "ensemble": [(toy, {"ensemble": members}) for members in (3, 2)],
    }[other]

    def sweep(scenario, options):
        kvsim.sweep(scenario, **{"concurrency": 2, "ensemble": 0, "out": out} | options)

    sweep(*first)
    sweep(*first)
    before = contents(out)
    with pytest.raises(kvsim.InputError, match="holds another sweep"):
        sweep(*second)
    assert contents(out) == before


def test_edited_results_are_replaced_only_on_request(shared_toy, out):
    kvsim.sweep(shared_toy, out=out, ensemble=0)
    (out / "results.csv").write_text("my notes")
    with pytest.raises(kvsim.InputError, match="has been changed"):
        kvsim.sweep(shared_toy, out=out, ensemble=0)
    assert (out / "results.csv").read_text() == "my notes"
    kvsim.sweep(shared_toy, out=out, ensemble=0, overwrite=True)


def test_a_baseline_from_another_checkout_can_be_saved_anew(toy, tmp_path):
    kvsim.sweep(toy, out=toy.parent / "baseline", ensemble=0)
    ignored = shutil.ignore_patterns(".kvsim", "runs", "*.csv")
    clone = shutil.copytree(toy.parent, tmp_path / "clone", ignore=ignored)
    (clone / "toy.toml").write_text(toy.read_text().replace("4000 blocks", "3000 blocks"))
    assert not kvsim.check(clone / "baseline").passed
    kvsim.sweep(clone / "toy.toml", out=clone / "baseline", ensemble=0)
    assert kvsim.check(clone / "baseline").passed


def test_a_sweep_of_format_1_can_be_saved_anew(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "formats" / "sweep-v1", tmp_path / "v1")
    scenario = {"model": "minimax-m2.5", "gpu": "h100", "serving": {"tp": 8}}
    study = kvsim.sweep(scenario, trace=folder / "trace.jsonl", out=folder)
    assert pl.read_parquet(folder / "results.parquet").equals(study.table)


def test_a_sweep_inside_its_traces_folder_resumes(toy, jobs_run):
    traces = toy.parent / "traces"
    traces.mkdir()
    write_sessions(traces / "sessions.jsonl")
    first, again = (kvsim.sweep(toy, trace=traces, out=traces / "study", ensemble=0) for _ in range(2))
    assert (len(jobs_run), first.table.equals(again.table)) == (2, True)
    assert kvsim.check(traces / "study").passed


def test_a_full_disk_leaves_the_earlier_results_whole(shared_toy, out):
    kvsim.sweep(shared_toy, vary=SIZES, out=out, ensemble=2)
    before = contents(out)
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    done = kvsim_process("sweep", shared_toy, *GRID, "--out", out, before=no_room)
    assert (done.returncode, contents(out)) == (2, before)
    assert "cannot be written" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_newer_format_is_refused_by_name(shared_toy, out, cli):
    kvsim.sweep(shared_toy, out=out)
    (out / "sweep.json").write_text('{"kvsim": "sweep", "format_version": 3}')
    for printed in (cli("check", out), cli("sweep", shared_toy, "--out", out, "--overwrite")):
        assert printed.code == 2
        assert "saved-sweep format 3" in printed.err
