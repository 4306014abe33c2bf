"""The core and the reference model against recordings of the real engines, field for field."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from experiments import conformance
from experiments.engine_cases import Case, read_cases
from kvsim_kernels.sim.state import Status
from tests.reference import run_reference
from tests.simulation.support import serve

OWN = Path(__file__).parents[1] / "fixtures" / "engine-runs"
RECORDED_CASES = 72


def answer(case, jumps=True):
    return conformance.as_csv(case, conformance.run_case(case, jumps)).splitlines()


def recording(case):
    return (case.folder / case.file).read_text().splitlines()


@pytest.mark.parametrize("index", range(RECORDED_CASES))
def test_runs_on_real_sessions_are_exact(data, index):
    cases = sorted(read_cases(data / "engine-runs"), key=lambda case: (case.stream, case.count("first_n")))
    assert len(cases) == RECORDED_CASES
    assert answer(cases[index]) == recording(cases[index]), cases[index].file


def generated(condition):
    return pytest.mark.parametrize(
        "case", list(filter(condition, read_cases(OWN))), ids=lambda case: case.file
    )


def copies_by_block_number(case):
    """See `EagerHost.follows_block_numbers`."""
    return (
        case.count("window_groups") and case.text("offload") == "eager" and case.text("version") == "0.27.1"
    )


def jumps_change_nothing(case):
    plain = not case.count("window_groups") and not case.count("state_groups")
    return plain or (case.text("version") == "0.35.0" and not case.concurrent)


@generated(lambda case: not copies_by_block_number(case))
def test_single_steps_on_generated_streams_are_exact(case):
    assert answer(case, jumps=False) == recording(case)


@generated(jumps_change_nothing)
def test_jumps_on_generated_streams_are_exact(case):
    assert answer(case) == recording(case)


def test_jumps_keep_the_hit_rates_of_the_other_cases():
    """Taken together: on pools this small, one block out of order can cost a single case a whole prompt."""
    cases = [case for case in read_cases(OWN) if not jumps_change_nothing(case)]
    ours, theirs = (
        np.concatenate([np.loadtxt(lines(case)[1:], delimiter=",", usecols=(1, 2, 3)) for case in cases]).sum(
            0
        )
        for lines in (answer, recording)
    )
    assert ours[1:] / ours[0] == pytest.approx(theirs[1:] / theirs[0], abs=0.005)


def reference_answer(case):
    lines, columns = conformance.lines_of(case), 7 if case.concurrent else 4
    rows = [
        (n, r.prompt, *r.hits, r.first_token_ps / 10**9, r.finish_ps / 10**9, r.preemptions)[:columns]
        for n, r in enumerate(
            run_reference(case.deployment(), lines, case.count("trace_block"), case.concurrent)
        )
    ]
    return conformance.as_csv(case, rows).splitlines()


@generated(lambda case: True)
def test_the_reference_is_exact_on_generated_streams(case):
    assert reference_answer(case) == recording(case)


@pytest.mark.parametrize("name", ["k3like-eager.g80", "mamba3-ret0-unit128", "full-bs256"])
def test_the_reference_is_exact_on_real_sessions(data, name):
    (case,) = (case for case in read_cases(data / "engine-runs") if name in case.file)
    assert reference_answer(case) == recording(case)


STUCK = {
    "loaded requests block each other": {
        "stream": "streams/agents3.jsonl.xz",
        "version": "0.27.1",
        "block_size": 16,
        "gpu_blocks": 134,
        "cpu_blocks": 268,
        "window_groups": 1,
        "window": 48,
        "window_block_size": 8,
        "chunk": 512,
        "max_num_seqs": 3,
    },
    "lazy copies evict each other for ever": {
        "stream": "streams/agents1.jsonl.xz",
        "version": "0.35.0",
        "block_size": 32,
        "gpu_blocks": 23,
        "cpu_blocks": 13,
        "state_groups": 2,
        "dcp": 2,
        "chunk": 128,
        "max_num_seqs": 16,
    },
}


@pytest.mark.parametrize("name", STUCK)
def test_a_run_ends_where_the_real_engine_hangs(name):
    cells = {"engine": "vllm", "mode": "concurrent", "offload": "lazy", "null_blocks": 1}
    cells |= {"step_a_ms": 10, "step_b_ms": 0.125, "step_c_ms": 0.25, "load_d_ms": 2, "load_e_ms": 0.0625}
    case = Case(OWN, {column: str(value) for column, value in (cells | STUCK[name]).items()})
    status = serve(case.deployment(), conformance.lines_of(case), concurrent=True)["status"]
    assert set(status) <= {Status.DONE, Status.OVER_POOL}
    assert (status == Status.DONE).mean() > 0.75


@pytest.fixture
def settings_only(tmp_path):
    """A serial and a concurrent case, with their streams and no results."""
    cases = list({case.concurrent: case for case in read_cases(OWN) if jumps_change_nothing(case)}.values())
    shutil.copytree(OWN / "streams", tmp_path / "cases" / "streams")

    def write(**changes):
        with open(tmp_path / "cases" / "cases.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, cases[0].cells | changes)
            writer.writeheader()
            writer.writerows([cases[0].cells | changes, cases[1].cells])
        return cases, [str(tmp_path / "cases"), "--out", str(tmp_path / "out")]

    return write


def test_the_command_needs_only_settings_and_streams(settings_only, tmp_path):
    cases, arguments = settings_only()
    assert conformance.main(arguments) == 0
    for case in cases:
        assert (tmp_path / "out" / case.file).read_bytes() == (OWN / case.file).read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stream": "missing.jsonl"}, "missing.jsonl is not a readable stream"),
        ({"gpu_blocks": "many"}, "gpu_blocks must be a number"),
        ({"first_n": "all"}, "first_n must be a number"),
        ({"file": "../outside.csv"}, "inside the folder"),
    ],
)
def test_a_broken_case_is_named_and_the_others_run(settings_only, tmp_path, capsys, changes, message):
    cases, arguments = settings_only(**changes)
    assert conformance.main(arguments) == 1
    assert message in capsys.readouterr().err
    assert [path.relative_to(tmp_path / "out").as_posix() for path in tmp_path.glob("out/**/*.csv")] == [
        cases[1].file
    ]
    assert not (tmp_path / "outside.csv").exists()


def test_the_command_does_not_overwrite_the_recordings(settings_only, capsys):
    _, (folder, *_) = settings_only()
    with pytest.raises(SystemExit, match="2"):
        conformance.main([folder, "--out", folder])
    assert "overwrite" in capsys.readouterr().err
