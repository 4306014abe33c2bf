from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kvsim
from kvsim.simulation._borrowing import System
from kvsim.simulation._calibration import Calibration, load_calibration, shipped_calibration
from kvsim.simulation._efficiencies import BOUNDS, NAMES, Efficiencies
from kvsim.validation._calibrate import fit_points
from kvsim.validation._predict import Predictor
from kvsim.validation._read import shipped_points
from kvsim.validation._row_scenario import table_context
from kvsim.validation._work import Response

FIXTURE = Path(__file__).parents[1] / "fixtures" / "formats" / "calibration-v1.toml"
MINIMAX = System("minimax-m2.5", "h100", "vllm", "gqa", "hopper")


def test_the_stored_format_reads_and_writes_back_the_same():
    calibration = load_calibration(FIXTURE)
    assert calibration.efficiencies(MINIMAX) == Efficiencies(layer_us=400)
    assert calibration.to_toml() == FIXTURE.read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "format 2 is newer"),
        ("version = 1", "", "not a calibration"),
        ("weight_read = 0.7", "weight_read = 1.7", "system 1: weight_read: expected 0.05 to 1"),
        ("weight_read = 0.7", "weight_read = nan", "weight_read"),
        ("weight_read =", "weight_reed =", "did you mean weight_read"),
        ("layer_us = 400.0", "", "add layer_us"),
        ("[[systems]]", "[[systems", "not TOML"),
    ],
)
def test_a_broken_file_is_refused_by_name(tmp_path, cli, old, new, message):
    path = tmp_path / "mine.toml"
    path.write_text(FIXTURE.read_text().replace(old, new))
    result = cli("show", "minimax-m2.5-h100", "--set", f"timing.calibration={path}")
    assert result.code == 2
    assert "mine.toml" in result.err and message in " ".join(result.err.split())


def test_a_system_borrows_most_from_its_nearest_relatives():
    calibration = Calibration({MINIMAX: Efficiencies(layer_us=400)})
    relatives = [
        replace(MINIMAX, gpu="h200"),
        replace(MINIMAX, gpu="b200", gpu_family="blackwell"),
        replace(MINIMAX, gpu="mi355x", gpu_family="cdna4"),
        System("other", "mi355x", "sglang", "gqa", "cdna4"),
    ]
    delays = [calibration.efficiencies(system).layer_us for system in relatives]
    assert 400 > delays[0] > delays[1] > delays[2] > delays[3] > Efficiencies().layer_us
    assert [calibration.basis(each) for each in (MINIMAX, *relatives[::3])] == [
        "calibrated",
        "borrowed",
        "roofline",
    ]


def test_slow_sparse_attention_says_nothing_of_gqa():
    sparse = replace(MINIMAX, model="other", attention="sparse")
    borrowed = Calibration({sparse: Efficiencies(layer_us=400, decode_attention=0.01)}).efficiencies(MINIMAX)
    assert borrowed.decode_attention == pytest.approx(Efficiencies().decode_attention)
    assert borrowed.layer_us > 150


def test_a_users_file_changes_the_run_and_its_label():
    plain, mine = (
        kvsim.run("minimax-m2.5-h100", concurrency=4, settings=settings).metrics
        for settings in ({}, {"timing.calibration": str(FIXTURE)})
    )
    assert (plain["timing"], mine["timing"]) == ("roofline", "calibrated")
    assert mine["mean_itl_s"] > 1.3 * plain["mean_itl_s"]


def test_there_are_eight_bounded_efficiencies_and_none_is_a_hit_rate_or_a_size():
    assert tuple(BOUNDS) == NAMES and len(NAMES) == 8
    slowest = Efficiencies.from_log_times(np.full(8, 99.0))
    assert (slowest.layer_us, slowest.weight_read) == (BOUNDS["layer_us"][1], BOUNDS["weight_read"][0])


def test_recorded_work_predicts_what_simulating_again_gives():
    point = next(point for point in shipped_points() if point.id == "dsv41flash-h200-vllm-tp8-c32")
    predictor = Predictor(table_context([point]), seeds=1)
    first = predictor.predict(point.setup, record=True)
    changed = replace(first.efficiencies, layer_us=1.5 * first.efficiencies.layer_us, front_end_us=3.0)
    second = predictor.predict(point.setup, Calibration({first.system: changed}))
    for metric in ("mean_itl_s", "p50_ttft_s"):
        expected, _ = first.responses[metric].log_change(changed.log_times() - first.efficiencies.log_times())
        assert np.log(second.metrics[metric] / first.metrics[metric]) == pytest.approx(expected, rel=0.35)


def test_the_slopes_of_a_response_are_its_derivatives():
    response = Response(np.linspace(0.02, 0.16, 8), gain=np.array(1.5), power=np.array(-0.4))
    shift = np.linspace(-0.5, 0.5, 8)
    change, slopes = response.log_change(shift)
    assert slopes == pytest.approx(
        [(response.log_change(shift + 1e-6 * unit)[0] - change) / 1e-6 for unit in np.eye(8)], rel=1e-4
    )


def test_a_few_runs_of_ones_own_predict_the_rest(tmp_path, write_points):
    """The measurements are synthetic: runs under known efficiencies, far from the shipped ones."""
    scenario = {"extends": "minimax-m2.5-h100", "workload.duration": 900}
    truth = {"timing.calibration": str(FIXTURE)}
    names = ("concurrency", "total_tokens_per_s", "mean_itl_s", "p50_ttft_s")
    runs = [kvsim.run(scenario, concurrency=lanes, settings=truth).metrics for lanes in (4, 8, 12)]
    out = tmp_path / "mine.toml"
    measured = write_points(*({name: run[name] for name in names} for run in (runs[0], runs[2])))
    table = kvsim.calibrate(measured, scenario=scenario, seeds=1, out=out)
    assert table.select("model", "gpu", "points").rows() == [("minimax-m2.5", "h100", 2)]

    def itl_error(settings):
        return abs(
            kvsim.run(scenario, concurrency=8, settings=settings).metrics["mean_itl_s"]
            / runs[1]["mean_itl_s"]
            - 1
        )

    assert itl_error({"timing.calibration": str(out)}) < 0.1 < 0.25 < itl_error({})
    distant = System("kimi-k3", "b300", "vllm", "mla", "blackwell")
    assert load_calibration(out).basis(distant) == shipped_calibration().basis(distant) == "calibrated"


def test_calibrate_keeps_other_files_and_needs_a_time(tmp_path, cli, write_points, shipped_rows):
    points = write_points(shipped_rows["dsv4-gb200-vllm-dynamo-tp8-c4"])
    before = points.read_text()
    refused = cli("calibrate", points, "--out", points)
    assert refused.code == 2 and "other than a calibration" in refused.err and points.read_text() == before
    untimed = cli("calibrate", points, "--out", tmp_path / "mine.toml")
    assert (
        untimed.code == 2 and "no point has a time" in untimed.err and not (tmp_path / "mine.toml").exists()
    )


def test_a_held_out_sweep_meets_the_targets():
    """A small part of experiments/accuracy: fit from the bare roofline on some sweeps, and predict another."""
    from experiments.accuracy.cross_validation import held_out
    from experiments.accuracy.figures import TARGETS
    from kvsim.validation._scores import scores

    sweeps = ("dsv41flash-gb300-vllm-dep4", "dsv41flash-gb200-vllm-dep4", "dsv41flash-b300-vllm-dep8")
    points = [point for point in shipped_points() if point.sweep in sweeps and point.lanes <= 224]
    points += [
        point for point in shipped_points() if point.sweep == "dsv41flash-gb300-vllm-tp4" and point.lanes < 16
    ]
    predictor = Predictor(table_context(points), seeds=1)
    _, recorded = fit_points(points, predictor, None)
    table = held_out(points, [each for point in recorded for each in point], predictor)
    for metric, error in scores(table).filter(group="all").select("metric", "error").iter_rows():
        assert error <= TARGETS["all"][metric], metric
