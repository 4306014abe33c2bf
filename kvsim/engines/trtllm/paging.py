"""A model's layers as cache groups of equal blocks.

TensorRT-LLM pads nothing: each kind of layer has a pool with blocks of its own size. The paged scheduler has one
pool, so a window or a state is cut into as many of its blocks as come to the same bytes.
"""

from dataclasses import replace
from typing import NamedTuple

from kvsim.engines.memory import FP32_BYTES
from kvsim.engines.role import RoleConfig
from kvsim.spec import CacheGroup

_STATE_BLOCKS = 8  # the more there are, the less a part-filled attention block wastes beside them
_MOST_GROUPS = 12  # of one window; each costs the simulator time
_CLOSE, _TOLERABLE = 0.04, 0.15  # errors in a window's bytes


def cache_groups(role: RoleConfig) -> tuple[CacheGroup, ...]:
    cache, tp, block, recurrent = role.cache, role.settings.tp, role.block_size, role.model.recurrent
    token_bytes = sum(cache.token_bytes(layers, tp) for layers in (*role.model.attention, *role.draft_layers))
    windows = _window_token_bytes(role)
    for tokens in sorted(windows, key=windows.__getitem__):
        # Kept whole, with the attention KV, a window that no number of blocks fits has its true bytes.
        if recurrent or _deal(windows[tokens] / token_bytes, block).error > _TOLERABLE:
            token_bytes += windows.pop(tokens)

    states = 0
    if recurrent:
        state_bytes = recurrent.layers * cache.state_bytes(recurrent, tp)
        block *= max(round(state_bytes / _STATE_BLOCKS / (block * token_bytes)), 1)
        states = max(round(state_bytes / (block * token_bytes)), 1)
    block_bytes = round(block * token_bytes)
    role.derive("Block", f"{block_bytes:,} B", f"{block:,} tokens x {token_bytes:,.6g} B")

    full = CacheGroup(
        "full", block * role.settings.dcp, block_bytes, store_bytes=block_bytes * role.kv_shards
    )
    groups = [
        full,
        *[CacheGroup("state", role.block_size, block_bytes, store_bytes=block_bytes * tp)] * states,
    ]
    for tokens, size in windows.items():
        deal = _deal(size / token_bytes, block)
        window = replace(full, kind="window", span_tokens=deal.span_tokens, window_tokens=tokens)
        groups += [replace(window, cached=not role.encoder_replay)] * deal.groups
    return tuple(groups)


class _Deal(NamedTuple):
    groups: int
    span_tokens: int
    error: float


def _deal(share: float, block: int) -> _Deal:
    """The fewest groups, of blocks that may be shorter, that take `share` times the bytes of attention KV."""
    deals = [
        _Deal(groups, block >> halvings, abs((groups << halvings) / share - 1))
        for groups in range(1, _MOST_GROUPS + 1)
        for halvings in range(block.bit_length())
    ]
    return min(deals, key=lambda deal: max(deal.error, _CLOSE))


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
