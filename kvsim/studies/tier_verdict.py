"""What the tier buys one set-up: where it pays, how much is enough, and what no size carries."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from kvsim.api.result import Result
from kvsim.simulation.expected_errors import COVERAGE
from kvsim.simulation.uncertainty import has_collapsed, may_collapse
from kvsim.studies.gains import (
    COLLAPSED_WAIT_S,
    THROUGHPUT,
    WAIT,
    change,
    extra_prefill_avoided,
    is_better,
    is_overloaded,
    may_be_better,
    members_helped,
    pays,
    seems_better,
)
from kvsim.studies.wording import ByLoad, at_loads, by_load, group, listed, size_text, ttft_text
from kvsim.util.format import number, percent, sessions, span, times

_LITTLE_LOST_SHARE = 0.03  # of the prefill work, which is then all that more DRAM could save


def tier_paragraphs(setup: Sequence[Result], without: dict[Result, Result]) -> list[str]:
    """`without` gives each result's baseline with no tier."""
    tiers = by_load(r for r in setup if r.metrics["host_bytes"] and not is_overloaded(r.metrics))
    parts = [
        _payoff(setup, without),
        _enough(tiers, without),
        _overloads(setup),
        _cost(tiers, without),
    ]
    return [text for sentences in parts if (text := " ".join(sentences))]


def _payoff(setup: Sequence[Result], without: dict[Result, Result]) -> Iterator[str]:
    def is_carried(result: Result) -> bool:
        return not is_overloaded(result.metrics)

    comparable = (result for result in setup if result.metrics["host_bytes"] and result in without)
    paired = by_load(result for result in comparable if is_carried(result) or is_carried(without[result]))

    def choose(sizes: list[Result]) -> Result:
        better = (
            [r for r in sizes if is_carried(r) and test(r, without[r])] for test in (pays, may_be_better)
        )
        return _least_enough(next(filter(None, better), sizes))

    def outcome(load: int | None) -> str:
        tiered, bare = best[load]
        if pays(tiered, bare):
            return "pays"
        if is_better(bare, tiered) or not is_carried(tiered):
            return "hurts"
        return "may pay" if may_be_better(tiered, bare) else "idle"

    best = {load: (result := choose(sizes), without[result]) for load, sizes in paired.items()}
    loads = group(best, outcome)
    if paying := loads.get("pays"):
        onward = list(takewhile(paying.__contains__, reversed(best)))[::-1]
        is_open_ended = len(onward) > 1 and onward[-1] == list(by_load(setup))[-1]
        if is_open_ended:
            earlier = paying[: -len(onward)]
            yield f"The tier pays from {sessions(onward[0])} up{f', and {at_loads(earlier)}' if earlier else ''}."
        else:
            yield f"The tier pays {at_loads(paying)}."
        for load in dict.fromkeys((onward[0] if is_open_ended else paying[0], paying[-1])):
            is_slow = best[load][0].metrics[WAIT] > COLLAPSED_WAIT_S
            caution = ", which is still too long for interactive use" * is_slow
            yield f"{at_loads([load]).capitalize()}, {_benefit(*best[load])}{caution}."
    for load in loads.get("may pay", ()):
        yield f"The tier may pay {at_loads([load])}{_doubt(*best[load], _benefit(*best[load]))}."
    if hurt := loads.get("hurts"):
        if slower := [load for load in hurt if change(*best[load], THROUGHPUT).falls]:
            worst = min(change(*best[load], THROUGHPUT).ratio for load in slower)
            yield f"The tier lowers throughput {at_loads(slower)}, by up to {1 - worst:.0%}."
        for load in (load for load in hurt if load not in slower):
            tiered, bare = best[load]
            yield f"The tier raises p90 TTFT {at_loads([load])}, from {ttft_text(bare)} to {ttft_text(tiered)}."
    if idle := loads.get("idle"):
        pairs = [(result, without[result]) for load in idle for result in paired[load]]
        most = max(change(*pair, THROUGHPUT).ratio for pair in pairs)
        extra = max(extra_prefill_avoided(*pair) for pair in pairs)
        yield (
            f"The tier gives no gain {at_loads(idle)}: at best {times(most)} the throughput, "
            f"and {percent(extra)} extra prefill avoided."
        )


def _benefit(result: Result, baseline: Result) -> str:
    metrics, throughput = result.metrics, change(result, baseline, THROUGHPUT)
    is_more = throughput.rises or (metrics["throughput_gain_high"] or throughput.ratio) > 1 + throughput.noise
    rate = f"{times(throughput.ratio)} the throughput" if is_more else "no more throughput"
    if is_more and metrics["throughput_gain_low"]:
        rate += f" ({COVERAGE:.0%} range {span(metrics, 'throughput_gain', times)})"
    return (
        f"{size_text(result)} avoids {percent(extra_prefill_avoided(result, baseline))} extra prefill, "
        f"gives {rate} and takes p90 TTFT from {ttft_text(baseline)} to {ttft_text(result)}"
    )


def _doubt(new: Result, old: Result, predicted: str) -> str:
    """How a sentence on an unsure gain goes on."""
    if not new._members:
        return f", but the difference is within the noise: {predicted}"
    helped = f"it helps in {members_helped(new, old)} of {len(new._members)} perturbed runs"
    if may_collapse(old.metrics):
        helped += f", and without it the chance of collapse is {old.metrics['collapse_chance']:.0%}"
    return f", but {helped}: {predicted}" if seems_better(new, old) else f": not as modelled, but {helped}"


def _enough(tiers: ByLoad, without: dict[Result, Result]) -> Iterator[str]:
    useful = {
        load: sizes
        for load, sizes in tiers.items()
        if len(sizes) > 1 and any(r not in without or may_be_better(r, without[r]) for r in sizes)
    }
    settled = {}
    for load, sizes in useful.items():
        least = _least_enough(sizes)
        if more := [r for r in sizes[sizes.index(least) + 1 :] if may_be_better(r, least)]:
            larger = _least_enough(more)
            predicted = (
                f"it gives {times(change(larger, least, THROUGHPUT).ratio)} the throughput, "
                f"and takes p90 TTFT from {ttft_text(least)} to {ttft_text(larger)}"
            )
            doubt = _doubt(larger, least, predicted)
            yield f"{size_text(larger)} may beat {size_text(least)} {at_loads([load])}{doubt}."
        else:
            beaten = size_text(sizes[-2]) if least is sizes[-1] else None
            settled[load] = size_text(least), beaten, bool(beaten) and _has_more_to_gain(least)
    for (size, beaten, has_more), loads in group(settled, settled.__getitem__).items():
        if beaten:
            advice = (
                "so try a larger one" if has_more else "but it loses too little for a larger one to gain much"
            )
            yield f"The largest size tried, {size}, still beats {beaten} {at_loads(loads)}, {advice}."
        else:
            yield f"Past {size}, more DRAM adds nothing {at_loads(loads)}."


def _has_more_to_gain(result: Result) -> bool:
    metrics = result.metrics
    lost = metrics["evicted_miss_tokens"] + metrics["checkpoint_miss_tokens"]
    return bool(lost > _LITTLE_LOST_SHARE * metrics["computed_tokens"] or metrics["collapse_chance"])


def _overloads(setup: Sequence[Result]) -> Iterator[str]:
    """Loads that no size carries, and sizes that are too small for a load which a larger one carries."""
    lost = {}
    for load, sizes in by_load(setup).items():
        carried = [result for result in sizes if not is_overloaded(result.metrics)]
        if not carried:
            lost[load] = sizes
        elif too_small := [r for r in sizes[: sizes.index(carried[0])] if r.metrics["host_bytes"]]:
            yield (
                f"{at_loads([load]).capitalize()}, {size_text(too_small[-1])} is too small: p90 TTFT is "
                f"{ttft_text(too_small[-1])}, against {ttft_text(carried[0])} with {size_text(carried[0])}."
            )
    if not lost:
        return
    sizes = next(iter(lost.values()))
    best = min(sizes, key=lambda result: result.metrics[WAIT])
    cure = "Lower the load, or add GPUs" + " or DRAM" * has_collapsed(sizes[-1].metrics)
    every = " with every size tried" * (len(sizes) > 1)
    yield f"The deployment is overloaded {at_loads(list(lost))}{every}: p90 TTFT is {ttft_text(best)} or more. {cure}."


def _cost(tiers: ByLoad, without: dict[Result, Result]) -> Iterator[str]:
    if not any(len(sizes) > 1 or sizes[0] in without for sizes in tiers.values()):
        return
    ratios = {load: _least_enough(sizes).metrics["writes_per_read"] for load, sizes in tiers.items()}
    read = [load for load, ratio in ratios.items() if ratio is not None]
    if read:
        costs = [f"{number(ratios[load])} {at_loads([load])}" for load in dict.fromkeys((read[0], read[-1]))]
        yield f"Bytes written for each byte read back: {listed(costs)}."
    if unread := [load for load in ratios if load not in read]:
        yield f"Nothing is read back {at_loads(unread)}."


def _least_enough(sizes: Sequence[Result]) -> Result:
    """The smallest tier that no larger one beats by more than the noise."""
    return next(
        result
        for at, result in enumerate(sizes)
        if not any(is_better(more, result) for more in sizes[at + 1 :])
    )
