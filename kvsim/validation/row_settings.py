"""Translates the settings of a measured row into a scenario's."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from kvsim.config.scenario import Scenario
from kvsim.engines import ENGINES
from kvsim.importers.checkpoint import build_date
from kvsim.scenario.keys import plain_setting
from kvsim.tiers import BACKENDS
from kvsim.util.errors import InputError
from kvsim.util.units import GIB, format_bytes, parse_number
from kvsim.validation.points.base import Setup
from kvsim.validation.row_keys import (
    COLUMNS,
    IRRELEVANT,
    LAYOUT_COLUMNS,
    OTHER,
    TRANSLATED,
    Rule,
    is_scenario_key,
)
from kvsim.workload.agentx import STAND_INS

_ROUTER_DEFAULTS = {"dynamo": "kv-cost", "sglang-router": "cache-aware", "vllm-router": "consistent-hash"}
_SMALLEST_PAGE = 64
_USUAL_DRAM_SHARE = 0.75
# Dynamo scales the workers' costs to a range of 1 and draws by softmax, so from here the odds are even within 10%.
_RANDOM_TEMPERATURE = 10


@dataclass
class RowSettings:
    values: dict[str, Any] = field(default_factory=dict)  # by scenario key
    cells: dict[str, str] = field(default_factory=dict)  # what in the row each came from
    assumed: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)

    def put(self, key: str, value: Any, cell: str) -> None:
        try:
            plain_setting(key, value)
        except InputError as error:
            self.ignored.append(f"{cell} ({error})")
        else:
            self.values[key], self.cells[key] = value, cell

    def assume(self, key: str, value: Any, reason: str) -> None:
        self._forget(key)
        self.put(key, value, f"{key}={value}")
        self.assumed.append(f"{key}={str(value).lower()} ({reason})")

    def drop(self, key: str, reason: str) -> None:
        del self.values[key]
        self._forget(key)
        self.ignored.append(f"{self.cells.pop(key)} ({reason})")

    def _forget(self, key: str) -> None:
        self.assumed = [note for note in self.assumed if not note.startswith(f"{key}=")]


def layout_settings(setup: Setup, is_disaggregated: bool) -> dict[str, Any]:
    """What a row cannot be predicted without. `is_disaggregated` is for a row that does not say."""
    columns = setup.columns
    if "decode_workers" in columns or "decode_tp" in columns or "decode_dp" in columns:
        is_disaggregated = columns.get("decode_workers", 1) > 0
    role = "prefill" if is_disaggregated else "serving"
    settings = {key: columns[key] for key in ("model", "gpu", "engine") if key in columns}
    if "engine" in settings:
        settings["engine"] = settings["engine"].removeprefix("dynamo-")
    for column, rule in LAYOUT_COLUMNS.items():
        if column in columns and (is_disaggregated or not column.startswith("decode_")):
            settings[rule.key.replace("ROLE", role)] = columns[column]
    if "gpus" in columns and not is_disaggregated and "tp" not in columns and "model" in columns:
        settings["serving.tp"] = columns["gpus"] // math.prod(
            columns.get(key, 1) for key in ("workers", "dp", "pp")
        )
    return settings


def row_settings(setup: Setup, layout: Scenario) -> RowSettings:
    """All but `layout_settings`. `layout` is the scenario that those give."""
    row = RowSettings()
    role = next(iter(layout.roles))

    def apply(name: str, value: Any, rule: Rule) -> None:
        cell = f"{name}={value}"
        if name.startswith(("decode_", "decode.")) and not layout.decode:
            row.ignored.append(f"{cell} (there is no decode role)")
            return
        if name == "ep" and str(value) == "1" and not layout.model.experts:
            return
        if name == "duration_s" and "prompts" in setup.columns and setup.is_fixed_length:
            return  # the prompts are those that it sent in that time
        if name.endswith("_per_rank"):
            value = max(int(value), 1)
        section, _, key = rule.key.partition(".")
        section = "ROLE" if section in ("serving", "prefill") else section
        for each in {"ROLE": [role], "ROLES": list(layout.roles)}.get(section, [section]):
            row.put(f"{each}.{key}" if key else each, rule.values.get(str(value).lower(), value), cell)

    own_keys = {key: Rule(key) for key in setup.other if is_scenario_key(key)}
    for rules, values in ((COLUMNS, setup.columns), (OTHER | own_keys, setup.other)):
        for name in filter(values.__contains__, rules):
            apply(name, values[name], rules[name])
    if "precision" in setup.columns:
        row.put("precision", setup.columns["precision"], f"precision={setup.columns['precision']}")
    row.ignored += [f"{key}={value}" for key, value in setup.other.items() if not is_known(key, value)]
    for translate in (_corpus, _version, _pool, _backend, _host, _router, _front_end, _step, _implied):
        translate(row, setup, layout)
    return row


def is_known(key: str, value: str) -> bool:
    """Whether an `other_settings` entry is modelled, or declared to change nothing."""
    if key in IRRELEVANT:
        harmless = IRRELEVANT[key][1]
        return not harmless or value.lower() in harmless
    return key in OTHER or key in TRANSLATED or is_scenario_key(key) or key.startswith("labelled_")


def _corpus(row: RowSettings, setup: Setup, layout: Scenario) -> None:
    """A table names only built-in workloads, so that reading one opens no other file."""
    corpus = setup.columns.get("corpus")
    if corpus in STAND_INS:
        row.put("workload.trace", corpus, f"corpus={corpus}")
    elif corpus and not setup.is_fixed_length:
        row.ignored.append(f"corpus={corpus} (not built in; give it with --trace)")


def _version(row: RowSettings, setup: Setup, layout: Scenario) -> None:
    """The release if the row names one. A dated build, or else the run's date, gives the nearest release."""
    columns = setup.columns
    column = "version" if "version" in columns else "image"
    name = columns.get(column, "")
    built, release = build_date(name), re.search(r"(?:^v?|:v|/release:)(\d+\.\d+(?:\.\d+)?)", name)
    if release and not built:
        row.put("engine_version", release[1], f"{column}={name}")
    elif "engine_version" in layout.settings and not built:
        return
    elif day := built or setup.run_date:
        nearest = ENGINES[layout.engine].release_at(day, layout.model.family)
        row.assume("engine_version", nearest, f"{'built' if built else 'run'} on {day}")
    elif "date" in columns:
        row.ignored.append(f"date={columns['date']} (write it as 2026-11-21)")


def release_switch(row: RowSettings, layout: Scenario, name: str) -> bool | None:
    """Its value in the row's release. None if the row has no release, or its engine no such switch."""
    version = row.values.get("engine_version")
    return None if version is None else ENGINES[layout.engine].switches_at(version).get(name)


def _pool(row: RowSettings, setup: Setup, layout: Scenario) -> None:
    """The most direct figure wins: bytes that were set, bytes that were logged, then logged tokens."""
    key, logged = f"{next(iter(layout.roles))}.kv_pool", setup.columns.get("reported_pool_tokens")
    for name, values in (("kv_cache_memory_gib", setup.other), ("pool_gib_per_rank", setup.columns)):
        if name in values and key not in row.values:
            try:
                row.put(key, f"{round(parse_number(values[name]) * GIB)} B", f"{name}={values[name]}")
            except InputError as error:
                row.ignored.append(f"{name}={values[name]} ({error})")
    if (tokens := setup.other.get("prefill_pool_tokens")) and key not in row.values:
        row.put(key, f"{tokens} logged tokens", f"prefill_pool_tokens={tokens}")
    if (tokens := setup.other.get("decode_pool_tokens")) and layout.decode:
        row.put("decode.kv_pool", f"{tokens} logged tokens", f"decode_pool_tokens={tokens}")
    if (blocks := setup.other.get("num_gpu_blocks")) and key not in row.values:
        row.put(key, f"{blocks} blocks", f"num_gpu_blocks={blocks}")
    if not logged or key in row.values:
        return
    cell, parallelism = f"reported_pool_tokens={logged}", layout.serving.parallelism
    if layout.decode and "pool_per_rank" not in setup.flags:
        row.ignored.append(f"{cell} (it sums both roles)")
        return
    if "pool_per_rank" in setup.flags:
        terms = 1
    elif not ENGINES[layout.engine].logs_pool_on_each_gpu:
        terms = parallelism.ranks
    else:
        gpus = parallelism.gpus
        is_summed = "pool_summed_over_gpus" in setup.flags or logged % (gpus * _SMALLEST_PAGE) == 0
        terms = gpus if is_summed else 1
        if gpus > 1 and "pool_summed_over_gpus" not in setup.flags:
            row.assumed.append(f"{cell} is {'summed over the GPUs' if is_summed else 'for one rank'}")
    row.put(key, f"{logged // terms} logged tokens", cell)


def _backend(row: RowSettings, setup: Setup, layout: Scenario) -> None:
    """Tables call an engine's own tier by many names, such as `native`. Most engines have several."""
    label, engine = setup.columns.get("host_backend", "none"), ENGINES[layout.engine]
    if label == "none" or len(engine.backends) != 1:
        return
    if plain_setting("host.backend", row.values.get("host.backend", "none")) not in engine.backends:
        row.ignored = [note for note in row.ignored if not note.startswith("host_backend=")]
        row.assume("host.backend", engine.backends[0], f"for {label}, as the only tier of {engine.title}")


def _host(row: RowSettings, setup: Setup, layout: Scenario) -> None:
    """What each rank allocated wins over a total, which is sometimes only a budget."""
    backend = BACKENDS.get(plain_setting("host.backend", row.values.get("host.backend", "none")))
    sizes = {
        "host_gb_per_rank": "host.size_per_rank",
        "host_ratio": "host.ratio",
        "host_gb_total": "host.size",
    }
    if column := next((column for column in sizes if column in setup.columns), None):
        size = setup.columns[column]
        row.put(sizes[column], size if column == "host_ratio" else round(size * 1e9), f"{column}={size}")
    elif backend and not backend.default_ratio and not layout.host.has_tier:
        gpu = layout.gpu
        if gpu.node_dram:
            size = format_bytes(_USUAL_DRAM_SHARE * gpu.node_dram / gpu.gpus_per_node)
            row.assume("host.size_per_rank", size, "most of a GPU's share of the node's DRAM")
    prefill_gpus = layout.serving.parallelism.gpus
    if layout.decode and (flag := "decoder_has_equal_tier_not_in_host_gb_total") in setup.flags:
        row.ignored.append(f"{flag} (a decoder's own tier is not modelled; it saves transfers, not prefill)")
    elif layout.decode and backend and backend.is_embedded:
        per_rank, total = setup.columns.get("host_gb_per_rank"), setup.columns.get("host_gb_total")
        if not (per_rank and total and round(total / per_rank) == prefill_gpus):
            row.assume("host.roles", "prefill,decode", "every rank of an embedded store lends DRAM")


def _router(row: RowSettings, setup: Setup, layout: Scenario) -> None:
    name = setup.columns.get("router", "none")
    product, _, policy = name.rpartition(":")
    if name in _ROUTER_DEFAULTS:
        row.assume("router.policy", _ROUTER_DEFAULTS[name], f"the usual policy of {name}")
    elif name != "none":
        row.put(
            "router.policy", product if product == "vllm-internal" else policy or product, f"router={name}"
        )
    if product == "llm-d" and "router.affinity" in row.values:
        row.put("router.affinity_from", "send", f"router={name}")
    if temperature := setup.other.get("router_temperature"):
        cell = f"router_temperature={temperature}"
        try:
            if parse_number(temperature) >= _RANDOM_TEMPERATURE:
                row.put("router.policy", "random", cell)
            elif parse_number(temperature):
                row.ignored.append(f"{cell} (the cheapest worker is always taken)")
        except InputError as error:
            row.ignored.append(f"{cell} ({error})")


def _front_end(row: RowSettings, setup: Setup, layout: Scenario) -> None:
    is_dynamo = any(setup.columns.get(name, "").startswith("dynamo") for name in ("router", "engine"))
    if is_dynamo and "timing.front_end" not in layout.settings | row.values:
        row.assume("timing.front_end", "rust", "Dynamo's own")


def _step(row: RowSettings, setup: Setup, layout: Scenario) -> None:
    """The run did take place, so an engine that does not chunk prompts had steps that hold one beside the decodes."""
    key, longest = f"{next(iter(layout.roles))}.chunk_tokens", ENGINES[layout.engine].longest_default_prompt
    needed = setup.columns.get("input_tokens", 0) + (layout.concurrency or 0)
    if longest and needed > longest and key not in layout.settings | row.values:
        row.assume(key, 1 << (needed - 1).bit_length(), "so that a step holds a whole prompt")


def _implied(row: RowSettings, setup: Setup, layout: Scenario) -> None:
    """Settings that have no column, and follow from those that do."""
    role, values, decode = next(iter(layout.roles)), row.values, layout.decode
    if f"{role}.delayer_low_watermark" in values and f"{role}.prefill_delayer" not in values:
        row.assume(f"{role}.prefill_delayer", True, "it has a watermark")
    if decode and f"{role}.ep" in values and decode.dp > 1:
        row.assume("decode.ep", decode.parallelism.gpus_per_stage, "the prefill role has EP")
    if not layout.model.recurrent:
        return
    has_dcp_unit = f"{role}.match_unit" in values and layout.serving.dcp > 1
    if has_dcp_unit and release_switch(row, layout, "dcp_sub_block_hits") is False:
        release = ENGINES[layout.engine].switches["dcp_sub_block_hits"].release
        row.assume("engine_version", release, "the first release with hits by match unit under DCP")
    has_host = values.get("host.backend", "none") != "none"
    if has_host and release_switch(row, layout, "host_continues_attention_hit"):
        row.assume(
            "switches.host_continues_attention_hit", False, "no measured build shows that fault of 0.27"
        )
