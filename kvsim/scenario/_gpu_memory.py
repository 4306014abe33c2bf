"""What is left for KV on one GPU, once the weights and the engine's own needs are taken off."""

import math

from kvsim._units import GIB, MIB, format_bytes, format_gib
from kvsim.catalog._model import BYTES_PER_PARAMETER
from kvsim.scenario._setup import RoleSetup

_EXPERT_SLICE_ALIGNMENT = 128
_SGLANG_START_BYTES = 2.4 * GIB
_SGLANG_BUFFER_BYTES = 2.0 * GIB
_VLLM_FIXED_BYTES = 3.0 * GIB
_VLLM_GRAPH_BYTES = 2.0 * GIB
_TOKEN_BYTES_PER_HIDDEN = 32
_PEER_TOKEN_BYTES_PER_HIDDEN = 4


def kv_budget_bytes(role: RoleSetup) -> int | None:
    """None where the pool is given in blocks or tokens. The weights must fit in any case."""
    memory, pool = role.scenario.gpu.memory, role.settings.kv_pool
    weights = weight_bytes(role)
    if pool is not None:
        if weights >= memory:
            reason = f"the weights take {format_gib(weights)} of each GPU's {format_gib(memory)}"
            raise role.refusal("tp", f"{role.model.name} does not fit: {reason}. {_cure(role)}")
        return pool.amount if pool.unit == "bytes" else None
    fraction = role.fill("memory_fraction", _default_fraction(role))
    base = memory if role.is_vllm else memory - _SGLANG_START_BYTES
    overhead = overhead_bytes(role)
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
    """Kernels pad the slice of an expert that each GPU holds."""
    width = role.model.expert_width * role.settings.ep / role.worker_gpus
    return math.ceil(width / _EXPERT_SLICE_ALIGNMENT) * _EXPERT_SLICE_ALIGNMENT / width if width else 1.0


def activation_bytes(role: RoleSetup) -> float:
    """At the peak of a full chunk. Under DP attention a rank's experts also see its peers' tokens."""
    per_hidden = _TOKEN_BYTES_PER_HIDDEN + _PEER_TOKEN_BYTES_PER_HIDDEN * (role.settings.dp - 1)
    return role.chunk_tokens * role.model.hidden_size * per_hidden


def overhead_bytes(role: RoleSetup) -> float:
    if not role.is_vllm:
        return _SGLANG_BUFFER_BYTES
    graphs = _VLLM_GRAPH_BYTES if role.settings.reserve_graph_memory else 0
    return _VLLM_FIXED_BYTES + activation_bytes(role) + graphs


def _default_fraction(role: RoleSetup) -> float:
    if role.is_vllm:
        return 1.0 if role.rules.is_newer else 0.92
    graphs_mib = 1024 + (2304 * role.settings.dp if role.settings.dp > 1 else 0)
    reserve_mib = 512 + 1.5 * role.chunk_tokens * role.settings.dp + 128 * role.worker_gpus + graphs_mib
    return round(max(1 - max(reserve_mib, 10_240) * MIB / role.scenario.gpu.memory, 0.0), 3)
