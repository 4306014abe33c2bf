"""A pipeline run stage by stage, with a micro-batch in flight for each stage. Memory is unlimited.

It is what the core's one step in flight approximates, and shares only the cost of a micro-batch with it.
"""

import math
from collections import deque
from dataclasses import replace

from tests.reference.timing import batch_ps, ps


def _schedule(role, ready):
    """vLLM's rule: every request that is not waiting for its last token, oldest first, within the budget."""
    costs, budget, batch = role.costs, role.chunk_tokens, {}
    if costs.micro_batch_tokens:
        backlog = sum(request.prompt - request.computed for request in ready if not request.counts_as_decode)
        cap = max(costs.micro_batch_tokens, math.ceil(backlog / costs.stages))
        budget = min(budget, cap + sum(request.counts_as_decode for request in ready))
    for request in ready:
        if budget:
            batch[request] = 1 if request.counts_as_decode else min(budget, request.prompt - request.computed)
            budget -= batch[request]
    return batch


def run_pipeline(role, requests):
    """Sets `first_token_ps` and `finish_ps` of the requests, which are in the order of their `sent_ps`."""
    stages, whole = role.costs.stages, replace(role.costs, stages=1)
    coming, running, sampling, in_flight = deque(requests), [], set(), deque()
    now_ps, free_ps, delay_ps = 0, [0] * stages, ps(whole.front_end_s)
    while coming or running:
        while coming and coming[0].sent_ps + delay_ps <= now_ps:
            running.append(coming.popleft())
        while in_flight and in_flight[0][0] <= now_ps:
            for request in in_flight.popleft()[1]:
                sampling.remove(request)
                request.length, request.counts_as_decode = request.length + 1, True
                request.first_token_ps = request.first_token_ps or now_ps
                if request.length == request.prompt + request.output:
                    request.finish_ps = now_ps
                    running.remove(request)
        batch = _schedule(role, [request for request in running if request not in sampling])
        if batch and len(in_flight) < stages:
            stage_ps, left_ps = batch_ps(whole, 0, [batch], [0]) // stages, now_ps
            for stage in range(stages):
                left_ps = free_ps[stage] = max(left_ps, free_ps[stage]) + stage_ps
            for request, tokens in batch.items():
                request.computed += tokens
            sampled = [request for request in batch if request.computed == request.length]
            sampling.update(sampled)
            in_flight.append((left_ps, sampled))
            continue
        events = [in_flight[0][0]] if in_flight else []
        now_ps = min(events + ([coming[0].sent_ps + delay_ps] if coming else []), default=now_ps)
