import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvsim
from kvsim.simulation.metrics import CAUSES
from tests.studies.toys import BLOCK, prompts

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

PLAIN = {"model": "minimax-m2.5", "gpu": "h100", "serving.tp": 8, "serving.block_size": BLOCK}
HYBRID = {"model": "kimi-k3", "gpu": "b300", "serving.tp": 8, "serving.kv_dtype": "fp8"}
TWO_WORKERS = {"serving.workers": 2, "router.policy": "round-robin"}
SMALL = {"serving.kv_pool": "300 blocks"}
SPLIT = {
    "model": "minimax-m2.5",
    "gpu": "h100",
    "prefill.tp": 8,
    "decode.tp": 8,
    "prefill.kv_pool": "900 blocks",
}
DEPLOYMENTS = [
    PLAIN | SMALL,
    PLAIN | SMALL | {"host.backend": "simple-cpu", "host.size": "6GB", "serving.block_size": 128},
    PLAIN | SMALL | TWO_WORKERS | {"host.backend": "mooncake", "host.size": "6GB"},
    PLAIN | SMALL | TWO_WORKERS | {"engine": "sglang", "host.backend": "hicache", "host.ratio": 2},
    HYBRID | {"serving.kv_pool": "30 blocks"},
    {"extends": "muse-spark-h100", "workload.driver": "open-loop"},
    SPLIT,
]


def misses(scenario, *id_lists):
    """Of the last request, by cause."""
    last = kvsim.run(scenario, trace=prompts(*id_lists)).requests.row(-1, named=True)
    return {cause.name: last[cause.metric] for cause in CAUSES if last[cause.metric]}


def test_new_tokens():
    assert misses(PLAIN, range(10), range(13)) == {"new": 3 * BLOCK}


def test_eviction():
    again = [*range(10), 99]
    assert misses(PLAIN | SMALL, range(10), range(1000, 1298), again) == {"evicted": 10 * BLOCK, "new": BLOCK}
    tier = {"host.backend": "simple-cpu", "host.size": "50GB"}
    assert misses(PLAIN | SMALL | tier, range(10), range(1000, 1298), again) == {"new": BLOCK}


def test_block_rounding():
    coarse = PLAIN | {"serving.block_size": 4 * BLOCK}
    assert misses(coarse, range(10), range(11)) == {"rounding": 2 * BLOCK, "new": BLOCK}


def test_a_fork_finds_attention_but_no_state():
    block = 1536 // BLOCK
    first, fork = range(8 * block), [*range(3 * block), 9999]
    assert misses(HYBRID, first, fork) == {"checkpoint": 3 * 1536, "new": BLOCK}
    often = {"serving.retention_interval": 1536, "serving.chunk_tokens": 1536}
    assert misses(HYBRID | often, first, fork) == {"new": BLOCK}


def test_another_rank():
    assert misses(PLAIN | TWO_WORKERS, range(10), range(11)) == {"other_rank": 10 * BLOCK, "new": BLOCK}


@st.composite
def forking_prompts(draw):
    made = [[]]
    for index in range(1, draw(st.integers(2, 14))):
        parent = draw(st.sampled_from(made))
        kept = parent[: len(parent) - draw(st.integers(0, len(parent)))]
        made.append([*kept, *range(1000 * index, 1000 * index + draw(st.integers(not kept, 120)))][:200])
    return made[1:]


@settings(max_examples=80)
@given(st.sampled_from(DEPLOYMENTS), forking_prompts(), st.sampled_from([0, 100]), st.sampled_from([1, 300]))
def test_the_causes_add_up_to_the_computed_tokens(scenario, id_lists, gap_s, output_tokens):
    result = kvsim.run(scenario, trace=prompts(*id_lists, gap_s=gap_s, output_tokens=output_tokens))
    for row in [result.metrics, *result.requests.to_dicts()]:
        parts = [row[cause.metric] for cause in CAUSES]
        assert min(parts) >= 0
        assert sum(parts) == row["computed_tokens"]
        assert row["gpu_hit_tokens"] + row["host_hit_tokens"] + sum(parts) == row["prompt_tokens"]


def test_with_prefix_caching_off_the_advice_is_to_turn_it_on(shared_toy):
    settings = {"host.size": 0, "serving.prefix_caching": False}
    text = str(kvsim.run(shared_toy, concurrency=2, settings=settings))
    assert "turn serving.prefix_caching on" in text
    assert "raise host.size" not in text
