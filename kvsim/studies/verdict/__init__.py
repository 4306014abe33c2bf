"""What a sweep found, in plain words: what each level, link and policy buys, and which set-up leads."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from kvsim.studies.evaluate import PointResult
from kvsim.studies.gains import without
from kvsim.studies.grid import TIER_SIZE_KEYS, describe_varied
from kvsim.studies.levels import DISK, DRAM, LEVELS, Level, levels_of
from kvsim.studies.loads import load_of
from kvsim.studies.prices import CATALOG_PRICES, Prices
from kvsim.studies.verdict.costs import cheapest_tiers, disk_wear
from kvsim.studies.verdict.links import bottlenecks, knee
from kvsim.studies.verdict.policies import USUAL, policy_gains
from kvsim.studies.verdict.setups import side_by_side
from kvsim.studies.verdict.sizes import size_paragraphs
from kvsim.util.grouping import group

Results = Sequence[PointResult]


def verdict(results: Results, prices: Prices = CATALOG_PRICES) -> list[str]:
    valid = [result for result in results if result.metrics["valid"]]
    paragraphs = list(_paragraphs(valid, prices)) if valid else []
    if left_out := len(results) - len(valid):
        paragraphs.append(f"Left out as not valid: {left_out} of the {len(results)} points.")
    return [text for text in paragraphs if text]


def _paragraphs(valid: Results, prices: Prices) -> Iterator[str]:
    keys = valid[0].point.varied
    bandwidths = [key for key in keys if key.endswith("bandwidth")]
    policies = [key for key in keys if key.rpartition(".")[2] in USUAL]
    has_disk, sizes_disk = any(map(DISK.is_in, valid)), not keys.keys().isdisjoint(DISK.size_keys)
    if not sizes_disk or not keys.keys().isdisjoint(DRAM.size_keys):
        yield from _level_paragraphs(DRAM, "DRAM" if has_disk else "The tier", valid)
    if sizes_disk:
        yield from _level_paragraphs(DISK, "The disk", valid)
    if sizes_disk and has_disk:
        yield from _each(_setups(valid, TIER_SIZE_KEYS), lambda setup: cheapest_tiers(setup, prices))
    for key in (*bandwidths, *policies):
        setups, sentences = _setups(valid, [key]), knee if key in bandwidths else policy_gains
        affected = {name: setup for name, setup in setups.items() if _has_effect(key, setup[0])}
        yield from _each(affected, lambda setup: sentences(key, setup))  # noqa: B023
    is_asked = bool(bandwidths) or has_disk
    yield " ".join(bottlenecks(valid, is_asked=is_asked, names_scenario=_has_scenarios(valid)))
    yield " ".join(disk_wear(valid))

    answered = (*TIER_SIZE_KEYS, *bandwidths, *policies)
    for shared, members in group(valid, lambda result: _settings(result, answered, ", ")).items():
        if text := " ".join(side_by_side(_setups(members, answered, of=valid))):
            yield f"With {shared}: " * bool(shared) + text


def _level_paragraphs(level: Level, subject: str, valid: Results) -> Iterator[str]:
    setups, baselines = _setups(valid, level.size_keys), without(valid, [level])
    for name, members in setups.items():
        paragraphs = size_paragraphs(level, subject, members, baselines)
        if len(setups) == 1:
            yield from paragraphs
        elif paragraphs:
            yield " ".join([f"{name}:", *paragraphs])


def _each(
    setups: dict[str, list[PointResult]], sentences: Callable[[Results], Iterable[str]]
) -> Iterator[str]:
    for name, members in setups.items():
        if text := " ".join(sentences(members)):
            yield f"{name}: " * bool(name) + text


def _setups(results: Results, apart_from: Collection[str], of: Results = ()) -> dict[str, list[PointResult]]:
    """By name, the results that differ only in their load and in some keys, out of the sweep `of`.

    With no disk, the disk's other keys make no set-ups of their own, unless it is the disk's size that differs.
    """
    names_scenario, merges = _has_scenarios(of or results), set(apart_from).isdisjoint(DISK.size_keys)

    def keys(result: PointResult) -> list[str]:
        is_moot = merges and not DISK.is_in(result)
        return [
            key
            for key in result.point.varied
            if not (is_moot and key.startswith("disk.")) or key == "disk.size"
        ]

    def name(result: PointResult) -> str:
        own = _settings(result, [key for key in keys(result) if key not in apart_from], " ")
        return " ".join(filter(None, [result.point.name * names_scenario, own]))

    def identity(result: PointResult) -> object:
        if len(kept := keys(result)) == len(result.point.varied):
            return result
        return result.point.name, load_of(result.metrics), repr([result.point.varied[key] for key in kept])

    return group({identity(result): result for result in results}.values(), name)


def _settings(result: PointResult, keys: Collection[str], joint: str) -> str:
    return joint.join(
        describe_varied({key: value for key, value in result.point.varied.items() if key in keys})
    )


def _has_scenarios(results: Results) -> bool:
    return len({result.point.name for result in results}) > 1


def _has_effect(key: str, result: PointResult) -> bool:
    """A disk with no DRAM above it still uses the host's links."""
    level = next((level for level in LEVELS if key.startswith(f"{level.section}.")), None)
    if level is DRAM and key.endswith("bandwidth"):
        return bool(levels_of(result))
    return level is None or level.is_in(result)
