"""How much of what any eviction policy could gain does each one get, on real sessions with their recorded pauses?

    python -m experiments.policy_study kv-cache-tester.tar.xz

The table goes into docs/validation/policies.md.
"""

import sys
import warnings
from typing import Any

import kvsim
from docs.tables import DOCS, fill_page, markdown
from kvsim.util.format import percent, times

SYSTEM = {
    "model": "minimax-m2.5",
    "gpu": "h100",
    "serving": {"tp": 8, "ep": 8, "kv_dtype": "fp8", "memory_fraction": 0.9},
}
SETTINGS = {"workload.duration": "6h", "workload.driver": "sessions"}
SEEDS = 3
# For each column: what differs from `SYSTEM`, the table whose policy is varied, and the sessions.
SETUPS = {
    "vLLM's GPU pool": ({}, "serving", 48),
    "OffloadingConnector, 1 TB": ({"host": {"backend": "offloading", "size": "1TB"}}, "host", 128),
    "SGLang with HiCache, 1 TB": (
        {"engine": "sglang", "host": {"backend": "hicache", "size": "1TB"}},
        "serving",
        128,
    ),
}


@kvsim.eviction_policy
def returning_last(now_s, created_s, hits, start_token, end_token, hint):
    return now_s + 1e9 * hint


CHOICES: dict[str, dict[str, Any]] = {
    **{f"`{name}`": {"eviction": name} for name in ("lru", "fifo", "lfu", "slru", "arc", "priority")},
    "`store_threshold = 2`": {"store_threshold": 2},
    '`ttl = "5m"`': {"ttl": "5m"},
    '`ttl = "5m"`, `after_ttl = "keep"`': {"ttl": "5m", "after_ttl": "keep"},
    "`now_s + 1e9 * hint`": {"eviction": returning_last},
    "`optimal`": {"eviction": "optimal"},
}


def measure(trace: kvsim.Trace, setup: str, choice: dict[str, Any]) -> dict[str, Any] | None:
    """None where the level has no such choice."""
    changes, table, sessions = SETUPS[setup]
    tables = dict.fromkeys((table, "host") if "host" in changes else (table,))
    if "store_threshold" in choice and table != "host":
        return None
    settings = SETTINGS | {f"{each}.{key}": value for each in tables for key, value in choice.items()}
    try:
        return kvsim.run(
            SYSTEM | changes, trace=trace, concurrency=sessions, settings=settings, seeds=SEEDS, ensemble=0
        ).metrics
    except kvsim.InputError as error:
        if error.code != "not_modelled":
            raise
        return None


def main(path: str) -> None:
    warnings.simplefilter("ignore", kvsim.KvsimWarning)
    trace = kvsim.load_trace(path)
    results = {
        label: [measure(trace, setup, choice) for setup in SETUPS] for label, choice in CHOICES.items()
    }
    rows = []
    for label, runs in results.items():
        cells = [
            f"{percent(run['prefill_avoided'])}, {times(run['requests'] / lru['requests'])}"
            if run and lru
            else ""
            for run, lru in zip(runs, results["`lru`"], strict=True)
        ]
        rows.append((label, *cells))
    header = ("Policy", *(f"{setup}, {sessions} sessions" for setup, (_, _, sessions) in SETUPS.items()))
    print(table := markdown(header, rows))
    fill_page(DOCS / "validation" / "policies.md", {"policy-study": table})


if __name__ == "__main__":
    main(sys.argv[1])
