"""Finding a model, a GPU or a disk: by its name in the catalog, in a file, or in a table."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from kvsim.catalog.disk import Device
from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import Model
from kvsim.util.errors import InputError
from kvsim.util.fields import build, fold, located, parse_text, plain, required_keys, suggest
from kvsim.util.files import read_document

Entry = TypeVar("Entry", Model, Gpu, Device)
_HUGGING_FACE_KEYS = {"num_hidden_layers", "text_config", "model_type", "architectures"}


@dataclass(frozen=True)
class Catalog(Generic[Entry]):
    """A folder with one TOML file for each entry."""

    kind: type[Entry]
    folder: Path
    noise: str  # a pattern for the parts of a folded name that tell no entries apart
    _loaded: dict[str, Entry] = field(default_factory=dict)

    @property
    def names(self) -> tuple[str, ...]:
        return list_names(self.folder)

    def get(self, name: str) -> Entry:
        if name not in self._loaded:
            self._loaded[name] = self._from_file(self.folder / f"{name}.toml")
        return self._loaded[name]

    def match(self, name: str) -> str | None:
        """The catalog's name for `Kimi-K3`, `moonshotai/Kimi-K3` or `NVIDIA H100 SXM`."""
        if name in self.names:
            return name
        wanted = re.sub(self.noise, "", fold(name))
        return next((each for each in self.names if re.sub(self.noise, "", fold(each)) == wanted), None)

    def find(self, value: object, folder: Path, earlier: Entry | None = None) -> Entry:
        """`folder` is where relative paths start. A table that is not complete amends `earlier`."""
        if isinstance(value, self.kind):
            return value
        if isinstance(value, Mapping):
            return self._from_table(value, "custom", folder, earlier)
        text = parse_text(value).strip()
        path = folder / os.path.expanduser(text)
        if os.path.isfile(path / "config.json") and "/" in text:
            return self._from_file(path / "config.json")
        if name := self.match(text):
            return self.get(name)
        if text and (os.path.exists(path) or path.suffix in (".json", ".toml")):
            return self._from_file(path / "config.json" if os.path.isdir(path) else path)
        cure = suggest(text, self.names, "`kvsim list` shows the catalog, and a file or a table adds to it")
        raise InputError(f"{text!r} is neither in the catalog nor a file; {cure}")

    def as_plain(self, entry: Entry) -> str | dict[str, Any]:
        """What `find` reads back, with no need of any file."""
        return entry.name if entry.name in self.names and entry == self.get(entry.name) else plain(entry)

    def _from_file(self, path: Path) -> Entry:
        table = read_document(path)
        # Copies of configs are commonly named `owner--model_config.json`.
        stem = path.stem.removesuffix("_config").rpartition("--")[2]
        name = path.resolve().parent.name if stem == "config" else stem
        beside = path.with_name(path.name.replace("config.json", "hf_quant_config.json"))
        if beside != path and os.path.isfile(beside):
            own = table.get("quantization_config")
            table = {**table, "quantization_config": merge_tables(own, read_document(beside))}
        with located(str(path)):
            return self._from_table(table, self.match(name) or name, path.parent, None)

    def _from_table(self, table: Mapping[str, Any], name: str, folder: Path, earlier: Entry | None) -> Entry:
        if self.kind is Model and not _HUGGING_FACE_KEYS.isdisjoint(table):
            from kvsim.catalog.hugging_face.layers import model_from_config

            return self.find(model_from_config(table, name), folder)
        own: dict[str, Any] = {key: value for key, value in table.items() if key != "extends"}
        if "extends" in table:
            with located("extends"):
                base = parse_text(table["extends"])
                if not (listed := self.match(base)):
                    raise InputError(f"{base!r} is not in the catalog; {suggest(base, self.names)}")
                earlier = self.get(listed)
        elif required_keys(self.kind) <= {"name", *own}:
            earlier = None
        return build(self.kind, merge_tables(plain(earlier) if earlier else {"name": name}, own))


@cache
def list_names(folder: Path) -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in folder.glob("*.toml")))


def merge_tables(base: Any, change: Any) -> Any:
    if isinstance(base, Mapping) and isinstance(change, Mapping):
        return {**base, **{key: merge_tables(base.get(key), value) for key, value in change.items()}}
    return change


MODELS = Catalog(
    Model,
    Path(__file__).parent / "models",
    noise=r"^([^/.]+/)?(meta)?|a\d+b$|a\d+b(instruct|thinking)(?=\d{4}$)|open$|instruct$",
)
GPUS = Catalog(Gpu, Path(__file__).parent / "gpus", noise=r"nvidia|amd|instinct|hgx|sxm\d?|nvl72|80gb(hbm3)?")
DISKS = Catalog(Device, Path(__file__).parent / "disks", noise="")
