"""A sweep's folder: what was run, in sweep.json, what came of it, in results.parquet, and each finished run.

An interrupted sweep resumes from those runs.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from types import GenericAlias
from typing import Any, TypeVar

import kvsim
import kvsim_kernels
from kvsim import __version__
from kvsim.config.scenario import Scenario
from kvsim.simulation.job import Job, Run
from kvsim.simulation.point import Point
from kvsim.studies.grid import Cell
from kvsim.studies.workloads import Workloads
from kvsim.util.errors import InputError
from kvsim.util.fields import to_json
from kvsim.util.files import read_text, write_atomically
from kvsim.util.outputs import OutputFolder, claim_folder

T = TypeVar("T")

FORMAT_VERSION = 2
RESULTS = "results.parquet"
RESULTS_CSV = "results.csv"
PATH_KEYS = ("workload.trace", "timing.calibration")
MANIFEST = "sweep.json"
_COMMAND = "sweep"

_OWN_FILE = re.compile(r"([0-9a-f]{32}|\.partial-[0-9a-f]+)\.json")


@dataclass(frozen=True)
class SavedPoint:
    name: str
    varied: dict[str, Any]
    source: str | None  # a preset's name, or a file's absolute path
    listed: list[float]  # the source's concurrencies or rates, if the sweep took its own from there
    options: dict[str, Any]  # the settings that were laid over the source
    digest: str  # of what the two resolved to
    settings: dict[str, Any]  # the resolved scenario, by dotted key
    seed: int
    trace_fingerprints: list[str]  # for each seed; none if the deployment was impossible

    @property
    def question(self) -> str:
        """Equal for points that were asked for alike, apart from the files that they read."""
        options = {key: value for key, value in self.options.items() if key not in PATH_KEYS}
        load = {key: self.settings.get(key) for key in ("workload.concurrency", "workload.rate")}
        return json.dumps([self.name, options | load], sort_keys=True)


@dataclass(frozen=True)
class Manifest:
    format_version: int
    kvsim_version: str
    folder: str  # where it was written, so that files which moved with it can be found
    seeds: int
    ensemble: int
    skip_bad: bool
    trace_in_memory: bool
    points: list[SavedPoint]
    results_digest: str = ""  # of results.parquet, so that it is known as unedited in any checkout

    def moved(self, path: Any, folder: str | Path) -> Any:
        """Where a file lies if it has moved with the sweep to `folder`, as in another checkout."""
        if not isinstance(path, str) or not os.path.isabs(path):
            return path
        return os.path.abspath(os.path.join(folder, os.path.relpath(path, self.folder)))


def settings_digest(scenario: Scenario) -> str:
    settings = {key: value for key, value in scenario.plain_settings().items() if key not in PATH_KEYS}
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def describe_sweep(
    folder: Path,
    cells: Sequence[Cell],
    points: Sequence[object],
    workloads: Workloads,
    seeds: int,
    ensemble: int,
) -> Manifest:
    saved = [_describe_point(cell, point) for cell, point in zip(cells, points, strict=True)]
    in_memory = workloads.given is not None
    return Manifest(
        FORMAT_VERSION,
        __version__,
        os.path.abspath(folder),
        seeds,
        ensemble,
        workloads.skip_bad,
        in_memory,
        saved,
    )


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
        listed=list(cell.listed),
        options=options,
        digest=settings_digest(scenario),
        settings=settings,
        seed=scenario.workload.seed,
        trace_fingerprints=fingerprints,
    )


def open_folder(path: Path, manifest: Manifest, overwrite: bool) -> OutputFolder:
    """A sweep may repeat or extend the one that a folder holds. Finished results stay until it ends."""
    earlier = read_manifest(path)
    if earlier and not overwrite and (difference := _difference(earlier, manifest)):
        raise InputError(
            f"{path}: holds another sweep, {difference}. Name another folder, or replace it with --overwrite."
        )
    if earlier:
        _adopt(path, earlier)
    names = (RESULTS, RESULTS_CSV, "report.html")
    folder = claim_folder(path, _COMMAND, None, overwrite=overwrite, names=names)
    if not (path / RESULTS).exists():
        write_manifest(path, manifest)
    return folder


def _adopt(path: Path, earlier: Manifest) -> None:
    """Put on record the sweep's own files that came without one: through git, or from format 1."""
    if not (path / RESULTS).is_file():
        return
    folder, names = claim_folder(path, _COMMAND, None, overwrite=True), [RESULTS]
    if earlier.results_digest:
        names *= earlier.results_digest == results_digest(path)
    elif folder.recorded():
        return
    else:
        names += ["report.html", *(f"figures/{file.name}" for file in path.glob("figures/*"))]
        names += [RESULTS_CSV] * _is_csv_of_results(path)
    for name in names:
        if (path / name).is_file():
            write_atomically(folder / name, (path / name).read_bytes())


def _is_csv_of_results(folder: Path) -> bool:
    import polars as pl

    try:
        table = pl.DataFrame(read_results(folder), infer_schema_length=None)
        return table.write_csv().encode() == (folder / RESULTS_CSV).read_bytes()
    except (OSError, InputError, pl.exceptions.PolarsError):
        return False


def results_digest(folder: Path) -> str:
    return hashlib.sha256((folder / RESULTS).read_bytes()).hexdigest()


def _difference(earlier: Manifest, new: Manifest) -> str | None:
    """What would be lost. A file may have been edited, or have moved, but not both."""
    asked = {point.question: point for point in new.points}
    if earlier.seeds > new.seeds or any(point.question not in asked for point in earlier.points):
        return "with points or seeds that this one lacks"
    if earlier.ensemble > new.ensemble:
        return f"with ranges from {earlier.ensemble} runs"

    def is_same_place(then: Any, now: Any) -> bool:
        return now in (then, earlier.moved(then, new.folder))

    for old in earlier.points:
        point = asked[old.question]
        trace, calibration = (is_same_place(old.settings.get(k), point.settings.get(k)) for k in PATH_KEYS)
        is_same_file = trace and not (earlier.trace_in_memory or new.trace_in_memory)
        if old.trace_fingerprints[:1] not in ([], point.trace_fingerprints[:1]) and not is_same_file:
            return "of another trace"
        if not calibration:
            return "with another calibration"
        if old.digest != point.digest and not (old.source and is_same_place(old.source, point.source)):
            return f"of another scenario that is also named {old.name}"
    return None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_atomically(folder / MANIFEST, to_json({"kvsim": _COMMAND, **asdict(manifest)}) + "\n")


def read_manifest(folder: Path) -> Manifest | None:
    """None if the folder is not the output of a sweep."""
    path = folder / MANIFEST
    if not os.path.isfile(path):
        return None
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not valid JSON ({error}). Restore it, or use another folder.") from None
    if not isinstance(content, dict) or content.get("kvsim") != _COMMAND or "format_version" not in content:
        return None
    try:
        if (version := content["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path}: has saved-sweep format {version}, and this kvsim reads up to {FORMAT_VERSION}. Upgrade kvsim."
            )
        del content["kvsim"]
        if version == 1:
            content |= {"ensemble": 0, "results_digest": ""}
            content["points"] = [point | {"listed": []} for point in content["points"]]
        content["points"] = [_build(SavedPoint, point) for point in content["points"]]
        return _build(Manifest, content)
    except (TypeError, KeyError) as error:
        raise _damaged(path, error) from None


def format_1_defaults(settings: Mapping[str, Any], workloads: Workloads) -> dict[str, Any]:
    """What a point of format 1 meant by the settings that it left out."""
    outputs = {"workload.output_tokens": 1}
    scenario = workloads.resolve(settings, None, outputs)
    (trace,) = workloads.traces(scenario, 1)
    driver = "open-loop" if scenario.concurrency is None else "agentx" if trace._sessions else "sequential"
    defaults = {"workload.overflow": "reject", "workload.driver": driver}
    return defaults if trace._requests.output_tokens.any() else defaults | outputs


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


@cache
def code_digest() -> str:
    """Tells apart two builds of kvsim, also when they carry the same version number."""
    digest = hashlib.sha256()
    for package in (kvsim, kvsim_kernels):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


class RunStore:
    """A file's name is a hash of all that its run depends on, the code included, so none is ever stale."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, jobs: Mapping[str, Job]) -> Iterator[tuple[str, Run]]:
        """The runs that are there, and whole."""
        for key, job in jobs.items():
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                saved = json.loads(self._path(job).read_bytes())
                if saved["checksum"] == _checksum(saved["run"]):
                    yield key, Run(**saved["run"])

    def save(self, job: Job, run: Run) -> None:
        write_atomically(self._path(job), json.dumps({"checksum": _checksum(vars(run)), "run": vars(run)}))

    def keep_only(self, jobs: Iterable[Job]) -> None:
        kept = set(map(self._path, jobs))
        for path in self._folder.glob("*.json"):
            if path not in kept and _OWN_FILE.fullmatch(path.name):
                path.unlink(missing_ok=True)

    def _path(self, job: Job) -> Path:
        return self._folder / f"{_checksum([job.key, code_digest()])}.json"


def _checksum(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
