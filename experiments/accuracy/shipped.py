"""The one fit behind the shipped calibration: kernel timings, fixed-length points and AgentX points together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from kvsim.catalog.lookup import GPUS
from kvsim.timing.borrowing import DIRECTIONS, SWEEP_EFFECT, Effect, System
from kvsim.timing.calibration import EFFECTS, Calibration, Measured
from kvsim.timing.coefficients import COEFFICIENTS, FITTED, GUESSES, from_log_times, log_times
from kvsim.util.grouping import group
from kvsim.validation.fit import Fit, Group
from kvsim.validation.observations import Observation, Recorded, cheap_points, longest_prompt, record
from kvsim.validation.points.base import Point
from kvsim.validation.predict import Predictor
from kvsim.validation.sensitivity import Response

KERNELS = Path(__file__).parent / "kernels.csv"
_KERNEL_LABELS = ("precision", "attention")  # that only some kernels have
_KERNEL_NOISE = 0.1  # between a table's mix of kernels and shapes, and a server's
_SHARED = Effect((), {name: COEFFICIENTS[name].deviation for name in FITTED}, has_outliers=False)
# A kernel in a server runs beside others, on other data and at other clocks than alone in a loop.
_IN_SERVER = Effect(
    ("server",), {name: 0.5 * COEFFICIENTS[name].deviation for name in FITTED}, has_outliers=False
)
_UNPUBLISHED_LOAD = 3.0
_ROUGH_PASSES = 3
_RESTRAINT = 0.05


def _kernel_groups() -> Iterator[Group]:
    table = pl.read_csv(KERNELS).group_by("gpu", "engine", *_KERNEL_LABELS, maintain_order=True)
    for (gpu, engine, *kinds), rows in table:
        labels = System("", gpu, engine, "", GPUS.get(gpu).family, "", "").labels
        observations = [
            Observation(
                sweep=f"{gpu} {engine}",
                metric=name,
                log_error=0.0,
                noise=_KERNEL_NOISE,
                log_times=log_times({**GUESSES, name: value}),
                response=Response(DIRECTIONS[name], np.array(1.0), np.array(1.0)),
            )
            for name, value in rows.select("coefficient", "value").iter_rows()
        ]
        hardware = {label: labels[label] for label in ("vendor", "gpu_family", "gpu", "engine")}
        hardware |= {label: kind for label, kind in zip(_KERNEL_LABELS, kinds, strict=True) if kind}
        yield Group(hardware, log_times(GUESSES), observations)


def _weighed(run: Recorded) -> Iterator[Observation]:
    """A fixed-length run's TTFT depends on how its clients fall into step, so it needs a published load."""
    is_unpublished = run.is_fixed_length and "length_ratio" not in run.point.setup.columns
    for each in run.observations:
        yield (
            replace(each, noise=each.noise * _UNPUBLISHED_LOAD)
            if is_unpublished and "ttft" in each.metric
            else each
        )


def fit_recorded(recorded: Sequence[Recorded], restraint: float = 0.0) -> Calibration:
    groups = list(_kernel_groups())
    for (system, sweep), runs in sorted(group(recorded, lambda run: (run.system, run.point.sweep)).items()):
        labels = system.labels | {"server": "", "sweep": sweep}
        observations = [each for run in runs for each in _weighed(run)]
        groups.append(Group(labels, log_times(GUESSES), observations))
    factors = Fit(groups, (_SHARED, _IN_SERVER, *EFFECTS, SWEEP_EFFECT), restraint=restraint).factors
    shared = log_times(GUESSES)
    for where in ((), (("server", ""),)):
        shared += sum(np.log(factor) * DIRECTIONS[name] for name, factor in factors.pop(where, {}).items())
    systems = group(recorded, lambda run: run.system.name)
    return Calibration(
        from_log_times(shared),
        {where: each for where, each in factors.items() if where[0][0] != "sweep"},
        [Measured(*name, longest_prompt(runs)) for name, runs in sorted(systems.items())],
    )


def fit_points(points: Sequence[Point], predictor: Predictor) -> tuple[Calibration, list[Recorded]]:
    """The calibration, and what the last simulation of each point recorded. It starts from the kernels alone."""
    passes = [(cheap_points(points), predictor.with_one_seed())] * _ROUGH_PASSES + [(points, predictor)]
    calibration = fit_recorded([])
    for number, (chosen, each_predictor) in enumerate(passes, 1):
        recorded, problems = record(chosen, each_predictor, calibration, f"Pass {number} of {len(passes)}")
        calibration = fit_recorded(recorded, _RESTRAINT)
    for problem in problems:
        print(f"left out of the fit: {problem}")
    return calibration, recorded
