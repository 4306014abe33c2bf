"""Which workload a measured row is set against."""

import json

import pytest

import kvsim
from kvsim import InputError
from kvsim.validation.points.read import read_points, shipped_points
from kvsim.validation.row_scenario import row_scenario, table_context
from kvsim.workload import GENERATORS

SYSTEM = {"model": "llama-3.1-8b", "gpu": "h100", "engine": "vllm", "concurrency": 4}
SYSTEM_SCENARIO = {"model": "qwen3-32b", "gpu": "h100"}
FIXED = SYSTEM | {"input_tokens": 1024, "output_tokens": 64}
MEANS = SYSTEM | {"mean_input_tokens": 1024, "mean_output_tokens": 64}


@pytest.fixture
def build(write_points):
    def build(row, **context):
        points = read_points(write_points(row))
        return row_scenario(points[0].setup, table_context(points, **context))

    return build


def test_every_shipped_fixed_length_row_runs_with_its_own_settings():
    points, context = shipped_points("fixed-length"), table_context([])
    for point in {point.sweep: point for point in points}.values():
        row, columns = row_scenario(point.setup, context), point.setup.columns
        fixed, serving = GENERATORS["fixed"].settings_in(row.scenario), row.scenario.serving
        assert fixed.input_tokens == columns["input_tokens"]
        assert fixed.length_ratio == columns.get("length_ratio", 1)
        assert (serving.tp, serving.ep, serving.prefix_caching) == (columns["tp"], columns["ep"], False)
        assert serving.memory_fraction == columns.get("memory_fraction") and not row.ignored, point.id


def test_the_published_table_reads_as_it_is_and_says_why_rows_are_not_predicted(data):
    points = read_points(data / "fixed-length" / "points.csv")
    assert len(points) == 1019 and not any(point.setup.other for point in points)
    setup = next(point.setup for point in points if point.setup.columns["draft_tokens"])
    with pytest.raises(InputError, match="acceptance_length"):
        row_scenario(setup, table_context([]))


def test_a_peers_predictions_are_no_input(write_points):
    plain, with_peer = read_points(write_points(FIXED, FIXED | {"peer_itl_s": 0.02, "peer_ttft_s": 0.3}))
    assert (plain.setup, plain.measured) == (with_peer.setup, with_peer.measured)
    assert with_peer.peer == {"mean_itl_s": 0.02, "mean_ttft_s": 0.3}


@pytest.mark.parametrize(
    ("row", "context"),
    [
        (MEANS, {}),
        (MEANS, {"base": "minimax-m2.5-h100"}),
        (MEANS, {"base": SYSTEM_SCENARIO | {"workload.trace": "fixed"}}),
        (SYSTEM | {"mean_input_tokens": 1024, "total_tokens_per_s": 1700, "output_tokens_per_s": 100}, {}),
    ],
)
def test_a_row_with_short_lengths_is_run_with_them(build, row, context):
    built = build(row, **context)
    fixed = GENERATORS["fixed"].settings_in(built.scenario)
    assert (built.scenario.workload.trace, fixed.input_tokens, fixed.output_tokens) == ("fixed", 1024, 64)
    assert "workload.fixed.input_tokens=1024 (from its mean length)" in built.assumed


@pytest.mark.parametrize(
    ("row", "context", "cure"),
    [
        (SYSTEM | {"mean_input_tokens": 1024}, {}, "add input_tokens and output_tokens"),
        (SYSTEM | {"total_tokens_per_s": 200, "output_tokens_per_s": 100}, {}, "for each output token"),
        (MEANS | {"gpu_hit": 0.5}, {}, "prefix_tokens"),
        (FIXED | {"gpu_hit": 0.5}, {}, "prefix_tokens"),
        (MEANS, {"trace": "agentx"}, "no --trace"),
        (FIXED, {"trace": "agentx"}, "no --trace"),
        (MEANS | {"mean_input_tokens": 128_000, "mean_output_tokens": 1000}, {}, "--trace fixed"),
        (FIXED | {"corpus": "agentx"}, {}, "both corpus"),
        (SYSTEM | {"input_tokens": 1024}, {}, "add output_tokens"),
        (FIXED | {"rate": 0}, {}, "rate: expected a rate"),
    ],
)
def test_a_row_whose_workload_is_in_doubt_is_refused(build, row, context, cure):
    with pytest.raises(InputError, match=cure):
        build(row, **context)


def test_long_prompts_with_hits_are_agentx(build):
    row = MEANS | {"mean_input_tokens": 128_000, "mean_output_tokens": 1000, "gpu_hit": 0.9}
    assert build(row).scenario.workload.trace == "agentx"


def test_a_corpus_that_the_lengths_contradict_is_flagged_and_not_scored(write_points, shipped_rows):
    row = shipped_rows["dsv41flash-h200-vllm-tp8-c16"] | {"mean_input_tokens": 1024}
    comparison = kvsim.compare(write_points(row), seeds=1)
    assert "it had 1,024 input tokens" in comparison.table["audit"].item()
    assert comparison.scores["points"].sum() == 0


def test_a_config_file_stands_for_a_model_that_the_catalog_lacks(tmp_path, write_points):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 20,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "vocab_size": 32000,
        "max_position_embeddings": 8192,
        "torch_dtype": "bfloat16",
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    path = write_points(FIXED | {"model": "acme-1b", "precision": "fp8"})
    (row,) = kvsim.compare(path, settings={"model": str(tmp_path / "config.json")}).table.to_dicts()
    assert (row["predicted_mean_input_tokens"], row["predicted_requests"], row["ignored"]) == (1024, 40, None)


def test_a_replay_of_sessions_keeps_the_harness_unless_the_user_says_otherwise(build):
    row = SYSTEM | {"corpus": "agentx"}
    workload = build(row).scenario.workload
    assert (workload.driver, workload.overflow) == ("agentx", "reject")
    workload = build(row, base=SYSTEM_SCENARIO | {"workload.driver": "sessions"}).scenario.workload
    assert (workload.driver, workload.overflow) == ("sessions", "reject")
