"""The files are cut down to the keys that matter, and spelt as the tools' source writes them."""

import json

import pytest

import kvsim
from kvsim import InputError
from kvsim.validation.points.read import read_points
from kvsim.validation.row_scenario import row_scenario, table_context
from kvsim.workload import GENERATORS

SCENARIO = {"model": "llama-3.1-8b", "gpu": "h100"}
TOTALS = {"duration": 20.0, "completed": 80, "total_input_tokens": 81920, "total_output_tokens": 10240}
TIMES = {"mean_ttft_ms": 90.0, "median_ttft_ms": 60.0, "mean_tpot_ms": 8.0, "mean_itl_ms": 80.0}
VLLM = TOTALS | TIMES | {"num_prompts": 80, "request_rate": "inf", "max_concurrency": 8, "failed": 0}
SGLANG = TOTALS | TIMES | {"dataset_name": "random", "request_rate": float("inf"), "max_concurrency": 8}
SGLANG |= {"random_range_ratio": 1.0, "concurrency": 7.6, "accept_length": None, "server_info": None}
AIPERF = {
    "request_count": {"unit": "requests", "avg": 80},
    "input_sequence_length": {"unit": "tokens", "avg": 1024, "std": 0},
    "output_sequence_length": {"unit": "tokens", "avg": 128},
    "time_to_first_token": {"unit": "ms", "avg": 90},
    "inter_token_latency": {"unit": "ms", "avg": 8},
}
WARMUP = {"name": "warmup", "kind": "warmup", "type": "concurrency", "concurrency": 1}
PHASE = {"name": "profiling", "kind": "profiling", "type": "concurrency", "concurrency": 8}


def aiperf(phase=(), **dataset):
    config = {"phases": [WARMUP, PHASE | dict(phase)], "datasets": [{"type": "synthetic"} | dataset]}
    return AIPERF | {"input_config": config}


@pytest.fixture
def write(tmp_path):
    def write(*runs):
        (tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, runs)))
        return tmp_path / "runs.jsonl"

    return write


def built(sources, scenario=SCENARIO, **settings):
    (point,) = read_points(sources)
    return point, row_scenario(point.setup, table_context([point], scenario, settings=settings)).scenario


@pytest.mark.parametrize(
    "run", [VLLM, SGLANG, aiperf(), AIPERF | {"input_config": {"loadgen": {"concurrency": 8}}}]
)
def test_each_tool_gives_its_lengths_concurrency_and_times(write, run):
    point, scenario = built(write(run), SCENARIO | {"extends": "minimax-m2.5-h100"})
    fixed = GENERATORS["fixed"].settings_in(scenario)
    assert (scenario.workload.trace, scenario.concurrency) == ("fixed", 8)
    assert (fixed.input_tokens, fixed.output_tokens, fixed.requests.amount) == (1024, 128, 80)
    assert (point.measured["mean_ttft_s"], point.measured["mean_itl_s"]) == pytest.approx((0.09, 0.008))


def test_appended_runs_are_points_and_one_that_is_refused_stops_no_other(write):
    path = write(VLLM, VLLM | {"ramp_up_strategy": "linear"}, VLLM | {"max_concurrency": None})
    table = kvsim.compare(path, scenario=SCENARIO).table
    assert table["id"].to_list() == ["runs-1", "runs-2", "runs-3"]
    assert table["concurrency"].to_list() == [8, 8, 80]
    assert table["predicted_requests"].to_list() == [80, None, 80]
    assert "ramp" in table["error"][1]


@pytest.mark.parametrize(
    "run",
    [
        SGLANG | {"random_range_ratio": 0.6},
        VLLM | {"input_lens": [768 + round(512 * (at + 0.5) / 80) for at in range(80)]},
        aiperf() | {"input_sequence_length": {"avg": 1024, "std": 147.8}},
    ],
)
def test_the_spread_of_the_lengths_is_kept(write, run):
    fixed = GENERATORS["fixed"].settings_in(built(write(run))[1])
    assert (fixed.input_tokens, fixed.output_tokens, fixed.length_ratio) == pytest.approx(
        (1280, 160, 0.6), 0.01
    )


@pytest.mark.parametrize(
    ("run", "prefixes"),
    [
        (
            SGLANG
            | {"dataset_name": "generated-shared-prefix", "gsp_system_prompt_len": 900, "gsp_num_groups": 5},
            (900, 5),
        ),
        (aiperf(prefix_prompts={"pool_size": 5, "length": 900}), (900, 5)),
        (aiperf(entries=20), (1024, 20)),
    ],
)
def test_shared_prefixes_and_repeated_prompts_are_kept(write, run, prefixes):
    fixed = GENERATORS["fixed"].settings_in(built(write(run))[1])
    assert (fixed.prefix_tokens, fixed.prefix_groups) == prefixes


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (VLLM | {"completed": 70, "failed": 10}, "10 of its 80 requests failed"),
        (VLLM | {"completed": 0}, "none of its requests"),
        (VLLM | {"ramp_up_strategy": "linear"}, "ramp"),
        (SGLANG | {"request_rate": "trace"}, "timetable"),
        (SGLANG | {"dataset_name": "generated-shared-prefix"}, "prefix_tokens"),
        (SGLANG | {"dataset_name": "image"}, "images"),
        (aiperf({"type": "poisson", "rate": 3, "rate_ramp": {"duration": 10}}), "ramp"),
        (AIPERF, "workload.concurrency=N"),
        (VLLM | {"mean_tpot_ms": "fast"}, "runs.jsonl: mean_tpot_ms"),
    ],
)
def test_a_run_that_cannot_be_modelled_is_refused_by_name(write, run, reason):
    with pytest.raises(InputError, match=reason):
        built(write(run), SCENARIO | {"workload.concurrency": [16, 32]})


def test_sglangs_own_arguments_win_over_the_scenario_and_its_key_stays_out(write):
    info = {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True, "chunked_prefill_size": 4096}
    info |= {"max_running_requests": 64, "max_total_num_tokens": 200_000, "api_key": "hunter2"}
    point, scenario = built(write(SGLANG | {"server_info": info}))
    serving = scenario.serving
    assert (scenario.engine, serving.tp, serving.dp, serving.chunk_tokens) == ("sglang", 2, 2, 4096)
    assert (serving.max_running.amount, serving.kv_pool.amount) == (32, 200_000)
    assert "hunter2" not in repr(point)


def scrape(engine, requests, in_flight=0, hits=0, stamp=""):
    """A server that has served `requests` of 1,024 and 129 tokens."""
    running = {"vllm": "num_requests_running", "sglang": "num_running_reqs"}[engine]
    samples = {
        "prompt_tokens_total{": 1024 * requests,
        "generation_tokens_total{": 129 * requests,
        "time_to_first_token_seconds_count{": requests,
        "time_to_first_token_seconds_sum{": 0.09 * requests,
        "e2e_request_latency_seconds_count{": requests,
        "e2e_request_latency_seconds_sum{": (0.09 + 128 * 0.008) * requests,
        running + "{": in_flight,
        'prompt_tokens_by_source_total{source="local_compute",': (1024 - 3 * hits) * requests,
        'prompt_tokens_by_source_total{source="local_cache_hit",': 2 * hits * requests,
        'prompt_tokens_by_source_total{source="external_kv_transfer",': hits * requests,
        'cached_tokens_total{cache_source="device",': 2 * hits * requests,
        'cached_tokens_total{cache_source="host",': hits * requests,
    }
    lines = (f'{engine}:{name}model_name="m"}} {value} {stamp}' for name, value in samples.items())
    return f"# TYPE {engine}:prompt_tokens_total counter\n" + "\n".join(lines) + "\n"


@pytest.fixture
def write_scrapes(tmp_path):
    def write(*texts):
        for at, text in enumerate(texts):
            (tmp_path / f"{at}.txt").write_text(text)
        return sorted(tmp_path.glob("*.txt"))

    return write


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_two_scrapes_give_what_happened_between_them(write_scrapes, engine):
    paths = write_scrapes(scrape(engine, 20, 8, 256, 1_000_000), scrape(engine, 100, 8, 256, 1_020_000))
    with pytest.raises(InputError, match="share prefixes"):
        built(paths)
    point, scenario = built(paths, **{"workload.fixed.prefix_tokens": 768})
    assert (
        scenario.engine,
        scenario.concurrency,
        GENERATORS["fixed"].settings_in(scenario).output_tokens,
    ) == (
        engine,
        8,
        129,
    )
    expected = {"requests": 80, "gpu_hit": 0.5, "host_hit": 0.25, "mean_ttft_s": 0.09, "mean_itl_s": 0.008}
    assert {name: point.measured[name] for name in expected} == pytest.approx(expected)
    assert point.measured["output_tokens_per_s"] == pytest.approx(80 * 129 / 20)


def test_scrapes_of_an_idle_server_need_a_concurrency_and_give_no_throughput(write_scrapes):
    paths = write_scrapes(scrape("vllm", 0), scrape("vllm", 80))
    with pytest.raises(InputError, match=r"workload\.concurrency=N"):
        built(paths)
    point, scenario = built(paths, **{"workload.concurrency": 8})
    assert scenario.concurrency == 8 and "total_tokens_per_s" not in point.measured


@pytest.mark.parametrize(
    ("texts", "reason"),
    [
        ([scrape("vllm", 80)], "Give two"),
        ([scrape("vllm", 80), scrape("vllm", 20)], "restarted"),
        ([scrape("vllm", 80), scrape("vllm", 80)], "no request finished"),
        ([scrape("vllm", 20), scrape("sglang", 80)], "more than one engine"),
        ([scrape("vllm", 20), scrape("vllm", 80)[:-30]], "1.txt: is not in Prometheus"),
    ],
)
def test_scrapes_that_are_no_pair_are_refused(write_scrapes, texts, reason):
    with pytest.raises(InputError, match=reason):
        read_points(write_scrapes(*texts))


def test_a_table_whose_rows_begin_like_metrics_is_a_table(write_points):
    (point,) = read_points(write_points({"id": "vllm_run 1", "concurrency": 4}))
    assert point.id == "vllm_run 1"
