"""Each router's own rule, on cases small enough to work out."""

import random
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kvsim.spec import Parallelism, Router
from kvsim_kernels.sim.history import TARGET_CLASSES
from tests.reference.cluster import Cluster
from tests.reference.request import Request
from tests.simulation.strategies import clusters, disaggregated, one_of, streams
from tests.simulation.support import BLOCK, deployment, fresh, line, role, serve, with_tier


def reference_requests(system, lines, conversations):
    requests = [
        Request(
            each["input_length"],
            each["output_length"],
            each["hash_ids"],
            BLOCK,
            each["timestamp"] * 10**9,
            stream,
        )
        for each, stream in zip(lines, conversations, strict=True)
    ]
    Cluster(system).run(requests)
    return requests


def ranks_chosen(router, lines, pool_blocks=2000, conversations=None, **settings):
    system = deployment(role(pool_blocks, router=router, **{"workers": 4} | settings))
    return serve(system, lines, True, conversations)["rank"].tolist()


@pytest.mark.parametrize(("start", "ranks"), [("end", [0, 0]), ("send", [0, 1])])
def test_a_slow_reply_uses_up_only_an_affinity_that_counts_from_the_send(start, ranks):
    history = fresh(8)
    turns = [line(history, output=300), line(history + fresh(2), at_ms=4000)]  # the reply takes 3 s
    assert (
        ranks_chosen(Router("round-robin", affinity_s=2.0, affinity_from=start), turns, conversations=[0, 0])
        == ranks
    )


def test_each_send_renews_an_affinity():
    history = fresh(12)
    turns = [line(history[: 8 + turn], at_ms=1500 * turn) for turn in range(4)]
    assert (
        ranks_chosen(
            Router("round-robin", affinity_s=2.0, affinity_from="send"), turns, conversations=[0] * 4
        )
        == [0] * 4
    )


@settings(max_examples=25)
@given(data=st.data(), lines=streams(), start=one_of("end", "send"), affinity_s=one_of(0.1, 0.5))
def test_affinity_equals_the_reference(data, lines, start, affinity_s):
    system = data.draw(clusters("full") | disaggregated("full"))
    router = replace(system.serving.router, affinity_s=affinity_s, affinity_from=start)
    system = replace(system, serving=replace(system.serving, router=router))
    conversations = [at % 3 for at in range(len(lines))]
    reference = reference_requests(system, lines, conversations)
    assume(all(request.finish_ps for request in reference))
    rows = serve(system, lines, True, conversations, jumps=False)
    assert rows["finish_ps"].tolist() == [request.finish_ps for request in reference]


@pytest.mark.parametrize(
    ("dp", "dp_aware", "host_credit"), [(1, True, 0.75), (2, False, 1.0), (2, True, 1.5)]
)
def test_kv_cost_on_a_large_fleet_equals_the_reference_that_asks_every_rank(dp, dp_aware, host_credit):
    draw, system_prompts = random.Random(0), [fresh(2), fresh(3)]
    histories = [draw.choice(system_prompts) + fresh(draw.randint(0, 2)) for _ in range(40)]
    lines = []
    for at in range(160):
        history = draw.choice(histories)
        history += fresh(draw.randint(0, 1))
        lines.append(line(list(history), draw.randint(1, BLOCK - 1), draw.randint(1, 60), at_ms=5 * at))
    one_rank = with_tier("eager", 16, 64)
    serving = replace(
        one_rank.serving,
        parallelism=Parallelism(70 // dp, dp),
        router=Router("kv-cost", dp_aware=dp_aware, host_credit=host_credit),
    )
    system = replace(one_rank, serving=serving)
    reference = reference_requests(system, lines, range(len(lines)))
    rows = serve(system, lines, True)
    assert rows["rank"].max() >= TARGET_CLASSES
    assert rows["finish_ps"].tolist() == [request.finish_ps for request in reference]


def test_cache_aware_puts_unrelated_conversations_on_the_first_idle_rank():
    lines = [line(fresh(8), at_ms=1000 * at) for at in range(13)]
    assert ranks_chosen(Router("cache-aware"), lines) == [0] * 13
    assert ranks_chosen(Router("cache-aware"), [line(fresh(8)) for _ in range(4)]) == [0, 1, 2, 3]


def test_kv_cost_keeps_concurrent_requests_on_their_shared_prefix():
    document = fresh(100)
    lines = [line(document + fresh(1), output=1000, at_ms=1000 * at) for at in range(4)]
    assert len(set(ranks_chosen(Router("kv-cost"), lines))) == 1


@pytest.mark.parametrize(("host_credit", "returns"), [(0.75, True), (0.0, False)])
def test_kv_cost_gives_a_prefix_in_dram_the_host_credit(host_credit, returns):
    """Ties alternate between the two ranks, so the third request pushes the first out of its GPU."""
    first = fresh(30)
    prompts = [first, fresh(30), fresh(38), first]
    system = with_tier("eager", 40, 400)
    router = Router("kv-cost", host_credit=host_credit, overlap_credit=0.0)
    system = replace(
        system, serving=replace(system.serving, parallelism=Parallelism(workers=2), router=router)
    )
    rows = serve(system, [line(prompt, at_ms=1000 * at) for at, prompt in enumerate(prompts)], True)
    assert (rows["rank"][3] == rows["rank"][0]) == returns


@pytest.mark.parametrize(("policy", "last_rank"), [("least-loaded", 1), ("vllm-internal", 0)])
def test_vllms_balancer_avoids_a_queue_behind_a_full_pool(policy, last_rank):
    """Rank 1 has one request running and one waiting for blocks, and rank 0 has two running."""
    sizes = [80, 2, 80, 2, 2]
    lines = [line(fresh(blocks), output=100, at_ms=200 * at) for at, blocks in enumerate(sizes)]
    assert ranks_chosen(Router(policy), lines, 100, workers=2) == [1, 0, 1, 0, last_rank]


def test_a_router_that_is_not_dp_aware_leaves_the_rank_to_the_engine():
    history = fresh(12)
    turns = [line(history[: 8 + turn], at_ms=1000 * turn) for turn in range(4)]
    layout = {"workers": 2, "dp": 2}
    assert ranks_chosen(Router("cache-aware"), turns, **layout) == [0, 0, 0, 0]
    assert ranks_chosen(Router("cache-aware", dp_aware=False), turns, **layout) == [1, 0, 1, 0]
