"""TensorRT-LLM's profile: its arithmetic, its defaults, and what reaches the scheduler."""

import polars as pl
import pytest

import kvsim
from kvsim.deploy.deploy import deploy
from kvsim.scenario.resolve import resolve
from kvsim.util.units import GIB

LLAMA = {"engine": "TensorRT-LLM", "model": "llama-3.1-8b", "gpu": "h100", "workload.concurrency": 8}
FIXED = {"workload.trace": "fixed", "workload.fixed.input_tokens": 8000, "workload.fixed.output_tokens": 4}


def deployed(settings):
    return deploy(resolve(LLAMA, settings=settings))


def test_the_fraction_is_of_what_the_weights_leave():
    def kv_bytes(fraction, weights):
        settings = {"serving.memory_fraction": fraction, "serving.weights_per_gpu": weights * GIB}
        return deployed(settings).roles[0].kv_bytes

    assert kv_bytes(0.8, 16) == pytest.approx(2 * kv_bytes(0.4, 16), rel=1e-3)
    assert kv_bytes(0.5, 16) - kv_bytes(0.5, 36) == pytest.approx(10 * GIB, rel=1e-3)
    with pytest.raises(kvsim.InputError, match="does not fit"):
        kv_bytes(0.9, 79)


def test_prefill_is_chunked_only_where_prompts_would_be_rejected():
    short, long = deployed(FIXED), deployed({})
    assert short.deployment.serving.engine.whole_prompts
    assert not short.warnings
    assert not long.deployment.serving.engine.whole_prompts
    assert any("rejects prompts of over 8,192" in warning for warning in long.warnings)


def test_a_prompt_beyond_a_step_is_rejected_with_its_cure():
    settings = FIXED | {"serving.chunked_prefill": False, "serving.chunk_tokens": 4096}
    with pytest.warns(kvsim.KvsimWarning) as caught:
        metrics = kvsim.run(LLAMA, settings=settings, ensemble=0).metrics
    assert not metrics["valid"]
    assert any("Turn chunked_prefill on" in str(each.message) for each in caught)


@pytest.mark.parametrize(("partial", "hit"), [(True, 77), (False, 64)])
def test_hits_end_on_the_token(partial, hit):
    prompts = [list(range(100)), [*range(77), *range(500, 523)]]
    log = pl.DataFrame({"timestamp": [0, 9000], "input_length": 100, "output_length": 4, "hash_ids": prompts})
    settings = {"workload.trace_block_size": 1, "serving.partial_reuse": partial, "max_context_tokens": 4096}
    scenario = {key: value for key, value in LLAMA.items() if key != "workload.concurrency"}
    assert kvsim.run(scenario, trace=log, settings=settings, ensemble=0).metrics["gpu_hit_tokens"] == hit


@pytest.mark.parametrize(
    ("model", "tp"),
    [
        ("gpt-oss-120b", 1),
        ("qwen3.5-397b", 4),
        ("deepseek-v4-pro", 8),
        ("gemma-3-27b", 2),
        ("llama-4-scout", 4),
    ],
)
def test_windows_and_states_take_about_their_own_bytes(model, tp):
    scenario = resolve(LLAMA, settings={"model": model, "gpu": "b300", "serving.tp": tp})
    result = deploy(scenario)
    (full, *others), cache = result.deployment.serving.groups, result.timing.roles[0].cache
    layers, recurrent = scenario.model.attention, scenario.model.recurrent
    token_bytes = sum(cache.token_bytes(each, tp) for each in layers)
    assert full.block_bytes / full.span_tokens == pytest.approx(token_bytes)
    if recurrent:
        state_bytes = recurrent.layers * cache.state_bytes(recurrent, tp)
        assert sum(group.block_bytes for group in others) == pytest.approx(state_bytes, rel=0.07)
    elif not scenario.model.traits.is_compressed:
        window_bytes = sum(
            each.layers * cache.window_row_bytes(each, tp) for each in layers if each.window_tokens
        )
        assert sum(group.block_bytes / group.span_tokens for group in others) == pytest.approx(
            window_bytes, rel=0.04
        )


def test_older_releases_keep_window_layers_whole():
    old, new = (
        deployed({"model": "gpt-oss-20b", "engine_version": each}).roles[0] for each in ("1.2", "1.3")
    )
    assert new.gpu_tokens == pytest.approx(2 * old.gpu_tokens, rel=1e-3)


def test_a_measured_row_gets_the_engines_own_tier_whatever_it_is_called(tmp_path):
    path = tmp_path / "points.csv"
    path.write_text(
        "model,gpu,engine,tp,concurrency,corpus,duration_s,host_backend,host_gb_per_rank,memory_fraction,mean_itl_s\n"
        "minimax-m2.5,b200,dynamo-trt,2,24,agentx-256k,600,native,200,0.5,0.02\n"
    )
    (row,) = kvsim.compare(path, seeds=1, ensemble=0).table.to_dicts()
    assert row["predicted_host_hit"] > 0.1
    assert "host.backend=host-cache" in str(row["assumed"])
