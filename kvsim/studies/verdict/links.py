"""Which link is the bottleneck, and where the knee of a varied bandwidth lies."""

from collections.abc import Iterator, Sequence

from kvsim.simulation.metrics import LINKS
from kvsim.studies.advice import bottleneck_link, busiest_link, link_advice, link_text
from kvsim.studies.evaluate import PointResult
from kvsim.studies.gains import may_be_better
from kvsim.studies.grid import describe_varied
from kvsim.studies.loads import LoadLevel, at_loads, listed, load_of, loads_of
from kvsim.studies.verdict.words import against, by_load, least_enough
from kvsim.util.format import seconds, setting
from kvsim.util.grouping import group

_MOST_NAMED = 3


def knee(key: str, setup: Sequence[PointResult]) -> Iterator[str]:
    """Of results that differ only in their load and in `key`, a bandwidth."""

    def value(result: PointResult) -> str:
        return setting(key, result.point.varied[key])

    rising = sorted((r for r in setup if r.point.varied[key]), key=lambda r: r.point.varied[key])
    loads = {load: results for load, results in by_load(rising).items() if len(results) > 1}
    knees = {load: results.index(least_enough(results)) for load, results in loads.items()}

    def finding(load: LoadLevel) -> str:
        results, at = loads[load], knees[load]
        enough, faster = results[at], results[at + 1 :]
        if not faster:
            return f"is above {value(results[at - 1])} {{}}, and may be above the {value(enough)} that was tried last"
        where = f"between {value(results[at - 1])} and" if at else "at or below"
        gain = "may add a little" if any(may_be_better(r, enough) for r in faster) else "adds nothing"
        return f"is {where} {value(enough)} {{}}: past {value(enough)}, more {gain}"

    for text, alike in group(loads, finding).items():
        yield f"The knee of {key} {text.format(at_loads(alike))}."
        if at := knees[alike[-1]]:
            slow, enough = loads[alike[-1]][at - 1 : at + 1]
            wait_s = slow.metrics["mean_load_wait_s"]
            wait = f", and a load waits {seconds(wait_s)} on average" if wait_s else ""
            yield (
                f"{at_loads(alike[-1:]).capitalize()}, {value(slow)} gives {against(slow, enough)}. "
                f"Its busiest link is {link_text(slow.metrics)}{wait}."
            )


def bottlenecks(results: Sequence[PointResult], *, is_asked: bool, names_scenario: bool) -> Iterator[str]:
    """Each kind of link that is full somewhere. That none is goes unsaid, unless the sweep `is_asked` about links."""

    def busy(result: PointResult) -> float:
        return float(result.metrics[busiest_link(result.metrics)] or 0)

    def name(result: PointResult) -> str:
        return " ".join([result.point.name] * names_scenario + describe_varied(result.point.varied))

    full = [result for result in results if bottleneck_link(result.metrics)]
    for link, alike in group(full, lambda result: busiest_link(result.metrics)).items():
        places = [
            at_loads(loads_of(r.metrics for r in members)) + f" with {setup}" * bool(setup)
            for setup, members in group(alike, name).items()
        ]
        if len(places) > _MOST_NAMED:
            places[_MOST_NAMED - 1 :] = [f"in {len(places) - _MOST_NAMED + 1} more set-ups"]
        worst = max(alike, key=busy)
        yield (
            f"The bottleneck link is {LINKS[link]}, busy {'up to ' * (len(alike) > 1)}{busy(worst):.0%} of the time, "
            f"{listed(places)}: {link_advice(worst)}."
        )
    if is_asked and not full and results and busy(worst := max(results, key=busy)):
        yield f"No link is full. The busiest is {link_text(worst.metrics)} at {load_of(worst.metrics)}."
