"""What one level buys a set-up: where it pays, how much of it is enough, and what it writes."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from kvsim.simulation.metrics import hides_waits
from kvsim.simulation.uncertainty import COVERAGE, has_collapsed, may_collapse
from kvsim.studies.advice import bottleneck_link, link_advice, loses_staged
from kvsim.studies.evaluate import PointResult
from kvsim.studies.gains import (
    COLLAPSED_WAIT_S,
    THROUGHPUT,
    WAIT,
    Baselines,
    change,
    extra_prefill_avoided,
    is_better,
    is_overloaded,
    may_be_better,
    members_helped,
    pays,
    seems_better,
)
from kvsim.studies.grid import describe_varied
from kvsim.studies.levels import DISK, DRAM, Level
from kvsim.studies.loads import LoadLevel, at_loads, listed, load_of
from kvsim.studies.verdict.words import ByLoad, by_load, least_enough, ttft_text
from kvsim.util.format import number, percent, span, times
from kvsim.util.grouping import group

_LITTLE_LOST_SHARE = 0.03  # of the prefill work, which is then all that a larger size could save


def size_paragraphs(
    level: Level, subject: str, setup: Sequence[PointResult], without: Baselines
) -> list[str]:
    """`without` gives each result's baseline with none of `level`, which `subject` names at a sentence's start."""
    setup = sorted(setup, key=level.order)
    tiers = by_load(r for r in setup if level.is_in(r) and not is_overloaded(r.metrics))
    parts = [
        _greatest_rates(level, setup),
        _payoff(level, subject, setup, without),
        _enough(level, tiers, without),
        _overloads(level, setup),
        _cost(level, tiers, without),
    ]
    return [text for sentences in parts if (text := " ".join(sentences))]


def _greatest_rates(level: Level, setup: Sequence[PointResult]) -> Iterator[str]:
    """For each size of the tier, the rate up to which the deployment keeps up."""

    def setting(result: PointResult) -> str:
        return ", ".join(
            describe_varied({k: v for k, v in result.point.varied.items() if k in level.size_keys})
        )

    sizes = group((result for result in setup if result.metrics["rate"]), setting)
    for size, results in sizes.items():
        rising = sorted(results, key=lambda result: result.metrics["rate"])
        carried = list(takewhile(lambda result: not is_overloaded(result.metrics), rising))
        if carried and len(rising) > 1:
            last, subject = carried[-1], f"With {size}, the" if size else "The"
            beyond = "the most that was tried"
            if len(carried) < len(rising):
                beyond = f"but not with {load_of(rising[len(carried)].metrics).figure}"
            yield (
                f"{subject} deployment keeps up with {load_of(last.metrics)} (p90 TTFT {ttft_text(last)}, goodput "
                f"{percent(last.metrics['goodput'] / (last.metrics['requests_per_s'] or 1))} of requests), {beyond}."
            )


def _payoff(level: Level, subject: str, setup: Sequence[PointResult], without: Baselines) -> Iterator[str]:
    def is_carried(result: PointResult) -> bool:
        return not is_overloaded(result.metrics)

    comparable = (result for result in setup if level.is_in(result) and result in without)
    paired = by_load(result for result in comparable if is_carried(result) or is_carried(without[result]))

    def choose(sizes: list[PointResult]) -> PointResult:
        better = (
            [r for r in sizes if is_carried(r) and test(r, without[r])] for test in (pays, may_be_better)
        )
        return least_enough(next(filter(None, better), sizes))

    def outcome(load: LoadLevel) -> str:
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
            yield f"{subject} pays from {onward[0]} up{f', and {at_loads(earlier)}' if earlier else ''}."
        else:
            yield f"{subject} pays {at_loads(paying)}."
        for load in dict.fromkeys((onward[0] if is_open_ended else paying[0], paying[-1])):
            is_slow = best[load][0].metrics[WAIT] > COLLAPSED_WAIT_S
            caution = ", which is still too long for interactive use" * is_slow
            yield f"{at_loads([load]).capitalize()}, {_benefit(level, *best[load])}{caution}."
    for load in loads.get("may pay", ()):
        yield f"{subject} may pay {at_loads([load])}{_doubt(*best[load], _benefit(level, *best[load]))}."
    if hurt := loads.get("hurts"):
        if slower := [load for load in hurt if change(*best[load], THROUGHPUT).falls]:
            worst = min(change(*best[load], THROUGHPUT).ratio for load in slower)
            yield f"{subject} lowers throughput {at_loads(slower)}, by up to {1 - worst:.0%}."
        for load in (load for load in hurt if load not in slower):
            tiered, bare = best[load]
            yield f"{subject} raises p90 TTFT {at_loads([load])}, from {ttft_text(bare)} to {ttft_text(tiered)}."
    if idle := loads.get("idle"):
        pairs = [(result, without[result]) for load in idle for result in paired[load]]
        most = max(change(*pair, THROUGHPUT).ratio for pair in pairs)
        extra = max(extra_prefill_avoided(*pair) for pair in pairs)
        yield (
            f"{subject} gives no gain {at_loads(idle)}: at best {times(most)} the throughput, "
            f"and {percent(extra)} extra prefill avoided."
        )


def _benefit(level: Level, result: PointResult, baseline: PointResult) -> str:
    metrics, throughput = result.metrics, change(result, baseline, THROUGHPUT)
    is_more = throughput.rises or (metrics["throughput_gain_high"] or throughput.ratio) > 1 + throughput.noise
    rate = f"{times(throughput.ratio)} the throughput" if is_more else "no more throughput"
    if is_more and metrics["throughput_gain_low"]:
        rate += f" ({COVERAGE:.0%} range {span(metrics, 'throughput_gain', times)})"
    return (
        f"{level.size_text(result)} avoids {percent(extra_prefill_avoided(result, baseline))} extra prefill, "
        f"gives {rate} and takes p90 TTFT from {ttft_text(baseline)} to {ttft_text(result)}"
    )


def _doubt(new: PointResult, old: PointResult, predicted: str) -> str:
    """How a sentence on an unsure gain goes on."""
    if not new.members:
        return f", but the difference is within the noise: {predicted}"
    helped = f"it helps in {members_helped(new, old)} of {len(new.members)} perturbed runs"
    if may_collapse(old.metrics):
        helped += f", and without it the chance of collapse is {old.metrics['collapse_chance']:.0%}"
    return f", but {helped}: {predicted}" if seems_better(new, old) else f": not as modelled, but {helped}"


def _enough(level: Level, tiers: ByLoad, without: Baselines) -> Iterator[str]:
    useful = {
        load: sizes
        for load, sizes in tiers.items()
        if len(sizes) > 1 and any(r not in without or may_be_better(r, without[r]) for r in sizes)
    }
    settled = {}
    for load, sizes in useful.items():
        least = least_enough(sizes)
        if more := [r for r in sizes[sizes.index(least) + 1 :] if may_be_better(r, least)]:
            larger = least_enough(more)
            predicted = (
                f"it gives {times(change(larger, least, THROUGHPUT).ratio)} the throughput, "
                f"and takes p90 TTFT from {ttft_text(least)} to {ttft_text(larger)}"
            )
            doubt = _doubt(larger, least, predicted)
            yield f"{level.size_text(larger)} may beat {level.size_text(least)} {at_loads([load])}{doubt}."
        else:
            beaten = level.size_text(sizes[-2]) if least is sizes[-1] else None
            settled[load] = level.size_text(least), beaten, bool(beaten) and _has_more_to_gain(level, least)
    for (size, beaten, has_more), loads in group(settled, settled.__getitem__).items():
        if beaten:
            advice = (
                "so try a larger one" if has_more else "but it loses too little for a larger one to gain much"
            )
            yield f"The largest size tried, {size}, still beats {beaten} {at_loads(loads)}, {advice}."
        else:
            yield f"Past {size}, more {level.noun} adds nothing {at_loads(loads)}."


def _has_more_to_gain(level: Level, result: PointResult) -> bool:
    metrics = result.metrics
    if level is DISK and bottleneck_link(metrics) in ("disk_read_busy", "disk_write_busy"):
        return True  # more drives are faster too
    lost = metrics["evicted_miss_tokens"] + metrics["checkpoint_miss_tokens"]
    return bool(lost > _LITTLE_LOST_SHARE * metrics["computed_tokens"] or metrics["collapse_chance"])


def _overloads(level: Level, setup: Sequence[PointResult]) -> Iterator[str]:
    """Loads that no size carries, and sizes that are too small for a load which a larger one carries."""
    lost = {}
    for load, sizes in by_load(setup).items():
        carried = [result for result in sizes if not is_overloaded(result.metrics)]
        if not carried:
            lost[load] = sizes
        elif too_small := [r for r in sizes[: sizes.index(carried[0])] if level.is_in(r)]:
            yield (
                f"{at_loads([load]).capitalize()}, {level.size_text(too_small[-1])} is too small: p90 TTFT is "
                f"{ttft_text(too_small[-1])}, against {ttft_text(carried[0])} with {level.size_text(carried[0])}."
            )
    if not lost:
        return
    sizes = next(iter(lost.values()))
    best = min(sizes, key=lambda result: result.metrics[WAIT])
    largest = sizes[-1]
    room = f" or {(DISK if DISK.is_in(largest) else level).noun}" * has_collapsed(largest.metrics)
    more = "raise host.size, as the DRAM loses what it stages" if loses_staged(largest) else f"add GPUs{room}"
    cure = f"Lower the load, or {link_advice(largest) if bottleneck_link(largest.metrics) else more}"
    every = " with every size tried" * (len(sizes) > 1)
    wait = ttft_text(best) + " or more" * (not hides_waits(best.metrics))
    sign = "its queue keeps growing" if best.metrics["overloaded"] else f"p90 TTFT is {wait}"
    yield f"The deployment is overloaded {at_loads(list(lost))}{every}: {sign}. {cure}."


def _cost(level: Level, tiers: ByLoad, without: Baselines) -> Iterator[str]:
    if not any(len(sizes) > 1 or sizes[0] in without for sizes in tiers.values()):
        return
    if level is DRAM and any(DISK.is_in(sizes[0]) for sizes in tiers.values()):
        return  # much of its traffic only passes through
    ratios = {load: level.writes_per_read(least_enough(sizes).metrics) for load, sizes in tiers.items()}
    read = [load for load, ratio in ratios.items() if ratio is not None]
    if read:
        costs = [f"{number(ratios[load])} {at_loads([load])}" for load in dict.fromkeys((read[0], read[-1]))]
        yield f"Bytes written{' to the disk' * (level is DISK)} for each byte read back: {listed(costs)}."
    if unread := [load for load in ratios if load not in read]:
        yield f"Nothing is read back{' from the disk' * (level is DISK)} {at_loads(unread)}."
