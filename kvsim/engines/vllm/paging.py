"""How vLLM deals a model's layers into groups that share one pool of equal blocks."""

import math
from dataclasses import replace

from kvsim.catalog.model import Attention
from kvsim.engines.memory import FP32_BYTES
from kvsim.engines.role import RoleConfig
from kvsim.spec import CacheGroup
from kvsim.util.limits import MAX_CACHE_GROUPS

_MLA_BLOCK_ALIGNMENT = 128
_GQA_BLOCK_ALIGNMENT = 16
_PADS_UP_TO = 1.5  # a kind of layer with fewer than this many times the others' count is not split


def cache_groups(role: RoleConfig) -> tuple[CacheGroup, ...]:
    """Every group's block takes as many bytes as the fattest group's."""
    groups = _compressed_groups(role) if role.model.traits.is_compressed else _standard_groups(role)
    block_bytes = max(group.block_bytes for group in groups)
    shards = {"full": role.kv_shards, "window": role.kv_shards, "state": role.settings.tp}
    return tuple(
        replace(group, block_bytes=block_bytes, store_bytes=block_bytes * shards[group.kind])
        for group in groups
    )


def _standard_groups(role: RoleConfig) -> list[CacheGroup]:
    cache, tp, recurrent = role.cache, role.settings.tp, role.model.recurrent
    attention = (*role.model.attention, *role.draft_layers)
    full_layers = sum(layers.kv_layers for layers in attention)
    token_bytes = sum(cache.token_bytes(layers, tp) for layers in attention)
    layer_bytes = token_bytes / full_layers

    # Window layers count in pages of a full layer, by window.
    windows: dict[int, float] = {}
    for layers in attention:
        if layers.window_tokens:
            pages = layers.layers * cache.window_row_bytes(layers, tp) / layer_bytes
            windows[layers.window_tokens] = windows.get(layers.window_tokens, 0) + pages
    largest = max(full_layers, recurrent.layers if recurrent else 0, *windows.values())
    group_layers = math.ceil(largest) if largest < _PADS_UP_TO * full_layers else full_layers

    block = role.block_size
    if recurrent:
        # The convolution's state has one more row for each draft token.
        rows = recurrent.conv_rows + role.checkpoint.draft_tokens
        drafting = replace(recurrent, conv_values=recurrent.conv_values * rows // recurrent.conv_rows)
        block = _raise_block(role, cache.state_bytes(drafting, tp) / layer_bytes)
    block_bytes = round(block * layer_bytes * group_layers)
    role.derive(
        "Block", f"{block_bytes:,} B", f"{block:,} tokens x {layer_bytes:,.5g} B x {group_layers} layers"
    )
    chunks = {layers.window_tokens for layers in attention if layers.chunked}
    if any(chunk % block for chunk in chunks):
        raise role.refusal(
            "block_size", f"{block} does not divide the attention's chunk of {min(chunks):,}; use a divisor"
        )
    kinds = {
        CacheGroup("window", block, block_bytes, window, chunked=window in chunks): pages
        for window, pages in windows.items()
    }
    if recurrent:
        kinds[CacheGroup("state", block, block_bytes)] = recurrent.layers
    groups = [CacheGroup("full", block * role.settings.dcp, block_bytes)]
    for group, pages in kinds.items():
        groups += _repeated(role, group, math.ceil(pages / group_layers))
    return groups


def _repeated(role: RoleConfig, group: CacheGroup, count: int) -> list[CacheGroup]:
    if count > MAX_CACHE_GROUPS:
        reason = f"its {group.kind} layers would make {count:,} cache groups; the limit is {MAX_CACHE_GROUPS}"
        raise role.scenario.refusal("model", reason)
    return [group] * count


def _raise_block(role: RoleConfig, state_tokens: float) -> int:
    """One layer's attention block must be as large as one layer's state."""
    asked, is_mla = role.settings.block_size, role.model.attention[0].latent_dim > 0
    alignment = max(_MLA_BLOCK_ALIGNMENT if is_mla else _GQA_BLOCK_ALIGNMENT, asked or 0)
    needed = math.ceil(state_tokens / alignment) * alignment
    if asked is None:
        return role.log.fill(f"{role.name}.block_size", None, needed)
    if asked < needed:
        role.warn("block_size", f"vLLM raises {asked} to {needed}, so that a block holds a recurrent state")
    return needed


def _compressed_groups(role: RoleConfig) -> list[CacheGroup]:
    cache, span, is_v4 = role.cache, role.block_size, role.model.family == "deepseek-v4"
    attention = (*role.model.attention, *role.draft_layers)
    compressed = [layers for layers in attention if layers.kv_layers]
    row, window_row = cache.row_bytes(compressed[0], 1), cache.window_row_bytes(compressed[0], 1)
    alignment = 576 if cache.layout == "packed" else 512

    long_bytes = 0
    for layers in compressed:
        rows = span // layers.compression
        long_bytes += layers.kv_layers * _round_up(rows * row, alignment)
        long_bytes += layers.index_key_layers * _round_up(rows * cache.index_key_bytes(layers), alignment)
    if cache.layout in ("mxfp8", "fp4"):
        long_bytes = _round_up(long_bytes, math.lcm(row, window_row))  # kernels address blocks in rows
    states = [CacheGroup("state", span, 0, cached=False)]  # V4.1: one ring for each running request
    if is_v4:
        states = [_compressor_group(layers, alignment) for layers in compressed]
    block_bytes = max([long_bytes, *(group.block_bytes for group in states)])
    fattest = "long KV" if block_bytes == long_bytes else "compressor state"
    role.derive("Block", f"{block_bytes:,} B", f"{span} tokens, at the bytes of the fattest group: {fattest}")

    window_span = 64 if is_v4 else 32
    page_bytes = _round_up(window_span * window_row, alignment)
    count = math.ceil(sum(layers.layers for layers in attention) / max(block_bytes // page_bytes, 1))
    window = CacheGroup("window", window_span, page_bytes, role.window_tokens, holds_draft=is_v4)
    windows = (
        [replace(window, cached=False, copies=count)]
        if role.encoder_replay
        else _repeated(role, window, count)
    )
    states.sort(key=lambda group: group.span_tokens)
    return [CacheGroup("full", span, long_bytes), *windows, *states]


def _compressor_group(layers: Attention, alignment: int) -> CacheGroup:
    """The FP32 values and scores of tokens that are not yet compressed. The 4:1 layers overlap by one row."""
    span, overlap = (4, 2) if layers.compression == 4 else (8, 1)
    value_bytes = span * 2 * overlap * FP32_BYTES
    size_bytes = layers.kv_layers * _round_up(value_bytes * layers.latent_dim, alignment)
    size_bytes += layers.index_key_layers * _round_up(value_bytes * layers.index_dim, alignment)
    return CacheGroup("window", span, size_bytes, window_tokens=overlap * layers.compression)


def _round_up(size_bytes: int, alignment: int) -> int:
    return -(-size_bytes // alignment) * alignment
