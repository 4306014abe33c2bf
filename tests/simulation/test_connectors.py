"""The rules in which the connectors of write-through stores differ."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from experiments import conformance
from experiments.engine_cases import Case
from tests.reference import run_twin
from tests.scenario.test_checks import deploy_with
from tests.simulation.strategies import streams, with_stores
from tests.simulation.support import BLOCK, serve
from tests.simulation.test_against_twin import FIELDS

LMCACHE = "host.backend=lmcache; host.size=1TB"
OFFLOADING = {"engine": "vllm", "offload": "offloading", "null_blocks": 1, "block_size": 64, "first_n": 500}
RUNS = {
    "t4000": {"stream": "timed16", "gpu_blocks": 2500, "cpu_blocks": 4000},
    "t8000": {"stream": "timed16", "gpu_blocks": 2500, "cpu_blocks": 8000},
    "r6000": {"stream": "random12", "gpu_blocks": 3000, "cpu_blocks": 6000},
    "r9000": {"stream": "random12", "gpu_blocks": 9000, "cpu_blocks": 9000},
    "win": {"stream": "timed16", "gpu_blocks": 2600, "cpu_blocks": 8000, "window_groups": 1, "window": 1024},
    "mamba": {
        "stream": "timed16",
        "gpu_blocks": 300,
        "cpu_blocks": 600,
        "state_groups": 3,
        "block_size": 1024,
    },
}


def ours_and_real(data, name):
    cells = OFFLOADING | RUNS[name] | {"stream": f"streams/{RUNS[name]['stream']}.jsonl.xz"}
    case = Case(data / "engine-runs", {column: str(value) for column, value in cells.items()})
    real = np.loadtxt(data / "offloading-runs" / f"{name}.csv", delimiter=",", skiprows=1)
    return np.array(conformance.run_case(case)), real


@pytest.mark.parametrize("name", ["t4000", "t8000", "r6000", "r9000"])
def test_the_offloading_connector_is_exact_on_attention(data, name):
    ours, real = ours_and_real(data, name)
    assert ours.tolist() == real.tolist()


@pytest.mark.parametrize("name", ["win", "mamba"])
def test_the_offloading_connector_is_close_on_hybrids(data, name):
    """It orders the keys of all groups by their position, and kvsim group by group."""
    ours, real = ours_and_real(data, name)
    assert ours[:, 2].tolist() == real[:, 2].tolist()
    assert ours[:, 3].sum() / ours[:, 1].sum() == pytest.approx(
        real[:, 3].sum() / real[:, 1].sum(), abs=0.005
    )


@pytest.mark.parametrize(("version", "stored_blocks"), [("0.26", 16), ("0.31", 16), ("0.32", 48)])
def test_an_old_lmcache_stores_nothing_for_a_request_that_waited_for_blocks(version, stored_blocks):
    options = deploy_with(
        "minimax-m2.5-h100", f"engine_version={version}; {LMCACHE}"
    ).deployment.serving.engine
    cells = {"engine": "vllm", "mode": "concurrent", "offload": "offloading", "block_size": BLOCK}
    cells |= {"gpu_blocks": 64, "cpu_blocks": 1000, "step_a_ms": 10}
    deployment = Case(Path(), {column: str(value) for column, value in cells.items()}).deployment()
    engine = replace(options, pool_blocks=64)
    first, other, grown = range(16), range(100, 160), range(48)
    prompts = [(0, first, 1), (100, other, 20), (110, grown, 1), (1000, other, 1), (2000, range(50), 1)]
    lines = [
        {"timestamp": sent, "input_length": len(ids) * BLOCK, "output_length": output, "hash_ids": list(ids)}
        for sent, ids, output in prompts
    ]
    rows = serve(replace(deployment, serving=replace(deployment.serving, engine=engine)), lines, True)
    assert rows["gpu_hit_tokens"][-1] + rows["host_hit_tokens"][-1] == stored_blocks * BLOCK


@settings(max_examples=40)
@given(deployment=with_stores("full"), lines=streams(), rules=st.tuples(*[st.booleans()] * 4))
def test_each_connector_equals_the_twin(deployment, lines, rules):
    names = (
        "store_continues_hit",
        "store_renews_at_admission",
        "store_renews_at_finish",
        "lmcache_skips_retried",
    )
    engine = replace(deployment.serving.engine, **dict(zip(names, rules, strict=True)))
    deployment = replace(deployment, serving=replace(deployment.serving, engine=engine))
    twin = run_twin(deployment, lines, BLOCK, True)
    assume(all(request.finish_ps for request in twin))
    rows = serve(deployment, lines, True, jumps=False)
    assert rows[FIELDS].tolist() == [(*r.hits, r.first_token_ps, r.finish_ps, r.preemptions) for r in twin]
