"""The rules in which the connectors of write-through stores differ."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from experiments import conformance
from experiments.engine_cases import Case
from kvsim.spec import Link
from tests.reference import run_reference
from tests.scenario.test_checks import deploy_with
from tests.simulation.strategies import streams, with_stores
from tests.simulation.support import BLOCK, serve
from tests.simulation.test_against_reference import FIELDS

LMCACHE = "host.backend=lmcache; host.size=1TB"
OFFLOADING = {"engine": "vllm", "offload": "offloading", "null_blocks": 1, "block_size": 64, "first_n": 500}
RUNS = {
    "t4000": {"stream": "timed16", "gpu_blocks": 2500, "cpu_blocks": 4000},
    "t8000": {"stream": "timed16", "gpu_blocks": 2500, "cpu_blocks": 8000},
    "t8000arc": {"stream": "timed16", "gpu_blocks": 2500, "cpu_blocks": 8000, "eviction": "arc"},
    "t8000thr": {"stream": "timed16", "gpu_blocks": 2500, "cpu_blocks": 8000, "store_threshold": 2},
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


@pytest.mark.parametrize("name", ["t4000", "t8000", "t8000arc", "t8000thr", "r6000", "r9000"])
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


def with_lmcache(settings, gpu_blocks):
    """Steps of 10 ms, under the rules that these settings give."""
    options = deploy_with("minimax-m2.5-h100", f"{settings}; {LMCACHE}").deployment.serving.engine
    cells = {"engine": "vllm", "mode": "concurrent", "offload": "offloading", "block_size": BLOCK}
    cells |= {"gpu_blocks": gpu_blocks, "cpu_blocks": 1000, "step_a_ms": 10}
    deployment = Case(Path(), {column: str(value) for column, value in cells.items()}).deployment()
    engine = replace(options, pool_blocks=gpu_blocks)
    return replace(deployment, serving=replace(deployment.serving, engine=engine))


def lines_of(prompts):
    return [
        {"timestamp": sent, "input_length": len(ids) * BLOCK, "output_length": output, "hash_ids": list(ids)}
        for sent, ids, output in prompts
    ]


@pytest.mark.parametrize(("scope", "waits_ms"), [("worker", 0), ("rank", 16 + 2)])
def test_lmcache_in_the_engines_process_holds_up_the_batch(scope, waits_ms):
    """While one request decodes, another loads 16 blocks and stores 2, at 1 ms each."""
    deployment = with_lmcache(f"host.scope={scope}", 64)
    link = Link(1000 * deployment.serving.groups[0].block_bytes, 0.0)
    deployment = replace(deployment, tiers=(replace(deployment.tiers[0], link=link),))
    prompts = [(0, range(16), 1), (100, range(100, 164), 1), (1000, [200], 21), (1055, range(18), 1)]
    *_, decoding, loading = serve(deployment, lines_of(prompts), True)
    assert loading["gpu_hit_tokens"] == 0 and loading["host_hit_tokens"] == 16 * BLOCK
    assert (decoding["finish_ps"] - decoding["first_token_ps"]) / 1e9 == pytest.approx(20 * 10 + waits_ms)


@pytest.mark.parametrize(
    ("version", "scope", "stored_blocks"),
    [("0.26", "worker", 16), ("0.31", "worker", 16), ("0.32", "worker", 48), ("0.31", "rank", 48)],
)
def test_an_old_lmcache_server_stores_nothing_for_a_request_that_waited(version, scope, stored_blocks):
    deployment = with_lmcache(f"engine_version={version}; host.scope={scope}", 64)
    first, other, grown = range(16), range(100, 160), range(48)
    prompts = [(0, first, 1), (100, other, 20), (110, grown, 1), (1000, other, 1), (2000, range(50), 1)]
    rows = serve(deployment, lines_of(prompts), True)
    assert rows["gpu_hit_tokens"][-1] + rows["host_hit_tokens"][-1] == stored_blocks * BLOCK


@pytest.mark.parametrize("kind", ["full", "window", "state"])
@settings(max_examples=30)
@given(data=st.data(), lines=streams(), rules=st.tuples(*[st.booleans()] * 5))
def test_each_connector_equals_the_reference(kind, data, lines, rules):
    deployment = data.draw(with_stores(kind))
    names = (
        "store_continues_hit",
        "store_renews_at_admission",
        "store_renews_at_finish",
        "store_copies_in_step",
        "store_skips_retried",
    )
    engine = replace(deployment.serving.engine, **dict(zip(names, rules, strict=True)))
    if kind == "state":  # no connector copies states within a step
        engine = replace(engine, store_copies_in_step=False)
    deployment = replace(deployment, serving=replace(deployment.serving, engine=engine))
    reference = run_reference(deployment, lines, BLOCK, True)
    assume(all(request.finish_ps for request in reference))
    rows = serve(deployment, lines, True, jumps=False)
    assert rows[FIELDS].tolist() == [
        (*r.hits, r.first_token_ps, r.finish_ps, r.preemptions) for r in reference
    ]


@pytest.mark.parametrize("is_selective", [False, True])
def test_a_selective_lease_lets_the_states_of_earlier_turns_go(is_selective):
    """A conversation leaves a state at each of its turns. Another, which paused meanwhile, returns at the end."""
    settings = f"host.backend=mooncake; host.size=1TB; switches.mooncake_selective_lease={is_selective}"
    options = deploy_with("kimi-k3-b300", settings).deployment.serving.engine
    cells = {"engine": "vllm", "offload": "offloading", "block_size": BLOCK, "state_groups": 3}
    cells |= {"gpu_blocks": 24, "cpu_blocks": 48}
    deployment = Case(Path(), {column: str(value) for column, value in cells.items()}).deployment()
    rules = {name: on for name, on in vars(options).items() if name.startswith("store_")}
    role = replace(deployment.serving, engine=replace(deployment.serving.engine, **rules))
    turns = [range(blocks) for blocks in range(2, 13)]
    prompts = [*turns[:6], range(100, 109), *turns[6:], range(100, 110)]
    lines = lines_of((at, ids, 1) for at, ids in enumerate(prompts))
    returning = serve(replace(deployment, serving=role), lines, False)[-1]
    assert (returning["gpu_hit_tokens"] + returning["host_hit_tokens"] >= 8 * BLOCK) == is_selective


@pytest.mark.parametrize("setting", ["host.high_watermark=1", "host.eviction_ratio=0"])
def test_a_server_whose_rounds_would_free_nothing_evicts_for_each_write(setting):
    assert deploy_with("minimax-m2.5-h100", LMCACHE).deployment.tiers[0].sweep_period_s == 1
    deployed = deploy_with("minimax-m2.5-h100", f"{LMCACHE}; {setting}")
    assert deployed.deployment.tiers[0].sweep_period_s == 0
    assert any("store nothing" in each for each in deployed.warnings)
