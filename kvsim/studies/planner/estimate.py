"""Arithmetic on a layout's step costs and pools, which rules some layouts out and says where to start on the rest."""

import math
from dataclasses import dataclass

import numpy as np

from kvsim.deploy.deploy import ResolvedDeployment
from kvsim.simulation.point import Point
from kvsim.spec import Deployment, Role
from kvsim.studies.planner.objective import READABLE_TOKENS_PER_S, Targets
from kvsim.trace.sessions import timeline
from kvsim.util.format import count, number, percent, seconds
from kvsim.workload.replay.load import build_load
from kvsim_kernels.jit import Floats

_USABLE_SHARE = 0.7  # of a worker's time, before its queue grows long
_MOST_OVERSIZED = 0.1  # a run plays a sample of the trace, so this is well above the share that it may reject


@dataclass(frozen=True, eq=False)
class Traffic:
    """What a demand asks of any fleet, if the cache loses nothing."""

    input_tokens: Floats  # for each request of the trace
    new_tokens: Floats  # of those, what no cache can hold
    output_tokens: Floats
    requests_per_s: float
    live_contexts: float  # that their sessions will come back to


def traffic_of(point: Point, targets: Targets) -> Traffic:
    job, limit = point.jobs[0], point.deployed.deployment.max_context_tokens
    trace, load = job.trace, build_load(job.trace, job.spec, limit)
    requests = trace._requests
    sent = requests.input_tokens + requests.output_tokens <= limit
    sent |= not sent.any()
    inputs = np.minimum(requests.input_tokens, limit)[sent].astype(float)
    hit = load.theoretical_hit_blocks / np.maximum(load.listed_blocks, 1)
    outputs = np.where(requests.output_tokens, requests.output_tokens, job.spec.output_tokens or 1)[sent]
    reply_s = outputs.mean() / (targets.p90_interactivity or READABLE_TOKENS_PER_S) + targets.p90_ttft_s / 2
    is_session = bool(trace._sessions) and load.driver != "sequential"
    turn_s = max(timeline(trace, job.spec.idle_timeout_s).slot_s.mean() if is_session else 0.0, reply_s)
    if load.concurrency:
        requests_per_s = load.concurrency / turn_s
    elif job.spec.rate:
        requests_per_s = job.spec.rate * (len(trace) / len(trace._sessions.id) if trace._sessions else 1)
    else:
        requests_per_s = job.spec.speedup * len(trace) / max(float(np.ptp(requests.start_s)), 1.0)
    live = requests_per_s * turn_s * is_session
    return Traffic(inputs, inputs * (1 - hit[sent]), outputs.astype(float), requests_per_s, live)


def prefill_s(role: Role, new_tokens: float, context_tokens: float, ranks: int = 1) -> float:
    """A worker's time for a prompt that ends at `context_tokens`, while `ranks` of its ranks each have one."""
    costs, chunks = role.costs, max(math.ceil(new_tokens / role.chunk_tokens), 1)
    steps_s = chunks * (costs.step_s + costs.prefill_step_s + costs.weights_at(ranks * new_tokens / chunks))
    own_s = new_tokens * (costs.prefill_token_s + costs.prefill_pair_s * (context_tokens - new_tokens / 2))
    own_s += chunks * (costs.prefill_chunk_s + costs.prefill_context_s * (context_tokens - new_tokens))
    return float(
        ((steps_s + own_s) / ranks + costs.shared_prefill_token_s * new_tokens) / role.parallelism.pp
    )


def _decode_step_s(deployment: Deployment, batch: float, context_tokens: float, ranks: int) -> float:
    """With `batch` requests on each of `ranks` ranks."""
    role = deployment.roles[-1]
    costs, batch = role.costs, max(batch / role.parallelism.pp, 1)
    weights_s = costs.weights_at(batch * ranks * (1 + deployment.draft_tokens))
    request_s = costs.shared_decode_request_s * ranks + costs.decode_request_s
    return float(costs.step_s + weights_s + batch * (request_s + costs.decode_context_s * context_tokens))


def ruled_out(deployment: Deployment, index: int, traffic: Traffic, targets: Targets) -> str | None:
    """Why no number of workers of role `index` would do. It goes by medians, where the targets go by the p90."""
    role = deployment.roles[index]
    context = float(np.median(traffic.input_tokens))
    if (share := float(np.mean(traffic.input_tokens > role.context_tokens))) > _MOST_OVERSIZED:
        return f"its pool of {count(role.context_tokens)} tokens is too small for {percent(share)} of the prompts"
    if role is deployment.serving:
        new = float(np.median(traffic.new_tokens))
        if (wait_s := prefill_s(role, new, new)) > targets.p90_ttft_s:
            return f"the median prompt takes {seconds(wait_s)} to prefill even on an idle worker"
    if role is deployment.roles[-1] and targets.p90_interactivity and traffic.output_tokens.max() > 1:
        speed = deployment.acceptance_length / _decode_step_s(deployment, 1, context, 1)
        if speed < targets.p90_interactivity:
            return f"the median request decodes at {number(speed)} tokens/s even on an idle worker"
    return None


def workers_needed(deployed: ResolvedDeployment, index: int, traffic: Traffic, targets: Targets) -> float:
    """A rough guess for role `index`: the more of those that have the time, and those that have the memory."""
    deployment, memory = deployed.deployment, deployed.roles[index]
    role, context = deployment.roles[index], float(traffic.input_tokens.mean())
    ranks, busy_s, holding = role.ranks_per_worker, 0.0, 0.0
    if role is deployment.serving:
        new = float(traffic.new_tokens.mean())
        busy_s += prefill_s(role, new, context, ranks)
        held_tokens = memory.gpu_tokens * max(memory.host_bytes / memory.kv_bytes, 1)
        holding = traffic.live_contexts * context / (ranks * held_tokens)
    if role is deployment.roles[-1]:
        longest_s = deployment.acceptance_length / (targets.p90_interactivity or 1e-9)
        batch = max(min(role.max_running, memory.gpu_tokens / context), 1)
        while (step_s := _decode_step_s(deployment, batch, context, ranks)) > longest_s and batch > 1:
            batch = max(0.8 * batch, 1)
        busy_s += traffic.output_tokens.mean() / deployment.acceptance_length * step_s / (batch * ranks)
    return max(traffic.requests_per_s * busy_s / _USABLE_SHARE, holding)


def slowness(deployment: Deployment, traffic: Traffic, targets: Targets) -> float:
    """The time of the p90 prefill on an idle worker, over the target."""
    new = float(np.quantile(traffic.new_tokens, 0.9))
    return prefill_s(deployment.serving, new, max(new, traffic.input_tokens.mean())) / targets.p90_ttft_s
