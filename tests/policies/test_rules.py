"""What each policy keeps, on streams small enough to follow by hand, and what a scenario is told of its choice."""

import math
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

from experiments import conformance
from experiments.engine_cases import read_cases
from kvsim import InputError
from kvsim.deploy.deploy import deploy
from kvsim.scenario.resolve import resolve
from kvsim.spec import Eviction, HostTier, Tier
from kvsim_kernels.sim.state import Status
from tests.sglang import scenes
from tests.simulation.strategies import one_of, streams
from tests.simulation.support import BLOCK, BLOCK_BYTES, LINK, deployment, fresh, line, role, serve
from tests.simulation.test_conformance import recording

RECORDED = {case.file: case for case in read_cases(Path(__file__).parents[1] / "fixtures" / "policy-runs")}
LEVELS = ("paged", "eager", "store", "tree", "hicache")


def with_level(level, blocks, eviction, longest=10):
    """One cache of so many blocks. Any GPU pool above it holds only the `longest` prompt."""
    small, tree = longest + 1, {"page": BLOCK, "spare_page": False, "decode_spare_page": False}
    if level == "paged":
        return deployment(role(blocks, eviction=eviction))
    if level == "eager":
        return deployment(role(small, host=HostTier("eager", LINK, blocks, eviction)))
    if level == "store":
        tier = Tier("rank", blocks * BLOCK_BYTES, LINK, tail_first=True, eviction=eviction)
        return deployment(role(small, uses_store=True), tiers=(tier,))
    if level == "tree":
        return deployment(scenes.role(pages=blocks, eviction=eviction, **tree))
    above = scenes.role(pages=small, host=blocks, **tree)
    return deployment(replace(above, host=replace(above.host, eviction=eviction)))


def hit_blocks(setup, lines, concurrent=True):
    rows = serve(setup, lines, concurrent)
    assert (rows["status"] == Status.DONE).all()
    return ((rows["gpu_hit_tokens"] + rows["host_hit_tokens"]) // BLOCK).tolist()


def belady(prompts, capacity):
    """Each request needs its blocks and one for its last token. What is next used furthest away goes, deepest first."""
    cached, hits = set(), []
    for number, ids in enumerate(prompts):
        hits.append(
            next((depth for depth, block in enumerate(ids) if (depth, block) not in cached), len(ids))
        )
        own = set(enumerate(ids))
        later = list(enumerate(prompts))[number + 1 :]
        order = sorted(
            (next((at for at, other in later if block in other), math.inf), depth, block)
            for depth, block in cached - own
        )
        cached = own | {(depth, block) for _, depth, block in order[: capacity - len(ids) - 1]}
    return hits


@pytest.mark.parametrize("level", ["paged", "tree"])
@settings(max_examples=40)
@given(lines=streams(), capacity=one_of(40, 48, 64))
def test_optimal_is_belady_on_a_sequential_stream(level, lines, capacity):
    lines = [line(each["hash_ids"]) for each in lines]
    ours = hit_blocks(with_level(level, capacity, Eviction("optimal")), lines, concurrent=False)
    assert ours == belady([each["hash_ids"] for each in lines], capacity)


@pytest.mark.parametrize("level", LEVELS)
def test_no_policy_beats_optimal_on_a_sequential_stream(level):
    draw, sessions, lines = random.Random(1), [fresh(4) for _ in range(12)], []
    for _ in range(150):
        at = draw.randrange(len(sessions))
        sessions[at] = sessions[at] + fresh(1) if len(sessions[at]) < 10 else fresh(4)
        lines.append(line(sessions[at]))
    names = ["lru", "lfu", "slru", "fifo", "priority", *["arc"] * (level not in ("tree", "hicache"))]
    best, *others = (
        sum(hit_blocks(with_level(level, 45, Eviction(name)), lines, False)) for name in ("optimal", *names)
    )
    assert best > 1.1 * max(others)


def return_after(seconds, others_every_s=1):
    """A session, then other prompts that are never sent again, and then its next turn."""
    session = fresh(8)
    others = [line(fresh(8), at_ms=1000 * at) for at in range(1, seconds, others_every_s)]
    return [line(session), *others, line(session + fresh(1), at_ms=1000 * seconds)]


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("level", LEVELS)
def test_a_session_hits_within_its_ttl_and_not_after(level, keeps):
    pinning = with_level(level, 30, Eviction(ttl_s=20, keeps_expired=keeps))
    assert hit_blocks(with_level(level, 30, Eviction()), return_after(15))[-1] == 0
    assert hit_blocks(pinning, return_after(15))[-1] == 8
    assert hit_blocks(pinning, return_after(30))[-1] == 0


@pytest.mark.parametrize("level", LEVELS)
def test_in_a_roomy_cache_after_ttl_decides(level):
    lines = return_after(30, others_every_s=10)
    dropping, keeping = (
        with_level(level, 1000, Eviction(ttl_s=20, keeps_expired=keeps)) for keeps in (False, True)
    )
    assert (hit_blocks(dropping, lines)[-1], hit_blocks(keeping, lines)[-1]) == (0, 8)


@pytest.mark.parametrize("level", LEVELS)
def test_pins_on_a_full_cache_hold_nothing_up(level):
    sessions = [fresh(8) for _ in range(20)]
    lines = [line(ids, output=20, at_ms=turn) for turn in range(3) for ids in sessions]
    pinned, plain = (
        serve(with_level(level, 30, each), lines, True) for each in (Eviction(ttl_s=1e6), Eviction())
    )
    assert (pinned["status"] == Status.DONE).all()
    assert pinned["finish_ps"].max() <= 1.05 * plain["finish_ps"].max()


@pytest.mark.parametrize("level", LEVELS)
def test_counting_policies_keep_a_popular_prompt_through_a_scan(level):
    popular = fresh(8)
    lines = [line(popular)] * 3 + [line(fresh(8)) for _ in range(6)] + [line(popular)]
    last = {
        name: hit_blocks(with_level(level, 30, Eviction(name)), lines, False)[-1]
        for name in ("lru", "lfu", "slru")
    }
    assert last == {"lru": 0, "lfu": 8, "slru": 8}


@pytest.mark.parametrize("level", ["paged", "tree"])
def test_fifo_ignores_use(level):
    first = fresh(8)
    lines = [line(first), line(fresh(8)), line(first), line(fresh(8)), line(fresh(8)), line(first)]
    assert [
        hit_blocks(with_level(level, 25, Eviction(name)), lines, False)[-1] for name in ("lru", "fifo")
    ] == [8, 0]


@pytest.mark.parametrize("level", ["paged", "tree"])
def test_priority_gives_up_output_before_an_older_prompt(level):
    first = fresh(8)
    lines = [line(first, output=2 * BLOCK), line(fresh(4), output=10 * BLOCK), line(fresh(10)), line(first)]
    assert [
        hit_blocks(with_level(level, 25, Eviction(name)), lines, False)[-1] for name in ("lru", "priority")
    ] == [0, 8]


def test_a_store_threshold_counts_requests():
    setup, prompt = with_level("store", 1000, Eviction()), fresh(10)
    lines = [each for _ in range(4) for each in (line(prompt), line(fresh(10)))]
    for threshold, hits in ((1, [0, 10, 10, 10]), (2, [0, 0, 10, 10]), (3, [0, 0, 0, 10])):
        counting = replace(setup, tiers=(replace(setup.tiers[0], store_threshold=threshold),))
        assert hit_blocks(counting, lines, False)[::2] == hits


@pytest.mark.parametrize("name", [name for name in RECORDED if name.endswith("-alone.csv")])
def test_sglangs_policies_are_exact_one_request_at_a_time(name):
    real = np.loadtxt(recording(RECORDED[name])[1:], delimiter=",")
    assert np.array(conformance.run_case(RECORDED[name])).tolist() == real.tolist()


def test_sglangs_policies_are_close_under_load():
    errors = []
    for case in (case for name, case in RECORDED.items() if name.endswith("-batched.csv")):
        real = np.loadtxt(recording(case)[1:], delimiter=",")
        errors.append((np.array(conformance.run_case(case)) - real)[:, 2].sum() / real[:, 1].sum())
    assert np.abs(errors).mean() < 0.01


def deployed(engine, backend="none", **changes):
    scenario = {
        "model": "llama-3.1-70b",
        "gpu": "b200",
        "engine": engine,
        "serving.tp": 4,
        "workload.concurrency": 8,
    }
    tier = {} if backend == "none" else {"host.backend": backend, "host.size": "3TB"}
    return deploy(
        resolve(scenario | tier, settings={key.replace("__", "."): value for key, value in changes.items()})
    )


@pytest.mark.parametrize(
    ("engine", "backend", "changes", "warning"),
    [
        ("vllm", "none", {"serving__eviction": "LRU"}, None),
        ("vllm", "none", {"serving__eviction": "lfu"}, "lfu is a what-if, as vLLM's GPU pool has only lru"),
        ("vllm", "none", {"serving__eviction": "optimal"}, "a bound that no engine can reach"),
        ("vllm", "none", {"serving__ttl": "5m"}, "is a what-if"),
        ("vllm", "none", {"serving__after_ttl": "keep"}, "has no effect"),
        ("vllm", "none", {"serving__eviction": "lfu", "serving__prefix_caching": False}, "has no effect"),
        ("vllm", "none", {"host__eviction": "lfu"}, "there is no tier"),
        ("vllm", "offloading", {"host__eviction": "arc", "host__store_threshold": 2}, None),
        ("vllm", "offloading", {"host__eviction": "optimal", "host__ttl": 60}, "host.ttl: has no effect"),
        ("vllm", "mooncake", {"host__eviction": "arc"}, "arc is a what-if"),
        ("vllm", "mooncake", {"host__store_threshold": 2}, "is a what-if"),
        ("vllm", "simple-cpu", {"host__store_threshold": 2}, "has no effect"),
        ("sglang", "hicache", {"serving__eviction": "slru"}, None),
        ("sglang", "hicache", {"host__eviction": "slru"}, "for the host alone is a what-if"),
        ("sglang", "hicache", {"serving__eviction": "lfu", "host__policy": "write_back"}, "so lfu is lru"),
    ],
)
def test_a_choice_that_the_real_system_lacks_is_named(engine, backend, changes, warning):
    new = set(deployed(engine, backend, **changes).warnings) - set(deployed(engine, backend).warnings)
    assert any(warning in text for text in new) if warning else not new


def test_hicache_follows_the_gpus_policy_but_not_its_ttl():
    serving = deployed("sglang", "hicache", serving__eviction="lfu", serving__ttl=60).deployment.serving
    assert (serving.eviction, serving.host.eviction) == (Eviction("lfu", 60), Eviction("lfu"))


def test_what_is_not_modelled_is_refused():
    with pytest.raises(InputError, match=r"serving\.eviction: arc is not modelled in a radix tree"):
        deployed("sglang", serving__eviction="arc")
    with pytest.raises(InputError, match="lazy_scans_from_front"):
        deployed("vllm", "simple-cpu", host__policy="lazy", engine_version="0.31", serving__eviction="lfu")
