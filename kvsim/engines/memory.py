"""What is left for KV on one GPU, once the weights and the engine's own needs are taken off.

Each engine builds its `Allowance` from the terms at the end. They follow the engines' start-up code, and their sizes
are estimates from the pools that engines logged; docs/validation/pools.md gives their errors.
"""

import math

from kvsim.catalog.model import BYTES_PER_PARAMETER
from kvsim.engines.role import RoleConfig
from kvsim.engines.stages import Stage, stages_of
from kvsim.util.units import GIB, MIB, format_bytes, format_gib

CONTEXT_BYTES = 0.55 * GIB  # CUDA's own, which is gone before an engine first looks
BF16_BYTES = 2
FP32_BYTES = 4

_SURE_SHARE = 0.9  # of an estimated need: a shortfall within the estimate's own error gets no warning
_MXFP4_HIDDEN_TILE = 256
_NCCL_BYTES = 0.4 * GIB
_FASTEST_PCIE_BYTES_PER_S = 128e9
_GRAPH_LAYER_BYTES = 36 * MIB
_PEER_TOKEN_BYTES = 4  # for each hidden value of a DP peer's token
_DCP_QUERY_BYTES = 5  # for each query value that DCP gathers from all heads, with the partial results


def kv_budget_bytes(role: RoleConfig, weights: float) -> int | None:
    """None where the pool is given in blocks or tokens. The weights must fit in any case."""
    memory, pool = role.gpu.memory, role.settings.kv_pool
    if pool is not None:
        if weights >= memory:
            reason = f"the weights take {format_gib(weights)} of each GPU's {format_gib(memory)}"
            raise role.refusal("tp", f"{role.model.name} does not fit: {reason}. {_cure(role)}")
        return pool.amount if pool.unit == "bytes" else None
    allowed = role.engine.allowance(role)
    fraction, base, overhead = allowed.fraction, allowed.base_bytes, sum(allowed.overheads.values())
    budget = int(allowed.kv_bytes(weights))
    terms = f"{format_gib(base)} - {format_gib(weights)} of weights - {format_gib(overhead)} of overhead"
    working = f"{fraction:g} x ({terms})" if allowed.of_remainder else f"{fraction:g} x {terms}"
    if budget <= 0:
        if weights + overhead < base and fraction < 1:
            key, cure = (
                "memory_fraction",
                f"Raise it above {0 if allowed.of_remainder else (weights + overhead) / base:.3f}, or use more GPUs",
            )
        else:
            key, cure = "tp", _cure(role)
        reason = f"{role.model.name} does not fit on {role.parallelism.gpus_per_worker} x {role.gpu.name}"
        raise role.refusal(key, f"{reason}: {working} = {format_gib(budget)} for KV. {cure}")
    if (
        role.settings.memory_fraction
        and (left := (1 - fraction) * base) < _SURE_SHARE * allowed.headroom_bytes
    ):
        role.warn(
            "memory_fraction",
            f"{fraction:g} leaves {format_gib(left)} for activations and CUDA graphs, which need about"
            f" {format_gib(allowed.headroom_bytes)}; the real engine may run out of memory",
        )
    kinds = " + ".join(f"{format_gib(size)} of {kind}" for kind, size in allowed.overheads.items())
    role.derive("Overhead", format_gib(overhead), f"{kinds} (estimate)")
    role.derive("KV budget", format_gib(budget), working)
    return budget


def _cure(role: RoleConfig) -> str:
    if role.engram_place not in (None, "host"):
        return f'Set {role.name}.engram = "host", or use more GPUs'
    return "Use more GPUs or a smaller precision"


def tightest_stage(role: RoleConfig) -> Stage:
    """The one with room for the fewest tokens, which sizes the pools of all."""
    stages = stages_of(role)
    if len(stages) == 1:
        return stages[0]
    if role.settings.kv_pool or role.settings.weights_per_gpu:
        stage = max(stages, key=lambda each: (each.kv_share, _resident_bytes(role, each)[0]))
    else:
        allowed = role.engine.allowance(role)
        stage = min(stages, key=lambda each: allowed.kv_bytes(_resident_bytes(role, each)[0]) / each.kv_share)
    layers = ", ".join(str(each.layers) for each in stages)
    role.derive("Tightest stage", f"{stage.number} of {len(stages)}", f"the stages have {layers} layers")
    return stage


def weight_bytes(role: RoleConfig, stage: Stage) -> float:
    given = role.settings.weights_per_gpu
    total, working = (given, "as given") if given else _resident_bytes(role, stage)
    role.derive("Weights on each GPU", format_gib(total), working)
    if not role.model.engram:
        return total
    place, tables = role.engram_place, format_bytes(role.model.engram)
    if place == "host":
        role.derive("Engram tables", tables, "in DRAM, once for each worker")
        return total
    sharers = role.parallelism.gpus if place == "gpu-shared" else role.parallelism.gpus_per_worker
    share = role.model.engram / sharers
    role.derive("Engram tables on each GPU", format_gib(share), f"{tables} / {sharers} GPUs")
    return total + share


def engram_dram_bytes(role: RoleConfig) -> int:
    """For one worker."""
    return role.model.engram if role.engram_place == "host" else 0


def _resident_bytes(role: RoleConfig, stage: Stage) -> tuple[float, str]:
    model, precision, draft = role.model, role.checkpoint.precision, role.checkpoint.draft
    tp, gpus = role.settings.tp, role.parallelism.gpus_per_stage
    dense_width, table, share = (
        role.weight_width,
        model.embedding_bytes(precision),
        stage.layers / model.layers,
    )
    experts = model.expert_bytes(precision) * stage.expert_share
    tables = (stage.number == 1) + stage.is_last - (model.tied_embeddings and share == 1)
    dense = (model.dense_bytes(precision) - 2 * table) * share + tables * table
    if role.loads_encoders and stage.number == 1:
        dense += model.encoder_parameters * BF16_BYTES
    if draft and stage.is_last:
        experts += draft.expert_parameters * BYTES_PER_PARAMETER[precision.draft_experts]
        dense += draft.dense_parameters * dense_width
    # Context parallelism gives every GPU whole attention layers.
    replicated = model.replicated_parameters * dense_width * share
    copied = dense if role.settings.prefill_cp > 1 else min(replicated, dense)
    padding = _expert_padding(role)
    parts = [f"{format_bytes(dense - copied)} / {tp}"]
    if experts:
        padded = f" x {padding:.2f} for padding" if padding > 1 else ""
        parts.insert(0, f"experts {format_bytes(experts)}{padded} / {gpus}")
    if kept := copied + model.rotary_values * role.engine.rotary_value_bytes:
        parts.append(f"{format_bytes(kept)} that every GPU keeps")
    return experts * padding / gpus + (dense - copied) / tp + kept, " + ".join(parts)


def _expert_padding(role: RoleConfig) -> float:
    width = role.model.expert_width * role.parallelism.ep / role.parallelism.gpus_per_stage
    tile, padded = role.engine.expert_tiles(role)
    if role.checkpoint.precision.experts != "mxfp4" or not width:
        return 1.0
    hidden = role.model.hidden_size
    slices = math.ceil(width / padded) * padded / width if width % tile else 1.0
    return slices * math.ceil(hidden / _MXFP4_HIDDEN_TILE) * _MXFP4_HIDDEN_TILE / hidden


def derive_replication(role: RoleConfig) -> None:
    tp, shards = role.settings.tp, role.kv_shards
    if tp > 1:
        result = f"{tp / shards:g} copies" if shards < tp else "none"
        share = f"1/{shards}" if shards > 1 else "all"
        role.derive("Replication", result, f"each of {tp} GPUs holds {share} of a layer's attention KV")


def link_bytes(role: RoleConfig, nvlink_bytes: float) -> float:
    has_nvlink = role.gpu.scale_up_bandwidth > _FASTEST_PCIE_BYTES_PER_S
    all_reduces = has_nvlink and role.parallelism.gpus_per_stage > 1
    return _NCCL_BYTES + all_reduces * nvlink_bytes if role.parallelism.gpus_per_worker > 1 else 0


def graph_bytes(role: RoleConfig) -> float:
    return math.ceil(role.model.layers / role.settings.pp) * _GRAPH_LAYER_BYTES


def activation_bytes(role: RoleConfig) -> float:
    """The outputs of one layer's matrices, for a full chunk."""
    model = role.model
    width = max(model.dense_parameters - model.embedding_parameters, 0) / model.layers / model.hidden_size
    return role.chunk_tokens * width / role.settings.tp * max(role.weight_width, BF16_BYTES)


def workspace_bytes(role: RoleConfig) -> float:
    """The buffers for a full chunk that stay allocated: of the experts, and of the exchanges among GPUs."""
    model, settings, layers = role.model, role.settings, role.model.attention[0]
    token_bytes = model.hidden_size * _PEER_TOKEN_BYTES * (settings.dp - 1.0)
    if model.experts:
        expert_values = model.experts * model.expert_layers * 3 * model.expert_width
        width = model.expert_parameters / expert_values if expert_values else model.hidden_size
        # Two buffers take turns: the first holds an expert's gate and input, and the second their product.
        inner = model.expert_width * role.parallelism.ep / role.parallelism.gpus_per_stage
        token_bytes += model.experts_per_token * (max(width, 2 * inner) + max(width, inner)) * BF16_BYTES
    token_bytes += model.hidden_size * model.traits.workspace_bytes
    if settings.pp > 1:  # the hidden state and the residual, as they arrive and as they leave
        token_bytes += 4 * model.hidden_size * BF16_BYTES
    if settings.dcp > 1:
        heads = layers.heads * settings.dcp / settings.tp
        token_bytes += heads * (layers.latent_dim or layers.head_dim) * _DCP_QUERY_BYTES
    return role.chunk_tokens * token_bytes
