"""Who shares a store, and how much a round of eviction frees."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.conformance import load_of
from kvsim.simulation.simulate import simulate
from kvsim.spec import Router, Tier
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


@settings(max_examples=40)
@given(data=st.data(), kind=one_of("full", "window", "state"), lines=streams())
def test_a_tier_that_adds_no_hit_changes_nothing(data, kind, lines):
    """One that holds nothing, below."""
    system = data.draw(with_stores(kind))
    (tier,) = system.tiers
    alone = serve(system, lines, True).tolist()
    assert (
        serve(replace(system, tiers=(tier, replace(tier, capacity_bytes=0))), lines, True).tolist() == alone
    )
