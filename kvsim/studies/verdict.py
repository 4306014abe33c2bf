"""What a sweep found, in plain words: what the tier buys each set-up, and which set-up leads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile

from kvsim.simulation.metrics import hides_waits
from kvsim.simulation.uncertainty import COVERAGE, has_collapsed, may_collapse
from kvsim.studies.evaluate import PointResult
from kvsim.studies.gains import (
    COLLAPSED_WAIT_S,
    THROUGHPUT,
    WAIT,
    baselines,
    change,
    extra_prefill_avoided,
    is_better,
    is_overloaded,
    may_be_better,
    members_helped,
    pays,
    seems_better,
)
from kvsim.studies.grid import describe_varied, exceeds_setting, setup_name, varied_sizes
from kvsim.studies.loads import LoadLevel, at_loads, listed, load_of
from kvsim.util.format import dram, number, percent, seconds, span, times
from kvsim.util.grouping import group

_PER_GPU = "tokens_per_s_per_gpu"

_LITTLE_LOST_SHARE = 0.03  # of the prefill work, which is then all that more DRAM could save

ByLoad = dict[LoadLevel, list[PointResult]]  # from the lowest


def verdict(results: Sequence[PointResult]) -> list[str]:
    """Paragraphs on each set-up with a tier, and one for each group of set-ups that can be compared."""
    valid = [result for result in results if result.metrics["valid"]]
    setups, without = group(valid, _namer(valid)), baselines(valid)
    paragraphs = []
    for name, members in setups.items():
        answers = tier_paragraphs(members, without)
        if len(setups) == 1:
            paragraphs += answers
        elif answers:
            paragraphs.append(" ".join([f"{name}:", *answers]))
    for size, members in group(valid, _size_setting).items():
        sentences = list(_side_by_side(group(members, _namer(valid))))
        if sentences:
            paragraphs.append(" ".join([f"With {size}:", *sentences] if size else sentences))
    if left_out := len(results) - len(valid):
        paragraphs.append(f"Left out as not valid: {left_out} of the {len(results)} points.")
    return paragraphs


def _side_by_side(setups: dict[str, list[PointResult]]) -> Iterator[str]:
    if len(setups) < 2:
        return
    names = {result: name for name, members in setups.items() for result in members}

    def rank(results: Iterable[PointResult]) -> list[PointResult]:
        return sorted(results, key=lambda result: -result.metrics[_PER_GPU])

    shared = {load: results for load, results in by_load(names).items() if len(results) > 1}
    able = {load: [r for r in results if not is_overloaded(r.metrics)] for load, results in shared.items()}
    contests = {load: rank(results) for load, results in able.items() if len(results) > 1}
    leads = {load: change(first, second, _PER_GPU) for load, (first, second, *_) in contests.items()}

    def outcome(load: LoadLevel) -> tuple[bool, str, str]:
        pair = [names[result] for result in contests[load][:2]]
        first, second = pair if leads[load].rises else sorted(pair, key=list(setups).index)
        return leads[load].rises, first, second

    for (is_clear, first, second), loads in group(contests, outcome).items():
        if not is_clear:
            yield f"{first} and {second} are level in throughput per GPU {at_loads(loads)}, within the noise."
            continue
        yield f"{first} leads {second} in throughput per GPU {at_loads(loads)}."
        # Both ends, since a lead at high load is often bought with a long wait.
        for load in dict.fromkeys((loads[0], loads[-1])):
            waits = " against ".join(map(ttft_text, contests[load][:2]))
            lead = times(leads[load].ratio)
            yield f"{at_loads([load]).capitalize()} it gives {lead} as much, at a p90 TTFT of {waits}."
    sole = {load: results[0] for load, results in able.items() if len(results) == 1}
    for name, loads in group(sole, lambda load: names[sole[load]]).items():
        yield f"Only {name} is not overloaded {at_loads(loads)}."
    carried = [
        kept for each in setups.values() if (kept := [r for r in each if not is_overloaded(r.metrics)])
    ]
    if carried and not shared:
        peaks = [
            f"{names[peak]}, {number(peak.metrics[_PER_GPU])} {at_loads([load_of(peak.metrics)])} "
            f"(p90 TTFT {ttft_text(peak)})"
            for peak in rank(rank(members)[0] for members in carried)
        ]
        yield f"The set-ups share no load. Their best tokens/s per GPU: {'; '.join(peaks)}."


def _namer(results: Sequence[PointResult]) -> Callable[[PointResult], str]:
    is_one_scenario = len({result.point.name for result in results}) == 1
    return lambda result: setup_name(result.point.name, result.point.varied, is_one_scenario=is_one_scenario)


def _size_setting(result: PointResult) -> str:
    return ", ".join(describe_varied(varied_sizes(result.point.varied)))


def tier_paragraphs(setup: Sequence[PointResult], without: dict[PointResult, PointResult]) -> list[str]:
    """`without` gives each result's baseline with no tier."""
    tiers = by_load(r for r in setup if r.metrics["host_bytes"] and not is_overloaded(r.metrics))
    parts = [
        _greatest_rates(setup),
        _payoff(setup, without),
        _enough(tiers, without),
        _overloads(setup),
        _cost(tiers, without),
    ]
    return [text for sentences in parts if (text := " ".join(sentences))]


def _greatest_rates(setup: Sequence[PointResult]) -> Iterator[str]:
    """For each size of the tier, the rate up to which the deployment keeps up."""
    sizes = group((result for result in setup if result.metrics["rate"]), _size_setting)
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


def _payoff(setup: Sequence[PointResult], without: dict[PointResult, PointResult]) -> Iterator[str]:
    def is_carried(result: PointResult) -> bool:
        return not is_overloaded(result.metrics)

    comparable = (result for result in setup if result.metrics["host_bytes"] and result in without)
    paired = by_load(result for result in comparable if is_carried(result) or is_carried(without[result]))

    def choose(sizes: list[PointResult]) -> PointResult:
        better = (
            [r for r in sizes if is_carried(r) and test(r, without[r])] for test in (pays, may_be_better)
        )
        return _least_enough(next(filter(None, better), sizes))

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
            yield f"The tier pays from {onward[0]} up{f', and {at_loads(earlier)}' if earlier else ''}."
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


def _benefit(result: PointResult, baseline: PointResult) -> str:
    metrics, throughput = result.metrics, change(result, baseline, THROUGHPUT)
    is_more = throughput.rises or (metrics["throughput_gain_high"] or throughput.ratio) > 1 + throughput.noise
    rate = f"{times(throughput.ratio)} the throughput" if is_more else "no more throughput"
    if is_more and metrics["throughput_gain_low"]:
        rate += f" ({COVERAGE:.0%} range {span(metrics, 'throughput_gain', times)})"
    return (
        f"{size_text(result)} avoids {percent(extra_prefill_avoided(result, baseline))} extra prefill, "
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


def _enough(tiers: ByLoad, without: dict[PointResult, PointResult]) -> Iterator[str]:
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


def _has_more_to_gain(result: PointResult) -> bool:
    metrics = result.metrics
    lost = metrics["evicted_miss_tokens"] + metrics["checkpoint_miss_tokens"]
    return bool(lost > _LITTLE_LOST_SHARE * metrics["computed_tokens"] or metrics["collapse_chance"])


def _overloads(setup: Sequence[PointResult]) -> Iterator[str]:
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
    sign = (
        "its queue keeps growing" if best.metrics["overloaded"] else f"p90 TTFT is {ttft_text(best)} or more"
    )
    yield f"The deployment is overloaded {at_loads(list(lost))}{every}: {sign}. {cure}."


def _cost(tiers: ByLoad, without: dict[PointResult, PointResult]) -> Iterator[str]:
    if not any(len(sizes) > 1 or sizes[0] in without for sizes in tiers.values()):
        return
    ratios = {load: _least_enough(sizes).metrics["writes_per_read"] for load, sizes in tiers.items()}
    read = [load for load, ratio in ratios.items() if ratio is not None]
    if read:
        costs = [f"{number(ratios[load])} {at_loads([load])}" for load in dict.fromkeys((read[0], read[-1]))]
        yield f"Bytes written for each byte read back: {listed(costs)}."
    if unread := [load for load in ratios if load not in read]:
        yield f"Nothing is read back {at_loads(unread)}."


def _least_enough(sizes: Sequence[PointResult]) -> PointResult:
    """The smallest tier that no larger one beats by more than the noise."""
    return next(
        result
        for at, result in enumerate(sizes)
        if not any(is_better(more, result) for more in sizes[at + 1 :])
    )


def ttft_text(result: PointResult) -> str:
    metrics = result.metrics
    if metrics["overloaded"]:
        return f"{seconds(metrics[WAIT])} and rising"
    return f"over {seconds(metrics[WAIT])}" if hides_waits(metrics) else seconds(metrics["p90_ttft_s"])


def size_text(result: PointResult) -> str:
    """The setting, and beside it the DRAM that it takes, where that is notably more."""
    size, total = result.point.scenario.host.size, result.metrics["host_bytes"]
    return (
        f"{dram(size)} ({dram(total)} of DRAM in all)"
        if size and exceeds_setting(total, size)
        else dram(total)
    )


def by_load(results: Iterable[PointResult]) -> ByLoad:
    ordered = sorted(results, key=lambda r: (load_of(r.metrics), r.metrics["host_bytes"]))
    return group(ordered, lambda result: load_of(result.metrics))
