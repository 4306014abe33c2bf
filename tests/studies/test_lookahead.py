import threading
from concurrent.futures import CancelledError
from types import SimpleNamespace

import pytest

import kvsim
from kvsim.simulation.job import Job
from kvsim.studies import evaluate
from kvsim.studies.execute import no_progress
from kvsim.studies.planner import lookahead
from kvsim.studies.planner.runner import running

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

STUCK_S = 60  # only so that a failure ends
FLEET = {
    "settings": {"serving.workers": "auto", "router.policy": "consistent-hash"},
    "concurrency": 96,
    "p90_ttft": 1.5,
    "p90_interactivity": 0,
    "ensemble": 2,
}
SETUP = {"p90_ttft": 1.5, "ensemble": 0}
SEARCHES = pytest.mark.parametrize("asked", [FLEET, SETUP], ids=["fleet", "setup"])


@pytest.fixture(autouse=True)
def whatever_the_size(monkeypatch):
    monkeypatch.setattr(lookahead, "_LEAST_REQUESTS", 0)


def shown(plan):
    return plan._record.rows, plan._record.probe_rows, plan.verdict


@SEARCHES
def test_no_guess_changes_what_a_plan_shows(shared_toy, monkeypatch, jobs_run, asked):
    alone = kvsim.plan(shared_toy, threads=1, **asked)
    assert len(jobs_run) == len({job.key for job in jobs_run}) == alone._record.runs
    assert shown(kvsim.plan(shared_toy, threads=2, **asked)) == shown(alone)
    monkeypatch.setattr(lookahead, "_LOAD_POWER", -5.0)
    assert shown(kvsim.plan(shared_toy, threads=5, **asked)) == shown(alone)


@SEARCHES
def test_a_second_run_starts_while_a_bisection_waits_for_one(shared_toy, monkeypatch, asked):
    jobs, run, has_company, waits = [], Job.run, threading.Event(), []

    def hold_the_second(job, *args):
        jobs.append(job)
        if len(jobs) == 2:
            waits.append(has_company.wait(STUCK_S))
        elif len(jobs) > 2:
            has_company.set()
        return run(job, *args)

    monkeypatch.setattr(Job, "run", hold_the_second)
    kvsim.plan(shared_toy, threads=2, **asked)
    assert waits == [True]


@SEARCHES
def test_rehearsals_deploy_no_point_twice(shared_toy, monkeypatch, asked):
    deployed, deploy = [], evaluate.deploy
    monkeypatch.setattr(evaluate, "deploy", lambda each: deployed.append(each.to_toml()) or deploy(each))
    kvsim.plan(shared_toy, threads=3, **asked)
    assert len(deployed) == len(set(deployed)) > 5


def test_a_resumed_plan_makes_no_early_run(shared_toy, tmp_path, jobs_run):
    plan = kvsim.plan(shared_toy, threads=3, out=tmp_path, **FLEET)
    assert len(list((tmp_path / "runs").iterdir())) == plan._record.runs
    jobs_run.clear()
    assert shown(kvsim.plan(shared_toy, threads=3, out=tmp_path, **FLEET)) == shown(plan)
    assert jobs_run == []


def test_an_early_run_is_stopped_once_it_is_unlikely_unless_it_was_asked_for():
    go_on, ends = threading.Event(), {}
    started, ended = threading.Semaphore(0), threading.Semaphore(0)

    def job(key):
        def run(on_progress):
            started.release()
            go_on.wait(STUCK_S)
            try:
                on_progress(0.5)
                ends[key] = "finished"
            except CancelledError:
                ends[key] = "stopped"
            ended.release()

        return SimpleNamespace(key=key, run=run)

    asked, likely, unlikely, surplus = map(job, ("asked", "likely", "unlikely", "surplus"))
    with running(3, None, None, no_progress) as runner:
        runner.run_early([asked, likely, unlikely, surplus])
        assert all(started.acquire(timeout=STUCK_S) for _ in range(3))
        runner.start([asked])
        runner.run_early([likely])
        go_on.set()
        assert all(ended.acquire(timeout=STUCK_S) for _ in range(3))
    assert ends == {"asked": "finished", "likely": "finished", "unlikely": "stopped"}
    assert runner.jobs == [asked]
