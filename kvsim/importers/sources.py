"""Tells what kind of input a source is, and what there is to choose in it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from kvsim.importers.commands import has_server, read_commands
from kvsim.importers.inferencex import Master, is_master
from kvsim.importers.launch import Choice, Launch
from kvsim.importers.manifests import as_script, is_manifest
from kvsim.importers.recipes import RECIPE_KEYS, read_recipe, variants
from kvsim.importers.yaml import read_yaml, read_yaml_documents
from kvsim.util.errors import InputError
from kvsim.util.fields import located
from kvsim.util.files import read_text

_YAML_SUFFIXES = (".yaml", ".yml", ".json")
_COMMAND_FILES = "*_command.txt"  # as InferenceX keeps them beside a run's results


@dataclass(frozen=True)
class Source:
    label: str  # for messages
    name: str  # for a scenario that has no entry's name
    groups: dict[str, list[Choice]]  # by master entry, or under ""; each may join into one scenario
    log: Path | None = None


def read_source(source: str, recipes: Path | None) -> Source:
    if not source.strip():
        raise InputError("give a recipe, a master config, or a `vllm serve` or `sglang` command")
    file, selector = source, ""
    if not os.path.exists(source):
        if re.search(r"\s", source) and has_server(source):
            return Source("the command line", "imported", _commands(source, Path(), {}))
        if ":" in source and os.path.exists(source.rpartition(":")[0]):
            file, _, selector = source.rpartition(":")
        elif re.search(r"\s-|=", source):  # it may hold a key, so it is not shown
            raise InputError(
                "the command line: starts no server; give a `vllm serve` or a `sglang` command, or a file"
            )
    path = Path(os.path.expanduser(file))
    if path.suffix.lower() not in _YAML_SUFFIXES and (found := _command_files(path)):
        if selector:
            raise InputError(f"{path}: holds commands, which have no variants; leave out :{selector}")
        return found
    documents = read_yaml_documents(path)
    if all(map(is_manifest, documents)):
        with located(str(path)):
            texts = {f"container {number}": text for number, text in enumerate(as_script(documents), 1)}
        return Source(str(path), path.stem, _commands("", path.parent, texts))
    document = read_yaml(path) if documents[1:] else documents[0]
    with located(str(path)):
        if is_master(document):
            return Source(str(path), path.stem, Master(path, document, recipes).choices(selector))
        if document.keys().isdisjoint(RECIPE_KEYS):
            raise InputError(
                f"{_what_else(document)}; give an srt-slurm recipe, a master config or a manifest"
            )
        choices = [
            Choice(name, partial(_recipe, variant, (name, path.stem), path.parent))
            for name, variant in variants(document, selector).items()
        ]
    return Source(str(path), path.stem, {"": choices})


def _recipe(document: Mapping[str, Any], names: tuple[str, ...], folder: Path) -> list[Launch]:
    return [replace(read_recipe(document, names), folder=folder)]


def _commands(text: str, folder: Path, beside: Mapping[str, str]) -> dict[str, list[Choice]]:
    return {"": [Choice("", lambda: [read_commands(text, folder, beside)])]}


def _command_files(path: Path) -> Source | None:
    """A run's folder gives all its commands and its log. One of its files brings those that start no server."""
    if os.path.isdir(path):
        texts = {each.name: read_text(each) for each in sorted(path.glob(_COMMAND_FILES))}
        if not texts:
            raise InputError(f"{path}: is a folder with no {_COMMAND_FILES}; give a file in it")
        log = min(path.glob("server.log*"), default=None)
        return Source(str(path), path.resolve().name, _commands("", path, texts), log)
    if not has_server(text := read_text(path)):
        return None
    is_of_run = path.match(_COMMAND_FILES)
    texts = {each.name: read_text(each) for each in sorted(path.parent.glob(_COMMAND_FILES)) if is_of_run}
    beside = {each: other for each, other in texts.items() if not has_server(other)}
    name = path.resolve().parent.name if is_of_run else path.stem
    return Source(str(path), name, _commands(text, path.parent, beside))


def _what_else(document: Mapping[str, Any]) -> str:
    if not document.keys().isdisjoint(("hardware", "clusters")):
        return "lists runners, and is read only beside a master config"
    if any(isinstance(table, Mapping) and "thinking_on" in table for table in document.values()):
        return "holds golden acceptance lengths, which the catalog already has"
    return "has neither `backend`, `roles` nor entries with `scenarios`"
