"""The source files of an entry, as they were when Python imported them."""

import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]
Stamps = dict[str, tuple[int, ...]]


def _files_under(*folders: Path) -> list[str]:
    walked = (step for folder in folders for step in os.walk(folder))
    return sorted(os.path.join(at, name) for at, _, names in walked for name in names if name.endswith(".py"))


def _stamps(paths: Iterable[str]) -> Stamps:
    """What any write changes, even one that is undone. Files that are gone are left out."""
    statuses = {path: os.stat(path) for path in paths if os.path.isfile(path)}
    return {path: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in statuses.items()}


_BEFORE_IMPORTS = _stamps(_files_under(_PACKAGE))


@functools.cache
def _loads_its_source(loader: SourceFileLoader) -> bool:
    try:
        fresh = loader.source_to_code(loader.get_data(loader.path), loader.path)
        return loader.get_code(loader.name) == fresh
    except (OSError, SyntaxError):
        return False


@dataclass(frozen=True)
class Sources:
    digest: bytes
    stamps: Stamps

    def are_what_runs(self) -> bool:
        """Slow. False after an edit, or if Python took a module from bytecode that it wrongly thought current."""
        for name, module in list(sys.modules.items()):
            loader = vars(module).get("__loader__") if hasattr(module, "__dict__") else None
            if not isinstance(loader, SourceFileLoader) or loader.name != name:
                continue
            if loader.path in self.stamps and not _loads_its_source(loader):
                return False
        return _stamps(self.stamps) == self.stamps


def imported_sources(entry: Callable[..., Any]) -> Sources | None:
    """Call it as `entry` is defined, when all that it calls has been imported.

    None if the files may not be what was imported: they changed meanwhile, or there are none.
    """
    package, unit, *_ = (*entry.__module__.split("."), "")
    if package == _PACKAGE.name:
        own, paths = [], _files_under(_PACKAGE / "jit", _PACKAGE / unit)
    else:  # such as a test's, which may call any kernel
        own, paths = [entry.__code__.co_filename], _files_under(_PACKAGE)
    digest = hashlib.sha256()
    try:
        for path in own + paths:
            with open(path, "rb") as file:
                digest.update(file.read())
        stamps = _stamps(own + paths)
    except OSError:
        return None
    if not paths or any(stamps.get(path) != _BEFORE_IMPORTS.get(path) for path in paths):
        return None
    return Sources(digest.digest(), stamps)
