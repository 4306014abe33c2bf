"""Finds the model, its precision, the GPU and the engine's version from the names that a launch uses."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.lookup import GPUS, MODELS
from kvsim.catalog.model import Model
from kvsim.engines.arguments import (
    Options,
    Translation,
    as_list,
    parse_count,
    parse_word,
)
from kvsim.importers.launch import Launch
from kvsim.util.errors import InputError
from kvsim.util.fields import located

_PRECISIONS = {name: name for name in ("nvfp4", "mxfp4", "fp4", "fp8", "bf16", "int4", "int8")}
_PRECISIONS |= dict.fromkeys(("mxfp8", "fp8dq", "fp8wo"), "fp8") | {"nvfp4a16": "nvfp4", "fp16": "bf16"}
_PRECISIONS |= dict.fromkeys(("w8a8", "w8a16", "8bit", "int8wo", "int8dq", "smoothquant"), "int8")
_PRECISIONS |= dict.fromkeys(("w4a16", "w4a8", "w4afp8", "4bit", "nf4", "int4wo"), "int4")
# Methods that can give several widths, and their usual one.
_METHODS = dict.fromkeys(("awq", "gptq", "bitsandbytes", "bnb", "wna16", "autoround"), "int4") | {
    "modelopt": "fp8"
}
_UNSIZED = re.compile(
    r"(?<![a-z0-9])(gguf|exl\d|hqq|aqlm|mlx|i?q\d_[\dk]|[2356]-?bit|int[2356]|w[2356]a\d+)(?![a-z0-9])"
)
# Overrides of a config that leave its shape alone.
_CONTEXT_OVERRIDES = re.compile(r"rope|max_position_embeddings|^architectures$")
# The last part of a checkpoint's name, where it does not change the architecture.
_EDITION = re.compile(
    rf"[-_.]({'|'.join(_PRECISIONS | _METHODS)}|quantized|static|block|kv"
    r"|\d{4}|v\d|a\d+b|code|chat|instruct|thinking|preview|exp|terminus|dynamic)$"
)
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+")
_SIZE = re.compile(r"[-_](\d{1,5})b$")
_ANY_SIZE = re.compile(r"(?:^|[-_])(\d{1,5}(?:\.\d)?)b(?![a-z\d])")
_VARIANT = re.compile(r"pcie|nvl(?!72)|(?<!hbm)3e|(?<!\d)(40|94|144)gb", re.IGNORECASE)
_RELEASE = re.compile(r"(?:^v?|:v|/release:)(\d{1,4}\.\d{1,4}\.\d{1,4})")
_DATE = re.compile(r"(?<![\da-f])d?(20\d\d[01]\d[0-3]\d)(?![a-f])|dev(20\d{6})")


def translate_model(launch: Launch, given: object, out: Translation) -> Model:
    """`given` is the user's own choice."""
    loaded, served, quantization, is_fp32 = None, [], None, False
    for flags in (server.flags for server in launch.servers.values()):
        loaded = flags.take("model-path model") or loaded
        served += flags.take("served-model-name", lambda names: [*map(parse_word, as_list(names))], [])
        methods = (flags.take(name) for name in ("quantization", "torchao-config", "modelopt-quant"))
        loader = flags.peek("load-format")
        quantization = next(
            filter(None, methods), loader if loader in ("bitsandbytes", "gguf") else quantization
        )
        is_fp32 |= flags.take("dtype", default="auto").lower() in ("float", "float32")
    names = [name for name in (loaded, *launch.models, *served) if name]
    if given is not None:
        names.insert(0, str(given))
        with located("--model"):
            is_name = isinstance(given, str) and not os.path.exists(given)
            model = MODELS.find((is_name and _catalog_name(str(given))) or given, Path())
    else:
        # A server can answer to any name, so that does not stand in for a repository that is named.
        model = _find_model(
            names[: len(names) - len(served)] if _REPOSITORY.fullmatch(loaded or "") else names
        )
    out.settings["model"] = model
    precision = _precision(model, quantization, names, served)
    if is_fp32:
        if (precision or next(iter(model.precisions))) != "bf16":
            raise InputError("dtype: float32 beside quantised weights is not modelled; remove it")
        precision = "fp32"
    if precision not in (None, *model.precisions) and not model.experts and any(map(_has_fp8_kv, names)):
        for role in launch.servers:
            out.guess(
                f"{role}.kv_dtype", "fp8", "such checkpoints ask for FP8 KV; their config would settle it"
            )
    for server in launch.servers.values():
        _read_overrides(server.flags, out)
    label = launch.labels.precision
    if not precision and label and label[-1:] != next(iter(model.precisions))[-1:]:
        if any(map(_REPOSITORY.fullmatch, names)):
            out.warn(f"the label says {label}, but the checkpoint is {model.name}'s own, which is used")
        else:
            precision = _precision_in(label)
    out.put("precision", precision)
    return model


def _precision(model: Model, method: str | None, names: list[str], served: list[str]) -> str | None:
    """From the checkpoint's own config, else a format in the flag or in a name, else a method's usual one."""
    own = next(iter(model.precisions))
    if not model.sources and own != "bf16":
        return own
    checkpoint = [name for name in names if name not in served] or names
    for text in (method or "", *checkpoint):
        if unsized := _UNSIZED.search(text.lower().rpartition("/")[2]):
            raise InputError(f"weights in {unsized[1]} are not modelled; kvsim has 16, 8 and 4 bits")
    for marks in (_PRECISIONS, _METHODS):
        if found := next(filter(None, (_precision_in(text, marks) for text in (method or "", *names))), None):
            return found
    if method and method.lower() != "none" and own == "bf16":
        raise InputError(
            f"quantization: {method} does not say how wide the weights are; give its config.json to --model"
        )
    return None


def _has_fp8_kv(name: str) -> bool:
    """NVIDIA's quantised checkpoints do, and those that say so."""
    return bool(re.search(r"(^|/|--)nvidia(/|--).*fp[48]|fp8-?kv\b", name.lower()))


def _read_overrides(flags: Options, out: Translation) -> None:
    for name in ("hf-overrides", "json-model-override-args"):
        outer = flags.table(name)
        for table in (outer.table("text_config"), outer):
            out.put("max_context_tokens", table.take("max_position_embeddings", parse_count))
        for place, key in outer.unused():
            if not _CONTEXT_OVERRIDES.search(key):
                raise InputError(
                    f"{place}.{key}: a change to the model's config is not modelled;"
                    " give --model a config.json that has it"
                )


def _find_model(names: list[str]) -> Model:
    for name in names:
        if found := _catalog_name(name):
            return MODELS.get(found)
        if os.path.isfile(os.path.join(name, "config.json")):
            return MODELS.find(os.path.join(name, "config.json"), Path())
    if repository := next(filter(_REPOSITORY.fullmatch, names), None):
        try:
            return MODELS.find(repository, Path())
        except InputError as error:
            raise InputError(f"{error}. To name the model yourself, give --model") from None
    lack = f"the model {max(names, key=len)} is not in the catalog" if names else "no model is named"
    raise InputError(f"{lack}; give --model with a name from `kvsim list`, or a config.json")


def _catalog_name(checkpoint: str) -> str | None:
    """From a repository such as `nvidia/GLM-5.2-NVFP4`, or a path that has it.

    A family's folder does not stand for a checkpoint of another size inside it.
    """
    inner_billions = 0.0
    for part in reversed(re.split(r"[/:]|--", checkpoint.lower()[-500:])):
        for name, billions in _shortenings(part):
            found, sizes = MODELS.match(f"hub/{name}"), filter(None, (billions, inner_billions))
            if found and all(abs(MODELS.get(found).parameters / 1e9 / each - 1) < 0.1 for each in sizes):
                return found
        if not inner_billions and (size := _ANY_SIZE.search(part)):
            inner_billions = float(size[1])
    return None


def _shortenings(name: str) -> Iterator[tuple[str, int]]:
    """Each with the size that was cut off, if any."""
    yield name, 0
    while edition := _EDITION.search(name):
        yield (name := name[: edition.start()]), 0
    if size := _SIZE.search(name):
        yield name[: size.start()], int(size[1])


def _precision_in(name: str, marks: Mapping[str, str] = _PRECISIONS) -> str | None:
    """A KV format in a name, as in AWQ-kv-fp8, is not the weights'."""
    words = re.split(r"[\W_]", re.sub(r"kv[-_]?(cache[-_]?)?(fp8|int8)", "", name.lower()))
    found = [marks[word] for word in words if word in marks]
    return "fp8" if found[:2] == ["int8", "fp8"] else next(iter(found), None)  # w8a8_fp8


def translate_gpu(launch: Launch, given: object, out: Translation) -> Gpu:
    if given is None:
        name = launch.gpu or ""
        # A cluster's name may be added to its GPU's, but some additions make it another GPU.
        words = [] if _VARIANT.search(name) else re.split(r"[\W_]", name)
        given = next(filter(None, map(GPUS.match, (name, *words))), None)
        if given is None:
            lack = f"the GPU {name} is not in the catalog" if name else "no GPU is named"
            raise InputError(f"{lack}; give --gpu with one of {', '.join(GPUS.names)}, or a file")
    with located("--gpu"):
        gpu = out.settings["gpu"] = GPUS.find(given, Path())
    return gpu


def translate_version(launch: Launch, model: Model, out: Translation) -> None:
    """A release, else a build's date. What the flags have already shown of the version comes last."""
    builds, engine = [build for build in launch.builds if build], launch.profile
    older, newer = engine.oldest, engine.newest
    releases = [
        (match[1], build)
        for build in builds
        if (match := _RELEASE.search(build)) and not match[1].startswith("0.1.")
    ]
    dates = [(day, build) for build in builds if (day := build_date(build))]
    needs_dcp_unit = any(
        f"{role}.match_unit" in out.settings and out.settings.get(f"{role}.dcp", 1) > 1
        for role in launch.servers
    )
    dated = engine.release_at(dates[0][0], model.family) if dates else None
    if releases:
        out.put("engine_version", releases[0][0])
    elif needs_dcp_unit and not (dated and engine.switches_at(dated).get("dcp_sub_block_hits")):
        out.guess("engine_version", newer, f"{older} has no use for a match unit under DCP")
    elif dated:
        out.guess("engine_version", dated, f"from the date of {dates[0][1]}")
        has_trait = engine.switches_at(dated).get("host_continues_attention_hit")
        if has_trait and model.recurrent and "host.backend" in out.settings:
            reason = "measured builds of that time lack this trait of the release"
            out.guess("switches.host_continues_attention_hit", False, reason)
    elif "engine_version" not in out.settings:
        out.guess(
            "engine_version",
            newer,
            f"no release of {engine.title} is named; rules are known from {older} on",
        )


def build_date(build: str) -> date | None:
    """The day in an image's tag or a version: 20260811, d20260811, dev20260811, or with a time after it."""
    for match in _DATE.finditer(build):
        with suppress(ValueError):
            return date.fromisoformat(match[1] or match[2])
    return None
