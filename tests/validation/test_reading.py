import json

import pytest

from kvsim import InputError, KvsimWarning
from kvsim.validation.points.base import COLUMNS
from kvsim.validation.points.read import SHIPPED_PATHS, read_points, shipped_points

CLEAN = """\
id,model,gpu,engine,concurrency,memory_fraction,host_gb_total,other_settings,gpu_hit,total_tokens_per_s,p50_ttft_s
a,kimi-k3,b300,vllm,64,0.92,1500,ep=8;mooncake_eviction_ratio=0.1,0.93,61205.5,0.25
b,kimi-k3,b300,vllm,1024,,,,0.875,1200000,
"""
SEMICOLONS = """\
id;model;gpu;engine;concurrency;memory_fraction;host_gb_total;other_settings;gpu_hit;total_tokens_per_s;p50_ttft_s
a;kimi-k3;b300;vllm;64;0,92;1.500;"ep=8;mooncake_eviction_ratio=0,1";0,93;61.205,5;0,25
b;kimi-k3;b300;vllm;1.024;;;;0,875;1 200 000;
"""
HEADER, *ROWS = CLEAN.splitlines()
VARIANTS = {
    "bom-crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16-tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": SEMICOLONS,
    "sep-line": "sep=;\n" + SEMICOLONS,
    "title": "Runs by concurrency, November\n\n" + CLEAN,
    "blank-rows": CLEAN.replace("\n", "\n\n,,,,,,,,,,\n"),
    "header-case": HEADER.upper().replace("_", " ") + "\n" + "\n".join(ROWS),
    "repeated-header": "\n".join((HEADER, ROWS[0], "# a second batch", HEADER, ROWS[1])),
    "padding": CLEAN.replace(",", " , ").replace("\n", ",,\n"),
    "units": CLEAN.replace("0.93", "93%").replace("1500", "1.5 TB").replace("0.25", "250 ms"),
    "floats": CLEAN.replace(",64,", ",64.0,").replace("1200000", "1.2E+06").replace("1500", "1500gb"),
    "thousands": CLEAN.replace("1024", '"1,024"').replace("61205.5", '"61,205.5"'),
    "placeholders": CLEAN.replace(",,,,", ",N/A,-,,").replace("vllm", "vLLM"),
    "reordered": "\n".join(",".join(reversed(line.split(","))) for line in CLEAN.splitlines()),
}


def read(tmp_path, content, **options):
    path = tmp_path / "points.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(point.id, point.setup, point.measured) for point in read_points(path, **options)]


def test_cells_are_read_in_their_units(tmp_path):
    _, setup, measured = read(tmp_path, CLEAN)[0]
    assert measured == {"gpu_hit": 0.93, "total_tokens_per_s": 61205.5, "p50_ttft_s": 0.25}
    assert (setup.columns["concurrency"], setup.columns["host_gb_total"]) == (64, 1500)
    assert setup.other == {"ep": "8", "mooncake_eviction_ratio": "0.1"}


@pytest.mark.parametrize("name", VARIANTS)
def test_an_ordinary_variant_reads_as_the_clean_table(tmp_path, name):
    assert read(tmp_path, VARIANTS[name]) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n", "no header"),
        (HEADER, "no points"),
        (CLEAN.replace("0.93", "93"), "line 2: gpu_hit: expected a fraction"),
        (CLEAN.replace("1024", "-4"), "line 3: concurrency"),
        (CLEAN.replace("1024", ""), "line 3: concurrency is empty"),
        (CLEAN.replace("0.25", "fast"), "line 2: p50_ttft_s"),
        (CLEAN.replace("0.25", "0,25"), "line 2: has 12 cells"),
        (CLEAN[:-18], "line 3: .* cut short"),
        (CLEAN.replace("b,kimi", '"b,kimi'), "line 3"),
        (CLEAN.replace("p50_ttft_s", "GPU hit"), "names gpu_hit twice"),
        ("concurrency;p50_ttft_s\n8;1,250\n", "line 2: p50_ttft_s: 1,250 could be a fraction or thousands"),
        ('{"request_metrics": ', "not valid JSON"),
        ('{"hello": 1}', "not a result of `vllm bench serve`"),
    ],
)
def test_a_broken_table_names_the_file_and_the_place(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"points\.csv.*{message}"):
        read(tmp_path, content)


def test_skip_bad_drops_broken_rows_and_counts_them(tmp_path):
    with pytest.warns(KvsimWarning, match="dropped 1 broken row"):
        assert [name for name, *_ in read(tmp_path, CLEAN.replace("0.93", "93"), skip_bad=True)] == ["b"]


@pytest.mark.parametrize(
    "cells",
    [
        ("2026-08-11 09:30", "2026/11/21"),
        ("11/08/2026", "21/11/2026"),
        ("8/11/26", "11/21/26"),
        ("11.08.2026", "21 Nov 2026"),
        ("46245", "46347"),
    ],
)
def test_dates_are_read_as_spreadsheets_write_them(tmp_path, cells):
    points = read(tmp_path, "concurrency,date\n" + "".join(f"1,{cell}\n" for cell in cells))
    assert [setup.columns["date"] for _, setup, _ in points] == ["2026-08-11", "2026-11-21"]


def test_an_ambiguous_date_is_not_guessed(tmp_path):
    with pytest.warns(KvsimWarning, match="line 2: the date 8/11/2026 is unclear"):
        assert read(tmp_path, "concurrency,date\n1,8/11/2026\n")[0][1].columns["date"] == "8/11/2026"


def test_a_misspelt_column_is_pointed_out(tmp_path):
    with pytest.warns(KvsimWarning, match="did you mean memory_fraction"):
        read(tmp_path, CLEAN.replace("memory_fraction", "memory_fracton"))


@pytest.mark.parametrize("path", SHIPPED_PATHS.values())
def test_every_column_of_the_shipped_tables_is_known(path):
    assert set(path.read_text(encoding="utf-8").partition("\n")[0].split(",")) <= set(COLUMNS)


@pytest.mark.parametrize(
    ("pattern", "tolerance"),
    [
        ("agg/*tp4_conc16_*", 1e-4),
        ("aiperf/*conc16_*", 0.005),
        ("aiperf/*conc16_*/profile_export_aiperf.json", 0.005),
        ("aiperf/*conc16_*/profile_export_aiperf.csv", 0.005),
    ],
)
def test_result_files_give_the_figures_of_their_row(data, pattern, tolerance):
    (point,) = read_points(list((data / "measured" / "raw").glob(pattern)))
    row = next(point for point in shipped_points() if point.id == "kimik2.7-mi355x-vllm-tp4-lmcache-c16")
    expected = {name: value for name, value in row.measured.items() if name != "peak_kv_usage"}
    assert {name: point.measured[name] for name in expected} == pytest.approx(expected, rel=tolerance)


def test_folders_of_result_files_give_a_point_for_each(data):
    raw = data / "measured" / "raw"
    assert sorted(point.lanes for point in read_points(raw / "agg")) == [1, 4, 4, 8, 8, 16, 32]
    assert sorted(point.lanes for point in read_points(raw / "aiperf")) == [1, 4, 8, 16, 32]


def test_sglang_server_metrics_are_split_by_cache_source(tmp_path):
    summary = {"request_count": {"avg": 3}, "input_config": {"loadgen": {"concurrency": 2}}}
    (tmp_path / "profile_export_aiperf.json").write_text(json.dumps(summary))
    (tmp_path / "server_metrics_export.csv").write_text(
        "Endpoint,Type,Metric,total,cache_source\n"
        "a,counter,sglang:prompt_tokens,1000,\n"
        "a,counter,sglang:cached_tokens,600,device\n"
        "a,counter,sglang:cached_tokens,200,host\n"
        "a,counter,sglang:cached_tokens,50,storage\n"
    )
    assert read_points(tmp_path)[0].measured == {"gpu_hit": 0.6, "host_hit": 0.25, "requests": 3}
