"""The search for the cheapest fleet of one `Space` that serves a demand.

Every judgement comes from a run of a whole fleet behind its router. What keeps the runs few is that a rival to the
best fleet so far is run only once, at the greatest size that would cost less: if that fails, it cannot win.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from kvsim.simulation.point import Point
from kvsim.studies.planner import estimate
from kvsim.studies.planner.candidates import SPEEDUP, Candidate, Demand, Fleet, Layout
from kvsim.studies.planner.runner import Runs
from kvsim.studies.planner.search import first_holding
from kvsim.studies.planner.trials import FRESH_SEEDS, FleetTrials
from kvsim.util.errors import InputError
from kvsim.util.once import Once

_IDLE_REQUESTS = (
    0.1  # in flight on each rank. A fleet that misses its targets like this gains nothing by growing
)
_PILOT_GPUS = 512  # for a fleet of over twice as many, candidates are compared at a share of the demand
_NOTABLE_TIER_COST = 0.03  # of a fleet's
_NOTABLE_MARGIN = 1.05
_PATIENCE = 3
_NEAR_COST = 1.25
_COARSE_STRIDE, _FINE_STRIDE = 0.3, 0.04  # of a size: the first step from a guess by arithmetic, or by runs
_RATIO_STEPS = (1.5, 2.5)
# Past its edge a fleet's waits grow far faster than its load, so a miss stands for only this power of it in cost.
_MISS_POWER = 0.15

Weights = Sequence[float]
Holds = Callable[[Fleet], bool]


@dataclass(eq=False)
class FleetSearch(FleetTrials):
    layouts: list[list[Layout]] = field(default_factory=list)  # those left for each role, likeliest first
    pilot: "FleetSearch | None" = None
    explored: Fleet | None = None  # the cheapest that holds on the scenario's own seeds
    confirmed: list[Fleet] = field(default_factory=list)
    _guesses: dict[tuple[int, Layout], float] = field(default_factory=dict)  # of workers, by role and layout
    _affordable: Once[Fleet | None] = field(default_factory=Once)

    def at(self, demand: Demand, fresh_seeds: int = FRESH_SEEDS) -> "FleetSearch":
        """The same candidates under another demand. Its runs count as this search's."""
        parts = self.space, demand, self.targets, self.prices, self.evaluator, self.runner, fresh_seeds
        share = demand.amount / self.demand.amount
        guesses = {key: workers * share for key, workers in self._guesses.items()}
        return FleetSearch(
            *parts,
            job_keys=self.job_keys,
            layouts=self.layouts,
            _guesses=guesses,
            _deployed=self._deployed,
            _fresh_jobs=self._fresh_jobs,
            _affordable=self._affordable,
        )

    def anew(self, runner: Runs) -> "FleetSearch":
        """As it was after its `survey`. What it does leaves this one as it is."""
        return replace(self.at(self.demand), runner=runner, job_keys=set())

    def find(self) -> None:
        """After `survey`: fills `explored`, and `confirmed` with the size of it which holds on fresh seeds."""
        if not all(self.layouts):
            return
        guess = self._guess(self._first_candidate())
        is_scalable = all(role.workers is None for role in self.space.roles) and not self._has_totals
        is_scalable &= self.demand.key != SPEEDUP  # which would stretch the pauses too
        if is_scalable and guess.gpus > 2 * _PILOT_GPUS:
            self.pilot = self.at(self.demand.scaled(_PILOT_GPUS / guess.gpus))
            found = self.pilot._explore()
            self.explored = found and self._size(self._scaled_up(found), self.holds, _FINE_STRIDE)
        else:
            self.explored = self._explore()
        if self.explored:
            self._confirm(self.explored)

    def confirm_rivals(self, count: int) -> None:
        """Size the most promising other candidates, with the same margin."""
        assert self.explored
        if self.confirmed and not self.pilot:
            # In a small fleet one more worker can cost more than another candidate would.
            if self.cost(self.confirmed[0]) > _NOTABLE_MARGIN * self.cost(self.explored):
                holding = sorted(
                    (each for each, trial in self.probes if not trial and self.holds(each)), key=self.cost
                )
                self._keep(self._descend(next(filter(self.is_confirmed, holding)), self.is_confirmed))
        for fleet in self._rivals(max(count + 1 - len(self.confirmed), 0)):
            start = self._scaled_up(fleet)
            if self.confirmed:
                budget = _NEAR_COST * self.cost(self.confirmed[0])
                near = self.affordable(fleet.candidate, fleet.role_gpus, budget)
                if self.confirmed[1:] and not (near and self.holds(near)):
                    continue  # one runner-up is worth its runs at any cost, and a second only if it is near
                start = near or start
            if sized := self._size(start, self.holds, _FINE_STRIDE):
                self._confirm(sized)
        if self.confirmed:  # the workers that were added for a margin may have made some of a tier needless
            best = self.confirmed[0]
            self._keep(self._challenge(best, dict.fromkeys(self._other_tiers(best)), self.is_confirmed))

    # Other sizes of a fleet.

    def grown(self, fleet: Fleet, holds: Holds, stride: float = _FINE_STRIDE / 2) -> Fleet | None:
        """The least size from this one up that holds."""
        ladder, at = self._ladder_through(fleet)
        return self._first(
            fleet.candidate, ladder, range(at, len(ladder)), at, 1 + int(at * stride), holds, _PATIENCE
        )

    def resized(self, fleet: Fleet, factor: float) -> Fleet:
        counts = zip(fleet.workers, self.space.roles, strict=True)
        return replace(fleet, workers=tuple(role.workers or max(round(n * factor), 1) for n, role in counts))

    def affordable(self, candidate: Candidate, weights: Weights, budget: float) -> Fleet | None:
        """The largest fleet of a candidate that may cost less than `budget`."""
        key = self.demand, candidate, *weights, budget
        return self._affordable.get(key, lambda: self._largest_within(candidate, weights, budget))

    def _largest_within(self, candidate: Candidate, weights: Weights, budget: float) -> Fleet | None:
        ladder = self.space.ladder(candidate, weights)

        def last_within(gpus: float) -> int:
            return max(bisect_right(ladder, gpus, key=lambda each: Fleet(candidate, each).gpus) - 1, 0)

        def cost(at: int) -> float:
            return self.least_cost(Fleet(candidate, ladder[at]))

        at = last_within(budget / self._gpu_price if self._gpu_price else math.inf)
        if cost(at) == math.inf:
            return None
        at = last_within(budget * Fleet(candidate, ladder[at]).gpus / (cost(at) or 1))
        while at + 1 < len(ladder) and cost(at + 1) < budget:
            at += 1
        while at >= 0 and cost(at) >= budget:
            at -= 1
        return Fleet(candidate, ladder[at]) if at >= 0 else None

    def least_confirmed(self, fleet: Fleet) -> Fleet | None:
        """From a guess at the size."""
        sized = self._size(fleet, self.holds, _FINE_STRIDE)
        return sized and self._with_margin(sized)

    # Arithmetic.

    def survey(self) -> None:
        """Keeps the layouts that deploy and that arithmetic does not rule out, and notes why the rest are skipped."""
        space, traffic = self.space, None
        errors: list[InputError] = []
        for index, role in enumerate(space.roles):
            ranks: dict[Layout, tuple[bool, int, int]] = {}
            for layout in role.layouts:
                if ranks and "tp" in role.open_keys and layout.tp > space.scenario.gpu.scale_up_gpus:
                    continue  # TP over the network is a last resort
                point, label = (
                    self._trial_point(index, layout),
                    f"{role.name} " * (len(space.roles) > 1) + str(layout),
                )
                if isinstance(point, InputError):
                    errors.append(point)
                    space.skipped[label] = point.reason
                    continue
                traffic = traffic or estimate.traffic_of(point, self.targets)
                deployment = point.deployed.deployment
                if reason := estimate.ruled_out(deployment, index, traffic, self.targets):
                    space.skipped[label] = reason
                    continue
                workers = estimate.workers_needed(point.deployed, index, traffic, self.targets)
                self._guesses[index, layout] = workers
                is_slow = index == 0 and estimate.slowness(deployment, traffic, self.targets) > 0.5
                ranks[layout] = is_slow, math.ceil(workers) * layout.gpus, -layout.tp
            self.layouts.append(sorted(ranks, key=ranks.__getitem__))
        if traffic is None:
            raise errors[-1]

    def _trial_point(self, index: int, layout: Layout) -> Point | InputError:
        """With a layout for any other role that does not itself stand in the way."""
        roles = self.space.roles
        other = roles[index - 1]
        workers = tuple(role.workers or 1 for role in roles)
        for partner in sorted(other.layouts, key=lambda each: (each != layout, -each.gpus)):
            candidate = self._generous((partner,) * len(roles)).with_layout(index, layout)
            point = self.point(Fleet(candidate, workers))
            is_partners = isinstance(point, InputError) and (point.key or "").startswith(f"{other.name}.")
            if len(roles) == 1 or not is_partners:
                break
        return point

    def _generous(self, layouts: tuple[Layout, ...]) -> Candidate:
        return Candidate(layouts, 0, len(self.space.drams) - 1, len(self.space.disks) - 1)

    def _first_candidate(self) -> Candidate:
        return self._generous(tuple(layouts[0] for layouts in self.layouts))

    def _guess(self, candidate: Candidate) -> Fleet:
        counts = (self._guesses[pair] for pair in enumerate(candidate.layouts))
        pairs = zip(self.space.roles, counts, strict=True)
        return Fleet(candidate, tuple(role.workers or max(math.ceil(count), 1) for role, count in pairs))

    @property
    def _has_totals(self) -> bool:
        """Whether a tier's size is that of the whole fleet, and so would not shrink with the demand."""
        changes = (*self.space.drams[-1], *self.space.disks[-1])
        return any(key.endswith(".size") and value for key, value in changes)

    # The search.

    def _explore(self) -> Fleet | None:
        """The cheapest fleet that holds on the scenario's own seeds."""
        gpus = 0
        for candidate in self._starts():
            guess = self._guess(candidate)
            # What one candidate has missed with, the next is given at once: one run then shows if it is futile too.
            if found := self._size(self.resized(guess, max(gpus / guess.gpus, 1)), self.holds):
                return self._descend(found, self.holds)
            gpus = max(fleet.gpus for fleet, _ in self.probes)
        return None

    def _starts(self) -> Iterator[Candidate]:
        first = self._first_candidate()
        by_speed = [sorted(layouts, key=lambda each: (-each.tp, each.gpus)) for layouts in self.layouts]
        fastest = self._generous(tuple(layouts[0] for layouts in by_speed))
        others = [fastest.with_layout(at, each) for at, layouts in enumerate(by_speed) for each in layouts]
        routed = [replace(fastest, router=router) for router in range(len(self.space.routers))]
        # A tier on a slow link can do harm.
        return iter(dict.fromkeys([first, *others, *routed, replace(fastest, dram=0, disk=0)]))

    def _descend(self, best: Fleet, holds: Holds) -> Fleet:
        """Changes one thing at a time, for as long as that gives a cheaper fleet."""
        axes = (self._other_layouts, self._other_routers, self._other_ratios, self._other_tiers)
        settled, turn = 0, 0
        while settled < len(axes):
            rivals = dict.fromkeys(axes[turn % len(axes)](best))
            found = self._challenge(best, rivals, holds)
            settled, turn, best = 1 + settled * (found == best), turn + 1, found
        return best

    def _challenge(self, best: Fleet, rivals: Iterable[tuple[Candidate, Weights]], holds: Holds) -> Fleet:
        def entry(rival: tuple[Candidate, Weights]) -> Fleet | None:
            fleet = self.affordable(*rival, self.cost(best))
            return None if fleet is None or self._is_outdone(fleet) else fleet

        entries = {rival: fleet for rival in rivals if (fleet := entry(rival))}
        self.start((fleet, 0) for fleet in entries.values())
        for rival in sorted(entries, key=lambda rival: self.shortfall(entries[rival])):
            if (fleet := entry(rival)) and holds(fleet):
                best = min(best, self._shrunk(fleet, holds), key=self.cost)
        return best

    def _is_outdone(self, fleet: Fleet) -> bool:
        """Whether its candidate has already failed with as many workers."""
        return any(
            other.candidate == fleet.candidate
            and all(map(int.__ge__, other.workers, fleet.workers))
            and not self.holds(other)
            for other, trial in list(self.probes)
            if not trial
        )

    def _other_layouts(self, best: Fleet) -> Iterator[tuple[Candidate, Weights]]:
        own = best.candidate
        has_dear_tiers = self.cost(best) > (1 + _NOTABLE_TIER_COST) * best.gpus * self._gpu_price
        # Another layout may need the tiers that this one does without, or do without those that this one needs.
        bases = [own, replace(self._generous(own.layouts), router=own.router)]
        for base in bases + [replace(own, dram=0, disk=0)] * has_dear_tiers:
            for role, layouts in enumerate(self.layouts):
                for layout in layouts:
                    if layout != own.layouts[role]:
                        yield base.with_layout(role, layout), best.role_gpus

    def _other_routers(self, best: Fleet) -> Iterator[tuple[Candidate, Weights]]:
        for router in range(len(self.space.routers)):
            if router != best.candidate.router:
                yield replace(best.candidate, router=router), best.role_gpus

    def _other_ratios(self, best: Fleet) -> Iterator[tuple[Candidate, Weights]]:
        if self._free_roles[1:]:
            prefill, decode = best.role_gpus
            for step in _RATIO_STEPS:
                yield best.candidate, (prefill * step, decode)
                yield best.candidate, (prefill, decode * step)

    def _other_tiers(self, best: Fleet) -> Iterator[tuple[Candidate, Weights]]:
        own, drams, disks = best.candidate, range(len(self.space.drams)), range(len(self.space.disks))
        sizes = [(dram, own.disk) for dram in drams] + [(own.dram, disk) for disk in disks]
        # Trades of one for the other.
        sizes += [(dram, disks[-1]) for dram in drams[: own.dram]] + [(dram, 0) for dram in drams[own.dram :]]
        for dram, disk in [*sizes, (0, 0)]:
            if (dram, disk) != (own.dram, own.disk):
                yield replace(own, dram=dram, disk=disk), best.role_gpus

    @property
    def _free_roles(self) -> list[int]:
        return [at for at, role in enumerate(self.space.roles) if role.workers is None]

    def _ladder_through(self, fleet: Fleet) -> tuple[Sequence[tuple[int, ...]], int]:
        """The sizes with its ratio of roles, and its own place among them, or else the nearest."""
        ladder = self.space.ladder(fleet.candidate, fleet.role_gpus)
        return ladder, max(bisect_right(ladder, sum(fleet.workers), key=sum) - 1, 0)

    def _first(
        self,
        candidate: Candidate,
        ladder: Sequence[tuple[int, ...]],
        rungs: range,
        start: int,
        stride: int,
        holds: Holds,
        patience: int = 0,
    ) -> Fleet | None:
        def fleet(at: int) -> Fleet:
            return Fleet(candidate, ladder[at])

        found = first_holding(
            lambda at: holds(fleet(at)), rungs, start, stride, lambda at: self._is_futile(fleet(at)), patience
        )
        return None if found is None else fleet(found)

    def _is_futile(self, fleet: Fleet) -> bool:
        if isinstance(probe := self.probe(fleet), InputError):
            return True
        metrics = probe.metrics
        if not metrics["valid"]:
            return bool(metrics["rejected"])
        in_flight = (metrics["requests_per_s"] or 0) * metrics["mean_latency_s"]
        roles = probe.point.deployed.deployment.roles
        return bool(in_flight < _IDLE_REQUESTS * min(roles[at].ranks for at in self._free_roles))

    def _size(self, guess: Fleet, holds: Holds, stride: float = _COARSE_STRIDE) -> Fleet | None:
        ladder, at = self._ladder_through(guess)
        found = self._first(guess.candidate, ladder, range(len(ladder)), at, 1 + int(at * stride), holds)
        return found and self._trimmed(found, holds)

    def _shrunk(self, fleet: Fleet, holds: Holds) -> Fleet:
        """The least size that holds, given that this one does."""
        ladder, at = self._ladder_through(fleet)
        found = self._first(fleet.candidate, ladder, range(at + 1), at, 1 + int(at * _FINE_STRIDE), holds)
        return self._trimmed(found or fleet, holds)

    def _trimmed(self, fleet: Fleet, holds: Holds) -> Fleet:
        """Under P/D one role can have workers to spare while the other has none."""
        for role in self._free_roles * (len(self._free_roles) > 1):
            own = fleet.workers
            ladder = [(*own[:role], count + 1, *own[role + 1 :]) for count in range(own[role])]
            top = len(ladder) - 1
            fleet = (
                self._first(fleet.candidate, ladder, range(top + 1), top, 1 + int(top * _FINE_STRIDE), holds)
                or fleet
            )
        return fleet

    def _with_margin(self, fleet: Fleet) -> Fleet | None:
        found = self.grown(fleet, self.is_confirmed)
        return found if found in (None, fleet) else self._trimmed(found, self.is_confirmed)

    def _confirm(self, fleet: Fleet) -> None:
        found = self._with_margin(fleet)
        own = fleet.candidate
        if found != fleet:
            # More of a tier is mostly a cheaper margin than more workers.
            larger = [replace(own, dram=dram) for dram in range(own.dram + 1, len(self.space.drams))]
            larger += [replace(own, disk=disk) for disk in range(own.disk + 1, len(self.space.disks))]
            tiered = sorted((replace(fleet, candidate=each) for each in larger), key=self.least_cost)
            budget = self.cost(found) if found else math.inf
            cheaper = (each for each in tiered if self.least_cost(each) < budget and self.cost(each) < budget)
            found = next(filter(self.is_confirmed, cheaper), found)
        if found:
            self._keep(found)

    def _keep(self, fleet: Fleet) -> None:
        """`confirmed` has the cheapest first, and one fleet of each design."""
        ranked = sorted([*self.confirmed, fleet], key=self.cost)
        self.confirmed = sorted({_design(each): each for each in reversed(ranked)}.values(), key=self.cost)

    def _scaled_up(self, fleet: Fleet) -> Fleet:
        return self.resized(fleet, self.demand.amount / self.pilot.demand.amount) if self.pilot else fleet

    def _rivals(self, count: int) -> list[Fleet]:
        """The most promising of other designs. Another layout says more than another router, so it comes first."""
        scout = self.pilot or self

        def promise(fleet: Fleet) -> float:
            return float(scout.cost(fleet) * max(scout.shortfall(fleet), 1) ** _MISS_POWER)

        assert self.explored
        tried = [fleet for fleet, trial in list(scout.probes) if not trial and promise(fleet) < math.inf]
        # A layout that no cheaper fleet exists of has had no run.
        own = self.explored.candidate
        untried = [
            scout._guess(own.with_layout(role, layout))
            for role, layouts in enumerate(self.layouts)
            for layout in layouts
        ]
        ranked = [*sorted(tried, key=promise), *sorted(untried, key=scout.least_cost)]
        taken = [self.explored, *self.confirmed]
        known = len(taken)
        for identity in (lambda fleet: fleet.candidate.layouts, _design):
            for fleet in ranked:
                if len(taken) < known + count and identity(fleet) not in map(identity, taken):
                    taken.append(fleet)
        return taken[known:]


def _design(fleet: Fleet) -> tuple[object, ...]:
    """Fleets that differ only in size or in their tiers count as one. A lone rank has no router."""
    is_routed = fleet.workers[0] * fleet.candidate.layouts[0].dp > 1
    return fleet.candidate.layouts, fleet.candidate.router * is_routed
