"""Workloads as a user meets them: fixed lengths, a server's log, and recorded sessions."""

import tomllib

import polars as pl
import pytest

import kvsim
from kvsim.scenario.resolve import resolve
from kvsim.workload import GENERATORS
from tests.studies.toys import prompts

PRESET = "minimax-m2.5-h100"
pytestmark = pytest.mark.filterwarnings("ignore:the host tier is written")


def run_fixed(concurrency=4, **fixed):
    return kvsim.run(PRESET, trace="fixed", concurrency=concurrency, settings={"workload": {"fixed": fixed}})


def test_fixed_is_a_closed_loop_of_ten_requests_for_each_client():
    result = run_fixed(input_tokens=1000, output_tokens=20, length_ratio=0.8)
    sent, metrics = result.requests, result.metrics
    assert (len(sent), metrics["workload"], metrics["prefill_avoided"]) == (40, "synthetic", 0)
    assert 800 <= sent["prompt_tokens"].min() < 850 < 950 < sent["prompt_tokens"].max() <= 1000
    assert set(sent["output_tokens"]) == {16, 17, 18, 19, 20}
    ends_s = (sent["sent_s"] + sent["latency_s"]).sort().to_list()
    assert sent["sent_s"].to_list() == pytest.approx([0] * 4 + ends_s[:36])


def test_each_prefix_is_computed_once():
    metrics = run_fixed(1, requests=12, prefix_tokens=640, prefix_groups=3).metrics
    assert (metrics["gpu_hit_tokens"], metrics["prompt_tokens"]) == (9 * 640, 12 * 1024)


def test_fixed_keys_are_varied_saved_and_written_back(tmp_path):
    vary = {"workload.fixed.input_tokens": [128, 256]}
    table = kvsim.sweep(PRESET, trace="fixed", concurrency=[1, 2], vary=vary, out=tmp_path / "out").table
    assert sorted(table.select("mean_input_tokens", "requests").rows()) == [
        (tokens, requests) for tokens in (128, 256) for requests in (10, 20)
    ]
    assert kvsim.check(tmp_path / "out").passed
    scenario = resolve(PRESET, trace="fixed", settings={"workload.fixed.requests": "3x"})
    assert (
        GENERATORS["fixed"].settings_in(resolve(tomllib.loads(scenario.to_toml())))
        == GENERATORS["fixed"].settings_in(scenario)
        != GENERATORS["fixed"].settings_in(resolve(PRESET, trace="fixed"))
    )


@pytest.mark.parametrize(
    ("fixed", "message"), [({"prefix_tokens": 2000}, "raise input_tokens"), ({"requests": 3}, "too few")]
)
def test_impossible_fixed_settings_are_refused(fixed, message):
    with pytest.raises(kvsim.InputError, match=message):
        run_fixed(**fixed)


def test_stated_lengths_are_never_compacted():
    with pytest.warns(kvsim.KvsimWarning, match="context limit of 196,608"):
        assert run_fixed(input_tokens=200_000).metrics["rejected"] == 40


def test_timestamps_yield_to_the_users_concurrency_and_not_to_a_presets():
    log = prompts([1], [2], [3], gap_s=100)
    assert kvsim.run(PRESET, trace=log).requests["sent_s"].to_list() == [0, 100, 200]
    assert kvsim.sweep(PRESET, trace=log).table["concurrency"].to_list() == [None]
    with pytest.warns(kvsim.KvsimWarning, match="timestamps are ignored"):
        assert kvsim.run(PRESET, trace=log, concurrency=3).requests["sent_s"].max() == 0


@pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")
def test_an_imported_concurrency_yields_to_timestamps(tmp_path):
    log = prompts([1], [2], [3], gap_s=100)
    (imported,) = kvsim.import_recipe("vllm serve MiniMaxAI/MiniMax-M2.5 -tp 8", gpu="h100", concurrency=3)
    (file := tmp_path / "imported.toml").write_text(str(imported))
    for scenario in (imported, file):
        assert kvsim.run(scenario, trace=log).requests["sent_s"].to_list() == [0, 100, 200]
    (closed,) = kvsim.sweep(imported, trace=log, concurrency=3, out=tmp_path / "out").results
    assert closed.requests["sent_s"].max() == 0
    assert kvsim.check(tmp_path / "out", trace=log).passed


@pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")
def test_lmcache_inside_the_engine_fills_completely():
    """Forty documents, read twice, take 96% of the store. The stand-alone server evicts at 80%."""
    documents = [list(range(start, start + 20)) for start in range(0, 800, 20)] * 2
    log = pl.DataFrame({"timestamp": range(0, 800_000, 10_000), "hash_ids": documents})
    log = log.with_columns(input_length=20 * 512, output_length=1)
    size_gib = 40 * 20 * 512 * 147_456 / 0.96 / 2**30
    (imported,) = kvsim.import_recipe(
        f"LMCACHE_MAX_LOCAL_CPU_SIZE={size_gib} vllm serve Qwen/Qwen3-8B --kv-cache-memory-bytes 8G"
        """ --kv-transfer-config '{"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}'""",
        gpu="h100",
    )
    hits = [
        kvsim.run(imported, trace=log, settings={"host.scope": scope}, ensemble=0).metrics["host_hit"]
        for scope in (imported["host"]["scope"], "worker")
    ]
    assert hits == pytest.approx([0.5, 0], abs=0.02)


@pytest.mark.filterwarnings("ignore:.*output_length")
def test_a_trace_without_output_lengths_needs_a_stated_one():
    log = prompts([1], [2]).drop("output_length")
    with pytest.raises(kvsim.InputError, match=r"no output lengths.*workload\.output_tokens"):
        kvsim.plan(PRESET, trace=log)
    stated = kvsim.run(PRESET, trace=log, settings={"workload.output_tokens": 300})
    assert stated.metrics["mean_output_tokens"] == 300


def test_a_scenario_gives_a_table_its_block_size():
    log = pl.DataFrame({"timestamp": [0, 9], "input_length": 100, "output_length": 2, "hash_ids": [[1], [1]]})
    hits = [
        kvsim.run(PRESET, trace=log, settings={"workload.trace_block_size": size, "serving.block_size": 16})
        for size in (32, 64)
    ]
    assert [each._record.point.traces[0].block_size for each in hits] == [32, 64]


@pytest.fixture(scope="module")
def real_sessions(data):
    return kvsim.load_trace(data / "traces/kv-cache-tester.tar.xz")


def test_real_sessions_give_one_answer_on_any_seed(real_sessions):
    runs = [
        kvsim.run(PRESET, trace=real_sessions, concurrency=64, settings={"workload.seed": seed}).metrics
        for seed in (1, 2, 3)
    ]
    assert min(run["sessions_played"] for run in runs) > 650
    for name in ("total_tokens_per_s", "gpu_hit", "p50_ttft_s"):
        values = [run[name] for run in runs]
        assert min(values) < max(values) < 1.1 * min(values)


def test_a_model_with_an_ordinary_context_rejects_nothing(real_sessions):
    scenario = {"model": "llama-3.1-70b", "gpu": "h200", "precision": "fp8", "serving": {"tp": 8}}
    result = kvsim.run(scenario, trace=real_sessions, concurrency=16, settings={"workload.duration": "8h"})
    assert result.metrics["rejected"] == 0 < result.metrics["compactions"]
    assert result.requests.select(pl.col("prompt_tokens") + pl.col("output_tokens")).max().item() <= 131_072
