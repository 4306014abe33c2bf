"""Simulates measured points from their settings."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvsim.deploy.deploy import ResolvedDeployment
from kvsim.simulation.metrics import Metrics, measure
from kvsim.simulation.point import member_draws, member_jobs
from kvsim.simulation.simulate import simulate
from kvsim.simulation.uncertainty import padding, ranged_metrics
from kvsim.spec import StepCosts
from kvsim.studies.execute import Progress, map_on_threads, no_progress
from kvsim.studies.grid import parse_seeds
from kvsim.timing.calibration import Calibration
from kvsim.util.errors import InputError
from kvsim.validation.points.base import Point, Setup
from kvsim.validation.row_scenario import Context, RowScenario, row_scenario
from kvsim.validation.sensitivity import Response, Sensitivity, responses
from kvsim.workload.agentx import STAND_INS
from kvsim.workload.replay.load import build_load

# By default a point is repeated on stand-in draws until it has seen this many lanes, or this many draws.
_ENOUGH_LANES = 512
_MOST_DRAWS = 8


@dataclass(frozen=True)
class Prediction:
    row: RowScenario
    metrics: Metrics
    members: Sequence[Metrics]
    responses: dict[str, Response]  # empty unless asked for
    seeds: int
    is_stand_in: bool

    @property
    def deployed(self) -> ResolvedDeployment:
        return self.row.deployed


class Predictor:
    """It never sees a measurement: only a point's `Setup`."""

    def __init__(
        self, context: Context, seeds: int | None = None, ensemble: int = 0, progress: Progress = no_progress
    ) -> None:
        self.context, self._seeds = context, None if seeds is None else parse_seeds(seeds)
        self._ensemble, self._progress = ensemble, progress
        self._by_costs: dict[StepCosts, Sensitivity] = {}

    def overriding(self, settings: Mapping[str, Any]) -> "Predictor":
        """One that shares the context's traces, and gives no ranges."""
        other = copy.copy(self)
        other.context = replace(self.context, overrides={**self.context.overrides, **settings})
        other._ensemble = 0
        return other

    def with_one_seed(self) -> "Predictor":
        other = copy.copy(self)
        other._seeds, other._ensemble = 1, 0
        return other

    def predict(
        self,
        setup: Setup,
        calibration: Calibration | None = None,
        record: bool = False,
        check_stop: Callable[[], None] = lambda: None,
    ) -> Prediction:
        row = row_scenario(setup, self.context, calibration)
        scenario, spec = row.scenario, row.scenario.load_spec()
        deployed = row.deployed
        deployment, lanes = (
            deployed.deployment,
            scenario.concurrency or (_ENOUGH_LANES if scenario.rate else 1),
        )
        is_drawn = scenario.workload.trace in STAND_INS
        seeds = self._seeds or (min(max(_ENOUGH_LANES // lanes, 1), _MOST_DRAWS) if is_drawn else 1)
        runs, recorded = [], []
        for seed in range(spec.seed, spec.seed + seeds):
            # The measured run's start points are known from its seed. What the stand-in makes up is not.
            trace = self.context.trace(scenario, seed if is_drawn else spec.seed)
            load = build_load(
                trace, spec if is_drawn else replace(spec, seed=seed), deployment.max_context_tokens
            )
            outcome = simulate(
                deployment, load, seed=seed, record_terms=record, on_progress=lambda _: check_stop()
            )
            runs.append(measure(outcome, load, deployment.gpus, row.hit_window))
            if record:
                first, *_, last = 2 * self._sensitivities(deployed)
                thinks = deployed.timing.prompt_tokens is None or load.driver == "sessions"
                recorded.append(responses(outcome, first, last, lanes, thinks, runs[-1]["overloaded"]))
        draws = [
            self.context.trace(scenario, spec.seed + draw * is_drawn)
            for draw in range(member_draws(self._ensemble))
        ]
        members = [
            measure(*job.replay(lambda _: check_stop()), deployment.gpus, row.hit_window)
            for job in member_jobs(deployed, spec, draws, self._ensemble)
        ]
        return Prediction(
            row=row,
            metrics=ranged_metrics(runs, members, padding(deployed.timing_basis)),
            members=members,
            responses=_mean_responses([each for each in recorded if each]),
            seeds=seeds,
            is_stand_in=trace.stand_in,
        )

    def predict_all(
        self,
        points: Sequence[Point],
        label: str,
        calibration: Callable[[Point], Calibration | None] = lambda _: None,
        record: bool = False,
    ) -> list[Prediction | InputError]:
        """In the points' order. One that cannot be predicted gives its error, and stops no other."""
        lanes = [point.lanes for point in points]
        results: dict[int, Prediction | InputError] = {}

        def work(at: int, check_stop: Callable[[], None]) -> Prediction | InputError:
            try:
                return self.predict(points[at].setup, calibration(points[at]), record, check_stop)
            except InputError as error:
                return error
            except Exception as error:  # a fault of kvsim's on one point must not lose the others
                return InputError(f"kvsim itself failed on this point: {error!r}")

        with self._progress(label, sum(lanes)) as advance:
            for at, future in map_on_threads(work, sorted(range(len(points)), key=lambda at: -lanes[at])):
                results[at] = future.result()
                advance(lanes[at])
        return [results[at] for at in range(len(points))]

    def _sensitivities(self, deployed: ResolvedDeployment) -> list[Sensitivity]:
        """By role. The points of a sweep mostly share them."""
        for role, setup in zip(deployed.deployment.roles, deployed.timing.roles, strict=True):
            if role.costs not in self._by_costs:
                self._by_costs[role.costs] = Sensitivity(deployed.timing, setup)
        return [self._by_costs[role.costs] for role in deployed.deployment.roles]


def _mean_responses(runs: Sequence[dict[str, Response]]) -> dict[str, Response]:
    shared = (metric for metric in (runs[0] if runs else ()) if all(metric in run for run in runs))
    return {metric: Response.stack([run[metric] for run in runs]).mean() for metric in shared}
