"""One role with the engine's defaults filled in: what the memory arithmetic starts from."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import BYTES_PER_PARAMETER, Attention, CacheFormat, Draft, KvLayout, Model, Precision
from kvsim.config.scenario import Scenario
from kvsim.config.schema import RoleSettings
from kvsim.engines.log import DeployLog
from kvsim.spec import Parallelism
from kvsim.util.errors import InputError

if TYPE_CHECKING:
    from kvsim.engines.base import EngineProfile

T = TypeVar("T")

# KV moves from prefill to decode as it is, so the decode role takes these from the prefill role.
SHARED_FORMAT_KEYS = ("block_size", "kv_dtype", "kv_layout", "index_dtype", "whole_windows")


def version_number(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


class EngineRules(NamedTuple):
    version: str  # the one asked for, or else the newest
    release: str  # the known one whose rules apply
    switches: dict[str, bool]  # the release's, with the scenario's changes

    def since(self, release: str) -> bool:
        return version_number(self.release) >= version_number(release)


class Checkpoint(NamedTuple):
    """The weights that are loaded."""

    precision: Precision
    draft: Draft | None  # None unless it runs
    draft_tokens: int
    acceptance_length: float


@dataclass(frozen=True)
class RoleConfig:
    """Reading a setting that the scenario leaves open writes the default to `log`."""

    scenario: Scenario
    name: str
    settings: RoleSettings
    engine: "EngineProfile"
    rules: EngineRules
    checkpoint: Checkpoint
    log: DeployLog

    @cached_property
    def model(self) -> Model:
        """As the cache sees it: under `whole_windows`, window layers are like the others."""
        model = self.scenario.model
        if not any(layers.window_tokens for layers in model.attention):
            return model
        if model.traits.is_compressed:
            if self.settings.whole_windows:
                reason = f"keeping the windows of {model.name} whole is not modelled; leave it out"
                raise self.refusal("whole_windows", reason, "not_modelled")
            return model
        if self.has_idle_window:
            if self.settings.whole_windows is not None:
                self.log.warn_inert(f"{self.name}.whole_windows", "every layer reads the whole context here")
        elif not self.fill("whole_windows", self.engine.defaults_to_whole_windows(self)):
            if not (window := model.only_window_tokens):
                return model
            reason = (
                f"every layer of {model.name} has a window of {window:,} tokens, and {self.engine.title}'s freeing of "
                f"all that lies behind it is not modelled. Set max_context_tokens = {window}, or for a longer "
                "context set this to true, which overstates the memory that a request needs"
            )
            raise self.refusal("whole_windows", reason, "not_modelled")
        whole = (replace(each, window_tokens=0, compression=1, chunked=False) for each in model.attention)
        return replace(model, attention=tuple(whole))

    @property
    def has_idle_window(self) -> bool:
        """Whether all layers have a window that changes nothing: no context passes it, or the engine ignores it."""
        model, limit = self.scenario.model, self.scenario.max_context_tokens
        window = model.only_window_tokens
        return window > 0 and (self.engine.ignores_only_window or (limit or model.context_tokens) <= window)

    @property
    def loads_encoders(self) -> bool:
        return bool(self.model.encoder_parameters) and not self.settings.language_model_only

    @property
    def gpu(self) -> Gpu:
        return self.scenario.gpu

    @property
    def version(self) -> tuple[int, ...]:
        return version_number(self.rules.version)

    @cached_property
    def parallelism(self) -> Parallelism:
        """With an `ep` that the model and the worker allow."""
        for key in self.scenario.auto_keys:
            raise self.scenario.refusal(key, '"auto" is for `kvsim plan` to choose. Give a number here')
        asked = self.settings.parallelism
        return replace(asked, ep=math.gcd(asked.ep, asked.gpus_per_stage) if self.model.experts else 1)

    @property
    def kv_shards(self) -> int:
        return self.parallelism.kv_shards(self.model.distinct_kv_heads)

    @property
    def weight_width(self) -> float:
        """The bytes of a dense parameter."""
        return BYTES_PER_PARAMETER[self.checkpoint.precision.dense]

    @property
    def draft_layers(self) -> tuple[Attention, ...]:
        draft = self.checkpoint.draft
        if not (draft and draft.attention):
            return ()
        if self.model is not self.scenario.model:
            return (replace(draft.attention, window_tokens=0, compression=1, chunked=False),)
        return (draft.attention,)

    @property
    def max_context_tokens(self) -> int:
        return self.scenario.max_context_tokens or self.model.context_tokens

    @property
    def window_tokens(self) -> int:
        return max(layers.window_tokens for layers in self.model.attention)

    def fill(self, key: str, default: T) -> T:
        """A setting of this role, or else the default, which is logged."""
        value: Any = getattr(self.settings, key)
        if self.name == "decode" and key in SHARED_FORMAT_KEYS:
            prefill = self.log.assumed.get(f"prefill.{key}", default)
            default = getattr(self.scenario.serving, key) or prefill
        return self.log.fill(f"{self.name}.{key}", value, default)

    def refusal(self, key: str, reason: str, code: str | None = None) -> InputError:
        return self.scenario.refusal(f"{self.name}.{key}", reason, code)

    def warn(self, key: str, text: str) -> None:
        self.log.warn(f"{self.name}.{key}", text)

    def derive(self, label: str, result: str, working: str = "") -> None:
        self.log.derive(self.name, label, result, working)

    @property
    def chunk_tokens(self) -> int:
        return self.fill("chunk_tokens", self.engine.default_chunk_tokens(self))

    @property
    def max_running(self) -> int:
        limit, concurrency = self.settings.max_running, self.scenario.concurrency
        if limit is None:
            return self.fill("max_running", self.engine.default_max_running(self))
        if not limit.is_multiple:
            return int(limit.amount)
        if self.scenario.rate:
            default = self.engine.default_max_running(self)
            self.warn(
                "max_running",
                f"{limit.as_plain()} needs a concurrency, so at a rate the default of {default:,} holds",
            )
            return default
        if concurrency is None:
            raise self.refusal(
                "max_running", f"{limit.as_plain()} needs a concurrency; give one, or a number"
            )
        return math.ceil(round(limit.amount * concurrency, 6))

    @property
    def block_size(self) -> int:
        """As the flag gives it. An engine may raise it for recurrent layers."""
        return self.fill("block_size", self.engine.default_block_size(self))

    @property
    def prefix_caching(self) -> bool:
        return self.fill("prefix_caching", self.name != "decode" or self.engine.decode_caches_prefixes)

    @property
    def encoder_replay(self) -> bool:
        return self.model.traits.has_replay and self.fill("encoder_replay", self.engine.encoder_replay)

    @property
    def decoder_replay(self) -> bool:
        default = self.engine.default_decoder_replay(self)
        return bool(self.model.prefill_layers) and self.fill("decoder_replay", default)

    @property
    def engram_place(self) -> str | None:
        """None for a model with no Engram tables."""
        return self.fill("engram", self.engine.engram_place) if self.model.engram else None

    @property
    def cache(self) -> CacheFormat:
        engine, precision, is_sparse = self.engine, self.checkpoint.precision, self.model.has_sparse_latent
        asked = precision.kv_dtype or ("fp32" if precision.dense == "fp32" else "bf16")
        kv_dtype = self.fill("kv_dtype", "fp8" if engine.defaults_to_fp8_kv(self) else asked)
        layout: KvLayout = "plain"
        if is_sparse and kv_dtype == "fp8":
            layout = self.fill("kv_layout", engine.default_kv_layout(self))
        index_dtype = self.fill("index_dtype", engine.default_index_dtype(self)) if is_sparse else "fp8"
        return CacheFormat(kv_dtype, layout, index_dtype, self.settings.state_dtype)
