"""Step costs under pipeline parallelism, from those of one stage's GPUs running every layer."""

from dataclasses import replace

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import Model
from kvsim.spec import PARTS, Parallelism, StepCosts

_HAND_OVER_S = 100e-6  # an estimate: a send, its receive, and the next stage's launch
_HAND_OVER_BYTES = 4  # for each hidden value: the BF16 hidden state and the residual


def pipelined(
    costs: StepCosts, model: Model, gpu: Gpu, parallelism: Parallelism, micro_batch_tokens: int = 0
) -> StepCosts:
    """The costs of one micro-batch through all stages, each as slow as the one with the most layers."""
    stages = parallelism.pp
    if stages == 1:
        return costs
    unevenness = -(-model.layers // stages) * stages / model.layers
    costs = costs.scaled({part: unevenness for part in PARTS if part != "front_end"})
    is_one_domain = parallelism.gpus_per_worker <= gpu.scale_up_gpus
    link = gpu.scale_up_bandwidth if is_one_domain else gpu.network_bandwidth
    # Each of a stage's TP GPUs sends its own slice.
    token_s = (stages - 1) * model.hidden_size * _HAND_OVER_BYTES / parallelism.tp / link
    return replace(
        costs,
        step_s=costs.step_s + (stages - 1) * _HAND_OVER_S,
        prefill_token_s=costs.prefill_token_s + token_s,
        decode_request_s=costs.decode_request_s + token_s,
        stages=stages,
        micro_batch_tokens=micro_batch_tokens,
    )
