"""How long steps take.

A step costs its fixed parts, the work that all ranks share, and the own work of the slowest rank. In a jump only
the contexts grow, so step times form an arithmetic series of integers, whose sum is exact.
"""

import math
from enum import IntEnum

from kvsim_kernels.jit import Ints, Record, Table, kernel
from kvsim_kernels.sim.arithmetic import ceil_div
from kvsim_kernels.sim.pipeline import Pipeline, pass_chunk, survey_prefills
from kvsim_kernels.sim.state import Core, Rank, Worker

MAX_JUMP = 2**16  # keeps the series within int64


class Term(IntEnum):
    """The parts of a step's time that a run can record. Most are named for their field of `Costs`."""

    STEP = 0
    PREFILL_STEP = 1
    LAUNCH = 2
    DECODE_WEIGHTS = 3  # in a step with no prefill
    PREFILL_WEIGHTS = 4
    SHARED_PREFILL_TOKEN = 5
    SHARED_DECODE_REQUEST = 6
    PREFILL_TOKEN = 7
    PREFILL_CHUNK = 8
    PREFILL_CONTEXT = 9
    PREFILL_PAIR = 10
    DECODE_REQUEST = 11
    DECODE_CONTEXT = 12


TERMS = len(Term)


class Costs(Record):
    """`StepCosts` in picoseconds. What a decode-only step uses is whole."""

    step: int
    shared_decode_request: int
    decode_request: int
    decode_context: int
    decode_growth: int  # `decode_context` for the tokens that one step accepts
    first_weight: int
    weights: int
    stages: int
    micro_batch_tokens: int
    prefill_step: float
    launch: float
    shared_prefill_token: float
    prefill_token: float
    prefill_chunk: float
    prefill_context: float
    prefill_pair: float
    front_end: float
    front_end_token: float


class Timing(Core):
    costs: Table[Costs]  # for each role
    weights_ps: Ints
    pipelines: Table[Pipeline]  # for each worker


@kernel
def clear_step(rank: Rank) -> None:
    rank.prefill_tokens = rank.prefill_chunks = rank.prefill_context = rank.prefill_pairs = 0
    rank.decodes = rank.decode_context_ps = rank.stall_ps = rank.blocked_ps = 0


@kernel
def _batch(costs: Costs, rank: Rank) -> int:
    """The decodes of the largest micro-batch."""
    return rank.decodes if costs.stages == 1 else ceil_div(rank.decodes, costs.stages)


@kernel
def _context_ps(costs: Costs, rank: Rank) -> int:
    """Of that micro-batch, whose contexts are of the mean length."""
    if costs.stages == 1 or rank.decodes == 0:
        return rank.decode_context_ps
    return rank.decode_context_ps * _batch(costs, rank) // rank.decodes


@kernel
def _weights_ps(s: Timing, costs: Costs, tokens: int) -> int:
    return int(s.weights_ps[costs.first_weight + min(tokens, costs.weights - 1)])


@kernel
def _own_ps(costs: Costs, rank: Rank) -> int:
    own_ps = costs.decode_request * _batch(costs, rank) + _context_ps(costs, rank) + rank.blocked_ps
    if rank.prefill_tokens > 0:
        tokens_ps = costs.prefill_token * rank.prefill_tokens + costs.prefill_chunk * rank.prefill_chunks
        attention_ps = costs.prefill_context * rank.prefill_context + costs.prefill_pair * rank.prefill_pairs
        own_ps += round(tokens_ps + attention_ps)
    return own_ps


@kernel
def _pipelined_ps(s: Timing, worker_id: int, batch_ps: int, prefill_tokens: int, decodes: int) -> int:
    """A step with prefill, whose micro-batch takes `batch_ps` through all stages."""
    worker = s.workers[worker_id]
    costs = s.costs[worker.role]
    round_ps = 0  # what it would take without its prefill
    for index in range(worker.first_rank, worker.first_rank + worker.ranks):
        rank = s.ranks[index]
        own_ps = costs.decode_request * _batch(costs, rank) + _context_ps(costs, rank) + rank.blocked_ps
        round_ps = max(round_ps, own_ps)
    if decodes > 0:
        weights_ps = _weights_ps(s, costs, decodes * (1 + s.roles[worker.role].drafts))
        round_ps += costs.step + weights_ps + costs.shared_decode_request * decodes
    stage_ps = max(batch_ps - round_ps, 0) // costs.stages
    fill_ps = (costs.stages - 1) * stage_ps
    backlog, newest_ps = survey_prefills(s, worker)
    cap = max(costs.micro_batch_tokens * worker.ranks, ceil_div(backlog, costs.stages))
    if costs.micro_batch_tokens > 0 and cap < prefill_tokens:  # mirrors vLLM's `PPMicrobatchCap`
        if decodes == 0:  # or else the parts share their fixed costs with the decodes' micro-batches
            part_ps = costs.step + round(costs.prefill_step) + _weights_ps(s, costs, cap)
            stage_ps += (prefill_tokens - 1) // cap * part_ps // costs.stages
        fill_ps = (costs.stages - 1) * stage_ps // prefill_tokens * cap
    waited_ps = s.run.now_ps - newest_ps - round(costs.front_end)
    return pass_chunk(
        s.pipelines[worker_id], costs.stages, s.run.now_ps, waited_ps, round_ps, stage_ps, fill_ps
    )


@kernel
def jump_ps(worker: Worker, steps: int) -> int:
    return steps * worker.first_step_ps + steps * (steps - 1) // 2 * worker.growth_ps


@kernel
def time_steps(s: Timing, worker_id: int, steps: int) -> None:
    """Time the step that the worker's ranks have planned, and up to `steps - 1` repeats of it."""
    worker = s.workers[worker_id]
    costs = s.costs[worker.role]
    prefill_tokens = decodes = stall_ps = 0
    slowest, slowest_ps = s.ranks[worker.first_rank], 0
    for index in range(worker.first_rank, worker.first_rank + worker.ranks):
        rank = s.ranks[index]
        prefill_tokens += rank.prefill_tokens
        decodes += _batch(costs, rank)
        stall_ps = max(stall_ps, rank.stall_ps)
        own_ps = _own_ps(costs, rank)
        if own_ps > slowest_ps:
            slowest, slowest_ps = rank, own_ps
    worker.steps, worker.first_step_ps, worker.growth_ps = 1, 0, 0
    if prefill_tokens + decodes == 0:
        return

    tokens = prefill_tokens + decodes * (1 + s.roles[worker.role].drafts)
    weights_ps = _weights_ps(s, costs, tokens)
    step_ps = costs.step + weights_ps + costs.shared_decode_request * decodes + slowest_ps
    gpu_share = pipeline_share = 1.0
    if prefill_tokens > 0:
        gpu_ps = float(step_ps + round(costs.prefill_step + costs.shared_prefill_token * prefill_tokens))
        step_ps = round(math.sqrt(gpu_ps * gpu_ps + costs.launch * costs.launch))
        gpu_share = gpu_ps / max(step_ps, 1)
    worker.first_step_ps, worker.stalled_ps = max(step_ps, stall_ps, 1), max(0, stall_ps - step_ps)
    if prefill_tokens > 0 and costs.stages > 1:
        pipelined_ps = _pipelined_ps(s, worker_id, step_ps, prefill_tokens, decodes)
        pipeline_share = pipelined_ps / max(step_ps, 1)
        worker.first_step_ps, worker.stalled_ps = (
            max(pipelined_ps, stall_ps, 1),
            max(0, stall_ps - pipelined_ps),
        )
        s.pipelines[worker_id].end_ps = s.run.now_ps + worker.first_step_ps
    if prefill_tokens + stall_ps + slowest.blocked_ps == 0:
        worker.growth_ps = costs.decode_growth * _batch(costs, slowest)
        steps = min(steps, s.run.max_jump)
        for index in range(worker.first_rank, worker.first_rank + worker.ranks):
            # The jump ends before a rank whose contexts grow faster becomes the slowest.
            gain_ps = costs.decode_growth * _batch(costs, s.ranks[index]) - worker.growth_ps
            if gain_ps > 0:
                steps = min(steps, (slowest_ps - _own_ps(costs, s.ranks[index])) // gain_ps + 1)
        worker.steps = steps

    if len(s.term_rates) > 0:
        # Each term gets its share of a small change in the step's time, so the shares of a step sum to 1.
        rates, per_step = worker_id * TERMS, pipeline_share * worker.steps / jump_ps(worker, worker.steps)
        share, prefills = per_step * gpu_share, prefill_tokens > 0
        mean_context_ps = _context_ps(costs, slowest) + worker.growth_ps * (worker.steps - 1) / 2
        s.term_rates[rates + Term.STEP] = share * costs.step
        s.term_rates[rates + Term.PREFILL_STEP] = share * costs.prefill_step * prefills
        s.term_rates[rates + Term.LAUNCH] = per_step * step_ps * (1 - gpu_share * gpu_share)
        s.term_rates[rates + Term.DECODE_WEIGHTS] = share * weights_ps * (not prefills)
        s.term_rates[rates + Term.PREFILL_WEIGHTS] = share * weights_ps * prefills
        s.term_rates[rates + Term.SHARED_PREFILL_TOKEN] = share * costs.shared_prefill_token * prefill_tokens
        s.term_rates[rates + Term.SHARED_DECODE_REQUEST] = share * costs.shared_decode_request * decodes
        s.term_rates[rates + Term.PREFILL_TOKEN] = share * costs.prefill_token * slowest.prefill_tokens
        s.term_rates[rates + Term.PREFILL_CHUNK] = share * costs.prefill_chunk * slowest.prefill_chunks
        s.term_rates[rates + Term.PREFILL_CONTEXT] = share * costs.prefill_context * slowest.prefill_context
        s.term_rates[rates + Term.PREFILL_PAIR] = share * costs.prefill_pair * slowest.prefill_pairs
        s.term_rates[rates + Term.DECODE_REQUEST] = share * costs.decode_request * _batch(costs, slowest)
        s.term_rates[rates + Term.DECODE_CONTEXT] = share * mean_context_ps


@kernel
def steps_to_reach(worker: Worker, time_ps: int) -> int:
    """How many steps of the jump under way have started before `time_ps`; at least one."""
    elapsed_ps = time_ps - worker.started_ps
    steps = max(1, min(worker.steps, ceil_div(elapsed_ps, worker.first_step_ps)))
    while steps > 1 and jump_ps(worker, steps - 1) >= elapsed_ps:
        last_ps = worker.first_step_ps + steps * worker.growth_ps
        steps -= max(1, (jump_ps(worker, steps - 1) - elapsed_ps) // last_ps)
    return steps


@kernel
def _term_clock(s: Core, worker_id: int, term: int) -> float:
    worker = s.workers[worker_id]
    elapsed_ps = s.run.now_ps - worker.started_ps if worker.busy else 0
    return float(
        s.term_clocks[worker_id * TERMS + term] + s.term_rates[worker_id * TERMS + term] * elapsed_ps
    )


@kernel
def close_jump(s: Core, worker_id: int) -> None:
    if len(s.term_clocks) > 0:
        for term in range(TERMS):
            s.term_clocks[worker_id * TERMS + term] = _term_clock(s, worker_id, term)
    s.workers[worker_id].busy = False


@kernel
def clock_terms(s: Core, slot: int, after_first_token: bool, sign: int) -> None:
    """Start (-1) or stop (+1) counting the time of a request's worker towards that request."""
    if len(s.row_terms) > 0:
        request = s.requests[slot]
        first = (2 * request.row + after_first_token) * TERMS
        for term in range(TERMS):
            s.row_terms[first + term] += sign * _term_clock(s, s.ranks[request.rank].worker, term)
