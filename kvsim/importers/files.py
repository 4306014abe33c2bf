"""Finds the files that a command names: those that its script or manifest writes, and those beside it."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from kvsim.importers.yaml import parse_yaml
from kvsim.util.errors import InputError
from kvsim.util.files import read_text


@dataclass
class Files:
    folder: Path = field(default_factory=Path)  # where relative paths start
    written: dict[str, str] = field(default_factory=dict)  # by path: here-documents and ConfigMaps
    mounts: dict[str, str] = field(default_factory=dict)  # for a path in a container, the one outside
    missed: list[str] = field(default_factory=list)  # files of variables, which mostly hold only secrets

    def _outside(self, name: str) -> str:
        path = PurePosixPath(name)
        inner = max(filter(path.is_relative_to, self.mounts), key=len, default=None)
        return name if inner is None else str(self.mounts[inner] / path.relative_to(inner))

    def text(self, name: str) -> str | None:
        """The path may be another machine's, so a file of the same name serves too."""
        names = (name, self._outside(name))
        for each in names:
            if each in self.written:
                return self.written[each]
        bases = [PurePosixPath(each).name for each in reversed(names)]
        if (
            len(alike := {text for path, text in self.written.items() if PurePosixPath(path).name in bases})
            == 1
        ):
            return alike.pop()
        path = next(filter(os.path.isfile, (self.folder / each for each in (*reversed(names), *bases))), None)
        return read_text(path) if path else None

    def yaml(self, name: str) -> dict[str, Any]:
        if (text := self.text(name)) is None:
            raise InputError(f"{name}: no such file here; put a copy beside the script or the manifest")
        return parse_yaml(text, name)
