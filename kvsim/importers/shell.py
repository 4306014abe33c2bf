"""Splits shell text into commands, and a command into flags. Nothing is run.

Keys and tokens are taken out here, so that no message or comment can show them.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvsim.engines.arguments import dashed
from kvsim.importers.launch import importable_engines
from kvsim.util.errors import InputError
from kvsim.util.limits import MAX_COMMAND_CHARACTERS

_WORD = r"""(?:[^\s'"\\;&|<>]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+"""
_TOKEN = re.compile(
    rf"(?P<space>[^\S\n]+|\\[^\S\n]*\n|`\n|#[^\n]*|(?:\d|&)?[<>]+&?[^\S\n]*(?:{_WORD})?)"
    rf"|(?P<end>[\n;&|])|(?P<word>{_WORD})|(?P<unclosed>.)",
    re.DOTALL,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_DOCKER_ASSIGNMENT = re.compile(rf"--env={_ASSIGNMENT.pattern}", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^{}]*))?\})")
_FLAG = re.compile(r"--?([A-Za-z][^=\s]*)(?:=(.*))?", re.DOTALL)
_SECRET_FLAG = re.compile(
    r"--?(?:[\w.-]*[-_.])?(?:api-?)?(?:keys?|token|secret|password|passwd|pass|credentials?|auth|headers?)(=.*)?",
    re.IGNORECASE | re.DOTALL,
)
_URL_SECRET = re.compile(r"(?<=://)[^/\s]*@|(?<=[?&])((?:\w*token|\w*key|sig\w*)=)[^&\s]*", re.IGNORECASE)
_LONG_FLAG = re.compile(r"--[a-z][a-z0-9]*([-_.][a-z0-9]+)*(=.*)?", re.DOTALL)
_HIDDEN = "hidden"


@dataclass(frozen=True)
class Command:
    line: int
    words: list[str]
    variables: dict[str, str]


def split_commands(text: str, inherited: Mapping[str, str]) -> Iterator[Command]:
    """Variables come from the text's own assignments, never from this process's environment."""
    _check_length(len(text))
    variables = dict(inherited)
    words: list[str] = []
    line = start = 1
    length = 0
    for token in _TOKEN.finditer(text + "\n"):
        if token.lastgroup == "unclosed":
            raise InputError(f"line {line}: a {token[0]} is not closed; is the command cut short?")
        if token.lastgroup == "word":
            start = start if words else line
            added = _expand(token[0], variables)
            _check_length(length := length + sum(map(len, added)))
            words += added
        elif token.lastgroup == "end" and words:
            words = _without_secrets(words)
            assigned = {match[1]: match[2] for match in map(_ASSIGNMENT.fullmatch, words) if match}
            assigned |= {match[1]: match[2] for match in map(_DOCKER_ASSIGNMENT.fullmatch, words) if match}
            if words[0] == "export" or all(map(_ASSIGNMENT.fullmatch, words)):
                variables = variables | assigned
            else:
                yield Command(start, words, variables | assigned)
            words = []
        line += token[0].count("\n")


def _check_length(characters: int) -> None:
    if characters > MAX_COMMAND_CHARACTERS:
        raise InputError(f"passes the limit of {MAX_COMMAND_CHARACTERS:,} characters; keep only the commands")


def _expand(word: str, variables: dict[str, str]) -> list[str]:
    length = 0

    def value(match: re.Match[str]) -> str:
        nonlocal length
        text = variables.get(match[1] or match[2], match[0] if match[3] is None else match[3])
        _check_length(length := length + len(text))
        return text

    (plain,) = shlex.split(word.replace("\\\n", "")) or [""]
    expanded = plain if word.startswith("'") else _VARIABLE.sub(value, plain)
    return expanded.split() if word.startswith("$") else [expanded]


def parse_flags(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags, of which a repeated one keeps its last value, and the words before the first."""
    values: dict[str, list[str]] = {}
    current = leading = list[str]()
    for word in _without_secrets(words):
        if flag := _FLAG.fullmatch(word):
            current = values[flag[1]] = [] if flag[2] is None else [flag[2]]
        else:
            current.append(word)
    return {
        name: each if len(each) > 1 else each[0] if each else True for name, each in values.items()
    }, leading


def _without_secrets(words: Iterable[str]) -> list[str]:
    """The values of a flag such as --api-key are taken out, however much they look like flags."""
    kept: list[str] = []
    values_seen: int | None = None  # of the secret flag before this word
    takes_several = False
    for word in words:
        if values_seen is not None and not _is_flag(word, is_value_due=not values_seen):
            values_seen = values_seen + 1 if takes_several else None
        elif secret := _SECRET_FLAG.fullmatch(word):
            name = word.partition("=")[0]
            kept.append(f"{name}={_HIDDEN}")
            values_seen, takes_several = None if secret[1] else 0, "api" in name.lower()
        else:
            kept.append(_URL_SECRET.sub(r"\1", word))
            values_seen = None
    return kept


def _is_flag(word: str, *, is_value_due: bool) -> bool:
    name = dashed(word.partition("=")[0].partition(".")[0].lstrip("-")).removeprefix("no-")
    is_known = any(name in each.short_flags or name in each.names for each in importable_engines().values())
    return (word.startswith("-") and is_known) or (not is_value_due and bool(_LONG_FLAG.fullmatch(word)))
