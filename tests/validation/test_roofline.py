from dataclasses import asdict, fields

import pytest

import kvsim
from kvsim.catalog.lookup import GPUS, MODELS
from kvsim.catalog.model import CacheFormat, Precision
from kvsim.spec import Parallelism
from kvsim.timing.calibration import Calibration, Measured
from kvsim.timing.calibration_file import calibration_text
from kvsim.timing.coefficients import COEFFICIENTS, FITTED, GUESSES
from kvsim.timing.roofline import AttentionRoofline, Layout, step_costs

# Every kernel at its peak, and none of the refinements, so that a cost can be worked out by hand.
PEAK = {name: 1.0 if each.is_share else each.guess for name, each in COEFFICIENTS.items()}
PEAK |= {name: value / 10 for name, value in PEAK.items() if name.endswith("_us")}
PEAK |= dict.fromkeys(("overlap", "softmax_width", "sparse_heads", "expert_imbalance", "expert_passes"), 0.0)
BF16 = Precision("bf16", "bf16")


def costs(model, gpu="b200", coefficients=PEAK, precision=None, cache=None, **layout):
    model = MODELS.get(model)
    if layout.get("draft_tokens"):
        layout["draft"] = next(iter(model.drafts.values()))
    precision = precision or next(iter(model.precisions.values()))
    counts = {each.name: layout.pop(each.name) for each in fields(Parallelism) if each.name in layout}
    worker = Layout(precision, cache or CacheFormat(), Parallelism(**counts), **layout)
    return step_costs(model, GPUS.get(gpu), worker, coefficients)


def test_a_dense_model_costs_what_its_shape_gives_by_hand():
    llama = costs("llama-3.1-8b", "h100", precision=BF16)
    assert llama.weights_at(1) == pytest.approx(2 * (8.03e9 - 128_256 * 4096) / 3.35e12, rel=0.01)
    assert llama.decode_context_s == pytest.approx(131_072 / 3.35e12)
    assert llama.prefill_pair_s == pytest.approx(32 * 32 * 4 * 128 / 989e12)
    assert 1 < llama.prefill_token_s / (2 * 6.98e9 / 989e12) < 1.2


def test_more_tokens_touch_more_experts_until_all_are_read():
    model = MODELS.get("minimax-m2.5")
    precision = next(iter(model.precisions.values()))
    reads = costs("minimax-m2.5").weights_s
    experts_s = model.expert_bytes(precision) / 8e12
    assert reads[1] - reads[0] == pytest.approx(experts_s * 8 / 256)
    assert reads[-1] - reads[0] == pytest.approx(experts_s, rel=0.03)
    assert list(reads) == sorted(reads)


def test_tp_splits_gqa_reads_but_only_dcp_splits_a_latent_cache():
    assert costs("minimax-m2.5", tp=4).decode_context_s == pytest.approx(
        costs("minimax-m2.5").decode_context_s / 4
    )
    four, eight, striped = (
        costs("kimi-k2.5", **each) for each in ({"tp": 4}, {"tp": 8}, {"tp": 8, "dcp": 8})
    )
    assert four.decode_context_s == eight.decode_context_s == pytest.approx(70_272 / 8e12)
    assert striped.decode_context_s == pytest.approx(eight.decode_context_s / 8)


def test_sparse_attention_pays_for_context_only_through_its_indexer():
    assert costs("glm-5.2").prefill_pair_s < costs("kimi-k2.5").prefill_pair_s / 10
    assert costs("glm-5.2", tp=8).prefill_pair_s == costs("glm-5.2").prefill_pair_s
    shared_out = costs("glm-5.2", tp=8, prefill_cp=8)
    assert shared_out.prefill_pair_s == pytest.approx(costs("glm-5.2").prefill_pair_s / 8)


def test_dp_ranks_share_the_experts_and_each_read_the_dense_weights():
    alone, spread = costs("deepseek-r1"), costs("deepseek-r1", dp=8, ep=8)
    assert spread.shared_prefill_token_s == pytest.approx(alone.shared_prefill_token_s / 8)
    assert spread.weights_s[0] == alone.weights_s[0]
    assert spread.step_s > alone.step_s


def test_decoder_replay_halves_long_prefills_and_leaves_decode_alone():
    whole, replayed = costs("deepseek-v4.1-flash"), costs("deepseek-v4.1-flash", decoder_replay=True)
    assert replayed.shared_prefill_token_s == pytest.approx(whole.shared_prefill_token_s / 2)
    assert replayed.prefill_token_s < 0.55 * whole.prefill_token_s
    assert replayed.prefill_chunk_s > whole.prefill_chunk_s
    assert replayed.decode_request_s == whole.decode_request_s


def test_drafts_are_verified_and_a_sequential_drafter_takes_a_pass_for_each():
    none, three = costs("deepseek-v4-pro"), costs("deepseek-v4-pro", draft_tokens=3)
    assert three.shared_decode_request_s == pytest.approx(4 * none.shared_decode_request_s)
    assert none.step_s < costs("deepseek-v4-pro", draft_tokens=1).step_s < three.step_s
    assert costs("kimi-k3", draft_tokens=3).step_s == costs("kimi-k3", draft_tokens=7).step_s


def test_small_batches_hide_their_arithmetic_behind_the_weights():
    llama = costs("llama-3.1-70b", "h200", GUESSES, Precision("fp8", "fp8"))
    one, eight, full = (llama.weights_at(batch) + batch * llama.decode_request_s for batch in (1, 8, 4096))
    assert eight < 1.03 * one and full < 1.03 * 4096 * llama.decode_request_s


def test_tp_does_not_split_the_moving_of_tokens_to_experts_but_ep_does():
    alone, tp, ep = (
        costs("deepseek-r1", coefficients=GUESSES, **each) for each in ({}, {"tp": 8}, {"tp": 8, "ep": 8})
    )
    assert alone.shared_prefill_token_s / 8 < ep.shared_prefill_token_s < tp.shared_prefill_token_s


def test_sparse_latent_attention_gains_nothing_from_fewer_than_64_heads():
    layers, cache = MODELS.get("deepseek-v4-pro").attention[1], CacheFormat("fp8")
    one, two, eight = (
        AttentionRoofline(GPUS.get("h200"), cache, GUESSES, tp).prefill_token(layers) for tp in (1, 2, 8)
    )
    assert one.fixed_s == pytest.approx(2 * two.fixed_s) and two == eight


def test_a_short_prompt_does_not_pay_for_a_whole_top_k():
    layers = MODELS.get("glm-5").attention[0]
    short, long = (
        AttentionRoofline(GPUS.get("b200"), CacheFormat(), GUESSES, prompt_tokens=each).prefill_token(layers)
        for each in (1024, None)
    )
    assert short.fixed_s == pytest.approx(long.fixed_s * 512 / 2048)


LAYOUTS = [
    ("kimi-k3", "b300", {"tp": 16, "dcp": 8, "draft_tokens": 3}),
    ("deepseek-v4-pro", "h200", {"dp": 8, "ep": 8, "front_end": "rust"}),
    ("minimax-m2.5", "b200", {}),
    ("minimax-m2.5", "b200", {"precision": Precision("nvfp4", "nvfp4")}),
]


@pytest.mark.parametrize("name", [name for name in FITTED if COEFFICIENTS[name].part])
def test_each_cost_coefficient_slows_some_step_and_speeds_none(name):
    def times(coefficients):
        for model, gpu, layout in LAYOUTS:
            found = costs(model, gpu, coefficients, **layout)
            yield from (value for part, value in asdict(found).items() if not part.startswith("weights"))
            yield found.weights_at(64) + 64 * (found.prefill_token_s + found.shared_prefill_token_s)

    slower = {**GUESSES, name: GUESSES[name] * (0.5 if COEFFICIENTS[name].is_share else 2)}
    ratios = [after / before for before, after in zip(times(GUESSES), times(slower), strict=True) if before]
    assert max(ratios) > 1.001 and min(ratios) > 0.999


@pytest.mark.parametrize("model", MODELS.names)
def test_every_model_has_positive_costs_on_every_gpu(model):
    for gpu in GPUS.names:
        found = costs(model, gpu, tp=2, dp=8, ep=16 if MODELS.get(model).experts else 1)
        assert min(found.step_s, found.prefill_token_s, found.prefill_pair_s, found.decode_context_s) > 0
        assert min(found.weights_s) > 0


def test_a_saturated_run_stays_under_the_gpus_peak_even_at_the_best_efficiencies(tmp_path):
    model, gpu = MODELS.get("minimax-m2.5"), GPUS.get("h100")
    (tmp_path / "peak.toml").write_text(
        calibration_text(Calibration(systems=[Measured(model.name, gpu.name, "vllm", 0, coefficients=PEAK)]))
    )
    settings = {
        "host.size": 0,
        "max_context_tokens": 10**6,
        "timing.calibration": str(tmp_path / "peak.toml"),
    }
    result = kvsim.run("minimax-m2.5-h100", concurrency=256, settings=settings, ensemble=0)
    computed, prompt = (result.requests[name].cast(float) for name in ("computed_tokens", "prompt_tokens"))
    products_s = 2 * model.active_parameters * computed.sum() / gpu.flops_per_s("fp8")
    attention_s = 62 * 48 * 4 * 128 * (computed * (prompt - computed / 2)).sum() / gpu.flops_per_s("bf16")
    assert 0.5 < (products_s + attention_s) / 8 / result.metrics["elapsed_s"] < 1
