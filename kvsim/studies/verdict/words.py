"""What the parts of a verdict share."""

from collections.abc import Iterable, Sequence

from kvsim.simulation.metrics import hides_waits
from kvsim.studies.evaluate import PointResult
from kvsim.studies.gains import THROUGHPUT, WAIT, change, is_better
from kvsim.studies.loads import LoadLevel, load_of
from kvsim.util.format import seconds, times
from kvsim.util.grouping import group

ByLoad = dict[LoadLevel, list[PointResult]]  # from the lowest


def by_load(results: Iterable[PointResult]) -> ByLoad:
    """The results of one load keep their order."""
    return group(sorted(results, key=lambda r: load_of(r.metrics)), lambda r: load_of(r.metrics))


def least_enough(rising: Sequence[PointResult]) -> PointResult:
    """The first that no later one beats by more than the noise."""
    return next(
        result
        for at, result in enumerate(rising)
        if not any(is_better(more, result) for more in rising[at + 1 :])
    )


def ttft_text(result: PointResult) -> str:
    metrics = result.metrics
    if metrics["overloaded"]:
        return f"{seconds(metrics[WAIT])} and rising"
    return f"over {seconds(metrics[WAIT])}" if hides_waits(metrics) else seconds(metrics["p90_ttft_s"])


def against(new: PointResult, old: PointResult) -> str:
    ratio = change(new, old, THROUGHPUT).ratio
    return f"{times(ratio)} the throughput, at a p90 TTFT of {ttft_text(new)} against {ttft_text(old)}"
