import json
import signal

import polars as pl
import pytest

import kvsim
from kvsim.studies import _run_store
from tests.studies.toys import SIZES, contents, kvsim_process, write_sessions

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

GRID = ("--concurrency", "2,8,16", "--vary", "host.size=0,200GB")
SIGNAL_AFTER_TWO_RUNS = """
import signal
from kvsim.studies._run_store import RunStore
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
    assert (manifest["format_version"], manifest["kvsim_version"]) == (1, kvsim.__version__)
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
    assert len(jobs_run) == 4
    assert resumed.out == cli("sweep", shared_toy, *GRID, "--json").out


def test_a_sweep_can_grow_and_a_damaged_run_is_made_again(shared_toy, out, jobs_run):
    kvsim.sweep(shared_toy, concurrency=[2, 4, 6], out=out)
    cut, edited, _ = (out / "runs").iterdir()
    cut.write_bytes(cut.read_bytes()[:100])
    edited.write_text(edited.read_text().replace('"rejected": 0', '"rejected": 7'))
    grown = kvsim.sweep(shared_toy, concurrency=[2, 4, 6, 8], out=out)
    assert len(jobs_run) == 3 + 3
    assert grown.table.equals(kvsim.sweep(shared_toy, concurrency=[2, 4, 6, 8]).table)


@pytest.mark.parametrize("changed", ["scenario", "trace", "code"])
def test_a_saved_run_is_never_stale(toy, out, jobs_run, monkeypatch, changed):
    kvsim.sweep(toy, out=out)
    if changed == "scenario":
        toy.write_text(toy.read_text().replace("4000 blocks", "3000 blocks"))
    elif changed == "trace":
        write_sessions(toy.parent / "sessions.jsonl", sessions=20)
    else:
        monkeypatch.setattr(_run_store, "code_digest", lambda: "another build")
    kvsim.sweep(toy, out=out)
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


def test_a_full_disk_leaves_the_earlier_results_whole(shared_toy, out):
    kvsim.sweep(shared_toy, vary=SIZES, out=out)
    before = contents(out)
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    done = kvsim_process("sweep", shared_toy, *GRID, "--out", out, before=no_room)
    assert (done.returncode, contents(out)) == (2, before)
    assert "cannot be written" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_newer_format_is_refused_by_name(shared_toy, out, cli):
    kvsim.sweep(shared_toy, out=out)
    (out / "sweep.json").write_text('{"kvsim": "sweep", "format_version": 2}')
    for printed in (cli("check", out), cli("sweep", shared_toy, "--out", out, "--overwrite")):
        assert printed.code == 2
        assert "saved-sweep format 2" in printed.err
