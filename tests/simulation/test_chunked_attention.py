"""Layers that see only their own chunk, as vLLM keeps them."""

from dataclasses import replace

import pytest

from kvsim.deploy.deploy import deploy
from kvsim.scenario.resolve import resolve
from tests.simulation.support import BLOCK, FULL, deployment, fresh, line, role, serve

CHUNKED = replace(FULL, kind="window", window_tokens=8 * BLOCK, chunked=True)


def hit_blocks(group, pool_blocks):
    """Of a prompt that shares 21 blocks with the one of 60 before it."""
    first = fresh(60)
    serving = role(pool_blocks, {"retention_interval": None}, groups=(FULL, group), chunk_tokens=4 * BLOCK)
    return serve(deployment(serving), [line(first), line(first[:21] + fresh(2))])["gpu_hit_tokens"][1] / BLOCK


@pytest.mark.parametrize(("pool_blocks", "chunked", "sliding"), [(200, 21, 21), (80, 16, 0)])
def test_a_hit_that_lost_its_chunk_ends_at_that_chunks_start(pool_blocks, chunked, sliding):
    assert hit_blocks(CHUNKED, pool_blocks) == chunked
    assert hit_blocks(replace(CHUNKED, chunked=False), pool_blocks) == sliding


def test_llama_4_has_three_chunked_groups_that_keep_every_block():
    serving = deploy(
        resolve({"model": "llama-4-scout", "gpu": "h200", "serving": {"tp": 4}})
    ).deployment.serving
    assert [group.chunked for group in serving.groups] == [False, True, True, True]
    assert serving.engine.retention_interval is None


@pytest.mark.parametrize("pool_blocks", [2000, 150])
def test_jumps_across_chunks_equal_single_steps(pool_blocks):
    serving = role(pool_blocks, {"retention_interval": None}, groups=(FULL, CHUNKED, CHUNKED))
    lines = [line(fresh(3 + at), at + 1, 400, 700 * at) for at in range(8)]
    jumped, stepped = (serve(deployment(serving), lines, True, jumps=each) for each in (True, False))
    assert jumped.tolist() == stepped.tolist()
