"""Pages as HTML: a file with its figures inside, or a fragment for a notebook."""

import os
import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from kvsim import __version__
from kvsim.report.page import Block, Page, Section, Text, printable, unbroken
from kvsim.util.files import write_atomically
from kvsim.util.outputs import OutputFolder


def write_report(page: Page, path: str | os.PathLike[str]) -> None:
    from kvsim.report.figures.files import encode

    _write(page, {chart.name: encode(chart.draw(), "svg") for chart in page.drawable}, path)


def write_report_folder(page: Page, folder: OutputFolder) -> None:
    """report.html, and each of its figures as files."""
    from kvsim.report.figures.files import encode, save

    drawings = {}
    for chart in page.charts:
        svg, png = (folder / f"figures/{chart.name}.{suffix}" for suffix in ("svg", "png"))
        if chart.needs:  # another study in this folder may have drawn it
            svg.remove()
            png.remove()
            continue
        figure = chart.draw()
        drawings[chart.name] = encode(figure, "svg")
        write_atomically(svg, drawings[chart.name])
        save(figure, png)
    _write(page, drawings, folder / "report.html")


def notebook_html(page: Page) -> str:
    return _templates().get_template("notebook.html").render(page=page)


def blocks_html(blocks: Sequence[Block]) -> str:
    return notebook_html(Page(kind="", title="", sections=[Section("", blocks)]))


def _write(page: Page, drawings: Mapping[str, bytes], path: str | os.PathLike[str]) -> None:
    # As images, drawings can run nothing, and their ids cannot collide.
    images = {name: b64encode(svg).decode() for name, svg in drawings.items()}
    html = _templates().get_template("report.html").render(page=page, images=images, version=__version__)
    write_atomically(path, html)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("kvsim.report.html"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable_lines,
    )
    templates.tests["text"] = lambda block: isinstance(block, Text)
    templates.filters["unbroken"] = unbroken
    templates.filters["sentences"] = re.compile(r"(?<=\.) ").split
    return templates


def _printable_lines(value: Any) -> Any:
    # A subclass of str is markup that a macro has already escaped.
    if type(value) is not str or value.isprintable():
        return value
    return "\n".join(map(printable, value.splitlines()))
