"""DRAM against disk in dollars, and the disk's wear against its rating."""

from collections.abc import Iterator, Sequence

from kvsim.studies.evaluate import PointResult
from kvsim.studies.gains import THROUGHPUT, is_better, is_overloaded
from kvsim.studies.levels import DISK, filling_text, levels_of, levels_text, wear, wears_out
from kvsim.studies.loads import at_loads, load_of
from kvsim.studies.prices import Prices, unit_price
from kvsim.studies.verdict.words import against, by_load
from kvsim.util.format import number
from kvsim.util.grouping import group
from kvsim.util.units import format_bytes


def cheapest_tiers(setup: Sequence[PointResult], prices: Prices) -> Iterator[str]:
    """Of results that differ only in their load and their sizes."""
    price = prices.of_worn_tiers

    def priced(result: PointResult) -> str:
        worn = ", with the drives that it wears out" * wears_out(result)
        return levels_text(result) + f" ({unit_price(price(result))} an hour{worn})" * bool(price(result))

    def cheapest(results: Sequence[PointResult]) -> PointResult:
        unbeaten = [result for result in results if not any(is_better(other, result) for other in results)]
        return min(unbeaten or [max(results, key=lambda result: result.metrics[THROUGHPUT])], key=price)

    loads = by_load(setup)
    carried = {load: [r for r in results if not is_overloaded(r.metrics)] for load, results in loads.items()}
    chosen = {
        load: cheapest(results) for load, results in carried.items() if results and len(loads[load]) > 1
    }
    for choice, alike in group(chosen, lambda load: priced(chosen[load])).items():
        yield f"The cheapest choice that no other beats {at_loads(alike)} is {choice}."
        winner = chosen[load := alike[-1]]
        has_disk = DISK.is_in(winner)
        rivals = [result for result in loads[load] if DISK.is_in(result) != has_disk]
        if rivals and levels_of(winner):
            rival, at = cheapest(rivals), f"{at_loads([load]).capitalize()}, the" if len(alike) > 1 else "The"
            name = f", {priced(rival)}," * bool(levels_of(rival))
            yield f"{at} best with {'no' if has_disk else 'a'} disk{name} gives {against(rival, winner)}."


def disk_wear(results: Sequence[PointResult]) -> Iterator[str]:
    """The worst among the results that anyone would run."""
    written = [result for result in results if wear(result)[0] and not is_overloaded(result.metrics)]
    if not written:
        return
    worst = max(written, key=lambda result: wear(result)[0] / (wear(result)[1] or 1))
    (writes, rating), disk = wear(worst), worst.point.deployed.disk
    yield (
        f"The disk takes {'up to ' * (len(written) > 1)}{number(writes)} drive writes a day, with "
        f"{DISK.size_text(worst)} at {load_of(worst.metrics)}, and is rated for {rating:g}."
    )
    if wears_out(worst) and rating and disk and disk.tier.disk:
        needed = format_bytes(float(f"{disk.tier.disk.installed_bytes * writes / rating:.3g}"))
        yield f"Those writes need about {needed} of drives to stay within the rating."
    if text := filling_text(worst):
        yield text
