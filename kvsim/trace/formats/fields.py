"""The names under which a table of requests gives each figure, and the refusal of fields that cannot be honoured.

JSON keys match as they are written here. The columns of a CSV, a Parquet file or a table match whatever their case,
spaces and punctuation. In each tuple the first name that a record has counts.
"""

import re
from collections.abc import Iterable

from kvsim.util.errors import InputError

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def _with_units(*stems: str, units: Iterable[str] = ("s", "ms")) -> dict[str, int]:
    return {f"{stem}_{unit}": _PER_SECOND[unit] for stem in stems for unit in units}


INPUT = (
    "input_length", "input_tokens", "prompt_tokens", "context_tokens", "request_tokens", "num_prefill_tokens",
    "prompt_size", "prompt_length", "input_len", "prompt_len", "isl", "input_toks", "num_input_tokens",
    "num_prompt_tokens",
)  # fmt: skip
OUTPUT = (
    "output_length", "output_tokens", "completion_tokens", "generated_tokens", "response_tokens",
    "num_decode_tokens", "token_size", "output_len", "osl", "output_toks", "num_output_tokens",
)  # fmt: skip
CACHED = ("cached_tokens", "num_cached_tokens")
HASH_IDS = ("hash_ids", "block_hash_ids", "total_hashes")
INPUT_IDS = ("prompt_token_ids", "input_ids", "input_token_ids", "input_tok_ids", "prompt_ids", "token_ids")
OUTPUT_IDS = ("output_token_ids", "output_ids", "output_tok_ids", "completion_token_ids", "completion_ids")
SESSION = ("session_id", "conversation_id", "provided_session_id", "poor_man_session_id", "thread_id")
TURN = ("turn", "turn_index", "turn_idx", "turn_id", "round", "round_index", "round_id")

# Each with its units in a second, or None where the name does not say.
ARRIVAL: dict[str, int | None] = {
    "timestamp": None,
    **_with_units("timestamp", "time", "arrival_time", units=_PER_SECOND),
    "arrived_at": 1,
    "arrival_timestamp": 1,
    "timestamp_start_unix_ms": 1000,
    **dict.fromkeys(("arrival_time", "start_time", "created_at", "created_time", "datetime", "time")),
}
DELAY = {"delay": 1000, **_with_units("delay", "think_time")}
TOOL_WAIT = _with_units("tool_wait")
DURATION = _with_units("duration", "latency", "duration_e2e", "e2e_latency")

TIMESTAMP_UNIT_BESIDE = {"input_length": 1000, "request_tokens": 1}
"""A bare `timestamp` has the unit of the corpus whose names it is among: Mooncake's, or BurstGPT's."""

UNUSABLE = ("think_time", "depends_on", "parent_session_id", "parent_request_id")
"""Looked for in every record. Other unknown fields are judged by their names in the first records."""

ID_KEYS = (*HASH_IDS, *INPUT_IDS, *OUTPUT_IDS)
KEYS = (
    *INPUT, *OUTPUT, *CACHED, *SESSION, *TURN, *ARRIVAL, *DELAY, *TOOL_WAIT, *DURATION, *UNUSABLE, "block_size",
    "request_id", "wait_for", "priority",
)  # fmt: skip

_WAITS = re.compile(
    r"\b(delay|wait|think|sleep|pause|inter ?arrival|depends|dependenc\w+|deps|parent|predecessors?|"
    r"prerequisites?|after|spawns|forks|priority)\b"
)
_TIMES = re.compile(
    r"timestamp|\b(arriv\w+|date|start(ed)?|ts?|sen[dt]|submit(ted)?|received|created|offset)\b"
)
_ORDERS = re.compile(r"\b(turn|round|step|seq|sequence|order)\b")
_GROUPS = re.compile(r"session|(session|conv|conversation|chat|thread|dialog|dialogue) ?(id|uuid|key|name)")
_OUTCOMES = re.compile(r"\b(queue\w*|prefill|tokens?|len|length|span)\b")  # which a server measured


def folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


BY_FOLDED_NAME = {folded(name): name for name in (*ID_KEYS, *KEYS)}


def unusable(name: str, place: str) -> InputError:
    return InputError(
        f'{place}: "{name}" seems to order or delay requests, in a way that kvsim cannot replay. Give a pause '
        "as delay_ms or delay_s, and a conversation as session_id and turn. If it does neither, remove it."
    )


def check_unread(
    names: Iterable[str], place: str, *, is_timed: bool, is_ordered: bool, has_reuse: bool
) -> None:
    """Refuse a field that was not read, if its name says that the replay would be wrong without it.

    `has_reuse` says that sessions or ids were read.
    """
    for name in names:
        words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()
        if _OUTCOMES.search(words) or len(words.split()) > 5:
            continue
        if _WAITS.search(words) or (not is_ordered and _ORDERS.search(words)):
            raise unusable(name, place)
        if not has_reuse and _GROUPS.fullmatch(words.strip()):
            raise InputError(
                f'{place}: if "{name}" tells conversations apart, name it session_id. If it does not, remove it.'
            )
        if not is_timed and _TIMES.search(words):
            raise InputError(f'{place}: if "{name}" is the arrival, name it timestamp_s or timestamp_ms.')
