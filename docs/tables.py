"""Markdown tables, and the marked places of the manual that hold generated ones."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kvsim.util.files import write_atomically

DOCS = Path(__file__).parent
_MARKED = re.compile(r"(?s)(<!-- ([\w-]+) -->\n).*?(<!-- end -->)")


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def filled(page: Path, sections: Mapping[str, str]) -> str:
    """The page's text, with each section between its `<!-- name -->` and `<!-- end -->`."""
    text = page.read_text(encoding="utf-8")
    if unmarked := sections.keys() - {found[2] for found in _MARKED.finditer(text)}:
        raise ValueError(f"{page} has no <!-- {min(unmarked)} --> mark")
    return _MARKED.sub(
        lambda found: found[1] + sections[found[2]] + found[3] if found[2] in sections else found[0], text
    )


def fill_page(page: Path, sections: Mapping[str, str]) -> None:
    write_atomically(page, filled(page, sections))
