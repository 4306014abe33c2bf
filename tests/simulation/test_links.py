"""Every transfer takes time on the links that it crosses, and a backlog pins, drops or stalls."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.conformance import load_of
from kvsim.simulation.simulate import simulate
from kvsim.spec import Disk, HostTier, Link, Node, Router, Tier
from kvsim_kernels.sim.state import PS_PER_S, Status
from tests.sglang import scenes
from tests.simulation.strategies import clusters, disaggregated, one_of, streams, with_disks, with_stores
from tests.simulation.support import BLOCK, BLOCK_BYTES, deployment, fresh, line, role, serve

FAST = Link(1e12)
SECOND = Link(8 * BLOCK_BYTES)  # a prompt of eight blocks takes a second
CONNECTORS = {"store": {}, "in-step": {"store_copies_in_step": True}}
BACK_ENDS = ("eager", "lazy", "write_back", *CONNECTORS)


def over(back_end, link, pool_blocks=10, blocks=1000, **settings):
    if back_end in CONNECTORS:
        serving = role(pool_blocks, CONNECTORS[back_end], uses_store=True, **settings)
        return deployment(serving, tiers=(Tier("cluster", blocks * BLOCK_BYTES, link),))
    return deployment(role(pool_blocks, host=HostTier(back_end, link, blocks), **settings))


def on_disk(devices=SECOND, dram_blocks=10, disk_blocks=1000, options=None, evicts=True, **rules):
    store = Tier("rank", dram_blocks * BLOCK_BYTES, FAST)
    disk = Tier(
        "node", disk_blocks * BLOCK_BYTES, Link(math.inf), evicts=evicts, disk=Disk("node", devices, **rules)
    )
    return deployment(role(10, options, uses_store=True), tiers=(store, disk))


def run(system, lines, concurrent=True):
    return simulate(system, load_of(lines, BLOCK, concurrent))


def ttft_s(rows):
    return (rows["first_token_ps"] - rows["sent_ps"]) / PS_PER_S


def returning(*others):
    """A prompt comes back once others have pushed it out. All are ten seconds apart."""
    first = fresh(8)
    return [line(ids, at_ms=10_000 * at) for at, ids in enumerate((first, *others, first))]


@settings(max_examples=120)
@given(data=st.data(), kind=one_of("full", "window", "state"), lines=streams())
def test_no_link_carries_more_than_its_rate(data, kind, lines):
    system = data.draw(clusters(kind) | with_stores(kind) | with_disks(kind) | disaggregated(kind))
    outcome, serving = run(system, lines), system.serving
    gpus, nodes = serving.parallelism.gpus, math.ceil(serving.ranks / serving.node.ranks)
    links = {"host": (serving.host and serving.host.link, gpus)}
    for tier in system.tiers:
        devices = tier.disk and (tier.disk.link, nodes if tier.disk.scope == "node" else 1)
        links |= {"disk": devices} if tier.disk else {"store": (tier.link, gpus)}
    for name, (link, count) in links.items():
        for way in ("read", "written") if link else ():
            rate = (way == "written" and link.write_bytes_per_s) or link.bytes_per_s
            passed = outcome.timeline[f"{name}_{way}_bytes"]
            assert (
                np.diff(passed) <= rate * count * np.diff(outcome.timeline["time_ps"]) / PS_PER_S + 1
            ).all()
            assert 0 <= getattr(outcome, f"{name}_{way}_bytes") <= rate * count * outcome.totals_s + 1
    s = outcome.state
    assert (s.links.array["busy_ps"] <= s.links.array["free_ps"]).all()
    assert all(0 <= share <= 1 for share in outcome.busy.values())


@settings(max_examples=120)
@given(data=st.data(), kind=one_of("full", "window"), lines=streams())
def test_jumps_equal_single_steps_over_any_link(data, kind, lines):
    """On a roomy GPU, since a jump settles its blocks in another order. Other workers' hits need the tiers."""
    system = data.draw(with_stores(kind) | with_disks(kind) | clusters(kind, ("round-robin",), ("eager",)))
    host = system.serving.host and replace(system.serving.host, blocks=50_000)
    engine = replace(system.serving.engine, pool_blocks=50_000)
    system = replace(
        system, serving=replace(system.serving, engine=engine, host=host, router=Router("round-robin"))
    )
    assert serve(system, lines, True).tolist() == serve(system, lines, True, jumps=False).tolist()


@pytest.mark.parametrize("back_end", [each for each in BACK_ENDS if each != "lazy"])
def test_a_backlog_of_writes_holds_a_server_to_the_rate_of_its_link(back_end):
    """A lazy pool loses what it has not begun to copy."""
    outcome = run(over(back_end, SECOND, pool_blocks=40), [line(fresh(8)) for _ in range(60)])
    assert (outcome.rows["status"] == Status.DONE).all()
    assert 50 < outcome.totals_s < 61  # the GPU pool holds the last few
    assert outcome.busy["gpu_link_busy"] > 0.95


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_so_does_hicaches(policy):
    serving = scenes.role(pages=32, host=4096, policy=policy, link=512.0)
    outcome = scenes.outcome(serving, [scenes.line(each, 512) for each in range(60)], concurrent=True)
    assert 50 < outcome.totals_s < 61


def test_a_block_can_be_read_when_its_write_has_ended():
    system = over("store", SECOND, 100, workers=3, router=Router("round-robin"))
    ids = fresh(8)
    rows = serve(system, [line(ids, at_ms=at_ms) for at_ms in (0, 1000, 1030)], True)
    assert rows["host_hit_tokens"].tolist() == [0, 0, 8 * BLOCK]


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_latency_delays_the_request_that_reads_and_no_other(back_end):
    lines = [*returning(*(fresh(8) for _ in range(8))), line([], tail=4, at_ms=90_500)]
    near, far = (serve(over(back_end, Link(1e9, delay_s), 40), lines, True) for delay_s in (0.0, 2.0))
    assert far["host_hit_tokens"][-2] == 8 * BLOCK
    assert ttft_s(far) - ttft_s(near) == pytest.approx([0] * 9 + [2, 0])


def test_and_under_hicache():
    lines = [scenes.line(each, 512, at_ms=10_000 * at) for at, each in enumerate((0, 1, 2, 0))]
    lines.append(scenes.line(3, 64, at_ms=30_500))
    serving = scenes.role(pages=16, host=4096)
    near, far = (
        scenes.outcome(replace(serving, host=HostTier("write_through", Link(1e9, delay_s))), lines, True).rows
        for delay_s in (0.0, 2.0)
    )
    assert ttft_s(far) - ttft_s(near) == pytest.approx([0, 0, 0, 2, 0])


def test_the_ranks_of_a_node_share_its_dram():
    prompts = [fresh(8) for _ in range(4)]
    lines = [line(prompts[each], at_ms=10_000 * (at // 2)) for at, each in enumerate((0, 1, 2, 3, 0, 1))]
    waits_s = []
    for ranks in (1, 2):
        system = over(
            "eager", FAST, workers=2, router=Router("round-robin"), node=Node(ranks, SECOND.bytes_per_s)
        )
        waits_s.append((serve(system, lines, True)["load_wait_ps"][-2:] / PS_PER_S).tolist())
    assert waits_s == [[1, 1], [1, 2]]


@pytest.mark.parametrize(("promotes", "again"), [(True, 0), (False, 7 * BLOCK)])
def test_a_disk_hit_is_staged_while_others_pass_and_may_stay_in_dram(promotes, again):
    system = on_disk(dram_blocks=16, options={"store_continues_hit": True}, promotes=promotes)
    lines = returning(fresh(8), fresh(8))
    lines += [line([], tail=4, at_ms=30_500), line(fresh(8), at_ms=40_000), lines[0] | {"timestamp": 50_000}]
    rows = serve(system, lines, True)
    assert rows["host_hit_tokens"].tolist() == [0, 0, 0, 8 * BLOCK, 0, 0, 7 * BLOCK]
    assert rows["disk_hit_tokens"][[3, 6]].tolist() == [8 * BLOCK, again]
    assert rows["load_wait_ps"][3] / PS_PER_S == pytest.approx(1)
    assert ttft_s(rows)[4] < 0.02


def test_in_the_engines_process_the_whole_step_waits_for_the_disk():
    lines = [*returning(fresh(8), fresh(8)), line([], tail=4, at_ms=30_500)]
    rows = serve(on_disk(options=CONNECTORS["in-step"]), lines, True)
    assert rows["disk_hit_tokens"][3] == 8 * BLOCK
    assert ttft_s(rows)[4] > 0.5


def test_the_dram_caps_a_staged_hit():
    system = on_disk(FAST, dram_blocks=5)
    system = replace(system, serving=replace(system.serving, chunk_tokens=BLOCK))
    assert serve(system, returning(fresh(8)), True)["disk_hit_tokens"][-1] == 5 * BLOCK


def test_a_hit_is_pieced_together_from_dram_and_disk():
    rows = serve(on_disk(dram_blocks=13, staged=False, promotes=False), returning(fresh(8)), True)
    assert (rows["host_hit_tokens"][-1], rows["disk_hit_tokens"][-1]) == (
        7 * BLOCK,
        2 * BLOCK,
    )  # the GPU has the first


@pytest.mark.parametrize(
    ("dram_blocks", "staged", "disk_blocks", "wait_s"),
    [
        (16, False, 0, 1),  # both have it, and the DRAM serves it
        (16, True, 0, 1),
        (8, False, 8, 4.5),  # straight from the disk
        (8, True, 8, 5.5),  # and then from the DRAM
        (12, False, 4, 2.5),  # each level's half at once
        (12, True, 4, 3.5),
    ],
)
def test_each_block_of_a_hit_takes_the_time_of_the_nearest_tier_that_has_it(
    dram_blocks, staged, disk_blocks, wait_s
):
    system = on_disk(Link(2 * BLOCK_BYTES, 0.5), dram_blocks, staged=staged, promotes=False)
    store, disk = system.tiers
    serving = role(9, uses_store=True)
    system = replace(system, serving=serving, tiers=(replace(store, link=SECOND), disk))
    row = serve(system, returning(fresh(8)), True)[-1]
    assert (row["host_hit_tokens"], row["disk_hit_tokens"]) == (8 * BLOCK, disk_blocks * BLOCK)
    assert row["load_wait_ps"] / PS_PER_S == pytest.approx(wait_s)


@settings(max_examples=25)
@given(data=st.data(), kind=one_of("full", "window", "state"), lines=streams())
def test_a_slow_disk_under_a_store_that_loses_nothing_changes_nothing(data, kind, lines):
    """The node's DRAM has no limit, since the disk's writes would cross it."""
    system = data.draw(with_stores(kind))
    system = replace(system, serving=replace(system.serving, node=Node()))
    store = replace(system.tiers[0], scope="cluster", capacity_bytes=10**6 * BLOCK_BYTES, remote=False)
    devices = Disk("node", Link(10.0, 1.0), staged=data.draw(st.booleans()))
    disk = replace(store, link=Link(math.inf), disk=devices)
    alone, above = (serve(replace(system, tiers=each), lines, True) for each in ((store,), (store, disk)))
    assert above.tolist() == alone.tolist()


def test_a_slow_disk_pins_the_dram_which_then_drops_writes_and_never_stalls_the_gpu():
    lines = [line(fresh(8), at_ms=100 * at) for at in range(100)]
    outcome = run(on_disk(dram_blocks=32), lines)
    assert ttft_s(outcome.rows).max() < 0.03
    assert outcome.disk_written_bytes == pytest.approx(SECOND.bytes_per_s * outcome.totals_s, rel=0.01)
    assert outcome.store_written_bytes <= outcome.disk_written_bytes + 32 * BLOCK_BYTES


@pytest.mark.parametrize(("evicts", "hit_blocks"), [(False, 8), (True, 0)])
def test_a_disk_that_never_evicts_keeps_what_came_first(evicts, hit_blocks):
    outcome = run(on_disk(disk_blocks=16, evicts=evicts), returning(*(fresh(8) for _ in range(4))))
    assert outcome.rows["disk_hit_tokens"][-1] == hit_blocks * BLOCK
    assert outcome.disk_dropped_bytes == (0 if evicts else 24 * BLOCK_BYTES)


def fetching(**options):
    """A prompt of 32,768 tokens comes back from a disk that reads a batch of 8,192 in a second."""
    disk = Tier("node", 10**9, Link(math.inf), disk=Disk("node", Link(8192.0, 0.0, 1e9)))
    serving = scenes.role(pages=520, host=1100, uses_store=True, **options)
    lines = [scenes.line(each, 32_769, at_ms=20_000 * at) for at, each in enumerate((0, 1, 2, 3, 0))]
    return scenes.outcome(scenes.deployment(serving, tiers=(disk,)), lines, True).rows[-1]


@pytest.mark.parametrize(("timeout_s", "wait_s", "batches"), [(math.inf, 4, 4), (2.5, 2.5, 2), (0.0, 0, 0)])
def test_a_fetch_that_times_out_keeps_what_has_landed(timeout_s, wait_s, batches):
    row = fetching(fetch_timeout_s=timeout_s)
    assert row["disk_hit_tokens"] == row["host_hit_tokens"] == batches * 8192
    assert row["load_wait_ps"] / PS_PER_S == pytest.approx(wait_s)


@pytest.mark.parametrize(("retries", "hit_tokens"), [(0, 0), (8, 1024)])
def test_a_queued_request_asks_again_for_what_was_not_there_yet(retries, hit_tokens):
    serving = scenes.role(host=8192, workers=2, max_running=1, uses_store=True, fetch_retries=retries)
    system = scenes.deployment(serving, tiers=(Tier("cluster", 10**9, FAST),))
    lines = [scenes.line(0, 1025), scenes.line(1, 64, 200), *(scenes.line(each, 64) for each in (2, 3, 4))]
    rows = scenes.outcome(system, [*lines, scenes.line(0, 1025)], True).rows
    assert rows["host_hit_tokens"][-1] == hit_tokens
