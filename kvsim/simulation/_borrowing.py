"""How alike two systems are expected to be, which decides what one borrows from the other.

A system's log times are a sum of independent normal effects: one that all systems share, one for its engine,
one for its GPU's family, and so on. Fitting and borrowing are both inference under that prior.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvsim.simulation._efficiencies import Vector


class System(NamedTuple):
    """What a set of efficiencies belongs to."""

    model: str
    gpu: str
    gpu_family: str
    engine: str

    @property
    def vendor(self) -> str:
        return {"hopper": "nvidia", "blackwell": "nvidia", "cdna3": "amd", "cdna4": "amd"}.get(
            self.gpu_family, self.gpu
        )


# The standard deviation of each effect, by the attributes that two systems must have in common to share it.
_EFFECTS = {
    (): 0.5,
    ("engine",): 0.2,
    ("vendor",): 0.15,
    ("vendor", "gpu_family"): 0.2,
    ("model",): 0.25,
    ("model", "engine"): 0.15,
    ("engine", "vendor", "gpu_family"): 0.2,
    ("model", "engine", "vendor", "gpu_family"): 0.2,
    ("model", "engine", "gpu"): 0.15,
}


def covariance(rows: Sequence[System], columns: Sequence[System]) -> Vector:
    """Of any one log time, between each pair of systems."""
    total = np.zeros((len(rows), len(columns)))
    for attributes, deviation in _EFFECTS.items():
        left, right = (
            np.array([repr([getattr(system, name) for name in attributes]) for system in systems], dtype=str)
            for systems in (rows, columns)
        )
        total += deviation**2 * (left[:, None] == right)
    return total


def borrowing_weights(system: System, known: Sequence[System]) -> Vector:
    """What share of each known system's departure from the prior to expect in `system`."""
    return np.linalg.solve(covariance(known, known), covariance(known, [system]))[:, 0]
