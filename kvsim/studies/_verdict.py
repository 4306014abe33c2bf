"""What a sweep found, in plain words."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import TypeVar

from kvsim._units import format_bytes
from kvsim.report._format import number, percent, seconds, sessions, times
from kvsim.scenario._schema import SIZE_FORMS
from kvsim.simulation._metrics import hides_waits
from kvsim.simulation._result import Result
from kvsim.studies._gains import THROUGHPUT, WAIT, baselines, change, extra_prefill_avoided, is_better
from kvsim.studies._grid import describe_varied

Item = TypeVar("Item")
Key = TypeVar("Key")
_ByLoad = dict[int | None, list[Result]]  # for each concurrency, from the lowest

_SIZE_KEYS = SIZE_FORMS[0]
_PER_GPU = "tokens_per_s_per_gpu"


def verdict(results: Sequence[Result]) -> list[str]:
    """Paragraphs on each set-up with a tier, and one for each group of set-ups that can be compared."""
    valid = [result for result in results if result.metrics["valid"]]
    setups, without = _group(valid, _namer(valid)), baselines(valid)
    paragraphs = []
    for name, members in setups.items():
        tiers = _by_load(result for result in members if result.metrics["host_bytes"])
        answers = [text for ask in (_payoff, _enough, _cost) if (text := " ".join(ask(tiers, without)))]
        if len(setups) == 1:
            paragraphs += answers
        elif answers:
            paragraphs.append(" ".join([f"{name}:", *answers]))
    for size, members in _group(valid, _size_setting).items():
        sentences = list(_side_by_side(_group(members, _namer(valid))))
        if sentences:
            paragraphs.append(" ".join([f"With {size}:", *sentences] if size else sentences))
    if left_out := len(results) - len(valid):
        paragraphs.append(f"Left out as not valid: {left_out} of the {len(results)} points.")
    return paragraphs


def _payoff(tiers: _ByLoad, without: dict[Result, Result]) -> Iterator[str]:
    paired = {load: kept for load, sizes in tiers.items() if (kept := [r for r in sizes if r in without])}
    if not paired:
        return
    best = {
        load: _least_enough([result for result in sizes if is_better(result, without[result])] or sizes)
        for load, sizes in paired.items()
    }
    pays = [load for load, result in best.items() if is_better(result, without[result])]
    hurts = [load for load, result in best.items() if change(result, without[result], THROUGHPUT).falls]
    idle = [load for load in best if load not in pays and load not in hurts]
    if pays:
        onward = list(takewhile(pays.__contains__, reversed(best)))[::-1]
        if len(onward) > 1:
            earlier = pays[: -len(onward)]
            yield f"The tier pays from {sessions(onward[0])} up{f', and {_at(earlier)}' if earlier else ''}."
        else:
            yield f"The tier pays {_at(pays)}."
        for load in dict.fromkeys((onward[0] if len(onward) > 1 else pays[0], pays[-1])):
            yield f"{_at([load]).capitalize()}, {_benefit(best[load], without[best[load]])}."
    if hurts:
        worst = min(
            best[load].metrics[THROUGHPUT] / without[best[load]].metrics[THROUGHPUT] for load in hurts
        )
        yield f"The tier lowers throughput {_at(hurts)}, by up to {1 - worst:.0%}."
    if idle:
        pairs = [(result, without[result]) for load in idle for result in paired[load]]
        noise = max(change(*pair, THROUGHPUT).noise for pair in pairs)
        extra = max(extra_prefill_avoided(*pair) for pair in pairs)
        yield (
            f"The tier gives no gain {_at(idle)}: throughput stays within the noise of {noise:.0%}, "
            f"and the extra prefill avoided is at most {percent(extra)}."
        )


def _benefit(result: Result, baseline: Result) -> str:
    throughput = change(result, baseline, THROUGHPUT)
    rate = f"{times(throughput.ratio)} the throughput" if throughput.rises else "no more throughput"
    return (
        f"{_size(result)} avoids {percent(extra_prefill_avoided(result, baseline))} extra prefill, "
        f"gives {rate} and takes p90 TTFT from {_ttft(baseline)} to {_ttft(result)}"
    )


def _enough(tiers: _ByLoad, without: dict[Result, Result]) -> Iterator[str]:
    useful = {
        load: sizes
        for load, sizes in tiers.items()
        if len(sizes) > 1 and any(r not in without or is_better(r, without[r]) for r in sizes)
    }
    for size, loads in _group(useful, lambda load: _size(_least_enough(useful[load]))).items():
        sizes = useful[loads[-1]]
        if _least_enough(sizes) is not sizes[-1]:
            yield f"Past {size}, more DRAM adds nothing {_at(loads)}."
        else:
            yield f"The largest size tried, {size}, still beats {_size(sizes[-2])} {_at(loads)}, so try a larger one."


def _cost(tiers: _ByLoad, without: dict[Result, Result]) -> Iterator[str]:
    if not any(len(sizes) > 1 or sizes[0] in without for sizes in tiers.values()):
        return
    ratios = {load: _least_enough(sizes).metrics["writes_per_read"] for load, sizes in tiers.items()}
    read = [load for load, ratio in ratios.items() if ratio is not None]
    if read:
        costs = [f"{number(ratios[load])} {_at([load])}" for load in dict.fromkeys((read[0], read[-1]))]
        yield f"Bytes written for each byte read back: {_listed(costs)}."
    if unread := [load for load in ratios if load not in read]:
        yield f"Nothing is read back {_at(unread)}."


def _least_enough(sizes: Sequence[Result]) -> Result:
    """The smallest tier that no larger one beats by more than the noise."""
    return next(
        result
        for at, result in enumerate(sizes)
        if not any(is_better(more, result) for more in sizes[at + 1 :])
    )


def _side_by_side(setups: dict[str, list[Result]]) -> Iterator[str]:
    if len(setups) < 2:
        return
    names = {result: name for name, members in setups.items() for result in members}

    def rank(results: Iterable[Result]) -> list[Result]:
        return sorted(results, key=lambda result: -result.metrics[_PER_GPU])

    contests = {load: rank(results) for load, results in _by_load(names).items() if len(results) > 1}
    leads = {load: change(first, second, _PER_GPU) for load, (first, second, *_) in contests.items()}

    def outcome(load: int | None) -> tuple[bool, str, str]:
        pair = [names[result] for result in contests[load][:2]]
        first, second = pair if leads[load].rises else sorted(pair, key=list(setups).index)
        return leads[load].rises, first, second

    for (is_clear, first, second), loads in _group(contests, outcome).items():
        if not is_clear:
            yield f"{first} and {second} are level in throughput per GPU {_at(loads)}, within the noise."
            continue
        yield f"{first} leads {second} in throughput per GPU {_at(loads)}."
        # Both ends, since a lead at high load is often bought with a long wait.
        for load in dict.fromkeys((loads[0], loads[-1])):
            waits = " against ".join(map(_ttft, contests[load][:2]))
            yield f"{_at([load]).capitalize()} it gives {times(leads[load].ratio)} as much, at a p90 TTFT of {waits}."
    if not contests:
        peaks = [
            f"{names[peak]}, {number(peak.metrics[_PER_GPU])} {_at([peak.metrics['concurrency']])} "
            f"(p90 TTFT {_ttft(peak)})"
            for peak in rank(rank(members)[0] for members in setups.values())
        ]
        yield f"The set-ups share no concurrency. Their best tokens/s per GPU: {'; '.join(peaks)}."


def _namer(results: Sequence[Result]) -> Callable[[Result], str]:
    """Names a set-up, which is a scenario with its varied settings other than the tier's size."""
    is_one_scenario = len({result._point.name for result in results}) == 1

    def name(result: Result) -> str:
        varied = describe_varied({k: v for k, v in result._point.varied.items() if k not in _SIZE_KEYS})
        return " ".join(varied if is_one_scenario else [result._point.name, *varied])

    return name


def _size_setting(result: Result) -> str:
    return ", ".join(describe_varied({k: v for k, v in result._point.varied.items() if k in _SIZE_KEYS}))


def _ttft(result: Result) -> str:
    metrics = result.metrics
    return f"over {seconds(metrics[WAIT])}" if hides_waits(metrics) else seconds(metrics["p90_ttft_s"])


def _size(result: Result) -> str:
    return format_bytes(result.metrics["host_bytes"])


def _by_load(results: Iterable[Result]) -> _ByLoad:
    ordered = sorted(results, key=lambda r: (r.metrics["concurrency"] or 0, r.metrics["host_bytes"]))
    return _group(ordered, lambda result: result.metrics["concurrency"])


def _group(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _at(loads: Sequence[int | None]) -> str:
    if None in loads:
        return "at the trace's own pace"
    return f"at {_listed([str(load) for load in loads])} session{'s' * (list(loads) != [1])}"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
