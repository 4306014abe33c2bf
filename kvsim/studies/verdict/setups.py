"""Which of several set-ups leads."""

from collections.abc import Iterable, Iterator

from kvsim.studies.evaluate import PointResult
from kvsim.studies.gains import change, is_overloaded
from kvsim.studies.loads import LoadLevel, at_loads, load_of
from kvsim.studies.verdict.words import by_load, ttft_text
from kvsim.util.format import number, times
from kvsim.util.grouping import group

_PER_GPU = "tokens_per_s_per_gpu"


def side_by_side(setups: dict[str, list[PointResult]]) -> Iterator[str]:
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
