"""Admission by whole requests, hits inside a block and the exclusive host pool: the rules of TensorRT-LLM."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from experiments.conformance import load_of
from kvsim.simulation.simulate import simulate
from kvsim.spec import HostTier
from kvsim_kernels.sim.state import Status
from tests.reference import run_reference
from tests.simulation.strategies import MAX_TOKENS, clusters, disaggregated, one_of, ranks, streams
from tests.simulation.support import (
    BLOCK,
    BLOCK_BYTES,
    COSTS,
    FULL,
    LINK,
    deployment,
    fresh,
    line,
    role,
    serve,
    with_tier,
)
from tests.simulation.test_against_reference import FIELDS
from tests.simulation.test_invariants import check_pools, check_tokens, seen_before


@st.composite
def with_rules(draw, deployments):
    drawn = draw(deployments)
    policy, host_share = draw(one_of("promise", "promise", "preempt", "static")), draw(one_of(2, 0, 0.3, 1))
    whole, output, partial = draw(st.booleans()), draw(one_of(0, 0, 100)), draw(one_of(True, True, False))
    wait_steps = 0 if drawn.decode else draw(one_of(0, 0, 7))

    def changed(role):
        engine, has_states = role.engine, any(group.kind == "state" for group in role.groups)
        engine = replace(
            engine,
            long_prefill_threshold=0,
            async_scheduling=False,
            keeps_aligned_end=False,
            retires_old_states=False,
            mid_chunk_checkpoint=False,
            host_continues_attention_hit=False,
            checkpoints_before_drop=True,
            drop_last_block=False,
            lookahead_tokens=0,
            whole_prompts=whole,
            reserves_output=policy != "preempt",
            reserved_output_tokens=output,
            admits_when_idle=policy == "static",
            batch_wait_steps=wait_steps,
            batch_wait_tokens=400,
            caches_after_prefill=True,
            defers_shared_prefix=policy != "static",
            partial_hits=partial and not has_states and not engine.replay_tokens,
            loads_take_slots=True,
            rank_policy="least-loaded",
        )
        host = HostTier("write_back", LINK, int(engine.pool_blocks * host_share)) if host_share else None
        chunk = MAX_TOKENS if whole else role.chunk_tokens
        return replace(role, engine=engine, host=host, chunk_tokens=chunk, prefill_interval=0)

    return replace(drawn, serving=changed(drawn.serving), decode=drawn.decode and changed(drawn.decode))


DEPLOYMENTS = {
    "attention": with_rules(ranks("full")),
    "windows": with_rules(ranks("window")),
    "states": with_rules(ranks("state")),
    "cluster": with_rules(clusters("full")),
    "disaggregated": with_rules(disaggregated("full")),
}


@pytest.mark.parametrize("name", DEPLOYMENTS)
@settings(max_examples=25)
@given(data=st.data(), lines=streams())
def test_single_steps_equal_the_reference(name, data, lines):
    deployed = data.draw(DEPLOYMENTS[name])
    reference = run_reference(deployed, lines, BLOCK, True)

    rows = serve(deployed, lines, True, jumps=False)
    assume(all(request.finish_ps for request in reference) and (rows["status"] == Status.DONE).all())
    assert rows[FIELDS].tolist() == [
        (*r.hits, r.first_token_ps, r.finish_ps, r.preemptions) for r in reference
    ]


@pytest.mark.parametrize("name", DEPLOYMENTS)
@settings(max_examples=25)
@given(data=st.data(), lines=streams())
def test_tokens_and_blocks_add_up_and_a_promise_is_kept(name, data, lines):
    deployed = data.draw(DEPLOYMENTS[name])
    outcome = simulate(deployed, load_of(lines, BLOCK, concurrent=True))
    rows = np.sort(outcome.rows, order="source")
    done = rows["status"] == Status.DONE
    assert done.all() or (name == "windows" and deployed.serving.engine.whole_prompts)
    check_tokens(rows[done], np.array(seen_before(lines))[done])
    check_pools(outcome, deployed)
    assert not (deployed.serving.engine.reserves_output and done.all() and rows["preemptions"].any())


@settings(max_examples=50)
@given(deployed=DEPLOYMENTS["attention"] | DEPLOYMENTS["cluster"], lines=streams())
def test_jumps_equal_single_steps_on_a_tight_pool(deployed, lines):
    assert serve(deployed, lines, True).tolist() == serve(deployed, lines, True, jumps=False).tolist()


def test_a_jump_ends_where_it_pushes_a_waiting_requests_hit_to_the_host():
    history = fresh(4)
    lines = [line(history), line(fresh(1), output=7 * BLOCK + 4, at_ms=100), line(history, at_ms=200)]
    deployed = with_tier("write_back", 12, 99, {"reserves_output": True})
    rows = serve(deployed, lines, True)
    assert rows["host_hit_tokens"][2] > 0
    assert rows.tolist() == serve(deployed, lines, True, jumps=False).tolist()


def long_replies():
    """Each grows from 2 blocks to 8, and the pool has 12."""
    return [line(fresh(1), output=6 * BLOCK) for _ in range(2)]


def test_a_promise_makes_a_request_wait_where_it_would_be_preempted():
    greedy = serve(deployment(role(12)), long_replies(), True)
    assert greedy["preemptions"].sum() > 0
    promised = serve(deployment(role(12, {"reserves_output": True})), long_replies(), True)
    assert not promised["preemptions"].any()
    assert promised["admitted_ps"][1] == promised["finish_ps"][0]


@pytest.mark.parametrize(("reserved", "overlap"), [(0, True), (7 * BLOCK, False), (10**6, False)])
def test_the_promise_is_for_the_output_limit_that_clients_send(reserved, overlap):
    options = {"reserves_output": True, "reserved_output_tokens": reserved}
    rows = serve(deployment(role(16, options)), long_replies(), True)
    assert (rows["status"] == Status.DONE).all()
    assert (rows["admitted_ps"][1] < rows["finish_ps"][0]) == overlap


def test_a_static_batch_admits_nobody_until_it_has_ended():
    lines = [line(fresh(1), output=50), line(fresh(1), output=2), line(fresh(1), at_ms=100)]
    rows = serve(deployment(role(99, {"admits_when_idle": True})), lines, True)
    assert rows["admitted_ps"].tolist() == [rows["admitted_ps"][0]] * 2 + [rows["finish_ps"][0]]


@pytest.mark.parametrize(("blocks", "steps"), [(1, 20), (8, 0)])
def test_a_short_prompt_is_held_back_beside_decodes_until_its_time_is_up(blocks, steps):
    lines = [line(fresh(1), output=90), line(fresh(blocks), at_ms=100)]
    options = {"batch_wait_steps": 20, "batch_wait_tokens": 8 * BLOCK}
    held, plain = (serve(deployment(role(99, each)), lines, True)["admitted_ps"] for each in (options, {}))
    assert (held - plain).tolist() == [0, round(steps * (COSTS.step_s + COSTS.decode_request_s) * 10**12)]


def test_a_whole_prompt_waits_for_a_step_with_room_and_a_longer_one_is_rejected():
    lines = [line(fresh(20)), line(fresh(20)), line(fresh(1)), line(fresh(32))]
    rows = serve(deployment(role(200, {"whole_prompts": True})), lines, True)
    assert rows["admitted_ps"][1] == rows["admitted_ps"][2] == rows["first_token_ps"][0]
    assert rows["status"].tolist() == [Status.DONE] * 3 + [Status.OVER_POOL]


@pytest.mark.parametrize("defers", [True, False])
def test_blocks_that_are_being_computed_are_waited_for_or_computed_again(defers):
    shared, options = fresh(4), {"caches_after_prefill": True, "defers_shared_prefix": defers}
    rows = serve(deployment(role(99, options)), [line(shared), line(shared), line(fresh(1))], True)
    first, second, passer = rows
    assert second["gpu_hit_tokens"] == 4 * BLOCK * defers
    assert second["admitted_ps"] == first["first_token_ps" if defers else "admitted_ps"]
    assert passer["admitted_ps"] == first["admitted_ps"]


def test_a_partial_hit_ends_on_the_last_common_token_while_its_block_is_there():
    history, wide = fresh(7), (replace(FULL, span_tokens=4 * BLOCK),)
    lines = [line(history), line(history + fresh(2)), line(fresh(36)), line(history)]
    rows = serve(deployment(role(10, {"partial_hits": True}, groups=wide)), lines)
    assert rows["gpu_hit_tokens"].tolist() == [0, 7 * BLOCK, 0, 0]
    assert serve(deployment(role(10, groups=wide)), lines)["gpu_hit_tokens"][1] == 4 * BLOCK


def test_a_partial_hit_is_of_the_ranks_own_blocks():
    history, wide = fresh(3), (replace(FULL, span_tokens=4 * BLOCK),)
    serving = role(10, {"partial_hits": True}, workers=2, groups=wide)
    serving = replace(serving, router=replace(serving.router, policy="round-robin"))
    assert serve(deployment(serving), [line(history)] * 3)["gpu_hit_tokens"].tolist() == [0, 0, 3 * BLOCK]


def test_an_exclusive_host_pool_adds_its_size_to_the_gpus():
    """Three conversations of 8 blocks take turns on a GPU pool of 9, one of which is for a prompt's tail."""
    lines = [line(history) for history in [fresh(8) for _ in range(3)] * 2]
    enough, short = (serve(with_tier("write_back", 9, blocks), lines)[3:] for blocks in (16, 15))
    assert enough["host_hit_tokens"].tolist() == [8 * BLOCK] * 3
    assert short["host_hit_tokens"].tolist() == [7 * BLOCK] * 3


def test_a_step_waits_for_the_longer_of_its_moves_up_and_down():
    history = fresh(8)
    lines = [line(history), line(fresh(8)), line(history)]
    moved, kept = (serve(with_tier("write_back", blocks, 99), lines)[2] for blocks in (9, 99))
    extra_ps = (moved["finish_ps"] - moved["sent_ps"]) - (kept["finish_ps"] - kept["sent_ps"])
    assert extra_ps == round((LINK.latency_s + 8 * BLOCK_BYTES / LINK.bytes_per_s) * 10**12)
