"""The flags and variables that a server was started with, and the settings that they are translated into."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from kvsim.config.schema import SIZE_FORMS
from kvsim.util.errors import InputError
from kvsim.util.fields import Parser, fold, located, parse_boolean, parse_table, plain
from kvsim.util.units import expected, parse_whole

parse_count = partial(parse_whole, least=1, most=2**30)
_OFF = ("false", "0", "0.0", "none", "off", "no", "", "[]", "{}")


def dashed(flag: str) -> str:
    return flag.lower().replace("_", "-")


def parse_word(value: object) -> str:
    if isinstance(value, Mapping | list | bool):
        raise expected("a single value", value)
    return str(value).strip()


def parse_kv_dtype(value: object) -> str | None:
    name = parse_word(value).lower()
    if name.startswith("fp8"):
        return "fp8"
    if name not in ("auto", "bf16", "bfloat16", "fp16", "float16", "half"):
        raise InputError(f"a KV cache in {name} is not modelled; kvsim has bf16 and fp8")
    return None if name == "auto" else "bf16"


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


class Options:
    """Flags, variables or a recipe's fields, with a record of which were read.

    Names match whatever their case, dashes and underscores. A null counts as absent.
    """

    def __init__(self, table: Mapping[str, Any] | None = None, place: str = "") -> None:
        self.place = place
        self._values = {name: value for name, value in (table or {}).items() if value is not None}
        self._spellings: dict[str, list[str]] = {}
        self.respell(lambda name: name)
        self._read: set[str] = set()
        self._opened: dict[str, list[Options]] = {}

    def respell(self, meaning: Callable[[str], str]) -> None:
        """Find each name under the one that it stands for."""
        self._spellings = {}
        for name in self._values:
            self._spellings.setdefault(fold(meaning(name)), []).append(name)

    def __bool__(self) -> bool:
        return bool(self._values)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._spellings

    def place_of(self, name: str) -> str:
        return f"{self.place}.{name}" if self.place else name

    def peek(self, name: str) -> Any:
        """A value that stays among the unused."""
        return self._values[self._spellings[fold(name)][0]] if name in self else None

    def take(self, names: str, parse: Parser = parse_word, default: Any = None) -> Any:
        """`names` are one option's aliases, with spaces between them."""
        found = {}
        for name in (each for alias in names.split() for each in self._spellings.get(fold(alias), ())):
            self._read.add(name)
            with located(self.place_of(name)):
                found[name] = parse(self._values[name])
        first = next(iter(found.values()), default)
        if any(value != first for value in found.values()):
            raise InputError(f"{' and '.join(map(self.place_of, found))} disagree; keep one")
        return first

    def switch(self, names: str) -> bool | None:
        """A boolean, which `no-` before its name turns off."""
        is_on = self.take(names, parse_boolean)
        return False if self.take(" ".join(f"no-{name}" for name in names.split()), parse_boolean) else is_on

    def table(self, name: str) -> "Options":
        """A map, JSON in a string, or flags such as `name.key`. Empty if there is none."""
        if name not in self._opened:
            table = dict(self.take(name, parse_map, {}))
            for dotted, value in self._values.items():
                head, dot, rest = dotted.partition(".")
                if dot and fold(head) == fold(name):
                    self._read.add(dotted)
                    table[rest] = value
            self._opened[name] = [Options(table, self.place_of(name))]
        return self._opened[name][0]

    def prefixed(self, prefix: str) -> "Options":
        """The variables that start so, under the rest of their names."""
        if prefix not in self._opened:
            own = {name: value for name, value in self._values.items() if name.upper().startswith(prefix)}
            self._read.update(own)
            table = {name[len(prefix) :]: value for name, value in own.items()}
            self._opened[prefix] = [Options(table, self.place_of(f"{prefix}*"))]
        return self._opened[prefix][0]

    def tables(self, name: str) -> list["Options"]:
        if name not in self._opened:
            maps = self.take(name, lambda items: [parse_map(item) for item in as_list(items)], [])
            place = self.place_of(name)
            self._opened[name] = [Options(each, f"{place}[{index}]") for index, each in enumerate(maps)]
        return self._opened[name]

    def unused(self) -> Iterator[tuple[str, str]]:
        """The place and the name of each. Never the value, which may be a key or a token."""
        yield from ((self.place, name) for name in self._values if name not in self._read)
        for tables in self._opened.values():
            for table in tables:
                yield from table.unused()


def parse_map(value: object) -> Mapping[str, Any]:
    if not isinstance(value, str):
        return parse_table(value)
    try:
        return parse_table(json.loads(value))
    except (json.JSONDecodeError, RecursionError):
        raise InputError("expected a map, or a JSON object in quotes") from None  # which may hold a password
    except ValueError as error:
        raise InputError(str(error)[:120]) from None


@dataclass
class Server:
    """The workers of one role."""

    flags: Options
    environments: tuple[Options, ...] = ()  # the first that sets a variable counts
    workers: int = 1
    gpus: int | None = None  # of one worker, where a scheduler was told
    publishes_events: bool = False  # of its cache, where a launcher adds the flag for that

    def variable(self, name: str, parse: Parser = parse_word) -> Any:
        values = [each.take(name, parse) for each in self.environments if name in each]
        return values[0] if values else None


class Unmodelled(NamedTuple):
    """A feature that would change the results, and the option that turns it on."""

    feature: str
    harmless: str = ""  # values that leave it off, with spaces between them
    is_fatal: bool = False  # it changes what fits or what is cached


Refused = partial(Unmodelled, is_fatal=True)


@dataclass
class Translation:
    """A scenario's settings as they are gathered, with what was guessed and what could not be carried over."""

    parsers: Mapping[str, Parser]  # of every scenario key
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    guesses: dict[str, str] = field(default_factory=dict)  # the reason for each
    warnings: list[str] = field(default_factory=list)

    def put(self, key: str, value: Any) -> None:
        """None leaves the key as it is. A size replaces its other forms."""
        if value is None:
            return
        for form in next((forms for forms in SIZE_FORMS if key in forms), (key,)):
            self.settings.pop(form, None)
            self.guesses.pop(form, None)
        self.settings[key] = plain(value)

    def guess(self, key: str, value: Any, reason: str) -> None:
        self.put(key, value)
        self.guesses[key] = reason

    def copy(self, options: Options, section: str, names: Mapping[str, str]) -> None:
        """For options that mean just what a key means. `names` has each key's aliases."""
        for name, aliases in names.items():
            key = f"{section}.{name}"
            self.put(key, options.take(aliases, self.parsers[key]))

    def warn(self, text: str) -> None:
        self.warnings.append(text)

    def check(self, options: Options, features: Mapping[str, Unmodelled]) -> None:
        for name, each in features.items():
            value = options.peek(name)
            if value is None or dashed(str(value).strip()) in (*_OFF, *dashed(each.harmless).split()):
                continue
            if each.is_fatal:
                raise InputError(f"{options.place_of(name)}: {each.feature} is not modelled; remove it")
            self.warn(f"{name}: {each.feature} is not modelled, and is left out")
