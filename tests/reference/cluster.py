"""The clock, the front end, and the workers whose ranks step together."""

import heapq
from dataclasses import replace
from enum import IntEnum
from itertools import count

from tests.reference.governed import govern, has_policies, store_class
from tests.reference.links import Wiring, free_links
from tests.reference.policy import World
from tests.reference.router import Router
from tests.reference.scheduler import Scheduler
from tests.reference.store import Connector
from tests.reference.timing import StepClock, ps

MAX_EVENTS = 200_000  # on a tight pool the engine can spin for ever


class Turn(IntEnum):
    """The order of events at one instant."""

    STEP_END = 0
    TRANSFER_END = 1
    HAND_OVER = 2
    READ_END = 3
    ARRIVAL = 4
    WAKE = 5
    STEP_START = 6


class Worker:
    def __init__(self, cluster, role, number):
        self.cluster, self.role = cluster, role
        numbers = range(number * role.ranks_per_worker, (number + 1) * role.ranks_per_worker)
        self.ranks = [Scheduler(cluster.deployment, role, Wiring(cluster, role, each)) for each in numbers]
        self.clock = StepClock(role.costs, cluster.deployment.draft_tokens)
        self.steps = 0  # since it was last idle
        self.awake = self.busy = False
        self.plans_ahead = (
            role.plans_ahead and cluster.deployment.decode and role is cluster.deployment.serving
        )
        self.inbox = []

    def add(self, request):
        """A step that was planned ahead cannot take it."""
        if self.plans_ahead and (self.busy or self.inbox):
            self.inbox.append(request)
        else:
            request.rank.add(request)
        self.wake()

    def wake(self):
        if not self.awake:
            self.awake = True
            self.cluster.post(self.cluster.now_ps, Turn.STEP_START, self.start_step)

    def start_step(self):
        cluster, interval = self.cluster, self.role.prefill_interval
        if self.role.engine.interval_needs_dp and len(self.ranks) == 1:
            interval = 0
        for rank in self.ranks:
            if rank.cache.governor:
                rank.cache.governor.review()
        for rank in self.ranks:
            rank.schedule(cluster.now_ps, throttled=interval > 1 and self.steps % interval != 0)
            for request in rank.new_loads:
                if request.prefill_phase:
                    cluster.post(cluster.now_ps, Turn.HAND_OVER, cluster.transfer, request)
                else:
                    cluster.post(request.ready_ps, Turn.WAKE, self.wake)
        if any(rank.batch or rank.preempted or rank.tier.has_due_stores() for rank in self.ranks):
            duration_ps = self.clock.step_ps(cluster.now_ps, self.ranks)
            cluster.post(cluster.now_ps + duration_ps, Turn.STEP_END, self.end_step)
            self.busy = True
        else:
            self.awake, self.steps = False, 0
        for rank in self.ranks:
            cluster.routers[self.role is cluster.deployment.decode].hear(rank)
        while self.inbox:
            request = self.inbox.pop(0)
            request.rank.add(request)
            self.wake()

    def end_step(self):
        for rank in self.ranks:
            for request in rank.end_step(self.cluster.now_ps):
                self.cluster.finish(request)
        self.awake = self.busy = False
        self.steps += 1
        self.wake()


class Cluster:
    def __init__(self, deployment):
        self.deployment, self.now_ps = deployment, 0
        self.events, self.sequence = [], count()
        self.worker_of, self.routers, self.stores = {}, [], {}
        self.link_free_ps = free_links()
        self.front_ends = [[0] * role.workers * role.front_end_processes for role in deployment.roles]
        self.unsent = iter(())
        for role in deployment.roles:
            workers = [Worker(self, role, number) for number in range(role.workers)]
            ranks = {rank: worker for worker in workers for rank in worker.ranks}
            self.worker_of |= ranks
            self.routers.append(Router(deployment, role, list(ranks)))
            chains = [
                [self.store_of(tier, rank, worker, workers.index(worker)) for tier in deployment.tiers]
                for rank, worker in (ranks.items() if role.uses_store else ())
            ]
            for rank, stores in zip(ranks, chains, strict=False):
                private = [
                    store
                    for at, store in enumerate(stores)
                    if not chains[1:] or chains[0][at] is not chains[1][at]
                ]
                rank.tier = rank.cache.tier = Connector(rank.cache, stores, private, rank.wiring)

    def store_of(self, tier, rank, worker, worker_number):
        node = (
            rank.wiring.node if tier.disk else (rank.wiring.decodes, worker_number // tier.workers_per_node)
        )
        owner = {"rank": rank, "worker": worker, "node": node, "cluster": self}[tier.scope]
        return self.stores.setdefault(
            (id(tier), owner), store_class(tier)(tier, worker.role.groups[0].span_tokens)
        )

    def wake_at(self, time_ps, tier):
        worker = next(worker for rank, worker in self.worker_of.items() if rank.tier is tier)
        self.post(time_ps, Turn.WAKE, worker.wake)

    def post(self, time_ps, turn, action, *arguments):
        heapq.heappush(self.events, (time_ps, turn, next(self.sequence), action, arguments))

    def run(self, requests, one_at_a_time=False):
        world = World(self, requests, one_at_a_time)
        for rank in self.worker_of if has_policies(self.deployment) else ():
            govern(world, rank)
        if one_at_a_time:
            self.unsent = iter(requests[1:])
        for request in requests[:1] if one_at_a_time else requests:
            self.send(request)
        events = count()
        while self.events and next(events) < MAX_EVENTS:
            self.now_ps, _, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)

    def tokenized_ps(self, role, request, now_ps):
        """When the role's first free process is done with the prompt."""
        service_ps = ps(self.deployment.roles[role].costs.front_end_token_s * request.prompt)
        end_ps = max(heapq.heappop(self.front_ends[role]), now_ps) + service_ps
        heapq.heappush(self.front_ends[role], end_ps)
        return end_ps

    def send(self, request):
        delay_ps = ps(self.deployment.serving.costs.front_end_s)
        self.post(
            self.tokenized_ps(0, request, request.sent_ps) + delay_ps, Turn.ARRIVAL, self.arrive, request
        )

    def forward(self, request):
        self.post(self.tokenized_ps(1, request, self.now_ps), Turn.HAND_OVER, self.enqueue, 1, request)

    def arrive(self, request):
        if self.deployment.decode:
            request.prefill_phase = replace(request, output=1, decode_phase=request)
        self.enqueue(0, request.prefill_phase or request)

    def enqueue(self, role, request):
        self.routers[role].route(request, self.now_ps)
        self.worker_of[request.rank].add(request)

    def finish(self, request):
        if request.decode_phase:
            request.decode_phase.hits, request.decode_phase.preemptions = request.hits, request.preemptions
            self.post(self.now_ps, Turn.HAND_OVER, self.forward, request.decode_phase)
            return
        self.routers[-1].leave(request, self.now_ps)
        if following := next(self.unsent, None):
            following.sent_ps = self.now_ps
            self.send(following)

    def transfer(self, request):
        """The decoder has its blocks. The copy queues on the links of both ranks."""
        size_bytes = request.load_bytes * self.deployment.decode.gpus_per_rank
        ends = (request.prefill_phase.rank.wiring, request.rank.wiring)
        end_ps = (
            max(each.transfer.send(size_bytes / each.gpus) for each in ends) + ends[1].transfer.latency_ps
        )
        self.post(end_ps, Turn.TRANSFER_END, self.end_transfer, request)

    def end_transfer(self, request):
        prefill, request.prefill_phase, request.ready_ps = request.prefill_phase, None, self.now_ps
        prefill.rank.hand_over(prefill)
        self.routers[0].leave(prefill, self.now_ps)
        self.worker_of[prefill.rank].wake()
        self.worker_of[request.rank].wake()
