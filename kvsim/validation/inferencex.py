"""What holds for InferenceX's runs alone: the habits of its recipes, and guesses where a recipe is unknown.

Its rows are those with a `settings_basis`. Tuned recipes seldom keep an engine's defaults, so an unknown setting is
taken from a sibling, the most similar point whose recipe is known. Only settings are read, never a measurement.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from kvsim.config.scenario import Scenario
from kvsim.util.fields import fold
from kvsim.validation.points.base import Point, Setup
from kvsim.validation.row_settings import RowSettings, release_switch

_LIMITS = ("max_running_per_rank", "decode_max_running_per_rank")
_DRAFTING = ("draft_tokens", "acceptance_length")
_HOST_SIZES = ("host_gb_per_rank", "host_gb_total", "host_ratio")
_RECIPE_COLUMNS = (
    *_LIMITS,
    "kv_dtype",
    "memory_fraction",
    "decode_memory_fraction",
    "chunk_tokens_per_rank",
    "long_prefill_threshold",
    "prefill_interval",
    "block_size",
    "match_unit",
    "retention_interval",
    "window_ratio",
)
_RECIPE_KEYS = (
    "engram",
    "decode_engram",
    "decode_prefix_caching",
    "decoder_swa_bounded_replay",
    "encoder_swa_bounded_replay",
    "indexer_kv_dtype",
    "schedule_policy",
    "session_affinity_s",
    "swa_prefix_tails",
)
_SAME_PERIOD_DAYS = 14
_UNDATED_DAYS = 30
_DAYS_FOR_A_DOUBLING = 60  # a sibling this much older is as far off as one at twice the load


class _Habits(NamedTuple):
    """What the recipes for one engine set, and the table has no column for."""

    decode_tokens_per_request: int = 0  # the step budget of a decode worker
    splits_layers_under_cp: bool = False
    plain_decoders: bool = False  # they reuse no blocks, and their DP ranks take requests by load


_HABITS = {
    "vllm": _Habits(decode_tokens_per_request=10),
    "sglang": _Habits(splits_layers_under_cp=True),
    "trtllm": _Habits(plain_decoders=True),
}


def assume_recipe_settings(row: RowSettings, setup: Setup, layout: Scenario) -> None:
    """Adds to `row` the settings that the recipes tie to those that have a column."""
    if "settings_basis" not in setup.columns:
        return
    role, values, habits = next(iter(layout.roles)), row.values, _HABITS.get(layout.engine, _Habits())
    kind, processes = "timing.front_end", "timing.front_end_processes"
    if not setup.is_fixed_length and (layout.settings | values).keys().isdisjoint((kind, processes)):
        row.assume(kind, "unknown", "the table does not record it, and the runs were tuned")
    if habits.decode_tokens_per_request and "decode.max_running" in values and follows_recipe(setup):
        budget = habits.decode_tokens_per_request * values["decode.max_running"]
        row.assume("decode.chunk_tokens", budget, "as in InferenceX's recipes")
    if habits.plain_decoders and layout.decode:
        if "decode.prefix_caching" not in values:
            row.assume("decode.prefix_caching", False, "as in InferenceX's recipes")
        if layout.decode.dp > 1 and "router.decode_policy" not in values:
            row.assume("router.decode_policy", "least-loaded", "as in InferenceX's recipes")
    if (
        layout.model.family == "deepseek-v4"
        and release_switch(row, layout, "frees_window_in_prefill") is False
    ):
        row.assume("switches.frees_window_in_prefill", True, "as in InferenceX's DeepSeek-V4 recipes")
    if habits.splits_layers_under_cp and f"{role}.prefill_cp" in values:
        reason = "as in InferenceX's recipe with context-parallel prefill"
        row.assume(f"{role}.layer_split", True, reason)
        for each in layout.roles:
            if f"{each}.max_pool_tokens" not in values:
                row.assume(f"{each}.max_pool_tokens", layout.model.context_tokens, reason)


def with_sibling_settings(setup: Setup, points: Iterable[Point]) -> tuple[Setup, list[str]]:
    """The setup with its unknowns filled in, and a note of each. An empty cell of a known recipe is a default."""
    if "settings_basis" not in setup.columns or not _is_sibling(setup):
        return setup, []
    same_model = [
        point for point in points if _agree(setup, point.setup, "model") and _is_sibling(point.setup)
    ]
    columns, other, notes = dict(setup.columns), dict(setup.other), list[str]()

    def borrow(candidates: Iterable[Point], names: Iterable[str], keys: Iterable[str] = ()) -> None:
        sibling = min(candidates, key=lambda point: _distance(setup, point.setup), default=None)
        if sibling is None:
            return
        known = sibling.setup
        taken = {name: known.columns[name] for name in names if name in known.columns and name not in columns}
        # A limit that was tuned for a lighter load would throttle this one.
        growth = max(_rank_load(setup) / _rank_load(known), 1.0)
        taken |= {name: math.ceil(taken[name] * growth) for name in _LIMITS if name in taken}
        # Tables on the GPUs are a choice for one layout, and could crowd out the pool of another.
        offered = {key: value for key, value in known.other.items() if not value.startswith("gpu")}
        taken_keys = {key: offered[key] for key in keys if key in offered and key not in other}
        columns.update(taken)
        other.update(taken_keys)
        notes.extend(f"{name}={value} (as {sibling.id})" for name, value in (taken | taken_keys).items())

    def having(*names: str) -> list[Point]:
        return [point for point in same_model if any(name in point.setup.columns for name in names)]

    if has_unknown_recipe(setup):
        recipes = (
            point
            for point in same_model
            if point.setup.columns.get("settings_basis") in ("exact", "likely")
            and _agree(setup, point.setup, "engine")
        )
        borrow(recipes, _RECIPE_COLUMNS, _RECIPE_KEYS)
    if columns.get("decode_workers"):
        # An engine's default limit is for one node, and would throttle a wide decode worker.
        decoders = (point for point in having(_LIMITS[1]) if _agree(setup, point.setup, "engine"))
        borrow(decoders, _LIMITS[1:])
    if "draft_tokens" not in columns:
        # Drafters arrive for all of a model's recipes at about the same time.
        known_drafts = having("draft_tokens")
        borrow(
            [each for each in known_drafts if _days_apart(setup, each.setup) <= _SAME_PERIOD_DAYS]
            or known_drafts,
            _DRAFTING,
        )
    if "date" not in columns:
        borrow(having("date"), ["date"])
    if columns.get("host_backend", "none") != "none" and not any(name in columns for name in _HOST_SIZES):
        tiers = (point for point in having(*_HOST_SIZES) if _agree(setup, point.setup, "host_backend"))
        borrow(tiers, ("host_gb_per_rank", "host_ratio", "host_policy"))
    return replace(setup, columns=columns, other=other), notes


def has_unknown_recipe(setup: Setup) -> bool:
    return setup.columns.get("settings_basis") == "unknown"


def follows_recipe(setup: Setup) -> bool:
    """Whether it may be one of InferenceX's recipes, which all force their acceptance length."""
    return "acceptance_not_forced" not in setup.flags


def _is_sibling(setup: Setup) -> bool:
    """Recipes for sessions and for random prompts have little in common."""
    return "concurrency" in setup.columns and not setup.is_fixed_length


def _agree(one: Setup, other: Setup, column: str) -> bool:
    return fold(one.columns.get(column)) == fold(other.columns.get(column))


def _rank_load(setup: Setup) -> float:
    columns = setup.columns
    return columns["concurrency"] / (columns.get("workers", 1) * columns.get("dp", 1))


def _distance(one: Setup, other: Setup) -> float:
    """In doublings of load. P/D counts most, then the GPU's maker, whose people write the recipes, then DP."""

    def traits(setup: Setup) -> list[object]:
        columns, gpu = setup.columns, fold(setup.columns.get("gpu"))
        is_amd, series = gpu.startswith("mi"), gpu.removeprefix("g")[:1]
        return [bool(columns.get("decode_workers")), columns.get("dp", 1) > 1, is_amd, series, gpu]

    distance = sum(
        weight * (left != right)
        for weight, left, right in zip((20, 6, 8, 2, 0.5), traits(one), traits(other), strict=True)
    )
    distance += 0.5 * (not _agree(one, other, "router")) + 2 * (not _agree(one, other, "engine"))
    distance += 4 * (follows_recipe(one) != follows_recipe(other))
    distance += abs(math.log2(_rank_load(one) / _rank_load(other)))
    distance += abs(math.log2(one.columns.get("tp", 1) / other.columns.get("tp", 1)))
    return distance + _days_apart(one, other) / _DAYS_FOR_A_DOUBLING


def _days_apart(one: Setup, other: Setup) -> int:
    left, right = one.run_date, other.run_date
    return abs((left - right).days) if left and right else _UNDATED_DAYS
