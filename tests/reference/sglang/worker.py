"""The clock around ranks that step together. Requests go to them in turn."""

from collections import deque

from tests.reference.cluster import ps
from tests.reference.sglang.rank import Rank


def delays(role, ranks, step, recent_batches):
    able = [rank for rank in ranks if rank.could_prefill(step)]
    fullest = max(len(rank.decoding()) for rank in ranks)
    for rank in able:
        usage = max(1 - rank.tree.available(kind) / size for kind, size in rank.tree.size.items())
        if usage < role.engine.delayer_low_watermark:
            return False
    few_slots = role.max_running - fullest < max(recent_batches, default=0)
    return bool(able and fullest) and (len(able) < len(ranks) or few_slots)


def run(deployment, requests):
    """Host copies take no time. Returns the ranks."""
    role = deployment.serving
    costs, ranks = role.costs, [Rank(deployment, role) for _ in range(role.ranks_per_worker)]
    for number, request in enumerate(requests):
        request.number = number
    pending, recent_batches = deque(requests), deque(maxlen=16)
    now = step = interval = delayed = 0
    while pending or any(rank.waiting or rank.holds for rank in ranks):
        while pending and pending[0].sent_ps <= now:
            rank = ranks[pending[0].number % len(ranks)]
            rank.waiting.append(pending.popleft())
            rank.stalled = False
        if not any(rank.decoding() for rank in ranks):
            interval = 0
        if not interval:
            holds = role.engine.prefill_delayer and delays(role, ranks, step, recent_batches) and delayed < 29
            delayed = delayed + 1 if holds else 0
            for rank in ranks:
                rank.plan_prefill(step, admits=not holds)
        batch = max(len(rank.batch) for rank in ranks)
        decodes = not (batch and deployment.draft_tokens)
        had_decodes = any(rank.decoding() for rank in ranks)
        own = []
        for rank in ranks:
            if rank.batch:
                own.append(sum(rank.batch.values()) * ps(costs.prefill_token_s))
            elif decodes:
                rank.plan_decode()
                own.append(len(rank.decoding()) * ps(costs.decode_request_s))
        if not batch and not had_decodes:
            now = pending[0].sent_ps
            continue
        if batch or any(rank.decoding() for rank in ranks):
            now += ps(costs.step_s) + max(own)
        step += 1
        interval = role.prefill_interval if batch else max(0, interval - 1)
        if batch:
            recent_batches.append(batch)
        for rank in ranks:
            rank.end_step(now, decodes)
    return ranks
