"""A benchmark's labels: checked against the recipe, or standing in for it."""

from collections.abc import Iterator

from kvsim.catalog.gpu import Gpu
from kvsim.catalog.model import Model
from kvsim.deploy.deploy import Deployed
from kvsim.importers.launch import Labels, Launch
from kvsim.importers.translation import Translation
from kvsim.scenario.keys import PARSERS
from kvsim.scenario.scenario import Scenario
from kvsim.util.errors import InputError
from kvsim.util.units import MIB, format_bytes

_MOST_BUDGETED_BYTES = 2_861_022 * MIB  # InferenceX counts no more of a node's DRAM
_BUDGET_TOLERANCE = 0.05


def translate_labels(launch: Launch, model: Model, gpu: Gpu, out: Translation) -> None:
    """For an item with no recipe."""
    labels = launch.labels
    for role, layout in labels.layout.items():
        for name, count in layout.items():
            out.put(f"{role}.{name}", count)
    if labels.drafting != "none":
        _guess_drafts(launch, model, out)
    if labels.offloading == "none":
        return
    backend = _backend(labels)
    if labels.offloading != "dram" or not backend:
        raise InputError(f"offloading to {labels.backend or labels.offloading} is not modelled")
    out.put("host.backend", backend)
    first = next(iter(labels.layout.values()))
    gpus = min(first["tp"] * first["dp"], gpu.gpus_per_node)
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


def contradictions(launch: Launch, scenario: Scenario, deployed: Deployed) -> Iterator[str]:
    labels, first = launch.labels, deployed.roles[0]
    for role, settings in scenario.roles.items():
        server, gpus = launch.servers.get(role), settings.tp * settings.dp
        if server and server.gpus and server.gpus * server.workers != gpus * settings.workers:
            yield f"a {role} worker is given {server.gpus} GPUs, but its flags use {gpus}; the flags count"
    labelled_gpus = sum(each["workers"] * each["tp"] * each["dp"] for each in labels.layout.values())
    if labelled_gpus not in (0, gpus := sum(role.gpus for role in deployed.roles)):
        yield f"the labels come to {labelled_gpus} GPUs, but the recipe uses {gpus}"

    backend = scenario.host.backend if deployed.host_bytes else "none"
    if labels.offloading and (labels.offloading == "none") != (backend == "none"):
        runs = "has no tier" if backend == "none" else f"runs {backend}"
        yield f"labelled kv-offloading: {labels.offloading}, but the recipe {runs}"
    elif labels.backend and backend not in ("none", _backend(labels)):
        yield f"labelled {labels.backend}, but the recipe runs {backend}"
    drafts = scenario.speculation.draft_tokens
    if labels.drafting and (labels.drafting == "none") != (drafts == 0):
        yield f"labelled spec-decoding: {labels.drafting}, but the recipe drafts {drafts or 'no'} tokens"

    node_gpus = min(scenario.serving.tp * scenario.serving.dp, scenario.gpu.gpus_per_node)
    budget_bytes, used_bytes = _budget_bytes(labels, scenario.gpu, node_gpus), node_gpus * first.host_bytes
    if budget_bytes and used_bytes and abs(used_bytes / budget_bytes - 1) > _BUDGET_TOLERANCE:
        yield (
            f"the DRAM budget is {format_bytes(budget_bytes)} for {node_gpus} GPUs, but the recipe takes"
            f" {format_bytes(used_bytes)}; the recipe counts"
        )


def _backend(labels: Labels) -> str | None:
    try:
        return PARSERS["host.backend"](labels.backend or "")
    except InputError:
        return None


def _budget_bytes(labels: Labels, gpu: Gpu, gpus: int) -> int:
    """For one worker's GPUs on one node, in whole GB."""
    if labels.dram_utilization and labels.offloading == "dram":
        node_bytes = min(labels.node_dram_bytes or gpu.node_dram or 0, _MOST_BUDGETED_BYTES)
        if labels.node_dram_bytes or not labels.budget_bytes:
            return int(node_bytes * labels.dram_utilization * gpus / gpu.gpus_per_node / 1e9) * 10**9
    return int(labels.budget_bytes or 0)
