"""Under every policy and at every level, the kernels equal the reference model, and jumps equal single steps."""

from dataclasses import replace
from functools import partial

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kvsim.config.policies import BUILT_IN, parse_eviction
from kvsim.spec import Eviction, Parallelism
from tests.reference import run_reference, segment_ends
from tests.reference.request import Request
from tests.reference.sglang.cluster import Cluster
from tests.sglang import scenes
from tests.sglang import test_sglang_reference as radix
from tests.simulation.strategies import (
    clusters,
    disaggregated,
    one_of,
    ranks,
    streams,
    with_disks,
    with_stores,
)
from tests.simulation.support import BLOCK, serve
from tests.simulation.test_against_reference import FIELDS
from tests.simulation.test_capacity import with_rules


def blend(now_s, created_s, hits, start_token, end_token, hint):
    return hits + 4 * hint - now_s - 0.5 * created_s


POLICIES = {name: name for name in BUILT_IN} | {"function": parse_eviction(blend)}
TTLS = ((0.0, False), (0.0, False), (0.3, False), (0.3, True), (2.0, True))
DEPLOYMENTS = {
    "attention": ranks("full"),
    "windows": ranks("window"),
    "states": ranks("state"),
    "cluster": clusters("full"),
    "disaggregated": disaggregated("full"),
    "exclusive": with_rules(ranks("full", tiers=(None,))),
    "stores": with_stores("full"),
    "stores-windows": with_stores("window"),
    "two-tiers": with_stores("full", levels=2),
    "disks": with_disks("full"),
    "disks-windows": with_disks("window"),
}


pytestmark = pytest.mark.usefixtures("without_block_numbers")


def governed(deployment, choose, policies, ttls=TTLS, in_stores=None):
    """`choose` picks one of its arguments. Each level gets a rule of its own, and now and then plain LRU."""

    def eviction(policies):
        return choose(*[Eviction(choose(*policies), *choose(*ttls))] * 4, Eviction())

    def role_of(role):
        if role.host and role.host.policy == "lazy":
            role = replace(role, engine=replace(role.engine, lazy_scans_from_front=True))
        host = role.host and replace(role.host, eviction=eviction(policies))
        return replace(role, eviction=eviction(policies), host=host)

    serving, *decode = map(role_of, deployment.roles)
    tiers = [
        replace(tier, eviction=eviction(in_stores or policies), store_threshold=choose(1, 1, 1, 2))
        for tier in deployment.tiers
    ]
    return replace(deployment, serving=serving, decode=decode[0] if decode else None, tiers=tuple(tiers))


def drawn(data, *values):
    return data.draw(one_of(*values))


def paged(data, name, policies, ttls=TTLS):
    deployment = data.draw(DEPLOYMENTS[name])
    if deployment.tiers and drawn(data, False, True):
        engine = replace(deployment.serving.engine, store_continues_hit=True, store_renews_at_finish=True)
        deployment = replace(deployment, serving=replace(deployment.serving, engine=engine))
    return governed(deployment, partial(drawn, data), policies, ttls)


def assert_equal_to_the_reference(deployment, lines, concurrent):
    reference = run_reference(deployment, lines, BLOCK, concurrent)
    assume(all(request.finish_ps for request in reference))
    rows = serve(deployment, lines, concurrent, jumps=False)
    assert rows[FIELDS].tolist() == [
        (*r.hits, r.first_token_ps, r.finish_ps, r.preemptions) for r in reference
    ]


@pytest.mark.parametrize("name", DEPLOYMENTS)
@settings(max_examples=20)
@given(data=st.data(), lines=streams(), concurrent=one_of(True, True, False))
def test_mixed_policies_equal_the_reference(name, data, lines, concurrent):
    assert_equal_to_the_reference(paged(data, name, POLICIES.values()), lines, concurrent)


@pytest.mark.parametrize("policy", POLICIES)
@settings(max_examples=15)
@given(data=st.data(), name=one_of("attention", "stores", "disks"), lines=streams())
def test_each_policy_equals_the_reference(policy, data, name, lines):
    assert_equal_to_the_reference(paged(data, name, [POLICIES[policy]]), lines, True)


@pytest.mark.parametrize("name", ["attention", "states", "exclusive", "stores", "disks"])
@settings(max_examples=40)
@given(data=st.data(), lines=streams())
def test_jumps_equal_single_steps_on_a_tight_pool(name, data, lines):
    """With window layers, jumps can move single blocks under any policy, LRU included."""
    deployment = paged(data, name, POLICIES.values())
    serving = replace(deployment.serving, parallelism=Parallelism())
    if serving.eviction == Eviction():
        serving = replace(serving, eviction=Eviction("lfu"))
    deployment = replace(deployment, serving=serving)
    assert serve(deployment, lines, True).tolist() == serve(deployment, lines, True, jumps=False).tolist()


def tree_rows(setup, lines):
    requests = [
        Request(
            each["input_length"],
            each["output_length"],
            each["hash_ids"],
            scenes.BLOCK,
            each["timestamp"] * 10**9,
        )
        for each in lines
    ]
    for request, ends in zip(requests, segment_ends(lines, scenes.BLOCK), strict=True):
        request.segment_ends = ends
    Cluster(setup).run(requests)
    return [(*each.hits, each.first_token_ps, each.finish_ps, each.preemptions) for each in requests]


def choice_of(draw):
    return lambda *values: draw.choice(values)


@settings(max_examples=40)
@given(st.randoms(use_true_random=True))
def test_trees_equal_the_reference(draw):
    policies, lines = ["lru", "lfu", "slru", "fifo", "priority"], radix.stream(draw)
    setup = governed(radix.random_deployment(draw), choice_of(draw), policies, TTLS[:1], POLICIES.values())
    assert scenes.outcome(setup, lines, concurrent=True).rows[FIELDS].tolist() == tree_rows(setup, lines)


@settings(max_examples=40)
@given(st.randoms(use_true_random=True))
def test_trees_that_look_ahead_equal_the_reference(draw):
    """On one rank with full attention, where no leaf's future changes without a request passing through it."""
    role, lines = radix.random_role(draw), radix.stream(draw)
    engine = replace(role.engine, encoder_replay=False)
    role = replace(role, groups=role.groups[:1], parallelism=Parallelism(), engine=engine)
    policies = ["optimal", "lru", "lfu", POLICIES["function"]]
    setup = governed(scenes.deployment(role), choice_of(draw), policies)
    assert scenes.outcome(setup, lines, concurrent=True).rows[FIELDS].tolist() == tree_rows(setup, lines)


@settings(max_examples=80)
@given(st.randoms(use_true_random=True))
def test_jumps_equal_single_steps_in_trees(draw):
    policies, lines = [each for each in POLICIES.values() if each != "arc"], radix.stream(draw)
    setup = governed(radix.random_cluster(draw), choice_of(draw), policies, in_stores=POLICIES.values())
    jumped, stepped = (scenes.outcome(setup, lines, concurrent=True, jumps=jumps) for jumps in (True, False))
    assert jumped.rows.tolist() == stepped.rows.tolist()
    assert (jumped.rows["finish_ps"] > 0).all()
    radix.assert_at_rest(jumped.state)
