"""The routers whose choice follows from the state of the ranks alone."""

import math
from collections import Counter

from tests.reference.attention import FullTable
from tests.reference.timing import ps


def in_turn(choices, turn):
    """Ties go round."""
    return choices[turn % len(choices) :] + choices[: turn % len(choices)]


class Router:
    def __init__(self, deployment, role, ranks):
        self.settings, self.lookahead = role.router, role.engine.lookahead_tokens
        self.rank_policy = role.engine.rank_policy
        size = 1 if self.settings.dp_aware else role.ranks_per_worker
        self.targets = [tuple(ranks[at : at + size]) for at in range(0, len(ranks), size)]
        self.prefills = role is deployment.serving
        self.decodes = role is deployment.roles[-1]
        self.turn, self.dealt = 0, Counter()
        self.active = {rank: {} for rank in ranks}  # each request, with the prefill that was booked for it
        self.reports = dict.fromkeys(ranks, (0, 0.0))  # the batch size and the KV use
        self.bindings = {}  # for each conversation: its target, and when the affinity's time began

    def hear(self, rank):
        requests = len(rank.running) + len(rank.waiting_for_kv)
        if requests != self.reports[rank][0] or not all(request.counts_as_decode for request in rank.batch):
            self.reports[rank] = (requests, 1 - rank.cache.pool.free / rank.cache.pool.size)

    def overlap(self, rank, request):
        """Tokens of attention KV on the GPU and in a private tier, each at its worth."""
        table = FullTable(rank.cache, 0, request)

        def run_end(pool, end):
            while end + table.span < request.prompt and pool.find(table.key(end + table.span)):
                end += table.span
            return end

        gpu = run_end(rank.cache.pool, 0)
        host = max(
            (run_end(rank.tier.seen_by(request, pool), gpu) for pool in rank.tier.private_pools), default=gpu
        )
        return self.settings.overlap_credit * gpu + self.settings.host_credit * (host - gpu)

    def held(self, requests):
        """The tokens of these prompts. Where a rank prefills too, those that they share count once."""
        if not self.prefills:
            return sum(request.prompt for request in requests)
        return len(
            {
                (end, request.prefix(end + self.lookahead))
                for request in requests
                for end in range(1, request.prompt + 1)
            }
        )

    def kv_cost(self, target, request):
        booked = [pair for rank in target for pair in self.active[rank].items()]
        queued = sum(tokens for other, tokens in booked if other.first_token_ps is None)
        prefill = max(0, queued + request.prompt - max(self.overlap(rank, request) for rank in target))
        held = {rank: self.held(self.active[rank]) for rank in target}
        added = min(self.held([*self.active[rank], request]) - held[rank] for rank in target)
        decode = sum(held.values()) + added
        return decode * self.decodes + self.settings.prefill_load_scale * prefill * self.prefills

    def balancer_score(self, rank):
        queued = len(rank.waiting) + len(rank.waiting_for_kv)
        return len(self.active[rank]) + queued * 6 * max(0, self.reports[rank][1] - 0.5)

    def cost(self, policy, target, request):
        if policy == "kv-cost":
            return self.kv_cost(target, request)
        if policy == "vllm-internal":
            return sum(map(self.balancer_score, target))
        prompts = [other.prompt for rank in target for other in self.active[rank]]
        return {"least-loaded": len, "least-tokens": sum}[policy](prompts)

    def choose(self, request):
        self.turn += 1
        if self.settings.policy == "round-robin" or len(self.targets) == 1:
            return self.targets[(self.turn - 1) % len(self.targets)]
        targets = in_turn(self.targets, self.turn)
        return min(targets, key=lambda target: self.cost(self.settings.policy, target, request))

    def route(self, request, now_ps):
        target, since_ps = self.bindings.get(request.conversation, (None, -math.inf))
        if not self.settings.affinity_s or now_ps - since_ps > ps(self.settings.affinity_s):
            target = self.choose(request)
        self.bindings[request.conversation] = (
            target,
            now_ps if self.settings.affinity_from == "send" else math.inf,
        )
        self.dealt[target] += 1
        ranks = in_turn(target, self.dealt[target])
        request.rank = min(ranks, key=lambda rank: self.cost(self.rank_policy, (rank,), request))
        self.active[request.rank][request] = max(0, request.prompt - int(self.overlap(request.rank, request)))

    def leave(self, request, now_ps):
        del self.active[request.rank][request]
        if self.settings.affinity_from == "end":
            self.bindings[request.conversation] = (self.bindings[request.conversation][0], now_ps)
