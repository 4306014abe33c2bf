"""From settings to metrics. `run`, `sweep`, `check` and `plan` all get their figures here."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from kvsim.deploy.deploy import deploy
from kvsim.simulation.job import Job, Run
from kvsim.simulation.point import Point, member_draws
from kvsim.simulation.simulate import expect_runs
from kvsim.simulation.uncertainty import padding, ranged_metrics
from kvsim.studies.execute import Progress, no_progress, run_jobs
from kvsim.studies.grid import Cell
from kvsim.studies.saved import RunStore
from kvsim.studies.workloads import Workloads
from kvsim.util.errors import InputError
from kvsim.workload.replay.drivers import complete_spec


class PointResult:
    """A point's figures, from its run on each seed and the runs of its ensemble's members."""

    def __init__(self, point: Point, runs: Sequence[Run], members: Sequence[Run] = ()) -> None:
        self.point = point
        self.runs = tuple(runs)
        self.members = tuple(member.metrics for member in members)
        self.padding = padding(point.deployed.timing_basis)
        by_kind = {kind: text for run in reversed(runs) for kind, text in run.warnings.items()}
        self.metrics: dict[str, Any] = {
            "scenario": point.name,
            **point.varied,
            **ranged_metrics([run.metrics for run in runs], self.members, self.padding),
            "extra_prefill_avoided": None,
            "throughput_gain": None,
            "throughput_gain_low": None,
            "throughput_gain_high": None,
            "tier_pays": None,
            "gain_against": None,
            **point.labels(),
            "ensemble": len(members),
            "warnings": list(dict.fromkeys([*point.warnings, *by_kind.values()])),
        }


class Evaluator:
    """Evaluates points on the same seeds and ensemble. Equal runs are made once, whichever points share them."""

    def __init__(self, workloads: Workloads, seeds: int, ensemble: int) -> None:
        self.workloads, self.seeds, self.ensemble = workloads, seeds, ensemble
        self.runs: dict[str, Run] = {}  # by their jobs' keys

    def prepare(self, cell: Cell) -> Point | InputError:
        """An impossible deployment or load fails only its point, so its error is returned. A broken trace raises."""
        try:
            deployed = deploy(cell.scenario)
        except InputError as error:
            return error
        expect_runs(deployed.deployment)
        counts = self.seeds, member_draws(self.ensemble)
        traces, draws = (self.workloads.traces(cell.scenario, count) for count in counts)
        try:
            complete_spec(traces[0], cell.scenario.load_spec())
        except InputError as error:
            return error
        return Point(cell.name, cell.scenario, deployed, traces, cell.varied, self.ensemble, draws)

    def prepare_all(self, cells: Sequence[Cell], progress: Progress) -> list[Point | InputError]:
        """Reading or generating a trace for the first time takes seconds."""
        with progress("Preparing the workload", None):
            return list(map(self.prepare, cells))

    def evaluate_all(
        self,
        points: Sequence[Point | InputError],
        *,
        threads: int | None = None,
        scheduler: str | None = None,
        store: RunStore | None = None,
        progress: Progress = no_progress,
    ) -> list[PointResult | BaseException]:
        """Each point with its ranges, or else its error. `store` gives the runs that it has, and gets the rest."""
        jobs = {job.key: job for job in jobs_of(points) if job.key not in self.runs}
        if store:
            self.runs.update(store.load(jobs))
        waiting = [job for key, job in jobs.items() if key not in self.runs]
        failures: dict[str, BaseException] = {}
        with closing(run_jobs(waiting, threads, scheduler, progress)) as finished:
            for job, run in finished:
                if isinstance(run, BaseException):
                    failures[job.key] = run
                    continue
                self.runs[job.key] = run
                if store:
                    store.save(job, run)

        def result(point: Point) -> PointResult | BaseException:
            if errors := [failures[job.key] for job in jobs_of([point]) if job.key in failures]:
                return errors[0]
            runs, members = ([self.runs[job.key] for job in each] for each in (point.jobs, point.members))
            return PointResult(point, runs, members)

        return [result(point) if isinstance(point, Point) else point for point in points]


def setup_warnings(points: Sequence[Point | BaseException]) -> list[str]:
    return [text for point in points if isinstance(point, Point) for text in point.deployed.warnings]


def jobs_of(points: Sequence[Point | BaseException]) -> list[Job]:
    return [job for point in points if isinstance(point, Point) for job in (*point.jobs, *point.members)]


def raise_if_all_failed(outcomes: Sequence[object]) -> None:
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if len(errors) == len(outcomes):
        raise errors[0]


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
