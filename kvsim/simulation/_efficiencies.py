"""The eight numbers that stand between a GPU's peaks and an engine's real step time."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Efficiencies:
    """Each scales one part of the time, in the order of the core's `Term`s. The defaults are round guesses.

    A name with a unit is a delay. The others are shares of a peak.
    """

    layer_us: float = 100.0  # launches and synchronisation of one layer, in any step
    prefill_layer_us: float = 300.0  # more in a step with prefill, which runs outside the captured graphs
    weight_read: float = 0.7
    prefill_tokens: float = 0.5
    prefill_attention: float = 0.55
    decode_tokens: float = 0.4
    decode_attention: float = 0.6
    front_end_us: float = 1.0  # parsing, tokenizing and hashing, for each prompt token

    def log_times(self) -> Vector:
        """The logarithm of the time that each part takes, up to a constant. Fits work on this scale."""
        return _SIGNS * np.log([getattr(self, name) for name in NAMES])

    @classmethod
    def from_log_times(cls, log_times: Vector) -> Self:
        """The nearest efficiencies inside `BOUNDS`."""
        return cls(*np.clip(np.exp(_SIGNS * log_times), *np.transpose(list(BOUNDS.values()))).tolist())


NAMES = tuple(field.name for field in fields(Efficiencies))
BOUNDS = {
    "layer_us": (10.0, 2000.0),
    "prefill_layer_us": (10.0, 10000.0),
    "weight_read": (0.05, 1.0),
    "prefill_tokens": (0.02, 1.0),
    "prefill_attention": (0.002, 1.0),
    "decode_tokens": (0.01, 1.0),
    "decode_attention": (0.002, 1.0),
    "front_end_us": (0.02, 30.0),
}
_SIGNS = np.array([1.0 if name.endswith("_us") else -1.0 for name in NAMES])
