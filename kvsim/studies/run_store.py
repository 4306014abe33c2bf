"""Finished runs, one file each, from which an interrupted sweep resumes."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path

import kvsim
import kvsim_kernels
from kvsim.simulation.job import Job, Run
from kvsim.util.files import write_atomically

_OWN_FILE = re.compile(r"([0-9a-f]{32}|\.partial-[0-9a-f]+)\.json")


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
