"""Tells what kind of input a source is, and what there is to choose in it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from kvsim.engines.arguments import Options, Server
from kvsim.importers.commands import has_server, read_commands
from kvsim.importers.docker import dockerfile_container
from kvsim.importers.files import Files
from kvsim.importers.inferencex import Master, is_master
from kvsim.importers.launch import Choice, Launch, Script, importable_engines
from kvsim.importers.manifests import Manifest, compose_script, is_manifest, read_manifest
from kvsim.importers.recipes import RECIPE_KEYS, read_recipe, variants
from kvsim.importers.yaml import read_yaml, read_yaml_documents
from kvsim.util.errors import InputError
from kvsim.util.fields import located
from kvsim.util.files import read_text

_YAML_SUFFIXES = (".yaml", ".yml", ".json")
_DOCKERFILE = re.compile(r"(^|\.)(docker|container)file(\.(?!ya?ml$|sh$)|$)", re.IGNORECASE)
_COMMAND_FILES = "*_command.txt"  # as InferenceX keeps them beside a run's results


@dataclass(frozen=True)
class Source:
    label: str  # for messages
    name: str  # for a scenario that has no entry's name
    groups: dict[str, list[Choice]]  # by master entry, or under ""; each may join into one scenario
    log: Path | None = None


def read_source(source: str, recipes: Path | None) -> Source:
    if not source.strip():
        raise InputError(
            "give a recipe, a master config, or a `vllm serve`, `sglang` or `trtllm-serve` command"
        )
    file, selector = source, ""
    if not os.path.exists(source):
        if re.search(r"\s", source) and has_server(source):
            return Source("the command line", "imported", _commands([Script("", source, Files())]))
        if ":" in source and os.path.exists(source.rpartition(":")[0]):
            file, _, selector = source.rpartition(":")
        elif re.search(r"\s-|=", source):  # it may hold a key, so it is not shown
            raise InputError(
                "the command line: starts no server; give a `vllm serve`, `sglang` or `trtllm-serve` command, or a file"
            )
    path = Path(os.path.expanduser(file))
    if _DOCKERFILE.search(path.name):
        text = read_text(path)
        with located(str(path)):
            script = compose_script("", dockerfile_container(text), Files(path.parent), {})
        return Source(str(path), path.resolve().parent.name, _commands([replace(script, name="CMD")]))
    if os.path.isdir(path) and not any(path.glob(_COMMAND_FILES)):
        return _manifests(path, _folder_documents(path), path, selector)
    if path.suffix.lower() not in _YAML_SUFFIXES and (found := _command_files(path)):
        if selector:
            raise InputError(f"{path}: holds commands, which have no variants; leave out :{selector}")
        return found
    documents = read_yaml_documents(path)
    if all(map(is_manifest, documents)):
        return _manifests(path, documents, path.parent, selector)
    document = read_yaml(path) if documents[1:] else documents[0]
    with located(str(path)):
        if is_master(document):
            return Source(str(path), path.stem, Master(path, document, recipes).choices(selector))
        for engine, flags in importable_engines().items():
            if flags.is_config(document):
                if selector:
                    raise InputError(f"has no variants; leave out :{selector}")
                return Source(str(path), path.stem, {"": [Choice("", partial(_options, engine, document))]})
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
    return [replace(read_recipe(document, names), files=Files(folder))]


def _options(engine: str, document: Mapping[str, Any]) -> list[Launch]:
    flags = Options(document)
    warning = "this file was read without its command, whose flags may set the layout and the limits"
    return [Launch(engine, {"serving": Server(flags)}, warnings=[warning], sources=[flags])]


def _scripts(texts: Mapping[str, str], folder: Path) -> list[Script]:
    files = Files(folder)
    return [Script(name, text, files) for name, text in texts.items()]


def _commands(scripts: list[Script]) -> dict[str, list[Choice]]:
    return {"": [Choice("", lambda: [read_commands(scripts)])]}


def _manifests(path: Path, documents: list[Any], folder: Path, selector: str) -> Source:
    with located(str(path)):
        if any(each.get("kind") == "Kustomization" for each in documents):
            raise InputError(
                "has a kustomization, which may patch the manifests; give the output of `kubectl kustomize`"
            )
        manifest = read_manifest(documents, folder, selector)
    choice = Choice(selector, partial(_launches, manifest, selector))
    return Source(str(path), path.resolve().stem, {"": [choice]})


def _launches(manifest: Manifest, selector: str) -> list[Launch]:
    launch = read_commands(manifest.scripts, selector)
    launch.warnings += manifest.warnings
    return [replace(launch, balancer=manifest.balancer or launch.balancer)]


def _folder_documents(folder: Path) -> list[Any]:
    """The Kubernetes objects in its files, as `kubectl apply -f` takes them."""
    paths = sorted(each for each in folder.iterdir() if each.suffix.lower() in (".yaml", ".yml"))
    texts = (each for each in paths if "apiVersion" in read_text(each))
    if documents := [
        each for path in texts for each in read_yaml_documents(path) if is_manifest(each) and "kind" in each
    ]:
        return documents
    raise InputError(f"{folder}: is a folder with no {_COMMAND_FILES} and no manifests; give a file in it")


def _command_files(path: Path) -> Source | None:
    """A run's folder gives all its commands and its log. One of its files brings those that start no server."""
    if os.path.isdir(path):
        texts = {each.name: read_text(each) for each in sorted(path.glob(_COMMAND_FILES))}
        log = min(path.glob("server.log*"), default=None)
        return Source(str(path), path.resolve().name, _commands(_scripts(texts, path)), log)
    if not has_server(text := read_text(path)):
        return None
    is_of_run = path.match(_COMMAND_FILES)
    texts = {each.name: read_text(each) for each in sorted(path.parent.glob(_COMMAND_FILES)) if is_of_run}
    beside = {each: other for each, other in texts.items() if not has_server(other)}
    name = path.resolve().parent.name if is_of_run else path.stem
    return Source(str(path), name, _commands(_scripts({"": text} | beside, path.parent)))


def _what_else(document: Mapping[str, Any]) -> str:
    if not document.keys().isdisjoint(("servingEngineSpec", "modelArtifacts", "replicaCount")):
        return "holds a chart's values, which `helm template` turns into manifests"
    if not document.keys().isdisjoint(("hardware", "clusters")):
        return "lists runners, and is read only beside a master config"
    if any(isinstance(table, Mapping) and "thinking_on" in table for table in document.values()):
        return "holds golden acceptance lengths, which the catalog already has"
    return "has neither `backend`, `roles` nor entries with `scenarios`"
