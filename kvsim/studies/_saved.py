"""A sweep's folder: what was run, in sweep.json, and what came of it, in results.parquet."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from types import GenericAlias
from typing import Any, TypeVar

from kvsim import __version__
from kvsim._errors import InputError
from kvsim.scenario._scenario import Scenario
from kvsim.simulation._point import Point
from kvsim.studies._folder import claim_folder, marker_path, read_marker, write_marker
from kvsim.studies._grid import Cell
from kvsim.studies._run_store import RunStore
from kvsim.studies._workloads import Workloads

T = TypeVar("T")

FORMAT_VERSION = 1
RESULTS = "results.parquet"
PATH_KEYS = ("workload.trace", "timing.calibration")
_COMMAND = "sweep"


@dataclass(frozen=True)
class SavedPoint:
    name: str
    varied: dict[str, Any]
    source: str | None  # a preset's name, or a file's absolute path
    options: dict[str, Any]  # the settings that were laid over the source
    digest: str  # of what the two resolved to
    settings: dict[str, Any]  # the resolved scenario, by dotted key
    seed: int
    trace_fingerprints: list[str]  # for each seed; none if the deployment was impossible

    @property
    def question(self) -> str:
        """Equal for points that were asked for alike, on any machine."""
        options = {k: os.path.basename(v) if k in PATH_KEYS else v for k, v in self.options.items()}
        concurrency = {"workload.concurrency": self.settings.get("workload.concurrency")}
        return json.dumps([self.name, options | concurrency], sort_keys=True)


@dataclass(frozen=True)
class Manifest:
    kvsim_version: str
    folder: str  # where it was written, so that files which moved with it can be found
    seeds: int
    skip_bad: bool
    trace_in_memory: bool
    points: list[SavedPoint]


def settings_digest(scenario: Scenario) -> str:
    settings = {key: value for key, value in scenario.plain_settings().items() if key not in PATH_KEYS}
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def describe_sweep(
    folder: Path, cells: Sequence[Cell], points: Sequence[object], workloads: Workloads, seeds: int
) -> Manifest:
    saved = [_describe_point(cell, point) for cell, point in zip(cells, points, strict=True)]
    in_memory = workloads.given is not None
    return Manifest(__version__, os.path.abspath(folder), seeds, workloads.skip_bad, in_memory, saved)


def _describe_point(cell: Cell, point: object) -> SavedPoint:
    scenario, settings = cell.scenario, cell.scenario.plain_settings()
    source = None
    if not isinstance(cell.source, Mapping):
        source = os.path.expanduser(cell.source)
        source = os.path.abspath(source) if os.path.isfile(source) else source
    options = {
        key: settings[key] for key, origin in scenario.origins.items() if origin.label.startswith("--")
    }
    fingerprints = [trace.fingerprint for trace in point.traces] if isinstance(point, Point) else []
    return SavedPoint(
        name=cell.name,
        varied=dict(cell.varied),
        source=source,
        options=options,
        digest=settings_digest(scenario),
        settings=settings,
        seed=scenario.workload.seed,
        trace_fingerprints=fingerprints,
    )


def open_folder(folder: Path, manifest: Manifest, overwrite: bool) -> RunStore:
    """A sweep may repeat or extend the one that a folder holds. Finished results stay until it ends."""
    claim_folder(folder, _COMMAND)
    earlier = read_manifest(folder)
    if earlier and not overwrite:
        asked = {point.question for point in manifest.points}
        if earlier.seeds > manifest.seeds or any(point.question not in asked for point in earlier.points):
            raise InputError(
                f"{folder}: holds another sweep, with points or seeds that this one lacks. "
                "Name another folder, or replace it with --overwrite."
            )
    if not (folder / RESULTS).exists():
        write_manifest(folder, manifest)
    return RunStore(folder / "runs")


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_marker(folder, _COMMAND, {"format_version": FORMAT_VERSION, **asdict(manifest)})


def read_manifest(folder: Path) -> Manifest | None:
    content = read_marker(folder, _COMMAND)
    if content is None or "format_version" not in content:
        return None
    path = marker_path(folder, _COMMAND)
    try:
        if (version := content.pop("format_version")) > FORMAT_VERSION:
            raise InputError(
                f"{path}: has saved-sweep format {version}, and this kvsim reads up to {FORMAT_VERSION}. Upgrade kvsim."
            )
        del content["kvsim"]
        content["points"] = [_build(SavedPoint, point) for point in content["points"]]
        return _build(Manifest, content)
    except (TypeError, KeyError) as error:
        raise _damaged(path, error) from None


def _build(cls: type[T], values: dict[str, Any]) -> T:
    for name, kind in cls.__annotations__.items():
        plain: Any = kind.__origin__ if isinstance(kind, GenericAlias) else kind
        if not isinstance(values.get(name), plain):
            raise TypeError(f"{name} is missing, or has the wrong type")
    return cls(**values)


def read_results(folder: Path) -> list[dict[str, Any]]:
    import polars as pl

    path = folder / RESULTS
    if not path.exists():
        raise InputError(f"{folder}: has no {RESULTS}, so its sweep did not finish. Run that sweep again.")
    try:
        return pl.read_parquet(path.read_bytes()).to_dicts()
    except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, error: BaseException) -> InputError:
    return InputError(f"{path}: cannot be read ({error}). Restore it, or save the sweep anew.")
