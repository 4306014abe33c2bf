"""No setting is parsed and then dropped: each one changes what is simulated, or kvsim says that it does not."""

import re
from pathlib import Path

import pytest

from kvsim import InputError
from kvsim.config.schema import ROLES, PointRange
from kvsim.config.switches import Switches
from kvsim.deploy.deploy import deploy
from kvsim.scenario.keys import FILE_KEYS, known_parsers
from kvsim.scenario.resolve import concurrencies, resolve
from kvsim.scenario.sources import preset_names
from kvsim.studies.workloads import trace_key
from kvsim.util.fields import parsers
from kvsim.workload.chat import ChatSettings
from kvsim.workload.rag import RagSettings

KEYS_PAGE = Path(__file__).parents[2] / "docs" / "reference" / "keys.md"
CALIBRATION = Path(__file__).parents[1] / "fixtures" / "formats" / "calibration-v1.toml"
FLAG = ("true", "false")
VALUES = {
    "engine": ("vllm", "sglang"),
    "engine_version": ("0.5", "1.0"),
    "precision": ("fp4", "fp8"),
    "max_context_tokens": (100_000, 200_000),
    **{f"role.{name}": (2, 4) for name in ("workers", "dp", "dcp", "pp", "prefill_interval")},
    "role.tp": (8, 16),
    "role.ep": (1, 4),
    "role.prefill_cp": (1, 4),
    "role.memory_fraction": (0.963, 0.964),
    "role.kv_pool": ("20GiB", "30GiB"),
    "role.max_pool_tokens": (150_000, 200_000),
    "role.weights_per_gpu": ("50GiB", "60GiB"),
    "role.engram": ("host", "gpu"),
    "role.max_running": (5, "3x"),
    **{
        f"role.{name}": (2048, 4096)
        for name in ("chunk_tokens", "long_prefill_threshold", "retention_interval")
    },
    "role.capacity_policy": ("max-utilization", "static-batch"),
    "role.batch_wait_steps": (10, 20),
    "role.batch_wait_ratio": (0.5, 0.9),
    "role.reserved_output_tokens": (1000, 2000),
    **dict.fromkeys(("role.chunked_prefill", "role.partial_reuse"), FLAG),
    "role.queue": ("fcfs", "lpm"),
    "role.delayer_low_watermark": (0.5, 0.7),
    "role.block_size": (512, 1024),
    "role.match_unit": (32, 64),
    **{f"role.{name}_ratio": (0.2, 0.3) for name in ("window", "state")},
    **{f"role.{name}": (64, 128) for name in ("window_tails", "state_slots", "state_track_interval")},
    "role.state_replay_tokens": (8, 16),
    **{f"role.{name}": FLAG for name in ("lazy_state_buffer", "language_model_only", "whole_windows")},
    "role.kv_dtype": ("fp8", "bf16"),
    "role.kv_layout": ("plain", "packed"),
    "role.index_dtype": ("fp8", "fp4"),
    "role.state_dtype": ("fp32", "bf16"),
    **{f"role.{name}_kernel": ("a", "b") for name in ("attention", "moe")},
    **{f"role.{name}": FLAG for name in ("reserve_graph_memory", "async_scheduling", "prefill_delayer")},
    **{
        f"role.{name}": FLAG for name in ("prefix_caching", "encoder_replay", "decoder_replay", "layer_split")
    },
    **{f"{table}.bandwidth": ("10GB/s", "20GB/s") for table in ("host", "transfer")},
    **dict.fromkeys(("host.latency", "transfer.latency", "host.lease", "workload.duration"), (1, 2)),
    "host.backend": ("mooncake", "none"),
    **{f"host.{name}": ("50GB", "90GB") for name in ("size", "size_per_rank", "local_size_per_rank")},
    **dict.fromkeys(("host.ratio", "host.local_ratio", "speculation.draft_tokens"), (2, 3)),
    "host.policy": ("eager", "lazy"),
    "host.roles": ("prefill", "prefill,decode"),
    "host.chunk_tokens": (12288, 24576),
    **dict.fromkeys(("host.high_watermark", "host.eviction_ratio", "router.cache_threshold"), (0.5, 0.6)),
    **{f"router.{name}": ("random", "kv-cost") for name in ("policy", "decode_policy")},
    **{f"router.{name}": (2, 3) for name in ("affinity", "decode_affinity", "guess_ttl", "overlap_credit")},
    **{f"router.{name}": (2, 3) for name in ("prefill_load_scale", "balance_absolute", "balance_relative")},
    "speculation.acceptance_length": (1.5, 2),
    "speculation.method": ("mtp", "dspark"),
    **dict.fromkeys(("host.decode_lookup", "host.stores_output", "router.kv_events"), FLAG),
    **dict.fromkeys(
        ("speculation.thinking", "speculation.adaptive_verification", "workload.fork_effect"), FLAG
    ),
    **{f"{table}.eviction": ("lru", "lfu" if table == "role" else "arc") for table in ("role", "host")},
    **{f"{table}.ttl": (60, 300) for table in ("role", "host")},
    **{f"{table}.after_ttl": ("drop", "keep") for table in ("role", "host")},
    "host.store_threshold": (1, 2),
    **dict.fromkeys(
        ("disk.read_bandwidth", "disk.write_bandwidth", "host.memory_bandwidth"), ("5GB/s", "9GB/s")
    ),
    **dict.fromkeys(
        ("disk.latency", "disk.ttl", "host.prefetch_timeout", "host.prefetch_timeout_per_1k"), (1, 2)
    ),
    **dict.fromkeys(("disk.high_watermark", "disk.eviction_ratio"), (0.5, 0.6)),
    "disk.size": ("60TB", "90TB"),
    "disk.scope": ("node", "cluster"),
    "disk.device": ("nvme-pcie4", "nvme-pcie5"),
    "disk.count": (16, 32),
    "disk.promote": FLAG,
    "disk.eviction": ("lru", "fifo"),
    "disk.after_ttl": ("drop", "keep"),
    "host.prefetch": ("timeout", "best_effort"),
    "host.scope": ("worker", "cluster"),
    "router.dp_aware": FLAG,
    "router.affinity_from": ("end", "send"),
    "router.host_credit": (0.75, 0.25),
    "timing.front_end": ("python", "rust"),
    "timing.front_end_processes": (2, 3),
    "workload.overflow": ("compact", "reject"),
    "workload.idle_timeout": ("30m", "2h"),
    "workload.output_tokens": (100, 200),
    **{f"workload.fixed.{name}_tokens": (128, 256) for name in ("input", "output", "prefix")},
    "workload.fixed.length_ratio": (0.5, 0.8),
    "workload.fixed.requests": ("2x", 100),
    "workload.fixed.prefix_groups": (2, 4),
    "workload.fixed.prompts_per_group": (2, 4),
    **{f"workload.{name}": (2, 4) for name in ("rate", "arrival_cv", "stages", "speedup", "lead_in")},
    "workload.max_in_flight": (2, 4),
    **{f"workload.slo_{name}": (2, 4) for name in ("ttft", "itl")},
    **{f"workload.chat.{name}": (2, 3) for name in parsers(ChatSettings)},
    **{f"workload.rag.{name}": (2, 3) for name in parsers(RagSettings)},
    "workload.trace": ("agentx", "agentx-256k"),
    **{f"workload.{name}": (32, 64) for name in ("concurrency", "seed", "trace_block_size")},
    "workload.driver": ("agentx", "sequential"),
    "workload.pacing": ("v1", "gap-cut"),
    "workload.warmup": ("primers", "none"),
    **{f"switches.{name}": FLAG for name in parsers(Switches)},
}
LABELS = {"name", "description"}
NOT_MODELLED = {"role.attention_kernel", "role.moe_kernel", "speculation.adaptive_verification"}
WHAT_IFS = {"role.ttl", "host.ttl", "disk.ttl"}  # which always get a warning

SGLANG = {"gpu": "b300", "engine": "sglang", "serving.tp": 8, "workload.concurrency": 8}
BASES = [
    *(resolve(preset, concurrency=concurrencies(preset)[-1]).to_data() for preset in preset_names()),
    {
        "model": "qwen3.5-397b",
        **SGLANG,
        "host": {"backend": "mooncake", "size": "9TB", "policy": "write_back"},
    },
    {"model": "qwen3.5-397b", **SGLANG, "speculation.draft_tokens": 3},
    {"model": "glm-5.2", **SGLANG, "serving.prefill_cp": 8, "serving.dp": 2, "router.policy": "cache-aware"},
    {
        "model": "deepseek-v4.1-flash",
        **SGLANG,
        "serving.dp": 2,
        "router": {"policy": "kv", "kv_events": False},
    },
    {"model": "llama-3.1-70b", "gpu": "b200", "serving.tp": 4, "workload.concurrency": 8},
    {"extends": "kimi-k3-b300", "host.policy": "lazy", "serving.prefill_interval": 4},
    {"model": "kimi-k3", "gpu": "b300", "serving": {"tp": 8, "dcp": 8}, "workload.concurrency": 8},
    {
        "extends": "minimax-m2.5-h100",
        "serving.workers": 2,
        "host.backend": "lmcache",
        "workload": {"trace": "fixed", "fixed.prefix_tokens": 64},
    },
    {"extends": "minimax-m2.5-h100", "host.backend": "offloading", "host.ttl": 60, "serving.ttl": 60},
    {"extends": "kimi-k3-b300", "engine_version": "0.31"},
    {"extends": "minimax-m2.5-h100", "host.backend": "mooncake", "disk": {"size": "50TB", "ttl": 60}},
    {"extends": "minimax-m2.5-h100", "host": {"backend": "offloading", "size": 0}, "disk.size": "50TB"},
    {"model": "glm-5.2", **SGLANG, "host.backend": "hicache", "disk.device": "shared-fs"},
    {"model": "gpt-oss-120b", "gpu": "b200", "engine": "trtllm", "host.backend": "host-cache"},
    {"model": "llama-3.1-8b", "gpu": "h100", "engine": "trtllm", "max_context_tokens": 8000}
    | {"serving": {"batch_wait_steps": 5, "batch_wait_ratio": 0.7}},
    {"model": "qwen3.5-397b", "gpu": "b300", "engine": "trtllm", "prefill.tp": 4, "decode.dp": 8},
    *({"extends": "minimax-m2.5-h100", "workload": {"trace": name, "rate": 1}} for name in ("chat", "rag")),
]


def simulated(base, key, value):
    """All that a run reads, and whether kvsim spoke up about the key."""
    try:
        scenario = resolve(base, settings={key: value})
        deployed = deploy(scenario)
    except InputError:
        return None, True
    inputs = deployed.deployment, scenario.load_spec(), trace_key(scenario, 0)
    return inputs, any(warning.startswith(f"{key}: ") for warning in deployed.warnings)


def test_every_key_is_tried():
    keys = {re.sub(f"^({'|'.join(ROLES)})\\.", "role.", key) for key in known_parsers()}
    assert keys == {*VALUES, *LABELS, "timing.calibration"}


@pytest.mark.parametrize("key", VALUES)
def test_a_key_has_an_effect_somewhere_and_is_never_dropped_in_silence(key):
    has_effect = False
    for base in BASES:
        for role in resolve(base).roles if key.startswith("role.") else [""]:
            (first, spoke), (second, spoke_too) = (
                simulated(base, key.replace("role.", f"{role}."), value) for value in VALUES[key]
            )
            is_tierless = key == "host.backend" and not resolve(base).host.size
            assert first != second or spoke or spoke_too or is_tierless, (base, role)
            has_effect |= first != second and (key in WHAT_IFS or not (spoke or spoke_too))
    assert has_effect != (key in NOT_MODELLED)


def test_a_calibration_changes_the_costs(tmp_path):
    step_s = []
    for layer_us in (400, 800):
        path = tmp_path / f"{layer_us}.toml"
        path.write_text(CALIBRATION.read_text().replace("\nlayer_us = 400.0", f"\nlayer_us = {layer_us}"))
        deployed = deploy(resolve("minimax-m2.5-h100", settings={"timing.calibration": path}))
        step_s.append(deployed.deployment.serving.costs.step_s)
    assert step_s[1] == pytest.approx(2 * step_s[0])


def documented_keys(heading):
    section = re.search(f"^#+ [^\n]*{re.escape(heading)}.*?(?=^#+ |\\Z)", KEYS_PAGE.read_text(), re.M | re.S)
    cells = re.findall(r"^\| (`.*?) \|", section[0], re.M)
    return {key for cell in cells for key in re.findall(r"`(\w+)`", cell)}


def test_the_docs_list_the_other_keys():
    top = {key for key in known_parsers() if "." not in key} | {"model", "gpu", *FILE_KEYS}
    assert documented_keys("Top level") == top
    assert documented_keys("`[[points]]`") == set(parsers(PointRange))
