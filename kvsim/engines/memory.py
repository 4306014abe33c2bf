"""What is left for KV on one GPU, once the weights and the engine's own needs are taken off."""

import math

from kvsim.catalog.model import BYTES_PER_PARAMETER
from kvsim.engines.overheads import allowance
from kvsim.engines.role import RoleConfig
from kvsim.util.units import format_bytes, format_gib

# An MXFP4 expert slice that is no multiple of the first width is padded to a multiple of the second.
_VLLM_TILES = (128, 128)
_SGLANG_TILES = {"hopper": (64, 128), "blackwell": (128, 256), "cdna4": (256, 256)}


def kv_budget_bytes(role: RoleConfig, weights: float) -> int | None:
    """None where the pool is given in blocks or tokens. The weights must fit in any case."""
    memory, pool = role.scenario.gpu.memory, role.settings.kv_pool
    if pool is not None:
        if weights >= memory:
            reason = f"the weights take {format_gib(weights)} of each GPU's {format_gib(memory)}"
            raise role.refusal("tp", f"{role.model.name} does not fit: {reason}. {_cure(role)}")
        return pool.amount if pool.unit == "bytes" else None
    allowed = allowance(role)
    fraction, base, overhead = allowed.fraction, allowed.base_bytes, sum(allowed.overheads.values())
    budget = int(fraction * base - weights - overhead)
    working = (
        f"{fraction:g} x {format_gib(base)} - {format_gib(weights)} of weights"
        f" - {format_gib(overhead)} of overhead"
    )
    if budget <= 0:
        if weights + overhead < base and fraction < 1:
            key, cure = (
                "memory_fraction",
                f"Raise it above {(weights + overhead) / base:.3f}, or use more GPUs",
            )
        else:
            key, cure = "tp", _cure(role)
        reason = f"{role.model.name} does not fit on {role.worker_gpus} x {role.scenario.gpu.name}"
        raise role.refusal(key, f"{reason}: {working} = {format_gib(budget)} for KV. {cure}")
    if role.settings.memory_fraction and (left := (1 - fraction) * base) < allowed.headroom_bytes:
        role.warn(
            "memory_fraction",
            f"{fraction:g} leaves {format_gib(left)} for activations and CUDA graphs, which need about"
            f" {format_gib(allowed.headroom_bytes)}; the real engine may run out of memory",
        )
    kinds = " + ".join(f"{format_gib(size)} of {kind}" for kind, size in allowed.overheads.items())
    role.notes.memory_step(role.name, "Overhead", overhead, f"{kinds} (estimate)")
    role.notes.memory_step(role.name, "KV budget", budget, working)
    return budget


def _cure(role: RoleConfig) -> str:
    if role.model.engram and _engram_place(role) != "host":
        return f'Set {role.name}.engram = "host", or use more GPUs'
    return "Use more GPUs or a smaller precision"


def weight_bytes(role: RoleConfig) -> float:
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


def _engram_place(role: RoleConfig) -> str:
    return role.fill("engram", "host" if role.is_vllm else "gpu")


def engram_dram_bytes(role: RoleConfig) -> int:
    """For one worker."""
    return role.model.engram if role.model.engram and _engram_place(role) == "host" else 0


def _resident_bytes(role: RoleConfig) -> tuple[float, str]:
    model, precision, draft = role.model, role.checkpoint.precision, role.checkpoint.draft
    tp, gpus = role.settings.tp, role.worker_gpus
    dense_width = role.weight_width
    experts, dense = float(model.expert_bytes(precision)), float(model.dense_bytes(precision))
    dense -= model.tied_embeddings * model.embedding_bytes(precision)
    if draft:
        experts += draft.expert_parameters * BYTES_PER_PARAMETER[precision.draft_experts]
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


def _expert_padding(role: RoleConfig) -> float:
    width = role.model.expert_width * role.ep / role.worker_gpus
    tile, padded = _VLLM_TILES if role.is_vllm else _SGLANG_TILES.get(role.scenario.gpu.family, _VLLM_TILES)
    if role.checkpoint.precision.experts != "mxfp4" or width % tile == 0:
        return 1.0
    return math.ceil(width / padded) * padded / width
