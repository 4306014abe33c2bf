"""The step-time model, reduced to the coefficients that the core multiplies by counts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Vector = NDArray[np.float64]

# The parts of the time that a build's correction and an ensemble's member scale, each with its costs.
PARTS = {
    "delays": ("step_s",),
    "weights": ("weights_s",),
    "tokens": (
        "shared_prefill_token_s",
        "shared_decode_request_s",
        "prefill_token_s",
        "prefill_chunk_s",
        "decode_request_s",
    ),
    "prefill_attention": ("prefill_context_s", "prefill_pair_s"),
    "decode_attention": ("decode_context_s",),
    "launches": ("prefill_step_s", "launch_s"),
    "front_end": ("front_end_s", "front_end_token_s"),
}


@dataclass(frozen=True)
class StepCosts:
    """A step takes its fixed costs, plus the shared work of all ranks, plus the slowest rank's own work.

    A decoding request counts once a step, whatever its draft length: the coefficients include the drafts.
    """

    step_s: float
    prefill_step_s: float = 0.0  # more for a step with any prefill in it
    launch_s: float = 0.0  # the host's time for such a step, which adds to the GPU's in quadrature
    weights_s: tuple[float, ...] = (0.0,)  # by prefill tokens + decoding requests x (1 + drafts); saturates
    weights_tokens: tuple[int, ...] = ()  # the counts that `weights_s` is for, if not 0, 1, 2, ...
    shared_prefill_token_s: float = 0.0
    shared_decode_request_s: float = 0.0

    prefill_token_s: float = 0.0
    prefill_chunk_s: float = 0.0  # for each request that prefills in the step
    prefill_context_s: float = 0.0  # for each token before such a request's chunk
    prefill_pair_s: float = 0.0  # for each pair of a new token and a token before it
    decode_request_s: float = 0.0
    decode_context_s: float = 0.0  # for each context token of each decoding request

    front_end_s: float = 0.0  # from the send until the scheduler sees the request
    front_end_token_s: float = 0.0  # and for each prompt token

    def weights_at(self, tokens: ArrayLike) -> Vector:
        return np.interp(
            np.asarray(tokens, float), self.weights_tokens or range(len(self.weights_s)), self.weights_s
        )

    def scaled(self, factors: Mapping[str, float]) -> Self:
        """With the time of each of the `PARTS` multiplied by its factor."""
        changes: dict[str, Any] = {}
        for part, factor in factors.items():
            for name in PARTS[part]:
                cost = getattr(self, name)
                changes[name] = (
                    tuple(each * factor for each in cost) if name == "weights_s" else cost * factor
                )
        return replace(self, **changes)
