"""`docker run` and Dockerfiles: which image runs, with what command, variables and files."""

import json
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kvsim.importers.files import Files
from kvsim.util.errors import InputError

_TOOLS = ("docker", "podman", "nerdctl", "nvidia-docker")
_SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|init|privileged|read-only|publish-all|quiet|replace|no-healthcheck"
    r"|oom-kill-disable|sig-proxy)"
)
_DOTENV = re.compile(
    r"""^\s*(?:export\s+)?([A-Za-z_]\w*)\s*=[^\S\n]*(?:(["'])(.*?)\2|(.*?)(?:[^\S\n]+#.*)?$)""", re.M
)
_IMAGE = re.compile(r"[\w.:-]+/[\w./-]+[:@]\S+")


@dataclass
class Run:
    words: list[str]  # the image, then what it runs
    variables: dict[str, str] = field(default_factory=dict)


def read_variables(files: Files, name: str, *, is_optional: bool = False) -> dict[str, str]:
    """A file of NAME=VALUE lines."""
    if (text := files.text(name)) is None and not is_optional:
        files.missed.append(name)
    return {found[1]: found[3] or (found[4] or "").strip() for found in _DOTENV.finditer(text or "")}


def add_mount(files: Files, volume: str) -> None:
    outside, inside, *_ = (*volume.split(":"), "")
    if inside:
        files.mounts[inside] = re.sub(r"^\$(PWD|\{PWD\}|\(pwd\))", ".", outside)


def docker_verb(words: Sequence[str]) -> tuple[str, int] | None:
    """With the place of the word after it."""
    for at, word in enumerate(words[:-1]):
        if word.rpartition("/")[2] in _TOOLS:
            at += 2 if words[at + 1] == "container" and words[at + 2 :] else 1
            return words[at], at + 1
    return None


def read_run(arguments: Sequence[str], files: Files) -> Run:
    """From the words after `docker run`."""
    rest, entry_point, variables = list(reversed(arguments)), list[str](), dict[str, str]()
    while rest:
        word = rest.pop()
        # A variable that is not known here stands for options, if an image follows.
        if _SWITCHES.fullmatch(word) or (word.startswith("$") and any(map(_IMAGE.fullmatch, rest))):
            continue
        if not word.startswith("-"):
            return Run([word, *entry_point, *reversed(rest)], variables)
        name, equals, value = word.partition("=")
        if not word.startswith("--") and len(name) > 2:
            name, value = word[:2], word[2:]
        elif not equals and rest and not rest[-1].startswith("-"):
            value = rest.pop()
        if name == "--entrypoint":
            entry_point = [value] * bool(value)
        elif name == "--env-file":
            variables = read_variables(files, value) | variables
        elif name in ("-e", "--env") and "=" in value:
            variables[value.partition("=")[0]] = value.partition("=")[2]
        elif name in ("-v", "--volume"):
            add_mount(files, value)
    return Run(["container"])


def dockerfile_container(text: str) -> dict[str, Any]:
    """Its last stage, as a compose file would describe it."""
    container: dict[str, Any] = {"environment": {}}
    arguments: dict[str, str] = {}
    lines = re.sub(r"\\[^\S\n]*\n", " ", re.sub(r"(?m)^[^\S\n]*#.*\n", "", text))
    for instruction, rest in re.findall(r"(?im)^[^\S\n]*(FROM|ARG|ENV|ENTRYPOINT|CMD)[^\S\n]+(.*\S)", lines):
        match instruction.upper():
            case "FROM":
                image = next((word for word in rest.split() if not word.startswith("--")), "")
                image = re.sub(r"\$\{?(\w+)\}?", lambda use: arguments.get(use[1], use[0]), image)
                container = {"image": image, "environment": {}}
            case "ARG" | "ENV" as kind:
                (arguments if kind == "ARG" else container["environment"]).update(_pairs(rest, arguments))
            case kind:
                container["command" if kind == "CMD" else "entrypoint"] = _exec_form(rest)
    return container


def _pairs(text: str, known: dict[str, str]) -> dict[str, str]:
    try:
        words = shlex.split(re.sub(r"\$\{?(\w+)\}?", lambda use: known.get(use[1], use[0])[:1000], text))
    except ValueError:
        raise InputError("ENV or ARG: a quote is not closed") from None
    if words[1:] and "=" not in words[0]:
        return {words[0]: " ".join(words[1:])}
    return dict(word.split("=", 1) for word in words if "=" in word)


def _exec_form(text: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        if isinstance(words := json.loads(text), list):
            return [str(word) for word in words]
    return ["sh", "-c", text]
