"""InferenceX's own recipes and commands, against the presets and the measured points that came from them."""

import csv
import re
import tomllib

import pytest
import yaml

from kvsim.catalog.lookup import MODELS
from kvsim.deploy.deploy import deploy
from kvsim.scenario.resolve import concurrencies, resolve
from tests.importing.helpers import import_all, imported, is_warned, settings_at

MAIN = "recipes/git-main-843c625"


@pytest.fixture(scope="module")
def rows(data):
    with (data / "measured" / "points.csv").open() as file:
        return list(csv.DictReader(file))


def assert_deploys(scenario):
    document = tomllib.loads(str(scenario))
    for concurrency in concurrencies(document) or [16]:
        deployed = deploy(resolve(document, concurrency=concurrency))
        assert deployed.roles[0].gpu_tokens > 0
        assert not [warning for warning in deployed.warnings if "has no effect" in warning]


def test_every_recipe_imports(data):
    paths = [
        path
        for path in (data / "recipes").rglob("*.yaml")
        if not re.search("master|runners|golden", str(path.relative_to(data)))
    ]
    assert len(paths) > 100
    for path in paths:
        for scenario in import_all(path):
            assert_deploys(scenario)


@pytest.mark.parametrize("name", ["nvidia-master.yaml", "amd-master.yaml"])
def test_every_master_entry_imports_or_names_what_is_not_modelled(cli, data, tmp_path, name):
    master = data / MAIN / "configs" / name
    result = cli("import", master, "--out", tmp_path)
    entries = yaml.load(master.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    agentic = {name for name, entry in entries.items() if "agentic-coding" in entry["scenarios"]}
    assert set(re.findall(r"^[^\s\[]+", result.out, re.MULTILINE)) == agentic
    for reason in re.findall("refused: (.*)", result.out):
        assert re.search("ATOM.* is not modelled", reason)
    for path in tmp_path.glob("*.toml"):
        assert_deploys(text := path.read_text())
        for lost in re.findall(r"recipes/(\S+)[\s#]+was", text):
            assert not (data / MAIN / lost).exists()


def test_the_catalog_has_every_golden_curve(data):
    known = {draft.acceptance for name in MODELS.names for draft in MODELS.get(name).drafts.values()}
    for path in (data / MAIN / "golden_al_distribution").glob("*.yaml"):
        (curves,) = yaml.safe_load(path.read_text()).values()
        assert tuple(curves["thinking_on"].values()) in known


@pytest.mark.parametrize(
    ("recipe", "preset", "changes"),
    [
        ("dsv4-sglang-b200-agg-variants", "deepseek-v4-b200", {}),
        ("dsv4-sglang-b200-disagg-variants", "deepseek-v4-b200-pd", {}),
        ("dsv41flash-vllm-gb300-1p1d-dep4-dep16", "deepseek-v4.1-flash-gb300-pd", {}),
        (
            "kimik3-vllm-b300-agentic-1.5tb-lazy",
            "kimi-k3-b300",
            {"host.policy": "lazy", "host.size": "1499GB"},
        ),
        ("musespark-sglang-h100-agentic", "muse-spark-h100", {}),
    ],
)
def test_recipes_deploy_as_their_presets_do(data, recipe, preset, changes):
    # What a preset estimates of the engine's build is not in the recipe.
    build = {
        key: value for key, value in settings_at(preset).items() if key.startswith(("switches.", "engine_"))
    }
    scenario = imported(data / "recipes" / "transcribed" / f"{recipe}.yaml", settings=build)
    for concurrency in concurrencies(preset):
        ours, theirs = (
            resolve(scenario, concurrency=concurrency),
            resolve(preset, concurrency=concurrency, settings=changes),
        )
        assert deploy(ours).deployment == deploy(theirs).deployment
        assert ours.workload == theirs.workload


def test_the_mooncake_entry_that_was_labelled_gpu_only(data):
    master = data / "recipes" / "git-pr2665-2a8bf7b" / "configs" / "nvidia-master.yaml"
    scenario = imported(f"{master}:dsv4-fp4-gb300-dynamo-vllm-agentic-mtp-disagg", concurrency=512)
    assert is_warned(scenario, "labelled kv-offloading: none, but the recipe runs mooncake")
    assert deploy(resolve(scenario)).host_bytes == 4320 * 2**30


COLUMNS = {
    "model": "model",
    "gpu": "gpu",
    "engine": "engine",
    "workers": "serving.workers",
    "tp": "serving.tp",
    "dp": "serving.dp",
    "dcp": "serving.dcp",
    "decode_workers": "decode.workers",
    "decode_tp": "decode.tp",
    "decode_dp": "decode.dp",
    "kv_dtype": "serving.kv_dtype",
    "memory_fraction": "serving.memory_fraction",
    "max_running_per_rank": "serving.max_running",
    "chunk_tokens_per_rank": "serving.chunk_tokens",
    "long_prefill_threshold": "serving.long_prefill_threshold",
    "block_size": "serving.block_size",
    "retention_interval": "serving.retention_interval",
    "decode_memory_fraction": "decode.memory_fraction",
    "decode_max_running_per_rank": "decode.max_running",
    "draft_tokens": "speculation.draft_tokens",
    "host_backend": "host.backend",
}


def assert_matches(scenario, row):
    point = resolve(scenario)
    deployed = deploy(point)
    defaults = {key: 1 for key in COLUMNS.values() if key.endswith(("workers", "dp", "dcp"))}
    defaults |= {"host.backend": "none", "speculation.draft_tokens": 0} | deployed.assumed
    settings = {
        key.replace("prefill.", "serving."): value
        for key, value in (defaults | settings_at(scenario)).items()
    }
    given = {column: row[column] for column in COLUMNS if row[column]}
    assert {column: str(settings.get(COLUMNS[column])) for column in given} == given, row["id"]
    assert point.workload.trace == row["corpus"]
    assert sum(role.gpus for role in deployed.roles) == int(row["gpus"])
    assert deployed.deployment.acceptance_length == float(row["acceptance_length"] or 1)
    if row["host_gb_total"]:
        assert deployed.host_bytes / 1e9 == pytest.approx(float(row["host_gb_total"]), rel=1e-4)


def test_master_entries_match_the_measured_rows(data, rows):
    measured = [row for row in rows if row["id"].startswith(("dsv4-gb200-vllm-dynamo", "dsv4-gb200-vllm-pd"))]
    assert len(measured) >= 7
    for row in measured:
        entry = f"dsv4-fp4-gb200-dynamo-vllm-agentic-mtp2-{'disagg' if row['decode_workers'] else 'agg'}"
        source = f"{data / MAIN}/configs/nvidia-master.yaml:{entry}"
        assert_matches(imported(source, concurrency=int(row["concurrency"])), row)


def test_logged_runs_match_the_measured_rows(data, rows):
    folders = sorted((data / "measured" / "raw" / "aiperf").iterdir())
    assert folders
    for folder in folders:
        scenario = imported(folder, gpu="mi355x")
        (concurrency,) = scenario["workload"]["concurrency"]
        name = f"kimik2.7-mi355x-vllm-tp4{'-lmcache' * ('host' in scenario)}-c{concurrency}"
        (row,) = (row for row in rows if row["id"] == name)
        assert_matches(
            imported(
                folder / "vllm_command.txt",
                gpu="mi355x",
                settings={"engine_version": scenario["engine_version"]},
            ),
            row,
        )
        gpu_tokens = deploy(resolve(scenario)).roles[0].gpu_tokens
        assert gpu_tokens == pytest.approx(int(row["reported_pool_tokens"]), rel=1e-4)
