"""What a fleet search found, in plain words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvsim.simulation.point import Point
from kvsim.studies.describe import hardware_text, layout_text, router_text, tiers_text
from kvsim.studies.evaluate import PointResult
from kvsim.studies.planner.trials import FRESH_SEEDS
from kvsim.studies.prices import unit_price
from kvsim.studies.verdict.costs import disk_wear
from kvsim.util.format import counted, dollars, times

if TYPE_CHECKING:
    from kvsim.studies.planner.fleet_plan import Answer, DemandRecord

_CLEAR_RATIO = 1.05  # about what one seed more or less moves a fleet's size by


def verdict(record: "DemandRecord") -> list[str]:
    """Paragraphs: the answer, what limits it and what growth takes, the runners-up, and what was not tried."""
    winner, *others = record.answers
    paragraphs = [_answer(winner, record), _outlook(winner)] if winner.result else []
    paragraphs += [(text for each in others if each.result for text in _runner_up(each, winner, record))]
    paragraphs += [_no_answer(each) for each in record.answers if not each.result]
    paragraphs += [_untried(record)]
    return [text for sentences in paragraphs if (text := " ".join(sentences))]


def _name(answer: "Answer", record: "DemandRecord") -> str:
    assert answer.result
    setup = record.label(answer.search.space)
    return layout_text(answer.result.point) + f" ({setup})" * bool(setup)


def _fitted(point: Point) -> str:
    router, tiers = router_text(point), tiers_text(point)
    return f" behind the {router} router" * bool(router) + f", with {tiers}" * bool(tiers)


def _sized(answer: "Answer", result: PointResult) -> str:
    point, hourly = result.point, answer.search.prices.hourly(result)
    cost = "" if hourly is None else f", {dollars(hourly)} an hour"
    return f"{layout_text(point)} ({counted(point.deployed.deployment.gpus, 'GPU')}{cost})"


def _answer(answer: "Answer", record: "DemandRecord") -> Iterator[str]:
    assert answer.result
    search, point = answer.search, answer.result.point
    yield f"For {search.demand}, plan on {hardware_text(point)}: {_name(answer, record)}{_fitted(point)}."
    costs = search.prices.costs(answer.result)
    if costs["dollars_per_hour"] is not None:
        session = costs["dollars_per_session_hour"]
        units = [] if session is None else [f"{unit_price(session)} for each session-hour"]
        units += [f"{unit_price(costs['dollars_per_thousand_requests'])} for a thousand requests"]
        yield f"That costs {dollars(costs['dollars_per_hour'])} an hour: {', or '.join(units)}."
    yield from disk_wear([answer.result])
    if answer.has_margin and answer.fleet and not search.varies_by_seed(answer.fleet):
        yield "The whole fleet was simulated. Seeds change nothing here, so it has no margin for other traffic."
    elif answer.has_margin:
        yield f"The whole fleet was simulated, and also meets the targets on {FRESH_SEEDS} further random seeds."
    else:
        yield "It has no margin: it meets the targets on the scenario's seed, but no fleet does so reliably on others."
    if answer.safe and answer.safe.point is point:
        yield "It does so too if steps are slower and pools smaller than modelled, as far as the ranges allow."
    elif answer.safe:
        yield f"To allow for slower steps and smaller pools than modelled, take {_sized(answer, answer.safe)}."
    elif search.evaluator.ensemble:
        yield "If steps are slower and pools smaller than modelled, no size of it meets the targets."


def _outlook(answer: "Answer") -> Iterator[str]:
    if answer.limit is None:
        yield "No smaller fleet of this layout was open to the search."
    elif answer.limit.bottleneck:
        yield f"The limit is {answer.limit.short_of}: {answer.limit}."
    twice = answer.search.demand.scaled(2)
    if answer.doubled:
        yield f"Twice the traffic, {twice}, takes {_sized(answer, answer.doubled)}."
    else:
        yield f"No size of it that was open to the search serves twice the traffic, {twice}."


def _runner_up(answer: "Answer", winner: "Answer", record: "DemandRecord") -> Iterator[str]:
    assert answer.result
    assert winner.result
    point = answer.result.point
    router = router_text(point)
    name = _name(answer, record) + f" behind {router}" * (
        router not in ("", router_text(winner.result.point))
    )
    ratio = answer.cost / winner.cost if winner.cost else 1.0
    if not answer.has_margin:
        yield f"{name} meets the targets only with no margin."
    elif ratio < _CLEAR_RATIO:
        yield f"{name} costs {'the same' if ratio < 1.005 else f'{times(ratio)} as much'}, which is too close to call."
    elif answer.lacks and answer.lacks.bottleneck:
        lacking = f"at the answer's cost it lacks {answer.lacks.short_of}"
        yield f"{name} costs {times(ratio)} as much: {lacking}, and {answer.lacks.reason}."
    else:
        yield f"{name} costs {times(ratio)} as much."


def _no_answer(answer: "Answer") -> Iterator[str]:
    search = answer.search
    if answer.error:
        yield f"{search.space.setup} cannot run."
        return
    yield f"No fleet of {search.space.setup} meets the targets for {search.demand}."
    if answer.limit is None:
        yield "Each layout is ruled out before any run."
        return
    yield f"The closest miss: {answer.limit}."
    if answer.limit.bottleneck:
        yield f"The limit is {answer.limit.short_of}."


def _untried(record: "DemandRecord") -> Iterator[str]:
    spaces = [search.space for search in record.searches]
    if all(space.scenario.host.backend == "none" for space in spaces):
        yield "No DRAM tier was tried: to search its size, set host.backend."
    if all(len(space.roles) == 1 and space.roles[0].workers is None for space in spaces):
        yield "Separate prefill and decode workers were not tried: add --pd."
