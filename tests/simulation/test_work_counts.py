"""A guard against slow-downs that does not depend on the machine: events and extent operations for each request.

Timing is fixed here, since the counts follow it a little. Each ceiling is about a fifth above the count.
"""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.cases import PRESET_POINTS, preset_job, window_job, with_longer_outputs
from kvsim import load_trace
from kvsim.simulation import paged_state
from kvsim.spec import StepCosts

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

COSTS = StepCosts(step_s=0.015, prefill_token_s=2e-5, decode_request_s=1e-4, front_end_s=0.01)
CEILINGS = {
    "minimax-m2.5-h100": (9, 89),
    "kimi-k3-b300": (8, 120),
    "muse-spark-h100": (19, 194),
    "deepseek-v4-b200": (13, 18),
    "deepseek-v4-b200-pd": (17, 32),
    "deepseek-v4-gb300-mooncake": (18, 442),
    "deepseek-v4.1-flash-gb300-pd": (15, 49),
}


def replay(preset, concurrency, trace=None, **settings):
    job = preset_job(
        preset, concurrency, trace, {key.replace("__", "."): value for key, value in settings.items()}
    )
    roles = {name: getattr(job.deployment, name) for name in ("serving", "decode")}
    deployment = replace(
        job.deployment, **{name: replace(role, costs=COSTS) for name, role in roles.items() if role}
    )
    return replace(job, deployment=deployment).replay()[0]


def work(outcome):
    return outcome.events / len(outcome.rows), outcome.extent_operations / len(outcome.rows)


@pytest.mark.parametrize("preset", PRESET_POINTS)
def test_each_preset_stays_under_its_ceiling(preset):
    events, operations = work(replay(preset, PRESET_POINTS[preset]))
    assert events <= CEILINGS[preset][0]
    assert operations <= CEILINGS[preset][1]


def test_hits_on_whole_blocks_stay_under_their_own_ceiling():
    outcome = replay("kimi-k3-b300", PRESET_POINTS["kimi-k3-b300"], switches__dcp_implies_match_unit=False)
    assert work(outcome)[1] <= 73


def test_kv_cost_does_not_look_a_prompt_up_on_every_worker():
    # Every worker holds the system prompt, so each lookup counts.
    chat = {
        "workload.trace": "chat",
        "workload.driver": "sessions",
        "workload.duration": 300,
        "router.policy": "kv-cost",
    }
    small, large = (
        work(replay("minimax-m2.5-h100", 8 * workers, serving__workers=workers, host__size=0, **chat))
        for workers in (10, 100)
    )
    assert large[1] <= 1.3 * small[1]


@pytest.mark.parametrize(
    ("point", "ceiling"),
    [("0.35, eager", 470), ("0.27, eager", 300), ("0.27, Mooncake", 192), ("0.27, lazy", 4560)],
)
def test_many_windows_stay_under_their_ceiling(point, ceiling):
    job = window_job(point)
    assert (
        work(replace(job, spec=replace(job.spec, concurrency=12, duration_s=600)).replay()[0])[1] <= ceiling
    )


def test_events_do_not_grow_with_the_output():
    trace = load_trace("agentx-256k")
    short, long = (
        work(replay("minimax-m2.5-h100", 8, each)) for each in (trace, with_longer_outputs(trace, 10))
    )
    assert long[0] <= 1.5 * short[0]


def test_work_hardly_grows_as_blocks_shrink():
    small, large = (
        work(replay("minimax-m2.5-h100", 16, serving__block_size=block, serving__kv_pool="2700000 tokens"))
        for block in (16, 256)
    )
    assert small[0] <= 1.1 * large[0]
    assert small[1] <= 1.5 * large[1]


def test_deferring_the_copies_of_output_changes_no_request(monkeypatch):
    trace = load_trace("agentx-256k")
    deferred = replay("minimax-m2.5-h100", 24, trace)
    monkeypatch.setattr(paged_state, "_LARGE_TIER_TOKENS", 2**62)
    stepwise = replay("minimax-m2.5-h100", 24, trace)
    assert deferred.rows["host_hit_tokens"].any()
    assert deferred.extent_operations < stepwise.extent_operations
    assert np.array_equal(deferred.rows, stepwise.rows)
