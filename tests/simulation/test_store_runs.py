"""The core against the real OffloadingConnector and LMCache, with and without their disks."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from experiments import conformance
from experiments.engine_cases import Case, read_cases
from tests.reference import run_reference
from tests.simulation.strategies import streams, with_disks, with_stores
from tests.simulation.support import BLOCK, serve
from tests.simulation.test_against_reference import FIELDS

CASES = read_cases(Path(__file__).parents[1] / "fixtures" / "store-runs")
# Policies whose ties or lists the real store keeps in another way.
APPROXIMATE = r"lmcache.*-(fifo|lfu|arc)|apart-arc"
BUSY = [case for case in CASES if "busy" in case.file]
EXACT = [case for case in CASES if case not in BUSY and not re.search(APPROXIMATE, case.file)]


def ours_and_real(case):
    return np.array(conformance.run_case(case)), np.loadtxt(
        case.folder / case.file, delimiter=",", skiprows=1
    )


def error_points(case):
    ours, real = ours_and_real(case)
    return 100 * (ours - real)[:, 2:4].sum() / real[:, 1].sum()


@pytest.mark.parametrize("case", EXACT, ids=lambda case: case.file)
def test_requests_that_do_not_overlap_are_exact(case):
    ours, real = ours_and_real(case)
    assert ours == pytest.approx(real, abs=1e-6)


def test_hits_under_load_are_close():
    errors = np.abs([error_points(case) for case in BUSY])
    assert errors.mean() < 0.3 and errors.max() < 1.5


@pytest.mark.parametrize("kind", ["full", "window", "state"])
@pytest.mark.parametrize("store", ["offloading", "lmcache", "lmcache-server"])
@settings(max_examples=12)
@given(data=st.data(), lines=streams(), has_disk=st.booleans())
def test_each_stores_rules_equal_the_reference(kind, store, data, lines, has_disk):
    deployment = data.draw((with_disks if has_disk else with_stores)(kind))
    assume(len(deployment.tiers) == 1 + has_disk)
    cells = {"engine": "vllm", "offload": store, "block_size": "16", "disk_blocks": str(int(has_disk))}
    shipped = Case(Path(), cells).deployment()
    rules = {name: on for name, on in vars(shipped.serving.engine).items() if name.startswith("store_")}
    rules["store_copies_in_step"] &= kind != "state"
    tiers = tuple(
        replace(
            own,
            **{
                name: getattr(drawn, name)
                for name in ("scope", "capacity_bytes", "link", "chunk_tokens", "remote")
            },
            sweep_period_s=own.sweep_period_s / 10,  # the streams are short
            disk=own.disk and replace(own.disk, scope=drawn.disk.scope, link=drawn.disk.link),
        )
        for own, drawn in zip(shipped.tiers, deployment.tiers, strict=True)
    )
    role = replace(deployment.serving, engine=replace(deployment.serving.engine, **rules))
    deployment = replace(deployment, serving=role, tiers=tiers)
    reference = run_reference(deployment, lines, BLOCK, True)
    assume(all(request.finish_ps for request in reference))
    rows = serve(deployment, lines, True, jumps=False)
    assert rows[FIELDS].tolist() == [
        (*r.hits, r.first_token_ps, r.finish_ps, r.preemptions) for r in reference
    ]
