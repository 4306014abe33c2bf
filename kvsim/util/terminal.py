"""Keeps users' text from acting on a terminal. Errors, warnings, consoles and the standard streams all use this."""

import re
from typing import Any, TextIO

# All control characters but the tab and the line feed, and those that reorder or break a line.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Spell them out as TOML and JSON do, so that a string in either keeps its meaning."""
    return _ACTIVE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


class EscapingStream:
    """Stands in for a standard stream."""

    def __init__(self, stream: TextIO) -> None:
        # rich writes to an attribute of this name, so its own colours pass. Our consoles escape what they are given.
        self.rich_proxied_file = stream

    def write(self, text: str) -> int:
        self.rich_proxied_file.write(escape_controls(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)
