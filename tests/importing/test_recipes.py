"""srt-slurm recipes and master configs, on samples written for these tests."""

import shutil
import tomllib

import pytest

import kvsim
from tests.importing.helpers import FAMILY, MASTER, PD, edited, import_all, imported, is_warned, settings_at


def test_schema_1():
    scenario = imported(PD)
    assert (scenario["model"], scenario["gpu"], scenario["engine_version"]) == (
        "minimax-m2.5",
        "b200",
        "0.27",
    )
    assert scenario["prefill"] == {
        "workers": 2,
        "tp": 4,
        "memory_fraction": 0.85,
        "max_running": 64,
        "kv_dtype": "fp8",
    }
    assert scenario["decode"] == {"tp": 1, "dp": 8, "ep": 8, "max_running": 16, "kv_dtype": "fp8"}
    assert scenario["host"] == {
        "backend": "mooncake",
        "size_per_rank": "100GiB",
        "roles": ["prefill", "decode"],
        "eviction_ratio": 0.2,
    }
    assert scenario["router"] == {"policy": "kv-cost", "affinity": 600, "kv_events": False}
    assert scenario["workload"] == {"trace": "agentx-256k", "concurrency": [96], "duration": 1800}


def test_unused_names_are_listed_without_their_values():
    scenario = imported(PD)
    assert scenario.unused == {"backend.prefill_environment": ["HF_TOKEN"]}
    assert "HF_TOKEN" in str(scenario)
    assert "hf_not" not in str(scenario)


@pytest.mark.parametrize(
    ("concurrency", "max_running", "drafts", "host_bytes"),
    [
        (1, 3, 2, None),
        (4, 3, 2, None),
        (15, 3, 2, None),
        (16, 10, None, 200e9),
        (48, 25, None, 200e9),
        (500, 25, None, 200e9),
    ],
)
def test_a_family_becomes_points_that_cover_every_concurrency(concurrency, max_running, drafts, host_bytes):
    settings = settings_at(imported(FAMILY), concurrency)
    assert (settings["serving.tp"], settings["serving.dp"], settings["serving.chunk_tokens"]) == (1, 4, 4096)
    assert settings["serving.max_running"] == max_running
    assert settings.get("speculation.draft_tokens") == drafts
    assert settings.get("host.size_per_rank") == host_bytes


def test_a_point_with_no_tier_can_be_given_one():
    with pytest.warns(kvsim.KvsimWarning, match="adds no capacity"):
        assert "HiCache" in str(kvsim.show(imported(FAMILY), concurrency=4, settings={"host.ratio": 0.5}))


@pytest.mark.parametrize(
    ("selector", "concurrencies"),
    [
        ("override_small", [4]),
        ("zip_override_offload", [16, 48]),
        ("zip_override_offload[1]", [48]),
        ("*off*", [16, 48]),
        ("base", None),
    ],
)
def test_selectors(selector, concurrencies):
    assert imported(f"{FAMILY}:{selector}").get("workload", {}).get("concurrency") == concurrencies


def test_concurrency_chooses_among_variants():
    assert imported(FAMILY, concurrency=48)["serving"]["max_running"] == 25
    assert imported(PD, concurrency=[1, 2])["workload"]["concurrency"] == [1, 2]
    with pytest.raises(kvsim.InputError, match="nothing in it runs at concurrency 20"):
        imported(FAMILY, concurrency=20)


def test_a_limit_that_follows_the_concurrency_becomes_a_multiple(tmp_path):
    scenario = imported(f"{edited(FAMILY, tmp_path, '[40, 100]', '[32, 96]')}:zip*")
    assert scenario["serving"]["max_running"] == "0.5x"
    assert "points" not in scenario


def test_variants_that_share_a_concurrency_stay_apart(tmp_path):
    scenarios = import_all(edited(FAMILY, tmp_path, '"16", "48"', '"4", "48"'))
    assert [each["serving"]["max_running"] for each in scenarios] == [3, 10, 25]


@pytest.mark.parametrize(
    ("image", "version", "is_estimate"),
    [
        ("v0.35.0-cu130", "0.35", False),
        ("nightly-20260805-0a1b", "0.27", True),
        ("nightly-20261101", "0.33", True),
        ("nightly-a20260805f", "0.35", True),
    ],
)
def test_the_image_gives_the_version(tmp_path, image, version, is_estimate):
    scenario = imported(edited(PD, tmp_path, "v0.27.1", image))
    assert (scenario["engine_version"], "engine_version" in scenario["estimated"]) == (version, is_estimate)


def test_a_name_suggests_the_concurrency(tmp_path):
    path = edited(PD, tmp_path, 'CONC: "96"', "").rename(tmp_path / "2p1d-c20-c24.yaml")
    scenario = imported(path)
    assert scenario["workload"]["concurrency"] == [20, 24]
    assert "workload.concurrency" in scenario["estimated"]


@pytest.mark.parametrize(
    ("sample", "old", "new", "message"),
    [
        (FAMILY, "[40, 100]", "[40, 100, 7]", "CONC has 2 values and .*max-running-requests has 3"),
        (FAMILY, "[write_back]", "[]", "hicache-write-policy is an empty list"),
        (FAMILY, "override_small", "zip_override_small", "zip_override_small: has no list"),
        (FAMILY, "schema: 2", "schema: 3", "recipe schema 3.*upgrade"),
        (FAMILY, "engine: sglang", "engine: {type: atom}", "ATOM .* is not modelled"),
        (FAMILY, "dp-size: 4", "dp-size: 3", "4 GPUs cannot form 3 DP ranks"),
        (FAMILY, "dp-size: 4", "tensor-parallel-size: 8", "tp-size and .*tensor-parallel-size disagree"),
        (FAMILY, "consistent_hashing", "power_of_two", "routing by power_of_two is not modelled"),
        (FAMILY, "gpu_type: b300", "gpu_type: tpu7", "GPU tpu7 is not in the catalog; give --gpu"),
        (PD, "max-num-seqs: 64", "max-num-seqs: -64", r"vllm_config\.prefill\.max-num-seqs: expected"),
        (PD, "decode_workers: 1", "decode_workers: 0", "has prefill workers; a recipe needs"),
        (PD, "NixlConnector", "MagicConnector", "MagicConnector is not modelled"),
        (PD, '{"kv_connector": "Multi', '{kv_connector: "Multi', "kv-transfer-config: expected a map"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, sample, old, new, message):
    with pytest.raises(kvsim.InputError, match=f"{sample.name}.*{message}"):
        import_all(edited(sample, tmp_path, old, new))


def test_a_master_item_runs_the_variant_with_its_concurrency():
    scenario = imported(f"{MASTER}:sample-family")
    assert scenario["points"] == imported(FAMILY)["points"]
    assert scenario["engine_version"] == "1.0"
    assert is_warned(scenario, "at concurrency 16, 48: labelled spec-decoding: mtp, but the recipe drafts no")


def test_the_recipe_wins_over_the_labels():
    scenario = imported(f"{MASTER}:sample-pd")
    assert scenario["host"]["backend"] == "mooncake"
    assert scenario["workload"]["concurrency"] == [16, 32, 64, 100]
    assert is_warned(scenario, "labelled kv-offloading: none, but the recipe runs mooncake")


@pytest.mark.parametrize(("size_gb", "is_flagged"), [(100, True), (200, False), (300, True)])
def test_a_budget_that_disagrees_is_flagged(tmp_path, size_gb, is_flagged):
    recipe = edited(FAMILY, tmp_path, "hicache-size: 200", f"hicache-size: {size_gb * 0.98}")
    scenario = imported(f"{MASTER}:sample-family", recipes=recipe)
    assert is_warned(scenario, "the DRAM budget is 838 GB for 4 GPUs") == is_flagged


def test_labels_stand_in_for_a_missing_recipe(tmp_path):
    scenario = imported(f"{MASTER}:sample-labels")
    assert scenario["serving"] == {"tp": 1, "dp": 8, "ep": 8}
    assert scenario["host"] == {"backend": "simple-cpu", "size_per_rank": "131GB"}
    assert scenario["speculation"] == {"draft_tokens": 2, "method": "mtp"}
    assert {"host.size_per_rank", "speculation.draft_tokens"} <= set(scenario["estimated"])
    assert is_warned(scenario, "only the labels were read")

    moved = f"{shutil.copy(MASTER, tmp_path)}:sample-pd"
    assert is_warned(imported(moved), "recipes/pd.yaml was not found")
    assert imported(moved, recipes=PD.parent) == imported(f"{MASTER}:sample-pd")


@pytest.mark.parametrize(
    ("selector", "message"),
    [("sample-atom", "ATOM"), ("sample-fixed", "fixed-seq-len"), ("sample-famly", "did you mean")],
)
def test_master_refusals(cli, selector, message):
    result = cli("import", f"{MASTER}:{selector}")
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_the_printed_scenario_is_the_returned_one(cli):
    result = cli("import", FAMILY)
    assert result.code == 0
    assert tomllib.loads(result.out) == imported(FAMILY)


def test_many_scenarios_are_listed(cli):
    result = cli("import", MASTER)
    assert result.code == 0
    assert "sample-labels\n    simple-cpu; concurrency 32,64" in result.out
    assert "sample-atom\n    refused: the engine ATOM" in result.out
    with pytest.warns(kvsim.KvsimWarning, match="sample-atom is left out"):
        assert len(kvsim.import_recipe(MASTER)) == 3


def test_many_scenarios_go_into_a_folder(cli, tmp_path):
    assert cli("import", MASTER, "--out", tmp_path / "all").code == 0
    files = sorted((tmp_path / "all").glob("*.toml"))
    assert [file.stem for file in files] == ["sample-family", "sample-labels", "sample-pd"]
    assert [cli("show", file).code for file in files] == [0, 0, 0]
    assert "name a folder" in cli("import", MASTER, "--out", tmp_path / "one.toml").err


def test_only_an_earlier_import_is_overwritten(cli, tmp_path):
    out = tmp_path / "pd.toml"
    first = cli("import", PD, "--out", out)
    assert (first.code, first.out) == (0, "")
    assert "HF_TOKEN" in first.err
    assert cli("import", PD, "--out", out).code == 0
    assert cli("import", FAMILY, "--out", out).code == 2
    assert cli("import", FAMILY, "--out", out, "--overwrite").code == 0
    out.write_text("mine = true\n")
    assert cli("import", PD, "--out", out).code == 2
    assert cli("import", MASTER, "--out", tmp_path).code == 2
    assert [path.read_text() for path in tmp_path.glob("[!.]*")] == ["mine = true\n"]


def test_set_changes_the_result():
    scenario = imported(PD, settings={"host.size": "2TB", "prefill.workers": 1})
    assert scenario["host"]["size"] == "2000GB"
    assert "size_per_rank" not in scenario["host"]
    assert "workers" not in scenario["prefill"]
