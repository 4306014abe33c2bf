import shutil

import pytest

from kvsim.simulation.job import Job
from tests.studies import toys


@pytest.fixture(scope="session")
def shared_toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    toys.write_sessions(folder / "sessions.jsonl")
    (folder / "toy.toml").write_text(toys.SCENARIO)
    return folder / "toy.toml"


@pytest.fixture
def toy(shared_toy, tmp_path):
    """A scenario file beside its trace, which a test may edit."""
    return shutil.copytree(shared_toy.parent, tmp_path / "project") / shared_toy.name


@pytest.fixture
def jobs_run(monkeypatch):
    """The simulations that this process makes from here on."""
    jobs, run = [], Job.run

    def record(job, *args):
        jobs.append(job)
        return run(job, *args)

    monkeypatch.setattr(Job, "run", record)
    return jobs


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """Drawing them takes over a second for each saved sweep, and tests/report covers it."""
    monkeypatch.setattr("kvsim.report.html.render.write_report_folder", lambda *_: None)
