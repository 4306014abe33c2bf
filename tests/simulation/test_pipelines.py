"""Pipeline parallelism: its times against a pipeline run stage by stage, and its memory."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

import kvsim
from kvsim.deploy.deploy import deploy
from kvsim.engines import ENGINES
from kvsim.scenario.resolve import resolve
from kvsim.spec import StepCosts
from tests.reference.pipeline import run_pipeline
from tests.reference.request import Request
from tests.simulation.support import BLOCK, deployment, fresh, line, role, serve

# About a 70B model on four H100s: 16 ms for a decode step, and 0.4 s for a chunk of 8,192 tokens.
COSTS = StepCosts(
    step_s=4e-3,
    weights_s=(0.0, 12e-3),
    prefill_token_s=5e-5,
    prefill_pair_s=1e-9,
    decode_request_s=5e-5,
    decode_context_s=3e-8,
)
# Prompt tokens, output tokens, and the share of the time that the stages would spend on prefill.
LOADS = {
    "light chat": (1500, 200, 0.1),
    "busy chat": (1500, 200, 0.35),
    "agents": (6000, 300, 0.35),
    "documents": (40_000, 100, 0.4),
    "prefill worker": (12_000, 1, 0.7),
}


def both(stages, shapes, micro_batch_tokens=0):
    """For the core and the reference, each request's TTFT and latency. A shape is (blocks, output, ms)."""
    costs = replace(COSTS, stages=stages, micro_batch_tokens=micro_batch_tokens)
    serving = role(10**6, costs=costs, chunk_tokens=8192)
    lines = [line(fresh(blocks), 0, output, at_ms) for blocks, output, at_ms in shapes]
    rows = serve(deployment(serving), lines, concurrent=True)
    requests = [Request(blocks * BLOCK, output, [], BLOCK, at_ms * 10**9) for blocks, output, at_ms in shapes]
    run_pipeline(serving, requests)
    staged = [
        [getattr(each, key) - each.sent_ps for each in requests] for key in ("first_token_ps", "finish_ps")
    ]
    return np.array([rows[key] - rows["sent_ps"] for key in ("first_token_ps", "finish_ps")]), np.array(
        staged
    )


def errors(stages, load, micro_batch_tokens):
    """Of the mean TTFT and the mean latency."""
    prompt, output, busy = LOADS[load]
    gap_ms = 1e3 * (COSTS.prefill_token_s * prompt + COSTS.prefill_pair_s * prompt**2 / 2) / stages / busy
    draw, now_ms, shapes = random.Random(0), 0.0, []
    for _ in range(150):
        shapes.append((round(draw.uniform(0.2, 1.8) * prompt / BLOCK), output, round(now_ms)))
        now_ms += draw.expovariate(1 / gap_ms)
    ours, staged = both(stages, shapes, micro_batch_tokens)
    return ours.mean(axis=1) / staged.mean(axis=1) - 1


@pytest.mark.parametrize("stages", [2, 3, 8])
@pytest.mark.parametrize("blocks", [10, 512, 1024, 8192])
def test_a_lone_request_takes_what_it_takes_stage_by_stage(stages, blocks):
    ours, staged = both(stages, [(blocks, 20, 0)])
    assert ours == pytest.approx(staged, rel=1e-6)


@pytest.mark.parametrize("stages", [2, 4, 8])
def test_one_step_in_flight_stays_near_the_stages(stages):
    found = abs(np.array([errors(stages, load, tokens) for load in LOADS for tokens in (0, 4096)]))
    assert found.mean() < 0.04 + 0.03 * math.log2(stages)
    assert found.max() < 0.3


def deployed(model, engine="vllm", **serving):
    return deploy(resolve({"model": model, "gpu": "b300", "engine": engine, "serving": serving}))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_stages_split_latent_kv_which_tp_copies(engine):
    pool = {"kv_pool": "30GiB", "block_size": 64}
    flat, staged = (
        deployed("deepseek-r1", engine, tp=8, **pool),
        deployed("deepseek-r1", engine, tp=4, pp=2, **pool),
    )
    assert staged.deployment.gpus == flat.deployment.gpus == 8
    assert staged.roles[0].kv_bytes == pytest.approx(flat.roles[0].kv_bytes, rel=1e-3)
    assert staged.roles[0].gpu_tokens / flat.roles[0].gpu_tokens == pytest.approx(61 / 31, rel=1e-3)
    assert staged.deployment.serving.groups[0].store_bytes == flat.deployment.serving.groups[0].store_bytes


def test_odd_layers_go_where_each_engine_puts_them():
    assert ENGINES["vllm"].stage_layers(61, 4) == [15, 15, 16, 15]
    assert ENGINES["vllm"].stage_layers(63, 4) == [16, 16, 16, 15]
    assert ENGINES["sglang"].stage_layers(61, 4) == [15, 15, 15, 16]


def test_a_pipeline_prefills_long_prompts_faster_and_decodes_no_faster():
    def metrics(pp):
        workload = {"trace": "fixed", "fixed": {"input_tokens": 100_000, "output_tokens": 20, "requests": 2}}
        scenario = {"model": "llama-3.1-8b", "gpu": "h100", "serving": {"pp": pp}, "workload": workload}
        return kvsim.run(scenario, concurrency=1).metrics

    flat, staged = metrics(1), metrics(2)
    assert 0.5 < staged["mean_ttft_s"] / flat["mean_ttft_s"] < 0.7
    assert 1 < staged["mean_itl_s"] / flat["mean_itl_s"] < 1.05


@pytest.mark.parametrize("dp", [1, 2])
def test_jumps_through_a_pipeline_equal_single_steps(dp):
    serving = role(10**5, dp=dp, costs=replace(COSTS, stages=3, micro_batch_tokens=256), chunk_tokens=1024)
    draw = random.Random(1)
    lines = [line(fresh(draw.randint(1, 200)), 3, draw.randint(1, 300), 90 * at) for at in range(40)]
    jumped, stepped = (serve(deployment(serving), lines, True, jumps=each) for each in (True, False))
    assert jumped.tolist() == stepped.tolist()
