"""What a sweep found, in plain words."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from kvsim.api.result import Result
from kvsim.config.schema import SIZE_FORMS
from kvsim.studies.gains import (
    baselines,
    change,
    is_overloaded,
)
from kvsim.studies.grid import describe_varied
from kvsim.studies.tier_verdict import tier_paragraphs
from kvsim.studies.wording import at_loads, by_load, group, ttft_text
from kvsim.util.format import number, times

_SIZE_KEYS = SIZE_FORMS[0]
_PER_GPU = "tokens_per_s_per_gpu"


def verdict(results: Sequence[Result]) -> list[str]:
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


def _side_by_side(setups: dict[str, list[Result]]) -> Iterator[str]:
    if len(setups) < 2:
        return
    names = {result: name for name, members in setups.items() for result in members}

    def rank(results: Iterable[Result]) -> list[Result]:
        return sorted(results, key=lambda result: -result.metrics[_PER_GPU])

    shared = {load: results for load, results in by_load(names).items() if len(results) > 1}
    able = {load: [r for r in results if not is_overloaded(r.metrics)] for load, results in shared.items()}
    contests = {load: rank(results) for load, results in able.items() if len(results) > 1}
    leads = {load: change(first, second, _PER_GPU) for load, (first, second, *_) in contests.items()}

    def outcome(load: int | None) -> tuple[bool, str, str]:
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
            f"{names[peak]}, {number(peak.metrics[_PER_GPU])} {at_loads([peak.metrics['concurrency']])} "
            f"(p90 TTFT {ttft_text(peak)})"
            for peak in rank(rank(members)[0] for members in carried)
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
