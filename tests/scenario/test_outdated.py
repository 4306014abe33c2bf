import pytest

from kvsim.deploy.deploy import deploy
from kvsim.scenario.resolve import resolve

MINIMAX = "minimax-m2.5-h100"
OWN = {"model": "qwen3-32b", "gpu": "h100", "serving": {"tp": 2, "kv_pool": "300000 tokens"}}


def test_a_presets_pool_does_not_follow_to_another_gpu():
    own, other = (deploy(resolve(MINIMAX, varied={"gpu": gpu})) for gpu in ("h100", "b200"))
    assert own.roles[0].kv_bytes == 43_455_250_432
    assert 130 < other.roles[0].kv_bytes / 2**30 < 178.35 - 26.8
    assert not other.warnings


@pytest.mark.parametrize(
    "change",
    [
        {"gpu": "h200"},
        {"gpu.memory": "90GiB"},
        {"model": "llama-3.1-8b"},
        {"precision": "fp8"},
        {"serving.tp": 4},
        {"serving.dp": 2},
        {"serving.kv_dtype": "fp8"},
        {"speculation.draft_tokens": 2, "speculation.acceptance_length": 2},
    ],
)
@pytest.mark.parametrize("way", ["settings", "varied", "extends"])
def test_a_pool_is_left_out_once_its_system_changes(tmp_path, change, way):
    (tmp_path / "own.toml").write_text(resolve(OWN).to_toml())
    if way == "extends":
        scenario = resolve({"extends": str(tmp_path / "own.toml"), **change})
    else:
        scenario = resolve(OWN, **{way: change})
    assert scenario.serving.kv_pool is None
    assert any("serving.kv_pool" in each and "left out" in each for each in deploy(scenario).warnings)
    assert resolve(OWN, settings=change | {"serving.kv_pool": "9GiB"}).serving.kv_pool.amount == 9 * 2**30


@pytest.mark.parametrize(
    "change",
    [
        {"gpu": "h100"},
        {"gpu.node_dram": "4TB"},
        {"precision": "bf16"},
        {"serving.workers": 3},
        {"serving.dp": 1},
    ],
)
def test_a_pool_stays_while_its_system_does(change):
    assert resolve(OWN, varied=change).serving.kv_pool == resolve(OWN).serving.kv_pool


def test_the_fraction_that_a_dropped_pool_replaced_comes_back():
    scenario = resolve("kimi-k3-b300", settings={"serving.kv_pool": "40GiB"}, varied={"gpu": "gb300"})
    assert (scenario.serving.kv_pool, scenario.serving.memory_fraction) == (None, 0.92)


def test_weights_belong_to_the_layout_and_not_to_the_gpu():
    given = OWN | {"serving": {"tp": 2, "weights_per_gpu": "31GiB"}}
    assert resolve(given, varied={"gpu": "h200"}).serving.weights_per_gpu == 31 * 2**30
    assert resolve(given, varied={"serving.tp": 4}).serving.weights_per_gpu is None


def test_a_files_own_points_keep_its_pool():
    scenario = resolve(OWN | {"points": [{"from_concurrency": 8, "serving.tp": 4}]}, concurrency=8)
    assert (scenario.serving.tp, scenario.serving.kv_pool.amount) == (4, 300_000)
