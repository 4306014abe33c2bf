"""What each engine keeps on a GPU beside the weights and the KV, and its default memory fraction.

The terms follow the engines' start-up code. Their sizes are estimates from the pools that engines logged, and
docs/catalog.md gives their errors.
"""

from dataclasses import dataclass

from kvsim.catalog.model import BYTES_PER_PARAMETER
from kvsim.engines.role import RoleConfig
from kvsim.util.units import GIB, MIB

_CONTEXT_BYTES = 0.55 * GIB  # CUDA's own, which is gone before either engine first looks
_BF16_BYTES = 2

_VLLM_RUNTIME_BYTES = 0.35 * GIB  # kernels and library handles that load during the first step
_NCCL_BYTES = 0.4 * GIB
_VLLM_NVLINK_BYTES = 1.45 * GIB  # the buffers of the all-reduces that need NVLink or its like
_FASTEST_PCIE_BYTES_PER_S = 128e9
_GRAPH_LAYER_BYTES = 36 * MIB
_SAMPLER_BYTES = 14  # for each logit: its FP32 copies, and the sort for top-p
_PLAIN_SAMPLER_BYTES = 6  # the logit and one FP32 copy
_MLA_CONTEXT_TOKENS = 65_536  # that one pass projects up to whole heads
_INDEX_KEYS_PER_TOKEN = 40  # of the context limit, in the indexer's gather buffer
_INDEX_LOGIT_BYTES = 512 * MIB
_V41_TOKEN_BYTES = 140  # for each hidden value: Engram look-ups, and the parallel residual streams
_PEER_TOKEN_BYTES = 4  # for each hidden value of a DP peer's token
_DCP_QUERY_BYTES = 5  # for each query value that DCP gathers from all heads, with the partial results
_VLLM_GRAPHS_FROM, _VLLM_DENSE_GRAPHS_FROM, _VLLM_MEASURES_FROM = (0, 21), (0, 29), (0, 34)

_SGLANG_BUFFER_BYTES = 0.4 * GIB
_SGLANG_ATTENTION_BYTES = 384 * MIB  # the kernels' workspace, made after the pool
_SGLANG_NVLINK_BYTES = 0.35 * GIB
# Four-bit experts are repacked for their kernel after loading, which strands memory: so much, or such a share.
_SGLANG_REPACKING_BYTES, _SGLANG_REPACKING_SHARE = 3.25 * GIB, 0.08
_SGLANG_V41_EXCHANGE_BYTES = 12 * GIB  # the fused expert exchange of DP attention on Blackwell
_AITER_SHARE = 0.85


@dataclass(frozen=True)
class Allowance:
    """An engine may fill `fraction` of `base_bytes`, and `overheads` come out of that."""

    fraction: float
    base_bytes: float
    overheads: dict[str, float]
    headroom_bytes: float  # what it needs outside the fraction


def allowance(role: RoleConfig) -> Allowance:
    return _vllm(role) if role.is_vllm else _sglang(role)


def _vllm(role: RoleConfig) -> Allowance:
    """vLLM runs the largest step that it allows, and gives the pool what is left."""
    gpu, version = role.scenario.gpu, role.version
    measures = version >= _VLLM_MEASURES_FROM
    fraction = role.fill("memory_fraction", 1.0 if measures else 0.92 if version >= (0, 20) else 0.9)
    # Dense models were the first on the second model runner, which at first profiled no graphs and no top-p.
    is_early_runner = version >= _VLLM_GRAPHS_FROM and not (role.model.experts or role.model.recurrent)
    is_early_runner &= version < _VLLM_DENSE_GRAPHS_FROM
    logits = min(role.max_running, role.chunk_tokens) * role.model.vocabulary
    sampler = logits * (_PLAIN_SAMPLER_BYTES if is_early_runner else _SAMPLER_BYTES)
    hidden = role.chunk_tokens * role.model.hidden_size * _BF16_BYTES
    peak = hidden + max(_layer_bytes(role), sampler) + _workspace_bytes(role) + _attention_bytes(role)
    overheads = {
        "libraries": _VLLM_RUNTIME_BYTES + _link_bytes(role, _VLLM_NVLINK_BYTES),
        "activations": peak,
    }
    graphs = _graph_bytes(role)
    if role.settings.reserve_graph_memory and version >= _VLLM_GRAPHS_FROM and not is_early_runner:
        overheads["CUDA graphs"], graphs = graphs, 0
    if not measures:
        return Allowance(fraction, gpu.memory, overheads, _CONTEXT_BYTES + graphs)
    margin = max((3 if gpu.family.startswith("cdna") else 1) * GIB, 0.75 * peak)
    if (lacking := _CONTEXT_BYTES + margin - (1 - fraction) * gpu.memory) > 0:
        overheads["margin"] = lacking
        if fraction < 1:
            highest = fraction - lacking / gpu.memory
            role.warn(
                "memory_fraction", f"{fraction:g} acts as {highest:.3f}, since vLLM keeps a margin free"
            )
    return Allowance(fraction, gpu.memory, overheads, 0)


def _link_bytes(role: RoleConfig, nvlink_bytes: float) -> float:
    has_nvlink = role.scenario.gpu.scale_up_bandwidth > _FASTEST_PCIE_BYTES_PER_S
    return _NCCL_BYTES + has_nvlink * nvlink_bytes if role.worker_gpus > 1 else 0


def _graph_bytes(role: RoleConfig) -> float:
    return role.model.layers * _GRAPH_LAYER_BYTES


def _layer_bytes(role: RoleConfig) -> float:
    """The outputs of one layer's matrices, for a full chunk."""
    model = role.model
    width = max(model.dense_parameters - model.embedding_parameters, 0) / model.layers / model.hidden_size
    return role.chunk_tokens * width / role.settings.tp * max(role.weight_width, _BF16_BYTES)


def _workspace_bytes(role: RoleConfig) -> float:
    """The buffers for a full chunk that stay allocated: of the experts, and of the exchanges among GPUs."""
    model, settings, layers = role.model, role.settings, role.model.attention[0]
    token_bytes = model.hidden_size * _PEER_TOKEN_BYTES * (settings.dp - 1.0)
    if model.experts:
        expert_values = model.experts * model.expert_layers * 3 * model.expert_width
        width = model.expert_parameters / expert_values if expert_values else model.hidden_size
        token_bytes += model.experts_per_token * width * 2 * _BF16_BYTES  # on the way in, and out
    if model.family == "deepseek-v4.1":
        token_bytes += model.hidden_size * _V41_TOKEN_BYTES
    if settings.dcp > 1:
        heads = layers.heads * settings.dcp / settings.tp
        token_bytes += heads * (layers.latent_dim or layers.head_dim) * _DCP_QUERY_BYTES
    return role.chunk_tokens * token_bytes


def _attention_bytes(role: RoleConfig) -> float:
    """vLLM's buffers for the context of latent attention, and for that of its indexers."""
    layers, limit = role.model.attention[0], role.max_context_tokens
    if indexed := [each for each in role.model.attention if each.indexers and each.latent_dim]:
        key_bytes = max(
            role.cache.index_key_bytes(each) / (each.compression * each.index_compression or 1)
            for each in indexed
        )
        return _INDEX_KEYS_PER_TOKEN * limit * key_bytes + _INDEX_LOGIT_BYTES
    if not layers.latent_dim:
        return 0
    values = layers.latent_dim + layers.heads / role.settings.tp * (layers.head_dim + layers.value_dim)
    return min(8 * limit, _MLA_CONTEXT_TOKENS) * values * _BF16_BYTES


def _sglang(role: RoleConfig) -> Allowance:
    """SGLang takes its fraction of what is free before the weights load, and runs its steps in the rest."""
    model, gpu = role.model, role.scenario.gpu
    fraction = role.fill("memory_fraction", _sglang_fraction(role))
    # AITER, the default on AMD for attention that is not sparse, lowers even a fraction that is given.
    is_aiter = gpu.family.startswith("cdna") and (role.settings.attention_kernel or "aiter") == "aiter"
    if is_aiter and role.max_context_tokens > 8192 and not model.has_sparse_latent:
        fraction = round(fraction * _AITER_SHARE, 6)
    buffers = _SGLANG_BUFFER_BYTES
    if BYTES_PER_PARAMETER[(precision := role.checkpoint.precision).experts] < 1:
        expert_bytes = model.expert_bytes(precision) / role.worker_gpus
        buffers += min(_SGLANG_REPACKING_BYTES, _SGLANG_REPACKING_SHARE * expert_bytes)
    if model.family == "deepseek-v4.1" and gpu.family == "blackwell" and role.settings.dp > 1:
        buffers += _SGLANG_V41_EXCHANGE_BYTES
    base = gpu.memory - _CONTEXT_BYTES - _link_bytes(role, _SGLANG_NVLINK_BYTES)
    step = _SGLANG_ATTENTION_BYTES + _graph_bytes(role) + _layer_bytes(role) + _workspace_bytes(role)
    return Allowance(fraction, base, {"buffers made while loading": buffers}, step)


def _sglang_fraction(role: RoleConfig) -> float:
    """SGLang's rule of thumb, which counts in MiB."""
    memory, dp = role.scenario.gpu.memory, role.settings.dp
    tokens = 2048 if role.name == "decode" else max(role.chunk_tokens * dp, 2048)
    reserve = 512 + 1.5 * tokens + 128 * role.worker_gpus
    if role.name != "prefill":
        batch = _sglang_graph_batch(role)
        reserve += batch * (2 + (dp > 1) * dp * (4.5 if batch > 300 else 3))
    if role.name != "decode":
        # 8 MiB for each size of prefill graph: 42 up to 2,048 tokens, then one for each 256, and from 4,096 on 512.
        sizes = 34 + min(role.chunk_tokens, 4096) / 256 + max(role.chunk_tokens - 4096, 0) / 512
        is_mla = role.model.attention[0].latent_dim and role.model.family == "standard"
        reserve += 1536 if is_mla else 8 * sizes
    if memory > 60 * GIB:
        reserve = max(reserve, 10_240)
    return round(max(1 - reserve * MIB / memory, 0.0), 3)


def _sglang_graph_batch(role: RoleConfig) -> int:
    """The largest batch that gets a decode graph."""
    if role.rules.since("1.0") and role.settings.max_running:
        return role.max_running
    # By the GPU's size in GiB: for fewer than 4 GPUs, and for more.
    batches = {20: (8, 8), 35: (24, 80), 60: (32, 160), 160: (256, 512)}
    if role.rules.since("1.0"):
        batches |= dict.fromkeys((35, 60), (128, 160))
    fitting = (pair for size, pair in batches.items() if role.scenario.gpu.memory < size * GIB)
    return next(fitting, (512, 512))[role.worker_gpus >= 4]
