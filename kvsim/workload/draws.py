"""What the generators share: lengths and times of a stated mean and variation, and prompts made of texts."""

import zlib

import numpy as np

from kvsim.trace.chains import IdRuns
from kvsim.trace.columns import offsets_of
from kvsim.util.errors import InputError
from kvsim.util.limits import MAX_REQUEST_TOKENS, MAX_TRACE_REQUESTS
from kvsim_kernels.jit import Floats, Ints

_LEAST_PAUSE = 0.1  # of the mean; 97% of the pauses in Mooncake's conversations are longer


class Draws:
    """Each quantity has a random stream of its own, so that varying one setting leaves the others' draws alone."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def stream(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(name.encode())])

    def counts(self, name: str, size: int, mean: float, cv: float, weights: Floats | None = None) -> Ints:
        """Gamma-distributed, scaled to have this mean by `weights`, and rounded up or down at random."""
        if not size:
            return np.zeros(0, np.int64)
        random = self.stream(name)
        rounding = random.random(size)
        values = random.gamma(cv**-2, size=size) + np.finfo(float).tiny if cv else np.ones(size)
        return (values / np.average(values, weights=weights) * mean + rounding).astype(np.int64)

    def lengths(self, name: str, size: int, mean: int, cv: float, weights: Floats | None = None) -> Ints:
        """At least one token each."""
        return 1 + self.counts(name, size, mean - 1, cv, weights)

    def pauses_s(self, name: str, size: int, mean_s: float, cv: float) -> Floats:
        """Log-normal above a floor, since nobody answers at once and some take very long."""
        rest = 1 - _LEAST_PAUSE
        values = self.stream(name).lognormal(0, np.sqrt(np.log1p((cv / rest) ** 2)), size)
        return mean_s * (_LEAST_PAUSE + rest * values / values.mean()) if size else values


def prompts_of(text: Ints, length: Ints) -> IdRuns:
    """A row for each prompt, which is the first `length` tokens of each numbered `text` in turn."""
    is_used = length > 0
    return IdRuns(offsets_of(is_used.sum(axis=1)), (text * (length.max() + 1))[is_used], length[is_used])


def check_requests(table: str, requests: float) -> None:
    if requests > MAX_TRACE_REQUESTS:
        raise InputError(
            f"[{table}] comes to {requests:,.0f} requests, over the limit of {MAX_TRACE_REQUESTS:,}."
        )


def check_lengths(table: str, *lengths: Ints) -> None:
    if (longest := max(int(each.max()) for each in lengths)) > MAX_REQUEST_TOKENS:
        raise InputError(
            f"[{table}] gives a prompt or reply of {longest:,} tokens, over the limit of {MAX_REQUEST_TOKENS:,}. "
            "Lower its lengths."
        )
