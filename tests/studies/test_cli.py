import ast
import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import kvsim
from kvsim.cli.options import parse_named, parse_varied
from kvsim.report.export import write_csv
from kvsim.util.fields import to_json
from tests.studies.toys import kvsim_process

HEAVY = ("numba", "llvmlite", "polars", "pyarrow", "matplotlib", "scipy", "distributed")
REPORT_IMPORTS = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"


def test_help_imports_nothing_heavy():
    done = kvsim_process("--help", before=REPORT_IMPORTS)
    assert "sweep" in done.stdout
    assert "click" in done.stderr.split()
    assert not {*HEAVY, "numpy"} & set(done.stderr.split())


def test_a_sweep_that_saves_nothing_needs_no_tables(shared_toy):
    done = kvsim_process("sweep", shared_toy, "--json", before=REPORT_IMPORTS)
    assert len(json.loads(done.stdout)) == 2
    assert set(HEAVY) & set(done.stderr.split()) <= {"numba", "llvmlite", "scipy"}  # numba imports scipy


def test_a_sweep_that_prints_json_loads_nothing_for_words(shared_toy):
    loaded = kvsim_process("sweep", shared_toy, "--json", before=REPORT_IMPORTS).stderr.split()
    assert "kvsim.studies.sweep" in loaded
    assert not {"rich", "jinja2", "pydantic", "kvsim.studies.verdict", "kvsim.studies.planner"} & set(loaded)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["swep"], "'sweep'"),
        (["sweep", "x", "--seed", 2], "'--seeds'"),
        (["run", "x", "--seeds", "a"], "integer"),
    ],
)
def test_a_slip_in_a_command_exits_2_with_a_hint(cli, args, words):
    printed = cli(*args)
    assert printed.code == 2
    assert words in printed.err


def test_the_module_runs_as_the_command():
    printed = subprocess.check_output([sys.executable, "-m", "kvsim", "--version"], text=True)
    assert printed == f"kvsim {kvsim.__version__}\n"


@pytest.mark.parametrize(("scenario", "code"), [("minimax-m2.5-h100", 0), ("no-such-preset", 2)])
def test_the_process_keeps_its_code_and_runs_a_plugins_last_words(tmp_path, scenario, code):
    plugin = tmp_path / "plugin.py"
    plugin.write_text(
        "import atexit, kvsim\natexit.register(print, 'last words', end='')\n"
        "@kvsim.eviction_policy\ndef oldest(now_s, created_s, hits, start_token, end_token, hint):\n    return now_s\n"
    )
    command = [sys.executable, "-m", "kvsim", "show", scenario, "--plugin", plugin]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONUNBUFFERED": ""})
    assert done.returncode == code
    assert done.stdout.endswith("last words")


@pytest.mark.parametrize("option", [["--plugin", "plugin.py"], ["--plugin=plugin.py"]])
def test_a_file_that_a_plugin_left_open_is_flushed(tmp_path, option):
    (tmp_path / "plugin.py").write_text(
        "import kvsim, sys\nsys.log = open('log', 'w')\nsys.log.write('kept')\n"
        "import tempfile\nscratch = tempfile.NamedTemporaryFile(dir='.')\n"
        "@kvsim.eviction_policy\ndef oldest(now_s, created_s, hits, start_token, end_token, hint):\n    return now_s\n"
    )
    command = [sys.executable, "-m", "kvsim", "show", "minimax-m2.5-h100", *option]
    subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    assert {path.name for path in tmp_path.iterdir()} == {"plugin.py", "log"}
    assert (tmp_path / "log").read_text() == "kept"


@pytest.mark.parametrize("closed", [1, 2])
def test_a_closed_stream_is_no_error(shared_toy, closed):
    command = [sys.executable, "-m", "kvsim", "run", shared_toy, "--concurrency", "16", "--json"]
    done = subprocess.run(["sh", "-c", f'"$@" {closed}>&-', "sh", *command], capture_output=True, text=True)
    assert done.returncode == 0
    assert ("prefill_avoided" in done.stdout) == (closed == 2)


def test_a_whole_number_may_end_in_a_zero_fraction(cli):
    whole, same, broken = (
        cli("show", "qwen3.5-b200", "--concurrency", text) for text in ("40", "40.0", "40.5")
    )
    assert (same.code, same.out, broken.code) == (0, whole.out, 2)


@pytest.mark.parametrize("group", [[], ["trace"]])
def test_no_command_prints_the_help_where_a_pager_gets_it(cli, group):
    printed = cli(*group)
    assert (printed.code, printed.out) == (2, cli(*group, "-h").out)


def test_a_pasted_flag_with_an_h_asks_for_no_help(cli):
    server = "vllm serve Qwen/Qwen3-32B -tp 2 -cc.cudagraph_mode=NONE"
    pasted = cli("import", "--gpu", "h100", *server.split())
    assert "tp = 2" in pasted.out
    assert pasted.out == cli("import", "--gpu", "h100", server).out
    assert cli("import", "-h").out.startswith("Usage: kvsim import")


def test_editors_see_every_export():
    tree = ast.parse(Path(kvsim.__file__).read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    typed = {alias.asname: node.module for node in imports for alias in node.names if alias.asname}
    assert typed == {name: getattr(kvsim, name).__module__ for name in (*kvsim.__all__, "list")}


@pytest.mark.parametrize("args", [["--json"], []])
def test_a_closed_pipe_ends_quietly(shared_toy, args):
    reader, writer = os.pipe()
    os.close(reader)
    done = kvsim_process("run", shared_toy, "--concurrency", 16, *args, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_line(shared_toy):
    with open("/dev/full", "w") as full:
        done = kvsim_process("run", shared_toy, "--concurrency", 16, "--json", stdout=full)
    assert (done.returncode, done.stderr) == (2, "error: No space left on device\n")


def test_a_run_explains_itself(shared_toy, cli):
    printed = cli("run", shared_toy, "--concurrency", 16, "--set", "host.size=0")
    assert (printed.code, printed.err) == (0, "")
    for words in (
        "no host tier",
        "80% range",
        "evicted from every tier",
        "raise host.size",
        "a real trace",
        "Timing:",
    ):
        assert words in printed.out


@pytest.mark.parametrize("command", ["run", "sweep", "plan"])
def test_sessions_played_and_compactions_are_reported(toy, cli, command):
    toy.write_text(toy.read_text().partition("driver =")[0])
    args = (command, toy, "--concurrency", 4, "--set", "max_context_tokens=30000", "--ensemble", 0)
    rows = json.loads(cli(*args, "--json").out)
    (row,) = rows if isinstance(rows, list) else [rows]
    printed = cli(*args).out
    assert f"Sessions played: {row['sessions_played']}, drawn from the whole trace" in printed
    assert f"context limit: {row['compactions']}, which shorten" in printed


def test_a_run_says_which_concurrency_it_chose(shared_toy, cli):
    assert "lists concurrency 2, 16; this is the first" in cli("run", shared_toy).err
    assert cli("run", shared_toy, "--concurrency", "2,16").code == 2


def test_a_run_in_which_all_is_rejected_ends_normally(shared_toy, cli):
    args = ("run", shared_toy, "--concurrency", 2, "--set", "max_context_tokens=1000")
    args += ("--set", "workload.overflow=reject")
    assert "NOT VALID" in cli(*args).out
    printed = cli(*args, "--json", "--seeds", 2)
    metrics = json.loads(printed.out, parse_constant=pytest.fail)
    assert (printed.code, metrics["requests"], metrics["gpu_hit"], metrics["valid"]) == (0, 0, None, False)
    assert cli("sweep", *args[1:], "--vary", "host.size=0,200GB").code == 0


@pytest.mark.parametrize(
    ("name", "read"), [("r.parquet", pl.read_parquet), ("r.csv", pl.read_csv), ("r.jsonl", pl.read_ndjson)]
)
def test_requests_are_saved(shared_toy, cli, tmp_path, name, read):
    metrics = json.loads(
        cli("run", shared_toy, "--concurrency", 16, "--json", "--requests", tmp_path / name).out
    )
    table = read(tmp_path / name)
    assert (len(table), table["host_hit_tokens"].sum()) == (metrics["requests"], metrics["host_hit_tokens"])


def test_requests_never_replace_the_trace(toy, cli):
    trace = toy.parent / "sessions.jsonl"
    before = trace.read_bytes()
    assert cli("run", toy, "--requests", trace).code == 2
    assert cli("run", toy, "--requests", toy).code == 2
    assert trace.read_bytes() == before


def test_requests_replace_only_the_same_runs_own(shared_toy, cli, tmp_path):
    file = tmp_path / "measured.csv"
    file.write_text("concurrency,gpu_hit\n2,0.9\n")

    def code(concurrency, *more):
        return cli("run", shared_toy, "--concurrency", concurrency, "--requests", file, *more).code

    assert (code(2), file.read_text()) == (2, "concurrency,gpu_hit\n2,0.9\n")
    assert [code(2, "--overwrite"), code(2), code(3)] == [0, 0, 2]


@pytest.mark.parametrize("width", [80, 120])
@pytest.mark.parametrize("extra", [[], ["--seeds", 2, "--vary", "host.policy=eager,lazy"]])
def test_a_table_fits_with_each_row_on_one_line(shared_toy, toy, cli, monkeypatch, width, extra):
    monkeypatch.setenv("COLUMNS", str(width))
    lines = cli("sweep", shared_toy, toy, "--vary", "host.size=0,200GB", *extra).out.splitlines()
    assert max(map(len, lines)) <= width
    assert sum(line.count("%") >= 4 and " s" in line.replace("ms", "s") for line in lines) == (
        16 if extra else 8
    )


def test_names_stay_text(toy, cli, tmp_path):
    name = "=[bold]x[/y]:smile:"
    toy.write_text(f'name = "{name}"\n{toy.read_text()}')
    assert name in cli("sweep", toy, "--out", tmp_path / "out").out
    assert name in cli("run", toy).out
    assert pl.read_csv(tmp_path / "out" / "results.csv")["scenario"][0] == f"'{name}"


def test_csv_quotes_formulas_and_leaves_numbers(tmp_path):
    write_csv(pl.DataFrame({"@name": ["=1+1", " -2", "\tx", "a=b", None], "gain": -1.5}), tmp_path / "t.csv")
    with open(tmp_path / "t.csv") as file:
        names, gains = zip(*csv.reader(file), strict=True)
    assert names == ("'@name", "'=1+1", "' -2", "'\tx", "a=b", "")
    assert set(gains[1:]) == {"-1.5"}


def test_json_has_no_nan():
    assert json.loads(to_json({"a": [float("nan"), float("inf"), 1.5]})) == {"a": [None, None, 1.5]}


def test_lists_of_values_are_split():
    assert parse_varied(["host.roles=[prefill],[prefill, decode]", "a = 1, 2", "a=3"]) == {
        "host.roles": ["[prefill]", "[prefill, decode]"],
        "a": ["1", "2", "3"],
    }
    assert parse_named(["2", "h100=3,b200=4"]) == {"": "2", "h100": "3", "b200": "4"}
