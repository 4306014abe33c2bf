"""Finding a model, a GPU or a disk: by its name in the catalog, in a file, in a table, or on the Hugging Face Hub."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from kvsim.catalog.disk import Device
from kvsim.catalog.gpu import Gpu
from kvsim.catalog.hugging_face.hub import QUANTISATION_FILE, REPOSITORY, fetch_config
from kvsim.catalog.model import BYTES_PER_PARAMETER, Model
from kvsim.util.errors import InputError
from kvsim.util.fields import build, fold, located, parse_text, plain, required_keys, suggest
from kvsim.util.files import read_document
from kvsim.util.units import GIB

Entry = TypeVar("Entry", Model, Gpu, Device)
_ACTIVE = re.compile(r"[-_]a(\d{1,4})b\b", re.IGNORECASE)
_GIGABYTES = re.compile(r"[-_ ]?(?<!\d)(\d{2,3}) ?gb?(?![a-z\d])", re.IGNORECASE)
_WORDS = re.compile(r"[a-z]+|[\d.]+")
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
        found = next((each for each in self.names if re.sub(self.noise, "", fold(each)) == wanted), None)
        active = _ACTIVE.search(name)
        if found and active and isinstance(entry := self.get(found), Model):
            # Makers count the embedding or not, and round.
            is_near = abs(entry.active_parameters / 1e9 - int(active[1])) <= 1 + 0.1 * int(active[1])
            return found if is_near else None
        if not found and self.kind is Gpu and (size := _GIGABYTES.search(name)):
            # A nominal size is a little above what an engine sees.
            bare = self.match(name.replace(size[0], "", 1))
            if bare and isinstance(gpu := self.get(bare), Gpu) and 1 <= int(size[1]) * GIB / gpu.memory < 1.1:
                return bare
        return found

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
        repository = REPOSITORY.fullmatch(text) if self.kind is Model else None
        # A mistyped path under a folder that exists is not sent to the Hub.
        if not repository or os.path.isdir(path.parent):
            raise InputError(f"{text!r} is neither in the catalog nor a file; {self._suggest(text)}")
        try:
            config = fetch_config(repository["name"], repository["revision"])
        except InputError as error:
            hint = self._same_model(text)
            raise InputError(
                f"{text!r} is not in the catalog or on disk, and {error}{f'; {hint}' if hint else ''}"
            ) from None
        return self._from_file(config, repository["name"])

    def _suggest(self, text: str) -> str:
        if self.kind is not Model:
            cure = suggest(text, self.names, "`kvsim list` shows the catalog.")
            return f"{cure} Like names mean different hardware, so any other needs a file or a table"
        if hint := self._same_model(text):
            return hint
        sized = re.compile(rf"{re.escape(text.lower().rpartition('/')[2])}-[\d.]+[bt]")
        if sizes := list(filter(sized.fullmatch, self.names)):
            return f"name its size too: {', '.join(sizes)}"
        series = _WORDS.findall(text.lower())[:1]
        others = [each for each in self.names if _WORDS.findall(each)[:1] == series]
        nearest = ", ".join(difflib.get_close_matches(text.lower(), others, 3, 0))
        lead = f"the catalog's {nearest} are other models. " if others[1:] else ""
        return (
            f"{lead}`kvsim list` shows the catalog; for any other model, give its Hugging Face id, OWNER/NAME"
        )

    def _same_model(self, text: str) -> str | None:
        """Models whose names are alike mostly differ in size or kind, so only a misspelt word gets a guess."""
        name = text.partition("@")[0].rpartition("/")[2].lower()
        plain_name, _, last = name.rpartition("-")
        if last in BYTES_PER_PARAMETER and (listed := self.match(plain_name)):
            return f'for {listed} in that format, set model = "{listed}" and precision = "{last}"'
        known = {word for each in self.names for word in _WORDS.findall(each) if word.isalpha()}
        words = (
            (difflib.get_close_matches(word, known, 1, 0.8) or [word])[0] for word in _WORDS.findall(name)
        )
        listed = self.match("".join(words))
        return f"did you mean {listed}?" if listed and not _ACTIVE.search(name) else None

    def as_plain(self, entry: Entry) -> str | dict[str, Any]:
        """What `find` reads back, with no need of any file."""
        return entry.name if entry.name in self.names and entry == self.get(entry.name) else plain(entry)

    def _from_file(self, path: Path, repository: str = "") -> Entry:
        table = read_document(path)
        # Copies of configs are commonly named `owner--model_config.json`.
        stem = path.stem.removesuffix("_config").rpartition("--")[2]
        name = repository.rpartition("/")[2] or (path.resolve().parent.name if stem == "config" else stem)
        beside = path.with_name(path.name.replace("config.json", QUANTISATION_FILE))
        if beside != path and os.path.isfile(beside):
            own = table.get("quantization_config")
            table = {**table, "quantization_config": merge_tables(own, read_document(beside))}
        with located(repository or str(path)):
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
                    raise InputError(f"{base!r} is not in the catalog; {self._suggest(base)}")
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
    noise=r"^([^/.]+/)?(meta|nvidia)?|open$|(instruct)?v0\.1$|((?<=[bt])a\d+b)?(instruct|thinking)(?=\d{4}$|v0\.\d$)"
    r"|((?<=[bt])a\d+b|(?<=scout)17b16e|(?<=maverick)17b128e)?(instruct|(?<=b)it)?$",
)
GPUS = Catalog(
    Gpu,
    Path(__file__).parent / "gpus",
    noise=r"nvidia|amd|instinct|hgx|sxm\d?|nvl72|(?<=gh200)480gb|hbm3$|blackwell|serveredition",
)
DISKS = Catalog(Device, Path(__file__).parent / "disks", noise="")
