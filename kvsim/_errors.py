"""What kvsim raises and warns with."""

import warnings


class InputError(ValueError):
    """Bad input. The message names the file, the place and the cure; the command line exits 2 with it."""


class KvsimWarning(UserWarning):
    """A setting that is doubtful, inert or not modelled."""


def warn(*texts: str) -> None:
    """Give each distinct text once, as from the line that called the caller."""
    for text in dict.fromkeys(texts):
        warnings.warn(text, KvsimWarning, stacklevel=3)
