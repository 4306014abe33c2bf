from pathlib import Path

import numpy as np
import pytest

import kvsim
from kvsim import InputError
from kvsim.deploy.deploy import deploy
from kvsim.scenario.resolve import resolve
from kvsim.spec import PARTS
from kvsim.timing.borrowing import DIRECTIONS
from kvsim.timing.calibration import Calibration, Measured, shipped_calibration
from kvsim.timing.coefficients import COEFFICIENTS, FITTED, from_log_times, log_times
from kvsim.validation.observations import record
from kvsim.validation.points.read import FIXED_LENGTH, shipped_points
from kvsim.validation.predict import Predictor
from kvsim.validation.row_scenario import table_context
from kvsim.validation.scores import error, scores
from kvsim.validation.sensitivity import Response

SLOW = Path(__file__).parents[1] / "fixtures" / "formats" / "calibration-v1.toml"
SCENARIO = {
    "extends": "minimax-m2.5-h100",
    "workload": {"duration": 900, "trace": "agentx-256k", "overflow": "reject"},
    "max_context_tokens": 262144,
}
FIGURES = ("concurrency", "total_tokens_per_s", "mean_itl_s", "p50_ttft_s")


def timing_of(scenario, **settings):
    return deploy(resolve(scenario, concurrency=8, settings=settings)).timing


def run(lanes, calibration=None, ensemble=0, **settings):
    settings = {"timing.calibration": calibration, **settings}
    return kvsim.run(SCENARIO, concurrency=lanes, settings=settings, ensemble=ensemble).metrics


def test_the_shipped_coefficients_are_plausible_and_a_builds_correction_is_small():
    shipped = shipped_calibration()
    for name in FITTED:
        assert 1 / 4 < shipped.shared[name] / COEFFICIENTS[name].guess < 4, name
        assert not COEFFICIENTS[name].is_share or shipped.shared[name] <= 0.95
    builds = [each for where, each in shipped.factors.items() if "release" in dict(where)]
    on_steps = [
        factor for each in builds for name, factor in each.items() if name in PARTS and name != "front_end"
    ]
    assert len(builds) > 50 and np.quantile(abs(np.log(on_steps)), 0.9) < 0.15


def test_a_model_of_a_measured_shape_gets_the_same_times_under_any_name():
    old, new = (
        timing_of({"model": name, "gpu": "h200", "serving.tp": 4})
        for name in ("llama-3.1-70b", "llama-3.3-70b")
    )
    assert old.coefficients == new.coefficients


def test_the_label_and_the_spread_follow_what_was_measured():
    llama = {"model": "llama-3.3-70b", "gpu": "h200", "precision": "fp8", "serving.tp": 4}
    short, long = timing_of(llama, **{"workload.trace": "fixed"}), timing_of(llama)
    unseen = timing_of({"model": "qwen3-32b", "gpu": "h200"})
    assert [each.basis for each in (short, long, unseen)] == ["calibrated", "borrowed", "roofline"]
    assert np.trace(short.spread.parts) < np.trace(long.spread.parts) < np.trace(unseen.spread.parts)


def test_recorded_work_predicts_what_simulating_again_gives():
    point = next(point for point in shipped_points() if point.id == "dsv41flash-h200-vllm-tp8-c32")
    predictor = Predictor(table_context([point]), seeds=1)
    first = predictor.predict(point.setup, record=True)
    timing, shift = first.deployed.timing, 0.4 * DIRECTIONS["delays"] + 0.7 * DIRECTIONS["front_end"]
    changed = Measured(
        *timing.system.name, 0, coefficients=from_log_times(log_times(timing.coefficients) + shift)
    )
    second = predictor.predict(point.setup, Calibration(systems=[changed], base=shipped_calibration()))
    for metric in ("mean_itl_s", "p50_ttft_s"):
        expected, _ = first.responses[metric].log_change(shift)
        assert np.log(second.metrics[metric] / first.metrics[metric]) == pytest.approx(expected, rel=0.35)


def test_the_slopes_of_a_response_are_its_derivatives():
    size = len(FITTED)
    response = Response(np.linspace(0.2, 1.6, size) / size, gain=np.array(1.5), power=np.array(-0.4))
    shift = np.linspace(-0.5, 0.5, size)
    change, slopes = response.log_change(shift)
    assert response.log_change(0 * shift)[0] == pytest.approx(0)
    assert slopes == pytest.approx(
        [(response.log_change(shift + 1e-6 * unit)[0] - change) / 1e-6 for unit in np.eye(size)], rel=1e-4
    )


def test_a_few_runs_of_ones_own_predict_the_rest_and_narrow_the_range(tmp_path, cli, write_points):
    """The measurements are synthetic: runs under known coefficients, far from the shipped ones."""
    runs = [run(lanes, SLOW) for lanes in (4, 8, 12)]
    out = tmp_path / "mine.toml"
    measured = write_points(*({name: each[name] for name in FIGURES} for each in (runs[0], runs[2])))
    row = kvsim.calibrate(measured, scenario=SCENARIO, seeds=1, out=out).row(0, named=True)
    assert (row["model"], row["gpu"], row["points"], row["timing"]) == (
        "minimax-m2.5",
        "h100",
        2,
        "calibrated",
    )
    assert row["itl_error_after"] < 0.05 < 0.5 < row["itl_error_before"]
    assert "delays" in row["identified"] and 1 <= len(row["next_runs"]) <= 3

    before, after = run(8, ensemble=8), run(8, out, ensemble=8)
    assert after["mean_itl_s"] == pytest.approx(runs[1]["mean_itl_s"], rel=0.1)
    assert (
        after["mean_itl_s_high"] / after["mean_itl_s_low"]
        < before["mean_itl_s_high"] / before["mean_itl_s_low"]
    )

    def slowdown(scenario):
        mine, shipped = (
            timing_of(scenario, **{"timing.calibration": each}).coefficients for each in (out, None)
        )
        return (log_times(mine) - log_times(shipped)) @ DIRECTIONS["delays"]

    relatives = [{"extends": "minimax-m2.5-h100", "gpu": gpu} for gpu in ("h100", "h200", "b200", "mi355x")]
    own, same_family, same_maker, other = map(slowdown, relatives)
    assert own > same_family > same_maker > other == 0


def test_short_prompts_calibrate_nothing_for_agents(tmp_path, cli, write_points):
    fixed = {
        "workload.trace": "fixed",
        "workload.fixed.input_tokens": 1024,
        "workload.fixed.output_tokens": 256,
    }
    runs = [run(lanes, SLOW, **fixed) for lanes in (4, 32)]
    lengths = {"mean_input_tokens": 1024, "mean_output_tokens": 256}
    points = write_points(*({name: each[name] for name in FIGURES} | lengths for each in runs))
    out = tmp_path / "mine.toml"
    result = cli("calibrate", points, "--scenario", "minimax-m2.5-h100", "--out", out)
    text = " ".join(result.out.split())
    assert result.code == 0 and "Before After" in text and "will not be called calibrated" in text
    assert (
        "1. agent sessions" in text or "1. 65,536 random tokens" in text or "1. 32,768 random tokens" in text
    )
    assert run(32, out, **fixed)["mean_itl_s"] == pytest.approx(runs[1]["mean_itl_s"], rel=0.1)
    assert [run(4, out, **more)["timing"] for more in (fixed, {})] == ["calibrated", "borrowed"]
    mine, shipped = (timing_of(SCENARIO, **{"timing.calibration": each}).spread.parts for each in (out, None))
    # The delays are now known. Of prefill attention, only what all steps have in common is.
    assert mine[0][0] < 0.7 * shipped[0][0]
    assert mine[3][3] > 0.95 * (shipped[3][3] - shipped[3][0])


@pytest.mark.parametrize(
    "figures",
    [{"mean_itl_s": 12.0, "total_tokens_per_s": 20000}, {"mean_itl_s": 1e-5}, {"total_tokens_per_s": 5e6}],
    ids=["milliseconds", "past the peak", "more than the load sends"],
)
def test_a_fit_that_stays_far_off_is_refused(tmp_path, write_points, figures):
    points, out = write_points({"concurrency": 4, **figures}), tmp_path / "mine.toml"
    with pytest.raises(InputError, match=r"no plausible step times.*Nothing was saved"):
        kvsim.calibrate(points, scenario=SCENARIO, seeds=1, out=out)
    assert not out.exists()


def test_a_fit_that_explains_only_part_of_the_runs_is_not_called_calibrated(tmp_path, write_points):
    real = run(4)
    points = write_points(
        {name: real[name] for name in FIGURES} | {"total_tokens_per_s": 1.6 * real["total_tokens_per_s"]}
    )
    with pytest.warns(UserWarning, match="throughput is still"):
        table = kvsim.calibrate(points, scenario=SCENARIO, seeds=1, out=tmp_path / "mine.toml")
    assert table["timing"].item() == run(4, tmp_path / "mine.toml")["timing"] == "borrowed"


def test_calibrate_keeps_other_files_and_needs_a_time(tmp_path, cli, write_points, shipped_rows):
    points = write_points(shipped_rows["dsv4-gb200-vllm-dynamo-tp8-c4"])
    before, edited = points.read_text(), tmp_path / "edited.toml"
    assert cli("calibrate", points, "--out", points, "--overwrite").code == 2 and points.read_text() == before
    edited.write_text(SLOW.read_text())
    refused = cli("calibrate", points, "--out", edited)
    assert refused.code == 2 and "--overwrite" in refused.err and edited.read_text() == SLOW.read_text()
    untimed = cli("calibrate", points, "--out", tmp_path / "mine.toml")
    assert (
        untimed.code == 2 and "no point has a time" in untimed.err and not (tmp_path / "mine.toml").exists()
    )


def test_a_held_out_agent_sweep_is_predicted():
    """A small part of experiments/accuracy: fit from the kernels alone on some sweeps, and predict another."""
    from experiments.accuracy.cross_validation import by_sweep, held_out, results_table
    from experiments.accuracy.shipped import fit_points

    sweeps = ("dsv41flash-gb300-vllm-dep4", "dsv41flash-gb200-vllm-dep4", "dsv41flash-b300-vllm-dep8")
    points = [point for point in shipped_points() if point.sweep in sweeps and point.lanes <= 224]
    points += [
        point for point in shipped_points() if point.sweep == "dsv41flash-gb300-vllm-tp4" and point.lanes < 16
    ]
    predictor = Predictor(table_context(points), seeds=1)
    _, recorded = fit_points(points, predictor)
    table = results_table(held_out(points, recorded, predictor, by_sweep(points, predictor)), lambda _: {})
    errors = scores(table).filter(group="all")["error"]
    assert all(errors <= np.array([0.04, 0.03, 0.07, 0.15, 0.25])), errors


def test_a_held_out_model_is_predicted_at_fixed_lengths():
    from experiments.accuracy.cross_validation import by_label, held_out, results_table
    from experiments.accuracy.shipped import fit_recorded

    points = [point for point in shipped_points(FIXED_LENGTH) if point.lanes in (4, 64)]
    predictor = Predictor(table_context(points))
    recorded, _ = record(points, predictor, fit_recorded([]), "")
    table = results_table(held_out(points, recorded, predictor, by_label(recorded, "model")), lambda _: {})
    assert table.select(error("mean_itl_s").abs().median()).item() < 0.12
