"""Builds the scenario of a measured point from its settings alone."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from kvsim.catalog.lookup import MODELS
from kvsim.config.scenario import Scenario
from kvsim.deploy.deploy import ResolvedDeployment, deploy
from kvsim.scenario.resolve import concurrencies, rates, resolve
from kvsim.scenario.sources import Source, option_layer
from kvsim.simulation.sample import HitWindow
from kvsim.studies.workloads import scenario_trace, trace_key
from kvsim.timing.calibration import Calibration, load_calibration
from kvsim.trace.trace import Trace
from kvsim.util.errors import InputError
from kvsim.util.once import Once
from kvsim.validation.inferencex import assume_recipe_settings, with_sibling_settings
from kvsim.validation.points.base import Point, Setup
from kvsim.validation.points.read import shipped_points
from kvsim.validation.row_settings import RowSettings, layout_settings, row_settings
from kvsim.validation.row_workload import (
    ACCEPTANCE,
    check_acceptance,
    load_settings,
    row_load,
    with_own_lengths,
    workload_settings,
)

_HIGHEST_FRACTION = 0.97


@dataclass(frozen=True)
class Context:
    """What the rows of one table share."""

    siblings: Sequence[Point] = ()
    base: Source | None = None  # a scenario, which the row's cells amend
    overrides: Mapping[str, Any] = field(default_factory=dict)  # these win over the row
    _traces: Once[Trace] = field(default_factory=Once, repr=False, compare=False)

    def trace(self, scenario: Scenario, seed: int | None = None) -> Trace:
        """Each is built once, whichever thread or copy of the context asks. By default of the scenario's seed."""
        seed = scenario.workload.seed if seed is None else seed
        return self._traces.get(trace_key(scenario, seed), lambda: scenario_trace(scenario, seed))


@dataclass(frozen=True)
class RowScenario:
    scenario: Scenario
    deployed: ResolvedDeployment
    hit_window: HitWindow
    assumed: tuple[str, ...]
    ignored: tuple[str, ...]
    pair: str  # equal for rows that differ in nothing but their tier


def table_context(
    points: Sequence[Point],
    base: Source | None = None,
    trace: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Context:
    """Checks what every row depends on, so that a fault in it is reported once."""
    overrides = {**(settings or {}), **({"workload.trace": trace} if trace else {})}
    load_calibration(option_layer("--set", overrides).settings.get("timing.calibration"))
    if base is not None:
        resolve(base)
    return Context((*points, *shipped_points()), base, overrides)


def row_scenario(setup: Setup, context: Context, calibration: Calibration | None = None) -> RowScenario:
    """The run did take place, so a setting that kvsim refuses is listed as ignored and the rest is predicted.

    `calibration` stands in for the scenario's own.
    """
    if setup.obstacle:
        raise InputError(setup.obstacle)
    given = setup
    setup, borrowed = with_sibling_settings(setup, context.siblings)

    def resolved(settings: Mapping[str, Any]) -> Scenario:
        load = row_load(setup, context.overrides)
        if context.base is None:
            return resolve({"name": "row", **settings}, **load, settings=context.overrides)
        return resolve(context.base, **load, settings=settings, varied=context.overrides)

    missing = [key for key in ("model", "gpu", "engine") if key not in {*setup.columns, *context.overrides}]
    if context.base is None and missing:
        raise InputError(
            f"it does not name its {', '.join(missing)}; give --scenario, or --set {missing[0]}=NAME"
        )
    is_disaggregated = context.base is not None and resolved({}).decode is not None
    essential = _essential_settings(setup, context, is_disaggregated)
    setup, derived = with_own_lengths(setup, resolved(essential), context.overrides, context.trace)
    if setup.columns.keys().isdisjoint(("concurrency", "rate")):
        listed = (each(context.base or {}, context.overrides) for each in (concurrencies, rates))
        if sum(map(len, listed)) != 1:
            raise InputError("it does not say its load; add --set workload.concurrency=N, or workload.rate=N")
    essential = _essential_settings(setup, context, is_disaggregated)
    layout = resolved(essential)
    row = row_settings(setup, layout)
    assume_recipe_settings(row, setup, layout)
    load_settings(row, setup, layout, context.trace, context.base is not None)
    check_acceptance(row, layout, context.overrides)
    first_refusal = None
    while True:
        try:
            scenario = resolved(essential | row.values)
            deployed = deploy(scenario, calibration)
            break
        except InputError as error:
            first_refusal = first_refusal or error
            if not _relax(row, layout, error):
                raise first_refusal from None

    defaults = [
        f"{key}={str(value).lower()}"
        for key, value in deployed.assumed.items()
        if not key.startswith("switches.")
    ]
    window: HitWindow = "with-warmup" if setup.columns.get("hit_window") == "with-warmup" else "profile"
    if window != setup.columns.get("hit_window"):
        defaults.append(f"hit_window={window}")
    assumed = (*borrowed, *derived, *row.assumed, *defaults)
    pair = (setup if derived else given).without_tier  # what it borrows may depend on its tier
    return RowScenario(scenario, deployed, window, assumed, tuple(dict.fromkeys(row.ignored)), pair)


def _essential_settings(setup: Setup, context: Context, is_disaggregated: bool) -> dict[str, Any]:
    settings = layout_settings(setup, is_disaggregated) | workload_settings(setup)
    # What `--set` replaces is not even looked up, so that a file can stand for a model that the catalog lacks.
    settings = {key: value for key, value in settings.items() if not _is_replaced(key, context.overrides)}
    if context.base is None and any(key.startswith("decode.") for key in settings):
        settings.setdefault("prefill.workers", 1)
    return settings


def _is_replaced(key: str, overrides: Mapping[str, Any]) -> bool:
    """A table amends a model or GPU. Only a name or a file replaces it."""
    return overrides.get(key) is not None and not isinstance(overrides[key], Mapping)


def _usual_acceptance(draft_tokens: int) -> float:
    """Nearer the truth, for a drafter that was never measured, than a run with no drafts."""
    curves = (draft.acceptance for name in MODELS.names for draft in MODELS.get(name).drafts.values())
    return round(median(curve[min(draft_tokens, len(curve)) - 1] for curve in curves if curve), 2)


def _relax(row: RowSettings, layout: Scenario, refusal: InputError) -> bool:
    """Change one setting that caused the refusal. False if the row has none to change."""
    for role in layout.roles:
        key, engram = f"{role}.memory_fraction", f"{role}.engram"
        is_crowded = refusal.key in (key, f"{role}.tp")
        if is_crowded and layout.model.engram and engram not in row.values:
            row.assume(engram, "host", "so that the weights fit")
            return True
        if refusal.key == key and row.values.get(key, 0) < _HIGHEST_FRACTION:
            if key in row.values:
                row.drop(key, "by kvsim's arithmetic it leaves no pool")
            row.assume(key, _HIGHEST_FRACTION, "so that the weights fit")
            return True
    drafts = row.values.get("speculation.draft_tokens")
    if drafts and refusal.key == "speculation.draft_tokens" and ACCEPTANCE not in row.values:
        row.assume(ACCEPTANCE, _usual_acceptance(drafts), "the median of the catalog's drafters")
        return True
    if refusal.key and refusal.key in row.values and not refusal.key.endswith("memory_fraction"):
        row.drop(refusal.key, refusal.reason)
        return True
    return False
