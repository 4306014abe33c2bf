"""What is left for KV on one GPU, once the weights and the engine's own needs are taken off."""

import math

from kvsim._units import GIB, MIB, format_bytes, format_gib
from kvsim.catalog._model import BYTES_PER_PARAMETER
from kvsim.scenario._setup import RoleSetup

# These terms are estimates from the pools that engines logged; docs/catalog.md gives their errors.
_SGLANG_START_BYTES = 2.4 * GIB  # gone before the weights load, so the fraction does not apply to it
_SGLANG_BUFFER_BYTES = 2.6 * GIB
_SGLANG_V41_EXCHANGE_BYTES = 12 * GIB  # the fused expert exchange of DP attention on Blackwell
_VLLM_LIBRARY_BYTES = 3.5 * GIB
_GRAPH_BYTES = 2.3 * GIB
# Activation bytes for each value of a token's hidden vector: on its own rank, and on each DP peer.
_OWN_TOKEN_BYTES = {"standard": 32, "deepseek-v4": 32, "deepseek-v4.1": 170}
_PEER_TOKEN_BYTES = 4
_DCP_QUERY_BYTES = 5  # for each query value that DCP gathers from all heads, with the partial results
# An MXFP4 expert slice that is no multiple of the first width is padded to a multiple of the second.
_VLLM_TILES = (128, 128)
_SGLANG_TILES = {"hopper": (64, 128), "blackwell": (128, 256), "cdna4": (256, 256)}


def kv_budget_bytes(role: RoleSetup, weights: float) -> int | None:
    """None where the pool is given in blocks or tokens. The weights must fit in any case."""
    memory, pool = role.scenario.gpu.memory, role.settings.kv_pool
    if pool is not None:
        if weights >= memory:
            reason = f"the weights take {format_gib(weights)} of each GPU's {format_gib(memory)}"
            raise role.refusal("tp", f"{role.model.name} does not fit: {reason}. {_cure(role)}")
        return pool.amount if pool.unit == "bytes" else None
    fraction = role.fill("memory_fraction", _default_fraction(role))
    base = memory if role.is_vllm else memory - _SGLANG_START_BYTES
    overhead = _overhead_bytes(role)
    budget = int(fraction * base - weights - overhead)
    working = (
        f"{fraction:g} x {format_gib(base)} - {format_gib(weights)} of weights"
        f" - {format_gib(overhead)} of overhead"
    )
    if budget <= 0:
        if weights + overhead < base:
            key, cure = (
                "memory_fraction",
                f"Raise it above {(weights + overhead) / base:.3f}, or use more GPUs",
            )
        else:
            key, cure = "tp", _cure(role)
        reason = f"{role.model.name} does not fit on {role.worker_gpus} x {role.scenario.gpu.name}"
        raise role.refusal(key, f"{reason}: {working} = {format_gib(budget)} for KV. {cure}")
    if role.settings.memory_fraction:
        _warn_of_little_headroom(role, fraction, base)
    kinds = "activations, CUDA graphs and libraries" if role.is_vllm else "buffers made while loading"
    role.notes.memory_step(role.name, "Overhead", overhead, f"{kinds} (estimate)")
    role.notes.memory_step(role.name, "KV budget", budget, working)
    return budget


def _cure(role: RoleSetup) -> str:
    if role.model.engram and _engram_place(role) != "host":
        return f'Set {role.name}.engram = "host", or use more GPUs'
    return "Use more GPUs or a smaller precision"


def weight_bytes(role: RoleSetup) -> float:
    given = role.settings.weights_per_gpu
    total, working = (given, "as given") if given else _resident_bytes(role)
    role.notes.memory_step(role.name, "Weights on each GPU", total, working)
    if not role.model.engram:
        return total
    place, tables = _engram_place(role), format_bytes(role.model.engram)
    if place == "host":
        role.step("Engram tables", tables, "in DRAM, once for each worker")
        return total
    sharers = role.gpus if place == "gpu-shared" else role.worker_gpus
    share = role.model.engram / sharers
    role.notes.memory_step(role.name, "Engram tables on each GPU", share, f"{tables} / {sharers} GPUs")
    return total + share


def _engram_place(role: RoleSetup) -> str:
    return role.fill("engram", "host" if role.is_vllm else "gpu")


def engram_dram_bytes(role: RoleSetup) -> int:
    """For one worker."""
    return role.model.engram if role.model.engram and _engram_place(role) == "host" else 0


def _resident_bytes(role: RoleSetup) -> tuple[float, str]:
    model, precision, draft = role.model, role.checkpoint.precision, role.checkpoint.draft
    tp, gpus = role.settings.tp, role.worker_gpus
    dense_width = BYTES_PER_PARAMETER[precision.dense]
    experts, dense = float(model.expert_bytes(precision)), float(model.dense_bytes(precision))
    if draft:
        experts += draft.expert_parameters * BYTES_PER_PARAMETER[precision.experts]
        dense += draft.dense_parameters * dense_width
    # Context parallelism gives every GPU whole attention layers.
    copied = dense if role.settings.prefill_cp > 1 else min(model.replicated_parameters * dense_width, dense)
    padding = _expert_padding(role)
    parts = [f"{format_bytes(dense - copied)} / {tp}"]
    if experts:
        padded = f" x {padding:.2f} for padding" if padding > 1 else ""
        parts.insert(0, f"experts {format_bytes(experts)}{padded} / {gpus}")
    if copied:
        parts.append(f"{format_bytes(copied)} that every GPU keeps")
    return experts * padding / gpus + (dense - copied) / tp + copied, " + ".join(parts)


def _expert_padding(role: RoleSetup) -> float:
    width = role.model.expert_width * role.ep / role.worker_gpus
    tile, padded = _VLLM_TILES if role.is_vllm else _SGLANG_TILES.get(role.scenario.gpu.family, _VLLM_TILES)
    if role.checkpoint.precision.experts != "mxfp4" or width % tile == 0:
        return 1.0
    return math.ceil(width / padded) * padded / width


def _running_bytes(role: RoleSetup) -> float:
    """What a step needs beside weights and KV: graphs, and the activations of a full chunk."""
    return _GRAPH_BYTES + _activation_bytes(role)


def _activation_bytes(role: RoleSetup) -> float:
    model, settings = role.model, role.settings
    token_bytes = model.hidden_size * (_OWN_TOKEN_BYTES[model.family] + _PEER_TOKEN_BYTES * (settings.dp - 1))
    if settings.dcp > 1:
        layers = model.attention[0]
        heads = layers.heads * settings.dcp / settings.tp
        token_bytes += round(heads * (layers.latent_dim or layers.head_dim) * _DCP_QUERY_BYTES)
    return role.chunk_tokens * token_bytes


def _overhead_bytes(role: RoleSetup) -> float:
    """vLLM measures a step before it sizes the pool. SGLang leaves steps to the memory outside its fraction."""
    settings = role.settings
    if role.is_vllm:
        return _VLLM_LIBRARY_BYTES + (_running_bytes if settings.reserve_graph_memory else _activation_bytes)(
            role
        )
    is_fused = role.model.family == "deepseek-v4.1" and role.scenario.gpu.family == "blackwell"
    return _SGLANG_BUFFER_BYTES + (_SGLANG_V41_EXCHANGE_BYTES if is_fused and settings.dp > 1 else 0)


def _warn_of_little_headroom(role: RoleSetup, fraction: float, base_bytes: float) -> None:
    left = (1 - fraction) * base_bytes
    needed = _GRAPH_BYTES if role.is_vllm else _running_bytes(role)
    if left < needed:
        role.warn(
            "memory_fraction",
            f"{fraction:g} leaves {format_gib(left)} for activations and CUDA graphs, which need about"
            f" {format_gib(needed)}; the real engine may run out of memory",
        )


def _default_fraction(role: RoleSetup) -> float:
    if role.is_vllm:
        return 1.0 if role.rules.is_newer else 0.92
    graphs_mib = 1024 + (2304 * role.settings.dp if role.settings.dp > 1 else 0)
    reserve_mib = 512 + 1.5 * role.chunk_tokens * role.settings.dp + 128 * role.worker_gpus + graphs_mib
    return round(max(1 - max(reserve_mib, 10_240) * MIB / role.scenario.gpu.memory, 0.0), 3)
