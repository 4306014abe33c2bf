import hashlib
import json
from functools import cache
from itertools import combinations

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kvsim
from benchmarks.inputs import FLAT100_SHA256, build_flat100, first_sessions
from kvsim.studies.curve import Reuses
from kvsim.trace.chains import IdRuns, build_chains
from kvsim.trace.trace import Requests, assemble_trace
from tests.replay import sessions as weka

BLOCK = 4


def trace_of(prompts):
    """From (ids, input tokens) pairs."""
    counts = np.array([len(ids) for ids, _ in prompts])
    tokens = np.array([tokens for _, tokens in prompts])
    runs = IdRuns.of(np.array([i for ids, _ in prompts for i in ids], np.int64), counts)
    zeros = np.zeros(len(prompts), np.int64)
    requests = Requests(zeros * 1.0, zeros * 1.0, tokens, zeros, counts, zeros, zeros, zeros - 1)
    chains = build_chains(runs, zeros, np.minimum(tokens, counts * BLOCK), BLOCK)
    return assemble_trace("test", BLOCK, requests, chains, global_ids=True)


def blocks_of(ids):
    return [tuple(ids[: depth + 1]) for depth in range(len(ids))]


def weight(tokens, blocks):
    return sum(min(max(tokens - index * BLOCK, 1), BLOCK) for index in range(blocks))


def lru_hit_blocks(prompts, capacity):
    """Evicts the least recently used leaf that is not on the matched path."""
    used, hits = {}, []
    for now, (ids, _) in enumerate(prompts):
        matched = [block for block in blocks_of(ids) if block in used]
        hits.append(len(matched))
        used |= dict.fromkeys(matched, now)
        for block in blocks_of(ids)[len(matched) :]:
            if len(used) == capacity:
                leaves = used.keys() - {other[:-1] for other in used} - set(matched)
                if not leaves:
                    break
                del used[min(leaves, key=used.get)]
            if len(block) > 1 and block[:-1] not in used:
                break
            used[block] = now
    return hits


def most_hit_blocks(prompts, capacity):
    """The best that any policy can do, by trying every choice of blocks to keep."""

    @cache
    def best(now, held):
        if now == len(prompts):
            return 0
        blocks = blocks_of(prompts[now][0])
        hits = next((depth for depth, block in enumerate(blocks) if block not in held), len(blocks))
        wanted = {block for ids, _ in prompts[now + 1 :] for block in blocks_of(ids)}
        choices = (held | set(blocks)) & wanted
        kept = combinations(choices, min(capacity, len(choices)))
        return hits + max(best(now + 1, frozenset(choice)) for choice in kept)

    return best(0, frozenset())


@st.composite
def prompt_lists(draw, most, longest_addition, whole_blocks=False):
    """Each prompt keeps a part of an earlier one, and adds to it."""
    prompts = []
    for _ in range(draw(st.integers(1, most))):
        earlier = draw(st.sampled_from(prompts))[0] if prompts else []
        ids = earlier[: max(len(earlier) - draw(st.integers(0, 6)), 0)]
        ids = ids + draw(st.lists(st.integers(0, 2), max_size=longest_addition))
        odd_tokens = 0 if whole_blocks else draw(st.integers(-3 * BLOCK, BLOCK))
        prompts.append((ids, max(len(ids) * BLOCK + odd_tokens, 0)))
    return prompts


@settings(max_examples=200)
@given(prompt_lists(16, 4), st.integers(0, 4))
@example([([1, 2, 3], 12), ([1, 2, 3, 4], 16), ([1], 4), ([1, 2, 3, 4], 16), ([1, 2, 3], 11)], 0)
def test_equals_a_cache_of_single_blocks(prompts, skipped):
    skipped = min(skipped, len(prompts))
    reuses = Reuses(trace_of(prompts), np.arange(len(prompts)), skipped)

    def scored(hit_blocks):
        return sum(
            weight(tokens, hits)
            for (_, tokens), hits in list(zip(prompts, hit_blocks, strict=True))[skipped:]
        )

    capacities = np.arange(len({block for ids, _ in prompts for block in blocks_of(ids)}) + 2)
    expected = [scored(lru_hit_blocks(prompts, capacity)) for capacity in capacities]
    assert reuses.lru_hit_tokens(capacities).tolist() == expected
    assert reuses.prompt_tokens() == scored([len(ids) for ids, _ in prompts])
    assert reuses.ceiling() == (expected[-1], expected.index(expected[-1]))


@given(prompt_lists(9, 3, whole_blocks=True), st.integers(0, 5))
def test_no_policy_beats_the_optimal_one(prompts, capacity):
    reuses = Reuses(trace_of(prompts), np.arange(len(prompts)), 0)
    assert reuses.optimal_hit_tokens(np.array([capacity])) == most_hit_blocks(prompts, capacity) * BLOCK


def test_golden_values_on_flat100(data, tmp_path):
    path = build_flat100(first_sessions(data / "traces/kv-cache-tester.tar.xz"), tmp_path / "flat100.jsonl")
    assert hashlib.sha256(path.read_bytes()).hexdigest() == FLAT100_SHA256
    trace, capacities = kvsim.load_trace(path), [42_779, 184_581, 369_163]

    half = kvsim.curve(trace, capacity_blocks=capacities, skip=0.5, optimal=True)
    assert half["hit_tokens"].to_list()[:2] == [363_093_312, 369_303_552]
    assert (half["prompt_tokens"][0], half["ceiling_hit_tokens"][0]) == (385_525_888, 370_700_160)
    assert half["optimal_hit_rate"].round(6).to_list() == [0.953745, 0.961544, 0.961544]
    whole = kvsim.curve(trace, capacity_blocks=capacities)
    assert whole["hit_rate"].round(6).to_list() == [0.740607, 0.940824, 0.950881]


def test_golden_values_on_mooncake(data, cli):
    (path,) = (data / "traces").glob("mooncake-conversation*")
    done = cli(
        "curve", path, "--block-size", 512, "--capacity-blocks", "5347,23072,46145", "--skip", 0.5, "--json"
    )
    rows = json.loads(done.out)
    assert [row["hit_tokens"] for row in rows] == [8_300_501, 21_622_836, 25_468_276]
    assert {row["prompt_tokens"] for row in rows} == {67_915_607}


@pytest.fixture
def twice(tmp_path):
    """One prompt of four blocks, sent twice."""
    row = {
        "timestamp": 0,
        "input_length": 256,
        "output_length": 1,
        "block_size": 64,
        "hash_ids": [1, 2, 3, 4],
    }
    path = tmp_path / "twice.jsonl"
    path.write_text(f"{json.dumps(row)}\n" * 2)
    return path


def test_keeps_every_capacity_in_the_order_given(twice):
    table = kvsim.curve(twice, capacity_blocks=[10**18, 0, 3, 3, 4])
    assert table["capacity_blocks"].to_list() == [10**18, 0, 3, 3, 4]
    assert table["hit_tokens"].to_list() == [256, 0, 128, 128, 256]


def test_default_capacities_end_at_the_ceiling(twice):
    table = kvsim.curve(twice)
    assert table["capacity_blocks"].to_list() == [1, 2, 4]
    assert table["hit_rate"][-1] == table["ceiling_hit_rate"][-1] == 0.5


def test_bytes_round_down_to_blocks(twice):
    table = kvsim.curve(twice, capacity="255MB,256MB", bytes_per_token=1e6)
    assert table.select("capacity_blocks", "capacity_bytes").rows() == [(3, 192_000_000), (4, 256_000_000)]


def test_sessions_compete_unless_they_play_one_by_one(tmp_path):
    requests = [{"t": t, "type": "n", "model": "m", "in": 130, "out": 1, "hash_ids": [1, 2]} for t in (0, 9)]
    path = tmp_path / "sessions.jsonl"
    path.write_text("\n".join(json.dumps({"id": id, "block_size": 64, "requests": requests}) for id in "ab"))
    with pytest.warns(kvsim.KvsimWarning, match="one after another"):
        listed = kvsim.curve(path, capacity_blocks=[2, 4], order="file")
    assert listed.select("hit_tokens", "prompt_tokens").rows() == [(256, 512), (256, 512)]
    for options, hits in (({"order": "start"}, [0, 256]), ({}, [0, 256]), ({"concurrency": 1}, [256, 256])):
        assert kvsim.curve(path, capacity_blocks=[2, 4], **options)["hit_tokens"].to_list() == hits
    with pytest.raises(kvsim.InputError, match="only 2 sessions"):
        kvsim.curve(path, concurrency=3)


def test_interleaved_sessions_need_a_cache_that_holds_them_all_whatever_their_order():
    sessions = [[weka.call(10 * turn, range(8), out=at + 1) for turn in range(50)] for at in range(12)]
    forward, backward = (
        kvsim.curve(weka.trace_of(*listed), capacity_blocks=[24, 32], concurrency=4)
        for listed in (sessions, sessions[::-1])
    )
    assert forward["hit_rate"].to_list() == [0, 49 / 50]
    assert forward.equals(backward)


def test_table_says_what_it_ignores(twice, cli):
    done = cli("curve", twice, "--optimal", "--bytes-per-token", 1e6)
    assert done.code == 0
    for text in ("Optimal", "256 MB", "50.00%", "ignores timing", "kvsim sweep"):
        assert text in done.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--capacity-blocks", "1,x"), "--capacity-blocks: expected a whole number"),
        (("--capacity-blocks", "-1"), "--capacity-blocks: expected a whole number"),
        (("--capacity", "1TB"), "--bytes-per-token: give the KV bytes"),
        (("--capacity", "1.5", "--bytes-per-token", 9), "capacity: expected a size with its unit"),
        (("--bytes-per-token", "nan"), "--bytes-per-token: expected"),
        (("--skip", 50), "skip: expected a fraction"),
        (("--skip", 1), "Skip fewer requests"),
        (("--order", "random"), "order: expected one of auto, interleaved, start, file"),
    ],
)
def test_bad_options(twice, cli, options, message):
    done = cli("curve", twice, *options)
    assert (done.code, done.out) == (2, "")
    assert message in done.err


def test_repeated_capacities_add_up(twice, cli):
    done = cli("curve", twice, "--capacity-blocks", "1,2", "--capacity-blocks", 4, "--json")
    assert [row["capacity_blocks"] for row in json.loads(done.out)] == [1, 2, 4]
