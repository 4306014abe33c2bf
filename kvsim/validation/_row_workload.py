"""The load that a measured row was run under."""

from typing import Any

from kvsim._errors import InputError
from kvsim.config.workload import FIXED
from kvsim.scenario._scenario import Scenario
from kvsim.validation._point import Setup
from kvsim.validation._row_keys import FIXED_LENGTH_COLUMNS
from kvsim.validation._row_settings import RowSettings


def workload_settings(setup: Setup) -> dict[str, Any]:
    """A row's own lengths and rate. Unlike its other cells, none of them can be left out of a prediction."""
    columns = setup.columns
    settings = {"workload.rate": columns["rate"]} if "rate" in columns else {}
    if not setup.is_fixed_length:
        if stray := [name for name in FIXED_LENGTH_COLUMNS if name in columns]:
            raise InputError(f"it has {stray[0]} but no lengths; add input_tokens and output_tokens")
        return settings
    if missing := [name for name in ("input_tokens", "output_tokens") if name not in columns]:
        raise InputError(f"it has only one of its two lengths; add {missing[0]}")
    if columns.get("corpus", FIXED) != FIXED:
        raise InputError(f"it has both corpus={columns['corpus']} and fixed lengths; empty one of them")
    lengths = {rule.key: columns[name] for name, rule in FIXED_LENGTH_COLUMNS.items() if name in columns}
    return {"workload.trace": FIXED, "workload.fixed.length_ratio": 1, **lengths, **settings}


def assume_benchmark_settings(row: RowSettings, setup: Setup, layout: Scenario) -> None:
    """For a row that has no scenario to say otherwise."""
    shares_nothing = setup.is_fixed_length and not setup.columns.get("prefix_tokens")
    if shares_nothing and row.values.get("host.backend", "none") == "none":
        for role in layout.roles:
            if f"{role}.prefix_caching" not in row.values:
                row.assume(f"{role}.prefix_caching", False, "as in InferenceX's fixed-length runs")


def check_acceptance(scenario: Scenario) -> None:
    """The catalog's acceptance lengths are for real text, which the prompts of a fixed-length run are not."""
    drafts = scenario.speculation
    if scenario.workload.trace == FIXED and drafts.draft_tokens and drafts.acceptance_length is None:
        raise InputError(
            "it drafts on random prompts, and does not say how many drafts were accepted; add acceptance_length"
        )
