"""Pool and weight figures that a later source has left without the system that they were given for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvsim.config.schema import ROLES, RoleSettings

FIGURES = tuple(f"{role}.{name}" for role in ROLES for name in ("kv_pool", "weights_per_gpu", "state_slots"))

_LAYOUT = ("tp", "dp", "pp", "prefill_cp", "engram")
_ROW_FORMAT = ("kv_dtype", "kv_layout", "index_dtype")
# What changes the memory that one unit of a pool stands for.
_UNIT_KEYS = {
    "bytes": (),
    "blocks": (*_ROW_FORMAT, "block_size"),
    "tokens": (*_ROW_FORMAT, "dcp"),
    "logged tokens": (*_ROW_FORMAT, "dcp"),
}


def changes_under(key: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The keys that the figure at `key` depends on, and that differ between two sets of settings."""
    role, _, name = key.partition(".")
    if not {"model", "gpu"} <= then.keys():
        return []  # it was given for no system yet
    if name == "state_slots":
        # Beside a logged pool it is the other part of that log. Alone it is a flag.
        pool = then.get(f"{role}.kv_pool")
        return changes_under(f"{role}.kv_pool", then, now) if pool and pool.unit == "logged tokens" else []
    unit = then[key].unit if name == "kv_pool" else None
    before, after = _system(then, role, unit), _system(now, role, unit)
    return [cause for cause in before if before[cause] != after.get(cause)]


def _system(values: Mapping[str, Any], role: str, pool_unit: str | None) -> dict[str, Any]:
    model, gpu = values["model"], values["gpu"]
    precision = values.get("precision", next(iter(model.precisions)))
    names = [*_LAYOUT, *(_UNIT_KEYS[pool_unit] if pool_unit else ())]
    names += ["ep"] * (precision in ("fp4", "mxfp4"))  # MXFP4 expert slices are padded
    system = {f"{role}.{name}": values.get(f"{role}.{name}", getattr(RoleSettings, name)) for name in names}
    system["model"] = replace(model, name="", context_tokens=1)
    system["precision"] = values.get("precision") if precision != next(iter(model.precisions)) else None
    is_drafting = bool(values.get("speculation.draft_tokens"))
    system["speculation"] = is_drafting and (
        values.get("speculation.method") or next(iter(model.drafts), True)
    )
    if pool_unit:
        system["gpu"] = gpu.memory
    if pool_unit == "logged tokens":
        system["engine"] = values.get("engine", "vllm")
    return system
