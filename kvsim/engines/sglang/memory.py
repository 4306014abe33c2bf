"""SGLang's pools: full attention, window slots and recurrent states, each of a fixed size."""

import math
from dataclasses import replace
from typing import NamedTuple

from kvsim.catalog.gpu import vendor_of
from kvsim.catalog.model import BYTES_PER_PARAMETER
from kvsim.engines.base import Allowance, Pools
from kvsim.engines.memory import (
    BF16_BYTES,
    CONTEXT_BYTES,
    FP32_BYTES,
    activation_bytes,
    graph_bytes,
    link_bytes,
    workspace_bytes,
)
from kvsim.engines.role import RoleConfig
from kvsim.spec import CacheGroup, RadixOptions
from kvsim.util.units import GIB, MIB, format_bytes, format_gib

_RETIRE_INTERVAL = 128  # steps between two clean-ups of the slots behind a window
_TAILS_PER_REQUEST = 4

_BUFFER_BYTES = 0.4 * GIB
_ATTENTION_BYTES = 384 * MIB  # the kernels' workspace, made after the pool
_NVLINK_BYTES = 0.35 * GIB
# Four-bit experts are repacked for their kernel after loading, which strands memory: so much, or such a share.
_REPACKING_BYTES, _REPACKING_SHARE = 3.25 * GIB, 0.08
# The fused expert exchange of DP attention on Blackwell, for the model families that have one.
_EXCHANGE_BYTES = {"deepseek-v4.1": 12 * GIB}
_AITER_SHARE = 0.85
_USUAL_ENCODER_PARAMETERS = 12 * 24 * 1024**2  # of a ViT-L, which SGLang measures an encoder against


class _SidePool(NamedTuple):
    """A window or state pool: a fixed number of slots, or so many for each token of the full pool."""

    slot_bytes: float = 0.0
    fixed_slots: int = 0
    slots_per_token: float = 0.0
    working: str = ""

    def slots(self, full_tokens: int) -> int:
        return self.fixed_slots + int(self.slots_per_token * full_tokens)


def allowance(role: RoleConfig) -> Allowance:
    """SGLang takes its fraction of what is free before the weights load, and runs its steps in the rest."""
    model, gpu = role.model, role.gpu
    fraction = role.fill("memory_fraction", _default_fraction(role))
    # AITER, the default on AMD for attention that is not sparse, lowers even a fraction that is given.
    is_aiter = vendor_of(gpu.family) == "amd" and (role.settings.attention_kernel or "aiter") == "aiter"
    if is_aiter and role.max_context_tokens > 8192 and not model.has_sparse_latent:
        fraction = round(fraction * _AITER_SHARE, 6)
    buffers = _BUFFER_BYTES
    if BYTES_PER_PARAMETER[(precision := role.checkpoint.precision).experts] < 1:
        expert_bytes = model.expert_bytes(precision) / role.parallelism.gpus_per_worker
        buffers += min(_REPACKING_BYTES, _REPACKING_SHARE * expert_bytes)
    if gpu.family == "blackwell" and role.settings.dp > 1:
        buffers += _EXCHANGE_BYTES.get(model.family, 0)
    base = gpu.memory - CONTEXT_BYTES - link_bytes(role, _NVLINK_BYTES)
    step = _ATTENTION_BYTES + graph_bytes(role) + activation_bytes(role) + workspace_bytes(role)
    return Allowance(fraction, base, {"buffers made while loading": buffers}, step)


def _default_fraction(role: RoleConfig) -> float:
    """SGLang's rule of thumb, which counts in MiB."""
    memory, dp = role.gpu.memory, role.settings.dp
    tokens = 2048 if role.name == "decode" else max(role.chunk_tokens * dp, 2048)
    reserve = 512 + 1.5 * tokens + 128 * role.parallelism.gpus_per_worker
    if role.name != "prefill":
        batch = _graph_batch(role)
        reserve += batch * (2 + (dp > 1) * dp * (4.5 if batch > 300 else 3))
    if role.name != "decode":
        # 8 MiB for each size of prefill graph: 42 up to 2,048 tokens, then one for each 256, and from 4,096 on 512.
        sizes = 34 + min(role.chunk_tokens, 4096) / 256 + max(role.chunk_tokens - 4096, 0) / 512
        is_mla = role.model.attention[0].latent_dim and not role.model.traits.is_compressed
        reserve += 1536 if is_mla else 8 * sizes
    if memory > 60 * GIB:
        reserve = max(reserve, 10_240)
    fraction = round(max(1 - reserve * MIB / memory, 0.0), 3)
    if not role.loads_encoders or role.name == "decode":
        return fraction
    size = role.model.encoder_parameters / _USUAL_ENCODER_PARAMETERS
    return round(fraction * 0.95 * min(max(1.1 - 0.1 * size, 0.8), 1.05), 3)


def _graph_batch(role: RoleConfig) -> int:
    """The largest batch that gets a decode graph."""
    if role.rules.since("1.0") and role.settings.max_running:
        return role.max_running
    # By the GPU's size in GiB: for fewer than 4 GPUs, and for more.
    batches = {20: (8, 8), 35: (24, 80), 60: (32, 160), 160: (256, 512)}
    if role.rules.since("1.0"):
        batches |= dict.fromkeys((35, 60), (128, 160))
    fitting = (pair for size, pair in batches.items() if role.gpu.memory < size * GIB)
    return next(fitting, (512, 512))[role.parallelism.gpus_per_stage >= 4]


def size_pools(role: RoleConfig, budget_bytes: int | None) -> Pools:
    page, shards = role.block_size * role.settings.dcp, role.kv_shards
    token_bytes, beside_bytes = _token_bytes(role)
    window, state = _window_pool(role, page), _state_pool(role, token_bytes, budget_bytes)
    cell_bytes = token_bytes + sum(side.slots_per_token * side.slot_bytes for side in (window, state))
    fixed_bytes = _request_bytes(role) + sum(side.fixed_slots * side.slot_bytes for side in (window, state))
    fixed_bytes += _verifying_bytes(role, state)
    tokens = _count_tokens(role, budget_bytes, cell_bytes, fixed_bytes, page)

    page_bytes = round(page * token_bytes)
    groups = [
        CacheGroup("full", page, page_bytes, store_bytes=page_bytes * shards, pool_blocks=tokens // page)
    ]
    if role.window_tokens:
        groups.append(_window_group(role, window, tokens, page))
    if role.model.recurrent:
        slots, size = state.slots(tokens), round(state.slot_bytes)
        if slots <= (needed := _request_states(role)):
            reason = f"{state.working} gives {slots} states, and one request needs more than {needed}"
            key = "state_slots" if role.settings.state_slots else "state_ratio"
            raise role.refusal(key, f"{reason}; raise it")
        stored = size * role.settings.tp
        groups.append(CacheGroup("state", page, size, store_bytes=stored, pool_blocks=slots))
        role.derive("State pool", f"{slots:,} states", f"{state.working}; each takes {format_bytes(size)}")
        role.derive("A checkpoint", "1 state", f"or {size / token_bytes:,.0f} tokens of context")
    size_bytes = round(tokens * cell_bytes + fixed_bytes)
    return Pools(tuple(groups), _options(role), size_bytes, tokens, beside_bytes)


def _count_tokens(
    role: RoleConfig, budget_bytes: int | None, cell_bytes: float, fixed_bytes: float, page: int
) -> int:
    pool, most_tokens = role.settings.kv_pool, role.settings.max_pool_tokens
    if budget_bytes is not None:
        tokens = int((budget_bytes - fixed_bytes) / cell_bytes)
        budget = format_gib(budget_bytes)
        left = f"({budget} - {format_gib(fixed_bytes)} of fixed pools)" if fixed_bytes else budget
        working = f"{left} / {cell_bytes:,.2f} B a token, with its share of the other pools"
    else:
        assert pool is not None
        tokens, working = pool.amount * (page if pool.unit == "blocks" else 1), "as given"
    if most_tokens and most_tokens < tokens:
        tokens, working = most_tokens, "max_pool_tokens"
    if tokens < page:
        cure = "give the pool more, or lower max_running" if fixed_bytes else "give the pool more"
        key = "kv_pool" if pool else "memory_fraction"
        raise role.refusal(key, f"{working} = {tokens:,} tokens, which is less than a page; {cure}")
    tokens -= tokens % page
    role.derive("GPU pool", f"{tokens:,} tokens", f"on each rank: {working}")
    return tokens


def _draft_factor(role: RoleConfig) -> float:
    """For DeepSeek-V4 and V4.1, SGLang prices any drafter as one more average layer."""
    is_priced = role.model.traits.is_compressed and role.checkpoint.draft and not role.encoder_replay
    return (role.model.layers + 1) / role.model.layers if is_priced else 1.0


def _token_bytes(role: RoleConfig) -> tuple[float, float]:
    """A token of the full pool on one GPU, and the part of that which HiCache keeps beside its own size."""
    model, cache, settings = role.model, role.cache, role.settings
    attention = model.attention
    if model.family == "deepseek-v4" and vendor_of(role.gpu.family) != "amd":
        cache = replace(cache, index_dtype="fp8")  # on NVIDIA GPUs FP4 keys are budgeted as FP8
    if not model.traits.is_compressed and role.rules.switches["index_keys_in_every_layer"]:
        attention = tuple(
            replace(each, indexers=each.layers) if each.index_dim else each for each in attention
        )
    own = sum(cache.token_bytes(layers, settings.tp) for layers in attention) * _draft_factor(role)
    beside = 0.0
    if not model.traits.is_compressed:
        rows = sum(layers.kv_layers * cache.row_bytes(layers, settings.tp) for layers in attention)
        # The drafter has a row for every token of the full pool, even if its layers see only a window.
        draft_cache = replace(cache, kv_dtype="bf16") if _drafts_in_bf16(role) else cache
        draft = sum(each.layers * draft_cache.row_bytes(each, settings.tp) for each in role.draft_layers)
        own, beside = own + draft, own - rows + draft
    share = 1 / settings.dcp
    if settings.layer_split:
        share *= min(math.ceil(model.layers / settings.prefill_cp) + 1, model.layers) / model.layers
    role.derive(
        "A token", f"{own * share:,.6g} B", "on each GPU" + (", drafter included" * bool(role.draft_layers))
    )
    return own * share, beside * share


def _drafts_in_bf16(role: RoleConfig) -> bool:
    return role.checkpoint.draft is not None and role.checkpoint.draft.method == "dflash"


def _window_pool(role: RoleConfig, page: int) -> _SidePool:
    if not role.window_tokens:
        return _SidePool()
    settings, family, slot_bytes = role.settings, role.model.family, _window_slot_bytes(role, page)
    if role.encoder_replay:
        slots = (role.max_running + 1) * math.ceil(role.window_tokens / page) * page
        return _SidePool(slot_bytes, slots, working="a private window for each request")
    is_capped = family == "deepseek-v4.1" or (family == "deepseek-v4" and role.rules.since("0.5.21"))
    if settings.window_ratio is not None or (settings.window_tails is None and not is_capped):
        ratio = role.fill("window_ratio", 0.1 if role.model.traits.is_compressed else 0.8)
        return _SidePool(slot_bytes, slots_per_token=ratio, working=f"{ratio:g} x the full pool")
    tails = role.fill("window_tails", _TAILS_PER_REQUEST * role.max_running if role.prefix_caching else 0)
    running, tail = _running_slots(role, page), role.window_tokens + page
    slots = math.ceil((running + tails * tail) / page) * page
    return _SidePool(
        slot_bytes, slots, working=f"{running:,} for running requests + {tails:,} tails x {tail:,}"
    )


def _running_slots(role: RoleConfig, page: int) -> int:
    """The most window slots that running requests hold."""
    verified = role.checkpoint.draft_tokens + 1
    held = role.window_tokens + page + (page + 2 * verified - 1)  # the last part is allocated ahead
    if role.name == "decode":
        return role.max_running * (held + _RETIRE_INTERVAL + page)
    return role.max_running * (held + _RETIRE_INTERVAL * verified) + 2 * role.chunk_tokens + page


def _window_slot_bytes(role: RoleConfig, page: int) -> float:
    cache, attention = role.cache, role.model.attention
    rows = sum(
        layers.layers * cache.window_row_bytes(layers, role.settings.tp)
        for layers in attention
        if layers.window_tokens
    )
    # Each page of slots has a ring of state for DeepSeek-V4's 4:1 compressors. Up to 0.5.20 a window has one.
    ring_slots = page if role.rules.since("0.5.21") else role.window_tokens
    ring_share = (16 if role.checkpoint.draft else 8) / ring_slots
    ring_row_bytes = sum(
        layers.kv_layers * 4 * (layers.latent_dim + layers.index_dim) * FP32_BYTES
        for layers in attention
        if layers.compression == 4
    )
    return (rows + ring_share * ring_row_bytes) * _draft_factor(role)


def _least_window_slots(role: RoleConfig, page: int) -> int:
    """The window that a request resumes from, the one that it holds as it runs, and a page to write."""
    window = role.window_tokens
    resumed = math.ceil(window / page) * page
    lag = resumed + page + window * role.decoder_replay
    lag += role.settings.state_track_interval if role.model.recurrent else 0
    return resumed + math.ceil(max(window + _RETIRE_INTERVAL, lag) / page) * page + page


def _window_group(role: RoleConfig, window: _SidePool, tokens: int, page: int) -> CacheGroup:
    slots, size = window.slots(tokens) // page * page, round(page * window.slot_bytes)
    role.derive("Window pool", f"{slots:,} slots", f"{window.working}; each takes {window.slot_bytes:,.6g} B")
    group = CacheGroup("window", page, size, role.window_tokens, store_bytes=size * role.kv_shards)
    if role.encoder_replay:
        role.derive("A checkpoint", "0 slots", "a hit runs its last window again")
        return replace(group, cached=False, pool_blocks=math.ceil(_running_slots(role, page) / page))
    tail = role.window_tokens + page
    if slots < (least := _least_window_slots(role, page)):
        reason = f"{window.working} = {slots:,} slots, and one long request needs {least:,}"
        key = "window_tails" if window.fixed_slots else "window_ratio"
        raise role.refusal(key, f"{reason}; raise it, or give the pool more")
    role.derive(
        "A checkpoint", f"{tail:,} slots", f"{format_bytes(tail * window.slot_bytes)}: a window and a page"
    )
    return replace(group, pool_blocks=slots // page)


def _state_pool(role: RoleConfig, token_bytes: float, budget_bytes: int | None) -> _SidePool:
    if not role.model.recurrent:
        return _SidePool()
    size = role.model.recurrent.layers * role.cache.state_bytes(role.model.recurrent, role.settings.tp)
    if role.settings.state_slots:
        return _SidePool(size, role.settings.state_slots, working="state_slots")
    ratio = role.fill("state_ratio", 0.9)
    working, drafted = f"{ratio:g} x the full pool's bytes", _drafted_states(role)
    if not drafted:
        return _SidePool(size, 0, ratio * token_bytes / size, working)
    slot_cost, working = size * (1 + drafted / _budgeted_states(role)), f"{working}, less the drafts' states"
    if budget_bytes is None:
        return _SidePool(size, 0, ratio * token_bytes / slot_cost, working)
    share_bytes = budget_bytes * ratio / (1 + ratio) - size * (1 + drafted)
    return _SidePool(size, max(int(share_bytes // slot_cost), 0), working=working)


def _request_states(role: RoleConfig) -> int:
    """The lazy strategy takes a request's second checkpoint slot only for the step that fills it."""
    return RadixOptions.request_states - role.settings.lazy_state_buffer


def _budgeted_states(role: RoleConfig) -> int:
    """SGLang expects a running request for so many slots: its own, and two in the cache."""
    return _request_states(role) + 2 if role.prefix_caching else 1


def _drafted_states(role: RoleConfig) -> int:
    """A step keeps a state after each token that it verifies, unless it replays those that it accepts."""
    keeps = role.checkpoint.draft and role.name != "prefill" and not role.settings.state_replay_tokens
    return role.checkpoint.draft_tokens + 1 if keeps else 0


def _verifying_bytes(role: RoleConfig, state: _SidePool) -> float:
    """What recurrent layers set aside to verify drafts: the drafts' states, or rings of inputs to replay."""
    recurrent, ring_tokens = role.model.recurrent, role.settings.state_replay_tokens
    if not (recurrent and role.checkpoint.draft):
        return 0.0
    if not ring_tokens:
        requests = min(role.max_running, state.fixed_slots // _budgeted_states(role))
        return (requests + 1) * _drafted_states(role) * state.slot_bytes
    values = recurrent.heads * recurrent.value_dim
    keys = (recurrent.conv_values // recurrent.conv_rows - values) // 2
    if not 0 < keys < values:
        raise role.refusal("state_replay_tokens", "it is modelled only for GDN layers with grouped keys")
    # The high and low parts of keys and values, and the gates.
    token_bytes = 2 * BF16_BYTES * (keys + values) + FP32_BYTES * recurrent.heads
    return (role.max_running + 1) * ring_tokens * recurrent.layers * token_bytes / role.settings.tp


def _request_bytes(role: RoleConfig) -> int:
    """The rings of DeepSeek-V4's 128:1 compressors, one for each request slot."""
    ring_rows = (role.max_running + 1) * (256 if role.checkpoint.draft else 128)
    return sum(
        layers.kv_layers * ring_rows * 2 * layers.latent_dim * FP32_BYTES
        for layers in role.model.attention
        if layers.compression == 128
    )


def _options(role: RoleConfig) -> RadixOptions:
    settings, draft = role.settings, role.checkpoint.draft
    delays = settings.dp > 1 and role.fill("prefill_delayer", settings.delayer_low_watermark > 0)
    return RadixOptions(
        queue=settings.queue,
        decoder_replay=role.decoder_replay,
        encoder_replay=role.encoder_replay,
        lookahead_tokens=int(bool(draft and not draft.is_parallel and not role.model.recurrent)),
        prefill_delayer=delays,
        delayer_low_watermark=settings.delayer_low_watermark if delays else 0.0,
        state_track_interval=settings.state_track_interval,
        request_states=_request_states(role),
        **role.engine.scheduler_switches(role.rules.switches),
    )
