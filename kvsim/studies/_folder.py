"""Output folders: kvsim writes only into an empty one, or one that the same command made."""

import json
import os
from pathlib import Path
from typing import Any

from kvsim._errors import InputError
from kvsim._files import read_text, unreadable, write_atomically
from kvsim._json import to_json


def claim_folder(path: str | os.PathLike[str], command: str) -> Path:
    """Make the folder, and mark it as the output of `command`, unless it holds something else."""
    folder = Path(path)
    if read_marker(folder, command) is None:
        try:
            # Hidden files are a file manager's, git's, or the remains of an interrupted write.
            others = sorted(name for name in os.listdir(folder) if not name.startswith("."))
        except FileNotFoundError:
            others = []
        except NotADirectoryError:
            raise InputError(f"{folder}: is not a folder. Name a new or empty folder.") from None
        except OSError as error:
            raise unreadable(folder, error) from None
        if others:
            raise InputError(
                f"{folder}: holds other files, such as {others[0]}, and is not the output of "
                f"`kvsim {command}`. Name a new or empty folder."
            )
        write_marker(folder, command, {})
    return folder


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
