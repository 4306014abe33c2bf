"""How far kvsim's memory arithmetic is from the pools that real engines logged.

python experiments/pool_errors.py
"""

from dataclasses import replace
from statistics import median

from kvsim.validation.points.base import Setup
from kvsim.validation.points.read import shipped_points
from kvsim.validation.row_scenario import Context, row_scenario

_LOGGED = ("reported_pool_tokens", "pool_gib_per_rank")


def _pool_tokens(setup: Setup) -> int:
    return row_scenario(setup, Context()).deployed.roles[0].gpu_tokens


def pool_errors() -> dict[str, float]:
    """By point: the pool from its memory fraction over the logged one, less 1. P/D logs sum both roles."""
    errors = {}
    for point in shipped_points():
        columns = point.setup.columns
        is_sized = "memory_fraction" in columns and "kv_cache_memory_gib" not in point.setup.other
        if is_sized and "reported_pool_tokens" in columns and "decode_workers" not in columns:
            blind = replace(point.setup, columns={k: v for k, v in columns.items() if k not in _LOGGED})
            errors[point.id] = _pool_tokens(blind) / _pool_tokens(point.setup) - 1
    return errors


if __name__ == "__main__":
    found = pool_errors()
    sizes = [abs(error) for error in found.values()]
    print(f"{len(sizes)} pools; median error {median(sizes):.1%}; {sum(s <= 0.05 for s in sizes)} within 5%")
    for name, error in sorted(found.items(), key=lambda item: -abs(item[1])):
        if abs(error) > 0.1:
            print(f"{error:+7.1%}  {name}")
