"""Figures as bytes and as files."""

import os
from io import BytesIO
from pathlib import Path

from matplotlib.figure import Figure

from kvsim.report.figures.style import styled
from kvsim.util.errors import InputError
from kvsim.util.files import write_atomically

_DOTS_PER_INCH = 160
# Without a date, equal figures give equal files.
_METADATA: dict[str, dict[str, None]] = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


def encode(figure: Figure, kind: str) -> bytes:
    with styled():
        figure.savefig(buffer := BytesIO(), format=kind, dpi=_DOTS_PER_INCH, metadata=_METADATA[kind])
    return buffer.getvalue()


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in _METADATA:
        raise InputError(f"{path}: a figure is saved as .png, .svg or .pdf. End the name with one of them.")
    write_atomically(path, encode(figure, kind))


class NotebookFigure(Figure):
    """Shows in a notebook without pyplot, whose figures and backend are global."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return encode(self, "png"), {"width": round(self.get_figwidth() * 96)}
