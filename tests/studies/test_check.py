import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import polars as pl
import pytest

import kvsim
from kvsim.report.text.check import describe_drift
from kvsim.studies.drift import Drift
from tests.studies.toys import SIZES, contents, write_sessions

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")


@pytest.fixture
def saved(toy):
    kvsim.sweep(toy, vary=SIZES, ensemble=2, out=toy.parent / "baseline")
    return toy.parent / "baseline"


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def edit_last_row(folder, name, change):
    table = pl.read_parquet(folder / "results.parquet")
    table[-1, name] = change(table[-1, name])
    table.write_parquet(folder / "results.parquet")


def test_an_unchanged_sweep_passes_by_running_again(saved, cli, jobs_run):
    before = contents(saved)
    printed = cli("check", saved)
    assert (printed.code, printed.err, len(jobs_run), contents(saved)) == (0, "", 4, before)
    assert "Passed: 4 of 4" in printed.out
    assert "hit rates 0.5 points, other figures 1%" in printed.out


@pytest.mark.parametrize(
    ("name", "change", "passes"),
    [
        ("gpu_hit", lambda share: share + 0.004, True),
        ("gpu_hit", lambda share: share + 0.006, False),
        ("total_tokens_per_s", lambda rate: rate * 1.009, True),
        ("total_tokens_per_s", lambda rate: rate * 1.011, False),
        ("p90_ttft_s", lambda _: None, False),
        ("p90_ttft_s", lambda _: float("nan"), False),
        ("p90_ttft_s", lambda _: float("inf"), False),
        ("rejected", lambda _: 1, False),
        ("valid", lambda _: False, False),
    ],
)
def test_a_changed_figure_fails_beyond_its_tolerance(saved, name, change, passes):
    edit_last_row(saved, name, change)
    check = kvsim.check(saved)
    assert check.passed is passes
    assert check.table["metric"].to_list() == [name] * (not passes)
    assert (f"{name}: " in str(check)) is not passes


def test_a_pass_in_json_still_gives_the_warnings(toy, cli):
    study = kvsim.sweep(toy, concurrency=1, ensemble=0, out=toy.parent / "idle")
    warnings = [f"warning: {text}" for text in study.table["warnings"].item().splitlines()]
    printed = cli("check", toy.parent / "idle", "--json")
    assert (printed.code, json.loads(printed.out), printed.err.splitlines()) == (0, [], warnings)
    assert "never read" in printed.err


def test_a_setting_that_leaves_another_without_effect_is_warned_of(toy, cli):
    kvsim.sweep(
        toy,
        settings={
            "speculation.draft_tokens": 1,
            "speculation.acceptance_length": 1,
            "speculation.method": "mtp",
        },
        ensemble=0,
        out=toy.parent / "drafts",
    )
    assert "warning" not in cli("check", toy.parent / "drafts", "--set", "workload.slo_ttft=9s").err
    printed = cli("check", toy.parent / "drafts", "--set", "speculation.draft_tokens=0")
    assert "warning: speculation.method" in printed.err


def test_tolerances_can_be_set(saved, cli):
    edit_last_row(saved, "p90_ttft_s", lambda wait_s: wait_s * 1.05)
    codes = [
        cli("check", saved, "--tolerance", text).code
        for text in ("2%", "10%", "p90_ttft_s=0.1", "gpu_hit=10%")
    ]
    assert codes == [1, 0, 0, 1]
    assert kvsim.check(saved, tolerance="any").passed
    assert cli("check", saved, "--tolerance", "any", "--tolerance", "p90_ttft_s=2%").code == 1
    assert "did you mean p90_ttft_s" in cli("check", saved, "--tolerance", "p90_ttft=10%").err


@pytest.mark.parametrize("where", ["toy.toml", "baseline/sweep.json", "--set"])
def test_a_changed_pool_fails(saved, cli, where):
    if where != "--set":
        replace_in(saved.parent / where, "4000 blocks", "3000 blocks")
    printed = cli("check", saved, *["--set", "serving.kv_pool=3000 blocks"] * (where == "--set"))
    assert printed.code == 1
    assert "toy at concurrency 16, host.size=200 GB\n  gpu_hit: " in printed.out
    assert ("serving.kv_pool was 4000 blocks and is 3000 blocks" in printed.out) is not where.endswith("json")


def test_a_changed_setting_that_moves_nothing_passes(toy, saved):
    replace_in(toy, "tp = 8", "tp = 8\nmax_running = 999")
    assert kvsim.check(saved).passed


def test_a_point_that_became_impossible_fails(toy, saved, cli):
    replace_in(toy, "tp = 8", "tp = 1")
    printed = cli("check", saved, "--json")
    assert printed.code == 1
    assert [row["fault"].partition(":")[0] for row in json.loads(printed.out)] == ["it now fails"] * 4


def test_a_changed_trace_fails_at_any_tolerance(saved):
    write_sessions(saved.parent / "sessions.jsonl", sessions=25)
    assert "is not the one that was saved" in str(kvsim.check(saved, tolerance=1))


def test_it_follows_the_project_to_another_checkout(saved, tmp_path, cli):
    moved = saved.parent.rename(tmp_path / "checkout")
    assert cli("check", moved / "baseline").code == 0
    (moved / "sessions.jsonl").rename(tmp_path / "elsewhere.jsonl")
    assert cli("check", moved / "baseline").code == 2
    assert cli("check", moved / "baseline", "--trace", tmp_path / "elsewhere.jsonl").code == 0


def test_a_renamed_scenario_does_not_pass_unseen(toy, saved, cli):
    renamed = toy.rename(toy.with_name("prod.toml"))
    printed = cli("check", saved, "--tolerance", "any")
    assert (printed.code, "toy.toml is gone" in printed.out, "Passed" in printed.out) == (1, True, False)
    assert [cli("check", saved, "--scenario", given).code for given in (renamed, toy, f"x={renamed}")] == [
        0,
        2,
        2,
    ]
    replace_in(renamed, "4000 blocks", "3000 blocks")
    assert cli("check", saved, "--scenario", f"toy={renamed}").code == 1
    assert cli("check", saved, "--as-saved").code == 0


def test_a_scenario_that_lists_other_loads_does_not_pass_on_the_old_ones(toy, saved, tmp_path):
    kvsim.sweep(toy, concurrency=[2, 16], out=tmp_path / "asked", ensemble=0)
    replace_in(toy, "[2, 16]", "[2, 16, 64]")
    assert "now lists [2, 16, 64]" in str(kvsim.check(saved))
    assert (kvsim.check(saved).passed, kvsim.check(tmp_path / "asked").passed) == (False, True)


def test_format_1_runs_under_the_defaults_that_it_was_saved_with(toy, tmp_path):
    toy.write_text(toy.read_text().partition("driver =")[0])
    then = {"workload.driver": "agentx", "workload.overflow": "reject"}
    kvsim.sweep(toy, settings=then | {"max_context_tokens": 45_000}, out=tmp_path / "old", ensemble=0)
    manifest = json.loads((tmp_path / "old" / "sweep.json").read_text())
    for point in manifest["points"]:
        for table in (point["settings"], point["options"]):
            del table["workload.driver"], table["workload.overflow"]
    for version in (1, 2):
        (tmp_path / "old" / "sweep.json").write_text(json.dumps(manifest | {"format_version": version}))
        assert kvsim.check(tmp_path / "old").passed is (version == 1)


def test_a_scenario_is_not_read_from_another_checkout(saved, tmp_path):
    (saved.parent / ".git").mkdir()
    clone = shutil.copytree(saved.parent, tmp_path / "clone")
    (clone / "toy.toml").rename(clone / "prod.toml")
    assert not kvsim.check(clone / "baseline").passed
    assert kvsim.check(shutil.copytree(saved, tmp_path / "alone" / "baseline")).passed


def test_junit_replaces_only_its_own_file(saved, cli, tmp_path):
    before = contents(saved)
    for read in (saved / "results.parquet", saved.parent / "toy.toml", saved.parent / "sessions.jsonl"):
        assert cli("check", saved, "--junit", read, "--overwrite").code == 2
    (tmp_path / "mine.xml").write_text("<mine/>")
    assert cli("check", saved, "--junit", tmp_path / "mine.xml").code == 2
    assert (contents(saved), (tmp_path / "mine.xml").read_text()) == (before, "<mine/>")
    for more in (["--overwrite"], ["--tolerance", "2%"]):
        assert cli("check", saved, "--junit", tmp_path / "mine.xml", *more).code == 0


def test_a_trace_that_was_no_file_must_be_given_again(toy, tmp_path):
    trace = kvsim.load_trace(toy.parent / "sessions.jsonl")
    kvsim.sweep(toy, trace=trace, out=tmp_path / "out")
    with pytest.raises(kvsim.InputError, match="--trace"):
        kvsim.check(tmp_path / "out")
    assert kvsim.check(tmp_path / "out", trace=trace).passed


def test_presets_with_points_options_seeds_and_a_failed_point_pass(toy, tmp_path):
    kvsim.sweep(
        "kimi-k3-b300",
        trace=toy.parent / "sessions.jsonl",
        concurrency=[4, 56],
        settings={"workload.duration": "60s", "gpu.node_dram": "4TB"},
        vary={"host.backend": ["none", "simple-cpu", "hicache"]},
        seeds=2,
        ensemble=0,
        out=tmp_path / "out",
    )
    check = kvsim.check(tmp_path / "out")
    assert check.passed
    assert "Changed" not in str(check)


def test_junit_has_a_case_for_each_point(toy, cli, tmp_path):
    toy.write_text('name = "<a> & \\u0001"\n' + toy.read_text())
    kvsim.sweep(toy, out=tmp_path / "out")
    edit_last_row(tmp_path / "out", "gpu_hit", lambda _: 1.0)
    assert cli("check", tmp_path / "out", "--junit", tmp_path / "junit.xml").code == 1
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    passed, failed = suite
    assert (len(passed), passed.get("name")) == (0, "<a> & \\u0001 at concurrency 2")
    assert failed.find("failure").get("message").startswith("gpu_hit: 100.0% -> ")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("sweep.json", lambda data: data[:200]),
        ("sweep.json", lambda data: data.replace(b'"seeds": 1', b'"seeds": null')),
        ("sweep.json", lambda data: data.replace(b'"options"', b'"other"')),
        ("sweep.json", lambda data: data.replace(b"serving.tp", b"serving.tq")),
        ("results.parquet", lambda data: data[:200]),
        ("results.parquet", lambda _: b""),
    ],
)
def test_a_damaged_folder_exits_2(saved, cli, name, damage):
    (saved / name).write_bytes(damage((saved / name).read_bytes()))
    printed = cli("check", saved)
    assert (printed.code, name in printed.err) == (2, True)


def test_a_folder_with_no_sweep_exits_2(tmp_path, cli):
    assert "holds no saved sweep" in cli("check", tmp_path).err
    assert "Give the folder" in cli("check", __file__).err


def test_a_large_drift_is_written_without_an_exponent():
    assert describe_drift(Drift("p90_ttft_s", 2.0, 102.0, 0.01)).endswith("(+5,000%)")


@pytest.mark.parametrize("name", ["sweep-v1", "sweep-v2"])
def test_each_format_is_still_read(tmp_path, name):
    """Its table keeps only counts of tokens, which no change to the timing can move."""
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "formats" / name, tmp_path / name)
    assert kvsim.check(folder).passed
    edit_last_row(folder, "gpu_hit_tokens", lambda tokens: tokens * 2)
    assert not kvsim.check(folder).passed


def test_a_changed_size_is_shown_with_its_unit(saved, cli):
    assert (
        "host.bandwidth was unset and is 10 GB/s" in cli("check", saved, "--set", "host.bandwidth=10GB/s").out
    )
