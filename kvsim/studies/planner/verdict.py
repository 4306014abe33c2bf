"""What a plan found, in plain words: the advice for each set-up, and which is the cheapest."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kvsim.simulation.uncertainty import may_collapse
from kvsim.studies.grid import tier_name
from kvsim.studies.loads import load_of
from kvsim.studies.planner.setup_search import Answer, SearchRecord
from kvsim.studies.prices import unit_price
from kvsim.studies.verdict.costs import disk_wear
from kvsim.util.format import dram, rate, times

_CLEAR_RATIO = 1.1  # about one step of the search


def verdict(searches: Sequence[SearchRecord], costs: Sequence[float | None], unit: str) -> list[str]:
    """Paragraphs. `costs` has each search's dollars for the `unit`, if it has a price."""
    paragraphs = [" ".join(_sentences(search)) for search in searches]
    priced = sorted(
        (cost, search.name + " (with no margin)" * (not search.answer.is_safe))
        for cost, search in zip(costs, searches, strict=True)
        if isinstance(search.answer, Answer) and cost
    )
    if len(priced) > 1:
        (least, cheapest), (next_least, runner_up) = priced[:2]
        ratio = next_least / least
        doubt = ", which is too close to call" * (ratio < _CLEAR_RATIO)
        paragraphs.append(
            f"The cheapest is {cheapest}, at {unit_price(least)} for {unit}. "
            f"The next, {runner_up}, costs {times(ratio)} as much{doubt}."
        )
    return paragraphs


def _sentences(search: SearchRecord) -> Iterator[str]:
    name, answer = search.name, search.answer
    if isinstance(answer, BaseException):
        yield f"{name} cannot run."
        return
    if answer.result is None:
        yield f"{name} does not meet the targets: {answer.limit}."
        if len(loads := sorted({key[0] or 0 for key in search.probes})) > 1:
            yield f"That is the closest of the {len(loads)} loads tried, from {loads[0]:g} to {loads[-1]:g}."
        yield from _limit(answer)
    else:
        yield from _advice(search, answer, answer.result.metrics)
        yield from disk_wear([answer.result])
    if not answer.largest_host_bytes:
        yield "No DRAM tier was tried. To try one, set host.backend and host.size."


def _limit(answer: Answer) -> list[str]:
    return [f"The limit is {answer.short_of}."] if answer.bottleneck else []


def _advice(search: SearchRecord, answer: Answer, metrics: Mapping[str, Any]) -> Iterator[str]:
    kind, load = search.kind, load_of(metrics)
    size, largest, advised = metrics["host_bytes"], answer.largest_host_bytes or 0, metrics[kind]
    figure = rate if kind == "rate" else str
    named = str(load) if advised else "the trace's own load"
    disk = [f"{dram(metrics['disk_bytes'])} of disk"] * bool(metrics["disk_bytes"])
    tiers = " and ".join([tier_name(size)] * bool(largest) + disk)
    tier, bare = f" with {tiers}" * bool(tiers), "the disk alone" if disk else "no tier"
    peak = answer.peak.metrics if answer.peak and answer.peak.metrics[kind] != answer.most else None
    if answer.limit:
        limit = f"; {answer.limit}" + f", even with {dram(largest)}" * (size < largest and not peak)
    else:
        limit = ", the most that was tried" * (len(search.loads) > 1)
    trials = f"{search.trials} fresh seeds"
    if search.ensemble:
        share = "all" if search.needed_trials == search.trials else f"{search.needed_trials} or more of"
        trials = f"{share} {search.trials} runs with other speeds, pools and seeds"
    where = "in" if search.ensemble else "on"
    if advised != answer.most:
        yield f"{search.name}: plan for {named}{tier}, which holds {where} {trials}."
        yield f"As modelled it holds {figure(answer.most)}{limit}."
    else:
        yield f"{search.name} holds {named}{tier}{limit}."
        if answer.is_safe:
            yield f"The answer stands {where} {trials}."
        else:
            yield f"It has no margin: no load tried holds {where} {trials}."
    yield from _limit(answer)
    if may_collapse(metrics):
        yield f"The chance that the cache collapses at {named} is {metrics['collapse_chance']:.0%}."
    if peak:
        yield (
            f"With {tier_name(peak['host_bytes'])} it holds {figure(peak[kind])} as modelled, "
            f"but no load above {figure(advised)} is safe."
        )
    is_capped = peak[kind] != search.loads[-1] if peak else answer.limit
    if is_capped and (peak or metrics)["host_bytes"] == largest != 0:
        yield "That is the largest tier tried, and a larger host.size may hold more."
    if answer.without_dram and size and not advised:
        yield f"With {bare} it holds as modelled, but with no margin."
    elif answer.without_dram and size:
        yield f"With {bare} it holds {figure(answer.without_dram.metrics[kind])} as modelled."
