"""The step-time model, reduced to the coefficients that the core multiplies by counts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepCosts:
    """A step takes its fixed costs, plus the shared work of all ranks, plus the slowest rank's own work.

    A decoding request counts once a step, whatever its draft length: the coefficients include the drafts.
    """

    step_s: float
    prefill_step_s: float = 0.0  # more for a step with any prefill in it
    weights_s: tuple[float, ...] = (0.0,)  # by prefill tokens + decoding requests x (1 + drafts); saturates
    shared_prefill_token_s: float = 0.0
    shared_decode_request_s: float = 0.0

    prefill_token_s: float = 0.0
    prefill_chunk_s: float = 0.0  # for each request that prefills in the step
    prefill_context_s: float = 0.0  # for each token before such a request's chunk
    prefill_pair_s: float = 0.0  # for each pair of a new token and a token before it
    decode_request_s: float = 0.0
    decode_context_s: float = 0.0  # for each context token of each decoding request

    # The parts of `prefill_token_s` and `decode_request_s` that are attention. Only the recorded terms use them.
    prefill_query_s: float = 0.0
    decode_query_s: float = 0.0

    front_end_s: float = 0.0  # from the send until the scheduler sees the request
    front_end_token_s: float = 0.0  # and for each prompt token
