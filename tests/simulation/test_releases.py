"""Each engine rule follows the release in which it changed."""

from datetime import date

import pytest

from kvsim.engines import ENGINES
from tests.scenario.test_checks import deploy_with


def options(preset, assignments):
    return deploy_with(preset, assignments).deployment.serving.engine


def test_each_change_is_in_a_known_release():
    for engine in ENGINES.values():
        assert {switch.release for switch in engine.switches.values()} <= {"0", *engine.releases}


def test_a_release_in_between_has_some_rules_of_each_end():
    between = options("kimi-k3-b300", "engine_version=v0.31.0; speculation.draft_tokens=3")
    assert between.drop_last_block and not between.retires_old_states and not between.host_refresh_on_hit
    assert between.match_unit == 1536 and between.host_stores_last_step and between.checkpoints_before_drop


@pytest.mark.parametrize(
    ("version", "expected"),
    [("0.5", (False, True)), ("0.5.21", (False, True)), ("0.5.22", (True, True)), ("1.0.1", (True, False))],
)
def test_sglangs_rules_change_within_its_half_series(version, expected):
    rules = options("muse-spark-h100", f"engine_version={version}")
    assert (rules.refreshes_waiting, rules.looks_up_when_spent) == expected


def test_a_dated_build_is_the_nearest_release_that_has_the_model():
    assert ENGINES["vllm"].release_at(date(2026, 11, 10)) == "0.34"
    assert ENGINES["sglang"].release_at(date(2026, 9, 22)) == "0.5.20"
    assert ENGINES["sglang"].release_at(date(2026, 9, 22), "deepseek-v4.1") == "0.5.21"
