"""The core against the real schedulers, on open-loop traffic that has begun to overflow the pool."""

from pathlib import Path

import numpy as np
import pytest

from experiments import conformance
from experiments.engine_cases import read_cases
from tests.simulation.test_conformance import answer, recording, reference_answer

CASES = {case.file: case for case in read_cases(Path(__file__).parents[1] / "fixtures" / "loaded-runs")}


def kind(case):
    if case.text("engine") == "sglang":
        return "sglang"
    return "async" if case.count("async_scheduling") else case.text("offload") or "exact"


def of_kind(name):
    return [case for case in CASES.values() if kind(case) == name]


def ours_and_real(case):
    return np.array(conformance.run_case(case)), np.loadtxt(recording(case)[1:], delimiter=",")


def hit_error(case):
    ours, real = ours_and_real(case)
    return (ours - real)[:, 2:4].sum() / real[:, 1].sum()


@pytest.mark.parametrize("case", of_kind("exact"), ids=lambda case: case.file)
def test_synchronous_vllm_is_exact(case):
    assert answer(case, jumps=False) == reference_answer(case) == recording(case)


@pytest.mark.parametrize("name", ["sglang-0.5.16/window.csv", "sglang-0.5.21/short.csv"])
def test_older_sglang_keeps_the_prefix_of_the_queues_head(name):
    ours, real = ours_and_real(CASES[name])
    assert ours[:, 2].tolist() == real[:, 2].tolist()


@pytest.mark.parametrize(("name", "most"), [("sglang", 0.01), ("async", 0.015), ("offloading", 0.015)])
def test_the_other_hit_rates_are_close(name, most):
    """Taken together: in pools this small, one page more or less moves a single case by 5 points."""
    assert np.abs([hit_error(case) for case in of_kind(name)]).mean() < most


@pytest.mark.parametrize("case", CASES.values(), ids=lambda case: case.file)
def test_the_last_request_ends_on_time(case):
    ours, real = ours_and_real(case)
    assert ours[:, 5].max() == pytest.approx(real[:, 5].max(), rel=0.02)
