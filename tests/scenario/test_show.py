import json
import subprocess
import sys

import pytest

import kvsim
from kvsim.scenario.sources import preset_names
from kvsim.workload import GENERATORS
from kvsim.workload.agentx import STAND_INS


def test_show_gives_each_setting_with_its_source(cli):
    ran = cli("show", "kimi-k3-b300", "--concurrency", 56, "--set", "host.size=3TB", "--json")
    shown = json.loads(ran.out)
    assert shown == kvsim.show("kimi-k3-b300", concurrency=56, settings={"host.size": "3TB"})
    assert shown["settings"]["host.size"] == {"value": 3 * 10**12, "source": "--set"}
    assert shown["settings"]["serving.memory_fraction"]["source"].endswith("[[points]] 3")
    assert shown["settings"]["serving.block_size"] == {"value": 1536, "source": "default"}
    assert shown["roles"][0]["host_blocks"] == 17_660
    assert "engine_version" in shown["estimated"]


@pytest.mark.parametrize(
    ("preset", "phrases"),
    [
        ("minimax-m2.5-h100", ["42,779 blocks", "(estimate)", "DRAM for each node"]),
        ("kimi-k3-b300", ["A checkpoint", "36,864 tokens of context"]),
        ("deepseek-v4-b200", ["8 copies"]),
        ("deepseek-v4.1-flash-gb300-pd", ["Engram tables", "202.8 GB", "Decode memory"]),
    ],
)
def test_show_prints_the_arithmetic(cli, preset, phrases):
    ran = cli("show", preset)
    assert (ran.code, ran.err, ran.out) == (0, "", f"{kvsim.show(preset)}\n")
    assert [phrase for phrase in phrases if phrase not in ran.out] == []


def test_an_inclusive_tier_does_not_add_to_the_gpu_pool():
    eager, lazy = (
        kvsim.show("minimax-m2.5-h100", settings={"host.policy": each}) for each in ("eager", "lazy")
    )
    (role,) = eager["roles"]
    assert eager["distinct_tokens"] == role["host_tokens"]
    assert lazy["distinct_tokens"] == role["host_tokens"] + role["gpu_tokens"]


def test_warnings_and_refusals_go_to_standard_error(cli):
    ran = cli("show", "minimax-m2.5-h100", "--set", "host.size=3TB", "--json")
    assert (ran.code, len(json.loads(ran.out)["warnings"])) == (0, 1)
    assert "3 TB of DRAM" in ran.err
    ran = cli("show", "kimi-k3-b300", "--set", "host.sise=3TB")
    assert (ran.code, ran.out) == (2, "")
    assert "did you mean host.size?" in ran.err


def test_list_names_all_that_is_built_in(cli):
    entries = json.loads(cli("list", "--json").out)
    assert entries == kvsim.list().to_dicts()
    assert {*preset_names(), "kimi-k2.7", "mi355x", *STAND_INS} <= {entry["name"] for entry in entries}
    assert set(GENERATORS) == {*STAND_INS, "chat", "rag", "fixed"}
    text = cli("list").out
    assert all(entry["name"] in text and entry["description"] for entry in entries)


def test_show_imports_nothing_heavy():
    code = "import sys, kvsim; kvsim.show('kimi-k3-b300'); print({'numba', 'polars'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
