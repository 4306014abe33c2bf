"""`kvsim.check`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvsim._errors import InputError, warn
from kvsim._fields import located
from kvsim._files import write_atomically
from kvsim.report._format import setting
from kvsim.scenario._layers import preset_names
from kvsim.scenario._resolve import resolve
from kvsim.scenario._scenario import Scenario
from kvsim.simulation._point import Point
from kvsim.studies._check_result import Check, CheckedPoint
from kvsim.studies._drift import Tolerances
from kvsim.studies._execute import execute, prepare_all, setup_warnings
from kvsim.studies._grid import Cell, Settings, parse_seeds
from kvsim.studies._saved import (
    PATH_KEYS,
    RESULTS,
    Manifest,
    SavedPoint,
    read_manifest,
    read_results,
    settings_digest,
)
from kvsim.studies._study import Study
from kvsim.studies._workloads import Workloads


def check(
    folder: str | os.PathLike[str],
    *,
    tolerance: float | str | Mapping[str, float | str] | None = None,
    junit: str | os.PathLike[str] | None = None,
    trace: Any = None,
    settings: Settings | None = None,
    threads: int | None = None,
) -> Check:
    """Run a saved sweep again, and compare the figures with the saved ones.

    A point runs as it was saved, unless its scenario file or preset has changed since. Then it runs as that is now.

    Args:
        folder: The `out` of a sweep. It is only read.
        tolerance: How far every figure may move, or some by name, as in `{"p90_ttft_s": "10%"}`. The default is
            0.5 points for hit rates, and 1% for the rest.
        junit: A file to write, with a JUnit test case for each point.
        trace: Where the trace is now, if it has moved or was never a file.
        settings: Laid over each scenario, to see whether they move the figures.
        threads: The default is one for each core.

    Raises:
        InputError: The folder holds no finished sweep, or its trace is missing.
    """
    folder = Path(folder).expanduser()
    if folder.is_file():
        raise InputError(f"{folder}: is a file. Give the folder that `kvsim sweep --out` wrote.")
    manifest = read_manifest(folder)
    if manifest is None:
        raise InputError(f"{folder}: holds no saved sweep. Make one with `kvsim sweep ... --out {folder}`.")
    saved_rows = read_results(folder)
    if not saved_rows or len(saved_rows) != len(manifest.points):
        raise InputError(f"{folder}: {RESULTS} and sweep.json list different points. Save the sweep anew.")
    if manifest.trace_in_memory and trace is None:
        raise InputError(f"{folder}: the sweep ran on a trace that was not a file. Give it with --trace.")
    tolerances = Tolerances.parse(tolerance, saved_rows[0])
    workloads = Workloads(trace, None, manifest.skip_bad)
    revived = [_revive(point, manifest, folder, workloads, settings) for point in manifest.points]
    cells = [cell for cell, _ in revived]
    points = prepare_all(cells, workloads, parse_seeds(manifest.seeds))
    # The sweep gave the other warnings when it was saved.
    warn(*(text for text in setup_warnings(points) if text.startswith(tuple(settings or ()))))
    rows = Study(cells, execute(points, threads=threads))._rows

    checked = []
    for saved, (cell, changes), point, old, new in zip(
        manifest.points, revived, points, saved_rows, rows, strict=True
    ):
        faults = list(_faults(saved, point, old, new))
        figures = {name: value for name, value in old.items() if name not in saved.varied}
        drifts = [] if old.get("error") or new["error"] else tolerances.drifts(figures, new)
        checked.append(CheckedPoint(cell, tuple(changes), tuple(faults), tuple(drifts)))
    made = Check(checked, tolerances, manifest.kvsim_version)
    if junit is not None:
        from kvsim.report._junit import junit_xml

        write_atomically(junit, junit_xml(made))
    return made


def _revive(
    saved: SavedPoint, manifest: Manifest, folder: Path, workloads: Workloads, settings: Settings | None
) -> tuple[Cell, list[str]]:
    """The point to run, and how its settings differ from the saved ones."""

    def relocated(values: Settings) -> dict[str, Any]:
        return {k: _relocate(v, manifest, folder) if k in PATH_KEYS else v for k, v in values.items()}

    with located(str(folder / "sweep.json")):
        then = resolve(relocated(saved.settings))
    data = then.plain_settings()
    if saved.source:
        source = _relocate(saved.source, manifest, folder)
        if source in preset_names() or os.path.isfile(source):
            now = resolve(source, concurrency=then.concurrency, settings=relocated(saved.options))
            paths = {key: now.settings.get(key) for key in PATH_KEYS}
            data = now.plain_settings() if settings_digest(now) != saved.digest else data | paths
        else:
            warn(f"{source} is gone, so its points run with the settings that were saved.")
    scenario = workloads.resolve(data, None, settings)
    return Cell(saved.name, data, scenario, saved.varied), list(_changes(then, scenario))


def _relocate(path: Any, manifest: Manifest, folder: Path) -> Any:
    """A file is sought where it lay relative to the folder, as in another checkout, and then where it was."""
    if not isinstance(path, str) or not os.path.isabs(path):
        return path
    moved = os.path.abspath(os.path.join(folder, os.path.relpath(path, manifest.folder)))
    return moved if os.path.exists(moved) else path


def _changes(then: Scenario, now: Scenario) -> Iterator[str]:
    old, new = then.plain_settings(), now.plain_settings()
    for key in old | new:
        if old.get(key) != new.get(key):
            is_table = isinstance(old.get(key), Mapping) or isinstance(new.get(key), Mapping)
            before, after = (setting(key, values.get(key, "unset")) for values in (old, new))
            yield f"{key} differs" if is_table or before == after else f"{key} was {before} and is {after}"


def _faults(saved: SavedPoint, point: object, old: Settings, new: Settings) -> Iterator[str]:
    if new["error"] and not old.get("error"):
        yield f"it now fails: {new['error']}"
    elif old.get("error") and not new["error"]:
        yield f"it now runs, and had failed: {old['error']}"
    elif isinstance(point, Point) and saved.trace_fingerprints != [
        trace.fingerprint for trace in point.traces
    ]:
        yield f"the trace {point.traces[0].name} is not the one that was saved"
