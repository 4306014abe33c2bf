"""What kvsim raises and warns with."""


class InputError(ValueError):
    """Bad input. The message names the file, the place and the cure; the command line exits 2 with it."""


class KvsimWarning(UserWarning):
    """A setting that is doubtful, inert or not modelled."""
