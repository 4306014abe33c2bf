"""The kernels give the reference model's answer for every request: hits, times and preemptions."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.reference import run_reference
from tests.simulation.strategies import clusters, disaggregated, ranks, streams, with_disks, with_stores
from tests.simulation.support import BLOCK, serve

FIELDS = ["gpu_hit_tokens", "host_hit_tokens", "first_token_ps", "finish_ps", "preemptions"]
DEPLOYMENTS = {
    "attention": ranks("full"),
    "windows": ranks("window"),
    "states": ranks("state"),
    "cluster": clusters("full"),
    "cluster-states": clusters("state"),
    "stores": with_stores("full"),
    "stores-windows": with_stores("window"),
    "stores-states": with_stores("state"),
    "two-tiers": with_stores("full", levels=2),
    "two-tiers-windows": with_stores("window", levels=2),
    "disks": with_disks("full"),
    "disks-windows": with_disks("window"),
    "disks-states": with_disks("state"),
    "disaggregated": disaggregated("full"),
    "disaggregated-windows": disaggregated("window"),
    "disaggregated-states": disaggregated("state"),
}


pytestmark = pytest.mark.usefixtures("without_block_numbers")


@pytest.mark.parametrize("name", DEPLOYMENTS)
@settings(max_examples=25)
@given(data=st.data(), lines=streams(), concurrent=st.sampled_from((True, True, False)))
def test_single_steps_equal_the_reference(name, data, lines, concurrent):
    deployment = data.draw(DEPLOYMENTS[name])
    reference = run_reference(deployment, lines, BLOCK, concurrent)
    assume(all(request.finish_ps for request in reference))  # the engine itself can deadlock on a tight pool
    rows = serve(deployment, lines, concurrent, jumps=False)
    assert rows[FIELDS].tolist() == [
        (*r.hits, r.first_token_ps, r.finish_ps, r.preemptions) for r in reference
    ]
