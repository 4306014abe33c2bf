"""Between plain data and frozen dataclasses: reads tables by the fields' annotations, and writes them back.

A field's parser is the last item of its `Annotated`. Tables are checked by pydantic's core, imported at first use:
pydantic's models would add 30 ms more to every command.
"""

import dataclasses
import difflib
import json
import os
import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from functools import cache, partial
from types import MappingProxyType, NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from kvsim.util import units
from kvsim.util.errors import InputError, located
from kvsim.util.terminal import escape_controls
from kvsim.util.units import expected

Parser = Callable[[Any], Any]
T = TypeVar("T")

Count = Annotated[int, partial(units.parse_whole, least=1, most=2**30)]
Whole = Annotated[int, partial(units.parse_whole, most=2**30)]
Total = Annotated[int, units.parse_whole]
Number = Annotated[float, units.parse_number]
Fraction = Annotated[float, units.parse_fraction]
Bytes = Annotated[int, units.parse_bytes]
BytesPerSecond = Annotated[float, units.parse_bytes_per_s]
Seconds = Annotated[float, units.parse_seconds]

_PUNCTUATION = re.compile(r"[\s_-]+")
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


def fold(name: object) -> str:
    """A name without the differences of case and punctuation that mean nothing."""
    return _PUNCTUATION.sub("", str(name).lower())


def suggest(name: object, known: Iterable[str], otherwise: str = "") -> str:
    """The cure for an unknown name: the nearest known one, or else all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1)
    return f"did you mean {nearest[0]}?" if nearest else otherwise or f"choose from {', '.join(names)}"


def choice(names: Iterable[str], aliases: Mapping[str, str] | None = None) -> Parser:
    names = tuple(names)
    by_fold = {fold(name): name for name in names} | {fold(k): v for k, v in (aliases or {}).items()}

    def parse(value: object) -> str:
        if fold(value) not in by_fold:
            raise expected(f"one of {', '.join(names)}", value)
        return by_fold[fold(value)]

    return parse


def parse_boolean(value: object) -> bool:
    if (word := str(value).strip().lower()) not in _BOOLEANS:
        raise expected("true or false", value)
    return _BOOLEANS[word]


def parse_text(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise expected("text", value)
    return text


def parse_label(value: object) -> str:
    """A name that tables and terminals will show."""
    return escape_controls(parse_text(value))


Label = Annotated[str, parse_label]


def parse_table(value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise expected("a table", value)
    return value


def parse_list(parse: Parser, value: object) -> tuple[Any, ...]:
    """A list, a single item, or items with commas between them."""
    if isinstance(value, str):
        value = [item.strip() for item in value.strip("[] ").split(",") if item.strip()]
    is_single = isinstance(value, Mapping) or not isinstance(value, Iterable)
    items: Any = [value] if is_single else value
    return tuple(parse(item) for item in items)


def _parse_named(parse: Parser, value: object) -> dict[str, Any]:
    parsed = {}
    for name, item in parse_table(value).items():
        with located(name):
            parsed[name] = parse(item)
    return parsed


def _parser(annotation: Any) -> Parser:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return annotation.__metadata__[-1]
    if origin in (Union, UnionType):
        (only,) = (argument for argument in arguments if argument is not NoneType)
        return _parser(only)
    if origin is Literal:
        return choice(arguments)
    if origin is tuple:
        return partial(parse_list, _parser(arguments[0]))
    if origin is dict:
        return partial(_parse_named, _parser(arguments[1]))
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return partial(build, annotation)
    return {bool: parse_boolean, str: parse_text}[annotation]


def _parse_member(parse: Parser, value: object) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        # pydantic copies an error's text as UTF-8, which a quoted file name need not be.
        raise ValueError from error


def table_parser(known: Mapping[str, Parser], required: Container[str] = ()) -> Parser:
    """Reads a table of these keys into a dict, each value by its parser. A message names one fault."""
    from pydantic_core import SchemaValidator, ValidationError, core_schema

    members = {
        key: core_schema.typed_dict_field(
            core_schema.no_info_plain_validator_function(partial(_parse_member, parse)),
            required=key in required,
        )
        for key, parse in known.items()
    }
    validator = SchemaValidator(core_schema.typed_dict_schema(members, extra_behavior="forbid"))

    def parse(table: object) -> dict[str, Any]:
        try:
            return validator.validate_python(parse_table(table))
        except ValidationError as error:
            raise _first_fault(error.errors(), known) from None

    return parse


def _first_fault(faults: Sequence[Mapping[str, Any]], known: Collection[str]) -> Exception:
    """An unknown key comes first, since a misspelt one is also missing."""
    if unknown := [fault["loc"][0] for fault in faults if fault["loc"] and fault["loc"][0] not in known]:
        return InputError(f"unknown key {unknown[0]}; {suggest(unknown[0], known)}")
    for fault in faults:
        if fault["type"] == "value_error":
            cause = fault["ctx"]["error"].__cause__
            return cause.at(fault["loc"][0]) if isinstance(cause, InputError) else cause
        if fault["type"] != "missing":
            return InputError("has a key that is not valid text")
    return InputError(f"add {', '.join(sorted(fault['loc'][0] for fault in faults))}")


def parsers(cls: Any) -> Mapping[str, Parser]:
    return _parsers(cls)  # mypy takes a class that is passed straight to a cache for unhashable


@cache
def _parsers(cls: Any) -> Mapping[str, Parser]:
    return MappingProxyType({field.name: _parser(field.type) for field in dataclasses.fields(cls)})


@cache
def _members_parser(cls: Any) -> Parser:
    return table_parser(parsers(cls), required_keys(cls))


def build(cls: Callable[..., T], table: object) -> T:
    return cls(**_members_parser(cls)(table))


def required_keys(cls: Any) -> set[str]:
    return set(parsers(cls)) - set(_defaults(cls))


def _defaults(cls: Any) -> dict[str, Any]:
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(cls)
        if field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
    }


def plain(value: Any) -> Any:
    """What JSON and TOML can hold, and the value's own parser reads back. Defaults are left out."""
    if hasattr(value, "as_plain"):
        return value.as_plain()
    if dataclasses.is_dataclass(value):
        defaults = _defaults(value)
        members = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return plain({k: v for k, v in members.items() if k not in defaults or v != defaults[k]})
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple | list) else value


def to_json(value: Any, *, indent: int | None = 2) -> str:
    """JSON that any parser reads: null for NaN and the infinities, and numpy's numbers as plain ones."""
    from pydantic_core import to_jsonable_python

    data = to_jsonable_python(value, inf_nan_mode="null", fallback=_as_builtin)
    return json.dumps(data, indent=indent, allow_nan=False)


def _as_builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist()
