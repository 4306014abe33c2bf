"""What lies between a prompt's arrival at a prefill worker and the decoder's first token."""

from dataclasses import replace

import pytest

from kvsim.spec import Link, StepCosts
from tests.simulation.support import BLOCK, BLOCK_BYTES, deployment, fresh, line, role, serve

INSTANT = StepCosts(step_s=1e-9)
FAST_LINK = Link(1e18)


def first_tokens_s(prefill, decode, lines, link=FAST_LINK):
    rows = serve(deployment(prefill, decode=decode, transfer=link), lines, concurrent=True)
    return pytest.approx((rows["first_token_ps"] / 1e12).tolist(), abs=1e-6)


@pytest.mark.parametrize(("prefill_tp", "decode_tp", "time_s"), [(1, 1, 1), (1, 8, 8), (4, 8, 2), (8, 1, 1)])
def test_a_transfer_is_bound_by_the_busier_link(prefill_tp, decode_tp, time_s):
    prefill, decode = (role(100, costs=INSTANT, tp=tp) for tp in (prefill_tp, decode_tp))
    link = Link(10 * BLOCK_BYTES)  # a decode GPU's share takes a second
    assert first_tokens_s(prefill, decode, [line(fresh(10), tail=0)], link) == [time_s]


def test_the_prompt_queues_again_at_the_decoders_front_end():
    each = role(100, costs=replace(INSTANT, front_end_token_s=0.1 / BLOCK))
    lines = [line(fresh(10), tail=0) for _ in range(2)]
    assert first_tokens_s(replace(each, front_end_processes=2), each, lines) == [2, 3]


@pytest.mark.parametrize(("plans_ahead", "second_s"), [(True, 3), (False, 2)])
def test_a_prompt_misses_the_step_that_was_planned_before_it_came(plans_ahead, second_s):
    options = {"long_prefill_threshold": 64, "threshold_spares_lone_request": False}
    prefill = role(100, options, costs=StepCosts(step_s=1.0), plans_ahead=plans_ahead)
    lines = [line(fresh(16), tail=0), line(fresh(2), at_ms=500)]
    assert first_tokens_s(prefill, role(100, costs=INSTANT), lines) == [4, second_s]


def test_a_prompt_takes_the_next_step_if_there_was_nothing_to_plan():
    lines = [line(fresh(2)), line(fresh(2), at_ms=500)]
    assert first_tokens_s(role(100, costs=StepCosts(step_s=1.0)), role(100, costs=INSTANT), lines) == [1, 2]
