"""vLLM's releases, defaults and checks."""

from collections.abc import Sequence
from datetime import date
from typing import ClassVar

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import KvLayout
from kvsim.engines.base import (
    NO_DRAFTS,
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
from kvsim.engines.vllm import memory
from kvsim.engines.vllm.flags import VllmFlags, renderer_threads
from kvsim.spec import PagedOptions
from kvsim.util.units import GIB

_LARGE_GPU_BYTES = 160 * GIB
# The setting that switches bear on, and its value when off.
_SWITCH_SUBJECTS = {
    "dcp_sub_block_hits dcp_implies_match_unit": ("dcp", 1),
    "threshold_spares_lone_request": ("long_prefill_threshold", 0),
    "interval_needs_dp": ("prefill_interval", 0),
}


class Vllm(EngineProfile):
    name = "vllm"
    title = "vLLM"
    scheduler = PagedOptions
    flags = VllmFlags()
    rotary_value_bytes = 2

    releases: ClassVar = {
        "0.27": date(2026, 8, 11),
        "0.28": date(2026, 8, 25),
        "0.29": date(2026, 9, 9),
        "0.30": date(2026, 9, 22),
        "0.31": date(2026, 10, 3),
        "0.32": date(2026, 10, 17),
        "0.33": date(2026, 11, 1),
        "0.34": date(2026, 11, 16),
        "0.35": date(2026, 12, 8),
    }
    first_release_with: ClassVar = {"deepseek-v4.1": "0.30"}
    switches: ClassVar = {
        "drop_last_block": Switch(False, "0.33"),
        "checkpoints_before_drop": Switch(True, "0.30"),
        "key_covers_next_token": Switch(True, "0.33"),
        "dcp_sub_block_hits": Switch(True, "0.29"),
        "dcp_implies_match_unit": Switch(True, "0.29"),
        "mid_chunk_checkpoint": Switch(True, "0.29"),
        "threshold_spares_lone_request": Switch(True, "0.31"),
        "interval_needs_dp": Switch(False, "0.33"),
        "keeps_aligned_end": Switch(True, "0.35"),
        "retires_old_states": Switch(True, "0.35"),
        "host_refresh_on_hit": Switch(True, "0.34"),
        "host_evicts_tail_first": Switch(True, "0.35"),
        "host_stores_last_step": Switch(True, "0.30"),
        "host_continues_attention_hit": Switch(False, "0.28"),
        "lazy_scans_from_front": Switch(True, "0.34"),
        "lmcache_skips_retried": Switch(False, "0.32"),  # LMCache 0.5.6 came out two days before it
        "mooncake_selective_lease": Switch(False),
    }

    own_keys = (
        "reserve_graph_memory",
        "long_prefill_threshold",
        "async_scheduling",
        "match_unit",
        "retention_interval",
    )
    checkpoint_keys = ("retention_interval", "chunk_tokens")
    encoder_replay = True
    engram_place = "host"

    backends = ("simple-cpu", "mooncake", "lmcache", "offloading")
    usual_backend = "mooncake"

    def default_chunk_tokens(self, role: RoleConfig) -> int:
        if role.gpu.memory >= _LARGE_GPU_BYTES and role.rules.since("0.28"):
            return 16384
        return 2048 if _is_below_h100(role.gpu) else 8192

    def default_max_running(self, role: RoleConfig) -> int:
        return 256 if _is_below_h100(role.gpu) else 1024

    def default_block_size(self, role: RoleConfig) -> int:
        if role.model.family == "deepseek-v4.1":
            return 64 if role.gpu.family == "hopper" else 128
        return sparse_block_size(role.model) or (64 if role.rules.since("0.34") else 16)

    def default_decoder_replay(self, role: RoleConfig) -> bool:
        """One flag turns on both replays."""
        return role.encoder_replay

    def defaults_to_whole_windows(self, role: RoleConfig) -> bool:
        """vLLM turns its hybrid cache manager off for a connector, or a drafter, that cannot work with it."""
        scenario, host = role.scenario, role.scenario.host
        if role.checkpoint.draft and role.rules.switches["drop_last_block"]:
            if any(layers.chunked for layers in scenario.model.attention):
                return True
        if role.version < (0, 23):
            return host.has_tier or scenario.decode is not None
        return host.has_tier and host.backend == "lmcache" and host.scope == "rank"

    def default_kv_layout(self, role: RoleConfig) -> KvLayout:
        if prefers_fp4_rows(role):
            return "fp4"
        if role.model.traits.is_compressed:
            return "plain" if role.gpu.family == "blackwell" else "packed"
        return "packed" if has_rotary_part(role.model) else "plain"

    def default_front_end_processes(self, role: RoleConfig) -> int:
        """An API server for each DP rank."""
        return role.settings.dp * renderer_threads(role.rules.version)

    def prefill_interval(self, role: RoleConfig) -> int:
        """Every step is a multiple of 1, so that is off too."""
        return 0 if role.settings.prefill_interval == 1 else role.settings.prefill_interval

    def micro_batch_tokens(self, role: RoleConfig) -> int:
        """Chunks that must end on a state's block are left whole."""
        return 4096 if role.rules.since("0.35") and not role.model.recurrent else 0

    def stage_layers(self, layers: int, stages: int) -> list[int]:
        """The odd ones go to the stages before the last, backwards."""
        *others, last = super().stage_layers(layers, stages)
        return [*reversed(others), last]

    def allowance(self, role: RoleConfig) -> Allowance:
        return memory.allowance(role)

    def size_pools(self, role: RoleConfig, budget_bytes: int | None) -> Pools:
        return memory.size_pools(role, budget_bytes)

    def check(self, role: RoleConfig) -> None:
        if role.model.has_sparse_latent and role.gpu.family in ("ampere", "ada"):
            reason = f"vLLM has no kernel for the sparse attention of {role.model.name} on {role.gpu.name}"
            raise role.scenario.refusal("gpu", f"{reason}; use a Hopper or a later GPU")
        chunk, drafts = role.chunk_tokens, role.checkpoint.draft_tokens
        if chunk < drafts + 1:
            reason = f"{chunk} is less than the {drafts} + 1 tokens that one request verifies; raise it"
            raise role.refusal("chunk_tokens", reason)

    def warn_of_tier_faults(self, role: RoleConfig, pools: Pools, has_host_pool: bool) -> None:
        options, release = pools.options, role.rules.release
        assert isinstance(options, PagedOptions)
        if not role.model.recurrent:
            return
        if options.host_continues_attention_hit:
            role.log.warn(
                "engine_version",
                f"with recurrent states, stock vLLM {release} can lose a whole hit whose attention KV is on the"
                " GPU and whose state is in the tier, and so does this run; for a patched build, set"
                " switches.host_continues_attention_hit = false",
            )
        if has_host_pool and not role.rules.since("0.30") and (options.match_unit or role.settings.dcp > 1):
            fault = (
                "crashes on some hits inside a block" if options.match_unit else "misplaces states under DCP"
            )
            role.log.warn(
                "engine_version",
                f"stock vLLM {release} with SimpleCPUOffload {fault}; this run assumes a build that does not",
            )

    def inert_switches(self, roles: Sequence[RoleConfig]) -> InertRules:
        first = roles[0]
        model, draft, host, switches = (
            first.model,
            first.checkpoint.draft,
            first.scenario.host,
            first.rules.switches,
        )
        yield "drop_last_block checkpoints_before_drop key_covers_next_token", not draft, NO_DRAFTS
        yield "key_covers_next_token", draft and draft.is_parallel, "only MTP and EAGLE read the next token"
        of_states = "dcp_sub_block_hits mid_chunk_checkpoint retires_old_states host_continues_attention_hit"
        yield f"{of_states} dcp_implies_match_unit", not model.recurrent, NO_STATES
        has_unit = switches["dcp_implies_match_unit"] or any(role.settings.match_unit for role in roles)
        yield "dcp_sub_block_hits", not has_unit, "there is no match unit"
        is_overruled = switches["dcp_implies_match_unit"] and not switches["dcp_sub_block_hits"]
        yield "dcp_implies_match_unit", is_overruled, "dcp_sub_block_hits is off"
        has_kernel = model.recurrent and model.recurrent.mid_chunk_checkpoint
        yield "mid_chunk_checkpoint", not has_kernel, f"the kernel of {model.name} cannot leave one"
        is_hybrid = model.recurrent or first.window_tokens
        yield "keeps_aligned_end", not is_hybrid, f"{model.name} keeps no windows or states"
        for names, (key, off) in _SWITCH_SUBJECTS.items():
            yield names, all(getattr(role.settings, key) == off for role in roles), f"{key} is {off}"
        simple = "host_refresh_on_hit host_evicts_tail_first host_stores_last_step lazy_scans_from_front"
        yield simple, host.backend != "simple-cpu", "host.backend is not simple-cpu"
        yield "lmcache_skips_retried", host.backend != "lmcache", "host.backend is not lmcache"
        yield "mooncake_selective_lease", host.backend != "mooncake", "host.backend is not mooncake"
        yield "lazy_scans_from_front", host.policy != "lazy", "host.policy is not lazy"


def _is_below_h100(gpu: Gpu) -> bool:
    """Such a GPU gets smaller batches by default. vLLM too tells an A100 by its name."""
    return gpu.memory < 70 * GIB or "a100" in gpu.name.lower()
