"""The chat and rag workloads, and the cycled prompts of the fixed one."""

import json
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest

import kvsim
from experiments import traffic_defaults
from kvsim.trace.chains import common_blocks, seen_blocks
from kvsim.trace.stats import trace_stats
from kvsim.workload.chat import CHAT, OWN_RATE, ChatSettings
from kvsim.workload.rag import RAG, RagSettings, _retrieve

SYSTEM = {"model": "llama-3.1-8b", "gpu": "h100"}


@pytest.fixture(scope="module")
def mooncake(data):
    return {name: next(data.glob(f"traces/mooncake-{name}*")) for name in ("conversation", "synthetic")}


def test_the_defaults_are_those_of_the_real_traces(mooncake):
    conversation, synthetic = map(traffic_defaults.read, mooncake.values())
    chat = traffic_defaults.chat_defaults(conversation)
    assert chat.items() <= asdict(ChatSettings()).items()
    assert traffic_defaults.rag_defaults(synthetic).items() <= asdict(RagSettings()).items()
    assert chat["sessions"] / (conversation[-1]["timestamp"] / 1000) == pytest.approx(OWN_RATE, abs=0.01)


@pytest.mark.parametrize("seed", [42, 1])
def test_chat_has_the_lengths_and_hit_rates_of_mooncakes_conversations(mooncake, seed):
    recorded = traffic_defaults.shape(kvsim.load_trace(mooncake["conversation"]))
    generated = traffic_defaults.shape(kvsim.load_trace("chat", seed=seed))
    for name, figure in recorded.items():
        assert generated[name] == (
            pytest.approx(figure, abs=0.05) if "hit" in name else pytest.approx(figure, rel=0.2)
        )


def test_a_turn_repeats_the_prompt_before_it_and_adds_its_reply_and_a_message():
    exact = {name: 0 for name in asdict(ChatSettings()) if name.endswith("_cv")}
    lengths = {"system_tokens": 100, "first_message_tokens": 50, "message_tokens": 20, "output_tokens": 7}
    trace = CHAT.generate(
        ChatSettings(turns=3, think_time=9, sessions=4, system_prompts=2, **lengths, **exact), 0
    )
    assert trace._requests.input_tokens.tolist() == [150, 177, 204] * 4
    assert np.diff(trace._requests.start_s.reshape(4, 3)) == pytest.approx(9)
    seen = seen_blocks(trace, np.arange(12)).reshape(4, 3)
    assert sorted(seen[:, 0]) == [0, 0, 100, 100] and seen[:, 1:].tolist() == [[150, 177]] * 4


def test_stated_means_hold_and_one_setting_moves_no_other():
    first, second = (
        CHAT.generate(ChatSettings(turns=4, think_time=60, output_tokens=n), 3) for n in (100, 900)
    )
    stats = trace_stats(second)
    means = [stats[name]["mean"] for name in ("requests_per_session", "gap_s", "output_tokens")]
    assert means == pytest.approx([4, 60, 900], rel=0.01)
    assert (first._requests.start_s == second._requests.start_s).all()
    assert CHAT.mean_prompt_tokens(ChatSettings()) == pytest.approx(
        kvsim.load_trace("chat")._requests.input_tokens.mean(), rel=0.05
    )


@pytest.mark.parametrize("skew", [0.58, 1.2])
def test_documents_have_the_stated_popularity_and_lengths_of_their_own(skew):
    trace = RAG.generate(RagSettings(200, skew, question_tokens=1, system_tokens=0, requests=50_000), 0)
    lengths = trace._requests.input_tokens  # which tell the documents apart, but for a rare tie
    counts = sorted(Counter(lengths.tolist()).values(), reverse=True)
    assert traffic_defaults.zipf_exponent(counts) == pytest.approx(skew, abs=0.03)
    assert lengths.mean() == pytest.approx(22_501, rel=0.001) and lengths.std() > 0.4 * lengths.mean()
    alike = np.flatnonzero(lengths == np.bincount(lengths).argmax())
    assert (common_blocks(trace, alike[:-1], alike[1:]) == lengths[alike[0]] - 1).all()


def test_the_documents_of_a_request_differ_and_follow_their_shares():
    chosen = _retrieve(np.array([0.6, 0.3, 0.1]), 50_000, 3, np.random.default_rng(0))
    assert (np.sort(chosen) == [0, 1, 2]).all()
    assert np.bincount(chosen[:, 0]) / 50_000 == pytest.approx([0.6, 0.3, 0.1], abs=0.01)
    assert (chosen[chosen[:, 0] == 0, 1] == 1).mean() == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize("load", [{"rate": 5}, {"concurrency": 4}])
def test_rag_is_measured_with_a_warm_cache(load):
    small = {"documents": 100, "document_tokens": 1000, "output_tokens": 2, "requests": 100}
    metrics = kvsim.run(SYSTEM | {"workload": {"trace": "rag", "rag": small}}, ensemble=0, **load).metrics
    assert (metrics["requests"], metrics["workload"]) == (100, "synthetic")
    assert (
        metrics["new_miss_tokens"] < 0.15 * metrics["prompt_tokens"]
    )  # the questions are 8%, and cold it is 40%


@pytest.mark.parametrize("trace", ["chat", "rag"])
def test_drawn_prompts_over_the_context_are_compacted(trace):
    settings = {"max_context_tokens": 32_000, "workload.duration": "20m", "workload.lead_in": 0}
    metrics = kvsim.run(SYSTEM, trace=trace, rate=0.2, settings=settings, ensemble=0).metrics
    assert metrics["compacted_requests"] and not metrics["rejected"]


def test_a_groups_prompts_come_in_a_cycle():
    fixed = {
        "input_tokens": 640,
        "prefix_tokens": 320,
        "prefix_groups": 2,
        "prompts_per_group": 3,
        "requests": 12,
    }
    scenario = SYSTEM | {"workload": {"trace": "fixed", "fixed": fixed}}
    hits = kvsim.run(scenario, concurrency=1, ensemble=0).requests["gpu_hit_tokens"].to_list()
    assert sorted(hits[:6]) == [0, 0, 320, 320, 320, 320] and hits[6:] == [640 - 64] * 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat.turns": 0.5}, "1 or more"),
        ({"chat.turns": 1e6}, "over the limit"),
        ({"chat.turns": 50, "chat.message_tokens": 10**8}, "Lower its lengths"),
        ({"rag.documents": 2, "rag.documents_per_request": 3}, "only 2 documents"),
        ({"rag.requests": 10**9}, "over the limit"),
        ({"fixed.requests": "3x"}, "a rate has none"),
    ],
)
def test_refusals(settings, message):
    trace = next(iter(settings)).partition(".")[0]
    with pytest.raises(kvsim.InputError, match=message):
        kvsim.run(SYSTEM | {"workload": settings}, trace=trace, rate=1)


def test_daily_users_become_a_rate_and_live_sessions(cli, tmp_path):
    """For a day, a session of two turns 100 s apart every 200 s; in one hour, three more between each two."""
    starts = [*range(0, 86_400, 200), *(36_000 + at for at in range(0, 3600, 50) if at % 200)]
    lines = (
        {
            "session_id": str(start),
            "timestamp": 1000 * (start + 100 * turn),
            "input_length": 9,
            "output_length": 1,
        }
        for start in starts
        for turn in range(2)
    )
    (path := tmp_path / "day.jsonl").write_text("\n".join(map(json.dumps, lines)))
    stats = json.loads(cli("trace", "stats", path, "--daily-users", 43_200, "--per-user", 4, "--json").out)
    demand, peak = stats["demand"], stats["peak_load"]
    assert (demand["mean_session_s"], demand["peak_rate"], demand["peak_live_sessions"]) == (101, 0.02, 3)
    assert peak["peak_factor"] == pytest.approx(24 * 72 / len(starts))
    rate = 2 * peak["peak_factor"]
    assert (peak["rate"], peak["requests_per_s"], peak["live_sessions"]) == pytest.approx(
        (rate, 2 * rate, 101 * rate)
    )
    assert "(from the trace)" in cli("trace", "stats", path, "--daily-users", 10).out
    assert "of 3 (assumed)" in cli("trace", "stats", "chat", "--daily-users", "1,000").out
    assert cli("trace", "stats", path, "--per-user", 2).code == 2
