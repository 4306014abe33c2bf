"""What results can do besides print: figures, an HTML report, and display in a notebook."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from kvsim.util.outputs import claim_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from kvsim.report.page import Page


class Reportable:
    @property
    def figures(self) -> tuple[str, ...]:
        """The names of the figures that apply to this result."""
        return tuple(chart.name for chart in self._page.drawable)

    def figure(
        self, name: str, path: str | os.PathLike[str] | None = None, *, overwrite: bool = False
    ) -> "Figure":
        """Draw one of `figures` as a matplotlib figure. With a `path`, also save it as .png, .svg or .pdf.

        A file is replaced only if it is this figure of the same question, unedited, or with `overwrite`.

        Raises:
            InputError: There is no such figure, it does not apply to this result, or it cannot be saved.
        """
        chart = self._page.chart(name)
        if path is not None:
            question = [name, self._question()]
            path = claim_file(path, "figure", question, inputs=self._inputs(), overwrite=overwrite)
        return chart.draw(path)

    def report(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the verdict, the figures and the tables as one HTML file that works offline.

        A file is replaced only if it is the report of the same question, unedited, or with `overwrite`.
        """
        from kvsim.report.html.render import write_report

        file = claim_file(path, "report", self._question(), inputs=self._inputs(), overwrite=overwrite)
        write_report(self._page, file)

    def _inputs(self) -> Iterable[object]:
        """The files that were read, which no output may replace."""
        raise NotImplementedError

    def _question(self) -> object:
        """Plain data that tells what was asked from other questions. Failing better, the answer does."""
        return str(self)

    @cached_property
    def _page(self) -> "Page":
        return self._make_page()

    def _make_page(self) -> "Page":
        raise NotImplementedError

    def _repr_html_(self) -> str:
        from kvsim.report.html.render import notebook_html

        return notebook_html(self._page)
