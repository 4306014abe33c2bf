"""A model's layers as cache groups of equal blocks.

TensorRT-LLM pads nothing: each kind of layer has a pool with blocks of its own size. The paged scheduler has one
pool, so a window or a state is cut into as many of its blocks as come to the same bytes.
"""

from dataclasses import replace

from kvsim.engines.memory import FP32_BYTES
from kvsim.engines.role import RoleConfig
from kvsim.spec import CacheGroup

_STATE_BLOCKS = 8  # the more there are, the less a part-filled attention block wastes beside them
_MOST_GROUPS = 4  # of one window, before its blocks are made shorter


def cache_groups(role: RoleConfig) -> tuple[CacheGroup, ...]:
    cache, tp, block = role.cache, role.settings.tp, role.block_size
    token_bytes = sum(cache.token_bytes(layers, tp) for layers in (*role.model.attention, *role.draft_layers))
    frees = role.rules.switches["frees_passed_windows"] or role.model.traits.is_compressed
    # A window that would take under half a block is kept whole, with the attention KV.
    windows = _window_token_bytes(role)
    whole = [tokens for tokens, size in windows.items() if not frees or 2 * size < token_bytes]
    token_bytes += sum(windows.pop(tokens) for tokens in whole)

    span, states = block * role.settings.dcp, 0
    if recurrent := role.model.recurrent:
        state_bytes = recurrent.layers * cache.state_bytes(recurrent, tp)
        if windows:
            token_bytes += sum(windows.values())
            windows = {}
        block *= max(round(state_bytes / _STATE_BLOCKS / (block * token_bytes)), 1)
        span, states = block * role.settings.dcp, max(round(state_bytes / (block * token_bytes)), 1)
    block_bytes = round(block * token_bytes)
    role.derive("Block", f"{block_bytes:,} B", f"{block:,} tokens x {token_bytes:,.6g} B")

    store_bytes = block_bytes * role.kv_shards
    groups = [CacheGroup("full", span, block_bytes, store_bytes=store_bytes)]
    groups += [CacheGroup("state", role.block_size, block_bytes, store_bytes=block_bytes * tp)] * states
    for tokens, size in windows.items():
        share, cut = size / token_bytes, 1
        while share / cut > _MOST_GROUPS and cut < span:
            cut *= 2
        is_cached = not role.encoder_replay
        window = CacheGroup("window", span // cut, block_bytes, tokens, is_cached, store_bytes=store_bytes)
        if any(each.chunked and each.window_tokens == tokens for each in role.model.attention):
            window = replace(window, chunked=tokens % span == 0)
        groups += [window] * max(round(share / cut), 1)
    return tuple(groups)


def _window_token_bytes(role: RoleConfig) -> dict[int, float]:
    """What a token takes while it is inside a window, by the window's length."""
    sizes: dict[int, float] = {}
    for layers in (*role.model.attention, *role.draft_layers):
        if window := layers.window_tokens:
            row_bytes = role.cache.window_row_bytes(layers, role.settings.tp)
            sizes[window] = sizes.get(window, 0) + layers.layers * row_bytes
        if role.model.family == "deepseek-v4" and layers.kv_layers:
            # The FP32 values and scores of tokens that are not yet compressed. The 4:1 layers overlap by one row.
            overlap = 2 if layers.compression == 4 else 1
            values = layers.kv_layers * layers.latent_dim + layers.index_key_layers * layers.index_dim
            window = overlap * layers.compression
            sizes[window] = sizes.get(window, 0) + 2 * overlap * FP32_BYTES * values
    return sizes
