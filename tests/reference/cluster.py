"""The clock, the front end, and the workers whose ranks step together."""

import heapq
from dataclasses import replace
from enum import IntEnum
from itertools import count

from tests.reference.router import Router
from tests.reference.scheduler import Scheduler
from tests.reference.store import Store, StoreClient
from tests.reference.timing import copy_ps, ps, step_ps

MAX_EVENTS = 200_000  # on a tight pool the engine can spin for ever


class Turn(IntEnum):
    """The order of events at one instant."""

    STEP_END = 0
    TRANSFER_END = 1
    HAND_OVER = 2
    ARRIVAL = 3
    WAKE = 4
    STEP_START = 5


class Worker:
    def __init__(self, cluster, role):
        self.cluster, self.role = cluster, role
        self.ranks = [Scheduler(cluster.deployment, role) for _ in range(role.ranks_per_worker)]
        self.steps = 0  # since it was last idle
        self.awake = False

    def wake(self):
        if not self.awake:
            self.awake = True
            self.cluster.post(self.cluster.now_ps, Turn.STEP_START, self.start_step)

    def start_step(self):
        cluster, interval = self.cluster, self.role.prefill_interval
        if self.role.engine.interval_needs_dp and len(self.ranks) == 1:
            interval = 0
        for rank in self.ranks:
            rank.schedule(cluster.now_ps, throttled=interval > 1 and self.steps % interval != 0)
            for request in rank.new_loads:
                if request.prefill_leg:
                    cluster.post(cluster.now_ps, Turn.HAND_OVER, cluster.transfer, request)
                else:
                    cluster.post(request.ready_ps, Turn.WAKE, self.wake)
        if any(rank.batch or rank.preempted or rank.tier.stores for rank in self.ranks):
            duration_ps = step_ps(self.role.costs, cluster.deployment.draft_tokens, self.ranks)
            cluster.post(cluster.now_ps + duration_ps, Turn.STEP_END, self.end_step)
        else:
            self.awake, self.steps = False, 0

    def end_step(self):
        for rank in self.ranks:
            for request in rank.end_step(self.cluster.now_ps):
                self.cluster.finish(request)
        self.awake = False
        self.steps += 1
        self.wake()


class Cluster:
    def __init__(self, deployment):
        self.deployment, self.now_ps = deployment, 0
        self.events, self.sequence = [], count()
        self.worker_of, self.routers, self.stores = {}, [], {}
        self.transfer_free_ps = {}  # for each rank
        self.front_end_free_ps = [0] * deployment.serving.workers * deployment.serving.front_end_processes
        self.unsent = iter(())
        for role in deployment.roles:
            workers = [Worker(self, role) for _ in range(role.workers)]
            ranks = {rank: worker for worker in workers for rank in worker.ranks}
            self.worker_of |= ranks
            self.routers.append(Router(deployment, role, list(ranks)))
            for rank, worker in ranks.items() if role.uses_store else ():
                owner = {"rank": rank, "worker": worker, "cluster": self}[deployment.store.scope]
                store = self.stores.setdefault(owner, Store(deployment.store))
                rank.tier = rank.cache.tier = StoreClient(rank.cache, store, self)

    def post(self, time_ps, turn, action, *arguments):
        heapq.heappush(self.events, (time_ps, turn, next(self.sequence), action, arguments))

    def run(self, requests, one_at_a_time=False):
        if one_at_a_time:
            self.unsent = iter(requests[1:])
        for request in requests[:1] if one_at_a_time else requests:
            self.send(request)
        events = count()
        while self.events and next(events) < MAX_EVENTS:
            self.now_ps, _, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)

    def send(self, request):
        costs = self.deployment.serving.costs
        start_ps = max(heapq.heappop(self.front_end_free_ps), request.sent_ps)
        end_ps = start_ps + ps(costs.front_end_token_s * request.prompt)
        heapq.heappush(self.front_end_free_ps, end_ps)
        self.post(end_ps + ps(costs.front_end_s), Turn.ARRIVAL, self.arrive, request)

    def arrive(self, request):
        if self.deployment.decode:
            request.prefill_leg = replace(request, output=1, decode_leg=request)
        self.enqueue(0, request.prefill_leg or request)

    def enqueue(self, role, request):
        self.routers[role].route(request)
        request.rank.add(request)
        self.worker_of[request.rank].wake()

    def finish(self, request):
        if request.decode_leg:
            request.decode_leg.hits, request.decode_leg.preemptions = request.hits, request.preemptions
            self.post(self.now_ps, Turn.HAND_OVER, self.enqueue, 1, request.decode_leg)
            return
        self.routers[-1].leave(request)
        if following := next(self.unsent, None):
            following.sent_ps = self.now_ps
            self.send(following)

    def transfer(self, request):
        """The decoder has its blocks. The copy queues on the links of both ranks."""
        link, ends = self.deployment.transfer, (request.prefill_leg.rank, request.rank)
        for rank in ends:
            start_ps = max(self.transfer_free_ps.get(rank, 0), self.now_ps)
            self.transfer_free_ps[rank] = start_ps + copy_ps(link, request.load_bytes)
        end_ps = max(self.transfer_free_ps[rank] for rank in ends) + ps(link.latency_s)
        self.post(end_ps, Turn.TRANSFER_END, self.end_transfer, request)

    def end_transfer(self, request):
        prefill, request.prefill_leg, request.ready_ps = request.prefill_leg, None, self.now_ps
        prefill.rank.hand_over(prefill)
        self.routers[0].leave(prefill)
        self.worker_of[prefill.rank].wake()
        self.worker_of[request.rank].wake()
