"""`kvsim.import_recipe`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kvsim.importers.convert import Conversion, convert
from kvsim.importers.imported import Imported
from kvsim.importers.translate import PathLike, Request
from kvsim.util.errors import InputError, warn
from kvsim.util.files import write_atomically
from kvsim.util.outputs import claim_file, claim_folder


def import_recipe(
    source: PathLike,
    *,
    model: PathLike | None = None,
    gpu: PathLike | None = None,
    concurrency: int | Sequence[int] | None = None,
    recipes: PathLike | None = None,
    log: PathLike | None = None,
    decode_log: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> list[Imported]:
    """Turn a recipe, a master config or a command line into scenarios.

    `source` is a file, with `:selector` to choose within it, a run's folder, or the command itself.
    Each result goes to `run`, `sweep` or `show` as it is, and `str()` gives its TOML.
    What cannot be imported is warned of, or raises `InputError` if nothing else is left.
    """
    conversion = convert_and_save(
        source, Request(model, gpu, concurrency, recipes, log, decode_log, settings or {}), out, overwrite
    )
    warn(*(f"{selector} is left out: {reason}" for selector, reason in conversion.refused.items()))
    return list(conversion.imported.values())


def convert_and_save(
    source: PathLike, request: Request, out: PathLike | None, overwrite: bool = False
) -> Conversion:
    conversion = convert(source, request)
    if len(conversion.imported) == 1:
        warn(*next(iter(conversion.imported.values())).warnings)
    if out is not None:
        _write(conversion.imported, out, source, request, overwrite)
    return conversion


def _write(
    imported: Mapping[str, Imported], out: PathLike, source: PathLike, request: Request, overwrite: bool
) -> None:
    # A command line is no file, and stands in the question alone, of which only a digest is kept.
    question = [
        os.fspath(source),
        request.concurrency,
        dict(request.settings),
        str(request.model),
        str(request.gpu),
    ]
    inputs = [
        os.fspath(source).rpartition(":")[0] or None,
        source,
        request.model,
        request.gpu,
        request.log,
        request.decode_log,
    ]
    inputs = [each for each in inputs if isinstance(each, str | os.PathLike) and os.path.isfile(each)]
    path = Path(out)
    if len(imported) > 1 and path.suffix == ".toml":
        raise InputError(
            f"--out {path}: there are {len(imported)} scenarios; name a folder, or choose one with a selector"
            f" such as :{next(iter(imported))}"
        )
    if len(imported) > 1 or os.path.isdir(path) or os.fspath(out).endswith(("/", os.sep)):
        texts = {f"{scenario['name']}.toml": str(scenario) for scenario in imported.values()}
        if len(texts) < len(imported):
            raise InputError(f"--out {path}: two scenarios would get the same file name; import them apart")
        folder = claim_folder(path, "import", question, inputs=inputs, overwrite=overwrite, names=texts)
        for name, text in texts.items():
            write_atomically(folder / name, text)
    else:
        (text,) = map(str, imported.values())
        write_atomically(
            claim_file(path, "import", question, inputs=inputs, overwrite=overwrite, content=text), text
        )
