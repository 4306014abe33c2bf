"""Finds the efficiencies under which recorded runs come closest to their measurements."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from kvsim.simulation._borrowing import covariance
from kvsim.simulation._calibration import Calibration
from kvsim.simulation._efficiencies import BOUNDS, Efficiencies, Vector
from kvsim.validation._observations import Observation

_TAIL_DEGREES = 4  # errors are Student's t, so a point that misses for another reason has little pull
_SWEEP_CORRELATION = 0.2  # between the errors of one sweep, which share a build and a node
# Multiplies the prior's spread, by efficiency. Attention kernels and front ends differ most between builds.
_SPREADS = np.array([1.0, 2.5, 1.0, 1.2, 3.0, 2.0, 3.0, 2.0])


def fit(
    observations: Sequence[Observation], fallback: Calibration | None, restraint: float = 0.0
) -> Calibration:
    """The most probable efficiencies under the prior of `_borrowing`, without simulating again.

    `restraint` holds them near those that the runs were recorded under, where the re-weighting is accurate.
    """
    systems = sorted({each.system for each in observations})
    if not systems:
        return Calibration({}, fallback)
    unfitted = Calibration({}, fallback)
    prior = np.array([unfitted.prior(system).log_times() for system in systems])
    precision = np.linalg.inv(covariance(systems, systems))

    owner = np.array([systems.index(each.system) for each in observations])
    recorded = np.array([each.log_times for each in observations])
    shares = np.array([each.shares for each in observations])
    rest = 1 - shares.sum(axis=1)
    gain, error = np.array([(each.gain, each.log_error) for each in observations]).T
    noise = np.array([each.noise for each in observations])
    alike = Counter((each.sweep, each.metric) for each in observations)
    weight = 1 / (1 + _SWEEP_CORRELATION * np.array([alike[o.sweep, o.metric] - 1 for o in observations]))
    start = recorded[np.unique(owner, return_index=True)[1]]
    hold = restraint / _SPREADS**2

    def cost(flat: Vector) -> tuple[float, Vector]:
        log_times = flat.reshape(prior.shape)
        parts = shares * np.exp(log_times[owner] - recorded)
        scale = parts.sum(axis=1) + rest
        miss = (error + gain * np.log(scale)) / noise
        pull = precision @ (log_times - prior) / _SPREADS**2
        total = (_TAIL_DEGREES + 1) / 2 * weight @ np.log1p(miss**2 / _TAIL_DEGREES)
        total += (np.vdot(log_times - prior, pull) + np.sum(hold * (log_times - start) ** 2)) / 2
        slope = weight * (_TAIL_DEGREES + 1) * miss / (_TAIL_DEGREES + miss**2) * gain / noise / scale
        gradient = pull + hold * (log_times - start)
        np.add.at(gradient, owner, slope[:, None] * parts)
        return total, gradient.ravel()

    ends = [Efficiencies(*end).log_times() for end in zip(*BOUNDS.values(), strict=True)]
    bounds = np.tile(np.sort(ends, axis=0).T, (len(systems), 1))
    best = minimize(cost, start.ravel(), jac=True, method="L-BFGS-B", bounds=bounds).x.reshape(prior.shape)
    return Calibration(dict(zip(systems, map(Efficiencies.from_log_times, best), strict=True)), fallback)
