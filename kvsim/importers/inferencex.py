"""Reads InferenceX's master configs.

An item's recipe gives the settings. Its labels are checked against the recipe, and stand in for one that is lost.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import Model
from kvsim.config.scenario import Scenario
from kvsim.deploy.deploy import ResolvedDeployment
from kvsim.engines.arguments import Options, Translation, as_list, parse_count, parse_word
from kvsim.importers.launch import Choice, Labels, Launch, engine_named, parse_concurrencies
from kvsim.importers.recipes import read_recipe, select, stem, variants
from kvsim.importers.yaml import read_yaml
from kvsim.scenario.keys import PARSERS
from kvsim.spec import Parallelism
from kvsim.util.errors import InputError
from kvsim.util.fields import located
from kvsim.util.units import MIB, format_bytes, parse_fraction, parse_number, parse_whole

_AGENTIC = "agentic-coding"
_RECIPE_FOLDERS = ("", *(f"benchmarks/{kind}_node/srt-slurm-recipes" for kind in ("multi", "single")))
_MOST_BUDGETED_BYTES = 2_861_022 * MIB  # InferenceX counts no more of a node's DRAM
_BUDGET_TOLERANCE = 0.05


def is_master(document: Mapping[str, Any]) -> bool:
    return any(isinstance(entry, Mapping) and "scenarios" in entry for entry in document.values())


@dataclass
class Master:
    path: Path
    entries: Mapping[str, Any]
    recipes: Path | None  # a folder to look in first, or the very file
    _documents: dict[Path, Mapping[str, Any]] = field(default_factory=dict)

    def choices(self, selector: str) -> dict[str, list[Choice]]:
        """The items of each chosen entry."""
        choices = {each.selector: each for name in sorted(self.entries) for each in self._entry_choices(name)}
        if (selector in self.entries and selector not in map(stem, choices)) or not choices:
            raise InputError(
                f"{selector or 'the file'} has no {_AGENTIC} scenario, and fixed-seq-len runs are not modelled"
            )
        groups: dict[str, list[Choice]] = {}
        for chosen in select(choices, selector or "*"):
            groups.setdefault(stem(chosen), []).append(choices[chosen])
        return groups

    def _entry_choices(self, name: str) -> Iterator[Choice]:
        entry = self.entries[name]
        if not isinstance(entry, Mapping):
            return
        scenarios = Options(entry, name).table("scenarios").tables(_AGENTIC)
        items = [(scenario, item) for scenario in scenarios for item in scenario.tables("search-space")]
        for index, (scenario, item) in enumerate(items):
            yield Choice(
                f"{name}[{index}]" if items[1:] else name,
                partial(self._launches, Options(entry), scenario, item),
            )

    def _launches(self, entry: Options, scenario: Options, item: Options) -> list[Launch]:
        engine = engine_named(entry.take("framework", default="(none named)"))
        blocks = _role_blocks(item)
        extras = _additional_settings([item, *blocks.values()])
        runner = entry.take("runner", default="")
        labels = Labels(
            layout={section: _layout(block) for section, block in blocks.items()},
            precision=entry.take("precision"),
            offloading=item.take("kv-offloading", default="none"),
            backend=_name(item, "kv-offload-backend"),
            drafting=item.take("spec-decoding", default="none"),
            dram_utilization=scenario.take("dram-utilization", parse_fraction),
            node_dram_bytes=self._node_dram_bytes(runner),
        )
        concurrencies = _concurrencies(item)
        pointer, _, selector = (extras.take("CONFIG_FILE") or item.take("srt-recipe", default="")).partition(
            ":"
        )
        if path := pointer and self._find_recipe(entry.take("srt-recipe-dir", default=""), pointer):
            launches = self._from_recipe(path, selector, concurrencies, labels)
        else:
            lack = f"its recipe {pointer} was not found (give --recipes)" if pointer else "it has no recipe"
            warning = f"{lack}, so only the labels were read, and all else is the engine's default"
            router = _name(item, "router") or _name(entry, "router")
            launches = [Launch(engine, router=router, concurrencies=concurrencies, warnings=[warning])]
        for launch in launches:
            launch.models.insert(0, entry.take("model"))
            launch.builds.insert(0, entry.take("image"))
            launch.gpu = launch.gpu or runner
            launch.acceptance_length = extras.take("SYNTHETIC_ACCEPTANCE_LENGTH", parse_number)
            launch.is_inferencex = True
            launch.labels = replace(labels, budget_bytes=launch.labels.budget_bytes)
            launch.sources.append(extras)
        return launches

    def _find_recipe(self, folder: str, pointer: str) -> Path | None:
        if self.recipes and not self.recipes.is_dir():
            return self.recipes
        here = self.path.absolute().parent
        roots = [*filter(None, [self.recipes]), here, *here.parents[:2]]
        endings = (
            re.sub(r"^(\S*/srt-slurm-)?recipes/", "", pointer),
            pointer,
            f"{folder}/{pointer}" if folder else pointer,
        )
        paths = (root / inner / end for root in roots for inner in _RECIPE_FOLDERS for end in endings[::-1])
        return next((path for path in paths if os.path.isfile(path)), None)

    def _from_recipe(
        self, path: Path, selector: str, concurrencies: tuple[int, ...], labels: Labels
    ) -> list[Launch]:
        if path not in self._documents:
            self._documents[path] = read_yaml(path)
        with located(path.name):
            chosen = variants(self._documents[path], selector)
            family = {name: read_recipe(document, (name,)) for name, document in chosen.items()}
            if len(family) == 1:
                return [replace(*family.values(), concurrencies=concurrencies)]
            return [_variant_for(family, concurrency, labels) for concurrency in concurrencies]

    @cached_property
    def _runners(self) -> Options:
        path = self.path.with_name("runners.yaml")
        return Options(read_yaml(path) if path.is_file() else {}, path.name)

    def _node_dram_bytes(self, runner: str) -> int | None:
        node = self._runners.table("hardware").table(runner)
        node = node or self._runners.table("clusters").table(runner.removeprefix("cluster:"))
        return node.take("available-cpu-dram-mib", parse_whole, 0) * MIB or None


def _variant_for(family: Mapping[str, Launch], concurrency: int, labels: Labels) -> Launch:
    """An item that names no variant runs the one with its concurrency, offloading and size."""
    gpus = {role: _parallelism(each).gpus_per_worker for role, each in labels.layout.items()}
    fitting = [
        name
        for name, launch in family.items()
        if concurrency in (launch.concurrencies or launch.named_concurrencies)
        and launch.labels.offloading in (None, labels.offloading)
        and all(server.gpus in (None, gpus.get(role)) for role, server in launch.servers.items())
    ]
    if len(fitting) != 1:
        found = " and ".join(fitting) + " all fit" if fitting else "no variant fits"
        raise InputError(f"{found} concurrency {concurrency} with these labels; import the recipe itself")
    launch = family[fitting[0]]
    return replace(launch, concurrencies=(concurrency,), models=[*launch.models], builds=[*launch.builds])


def _role_blocks(item: Options) -> dict[str, Options]:
    prefill, decode = item.table("prefill"), item.table("decode")
    if decode and decode.take("num-worker", parse_whole, 1):
        return {"prefill": prefill, "decode": decode}
    return {"serving": prefill or item.table("worker") or item}


def _layout(block: Options) -> dict[str, int]:
    """`tp` counts a worker's GPUs, each of which is a rank of its own under `dp-attn`."""
    gpus, has_dp = block.take("tp", parse_count, 1), block.switch("dp-attn")
    names = {"workers": "num-worker", "ep": "ep", "pp": "pp", "dcp": "dcp-size", "prefill_cp": "pcp-size"}
    counts = {key: block.take(name, parse_count, 1) for key, name in names.items()}
    counts["tp"], counts["dp"] = (1, gpus) if has_dp else (gpus * counts["prefill_cp"], 1)
    # Experts never span workers, so "workers" that share them are the DP ranks of one.
    if has_dp and (ranks := counts["ep"] // gpus) > 1:
        counts |= {"tp": gpus, "dp": ranks, "workers": max(counts["workers"] // ranks, 1)}
    return counts


def _parallelism(layout: Mapping[str, int]) -> Parallelism:
    return Parallelism(layout["workers"], layout["dp"], layout["tp"], pp=layout["pp"])


def _additional_settings(blocks: list[Options]) -> Options:
    lines = [line for block in blocks for line in block.take("additional-settings", as_list, [])]
    with located("additional-settings"):
        return Options(dict(parse_word(line).partition("=")[::2] for line in lines), "additional-settings")


def _name(parent: Options, key: str) -> str | None:
    return parent.table(key).take("name") if isinstance(parent.peek(key), Mapping) else parent.take(key)


def _concurrencies(item: Options) -> tuple[int, ...]:
    if listed := item.take("conc-list", parse_concurrencies):
        return listed
    start, end = item.take("conc-start", parse_count), item.take("conc-end", parse_count)
    if not (start and end and start <= end):
        raise InputError("give conc-list, or conc-start and a conc-end that is no lower")
    return parse_concurrencies([min(start << step, end) for step in range((end // start).bit_length() + 1)])


def translate_labels(launch: Launch, model: Model, gpu: Gpu, out: Translation) -> None:
    """For an item with no recipe."""
    labels = launch.labels
    for role, layout in labels.layout.items():
        for name, count in layout.items():
            out.put(f"{role}.{name}", count)
        if model.encoder_parameters:
            out.guess(f"{role}.language_model_only", True, "the benchmark sends only text")
    if labels.drafting != "none":
        _guess_drafts(launch, model, out)
    if labels.offloading == "none":
        return
    backend = _backend(launch)
    if labels.offloading != "dram" or not backend:
        raise InputError(f"offloading to {labels.backend or labels.offloading} is not modelled")
    out.put("host.backend", backend)
    first = next(iter(labels.layout.values()))
    gpus = min(_parallelism(first).gpus_per_worker, gpu.gpus_per_node)
    if budget_bytes := _budget_bytes(labels, gpu, gpus):
        out.guess("host.size_per_rank", budget_bytes // gpus, "the DRAM budget; the engine may take less")


def _guess_drafts(launch: Launch, model: Model, out: Translation) -> None:
    """The launcher forces a length from a golden curve, and its place on that curve is the draft length."""
    length = launch.acceptance_length
    for name, draft in model.drafts.items():
        if length in draft.acceptance:
            out.put("speculation.method", name)
            tokens = draft.acceptance.index(length) + 1
            out.guess("speculation.draft_tokens", tokens, f"where the catalog's curve has {length:g}")
            return
    label = launch.labels.drafting
    out.warn(f"the label {label} gives no draft length; to draft, add --set speculation.draft_tokens=N")


def contradictions(launch: Launch, scenario: Scenario, deployed: ResolvedDeployment) -> Iterator[str]:
    labels, first = launch.labels, deployed.roles[0]
    for role, settings in scenario.roles.items():
        server, gpus = launch.servers.get(role), settings.parallelism.gpus_per_worker
        if server and server.gpus and server.gpus * server.workers != gpus * settings.workers:
            yield f"a {role} worker is given {server.gpus} GPUs, but its flags use {gpus}; the flags count"
    labelled_gpus = sum(_parallelism(each).gpus for each in labels.layout.values())
    if labelled_gpus not in (0, gpus := sum(role.gpus for role in deployed.roles)):
        yield f"the labels come to {labelled_gpus} GPUs, but the recipe uses {gpus}"

    backend = scenario.host.backend if deployed.host_bytes else "none"
    if labels.offloading and (labels.offloading == "none") != (backend == "none"):
        runs = "has no tier" if backend == "none" else f"runs {backend}"
        yield f"labelled kv-offloading: {labels.offloading}, but the recipe {runs}"
    elif labels.backend and backend not in ("none", _backend(launch)):
        yield f"labelled {labels.backend}, but the recipe runs {backend}"
    drafts = scenario.speculation.draft_tokens
    if labels.drafting and (labels.drafting == "none") != (drafts == 0):
        yield f"labelled spec-decoding: {labels.drafting}, but the recipe drafts {drafts or 'no'} tokens"

    node_gpus = min(scenario.serving.parallelism.gpus_per_worker, scenario.gpu.gpus_per_node)
    budget_bytes, used_bytes = _budget_bytes(labels, scenario.gpu, node_gpus), node_gpus * first.host_bytes
    if budget_bytes and used_bytes and abs(used_bytes / budget_bytes - 1) > _BUDGET_TOLERANCE:
        yield (
            f"the DRAM budget is {format_bytes(budget_bytes)} for {node_gpus} GPUs, but the recipe takes"
            f" {format_bytes(used_bytes)}; the recipe counts"
        )


def _backend(launch: Launch) -> str | None:
    label, own = launch.labels.backend or "", launch.profile.backends
    if label == "native" and len(own) == 1:
        return own[0]
    try:
        return PARSERS["host.backend"](label)
    except InputError:
        return None


def _budget_bytes(labels: Labels, gpu: Gpu, gpus: int) -> int:
    """For one worker's GPUs on one node, in whole GB."""
    if labels.dram_utilization and labels.offloading == "dram":
        node_bytes = min(labels.node_dram_bytes or gpu.node_dram or 0, _MOST_BUDGETED_BYTES)
        if labels.node_dram_bytes or not labels.budget_bytes:
            return int(node_bytes * labels.dram_utilization * gpus / gpu.gpus_per_node / 1e9) * 10**9
    return int(labels.budget_bytes or 0)
