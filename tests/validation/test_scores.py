import polars as pl
import pytest

import kvsim
from kvsim.validation.points.read import shipped_points
from kvsim.validation.scores import cliff_positions, peer_scores, tier_gains


def test_runs_pair_up_when_only_the_tier_and_the_date_differ():
    keys = {point.id: point.setup.without_tier for point in shipped_points()}
    assert keys["qwen3.5-b200-vllm-tp4-c48"] == keys["qwen3.5-b200-vllm-tp4-offloading-c48"]
    alone = keys["kimik2.7-mi355x-vllm-tp4-fp8kv-c32"]
    assert alone == keys["kimik2.7-mi355x-vllm-tp4-fp8kv-lmcache-c32"]
    assert alone not in (
        keys["kimik2.7-mi355x-vllm-tp4-lmcache-c32"],
        keys["kimik2.7-mi355x-vllm-tp4-fp8kv-c16"],
    )


def test_a_gain_is_in_total_throughput_or_else_in_output_throughput():
    table = pl.DataFrame(
        {
            "id": list("abcde"),
            "pair": list("xxyyz"),
            "concurrency": 8,
            "host_backend": ["none", "hicache", "none", "hicache", "hicache"],
            "total_tokens_per_s": [100, 300, 100, None, 1],
            "predicted_total_tokens_per_s": [100, 240, 100, 900, 1],
            "output_tokens_per_s": [1, 9, 1, 2, 1],
            "predicted_output_tokens_per_s": [1, 9, 1, 3, 1],
        }
    )
    assert tier_gains(table).select("id", "id_without", "gain", "error").rows() == [
        ("b", "a", 3, pytest.approx(-0.2)),
        ("d", "c", 2, pytest.approx(0.5)),
    ]


@pytest.mark.parametrize(
    ("measured", "predicted", "expected"),
    [
        ((0.95, 0.75, 0.2), (0.95, 0.95, 0.75), [(16, 64, 3, False)]),
        ((0.95, 0.75, 0.2), (0.95, 0.95, 0.95), [(16, 128, 7, True)]),
        ((0.95, 0.95, 0.95), (0.5, 0.4, 0.3), [(128, 8, -0.9375, True)]),
        ((0.95, 0.95, 0.95), (0.95, 0.95, 0.9), []),
        ((0.5, 0.4, 0.3), (0.6, 0.5, 0.4), []),
    ],
)
def test_the_cliff_is_interpolated_and_one_outside_the_sweep_gives_a_bound(measured, predicted, expected):
    table = pl.DataFrame({"concurrency": [8, 32, 128], "gpu_hit": measured, "predicted_gpu_hit": predicted})
    table = table.reverse().with_columns(
        sweep=pl.lit("s"),
        workload=pl.lit("real"),
        hits_scored=True,
        theoretical_hit=0.95,
        predicted_theoretical_hit=0.95,
    )
    assert cliff_positions(table).drop("sweep").rows() == [pytest.approx(row) for row in expected]


def test_the_peer_is_scored_on_the_points_that_both_predict():
    table = pl.DataFrame(
        {
            "mean_itl_s": [1.0] * 4,
            "predicted_mean_itl_s": [1.1, 0.7, None, 9],
            "peer_mean_itl_s": [1.2, 1.0, 9, None],
        }
        | dict.fromkeys(
            ("mean_ttft_s", "predicted_mean_ttft_s", "peer_mean_ttft_s"), pl.Series([None] * 4, dtype=float)
        )
    )
    ((metric, *figures),) = peer_scores(table).rows()
    assert (metric, figures) == ("mean_itl_s", pytest.approx([2, 0.2, 0.2, 0.1, 0.1]))


def test_fixed_length_points_are_scored_at_any_concurrency_and_get_a_report(tmp_path, write_points):
    row = {"model": "llama-3.1-8b", "gpu": "h100", "engine": "vllm", "input_tokens": 512, "output_tokens": 32}
    row |= {"mean_ttft_s": 0.05, "mean_itl_s": 0.008, "peer_itl_s": 0.01}
    path = write_points(row | {"concurrency": 4}, row | {"concurrency": 32})
    comparison = kvsim.compare(path, out=tmp_path / "out")
    scored = comparison.scores.filter(pl.col("points") > 0).select("group", "metric", "points").rows()
    assert scored == [("fixed_length", "mean_itl_s", 2), ("fixed_length", "mean_ttft_s", 2)]
    for text in (str(comparison), (tmp_path / "out" / "report.html").read_text(encoding="utf-8")):
        assert "25.0%" in text and "Mean TTFT" in text

    kvsim.compare(path, out=tmp_path / "out")
    with pytest.raises(kvsim.InputError, match="--overwrite"):
        kvsim.compare(path, out=tmp_path / "out", seeds=2)
    assert kvsim.compare(path, out=tmp_path / "out", seeds=2, overwrite=True).table["seeds"].to_list() == [
        2,
        2,
    ]


def test_a_pair_gets_a_range_for_its_gain_unless_the_ensemble_is_off(write_points):
    row = {"model": "qwen3-32b", "gpu": "h100", "engine": "vllm", "concurrency": 2, "pool_gib_per_rank": 4}
    row |= {
        "input_tokens": 4096,
        "output_tokens": 2,
        "prefix_tokens": 4000,
        "prefix_groups": 10,
        "prompts": 60,
    }
    tiered = row | {"host_backend": "offloading", "host_gb_total": 100, "total_tokens_per_s": 3}
    path = write_points(row | {"host_backend": "none", "total_tokens_per_s": 1}, tiered)
    (pair,) = kvsim.compare(path).gains.to_dicts()
    assert pair["gain"] == 3
    assert (
        1
        < pair["predicted_throughput_gain_low"]
        < pair["predicted_gain"]
        < pair["predicted_throughput_gain_high"]
    )
    assert kvsim.compare(path, ensemble=0).gains["predicted_throughput_gain_low"].item() is None
