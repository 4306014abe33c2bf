"""Finds the effects under which recorded runs come closest to their measurements, without simulating again."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from kvsim.spec import Vector
from kvsim.timing.borrowing import DIRECTIONS, Effect, Where
from kvsim.timing.coefficients import FITTED, LEAST_LOG_TIMES
from kvsim.validation.observations import Observation
from kvsim.validation.sensitivity import Response

_TAIL_DEGREES = 4  # errors are Student's t, so a point that misses for another reason has little pull
_NORMAL_DEGREES = 1000
_SWEEP_CORRELATION = 0.1  # between the errors that are left in one sweep
_PAST_PEAK_DEVIATION = 0.05  # of a log time below its bound
_MOST_STEPS = 25
_SETTLED = 3e-4  # of the cost


@dataclass(frozen=True)
class Group:
    """Observations that share all their coefficients: a sweep, or the kernels of one GPU and engine."""

    labels: Mapping[str, str]
    log_times: Vector  # before any effect of this fit
    observations: Sequence[Observation]


class Fit:
    """The most probable effects, by Gauss-Newton steps. `deviations` gives an effect's prior for a group.

    `restraint` holds the coefficients near those that the runs were
    recorded under, where the re-weighting is accurate.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        effects: Sequence[Effect],
        deviations: Callable[[Effect, Group], Mapping[str, float]] = lambda effect, _: effect.deviations,
        restraint: float = 0.0,
    ) -> None:
        self._unknowns: list[tuple[Where, str]] = []
        self._groups, self._restraint = groups, restraint
        self._design = self._lay_out(effects, deviations)
        observations = [each for group in groups for each in group.observations]
        self._owner = np.repeat(np.arange(len(groups)), [len(group.observations) for group in groups])
        self._prior = np.array([group.log_times for group in groups])
        self._recorded = np.array([each.log_times for each in observations])
        self._response = Response.stack([each.response for each in observations])
        self._error, self._noise = np.array([(each.log_error, each.noise) for each in observations]).T
        alike = Counter((each.sweep, each.metric) for each in observations)
        others = np.array([alike[each.sweep, each.metric] - 1 for each in observations])
        self._weight = 1 / (1 + _SWEEP_CORRELATION * others)
        self._solve()

    def _lay_out(
        self, effects: Sequence[Effect], deviations: Callable[[Effect, Group], Mapping[str, float]]
    ) -> sparse.csr_array:
        """From the unknowns, in units of their deviations, to each group's log times."""
        blocks, scales, degrees = [], list[float](), list[int]()
        for effect in effects:
            members: dict[Where, list[int]] = {}
            for at, group in enumerate(self._groups):
                if (where := effect.where(group.labels)) is not None:
                    members.setdefault(where, []).append(at)
            belongs = np.zeros((len(self._groups), len(members)))
            for level, (where, chosen) in enumerate(members.items()):
                belongs[chosen, level] = 1
                prior = deviations(effect, self._groups[chosen[0]])
                self._unknowns += [(where, name) for name in prior]
                scales += prior.values()
                degrees += [_TAIL_DEGREES if effect.has_outliers else _NORMAL_DEGREES] * len(prior)
            if members:
                directions = np.array([DIRECTIONS[name] for name in prior]).T
                blocks.append(sparse.kron(sparse.csr_array(belongs), sparse.csr_array(directions), "csr"))
        self._scales, self._degrees = np.array(scales), np.array(degrees)
        return sparse.csr_array(sparse.hstack(blocks) @ sparse.diags_array(self._scales))

    def _evaluate(self, unknowns: Vector, degrees: float) -> tuple[float, Vector, sparse.csr_array]:
        """The negative log posterior and its gradient, and the curvature of its data's part by log time."""
        times = self._prior + (self._design @ unknowns).reshape(self._prior.shape)
        shift = np.maximum(times, LEAST_LOG_TIMES)[self._owner] - self._recorded
        change, slopes = self._response.log_change(shift)
        miss, moved = (self._error + change) / self._noise, change / self._noise
        trust, hold = self._weight * (degrees + 1) / (degrees + miss**2), self._weight * self._restraint
        slopes = slopes * (times >= LEAST_LOG_TIMES)[self._owner] / self._noise[:, None]
        past = np.minimum(times - LEAST_LOG_TIMES, 0).ravel() / _PAST_PEAK_DEVIATION
        cost = (degrees + 1) * self._weight @ np.log1p(miss**2 / degrees) + hold @ moved**2
        cost += past @ past + (self._degrees + 1) @ np.log1p(unknowns**2 / self._degrees)

        at, name = np.nonzero(slopes)
        jacobian = sparse.csr_array(
            (slopes[at, name], (at, self._owner[at] * len(FITTED) + name)), shape=(len(miss), past.size)
        )
        pull = jacobian.T @ (trust * miss + hold * moved) + past / _PAST_PEAK_DEVIATION
        bounds = sparse.eye_array(past.size, format="csr")[np.flatnonzero(past)] / _PAST_PEAK_DEVIATION
        root = sparse.vstack([sparse.diags_array(np.sqrt(trust + hold)) @ jacobian, bounds], "csr")
        return float(cost) / 2, self._design.T @ pull + self._stiffness(unknowns) * unknowns, root

    def _stiffness(self, unknowns: Vector) -> Vector:
        return (self._degrees + 1) / (self._degrees + unknowns**2)

    def _divide(self, vector: Vector, tolerance: float) -> Vector:
        """By the curvature of the posterior."""
        design, root, size = self._design, self._root, len(vector)
        design_back, root_back, stiffness = design.T, root.T, self._stiffness(self._values)
        curvature = LinearOperator(
            (size, size),
            lambda each: stiffness * each + design_back @ (root_back @ (root @ (design @ each))),
            dtype=float,
        )
        return cg(curvature, vector, rtol=tolerance)[0]

    def _solve(self) -> None:
        unknowns = self._values = np.zeros(len(self._scales))
        # Far from the answer every point looks like an outlier, so the first steps trust them all.
        for degrees, steps in ((_NORMAL_DEGREES, 2), (_TAIL_DEGREES, _MOST_STEPS)):
            cost, gradient, self._root = self._evaluate(unknowns, degrees)
            for _ in range(steps):
                step, before = self._divide(gradient, 0.02), cost
                for length in 0.5 ** np.arange(6):
                    if (tried := self._evaluate(unknowns - length * step, degrees))[0] < cost:
                        unknowns, (cost, gradient, self._root) = unknowns - length * step, tried
                        self._values = unknowns
                        break
                if before - cost < _SETTLED * before:
                    break

    @property
    def factors(self) -> dict[Where, dict[str, float]]:
        """On times, for each effect that the observations bear on."""
        found: dict[Where, dict[str, float]] = {}
        for (where, name), value in zip(self._unknowns, np.exp(self._values * self._scales), strict=True):
            if round(value, 3) != 1:
                found.setdefault(where, {})[name] = float(value)
        return found

    def log_times(self, group: int) -> Vector:
        return self._prior[group] + self._rows(group) @ self._values

    def covariance(self, group: int, chosen: Sequence[int]) -> Vector:
        """Of some of a group's log times, after the fit."""
        rows = self._rows(group)[list(chosen)]
        return rows @ np.array([self._divide(row, 1e-10) for row in rows]).T

    def _rows(self, group: int) -> Vector:
        return self._design[group * len(FITTED) : (group + 1) * len(FITTED)].toarray()
