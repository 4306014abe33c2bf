"""The routers whose choice follows from the state of the ranks alone."""

from tests.reference.attention import FullTable


class Router:
    def __init__(self, deployment, role, ranks):
        self.settings, self.ranks = role.router, ranks
        self.prefills = role is deployment.serving
        self.decodes = role is deployment.roles[-1]
        self.turn = 0
        self.active = {rank: {} for rank in ranks}  # each request, with the prefill that was booked for it

    def overlap(self, rank, request):
        """Tokens of attention KV on the GPU, and in a private tier at three quarters of the worth."""
        table = FullTable(rank.cache, 0, request)
        tiers = [(rank.cache.pool, self.settings.overlap_credit)]
        tiers += [(rank.tier.pool, 0.75)] * rank.tier.private
        end = worth = 0
        for pool, credit in tiers:
            while end + table.span < request.prompt and pool.find(table.key(end + table.span)):
                end += table.span
                worth += credit * table.span
        return worth

    def cost(self, rank, request):
        active = self.active[rank]
        tokens = sum(other.prompt for other in active)
        if self.settings.policy != "kv-cost":
            return {"least-loaded": len(active), "least-tokens": tokens}[self.settings.policy]
        queued = sum(booked for other, booked in active.items() if other.first_token_ps is None)
        prefill = max(0, queued + request.prompt - self.overlap(rank, request))
        return tokens * self.decodes + self.settings.prefill_load_scale * prefill * self.prefills

    def choose(self, request):
        self.turn += 1
        if self.settings.policy == "round-robin" or len(self.ranks) == 1:
            return self.ranks[(self.turn - 1) % len(self.ranks)]
        first = self.turn % len(self.ranks)  # ties go round
        return min(self.ranks[first:] + self.ranks[:first], key=lambda rank: self.cost(rank, request))

    def route(self, request):
        request.rank = self.choose(request)
        self.active[request.rank][request] = max(0, request.prompt - int(self.overlap(request.rank, request)))

    def leave(self, request):
        del self.active[request.rank][request]
