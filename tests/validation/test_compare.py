import csv
import json
from collections import Counter
from pathlib import Path

import polars as pl
import pytest

import kvsim
from kvsim.validation import row_scenario
from kvsim.validation.points.base import MEASURED
from kvsim.validation.scores import scores

SMALL = (
    "dsv41flash-h200-vllm-tp8-c16",
    "kimik2.7-mi355x-vllm-tp4-lmcache-c16",
    "dsv41flash-h100-sglang-dep8-c8",
)
MISLABELLED = Path(__file__).parents[1] / "fixtures" / "points" / "synthetic-mislabelled.csv"
KIMI = {"model": "kimi-k2.7", "gpu": "mi355x", "serving.tp": 4, "workload.trace": "agentx-256k"}


def predictions(path, **options):
    return kvsim.compare(path, seeds=1, ensemble=0, **options).table.select(
        "^predicted_.*$", "assumed", "ignored"
    )


def test_measured_columns_never_feed_a_prediction(write_points, shipped_rows):
    rows = [shipped_rows[name] for name in SMALL]
    expected = predictions(write_points(*rows))
    assert expected["predicted_total_tokens_per_s"].min() > 0
    for filler in ("", "0.5"):
        renamed = (
            row | dict.fromkeys(MEASURED, filler) | {"id": f"x{at}", "sweep": "x"}
            for at, row in enumerate(rows)
        )
        assert predictions(write_points(*renamed)).equals(expected)


def test_the_hit_window_is_a_setting(write_points, shipped_rows):
    rows = (shipped_rows[SMALL[0]] | {"hit_window": window} for window in ("profile", "with-warmup"))
    profile, with_warmup = predictions(write_points(*rows))["predicted_gpu_hit"]
    assert profile > with_warmup


def test_one_bad_row_stops_no_other_and_text_stays_text(tmp_path, cli, write_points, shipped_rows):
    good = shipped_rows[SMALL[0]]
    path = write_points(good | {"id": "=1+1"}, good | {"id": "<b>odd</b>", "model": "kimi-k9"})
    result = cli("compare", path, "--seeds", 2, "--out", tmp_path / "out")
    assert result.code == 1 and "kimi-k9" in result.out and "stand-in" in result.out
    with (tmp_path / "out" / "points.csv").open(newline="") as file:
        first, second = csv.DictReader(file)
    assert "<b>odd</b>" not in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert (first["id"], first["audit"], first["error"]) == ("'=1+1", "", "")
    assert (
        float(first["predicted_gpu_hit_low"])
        < float(first["predicted_gpu_hit"])
        == pytest.approx(0.962, abs=0.01)
    )
    assert float(first["predicted_gpu_hit_std"]) > 0 and "serving.chunk_tokens=8192" in first["assumed"]
    assert not second["predicted_gpu_hit"] and "neither in the catalog" in second["error"]


def test_a_folder_that_holds_something_else_is_kept(tmp_path, cli, write_points, shipped_rows):
    path = write_points(shipped_rows[SMALL[0]])
    before = path.read_text()
    assert cli("compare", path, "--out", tmp_path).code == 2
    assert path.read_text() == before


def test_result_files_need_a_scenario_and_are_checked_against_it(data, cli):
    (path,) = (data / "measured" / "raw" / "agg").glob("*tp4_conc16_*")
    refused = cli("compare", path)
    assert refused.code == 2 and "--scenario" in refused.err
    tiered = KIMI | {"host.backend": "lmcache", "host.size": "1199GiB", "workload.pacing": "gap-cut"}
    (row,) = kvsim.compare(path, scenario=tiered, seeds=1, ensemble=0).table.to_dicts()
    assert (row["concurrency"], row["audit"]) == (16, None)
    assert row["predicted_host_hit"] == pytest.approx(row["host_hit"], abs=0.2)
    assert (
        "offload is labelled dram"
        in kvsim.compare(path, scenario=KIMI, seeds=1, ensemble=0).table["audit"].item()
    )


def test_scores_follow_their_definitions():
    table = pl.DataFrame(
        {
            "concurrency": [16, 32, 64, 8],
            "under_pressure": [False, True, True, False],
            "hits_scored": [True, True, False, True],
        }
        | dict.fromkeys(("gpu_hit", "prefill_avoided"), (0.9, 0.5, 0.1, 0.9))
        | dict.fromkeys(("predicted_gpu_hit", "predicted_prefill_avoided"), (0.92, 0.4, 0.9, 0.1))
        | dict.fromkeys(("total_tokens_per_s", "mean_itl_s", "p50_ttft_s"), (100.0, 100.0, 100.0, None))
        | {
            f"predicted_{name}": [101.0, 90.0, 200.0, 5.0]
            for name in ("total_tokens_per_s", "mean_itl_s", "p50_ttft_s")
        }
    )
    found = {
        (group, metric): (points, error) for group, metric, points, error, _ in scores(table).iter_rows()
    }
    assert found["all", "gpu_hit"] == (2, pytest.approx(0.06))
    assert found["all", "total_tokens_per_s"] == (3, pytest.approx(0.1))
    assert found["under_pressure", "gpu_hit"] == (1, pytest.approx(0.1))
    assert found["low_concurrency", "mean_itl_s"] == (0, None)


@pytest.fixture(scope="module")
def mislabelled_rows():
    with MISLABELLED.open(newline="") as file:
        return list(csv.DictReader(line for line in file if not line.startswith("#")))


def test_offloaded_runs_shown_as_gpu_only_are_flagged(cli):
    result = cli("compare", MISLABELLED, "--seeds", 1, "--ensemble", 0, "--json")
    audits = {row["concurrency"]: row["audit"] for row in json.loads(result.out)}
    assert audits.pop(4) is None and list(audits) == [128, 256, 512]
    assert all("copied hit rates" in audit and "host tier mooncake" in audit for audit in audits.values())
    # At 512 the prefill worker has twice the GPUs, and its pools alone come close to the rate.
    assert all(
        "out of reach" in audits[lanes] and "fits is DRAM offload" in audits[lanes] for lanes in (128, 256)
    )


def test_host_hits_without_a_tier_are_flagged(write_points, mislabelled_rows):
    row = mislabelled_rows[1] | {"gpu_hit": "0.2", "host_hit": "0.75"}
    assert (
        "host hits of 75.0% with no tier"
        in kvsim.compare(write_points(row), seeds=1, ensemble=0).table["audit"].item()
    )


def test_dram_that_differs_from_what_the_ranks_allocate_is_flagged(write_points, shipped_rows):
    row = shipped_rows["kimik3-b300-vllm-tp8-dcp8-mooncake-c16"]
    rows = (
        row,
        row | {"host_gb_total": "1499"},
        row | {"other_settings": "host_budget_gb=2249"},
        row | {"gpus": "4"},
    )
    fine, total, budget, gpus = kvsim.compare(write_points(*rows), seeds=1, ensemble=0).table["audit"]
    assert fine is None
    assert "reported DRAM is 1499 GB" in total and "fits is 2414 GB" in total
    assert "larger than its budget" in budget and "fits is 2414 GB" in budget
    assert "GPU count is labelled 4" in gpus


def test_a_point_is_deployed_once_and_its_trace_built_once(monkeypatch, write_points, shipped_rows):
    calls = Counter()

    def count(name):
        real = getattr(row_scenario, name)
        monkeypatch.setattr(row_scenario, name, lambda *args: calls.update([name]) or real(*args))

    count("deploy")
    count("scenario_trace")
    # With no corpus, its lengths are checked against the trace before it is replayed.
    path = write_points(shipped_rows[SMALL[0]] | {"corpus": ""})
    assert predictions(path, trace="agentx")["predicted_total_tokens_per_s"].item() > 0
    assert calls == {"deploy": 1, "scenario_trace": 1}
