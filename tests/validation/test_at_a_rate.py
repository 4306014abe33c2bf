"""Measured points that were sent at a rate."""

import json
from pathlib import Path

import pytest

import kvsim
from kvsim.validation.points.read import read_points
from kvsim.validation.row_scenario import row_scenario, table_context
from tests.validation.test_result_files import SCENARIO, VLLM, aiperf

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

SYSTEM = {"model": "llama-3.1-8b", "gpu": "h100", "engine": "vllm"}
LENGTHS = {"input_tokens": 2048, "output_tokens": 128, "prompts": 500}
FIGURES = ("total_tokens_per_s", "mean_ttft_s", "p50_ttft_s", "mean_itl_s")
SCENARIOS = Path(__file__).parents[2] / "experiments" / "offload_studies" / "scenarios"


def simulated(rate, **settings):
    fixed = {"input_tokens": 2048, "output_tokens": 128, "requests": 500}
    scenario = SYSTEM | {"serving.prefix_caching": False, "workload": {"trace": "fixed", "fixed": fixed}}
    return kvsim.run(scenario, rate=rate, settings=settings, ensemble=0).metrics


def test_a_row_is_predicted_at_its_rate(write_points):
    runs = {rate: simulated(rate) for rate in (4, 60)}
    rows = (
        SYSTEM | LENGTHS | {"rate": rate} | {name: run[name] for name in FIGURES}
        for rate, run in runs.items()
    )
    comparison = kvsim.compare(write_points(*rows))
    table = comparison.table
    assert table.select("rate", "concurrency", "overloaded").rows() == [(4, None, False), (60, None, True)]
    for name in FIGURES:
        assert table[f"predicted_{name}"].to_list() == pytest.approx(table[name].to_list())
    assert "overloaded" in str(comparison)


def test_a_fit_to_runs_at_a_rate_predicts_another_rate(write_points, tmp_path):
    slower = {"gpu.memory_bandwidth": "2600GB/s"}
    rows = (
        SYSTEM | LENGTHS | {"rate": r} | {name: simulated(r, **slower)[name] for name in FIGURES}
        for r in (1, 8, 60)
    )
    kvsim.calibrate(write_points(*rows), out=tmp_path / "mine.toml")
    real, fitted = simulated(4, **slower), simulated(4, **{"timing.calibration": tmp_path / "mine.toml"})
    assert simulated(4)["mean_itl_s"] < 0.85 * real["mean_itl_s"]
    assert fitted["mean_itl_s"] == pytest.approx(real["mean_itl_s"], rel=0.06)


@pytest.mark.parametrize(
    ("run", "cv", "limit"),
    [
        (VLLM | {"request_rate": 4, "max_concurrency": None}, 1, None),
        (VLLM | {"request_rate": "4.0", "burstiness": 0.25}, 2, 8),
        (aiperf({"type": "constant", "rate": 4, "concurrency": None}), 0, None),
        (aiperf({"type": "gamma", "rate": 4, "smoothness": 4}), 0.5, 8),
    ],
)
def test_a_result_file_gives_its_arrivals(tmp_path, run, cv, limit):
    (path := tmp_path / "run.json").write_text(json.dumps(run))
    (point,) = read_points(path)
    spec = row_scenario(point.setup, table_context([point], SCENARIO)).scenario.load_spec()
    assert (spec.rate, spec.concurrency, spec.arrival_cv, spec.max_in_flight) == (4, None, cv, limit)
    assert (spec.requests, spec.lead_in_s) == (80, 0)


def test_a_table_may_spell_the_rate_as_the_tools_do(tmp_path):
    (path := tmp_path / "points.csv").write_text(
        "Request Rate;Concurrency;mean_ttft_s\n2,5;;0,1\ninf;8;0,2\n"
    )
    assert [dict(point.setup.columns) for point in read_points(path)] == [{"rate": 2.5}, {"concurrency": 8}]


def test_llm_ds_rate_sweep_replays_from_its_scenario_file():
    """Measured: 122,388 and 114,663 tokens/s with no tier, and 167,028 and 300,749 with it."""
    vary = {"host.size_per_rank": [0, "100GiB"]}
    table = kvsim.sweep(SCENARIOS / "llmd_vllm.toml", rate=[10, 20], vary=vary, ensemble=0).table
    assert table["requests"].to_list() == [600, 600, 1200, 1200]
    assert table["total_tokens_per_s"].to_list() == pytest.approx(
        [122_388, 167_028, 114_663, 300_749], rel=0.25
    )
    assert table["overloaded"].to_list()[1:3] == [False, True]
