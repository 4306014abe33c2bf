"""Follows a shell script to its commands, and splits a command into flags. Nothing is run.

Keys and tokens are taken out here, so that no message or comment can show them.
"""

import ast
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import dropwhile
from operator import add, floordiv, mod, mul, sub
from typing import Any

from kvsim.engines.arguments import dashed
from kvsim.importers.files import Files
from kvsim.importers.launch import importable_engines
from kvsim.importers.statements import Statement, function_named, split_statements
from kvsim.util.errors import InputError
from kvsim.util.limits import MAX_COMMAND_CHARACTERS, MAX_UNROLLED_CHARACTERS

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_APPENDING = re.compile(r"([A-Za-z_]\w*)\+=(.*)", re.DOTALL)
_ARRAY = re.compile(r"(\w+)(\+?)=\((.*)", re.DOTALL)
_WHOLE_ARRAY = re.compile(r'"?\$(?:\{(\w+)\[[@*]\]\}|\{?[@*]\}?)"?')
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:\[([^\]]+)\])?(?:(:?[-=])([^{}]*))?\})")
_ARITHMETIC = re.compile(r"\$\(\(((?:[^()]|\([^()]*\))*)\)\)")
_SEQUENCE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}|(?:\$\(|`)seq (?:(\d{1,9}) )?(\d{1,9})[)`]")
_COUNTING = re.compile(r"\(\( *(\w+) *= *(\S+?) *; *\1 *<(=?) *(.+?) *; *(?:\1\+\+|\+\+\1) *\)\)")
_OPERATORS = {ast.Add: add, ast.Sub: sub, ast.Mult: mul, ast.Div: floordiv, ast.Mod: mod}
_DECLARATIONS = ("export", "local", "declare", "readonly")
_CLOSERS = {"for": "done", "while": "done", "until": "done", "{": "}"}
_PLACEMENT = re.compile("DEVICES|PORT")  # variables in which two workers differ
_WAITING = ("sleep", "echo")
COLOUR = re.compile(r"\x1b\[[\d;]*m")  # in text that was copied from a terminal
_MOST_PASSES = 256
_MOST_DEPTH = 32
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
    is_uncounted: bool = False  # a loop starts it anew, an unknown number of times
    branches: Mapping[object, int] = field(
        default_factory=dict
    )  # which one it is in, of each choice around it

    @property
    def placement(self) -> tuple[str, ...]:
        return tuple(text for key, text in self.variables.items() if _PLACEMENT.search(key))

    def excludes(self, other: "Command") -> bool:
        """Whether only one of the two can run."""
        return any(other.branches.get(choice, branch) != branch for choice, branch in self.branches.items())


def check_length(characters: int, most: int = MAX_COMMAND_CHARACTERS) -> None:
    if characters > most:
        raise InputError(f"passes the limit of {most:,} characters; keep only the commands")


@dataclass
class Budget:
    """Of one source, with all the scripts that it calls."""

    characters: int = 0


class Shell:
    """Variables come from the text's own assignments, never from this process's environment.

    No condition is tested, so every branch is read. A variable on which branches disagree becomes unknown.
    """

    def __init__(
        self,
        variables: Mapping[str, str],
        files: Files,
        budget: Budget,
        arguments: Sequence[str] | None = None,
    ) -> None:
        self._variables, self._files, self._budget = dict(variables), files, budget
        self._arrays: dict[str, list[str]] = {} if arguments is None else {"@": list(arguments)}
        self._functions: dict[str, list[Statement]] = {}
        self._conditions: list[object] = []  # the `if` and `case` statements that are open
        self._branches: dict[object, int] = {}
        self._depth = 0

    def commands(self, text: str) -> Iterator[Command]:
        check_length(len(text))
        self._spend(len(text))
        return self._block(split_statements(COLOUR.sub("", text)))

    def _spend(self, characters: int) -> None:
        self._budget.characters += characters
        check_length(self._budget.characters, MAX_UNROLLED_CHARACTERS)

    def _block(self, statements: list[Statement]) -> Iterator[Command]:
        self._depth += 1
        if self._depth > _MOST_DEPTH:
            raise InputError(
                f"loops, functions and sourced files nest beyond the limit of {_MOST_DEPTH} levels"
            )
        at, piped, fallbacks = 0, None, object()
        while at < len(statements):
            statement, end = statements[at], at
            first = statement.words[0]
            self._spend(sum(map(len, statement.words)) + len(self._variables) // 8 + 64)
            if self._conditions and (first in ("else", "elif") or statement.after == ";;"):
                self._branches[self._conditions[-1]] += 1
            if name := function_named(statement.words):
                at += not statement.words[-1].endswith("{")
                self._functions[name] = statements[at + 1 : (end := _end_of(statements, at, "}"))]
            elif first in ("for", "while", "until"):
                yield from self._loop(
                    statement, statements[at + 1 : (end := _end_of(statements, at, "done"))]
                )
            elif first == "done":
                raise InputError(f"line {statement.line}: `done` closes no `for` or `while` loop")
            elif first in ("fi", "esac"):
                if self._conditions:
                    del self._branches[self._conditions.pop()]
            elif first in ("if", "case"):
                self._conditions.append(object())
                self._branches[self._conditions[-1]] = 0
                if first == "if" and statement.words[1:]:
                    yield from self._simple(replace(statement, words=statement.words[1:]))
            else:
                if self._conditions and first.endswith(")") and "(" not in first and statement.words[1:]:
                    statement = replace(statement, words=statement.words[1:])  # after a pattern of `case`
                piped = self._write(statement, piped)
                fallbacks = fallbacks if statement.after == "||" else object()
                self._branches[fallbacks] = at
                yield from self._simple(statement)
                del self._branches[fallbacks]
            at = end + 1
        self._depth -= 1

    def _simple(self, statement: Statement) -> Iterator[Command]:
        raw, is_conditional = statement.words, bool(self._conditions) or statement.is_guarded
        if is_declared := raw[0] in _DECLARATIONS:
            raw = [word for word in raw[1:] if not word.startswith("-")]
        if raw and (array := _ARRAY.fullmatch(raw[0])):
            self._assign_array(array[1], bool(array[2]), [array[3], *raw[1:]], is_conditional)
            return
        if len(raw) == 1 and (inner := re.fullmatch(r'\w+="?\$\((?!\()(.* run .*)\)"?', raw[0], re.DOTALL)):
            yield from (replace(each, line=statement.line) for each in self.commands(inner[1]))
            return
        words = _without_secrets(self._words(raw))
        if len(words) == 1 and (added := _APPENDING.fullmatch(words[0])):
            words = [f"{added[1]}={self._variables.get(added[1], '')}{added[2]}"]
        assigned = {match[1]: match[2] for match in map(_ASSIGNMENT.fullmatch, words) if match}
        if is_declared or all(map(_ASSIGNMENT.fullmatch, words)):
            for name, value in assigned.items():
                is_open = is_conditional and self._variables.get(name, value) != value
                self._variables[name] = f"${name}" if is_open else value
        elif words[0] in ("source", ".") and words[1:] and (text := self._files.text(words[1])):
            yield from self.commands(text)
        elif words[0] == "eval":
            yield from (replace(each, line=statement.line) for each in self.commands(" ".join(words[1:])))
        elif words[0] == "unset":
            for name in self._variables.keys() & words[1:]:
                del self._variables[name]
                if is_conditional:
                    self._variables[name] = f"${name}"
        elif (call := list(dropwhile(_ASSIGNMENT.fullmatch, words)))[0] in self._functions:
            yield from self._call(call, assigned)
        else:
            yield Command(statement.line, words, self._variables | assigned, branches=dict(self._branches))

    def _assign_array(self, name: str, appends: bool, raw: list[str], is_conditional: bool) -> None:
        items = self._words([word for word in (*raw[:-1], raw[-1].removesuffix(")")) if word])
        earlier = self._arrays.get(name, [])
        if is_conditional and (appends or name in self._arrays):
            items, appends = [f"${{{name}[@]}}"], False
        self._arrays[name] = earlier + items if appends else items

    def _call(self, words: list[str], assigned: dict[str, str]) -> Iterator[Command]:
        outer_arguments, outer = (
            self._arrays.pop("@", None),
            {name: self._variables.get(name) for name in assigned},
        )
        name, *self._arrays["@"] = words
        self._variables |= assigned
        yield from self._block(self._functions[name])
        self._variables = {k: v for k, v in (self._variables | outer).items() if v is not None}
        del self._arrays["@"]
        self._arrays |= {} if outer_arguments is None else {"@": outer_arguments}

    def _loop(self, head: Statement, body: list[Statement]) -> Iterator[Command]:
        """A command that a later pass repeats exactly is a restart, unless nothing in the loop can end it."""
        name, values = self._passes(head.words)
        piles_up = values is not None and all(
            each.is_background or each.words[0] in (*_WAITING, "do") for each in body
        )
        seen: set[tuple[str, ...]] = set()
        for number, value in enumerate([f"${name}", f"${name}+1"] if values is None else values):
            self._variables[name] = value
            earlier = set(seen)
            for command in self._block(body):
                seen.add(identity := (*command.words, *command.placement))
                if piles_up or identity not in earlier:
                    yield replace(
                        command, is_uncounted=command.is_uncounted or (values is None and number > 0)
                    )

    def _passes(self, words: list[str]) -> tuple[str, list[str] | None]:
        """A loop's variable, and its values if they are known and few."""
        if words[0] == "for" and (counting := _COUNTING.fullmatch("".join(words[1:]))):
            name, low, is_closed, high = counting.groups()
            listed = self._words([f'"{{$(({low}))..$(({high}-{int(not is_closed)}))}}"'])
        elif words[0] == "for" and words[2:3] == ["in"]:
            name, listed = words[1], self._words(words[3:])
        else:
            return "_", None
        values: list[str] = []
        for word in listed:
            if found := _SEQUENCE.fullmatch(word):
                numbers = range(int(found[1] or found[3] or 1), int(found[2] or found[4]) + 1)
                values += map(str, numbers[: _MOST_PASSES + 1])
            elif re.search(r"[$`*{]", word):
                return name, None
            else:
                values.append(word)
        return name, values if len(values) <= _MOST_PASSES else None

    def _write(self, statement: Statement, piped: str | None) -> str | None:
        """Keep what `cat`, `echo`, `printf` or `tee` puts in a file. Gives the output, if it is known."""
        program, *raw = statement.words[statement.words[0] == "sudo" :] or [""]
        if program not in ("cat", "echo", "printf", "tee"):
            return None
        words, targets, appends = self._words(raw), [statement.target], statement.appends
        text = piped if statement.after == "|" else None
        if statement.here is not None:
            text = statement.here if statement.is_here_literal else self._fill(statement.here)
        if program == "echo":
            text = " ".join(word for word in words if word not in ("-e", "-n")) + "\n"
            text = text.replace("\\n", "\n") if "-e" in words else text
        elif program == "printf" and words:
            form, slots = words[0].replace("\\n", "\n"), max(words[0].count("%s"), 1)
            check_length(len(form) * len(words))
            rows = [words[at : at + slots] for at in range(1, len(words), slots)] or [[]]
            text = "".join(reduce(lambda line, word: line.replace("%s", word, 1), row, form) for row in rows)
        elif program == "tee":
            targets, appends = [word for word in raw if not word.startswith("-")], "-a" in raw
        for target in self._words(filter(None, targets)) if text is not None else ():
            self._files.written[target] = self._files.written.get(target, "") * appends + str(text)
        return text

    def _words(self, raw: Iterable[str]) -> list[str]:
        words: list[str] = []
        length = 0
        for word in raw:
            if (whole := _WHOLE_ARRAY.fullmatch(word)) and (whole[1] or "@") in self._arrays:
                added = self._arrays[whole[1] or "@"]
            else:
                added = self._expand(word)
            check_length(length := length + sum(map(len, added)) + len(added))
            words += added
        self._spend(length)
        return words

    def _expand(self, word: str) -> list[str]:
        try:
            plain = " ".join(shlex.split(word.replace("\\\n", ""))) if re.search(r"['\"\\]", word) else word
        except ValueError:  # inside $( )
            plain = word
        if re.match(r"(\w+\+?=)?'", word):
            return [plain]
        filled = self._fill(plain)
        return filled.split() if word.startswith("$") and not filled.startswith("$(") else [filled]

    def _fill(self, text: str) -> str:
        length = 0

        def value(use: re.Match[str]) -> str:
            nonlocal length
            name, index = use[1] or use[2], use[3]
            found = self._variables.get(name)
            if name.isdecimal() or index:
                items = self._arrays.get(name if index else "@", [])
                place = self._evaluate(index or f"{name}-1")
                found = items[int(place)] if place.isdecimal() and int(place) < len(items) else None
                found = " ".join(items) if index in ("@", "*") and items else found
            if (operator := use[4]) and (found is None or (not found and operator[0] == ":")):
                found = use[5]
                if operator[-1] == "=":
                    self._variables[name] = found
            found = use[0] if found is None else found
            check_length(length := length + len(found))
            return found

        text = re.sub(
            r"\$\{#(\w+)\[@\]\}", lambda use: str(len(self._arrays.get(use[1], ())) or use[0]), text
        )
        return _ARITHMETIC.sub(lambda sum_: self._evaluate(sum_[1]), _VARIABLE.sub(value, text))

    def _evaluate(self, expression: str) -> str:
        """Whole-number arithmetic. What cannot be worked out stays, with the values that are known."""
        expression = re.sub(
            r"\$?([A-Za-z_]\w*)", lambda use: self._variables.get(use[1], use[0])[:40], expression[:200]
        )
        try:
            return str(_number(ast.parse(expression.strip(), mode="eval").body))
        except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
            return f"$(({expression.replace(' ', '')}))"


def _number(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return int(_OPERATORS[type(node.op)](_number(node.left), _number(node.right)))
    raise ValueError


def _end_of(statements: list[Statement], start: int, closer: str) -> int:
    """The statement that closes the block which opens at `start`."""
    depth = 0
    for at in range(start, len(statements)):
        words = statements[at].words
        opener = "{" if words[-1].endswith("{") and function_named(words) else words[0]
        depth += (_CLOSERS.get(opener) == closer) - (words[0] == closer)
        if depth <= 0:
            return at
    line = statements[min(start, len(statements) - 1)].line
    raise InputError(f"line {line}: has no `{closer}` to close it; is the script cut short?")


_CUMULATIVE_FLAGS = ("l2-adapter",)  # each use adds one


def parse_flags(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags, of which a repeated one keeps its last value, and the words before the first."""
    values: dict[str, list[str]] = {}
    current = leading = list[str]()
    for word in _without_secrets(words):
        if flag := _FLAG.fullmatch(word):
            earlier = values.get(flag[1], []) if flag[1] in _CUMULATIVE_FLAGS else []
            current = values[flag[1]] = earlier if flag[2] is None else [*earlier, flag[2]]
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
