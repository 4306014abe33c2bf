"""Runs a load against a server that has no queue, and records what is sent."""

import heapq
from dataclasses import dataclass

from kvsim.spec import LoadSpec
from kvsim.workload.replay.load import build_load
from kvsim_kernels.sim.drivers import driver
from kvsim_kernels.sim.drivers.send import Send
from kvsim_kernels.sim.state import NEVER, PS_PER_S


@dataclass
class Sent:
    send: Send
    sent_ps: int
    done_ps: int
    ok: bool

    def __getattr__(self, name):
        return getattr(self.send, name)

    @property
    def sent_s(self):
        return self.sent_ps / PS_PER_S

    @property
    def done_s(self):
        return self.done_ps / PS_PER_S


@dataclass
class Played:
    load: object
    sent: list
    start_s: float
    stop_s: float

    @property
    def warmup(self):
        return [request for request in self.sent if request.warmup]

    @property
    def measured(self):
        return [request for request in self.sent if not request.warmup]

    def times(self, play):
        """When each request of a play was sent, from the play's first."""
        sent = [request for request in self.sent if request.play == play]
        return {request.source: round(request.sent_s - sent[0].sent_s, 6) for request in sent}


def play(trace, latency_s=1.0, max_context_tokens=None, **settings):
    """`latency_s` is a number, or a function of the `Send` that gives None to refuse it."""
    if trace._sessions and "concurrency" in settings:
        settings.setdefault("driver", "agentx")
    load = build_load(trace, LoadSpec(**settings), max_context_tokens)
    state = driver.DriverState(**load.members())
    sent, in_flight, now_ps = [], [], 0
    while True:
        timer_ps, done_ps = driver.driver_next_ps(state), in_flight[0][0] if in_flight else NEVER
        assert timer_ps >= now_ps
        assert len(sent) < 100_000, "the run does not end"
        now_ps = min(timer_ps, done_ps)
        start_ps, stop_ps = driver.driver_window_ps(state)
        if now_ps >= stop_ps:
            return Played(load, sent, start_ps / PS_PER_S, stop_ps / PS_PER_S)
        if done_ps <= timer_ps:
            request = sent[heapq.heappop(in_flight)[1]]
            driver.driver_complete(state, request.ticket, now_ps, request.ok)
        elif driver.driver_fire(state, now_ps):
            send = Send(**{name: getattr(state.send, name) for name in Send.dtype.names})
            took_s = latency_s(send) if callable(latency_s) else latency_s
            sent.append(Sent(send, now_ps, now_ps + round((took_s or 0) * PS_PER_S), took_s is not None))
            heapq.heappush(in_flight, (sent[-1].done_ps, len(sent) - 1))


def cache_hits(load, sends):
    """The tokens that a cache without limit holds of each request, when they come in this order."""
    known, hits = set(), []
    for send in sends:
        keys, chain = [], send.leaf
        for token in range(send.hashed_tokens - 1, 0, -64):
            while load.chain_start[chain] > token:
                chain = load.chain_parent[chain]
            keys.append((0 if token < send.shared_tokens else send.play, chain, token))
        hits.append(64 * len(known.intersection(keys)))
        known.update(keys)
    return hits
