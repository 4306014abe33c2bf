"""The marker of an output folder: a JSON file named for its command, which may say what was run."""

import json
import os
from pathlib import Path
from typing import Any

from kvsim.util.errors import InputError
from kvsim.util.files import read_text, write_atomically
from kvsim.util.json import to_json


def marker_path(folder: Path, command: str) -> Path:
    return folder / f"{command}.json"


def write_marker(folder: Path, command: str, content: dict[str, Any]) -> None:
    write_atomically(marker_path(folder, command), to_json({"kvsim": command, **content}) + "\n")


def read_marker(folder: Path, command: str) -> dict[str, Any] | None:
    """What `write_marker` wrote, or None if the folder is not the output of `command`."""
    path = marker_path(folder, command)
    if not os.path.isfile(path):
        return None
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not valid JSON ({error}). Restore it, or use another folder.") from None
    return content if isinstance(content, dict) and content.get("kvsim") == command else None
