"""Fits the coefficient of each operation, on each GPU and engine, to timings of single kernels.

The timings are the operation tables of NVIDIA's aisimulate wheel (Apache-2.0), in `aisimulate_core/systems/data`.
Each is set against what kvsim's own formula gives at the GPU's peaks, so the coefficients mean the same in both.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.optimize import least_squares, nnls

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.lookup import GPUS, MODELS
from kvsim.catalog.model import BYTES_PER_PARAMETER, Attention, CacheFormat, Recurrent
from kvsim.engines import ENGINES
from kvsim.spec import Vector
from kvsim.timing.borrowing import attention_of
from kvsim.timing.coefficients import COEFFICIENTS, GUESSES
from kvsim.timing.roofline import (
    ACTIVATION_BYTES,
    ALL_REDUCE_GROWTH,
    AttentionRoofline,
    arithmetic_format,
    dense_coefficient,
)

FOLDERS = {
    "a100_sxm": "a100",
    "h100_sxm": "h100",
    "h200_sxm": "h200",
    "b200_sxm": "b200",
    "b300_sxm": "b300",
    "gb200": "gb200",
    "gb300": "gb300",
    "l40s": "l40s",
    "rtx_pro_6000_server": "rtx-pro-6000",
}
_DTYPES = {
    "bfloat16": "bf16",
    "fp8": "fp8",
    "fp8_block": "fp8",
    "nvfp4": "nvfp4",
    "w4a8_mxfp4_mxfp8": "mxfp4",
}
# Experts' FP8 checkpoints have a scale for each block. MXFP4 is widened only where the GPU cannot multiply it.
_EXPERT_DTYPES = {name: dtype for name, dtype in _DTYPES.items() if name != "fp8"} | {"int4_wo": "int4"}
_WIDENED_MXFP4 = {"w4a16_mxfp4": "mxfp4"}
# A table of whole attention modules, the part of its model's name there, and the catalog's model and layers.
_SPARSE_MODULES = (
    ("dsa", "GLM-5", "glm-5", 0),
    ("dsv4_csa", "V4-Pro", "deepseek-v4-pro", 1),
    ("msa", "M3", "minimax-m3", 1),
)
_PEAK = {name: 1.0 if COEFFICIENTS[name].is_share else value for name, value in GUESSES.items()}
_LONG_TOKENS = 100_000  # a table with no context this long says little of an indexer
_MOST_ERROR = 0.35  # a table that the formula fits worse says nothing of its coefficient
_MOST_ROWS, _FEWEST_ROWS = 4000, 12


class Estimate(NamedTuple):
    coefficient: str
    value: float
    error: float  # the median, of its table's fit
    precision: str | None = None  # of the experts, where it holds for one alone
    attention: str | None = None  # likewise, as `attention_of` names it


Found = Iterator[Estimate]
column = pl.col


class Tables:
    """Those of one GPU and engine."""

    def __init__(self, folder: Path, engine: str, gpu: Gpu) -> None:
        self.folder, self.engine, self.gpu = folder, engine, gpu

    def groups(
        self, name: str, *by: str, where: pl.Expr | bool = True
    ) -> Iterator[tuple[tuple, pl.DataFrame]]:
        files = sorted(self.folder.glob(f"*/{self.engine}/*/{name}_perf.parquet"))
        if files:
            table = pl.concat(map(pl.read_parquet, files), how="diagonal_relaxed").filter(
                where, column("latency") > 0
            )
            for key, rows in table.group_by(*by, maintain_order=True):
                if len(rows) >= _FEWEST_ROWS:
                    yield key, rows.sample(min(len(rows), _MOST_ROWS), seed=0)

    def roofline(self, kv_dtype: str = "bf16") -> AttentionRoofline:
        return AttentionRoofline(self.gpu, CacheFormat("fp8" if "fp8" in kv_dtype else "bf16"), _PEAK)


def _columns(rows: pl.DataFrame, *names: str) -> list[Vector]:
    return [rows[name].cast(float).to_numpy() for name in names]


def _added(rows: pl.DataFrame, *terms: Vector) -> tuple[Vector, float]:
    """A delay, and each term's multiple, whose sum comes closest to the timings; and the median error."""
    seconds = rows["latency"].to_numpy() / 1e3
    design = np.column_stack([np.full(len(seconds), 1e-6), *terms]) / seconds[:, None]
    weights = np.ones(len(seconds))
    for _ in range(5):  # rows far off the fit lose their pull
        multiples = nnls(design * weights[:, None], weights)[0]
        errors = design @ multiples - 1
        weights = 1 / np.sqrt(1 + (errors / 0.3) ** 2)
    return np.maximum(multiples, 1e-9), float(np.median(abs(errors)))


def _overlapped(
    rows: pl.DataFrame, read_s: Vector, products_s: Vector, moves_s: Vector
) -> tuple[Vector, float]:
    """The multiples in `delay + hypot(reads, products) + moves`, and the median error."""
    seconds = rows["latency"].to_numpy() / 1e3

    def misses(logs: Vector) -> Vector:
        delay_s, read, products, moves = np.exp(logs)
        return np.log((delay_s + np.hypot(read * read_s, products * products_s) + moves * moves_s) / seconds)

    best = least_squares(misses, np.log([5e-6, 1.3, 2, 4]), loss="soft_l1", f_scale=0.2)
    return np.exp(best.x[1:]), float(np.median(abs(best.fun)))


def dense(tables: Tables) -> Found:
    gpu = tables.gpu
    sizes = column("n").is_between(2048, 32768) & column("k").is_between(2048, 16384)
    for (name,), rows in tables.groups(
        "gemm", "gemm_dtype", where=sizes & column("gemm_dtype").is_in(_DTYPES)
    ):
        dtype, (m, n, k) = _DTYPES[name], _columns(rows, "m", "n", "k")
        read_s = n * k * BYTES_PER_PARAMETER[dtype] / gpu.memory_bandwidth
        products_s = 2 * m * n * k / gpu.flops_per_s(dtype)
        (read, products, _), error = _overlapped(rows, read_s, products_s, 0 * m)
        yield Estimate("dense_read", 1 / read, error)
        yield Estimate(dense_coefficient(gpu, dtype), 1 / products, error)


def experts(tables: Tables) -> Found:
    """On steps of one token, or of so many that they touch every expert, whatever the routing."""
    gpu, visits = tables.gpu, column("num_tokens") * column("topk")
    chosen = (column("num_tokens") == 1) | (visits >= 16 * column("num_experts"))
    chosen &= (column("moe_ep_size") == 1) & (column("moe_tp_size") <= 8) & (column("num_experts") >= 128)
    dtypes = _EXPERT_DTYPES | (_WIDENED_MXFP4 if arithmetic_format(gpu, "mxfp4") == "bf16" else {})
    chosen &= column("moe_dtype").is_in(dtypes) & (column("distribution") != "balanced")
    for (name,), rows in tables.groups("moe", "moe_dtype", where=chosen):
        dtype = dtypes[name]
        tokens, hidden, width, top, count, tp = _columns(
            rows, "num_tokens", "hidden_size", "inter_size", "topk", "num_experts", "moe_tp_size"
        )
        parameters = 3 * hidden * width / tp
        (read, products, passes), error = _overlapped(
            rows,
            np.minimum(tokens * top, count) * parameters * BYTES_PER_PARAMETER[dtype] / gpu.memory_bandwidth,
            2 * tokens * top * parameters / gpu.flops_per_s(dtype),
            tokens * top * hidden * ACTIVATION_BYTES / gpu.memory_bandwidth,
        )
        yield Estimate("expert_read", 1 / read, error, dtype)
        yield Estimate(f"experts_{arithmetic_format(gpu, dtype)}", 1 / products, error, dtype)
        yield Estimate("expert_passes", passes, error, dtype)


def _attention(
    kernel: str, phase: str, rows: pl.DataFrame, roofline: AttentionRoofline, shapes: list[Attention]
) -> Found:
    batch, new, cached = _columns(rows, "batch_size", "isl", "step")
    if phase == "prefill":
        work_s = batch * new * new / 2 * [roofline.prefill_token(each).context_s for each in shapes]
    else:
        work_s = batch * cached * [roofline.decode(each, 1).context_s for each in shapes]
    (_, _, multiple), error = _added(rows, batch * new * [each.heads * 1e-9 for each in shapes], work_s)
    yield Estimate(f"{kernel}_{phase}", 1 / multiple, error)


def dense_attention(tables: Tables) -> Found:
    usual = column("num_heads").is_between(8, 128) & (column("isl") + column("step") >= 1024)
    gqa = usual & column("head_dim").is_in((64, 128, 256)) & (column("num_key_value_heads") <= 8)
    for phase, name in (("prefill", "context"), ("decode", "generation")):
        for (dtype,), rows in tables.groups(f"{name}_attention", "kv_cache_dtype", where=gqa):
            rows = rows.filter(column("window_size") == 0) if "window_size" in rows.columns else rows
            shapes = rows.select("num_heads", "head_dim", "num_key_value_heads").rows()
            layers = [Attention(1, heads, width, kv_heads=kv or heads) for heads, width, kv in shapes]
            yield from _attention("gqa", phase, rows, tables.roofline(dtype), layers)
        for table in (f"{name}_mla", f"mla_{name}_module"):
            for (dtype,), rows in tables.groups(table, "kv_cache_dtype", where=usual):
                layers = [Attention(1, heads, 192, 128, latent_dim=576) for heads in rows["num_heads"]]
                yield from _attention("mla", phase, rows, tables.roofline(dtype), layers)


def sparse_attention(tables: Tables) -> Found:
    """A module's projections take a multiple of its tokens, which the fit tells from the gathers and the indexer."""
    roofline = tables.roofline("fp8")
    for module, label, model, index in _SPARSE_MODULES:
        chosen = column("model").str.contains(label) & column("kv_cache_dtype").str.starts_with("fp8")
        chosen &= column("num_heads").is_between(16, 64) & ~column("op_name").str.contains("skip")
        for phase, name in (("prefill", "context"), ("decode", "generation")):
            for (heads, _), rows in tables.groups(
                f"{module}_{name}_module", "num_heads", "gemm_type", where=chosen
            ):
                shape = vars(MODELS.get(model).attention[index])
                layers = Attention(**shape | {"layers": 1, "indexers": 1, "heads": heads, "window_tokens": 0})
                time = roofline.prefill_token(layers) if phase == "prefill" else roofline.decode(layers, 1)
                batch, new, cached = _columns(rows, "batch_size", "isl", "step")
                reach = layers.top_k * layers.compression
                ends = np.array([cached, cached + new])
                before, after = np.where(ends < reach, ends * ends / reach / 2, ends - reach / 2)
                (_, _, gathers, scores), error = _added(
                    rows,
                    batch * new * 1e-9,
                    batch * (after - before) * time.fixed_s,
                    batch * new * (cached + new / 2) * time.context_s,
                )
                yield Estimate(
                    f"sparse_{phase}", 1 / gathers, error, attention=attention_of(MODELS.get(model))
                )
                if cached.max() >= _LONG_TOKENS:
                    yield Estimate(
                        f"indexer_{phase}", 1 / scores, error, attention=attention_of(MODELS.get(model))
                    )


def recurrent(tables: Tables) -> Found:
    roofline = tables.roofline()
    chosen = column("kernel_source").str.contains("chunk|flashkda|packed_decode") & (
        column("head_v_dim") == 128
    )
    for table in ("gdn", "kda"):
        for (phase, _), rows in tables.groups(table, "phase", "kernel_source", where=chosen):
            head, (tokens, heads) = Recurrent(1, 1, 128, 128), _columns(rows, "num_tokens", "num_v_heads")
            each_s = (
                roofline.recurrent_token_s(head) if phase == "context" else 2 * roofline.state_copy_s(head)
            )
            (_, multiple), error = _added(rows, tokens * heads * each_s)
            yield Estimate(f"recurrent_{'prefill' if phase == 'context' else 'decode'}", 1 / multiple, error)


def all_reduce(tables: Tables) -> Found:
    chosen = ~column("kernel_source").str.contains("eager") & column("num_gpus").is_between(2, 8)
    for (gpus,), rows in tables.groups("custom_allreduce", "num_gpus", where=chosen):
        ring_bytes = 2 * (gpus - 1) / gpus * ACTIVATION_BYTES * _columns(rows, "message_size")[0]
        (delay_us, multiple), error = _added(rows, ring_bytes / tables.gpu.scale_up_bandwidth)
        yield Estimate("all_reduce_us", delay_us / (1 + ALL_REDUCE_GROWTH * np.log2(gpus / 2)), error)
        yield Estimate("all_reduce_link", 1 / multiple, error)


def fit_kernels(folder: Path) -> pl.DataFrame:
    """One row for each GPU, engine and coefficient: the median over its tables, formats and shapes."""
    found = [
        (gpu, engine, *each)
        for name, gpu in FOLDERS.items()
        for engine in ENGINES
        for operation in (dense, experts, dense_attention, sparse_attention, recurrent, all_reduce)
        for each in operation(Tables(folder / name, engine, GPUS.get(gpu)))
    ]
    table = pl.DataFrame(found, ("gpu", "engine", *Estimate._fields), orient="row", infer_schema_length=None)
    # A term that its table cannot tell from the others comes out at next to no time.
    is_share = column("coefficient").is_in([name for name, each in COEFFICIENTS.items() if each.is_share])
    table = table.filter(pl.when(is_share).then(column("value") < 1.5).otherwise(column("value") > 0.1))
    table = table.filter(column("error") < _MOST_ERROR)
    labels = ("coefficient", "gpu", "engine", "precision", "attention")
    return table.group_by(labels).agg(column("value", "error").median().round_sig_figs(3)).sort(labels)
