"""One role with the engine's defaults filled in: what the memory arithmetic starts from."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

from kvsim.catalog.model import BYTES_PER_PARAMETER, Attention, CacheFormat, KvLayout, Model
from kvsim.config.scenario import Scenario
from kvsim.config.schema import RoleSettings
from kvsim.deploy.checkpoint import Checkpoint
from kvsim.engines.log import DeployLog
from kvsim.engines.versions import VERSIONS, EngineRules, version_number
from kvsim.util.errors import InputError
from kvsim.util.units import GIB

T = TypeVar("T")

_LARGE_GPU_BYTES = 160 * GIB
# KV moves from prefill to decode as it is, so the decode role takes these from the prefill role.
SHARED_FORMAT_KEYS = ("block_size", "kv_dtype", "kv_layout", "index_dtype")


@dataclass(frozen=True)
class RoleConfig:
    scenario: Scenario
    name: str
    settings: RoleSettings
    rules: EngineRules
    checkpoint: Checkpoint
    notes: DeployLog

    @property
    def model(self) -> Model:
        return self.scenario.model

    @property
    def is_vllm(self) -> bool:
        return self.scenario.engine == "vllm"

    @property
    def version_name(self) -> str:
        """The one asked for, or else the newest."""
        return self.scenario.engine_version or VERSIONS[self.scenario.engine][-1]

    @property
    def version(self) -> tuple[int, ...]:
        return version_number(self.version_name)

    @property
    def weight_width(self) -> float:
        """The bytes of a dense parameter."""
        return BYTES_PER_PARAMETER[self.checkpoint.precision.dense]

    @property
    def worker_gpus(self) -> int:
        return self.settings.tp * self.settings.dp

    @property
    def gpus(self) -> int:
        return self.settings.workers * self.worker_gpus

    @property
    def ep(self) -> int:
        return math.gcd(self.settings.ep, self.worker_gpus) if self.model.experts else 1

    @property
    def draft_layers(self) -> tuple[Attention, ...]:
        draft = self.checkpoint.draft
        return (draft.attention,) if draft and draft.attention else ()

    @property
    def max_context_tokens(self) -> int:
        return self.scenario.max_context_tokens or self.model.context_tokens

    @property
    def window_tokens(self) -> int:
        return max(layers.window_tokens for layers in self.model.attention)

    def fill(self, key: str, default: T) -> T:
        """A setting of this role, or else the default, which is noted."""
        value: Any = getattr(self.settings, key)
        if self.name == "decode" and key in SHARED_FORMAT_KEYS:
            prefill = self.notes.assumed.get(f"prefill.{key}", default)
            default = getattr(self.scenario.serving, key) or prefill
        return self.notes.fill(f"{self.name}.{key}", value, default)

    def refusal(self, key: str, reason: str) -> InputError:
        return self.scenario.refusal(f"{self.name}.{key}", reason)

    def warn(self, key: str, text: str) -> None:
        self.notes.warn(f"{self.name}.{key}", text)

    def step(self, label: str, result: str, working: str = "") -> None:
        self.notes.step(self.name, label, result, working)

    @property
    def chunk_tokens(self) -> int:
        memory, since = self.scenario.gpu.memory, self.rules.since
        is_large = memory >= _LARGE_GPU_BYTES
        if self.is_vllm:
            usual = 2048 if self._has_small_batches else 8192
            return self.fill("chunk_tokens", 16384 if is_large and since("0.28") else usual)
        tokens, page = 16384 if is_large else 8192, self.block_size
        if memory < 60 * GIB:
            tokens = 2048 if memory < (20 if since("1.0") else 35) * GIB else 4096
        return self.fill("chunk_tokens", max(tokens // self.settings.dp // page, 1) * page)

    @property
    def _has_small_batches(self) -> bool:
        """vLLM's defaults for a GPU below the H100."""
        return self.scenario.gpu.memory < 70 * GIB or "a100" in self.scenario.gpu.name.lower()

    @property
    def max_running(self) -> int:
        limit, concurrency = self.settings.max_running, self.scenario.concurrency
        if limit is None:
            return self.notes.fill(f"{self.name}.max_running", None, self._default_max_running())
        if not limit.is_multiple:
            return int(limit.amount)
        if concurrency is None:
            raise self.refusal(
                "max_running", f"{limit.as_plain()} needs a concurrency; give one, or a number"
            )
        return math.ceil(round(limit.amount * concurrency, 6))

    def _default_max_running(self) -> int:
        if self.is_vllm:
            return 256 if self._has_small_batches else 1024
        worker_limit = 48 if self.checkpoint.draft and not self.rules.since("1.0") else 2048
        return max((256 if self.model.family != "standard" else worker_limit) // self.settings.dp, 1)

    @property
    def block_size(self) -> int:
        """As the flag gives it. vLLM raises it for recurrent layers."""
        family = self.model.family
        sparse = next((layers for layers in self.model.attention if layers.top_k), None)
        if family == "deepseek-v4.1" and self.is_vllm:
            default = 64 if self.scenario.gpu.family == "hopper" else 128
        elif family != "standard":
            default = 256
        elif sparse:
            default = 64 if sparse.latent_dim else 128
        else:
            default = (64 if self.rules.since("0.34") else 16) if self.is_vllm else 1
        return self.fill("block_size", default)

    @property
    def prefix_caching(self) -> bool:
        return self.fill("prefix_caching", self.is_vllm or self.name != "decode")

    @property
    def encoder_replay(self) -> bool:
        return self.model.family == "deepseek-v4.1" and self.fill("encoder_replay", self.is_vllm)

    @property
    def decoder_replay(self) -> bool:
        # vLLM has one flag for both replays.
        default = self.is_vllm and self.encoder_replay
        return bool(self.model.prefill_layers) and self.fill("decoder_replay", default)

    @property
    def cache(self) -> CacheFormat:
        latent = [layers for layers in self.model.attention if layers.latent_dim]
        is_sparse = self.model.has_sparse_latent
        prefers_fp8 = self.model.family != "standard" or (
            is_sparse and not self.is_vllm and self.scenario.gpu.family == "blackwell"
        )
        precision = self.checkpoint.precision
        unquantised = "fp32" if precision.dense == "fp32" else "bf16"
        kv_dtype = self.fill("kv_dtype", "fp8" if prefers_fp8 else precision.kv_dtype or unquantised)
        layout: KvLayout = "plain"
        if is_sparse and kv_dtype == "fp8":
            layout = self.fill("kv_layout", self._default_layout(latent[0]))
        index_dtype = "fp8"
        if is_sparse:
            index_dtype = self.fill("index_dtype", "fp4" if self.has_only_fp4_index_keys else "fp8")
        return CacheFormat(kv_dtype, layout, index_dtype, self.settings.state_dtype)

    @property
    def has_only_fp4_index_keys(self) -> bool:
        return self.model.family == "deepseek-v4.1" and not self.is_vllm

    def _default_layout(self, layers: Attention) -> KvLayout:
        """What the attention kernel that is usual for this model, GPU and layout stores."""
        is_blackwell = self.scenario.gpu.family == "blackwell"
        if self.model.family == "deepseek-v4.1" and is_blackwell:
            if self.settings.tp == 1 or self.scenario.decode:
                return "fp4"
            return "plain" if self.is_vllm else "packed"
        if self.model.family != "standard":
            return "plain" if is_blackwell and self.is_vllm else "packed"
        has_rotary_part = layers.latent_dim % 128 > 0
        return (
            "packed"
            if has_rotary_part and (self.is_vllm or self.scenario.gpu.family == "hopper")
            else "plain"
        )
