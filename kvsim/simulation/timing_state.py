"""The times in the core's initial state: seconds as picoseconds, and the step costs."""

from functools import lru_cache
from typing import Any

import numpy as np

from kvsim.spec import Deployment, StepCosts
from kvsim_kernels.jit import Ints, Table
from kvsim_kernels.sim.pipeline import Pipeline
from kvsim_kernels.sim.state import ACCEPTANCE_BITS, HORIZON_PS, PS_PER_S
from kvsim_kernels.sim.step_time import Costs


def picoseconds(seconds: float) -> int:
    """A time that outlasts any run, infinity included, becomes the clock's horizon."""
    return round(min(seconds * PS_PER_S, HORIZON_PS))


def scaled_acceptance(deployment: Deployment) -> int:
    return round((deployment.acceptance_length if deployment.draft_tokens else 1) * 2**ACCEPTANCE_BITS)


@lru_cache(maxsize=32)
def _weights_ps(costs: StepCosts, most_tokens: int) -> Ints:
    """The points of a study mostly share their costs, and so does each member of their ensembles."""
    return np.rint(costs.weights_at(np.arange(most_tokens + 1)) * PS_PER_S).astype(np.int64)


def timing_members(deployment: Deployment) -> dict[str, Any]:
    records = []
    weights: list[Ints] = []
    for role in deployment.roles:
        costs = role.costs
        context_ps = picoseconds(costs.decode_context_s)
        most_tokens = costs.weights_tokens[-1] if costs.weights_tokens else len(costs.weights_s) - 1
        records.append(
            Costs(
                step=picoseconds(costs.step_s),
                shared_decode_request=picoseconds(costs.shared_decode_request_s),
                decode_request=picoseconds(costs.decode_request_s),
                decode_context=context_ps,
                decode_growth=round(context_ps * scaled_acceptance(deployment) / 2**ACCEPTANCE_BITS),
                first_weight=sum(map(len, weights)),
                weights=most_tokens + 1,
                stages=costs.stages,
                micro_batch_tokens=costs.micro_batch_tokens,
                **{
                    name: getattr(costs, f"{name}_s") * PS_PER_S
                    for name, (dtype, *_) in (Costs.dtype.fields or {}).items()
                    if dtype == np.float64
                },
            )
        )
        weights.append(_weights_ps(costs, most_tokens))
    return {
        "costs": Table.of(Costs, records),
        "weights_ps": np.concatenate(weights),
        "pipelines": Table(Pipeline, sum(role.workers for role in deployment.roles)),
    }
