import json
from dataclasses import replace
from pathlib import Path

import pytest

import kvsim
from kvsim.deploy.deploy import deploy
from kvsim.scenario.resolve import resolve
from kvsim.timing.calibration import Calibration, Measured, load_calibration
from kvsim.timing.calibration_file import calibration_text

FORMATS = Path(__file__).parents[1] / "fixtures" / "formats"
FIRST, SECOND = FORMATS / "calibration-v1.toml", FORMATS / "calibration-v2.toml"
# What the release that wrote format 1 computed from calibration-v1-systems.toml.
RELEASED = json.loads((FORMATS / "calibration-v1-times.json").read_text())


def reference_times(deployment):
    """Three decode steps, two prefill steps and the front end."""
    costs, verified = deployment.serving.costs, 1 + deployment.draft_tokens
    decodes = [
        costs.step_s
        + costs.weights_at(batch * verified)
        + batch * (costs.shared_decode_request_s + costs.decode_request_s + costs.decode_context_s * context)
        for batch, context in ((1, 1000), (8, 100_000), (64, 30_000))
    ]
    prefills = [
        costs.step_s
        + costs.prefill_step_s
        + costs.weights_at(tokens)
        + costs.prefill_chunk_s
        + tokens * (costs.shared_prefill_token_s + costs.prefill_token_s)
        + context * (costs.prefill_context_s + costs.prefill_pair_s * tokens)
        for tokens, context in ((512, 1000), (8192, 100_000))
    ]
    return [*decodes, *prefills, costs.front_end_s + 50_000 * costs.front_end_token_s]


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: case["scenario"]["model"])
def test_format_1_keeps_its_step_times(case):
    settings = {"timing.calibration": FORMATS / "calibration-v1-systems.toml"}
    deployed = deploy(resolve(case["scenario"], concurrency=8, settings=settings))
    assert reference_times(deployed.deployment) == pytest.approx(case["seconds"], rel=0.1)
    assert (deployed.deployment.serving.costs.launch_s, deployed.timing_basis) == (0, "calibrated")


def test_the_front_end_of_format_1_stays_a_delay():
    settings = {
        "workload.trace": "fixed",
        "workload.fixed.input_tokens": 16000,
        "workload.fixed.output_tokens": 1,
    }
    settings |= {"workload.fixed.prefix_tokens": 15990, "timing.calibration": FIRST}
    free, queued = (
        kvsim.run("minimax-m2.5-h100", concurrency=64, settings=settings | more, ensemble=0).metrics
        for more in ({}, {"timing.front_end_processes": 1})
    )
    assert queued["total_tokens_per_s"] < 1e6 < free["total_tokens_per_s"]  # the file says 1 us a token


def test_format_2_reads_and_writes_back_the_same():
    assert calibration_text(load_calibration(SECOND)) == SECOND.read_text()


def test_a_users_own_coefficients_do_not_depend_on_the_shipped_ones():
    timing = deploy(
        resolve("minimax-m2.5-h100", concurrency=8, settings={"timing.calibration": SECOND})
    ).timing
    assert timing.coefficients == load_calibration(SECOND).systems[0].coefficients


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (FIRST, "version = 1", "version = 3", "format 3 is newer"),
        (FIRST, "version = 1", "", "not a calibration"),
        (FIRST, "weight_read = 0.7", "weight_read = 1.7", "system 1: weight_read: expected 0.05 to 1"),
        (FIRST, "weight_read = 0.7", "weight_read = nan", "weight_read"),
        (FIRST, "weight_read =", "weight_reed =", "did you mean weight_read"),
        (FIRST, "\nlayer_us = 400.0", "", "add layer_us"),
        (FIRST, "[[systems]]", "[[systems", "not TOML"),
        (SECOND, "dense_read = 0.", "dense_read = 1.", "coefficients: dense_read: expected 0.002 to 1"),
        (SECOND, "\ndense_read =", "\ndense_reed =", "did you mean dense_read"),
        (SECOND, "covariance = [\n    [", "covariance = [\n    [-", "7 by 7 covariance"),
        (SECOND, "covariance = [", "covariance = [[1],", "7 by 7 covariance"),
        (SECOND, "\ndelays = ", "\ndelays = -", "factors 1: delays: expected"),
        (SECOND, "gpu_family =", "family =", "expected the labels"),
    ],
)
def test_a_broken_file_is_refused_by_name(tmp_path, cli, file, old, new, message):
    path = tmp_path / "mine.toml"
    path.write_text(file.read_text().replace(old, new))
    result = cli("show", "minimax-m2.5-h100", "--set", f"timing.calibration={path}")
    assert result.code == 2
    assert "mine.toml" in result.err and message in " ".join(result.err.split())


def test_a_file_that_lacks_the_system_says_so():
    deployed = deploy(resolve("kimi-k3-b300", concurrency=8, settings={"timing.calibration": SECOND}))
    assert any("has no runs of kimi-k3 b300 vllm" in warning for warning in deployed.warnings)


def test_own_coefficients_are_judged_by_their_own_runs_and_shed_their_workloads_effects():
    shipped = deploy(resolve("kimi-k3-b300", concurrency=8)).timing
    fixed = shipped.calibration.coefficients(replace(shipped.system, workload="fixed"))
    entry = Measured(*shipped.system.name, 1024, workload="fixed", coefficients=fixed)
    mine = Calibration(systems=[entry], base=shipped.calibration)
    assert (shipped.basis, mine.basis(shipped.system)) == ("calibrated", "borrowed")
    assert mine.coefficients(shipped.system) == pytest.approx(shipped.coefficients)
    assert fixed != pytest.approx(shipped.coefficients)


def test_prompts_of_one_token_have_a_cost():
    fixed = {"trace": "fixed", "fixed": {"input_tokens": 1, "length_ratio": 0}}
    assert (
        deploy(resolve("muse-spark-h100", concurrency=1, settings={"workload": fixed})).timing.prompt_tokens
        == 1
    )
