"""TensorRT-LLM's releases, defaults and checks."""

from collections.abc import Sequence
from datetime import date
from typing import ClassVar

from kvsim.engines.base import (
    NO_STATES,
    Allowance,
    EngineProfile,
    InertRules,
    Pools,
    Switch,
    sparse_block_size,
)
from kvsim.engines.role import RoleConfig
from kvsim.engines.trtllm import memory
from kvsim.engines.trtllm.flags import TrtLlmFlags
from kvsim.spec import PagedOptions

_STEP_TOKENS = 8192


class TrtLlm(EngineProfile):
    name = "trtllm"
    title = "TensorRT-LLM"
    aliases = ("trt", "tensorrt-llm")
    scheduler = PagedOptions
    flags = TrtLlmFlags()
    logs_pool_on_each_gpu = True

    # Nearly all use is of release candidates, so each date is the middle of their run.
    releases: ClassVar = {
        "1.0": date(2025, 7, 20),
        "1.1": date(2025, 10, 1),
        "1.2": date(2026, 1, 1),
        "1.3": date(2026, 6, 1),
    }
    first_release_with: ClassVar = {"deepseek-v4": "1.3", "deepseek-v4.1": "1.3"}
    switches: ClassVar = {"retires_old_states": Switch(False)}

    own_keys = (
        "chunked_prefill",
        "capacity_policy",
        "reserved_output_tokens",
        "batch_wait_steps",
        "batch_wait_ratio",
        "partial_reuse",
        "retention_interval",
    )
    evictions = ("lru", "priority")
    checkpoint_keys = ("retention_interval",)
    longest_default_prompt = _STEP_TOKENS

    backends = ("host-cache",)
    usual_backend = "host-cache"

    def default_chunk_tokens(self, role: RoleConfig) -> int:
        return _STEP_TOKENS

    def default_max_running(self, role: RoleConfig) -> int:
        return 2048

    def default_block_size(self, role: RoleConfig) -> int:
        return 128 if role.model.traits.is_compressed else sparse_block_size(role.model) or 32

    def defaults_to_whole_windows(self, role: RoleConfig) -> bool:
        """The V2 cache manager is the first to free them unasked."""
        return not role.rules.since("1.3")

    def prefill_interval(self, role: RoleConfig) -> int:
        if role.settings.prefill_interval:
            role.log.warn_inert(f"{role.name}.prefill_interval", f"{self.title} has none")
        return 0

    def allowance(self, role: RoleConfig) -> Allowance:
        return memory.allowance(role)

    def size_pools(self, role: RoleConfig, budget_bytes: int | None) -> Pools:
        return memory.size_pools(role, budget_bytes)

    def check(self, role: RoleConfig) -> None:
        block, chunk, drafts = role.block_size, role.chunk_tokens, role.checkpoint.draft_tokens
        if block & (block - 1):
            reason = (
                f"{self.title} needs a power of two, and {block} is none; use {1 << block.bit_length() - 1}"
            )
            raise role.refusal("block_size", reason)
        if chunk < drafts + 1:
            reason = f"{chunk} is less than the {drafts} + 1 tokens that one request verifies; raise it"
            raise role.refusal("chunk_tokens", reason)

    def inert_switches(self, roles: Sequence[RoleConfig]) -> InertRules:
        yield "retires_old_states", not roles[0].model.recurrent, NO_STATES
