"""A batch of records as one flat array of JSON tokens, and checked access to its fields, a column at a time."""

import json
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvsim.trace.chains import IdRuns
from kvsim.trace.columns import offsets_of, ranges
from kvsim.util import limits
from kvsim_kernels.jit import Floats, Ints
from kvsim_kernels.scan.state import Kind

Mask = NDArray[np.bool_]

VALUE = np.dtype(
    [("kind", "u1"), ("key", "u1"), ("parent", "i4"), ("file", "i4"), ("line", "i8"), ("number", "f8")]
)
"""`number` is a label's code for TEXT, and the first run for IDS. A parent comes before its children."""

ABSENT = -1
"""The place of a missing value, where every batch has a null; also the code of a missing label."""

_DECIMAL = re.compile(r"[+-]?\d+(\.\d*)?([eE][+-]?\d+)?")
_FIGURE = re.compile(r"[\d\s.,:/+\-TZeE%]*(?:(?<=\d) ?[A-Za-z]{1,3})?")
_DESCRIPTIONS = {
    Kind.OBJECT: "an object",
    Kind.LIST: "a list",
    Kind.IDS: "a list",
    Kind.FALSE: "false",
    Kind.TRUE: "true",
    Kind.NULL: "null",
    Kind.OTHER: "of a type or size that kvsim does not read",
}


class Keys:
    """The keys whose values are kept. Their codes count from 1, and those that hold block ids come first."""

    def __init__(
        self, id_keys: Iterable[str], others: Iterable[str], respell: Callable[[str], str] = str
    ) -> None:
        self._respell = respell
        self.id_keys = tuple(dict.fromkeys(id_keys))
        self.codes = {key: code for code, key in enumerate(dict.fromkeys((*self.id_keys, *others)), 1)}
        assert len(self.codes) <= np.iinfo(VALUE["key"]).max

    def of_columns(self, names: list[str]) -> list[str]:
        """The key that each column of a table stands for, unless another column has that very name."""
        keys = [name if name in self.codes else self._respell(name) for name in names]
        return [key if keys.count(key) == 1 else name for name, key in zip(names, keys, strict=True)]


class Labels:
    """The distinct strings of a trace, numbered as they come."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._codes: dict[str, int] = {}

    def code(self, text: str) -> int:
        code = self._codes.setdefault(text, len(self.texts))
        if code == len(self.texts):
            self.texts.append(text)
        return code


class BadValues(Exception):
    """Values that spoil their records. The message is about the first."""

    def __init__(self, places: Ints, message: str) -> None:
        super().__init__(message)
        self.places = places


@dataclass(eq=False)
class TokenBatch:
    values: NDArray[Any]  # of VALUE, and one null at the end
    first_id: Ints  # the runs of all IDS values, in their order
    length: Ints
    labels: Labels
    keys: Keys

    @classmethod
    def of(
        cls, values: NDArray[Any], first_id: Ints, length: Ints, labels: Labels, keys: Keys
    ) -> "TokenBatch":
        null = np.array([(Kind.NULL, 0, -1, 0, 0, 0)], VALUE)
        return cls(np.concatenate((values, null)), first_id, length, labels, keys)

    @cached_property
    def key_codes(self) -> NDArray[np.uint8]:
        return self.values["key"].copy()

    @cached_property
    def _key_counts(self) -> Ints:
        return np.bincount(self.key_codes, minlength=len(self.keys.codes) + 1)

    def present(self, keys: Iterable[str]) -> list[str]:
        """Those that any value has, at any depth."""
        return [key for key in keys if self._key_counts[self.keys.codes[key]]]

    @cached_property
    def first_runs(self) -> tuple[Ints, Ints]:
        """The places of the IDS values, and the runs at which they start and the last one ends."""
        lists = np.flatnonzero(self.values["kind"] == Kind.IDS)
        return lists, np.append(self.values["number"][lists].astype(np.int64), len(self.length))

    def records(self) -> "Field":
        return Field(self, np.flatnonzero(self.values["parent"][:-1] < 0))

    def record_of(self, places: Ints) -> Ints:
        while ((parents := self.values["parent"][places]) >= 0).any():
            places = np.where(parents >= 0, parents, places)
        return places


@dataclass(frozen=True, eq=False)
class Field:
    """One value, or none, for each of some objects. A method that meets the wrong kind raises `BadValues`."""

    batch: TokenBatch
    places: Ints
    name: str = "a record"
    owners: Ints | None = None

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, key: str) -> "Field":
        self._expect(Kind.OBJECT, "an object")
        holders = np.flatnonzero(self.batch.key_codes == self.batch.keys.codes[key])
        child = np.full(len(self.batch.values), ABSENT, np.int32)
        child[self.batch.values["parent"][holders]] = holders
        return Field(self.batch, child[self.places].astype(np.int64), f'"{key}"', self.places)

    def first_of(self, keys: Iterable[str]) -> "Field":
        """For each object, its value under the first of these keys that it has."""
        first, *others = keys
        found = self[first]
        for key in self.batch.present(others):
            if (other := self[key]).given.any():
                found = found.otherwise(other) if found.given.any() else other
        return found

    def take(self, chosen: Mask | Ints) -> "Field":
        return Field(
            self.batch, self.places[chosen], self.name, None if self.owners is None else self.owners[chosen]
        )

    def only(self, kind: Kind) -> "Field":
        """Takes values of any other kind for missing."""
        return self.where(self.kinds == kind)

    def where(self, kept: Mask) -> "Field":
        """Takes the other values for missing."""
        return Field(self.batch, np.where(kept, self.places, ABSENT), self.name, self.owners)

    def otherwise(self, other: "Field") -> "Field":
        return Field(self.batch, np.where(self.given, self.places, other.places), self.name, self.owners)

    def column(self, name: str) -> NDArray[Any]:
        return self.batch.values[name][self.places]

    @cached_property
    def kinds(self) -> NDArray[np.uint8]:
        return self.column("kind")

    @property
    def given(self) -> Mask:
        return self.kinds != Kind.NULL

    def refuse(self, bad: Mask, rule: str) -> None:
        """Raise if any is `bad`, with a message that shows the first such value and then `rule`."""
        if bad.any():
            places = self.places[bad]
            shown = self._show(places[0])
            if self.owners is not None:
                places = np.where(places == ABSENT, self.owners[bad], places)
            raise BadValues(places, f"{self.name} is {shown}, but {rule}")

    def _show(self, place: int) -> str:
        value = self.batch.values[place]
        if place == ABSENT:
            return "missing"
        if value["kind"] == Kind.NUMBER:
            return "NaN" if math.isnan(value["number"]) else f"{value['number']:.15g}"
        if value["kind"] == Kind.TEXT:
            return shown_text(self.batch.labels.texts[int(value["number"])])
        return _DESCRIPTIONS[Kind(value["kind"])]

    def _expect(self, kind: Kind, what: str) -> None:
        self.refuse(self.given & (self.kinds != kind), f"must be {what}")

    def required(self, cure: str = "is needed") -> "Field":
        self.refuse(~self.given, cure)
        return self

    def numbers(self, what: str = "a number", from_text: Callable[[str], float] | None = None) -> Floats:
        """Finite numbers, also from quoted ones, and NaN where there is none."""
        numbers = np.where(self.kinds == Kind.NUMBER, self.column("number"), np.nan)
        quoted = self.kinds == Kind.TEXT
        codes, which = np.unique(self.column("number")[quoted].astype(np.int64), return_inverse=True)
        numbers[quoted] = np.array(
            [(from_text or _decimal)(self.batch.labels.texts[code]) for code in codes]
        )[which]
        self.refuse(self.given & ~np.isfinite(numbers), f"must be {what}")
        return numbers

    def tokens(self, least: int = 0) -> Ints:
        """Counts of tokens, and 0 where there is none."""
        what = f"a whole number of tokens from {least} to {limits.MAX_REQUEST_TOKENS:,}"
        counts = np.nan_to_num(self.numbers(what))
        wrong = (counts < least) | (counts > limits.MAX_REQUEST_TOKENS) | (counts != np.floor(counts))
        self.refuse(self.given & wrong, f"must be {what}")
        return counts.astype(np.int64)

    def seconds(self, per_second: int = 1, *, signed: bool = False) -> Floats:
        """Lengths of time, and NaN where there is none."""
        what = f"a number of {'seconds' if per_second == 1 else 'milliseconds'}"
        times_s = self.numbers(what) / per_second
        self.refuse((times_s < 0) & (not signed), "cannot be negative")
        self.refuse(abs(times_s) > limits.MAX_TRACE_SPAN_S, f"must be {what}, within the limit of ten years")
        return times_s

    def instants(self, per_second: int) -> Floats:
        """Points in time, in the format's unit, and NaN where there is none. ISO 8601 dates count from 1970."""
        instants = self.numbers("a number or an ISO 8601 time", lambda text: instant_of(text, per_second))
        self.refuse(instants < 0, "cannot be negative")
        return instants

    def codes(self) -> Ints:
        """Names, which may be whole numbers, as codes in `Labels`; ABSENT where there is none."""
        numbers, numeric = self.column("number"), self.kinds == Kind.NUMBER
        self.refuse(
            self.given & (self.kinds != Kind.TEXT) & ~(numeric & np.isfinite(numbers)), "must be a name"
        )
        codes = np.where(self.kinds == Kind.TEXT, numbers, ABSENT).astype(np.int64)
        distinct, which = np.unique(numbers[numeric], return_inverse=True)
        named = [self.batch.labels.code(repr(number).removesuffix(".0")) for number in distinct.tolist()]
        codes[numeric] = np.array(named, np.int64)[which]
        return codes

    def equals(self, text: str) -> Mask:
        return (self.kinds == Kind.TEXT) & (self.column("number") == self.batch.labels.code(text))

    def is_among(self, texts: Iterable[str]) -> Mask:
        return np.logical_or.reduce([self.equals(text) for text in texts])

    def items(self) -> tuple["Field", Ints]:
        """The objects in these lists, end to end, and how many each list has."""
        items, counts = self.elements()
        items.refuse(items.kinds != Kind.OBJECT, "must be an object")
        return items, counts

    def elements(self) -> tuple["Field", Ints]:
        """The values in these lists, end to end, and how many each list has."""
        self._expect(Kind.LIST, "a list")
        row = np.full(len(self.batch.values) + 1, -1)
        row[self.places[self.given]] = np.flatnonzero(self.given)
        rows = row[self.batch.values["parent"]]
        places = np.flatnonzero(rows >= 0)
        items = Field(self.batch, places[np.argsort(rows[places], kind="stable")], f"an item of {self.name}")
        return items, np.bincount(rows[places], minlength=len(self))

    def ids(self) -> IdRuns:
        """Lists of block ids, empty where there is none."""
        self._expect(Kind.IDS, "a list of ids")
        batch, (lists, first_runs) = self.batch, self.batch.first_runs
        wanted = np.zeros(len(batch.values), bool)
        wanted[self.places[self.given]] = True
        strays = Field(batch, np.flatnonzero(wanted[batch.values["parent"]]), f"an item of {self.name}")
        strays.refuse(np.ones(len(strays), bool), "must be a whole number or a string")
        index = np.searchsorted(lists, self.places)
        starts = first_runs[index]
        counts = first_runs[index + self.given] - starts
        # Nearly always these are all the lists in order, and copying their runs would double the memory.
        in_order = (starts == offsets_of(counts)[:-1])[self.given].all()
        runs = slice(counts.sum()) if in_order else ranges(starts, counts)
        return IdRuns(offsets_of(counts), batch.first_id[runs], batch.length[runs])


def shown_text(text: str) -> str:
    """For a message. Only what looks like a number or a time is quoted, since a stray value may be a prompt."""
    return json.dumps(text) if len(text) <= 40 and _FIGURE.fullmatch(text) else "text"


def _decimal(text: str) -> float:
    return float(text) if _DECIMAL.fullmatch(text.strip()) else math.nan


def instant_of(text: str, per_second: int) -> float:
    if not math.isnan(number := _decimal(text)):
        return number
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return math.nan
    since_1970 = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
    return (since_1970 // since_1970.resolution) * per_second / 10**6
