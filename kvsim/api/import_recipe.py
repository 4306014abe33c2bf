"""`kvsim import`: chooses among a source's deployments, converts them, and writes the scenarios."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvsim.importers.imported import Imported, can_join
from kvsim.importers.launch import Launch, parse_concurrencies
from kvsim.importers.sources import Source, read_source
from kvsim.importers.translate import CONCURRENCY, ImportedPoint, PathLike, Request, translate
from kvsim.scenario.sources import option_layer
from kvsim.util.errors import InputError, KvsimWarning
from kvsim.util.fields import located
from kvsim.util.files import write_atomically
from kvsim.util.outputs import claim_file, claim_folder


@dataclass
class Outcome:
    """Both by selector."""

    imported: dict[str, Imported] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)


def import_recipe(
    source: PathLike,
    *,
    model: PathLike | None = None,
    gpu: PathLike | None = None,
    concurrency: int | Sequence[int] | None = None,
    recipes: PathLike | None = None,
    log: PathLike | None = None,
    decode_log: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> list[Imported]:
    """Turn a recipe, a master config or a command line into scenarios.

    `source` is a file, with `:selector` to choose within it, a run's folder, or the command itself.
    Each result goes to `run`, `sweep` or `show` as it is, and `str()` gives its TOML.
    What cannot be imported is warned of, or raises `InputError` if nothing else is left.
    """
    outcome = convert(
        source, Request(model, gpu, concurrency, recipes, log, decode_log, settings or {}), out, overwrite
    )
    for selector, reason in outcome.refused.items():
        warnings.warn(f"{selector} is left out: {reason}", KvsimWarning, stacklevel=2)
    return list(outcome.imported.values())


def convert(source: PathLike, request: Request, out: PathLike | None, overwrite: bool = False) -> Outcome:
    recipes = Path(request.recipes).expanduser() if request.recipes else None
    if recipes and not os.path.exists(recipes):
        raise InputError(f"--recipes {recipes}: no such file or folder")
    found = read_source(os.fspath(source), recipes)
    listed = option_layer("--set", request.settings).settings.get(CONCURRENCY, ())
    with located("--concurrency"):
        wanted = parse_concurrencies(listed if request.concurrency is None else request.concurrency)
    outcome = _convert_all(found, replace(request, log=request.log or found.log), wanted)
    if len(outcome.imported) == 1:
        for warning in next(iter(outcome.imported.values())).warnings:
            warnings.warn(warning, KvsimWarning, stacklevel=3)
    if out is not None:
        _write(outcome.imported, out, source, request, overwrite)
    return outcome


def _convert_all(source: Source, request: Request, wanted: tuple[int, ...]) -> Outcome:
    outcome = Outcome()
    launches = _read_launches(source, wanted, outcome)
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
                outcome.refused[selector] = str(error)
        joined = [point for each in points.values() for point in each]
        is_whole = not any(choice.selector in outcome.refused for choice in choices)
        if is_whole and len(points) > 1 and can_join(joined):
            points = {group: joined}
        for selector, each in points.items():
            name = _file_name(selector if group else f"{source.name}-{selector}")
            origin = ":".join(filter(None, (Path(source.label).name, selector)))
            outcome.imported[selector] = Imported(name, origin, each)
    if not outcome.imported:
        raise InputError(_nothing_left(source, outcome.refused))
    return outcome


def _read_launches(source: Source, wanted: tuple[int, ...], outcome: Outcome) -> dict[str, list[Launch]]:
    """Among several launches `wanted` chooses, and a lone one takes it for its own."""
    launches = {}
    for choice in (choice for choices in source.groups.values() for choice in choices):
        try:
            launches[choice.selector] = choice.launches()
        except InputError as error:
            outcome.refused[choice.selector] = str(error)
    if not wanted:
        return launches
    is_lone = sum(map(len, launches.values())) == 1 and not outcome.refused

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


def _write(
    imported: Mapping[str, Imported], out: PathLike, source: PathLike, request: Request, overwrite: bool
) -> None:
    # A command line is no file, and stands in the question alone, of which only a digest is kept.
    question = [
        os.fspath(source),
        request.concurrency,
        dict(request.settings),
        str(request.model),
        str(request.gpu),
    ]
    inputs = [
        os.fspath(source).rpartition(":")[0] or None,
        source,
        request.model,
        request.gpu,
        request.log,
        request.decode_log,
    ]
    inputs = [each for each in inputs if isinstance(each, str | os.PathLike) and os.path.isfile(each)]
    path = Path(out)
    if len(imported) > 1 and path.suffix == ".toml":
        raise InputError(
            f"--out {path}: there are {len(imported)} scenarios; name a folder, or choose one with a selector"
            f" such as :{next(iter(imported))}"
        )
    if len(imported) > 1 or os.path.isdir(path) or os.fspath(out).endswith(("/", os.sep)):
        texts = {f"{scenario['name']}.toml": str(scenario) for scenario in imported.values()}
        if len(texts) < len(imported):
            raise InputError(f"--out {path}: two scenarios would get the same file name; import them apart")
        folder = claim_folder(path, "import", question, inputs=inputs, overwrite=overwrite, names=texts)
        for name, text in texts.items():
            write_atomically(folder / name, text)
    else:
        (text,) = map(str, imported.values())
        write_atomically(
            claim_file(path, "import", question, inputs=inputs, overwrite=overwrite, content=text), text
        )
