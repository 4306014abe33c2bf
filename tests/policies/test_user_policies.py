"""A policy that a user writes: in Python, from the command line, and in saved sweeps."""

import json
import math
import pickle

import numpy as np
import pytest

import kvsim
from benchmarks.cases import preset_job
from kvsim.cli import main
from kvsim.config import policies
from kvsim.config.policies import parse_eviction
from kvsim.spec import Eviction
from kvsim.studies.describe import command_text
from tests.policies.test_rules import LEVELS, hit_blocks, with_level
from tests.simulation.support import BLOCK, fresh, line

pytestmark = pytest.mark.filterwarnings("ignore::kvsim.KvsimWarning")

PRESET = "minimax-m2.5-h100"
SHORT = {"workload.duration": 600, "host.backend": "offloading", "host.size": "700GB"}
POINT = {"concurrency": 48, "ensemble": 0}
PLUGIN = """import kvsim


@kvsim.eviction_policy
def often(now_s, created_s, hits, start_token, end_token, hint):
    return hits
"""
WEIGHT = 1.0


@kvsim.eviction_policy
def recent(now_s, created_s, hits, start_token, end_token, hint):
    return now_s


@kvsim.eviction_policy
def lfu(now_s, created_s, hits, start_token, end_token, hint):
    return hits


def worth(hits):
    return WEIGHT * math.log1p(hits)


def weighted(now_s, created_s, hits, start_token, end_token, hint):
    return now_s + worth(hits)


def with_bonus(seconds):
    def bonus(now_s, created_s, hits, start_token, end_token, hint):
        return now_s + seconds * hint

    return bonus


@pytest.mark.parametrize(
    ("preset", "concurrency", "keys"),
    [
        (PRESET, 48, "serving host"),
        ("kimi-k3-b300", 64, "serving host"),
        ("deepseek-v4-b200", 32, "serving"),
        ("deepseek-v4-gb300-mooncake", 128, "prefill host"),
    ],
)
def test_a_copy_of_lru_gives_lrus_rows(preset, concurrency, keys):
    short = {"workload.duration": 900}
    plain, copy = (
        preset_job(
            preset, concurrency, settings=short | {f"{key}.eviction": policy for key in keys.split()}
        ).replay()[0]
        for policy in ("lru", recent)
    )
    assert np.array_equal(plain.rows, copy.rows)


@pytest.mark.parametrize("level", LEVELS)
def test_a_policy_is_told_where_its_range_lies(level):
    def longest_stays(now_s, created_s, hits, start_token, end_token, hint):
        return end_token == 10 * BLOCK and start_token == 0

    long = fresh(10)
    lines = [line(long), *(line(fresh(8)) for _ in range(6)), line(long)]
    assert hit_blocks(with_level(level, 30, Eviction(parse_eviction(longest_stays))), lines, False)[-1] == 10


def test_a_sweep_tells_policies_of_one_name_apart():
    tried = ["lru", "lfu", lfu, recent, with_bonus(0), with_bonus(1e6), recent]
    table = kvsim.sweep(PRESET, settings=SHORT, vary={"host.eviction": tried}, threads=2, **POINT).table
    names = [name.partition("@")[:2] for name in table["host.eviction"]]
    assert names == [("lru", ""), ("lfu", ""), ("lfu", "@"), ("recent", ""), ("bonus", "@"), ("bonus", "@")]
    plain, built_in, own, copy, no_bonus, bonus = table["host_hit"]
    assert plain == copy == no_bonus < bonus
    assert built_in == own != plain


def test_a_runs_key_follows_all_that_the_policy_reads(monkeypatch):
    def key(policy):
        return preset_job(PRESET, 8, settings={"host.eviction": policy}).key

    before = key(weighted)
    assert key(weighted) == before != key(recent)
    monkeypatch.setitem(globals(), "WEIGHT", 2.0)
    assert key(weighted) != before
    one, other = (lambda a, b, c, d, e, f: a + c), (lambda a, b, c, d, e, f: a - c)
    assert key(one) != key(other)


def test_a_policy_travels_without_its_module():
    import cloudpickle

    sent = cloudpickle.dumps(parse_eviction(weighted))
    assert pickle.loads(sent).function(1.0, 0.0, 1, 0, 0, 0.0) == 1 + math.log(2)
    assert pickle.loads(sent).function.__globals__.keys() <= {"__name__", "__builtins__", "worth"}


def raises(now_s, created_s, hits, start_token, end_token, hint):
    if hits > 1:
        raise ValueError("too popular")
    return now_s


def divides(now_s, created_s, hits, start_token, end_token, hint):
    return now_s / hits


def not_a_number(now_s, created_s, hits, start_token, end_token, hint):
    return math.nan if now_s > 100 else now_s


def forgets_to_return(now_s, created_s, hits, start_token, end_token, hint):
    if hits == 0:
        return now_s


def opens_a_file(now_s, created_s, hits, start_token, end_token, hint):
    return len(json.dumps(hits))


def returns_a_pair(now_s, created_s, hits, start_token, end_token, hint):
    return hits, now_s


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (
            raises,
            r"raises failed at now_s=\S+, hits=2: .*test_user_policies.py, line \d+: ValueError: too popular",
        ),
        (divides, "divides failed at .*hits=0: .*ZeroDivisionError"),
        (not_a_number, "not_a_number failed at .* it returned NaN"),
        (forgets_to_return, "forgets_to_return does not compile: .*one number"),
        (opens_a_file, r"opens_a_file does not compile: .*test_user_policies.py, line \d+: .*dumps"),
        (returns_a_pair, "returns_a_pair does not compile: .*one number"),
        (lambda now_s, hits: now_s, r"takes \(now_s, hits\); make that \(now_s, created_s, "),
        (lambda hits, now_s, c, d, e, f: now_s, "make that"),
    ],
)
def test_a_broken_policy_is_an_error(policy, message):
    with pytest.raises(kvsim.InputError, match=message):
        kvsim.run(PRESET, settings=SHORT | {"host.eviction": policy}, **POINT)


def test_a_broken_policy_fails_only_its_own_points():
    table = kvsim.sweep(PRESET, settings=SHORT, vary={"host.eviction": ["lru", divides]}, **POINT).table
    assert table["valid"].to_list() == [True, False]
    assert "ZeroDivisionError" in table["error"][1]


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs kvsim as a new process would, which knows no user's policy. Returns its exit code and all that it wrote."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(policies, "_defined", {})
        monkeypatch.setattr(policies, "_used", {})
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return stop.value.code, "".join(capsys.readouterr())

    return run


def test_check_needs_the_plugin_and_sees_it_change(command, tmp_path):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    options = [f"--set={key}={value}" for key, value in SHORT.items()]
    sweep = [
        "sweep",
        PRESET,
        "--concurrency=48",
        "--ensemble=0",
        *options,
        "--vary=host.eviction=lru,often",
        "--out=saved",
    ]
    assert command(*sweep)[0] == 2
    assert command(*sweep, "--plugin", plugin)[0] == 0
    assert f"--plugin {plugin}" in (tmp_path / "saved" / "report.html").read_text()
    assert "--plugin" not in command_text("sweep", [PRESET], {})
    assert "mine.py" not in (tmp_path / "saved" / "sweep.json").read_text()
    code, text = command("check", "saved")
    assert code == 2 and "often is a user's eviction policy, and is not loaded. Pass --plugin FILE" in text
    assert command("check", "saved", "--plugin", plugin)[0] == 0
    plugin.write_text(PLUGIN.replace("return hits", "return -1 * hits"))
    code, text = command("check", "saved", "--plugin", plugin)
    assert code == 1 and "often has changed since it was recorded" in text


@pytest.mark.parametrize("value", ["mine.py", "mine.py:often", "mine.often", "often", "often@0123456789ab"])
def test_a_scenario_never_loads_code(command, tmp_path, value):
    (tmp_path / "mine.py").write_text(f"open('ran', 'w').close()\n{PLUGIN}")
    (tmp_path / "it.toml").write_text(f'extends = "{PRESET}"\n[host]\neviction = "{value}"\n')
    code, text = command("show", "it.toml")
    assert code == 2 and "--plugin FILE" in text
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "mine.py: "),
        ("def f(:\n", "SyntaxError"),
        ("import kvsim\n1 / 0\n", "mine.py, line 2: ZeroDivisionError"),
        ("x = 1\n", "mine.py: defines no policy"),
        (PLUGIN.replace("now_s, ", ""), "mine.py, line 4: the eviction policy often takes"),
    ],
)
def test_a_broken_plugin_is_one_line(command, tmp_path, source, message):
    if source:
        (tmp_path / "mine.py").write_text(source)
    code, text = command("show", PRESET, "--plugin", "mine.py")
    assert code == 2 and message in text and text.count("\n") == 1


def test_a_plugins_policy_never_hides_behind_a_built_in_name(command, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN.replace("often", "lfu"))
    code, text = command("show", PRESET, "--plugin", "mine.py", "--set", "host.eviction=lfu@user", "--json")
    assert code == 0 and "lfu alone means the built-in policy" in text and '"lfu@' in text
