"""The clock, and workers whose ranks step together. Requests go to ranks in turn, and a token is one byte."""

import heapq
from collections import deque
from dataclasses import replace
from itertools import chain, count, cycle

from tests.reference.cluster import Turn
from tests.reference.governed import has_policies, store_class
from tests.reference.links import Wiring, free_links
from tests.reference.policy import World
from tests.reference.sglang.decoder import Decoder
from tests.reference.sglang.fetcher import Fetcher
from tests.reference.sglang.governed import govern
from tests.reference.sglang.rank import Rank
from tests.reference.timing import copy_ps, ps


class Worker:
    def __init__(self, cluster, role, number):
        self.cluster, self.role = cluster, role
        self.only_decodes = role is cluster.deployment.decode
        kind = Decoder if self.only_decodes else Rank
        numbers = range(number * role.ranks_per_worker, (number + 1) * role.ranks_per_worker)
        self.ranks = [kind(cluster.deployment, role, Wiring(cluster, role, each)) for each in numbers]
        for rank in self.ranks:
            rank.worker = self
            if role.uses_store:
                rank.fetcher = rank.tree.fetcher = Fetcher(rank, cluster.stores)
        self.recent_batches = deque(maxlen=16)
        self.steps = self.interval = self.delayed = 0
        self.awake = self.busy = False
        self.plans_ahead = role.plans_ahead and cluster.deployment.decode and not self.only_decodes
        self.inbox = []

    def accept(self, request):
        rank = request.rank
        rank.waiting.append(request)
        rank.stalled = False
        if rank.governor:
            rank.governor.has_arrivals = True
        if rank.fetcher:
            rank.fetcher.arrivals.append(request)
        self.wake()

    def wake(self):
        if not self.awake:
            self.awake = True
            self.cluster.post(0, Turn.STEP_START, self.start_step)

    def delays(self):
        able = [rank for rank in self.ranks if rank.could_prefill()]
        fullest = max(len(rank.decoding()) for rank in self.ranks)
        for rank in able:
            usage = max(1 - rank.tree.available(kind) / size for kind, size in rank.tree.size.items())
            if usage < self.role.engine.delayer_low_watermark:
                return False
        few_slots = self.role.max_running - fullest < max(self.recent_batches, default=0)
        return able and fullest and self.delayed < 29 and (len(able) < len(self.ranks) or few_slots)

    def plan_prefill(self):
        if not any(rank.decoding() for rank in self.ranks):
            self.interval = 0
        if not self.interval:
            holds = self.role.engine.prefill_delayer and self.delays()
            self.delayed = self.delayed + 1 if holds else 0
            for rank in self.ranks:
                rank.plan_prefill(admits=not holds)
                rank.send_copies(blocking=True)

    def own_ps(self, rank, decodes):
        costs = self.role.costs
        own_ps = sum(rank.batch.values()) * ps(costs.prefill_token_s)
        if decodes and not rank.batch:
            rank.plan_decode()
            rank.send_copies(blocking=True)
            own_ps = len(rank.decoding()) * ps(costs.decode_request_s)
        return own_ps + rank.blocked_ps

    def start_step(self):
        self.plan_step()
        while self.inbox:
            self.accept(self.inbox.pop(0))

    def plan_step(self):
        for rank in self.ranks:
            if rank.governor:
                rank.governor.review()
        for rank in self.ranks:
            if self.only_decodes:
                rank.receive()
            else:
                rank.poll()
        if not self.only_decodes:
            self.plan_prefill()
        batch = max(len(rank.batch) for rank in self.ranks)
        if not batch and not any(rank.decoding() for rank in self.ranks):
            self.awake = False
            for rank in self.ranks:
                rank.blocked_ps = 0
            return
        self.busy = True
        decodes = not (batch and self.cluster.deployment.draft_tokens)
        own_ps = max(self.own_ps(rank, decodes) for rank in self.ranks)
        step_ps = max(ps(self.role.costs.step_s) + own_ps, *(rank.stall_ps for rank in self.ranks))
        has_work = batch or any(rank.decoding() for rank in self.ranks)
        self.cluster.post(step_ps if has_work else 0, Turn.STEP_END, self.end_step, batch, decodes)

    def end_step(self, batch, decodes):
        self.steps += 1
        self.interval = self.role.prefill_interval if batch else max(0, self.interval - 1)
        if batch:
            self.recent_batches.append(batch)
        for rank in self.ranks:
            rank.end_step(decodes)
        self.awake = self.busy = False
        self.wake()


class Cluster:
    def __init__(self, deployment):
        self.deployment, self.now_ps = deployment, 0
        self.stores = [
            store_class(tier)(tier, deployment.serving.groups[0].span_tokens) for tier in deployment.tiers
        ]
        self.events, self.sequence, self.link_free_ps = [], count(), free_links()
        self.ranks = [
            [rank for number in range(role.workers) for rank in Worker(self, role, number).ranks]
            for role in deployment.roles
        ]
        self.turns = list(map(cycle, self.ranks))

    def post(self, delay_ps, turn, action, *arguments):
        heapq.heappush(self.events, (self.now_ps + delay_ps, turn, next(self.sequence), action, arguments))

    def run(self, requests):
        world = World(self, requests)
        for rank in chain(*self.ranks) if has_policies(self.deployment) else ():
            govern(world, rank)
        for number, request in enumerate(requests):
            request.number = number
            self.post(request.sent_ps, Turn.ARRIVAL, self.arrive, request)
        while self.events:
            self.now_ps, _, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)

    def arrive(self, request):
        """Under P/D the decoder has the request first."""
        if self.deployment.decode:
            request.prefill_phase = replace(request, output=1, decode_phase=request, rank=next(self.turns[0]))
            request.prefill_phase.number = request.number
        request.rank = next(self.turns[-1])
        self.enqueue(request)

    def enqueue(self, request):
        worker = request.rank.worker
        if worker.plans_ahead and (worker.busy or worker.inbox):
            worker.inbox.append(request)
        else:
            worker.accept(request)

    def allocated(self, request):
        self.post(0, Turn.HAND_OVER, self.enqueue, request.prefill_phase)

    def prefilled(self, prefill):
        self.post(0, Turn.HAND_OVER, self.transfer, prefill, prefill.decode_phase)

    def transfer(self, prefill, request):
        """The copy began after the first chunk, and the last chunk's share of it is still to come."""
        link, chunk = self.deployment.transfer, self.deployment.serving.chunk_tokens
        request.hits, size_bytes = prefill.hits, request.load_bytes * self.deployment.decode.gpus_per_rank
        durations_ps = [copy_ps(link, size_bytes / role.gpus_per_rank) for role in self.deployment.roles]
        chunks = len(range(sum(prefill.hits), prefill.prompt, chunk))
        start_ps = prefill.admitted_ps + (self.now_ps - prefill.admitted_ps) // chunks
        delay_ps = int(max(durations_ps) * min(1.0, chunk / prefill.prompt))
        for wiring in (prefill.rank.wiring, request.rank.wiring):
            delay_ps = max(delay_ps, wiring.transfer.send(size_bytes / wiring.gpus, start_ps) - self.now_ps)
        self.post(delay_ps + ps(link.latency_s), Turn.TRANSFER_END, self.end_transfer, prefill, request)

    def end_transfer(self, prefill, request):
        prefill.rank.finish(prefill)
        request.rank.received.append(request)
        prefill.rank.worker.wake()
        request.rank.worker.wake()
