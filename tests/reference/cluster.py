"""The clock around one scheduler."""

from collections import deque

from tests.reference.scheduler import Scheduler


def ps(seconds):
    return round(seconds * 10**12)


def run(deployment, requests, serial):
    role = deployment.serving
    rank, costs = Scheduler(deployment, role), role.costs
    pending, loads = deque(requests), deque()
    now = link_free = steps = 0
    while pending or len(rank):
        while pending and pending[0].sent_ps <= now and not (serial and len(rank)):
            rank.add(pending.popleft())
        rank.schedule(role.prefill_interval > 1 and steps % role.prefill_interval != 0)
        if rank.new_loads:
            link = role.host.link
            link_free = max(link_free, now) + ps(
                link.latency_s + sum(rank.new_loads.values()) / link.bytes_per_s
            )
            loads.append((link_free, list(rank.new_loads)))
        if rank.batch:
            steps += 1
            decodes = sum(r.decoding for r in rank.batch)
            prefill = sum(t for r, t in rank.batch.items() if not r.decoding)
            now += (
                ps(costs.step_s) + prefill * ps(costs.prefill_token_s) + decodes * ps(costs.decode_request_s)
            )
        elif not rank.preempted and not (rank.host and rank.host.stores):
            now = max(
                now,
                min([r.sent_ps for r in list(pending)[:1] if not serial] + [l[0] for l in list(loads)[:1]]),
            )
        ended = []
        while loads and loads[0][0] <= now:
            ended += loads.popleft()[1]
        if rank.end_step(now, ended) and serial:
            rank.schedule(False)
            rank.end_step(now, [])
