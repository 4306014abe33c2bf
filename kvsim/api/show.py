"""`kvsim.show`: a point's settings, where each came from, and its memory arithmetic."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from kvsim.config.scenario import Scenario
from kvsim.deploy.deploy import ResolvedDeployment, deploy
from kvsim.engines.log import Derivation
from kvsim.scenario.keys import sections
from kvsim.scenario.resolve import concurrencies, rates, resolve
from kvsim.scenario.sources import Source
from kvsim.spec import PagedOptions, Role
from kvsim.util.errors import warn
from kvsim.util.fields import plain
from kvsim.util.units import format_bytes
from kvsim.workload import generator_of

_EXCLUSIVE_POLICIES = ("lazy", "write_back")
_ALWAYS_SHOWN = {
    "role": ("workers", "tp", "dp"),
    "host": ("backend",),
    "speculation": ("draft_tokens",),
    "workload": ("trace", "seed", "driver", "pacing", "warmup", "overflow"),
}


class _Description(dict[str, Any]):
    """Plain data that prints as `kvsim show` does."""

    def __repr__(self) -> str:
        from kvsim.report.text.show import render

        return render(self)

    def _repr_html_(self) -> str:
        from kvsim.report.html.render import blocks_html
        from kvsim.report.page import as_blocks
        from kvsim.report.text.show import parts_of

        return blocks_html(as_blocks(parts_of(self)))


def show(
    scenario: Source,
    *,
    concurrency: int | None = None,
    rate: float | str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Describe one point without running it: what `kvsim show --json` prints.

    `scenario` is a preset, a file or a dict. Without `concurrency` or `rate`, the point is the scenario's first.
    """
    point = resolve(scenario, concurrency=concurrency, rate=rate, settings=settings)
    deployed = deploy(point)
    warn(*deployed.warnings)
    distinct_tokens, working = _distinct_tokens(deployed)
    totals = [Derivation("total", "Distinct capacity", f"{distinct_tokens:,} tokens", working)]
    steps = [*deployed.derivations, *totals, *_dram_steps(point, deployed)]
    sections = list(dict.fromkeys(step.section for step in steps))
    return _Description(
        name=point.name,
        description=point.description,
        concurrency=point.concurrency,
        concurrencies=list(concurrencies(scenario, settings)),
        rate=point.rate,
        rates=list(rates(scenario, settings)),
        gpus=deployed.deployment.gpus,
        timing=deployed.timing_basis,
        settings=_settings(point, deployed),
        roles=[
            asdict(memory) | _blocks(role)
            for memory, role in zip(deployed.roles, deployed.deployment.roles, strict=True)
        ],
        host_bytes=deployed.host_bytes,
        disk_bytes=deployed.disk_bytes,
        distinct_tokens=distinct_tokens,
        arithmetic=[asdict(step) for step in sorted(steps, key=lambda step: sections.index(step.section))],
        estimated=[
            *(key for key, origin in point.origins.items() if origin.is_estimate),
            *(f"model.{key}" for key in point.model.estimated),
            *(f"gpu.{key}" for key in point.gpu.estimated),
            *(f"disk.{key}" for key in (deployed.disk.device.estimated if deployed.disk else ())),
        ],
        warnings=list(deployed.warnings),
    )


def _settings(point: Scenario, deployed: ResolvedDeployment) -> dict[str, dict[str, Any]]:
    defaults = {"engine": point.engine, **deployed.assumed}
    tables = {**point.roles, "host": point.host, "speculation": point.speculation, "workload": point.workload}
    for section, table in tables.items():
        for name in _ALWAYS_SHOWN.get(section, _ALWAYS_SHOWN["role"]):
            defaults[f"{section}.{name}"] = getattr(table, name)
    if generator := generator_of(point):
        for name in generator.always_shown:
            defaults[f"{generator.table}.{name}"] = getattr(generator.settings_in(point), name)
    entries = {
        key: {"value": value, "source": point.origins[key].label}
        for key, value in point.plain_settings().items()
        if key not in ("name", "description")
    }
    for key, value in defaults.items():
        entries.setdefault(key, {"value": plain(value), "source": "default"})
    order = ["", *sections()]
    return dict(sorted(entries.items(), key=lambda entry: order.index(entry[0].rpartition(".")[0])))


def _blocks(role: Role) -> dict[str, int]:
    """As the engine counts them, so with the one that vLLM keeps back."""
    full = role.groups[0]
    pool_blocks, host_blocks = full.pool_blocks, full.host_blocks
    if isinstance(role.engine, PagedOptions):
        pool_blocks, host_blocks = role.engine.pool_blocks + 1, role.host.blocks + 1 if role.host else 0
    return {
        "block_tokens": full.span_tokens,
        "block_bytes": full.block_bytes,
        "pool_blocks": pool_blocks,
        "host_blocks": host_blocks,
    }


def _distinct_tokens(deployed: ResolvedDeployment) -> tuple[int, str]:
    """The different context that can give hits, over all ranks that prefill and all their tiers."""
    role, memory, store = (
        deployed.deployment.serving,
        deployed.roles[0],
        next(iter(deployed.deployment.tiers), None),
    )
    ranks = role.ranks
    tokens, working = memory.gpu_tokens, "the GPU pool"
    if role.host and role.host.policy in _EXCLUSIVE_POLICIES:
        tokens, working = tokens + memory.host_tokens, "at most the GPU pool + the host tier"
    elif role.host:
        tokens, working = max(tokens, memory.host_tokens), "the larger of the GPU pool and its host mirror"
    tokens *= ranks
    working += f", x {ranks} ranks" if ranks > 1 else ""
    if store and not store.disk:
        stores = store.count_stores(role.workers, ranks)
        if stores * deployed.store_tokens > tokens:
            tokens, working = stores * deployed.store_tokens, "the store, which mirrors the pools above it"
    if deployed.disk and deployed.disk.tokens > tokens:
        tokens, working = deployed.disk.tokens, "the disk, which mirrors the levels above it"
    return tokens, working + ("; checkpoints take some of it" if len(role.groups) > 1 else "")


def _dram_steps(point: Scenario, deployed: ResolvedDeployment) -> Iterator[Derivation]:
    if deployed.host_bytes:
        yield Derivation("total", "DRAM for KV", format_bytes(deployed.host_bytes), "on all nodes")
    if deployed.disk:
        device, size_bytes = deployed.disk.device, deployed.disk.size_bytes
        rating = f"rated for {device.drive_writes_per_day:g} drive writes a day"
        yield Derivation("total", "Disk for KV", format_bytes(size_bytes), rating)
    for role in deployed.roles:
        label = "DRAM for each node" if role.name == "serving" else f"DRAM for each {role.name} node"
        present = f"of {format_bytes(point.gpu.node_dram)}" if point.gpu.node_dram else ""
        yield Derivation("total", label, format_bytes(role.node_dram_bytes), present)
