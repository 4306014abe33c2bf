"""Splits shell text into statements, whose words are still quoted and unexpanded."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvsim.util.errors import InputError

_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_WORD = rf"""(?:\${_PARENTHESES}|[^\s'"\\;&|<>]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+"""
_TOKEN = re.compile(
    r"(?P<space>[^\S\n]+|\\[^\S\n]*\n|`\n|#[^\n]*)"
    r"""|(?P<here><<-?[^\S\n]*(?P<quote>['"\\]?)(?P<mark>\w+)['"]?)"""
    rf"|(?P<redirect>(?P<arrow>(?:\d|&)?[<>]+&?)[^\S\n]*(?P<target>{_WORD})?)"
    rf"|(?P<end>&&|\|\||;;|[\n;&|])|(?P<word>\(\([^()\n]*\)\)|{_WORD})|(?P<unclosed>.)",
    re.DOTALL,
)
_OPENS_ARRAY = re.compile(r"\w+\+?=\(")
_KEYWORDS = ("do", "then", "else", "{")  # which a statement may follow on the same line
_FUNCTION = re.compile(r"(?:function ([\w-]+) ?(?:\(\))?|([\w-]+) ?\(\)) ?(\{)?")


@dataclass
class Statement:
    line: int
    words: list[str] = field(default_factory=list)
    after: str = "\n"  # the operator before it
    is_guarded: bool = False  # by a test before it, as in `[ -n "$X" ] && ...`
    is_background: bool = False
    target: str = ""  # the file that takes its output
    appends: bool = False
    here: str | None = None  # its here-document
    is_here_literal: bool = False


def function_named(words: list[str]) -> str | None:
    """If these words open a function."""
    found = _FUNCTION.fullmatch(" ".join(words[:4]))
    return found and (found[1] or found[2])


def _is_in_array(words: list[str]) -> bool:
    return any(map(_OPENS_ARRAY.match, words[:3])) and not words[-1].endswith(")")


def _without_subshell(words: list[str]) -> list[str]:
    if words[0].startswith("(") and not words[0].startswith("(("):
        words = [words[0][1:], *words[1:]]
    is_unbalanced = words[-1].endswith(")") and words[-1].count(")") > words[-1].count("(")
    if is_unbalanced and not any(map(_OPENS_ARRAY.match, words[:3])):
        words = [*words[:-1], words[-1][:-1]]
    return [word for word in words if word]


def _statements(text: str) -> Iterator[Statement]:
    """A here-document is filled in once its line has ended."""
    at, line = 0, 1
    current = Statement(line)
    awaited: list[tuple[Statement, str]] = []
    while token := _TOKEN.match(text, at):
        kind, start, at = token.lastgroup, at, token.end()
        if kind == "unclosed":
            raise InputError(f"line {line}: a {token[0]} is not closed; is the command cut short?")
        if kind == "word":
            current.line = current.line if current.words else line
            current.words.append(token[0])
        elif kind == "here":
            current.is_here_literal = bool(token["quote"])
            awaited.append((current, token["mark"]))
        elif kind == "redirect" and token["arrow"] in (">", ">>"):
            current.target, current.appends = token["target"] or "", token["arrow"] == ">>"
        words = current.words
        opens_block = kind == "word" and (
            words[0] in _KEYWORDS or (token[0][-1] == "{" and function_named(words))
        )
        if words and (opens_block or (kind == "end" and not _is_in_array(words))):
            current.words, current.is_background = _without_subshell(words), token[0] == "&"
            yield current
            is_guarded = token[0] == "||" or (token[0] == "&&" and words[0] in ("[", "[[", "test"))
            current = Statement(line, after=token[0], is_guarded=is_guarded)
        elif token[0] == ";;":
            current.after = ";;"
        while kind == "end" and token[0] == "\n" and awaited:
            owner, mark = awaited.pop(0)
            end = re.compile(rf"^[^\S\n]*{mark}[^\S\n]*\n", re.MULTILINE).search(text, at)
            if not end:
                raise InputError(f"line {line}: a here-document is not closed; is the script cut short?")
            owner.here, at = text[at : end.start()], end.end()
        line += text.count("\n", start, at)


def split_statements(text: str) -> list[Statement]:
    return [each for each in list(_statements(text + "\n")) if each.words]
