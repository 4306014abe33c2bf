"""A checkpoint's weight formats, from the quantisation block of its config or its hf_quant_config.json."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvsim.catalog.hugging_face.config import Config
from kvsim.catalog.model import USUAL_INT4_GROUP, Model, Precision, WeightDtype
from kvsim.util.errors import InputError
from kvsim.util.fields import located, parse_table
from kvsim.util.units import parse_whole

_EXCLUSIONS = (
    "ignore",
    "ignored_layers",
    "exclude",
    "exclude_modules",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
)
_NOT_OF_WEIGHTS = re.compile(r"kv_cache|activation|input_tensors|output_tensors|producer|version|targets")
# In order: a checkpoint of mixed formats is named after its smallest.
_MARKS: dict[str, WeightDtype] = {
    r'nvfp4|"num_bits": 4, [^{}]*"type": "float"': "nvfp4",
    r'load_in_8bit": true': "int8",
    r'load_in_4bit": true': "int4",
    r"fp4": "mxfp4",
    r'bits?": 4|int4|w4a': "int4",
    r'fp8|"num_bits": 8, [^{}]*"type": "float"': "fp8",
    r'bits?": 8|int8"|int8_|w8a': "int8",
}
_WHOLE = r"(\.?\*|\\?\.\.?\*|\$)?$"  # the end of a pattern that names a module with all that is in it
_MIXER = r"(self_attn|linear_attn|\.attn)"
_MODULES = {
    "inputs": re.compile(rf"{_MIXER}({_WHOLE}|\\?\.(q|q_b|qkv|in)_proj(_qkvz?)?\b)"),
    "outputs": re.compile(rf"{_MIXER}({_WHOLE}|\\?\.(o|out)_proj)"),
    "feed_forward": re.compile(rf"(shared_experts?|mlp)({_WHOLE}|\\?\.(\(?gate\|)?up)"),
}
_OTHER_MODELS = re.compile(r"vis(ion|ual)|audio|mtp|projector")
_LAYER = re.compile(r"layers\.(\d{1,9})")


@dataclass(frozen=True)
class DenseParts:
    """The parameters that quantisers commonly treat apart."""

    inputs: int  # the projections into attention or recurrence
    outputs: int  # those out of it
    feed_forward: int  # dense layers and shared experts


def read_precision(config: Config, model: Model, parts: DenseParts) -> Precision:
    scheme = config.part("quantization_config").values or config.part("compression_config").values
    if not scheme:
        return Precision("bf16", "bf16")
    with located("quantization_config"):
        scheme = {**scheme, **parse_table(scheme.get("quantization") or {})}
        kv_dtype = _kv_dtype(scheme)
        if "fp4" in (scheme.get("expert_dtype"), config.get("expert_dtype")):
            is_nvfp4 = _format(scheme.get("quantized_layers")) == "nvfp4"
            return Precision("nvfp4" if is_nvfp4 else "mxfp4", "fp8", kv_dtype=kv_dtype)
        if dtype := _format(scheme):
            return replace(_sized(scheme, dtype, model, parts), kv_dtype=kv_dtype)
        if kv_dtype and not scheme.get("quant_algo") and not scheme.get("config_groups"):
            return Precision("bf16", "bf16", kv_dtype=kv_dtype)
        raise InputError("the weight format is not FP8, INT8, NVFP4, MXFP4 or INT4")


def _kv_dtype(scheme: Mapping[str, Any]) -> Any:
    """What the engines keep KV in, unless a flag says otherwise."""
    kv_scheme = scheme.get("kv_cache_scheme") or scheme.get("kv_cache_quant_algo")
    if kv_scheme and _format(kv_scheme) != "fp8":
        raise InputError("a KV cache in another format than FP8 is not modelled")
    return "fp8" if kv_scheme else None


def _of_weights(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {
        str(key): _of_weights(item)
        for key, item in value.items()
        if key not in _EXCLUSIONS and not _NOT_OF_WEIGHTS.search(str(key))
    }


def _as_text(scheme: object) -> str:
    return json.dumps(_of_weights(scheme), sort_keys=True, default=str).lower()


def _format(scheme: object) -> WeightDtype | None:
    """Quantisers disagree on keys, but all name the format somewhere."""
    text = _as_text(scheme)
    dtype = next((dtype for mark, dtype in _MARKS.items() if re.search(mark, text)), None)
    return "mxfp4" if dtype == "nvfp4" and "nvfp4" not in text and '"group_size": 32' in text else dtype


def _sized(scheme: Mapping[str, Any], dtype: WeightDtype, model: Model, parts: DenseParts) -> Precision:
    sizes: dict[WeightDtype, float] = {"bf16": 0.0}
    for part, module in _MODULES.items():
        for each, share in _part_formats(scheme, dtype, module, model).items():
            sizes[each] = sizes.get(each, 0) + share * getattr(parts, part)
    precision = Precision(dtype, max(sizes, key=sizes.__getitem__))
    if dtype == "int4":
        group = re.search(r'group_size": (-1|[1-9]\d{0,5})\b', _as_text(scheme))
        values = int(group[1]) if group else USUAL_INT4_GROUP
        precision = replace(
            precision, int4_group=values if values > 0 else model.hidden_size
        )  # -1: a whole row
    sizes["bf16"] += model.parameters - model.expert_parameters - sum(sizes.values())
    sizes[dtype] = sizes.get(dtype, 0) + model.expert_parameters
    total = round(sum(precision.parameter_bytes(each) * count for each, count in sizes.items()))
    return replace(precision, checkpoint=total)


def _part_formats(
    scheme: Mapping[str, Any], dtype: WeightDtype, module: re.Pattern[str], model: Model
) -> dict[WeightDtype, float]:
    """The share of a part's layers in each format."""
    if listed := parse_table(scheme.get("quantized_layers") or {}):
        found = Counter(_format(how) or "bf16" for name, how in listed.items() if _names(name, module))
        return {each: count / found.total() for each, count in found.items()} or {"bf16": 1.0}
    lists = [scheme[key] for key in _EXCLUSIONS if isinstance(scheme.get(key), list)]
    if model.experts and dtype in ("nvfp4", "mxfp4") and not lists:
        return {"bf16": 1.0}  # as such checkpoints are commonly made
    layers = [_LAYER.search(str(name)) for names in lists for name in names if _names(name, module)]
    numbers = {parse_whole(layer[1]) for layer in layers if layer}
    kept = sum(number < model.layers for number in numbers) / model.layers if all(layers) else 1.0
    return {"bf16": kept, dtype: 1 - kept}


def _names(pattern: object, module: re.Pattern[str]) -> bool:
    return bool(module.search(str(pattern))) and not _OTHER_MODELS.search(str(pattern))
