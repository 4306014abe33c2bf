"""On a real scheduler and two worker processes, all on loopback."""

import socket
import subprocess
import sys
from contextlib import ExitStack

import distributed
import pytest

import kvsim
from kvsim.studies import dask as _dask
from kvsim.studies.saved import RunStore
from tests.studies.toys import SIZES

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

GRID = {"concurrency": range(8, 16), "vary": SIZES, "ensemble": 2}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The scheduler's address, a client of it, and the workers' processes."""
    folder = tmp_path_factory.mktemp("dask")
    shared = ["--host", "127.0.0.1", "--no-dashboard", "--scheduler-file", str(folder / "scheduler.json")]
    shared += ["--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:

        def start(*args):
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *args, *shared], stderr=subprocess.DEVNULL
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        start("scheduler", "--port", "0")
        workers = [
            start("worker", "--nthreads", "1", "--no-nanny", "--local-directory", folder) for _ in range(2)
        ]
        client = distributed.Client(
            scheduler_file=folder / "scheduler.json", timeout=300, set_as_default=False
        )
        stack.enter_context(client).wait_for_workers(2, timeout=300)
        yield client.scheduler.address, client, workers


def test_a_cluster_gives_the_same_results_and_gets_the_trace_once(cluster, toy, jobs_run, monkeypatch):
    address, client, _ = cluster
    trace, pickled = kvsim.load_trace(toy.parent / "sessions.jsonl"), []
    (toy.parent / "sessions.jsonl").unlink()
    monkeypatch.setattr(
        kvsim.Trace, "__getstate__", lambda self: pickled.append(self) or vars(self), raising=False
    )
    remote = kvsim.sweep(toy, trace=trace, scheduler=address, **GRID)
    assert (len(jobs_run), len(pickled)) == (0, 1)
    assert remote.table.equals(kvsim.sweep(toy, trace=trace, **GRID).table)
    states = client.run(lambda dask_worker: (dask_worker.state.executed_count, list(dask_worker.plugins)))
    assert all(executed > 0 and "kvsim" not in str(plugins) for executed, plugins in states.values())


def test_a_plan_runs_on_a_cluster(cluster, toy, jobs_run):
    asked = {"settings": {"serving.workers": "auto", "host.size": 0}, "concurrency": 16, "ensemble": 0}
    remote = kvsim.plan(toy, scheduler=cluster[0], **asked)
    assert not jobs_run
    assert remote.table.equals(kvsim.plan(toy, **asked).table)


def test_a_worker_with_another_build_is_refused(cluster, shared_toy, monkeypatch):
    monkeypatch.setattr(_dask, "code_digest", lambda: "another build")
    with pytest.raises(kvsim.InputError, match="another build of kvsim"):
        kvsim.sweep(shared_toy, scheduler=cluster[0])


def test_the_results_outlive_a_killed_worker(cluster, shared_toy, tmp_path, monkeypatch):
    address, _, workers = cluster
    save = RunStore.save
    monkeypatch.setattr(RunStore, "save", lambda *args: workers[0].kill() or save(*args))
    remote = kvsim.sweep(shared_toy, scheduler=address, out=tmp_path / "out", seeds=2, **GRID)
    assert workers[0].wait() == -9
    assert remote.table.equals(kvsim.sweep(shared_toy, seeds=2, **GRID).table)


def test_a_scheduler_that_does_not_answer_exits_2(shared_toy, cli, monkeypatch):
    monkeypatch.setattr(_dask, "_CONNECT_TIMEOUT_S", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        printed = cli("sweep", shared_toy, "--scheduler", f"tcp://127.0.0.1:{closed.getsockname()[1]}")
    assert printed.code == 2
    assert "cannot connect" in printed.err


def test_a_users_policy_runs_on_workers_that_cannot_import_it(cluster, toy):
    scope = {"__name__": "notebook", "BONUS_S": 30.0}
    exec(
        "def mine(now_s, created_s, hits, start_token, end_token, hint): return now_s + BONUS_S * hits", scope
    )
    exec("def broken(now_s, created_s, hits, start_token, end_token, hint): return now_s / 0", scope)
    grid = {
        "concurrency": 12,
        "vary": {"serving.eviction": ["lru", scope["mine"], scope["broken"]]},
        "ensemble": 0,
    }
    there, here = kvsim.sweep(toy, scheduler=cluster[0], **grid).table, kvsim.sweep(toy, **grid).table
    assert there.drop("error").equals(here.drop("error"))  # a pickled function loses the name of its file
    assert there["gpu_hit"][0] != there["gpu_hit"][1]
    assert "ZeroDivisionError" in there["error"][2]
