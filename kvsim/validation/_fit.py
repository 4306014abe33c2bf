"""Finds the efficiencies under which recorded runs come closest to their measurements."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from kvsim.simulation._borrowing import covariance, spreads
from kvsim.simulation._calibration import Calibration
from kvsim.simulation._efficiencies import BOUNDS, Efficiencies, Vector
from kvsim.validation._observations import Observation
from kvsim.validation._work import Response

_TAIL_DEGREES = 4  # errors are Student's t, so a point that misses for another reason has little pull
_SWEEP_DEVIATION = 0.1  # between the log times of one system's sweeps, which differ in build and layout
_SWEEP_CORRELATION = 0.2  # between the errors that are left in one sweep


def fit(
    observations: Sequence[Observation], fallback: Calibration | None, restraint: float = 0.0
) -> Calibration:
    """The most probable efficiencies under the prior of `_borrowing`, without simulating again.

    Each sweep gets log times of its own, and a system's are what its sweeps have in common. `restraint` holds them
    near those that the runs were recorded under, where the re-weighting is accurate.
    """
    unfitted = Calibration({}, fallback)
    if not observations:
        return unfitted
    sweeps = sorted({(each.system, each.sweep) for each in observations})
    systems = [system for system, _ in sweeps]
    prior = np.array([unfitted.prior(system).log_times() for system in systems])
    shared = covariance(systems, systems)
    spread = spreads(systems)
    precision = np.linalg.inv(shared + (_SWEEP_DEVIATION * spread.T[:, :, None]) ** 2 * np.eye(len(sweeps)))
    owner = np.array([sweeps.index((each.system, each.sweep)) for each in observations])
    start = np.array([observations[at].log_times for at in np.unique(owner, return_index=True)[1]])
    misfit, hold = _misfit(observations), restraint / spread**2

    def cost(flat: Vector) -> tuple[float, Vector]:
        log_times = flat.reshape(prior.shape)
        total, slopes = misfit(log_times[owner])
        pull, held = _apply(precision, log_times - prior), hold * (log_times - start)
        total += float(np.vdot(log_times - prior, pull) + np.vdot(log_times - start, held)) / 2
        gradient = pull + held
        np.add.at(gradient, owner, slopes)
        return total, gradient.ravel()

    ends = [Efficiencies(*end).log_times() for end in zip(*BOUNDS.values(), strict=True)]
    bounds = np.tile(np.sort(ends, axis=0).T, (len(sweeps), 1))
    best = minimize(cost, start.ravel(), jac=True, method="L-BFGS-B", bounds=bounds).x.reshape(prior.shape)
    common = prior + _apply(shared @ precision, best - prior)
    return Calibration(dict(zip(systems, map(Efficiencies.from_log_times, common), strict=True)), fallback)


def _apply(matrices: NDArray[np.floating], log_times: Vector) -> Vector:
    """Each efficiency's matrix on that efficiency's column."""
    return np.einsum("erc,ce->re", matrices, log_times)


def _misfit(observations: Sequence[Observation]) -> Callable[[Vector], tuple[float, Vector]]:
    """From log times for each observation to the negative log likelihood and its slopes."""
    recorded = np.array([each.log_times for each in observations])
    response = Response.stack([each.response for each in observations])
    error, noise = np.array([(each.log_error, each.noise) for each in observations]).T
    alike = Counter((each.sweep, each.metric) for each in observations)
    others = np.array([alike[each.sweep, each.metric] - 1 for each in observations])
    weight = (_TAIL_DEGREES + 1) / (1 + _SWEEP_CORRELATION * others)

    def misfit(log_times: Vector) -> tuple[float, Vector]:
        change, slopes = response.log_change(log_times - recorded)
        miss = (error + change) / noise
        pull = weight * miss / (_TAIL_DEGREES + miss**2) / noise
        return float(weight @ np.log1p(miss**2 / _TAIL_DEGREES)) / 2, pull[:, None] * slopes

    return misfit
