"""Each cause of a computed token, alone. Prompts end in one token that no other prompt has."""

from dataclasses import replace

from kvsim.spec import CacheGroup, Router
from tests.simulation.support import (
    BLOCK,
    BLOCK_BYTES,
    CAUSES,
    FULL,
    deployment,
    fresh,
    line,
    role,
    serve,
    with_tier,
)


def causes(row):
    return {cause: int(row[cause]) for cause in CAUSES if row[cause]}


def test_tokens_that_nobody_has_sent_are_new():
    prompt = fresh(10)
    first, second = serve(deployment(role(100)), [line(prompt), line(prompt + fresh(3))])
    assert causes(first) == {"new_misses": 10 * BLOCK + 1}
    assert causes(second) == {"new_misses": 3 * BLOCK + 1}


def test_a_prefix_that_other_prompts_pushed_out_is_evicted():
    prompt = fresh(10)
    lines = [line(prompt), line(fresh(19)), line(prompt)]
    assert causes(serve(deployment(role(20)), lines)[-1]) == {"evicted_misses": 10 * BLOCK, "new_misses": 1}
    assert causes(serve(with_tier("eager", 20, 100), lines)[-1]) == {"new_misses": 1}


def test_the_end_of_a_prefix_that_does_not_fill_a_block_is_lost_to_rounding():
    prompt, groups = fresh(11), (replace(FULL, span_tokens=4 * BLOCK),)
    _, row = serve(deployment(role(100, groups=groups)), [line(prompt), line(prompt + fresh(5))])
    assert causes(row) == {"rounding_misses": 3 * BLOCK, "new_misses": 5 * BLOCK + 1}


def test_a_fork_has_attention_but_no_state_until_one_is_left_there():
    shared, groups = fresh(10), (FULL, CacheGroup("state", BLOCK, BLOCK_BYTES))
    _, second, third = serve(
        deployment(role(200, groups=groups)), [line(shared + fresh(4)) for _ in range(3)]
    )
    assert causes(second) == {"checkpoint_misses": 10 * BLOCK, "new_misses": 4 * BLOCK + 1}
    assert causes(third) == {"new_misses": 4 * BLOCK + 1}


def test_a_checkpoint_inside_a_chunk_that_starts_within_a_dcp_block_is_kept():
    groups = (replace(FULL, span_tokens=8 * BLOCK), CacheGroup("state", BLOCK, BLOCK_BYTES))
    serving = role(200, {"mid_chunk_checkpoint": True}, groups=groups, chunk_tokens=10 * BLOCK)
    _, row = serve(deployment(serving), [line(fresh(19))] * 2)
    assert causes(row) == {"rounding_misses": 3 * BLOCK, "new_misses": 1}


def test_a_fork_has_attention_but_no_window():
    shared, groups = fresh(10), (FULL, CacheGroup("window", BLOCK, BLOCK_BYTES, window_tokens=2 * BLOCK))
    _, row = serve(deployment(role(200, groups=groups)), [line(shared + fresh(4)) for _ in range(2)])
    assert causes(row) == {"checkpoint_misses": 10 * BLOCK, "new_misses": 4 * BLOCK + 1}


def test_a_prefix_that_the_router_left_behind_is_on_another_rank():
    prompt, serving = fresh(10), role(100, workers=2, router=Router("round-robin"))
    _, row = serve(deployment(serving), [line(prompt), line(prompt)])
    assert causes(row) == {"other_rank_misses": 10 * BLOCK, "new_misses": 1}


def test_work_redone_after_a_preemption_is_no_miss():
    lines = [line(fresh(8), output=10 * BLOCK) for _ in range(2)]
    _, victim = serve(deployment(role(22)), lines, concurrent=True)
    assert victim["preemptions"] == 1
    assert victim["recomputed_tokens"] > 0
    assert causes(victim) == {"new_misses": 8 * BLOCK + 1}
