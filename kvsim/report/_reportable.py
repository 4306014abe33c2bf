"""What results can do besides print: figures, an HTML report, and display in a notebook."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from kvsim.report._page import Page


class Reportable:
    @property
    def figures(self) -> tuple[str, ...]:
        """The names of the figures that apply to this result."""
        return tuple(chart.name for chart in self._page().drawable)

    def figure(self, name: str, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw one of `figures` as a matplotlib figure. With a `path`, also save it as .png, .svg or .pdf.

        Raises:
            InputError: There is no such figure, it does not apply to this result, or it cannot be saved.
        """
        return self._page().chart(name).draw(path)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write the verdict, the figures and the tables as one HTML file that works offline."""
        from kvsim.report._html import write_report

        write_report(self._page(), path)

    def _page(self) -> "Page":
        raise NotImplementedError

    def _repr_html_(self) -> str:
        from kvsim.report._html import notebook_html

        return notebook_html(self._page())
