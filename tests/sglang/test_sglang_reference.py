"""The kernels against the reference model, and their invariants, on random streams and settings."""

import math
from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kvsim.spec import Disk, Link, Node, Router, Tier
from kvsim_kernels.sim.radix.state import KINDS, STATE
from kvsim_kernels.sim.state import Status
from tests.reference import segment_ends
from tests.reference.request import Request
from tests.reference.sglang.cluster import Cluster
from tests.sglang.scenes import BLOCK, COSTS, deployment, line, outcome, role

LONGEST = 1600
LINK = Link(1e5, 1e-4)


def stream(draw):
    """Prompts that mostly extend a recent one, and otherwise branch off it."""
    lines, now_ms, next_id = [], 0, 0
    gap_ms = draw.choice([0, 20, 200, 5000])
    for _ in range(draw.randint(2, 40)):
        ids = list(draw.choice(lines[-8:])["hash_ids"]) if lines and draw.random() < 0.85 else []
        if draw.random() < 0.3 or len(ids) > 14:
            del ids[draw.randint(0, min(len(ids), 14)) :]
        fresh = draw.randint(0 if ids else 1, 4)
        ids += range(next_id, next_id + fresh)
        next_id += fresh
        now_ms += draw.randint(0, gap_ms)
        tokens, output = len(ids) * BLOCK + draw.choice([0, 1, 37]), draw.choice([1, 2, 9, 70, 400])
        lines.append({"timestamp": now_ms, "input_length": tokens, "output_length": output, "hash_ids": ids})
    return lines


def random_role(draw):
    page = draw.choice([16, 32, 64, 128])

    def pages(least, most):
        return -(-draw.randint(least, most) // page)

    window = draw.choice([0, 0, 40, 128, 200])
    has_state = draw.random() < 0.25
    least_window = 3 * window + 4 * page + 128 + 256 * has_state
    return role(
        pages=pages(LONGEST, 3 * LONGEST),
        page=page,
        host=draw.choice([0, pages(200, LONGEST), pages(LONGEST, 5 * LONGEST)]),
        window=window and (window, pages(least_window, 2 * LONGEST), pages(100, LONGEST)),
        states=has_state and (draw.randint(4, 14), draw.randint(1, 10)),
        policy=draw.choice(["write_through", "write_through_selective", "write_back", "write_back"]),
        link=LINK.bytes_per_s,
        node=draw.choice([Node(), Node(2, 1e5)]),
        fetch_timeout_s=draw.choice([math.inf, 0.0, 0.01, 0.2]),
        fetch_timeout_token_s=draw.choice([0.0, 1e-5]),
        fetch_retries=draw.choice([0, 8]),
        encoder_replay=0 < window < 100 and draw.random() < 0.3,
        workers=draw.choice([1, 1, 2]),
        max_running=draw.choice([1, 3, 64]),
        chunk_tokens=draw.choice([256, 384, 2048]),
        dp=draw.choice([1, 1, 2, 3]),
        prefill_interval=draw.choice([0, 0, 5]),
        prefix_caching=draw.random() < 0.95,
        queue=draw.choice(["fcfs", "fcfs", "lpm", "shortest-prefill-first"]),
        lookahead_tokens=int(not has_state and draw.random() < 0.2),
        delayer_low_watermark=draw.choice([0.0, 0.4]),
        request_states=draw.choice([2, 3]),
        **{name: draw.random() < 0.25 for name in ("decoder_replay", "prefill_delayer")},
        **{
            name: draw.random() < 0.7
            for name in (
                "spare_page",
                "decode_spare_page",
                "write_back_reclaims_copies",
                "frees_window_in_prefill",
                "keeps_window_at_forks",
                "keeps_state_every_chunk",
                "refreshes_waiting",
            )
        },
    )


def random_tier(draw):
    """With the watermark, eviction ratio and lease of Mooncake, of LMCache, or in between."""
    rules = draw.choice([(0.9, 0.05, 10.0, False), (0.8, 0.2, 0.0, True), (0.9, 0.05, 0.02, False)])
    link = draw.choice([LINK, Link(2e4, 1e-3), Link(2e3, 0.0, 1e3)])
    options = {name: draw.random() < 0.5 for name in ("remote", "write_renews")}
    return Tier("cluster", draw.choice([10**12, 2000, 5000, 12_000]), link, 0, *rules, **options)


def random_tiers(draw):
    """A store, a disk, or one above the other."""
    link = draw.choice([LINK, Link(5e3, 1e-3, 1e3)])
    devices = Disk(
        "cluster", link, staged=False, promotes=draw.random() < 0.5, write_delay_s=draw.choice([0, 0.1])
    )
    store, disk = random_tier(draw), replace(random_tier(draw), lease_s=0.0, disk=devices)
    return draw.choice([(store,), (disk,), (replace(store, capacity_bytes=1500), disk)])


def with_links(draw, serving):
    """The host's link may be slow, or far."""
    link = draw.choice([Link(1e5), Link(1e5), LINK, Link(1e5, 0.0, 2e3)])
    return replace(serving, host=serving.host and replace(serving.host, link=link))


def random_deployment(draw):
    drafts, serving = draw.choice([0, 0, 3]), with_links(draw, random_role(draw))
    setup = deployment(serving, draft_tokens=drafts, acceptance_length=2.75 if drafts else 1.0)
    if serving.host and draw.random() < 0.4:
        only_stages = serving.host.policy == "write_through" and draw.random() < 0.3
        serving = replace(
            serving, uses_store=True, engine=replace(serving.engine, host_only_stages=only_stages)
        )
        setup = replace(setup, serving=serving, tiers=random_tiers(draw))
    if draw.random() < 0.3:
        decode = replace(serving, host=None, uses_store=False, prefix_caching=draw.random() < 0.5)
        setup = replace(setup, decode=decode, transfer=LINK)
    return setup


def random_cluster(draw):
    """With what only the other reference has: costs that grow with the context, and routers."""
    setup = random_deployment(draw)
    costs = replace(COSTS, decode_context_s=1e-8)
    router = Router(draw.choice(["round-robin", "kv-cost", "least-loaded"]))
    serving = replace(setup.serving, costs=costs, router=router)
    decode = setup.decode and replace(setup.decode, costs=costs)
    return replace(setup, serving=serving, decode=decode)


def tightened(draw, roomy, page):
    """With pools that some requests only just fit, and others do not."""
    groups = [replace(group, span_tokens=page) for group in roomy.groups]
    for at, group in enumerate(groups):
        if group.kind != "state":
            gpu, host = (draw.randint(300, 1800) // page for _ in range(2))
            groups[at] = replace(group, pool_blocks=gpu, host_blocks=host)
    return replace(roomy, groups=tuple(groups), chunk_tokens=512)


def assert_at_rest(s):
    """Nothing is locked or reserved, and each pool's use is exactly what its tree holds."""
    nodes = 1 + len(s.radix_schedulers)
    for rank, scheduler in enumerate(s.radix_schedulers):
        held = np.zeros((KINDS, 2), int)
        pending = [s.nodes[scheduler.root].first_child]
        while pending:
            if index := pending.pop():
                node = s.nodes[index]
                nodes += 1
                assert not (node.ref_count or node.fetches or node.loading or node.leaving or node.queued)
                chain = s.chains[node.chain]
                assert s.components[index * KINDS].on_gpu == (node.end <= chain.gpu_end)
                while chain.end > node.start:
                    assert s.nodes[chain.tip].start < chain.end <= s.nodes[chain.tip].end
                    edge = s.nodes[chain.gpu_tip]
                    assert edge.start < chain.gpu_end <= edge.end or chain.gpu_end == edge.end == 0
                    chain = s.chains[chain.parent]
                pending += [node.first_child, node.next]
                for kind in range(KINDS):
                    component = s.components[index * KINDS + kind]
                    assert component.locks == 0
                    size = 1 if kind == STATE else node.end - node.start
                    held[kind] += (size * component.on_gpu, size * component.on_host)
        for kind in range(KINDS):
            pool = s.radix_pools[rank * KINDS + kind]
            assert min(pool.free, pool.host_free) >= 0 == pool.locked
            assert held[kind].tolist() == [pool.size - pool.free, pool.host_size - pool.host_free]
        assert scheduler.reserved == scheduler.decodes == scheduler.sending == scheduler.fetching_tokens == 0
    assert nodes == s.radix_shared.nodes == sum(slab.taken.bit_count() for slab in s.slabs)


@settings(max_examples=150)
@given(st.randoms(use_true_random=True))
def test_kernels_equal_the_reference(draw):
    setup, lines = random_deployment(draw), stream(draw)
    requests = [
        Request(
            each["input_length"], each["output_length"], each["hash_ids"], BLOCK, each["timestamp"] * 10**9
        )
        for each in lines
    ]
    for request, ends in zip(requests, segment_ends(lines, BLOCK), strict=True):
        request.segment_ends = ends
    Cluster(setup).run(requests)
    columns = ["gpu_hit_tokens", "host_hit_tokens", "first_token_ps", "finish_ps", "preemptions"]
    expected = [(*each.hits, each.first_token_ps, each.finish_ps, each.preemptions) for each in requests]
    assert outcome(setup, lines, concurrent=True).rows[columns].tolist() == expected


@settings(max_examples=600)
@given(st.randoms(use_true_random=True))
def test_invariants_and_jumps_equal_single_steps(draw):
    setup, lines = random_cluster(draw), stream(draw)
    is_tight = draw.random() < 0.4
    if is_tight:
        page = draw.choice([1, 8, 256])
        serving, *decode = (tightened(draw, each, page) for each in setup.roles)
        setup = replace(setup, serving=serving, decode=decode[0] if decode else None)
    jumped, stepped = (outcome(setup, lines, concurrent=True, jumps=jumps) for jumps in (True, False))
    assert jumped.rows.tolist() == stepped.rows.tolist()
    rows = jumped.rows[jumped.rows["status"] != Status.OVER_POOL] if is_tight else jumped.rows
    assert (rows["status"] == Status.DONE).all()
    shares = [
        rows[name]
        for name in rows.dtype.names
        if name.endswith(("gpu_hit_tokens", "host_hit_tokens", "_misses"))
    ]
    assert (rows["disk_hit_tokens"] <= rows["host_hit_tokens"]).all()
    assert np.min(shares, initial=0) == 0
    assert (sum(shares) == rows["prompt_tokens"]).all()
    assert (rows["gpu_hit_tokens"] + rows["host_hit_tokens"] < rows["prompt_tokens"]).all()
    assert (rows["sent_ps"] < rows["first_token_ps"]).all()
    assert jumped.peak_kv_usage <= 1
    assert_at_rest(jumped.state)


@settings(max_examples=60)
@given(st.randoms(use_true_random=True))
def test_a_tier_that_adds_no_hit_changes_nothing(draw):
    """One that holds nothing, below."""
    serving, tier, lines = replace(random_role(draw), uses_store=True), random_tier(draw), stream(draw)
    chains = [(tier,), (tier, replace(tier, capacity_bytes=0))]
    alone, chained = (
        outcome(deployment(serving, tiers=tiers), lines, True).rows.tolist() for tiers in chains
    )
    assert chained == alone


def test_splitting_a_node_that_spans_two_chains_keeps_both_findable():
    trunk, branch = line(0, 1024), line(1, 1024)
    branch["hash_ids"][:2] = trunk["hash_ids"][:2]
    early_end = branch | {"input_length": 300, "hash_ids": branch["hash_ids"][:4]}
    # Most requests follow the trunk, so the branch is a chain of its own. They are too long to be served.
    lines = [branch, early_end, *[line(0, 8192)] * 3]
    assert_at_rest(outcome(role(pages=64, chunk_tokens=512), lines).state)
