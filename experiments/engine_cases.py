"""Recorded runs of the real engines: the settings in a `cases.csv`, as deployments for the core."""

import csv
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvsim.deploy.deploy import deploy
from kvsim.engines import ENGINES
from kvsim.scenario.resolve import resolve
from kvsim.spec import (
    CacheGroup,
    Deployment,
    Eviction,
    HostTier,
    Link,
    PagedOptions,
    Parallelism,
    RadixOptions,
    Role,
    Router,
    StepCosts,
)
from kvsim.util.errors import InputError

# Serial runs have no clock. Any delay before the scheduler gives the empty step that follows each request.
SERIAL_COSTS = StepCosts(step_s=1e-3, front_end_s=1e-6)
NO_CONTEXT_LIMIT = 2**30
_STORES: dict[str, dict[str, str | None]] = {
    "offloading": {"backend": "offloading"},
    "lmcache": {"backend": "lmcache", "scope": "rank"},
    "lmcache-server": {"backend": "lmcache", "scope": "cluster"},
}
_SET_BY_CASE = {"drop_last_block", "mid_chunk_checkpoint"}


def release_switches(engine: str, version: str) -> dict[str, Any]:
    """The product's own switches for a release, less those that also depend on the model."""
    switches = ENGINES[engine].scheduler_switches(ENGINES[engine].switches_at(version))
    return {name: value for name, value in switches.items() if name not in _SET_BY_CASE}


def version_switches(newer: bool) -> dict[str, Any]:
    """Those of the newest vLLM, or of the oldest."""
    return release_switches("vllm", ENGINES["vllm"].newest if newer else ENGINES["vllm"].oldest)


@dataclass(frozen=True)
class Case:
    folder: Path
    cells: dict[str, str]

    def text(self, column: str) -> str:
        return (self.cells.get(column) or "").strip()

    def number(self, column: str, default: float = 0.0) -> float:
        try:
            return float(self.text(column) or default)
        except ValueError:
            raise InputError(f"{column} must be a number, not {self.text(column)!r}") from None

    def count(self, column: str, default: int = 0) -> int:
        return int(self.number(column, default))

    @property
    def file(self) -> str:
        return self.text("file")

    @property
    def stream(self) -> Path:
        return self.folder / self.text("stream")

    @property
    def concurrent(self) -> bool:
        return self.text("mode") == "concurrent"

    @property
    def decodes(self) -> bool:
        """Otherwise each request samples one token."""
        return self.concurrent or self.text("decode") == "yes"

    @property
    def uses_store(self) -> bool:
        return self.text("offload") in _STORES

    def deployment(self) -> Deployment:
        is_vllm = self.text("engine") == "vllm"
        role = Role(
            engine=self._vllm() if is_vllm else self._sglang(),
            groups=self._vllm_groups() if is_vllm else self._sglang_groups(),
            costs=self._costs(),
            max_running=self.count("max_num_seqs", 256 if self.concurrent else 1),
            chunk_tokens=self.count("chunk", 8192),
            prefill_interval=self.count("prefill_interval"),
            host=None if self.uses_store else self._host(),
            parallelism=Parallelism(workers=self.count("workers", 1)),
            router=Router("round-robin") if self.count("workers") else Router(),
            eviction=Eviction() if is_vllm else self._eviction(),
        )
        deployment = Deployment(
            role,
            max_context_tokens=self.count("max_model_len", NO_CONTEXT_LIMIT),
            draft_tokens=self.count("draft_tokens"),
            acceptance_length=self.number("acceptance_length", 1.0),
        )
        return self._with_stores(deployment) if self.uses_store else deployment

    def _eviction(self) -> Eviction:
        """Of SGLang's tree, or of vLLM's store."""
        policy: Any = self.text("eviction") or "lru"
        return Eviction(policy)

    def _usable(self, column: str) -> int:
        return max(0, self.count(column) - self.count("null_blocks"))

    def _vllm(self) -> PagedOptions:
        version = self.text("version") or "0.35"
        switches, older = ENGINES["vllm"].switches_at(version), version.startswith("0.27")
        drafting, has_state, dcp = (
            self.count("draft_tokens") > 0,
            self.count("state_groups"),
            self.count("dcp", 1),
        )
        block, unit = self.count("block_size"), self.count("match_unit")
        if dcp > 1:
            unit = unit or block if switches["dcp_sub_block_hits"] else 0
        if not has_state or unit == block * dcp or (self.count("window_groups") and not older):
            unit = 0
        return PagedOptions(
            pool_blocks=self._usable("gpu_blocks"),
            long_prefill_threshold=self.count("long_prefill_threshold"),
            match_unit=unit,
            retention_interval=None if self.text("retention") == "dense" else self.count("retention"),
            replay_tokens=self.count("window") * self.count("bounded_replay"),
            drop_last_block=drafting and switches["drop_last_block"],
            lookahead_tokens=int(drafting and switches["key_covers_next_token"]),
            mid_chunk_checkpoint=bool(self.count("mid_chunk_checkpoint")),
            async_scheduling=bool(self.count("async_scheduling")),
            **release_switches("vllm", version),
        )

    def _sglang(self) -> RadixOptions:
        """Only one of the two drivers keeps a page spare in decode, as the server does."""
        spares = {
            "spare_page": bool(self.count("spare_page")),
            "decode_spare_page": self.text("driver") != "oracle_sglang",
        }
        queue: Any = self.text("queue") or "fcfs"
        return RadixOptions(queue, **release_switches("sglang", self.text("version") or "1.0") | spares)

    def _vllm_groups(self) -> tuple[CacheGroup, ...]:
        """The recorded load time is for each of `block_size` tokens of a block, so a token is one byte."""
        block, dcp = self.count("block_size"), self.count("dcp", 1)
        window = CacheGroup(
            "window",
            self.count("window_block_size", block) * dcp,
            block,
            window_tokens=self.count("window"),
            cached=not self.count("bounded_replay"),
            store_bytes=block,
        )
        return (
            CacheGroup("full", block * dcp, block, store_bytes=block),
            *[window] * self.count("window_groups"),
            *[CacheGroup("state", block, block, store_bytes=block)] * self.count("state_groups"),
        )

    def _sglang_groups(self) -> tuple[CacheGroup, ...]:
        page = self.count("block_size")
        full = CacheGroup(
            "full", page, page, pool_blocks=self._usable("gpu_blocks"), host_blocks=self._usable("cpu_blocks")
        )
        window = CacheGroup(
            "window",
            page,
            page,
            window_tokens=self.count("window"),
            pool_blocks=self._usable("gpu_window_blocks"),
            host_blocks=self._usable("cpu_window_blocks"),
        )
        return (full, window) if self.count("window_groups") else (full,)

    def _host(self) -> HostTier | None:
        if not self.count("cpu_blocks"):
            return None
        token_s = self.number("load_e_ms") / 1000
        link = Link(1 / token_s if token_s else math.inf, 0.0, math.inf, self.number("load_d_ms") / 1000)
        policy: Any = self.text("offload")
        return HostTier(policy, link, self._usable("cpu_blocks"), self._eviction())

    def _as_shipped(self) -> Deployment:
        """What the product makes of this store, for any model, so that the recordings hold its rules."""
        host = _STORES[self.text("offload")] | {"size": "1TB", "eviction": self.text("eviction") or None}
        host |= {
            name: self.text(name) or None for name in ("high_watermark", "eviction_ratio", "store_threshold")
        }
        scenario: dict[str, Any] = {
            "model": "llama-3.1-8b",
            "gpu": "h100",
            "engine_version": self.text("version") or "0.35",
        }
        scenario["host"] = {name: value for name, value in host.items() if value}
        if self.count("disk_blocks"):
            scenario["disk"] = {"size": "2TB"}
        return deploy(resolve(scenario)).deployment

    def _with_stores(self, deployment: Deployment) -> Deployment:
        """Stores have no null block, and their copies take no time."""
        shipped, instant = self._as_shipped(), Link(math.inf)
        rules = {
            name: value for name, value in vars(shipped.serving.engine).items() if name.startswith("store_")
        }
        tiers = tuple(
            replace(
                tier,
                capacity_bytes=self.count(column) * self.count("block_size"),
                link=instant,
                chunk_tokens=self.count("store_chunk"),
                disk=tier.disk and replace(tier.disk, link=instant),
            )
            for tier, column in zip(shipped.tiers, ("cpu_blocks", "disk_blocks"), strict=False)
        )
        role = replace(
            deployment.serving, engine=replace(deployment.serving.engine, **rules), uses_store=True
        )
        return replace(deployment, serving=role, tiers=tiers)

    def _costs(self) -> StepCosts:
        if not self.concurrent:
            return SERIAL_COSTS
        return StepCosts(
            step_s=self.number("step_a_ms") / 1000,
            prefill_token_s=self.number("step_b_ms") / 1000,
            decode_request_s=self.number("step_c_ms") / 1000,
        )


def read_cases(folder: Path) -> list[Case]:
    try:
        with open(folder / "cases.csv", newline="", encoding="utf-8-sig") as file:
            return [Case(folder, cells) for cells in csv.DictReader(file)]
    except OSError as error:
        raise InputError(
            f"{error.filename}: {error.strerror}. Name the folder that holds cases.csv."
        ) from None
