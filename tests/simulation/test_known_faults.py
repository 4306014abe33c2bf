"""Faults that were reported against other simulators and engines."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kvsim
from experiments.conformance import run_case
from experiments.engine_cases import read_cases
from kvsim_kernels.sim.state import PS_PER_S, Status
from tests.simulation.support import BLOCK, CAUSES, COSTS, deployment, fresh, line, role, serve, with_tier

TIERS = ("eager", "lazy", "store")
ROOT = Path(__file__).parents[2]


def tenants(requests=600):
    """100 tenants, with prefixes of 1,024 tokens in prompts of 1,280."""
    prefixes, choose = [fresh(64) for _ in range(100)], random.Random(1).choice
    return [line(choose(prefixes) + fresh(16), tail=0, output=8, at_ms=200 * n) for n in range(requests)]


def hit_share(rows):
    return (rows["gpu_hit_tokens"].sum() + rows["host_hit_tokens"].sum()) / rows["prompt_tokens"].sum()


@pytest.mark.parametrize("tier", TIERS)
def test_a_larger_tier_shortens_the_time_to_first_token(tier):
    """https://github.com/inference-sim/inference-sim/issues/1699"""
    lines = tenants()
    runs = [serve(with_tier(tier, 3000, blocks), lines, True) for blocks in (1000, 5000, 20_000)]
    small, medium, large = (np.mean(rows["first_token_ps"] - rows["sent_ps"]) for rows in runs)
    assert small > medium > large


@pytest.mark.parametrize("tier", TIERS)
def test_an_idle_engine_asks_the_tier(tier):
    """https://github.com/inference-sim/inference-sim/issues/1586"""
    prompt = fresh(20)
    rows = serve(
        with_tier(tier, 100, 1000), [line(prompt), *(line(fresh(20)) for _ in range(8)), line(prompt)]
    )
    assert (rows[-1]["gpu_hit_tokens"], rows[-1]["host_hit_tokens"]) == (0, 20 * BLOCK)


@pytest.mark.parametrize("tier", ["eager", "store"])
def test_a_write_through_tier_does_not_add_to_the_gpu_pool(tier):
    """https://github.com/inference-sim/inference-sim/pull/1726"""
    lines = tenants()
    alone, tiered, doubled = (
        serve(with_tier(tier if host else None, gpu, host), lines)
        for gpu, host in ((3000, 0), (3000, 3000), (6000, 0))
    )
    for rows in (alone, tiered, doubled):
        parts = rows["gpu_hit_tokens"] + rows["host_hit_tokens"] + sum(rows[cause] for cause in CAUSES)
        assert (parts == 1280).all()
    assert hit_share(tiered) == pytest.approx(hit_share(alone), abs=0.01)
    assert hit_share(doubled) > hit_share(alone) + 0.1


def test_preemption_does_not_inflate_throughput():
    """https://github.com/inference-sim/inference-sim/issues/1121"""
    room, output = 68, 256
    lines = [line(fresh(16), tail=0, output=output) for _ in range(1024)]
    rows = serve(deployment(role(room * 32, max_running=1024)), lines, True)
    assert rows["preemptions"].sum() > 100
    assert (rows["status"] == Status.DONE).all()
    # A decode step needs its context in the pool, and every prefill token has its price.
    block_steps = 1024 * sum(-(-(256 + n) // BLOCK) for n in range(1, output))
    prefill_tokens = rows["prompt_tokens"].sum() + rows["recomputed_tokens"].sum()
    least_s = COSTS.step_s * block_steps / (room * 32) + COSTS.prefill_token_s * prefill_tokens
    assert rows["finish_ps"].max() / PS_PER_S > least_s


@pytest.mark.parametrize("tier", [None, *TIERS])
def test_a_request_that_outgrows_the_pool_is_rejected_and_the_rest_are_served(tier):
    """https://github.com/inference-sim/inference-sim/issues/297"""
    lines = [line(fresh(10), output=20 * BLOCK), line(fresh(30)), line(fresh(10), output=10 * BLOCK)]
    rows = serve(with_tier(tier, 20, 100), lines, True)
    assert rows["status"].tolist() == [Status.OVER_POOL, Status.OVER_POOL, Status.DONE]


def test_a_request_with_no_output_frees_its_slot():
    """https://github.com/ai-dynamo/dynamo/pull/12025"""
    rows = serve(deployment(role(100, max_running=1)), [line(fresh(4), output=n % 2) for n in range(6)], True)
    assert (rows["status"] == Status.DONE).all()
    assert (np.diff(rows["finish_ps"]) > 0).all()


@pytest.mark.parametrize("tier", [None, *TIERS])
def test_a_prompt_that_is_cached_whole_still_takes_a_step(tier):
    """https://github.com/ai-dynamo/dynamo/pull/10919"""
    rows = serve(with_tier(tier, 10, 100), [line(fresh(10), tail=0)] * 20, True)
    assert rows["gpu_hit_tokens"].tolist() == [0] + [9 * BLOCK] * 19
    assert (np.diff(rows["finish_ps"]) >= COSTS.step_s * PS_PER_S).all()


def test_the_speed_of_the_simulator_does_not_change_its_answer():
    """https://github.com/sgl-project/sglang/issues/39042. Uncompiled kernels stand for a cold start."""
    folder = ROOT / "tests" / "fixtures" / "engine-runs"
    index, case = next(
        (n, c) for n, c in enumerate(read_cases(folder)) if c.concurrent and c.count("cpu_blocks")
    )
    program = (
        "import json, pathlib, sys; from experiments.conformance import read_cases, run_case;"
        "print(json.dumps(run_case(read_cases(pathlib.Path(sys.argv[1]))[int(sys.argv[2])])))"
    )
    uncompiled = subprocess.run(
        [sys.executable, "-c", program, folder, str(index)],
        cwd=ROOT,
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
        capture_output=True,
        check=True,
    )
    assert [tuple(row) for row in json.loads(uncompiled.stdout)] == run_case(case)


@pytest.mark.parametrize(
    ("options", "lost_blocks"), [({}, 0), ({"lookahead_tokens": 1}, 1), ({"drop_last_block": True}, 1)]
)
def test_the_tier_serves_under_speculation(options, lost_blocks):
    """https://github.com/vllm-project/vllm/issues/52735"""
    prompt, drafting = fresh(1875), {"draft_tokens": 3, "acceptance_length": 2.5} if options else {}
    lines = [line(ids, output=8) for ids in (prompt, *(fresh(1875) for _ in range(7)), prompt)]
    rows = serve(with_tier("eager", 8000, 20_000, options, **drafting), lines)
    assert rows[-1]["host_hit_tokens"] == 30_000 - lost_blocks * BLOCK


def test_a_tier_that_is_written_and_never_read_is_warned_of(tmp_path):
    """https://github.com/vllm-project/vllm/issues/52735"""
    trace = tmp_path / "unrelated.jsonl"
    trace.write_text("".join(json.dumps(line(fresh(64), tail=0, at_ms=n)) + "\n" for n in range(8)))
    with pytest.warns(kvsim.KvsimWarning) as caught:
        kvsim.run("minimax-m2.5-h100", trace=trace, block_size=BLOCK, concurrency=1)
    assert any("written and never read" in str(warning.message) for warning in caught)


def test_a_hole_in_a_store_makes_the_rest_of_the_prefix_useless():
    """https://github.com/kvcache-ai/Mooncake/issues/2127. The store evicts one block, the prompt's first."""
    prompt = fresh(20)
    lines = [line(prompt), line(fresh(20)), line(prompt)]
    assert serve(with_tier("store", 21, 40), lines)[-1]["host_hit_tokens"] == 20 * BLOCK
    holed = serve(with_tier("store", 21, 39), lines)[-1]
    assert (holed["host_hit_tokens"], holed["evicted_misses"]) == (0, 20 * BLOCK)
