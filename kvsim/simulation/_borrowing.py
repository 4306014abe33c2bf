"""How alike two systems are expected to be, which decides what one borrows from the other.

A system's log times are a sum of independent normal effects: one that all systems share, one for its engine,
one for its GPU's family, and so on. Fitting and borrowing are both inference under that prior.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from kvsim.simulation._efficiencies import NAMES, Vector

AttentionKind = Literal["gqa", "mla", "sparse"]


@dataclass(frozen=True, order=True)
class System:
    """What a set of efficiencies belongs to."""

    model: str
    gpu: str
    engine: str
    attention: AttentionKind
    gpu_family: str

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
    ("attention",): 0.15,
    ("model",): 0.25,
    ("model", "engine"): 0.15,
    ("engine", "vendor", "gpu_family"): 0.2,
    ("model", "engine", "vendor", "gpu_family"): 0.2,
    ("model", "engine", "gpu"): 0.1,
}

# Multiplies the effects, by efficiency. Front ends and sparse attention differ most between builds, and GQA least.
_SPREADS = {
    "gqa": np.array([1.0, 2.5, 1.0, 1.0, 0.6, 1.0, 0.6, 2.0]),
    "mla": np.array([1.0, 2.5, 1.0, 1.0, 1.2, 1.0, 1.2, 2.0]),
    "sparse": np.array([1.0, 2.5, 1.0, 1.0, 4.0, 1.0, 4.0, 2.0]),
}
# Each kind of attention runs on kernels of its own, so one says nothing of another.
_IS_ATTENTION = np.array([name.endswith("_attention") for name in NAMES])


def spreads(systems: Sequence[System]) -> Vector:
    """By system and efficiency."""
    return np.array([_SPREADS[system.attention] for system in systems])


def covariance(rows: Sequence[System], columns: Sequence[System]) -> Vector:
    """For each efficiency, between the log times of each pair of systems."""

    def agree(attributes: tuple[str, ...]) -> NDArray[np.bool_]:
        left, right = (
            np.array([repr([getattr(system, name) for name in attributes]) for system in systems])
            for systems in (rows, columns)
        )
        return left[:, None] == right

    shared = sum(deviation**2 * agree(attributes) for attributes, deviation in _EFFECTS.items())
    scale = np.einsum("re,ce->erc", spreads(rows), spreads(columns))
    return scale * shared * (agree(("attention",)) | ~_IS_ATTENTION[:, None, None])


def borrowed_departure(system: System, known: Sequence[System], departures: Vector) -> Vector:
    """How far to expect `system` from its prior log times, given how far each known system is from its own."""
    weights = np.linalg.solve(covariance(known, known), covariance(known, [system]))
    return np.einsum("ek,ke->e", weights[:, :, 0], departures)
