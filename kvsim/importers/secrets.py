"""Keeps keys and tokens out of all that the importer holds, so that no message or comment can show them."""

import re
from collections.abc import Iterable

from kvsim.importers.spelling import SHORT_FLAGS, dashed, known_flags

_SECRET_FLAG = re.compile(
    r"--?(?:[\w.-]*[-_.])?(?:api-?)?(?:keys?|token|secret|password|passwd|pass|credentials?|auth|headers?)(=.*)?",
    re.IGNORECASE | re.DOTALL,
)
_URL_SECRET = re.compile(r"(?<=://)[^/\s]*@|(?<=[?&])((?:\w*token|\w*key|sig\w*)=)[^&\s]*", re.IGNORECASE)
_LONG_FLAG = re.compile(r"--[a-z][a-z0-9]*([-_.][a-z0-9]+)*(=.*)?", re.DOTALL)
_HIDDEN = "hidden"


def without_secrets(words: Iterable[str]) -> list[str]:
    """The values of a flag such as --api-key are taken out, however much they look like flags."""
    kept: list[str] = []
    values_seen: int | None = None  # of the secret flag before this word
    takes_several = False
    for word in words:
        if values_seen is not None and not _is_flag(word, is_value_due=not values_seen):
            values_seen = values_seen + 1 if takes_several else None
        elif secret := _SECRET_FLAG.fullmatch(word):
            name = word.partition("=")[0]
            kept.append(f"{name}={_HIDDEN}")
            values_seen, takes_several = None if secret[1] else 0, "api" in name.lower()
        else:
            kept.append(_URL_SECRET.sub(r"\1", word))
            values_seen = None
    return kept


def _is_flag(word: str, *, is_value_due: bool) -> bool:
    name = dashed(word.partition("=")[0].partition(".")[0].lstrip("-")).removeprefix("no-")
    is_known = name in SHORT_FLAGS or name in known_flags("vllm") or name in known_flags("sglang")
    return (word.startswith("-") and is_known) or (not is_value_due and bool(_LONG_FLAG.fullmatch(word)))
