"""Who shares a store, how much a round of eviction frees, and which of a chain of tiers serves a hit."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.conformance import load_of
from kvsim.simulation.simulate import simulate
from kvsim.spec import Link, Router, Tier
from kvsim_kernels.sim.state import PS_PER_S
from tests.simulation.strategies import one_of, streams, with_stores
from tests.simulation.support import BLOCK, BLOCK_BYTES, LINK, deployment, fresh, line, role, serve, with_tier


def test_the_workers_of_one_node_share_its_store():
    store = Tier("node", 100 * BLOCK_BYTES, LINK, workers_per_node=2)
    system = deployment(role(100, workers=4, uses_store=True, router=Router("round-robin")), tiers=(store,))
    assert serve(system, [line(fresh(8))] * 4)["host_hit_tokens"].tolist() == [0, 8 * BLOCK, 0, 8 * BLOCK]


@pytest.mark.parametrize(("ratio", "left_blocks"), [(0.25, 60), (0.5, 40), (0.875, 10)])
def test_the_eviction_ratio_is_a_share_of_what_the_store_holds(ratio, left_blocks):
    system = with_tier("store", 100, 100)
    system = replace(system, tiers=(replace(system.tiers[0], high_watermark=0.8, eviction_ratio=ratio),))
    outcome = simulate(system, load_of([line(fresh(1)) for _ in range(81)], BLOCK, concurrent=False))
    assert outcome.state.stores.array["used_bytes"][1] == left_blocks * BLOCK_BYTES


def test_a_hit_takes_the_time_of_the_nearest_tier_that_has_it():
    near = Tier("rank", 8 * BLOCK_BYTES, Link(8 * BLOCK_BYTES, 0.0))
    far = Tier("cluster", 100 * BLOCK_BYTES, Link(2 * BLOCK_BYTES, 0.5))
    system = deployment(
        role(100, workers=2, uses_store=True, router=Router("round-robin")), tiers=(near, far)
    )
    first, second = line(fresh(8)), line(fresh(8))
    rows = serve(system, [first, first])
    assert rows["host_hit_tokens"].tolist() == [0, 8 * BLOCK]
    assert (rows["first_token_ps"] - rows["admitted_ps"])[1] / PS_PER_S == pytest.approx(4.5101)

    system = deployment(role(9, uses_store=True), tiers=(replace(near, capacity_bytes=16 * BLOCK_BYTES), far))
    rows = serve(system, [first, second, first])
    assert rows["host_hit_tokens"].tolist() == [0, 0, 8 * BLOCK]
    assert (rows["first_token_ps"] - rows["admitted_ps"])[2] / PS_PER_S == pytest.approx(1.0101)


@settings(max_examples=40)
@given(data=st.data(), kind=one_of("full", "window", "state"), lines=streams())
def test_a_tier_that_adds_no_hit_changes_nothing(data, kind, lines):
    """One that holds nothing, above; or a slower copy, below."""
    system = data.draw(with_stores(kind))
    (tier,) = system.tiers
    alone = serve(system, lines, True).tolist()
    for tiers in ((replace(tier, capacity_bytes=0), tier), (tier, replace(tier, link=Link(10.0, 1.0)))):
        assert serve(replace(system, tiers=tiers), lines, True).tolist() == alone
