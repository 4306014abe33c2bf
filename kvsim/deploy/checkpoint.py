"""Which weights are loaded: the precision, and the drafter with its acceptance length."""

from dataclasses import replace
from typing import Any

from kvsim.catalog.gpu import vendor_of
from kvsim.catalog.model import USUAL_INT4_GROUP, Draft, Model, Precision
from kvsim.config.scenario import Scenario
from kvsim.engines.log import DeployLog
from kvsim.engines.role import Checkpoint
from kvsim.util.fields import fold, suggest

_FOUR_BIT = ("nvfp4", "mxfp4", "int4")
_EAGLE_PARAMETERS = 14  # of a plain transformer layer and EAGLE's input projection, in hidden sizes squared


def choose_checkpoint(scenario: Scenario, log: DeployLog) -> Checkpoint:
    precision = _choose_precision(scenario, log)
    tokens, length = scenario.speculation.draft_tokens, scenario.speculation.acceptance_length
    draft = _choose_draft(scenario, log) if tokens else None
    if length is None and draft:
        length = log.fill("speculation.acceptance_length", None, _catalog_acceptance(scenario, draft))
    elif length is None:
        length = 1.0
    if not 1 <= length <= tokens + 1:
        raise scenario.refusal(
            "speculation.acceptance_length",
            f"{length:g} is impossible: a step emits from 1 to draft_tokens + 1 = {tokens} + 1 = {tokens + 1}"
            " tokens. Change it or speculation.draft_tokens",
        )
    return Checkpoint(precision, draft, tokens, length)


def _choose_precision(scenario: Scenario, log: DeployLog) -> Precision:
    model = scenario.model
    name: Any = log.fill("precision", scenario.precision, next(iter(model.precisions)))
    if name == "fp4":
        native = "mxfp4" if vendor_of(scenario.gpu.family) == "amd" else "nvfp4"
        name = next((each for each in (native, *_FOUR_BIT) if each in model.precisions), native)
    if name in model.precisions:
        return model.precisions[name]
    # Four-bit checkpoints of MoE models quantise only the experts.
    precision = Precision(name, "bf16" if name in _FOUR_BIT and model.experts else name)
    return replace(precision, int4_group=USUAL_INT4_GROUP) if name == "int4" else precision


def _choose_draft(scenario: Scenario, log: DeployLog) -> Draft:
    drafts = scenario.model.drafts or {"eagle3": _one_layer_draft(scenario.model)}
    name = log.fill("speculation.method", scenario.speculation.method, next(iter(drafts)))
    for known, draft in drafts.items():
        if fold(known) == fold(name):
            return draft
    reason = f"{scenario.model.name} has no drafter {name!r}; {suggest(name, drafts)}"
    raise scenario.refusal("speculation.method", reason)


def _one_layer_draft(model: Model) -> Draft:
    layer = replace(model.attention[-1], layers=1, shares_kv=0, indexers=0, top_k=0)
    if layer.window_tokens:
        layer = replace(layer, compression=0)
    return Draft("eagle3", dense_parameters=_EAGLE_PARAMETERS * model.hidden_size**2, attention=layer)


def _catalog_acceptance(scenario: Scenario, draft: Draft) -> float:
    tokens, thinking = scenario.speculation.draft_tokens, scenario.speculation.thinking
    curve = draft.acceptance if thinking else draft.acceptance_without_thinking
    if tokens > len(curve):
        raise scenario.refusal(
            "speculation.draft_tokens",
            f"the catalog has no acceptance length for {scenario.model.name} at {tokens} draft tokens"
            f"{'' if thinking else ' without thinking'}; set speculation.acceptance_length, from 1 to {tokens + 1}."
            " It depends on the drafter and on your prompts, so measure it on a server that drafts: it is the mean"
            " acceptance length in vLLM's log (1 + accepted tokens / drafts), and the accept len in SGLang's",
        )
    return curve[tokens - 1]
