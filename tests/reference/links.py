"""Links, the routes of one rank over them, and what transfers under way keep pinned."""

import math
from collections import defaultdict
from dataclasses import dataclass

from tests.reference.timing import ps


@dataclass
class Hold:
    amount: int
    end_ps: float = math.inf


def pinned(holds, now_ps):
    return sum(hold.amount for hold in holds if hold.end_ps > now_ps)


class Route:
    """`hops` gives each link's seconds for a byte on one GPU, and for a byte as stored."""

    def __init__(self, clock, hops, latency_s=0.0, setup_s=0.0):
        self.clock, self.hops = clock, {link: rates for link, rates in hops.items() if any(rates)}
        self.latency_ps, self.setup_s, self.end_ps = ps(latency_s), setup_s, 0
        self.gpu_bytes = self.stored_bytes = 0

    def add(self, gpu_bytes, stored_bytes=0):
        self.gpu_bytes += gpu_bytes
        self.stored_bytes += stored_bytes

    def ends(self, gpu_bytes, stored_bytes, earliest_ps):
        return {
            link: max(self.clock.link_free_ps[link], earliest_ps)
            + ps(self.setup_s + gpu_bytes * gpu_s + stored_bytes * stored_s)
            for link, (gpu_s, stored_s) in self.hops.items()
        }

    def send(self, gpu_bytes=0, earliest_ps=None):
        earliest_ps = self.clock.now_ps if earliest_ps is None else earliest_ps
        ends = self.ends(self.gpu_bytes + gpu_bytes, self.stored_bytes, earliest_ps)
        self.clock.link_free_ps.update(ends)
        self.gpu_bytes = self.stored_bytes = 0
        self.end_ps = max(ends.values(), default=earliest_ps)
        return self.end_ps

    def send_blocking(self):
        """How much longer the step becomes."""
        since_ps = max(self.clock.now_ps, self.end_ps)
        return self.send() - since_ps if self.gpu_bytes else 0


def free_links():
    return defaultdict(int)


def byte_s(link, writes):
    return 1 / (link.write_bytes_per_s if writes and link.write_bytes_per_s else link.bytes_per_s)


class Wiring:
    """The routes of the rank that has `number` within its role."""

    def __init__(self, clock, role, number):
        self.clock, self.role, self.gpus = clock, role, role.gpus_per_rank
        self.decodes = role is clock.deployment.decode
        self.rank, self.node = (self.decodes, number), (self.decodes, number // role.node.ranks)
        self.memory_s = 1 / role.node.memory_bytes_per_s
        self.host_in, self.host_out = map(self.to_host, (False, True))
        if link := clock.deployment.transfer:
            hops = {("nic", self.rank, not self.decodes): (byte_s(link, False), 0)}
            self.transfer = Route(clock, hops, link.latency_s)

    def to_host(self, writes):
        if not self.role.host:
            return Route(self.clock, {})
        link = self.role.host.link
        hops = {
            ("pcie", self.rank, writes): (byte_s(link, writes), 0),
            self.node: (self.gpus * self.memory_s, 0),
        }
        return Route(self.clock, hops, link.latency_s, link.setup_s * (not writes))

    def to_tier(self, tier, is_first, writes):
        disk, own_s = tier.disk, byte_s(tier.link, writes)
        own = ("nic" if tier.remote else "pcie", self.rank, writes)
        hops = {own: (0, own_s / self.gpus) if writes and tier.remote else (own_s, 0)}
        if writes and disk and not disk.staged and not is_first:
            hops = {}
        hops[self.node] = (
            (0, self.memory_s) if writes or (disk and disk.staged) else (self.gpus * self.memory_s, 0)
        )
        if disk:
            hops["disk", disk.scope == "node" and self.node, writes] = (0, byte_s(disk.link, writes))
        return Route(self.clock, hops, tier.link.latency_s + (disk.link.latency_s if disk else 0))
