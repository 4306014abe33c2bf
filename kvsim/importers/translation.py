"""A scenario's settings as they are gathered, with what was guessed and what could not be carried over."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvsim.config.schema import SIZE_FORMS
from kvsim.importers.options import Options
from kvsim.importers.spelling import dashed
from kvsim.scenario.keys import PARSERS
from kvsim.util.errors import InputError
from kvsim.util.fields import plain

_OFF = ("false", "0", "0.0", "none", "off", "no", "", "[]", "{}")


@dataclass(frozen=True)
class Unmodelled:
    """A feature that would change the results, and the option that turns it on."""

    feature: str
    harmless: str = ""  # values that leave it off, with spaces between them
    is_fatal: bool = False  # it changes what fits or what is cached


@dataclass
class Translation:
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
            self.put(key, options.take(aliases, PARSERS[key]))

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
