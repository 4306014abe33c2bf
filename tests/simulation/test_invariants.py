"""What holds for any run of the vLLM kernels, jumps included."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.conformance import load_of
from kvsim.simulation.simulate import simulate
from kvsim_kernels.sim.state import PS_PER_S, Status
from tests.simulation.strategies import (
    ALL_ROUTERS,
    clusters,
    disaggregated,
    one_of,
    ranks,
    streams,
    with_disks,
    with_stores,
)
from tests.simulation.support import BLOCK, CAUSES, serve

TOPOLOGIES = {
    "cluster": lambda kind: clusters(kind, ALL_ROUTERS),
    "stores": lambda kind: with_stores(kind, ALL_ROUTERS),
    "disks": lambda kind: with_disks(kind, ALL_ROUTERS),
    "disaggregated": lambda kind: disaggregated(kind, ALL_ROUTERS),
}
KINDS = one_of("full", "window", "state")


def seen_before(lines):
    """For each line, its longest prefix in common with any other, in tokens."""
    return [
        BLOCK
        * max(len(set(line["hash_ids"]) & set(other["hash_ids"])) for other in lines if other is not line)
        for line in lines
    ]


def check_tokens(rows, shared_tokens):
    hits = rows["gpu_hit_tokens"] + rows["host_hit_tokens"]
    assert all((rows[name] >= 0).all() for name in ("gpu_hit_tokens", "host_hit_tokens", *CAUSES))
    assert (hits + sum(rows[cause] for cause in CAUSES) == rows["prompt_tokens"]).all()
    assert ((rows["disk_hit_tokens"] >= 0) & (rows["disk_hit_tokens"] <= rows["host_hit_tokens"])).all()
    assert (hits < rows["prompt_tokens"]).all()
    assert (hits <= shared_tokens).all()
    assert not rows["recomputed_tokens"][rows["preemptions"] == 0].any()


def check_times(rows, deployment):
    assert (rows["sent_ps"] < rows["admitted_ps"]).all()
    assert (rows["admitted_ps"] < rows["first_token_ps"]).all()
    prefill, decode = deployment.serving.costs, deployment.roles[-1].costs
    computed = rows["prompt_tokens"] - rows["gpu_hit_tokens"] - rows["host_hit_tokens"]
    once = rows["preemptions"] == 0  # a victim may hit more the second time
    waited_s = (rows["first_token_ps"] - rows["admitted_ps"]) / PS_PER_S
    assert (waited_s >= (prefill.step_s + prefill.prefill_token_s * computed) / prefill.stages)[once].all()
    steps = np.ceil((rows["output_tokens"] - 1) / (1 + deployment.draft_tokens))
    assert ((rows["finish_ps"] - rows["first_token_ps"]) / PS_PER_S >= steps * decode.step_s).all()
    # No rank can have prefilled faster than its tokens allow.
    for rank in np.unique(rows["rank"]):
        own = once & (rows["rank"] == rank)
        assert (
            prefill.prefill_token_s * computed[own].sum() / prefill.stages
            <= rows["finish_ps"].max() / PS_PER_S
        )


def check_pools(outcome, deployment):
    for name in ("kv_usage", "host_usage", "store_usage", "disk_usage"):
        assert ((outcome.timeline[name] >= 0) & (outcome.timeline[name] <= 1)).all()
    assert 0 <= outcome.peak_kv_usage <= 1
    engines, pools = outcome.state.paged_schedulers.array, outcome.state.pools.array
    for pool in pools[[*engines["gpu_pool"], *engines["host_pool"]]]:
        assert pool["free"] == pool["capacity"], "blocks are still pinned"
    stores = outcome.state.stores.array
    assert (stores["used_bytes"] <= stores["capacity_bytes"]).all()
    read_bytes = outcome.host_read_bytes + outcome.store_read_bytes + outcome.disk_read_bytes
    assert read_bytes > 0 or not outcome.rows["host_hit_tokens"].any()
    assert (
        outcome.host_written_bytes + outcome.store_written_bytes + outcome.disk_written_bytes > 0
        or read_bytes == 0
    )
    assert outcome.disk_read_bytes > 0 or not outcome.rows["disk_hit_tokens"].any()
    assert outcome.transferred_bytes == 0 or deployment.decode


def adjusted(role, asynchronous, pool_share):
    pool_blocks = int(role.engine.pool_blocks * pool_share)
    return replace(role, engine=replace(role.engine, async_scheduling=asynchronous, pool_blocks=pool_blocks))


@pytest.mark.parametrize("topology", TOPOLOGIES)
@settings(max_examples=60)
@given(
    data=st.data(), kind=KINDS, lines=streams(), asynchronous=st.booleans(), pool_share=one_of(1, 0.3, 0.5)
)
def test_tokens_time_and_blocks_add_up(topology, data, kind, lines, asynchronous, pool_share):
    """Also on pools that are too small for some of the requests."""
    deployment = data.draw(TOPOLOGIES[topology](kind))
    roles = [adjusted(role, asynchronous, pool_share) for role in deployment.roles]
    deployment = replace(deployment, **dict(zip(("serving", "decode"), roles, strict=False)))
    outcome = simulate(deployment, load_of(lines, BLOCK, concurrent=True))
    rows = np.sort(outcome.rows, order="source")
    assert len(rows) == len(lines)
    assert (rows["status"] != Status.UNFINISHED).all()
    assert pool_share < 1 or asynchronous or (rows["status"] == Status.DONE).all()
    done = rows["status"] == Status.DONE
    check_tokens(rows[done], np.array(seen_before(lines))[done])
    check_times(rows[done], deployment)
    check_pools(outcome, deployment)


@settings(max_examples=60)
@given(deployment=ranks("full", tiers=(None,)) | clusters("full", tiers=(None,)), lines=streams())
def test_a_jump_takes_as_long_as_its_steps(deployment, lines):
    """With room for everything. A jump settles its blocks request by request, which only eviction can notice."""
    serving = replace(deployment.serving, engine=replace(deployment.serving.engine, pool_blocks=5000))
    deployment = replace(deployment, serving=serving)
    assert serve(deployment, lines, True).tolist() == serve(deployment, lines, True, jumps=False).tolist()
