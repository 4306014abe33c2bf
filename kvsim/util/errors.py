"""What kvsim raises and warns with."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from kvsim.util.terminal import escape_controls


class _Escaped(Exception):
    """Messages quote users' files, and end up in a terminal."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(escape_controls(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(_Escaped, ValueError):
    """Bad input. The message names the file, the place and the cure; the command line exits 2 with it.

    The message is for people, and its wording may change. Code that reacts to an error reads these:

    - `key`: the dotted setting at fault, such as `serving.tp`, or None.
    - `code`: the kind of fault, such as `not_modelled`, or None where no caller tells it from others.
    - `places`: what `at` has put before the message, outermost first; `reason` is the message without them.
    """

    def __init__(self, message: str, *, key: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.key, self.code = key, code
        self.places: tuple[str, ...] = ()
        self.reason = str(self)

    def at(self, place: object, *, key: str | None = None) -> "InputError":
        """The same error, with a file or a key before its message. A key that it already has stays."""
        error = InputError(f"{place}: {self}", key=self.key or key, code=self.code)
        error.places, error.reason = (str(place), *self.places), self.reason
        return error


@contextmanager
def located(place: object, *, key: str | None = None) -> Iterator[None]:
    """Puts a file or a key before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise error.at(place, key=key) from None


class KvsimWarning(_Escaped, UserWarning):
    """A setting that is doubtful, inert or not modelled."""


def warn(*texts: str) -> None:
    """Give each distinct text once, as from the user's line that called kvsim."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "kvsim":
        frame, level = frame.f_back, level + 1
    for text in dict.fromkeys(texts):
        warnings.warn(text, KvsimWarning, stacklevel=level)
