"""One point of a scenario, with every source applied."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.lookup import GPUS, MODELS, Catalog
from kvsim.catalog.model import Model
from kvsim.config import schema
from kvsim.spec import ClosedLoad, LoadSpec, OfferedLoad, OpenLoad
from kvsim.util.errors import InputError
from kvsim.util.fields import plain

SHELVES: dict[str, Catalog[Any]] = {"model": MODELS, "gpu": GPUS}
"""The keys whose values come from the catalog."""
AUTO = "auto"
AUTO_KEYS = tuple(f"{role}.{name}" for role in schema.ROLES for name in ("workers", "tp", "dp", "pp"))
"""Those that may be left for a plan to choose."""


class Origin(NamedTuple):
    label: str
    order: int  # a later source has a higher one
    is_estimate: bool


@dataclass(frozen=True, kw_only=True)
class Scenario(schema.TopSettings):
    model: Model
    gpu: Gpu
    serving: schema.RoleSettings  # [prefill], if there is a decode role
    decode: schema.RoleSettings | None
    transfer: schema.TransferSettings
    host: schema.HostSettings
    disk: schema.DiskSettings
    router: schema.RouterSettings
    speculation: schema.SpeculationSettings
    workload: schema.WorkloadSettings
    timing: schema.TimingSettings
    switches: schema.Switches
    settings: dict[str, Any] = field(repr=False)  # those that some source set, by dotted key
    origins: dict[str, Origin] = field(repr=False, compare=False)
    warnings: tuple[str, ...] = field(default=(), repr=False, compare=False)  # of joining the sources
    files: tuple[str, ...] = field(default=(), repr=False, compare=False)  # all that it reads
    has_built_in_load: bool = field(
        default=False, repr=False, compare=False
    )  # its concurrency is for another trace
    load_fields: Mapping[str, Any] = field(
        default_factory=dict, repr=False, compare=False
    )  # those of the `LoadSpec` that its generator decides

    @property
    def concurrency(self) -> int | None:
        return self.workload.concurrency[0] if self.workload.concurrency else None

    @property
    def rate(self) -> float | None:
        return self.workload.rate[0] if self.workload.rate else None

    @property
    def load(self) -> OfferedLoad:
        return OpenLoad(self.rate) if self.concurrency is None else ClosedLoad(self.concurrency)

    @property
    def roles(self) -> dict[str, schema.RoleSettings]:
        return {"prefill": self.serving, "decode": self.decode} if self.decode else {"serving": self.serving}

    @property
    def auto_keys(self) -> tuple[str, ...]:
        """Those that are left for a plan to choose. Until then, their fields have the defaults."""
        return tuple(key for key in AUTO_KEYS if self.settings.get(key) == AUTO)

    @property
    def has_tier(self) -> bool:
        """In DRAM or on a disk."""
        return self.host.has_tier or self.disk.has_tier

    @property
    def disk_size_key(self) -> str:
        return next((key for key in ("disk.size", "disk.count") if key in self.settings), "disk.device")

    @property
    def host_size_key(self) -> str:
        """The key to name when the tier's size is at fault."""
        return next((key for key in schema.HOST_SIZE_FORMS if key in self.settings), "host.backend")

    def refusal(self, key: str, reason: str, code: str | None = None) -> InputError:
        """Its places are the source that set the key, and the key."""
        source = self.origins.get(key, self.origins["model"]).label
        return InputError(reason, key=key, code=code).at(key).at(source)

    def load_spec(self) -> LoadSpec:
        workload = self.workload
        is_unused = workload.driver == "open-loop" and self.has_built_in_load
        spec = LoadSpec(
            driver=workload.driver,
            concurrency=None if is_unused else self.concurrency,
            rate=self.rate,
            arrival_cv=workload.arrival_cv,
            stages=workload.stages,
            max_in_flight=workload.max_in_flight,
            speedup=workload.speedup,
            duration_s=workload.duration,
            lead_in_s=workload.lead_in,
            slo_ttft_s=workload.slo_ttft,
            slo_itl_s=workload.slo_itl,
            seed=workload.seed,
            overflow=workload.overflow,
            output_tokens=workload.output_tokens,
            idle_timeout_s=workload.idle_timeout,
            pacing=workload.pacing,
            warmup=workload.warmup,
            fork_effect=workload.fork_effect,
        )
        return replace(spec, **self.load_fields)

    def plain_settings(self) -> dict[str, Any]:
        return {
            key: SHELVES[key].as_plain(value) if key in SHELVES else plain(value)
            for key, value in self.settings.items()
        }

    def to_data(self) -> dict[str, Any]:
        """Plain tables that resolve to an equal scenario, with no preset and no model or GPU file."""
        data: dict[str, Any] = {"format_version": schema.FORMAT_VERSION}
        for key, value in self.plain_settings().items():
            *sections, name = key.split(".")
            table = data
            for section in sections:
                table = table.setdefault(section, {})
            table[name] = value
        return data

    def to_toml(self) -> str:
        import tomli_w

        return tomli_w.dumps(self.to_data())
