"""What is refused, and what is warned of, before a run."""

import re

import pytest

from kvsim import InputError
from kvsim.deploy.deploy import deploy
from kvsim.scenario.resolve import concurrencies, resolve
from kvsim.scenario.sources import preset_names

KIMI, MINIMAX, MUSE = "kimi-k3-b300", "minimax-m2.5-h100", "muse-spark-h100"
V4, MOONCAKE, FLASH = "deepseek-v4-b200", "deepseek-v4-gb300-mooncake", "deepseek-v4.1-flash-gb300-pd"


def deploy_with(preset, assignments):
    settings = dict(pair.split("=") for pair in assignments.split("; "))
    return deploy(resolve(preset, concurrency=concurrencies(preset)[-1], settings=settings))


@pytest.mark.parametrize("preset", preset_names())
def test_presets_deploy_at_every_point_without_a_warning(preset):
    warnings = [deploy(resolve(preset, concurrency=n)).warnings for n in concurrencies(preset)]
    assert len(warnings) >= 3
    assert not any(warnings)


def test_presets_follow_their_recipes_along_the_sweep():
    def points(preset):
        return [deploy(resolve(preset, concurrency=n)).deployment for n in concurrencies(preset)]

    assert [(d.draft_tokens, d.acceptance_length) for d in points(KIMI)[1:4]] == [(7, 3.84), (3, 3.0), (0, 1)]
    assert [d.serving.max_running for d in points(MUSE)] == [2, 4, 8, 8]
    assert [(d.gpus, bool(d.tiers)) for d in points(MOONCAKE)] == [
        (36, False),
        (20, True),
        (20, True),
        (24, True),
    ]
    assert [(d.gpus, d.acceptance_length) for d in points(f"{V4}-pd")] == [(16, 3.77), (16, 3.77), (24, 3.77)]


@pytest.mark.parametrize(
    ("preset", "assignments", "message"),
    [
        (KIMI, "gpu=h100", r"does not fit on 8 x h100: 0.9 x 79.20 GiB - 191.11 GiB of weights"),
        (KIMI, "serving.tp=4", "serving.tp: kimi-k3 does not fit"),
        (KIMI, "serving.memory_fraction=0.7", r"Raise it above 0\.75"),
        (MINIMAX, "serving.tp=2; serving.kv_pool=1GiB", r"weights take 107\.\d+ GiB of each GPU's 79.20 GiB"),
        (KIMI, "host.backend=hicache", r"HiCache \(hicache\) is not a tier of vLLM; use simple-cpu"),
        (MUSE, "host.backend=simple-cpu", "not a tier of SGLang"),
        (KIMI, "host.policy=write_back", "SimpleCPUOffload has no write_back; use eager or lazy"),
        (MUSE, "host.policy=lazy", "HiCache has no lazy"),
        (FLASH, "host.size=1TB", "host.size: a size needs a backend"),
        (FLASH, "host.backend=simple-cpu", "needs a size"),
        (KIMI, "host.size=100MB", "= 0 blocks"),
        (KIMI, "serving.match_unit=100", r"100 does not divide the block: 1536 = 15 x 100 \+ 36"),
        (MINIMAX, "serving.match_unit=48", "48 does not divide the block"),
        (MUSE, "speculation.acceptance_length=8.5", r"7 \+ 1 = 8"),
        (MINIMAX, "speculation.acceptance_length=3", r"0 \+ 1 = 1"),
        (MUSE, "speculation.draft_tokens=9", "no acceptance length .* set speculation.acceptance_length"),
        (MUSE, "speculation.method=mtp", "no drafter 'mtp'; choose from dflash"),
        (KIMI, "serving.pp=94", "has only 93 layers"),
        (KIMI, "serving.tp=7", "96 query heads cannot be split over 7"),
        (KIMI, "serving.dcp=3", "3 does not divide the 8 GPUs"),
        (V4, "serving.dcp=8", "DCP with the window layers"),
        (V4, "serving.block_size=16", "a multiple of 128"),
        (V4, "serving.chunk_tokens=1000", "a multiple of the page"),
        (V4, "serving.kv_layout=fp4", "only DeepSeek-V4.1"),
        (MUSE, "serving.window_ratio=0.001", "one long request needs"),
        (MINIMAX, "serving.kv_pool=1 blocks", "keeps one back"),
        (MINIMAX, "serving.workers=1024; serving.dp=8", "limit of 4,096 ranks"),
        (MOONCAKE, "decode.block_size=512", "differs from the prefill role's 256"),
        (MOONCAKE, "decode.chunk_tokens=2", r"3 \+ 1 tokens"),
        (MOONCAKE, "host.chunk_tokens=100", "not a multiple of the 256"),
        (MOONCAKE, "host.eviction_ratio=1", "leaves nothing"),
    ],
)
def test_impossible_set_ups_are_refused_with_the_arithmetic(preset, assignments, message):
    with pytest.raises(InputError, match=message):
        deploy_with(preset, assignments)


@pytest.mark.parametrize(
    ("preset", "assignments", "message"),
    [
        (MUSE, "serving.memory_fraction=0.97", r"leaves 2.34 GiB for activations"),
        (MUSE, "serving.memory_fraction=0.95", "longer prompts do not fit"),
        (KIMI, "engine_version=0.33; serving.memory_fraction=0.999", "may run out of memory"),
        (V4, "host.ratio=1", "no larger than the GPU pool"),
        (MINIMAX, "host.size=300GB", 'no larger than the GPU pool.*"lazy"'),
        (MOONCAKE, "host.size=100GB", "no larger than the GPU pool"),
        (MINIMAX, "host.size=3TB", "needs 3 TB of DRAM, more than the 2.009 TB of one h100 node"),
        (MINIMAX, "serving.prefix_caching=false", "never read"),
        (MINIMAX, "serving.kv_pool=70GiB", "no real engine could start"),
        (FLASH, "speculation.adaptive_verification=true", "adaptive verification is not modelled"),
        (KIMI, "serving.attention_kernel=flashinfer", "kernel choices are not modelled"),
        (KIMI, "serving.block_size=64", "vLLM raises 64 to 1536"),
        (KIMI, "serving.ep=16", "8 is used"),
        (MINIMAX, "engine_version=v0.24.0", "vLLM 0.24 runs by the rules of 0.27"),
        (KIMI, "engine_version=1.2", "by the rules of 0.35"),
        (V4, "engine_version=0.6.1", "SGLang 0.6 runs by the rules of 0.5"),
        (
            MINIMAX,
            "serving.memory_fraction=0.9; serving.kv_pool=40GiB",
            "memory_fraction: has no effect: kv_pool",
        ),
        (MINIMAX, "host.size=0; host.policy=lazy", "host.policy: has no effect: there is no tier"),
        (KIMI, "speculation.method=dspark", "has no effect: speculation.draft_tokens is 0"),
        (V4, "host.backend=mooncake; host.local_ratio=1", "local_ratio: .* little can be fetched"),
        (MUSE, "host.size=1TB", r"1 TB takes 1\.\d+ TB of DRAM, with drafter KV"),
        (MOONCAKE, "prefill.kv_pool=400000 tokens", "of one long request take .* lower chunk_tokens"),
        (KIMI, "switches.host_continues_attention_hit=true", "can lose a whole hit"),
        (KIMI, "engine_version=0.27; switches.host_continues_attention_hit=false", "misplaces states"),
        (MINIMAX, "router.policy=random", "only one rank"),
        (
            KIMI,
            "serving.dcp=1; switches.dcp_implies_match_unit=false",
            "dcp_implies_match_unit: has no effect: dcp is 1",
        ),
    ],
)
def test_doubtful_set_ups_get_one_warning(preset, assignments, message):
    (warning,) = deploy_with(preset, assignments).warnings
    assert re.search(message, warning)


def test_a_match_unit_with_a_tier_is_known_to_crash_the_older_vllm():
    assignments = "engine_version=0.27; serving.dcp=1; serving.match_unit=128"
    assert any("crashes" in warning for warning in deploy_with(KIMI, assignments).warnings)


def test_turning_drafts_off_clears_an_earlier_acceptance_length():
    scenario = resolve(
        MUSE, settings={"speculation.acceptance_length": 3}, varied={"speculation.draft_tokens": 0}
    )
    deployed = deploy(scenario)
    assert (deployed.deployment.acceptance_length, deployed.warnings) == (1, ())


def test_an_exclusive_tier_may_be_small():
    assert not deploy_with(V4, "host.ratio=1; host.policy=write_back").warnings


def test_versions_resolve_to_switches_which_can_be_overridden():
    def options(assignments):
        return deploy_with(MOONCAKE, assignments).deployment.serving.engine

    old, new = options("engine_version=0.27"), options("engine_version=0.35")
    assert (old.drop_last_block, old.lookahead_tokens, old.host_refresh_on_hit) == (True, 0, False)
    assert (new.drop_last_block, new.lookahead_tokens, new.host_refresh_on_hit) == (False, 1, True)
    assert not options("switches.drop_last_block=false").drop_last_block


def test_hits_inside_a_dcp_block():
    def unit(assignments):
        return deploy_with(KIMI, assignments).deployment.serving.engine.match_unit

    assert unit("switches.dcp_implies_match_unit=false") == 0
    assert unit("switches.dcp_implies_match_unit=true") == 1536
    assert unit("serving.match_unit=128") == 128
    assert unit("serving.match_unit=128; engine_version=0.27") == 0
    assert "under DCP" in deploy_with(KIMI, "serving.match_unit=128; engine_version=0.27").warnings[0]
