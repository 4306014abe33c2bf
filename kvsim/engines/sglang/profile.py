"""SGLang's releases, defaults and checks."""

from collections.abc import Sequence
from datetime import date
from typing import ClassVar

from kvsim.catalog.model import KvLayout
from kvsim.engines.base import (
    NO_STATES,
    Allowance,
    EngineProfile,
    InertRules,
    Pools,
    Switch,
    has_rotary_part,
    prefers_fp4_rows,
    sparse_block_size,
)
from kvsim.engines.role import RoleConfig
from kvsim.engines.sglang import memory
from kvsim.engines.sglang.flags import SglangFlags
from kvsim.spec import RadixOptions
from kvsim.util.units import GIB

_LARGE_GPU_BYTES = 160 * GIB
_EXPERT_TILES = {"hopper": (64, 128), "blackwell": (128, 256), "cdna4": (256, 256)}
_FAMILIES_WITH_FP4_INDEX = ("deepseek-v4.1",)  # and with no other


class Sglang(EngineProfile):
    name = "sglang"
    title = "SGLang"
    scheduler = RadixOptions
    flags = SglangFlags()
    logs_pool_on_each_gpu = True

    releases: ClassVar = {
        "0.5": date(2026, 7, 25),
        "0.5.17": date(2026, 8, 8),
        "0.5.18": date(2026, 8, 21),
        "0.5.19": date(2026, 9, 4),
        "0.5.20": date(2026, 9, 18),
        "0.5.21": date(2026, 10, 1),
        "0.5.22": date(2026, 10, 15),
        "0.5.23": date(2026, 10, 30),
        "1.0": date(2026, 12, 19),
    }
    release_aliases: ClassVar = {"0.5.16": "0.5"}
    first_release_with: ClassVar = {"deepseek-v4.1": "0.5.21"}
    switches: ClassVar = {
        "write_back_reclaims_copies": Switch(True, "0.5.18"),
        "spare_page": Switch(True),
        "decode_spare_page": Switch(True),
        "frees_window_in_prefill": Switch(True, "0.5.18"),
        "keeps_window_at_forks": Switch(True, "0.5.20"),
        "inserts_past_fork": Switch(True, "1.0"),
        "keeps_state_every_chunk": Switch(False, "1.0"),
        "refreshes_waiting": Switch(True, "0.5.22"),
        "looks_up_when_spent": Switch(False, "0.5.23"),
        "reserves_whole_output": Switch(True, "1.0"),
        "index_keys_in_every_layer": Switch(False, "0.5.18"),
    }

    own_keys = (
        "queue",
        "prefill_delayer",
        "delayer_low_watermark",
        "window_ratio",
        "window_tails",
        "state_ratio",
        "state_slots",
        "state_track_interval",
        "state_replay_tokens",
        "lazy_state_buffer",
    )
    checkpoint_keys = ("window_ratio", "state_ratio")
    models_prefill_cp = True
    ignores_only_window = True
    decode_caches_prefixes = False

    evictions = ("lru", "lfu", "slru", "priority")
    backends = ("hicache", "mooncake")
    usual_backend = "hicache"
    pool_before_store = "hicache"
    stores_output = True

    def default_chunk_tokens(self, role: RoleConfig) -> int:
        gpu_bytes, page = role.gpu.memory, role.block_size
        tokens = 16384 if gpu_bytes >= _LARGE_GPU_BYTES else 8192
        if gpu_bytes < 60 * GIB:
            tokens = 2048 if gpu_bytes < (20 if role.rules.since("1.0") else 35) * GIB else 4096
        return max(tokens // role.settings.dp // page, 1) * page

    def default_max_running(self, role: RoleConfig) -> int:
        worker_limit = 48 if role.checkpoint.draft and not role.rules.since("1.0") else 2048
        return max((256 if role.model.traits.is_compressed else worker_limit) // role.settings.dp, 1)

    def default_block_size(self, role: RoleConfig) -> int:
        return sparse_block_size(role.model) or 1

    def defaults_to_whole_windows(self, role: RoleConfig) -> bool:
        """Gemma 3 has a window pool from 1.0 on, but not under FlashAttention 3, which is the default on Hopper."""
        lacks_pool = role.gpu.family == "hopper" or not role.rules.since("1.0")
        return role.scenario.model.family == "gemma-3" and lacks_pool

    def defaults_to_fp8_kv(self, role: RoleConfig) -> bool:
        model = role.model
        return model.traits.is_compressed or (model.has_sparse_latent and role.gpu.family == "blackwell")

    def default_kv_layout(self, role: RoleConfig) -> KvLayout:
        if prefers_fp4_rows(role):
            return "fp4"
        if role.model.traits.is_compressed:
            return "packed"
        return "packed" if has_rotary_part(role.model) and role.gpu.family == "hopper" else "plain"

    def default_index_dtype(self, role: RoleConfig) -> str:
        return "fp4" if role.model.family in _FAMILIES_WITH_FP4_INDEX else "fp8"

    def expert_tiles(self, role: RoleConfig) -> tuple[int, int]:
        return _EXPERT_TILES.get(role.gpu.family) or super().expert_tiles(role)

    def stage_layers(self, layers: int, stages: int) -> list[int]:
        return super().stage_layers(layers, stages)[::-1]

    def allowance(self, role: RoleConfig) -> Allowance:
        return memory.allowance(role)

    def size_pools(self, role: RoleConfig, budget_bytes: int | None) -> Pools:
        return memory.size_pools(role, budget_bytes)

    def check(self, role: RoleConfig) -> None:
        model = role.model
        if model.family in _FAMILIES_WITH_FP4_INDEX and role.cache.index_dtype != "fp4":
            raise role.refusal(
                "index_dtype", f"SGLang keeps the index keys of {model.name} in fp4; leave it out"
            )
        if role.name == "decode" and role.encoder_replay:
            raise role.refusal("encoder_replay", "SGLang refuses it on a decode worker; set it in [prefill]")
        draft = role.checkpoint.draft
        if role.settings.pp > 1 and draft and draft.is_parallel and role.name != "prefill":
            reason = f"SGLang runs {draft.method} in a pipeline only on a prefill worker; use 1, or no drafts"
            raise role.refusal("pp", reason)
        chunk, page = role.chunk_tokens, role.block_size * role.settings.dcp
        if role.name != "decode" and chunk % page:
            raise role.refusal(
                "chunk_tokens", f"SGLang needs a multiple of the page, {page}, and {chunk} is none"
            )

    def inert_switches(self, roles: Sequence[RoleConfig]) -> InertRules:
        model, policy = roles[0].model, roles[0].scenario.host.policy
        yield "keeps_state_every_chunk", not model.recurrent, NO_STATES
        caches_windows = any(role.window_tokens and not role.encoder_replay for role in roles)
        of_windows = "frees_window_in_prefill keeps_window_at_forks inserts_past_fork"
        yield of_windows, not caches_windows, "no window KV is cached"
        shares_keys = any(0 < layers.indexers < layers.layers for layers in model.attention)
        yield (
            "index_keys_in_every_layer",
            model.traits.is_compressed or not shares_keys,
            "no indexer is shared",
        )
        yield "write_back_reclaims_copies", policy != "write_back", "host.policy is not write_back"
