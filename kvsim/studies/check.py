"""Running a saved sweep again, and setting its figures against the saved ones."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvsim.config.scenario import Scenario
from kvsim.scenario.resolve import rates, resolve
from kvsim.scenario.sources import preset_names
from kvsim.simulation.point import Point
from kvsim.studies.drift import Drift, Tolerances, is_figure
from kvsim.studies.evaluate import Evaluator, setup_warnings
from kvsim.studies.execute import Progress
from kvsim.studies.grid import Cell, Settings, own_loads, parse_seeds
from kvsim.studies.saved import (
    PATH_KEYS,
    RESULTS,
    Manifest,
    SavedPoint,
    format_1_defaults,
    read_manifest,
    read_results,
    settings_digest,
)
from kvsim.studies.sweep import StudyRecord
from kvsim.studies.workloads import Workloads
from kvsim.util.errors import InputError, warn
from kvsim.util.fields import located
from kvsim.util.format import setting


@dataclass(frozen=True)
class CheckedPoint:
    cell: Cell
    changes: tuple[str, ...]  # of settings, which explain a drift and are none in themselves
    faults: tuple[str, ...]
    drifts: tuple[Drift, ...]
    warnings: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not (self.faults or self.drifts)


@dataclass(frozen=True)
class CheckRecord:
    points: tuple[CheckedPoint, ...]
    tolerances: Tolerances
    saved_version: str

    @property
    def failed(self) -> list[CheckedPoint]:
        return [point for point in self.points if not point.passed]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One for each figure that moved, and for each fault of another kind."""
        rows = []
        for point in self.points:
            blank: dict[str, Any] = {"point": str(point.cell)} | dict.fromkeys(
                ("metric", "saved", "now", "tolerance", "fault")
            )
            blank["warnings"] = list(point.warnings)
            rows += [blank | {"fault": fault} for fault in point.faults]
            for drift in point.drifts:
                is_numeric = is_figure(drift.saved) and is_figure(drift.now)
                rest = vars(drift) if is_numeric else {"fault": f"was {drift.saved} and is {drift.now}"}
                rows.append(blank | {"metric": drift.metric} | rest)
        return rows


class Rerun:
    """A saved sweep that has been read and resolved, and is ready to run again. See `kvsim.check`."""

    def __init__(
        self,
        folder: Path,
        *,
        tolerance: object,
        scenario: object,
        as_saved: bool,
        trace: Any,
        settings: Settings | None,
    ) -> None:
        if folder.is_file():
            raise InputError(f"{folder}: is a file. Give the folder that `kvsim sweep --out` wrote.")
        manifest = read_manifest(folder)
        if manifest is None:
            raise InputError(
                f"{folder}: holds no saved sweep. Make one with `kvsim sweep ... --out {folder}`."
            )
        saved_rows = read_results(folder)
        if not saved_rows or len(saved_rows) != len(manifest.points):
            raise InputError(
                f"{folder}: {RESULTS} and sweep.json list different points. Save the sweep anew."
            )
        if manifest.trace_in_memory and trace is None:
            raise InputError(f"{folder}: the sweep ran on a trace that was not a file. Give it with --trace.")
        tolerances = Tolerances.parse(tolerance, saved_rows[0])
        if as_saved and scenario:
            raise InputError("--scenario has no effect with --as-saved. Give one of them.")
        sources = [None] * len(saved_rows) if as_saved else _sources(manifest, folder, scenario)
        workloads = Workloads(trace, None, manifest.skip_bad)
        restored = [
            _restore(point, source, manifest, folder, workloads, settings)
            for point, source in zip(manifest.points, sources, strict=True)
        ]
        self._folder, self._manifest, self._saved_rows, self._sources = folder, manifest, saved_rows, sources
        self._tolerances, self._workloads, self._settings = tolerances, workloads, settings
        self._cells, self._changes = zip(*restored, strict=True)

    @property
    def inputs(self) -> list[object]:
        """The files that are read."""
        named = [path for cell in self._cells for path in map(cell.scenario.settings.get, PATH_KEYS)]
        return list(dict.fromkeys([self._folder, *self._sources, *named]))

    def check(self, threads: int | None, progress: Progress) -> CheckRecord:
        manifest, cells = self._manifest, self._cells
        evaluator = Evaluator(self._workloads, parse_seeds(manifest.seeds), ensemble=0)
        points = evaluator.prepare_all(cells, progress)
        of_format = []
        if manifest.format_version == 1:
            of_format.append(
                f"{self._folder} is checked as it was saved, with the harness's pacing of sessions and no compaction. "
                "Save the sweep anew for today's defaults."
            )
        said = list(of_format)
        if self._settings:  # the sweep gave its own warnings when it was saved
            for point, old in zip(points, self._saved_rows, strict=True):
                said += (text for text in setup_warnings([point]) if text not in (old.get("warnings") or ()))
        warn(*dict.fromkeys(said))
        rows = StudyRecord(cells, evaluator.evaluate_all(points, threads=threads, progress=progress)).rows

        checked = []
        for saved, source, cell, changes, point, old, new in zip(
            manifest.points, self._sources, cells, self._changes, points, self._saved_rows, rows, strict=True
        ):
            faults = [*_source_faults(saved, source), *_faults(saved, point, old, new)]
            figures = {name: value for name, value in old.items() if name not in saved.varied}
            drifts = [] if old.get("error") or new["error"] else self._tolerances.drifts(figures, new)
            warnings = (*of_format, *new["warnings"])
            checked.append(CheckedPoint(cell, tuple(changes), tuple(faults), tuple(drifts), warnings))
        return CheckRecord(tuple(checked), self._tolerances, manifest.kvsim_version)


def _sources(manifest: Manifest, folder: Path, given: Any) -> list[str | None]:
    """Each point's scenario file or preset. One that was a dict has none."""
    named = dict(given) if isinstance(given, Mapping) else {} if given is None else {"": given}
    names = list(dict.fromkeys(point.name for point in manifest.points))
    if "" in named and len(names) == 1:
        named[names[0]] = named.pop("")
    if named.keys() - set(names):
        raise InputError(f"--scenario: write NAME=FILE, with one of the saved names: {', '.join(names)}")
    return [
        _given_source(named[point.name]) if point.name in named else _relocate(point.source, manifest, folder)
        for point in manifest.points
    ]


def _given_source(path: str | os.PathLike[str]) -> str:
    if not _exists(source := os.path.expanduser(path)):
        raise InputError(f"--scenario {path}: no such file or preset")
    return source


def _exists(source: str) -> bool:
    return source in preset_names() or os.path.isfile(source)


def _restore(
    saved: SavedPoint,
    source: str | None,
    manifest: Manifest,
    folder: Path,
    workloads: Workloads,
    settings: Settings | None,
) -> tuple[Cell, list[str]]:
    """The point to run, and how its settings differ from the saved ones."""

    def relocated(values: Settings) -> dict[str, Any]:
        return {k: _relocate(v, manifest, folder) if k in PATH_KEYS else v for k, v in values.items()}

    with located(str(folder / "sweep.json")):
        then = resolve(relocated(saved.settings))
    data = then.plain_settings()
    defaults = format_1_defaults(data, workloads) if manifest.format_version == 1 else {}
    if source and _exists(source):
        now = resolve(source, concurrency=then.concurrency, rate=then.rate, settings=relocated(saved.options))
        paths = {key: now.settings.get(key) for key in PATH_KEYS}
        data = now.plain_settings() if settings_digest(now) != saved.digest else data | paths
    # As an option, the saved concurrency never yields to the timestamps of a trace.
    settings = dict(settings or {})
    if "workload.rate" not in settings:
        settings = {"workload.concurrency": then.concurrency, **settings}
    changes = list(_changes(then, workloads.resolve(data, None, settings)))
    data |= {key: value for key, value in defaults.items() if data.get(key, "auto") == "auto"}
    return Cell(saved.name, data, workloads.resolve(data, None, settings), saved.varied), changes


def _relocate(path: Any, manifest: Manifest, folder: Path) -> Any:
    """A file is sought where it lay relative to the folder, as in another checkout, and then where it was."""
    moved = manifest.moved(path, folder)
    if moved == path or os.path.exists(moved):
        return moved
    # A file that this checkout has lost must not be read from the checkout that saved the sweep.
    here, there = _checkout(folder), _checkout(manifest.folder)
    return moved if here and there and here != there == _checkout(path) else path


def _checkout(path: str | Path) -> Path | None:
    return next(
        (place for place in Path(os.path.abspath(path)).parents if os.path.exists(place / ".git")), None
    )


def _changes(then: Scenario, now: Scenario) -> Iterator[str]:
    old, new = then.plain_settings(), now.plain_settings()
    for key in old | new:
        if old.get(key) != new.get(key):
            is_table = isinstance(old.get(key), Mapping) or isinstance(new.get(key), Mapping)
            before, after = (setting(key, values.get(key, "unset")) for values in (old, new))
            yield f"{key} differs" if is_table or before == after else f"{key} was {before} and is {after}"


def _source_faults(saved: SavedPoint, source: str | None) -> Iterator[str]:
    """What keeps the point from standing for its scenario as that is now."""
    if source and not _exists(source):
        yield f"its scenario {source} is gone. Give --scenario FILE, or check --as-saved"
    elif source and saved.listed:
        then, now = (
            "rate" if each else "concurrency" for each in (saved.settings.get("workload.rate"), rates(source))
        )
        if (now, set(listed := own_loads(source))) != (then, set(saved.listed)):
            kind = f"{now} " * (now != then)
            yield f"its scenario listed {then} {saved.listed}, and now lists {kind}{list(listed)}. Save the sweep anew"


def _faults(saved: SavedPoint, point: object, old: Settings, new: Settings) -> Iterator[str]:
    if new["error"] and not old.get("error"):
        yield f"it now fails: {new['error']}"
    elif old.get("error") and not new["error"]:
        yield f"it now runs, and had failed: {old['error']}"
    elif isinstance(point, Point) and saved.trace_fingerprints != [
        trace.fingerprint for trace in point.traces
    ]:
        yield f"the trace {point.traces[0].name} is not the one that was saved"
