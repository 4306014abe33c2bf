from dataclasses import replace
from datetime import date

import pytest

from kvsim.importers.checkpoint import build_date
from kvsim.validation.points.base import SETTINGS
from kvsim.validation.points.read import shipped_points
from kvsim.validation.row_keys import COLUMNS, IRRELEVANT, LAYOUT_COLUMNS, OTHER
from kvsim.validation.row_scenario import row_scenario, table_context
from kvsim.validation.row_settings import is_known

POINTS = {point.id: point for point in shipped_points()}
CONTEXT = table_context([])


def built(name, columns=None, **other):
    setup = POINTS[name].setup
    return row_scenario(
        replace(setup, columns={**setup.columns, **(columns or {})}, other={**setup.other, **other}), CONTEXT
    )


def test_every_key_of_the_shipped_table_is_modelled_or_declared_irrelevant():
    entries = {entry for point in POINTS.values() for entry in point.setup.other.items()}
    assert len(entries) > 60
    assert [entry for entry in entries if not is_known(*entry)] == []
    assert OTHER.keys().isdisjoint(IRRELEVANT) and {*COLUMNS, *LAYOUT_COLUMNS} <= SETTINGS.keys()


def test_every_shipped_row_builds_with_its_gpus_and_loses_no_setting():
    for point in POINTS.values():
        row = row_scenario(point.setup, CONTEXT)
        assert (
            sum(role.workers * role.tp * role.dp for role in row.scenario.roles.values())
            == point.setup.columns["gpus"]
        )
        assert all("sums both roles" in note or "decoder's own tier" in note for note in row.ignored), (
            point.id
        )


@pytest.mark.parametrize(
    ("name", "pool"),
    [
        ("dsv41flash-b200-vllm-dep4-c66", (12 * 2**30, "bytes")),
        ("dsv4-b200-vllm-dep8-simple-cpu-c196", (round(32.27 * 2**30), "bytes")),
        ("dsv41flash-gb200-vllm-dep4-c64", (13_868_792 // 4, "logged tokens")),
        ("dsv41flash-b200-sglang-tp4-c1", (139_522_048 // 4, "logged tokens")),
        ("dsv41flash-gb200-sglang-tp4-c1", (37_880_320, "logged tokens")),
    ],
)
def test_a_logged_pool_is_an_input_for_one_rank(name, pool):
    found = built(name).scenario.serving.kv_pool
    assert (found.amount, found.unit) == pool


def test_pacing_warmup_and_hit_window_come_from_the_row():
    row = built("kimik2.7-mi355x-vllm-tp4-lmcache-c16")
    workload = row.scenario.workload
    assert (workload.trace, workload.pacing, workload.warmup) == ("agentx-256k", "gap-cut", "primers")
    assert (row.hit_window, row.scenario.engine_version) == ("profile", "0.24")
    assert built("dsv41flash-b200-sglang-tp4-c16").hit_window == "with-warmup"


def test_keys_that_only_recipes_use_are_modelled():
    other = {
        "disable_eagle_block_drop": "true",
        "engram": "gpu-shared-by-all-prefill-ranks",
        "decode_balance": "total_tokens",
    }
    row = built("dsv41flash-b300-vllm-pd-simple-cpu-c256", **other)
    scenario = row.scenario
    assert (scenario.switches.drop_last_block, scenario.serving.engram) == (False, "gpu-shared")
    assert scenario.router.decode_policy == "least-tokens" and not row.ignored


def test_unknown_keys_values_and_refused_settings_are_listed_and_the_rest_is_kept():
    row = built(
        "dsv41flash-b200-sglang-tp4-c16",
        {"router": "acme:psychic", "block_size": 100},
        turbo="on",
        schedule_policy="dfs",
    )
    assert {note.split(" ")[0] for note in row.ignored} == {
        "router=acme:psychic",
        "turbo=on",
        "schedule_policy=dfs",
        "block_size=100",
    }
    assert row.scenario.serving.window_tails == 512


def test_a_tier_of_unknown_size_is_kept_and_an_unknown_corpus_is_not_opened():
    row = built("kimik2.7-mi355x-vllm-tp8-c8", {"host_backend": "offloading", "corpus": "mine.jsonl"})
    assert row.scenario.host.size_per_rank == pytest.approx(0.75 * row.scenario.gpu.node_dram / 8, rel=1e-3)
    assert row.scenario.workload.trace == "agentx" and "--trace" in row.ignored[0]


def test_only_an_unknown_recipe_borrows_its_siblings_scheduling():
    guessed = built("dsv41flash-gb200-vllm-dep4-c170")
    assert guessed.scenario.serving.prefill_interval == 96
    assert "prefill_interval=96 (as dsv41flash-gb300-vllm-dep4-c170)" in guessed.assumed
    known = built("dsv41flash-gb200-vllm-dep4-c170", {"settings_basis": "exact"})
    assert known.scenario.serving.prefill_interval == 0
    assert "serving.chunk_tokens=16384" in known.assumed


@pytest.mark.parametrize(
    ("image", "version"),
    [
        ("lmsysorg/sglang:v0.5.21-cu130", "0.5.21"),
        ("lmsysorg/sglang:nightly-dev-cu13-20260711-7de33ce8", "0.5"),
        ("lmsysorg/sglang-rocm:v0.5.23-rocm10-mi35x-20261219", "1.0"),
    ],
)
def test_a_builds_date_wins_over_its_number_and_the_runs_date(image, version):
    assert built("glm5.2-b200-sglang-tp8-c4", {"image": image}).scenario.engine_version == version


def test_flags_that_carry_a_setting_are_modelled():
    prefill = built("glm5.2-b200-vllm-2p1d-offloading-c32").scenario.serving
    assert (prefill.kv_pool.amount, prefill.kv_pool.unit) == (1_572_864, "logged tokens")
    scenario = built("glm5.2-h200-sglang-2p2d-c8").scenario
    assert (scenario.router.policy, scenario.decode.max_pool_tokens) == ("random", 1_048_576)
    assert built("qwen3.5-b200-vllm-tp4-c24").scenario.serving.block_size == 2128


def test_an_overall_hit_rate_is_scored_as_prefill_avoided():
    point = POINTS["glm5.2-b200-vllm-dep8-internal-lb-offloading-c32"]
    assert (point.prefill_avoided, point.is_under_pressure, point.setup.other) == (0.514, True, {"ep": "8"})


def test_drafts_of_unknown_acceptance_are_kept():
    speculation = built(
        "kimik2.7-mi355x-vllm-tp8-c8", {"model": "deepseek-r1", "draft_tokens": 3}
    ).scenario.speculation
    assert speculation.draft_tokens == 3 and 2 < speculation.acceptance_length < 3.5


def test_llm_d_counts_affinity_from_the_send_and_vllms_own_balancer_is_not_a_router():
    router = built("glm5.2-b200-vllm-dep8-affinity-offloading-c24").scenario.router
    assert (router.policy, router.affinity, router.affinity_from) == ("least-tokens", 300, "send")
    assert built("glm5.2-b200-vllm-dep8-internal-lb-offloading-c24").scenario.router.policy == "vllm-internal"


def test_a_row_sets_recurrent_states_and_any_key_of_the_deployment_but_opens_no_file():
    other = {"mamba_ssm_dtype": "bfloat16", "host.bandwidth": "20GB/s", "timing.calibration": "mine.toml"}
    row = built("qwen3.5-b200-vllm-tp4-offloading-c32", max_model_len="200000", **other)
    scenario = row.scenario
    assert (scenario.serving.state_dtype, scenario.host.bandwidth) == ("bf16", 20e9)
    assert (scenario.max_context_tokens, row.ignored) == (200_000, ("timing.calibration=mine.toml",))


def test_the_front_end_is_the_rows_own_or_dynamos_or_that_of_a_tuned_run():
    def front_end(name, **other):
        timing = built(name, **other).scenario.timing
        return timing.front_end, timing.front_end_processes

    assert front_end("glm5.2-h200-sglang-2p2d-c8") == ("rust", None)
    assert front_end("qwen3.5-b200-vllm-tp4-c24") == ("unknown", None)
    assert front_end("qwen3.5-b200-vllm-tp4-c24", api_server_count="2") == ("python", 2)


def test_an_old_build_takes_the_oldest_known_release():
    image = "lmsysorg/sglang:nightly-dev-20260216-d3bae71e"
    assert built("glm5.2-b200-sglang-tp8-c4", {"image": image}).scenario.engine_version == "0.5"


@pytest.mark.parametrize(
    "tag",
    ["nightly-20260909", "0.28.1.dev20260909", "gabc1234.d20260909", "202609091230", "20261399-20260909"],
)
def test_a_row_and_a_recipe_date_a_build_alike(tag):
    image = f"vllm/vllm-openai:{tag}"
    assert build_date(image) == date(2026, 9, 9)
    assert built("kimik2.7-mi355x-vllm-tp4-lmcache-c16", {"version": image}).scenario.engine_version == "0.29"


def test_digits_in_a_commit_hash_are_no_date():
    assert build_date("vllm/vllm-openai:nightly-ab20260909cd") is None
