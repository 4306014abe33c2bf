"""Chooses among a source's deployments, and converts each to a scenario."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvsim.importers.imported import Imported, can_join
from kvsim.importers.launch import Launch, parse_concurrencies
from kvsim.importers.sources import Source, read_source
from kvsim.importers.translate import CONCURRENCY, ImportedPoint, PathLike, Request, translate
from kvsim.scenario.sources import option_layer
from kvsim.util.errors import InputError
from kvsim.util.fields import located


@dataclass
class Conversion:
    """Both by selector."""

    imported: dict[str, Imported] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)


def convert(source: PathLike, request: Request) -> Conversion:
    recipes = Path(request.recipes).expanduser() if request.recipes else None
    if recipes and not os.path.exists(recipes):
        raise InputError(f"--recipes {recipes}: no such file or folder")
    found = read_source(os.fspath(source), recipes)
    listed = option_layer("--set", request.settings).settings.get(CONCURRENCY, ())
    with located("--concurrency"):
        wanted = parse_concurrencies(listed if request.concurrency is None else request.concurrency)
    return _convert_all(found, replace(request, log=request.log or found.log), wanted)


def _convert_all(source: Source, request: Request, wanted: tuple[int, ...]) -> Conversion:
    conversion = Conversion()
    launches = _read_launches(source, wanted, conversion)
    if (request.log or request.decode_log) and sum(map(len, launches.values())) > 1:
        raise InputError(
            f"{source.label}: a log is of one deployment, and this holds several; choose one with a selector,"
            f" as in {source.label}:{next(iter(launches))}, or with --concurrency"
        )
    for group, choices in source.groups.items():
        points: dict[str, list[ImportedPoint]] = {}
        for selector in (choice.selector for choice in choices if choice.selector in launches):
            try:
                points[selector] = [translate(launch, request) for launch in launches[selector]]
            except InputError as error:
                conversion.refused[selector] = str(error)
        joined = [point for each in points.values() for point in each]
        is_whole = not any(choice.selector in conversion.refused for choice in choices)
        if is_whole and len(points) > 1 and can_join(joined):
            points = {group: joined}
        for selector, each in points.items():
            name = _file_name(selector if group else f"{source.name}-{selector}")
            origin = ":".join(filter(None, (Path(source.label).name, selector)))
            conversion.imported[selector] = Imported(name, origin, each)
    if not conversion.imported:
        raise InputError(_nothing_left(source, conversion.refused))
    return conversion


def _read_launches(
    source: Source, wanted: tuple[int, ...], conversion: Conversion
) -> dict[str, list[Launch]]:
    """Among several launches `wanted` chooses, and a lone one takes it for its own."""
    launches = {}
    for choice in (choice for choices in source.groups.values() for choice in choices):
        try:
            launches[choice.selector] = choice.launches()
        except InputError as error:
            conversion.refused[choice.selector] = str(error)
    if not wanted:
        return launches
    is_lone = sum(map(len, launches.values())) == 1 and not conversion.refused

    def narrowed(launch: Launch) -> Launch:
        own = launch.concurrencies or launch.named_concurrencies
        return replace(
            launch, concurrencies=wanted if is_lone or not own else tuple(sorted({*own} & {*wanted}))
        )

    chosen = {
        selector: kept
        for selector, each in launches.items()
        if (kept := [launch for launch in map(narrowed, each) if launch.concurrencies])
    }
    covered = {each for kept in chosen.values() for launch in kept for each in launch.concurrencies}
    if launches and (missing := [each for each in wanted if each not in covered]):
        raise InputError(
            f"{source.label}: nothing in it runs at concurrency {missing[0]}; import it without --concurrency,"
            " and give that to `kvsim sweep`"
        )
    return chosen


def _nothing_left(source: Source, refused: dict[str, str]) -> str:
    first_of_reason = {reason: selector for selector, reason in reversed(refused.items())}
    if len(first_of_reason) == 1:
        ((reason, selector),) = first_of_reason.items()
        return f"{source.label}{f':{selector}' if selector and len(refused) == 1 else ''}: {reason}"
    lines = [f"  {selector}: {reason}" for reason, selector in reversed(first_of_reason.items())]
    return "\n".join((f"{source.label}: nothing in it can be imported", *lines[:10]))


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.]+", "-", name).strip("-.")[:120] or "imported"
