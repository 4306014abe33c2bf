"""What each eviction policy gains over the usual one, and how much any could."""

from collections.abc import Iterator, Sequence

from kvsim.studies.evaluate import PointResult
from kvsim.studies.gains import extra_prefill_avoided, is_better, is_overloaded, may_be_better
from kvsim.studies.loads import at_loads
from kvsim.studies.verdict.words import against, by_load
from kvsim.util.format import percent, setting
from kvsim.util.grouping import group

USUAL = {"eviction": "lru", "ttl": 0, "store_threshold": 1}
"""By the last part of each key that chooses a policy, the value that the others are held against."""
_BOUND = "optimal"


def policy_gains(key: str, setup: Sequence[PointResult]) -> Iterator[str]:
    """Of results that differ only in their load and in `key`. Without its usual value, the first stands for that."""
    choices = {
        value: by_load(results) for value, results in group(setup, lambda r: r.point.varied[key]).items()
    }
    usual = USUAL[key.rpartition(".")[2]]
    base, *others = sorted(choices, key=lambda value: (value != usual, value == _BOUND))
    for value in others:
        name, old_name = f"{key}={setting(key, value)}", setting(key, base)
        pairs = {
            load: (new[0], choices[base][load][0])
            for load, new in choices[value].items()
            if load in choices[base]
        }
        outcomes = {load: _outcome(*pair) for load, pair in pairs.items()}
        if value == _BOUND and pairs:
            yield f"No engine can run {name}: it knows the future, and so shows what any policy could gain."
        for outcome, loads in group(outcomes, outcomes.__getitem__).items():
            new, old = pairs[loads[-1]]
            extra = extra_prefill_avoided(new, old)
            last = f"{at_loads(loads[-1:])} " * (len(loads) > 1)
            yield (
                f"{name} {outcome} {old_name} {at_loads(loads)}: {last}it avoids {percent(abs(extra))} "
                f"{'less' if extra < 0 else 'extra'} prefill, and gives {against(new, old)}."
            )


def _outcome(new: PointResult, old: PointResult) -> str:
    if is_overloaded(new.metrics):
        return "is overloaded like" if is_overloaded(old.metrics) else "loses to"
    if is_better(new, old):
        return "beats"
    return "loses to" if is_better(old, new) else "may beat" if may_be_better(new, old) else "is level with"
