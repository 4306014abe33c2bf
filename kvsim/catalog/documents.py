"""Reading the TOML and JSON files that scenarios, models and GPUs come in."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvsim.util.errors import InputError
from kvsim.util.fields import located, parse_table
from kvsim.util.files import read_text
from kvsim.util.limits import MAX_NESTING


def read_document(path: Path) -> Mapping[str, Any]:
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # which web pages leave in pasted text
    with located(str(path)):
        try:
            document = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
        except RecursionError:
            raise InputError(f"is nested beyond the limit of {MAX_NESTING} levels") from None
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno}: is not valid JSON ({error.msg})") from None
        except ValueError as error:
            raise InputError(_explain_toml_error(str(error), text)) from None
        if not document:
            raise InputError("is empty")
        _check_nesting(document)
        return parse_table(document)


def _check_nesting(document: object) -> None:
    level = [document]
    for _ in range(MAX_NESTING + 1):
        level = [item for each in level if isinstance(each, Mapping) for item in each.values()] + [
            item for each in level if isinstance(each, list) for item in each
        ]
        if not level:
            return
    raise InputError(f"is nested beyond the limit of {MAX_NESTING} levels")


def _explain_toml_error(message: str, text: str) -> str:
    lines = text.rstrip("\n").split("\n")
    place = re.search(r"at line (\d+)", message)
    number = min(int(place[1]), len(lines)) if place else len(lines)
    # The file may be another than was meant, with tokens in it, so only a short plain value is ever shown.
    bare = re.fullmatch(r"([\w.-]{1,40})\s*=\s*([^\"'\[{#=][^#]*?)\s*(#.*)?", lines[number - 1].strip())
    cure = "check its quotes and brackets"
    if bare and message.startswith(("Invalid value", "Expected newline")):
        is_plain = len(bare[2]) <= 24 and not re.search("key|token$|secret|pass|auth|[A-Z]", bare[1])
        cure = f'write {bare[1]} = "{bare[2] if is_plain else "..."}", in quotes'
    return f"line {number}: is not valid TOML ({message.partition(' (at ')[0][:80]}); {cure}"
