"""`kvsim.list`: the presets, models, GPUs, disks and workloads that need no file."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvsim.catalog.disk import Device
from kvsim.catalog.gpu import Gpu
from kvsim.catalog.lookup import DISKS, GPUS, MODELS
from kvsim.catalog.model import Attention, Model
from kvsim.scenario.resolve import resolve
from kvsim.scenario.sources import preset_names
from kvsim.util.units import GIB, format_bytes
from kvsim.workload import GENERATORS

if TYPE_CHECKING:
    import polars as pl


def list() -> "pl.DataFrame":
    """Every built-in name, with its `kind` (preset, model, gpu, disk or workload) and a `description`."""
    import polars as pl

    return pl.DataFrame([*entries()])


def entries() -> Iterator[dict[str, str]]:
    described = {
        "preset": {name: resolve(name).description for name in preset_names()},
        "model": {name: _describe_model(MODELS.get(name)) for name in MODELS.names},
        "gpu": {name: _describe_gpu(GPUS.get(name)) for name in GPUS.names},
        "disk": {name: _describe_disk(DISKS.get(name)) for name in DISKS.names},
        "workload": {name: each.description for name, each in GENERATORS.items()},
    }
    for kind, descriptions in described.items():
        for name, description in descriptions.items():
            yield {"kind": kind, "name": name, "description": description}


def _describe_model(model: Model) -> str:
    size = f"{model.parameters / 1e9:,.{int(model.parameters < 1e10)}f}B"
    if model.experts:
        size += f", {model.active_parameters / 1e9:,.0f}B active"
    kinds = [*dict.fromkeys(map(_attention_kind, model.attention))] + ["recurrent"] * bool(model.recurrent)
    drafts = f"; drafts with {', '.join(model.drafts)}" if model.drafts else ""
    return f"{size}; {' + '.join(kinds)}; {', '.join(model.precisions)}{drafts}"


def _attention_kind(layers: Attention) -> str:
    if layers.window_tokens:
        return "compressed with a window" if layers.latent_dim else "chunked" if layers.chunked else "window"
    return ("sparse " if layers.top_k else "") + ("MLA" if layers.latent_dim else "GQA")


def _describe_gpu(gpu: Gpu) -> str:
    dram = f" with {format_bytes(gpu.node_dram)} of DRAM" if gpu.node_dram else ""
    return (
        f"{gpu.memory / GIB:.0f} GiB at {format_bytes(gpu.memory_bandwidth)}/s;"
        f" {gpu.gpus_per_node} to a node{dram},"
        f" {format_bytes(gpu.host_bandwidth)}/s each"
    )


def _describe_disk(device: Device) -> str:
    return (
        f"{device.description}; {format_bytes(device.capacity)}, reads {format_bytes(device.read_bandwidth)}/s,"
        f" writes {format_bytes(device.write_bandwidth)}/s; {device.drive_writes_per_day:g} drive writes a day;"
        f" ${device.dollars_per_tb:,.0f} a TB"
    )
