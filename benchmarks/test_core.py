"""`make bench`: times that CI saves, to be compared between runs on one machine. Nothing here fails on a time."""

from pathlib import Path

import pytest

import kvsim
from benchmarks.cases import PRESET_POINTS, preset_job

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")


@pytest.mark.parametrize(("preset", "concurrency"), PRESET_POINTS.items())
def test_one_point(benchmark, preset, concurrency):
    job = preset_job(preset, concurrency)
    outcome, _ = benchmark.pedantic(job.replay, rounds=5, warmup_rounds=1)
    requests = len(outcome.rows)
    benchmark.extra_info.update(
        requests=requests,
        events_per_request=outcome.events / requests,
        extent_operations_per_request=outcome.extent_operations / requests,
    )
    assert requests > concurrency


def test_curve(benchmark):
    trace = kvsim.load_trace("agentx")
    curve = benchmark.pedantic(kvsim.curve, [trace], rounds=3, warmup_rounds=1)
    assert len(curve) > 1


def test_reading_a_trace(benchmark):
    example = Path(__file__).parents[1] / "traces" / "weka.jsonl"
    assert len(benchmark.pedantic(kvsim.load_trace, [example], rounds=5, warmup_rounds=1)) > 0
