"""What kvsim raises and warns with."""

import warnings

from kvsim.util.terminal import escape_controls


class _Escaped(Exception):
    """Messages quote users' files, and end up in a terminal."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(escape_controls(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(_Escaped, ValueError):
    """Bad input. The message names the file, the place and the cure; the command line exits 2 with it."""


class KvsimWarning(_Escaped, UserWarning):
    """A setting that is doubtful, inert or not modelled."""


def warn(*texts: str) -> None:
    """Give each distinct text once, as from the line that called the caller."""
    for text in dict.fromkeys(texts):
        warnings.warn(text, KvsimWarning, stacklevel=3)
